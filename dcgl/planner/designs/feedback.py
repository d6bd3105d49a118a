"""Measures in a model with lags or events. Each is judged on the unrolled graph, and is estimated by the g-formula
(Robins 1986): every node is drawn in turn given its past, and the assigned ones are set."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product

from dcgl.data.events import earlier_events_of
from dcgl.data.history import lag_in_column, starts_apart
from dcgl.data.roles import panel_nodes
from dcgl.data.study import Study
from dcgl.diagnostics import Log, listed
from dcgl.identify.factorisation import Factorisation
from dcgl.identify.judge import Judge
from dcgl.identify.verdict import Judgement, refusal, weakest
from dcgl.model import terms as t
from dcgl.model.dates import Date
from dcgl.model.graph import Graph, closure
from dcgl.model.printer import show, show_name
from dcgl.model.timeline import Timeline
from dcgl.model.typecheck import Checker
from dcgl.planner.designs.at_risk import refusal_after_event
from dcgl.planner.designs.question import Question
from dcgl.planner.designs.unrolling import (
    Unrolled,
    constant_time,
    period_of,
    show_time,
    time_of,
    timed_reads,
    unrolled_for,
)
from dcgl.planner.estimand import Estimand, rewritten
from dcgl.planner.ranges import point
from dcgl.planner.sweeps import axis_of, row_events, variables_in

PERIODS_BEFORE = 3
"""Without a table, so many periods are supposed before the first time that a measure names."""
_NICKELL = "has a fixed effect and depends on its own past, which biases the fit (Nickell's bias)"


@dataclass(frozen=True)
class GFormula(t.DesignTerm):
    """A measure over time. A `sample` that names no time is a long table."""

    method = "g-formula"
    estimator = "one-step"

    measure: t.Measure
    needed: tuple[str, ...]
    """The model's random nodes that it depends on."""
    step_texts: tuple[str, ...] = field(default=(), compare=False, repr=False)

    def steps(self) -> list[str]:
        return list(self.step_texts)

    def __str__(self) -> str:
        return show(self.measure)


def estimand(question: Question) -> Estimand | None:
    """The g-formula for any measure in a model with lags or events, or the reason why it does not give that."""
    model, measure = question.judge.observed, question.measure
    if not model.graph.is_dynamic:
        return Estimand(refused) if (refused := _refusal_for_lag_in_column(measure, model)) else None
    cases = _at_each_time(measure, question)
    timeline = model.graph.timeline or _supposed_timeline(model.graph, cases)
    if is_long_table(measure, timeline):
        cases = [replace(case, args=at_all_times(case, timeline)) for case in cases]
    if refused := _unsupported(question, cases, timeline):
        return Estimand(refused)

    unrolled = unrolled_for(model, timeline, cases)
    judge, parts = Judge(unrolled.study, unrolled.study, question.judge.options), list[Factorisation]()
    judgements = []
    for case in map(unrolled.measure, cases):
        _check_worlds(case, unrolled)
        if not is_long_table(measure, timeline) and (refused := refusal_after_event(case, unrolled)):
            return Estimand(refused)
        derivation = judge.measure(case, {})
        if refused := _unidentified(derivation.judgement, derivation.parts, bool(derivation.divisor), unrolled):
            return Estimand(refused)
        judgements.append(derivation.judgement)
        parts += derivation.parts
    instances = {instance.node for part in parts for instance in part.instances.values()}
    needed = model.graph.ordered(unrolled.places[name].node for name in instances)
    assigned = {assignment.node for part in parts for assignment, _, _ in part.unfolded.assignments}
    changed = {instance.node for part in parts for instance in part.changed.values()}
    if refused := (
        _refusal_for_fixed_effect(instances, unrolled)
        or _refusal_for_hidden_cause(instances, assigned, needed, unrolled)
        or _refusal_for_unrecorded(instances, changed, unrolled)
    ):
        return Estimand(refused)

    term = GFormula(measure, needed, tuple(_steps(needed, unrolled)), span=measure.span)
    judgement = weakest(judgements)
    if judgement.verdict != "specified":
        judgement = _judgement(term, bool(assigned), question.judge, unrolled)
    return Estimand(judgement, term, point(term))


