"""Plans that check whether the data has what an answer needs."""

from dataclasses import dataclass, field
from functools import lru_cache, reduce

from dcgl.arrays import np
from dcgl.data.study import Study
from dcgl.identify.events import Events
from dcgl.identify.worlds import Apply, Instance
from dcgl.model import terms as t
from dcgl.planner.builder import Builder
from dcgl.planner.plan import Beyond, Closed, FactorKey, Guard, Mechanism, Plan
from dcgl.planner.sweeps import row_events

LEAST_CLUSTERS = 3
"""Fewer in an arm cannot show how much clusters differ."""
LEAST_MISSING = 0.01
"""A node that misses a smaller share of its cells is not checked for where it misses them."""
MAX_INCOMPLETE = 3
"""Of many nodes with missing cells, all are seldom present at once even where each often is."""
FAR = 0.25
"""A judgement: a value that lies beyond the data by this share of its range is far beyond it."""
_ENDS = {"gt": "nanmax", "ge": "nanmax", "lt": "nanmin", "le": "nanmin"}
"""For each comparison, the end of the data past which its bound leaves no row."""


@dataclass
class _Checks:
    """The steps that say whether a unit fails each check, by the check's kind and node."""

    builder: Builder
    steps: dict[tuple[str, str], list[int]] = field(default_factory=dict)

    def add(self, kind: str, name: str, step: Closed | Beyond | Apply, *conditions: int) -> None:
        self.steps.setdefault((kind, name), []).append(self._joined("and", [self.builder.add(step), *conditions]))

    def outputs(self) -> list[int]:
        return [self._joined("or", steps) for steps in self.steps.values()]

    def _joined(self, operator: str, steps: list[int]) -> int:
        return reduce(lambda a, b: self.builder.add(Apply(operator, (a, b))), steps)


def combination_guard(builder: Builder, plan: Plan, evidence: Events) -> list[Guard]:
    """Whether the plan asks a factor about a combination that the data lacks. `builder` is the one that built it."""
    study, checks = builder.study, _Checks(builder)
    for name, mechanism, value in builder.weights.crossings:
        checks.add("strained", name, Closed("strained", (mechanism, value)))
    outer = set(plan.steps.values())
    for step in dict.fromkeys(step for _, step in plan.every_step if isinstance(step, Mechanism)):
        inner = step not in outer and plan.elimination is None
        if not step.factor or not step.predictors or inner or study.graph.nodes[step.node].is_input:
            continue
        if all(study.domains[name].levels for name in step.factor.predictors):
            checks.add("unseen", step.node, Closed("unseen", (builder.add(step),)))
        if most_incomplete(study, step.factor):
            checks.add("unrecorded", step.node, Closed("unrecorded", (builder.add(step),)))
    return [Guard(builder.plan(checks.outputs(), [evidence]), tuple(checks.steps))] if checks.steps else []


def most_incomplete(study: Study, key: FactorKey) -> list[str]:
    """The few nodes of a factor whose missing cells could leave a part of the population with no rows for it."""
    if not study.missing_cells or any(study.graph.nodes[name].latent for name in study.graph.sources(key.predictors)):
        return []
    least = LEAST_MISSING * study.table.size if study.table else 0
    names = [
        name for name in study.graph.sources([key.target, *key.predictors]) if study.missing_cells.get(name, 0) > least
    ]
    return sorted(names, key=lambda name: (-study.missing_cells[name], name))[:MAX_INCOMPLETE]


