"""Restates a measure under a written assumption, in terms of measures that need none."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from dcgl.diagnostics import listed
from dcgl.identify.adjustment import BackDoors
from dcgl.identify.projection import admg_of
from dcgl.model import terms as t
from dcgl.model.graph import Assumption, Graph, closure
from dcgl.model.name_lists import abridged
from dcgl.planner.estimand import Slope, TestableImplication, rewritten
from dcgl.planner.term_builder import TermBuilder, at_nodes, avoids, conjuncts, equation, signed_parts, worlds_in


@dataclass(frozen=True)
class Restated:
    """A term that equals the measure if the assumptions hold."""

    term: t.Term
    reason: str
    assumptions: tuple[Assumption, ...]
    implications: tuple[TestableImplication, ...] = ()


def restated(
    measure: t.Measure, assumption: Assumption, in_force: Sequence[Assumption], build: TermBuilder
) -> Restated | None:
    """The measure under one assumption, or None if that does not settle it. `build` has the projected study.

    A `linear` assumption may draw on the others that are `in_force` about the same outcome.
    """
    if not {assumption.cause, assumption.effect} <= build.study.graph.nodes.keys():
        return None
    if assumption.kind == "linear":
        return _linear(measure, assumption, in_force, build)
    if measure.kind not in ("E", "P") or not build.two_levels(assumption.effect):
        return None
    return _complier_effect(measure, assumption, build) or _monotone_response(measure, assumption, build)


def _linear(
    measure: t.Measure, assumption: Assumption, in_force: Sequence[Assumption], build: TermBuilder
) -> Restated | None:
    """Constant linear effects: y[t = v] is y + slope * (v - t), with one such term for each treatment that is set."""
    effect, domains = assumption.effect, build.study.domains
    treatments = _linear_treatments(effect, [assumption, *in_force], build)
    slopes = {name: slope for name in treatments if (slope := _slope(name, effect, treatments, build))}
    used: dict[str, Slope] = {}

    def dose(cause: str, value: t.Term) -> t.Term:
        return build.op("eq", value, build.two_levels(cause)[1]) if domains[cause].nominal else value

    def change(term: t.Term) -> t.Term | None:
        if not isinstance(term, t.In):
            return term if isinstance(term, t.Measure) else None
        name = t.names_in(term.body)[0]
        affected = build.downstream(assignment.node for assignment in term.world)
        values = {}
        for assignment in term.world:
            reads = (affected - {assignment.node}).intersection(t.names_in(assignment.value, (t.Measure, t.In)))
            if reads or assignment.node not in slopes or isinstance(assignment.value, t.Distribution):
                return term
            values[assignment.node] = rewritten(at_nodes(assignment.value), change)
        if name == effect:
            outcome = term.body
            for cause, value in values.items():
                used[cause] = slopes[cause]
                step = _cancelled(build.op("sub", dose(cause, value), dose(cause, build.var(cause))), build)
                outcome = build.op("add", outcome, build.op("mul", slopes[cause], step))
            return outcome
        if name in affected and (formula := build.study.graph.nodes[name].formula):
            return rewritten(at_nodes(formula, term.world), change)
        return values.get(name, term if name in affected else term.body)

    if domains[effect].closed:
        if (plain := _as_mean(measure, effect, build)) is None:
            return None
        measure = plain
    args = tuple(rewritten(at_nodes(arg), change) for arg in measure.args)
    evidence = tuple(rewritten(at_nodes(event), change) for event in measure.evidence)
    if assumption.cause not in used:
        return None
    term: t.Term = t.Measure(measure.kind, args, evidence, measure.labels, span=measure.span)
    if measure.kind == "E":
        term = build.mean(_cancelled(args[0], build), evidence)
    assumed = dict.fromkeys(name for slope in used.values() for name in (slope.cause, *slope.others))
    reason = "; ".join(_slope_in_words(slope, build.study.graph) for slope in used.values())
    return Restated(term, reason, tuple(Assumption("linear", name, effect) for name in assumed))


def _linear_treatments(effect: str, assumptions: Sequence[Assumption], build: TermBuilder) -> list[str]:
    """The causes that are assumed to act linearly on `effect`. Total effects add up only if no cause acts on another,
    so one that lies upstream or downstream of an earlier one is left out."""
    graph, domains = build.study.graph, build.study.domains
    if graph.nodes[effect].formula or domains[effect].nominal:
        return []
    treatments: list[str] = []
    for name in (claim.cause for claim in assumptions if claim.kind == "linear" and claim.effect == effect):
        is_random = name in graph.nodes and not graph.nodes[name].formula
        if not is_random or (domains[name].nominal and not build.two_levels(name)):
            continue
        if (graph.ancestors([name]) | graph.descendants([name])).isdisjoint(treatments):
            treatments.append(name)
    return treatments


def _slope_in_words(slope: Slope, graph: Graph) -> str:
    noun = "instruments" if slope.others else "instrument"
    using = "" if slope.instruments == (slope.cause,) else f" from the {noun} {listed(slope.instruments)}"
    jointly = f", jointly with {listed(slope.others)}" if slope.others else ""
    adjusting = f", adjusting for {abridged(slope.covariates, graph)}" if slope.covariates else ""
    return f"the slope of {slope.effect} on {slope.cause}{using}{jointly}{adjusting}"


def _as_mean(measure: t.Measure, effect: str, build: TermBuilder) -> t.Measure | None:
    """A line through a 0/1 outcome holds for its mean, and not for each unit. So the measure must be a plain mean,
    among units that are not chosen by the outcome."""
    target = at_nodes(build.target(measure))
    if measure.kind == "P" and (event := equation(target)) and build.two_levels(effect) == (0.0, 1.0):
        target = {build.term(1.0): event[0], build.term(0.0): build.op("sub", 1.0, event[0])}.get(event[1], target)
    parts = [part.body if isinstance(part, t.In) else part for _, part in signed_parts(target)]
    is_linear = all(isinstance(part, t.Const) or part == build.var(effect) for part in parts)
    if measure.kind in ("E", "P") and is_linear and avoids(list(measure.evidence), build.downstream([effect])):
        return t.Measure("E", (target,), measure.evidence, span=measure.span)
    return None


def _slope(cause: str, effect: str, treatments: Sequence[str], build: TermBuilder) -> Slope | None:
    """How a slope is identified: by adjustment, by instruments for the cause alone, or by instruments for all the
    confounded `treatments` at once, of which there must be as many (the order condition). None if in no such way."""
    graph, admg = build.study.graph, admg_of(build.study)

    def adjustment_set(treatment: str) -> tuple[str, ...] | None:
        return BackDoors(admg, frozenset([treatment])).adjustment_set({effect}, frozenset())

    def with_functions(names: tuple[str, ...], of: tuple[str, ...], upstream: Sequence[str]) -> tuple[str, ...]:
        """A deterministic node of the covariates, such as a square, is a covariate too; and so for instruments."""
        sources = {name: graph.sources([name]) for name in graph.ancestors(upstream) - graph.parametric}
        functions = [name for name, read in sources.items() if read & {*names} and read <= {*of}]
        return graph.ordered([*names, *functions])

    if (covariates := adjustment_set(cause)) is not None:
        return Slope(cause, effect, (cause,), with_functions(covariates, covariates, [effect]), span=build.span)
    confounded = graph.ordered(name for name in treatments if name != cause and adjustment_set(name) is None)
    for others in dict.fromkeys([(), confounded]):
        if design := BackDoors(admg, frozenset([cause, *others])).instruments(effect):
            instruments, covariates = design
            instruments = with_functions(instruments, instruments + covariates, [cause, *others])
            if len(instruments) > len(others):
                covariates = with_functions(covariates, covariates, [effect])
                return Slope(cause, effect, instruments, covariates, others, span=build.span)
    return None


def _cancelled(term: t.Term, build: TermBuilder) -> t.Term:
    """A sum without the terms that cancel, and with the multiples of each slope gathered."""
    counts: Counter[t.Term] = Counter()
    gathered: dict[t.Term, t.Term] = {}
    for sign, part in signed_parts(term):
        if isinstance(part, t.Op) and part.name == "mul" and isinstance(part.args[0], Slope):
            so_far = gathered.get(part.args[0], build.term(0.0))
            gathered[part.args[0]] = build.op("add" if sign > 0 else "sub", so_far, part.args[1])
        else:
            counts[part] += sign
    counts.update(build.op("mul", slope, _cancelled(multiple, build)) for slope, multiple in gathered.items())
    total = None
    for part, count in counts.items():
        if count and part != build.term(0.0):
            multiple = part if count == 1 else build.op("mul", float(count), part)
            total = multiple if total is None else build.op("add", total, multiple)
    return total or build.term(0.0)


def _complier_effect(measure: t.Measure, assumption: Assumption, build: TermBuilder) -> Restated | None:
    """The local average treatment effect, with no defiers, as the Wald ratio (Imbens and Angrist 1994)."""
    z, treatment, graph = assumption.cause, assumption.effect, build.study.graph
    arms, rest = {}, []
    for event in conjuncts(measure.evidence):
        match equation(event):
            case t.In((t.Assignment(assumption.cause, t.Const(float(arm))),), t.Var(assumption.effect)), t.Const(taken):
                arms[arm] = taken
            case _:
                rest.append(event)
    if len(arms) != 2 or {*arms.values()} != {*build.two_levels(treatment)} or not avoids(rest, build.downstream([z])):
        return None
    (low, control), (high, treated) = sorted(arms.items())
    if isinstance(control, float) and control > float(treated):
        return None
    match measure.args:
        case (t.Op("sub", (t.In((first,), body), t.In((second,), other))),) if body == other and not worlds_in(body):
            worlds = [(assignment.node, assignment.value) for assignment in (first, second)]
        case _:
            return None
    wanted = [(treatment, build.term(treated)), (treatment, build.term(control))]
    bypassing = closure([z], lambda name: [child for child in graph.children[name] if child != treatment])
    if worlds not in (wanted, wanted[::-1]) or bypassing.intersection(t.names_in(body)):
        return None

    def contrast(term: t.Term) -> t.Term:
        return build.mean(build.op("sub", build.setting(term, z, high), build.setting(term, z, low)), rest)

    share = contrast(build.op("eq", build.var(treatment), treated))
    ratio = build.op("div", contrast(body), share)
    reason = f"the effect of the instrument {z} on the outcome, over its effect on {treatment}"
    signed = ratio if worlds == wanted else build.op("neg", ratio)
    return Restated(signed, reason, (assumption,), (TestableImplication(share, str(assumption), True),))


def _monotone_response(measure: t.Measure, assumption: Assumption, build: TermBuilder) -> Restated | None:
    """Under monotonicity y[t = low] implies y[t = high], so any function of the two is linear in them, and splits into
    single worlds (Tian and Pearl 2000)."""
    cause, effect = assumption.cause, assumption.effect
    levels = build.two_levels(cause) + build.two_levels(effect)
    if not build.two_levels(cause) or any(isinstance(level, str) for level in levels):
        return None
    (low, high), (off, on) = sorted(build.two_levels(cause)), sorted(build.two_levels(effect))
    events = [at_nodes(event) for event in conjuncts(measure.evidence)]
    rest = [event for event in events if effect not in t.names_in(event)]
    held = build.all_of(event for event in events if event not in rest)
    affected = build.downstream([cause]) - {cause}
    outcomes = [build.setting(build.var(effect), cause, level) for level in (low, high)]
    had = dict(filter(None, map(equation, rest))).get(build.var(cause), build.var(cause))

    def case(term: t.Term, values: tuple[t.Level, t.Level]) -> t.Term:
        actual = build.op("if", build.op("eq", had, high), values[1], values[0])
        known = {outcomes[0]: build.term(values[0]), outcomes[1]: build.term(values[1]), build.var(effect): actual}
        return rewritten(term, known.get)

    def linear(term: t.Term) -> t.Term | None:
        never, helped, always = (case(term, values) for values in ((off, off), (off, on), (on, on)))
        if not avoids([never], affected):
            return None
        under_low, under_high = (build.op("eq", outcome, on) for outcome in outcomes)
        if_helped = build.op("mul", build.op("sub", helped, never), under_high)
        if_always = build.op("mul", build.op("sub", always, helped), under_low)
        return build.mean(build.op("add", never, build.op("add", if_helped, if_always)), rest)

    top = linear(build.op("mul", at_nodes(build.target(measure)), held))
    bottom = linear(held) if t.names_in(held) else held
    if top is None or bottom is None or not avoids(rest, affected):
        return None
    gain = build.mean(build.op("sub", outcomes[1], outcomes[0]), rest)
    reason = f"no one is harmed, so the joint of {effect} over the two worlds follows from each world's own"
    return Restated(build.op("div", top, bottom), reason, (assumption,), (TestableImplication(gain, str(assumption)),))
