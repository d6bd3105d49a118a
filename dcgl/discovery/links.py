"""One finding about a pair of columns."""

from dataclasses import dataclass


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
