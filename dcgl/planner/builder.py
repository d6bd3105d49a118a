"""From the parallel-worlds graph to a plan: where each instance comes from, and what the events make of it."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace

from dcgl.data.study import Study
from dcgl.identify.events import Events, Unfolded
from dcgl.identify.explicit import predictors_of
from dcgl.identify.worlds import ACTUAL, Apply, Instance, Known
from dcgl.model import terms as t
from dcgl.model.arithmetic import encode
from dcgl.model.domains import Domain, of_distribution
from dcgl.model.graph import closure
from dcgl.planner.closed_form import RaoBlackwelliser
from dcgl.planner.inputs import input_sources
from dcgl.planner.plan import Draw, FactorKey, Given, InputCell, Mechanism, Plan, Step
from dcgl.planner.scheduling import Scheduler
from dcgl.planner.sweeps import row_events


@dataclass
class Weights:
    """The factors by which a formula weights a plan: the likelihoods of `observed` draws, and `divisors`."""

    observed: list[int] = field(default_factory=list)
    divisors: list[int] = field(default_factory=list)
    crossings: list[tuple[str, int, int]] = field(default_factory=list)
    """Nodes that it reads beside other parents than gave rise to them: each with its mechanism there, and its value."""


@dataclass
class Builder:
    """Builds plans over one unfolded measure. Steps of its own get negative numbers."""

    study: Study
    keys: Mapping[str, FactorKey]
    """Each learned node's own factor."""
    finite: Collection[FactorKey]
    """The factors whose unit has turned out to have finitely many levels."""
    unfolded: Unfolded
    weights: Weights = field(default_factory=Weights)
    _numbers: dict[Step, int] = field(default_factory=dict)
    _steps: dict[int, Step] = field(default_factory=dict)
    _defined: set[int] = field(default_factory=set)

    def add(self, step: Step) -> int:
        number = self._numbers.setdefault(step, -1 - len(self._numbers))
        self._steps[number] = step
        return number

    def define(self, number: int, step: Step) -> None:
        """Say where an instance comes from, in place of its node's own mechanism."""
        self._steps[number] = step
        self._defined.add(number)

    def step(self, number: int) -> Step:
        if number not in self._steps:
            step = self.unfolded.worlds.steps[number]
            self._steps[number] = Draw(self.mechanism(step), step.noise) if isinstance(step, Instance) else step
        return self._steps[number]

    def mechanism(self, instance: Instance, world: t.World = ACTUAL) -> int:
        """A confounded node's own factor reads more than its parents. Those other nodes are read in `world`."""
        node = self.study.graph.nodes[instance.node]
        if instance.fresh is not None or node.is_written:
            return self.add(Mechanism(node.name, None, (), instance.written, instance.distribution))
        key = self.keys.get(node.name, FactorKey(node.name, ()))
        parents = dict(zip(predictors_of(node, self.study.graph), instance.parents, strict=False))
        values = tuple(
            parents[name] if name in parents else self.unfolded.worlds.value(name, world) for name in key.predictors
        )
        return self.add(Mechanism(node.name, key, values, instance.written, instance.distribution))

    def conditional(self, key: FactorKey, values: Iterable[int]) -> int:
        """The mechanism of any factor, given its predictors."""
        return self.add(Mechanism(key.target, key, tuple(values), (), self.study.graph.nodes[key.target].distribution))

    @property
    def fixed(self) -> set[int]:
        """The steps that depend on no noise."""
        return self.unfolded.worlds.fixed

    def upstream(self, numbers: Iterable[int]) -> set[int]:
        """These steps and all that they read."""
        return closure(numbers, lambda number: self.step(number).args)

    def take_inputs_from_rows(self, roots: list[int]) -> None:
        """Make a cell of every input that these steps need, whatever the evidence says of it."""
        for name, number in self._inputs(roots).items():
            self._steps[number] = InputCell(name)

    def place_inputs(
        self, outputs: list[int], evidence: Events, point: Events, synthetic: bool = False, rough: bool = False
    ) -> Events:
        """Settle where the inputs come from, by `rough` fits for a guard. Returns the evidence still to be imposed."""
        worlds = self.unfolded.worlds
        exact = evidence.exact | point.exact
        roots = [*outputs, *point.steps, *evidence.steps, *self.weights.observed, *self.weights.divisors]
        inputs = self._inputs(roots)
        roles: dict[str, list[str]] = defaultdict(list)
        for name, number in sorted(inputs.items()):
            given = "observed" if number in evidence.exact else "scored"
            roles["free" if number not in exact else given if exact[number] in worlds.fixed else "solved"].append(name)
        by_row = bool(row_events(self.unfolded.measure))
        layout = input_sources(
            self.study, roles["observed"], roles["scored"], roles["solved"], roles["free"], synthetic, by_row
        )
        for name in layout.from_rows:
            self._steps[inputs[name]] = InputCell(name)
        for name, others in layout.fitted.items():
            values = [worlds.pins.get(inputs[other], inputs[other]) for other in others]
            self._steps[inputs[name]] = Draw(
                self.conditional(FactorKey(name, others, rough=rough, quick=rough), values),
                worlds.instances([inputs[name]])[inputs[name]].noise,
            )
        taken = {inputs[name] for name in layout.taken_as_given}
        for number in taken:
            self._steps[number] = Apply("same", (exact[number],))
        return replace(evidence, exact={key: value for key, value in evidence.exact.items() if key not in taken})

    def plan(self, outputs: list[int], events: list[Events], close: bool = False, branch: bool = True) -> Plan:
        """`close` allows closed forms, which keep the outputs' means alone. `branch` allows enumeration."""
        imposed, filters = self._impose(events)
        weight_factors = [*(step for group in events for step in group.jacobians), *self.weights.divisors]

        def step(number: int) -> Step:
            return imposed.get(number) or self.step(number)

        weighed = [*imposed, *self.weights.observed, *filters, *weight_factors]
        if close:
            closed_forms = RaoBlackwelliser(step, self.add, self.unfolded.worlds.constant(1.0))
            outputs = [closed_forms.close(output, closed_forms.noises(*weighed)) for output in outputs]
        steps = {number: step(number) for number in closure(weighed + outputs, lambda number: step(number).args)}
        plan = Plan(steps, tuple(outputs), tuple(filters), tuple(weight_factors), names=self.unfolded.worlds.origins)
        return self._scheduler().schedule(plan, weighed + outputs, branch)

    def plan_for_rows(self, roots: list[int]) -> Plan:
        """The plan that computes these steps for each row on its own, so that no rows are summed out."""
        steps = {number: self.step(number) for number in self.upstream(roots)}
        return self._scheduler().schedule(Plan(steps, names=self.unfolded.worlds.origins), roots, True, eliminate=False)

    def integral(self, weights: Weights, outer: Collection[int]) -> Plan:
        """The plan whose total weight is that of these weights, given the `outer` steps."""

        def step(number: int) -> Step:
            return Given() if number in outer or isinstance(self.step(number), Known) else self.step(number)

        roots = weights.observed + weights.divisors
        steps = {number: step(number) for number in closure(roots, lambda number: step(number).args)}
        return self._scheduler().schedule(
            Plan(steps, weight_factors=tuple(weights.divisors)), roots, True, eliminate=False
        )

    def _inputs(self, roots: list[int]) -> dict[str, int]:
        """The instances of inputs that these steps need, but for those that a formula draws."""
        needed = self.upstream(roots)
        return {
            instance.node: number
            for number, instance in self.unfolded.worlds.instances(number for number in needed if number >= 0).items()
            if instance.fresh is None and number not in self._defined and self.study.graph.nodes[instance.node].is_input
        }

    def _scheduler(self) -> Scheduler:
        return Scheduler(self.study, self.unfolded.measure.span, self._domain, self._levels)

    def _impose(self, events: list[Events]) -> tuple[dict[int, Step], list[int]]:
        """The draws that the events fix or confine, and the conditions that remain to be checked."""
        imposed: dict[int, Step] = {}
        filters = [condition for group in events for condition in group.filters]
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

    def _domain(self, draw: Draw) -> Domain:
        mechanism = self.step(draw.mechanism)
        assert isinstance(mechanism, Mechanism)
        domain = self.study.domains[mechanism.node] if mechanism.factor else of_distribution(mechanism.distribution)
        ordinal = mechanism.distribution is not None and mechanism.distribution.family == "Ordinal"
        return replace(domain, nominal=False) if ordinal else domain

    def _levels(self, draw: Draw) -> tuple[float, ...]:
        """All that the draw can give, if that is finite."""
        mechanism, domain = self.step(draw.mechanism), self._domain(draw)
        assert isinstance(mechanism, Mechanism)
        return tuple(map(encode, domain.levels)) if domain.closed or mechanism.factor in self.finite else ()
