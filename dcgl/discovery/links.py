"""What a search finds about each pair of columns, and how many of its resamples agree."""

from dataclasses import dataclass

import numpy as np

from dcgl.discovery.graphs import Found, Marks, pairs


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


def links_of(found: Found, repeats: list[Found], required: Marks, names: tuple[str, ...]) -> tuple[Link, ...]:
    def kinds(each: Found) -> dict[str, Marks]:
        marks, none = each.marks, np.zeros_like(each.marks)
        confounded, suspected = (none if it is None else it for it in (each.confounded, each.suspected))
        return {"->": marks & ~marks.T, "--": marks & marks.T, "<->": confounded, "<?>": suspected}

    def share(holds: list[np.bool_]) -> float | None:
        return float(np.mean(holds)) if holds else None

    others, links = [kinds(each) for each in repeats], []
    joined = [each["->"] | each["->"].T | each["--"] | each["<->"] for each in others]
    for kind, marks in kinds(found).items():
        for a, b in pairs(marks if kind == "->" else np.triu(marks)):
            leans = kind == "--" and found.leaning is not None and (found.leaning[a, b] or found.leaning[b, a])
            a, b = (b, a) if leans and found.leaning is not None and found.leaning[b, a] else (a, b)
            adjacency = share([each[a, b] for each in joined])
            stability = share([each[kind][a, b] for each in others]) if kind in ("->", "<->") else adjacency
            by_noise = kind == "->" and found.by_noise is not None and found.by_noise[a, b]
            basis = (
                "known" if kind == "->" and required[a, b] else "noise" if by_noise else "leaning" if leans else None
            )
            links.append(Link(names[a], kind, names[b], stability, adjacency, basis))
    return tuple(links)
