"""Verdicts for whole queries, and a strategy for each of their measures."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, reduce
from itertools import product

from dcgl.data.study import Study
from dcgl.diagnostics import Log, error
from dcgl.identify.districts import Districts, districts_of
from dcgl.identify.events import Events, RowNodes, Unfolded, unfold
from dcgl.identify.judge import Judge
from dcgl.identify.verdict import Judgement, weakest
from dcgl.identify.worlds import Apply, Instance
from dcgl.model import terms as t
from dcgl.model.graph import Query
from dcgl.planner.builder import Builder
from dcgl.planner.plan import Beyond, Closed, Guard, Mechanism, Plan, Strategy
from dcgl.planner.sweeps import Rows, row_events, rows_of

METHODS = ("enumeration", "sampling", "likelihood weighting", "abduction")


@dataclass(frozen=True)
class Planner:
    study: Study
    finite: Mapping[str, int] = field(default_factory=dict)
    """Nodes whose fitted unit has turned out to have few levels, and how many."""

    @cached_property
    def districts(self) -> Districts:
        return districts_of(self.study)

    def measures(self, query: Query, log: Log) -> Iterator[tuple[t.Measure, RowNodes]]:
        """Each measure in the query, once for each set of nodes that its rows give."""
        terms = [each for root in (*query.sweeps, query.term) for each in t.walk(root)]
        rows: dict[str, Rows] = {
            each.name: rows_of(each.values, self.study, log)
            for each in terms
            if isinstance(each, t.Sweep) and isinstance(each.values, t.RowsOf)
        }
        for each in terms:
            if isinstance(each, t.Field) and (table := rows[each.row].table) and each.node not in table.values:
                raise error("unknown-column", each.span, f"these rows have no column for {each.node}")
        for measure in dict.fromkeys(each for each in terms if isinstance(each, t.Measure)):
            names = row_events(measure)
            for patterns in product(*(rows[name].patterns for name in names)):
                yield measure, dict(zip(names, patterns, strict=True))

    def judge(self, query: Query, log: Log) -> Judgement:
        judge = Judge(self.study, self.districts, self.study.graph.options.updated(query.settings))
        judgements = [judge.measure(measure, rows) for measure, rows in self.measures(query, log)]
        return weakest(judgements + [judge.param(name) for name in t.params_in(query.term)])

    def strategy(self, measure: t.Measure, rows: RowNodes, synthetic: bool = False) -> Strategy:
        """`synthetic` draws the inputs from their fitted density, and not from the rows."""
        unfolded = unfold(measure, rows, self.study)
        assignments = unfolded.worlds.assignments()
        builder = Builder(self.study, self.districts, self.finite, unfolded)
        evidence = builder.prepare(unfolded.targets, unfolded.point, synthetic)
        close, branch = measure.kind in ("E", "P"), measure.kind != "sample"
        plan = builder.plan(unfolded.targets, [evidence, unfolded.point], close, branch)
        alone = builder.plan([], [evidence]) if measure.kind.endswith("density") else None
        return Strategy(plan, alone, self._guard(unfolded, assignments, plan))

    def _guard(
        self, unfolded: Unfolded, assignments: list[tuple[t.Assignment, t.World, int]], plan: Plan
    ) -> Guard | None:
        """Checks of the values that are assigned or observed upstream of a conditioner."""
        graph, worlds, table = self.study.graph, unfolded.worlds, self.study.table
        learners = {key.target for key in plan.factors}
        if not learners or table is None:
            return None
        builder = Builder(self.study, self.districts, self.finite, unfolded)
        checks: dict[tuple[str, str], list[int]] = {}

        def check(kind: str, name: str, step: Closed | Beyond, *conditions: int) -> None:
            both = reduce(lambda a, b: builder.add(Apply("and", (a, b))), conditions, builder.add(step))
            checks.setdefault((kind, name), []).append(both)

        for assignment, world, value in assignments:
            name, node = assignment.node, graph.nodes[assignment.node]
            affected = learners & graph.descendants(graph.children[name])
            if not affected or name not in table.values:
                continue
            natural = worlds.natural(name, world)
            seen = worlds.pins.get(natural)
            if value in (natural, seen):
                continue
            differs = [] if seen is None else [builder.add(Apply("ne", (value, seen)))]
            instance = worlds.steps[natural]
            if node.formula or node.is_input or not isinstance(instance, Instance):
                mechanism = builder.conditional(name, self._companions(name, affected), world)
            elif node.is_written and name in self.districts.confounded:
                continue
            else:
                mechanism = builder.mechanism(instance, world)
            check("unusual", name, Closed("unusual", (mechanism, value)), *differs)
            check("beyond", name, Beyond(name, (value,)))
            if node.is_written and node.parents and not node.formula:
                check("impossible", name, Closed("impossible", (mechanism, value)))
        for number, value in (unfolded.evidence.exact | unfolded.point.exact).items():
            name = worlds.instances([number])[number].node
            if name in table.values and value in worlds.fixed and learners & graph.descendants([name]):
                check("beyond", name, Beyond(name, (value,)))
        for step in plan.steps.values():
            if not isinstance(step, Mechanism) or not step.factor or graph.nodes[step.node].is_input:
                continue
            if step.predictors and all(self.study.domains[each].levels for each in step.factor.predictors):
                check("unseen", step.node, Closed("unseen", (builder.add(step),)))
        if not checks:
            return None
        outputs = [reduce(lambda a, b: builder.add(Apply("or", (a, b))), steps) for steps in checks.values()]
        return Guard(builder.plan(outputs, [builder.prepare(outputs, Events())]), tuple(checks))

    def _companions(self, name: str, affected: set[str]) -> set[str]:
        """What stands in for the parents of an input or a deterministic node: the others that act beside it."""
        graph, table = self.study.graph, self.study.table
        assert table is not None
        if graph.nodes[name].is_input:
            others = graph.ancestors(affected).intersection(graph.inputs)
        else:
            others = {parent for each in affected for parent in graph.nodes[each].parents}
        return {
            each for each in others - graph.descendants([name]) if each in table.values and each not in self.study.gaps
        }


def method_of(strategies: list[Strategy]) -> str | None:
    """The most involved routine among them."""
    return max((each.plan.method for each in strategies), key=METHODS.index, default=None)