def hint(question: Question) -> None:
    """No refusal of a model without lags is mended by adding some."""


def is_long_table(measure: t.Measure, timeline: Timeline) -> bool:
    """Whether it is a `sample` that names no time and reads a node that changes, and so has a row for each period."""
    reads = [read for arg in measure.args for read in timed_reads(arg)]
    is_untimed = all(time is None for _, time in reads)
    return measure.kind == "sample" and is_untimed and any(node.name not in timeline.constant for node, _ in reads)


def at_all_times(measure: t.Measure, timeline: Timeline) -> tuple[t.Term, ...]:
    """The measure's expressions at the first time, then at the second, and so on."""
    times = (t.Const(time_of(timeline, period), span=measure.span) for period in range(len(timeline.times)))
    return tuple(t.At(arg, time, span=arg.span) for time in times for arg in measure.args)


def instances_of(needed: tuple[str, ...], unrolled: Unrolled) -> set[str]:
    """The unrolled nodes that stand for the `needed` nodes of the model, at all times."""
    return {name for name, (node, _) in unrolled.places.items() if node in needed}


def _at_each_time(measure: t.Measure, question: Question) -> list[t.Measure]:
    """The measure at each value of the sweep variables that give its times."""
    names = sorted({name for time in t.times_in(measure) for name in variables_in(time)})
    sweeps = {sweep.name: sweep for sweep in question.sweeps}
    axes = [axis_of(sweeps[name], question.judge.study, lambda node, share: 0.0) or [0.0] for name in names]
    cases = []
    for values in product(*(axis for axis in axes if isinstance(axis, list))):
        constants: dict[t.Term, t.Term] = {
            t.Swept(name, span=measure.span): t.Const(value, span=sweeps[name].values.span)
            for name, value in zip(names, values, strict=True)
        }
        cases.append(t.mapped(measure, lambda part, constants=constants: rewritten(part, constants.get)))  # type: ignore[misc]
    return cases


def _supposed_timeline(graph: Graph, cases: list[t.Measure]) -> Timeline:
    """For verdicts with no table: whole times are consecutive, and only an input with a lag or a time changes."""
    values = (constant_time(time) for case in cases for time in t.times_in(case))
    times = sorted({value for value in values if isinstance(value, float)}) or [0.0]
    are_dates = isinstance(times[0], Date)
    if not are_dates and all(time.is_integer() for time in times):
        first = max(min(0, times[0]), times[0] - PERIODS_BEFORE)
        times = [*map(float, range(int(first), int(times[-1]) + 1))]
    varying = {lag.node for lag in graph.lags.values()} | {*graph.lags, *graph.events, graph.time_node}
    varying |= {node.name for case in cases for node, time in timed_reads(case) if time}
    varying |= {part.node for case in cases for part in t.assignments_in(case) if part.time}
    constant = graph.nodes.keys() - graph.descendants(graph.nodes.keys() & varying)
    is_series = graph.data is not None and graph.data.panel is None
    return Timeline(tuple(times), frozenset(constant), are_dates, is_series, earlier_events_of(graph, {}))


def _unsupported(question: Question, cases: list[t.Measure], timeline: Timeline) -> Judgement | None:
    """A refusal for what has no meaning over time, or no estimator."""
    measure, model = question.measure, question.judge.observed
    parts = [part for child in t.children(measure) for part in t.walk(child)]
    if designs := [stated for stated in question.assumptions if stated.kind not in ("linear", "monotone", "model")]:
        return refusal(f"{designs[0]} cannot be combined with lags or events", "keep one design or the other")
    named = {part.node if isinstance(part, t.Lag | t.Assignment) else getattr(part, "name", "") for part in parts}
    if hidden := sorted(named.intersection(question.judge.study.graph.nodes) - model.graph.nodes.keys()):
        return refusal(f"{hidden[0]} is never observed, so the data does not determine it", culprit=hidden)
    if row_events(measure):
        return refusal("one row is not a unit's history", "give the evidence with its times, as in x@0 = r.x")
    if any(isinstance(part, t.Measure | t.Reduce | t.DesignTerm | t.Attribution) for part in parts):
        return refusal("a measure over time cannot hold another measure", "ask for that one first, and write its value")
    if measure.kind.endswith("density"):
        return refusal("a density over time has no estimator", "ask for the probability of a value or of a range")
    checker = Checker(model.graph, model.domains, Log())
    if measure.kind == "quantile" and checker.domain(measure.args[0]).levels:
        return refusal("a quantile over time needs many values", "ask for the probability of each, as in P(x@m <= 2)")
    varying = [name for name in model.selected if name not in timeline.constant and name not in model.graph.inputs]
    if varying:
        reason = f"`where` selects rows by {varying[0]}, which changes over time, so they misstate its mechanism"
        return refusal(reason, "keep all the rows, and give the condition as evidence", culprit=varying)
    if timeline.is_series and model.graph.confounders:
        reason = "a confounder acts at all times, and one series cannot show how histories differ by it"
        return refusal(reason, "gather several series, and name them: panel COLUMN", culprit=model.graph.confounders[0])
    refusals = (refused for case in cases for refused in _mistimed(case, model.graph, timeline))
    return next(refusals, None)


