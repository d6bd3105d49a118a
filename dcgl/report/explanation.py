"""A query's plan in words."""

from collections.abc import Iterable

from dcgl.diagnostics import Log, listed
from dcgl.identify.worlds import Apply, Known
from dcgl.model import terms as t
from dcgl.model.graph import Query
from dcgl.model.printer import OPERATORS, show, show_name, show_world
from dcgl.planner.estimand import Estimand
from dcgl.planner.influence.derivation import Influence, estimator_of
from dcgl.planner.orientations import arrows_in_words
from dcgl.planner.plan import ROWS, Closed, Divisor, Draw, InputCell, Mechanism, Plan
from dcgl.planner.planner import Planner
from dcgl.planner.policies import policy_steps, validated_policies
from dcgl.planner.resolver import measures, rows_in


def explain(query: Query, estimand: Estimand, planner: Planner) -> list[str]:
    """The lines of `dcgl explain`: the estimand, and each measure's estimator and steps."""
    if estimand.orientations:
        return [line for oriented in estimand.orientations for line in _oriented(query, oriented)]
    lines = [f"estimand: {' '.join(map(show, (estimand.term or query.term, *query.sweeps)))}"]
    if estimand.bounds:
        lines += [f"lower bound: {show(estimand.bounds.low)}", f"upper bound: {show(estimand.bounds.high)}"]
    cases = list(measures([estimand.term] if estimand.term else estimand.terms, rows_in(query, planner.study, Log())))
    for measure, rows in cases:
        plans = planner.strategy(measure, rows).plans
        described = _overview(measure, plans, planner)
        if any(plan.factors or plan.cells for plan in plans):
            described += _estimator(
                planner.influences(measure, rows, planner.study.graph.options.updated(query.settings))
            )
        for index, plan in enumerate(plans, 1):
            routine = f"routine for summand {index}" if len(plans) > 1 else "routine"
            described += [f"{routine}: {plan.method}", *_steps(plan)]
        if len(cases) > 1:
            where = "".join(f", where {row} gives {listed(nodes)}" for row, nodes in rows.items())
            described = [f"measure: {show(measure)}{where}", *(f"  {line}" for line in described)]
        lines += described
    for name in planner.study.graph.policies_in(query.term) if estimand.term else ():
        steps = policy_steps(name, planner.study.graph, bool(validated_policies(query.term, planner.study.graph)))
        lines += [f"policy: {show_name(name)}", *(f"  {index}. {step}" for index, step in enumerate(steps, 1))]
    for term in estimand.designs:
        lines += [f"design: {show(term)}", f"  estimator: {term.estimator}"]
        lines += [f"  {index}. {step}" for index, step in enumerate(term.steps(), 1)]
    return lines


def _oriented(query: Query, estimand: Estimand) -> list[str]:
    assert estimand.planner is not None
    planner = estimand.planner.with_latents if estimand.fits_latents else estimand.planner
    heading = f"if {arrows_in_words(estimand.directions)}: {estimand.judgement.reason}"
    return [heading, *(f"  {line}" for line in explain(query, estimand, planner))]


def _overview(measure: t.Measure, plans: tuple[Plan, ...], planner: Planner) -> list[str]:
    named = dict.fromkeys(part.world for part in t.walk(measure) if isinstance(part, t.In) and part.world)
    used = {*t.names_in(measure, ()), *(assignment.node for world in named for assignment in world)}
    for plan in plans:
        used.update(step.node for _, step in plan.every_step if isinstance(step, Mechanism | InputCell))
        used.update(plan.names[number][0] for number, _ in plan.every_step if number in plan.names)
        used.update(name for key in plan.factors for name in key.predictors)
    worlds = ", ".join(["actual", *(f"[{show_world(world)}]" for world in named)])
    pruned = listed((name for name in planner.study.graph.nodes if name not in used), 30)
    return [f"worlds: {worlds}", f"pruned: {pruned or 'nothing'}"]


