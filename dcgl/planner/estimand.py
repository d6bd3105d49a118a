"""An estimand: a query as terms that can be computed, for its value and for its bounds."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import ClassVar

from dcgl.diagnostics import listed
from dcgl.identify.response_types import LinearProgram
from dcgl.identify.verdict import Judgement
from dcgl.model import terms as t
from dcgl.model.pattern import Arrow
from dcgl.model.printer import show
from dcgl.planner.plan import Strategy
from dcgl.planner.planner import Planner

METHODS = ("enumeration", "variable elimination", "sampling", "likelihood weighting", "abduction")
"""How a plan may be computed, from the simplest to the most involved."""


@dataclass(frozen=True)
class Slope(t.Term):
    """The one slope of `effect` on `cause`, from instruments. A cause that is not confounded is its own instrument."""

    cause: str
    effect: str
    instruments: tuple[str, ...]
    covariates: tuple[str, ...]
    others: tuple[str, ...] = ()
    """The other confounded treatments that the instruments move, whose slopes are estimated with this one."""
    estimator: ClassVar[str] = "two-stage least squares"

    def __str__(self) -> str:
        return f"slope({self.cause} -> {self.effect}, by {listed(self.instruments)})"


@dataclass(frozen=True)
class Extreme(t.Term):
    """The least (side 0) or greatest (side 1) value of a measure over all the models that fit the data."""

    measure: t.Measure
    side: int
    program: LinearProgram = field(compare=False, repr=False)

    def __str__(self) -> str:
        return f"{('least', 'greatest')[self.side]}({show(self.measure)})"


@dataclass(frozen=True)
class Range:
    """Terms for a lower and an upper bound."""

    low: t.Term
    high: t.Term

    @property
    def is_point(self) -> bool:
        return self.low is self.high


@dataclass(frozen=True)
class TestableImplication:
    """A term that an assumption keeps from being negative, so that the data can reject the assumption."""

    term: t.Term
    assumption: str
    divides: bool = False
    """Whether the value is divided by it, and so is unreliable if it may be near 0."""


@dataclass(frozen=True)
class Estimand:
    """A query's verdict, with the terms that give its value or its bounds."""

    judgement: Judgement
    term: t.Term | None = None
    range: Range | None = None
    """What is known without assumptions: the term itself if it is identified, else its bounds, else None."""
    implications: tuple[TestableImplication, ...] = ()
    fits_latents: bool = False
    orientations: tuple["Estimand", ...] = ()
    """Where open edges bear on the query, it has no terms of its own, and an estimand for each way they may point."""
    planner: Planner | None = field(default=None, compare=False, repr=False)
    """For the estimand of one orientation, the planner of its graph."""
    directions: tuple[Arrow, ...] = ()
    """For the estimand of one orientation, the directions that set it apart from the others."""

    @property
    def bounds(self) -> Range | None:
        return None if self.range is None or self.range.is_point else self.range

    @property
    def terms(self) -> list[t.Term]:
        """All that must be computed."""
        ends = [self.bounds.low, self.bounds.high] if self.bounds else []
        return [*([self.term] if self.term else []), *ends, *(test.term for test in self.implications)]

    @property
    def designs(self) -> list[t.DesignTerm]:
        """The parts of its terms that designs estimate."""
        parts = (part for term in self.terms for part in t.walk(term))
        return list(dict.fromkeys(part for part in parts if isinstance(part, t.DesignTerm)))


def rewritten(term: t.Term, change: Callable[[t.Term], t.Term | None]) -> t.Term:
    """The term with `change` applied from the outside in. Where that gives None, the term's parts are tried."""
    if (changed := change(term)) is not None:
        return changed
    return t.mapped(term, partial(rewritten, change=change)) if t.children(term) else term


def method_of(estimand: Estimand, strategies: Iterable[Strategy]) -> str:
    """The name of the most involved method of computation that the answer takes."""
    kinds = {type(part) for term in ([estimand.term] if estimand.term else estimand.terms) for part in t.walk(term)}
    if designs := sorted({kind.method for kind in kinds if issubclass(kind, t.DesignTerm)}):
        return ", ".join(designs)
    if t.Attribution in kinds:
        return "Shapley values"
    if Extreme in kinds:
        return "linear programming"
    if Slope in kinds:
        return "instrumental variables"
    methods = [plan.method for strategy in strategies for plan in strategy.plans]
    return max(methods, key=METHODS.index, default="maximum likelihood" if t.Param in kinds else "arithmetic")