def _mistimed(measure: t.Measure, graph: Graph, timeline: Timeline) -> Iterator[Judgement]:
    """A refusal for each node that is read or set at no time, or at one that cannot be."""
    for node, time in timed_reads(measure):
        if time is None and node.name not in timeline.constant:
            reason = f"{show(node)} changes over time, and the measure does not say when"
            yield refusal(reason, f"name a time, as in {show(node)}@{show_time(timeline, -1)}", culprit=[node.name])
        elif time and timeline.is_series and period_of(time, timeline) < _deepest_lag(node.name, graph):
            reason = f"{show(node)}@{show(time)} has a mechanism of its own, which one series shows only once"
            yield refusal(reason, "ask about a later time", culprit=[node.name])
        elif time and isinstance(node, t.Lag) and period_of(time, timeline) < node.periods:
            yield refusal(f"{show(node)} has no value at time {show(time)}, which is too early", culprit=[node.node])
    for assignment in t.assignments_in(measure):
        name, time = show_name(assignment.node), assignment.time
        rule = [node for node, time in timed_reads(assignment.value) if not (time or node.name in timeline.constant)]
        if assignment.node in graph.events and (time or assignment.value != t.Const(0.0, span=assignment.span)):
            hint = f"for a world without it, write do({name} = 0)"
            yield refusal(f"{name} is an event, which can only be prevented at all times", hint, "", [assignment.node])
        elif assignment.node in timeline.constant and (period_of(time, timeline) if time else rule):
            reason = f"{name} never changes within a unit, so no history shows what a change in it does"
            yield refusal(reason, "set it once, from what is known at the first time", culprit=[assignment.node])


def _check_worlds(measure: t.Measure, unrolled: Unrolled) -> None:
    """An assignment that reads what it affects, such as the future, makes a cycle."""
    checker = Checker(unrolled.study.graph, unrolled.study.domains, Log())
    for part in t.walk(measure):
        if isinstance(part, t.In) and any(t.names_in(assignment) for assignment in part.world):
            checker.check_acyclic(part.world, part.span)


def _unidentified(
    judgement: Judgement, parts: tuple[Factorisation, ...], is_ratio: bool, unrolled: Unrolled
) -> Judgement | None:
    """The refusal, if the unrolled graph does not identify a measure without kept noise."""
    culprit = {unrolled.places[name].node for name in judgement.culprit if name in unrolled.places}
    if judgement.gap == "coupling" or is_ratio:
        reason = f"{judgement.reasons[-1] if judgement.reasons else 'it joins two worlds'}, and no history shows both"
        return refusal(reason, "give evidence only on what happens before the first assignment", culprit=culprit)
    if judgement.verdict == "refused":
        hint = "the g-formula needs every cause of the treatment that also bears on the outcome, at each time"
        return refusal(judgement.reason, hint if culprit and unrolled.study.graph.confounders else None, "", culprit)
    if any(part.unfolded.evidence.jacobians or part.identifier.input_sets for part in parts):
        is_solved = any(part.unfolded.evidence.jacobians for part in parts)
        reason = "its evidence is an exact value of an expression" if is_solved else "it needs independent inputs"
        return refusal(f"{reason}, which the g-formula cannot impose", "give a range" if is_solved else None)
    return None


