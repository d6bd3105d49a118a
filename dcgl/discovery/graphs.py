"""Graphs as matrices: [a, b] alone is the arrow a -> b, and with [b, a] it is an open edge."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from dcgl.model.graph import closure
from dcgl.model.pattern import Pattern

Marks = NDArray[np.bool_]
Parents = frozenset[int]


@dataclass(frozen=True)
class Knowledge:
    """What every method must obey."""

    allowed: Marks
    """The arrows that may be drawn."""
    joined: Marks
    """The pairs that must be joined, one way or the other. A required arrow is one whose reverse is not allowed."""
    parted: Marks
    """The pairs of which some experiment sets just one, which shows the direction between them."""
    most_parents: int

    @classmethod
    def none(cls, size: int) -> "Knowledge":
        empty = np.zeros((size, size), dtype=bool)
        return cls(~np.eye(size, dtype=bool), empty, empty, size)

    @property
    def size(self) -> int:
        return len(self.allowed)

    @property
    def required(self) -> Marks:
        return self.joined & ~self.allowed.T

    def least(self) -> Marks:
        """A graph with nothing but what must be there."""
        dag = extension(self.joined & self.allowed)
        assert dag is not None
        return dag


@dataclass(frozen=True)
class Found:
    marks: Marks
    confounded: Marks | None = None
    """The pairs that have a hidden common cause."""
    suspected: Marks | None = None
    """Those that may have one."""
    by_noise: Marks | None = None
    """The arrows whose direction rests on the form of the mechanisms."""
    leaning: Marks | None = None
    """For open edges, the direction that fits somewhat better."""


def members(row: Marks) -> Parents:
    return frozenset(np.flatnonzero(row).tolist())


def pairs(marks: Marks) -> list[tuple[int, int]]:
    return [(a, b) for a, b in np.argwhere(marks).tolist()]


def dag_of(parents: Sequence[Parents]) -> Marks:
    dag = np.zeros((len(parents), len(parents)), dtype=bool)
    for node, own in enumerate(parents):
        dag[list(own), node] = True
    return dag


def downstream(marks: Marks, start: int) -> set[int]:
    return closure([start], lambda node: np.flatnonzero(marks[node]).tolist())


def order_of(dag: Marks, preferred: Sequence[int] | None = None) -> list[int]:
    """A causal order, as near to the one preferred as the arrows allow."""
    left, order, waiting = list(range(len(dag)) if preferred is None else preferred), [], dag.sum(0)
    while left:
        order.append(next(node for node in left if not waiting[node]))
        left.remove(order[-1])
        waiting = waiting - dag[order[-1]]
    return order


def meek(marks: Marks) -> Marks:
    """The graph with every direction that follows from the others, by Meek's four rules. None closes a cycle."""
    marks, apart = marks.copy(), ~(marks | marks.T | np.eye(len(marks), dtype=bool))
    while True:
        arrows, edges, before = marks & ~marks.T, marks & marks.T, marks.sum()
        for a, b in pairs(edges):
            beside = np.flatnonzero(edges[a] & arrows[:, b])
            if marks[a, b] and (
                (arrows[:, a] & apart[b]).any()
                or (arrows[a] & arrows[:, b]).any()
                or any(apart[c, d] for c, d in combinations(beside, 2))
                or arrows[np.ix_(edges[a] & apart[b], arrows[:, b] & ~apart[a])].any()
            ):
                orient(marks, a, b)
        if marks.sum() == before:
            return marks


def orient(marks: Marks, a: int, b: int) -> None:
    """Makes an open edge the arrow a -> b, unless that closes a cycle."""
    if marks[a, b] and marks[b, a] and a not in downstream(marks & ~marks.T, b):
        marks[b, a] = False


def essential(dag: Marks, knowledge: Knowledge, settled: Marks | None = None) -> Marks:
    """The class of a graph: its colliders, the arrows that knowledge or experiments settle, and what follows."""
    apart = ~(dag | dag.T | np.eye(len(dag), dtype=bool))
    fixed = (apart.astype(np.float32) @ dag > 0) | ~knowledge.allowed.T | knowledge.parted
    return meek(dag | (dag & ~(fixed if settled is None else fixed | settled)).T)


def extension(marks: Marks, preferred: Sequence[int] | None = None) -> Marks | None:
    """A member of the class, whose order is near to the one preferred."""
    labels = {node: f"{place:06}" for place, node in enumerate(range(len(marks)) if preferred is None else preferred)}
    arrows, edges = marks & ~marks.T, np.triu(marks & marks.T)
    found = Pattern.of(*([(labels[a], labels[b]) for a, b in pairs(each)] for each in (arrows, edges))).orientation
    if found is None:
        return None
    nodes = {label: node for node, label in labels.items()}
    for a, b in found:
        arrows[nodes[a], nodes[b]] = True
    return arrows
