"""What a query gives back."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from dcgl.diagnostics import Diagnostic
from dcgl.identify.verdict import Judgement, Verdict
from dcgl.model.graph import Query
from dcgl.model.terms import Level
from dcgl.planner.captions import Caption

if TYPE_CHECKING:
    import pandas

Interval = tuple[float, float]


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
        query: Query,
        judgement: Judgement,
        level: float,
        method: str | None = None,
        results: tuple[Result, ...] = (),
        diagnostics: tuple[Diagnostic, ...] = (),
    ) -> "Answer":
        verdict, reason, assumptions = judgement.verdict, judgement.reason, judgement.assumptions
        return cls(query.name, verdict, reason, assumptions, method, level, results, judgement.hint, diagnostics)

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

    def to_frame(self) -> "pandas.DataFrame":
        """A row for each point of the sweep, or for each draw of a sample. Sweep variables come first."""
        import pandas

        columns = ["value", "low", "high", "lower_bound", "upper_bound", "mc_error", "flags"]
        rows: list[tuple[Any, ...]] = []
        for result in self.results:
            at = tuple(result.at.values())
            if result.samples is None:
                rows.append(
                    (
                        *at,
                        result.value,
                        *(result.interval or (None, None)),
                        *(result.bounds or (None, None)),
                        result.mc_error,
                        " ".join(result.flags),
                    )
                )
            else:
                columns = list(result.samples)
                rows += [at + draw for draw in zip(*result.samples.values(), strict=True)]
        return pandas.DataFrame(rows, columns=[*(self.results[0].at if self.results else ()), *columns])

    def plot(self) -> None:
        raise NotImplementedError("plots are not supported yet; to_frame() gives the numbers to draw")

    def _each(self, name: str) -> Any:
        values = [getattr(result, name) for result in self.results]
        return None if not values else values if self.results[0].at else values[0]
