"""The values that a node or an expression can take."""

from dataclasses import dataclass
from math import prod
from typing import Literal

from dcgl.arrays import np
from dcgl.families import FAMILIES
from dcgl.model import terms as t
from dcgl.model.arithmetic import apply, gives_date
from dcgl.model.dates import CYCLES, PARTS, Date
from dcgl.model.supports import support_of

MAX_DERIVED_LEVELS = 64
"""The levels of an operation are listed if its arguments' have at most so many combinations."""

Kind = Literal["text", "discrete", "continuous", "mixed", "unknown"]


@dataclass(frozen=True)
class Domain:
    """The type of a node or a term: the kind of its values, and what is known of which they are."""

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
    date: bool = False
    """Whether its numbers are dates: see `dcgl.model.dates`."""
    days: tuple[float, ...] = ()
    """The dates in the data, ascending, even if they are too many to be levels. None are kept of many times."""
    ordered: bool = False
    """Whether the table's file gives the order of the levels."""
    codes: tuple[float, ...] = ()
    """The number that the file has for each level, if the levels are value labels."""
    follow_up: float | None = None
    """For a censored node, the greatest recorded value, if true values may lie past it."""
    recorded: tuple[float, ...] = ()
    """For a censored node, the values in the table, if they are few. They serve a sweep over its levels."""

    @property
    def is_categorical(self) -> bool:
        """Whether its values are names with no order. Dates are not, even where each has an effect of its own."""
        return self.nominal and not self.date

    @property
    def may_be_event(self) -> bool:
        """Whether it holds only true and false, for all that is known."""
        return self.kind == "unknown" or (bool(self.levels) and set(self.levels) <= {0.0, 1.0})


UNKNOWN = Domain()
TEXT = Domain("text")
NUMBER = Domain("discrete")
CONTINUOUS = Domain("continuous")
DATE = Domain("discrete", date=True)
BINARY = Domain("discrete", (0.0, 1.0), closed=True)


def of_levels(levels: tuple[t.Level, ...], nominal: bool = False, closed: bool = True) -> Domain:
    text, date = isinstance(levels[0], str), isinstance(levels[0], Date)
    return Domain("text" if text else "discrete", levels, closed=closed, nominal=text or nominal, date=date)


def of_distribution(distribution: t.Distribution | None) -> Domain:
    """The domain that the family alone gives."""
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
    if support and all(piece.low == piece.high for piece in support):
        return of_levels(tuple(sorted({piece.low for piece in support})))
    if all(piece.has_mass for piece in support):
        return Domain("discrete" if all(piece.whole or piece.low == piece.high for piece in support) else "mixed")
    return Domain("mixed", spike=distribution.spike) if any(piece.has_mass for piece in support) else CONTINUOUS


def union(domains: list[Domain]) -> Domain:
    """The domain of a choice among values of these domains."""
    kinds = {domain.kind for domain in domains}
    if "unknown" in kinds:
        return UNKNOWN
    date = all(domain.date for domain in domains)
    if all(domain.levels for domain in domains):
        levels = tuple(dict.fromkeys(level for domain in domains for level in domain.levels))
        return of_levels(levels) if kinds == {"text"} else Domain("discrete", tuple(sorted(levels)), date=date)
    return Domain(kinds.pop() if len(kinds) == 1 else "mixed", date=date)


def of_operation(name: str, args: tuple[t.Term, ...], domains: list[Domain]) -> Domain:
    """The domain of arithmetic on arguments of these domains."""
    kinds = {domain.kind for domain in domains}
    if "unknown" in kinds:
        return UNKNOWN
    if gives_date(name, sum(domain.date for domain in domains)):
        return Domain("continuous" if "continuous" in kinds else "discrete", date=True)
    if name in PARTS:
        values = apply(np, name, [np.array(domains[0].days)]).tolist() or CYCLES.get(name, ())
        return Domain("discrete", tuple(sorted(set(map(float, values)))))
    if 0 < prod(len(domain.levels) for domain in domains) <= MAX_DERIVED_LEVELS:
        with np.errstate(all="ignore"):
            values = apply(np, name, np.meshgrid(*(domain.levels for domain in domains)))
        return Domain("discrete", tuple(np.unique(values[np.isfinite(values)]).tolist()))
    if kinds == {"discrete"} or name in ("round", "floor"):
        return NUMBER
    varying = {domain.kind for arg, domain in zip(args, domains, strict=True) if t.names_in(arg)}
    smooth = "continuous" in kinds if name in ("add", "sub") else varying == {"continuous"}
    return CONTINUOUS if smooth and (name not in ("min", "max") or kinds == {"continuous"}) else Domain("mixed")