def _refusal_for_fixed_effect(instances: set[str], unrolled: Unrolled) -> Judgement | None:
    """Fixed effects are biased for a node whose past affects its parents (Nickell 1981), and cannot be learned from
    one row of each unit."""
    graph = unrolled.model.graph
    causes = partial(_parents, graph=graph)
    for node in graph.ordered(unrolled.places[name].node for name in instances):
        if not (labels := [parent for parent in graph.nodes[node].parents if parent in panel_nodes(graph)]):
            continue
        hint = f"leave {labels[0]} out; for lasting differences between units, give {node} a `latent` parent"
        if graph.nodes[node].is_event or node in closure(causes(node), causes):
            return refusal(f"{node} {_NICKELL}", hint, culprit=[node, *labels])
        for name in (name for name in instances if unrolled.places[name].node == node):
            if not unrolled.is_shared(name) and name not in unrolled.timeline.constant:
                reason = f"{name} has a mechanism of its own, and one row for each unit cannot show a fixed effect"
                return refusal(reason, "ask about a later time, or " + hint, culprit=[node, *labels])
    return None


def _refusal_for_lag_in_column(measure: t.Measure, model: Study) -> Judgement | None:
    """A refusal for Nickell's bias in a model without lags, whose table has a node's earlier value as a column."""
    graph, labels = model.graph, panel_nodes(model.graph)
    changed = graph.descendants(graph.nodes.keys() & {assignment.node for assignment in t.assignments_in(measure)})
    for name in graph.ordered(graph.ancestors(graph.nodes.keys() & t.names_in(measure, ())) & changed):
        parents = graph.nodes[name].parents
        for parent in parents if labels.intersection(parents) else ():
            if lag_in_column(parent, [name], model.table):
                hint = f"write lag({show_name(name)}) for {parent}, and a `latent` parent for the fixed effect"
                return refusal(f"{parent} is the last period's {name}, so {name} {_NICKELL}", hint, "", [name, parent])
    return None


def _refusal_for_hidden_cause(
    instances: set[str], assigned: set[str], needed: tuple[str, ...], unrolled: Unrolled
) -> Judgement | None:
    """A refusal where hidden causes join an assigned node to one that is drawn, so that the g-formula does not hold."""
    graph, at_any_time = unrolled.study.graph, instances_of(needed, unrolled)
    for name in graph.ordered(instances - {*graph.inputs}) if graph.confounders or unrolled.study.selected else ():
        if joined := graph.ordered(unrolled.district(name, at_any_time) & assigned):
            reason = f"{joined[0]} shares a hidden cause with {name}, so the g-formula does not give this measure"
            hint = "it is identified by another formula: write a node for each time, over a table with a row per unit"
            return refusal(reason, hint, culprit=[unrolled.places[other].node for other in (name, joined[0])])
    return None


def _refusal_for_unrecorded(instances: set[str], changed: set[str], unrolled: Unrolled) -> Judgement | None:
    """A refusal where the table does not show a node at the time that its mechanism is needed for."""
    graph, constant = unrolled.model.graph, unrolled.timeline.constant
    for name in unrolled.study.graph.ordered(instances):
        node = graph.nodes[unrolled.places[name].node]
        varying = [parent for parent in node.parents if parent not in constant]
        if name in constant and name in changed and varying:
            reason = f"{name} never changes within a unit and its parent {varying[0]} does, so its time is not known"
            hint = f"keep {name} only in the row of the time at which it is measured, and ask for {name}@TIME"
            return refusal(reason, hint, culprit=[name, varying[0]])
        if not (node.is_written or unrolled.is_shared(name) or unrolled.is_recorded(name)):
            if node.is_input:
                hint = f"fill it in, or give it a mechanism: node {show_name(node.name)} <- lag({show_name(node.name)})"
                return refusal(f"{name} is an input, and no row records it", hint, culprit=[node.name])
            return refusal(f"{name} has a mechanism of its own, and no row records it", culprit=[node.name])
    return None


