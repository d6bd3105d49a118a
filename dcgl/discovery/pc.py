"""The PC algorithm (Spirtes and Glymour 1991), in the order-independent form of Colombo and Maathuis (2014)."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import combinations

import numpy as np

from dcgl.discovery.graphs import Adjacency, Knowledge, Parents, meek, members, orient, pairs

Test = Callable[[int, int, Parents], float]
"""The p-value of "a and b are independent given these"."""

CONFIRMED = 2
"""On how many sets the careful test checks an edge that the quick one keeps."""


@dataclass
class Skeleton:
    """The adjacencies that no conditional independence test removes, and a separating set for each removed one."""

    knowledge: Knowledge
    test: Test
    level: float
    careful: Test | None = None
    joined: Adjacency = field(init=False)
    separators: dict[tuple[int, int], Parents] = field(default_factory=dict)

    def __post_init__(self) -> None:
        """All the edges that one size of set removes go at once, so that none changes another's sets."""
        self.joined = self.knowledge.allowed | self.knowledge.allowed.T
        tried: dict[tuple[int, int], list[tuple[float, Parents]]] = {}
        for size in range(self.knowledge.max_parents + 1):
            for a, b in self._removable():
                tried.setdefault((a, b), []).extend((self.test(a, b, given), given) for given in self._sets(a, b, size))
            self.separate({pair: results for pair, results in tried.items() if self.joined[pair]})
            if self.joined.sum(0).max() <= size + 1:
                break
        if careful := self.careful:
            nearest = {pair: sorted(tried[pair], key=_rank)[-CONFIRMED:] for pair in self._removable()}
            for pair, sets in nearest.items():
                self.separate({pair: [(careful(*pair, given), given) for _, given in sets]})

    def separate(self, tried: dict[tuple[int, int], list[tuple[float, Parents]]]) -> None:
        """Removes each edge whose largest p-value is over the level, and keeps that test's set as its separator."""
        for (a, b), results in tried.items():
            if results and (best := max(results, key=_rank))[0] > self.level:
                self.joined[a, b] = self.joined[b, a] = False
                self.separators[a, b] = best[1]

    def separator(self, a: int, b: int) -> Parents | None:
        """A pair that knowledge keeps apart has one only if a search finds it."""
        pair = min(a, b), max(a, b)
        if pair not in self.separators:
            for size in range(self.knowledge.max_parents + 1):
                self.separate({pair: [(self.test(a, b, given), given) for given in self._sets(a, b, size)]})
                if pair in self.separators:
                    break
        return self.separators.get(pair)

    def colliders(self) -> Iterator[tuple[int, int, int]]:
        """Each v-structure a -> c <- b, clearest first: c is not in the separator, and makes a and b dependent."""
        triples = []
        for c in range(len(self.joined)):
            for a, b in combinations(sorted(members(self.joined[c])), 2):
                if not self.joined[a, b] and (given := self.separator(a, b)) is not None and c not in given:
                    triples.append((self.test(a, b, given | {c}), -self.test(a, b, given), a, c, b))
        return ((a, c, b) for with_c, without, a, c, b in sorted(triples) if with_c < min(-without, 10 * self.level))

    def _removable(self) -> list[tuple[int, int]]:
        return pairs(np.triu(self.joined & ~self.knowledge.joined))

    def _sets(self, a: int, b: int, size: int) -> Iterable[Parents]:
        pools = (sorted(members(self.joined[x] & self.knowledge.allowed[:, x]) - {y}) for x, y in ((a, b), (b, a)))
        return dict.fromkeys(frozenset(subset) for pool in pools for subset in combinations(pool, size))


def _rank(tried: tuple[float, Parents]) -> tuple[float, int]:
    return tried[0], len(tried[1])


def pc(skeleton: Skeleton, known: Adjacency | None = None) -> Adjacency:
    """The CPDAG. `known` are arrows from experiments. A collider that contradicts those or a clearer one is dropped."""
    marks = known_directions(skeleton.joined, skeleton.knowledge, known)
    for a, c, b in skeleton.colliders():
        if marks[a, c] and marks[b, c]:
            orient(marks, a, c)
            orient(marks, b, c)
    return meek(marks)


def known_directions(joined: Adjacency, knowledge: Knowledge, known: Adjacency | None) -> Adjacency:
    """The skeleton with the arrows that are known. An edge is dropped if its only direction would close a cycle."""
    marks = joined.copy()
    for a, b in (*pairs(knowledge.required), *pairs(joined & ~knowledge.allowed.T)):
        orient(marks, a, b)
        if marks[b, a]:
            marks[a, b] = marks[b, a] = False
    for a, b in pairs(known) if known is not None else ():
        orient(marks, a, b)
    return marks
