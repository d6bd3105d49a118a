"""A diagnosis, and how it reads as JSON and as text."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from io import StringIO
from typing import Any, TextIO

from dcgl.diagnose.findings import Calibration, Independence, Overlap, Placebo, Relation, Sensitivity, Suggestion
from dcgl.diagnostics import Diagnostic, listed
from dcgl.planner.results import Interval
from dcgl.report.printing import print_line, print_table, styled
from dcgl.report.tables import Table

MAX_LINES = 12
MAX_BENCHMARKS = 5

_Section = tuple[str, str, bool, Table | None]
"""A title, a summary, whether all is well, and the details."""


@dataclass(repr=False)
class Diagnosis:
    level: float
    """The chance that each kind of check raises any false alarm."""
    independences: list[Independence] = field(default_factory=list)
    suggestions: list[Suggestion] = field(default_factory=list)
    relations: list[Relation] = field(default_factory=list)
    calibration: list[Calibration] = field(default_factory=list)
    overlap: list[Overlap] = field(default_factory=list)
    placebos: list[Placebo] = field(default_factory=list)
    sensitivity: list[Sensitivity] = field(default_factory=list)
    diagnostics: list[Diagnostic] = field(default_factory=list)
    """A warning for each check that failed or could not be made."""

    @property
    def rejected(self) -> bool:
        """Whether the data rejects the graph."""
        return any(each.rejected for each in self.independences)

    def to_dict(self) -> dict[str, Any]:
        """The keys that `--json` adds to those of every command."""
        lists = {name: each for name, each in vars(self).items() if name not in ("level", "diagnostics")}
        found = {name: [*map(asdict, each)] for name, each in lists.items()}
        return {"level": self.level, "rejected": self.rejected, **found}

    def print(self, file: TextIO) -> None:
        for title, summary, is_well, table in self._sections():
            print_line(styled(title, bold=True) + "  " + styled(summary, "green" if is_well else "yellow"), file)
            if table and table.lines:
                print_table(table, file)
            print_line("", file)

    def __repr__(self) -> str:
        self.print(text := StringIO())
        return text.getvalue().rstrip()

    def _sections(self) -> Iterator[_Section]:
        yield self._independences()
        if self.suggestions:
            lines = [[str(each), str(each.explains), " or ".join(each.alternatives)] for each in self.suggestions]
            table = Table.of(["add", "rejections explained", "or just as well"], lines)
            yield "Missing arrows", "these would account for the rejections", False, table
        if self.relations:
            yield "Exact relations", listed(f"{each.node} = {each.formula}" for each in self.relations), False, None
        if self.calibration:
            yield self._calibration()
        if self.overlap:
            yield self._overlap()
        if self.placebos:
            yield self._placebos()
        yield from map(self._sensitivity, self.sensitivity)

    def _independences(self) -> _Section:
        count, rejected = len(self.independences), sum(each.rejected for each in self.independences)
        if not count:
            return (
                "Independences",
                "the graph implies none that can be tested, so the data cannot reject it",
                False,
                None,
            )
        shown = sorted(self.independences, key=lambda each: (not each.rejected, each.p_value, -each.strength))
        lines = [
            [
                *(each.a, each.b, listed(each.given, 5) or "nothing", f"{each.strength:.2f}"),
                *(_p(each.p_value), _p(each.adjusted_p_value), "rejected" * each.rejected),
            ]
            for each in shown[:MAX_LINES]
        ]
        notes = [f"the {MAX_LINES} least likely; --json gives them all"] * (count > MAX_LINES)
        table = Table.of(["node", "independent of", "given", "strength", "p", "adjusted p", ""], lines, notes)
        summary = (
            f"the data rejects {rejected or 'none'} of the {count:,} that the graph implies, at level {self.level:g}"
        )
        return "Independences", summary, not rejected, table

    def _calibration(self) -> _Section:
        lines = [
            [
                *(each.node, f"{each.rows:,}", f"{each.coverage_50:.0%}", f"{each.coverage_90:.0%}"),
                *(f"{each.gap:.2f}", _p(each.p_value), "poor" * each.rejected),
            ]
            for each in self.calibration
        ]
        table = Table.of(["node", "held-out rows", "in central 50%", "in central 90%", "gap", "p", ""], lines)
        poor = [each.node for each in self.calibration if each.rejected]
        return "Calibration", _verdict(poor, "poor for", "each node's distribution holds"), not poor, table

    def _overlap(self) -> _Section:
        lines = [
            [
                *(each.node, each.value, listed(each.given, 4)),
                *(" / ".join(f"{chance:.3f}" for chance in each.chances or ()), f"{each.unsupported:.1%}"),
                "poor" * each.poor,
            ]
            for each in self.overlap
        ]
        table = Table.of(["node", "value", "given", "its chance: 1% / median / 99%", "very unlikely for", ""], lines)
        poor = [each.node for each in self.overlap if each.poor]
        return "Overlap", _verdict(poor, "poor for", "nearly every row could have had each value"), not poor, table

    def _placebos(self) -> _Section:
        lines = [
            [each.kind, each.cause, each.outcome, _number(each.value), _interval(each.interval), "failed" * each.failed]
            for each in self.placebos
        ]
        table = Table.of(["placebo", "effect of", "on", "value", "interval", ""], lines)
        failed = [each.outcome for each in self.placebos if each.failed]
        return "Placebos", _verdict(failed, "a false effect on", "each interval holds 0"), not failed, table

    def _sensitivity(self, each: Sensitivity) -> _Section:
        summary = f"{each.cause} on {each.outcome}: {_number(each.effect)} {_interval(each.interval)}"
        summary += f"\n  a hidden confounder erases it if it explains {each.robustness:.1%} of what is left of both"
        summary += (
            f"; at {each.robustness_of_interval:.1%} the interval reaches 0"
            if each.robustness_of_interval
            else "; the interval holds 0 already"
        )
        lines = [
            [
                *(one.covariate, f"{one.cause_share:.1%}", f"{one.outcome_share:.1%}"),
                "any value" if one.adjusted is None else _number(one.adjusted),
                "never" if one.times is None else f"{_number(one.times)} times",
            ]
            for one in each.benchmarks[:MAX_BENCHMARKS]
        ]
        headers = ["covariate", "explains of cause", "of outcome", "effect with one as strong", "erased at"]
        fragile = not each.robustness_of_interval or any(one.times and one.times <= 1 for one in each.benchmarks)
        return "Sensitivity", summary, not fragile, Table.of(headers, lines)


def _verdict(names: Iterable[str], trouble: str, otherwise: str) -> str:
    return f"{trouble} {found}" if (found := listed(dict.fromkeys(names))) else otherwise


def _p(value: float) -> str:
    return f"{max(value, 1e-300):.2g}"


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _interval(interval: Interval) -> str:
    return f"[{', '.join(map(_number, interval))}]"
