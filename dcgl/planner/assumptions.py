"""Restates a measure under a written assumption, in terms of measures that need none."""

from collections import Counter
from dataclasses import dataclass

from dcgl.diagnostics import listed
from dcgl.identify.adjustment import BackDoors
from dcgl.identify.projection import admg_of, variables
from dcgl.model import terms as t
from dcgl.model.graph import Assumption, closure
from dcgl.planner.estimand import Consequence, Slope, rewritten
from dcgl.planner.phrasing import Phrasing, at_nodes, avoids, conjuncts, equation, signed_parts, worlds_in


@dataclass(frozen=True)
class Restated:
    term: t.Term
    reason: str
    consequences: tuple[Consequence, ...] = ()


def restated(measure: t.Measure, assumption: Assumption, say: Phrasing) -> Restated | None:
    """None if the assumption does not settle the measure. `say` has the projected study."""
    if not {assumption.cause, assumption.effect} <= say.study.graph.nodes.keys():
        return None
    if assumption.kind == "linear":
        return _linear(measure, assumption, say)
    if measure.kind not in ("E", "P") or not say.two_levels(assumption.effect):
        return None
    return _compliers(measure, assumption, say) or _nested_events(measure, assumption, say)


def _linear(measure: t.Measure, assumption: Assumption, say: Phrasing) -> Restated | None:
    """With one slope for everyone, y[t = v] is y + slope * (v - t)."""
    cause, effect = assumption.cause, assumption.effect
    slope = _slope(cause, effect, say)
    nominal = say.study.domains[cause].nominal
    if slope is None or say.study.domains[effect].nominal or (nominal and not say.two_levels(cause)):
        return None
    affected, settled = say.downstream([cause]), []

    def dose(value: t.Term) -> t.Term:
        return say.op("eq", value, say.two_levels(cause)[1]) if nominal else value

    def change(term: t.Term) -> t.Term | None:
        match term:
            case t.In((t.Assignment(node, value),), t.Var(name) as body) if node == cause and not isinstance(
                value, t.Distribution
            ):
                if (affected - {cause}).intersection(t.names_in(value, (t.Measure, t.In))):
                    return term
                value = rewritten(at_nodes(value), change)
                if name != effect:
                    return value if name == cause else term if name in affected else body
                settled.append(name)
                return say.op(
                    "add", body, say.op("mul", slope, _cancelled(say.op("sub", dose(value), dose(say.var(cause))), say))
                )
        return term if isinstance(term, t.Measure | t.In) else None

    if say.study.domains[effect].closed:
        # A line through a 0/1 outcome says something of its mean alone.
        event = equation(measure.args[0]) if measure.kind == "P" and len(measure.args) == 1 else None
        target = event[0] if event and event[1] == say.term(1.0) else at_nodes(measure.args[0])
        linear = all(isinstance(part, t.Var | t.In) for _, part in signed_parts(target))
        if (
            measure.kind not in ("E", "P")
            or len(measure.args) > 1
            or not linear
            or any(map(worlds_in, measure.evidence))
        ):
            return None
        measure = t.Measure("E", (target,), measure.evidence, span=measure.span)
    args, evidence = (
        tuple(rewritten(at_nodes(each), change) for each in terms) for terms in (measure.args, measure.evidence)
    )
    if not settled:
        return None
    term: t.Term = t.Measure(measure.kind, args, evidence, measure.labels, span=measure.span)
    if measure.kind == "E":
        term = say.mean(_cancelled(args[0], say), evidence)
    using = "" if slope.instruments == (cause,) else f" from the instrument {listed(slope.instruments)}"
    adjusting = f", adjusting for {listed(slope.covariates, 30)}" if slope.covariates else ""
    return Restated(term, f"the slope of {effect} on {cause}{using}{adjusting}")


def _slope(cause: str, effect: str, say: Phrasing) -> Slope | None:
    graph = say.study.graph
    if graph.nodes[cause].formula or graph.nodes[effect].formula:
        return None
    doors = BackDoors(admg_of(say.study), frozenset([cause]))
    if (covariates := doors.adjustment_set(variables(graph, [effect], ()), frozenset())) is not None:
        return Slope(cause, effect, (cause,), covariates, span=say.span)
    found = doors.instruments(effect)
    return Slope(cause, effect, *found, span=say.span) if found else None