def _judgement(term: GFormula, is_causal: bool, judge: Judge, unrolled: Unrolled) -> Judgement:
    """What an answer that reads learned nodes rests on, in the words of the model."""
    graph, timeline = unrolled.model.graph, unrolled.timeline
    reason = "each period's distribution given the past gives it"
    if is_causal:
        reason = "at each time, all that confounds the assigned nodes is seen, so the g-formula gives it"
    read = closure([*t.names_in(term.measure, ()), *term.needed], partial(_parents, graph=graph))
    rules = [part for part in t.assignments_in(term.measure) if part.time is None]
    zeros = {part.name for rule in rules for part in t.walk(rule) if isinstance(part, t.Lag)}
    zeros.update(lag for name in read & graph.nodes.keys() for lag in _lags_of_formula(name, graph))
    stated = [f"before the first period, {name} is taken as 0" for name in sorted(zeros)]
    if graph.timeline and graph.events and not timeline.censored:
        stated.append("censoring: none, as every unit's rows run to an event or to the last period")
    if timeline.is_series:
        stated.append(f"the series starts from its observed values at time {show_time(timeline, unrolled.first)}")
    assumed = [*_selection_claims(read, graph, timeline)]
    over_time = Judgement("assumed" if assumed else "identified", (reason,), (*assumed, *stated))
    return weakest([over_time, judge.learned([graph.nodes[name] for name in term.needed])])


def _parents(name: str, graph: Graph) -> tuple[str, ...]:
    """A node's parents over time: that of a lag is the node that it is the lag of."""
    if name not in graph.nodes:
        return ()
    return (graph.lags[name].node,) if name in graph.lags else graph.nodes[name].parents


def _deepest_lag(name: str, graph: Graph) -> int:
    """In how many periods a random node has a mechanism of its own, for want of a lag."""
    parents = graph.nodes[name].parents if name in graph.nodes and not graph.nodes[name].formula else ()
    return max((graph.lags[parent].periods for parent in parents if parent in graph.lags), default=0)


def _lags_of_formula(name: str, graph: Graph) -> list[str]:
    return [parent for parent in graph.nodes[name].parents if parent in graph.lags and graph.nodes[name].formula]


def _selection_claims(read: set[str], graph: Graph, timeline: Timeline) -> Iterator[str]:
    """What it takes to learn from histories that are incomplete."""
    seen = "depends only on what was seen before"
    if timeline.censored or (graph.timeline is None and graph.events):
        count = f" ({timeline.censored:,} units)" if timeline.censored else ""
        yield f"censoring: whether a unit's rows stop without an event {seen}{count}"
    if timeline.late:
        yield f"late entry: the {timeline.late:,} units that enter late follow the same mechanisms as the others"
    if timeline.gaps:
        yield f"gaps in time: whether a unit lacks a row {seen} ({timeline.gaps:,} rows)"
    for name in graph.ordered(read.intersection(timeline.missing)):
        yield f"missing at random: whether {name} is missing {seen} ({timeline.missing[name]:,} cells)"


def _steps(needed: tuple[str, ...], unrolled: Unrolled) -> Iterator[str]:
    """The steps of the estimator, for `explain`."""
    model = unrolled.model
    first, last = (show_time(unrolled.timeline, period) for period in (unrolled.first, unrolled.last))
    inputs = [name for name in needed if model.graph.nodes[name].is_input]
    with_inputs = f", with their own {listed(map(show_name, inputs))}" if inputs else ""
    yield f"start from the units at time {first}{with_inputs}"
    for name in (name for name in needed if name not in inputs):
        node = model.graph.nodes[name]
        given = f" | {listed(map(show_name, node.parents), 30)}" if node.parents else ""
        if name in unrolled.timeline.constant:
            yield f"draw {show_name(name)}{given} once"
        elif any(name in group for group in model.graph.confounders):
            yield f"up to time {last}, draw {show_name(name)} given the history, by a mechanism for each period"
        else:
            first_shared = max(_deepest_lag(name, model.graph), starts_apart(name, model.graph, unrolled.timeline))
            how = "a mechanism for each period"
            if first_shared <= unrolled.last:
                how = f"one mechanism from time {show_time(unrolled.timeline, first_shared)} on"
            yield f"up to time {last}, draw {show_name(name)}{given}, by {how}"
    yield "correct each learned mechanism by its cross-fitted scores, weighted by the measure's Riesz representer"
