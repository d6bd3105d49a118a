"""What a query gives back."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from dcgl.diagnostics import Diagnostic
from dcgl.identify.verdict import Judgement, Verdict
from dcgl.model.terms import Level
from dcgl.planner.caption import Caption

if TYPE_CHECKING:
    import pandas
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from dcgl.model.graph import Query

Interval = tuple[float, float]

_COLUMNS = ("value", "low", "high", "lower_bound", "upper_bound", "mc_error", "flags")


@dataclass(frozen=True)
class Result:
    """The answer at one point of a sweep."""

    at: dict[str, Level]
    value: Level | None = None
    interval: Interval | None = None
    bounds: Interval | None = None
    mc_error: float | None = None
    flags: tuple[str, ...] = ()
    samples: dict[str, list[Level]] | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Answer:
    """A query's verdict and its results. For a swept query, `value` and its like are lists, one entry to a point."""

    name: str
    verdict: Verdict
    reason: str
    assumptions: tuple[str, ...] = ()
    method: str | None = None
    level: float = 0.95
    results: tuple[Result, ...] = ()
    hint: str | None = None
    """What would help, if it is refused."""
    diagnostics: tuple[Diagnostic, ...] = field(default=(), repr=False)
    culprit: tuple[str, ...] = field(default=(), repr=False)
    """The nodes to blame, if it is refused or bounded."""
    caption: Caption | None = field(default=None, repr=False)

    @classmethod
    def of(
        cls,
        query: "Query",
        judgement: Judgement,
        level: float,
        method: str | None = None,
        results: tuple[Result, ...] = (),
        diagnostics: tuple[Diagnostic, ...] = (),
    ) -> "Answer":
        verdict, reason, assumptions = judgement.verdict, judgement.reason, judgement.assumptions
        hint, culprit = judgement.hint, judgement.culprit
        return cls(query.name, verdict, reason, assumptions, method, level, results, hint, diagnostics, culprit)

    @property
    def value(self) -> Any:
        return self._each("value")

    @property
    def interval(self) -> Any:
        return self._each("interval")

    @property
    def bounds(self) -> Any:
        return self._each("bounds")

    @property
    def mc_error(self) -> Any:
        return self._each("mc_error")

    @property
    def samples(self) -> Any:
        return self._each("samples")

    @property
    def flags(self) -> tuple[str, ...]:
        """The flags of all its results."""
        return tuple(dict.fromkeys(flag for result in self.results for flag in result.flags))

    def columns(self) -> dict[str, list[Any]]:
        """A row for each point of the sweep, or for each draw of a sample. Sweep variables come first."""
        results = self.results
        own: dict[str, list[Any]]
        if results and results[0].samples is not None:
            tables = [result.samples or {} for result in results]
            own = {label: [draw for table in tables for draw in table[label]] for label in tables[0]}
            repeats = len(next(iter(tables[0].values())))
        else:
            rows = [*map(_row, results)]
            own, repeats = {name: [row[index] for row in rows] for index, name in enumerate(_COLUMNS)}, 1
        swept = {
            f"for {name}" if name in own else name: [result.at[name] for result in results for _ in range(repeats)]
            for name in (results[0].at if results else ())
        }
        return swept | own

    def to_frame(self) -> "pandas.DataFrame":
        """Its `columns` as a pandas frame."""
        import pandas

        return pandas.DataFrame(self.columns())

    def plot(self, ax: "Axes | None" = None) -> "Figure":
        """A matplotlib figure that suits the shape of the results. Given `ax`, it is drawn there."""
        from dcgl.report.plots import plot

        return plot(self, ax)

    def __str__(self) -> str:
        from dcgl.report.printing import as_text

        return as_text(self)

    def _repr_html_(self) -> str:
        return Answers({self.name: self})._repr_html_()

    def _each(self, name: str) -> Any:
        values = [getattr(result, name) for result in self.results]
        return None if not values else values if self.results[0].at else values[0]


class Answers(dict[str, Answer]):
    """Answers by name, which a notebook shows."""

    def _repr_html_(self) -> str:
        from dcgl.report.page import answers_html

        return answers_html(self.values())


def _row(result: Result) -> tuple[Any, ...]:
    interval, bounds = result.interval or (None, None), result.bounds or (None, None)
    return result.value, *interval, *bounds, result.mc_error, " ".join(result.flags)
