"""Groups the instances of a plan into stages, and matches each stage to the cells of a row."""

from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from dcgl.identify.formulas import Regime
from dcgl.model.graph import closure
from dcgl.planner.influence.instances import Instances, Reading
from dcgl.planner.plan import FactorKey


@dataclass(frozen=True)
class Matching:
    """What each cell of a row stands for, when some instances take their values from it."""

    instances: Instances
    members: tuple[int, ...]
    """The instances whose factors the row corrects."""
    steps: dict[str, int]
    """For each node that is read, the step of the plan that its cell stands for."""
    crossed: frozenset[int]
    """Earlier instances that the plan draws beside other parents than the row has, as a nested world's mediator is."""
    implied: dict[str, int]
    """Deterministic predictors whose values follow from `steps`."""
    natural: Reading | None = None
    """A treatment's natural value that is drawn from its propensity, so that its other causes are not read."""

    @classmethod
    def of(cls, instances: Instances, members: Iterable[int]) -> "Matching | None":
        """The members, what they read, and so on upstream. None if they need one node at two values."""
        members = tuple(members)
        steps = {instances.nodes[number]: number for number in members}
        if len(steps) < len(members):
            return None
        crossed, queue = set(), list(members)
        for number in queue:
            for name, step in instances.readings(number):
                if name not in steps:
                    steps[name] = step
                    queue += [step] if instances.nodes.get(step) == name else []
                elif steps[name] != step and number in members:
                    return None
                elif steps[name] != step:
                    crossed.add(number)
        graph = instances.graph
        derived = [name for name in steps if graph.nodes[name].formula and graph.sources([name]) <= steps.keys()]
        implied = {name: steps.pop(name) for name in derived}
        return cls(instances, members, steps, frozenset(crossed), implied)

    @cached_property
    def matched(self) -> dict[str, int]:
        """The instances that take the row's value."""
        return {name: step for name, step in self.steps.items() if self.instances.nodes.get(step) == name}

    @cached_property
    def assigned(self) -> dict[str, int]:
        """The nodes that the plan sets, so that only rows with that value count."""
        return {name: step for name, step in self.steps.items() if name not in self.matched}

    @cached_property
    def history(self) -> list[str]:
        """All the nodes but the members', in causal order, with the inputs that come from the rows first."""
        graph = self.instances.graph

        def place(name: str) -> tuple[int, int]:
            if not graph.nodes[name].is_input:
                return 3, graph.order[name]
            if name in self.assigned:
                return 2, graph.order[name]
            return 0 if self.instances.is_cell(self.steps[name]) else 1, graph.order[name]

        return sorted((name for name, step in self.steps.items() if step not in self.members), key=place)

    @cached_property
    def regime(self) -> Regime:
        """The rows of an experiment that show all the matched factors."""
        instances = self.instances
        keys = [key for number in self.matched.values() if (key := instances.factor(number))]
        held = {name for key in keys for name in key.regime.held}
        settable = frozenset().union(*instances.builder.study.regimes)
        free = {name for key in keys for name in key.regime.free} | (settable & self.matched.keys())
        return Regime(instances.graph.ordered(held), instances.graph.ordered(free))

    @property
    def is_valid(self) -> bool:
        """Whether each member's factor is its distribution given the history and the members before it."""
        earlier = list(self.history)
        for number in self.members:
            name, key = self.instances.nodes[number], self.instances.factor(number)
            if key and not self.instances.is_independent(name, earlier, key.predictors):
                return False
            earlier.append(name)
        return True

    def cancels(self, name: str) -> bool:
        """Whether the plan draws this node of the history just as the data does."""
        number = self.matched[name]
        if self.instances.is_cell(number):
            return True
        key = self.instances.factor(number)
        return bool(key) and number not in self.crossed and self._suffices(name, key.predictors if key else ())

    def conditional(self, name: str) -> FactorKey:
        """The data's distribution of a node given the history before it. For an assigned node, its propensity."""
        builder, node = self.instances.builder, self.instances.graph.nodes[name]
        is_experiment = builder.study.regimes != [frozenset()]
        key = builder.keys.get(name)
        if key and not (node.written or is_experiment) and self._suffices(name, key.predictors):
            return key
        has_parents = not (node.is_input or is_experiment) and self._suffices(name, node.parents)
        given = node.parents if has_parents else self.history[: self.history.index(name)]
        return FactorKey(name, tuple(sorted(given)), self.regime, rough=True, pooled=is_experiment)

    def widened(self, candidates: Iterable[int]) -> "Matching":
        """With every one of these instances that can take the row's value too, and so need not be drawn."""
        instances, steps = self.instances, dict(self.steps)
        for number in candidates:
            name = instances.nodes[number]
            if name not in steps and all(steps.get(other) == step for other, step in instances.readings(number)):
                steps[name] = number
        wider = replace(self, steps=steps)
        return wider if wider.is_valid else self

    def beside(self, first: Collection[int], roots: Iterable[int]) -> "Matching":
        """Widened by the first stage, less the instances that reach the `roots` only through a treatment's natural
        value. Those are instruments, and a propensity that read them would only add variance."""
        instances = self.instances
        names = {number: instances.nodes[number] for number in first} | instances.two_level_formulas(self.assigned)
        naturals = [number for number, name in names.items() if name in self.assigned]
        if len(naturals) == 1:
            needed = closure(roots, lambda number: () if number in naturals else instances.builder.step(number).args)
            narrow = self.widened(number for number in first if number in needed)
            unread = instances.nodes.keys() - narrow.matched.values() - set(naturals)
            causes = unread & instances.builder.upstream(naturals)
            if causes and needed.isdisjoint(unread & set(first)):
                return replace(narrow, natural=(names[naturals[0]], naturals[0]))
        return self.widened(first)

    def _suffices(self, name: str, given: Collection[str]) -> bool:
        earlier = self.history[: self.history.index(name)]
        is_known = self.instances.graph.sources(set(given).difference(earlier)) <= set(earlier)
        return is_known and self.instances.is_independent(name, earlier, given)


def stages_of(instances: Instances, numbers: Iterable[int], apart: Collection[int]) -> list[Matching] | None:
    """These instances in stages, or None if one of them cannot be matched to a row.

    The first stage holds what the plan draws just as the data does, and may be empty. An instance in `apart` starts a
    later stage with all that reads it.
    """
    groups: list[tuple[Hashable, list[int]]] = [(frozenset(), [])]
    signatures: dict[int, Hashable] = {}
    for number in numbers:
        alone = Matching.of(instances, [number])
        if alone is None or not alone.is_valid:
            return None
        signature = signatures[number] = _signature(alone, apart)
        peers = {step for step in alone.matched.values() if signatures.get(step) == signature} - {number}
        for other, members in groups:
            merged = Matching.of(instances, [*members, number]) if other == signature else None
            if merged and peers.issubset(members) and merged.is_valid and _signature(merged, apart) == signature:
                members.append(number)
                break
        else:
            groups.append((signature, [number]))
    return [matching for _, members in groups if (matching := Matching.of(instances, members))]


def _signature(matching: Matching, apart: Collection[int]) -> Hashable:
    """All that makes the weight of a row differ from 1. Instances with the same can share a stage."""
    instances = matching.instances
    matched = matching.matched.values()
    written = [number for number in matched if not (instances.is_cell(number) or instances.factor(number))]
    separate = [number for number in matched if number in apart]
    return frozenset([*matching.assigned.items(), *matching.crossed, *written, *separate, *matching.regime.held])
