"""Each edge of a learned graph, with its bootstrap stability (Friedman, Goldszmidt and Wyner 1999)."""

from dataclasses import dataclass

import numpy as np

from dcgl.discovery.graphs import Adjacency, LearnedGraph, pairs


@dataclass(frozen=True)
class Link:
    a: str
    kind: str
    """`->`; `--` for an open edge; `<->` for a hidden common cause; `<?>` for one that cannot be ruled out."""
    b: str
    stability: float | None
    """The share of bootstrap resamples that have it. An open edge counts in either direction."""
    joined: float | None
    """The share that join the two in any way."""
    basis: str | None
    """`known`; `noise`, if the direction rests on the form of the mechanisms; `leaning`, if a -> b fits better."""


def links_of(
    graph: LearnedGraph, replicates: list[LearnedGraph], required: Adjacency, names: tuple[str, ...]
) -> tuple[Link, ...]:
    """The graph's edges, each with the share of the bootstrap `replicates` that have it."""

    def share(matrices: list[Adjacency], a: int, b: int) -> float | None:
        return float(np.mean([matrix[a, b] for matrix in matrices])) if matrices else None

    resampled = [_by_kind(replicate) for replicate in replicates]
    adjacent = [edges["->"] | edges["->"].T | edges["--"] | edges["<->"] for edges in resampled]
    bases = {"->": {"known": required, "noise": graph.by_noise}, "--": {"leaning": graph.leaning}}
    links = []
    for kind, marks in _by_kind(graph).items():
        agreeing = [edges[kind] for edges in resampled] if kind in ("->", "<->") else adjacent
        for a, b in pairs(marks if kind == "->" else np.triu(marks)):
            if kind == "--" and graph.leaning is not None and graph.leaning[b, a]:
                a, b = b, a
            basis = next((why for why, holds in bases.get(kind, {}).items() if holds is not None and holds[a, b]), None)
            links.append(Link(names[a], kind, names[b], share(agreeing, a, b), share(adjacent, a, b), basis))
    return tuple(links)


def _by_kind(graph: LearnedGraph) -> dict[str, Adjacency]:
    marks = graph.marks
    kinds = {"->": marks & ~marks.T, "--": marks & marks.T, "<->": graph.confounded, "<?>": graph.suspected}
    return {kind: np.zeros_like(marks) if edges is None else edges for kind, edges in kinds.items()}