def value_guard(builder: Builder, factors: list[FactorKey], evidence: Events) -> list[Guard]:
    """Whether the values that are assigned or observed upstream of these factors are ones that the data shows."""
    graph, table, unfolded = builder.study.graph, builder.study.table, builder.unfolded
    if table is None:
        return []
    checks, worlds = _Checks(builder), unfolded.worlds
    learners, held = {key.target for key in factors}, {name for key in factors for name in key.regime.held}
    upstream = graph.ancestors(learners)
    for assignment, world, value in unfolded.assignments:
        affected = learners & graph.descendants(graph.children[assignment.node])
        if affected and assignment.node in table.values:
            _check_assignment(checks, assignment.node, world, value, affected, assignment.node in held)
    for number, instance in worlds.instances(exact := unfolded.evidence.exact | unfolded.point.exact).items():
        name = instance.node
        if name in table.values and exact[number] in worlds.fixed and name in upstream:
            checks.add("beyond", name, Beyond(name, (exact[number],)))
            beside = (name in key.predictors and {*graph.nodes[name].parents} & {*key.predictors} for key in factors)
            if number in unfolded.evidence.exact and not row_events(unfolded.measure) and any(beside):
                checks.add("odd", name, Closed("strained", (builder.mechanism(instance), exact[number])))
    for number, instance in worlds.instances(ranges := unfolded.evidence.ranges).items():
        name = instance.node
        if name in table.values and name in upstream:
            for comparison, bound in ranges[number]:
                if comparison in _ENDS and bound in worlds.fixed:
                    end = worlds.constant(float(getattr(np, _ENDS[comparison])(table.values[name])))
                    checks.add("beyond", name, Apply(comparison[0] + "t", (bound, end)))
    if not checks.steps:
        return []
    outputs = checks.outputs()
    return [
        Guard(
            builder.plan(outputs, [builder.place_inputs(outputs, evidence, Events(), rough=True)]), tuple(checks.steps)
        )
    ]


def _check_assignment(checks: _Checks, name: str, world: t.World, value: int, affected: set[str], held: bool) -> None:
    """`held` says that the answer comes from the rows in which an experiment sets the node."""
    builder = checks.builder
    study, worlds, node = builder.study, builder.unfolded.worlds, builder.study.graph.nodes[name]
    natural = worlds.natural(name, world)
    seen = worlds.pins.get(natural)
    if value in (natural, seen):
        return
    checks.add("beyond", name, Beyond(name, (value,)))
    if not (study.domains[name].closed or value in worlds.fixed):
        checks.add("far", name, Beyond(name, (value,), margin=FAR))
    has_clusters = study.table is not None and study.table.clusters is not None
    if has_clusters and study.domains[name].levels and (rare := _levels_in_few_clusters(study, name)):
        checks.add("clusters", "", Apply("in", (value, *map(worlds.constant, rare))))
    # An experiment gives every unit a chance of each value that it tries.
    untried = Beyond(name, (value,), when_set=True) if any(name in regime for regime in study.regimes) else None
    if held or any(all(node in regime for regime in study.regimes) for node in study.graph.ancestors([name])):
        if untried:
            checks.add("unusual", name, untried)
        return
    instance = worlds.steps[natural]
    if node.formula or node.is_input or not isinstance(instance, Instance):
        others = tuple(sorted(_companions(builder, name, affected)))
        mechanism = builder.conditional(
            FactorKey(name, others, rough=True), [worlds.value(other, world) for other in others]
        )
    else:
        mechanism = builder.mechanism(instance, world)
    differs = [] if seen is None else [builder.add(Apply("ne", (value, seen)))]
    differs += [builder.add(untried)] if untried else []
    checks.add("unusual", name, Closed("unusual", (mechanism, value)), *differs)
    if study.domains[name].closed and not node.is_written:
        checks.add("determined", name, Closed("doubtful", (mechanism, value)), *differs)
    if node.is_written and node.parents and not node.formula:
        checks.add("impossible", name, Closed("impossible", (mechanism, value)), *differs)


@lru_cache(maxsize=1)
def _levels_in_few_clusters(study: Study, name: str) -> tuple[float, ...]:
    table = study.table
    assert table is not None and table.clusters is not None
    pairs = np.unique(np.column_stack([table.values[name], table.clusters])[~np.isnan(table.values[name])], axis=0)
    levels, clusters = np.unique(pairs[:, 0], return_counts=True)
    return tuple(levels[clusters < LEAST_CLUSTERS].tolist())


def _companions(builder: Builder, name: str, affected: set[str]) -> set[str]:
    """What stands in for the parents of an input or a deterministic node: the others that act beside it."""
    graph, table = builder.study.graph, builder.study.table
    assert table is not None
    if graph.nodes[name].is_input:
        others = graph.ancestors(affected).intersection(graph.inputs)
    else:
        others = {parent for child in affected for parent in graph.nodes[child].parents}
    return (others - graph.descendants([name])) & table.values.keys()
