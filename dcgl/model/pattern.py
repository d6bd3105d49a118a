"""A graph in which some edges have no direction, and the ways to give them one."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations

Arrow = tuple[str, str]


@dataclass(frozen=True)
class Pattern:
    """A partially directed graph, such as a CPDAG.

    An orientation is admissible if it has no cycle, and no two edges meet head to head unless their other ends are
    joined. For an equivalence class, with or without background knowledge, those are exactly its members.
    """

    arrows: frozenset[Arrow]
    edges: frozenset[Arrow]
    """Those that are open, with their ends in either order."""
    decided: frozenset[Arrow] = frozenset()
    """Edges that have since been given a direction."""
    shielded: bool = True
    """False where no orientation can avoid a new collider, as in a ring, so that any without a cycle will do."""

    @classmethod
    def of(cls, arrows: Iterable[Arrow], edges: Iterable[Arrow]) -> "Pattern":
        pattern = cls(frozenset(arrows), frozenset(edges))
        return pattern if pattern.orientation is not None else replace(pattern, shielded=False)

    @cached_property
    def parents(self) -> dict[str, set[str]]:
        return self._grouped((b, a) for a, b in self.arrows | self.decided)

    @cached_property
    def children(self) -> dict[str, set[str]]:
        return self._grouped(self.arrows | self.decided)

    @cached_property
    def neighbours(self) -> dict[str, set[str]]:
        """The other ends of each node's open edges."""
        return self._grouped(pair for a, b in self.edges for pair in ((a, b), (b, a)))

    def joins(self, a: str, b: str) -> bool:
        return b in self.parents[a] or b in self.children[a] or b in self.neighbours[a]

    def deciding(self, a: str, b: str) -> "Pattern":
        return replace(self, edges=self.edges - {(a, b), (b, a)}, decided=self.decided | {(a, b)})

    @cached_property
    def orientation(self) -> frozenset[Arrow] | None:
        """An admissible direction for every edge, if there is one. Removes sinks in turn (Dor and Tarsi 1992)."""
        left, arrows = set(self.parents), set(self.decided)

        def can_be_last(node: str) -> bool:
            tails = (self.neighbours[node] & left) | {a for a in self.parents[node] if (a, node) in self.decided}
            return not self.children[node] & left and (
                not self.shielded or all(self.joins(a, b) for a, b in combinations(tails, 2))
            )

        while left:
            before = len(left)
            for node in sorted(left, reverse=True):
                if can_be_last(node):
                    left.remove(node)
                    arrows |= {(other, node) for other in self.neighbours[node] & left}
            if len(left) == before:
                return None
        return frozenset(arrows)

    def _grouped(self, pairs: Iterable[Arrow]) -> dict[str, set[str]]:
        groups: dict[str, set[str]] = {name: set() for pair in self.arrows | self.edges | self.decided for name in pair}
        for key, value in pairs:
            groups[key].add(value)
        return groups