def _cancelled(term: t.Term, say: Phrasing) -> t.Term:
    """A sum without the terms that cancel, and with the multiples of a slope gathered."""
    counts: Counter[t.Term] = Counter()
    gathered: dict[t.Term, t.Term] = {}
    for sign, part in signed_parts(term):
        if isinstance(part, t.Op) and part.name == "mul" and isinstance(part.args[0], Slope):
            so_far = gathered.get(part.args[0], say.term(0.0))
            gathered[part.args[0]] = say.op("add" if sign > 0 else "sub", so_far, part.args[1])
        else:
            counts[part] += sign
    counts.update(say.op("mul", slope, _cancelled(multiple, say)) for slope, multiple in gathered.items())
    total = None
    for part, count in counts.items():
        if count and part != say.term(0.0):
            multiple = part if count == 1 else say.op("mul", float(count), part)
            total = multiple if total is None else say.op("add", total, multiple)
    return total or say.term(0.0)


def _compliers(measure: t.Measure, assumption: Assumption, say: Phrasing) -> Restated | None:
    """With no defiers, the effect among compliers is the instrument's effect over their share (Imbens and Angrist)."""
    z, treatment, graph = assumption.cause, assumption.effect, say.study.graph
    arms, rest = {}, []
    for event in conjuncts(measure.evidence):
        match equation(event):
            case t.In((t.Assignment(node, t.Const(float(offer))),), t.Var(name)), t.Const(level) if (node, name) == (
                z,
                treatment,
            ):
                arms[offer] = level
            case _:
                rest.append(event)
    if len(arms) != 2 or len(set(arms.values())) != 2 or not avoids(rest, say.downstream([z])):
        return None
    (low, control), (high, treated) = sorted(arms.items())
    if isinstance(control, float) and control > float(treated):
        return None
    match measure.args:
        case (t.Op("sub", (t.In((first,), body), t.In((second,), other))),) if body == other and not worlds_in(body):
            worlds = [(each.node, each.value) for each in (first, second)]
        case _:
            return None
    wanted = [(treatment, say.term(treated)), (treatment, say.term(control))]
    bypassing = closure([z], lambda name: [child for child in graph.children[name] if child != treatment])
    if worlds not in (wanted, wanted[::-1]) or bypassing.intersection(t.names_in(body)):
        return None

    def contrast(term: t.Term) -> t.Term:
        return say.mean(say.op("sub", say.setting(term, z, high), say.setting(term, z, low)), rest)

    share = contrast(say.op("eq", say.var(treatment), treated))
    ratio = say.op("div", contrast(body), share)
    reason = f"the effect of the instrument {z} on the outcome, over its effect on {treatment}"
    return Restated(
        ratio if worlds == wanted else say.op("neg", ratio), reason, (Consequence(share, str(assumption), True),)
    )


def _nested_events(measure: t.Measure, assumption: Assumption, say: Phrasing) -> Restated | None:
    """If y[t = low] implies y[t = high], any function of the two is linear in them, and splits into single worlds."""
    cause, effect = assumption.cause, assumption.effect
    if not say.two_levels(cause) or any(
        isinstance(level, str) for level in say.two_levels(cause) + say.two_levels(effect)
    ):
        return None
    (low, high), (off, on) = sorted(say.two_levels(cause)), sorted(say.two_levels(effect))
    events = [at_nodes(event) for event in conjuncts(measure.evidence)]
    rest = [event for event in events if effect not in t.names_in(event)]
    held = say.all_of(event for event in events if event not in rest)
    affected = say.downstream([cause]) - {cause}
    outcomes = [say.setting(say.var(effect), cause, level) for level in (low, high)]

    def case(term: t.Term, values: tuple[t.Level, t.Level]) -> t.Term:
        actual = say.op("if", say.op("eq", say.var(cause), high), values[1], values[0])
        known = {outcomes[0]: say.term(values[0]), outcomes[1]: say.term(values[1]), say.var(effect): actual}
        return rewritten(term, known.get)

    def linear(term: t.Term) -> t.Term | None:
        never, helped, always = (case(term, values) for values in ((off, off), (off, on), (on, on)))
        if not avoids([never], affected):
            return None
        under_low, under_high = (say.op("eq", outcome, on) for outcome in outcomes)
        parts = (
            say.op("mul", say.op("sub", helped, never), under_high),
            say.op("mul", say.op("sub", always, helped), under_low),
        )
        return say.mean(say.op("add", never, say.op("add", *parts)), rest)

    top, bottom = linear(say.op("mul", at_nodes(say.target(measure)), held)), linear(held) if t.names_in(held) else held
    if top is None or bottom is None or not avoids(rest, affected):
        return None
    gain = say.mean(say.op("sub", outcomes[1], outcomes[0]), rest)
    reason = f"no one is harmed, so the joint of {effect} over the two worlds follows from each world's own"
    return Restated(say.op("div", top, bottom), reason, (Consequence(gain, str(assumption)),))
