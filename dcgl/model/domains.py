"""The values that a node or an expression can take."""

from dataclasses import dataclass
from typing import Literal

from dcgl.families import FAMILIES
from dcgl.model import terms as t
from dcgl.model.supports import support_of

Kind = Literal["text", "discrete", "continuous", "mixed", "unknown"]


@dataclass(frozen=True)
class Domain:
    kind: Kind = "unknown"
    """A mixed domain is continuous but for single values that have mass. Without data, a learned node's is unknown."""
    levels: tuple[t.Level, ...] = ()
    """Every value that it takes, where these are few."""
    closed: bool = False
    """Whether any other value is a mistake."""
    nominal: bool = False
    """Whether the levels are names, even if they are written as numbers."""
    spike: float | None = None
    """A value that repeats often in the data."""


UNKNOWN = Domain()
CONTINUOUS = Domain("continuous")
BINARY = Domain("discrete", (0.0, 1.0), closed=True)


def of_levels(levels: tuple[t.Level, ...], nominal: bool = False) -> Domain:
    text = isinstance(levels[0], str)
    return Domain("text" if text else "discrete", levels, closed=True, nominal=text or nominal)


def of_distribution(distribution: t.Distribution | None) -> Domain:
    """What the family alone says."""
    if distribution is None:
        return UNKNOWN
    match FAMILIES[distribution.family].support:
        case "binary":
            return BINARY
        case "levels" if distribution.levels:
            return of_levels(distribution.levels, nominal=distribution.family == "Categorical")
        case "levels" | "any":
            return UNKNOWN
    support = support_of(distribution)
    if support and all(each.low == each.high for each in support):
        return of_levels(tuple(sorted({each.low for each in support})))
    if all(each.massive for each in support):
        return Domain("discrete" if all(each.whole or each.low == each.high for each in support) else "mixed")
    return Domain("mixed", spike=distribution.spike) if any(each.massive for each in support) else CONTINUOUS
