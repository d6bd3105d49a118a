"""Adjustment sets and instruments, by d-separation in the mixed graph."""

from collections import defaultdict
from collections.abc import Hashable, Set
from dataclasses import dataclass
from functools import cached_property

from dcgl.identify.projection import Admg
from dcgl.model.graph import closure

MAX_LONE_INSTRUMENTS = 8
"""How many of the nearest ancestors are tried with other covariates, if none is an instrument given them all."""

Moral = dict[Hashable, list[Hashable]]


@dataclass(frozen=True)
class BackDoors:
    """The graph without the arrows out of some causes."""

    admg: Admg
    causes: frozenset[str]

    @cached_property
    def downstream(self) -> set[str]:
        reached = set(self.causes)
        for name, parents in self.admg.parents.items():
            if parents & reached:
                reached.add(name)
        return reached

    def adjustment_set(self, effects: Set[str], given: Set[str]) -> tuple[str, ...] | None:
        """A minimal set that, with `given`, blocks every back-door path to the effects, if any does."""
        if given & self.downstream:
            return None
        usable = self.admg.ancestors(self.causes | effects | given) - self.downstream - given
        nearest = usable.intersection(parent for cause in self.causes for parent in self.admg.parents[cause])

        moral = self._moral(self.causes | effects | given)
        for chosen in (nearest - effects, usable - effects):
            if (met := _met(moral, self.causes, chosen | given)).isdisjoint(effects - given):
                # Of those that the causes meet, the ones that the effects meet too (Tian, Paz and Pearl 1998).
                return self.admg.ordered(chosen & met & _met(moral, effects - given, chosen & met | given))
        return None

    def instruments(self, effect: str) -> tuple[tuple[str, ...], tuple[str, ...]] | None:
        """Ancestors of the causes that reach the effect through them alone, and the covariates that make it so."""
        usable = self.admg.ancestors(self.causes | {effect}) - self.downstream - {effect}
        candidates, moral = self.admg.ancestors(self.causes) & usable, self._moral(self.causes | {effect})
        together = (candidates & _met(moral, self.causes, usable)) - _met(
            self._moral(usable | {effect}), {effect}, usable
        )
        options = [(together, usable - together)] if together else []
        for name in self.admg.ordered(candidates)[: -MAX_LONE_INSTRUMENTS - 1 : -1]:
            ancestors = self.admg.ancestors([name])
            options += [(frozenset([name]), given - {name}) for given in (usable - ancestors, ancestors, frozenset())]
        for chosen, given in options:
            if self._separated(chosen, {effect}, given) and not self._separated(chosen, self.causes, given):
                return self.admg.ordered(chosen), self.admg.ordered(given)
        return None

    @cached_property
    def _parents(self) -> dict[Hashable, list[Hashable]]:
        """With a hidden parent for each clique."""
        parents: dict[Hashable, list[Hashable]] = {
            name: [*own - self.causes] for name, own in self.admg.parents.items()
        }
        for hidden, clique in enumerate(self.admg.cliques):
            parents[hidden] = []
            for name in clique:
                parents[name].append(hidden)
        return parents

    def _separated(self, a: Set[str], b: Set[str], given: Set[str]) -> bool:
        return _met(self._moral(a | b | given), a, given).isdisjoint(b)

    def _moral(self, names: Set[str]) -> Moral:
        """The moral graph of the nodes' ancestors. A family stands in for its marriages."""
        neighbours: Moral = defaultdict(list)
        for child in closure(names, self._parents.__getitem__):
            neighbours[(child,)] = [child, *self._parents[child]]
            for member in neighbours[(child,)]:
                neighbours[member].append((child,))
        return neighbours


def _met(moral: Moral, start: Set[str], given: Set[str]) -> set[str]:
    """All that paths from `start` reach. They end at a node that is given."""
    return closure(start, lambda each: () if each in given else moral[each])
