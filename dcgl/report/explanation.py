"""A query's plan in words."""

from dcgl.diagnostics import Log, listed
from dcgl.identify.worlds import Apply, Known
from dcgl.model import terms as t
from dcgl.model.graph import Query
from dcgl.model.printer import OPERATORS, show, show_name, show_world
from dcgl.planner.plan import Cell, Closed, Draw, Mechanism, Plan
from dcgl.planner.planner import Planner


def explain(query: Query, planner: Planner, refused: bool) -> list[str]:
    lines = [f"estimand: {' '.join(map(show, (query.term, *query.sweeps)))}"]
    measures = list(planner.measures(query, Log()))
    for measure, rows in [] if refused else measures:
        plan = planner.strategy(measure, rows).plan
        if len(measures) > 1:
            lines.append(
                f"measure: {show(measure)}"
                + "".join(f", where {row} gives {listed(nodes)}" for row, nodes in rows.items())
            )
        lines += ["  " * (len(measures) > 1) + line for line in _describe(measure, plan, planner)]
    return lines


def _describe(measure: t.Measure, plan: Plan, planner: Planner) -> list[str]:
    graph = planner.study.graph
    named = dict.fromkeys(each.world for each in t.walk(measure) if isinstance(each, t.In) and each.world)
    read = {plan.names[number].body for number in plan.steps if number in plan.names}
    used = {step.node for step in plan.steps.values() if isinstance(step, Mechanism | Cell)} | set(t.names_in(measure))
    used |= {each.name for each in read if isinstance(each, t.Var)} | {each.node for world in named for each in world}
    used |= {name for key in plan.factors for name in key.predictors}
    lines = [f"worlds: {', '.join(['actual', *(f'[{show_world(world)}]' for world in named)])}"]
    lines.append(f"pruned: {listed((name for name in graph.nodes if name not in used), 30) or 'nothing'}")
    lines.append(f"routine: {plan.method}")
    steps = [f"take {listed(map(show_name, plan.cells), 30)} from the rows of the data"] if plan.cells else []
    for number, step in plan.steps.items():
        if isinstance(step, Draw):
            steps.append(_draw(step, plan))
        elif isinstance(step, Closed):
            value = f" {OPERATORS[step.kind][0]} {_value(step.args[1], plan)}" if step.args[1:] else ""
            steps.append(f"take {'P' if value else 'E'}({_mechanism(step.args[0], plan, value)}) in closed form")
        if number in plan.filters:
            steps.append(f"keep the draws with {_value(number, plan, named=False)}")
    return lines + [f"  {index}. {step}" for index, step in enumerate(steps, 1)]


def _draw(draw: Draw, plan: Plan) -> str:
    if draw.value is not None:
        abducts = ", and abduct its noise" if draw.shared else ""
        return (
            f"weigh by the likelihood of {_mechanism(draw.mechanism, plan, f' = {_value(draw.value, plan)}')}{abducts}"
        )
    bounds = "".join(f", confined to {OPERATORS[name][0]} {_value(bound, plan)}" for name, bound in draw.bounds)
    verb = {"sample": "sample", "enumerate": "enumerate", "abduct": "compute"}[draw.how]
    return f"{verb} {_mechanism(draw.mechanism, plan)}{bounds}{', with the noise that its worlds share' * draw.shared}"


def _mechanism(number: int, plan: Plan, value: str = "") -> str:
    step = plan.steps[number]
    assert isinstance(step, Mechanism)
    given = []
    for name, arg in zip(step.factor.predictors if step.factor else (), step.predictors, strict=True):
        text = _value(arg, plan)
        given.append(text if text.partition("[")[0] == show_name(name) else f"{show_name(name)} = {text}")
    given += [f"{name} = {listed((_value(arg, plan) for arg in args), 4)}" for name, args in step.written]
    return f"{show_name(step.node)}{value}{' | ' * bool(given)}{listed(given)}"


def _value(number: int, plan: Plan, named: bool = True) -> str:
    step = plan.steps[number]
    if isinstance(step, Known):
        return show(step.term)
    if isinstance(step, Apply) and step.name == "same":
        return _value(step.args[0], plan)
    if (origin := plan.names.get(number)) and (named or not isinstance(step, Apply)):
        return show(origin if origin.world else origin.body)
    assert isinstance(step, Apply)
    args = [_value(arg, plan) for arg in step.args[: len(step.keys.rows[0]) if step.keys else None]]
    symbol = "=" if step.name == "near" else OPERATORS.get(step.name, ("",))[0]
    return f"({f' {symbol} '.join(args)})" if symbol else f"{step.name}({listed(args, 4)})"
