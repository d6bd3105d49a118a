"""Fast causal inference (Spirtes, Glymour and Scheines 2000), which allows for hidden common causes.

The orientation rules are numbered as by Zhang (2008). Rules 5 to 7 are for selection bias, and are left out.
"""

from collections.abc import Iterator
from itertools import combinations, islice, permutations

import numpy as np

from dcgl.discovery.graphs import Adjacency, LearnedGraph, members, orient, pairs
from dcgl.discovery.pc import Skeleton, known_directions
from dcgl.model.graph import closure

CIRCLE, HEAD, TAIL = 1, 2, 3
MAX_SETS = 500
"""How many subsets of Possible-D-SEP are tried on one edge. A local limit, as there are exponentially many."""


def fci(skeleton: Skeleton, known: Adjacency | None = None) -> LearnedGraph:
    """Prunes PC's skeleton by Possible-D-SEP, and orients what is left. `known` are arrows from experiments."""
    initial, tried = _Pag(skeleton, known), {}
    for a, b in pairs(np.triu(skeleton.joined & ~skeleton.knowledge.joined)):
        pools = [sorted(initial.possible_separators(end) - {a, b}) for end in (a, b)]
        sizes = range(1, skeleton.knowledge.max_parents + 1)
        sets = (frozenset(subset) for size in sizes for pool in pools for subset in combinations(pool, size))
        tried[a, b] = [(skeleton.test(a, b, given), given) for given in islice(sets, MAX_SETS)]
    skeleton.separate(tried)
    graph = _Pag(skeleton, known)
    graph.complete()
    return graph.as_graph()


class _Pag:
    """A partial ancestral graph. `end[a, b]` is the mark at b of the edge between a and b, or 0."""

    def __init__(self, skeleton: Skeleton, known: Adjacency | None) -> None:
        self.skeleton, knowledge = skeleton, skeleton.knowledge
        self.end = skeleton.joined * CIRCLE
        self.end[skeleton.joined & ~knowledge.allowed.T] = HEAD
        self.end[knowledge.required.T] = TAIL
        for a, b in pairs(known) if known is not None else ():
            self._mark(a, b, HEAD)
        for a, c, b in skeleton.colliders():
            self._mark(a, c, HEAD)
            self._mark(b, c, HEAD)

    def possible_separators(self, start: int) -> set[int]:
        """Possible-D-SEP: the nodes on paths along which each inner node is a collider, or the middle of a triangle."""
        end = self.end

        def onward(step: tuple[int, int]) -> Iterator[tuple[int, int]]:
            a, b = step
            return ((b, c) for c in self._adjacent(b) if c != a and (end[a, c] or end[a, b] == end[c, b] == HEAD))

        return {b for _, b in closure([(start, node) for node in self._adjacent(start)], onward)}

    def complete(self) -> None:
        """Applies the orientation rules until none changes a mark."""
        while True:
            before = self.end.copy()
            for a, b in pairs(self.end == CIRCLE):
                if self.end[a, b] == CIRCLE and (mark := self._implied(a, b)):
                    self.end[a, b] = mark
                    if mark == TAIL:
                        self._mark(b, a, HEAD)
            if (before == self.end).all():
                return

    def as_graph(self) -> LearnedGraph:
        """As arrows and confounders. Beside any edge that is not visible, the model must allow for a hidden cause."""
        end, knowledge = self.end, self.skeleton.knowledge
        confounded = (end == HEAD) & (end.T == HEAD)
        joined = (end > 0) & (~confounded | knowledge.joined)
        marks = known_directions(joined, knowledge, None)
        for a, b in (*pairs((end == HEAD) & (end.T == TAIL)), *pairs(joined & (end == HEAD) & (end.T == CIRCLE))):
            orient(marks, a, b)
        visible = knowledge.required.copy()
        for a, b in pairs((end == HEAD) & (end.T == TAIL)):
            visible[a, b] |= self._is_visible(a, b)
        return LearnedGraph(marks, confounded=confounded, suspected=(end > 0) & ~confounded & ~visible & ~visible.T)

    def _implied(self, a: int, b: int) -> int:
        """What the rules make of the circle at b, on its edge with a."""
        end, heads = self.end, self.end == HEAD
        arrows = heads & (end.T == TAIL)
        apart = end[a] == 0
        apart[a] = False
        if (heads[:, b] & apart).any():
            return TAIL  # rule 1
        if (arrows[a] & heads[:, b] | heads[a] & arrows[:, b]).any():
            return HEAD  # rule 2
        beside = members(heads[:, b] & (end[:, a] == CIRCLE))
        if any(not end[c, d] for c, d in combinations(beside, 2)):
            return HEAD  # rule 3
        for c in members(arrows[:, a] & heads[b]):
            for start in self._discriminating(c, a, b):
                if (given := self.skeleton.separator(start, a)) is not None:
                    if b not in given:
                        self._mark(c, b, HEAD)
                        self._mark(b, a, HEAD)
                    return TAIL if b in given else HEAD  # rule 4
        return TAIL if heads[b, a] and self._leads_on(b, a) else 0

    def _leads_on(self, a: int, c: int) -> bool:
        """Whether a o-> c must be a -> c, by rules 8, 9 and 10."""
        arrows = (self.end == HEAD) & (self.end.T == TAIL)
        if (arrows[a] & arrows[:, c]).any():
            return True
        reach = {b: self._uncovered(a, b) for b in self._adjacent(a) if b != c and self._may_lead(a, b)}
        if any(c in reached and not self.end[b, c] for b, reached in reach.items()):
            return True
        parents = {b: reached & members(arrows[:, c]) for b, reached in reach.items()}
        return any(
            not self.end[b, d] and parents[b] and parents[d] and len(parents[b] | parents[d]) > 1
            for b, d in permutations(reach, 2)
        )

    def _uncovered(self, a: int, b: int) -> set[int]:
        """The ends of the uncovered potentially directed paths that start from a through b."""

        def onward(step: tuple[int, int]) -> Iterator[tuple[int, int]]:
            x, y = step
            unshielded = (z for z in self._adjacent(y) if z not in (a, x) and not self.end[x, z])
            return ((y, z) for z in unshielded if self._may_lead(y, z))

        return {y for _, y in closure([(a, b)], onward)}

    def _discriminating(self, last: int, child: int, avoided: int) -> list[int]:
        """The nodes, not joined to the child, that start a path into `last` whose inner nodes are colliders and
        parents of the child."""
        heads = self.end == HEAD
        inner = heads[:, child] & (self.end[child] == TAIL)
        inner[avoided] = False
        reached = closure([last], lambda node: members(heads[node] & heads[:, node] & inner))
        return sorted(members(heads[:, sorted(reached)].any(1) & (self.end[child] == 0)) - {child})

    def _is_visible(self, a: int, b: int) -> bool:
        """Whether the graph itself rules out a hidden common cause beside a -> b."""
        return bool(self._discriminating(a, b, b))

    def _may_lead(self, a: int, b: int) -> bool:
        return bool(self.end[b, a] != HEAD and self.end[a, b] != TAIL)

    def _adjacent(self, node: int) -> list[int]:
        return np.flatnonzero(self.end[node]).tolist()

    def _mark(self, a: int, b: int, mark: int) -> None:
        if self.end[a, b] == CIRCLE:
            self.end[a, b] = mark
