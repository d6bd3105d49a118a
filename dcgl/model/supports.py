"""The values that a family allows, as far as the model's text says."""

from dataclasses import dataclass, replace
from math import inf

from dcgl.arrays import Flags, Floats, np
from dcgl.families import FAMILIES
from dcgl.model import terms as t
from dcgl.model.parts import fixed, parts_of

NUDGE = 0.02
"""The most that a value is moved off a bound, in standard deviations of its column."""


@dataclass(frozen=True)
class Segment:
    """A part of a support: the numbers between two bounds, which are included."""

    low: float = -inf
    high: float = inf
    whole: bool = False
    has_mass: bool = False
    """Whether single values in it have mass."""
    open: bool = False
    """Whether the density on a bound can be 0 or infinite."""

    def holds(self, values: Floats) -> Flags:
        return (values >= self.low) & (values <= self.high) & ((values == np.round(values)) | (not self.whole))

    def __str__(self) -> str:
        if self.low == self.high:
            return f"{self.low:.12g}"
        low, high = f"{self.low:.12g}", f"{self.high:.12g}"
        if self.high == inf:
            span = f"{low} or more"
        else:
            span = f"{high} or less" if self.low == -inf else f"between {low} and {high}"
        return f"a whole number, {span}" if self.whole else span


_SEGMENTS = {
    "positive": Segment(0, open=True),
    "nonnegative": Segment(0),
    "probability": Segment(0, 1, open=True),
    "count": Segment(0, whole=True, has_mass=True),
    "binary": Segment(0, 1, whole=True, has_mass=True),
}


def support_of(distribution: t.Distribution) -> list[Segment]:
    """The segments that make up the family's support. A bound that depends on a node is left out."""
    numbers = fixed(distribution)
    family = FAMILIES[distribution.family]
    if family.name == "Point":
        return [Segment(numbers.get("value", -inf), numbers.get("value", inf), has_mass=True)]
    pieces = [piece for part in parts_of(distribution) for piece in support_of(part)]
    pieces = pieces or [_SEGMENTS.get(family.support, Segment())]
    if family.name in ("Truncated", "Flow", "Uniform"):
        low, high = numbers.get("low", -inf), numbers.get("high", inf)
        cut = [replace(piece, low=max(piece.low, low), high=min(piece.high, high)) for piece in pieces]
        cut = [
            replace(new, open=old.open and (new.low == old.low or new.high == old.high < inf))
            for old, new in zip(pieces, cut, strict=True)
        ]
        pieces = [piece for piece in cut if piece.low < piece.high or (piece.low == piece.high and piece.has_mass)]
    spike = distribution.spike
    return pieces if spike is None else [Segment(spike, spike, has_mass=True), *pieces]


def off_the_bounds(values: Floats, support: list[Segment]) -> Floats:
    """A value on a bound was rounded to it, if the family has no density there. It is moved a little way inside."""
    seen = values[~np.isnan(values)]
    for piece in support if len(seen) else ():
        for bound, side in ((piece.low, 1), (piece.high, -1)) if piece.open else ():
            here = np.array([bound])
            if not any(other.holds(here)[0] for other in support if not other.open) and (seen == bound).any():
                gaps = side * (seen - bound)
                step = min(gaps[gaps > 0].min(initial=1.0) / 2, NUDGE * seen.std() or NUDGE)
                values = np.where(values == bound, bound + side * step, values)
    return values
