"""What a plot of an answer shows besides its numbers. These are plain values, so that an answer can be stored."""

from dataclasses import dataclass, field
from typing import Literal

from dcgl.model.terms import Level

Kind = Literal["number", "level", "row", "share"]
"""A `share` names the node to which a part of something is attributed."""

MAX_PANELS = 12
MAX_BINS = 40
TAIL = 0.002
"""The share at each end of a distribution that gets no bin, so that an outlier cannot squeeze all the others."""


@dataclass(frozen=True)
class Axis:
    """A sweep variable."""

    label: str
    kind: Kind


@dataclass(frozen=True)
class Histogram:
    """A column of the data: the density in bins of one `width` around `at`, or with no width, each level's share."""

    at: tuple[Level, ...]
    heights: tuple[float, ...]
    width: float | None = None


@dataclass(frozen=True)
class Caption:
    """The labels, histograms and reference line of an answer's plot."""

    quantity: str
    """The query's expression, as it was written."""
    sweeps: str = ""
    axes: dict[str, Axis] = field(default_factory=dict)
    histograms: dict[str, Histogram] = field(default_factory=dict)
    """By the sweep variable of a density, or the label of a column of draws."""
    no_effect: float | None = None
    """0 for a difference and 1 for a ratio."""

    @property
    def share(self) -> str | None:
        """The sweep variable of an attribution."""
        return next((name for name, axis in self.axes.items() if axis.kind == "share"), None)
