"""Draws histories for some of the units."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from dcgl.engine.debiasing.kernels import ENOUGH_TIES
from dcgl.engine.designs.feedback.dynamics import Dynamics
from dcgl.identify.events import Unfolded
from dcgl.identify.worlds import Apply, Instance, Known
from dcgl.model import terms as t
from dcgl.model.arithmetic import apply, encode, look_up
from dcgl.model.graph import closure
from dcgl.model.printer import show_world
from dcgl.nn.members import Members
from dcgl.nn.seeds import generator, permutation, uniform
from dcgl.nn.written import gathered, require_valid, written_unit
from dcgl.units import Unit
from dcgl.units.tensors import torch_on

BLOCK = 2**13
"""How many histories are drawn at once, so that their values stay in the processor's cache. Set by judgement."""


@dataclass(frozen=True)
class EvidenceSteps:
    """A measure's evidence, as steps of `Dynamics.worlds`."""

    conditions: tuple[int, ...] = ()
    exact: tuple[tuple[int, int], ...] = ()
    """The inputs and the continuous instances that have an exact value, each with that. They weigh the draws."""

    @classmethod
    def of(cls, unfolded: Unfolded, numbers: list[int], dynamics: Dynamics) -> "EvidenceSteps":
        """`numbers` has the place in `dynamics.worlds` of each of the measure's steps."""
        events, worlds = unfolded.evidence, dynamics.worlds
        conditions, exact = [numbers[step] for step in events.filters], []
        for step, bounds in events.ranges.items():
            conditions += [worlds.apply(name, numbers[step], numbers[bound]) for name, bound in bounds]
        for step, value in events.exact.items():
            instance = unfolded.worlds.instances([step])[step]
            is_input = dynamics.study.graph.nodes[instance.node].is_input
            if instance.fresh is None and (is_input or not dynamics.study.domains[instance.node].levels):
                exact.append((numbers[step], numbers[value]))
            else:
                conditions.append(worlds.apply("near", numbers[step], numbers[value]))
        return cls(tuple(conditions), tuple(exact))

    def steps(self, dynamics: Dynamics) -> list[int]:
        """The steps whose values the evidence reads."""
        given = (arg for step, value in self.exact for arg in (*dynamics.worlds.steps[step].args, value))
        return [*self.conditions, *given]


