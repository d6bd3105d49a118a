"""Adjustment sets and instruments, by d-separation in the mixed graph."""

from collections.abc import Hashable, Set
from dataclasses import dataclass
from functools import cached_property

from dcgl.identify.projection import Admg
from dcgl.model.graph import closure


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

        def blocks(chosen: Set[str]) -> bool:
            return self._separated(self.causes, effects - chosen - given, chosen | given)

        for chosen in (nearest, usable):
            if blocks(chosen):
                for name in self.admg.ordered(chosen):
                    chosen = chosen - {name} if blocks(chosen - {name}) else chosen
                return self.admg.ordered(chosen)
        return None

    def instruments(self, effect: str) -> tuple[tuple[str, ...], tuple[str, ...]] | None:
        """Ancestors of the causes that reach the effect through them alone, and the covariates that make it so."""
        usable = self.admg.ancestors(self.causes | {effect}) - self.downstream - {effect}
        candidates = self.admg.ordered(self.admg.ancestors(self.causes) & usable)

        def valid(chosen: Set[str], given: Set[str]) -> bool:
            return self._separated(chosen, {effect}, given) and not self._separated(chosen, self.causes, given)

        together = frozenset(name for name in candidates if valid({name}, usable - {name}))
        options = [(together, usable - together)] if together else []
        for name in candidates:
            ancestors = self.admg.ancestors([name])
            for given in (usable, usable - ancestors, ancestors, frozenset()):
                options.append((frozenset([name]), given - {name}))
        return next(((self.admg.ordered(z), self.admg.ordered(w)) for z, w in options if valid(z, w)), None)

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
        """d-separation, as separation in the moral graph of the ancestors. A family stands in for its marriages."""
        neighbours: dict[Hashable, list[Hashable]] = {name: [] for name in a}
        for child in closure(a | b | given, self._parents.__getitem__):
            neighbours[(child,)] = members = [each for each in (child, *self._parents[child]) if each not in given]
            for member in members:
                neighbours.setdefault(member, []).append((child,))
        return closure(a, neighbours.__getitem__).isdisjoint(b)
