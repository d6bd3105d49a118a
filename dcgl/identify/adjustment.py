"""Adjustment sets and instruments, by d-separation in the mixed graph."""

from collections import defaultdict
from collections.abc import Set
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from dcgl.identify.projection import Admg
from dcgl.model.graph import closure

MAX_LONE_INSTRUMENTS = 8
"""How many of the nearest ancestors are tried with other covariates, if none is an instrument given them all."""


@dataclass(frozen=True)
class BackDoors:
    """The back-door criterion (Pearl 1995): d-separation in the graph without the arrows out of some causes."""

    admg: Admg
    causes: frozenset[str]

    @cached_property
    def downstream(self) -> set[str]:
        reached = set(self.causes)
        for name, parents in self.admg.parents.items():
            if not reached.isdisjoint(parents):
                reached.add(name)
        return reached

    def adjustment_set(self, effects: Set[str], given: Set[str]) -> tuple[str, ...] | None:
        """A minimal set that, with `given`, blocks every back-door path to the effects, if any does."""
        if given & self.downstream:
            return None
        ancestors = self.admg.ancestors(self.causes | effects | given)
        usable = ancestors - self.downstream - given
        met = partial(self._met, self._upstream(self.causes | effects | given))
        nearest = usable.intersection(parent for cause in self.causes for parent in self.admg.parents[cause])
        for chosen in (nearest - effects, usable - effects):
            if (reached := met(self.causes, chosen | given)).isdisjoint(effects - given):
                # Of those that the causes meet, the ones that the effects meet too (Tian, Paz and Pearl 1998).
                return self.admg.ordered(chosen & reached & met(effects - given, chosen & reached | given))
        return None

    def instruments(self, effect: str) -> tuple[tuple[str, ...], tuple[str, ...]] | None:
        """Ancestors of the causes that reach the effect through them alone, and the covariates that make it so."""
        usable = self.admg.ancestors(self.causes | {effect}) - self.downstream - {effect}
        candidates = self.admg.ancestors(self.causes) & usable
        together = candidates & self._met(self._upstream(self.causes | {effect}), self.causes, usable)
        together -= self._met(self._upstream(usable | {effect}), {effect}, usable)
        options = [(together, usable - together)] if together else []
        for name in self.admg.ordered(candidates)[: -MAX_LONE_INSTRUMENTS - 1 : -1]:
            ancestors = self.admg.ancestors([name])
            options += [(frozenset([name]), given - {name}) for given in (usable - ancestors, ancestors, frozenset())]
        for chosen, given in options:
            if self.separated(chosen, {effect}, given) and not self.separated(chosen, self.causes, given):
                return self.admg.ordered(chosen), self.admg.ordered(given)
        return None

    def separated(self, a: Set[str], b: Set[str], given: Set[str]) -> bool:
        """Whether `given` d-separates the two sets."""
        return self._met(self._upstream(a | b | given), a, given).isdisjoint(b)

    def _upstream(self, names: Set[str]) -> set[str]:
        return closure(names, lambda name: self.admg.parents[name] - self.causes)

    def _met(self, upstream: Set[str], start: Set[str], given: Set[str]) -> set[str]:
        """All that paths from `start` reach in the moral graph of an ancestral set. They end at a given node."""
        met = set(start)
        pending = [name for name in start if name not in given]
        while pending:
            for child, family in self._families[pending.pop()]:
                if child in upstream and (new := family - met):
                    met |= new
                    pending += new - given
        return met

    @cached_property
    def _families(self) -> dict[Any, list[tuple[str, set[Any]]]]:
        """For each node, the families that it is in, by their child. Each clique has a hidden parent."""
        members: dict[str, set[Any]] = {name: {name, *read - self.causes} for name, read in self.admg.parents.items()}
        families = defaultdict(list)
        for hidden, clique in enumerate(self.admg.cliques):
            for name in clique:
                members[name].add(hidden)
        for child, family in members.items():
            for member in family:
                families[member].append((child, family))
        return families
