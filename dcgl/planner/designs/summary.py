"""What a design shows beside an answer's numbers, as plain data. Its fields are the keys of `design` in the JSON."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

Fact = str | int | float | None


@dataclass(frozen=True)
class DesignTest:
    """A test of something that the design assumes."""

    name: str
    """What holds if the design is right, such as "no jump in age"."""
    p_value: float
    rejected: bool
    estimate: float | None = None


@dataclass(frozen=True)
class Curve:
    label: str
    x: tuple[float, ...]
    y: tuple[float, ...]
    style: Literal["points", "line", "steps"] = "line"
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()
    """With `low`, the ends of an interval at each `x`, if there are any."""


@dataclass(frozen=True)
class Picture:
    """One panel of a plot. Curves that share a label share a colour."""

    x_label: str
    y_label: str
    series: tuple[Curve, ...]
    marks: tuple[float, ...] = ()
    """Where vertical lines stand, such as at a threshold or at the start of treatment."""
    x_is_date: bool = False
    shows_zero: bool = False
    """Whether a horizontal line stands at 0."""


@dataclass(frozen=True)
class DesignSummary:
    name: str
    """Such as "regression discontinuity"."""
    facts: dict[str, Fact] = field(default_factory=dict)
    """By names such as `rows_below`."""
    tables: dict[str, tuple[dict[str, Fact], ...]] = field(default_factory=dict)
    """By name, each as its rows, which have the same keys."""
    tests: tuple[DesignTest, ...] = ()
    pictures: tuple[Picture, ...] = ()


def joined(summaries: Sequence[DesignSummary]) -> DesignSummary | None:
    """One summary for the several estimates of an answer: the facts that they agree on, and all else once."""
    if not summaries:
        return None
    values: dict[str, set[Fact]] = {}
    tables: dict[str, dict[tuple[Fact, ...], dict[str, Fact]]] = {}
    for summary in summaries:
        for name, value in summary.facts.items():
            values.setdefault(name, set()).add(value)
        for name, rows in summary.tables.items():
            tables.setdefault(name, {}).update({tuple(row.values()): row for row in rows})
    return DesignSummary(
        ", ".join(dict.fromkeys(summary.name for summary in summaries)),
        {name: distinct.pop() for name, distinct in values.items() if len(distinct) == 1},
        {name: tuple(rows.values()) for name, rows in tables.items()},
        tuple({test.name: test for summary in summaries for test in summary.tests}.values()),
        tuple(dict.fromkeys(picture for summary in summaries for picture in summary.pictures)),
    )
