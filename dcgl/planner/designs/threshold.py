"""Regression discontinuity: under `continuous(x)`, a mean at a threshold is a limit from the side whose rules agree
with its world (Hahn, Todd and van der Klaauw 2001)."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import product

from dcgl.diagnostics import listed
from dcgl.identify.verdict import Judgement, refusal, weakest
from dcgl.model import terms as t
from dcgl.model.dates import Date
from dcgl.model.graph import Assumption, closure
from dcgl.model.printer import show_level, show_name
from dcgl.planner.designs.limits import SIDES, Discontinuity, Limit
from dcgl.planner.designs.question import Question
from dcgl.planner.designs.threshold_rules import ScoreRules, Threshold, nudge
from dcgl.planner.estimand import Estimand, rewritten
from dcgl.planner.ranges import point
from dcgl.planner.sweeps import axis_of, row_events, variables_in
from dcgl.planner.term_builder import TermBuilder, conjuncts

MAX_CASES = 256
"""How many combinations of swept thresholds and assignments are resolved one by one."""


def estimand(question: Question) -> Estimand | None:
    """A measure that sets what a rule of an assumed running variable decides: its limits, or else a refusal."""
    graph, measure = question.judge.study.graph, question.measure
    named = {*t.names_in(measure, ()), *_assigned(measure)}
    running = [assumption.cause for assumption in question.assumptions if assumption.kind == "continuous"]
    if not (running and named <= question.judge.observed.graph.nodes.keys()):
        return None
    moved = graph.descendants(_assigned(measure)) & graph.ancestors(t.names_in(measure, ()))
    if not any(graph.nodes[name].is_learned for name in moved):
        return None
    refusals = []
    for name in running:
        if name in question.judge.observed.graph.nodes and _is_about_rule(question, name):
            restated = _over_sweeps(question, name)
            if isinstance(restated, Estimand):
                return restated
            if restated:
                refusals.append(
                    restated if _crosses_rule(question, name, moved) else _unless_identified(restated, question)
                )
    is_left_to_others = any(assumption.kind in ("monotone", "linear", "model") for assumption in question.assumptions)
    reason = next(filter(None, refusals), None)
    return Estimand(reason) if reason and not is_left_to_others else None


def hint(question: Question) -> str | None:
    """What to assume and what to ask, if a rule with a threshold decides, or sways, a node that the measure sets."""
    study, measure = question.judge.study, question.measure
    graph, assigned = study.graph, _assigned(measure) & study.graph.nodes.keys()
    assumed = [assumption.cause for assumption in question.assumptions if assumption.kind == "continuous"]
    affected = graph.descendants(assigned) - assigned
    outcome = next((name for name in t.names_in(measure, (t.Assignment,)) if name in affected), "")
    for treatment in graph.ordered(assigned):
        for rule in (name for name in (treatment, *graph.nodes[treatment].parents) if graph.nodes[name].formula):
            for score in assumed or graph.ordered(graph.ancestors([rule]) - {rule}):
                rules, domain = ScoreRules(study, score), study.domains[score]
                steps = [] if domain.closed or graph.nodes[score].latent else rules.steps(rules.mechanisms([rule]))
                if cutoffs := [cutoff for step in steps for cutoff in rules.jumps(step)]:
                    cutoff = min(cutoffs, key=abs)
                    place = f"{show_name(score)} = {show_level(Date(cutoff) if domain.date else cutoff)}"
                    effects = (f"cate({show_name(rule)}, {show_name(name)}, {place})" for name in (outcome, treatment))
                    ask = f"ask at the threshold: {next(effects) if rule == treatment else ' / '.join(effects)}"
                    add = f"if nothing else jumps there, add `assume continuous({show_name(score)})` and"
                    return ask if assumed else f"{add} {ask}"
    return None


def _assigned(measure: t.Measure) -> set[str]:
    return {part.node for part in t.assignments_in(measure)}


def _is_about_rule(question: Question, running: str) -> bool:
    """Whether a measure sets what the score may decide; or asks at a value of a score that has no rule written."""
    rules = ScoreRules.of(question.judge.study, running)
    if _assigned(question.measure) & rules.downstream:
        return True
    is_at_value = any(rules.solved(rules.expanded(event)) is not None for event in conjuncts(question.measure.evidence))
    is_score_set = bool(_assigned(question.measure) & rules.study.graph.ancestors([running]))
    return is_at_value and not is_score_set and not rules.has_steps


def _crosses_rule(question: Question, running: str, moved: set[str]) -> bool:
    """Whether a conditioner reads the score beside a rule that is set, so that the graph could only extrapolate."""
    graph, assigned = question.judge.study.graph, _assigned(question.measure)
    scores = graph.sources([running])
    rules = {name for name in assigned if graph.nodes[name].formula and scores <= graph.sources([name])}

    def inputs(name: str) -> tuple[str, ...]:
        return graph.nodes[name].parents if graph.nodes[name].formula and name not in assigned else ()

    read = (closure(graph.nodes[name].parents, inputs) for name in moved if not graph.nodes[name].is_written)
    return any(names & rules and names & scores for names in read)


def _unless_identified(refused: Judgement, question: Question) -> Judgement | None:
    return None if refused.gap and question.resolve(question.measure).term else refused


def _over_sweeps(question: Question, running: str) -> Estimand | Judgement | None:
    """Where the threshold or an assignment is swept, each value is resolved apart, and the point looks its own up."""
    measure, build = question.measure, question.build
    if isinstance(whole := _restated(question, running), Estimand):
        return whole
    deciding = [*measure.evidence, *t.assignments_in(measure)]
    names = set().union(*map(variables_in, deciding))
    sweeps = [
        sweep for sweep in question.sweeps if sweep.name in names and isinstance(sweep.values, t.Vector | t.LevelsOf)
    ]
    axes = [axis_of(sweep, build.study, lambda *_: 0.0) for sweep in sweeps]
    cases = list(
        product(*([t.Const(level, span=build.span) for level in axis] for axis in axes if isinstance(axis, list)))
    )
    if not sweeps or not 0 < len(cases) <= MAX_CASES:
        return whole
    variables: tuple[t.Term, ...] = tuple(t.Swept(sweep.name, span=build.span) for sweep in sweeps)
    judgements, terms = [], []
    for case in cases:
        fixed = rewritten(measure, dict(zip(variables, case, strict=True)).get)
        assert isinstance(fixed, t.Measure)
        if not isinstance(restated := _restated(replace(question, measure=fixed), running), Estimand):
            return restated or whole
        assert restated.term is not None
        judgements.append(restated.judgement)
        terms.append(restated.term)
    table = t.Lookup(variables, t.Keys(tuple(cases)), tuple(terms), span=build.span)
    return Estimand(weakest(judgements), table, point(table))


def _restated(question: Question, running: str) -> Estimand | Judgement | None:
    """The measure as arithmetic on limits, or why it is not that. None if, away from any threshold, it only sets what
    the rules give anyway."""
    study, measure, build = question.judge.study, question.measure, question.build
    graph, rules, claim = study.graph, ScoreRules.of(study, running), str(Assumption("continuous", running))

    def refused(reason: str, advice: str | None = None) -> Judgement:
        usual = f"give as evidence a value of {running} at which a rule jumps, and whatever else that rule reads"
        return refusal(reason, advice or hint(question) or usual, "identity", [running, *_assigned(measure)])

    events = list(conjuncts(measure.evidence))
    solutions = {event: value for event in events if (value := rules.solved(rules.expanded(event))) is not None}
    if len(set(solutions.values())) != 1:
        return refused(f"{claim} settles measures at a threshold of {running} and nowhere else")
    events = [event for event in events if event not in solutions]
    threshold = _threshold(rules, solutions.popitem()[1], events, _assigned(measure))
    if not threshold.jumping:
        if all(threshold.agrees(term, threshold.value) for term in (*measure.args, *events)):
            return None
        if rules.has_steps:
            return refused(f"{claim} settles measures at a threshold, and no formula jumps where it is asked")
        example = f"node {show_name(min(_assigned(measure)))} = {show_name(running)} >= ..."
        return refusal(f"no formula jumps in {running}, so {claim} settles nothing", f"write the rule out: {example}")
    if measure.kind not in ("E", "P"):
        return refused(f"{claim} settles means and probabilities", "ask for E(...), or for P(... <= v) over some v")
    assignments = t.assignments_in(measure)
    is_nested = any(isinstance(part, t.In) for assignment in assignments for part in t.walk(assignment))
    inner = any(isinstance(part, t.Measure | t.Reduce | t.DesignTerm) for part in [*t.walk(measure)][1:])
    if is_nested or inner or row_events(measure):
        return refused(f"{claim} settles no measure that reads a row as an event, a nested world or another measure")
    if selected := graph.ordered(study.selected & graph.descendants(threshold.jumping)):
        advice = "keep the rows on both sides, whatever became of them"
        return refused(f"`where` selects rows by {selected[0]}, which the threshold affects", advice)

    if build.term(0.0) in (given := _at_threshold(events, threshold)):
        return refused(f"no unit at this value of {running} fits the evidence")
    at = _discontinuity(threshold, running, [build.target(measure), *events], given, build)
    if (term := _limits(build.target(measure), events, threshold, at)) is None:
        return refused(*_why_no_side(threshold, measure, events))
    outcomes = [part.outcome for part in t.walk(term) if isinstance(part, Limit)]
    read = {running, *(name for part in (*outcomes, *at.given, *at.above) for name in t.names_in(part))}
    if lacking := graph.ordered(read - (study.table.values if study.table else build.study.graph.nodes).keys()):
        return refused(f"{lacking[0]} has no column, so its rows cannot be compared across the threshold")
    reason = (
        f"the units just above and just below the threshold of {running} differ only by {listed(_rules(threshold))}"
    )
    assumed = Judgement("assumed", (reason,), (claim,))
    return Estimand(weakest([assumed, question.judge.at_random(read)]), term, point(term))


def _threshold(rules: ScoreRules, value: float, events: list[t.Term], assigned: set[str]) -> Threshold:
    """The rules around the value. Over whole numbers, a rule that changes just before it is one at the value."""
    graph, table = rules.study.graph, rules.study.table
    threshold = Threshold(rules, value, value - nudge(value), value + nudge(value))
    is_whole = table and rules.score in table.values and not (table.values[rules.score] % 1 > 0).any()
    if not threshold.jumping and is_whole and value % 1 == 0:
        threshold = replace(threshold, below=value - 1)
    affected = graph.descendants([*threshold.jumping, *assigned])
    known = (event for event in _at_threshold(events, threshold) if affected.isdisjoint(t.names_in(event)))
    return replace(threshold, known=tuple(filter(t.names_in, known)))


def _at_threshold(events: Iterable[t.Term], threshold: Threshold) -> list[t.Term]:
    """What the events say of the other nodes, once the score is at the threshold."""
    unknowing = replace(threshold, known=())
    reduced = conjuncts(unknowing.reduced(threshold.rules.expanded(event), threshold.value) for event in events)
    return [event for event in reduced if event != t.Const(1.0, span=event.span)]


def _discontinuity(
    threshold: Threshold, running: str, read: list[t.Term], given: list[t.Term], build: TermBuilder
) -> Discontinuity:
    """The rows around the threshold, with no outcome yet. A side ends at the next rule upstream of what is `read`."""
    rules, graph = threshold.rules, threshold.rules.study.graph
    upstream = graph.ancestors(name for term in read for name in t.names_in(term, (t.Assignment,)))
    random = [name for name in upstream if not graph.nodes[name].formula]
    steps = rules.steps(threshold.reduced(term, None) for term in rules.mechanisms(random))
    scale = rules.expanded(build.var(running))
    above, below = (
        tuple(build.op("eq", step, float(rules.evaluated(step, near))) for step in steps)
        for near in (threshold.above, threshold.below)
    )
    cutoff = float(rules.evaluated(scale, threshold.value))
    if rules.evaluated(scale, threshold.above) < cutoff:
        running, cutoff = rules.score, threshold.value
    scores = graph.sources([running])
    smooth = build.study.graph.nodes.keys() - graph.descendants(threshold.jumping) - {running}
    unaffected = graph.ordered(name for name in smooth if len(scores) > 1 or not graph.sources([name]) <= scores)
    cutoff = Date(cutoff) if build.study.domains[running].date else cutoff
    return Discontinuity(running, cutoff, tuple(given), (), above, below, unaffected, span=build.span)


def _limits(target: t.Term, events: list[t.Term], threshold: Threshold, at: Discontinuity) -> t.Term | None:
    """The mean of the target as one limit; or, if its worlds lie on both sides, as a linear combination of limits."""
    for side, near in zip(SIDES, (threshold.above, threshold.below), strict=True):
        if all(threshold.agrees(term, near) for term in (target, *events)):
            outcome = threshold.reduced(threshold.rules.expanded(target), threshold.value)
            limit = Limit(outcome, side, replace(at, outcomes=(outcome,)), span=at.span)
            return limit if t.names_in(outcome) else outcome
    match target:
        case t.Op("add" | "sub" | "neg", args):
            pass
        case t.Op("mul", args) if not all(map(t.names_in, args)):
            pass
        case t.Op("div", args) if not t.names_in(args[1]):
            pass
        case _:
            return None
    parts = [_limits(arg, events, threshold, at) if t.names_in(arg) else arg for arg in args]
    return replace(target, args=tuple(filter(None, parts))) if all(parts) else None


def _rules(threshold: Threshold) -> list[str]:
    """The nodes that jump of themselves, and not through another."""
    graph = threshold.rules.study.graph
    return [name for name in threshold.jumping if (graph.ancestors([name]) - {name}).isdisjoint(threshold.jumping)]


def _why_no_side(threshold: Threshold, measure: t.Measure, events: list[t.Term]) -> tuple[str, str | None]:
    """The reason that neither side shows a part of the measure, and a hint if the usual one will not do."""
    rules, graph = threshold.rules, threshold.rules.study.graph
    assigned, affected = graph.ordered(_assigned(measure)), graph.descendants(threshold.jumping)
    if random := [name for name in assigned if not graph.nodes[name].formula]:
        return f"no formula decides {random[0]}, so neither side of the threshold shows it set for everyone", None
    given = (name for event in _at_threshold(events, threshold) for name in t.names_in(event))
    if later := graph.ordered(affected.intersection(given)):
        advice = "give evidence only on nodes that the threshold cannot affect"
        return (
            f"the threshold affects {later[0]}, so the evidence picks other units on one side than on the other",
            advice,
        )
    for name in threshold.jumping:
        limits = (
            threshold.reduced(term, near)
            for term in rules.mechanisms([name])
            for near in (threshold.above, threshold.below)
        )
        others = graph.ordered(other for term in limits for other in t.names_in(term))
        if others and graph.nodes[name].formula and affected.isdisjoint(others):
            advice = (
                f"give {listed(others)} as evidence, for the units whom the threshold decides; or, if it moves with "
                "them, make the distance from it a node, and assume that to be continuous"
            )
            return f"{name} also depends on {listed(others)}, so the threshold does not decide it for everyone", advice
    upstream = graph.ancestors(t.names_in(measure, (t.Assignment,)))
    if unset := [name for name in _rules(threshold) if name in upstream and name not in assigned]:
        advice = "set them together, to their values on one side, as in y[a = 1, b = 1] - y[a = 0, b = 0]"
        return f"{unset[0]} jumps at the same threshold as {assigned[0]}, so their effects cannot be told apart", advice
    advice = (
        f"ask for a mean in one world, or a difference of two, with {listed(assigned)} at a value that it has there"
    )
    return "no unit on either side of the threshold shows the worlds that are asked about", advice
