"""The joint distribution of instances, as a product of c-factors (Correa, Lee and Bareinboim 2021).

Instances are grouped by the districts that their nodes form among themselves. A group's factor is a c-factor if all its
members agree on the value of every node that they read, and else no experiment could show it. Evidence in a part of the
graph that nothing joins to the target cancels, and need not be identified.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import cache, cached_property

from dcgl.data.study import Study
from dcgl.identify.events import Unfolded
from dcgl.identify.projection import Admg, Nodes
from dcgl.identify.tian import Hedge, Identified, Identifier
from dcgl.identify.worlds import Instance
from dcgl.model.graph import closure


@dataclass(frozen=True)
class Piece:
    """Instances whose joint distribution takes a formula."""

    members: dict[str, int]
    context: dict[str, int]
    """The value of each member and each parent."""
    identified: Identified


@dataclass(frozen=True)
class Clash:
    """Confounded instances that read one node at two values."""

    node: str
    members: Nodes


@dataclass(frozen=True)
class Factorisation:
    unfolded: Unfolded
    roots: frozenset[int]
    identifier: Identifier

    @property
    def study(self) -> Study:
        return self.identifier.study

    @property
    def admg(self) -> Admg:
        return self.identifier.admg

    @property
    def assigned_formulas(self) -> Nodes:
        return self.identifier.roots

    @cached_property
    def bearing(self) -> set[int]:
        """The roots' ancestors, and the evidence that is not independent of them."""
        worlds, evidence = self.unfolded.worlds, self.unfolded.evidence
        if not evidence.steps:
            return closure(self.roots, self._reads) - worlds.fixed | self.roots
        reads = cache(self._reads)
        steps = closure([*self.roots, *evidence.steps], reads) - worlds.fixed
        nodes = {each.node for each in self._own(steps).values()}
        districts = {name: district for district in self.admg.districts(nodes) for name in district}
        # A step is linked to those that it reads, and through its noise to those that share it.
        links: dict[Hashable, list[Hashable]] = defaultdict(list)
        for number in steps:
            step = worlds.steps[number]
            noise = [districts[step.node] if step.fresh is None else step.noise] if isinstance(step, Instance) else []
            for other in (*(arg for arg in reads(number) if arg not in worlds.fixed), *noise):
                links[number].append(other)
                links[other].append(number)
        return {each for each in closure(self.roots, links.__getitem__) if isinstance(each, int)}

    @cached_property
    def instances(self) -> dict[int, Instance]:
        """Those that bear on the roots, without the draws of random interventions."""
        return self._own(self.bearing)

    @cached_property
    def changed(self) -> dict[int, Instance]:
        """Those that differ from the actual world's."""
        return {key: each for key, each in self.instances.items() if key != self.unfolded.worlds.unpinned(each.node)}

    @cached_property
    def pieces(self) -> list[Piece] | Hedge | Clash:
        """Without pieces, each instance follows its own node's conditional, and the inputs come from the rows."""
        by_node: dict[str, list[int]] = {}
        for number, instance in self.instances.items():
            by_node.setdefault(instance.node, []).append(number)
        pieces = []
        # Rows that are only observed show every node that is not tied.
        doubtful = self.identifier.tied.intersection(by_node) if frozenset() in self.study.regimes else by_node
        for district in self.admg.districts(self.admg.district(doubtful)):
            nodes = frozenset(filter(by_node.__contains__, district))
            found = self._pieces(nodes, by_node, district)
            if not isinstance(found, list):
                return found
            pieces += found
        return pieces

    def is_tied(self, name: str) -> bool:
        return name in self.identifier.tied

    def _pieces(self, nodes: Nodes, by_node: dict[str, list[int]], district: Nodes) -> list[Piece] | Hedge | Clash:
        graph, regimes = self.study.graph, self.study.regimes
        if not self.is_tied(min(nodes)):
            learned = {name for name in nodes if graph.nodes[name].is_learned}
            return [] if any(map(learned.isdisjoint, regimes)) else Hedge(nodes, nodes)
        for name in self.assigned_formulas.intersection(
            each for member in district for each in self.admg.parents[member]
        ):
            if sources := graph.sources([name]) & graph.descendants(district):
                return Hedge(nodes, district | {name} | sources)
        together = self._context(nodes, by_node)
        pieces = []
        for group in [nodes] if isinstance(together, dict) else self.admg.districts(nodes):
            context = together if group == nodes else self._context(group, by_node)
            if isinstance(context, Clash):
                return context
            found = self.identifier.identify(group)
            if isinstance(found, Hedge) and len(parts := self.admg.districts(group)) > 1:
                # Each part may be shown by an experiment of its own.
                split = [self._pieces(part, by_node, district) for part in parts]
                failed = [each for each in split if not isinstance(each, list)]
                return failed[0] if failed else [piece for each in split if isinstance(each, list) for piece in each]
            if isinstance(found, Hedge):
                return found
            pieces.append(Piece({name: by_node[name][0] for name in group}, context, found))
        return pieces

    def _context(self, nodes: Nodes, by_node: dict[str, list[int]]) -> dict[str, int] | Clash:
        pins = self.unfolded.worlds.pins
        context: dict[str, int] = {}
        for name in self.admg.ordered(nodes):
            for number in by_node[name]:
                for each, value in {**self._parents(number), name: pins.get(number, number)}.items():
                    if context.setdefault(each, value) != value:
                        return Clash(each, nodes)
        return context

    def _parents(self, number: int) -> dict[str, int]:
        """The values of an instance's parents in the mixed graph."""
        worlds = self.unfolded.worlds
        node, world = worlds.origins[number]
        return worlds.values(self.admg.ordered(self.admg.parents[node]), world)

    def _reads(self, number: int) -> tuple[int, ...]:
        step, unfolded = self.unfolded.worlds.steps[number], self.unfolded
        value = unfolded.evidence.exact.get(number, unfolded.point.exact.get(number, number))
        tied = isinstance(step, Instance) and step.fresh is None and self.is_tied(step.node)
        return (*step.args, value, *(self._parents(number).values() if tied else ()))

    def _own(self, steps: Iterable[int]) -> dict[int, Instance]:
        return {key: each for key, each in self.unfolded.worlds.instances(steps).items() if each.fresh is None}


def factorise(unfolded: Unfolded, roots: Iterable[int], identifier: Identifier) -> Factorisation:
    """With all the inputs tied if that succeeds, and otherwise with as few of them untied as will do."""
    tied, study = Factorisation(unfolded, frozenset(roots), identifier), identifier.study
    if isinstance(tied.pieces, list) or study.selected:
        return tied
    relevant = study.graph.ancestors(each.node for each in tied.instances.values())
    sets: list[Nodes] = []

    def attempt(inputs: list[Nodes]) -> Factorisation:
        return Factorisation(unfolded, tied.roots, Identifier(study, identifier.roots, tuple(inputs)))

    inputs = [name for name in study.graph.inputs if name in relevant]
    if len(inputs) < 2 or not isinstance(attempt([]).pieces, list):
        return tied
    for name in inputs:
        joined = ([*sets[:index], each | {name}, *sets[index + 1 :]] for index, each in enumerate(sets))
        sets = next((each for each in joined if isinstance(attempt(each).pieces, list)), [*sets, frozenset([name])])
    return attempt(sets)