def _estimator(summands: list[Influence]) -> list[str]:
    """Its name, and for each stage of a one-step estimator the rows that correct the fit and how they are weighted."""
    lines = []
    for stage in (stage for summand in summands for stage in summand.stages[1:]):
        keys = [*stage.propensities, *stage.ratios]
        weights = [f"P({_conditional(show_name(key.target), map(show_name, key.predictors))})" for key in keys]
        weights += [f"P({show_name(key.target)} is not yet censored)" for key in stage.followed]
        weighted = f", weighted by the inverse of {' '.join(weights)}" if weights else ""
        lines.append(f"  correct {listed(map(show_name, stage.nodes))} by cross-fitted residuals{weighted}")
    return [f"estimator: {estimator_of(summands)}", *dict.fromkeys(lines)]


def _steps(plan: Plan) -> list[str]:
    steps = [f"take {listed(map(show_name, plan.cells), 30)} from the rows of the data"] if plan.cells else []
    if elimination := plan.elimination:
        names = ["the rows" if number == ROWS else _value(number, plan) for number in elimination.order]
        order = listed(names, 30, as_given=True) or "nothing"
        steps.append(f"sum out {order}, in tables of at most {elimination.size:,} entries")
    for number, step in plan.steps.items():
        if isinstance(step, Draw):
            steps.append(_draw(step, plan))
        elif isinstance(step, Closed):
            value = f" {OPERATORS[step.kind][0]} {_value(step.args[1], plan)}" if step.args[1:] else ""
            steps.append(f"take {'P' if value else 'E'}({_mechanism(step.args[0], plan, value)}) in closed form")
        elif isinstance(step, Divisor):
            steps.append("divide by the formula's denominator, found for each draw")
        if number in plan.filters:
            steps.append(f"keep the draws with {_value(number, plan, named=False)}")
    return [f"  {index}. {step}" for index, step in enumerate(steps, 1)]


def _draw(draw: Draw, plan: Plan) -> str:
    if draw.value is not None:
        abducts = ", and abduct its noise" if draw.shared else ""
        return (
            f"weigh by the likelihood of {_mechanism(draw.mechanism, plan, f' = {_value(draw.value, plan)}')}{abducts}"
        )
    bounds = "".join(f", confined to {OPERATORS[name][0]} {_value(bound, plan)}" for name, bound in draw.bounds)
    verb = {"sample": "sample", "enumerate": "enumerate", "abduct": "compute"}[draw.how]
    shared = ", with the noise that its worlds share" if draw.shared else ""
    return f"{verb} {_mechanism(draw.mechanism, plan)}{bounds}{shared}"


def _mechanism(number: int, plan: Plan, value: str = "") -> str:
    step = plan.steps[number]
    assert isinstance(step, Mechanism)
    given = []
    for name, arg in zip(step.factor.predictors if step.factor else (), step.predictors, strict=True):
        text = _value(arg, plan)
        given.append(text if text.partition("[")[0].rstrip("′") == show_name(name) else f"{show_name(name)} = {text}")
    given += [f"{name} = {_arguments(_value(arg, plan) for arg in args)}" for name, args in step.written]
    return _conditional(show_name(step.node) + value, given)


def _conditional(event: str, given: Iterable[str]) -> str:
    return f"{event} | {conditions}" if (conditions := listed(given)) else event


def _value(number: int, plan: Plan, named: bool = True) -> str:
    step = plan.steps.get(number)
    if isinstance(step, Known):
        return show(step.term)
    if isinstance(step, Apply) and step.name == "same":
        return _value(step.args[0], plan)
    if (origin := plan.names.get(number)) and (named or not isinstance(step, Apply)):
        name, world = origin
        return f"{show_name(name)}[{show_world(world)}]" if world else show_name(name)
    assert isinstance(step, Apply)
    args = [_value(arg, plan) for arg in step.args[: len(step.keys.rows[0]) if step.keys else None]]
    symbol = "=" if step.name == "near" else OPERATORS.get(step.name, ("",))[0]
    return f"({f' {symbol} '.join(args)})" if symbol else f"{step.name}({_arguments(args)})"


def _arguments(texts: Iterable[str]) -> str:
    return listed(texts, 4, as_given=True)
