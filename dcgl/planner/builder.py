"""From the parallel-worlds graph to a plan: what is read from rows, observed, enumerated, sampled or left out."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from math import prod

from dcgl.data.study import Study
from dcgl.diagnostics import unsupported
from dcgl.identify.districts import Districts
from dcgl.identify.events import Events, Unfolded
from dcgl.identify.worlds import ACTUAL, Apply, Instance, connected
from dcgl.model import terms as t
from dcgl.model.domains import Domain, of_distribution
from dcgl.model.graph import closure
from dcgl.planner.closed_form import Closer
from dcgl.planner.inputs import lay_out
from dcgl.planner.plan import Cell, Draw, FactorKey, Mechanism, Plan, Step

MAX_EXACT_BRANCHES = 2**18
MAX_BRANCHES_WITH_SAMPLING = 32
MAX_ROWS_WITH_BRANCHES = 4096


@dataclass
class Builder:
    """Builds plans over one unfolded measure. Steps of its own get negative numbers."""

    study: Study
    districts: Districts
    finite: Mapping[str, int]
    """The number of levels of each node whose unit has finitely many."""
    unfolded: Unfolded
    _own: dict[Step, int] = field(default_factory=dict)
    _steps: dict[int, Step] = field(default_factory=dict)

    def add(self, step: Step) -> int:
        number = self._own.setdefault(step, -1 - len(self._own))
        self._steps[number] = step
        return number

    def step(self, number: int) -> Step:
        if number not in self._steps:
            step = self.unfolded.worlds.steps[number]
            self._steps[number] = Draw(self.mechanism(step), step.noise) if isinstance(step, Instance) else step
        return self._steps[number]

    def mechanism(self, instance: Instance, world: t.World = ACTUAL) -> int:
        """A node in a district is conditioned on more than its parents; those nodes are read in `world`."""
        name, predictors = instance.node, instance.parents
        if instance.fresh is not None or self.study.graph.nodes[name].is_written:
            return self.add(Mechanism(name, None, (), instance.written, instance.distribution))
        names = self.districts.predictors.get(name, ())
        if name in self.districts.ties:
            predictors = tuple(self.unfolded.worlds.value(each, world) for each in names)
        return self.add(Mechanism(name, FactorKey(name, names), predictors, instance.written, instance.distribution))

    def conditional(self, name: str, others: Iterable[str], world: t.World = ACTUAL) -> int:
        """The mechanism of a fitted density that is not the node's own."""
        names = tuple(sorted(others))
        values = tuple(self.unfolded.worlds.value(each, world) for each in names)
        return self.add(Mechanism(name, FactorKey(name, names), values))

    def prepare(self, outputs: list[int], point: Events, synthetic: bool = False) -> Events:
        """Settle where the inputs come from. Returns the evidence that bears on the outputs or might be impossible."""
        evidence = self._relevant(outputs + point.steps)
        worlds = self.unfolded.worlds
        used = worlds.instances(
            number for number in self._ancestors(outputs + point.steps + evidence.steps) if number >= 0
        )
        inputs = {each.node: number for number, each in used.items() if self._is_input(number)}
        roles: dict[str, list[str]] = defaultdict(list)
        for name in sorted(inputs):
            value = (evidence.exact | point.exact).get(inputs[name])
            given = "observed" if inputs[name] in evidence.exact else "scored"
            roles["free" if value is None else given if value in worlds.fixed else "solved"].append(name)
        layout = lay_out(self.study, roles["observed"], roles["scored"], roles["solved"], roles["free"], synthetic)
        for name in layout.from_rows:
            self._steps[inputs[name]] = Cell(name)
        for name, others in layout.fitted.items():
            self._steps[inputs[name]] = Draw(self.conditional(name, others), used[inputs[name]].noise)
        given_inputs = {inputs[name] for name in layout.taken_as_given}
        for number in given_inputs:
            self._steps[number] = Apply("same", (evidence.exact[number],))
        return replace(evidence, exact={key: value for key, value in evidence.exact.items() if key not in given_inputs})

    def plan(self, outputs: list[int], events: list[Events], close: bool = False, branch: bool = True) -> Plan:
        """`close` allows closed forms, which keep the outputs' means alone. `branch` allows enumeration."""
        imposed, filters = self._impose(events)
        slopes = [slope for each in events for slope in each.slopes]

        def step(number: int) -> Step:
            return imposed.get(number) or self.step(number)

        weighed = [*imposed, *filters, *slopes]
        if close:
            closer = Closer(step, self.add, self.unfolded.worlds.constant(1.0))
            outputs = [closer.close(output, closer.noises(*weighed)) for output in outputs]
        steps = {number: step(number) for number in closure(weighed + outputs, lambda number: step(number).args)}
        steps = self._schedule(steps, weighed + outputs)
        return Plan(
            self._choose(steps, branch), tuple(outputs), tuple(filters), tuple(slopes), self.unfolded.worlds.origins
        )

    def _ancestors(self, roots: Iterable[int]) -> set[int]:
        return closure(roots, lambda number: self.step(number).args)

    def _is_input(self, number: int) -> bool:
        step = self.unfolded.worlds.steps[number]
        return isinstance(step, Instance) and step.fresh is None and self.study.graph.nodes[step.node].is_input

    def _relevant(self, roots: list[int]) -> Events:
        evidence, fixed = self.unfolded.evidence, self.unfolded.worlds.fixed
        links: dict[int, Iterable[Hashable]] = {}
        fallible = list(evidence.filters)
        for number in self._ancestors(roots + evidence.steps) - fixed:
            step = self.step(number)
            links[number] = own = [arg for arg in (*step.args, evidence.exact.get(number, number)) if arg not in fixed]
            if isinstance(step, Draw):
                own.append(("inputs",) if self._is_input(number) else step.noise)  # type: ignore[arg-type]
            elif isinstance(step, Mechanism) and step.factor is None:
                fallible.append(number)
        kept = connected(roots + fallible + evidence.slopes, links)
        exact = {number: value for number, value in evidence.exact.items() if number in kept}
        return replace(
            evidence, exact=exact, ranges={key: each for key, each in evidence.ranges.items() if key in kept}
        )

    def _impose(self, events: list[Events]) -> tuple[dict[int, Step], list[int]]:
        """The draws that the events fix or confine, and the conditions that remain to be checked."""
        imposed: dict[int, Step] = {}
        filters = [each for group in events for each in group.filters]
        for number, value in (pair for group in events for pair in group.exact.items()):
            if isinstance(draw := self.step(number), Draw):
                imposed[number] = replace(draw, how="observe", value=value)
            else:
                filters.append(self.add(Apply("eq", (number, value))))
        for number, comparisons in (pair for group in events for pair in group.ranges.items()):
            if isinstance(draw := self.step(number), Draw) and number not in imposed and not self._levels(draw):
                imposed[number] = replace(draw, bounds=tuple(comparisons))
            else:
                filters += [self.add(Apply(name, (number, bound))) for name, bound in comparisons]
        return imposed, filters

    def _schedule(self, steps: dict[int, Step], roots: list[int]) -> dict[int, Step]:
        """The steps in an order in which they can run, with evidence on a node's noise before its other uses."""
        siblings: dict[Hashable, list[int]] = defaultdict(list)
        for number, step in sorted(steps.items()):
            if isinstance(step, Draw):
                siblings[step.noise].append(number)
        needs = {number: list(step.args) for number, step in steps.items()}
        for group in siblings.values():
            draws = {number: draw for number in group if isinstance(draw := steps[number], Draw)}
            group.sort(key=lambda number: (draws[number].how != "observe", not draws[number].bounds))
            for index, number in enumerate(group):
                for earlier in group[:index]:
                    if number not in closure([earlier], needs.__getitem__):
                        needs[number].append(earlier)
                    elif draws[earlier].how == "observe" and not self._domain(draws[earlier]).levels:
                        raise unsupported(
                            self.unfolded.measure.span, "exact evidence on a node in a world that reads it"
                        )
            exact = [number for number in group if draws[number].how == "observe"]
            if len(exact) > 1 and self._domain(draws[exact[0]]).kind == "continuous":
                raise unsupported(self.unfolded.measure.span, "an exact value for one continuous node in two worlds")

        ordered: dict[int, Step] = {}
        pending = list(reversed(roots))
        while pending:
            if lacking := [need for need in needs[pending[-1]] if need not in ordered]:
                pending += reversed(lacking)
            else:
                number = pending.pop()
                ordered[number] = steps[number]
        return ordered

    def _choose(self, steps: dict[int, Step], branch: bool) -> dict[int, Step]:
        """Enumerate all that is finite if that ends the sampling, and otherwise only a little."""
        draws = {number: step for number, step in steps.items() if isinstance(step, Draw)}
        uses = Counter(draw.noise for draw in draws.values())
        settled = {
            each.noise for each in draws.values() if each.how == "observe" and self._domain(each).kind == "continuous"
        }
        gumbel = {each.noise for each in draws.values() if uses[each.noise] > 1 and self._is_unordered(each)}
        costs: dict[Hashable, int] = {}
        for draw in draws.values():
            if draw.how == "sample" and draw.noise not in settled:
                levels = self._levels(draw) if branch and draw.noise not in gumbel else 0
                costs[draw.noise] = costs.get(draw.noise, 1) * levels

        rows = self._rows([step.node for step in steps.values() if isinstance(step, Cell)])
        budget = max(4, MAX_EXACT_BRANCHES // rows)
        if not 0 < prod(costs.values()) <= budget:
            budget = min(MAX_BRANCHES_WITH_SAMPLING, max(2, MAX_ROWS_WITH_BRANCHES // rows))
        enumerated = set()
        for noise, cost in costs.items():
            if 0 < cost <= budget:
                enumerated.add(noise)
                budget //= cost

        def chosen(draw: Draw) -> Draw:
            how = draw.how
            if how == "sample":
                how = "abduct" if draw.noise in settled else "enumerate" if draw.noise in enumerated else how
            return replace(
                draw, how=how, levels=self._levels(draw), shared=uses[draw.noise] > 1, gumbel=draw.noise in gumbel
            )

        return steps | {number: chosen(draw) for number, draw in draws.items()}

    def _rows(self, cells: list[str]) -> int:
        """At most how many different rows these inputs have."""
        size = len(self.study.table.counts) if self.study.table else 1
        return min(size, prod(len(self.study.domains[name].levels) or size for name in cells))

    def _domain(self, draw: Draw) -> Domain:
        mechanism = self.step(draw.mechanism)
        assert isinstance(mechanism, Mechanism)
        return self.study.domains[mechanism.node] if mechanism.factor else of_distribution(mechanism.distribution)

    def _is_unordered(self, draw: Draw) -> bool:
        mechanism, domain = self.step(draw.mechanism), self._domain(draw)
        assert isinstance(mechanism, Mechanism)
        ordinal = mechanism.distribution is not None and mechanism.distribution.family == "Ordinal"
        return domain.nominal and len(domain.levels) > 2 and not ordinal

    def _levels(self, draw: Draw) -> int:
        mechanism, domain = self.step(draw.mechanism), self._domain(draw)
        assert isinstance(mechanism, Mechanism)
        own = mechanism.factor and mechanism.factor.predictors == self.districts.predictors.get(mechanism.node)
        return len(domain.levels) if domain.closed else self.finite.get(mechanism.node, 0) if own else 0
