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
class CFactor:
    """The instances of one district, with the formula that identifies their joint distribution."""

    members: dict[str, int]
    context: dict[str, int]
    """The value of each member and each parent."""
    identified: Identified


@dataclass(frozen=True)
class RecantingDistrict:
    """Confounded instances that read one node at two values, which no experiment can show."""

    node: str
    members: Nodes


Attempt = list[CFactor] | Hedge | RecantingDistrict
"""The c-factors that need a formula, or the obstacle to identifying one."""


@dataclass(frozen=True)
class Factorisation:
    """The c-factors of some steps of a measure, the `roots`, given its evidence."""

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
    def relevant(self) -> set[int]:
        """The roots' ancestors, and the evidence that is not independent of them."""
        worlds, evidence = self.unfolded.worlds, self.unfolded.evidence
        if not evidence.steps:
            return closure(self.roots, self._reads) - worlds.fixed | self.roots
        reads = cache(self._reads)
        steps = closure([*self.roots, *evidence.steps], reads) - worlds.fixed
        nodes = {instance.node for instance in self._natural_instances(steps).values()}
        districts = {name: district for district in self.admg.districts(nodes) for name in district}
        # A step is linked to those that it reads, and through its noise to those that share it.
        links: dict[Hashable, list[Hashable]] = defaultdict(list)
        for number in steps:
            step = worlds.steps[number]
            noise = [districts[step.node] if step.fresh is None else step.noise] if isinstance(step, Instance) else []
            for other in (*(arg for arg in reads(number) if arg not in worlds.fixed), *noise):
                links[number].append(other)
                links[other].append(number)
        return {step for step in closure(self.roots, links.__getitem__) if isinstance(step, int)}

    @cached_property
    def instances(self) -> dict[int, Instance]:
        """The instances that bear on the roots, without the draws of random interventions."""
        return self._natural_instances(self.relevant)

    @property
    def nodes(self) -> list[str]:
        """The node of each of the `instances`. One that is read in several worlds is repeated."""
        return [instance.node for instance in self.instances.values()]

    @cached_property
    def changed(self) -> dict[int, Instance]:
        """The instances that differ from the actual world's."""
        actual = self.unfolded.worlds.unpinned
        return {number: step for number, step in self.instances.items() if number != actual(step.node)}

    @cached_property
    def c_factors(self) -> Attempt:
        """The c-factors of the confounded districts, or the obstacle to identifying one.

        Every other instance follows its own node's conditional, and the inputs come from the rows.
        """
        by_node: dict[str, list[int]] = {}
        for number, instance in self.instances.items():
            by_node.setdefault(instance.node, []).append(number)
        # Rows that are only observed show every node that is not confounded.
        doubtful = self.identifier.confounded.intersection(by_node) if frozenset() in self.study.regimes else by_node
        return _gathered(
            self._c_factors(frozenset(filter(by_node.__contains__, district)), by_node, district)
            for district in self.admg.districts(self.admg.district(doubtful))
        )

    def is_confounded(self, name: str) -> bool:
        return name in self.identifier.confounded

    def _c_factors(self, nodes: Nodes, by_node: dict[str, list[int]], district: Nodes) -> Attempt:
        graph, regimes = self.study.graph, self.study.regimes
        if not self.is_confounded(min(nodes)):
            learned = {name for name in nodes if graph.nodes[name].is_learned}
            return [] if any(map(learned.isdisjoint, regimes)) else Hedge(nodes, nodes)
        for name in self.assigned_formulas.intersection(
            parent for member in district for parent in self.admg.parents[member]
        ):
            if sources := graph.sources([name]) & graph.descendants(district):
                return Hedge(nodes, district | {name} | sources)
        together = self._context(nodes, by_node)
        c_factors = []
        for group in [nodes] if isinstance(together, dict) else self.admg.districts(nodes):
            context = together if group == nodes else self._context(group, by_node)
            if isinstance(context, RecantingDistrict):
                return context
            outcome = self.identifier.identify(group)
            if isinstance(outcome, Hedge) and len(parts := self.admg.districts(group)) > 1:
                # Each part may be shown by an experiment of its own.
                return _gathered(self._c_factors(part, by_node, district) for part in parts)
            if isinstance(outcome, Hedge):
                return outcome
            c_factors.append(CFactor({name: by_node[name][0] for name in group}, context, outcome))
        return c_factors

    def _context(self, nodes: Nodes, by_node: dict[str, list[int]]) -> dict[str, int] | RecantingDistrict:
        pins = self.unfolded.worlds.pins
        context: dict[str, int] = {}
        for name in self.admg.ordered(nodes):
            for number in by_node[name]:
                for node, value in {**self._parents(number), name: pins.get(number, number)}.items():
                    if context.setdefault(node, value) != value:
                        return RecantingDistrict(node, nodes)
        return context

    def _parents(self, number: int) -> dict[str, int]:
        """The values of an instance's parents in the mixed graph."""
        worlds = self.unfolded.worlds
        node, world = worlds.origins[number]
        return worlds.values(self.admg.ordered(self.admg.parents[node]), world)

    def _reads(self, number: int) -> tuple[int, ...]:
        step, unfolded = self.unfolded.worlds.steps[number], self.unfolded
        value = unfolded.evidence.exact.get(number, unfolded.point.exact.get(number, number))
        confounded = isinstance(step, Instance) and step.fresh is None and self.is_confounded(step.node)
        return (*step.args, value, *(self._parents(number).values() if confounded else ()))

    def _natural_instances(self, steps: Iterable[int]) -> dict[int, Instance]:
        return {number: step for number, step in self.unfolded.worlds.instances(steps).items() if step.fresh is None}


def _gathered(outcomes: Iterable[Attempt]) -> Attempt:
    """The c-factors of all the outcomes, or the first obstacle among them."""
    c_factors = []
    for outcome in outcomes:
        if not isinstance(outcome, list):
            return outcome
        c_factors += outcome
    return c_factors


def factorise(unfolded: Unfolded, roots: Iterable[int], identifier: Identifier) -> Factorisation:
    """The factorisation in which all the inputs may be dependent; or if that is not identified, one that takes as few
    of them to be independent as it can."""
    dependent = Factorisation(unfolded, frozenset(roots), identifier)
    study = identifier.study
    if isinstance(dependent.c_factors, list) or study.selected:
        return dependent
    relevant = study.graph.ancestors(dependent.nodes)
    sets: list[Nodes] = []

    def attempt(inputs: list[Nodes]) -> Factorisation:
        return Factorisation(unfolded, dependent.roots, Identifier(study, identifier.roots, tuple(inputs)))

    inputs = [name for name in study.graph.inputs if name in relevant]
    if len(inputs) < 2 or not isinstance(attempt([]).c_factors, list):
        return dependent
    for name in inputs:
        joined = ([*sets[:index], group | {name}, *sets[index + 1 :]] for index, group in enumerate(sets))
        alone = [*sets, frozenset([name])]
        sets = next((trial for trial in joined if isinstance(attempt(trial).c_factors, list)), alone)
    return attempt(sets)
