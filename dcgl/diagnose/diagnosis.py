"""A diagnosis, and how it reads as JSON and as text."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from io import StringIO
from textwrap import fill, indent
from typing import Any, TextIO

from dcgl.diagnose.findings import (
    Calibration,
    Heterogeneity,
    Independence,
    Overlap,
    Placebo,
    Relation,
    Suggestion,
)
from dcgl.diagnostics import Diagnostic, listed
from dcgl.planner.designs.summary import DesignTest
from dcgl.planner.results import Interval
from dcgl.report import evidence_tables as tables
from dcgl.report.evidence import QueryEvidence, Sensitivity
from dcgl.report.evidence_tables import show_number
from dcgl.report.printing import print_line, print_table, styled
from dcgl.report.tables import TextTable, design_line, design_tests_table, show_exact_p_value, show_interval, show_point

MAX_LINES = 12
MAX_SUBGROUPS = 4
WIDTH = 100

_COLOURS = {True: "green", False: "yellow", None: None}
_Section = tuple[str, str, bool | None, TextTable | None]
"""A title, a summary, whether all is well if it is a check, and the details."""


@dataclass(repr=False)
class Diagnosis:
    """The findings of every check."""

    level: float
    """The chance that each kind of check raises any false alarm."""
    independences: list[Independence] = field(default_factory=list)
    suggestions: list[Suggestion] = field(default_factory=list)
    relations: list[Relation] = field(default_factory=list)
    calibration: list[Calibration] = field(default_factory=list)
    overlap: list[Overlap] = field(default_factory=list)
    placebos: list[Placebo] = field(default_factory=list)
    sensitivity: list[Sensitivity] = field(default_factory=list)
    heterogeneity: list[Heterogeneity] = field(default_factory=list)
    design_tests: list[DesignTest] = field(default_factory=list)
    evidence: list[QueryEvidence] = field(default_factory=list)
    diagnostics: list[Diagnostic] = field(default_factory=list)
    """A warning for each check that failed or could not be made."""

    @property
    def rejected(self) -> bool:
        """Whether the data rejects the graph."""
        return any(test.rejected for test in self.independences)

    def to_dict(self) -> dict[str, Any]:
        """The keys that `--json` adds to those of every command."""
        lists = {name: value for name, value in vars(self).items() if name not in ("level", "diagnostics")}
        as_dicts = {name: [*map(asdict, findings)] for name, findings in lists.items()}
        return {"level": self.level, "rejected": self.rejected, **as_dicts}

    def print(self, file: TextIO) -> None:
        for title, summary, is_well, table in self._sections():
            print_line(styled(title, bold=True) + "  " + styled(summary, _COLOURS[is_well]), file)
            if table and table.lines:
                print_table(table, file)
            print_line("", file)

    def __repr__(self) -> str:
        self.print(text := StringIO())
        return text.getvalue().rstrip()

    def _sections(self) -> Iterator[_Section]:
        yield self._independences()
        if self.suggestions:
            lines = [[str(fix), str(fix.explains), " or ".join(fix.alternatives)] for fix in self.suggestions]
            table = TextTable.of(["add", "rejections explained", "or just as well"], lines)
            yield "Missing arrows", "these would account for the rejections", False, table
        if self.relations:
            yield "Exact relations", listed(f"{exact.node} = {exact.formula}" for exact in self.relations), False, None
        if self.design_tests:
            failed = [f"`{test.name}`" for test in self.design_tests if test.rejected]
            summary = _verdict(failed, "the data rejects", "the data rejects nothing that it assumes")
            yield "Design", summary, not failed, design_tests_table(self.design_tests)
        if self.calibration:
            yield self._calibration()
        if self.overlap:
            yield self._overlap()
        if self.placebos:
            yield self._placebos()
        for entry in self.evidence:
            yield from self._evidence(entry)
        yield from map(self._sensitivity, self.sensitivity)
        yield from map(self._heterogeneity, self.heterogeneity)
        for entry in self.evidence:
            if entry.methods:
                yield "Methods", f"{entry.query}\n{_folded(entry.methods)}", None, None

    def _independences(self) -> _Section:
        count = len(self.independences)
        rejected = sum(test.rejected for test in self.independences)
        if not count:
            summary = "the graph implies none that can be tested, so the data cannot reject it"
            return "Independences", summary, False, None
        shown = sorted(self.independences, key=lambda test: (not test.rejected, test.p_value, -test.strength))
        lines = [
            [
                *(test.a, test.b, listed(test.given, 5) or "nothing", f"{test.strength:.2f}"),
                *(
                    show_exact_p_value(test.p_value),
                    show_exact_p_value(test.adjusted_p_value),
                    "rejected" if test.rejected else "",
                ),
            ]
            for test in shown[:MAX_LINES]
        ]
        notes = [f"the {MAX_LINES} least likely; --json gives them all"] if count > MAX_LINES else []
        table = TextTable.of(["node", "independent of", "given", "strength", "p", "adjusted p", ""], lines, notes)
        summary = f"the data rejects {rejected or 'none'} of the {count:,} that the graph implies"
        summary += f", at level {self.level:g}"
        return "Independences", summary, not rejected, table

    def _calibration(self) -> _Section:
        lines = [
            [
                *(row.node, f"{row.rows:,}", f"{row.coverage_50:.0%}", f"{row.coverage_90:.0%}"),
                *(f"{row.gap:.2f}", show_exact_p_value(row.p_value), "poor" if row.rejected else ""),
            ]
            for row in self.calibration
        ]
        table = TextTable.of(["node", "held-out rows", "in central 50%", "in central 90%", "gap", "p", ""], lines)
        poor = [row.node for row in self.calibration if row.rejected]
        return "Calibration", _verdict(poor, "poor for", "each node's distribution holds"), not poor, table

    def _overlap(self) -> _Section:
        lines = [
            [
                *(row.node, row.value, listed(row.given, 4)),
                *(" / ".join(f"{chance:.3f}" for chance in row.chances or ()), f"{row.unsupported:.1%}"),
                "poor" if row.poor else "",
            ]
            for row in self.overlap
        ]
        table = TextTable.of(
            ["node", "value", "given", "propensity: 1% / median / 99%", "very unlikely for", ""], lines
        )
        poor = [row.node for row in self.overlap if row.poor]
        return "Overlap", _verdict(poor, "poor for", "nearly every row could have had each value"), not poor, table

    def _placebos(self) -> _Section:
        lines = [
            [test.kind, test.cause, test.outcome, *_figures(test.value, test.interval), "failed" if test.failed else ""]
            for test in self.placebos
        ]
        table = TextTable.of(["placebo", "effect of", "on", "value", "interval", ""], lines)
        failed = [test.outcome for test in self.placebos if test.failed]
        return "Placebos", _verdict(failed, "a false effect on", "each interval holds 0"), not failed, table

    def _evidence(self, evidence: QueryEvidence) -> Iterator[_Section]:
        design = [design_line(evidence.design)] if evidence.design else []
        overview = "\n  ".join([tables.rows_line(evidence), *evidence.notes, *design])
        if not evidence.comparisons and (evidence.rows or design):
            yield "Evidence", f"{evidence.query}: {overview}", None, None
        last_arms = None
        for comparison in evidence.comparisons:
            name = f"{evidence.query} at {show_point(comparison.at)}" if comparison.at else evidence.query
            summary = f"{name}: {overview}" if comparison is evidence.comparisons[0] else name
            # The times of a survival curve all have the same arms.
            arms = tables.arms_table(comparison)
            is_new, last_arms = arms != last_arms, arms
            if is_new:
                yield "Evidence", summary, None, arms
            if is_new and comparison.balance:
                line = tables.balance_line(comparison)
                table = tables.balance_table(comparison)
                yield "Balance", f"{name}: {line}", tables.is_balanced(comparison), table
            if comparison.estimates:
                test = (
                    ""
                    if comparison.p_value is None
                    else f": p = {show_exact_p_value(comparison.p_value)} against no effect"
                )
                yield "Estimates", name + test, None, tables.estimates_table(comparison)

    def _sensitivity(self, result: Sensitivity) -> _Section:
        asked = ", ".join(filter(None, [result.query, show_point(result.at)])) or "the total effect; no query's answer"
        summary = f"{result.cause} on {result.outcome} ({asked}): {' '.join(_figures(result.effect, result.interval))}"
        fragile = not result.robustness_of_interval or any(row.times and row.times <= 1 for row in result.benchmarks)
        summary += f"\n{_folded(tables.sensitivity_line(result))}"
        return "Sensitivity", summary, not fragile, tables.benchmarks_table(result)

    def _heterogeneity(self, result: Heterogeneity) -> _Section:
        finding = f"varies along {listed(result.along)}" if result.varies else "is not shown to vary"
        summary = (
            f"the effect of {result.cause} on {result.outcome} {finding} (p = {show_exact_p_value(result.p_value)})"
        )
        lines, notes = [], []
        for modifier in result.modifiers:
            shown, along = modifier.subgroups, " × ".join(modifier.nodes)
            if len(shown) > MAX_SUBGROUPS:
                notes.append(f"the 2 lowest and 2 highest of {len(shown)} subgroups of {along}; --json gives them all")
                ranked = sorted(shown, key=lambda subgroup: subgroup.effect)
                shown = (*ranked[:2], *ranked[-2:])
            heads = [along, show_exact_p_value(modifier.p_value)]
            for subgroup in shown:
                lines.append([*heads, subgroup.label, *_figures(subgroup.effect, subgroup.interval)])
                heads = ["", ""]
        return "Who responds", summary, True, TextTable.of(["along", "p", "where", "effect", "interval"], lines, notes)


def _verdict(names: Iterable[str], trouble: str, otherwise: str) -> str:
    return f"{trouble} {culprits}" if (culprits := listed(dict.fromkeys(names))) else otherwise


def _folded(paragraph: str) -> str:
    return indent(fill(paragraph, WIDTH, break_on_hyphens=False), "  ")


def _figures(value: float, interval: Interval) -> list[str]:
    return [show_number(value), show_interval(interval, show_number)]
