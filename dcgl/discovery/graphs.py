"""DAGs and partially directed graphs as adjacency matrices: [a, b] alone is a -> b, and with [b, a] it is a -- b."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from dcgl.model.graph import closure
from dcgl.model.pattern import Pattern

Adjacency = NDArray[np.bool_]
Parents = frozenset[int]


@dataclass(frozen=True)
class Knowledge:
    """Background knowledge, which every method must obey."""

    allowed: Adjacency
    """The arrows that may be drawn."""
    joined: Adjacency
    """The pairs that must be joined, one way or the other. A required arrow is one whose reverse is not allowed."""
    intervened: Adjacency
    """The pairs of which some experiment sets just one, which shows the direction between them."""
    max_parents: int

    @classmethod
    def none(cls, size: int) -> "Knowledge":
        empty = np.zeros((size, size), dtype=bool)
        return cls(~np.eye(size, dtype=bool), empty, empty, size)

    @property
    def size(self) -> int:
        return len(self.allowed)

    @property
    def required(self) -> Adjacency:
        return self.joined & ~self.allowed.T

    def minimal_dag(self) -> Adjacency:
        """A DAG with only the edges that are required."""
        dag = dag_extension(self.joined & self.allowed)
        assert dag is not None
        return dag


@dataclass(frozen=True)
class LearnedGraph:
    """What a search returns: a partially directed graph, and what else is known of its pairs."""

    marks: Adjacency
    confounded: Adjacency | None = None
    """The pairs that have a hidden common cause."""
    suspected: Adjacency | None = None
    """Those that may have one."""
    by_noise: Adjacency | None = None
    """The arrows whose direction rests on the form of the mechanisms."""
    leaning: Adjacency | None = None
    """For open edges, the direction that fits somewhat better."""


def members(row: Adjacency) -> Parents:
    """The nodes that one row or column of a matrix marks."""
    return frozenset(row.nonzero()[0].tolist())


def pairs(marks: Adjacency) -> list[tuple[int, int]]:
    """Each (a, b) that is marked, row by row."""
    return [(a, b) for a, b in np.argwhere(marks).tolist()]


def dag_of(parents: Sequence[Parents]) -> Adjacency:
    dag = np.zeros((len(parents), len(parents)), dtype=bool)
    for node, causes in enumerate(parents):
        dag[list(causes), node] = True
    return dag


def descendants(marks: Adjacency, start: int) -> set[int]:
    """`start` and all that it reaches along the marks."""
    return closure([start], lambda node: marks[node].nonzero()[0].tolist())


def topological_order(dag: Adjacency, preferred: Sequence[int] | None = None) -> list[int]:
    """A topological order that takes at each step the first node of `preferred` that is ready (Kahn's algorithm)."""
    remaining = list(range(len(dag)) if preferred is None else preferred)
    order = []
    waiting = dag.sum(0)
    while remaining:
        order.append(next(node for node in remaining if not waiting[node]))
        remaining.remove(order[-1])
        waiting = waiting - dag[order[-1]]
    return order


def meek(marks: Adjacency) -> Adjacency:
    """The graph with every direction that follows, by the four rules of Meek (1995). None closes a cycle."""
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


def orient(marks: Adjacency, a: int, b: int) -> None:
    """Makes an open edge the arrow a -> b, unless that closes a cycle."""
    if marks[a, b] and marks[b, a] and a not in descendants(marks & ~marks.T, b):
        marks[b, a] = False


def cpdag(dag: Adjacency, knowledge: Knowledge, settled: Adjacency | None = None) -> Adjacency:
    """A DAG's equivalence class: its v-structures, what knowledge or experiments settle, and what follows."""
    apart = ~(dag | dag.T | np.eye(len(dag), dtype=bool))
    fixed = (apart.astype(np.float32) @ dag > 0) | ~knowledge.allowed.T | knowledge.intervened
    return meek(dag | (dag & ~(fixed if settled is None else fixed | settled)).T)


def dag_extension(marks: Adjacency, preferred: Sequence[int] | None = None) -> Adjacency | None:
    """A DAG in the class (a consistent extension), whose order is near to the one preferred. None if there is none."""
    labels = {node: f"{place:06}" for place, node in enumerate(range(len(marks)) if preferred is None else preferred)}
    arrows, edges = marks & ~marks.T, np.triu(marks & marks.T)
    labelled = ([(labels[a], labels[b]) for a, b in pairs(part)] for part in (arrows, edges))
    orientation = Pattern.of(*labelled).orientation
    if orientation is None:
        return None
    nodes = {label: node for node, label in labels.items()}
    for a, b in orientation:
        arrows[nodes[a], nodes[b]] = True
    return arrows