@dataclass
class Simulation:
    """So many histories for each of some units, from one fold's fits. Values are [1, 1, histories or 1].

    Each unit's draws of a node are stratified: a shuffled grid of ranks, which the unit shifts at random.
    """

    dynamics: Dynamics
    fold: int
    units: Tensor
    """Their places in the cohort."""
    repeats: int
    seed: object
    params: Mapping[str, Tensor]
    values: dict[int, Tensor] = field(default_factory=dict)
    _units: dict[int, Unit] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return len(self.units) * self.repeats

    def value(self, number: int) -> Tensor:
        """[histories]: a step, which is drawn on first use with all that it reads."""
        steps, cells = self.dynamics.worlds.steps, self.dynamics.cells
        pending = closure([number], lambda step: () if step in self.values or step in cells else steps[step].args)
        for step in sorted(pending - self.values.keys()):
            self.values[step] = self._computed(step)
        return self.values[number].flatten().expand(self.size)

    def weight(self, evidence: EvidenceSteps) -> Tensor:
        """[histories]: the weight of each one's unit, times the likelihood of the evidence."""
        weight = self.dynamics.cohort.weight[self.units].repeat_interleave(self.repeats)
        for condition in evidence.conditions:
            weight = weight * (self.value(condition).nan_to_num(0) != 0)
        for number, value in evidence.exact:
            weight = weight * self._likelihood(number, self.value(value))
        return weight

    def unit(self, number: int) -> Unit:
        """The distribution of an instance, given its parents in each history."""
        if number not in self._units:
            step, source = self._instance(number), self.dynamics.source_of(number)
            written = gathered({name: [*map(self._shaped, steps)] for name, steps in step.written})
            if step.distribution and written:
                require_valid(source.name if source else step.node, step.distribution, written, slice(None))
            if source:
                factor, parents = self.dynamics.mechanism(source).fit.without(self.fold), self._parents(number)
                self._units[number] = factor([self._shaped(parents[at]) for at in source.arguments], written, Members())
            else:
                assert step.distribution is not None
                self._units[number] = written_unit(step.distribution, written, self.units.device)
        return self._units[number]

    def predictors(self, number: int) -> dict[str, Tensor]:
        """[histories]: what a learned instance reads, by the predictors of its mechanism."""
        source, parents = self.dynamics.source_of(number), self._parents(number)
        assert source is not None
        arguments = zip(source.key.predictors, source.arguments, strict=True)
        return {name: self.value(parents[argument]) for name, argument in arguments}

    def _parents(self, number: int) -> dict[str, int]:
        """The step for each parent of a learned instance."""
        step, graph = self._instance(number), self.dynamics.study.graph
        return dict(zip(graph.ordered(graph.nodes[step.node].parents), step.parents, strict=True))

    def at_risk(self, number: int) -> Tensor:
        """[histories]: whether no event comes before a learned instance."""
        source = self.dynamics.source_of(number)
        if source and source.at_risk:
            return self.value(self._parents(number)[source.at_risk]) == 1
        return torch.ones(self.size, dtype=torch.bool, device=self.units.device)

    def _instance(self, number: int) -> Instance:
        step = self.dynamics.worlds.steps[number]
        assert isinstance(step, Instance)
        return step

    def _shaped(self, number: int) -> Tensor:
        if number not in self.values:
            self.value(number)
        return self.values[number]

    def _computed(self, number: int) -> Tensor:
        like, xp = self.dynamics.cohort.weight, torch_on(self.units.device)
        if number in self.dynamics.cells:
            return self.dynamics.cells[number][self.units].repeat_interleave(self.repeats).view(1, 1, -1)
        match step := self.dynamics.worlds.steps[number]:
            case Known(t.Const(level)):
                return like.new_full((1, 1, 1), encode(level))
            case Known(t.Param(name)):
                return self.params[name].view(1, 1, 1)
            case Apply(_, args, keys, constants) if keys:
                return look_up(xp, keys, [self.values[arg] for arg in args], constants)
            case Apply(name, args):
                return apply(xp, name, [self.values[arg] for arg in args])
        assert isinstance(step, Instance)
        rng = generator(self.seed, str(step.node), step.fresh and show_world(step.fresh))
        grid = permutation(self.repeats, rng, like.device) / self.repeats
        ranks = (grid + uniform((len(self.units), 1), rng, like)).frac().clamp(2.0**-32, 1 - 2.0**-32)
        return self.unit(number).ranked.draw(torch.special.ndtri(ranks).view(1, 1, -1))

    def _likelihood(self, number: int, value: Tensor) -> Tensor:
        """The likelihood of an exact value. For an input it picks the units that have it, or if few, those near it."""
        name = self._instance(number).node
        if not self.dynamics.study.graph.nodes[name].is_input:
            return self.unit(number).loglk(value.view(1, 1, -1)).exp().flatten().nan_to_num(0)
        cells = self.dynamics.cells[number]
        if self.dynamics.study.domains[name].closed or (cells == value[0]).sum() >= ENOUGH_TIES:
            return (self.value(number) == value).double()
        # Half of Silverman's bandwidth, since the mechanisms are read at the value itself.
        width = 0.5 * cells.std().clamp(min=1e-12) * len(cells) ** -0.2
        distance = ((self.value(number) - value) / width) ** 2 - ((cells - value[0]) / width).square().min()
        return (-distance / 2).exp()


def simulations(dynamics: Dynamics, repeats: int) -> Iterator[tuple[Simulation, bool]]:
    """Blocks that together hold every unit, each with whether it is the first of its fold."""
    store = dynamics.store
    params = {name: values[0] for name, values in store.params.items()}
    for fold in range(store.options.folds):
        units = (dynamics.cohort.fold == fold).nonzero()[:, 0]
        for index, block in enumerate(units.split(max(1, BLOCK // repeats)) if len(units) else ()):
            yield Simulation(dynamics, fold, block, repeats, (store.options.seed, fold, index), params), index == 0


def with_param(simulation: Simulation, name: str, value: Tensor) -> Simulation:
    """The simulation with the same noise, and another value of a `param`."""
    return replace(simulation, params={**simulation.params, name: value}, values={}, _units={})


def drawn_instances(roots: Collection[int], dynamics: Dynamics) -> set[int]:
    """The learned instances that are drawn for these steps."""
    steps = closure(roots, lambda step: () if step in dynamics.cells else dynamics.worlds.steps[step].args)
    return {step for step in steps - dynamics.cells.keys() if dynamics.source_of(step)}
