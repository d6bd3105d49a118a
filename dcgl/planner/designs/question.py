"""What the resolver asks of a design."""

from collections.abc import Callable
from dataclasses import dataclass

from dcgl.identify.judge import Judge
from dcgl.model import terms as t
from dcgl.model.graph import Assumption
from dcgl.planner.estimand import Estimand
from dcgl.planner.term_builder import TermBuilder


@dataclass(frozen=True)
class Question:
    """A measure whose inner measures are resolved, with what is assumed of it."""

    measure: t.Measure
    judge: Judge
    assumptions: tuple[Assumption, ...]
    """The query's assumptions, and then the model's."""
    resolve: Callable[[t.Term], Estimand]
    """The estimand of any other term, without those assumptions."""
    whole: t.Term
    """The term of the query that the measure stands in."""
    sweeps: tuple[t.Sweep, ...] = ()
    """All the sweeps of the query."""

    @property
    def build(self) -> TermBuilder:
        return TermBuilder(self.judge.observed, self.measure.span)


@dataclass(frozen=True)
class StudyDesign:
    """A quasi-experimental design, as the two questions that the resolver puts to it."""

    estimand: Callable[[Question], Estimand | None]
    """Asked before identification. It gives an estimand or a refusal; or None, for a measure that is not its own."""
    hint: Callable[[Question], str | None]
    """Asked of a measure that is otherwise left without a value: what to write so that this design would answer it."""
