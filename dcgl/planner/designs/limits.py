"""The terms of a regression discontinuity: the limits of outcomes at a threshold, from either side."""

from dataclasses import dataclass, replace
from typing import Literal

from dcgl.model import terms as t
from dcgl.model.printer import show, show_level, show_name
from dcgl.planner.estimand import Estimand, rewritten
from dcgl.planner.ranges import point

SideName = Literal["above", "below"]
SIDES: tuple[SideName, ...] = ("above", "below")


@dataclass(frozen=True)
class Discontinuity(t.DesignTerm):
    """The rows around a threshold, and the outcomes that are fitted there with one bandwidth. It stands only in
    a `Limit`, and is a term so that sweep variables reach it."""

    score: str
    cutoff: float
    given: tuple[t.Term, ...]
    """The events that pick a subgroup."""
    outcomes: tuple[t.Term, ...]
    above: tuple[t.Term, ...]
    below: tuple[t.Term, ...]
    """With `above`, the events that hold on each side, as far as the next threshold."""
    unaffected: tuple[str, ...]
    """The other nodes that do not jump there."""

    @property
    def is_comparable(self) -> bool:
        """Whether the subgroup is one of like units on both sides. Only then are there covariates, and tests."""
        return all(name in self.unaffected for event in self.given for name in t.names_in(event))

    @property
    def place(self) -> str:
        return ", ".join([f"{show_name(self.score)} = {show_level(self.cutoff)}", *map(show, self.given)])


@dataclass(frozen=True)
class Limit(t.DesignTerm):
    """The limit of an outcome's mean at a threshold, from one side."""

    outcome: t.Term
    side: SideName
    at: Discontinuity
    is_corrected: bool = False
    """Whether its estimated bias is taken off."""

    method = "regression discontinuity"
    estimator = "local linear"

    def steps(self) -> list[str]:
        return [
            f"take the rows {self.side} {self.at.place}, as far as any other threshold",
            "adjust for the covariates that lower the noise",
            f"fit a line to {show(self.outcome)}, with a triangular kernel at the bandwidth of least squared error",
            "for the interval, take off the bias that a parabola shows, and add that correction's variance",
        ]

    def __str__(self) -> str:
        return f"limit({show(self.outcome)} | {self.at.place}, from {self.side})"


def with_shared_bandwidths(resolved: Estimand) -> Estimand:
    """All of a query's limits at one threshold are fitted together, so that a ratio's noise cancels."""
    limits = [term for term in resolved.designs if isinstance(term, Limit)]
    if not limits:
        return resolved

    def change(part: t.Term) -> t.Term | None:
        if not isinstance(part, Limit):
            return None
        alike = [limit.at for limit in limits if limit.at.place == part.at.place]
        outcomes, above, below = (
            tuple(dict.fromkeys(term for at in alike for term in getattr(at, name))) for name in ("outcomes", *SIDES)
        )
        return replace(part, at=replace(part.at, outcomes=outcomes, above=above, below=below))

    term = resolved.term and rewritten(resolved.term, change)
    tests = tuple(replace(test, term=rewritten(test.term, change)) for test in resolved.implications)
    ends = point(term) if term and resolved.range and resolved.range.is_point else resolved.range
    return replace(resolved, term=term, range=ends, implications=tests)
