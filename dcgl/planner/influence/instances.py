"""The random instances of a plan: which node each is, and which values of other nodes its factor reads."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from graphlib import TopologicalSorter

from dcgl.identify.adjustment import BackDoors
from dcgl.identify.projection import admg_of
from dcgl.identify.worlds import Apply, Known
from dcgl.model import terms as t
from dcgl.model.graph import Graph
from dcgl.planner.builder import Builder
from dcgl.planner.plan import Draw, FactorKey, InputCell, Mechanism

Reading = tuple[str, int]
"""A node, and the step that gives the value at which it is read."""


@dataclass(frozen=True)
class Instances:
    """A view of the steps that some roots need."""

    builder: Builder
    roots: tuple[int, ...]
    _readings: dict[int, list[Reading]] = field(default_factory=dict, init=False)

    @property
    def graph(self) -> Graph:
        return self.builder.study.graph

    @cached_property
    def steps(self) -> list[int]:
        """Each after all that it reads."""
        needed = sorted(self.builder.upstream(self.roots))
        return list(TopologicalSorter({number: self.builder.step(number).args for number in needed}).static_order())

    @cached_property
    def nodes(self) -> dict[int, str]:
        """The node of each instance, in the order of `steps`. The draw of a random intervention is no instance."""
        nodes = {}
        for number in self.steps:
            step = self.builder.step(number)
            if isinstance(step, InputCell):
                nodes[number] = step.node
            elif isinstance(step, Draw) and not self._is_intervention(number):
                nodes[number] = self.mechanism(number).node
        return nodes

    def mechanism(self, number: int) -> Mechanism:
        draw = self.builder.step(number)
        assert isinstance(draw, Draw)
        mechanism = self.builder.step(draw.mechanism)
        assert isinstance(mechanism, Mechanism)
        return mechanism

    def is_cell(self, number: int) -> bool:
        return isinstance(self.builder.step(number), InputCell)

    def factor(self, number: int) -> FactorKey | None:
        """None for an input, which comes from the rows, and for a mechanism that is written out."""
        return None if self.is_cell(number) else self.mechanism(number).factor

    def readings(self, number: int) -> list[Reading]:
        """What the instance's factor reads. A deterministic predictor stands for the nodes that it is computed from."""
        if number not in self._readings:
            key = self.factor(number)
            pairs = zip(key.predictors, self.mechanism(number).predictors, strict=True) if key else ()
            self._readings[number] = [reading for name, step in pairs for reading in self._sources(name, step)]
        return self._readings[number]

    def two_level_formulas(self, names: Iterable[str]) -> dict[int, str]:
        """Of these nodes, the deterministic ones with two levels, by the step of their actual value if that is read."""
        worlds, domains = self.builder.unfolded.worlds, self.builder.study.domains
        formulas = (name for name in names if self.graph.nodes[name].formula and len(domains[name].levels) == 2)
        return {number: name for name in formulas if (number := worlds.unpinned(name)) in self.steps}

    def is_independent(self, name: str, others: Iterable[str], given: Iterable[str]) -> bool:
        """Whether the graph makes a node independent of some others that it does not cause, given these."""
        given = set(given)
        rest = set(others) - given - {name}
        if not rest:
            return True
        node, admg = self.graph.nodes[name], self._paths.admg
        if node.formula:
            return False
        if not node.is_input and len(admg.district([name])) == 1 and given.issuperset(node.parents):
            return True
        sources = self.graph.sources(given)
        return self._paths.separated({name}, self.graph.sources(rest) - sources - {name}, sources)

    @cached_property
    def _paths(self) -> BackDoors:
        return BackDoors(admg_of(self.builder.study), frozenset())

    @cached_property
    def _pinned(self) -> dict[Reading, int]:
        """Exact evidence has put its value in the place of an instance. This is the way back."""
        worlds, needed = self.builder.unfolded.worlds, set(self.steps)
        named = (number for number in worlds.pins if number in needed and number in worlds.origins)
        return {(worlds.origins[number][0], worlds.pins[number]): number for number in named}

    def _is_intervention(self, number: int) -> bool:
        return number >= 0 and getattr(self.builder.unfolded.worlds.steps[number], "fresh", None) is not None

    def _sources(self, name: str, step: int) -> list[Reading]:
        """A deterministic node counts as assigned, unless the step is its formula."""
        step, formula = self._pinned.get((name, step), step), self.graph.nodes[name].formula
        leaves = list(self._leaves(formula, step)) if formula else [None]
        if None in leaves:
            return [(name, step)]
        return [reading for leaf in leaves if leaf for reading in self._sources(*leaf)]

    def _leaves(self, term: t.Term, number: int) -> Iterator[Reading | None]:
        """The step that stands for each node in a formula; and None wherever the steps depart from the formula."""
        match term, self.builder.step(number):
            case t.Var(name), _:
                yield name, number
            case (t.Op() | t.Lookup(), Apply(name, args)) if name == getattr(term, "name", "lookup"):
                for operand, arg in zip(t.children(term), args, strict=False):
                    yield from self._leaves(operand, arg)
            case _, step if step != Known(term):
                yield None
