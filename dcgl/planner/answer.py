"""What a query gives back, as plain data. `dcgl.report.answer.Answer` adds the ways to show it."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

from dcgl.diagnostics import Diagnostic
from dcgl.identify.verdict import Judgement, Verdict
from dcgl.model.graph import Query
from dcgl.planner.caption import Caption
from dcgl.planner.designs.summary import DesignSummary
from dcgl.planner.results import Results

if TYPE_CHECKING:
    import pandas

_ENDS = {"interval": ("low", "high"), "bounds": ("lower_bound", "upper_bound")}


@dataclass(frozen=True)
class AnswerData:
    """A query's verdict and its results. For a swept query, `value` and its like are lists, one entry to a point."""

    name: str
    verdict: Verdict
    reason: str
    assumptions: tuple[str, ...] = ()
    method: str | None = None
    level: float = 0.95
    results: Results = field(default_factory=Results)
    hint: str | None = None
    """What would help, if it is refused."""
    diagnostics: tuple[Diagnostic, ...] = field(default=(), repr=False)
    culprit: tuple[str, ...] = field(default=(), repr=False)
    """The nodes to blame, if it is refused or bounded."""
    caption: Caption | None = field(default=None, repr=False)
    estimator: str | None = None
    """The estimators of its measures, or None if nothing is learned."""
    design: DesignSummary | None = field(default=None, repr=False)
    """What its design has to show, if it rests on one."""

    @classmethod
    def of(
        cls,
        query: Query,
        judgement: Judgement,
        level: float,
        method: str | None = None,
        results: Results | None = None,
        diagnostics: tuple[Diagnostic, ...] = (),
    ) -> Self:
        """The answer to a query, with the verdict and the reasons of this judgement."""
        verdict, reason, assumptions = judgement.verdict, judgement.reason, judgement.assumptions
        hint = judgement.hint
        culprit = judgement.culprit
        results = results or Results()
        return cls(query.name, verdict, reason, assumptions, method, level, results, hint, diagnostics, culprit)

    @property
    def value(self) -> Any:
        return self._column("value")

    @property
    def interval(self) -> Any:
        return self._column("interval")

    @property
    def p_value(self) -> Any:
        return self._column("p_value")

    @property
    def band(self) -> Any:
        return self._column("band")

    @property
    def candidates(self) -> Any:
        return self._column("candidates")

    @property
    def bounds(self) -> Any:
        return self._column("bounds")

    @property
    def mc_error(self) -> Any:
        return self._column("mc_error")

    @property
    def samples(self) -> Any:
        return self._column("samples")

    @property
    def flags(self) -> tuple[str, ...]:
        """The flags of all its results."""
        return tuple(dict.fromkeys(flag for flags in self.results.column("flags") for flag in flags))

    def columns(self) -> dict[str, list[Any]]:
        """A row for each point of the sweep, or for each draw of a sample. Sweep variables come first."""
        results, repeats = self.results, 1
        if results and (first := results[0].samples) is not None:
            outputs = {label: [draw for table in results.column("samples") for draw in table[label]] for label in first}
            repeats = len(next(iter(first.values())))
        else:
            outputs = {"value": results.column("value")}
            for name, labels in _ENDS.items():
                for side, label in enumerate(labels):
                    outputs[label] = [pair and pair[side] for pair in results.column(name)]
            outputs |= {"mc_error": results.column("mc_error"), "flags": [*map(" ".join, results.column("flags"))]}
        swept = {
            f"for {name}" if name in outputs else name: [value for value in values for _ in range(repeats)]
            for name, values in results.at.items()
        }
        return swept | outputs

    def to_frame(self) -> "pandas.DataFrame":
        """Its `columns` as a pandas frame."""
        import pandas

        return pandas.DataFrame(self.columns())

    def _column(self, name: str) -> Any:
        values = self.results.column(name)
        return None if not values else values if self.results.at else values[0]
