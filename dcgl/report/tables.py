"""A report's numbers as tables of text, for a terminal or a page."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from heapq import nlargest
from math import floor, hypot, inf, isfinite, log10
from statistics import fmean, median

from dcgl.diagnostics import listed
from dcgl.model.printer import show_level
from dcgl.model.terms import Level
from dcgl.planner.answer import AnswerData
from dcgl.planner.designs.summary import DesignSummary, DesignTest, Fact
from dcgl.planner.results import Result
from dcgl.report.summary import NodeSummary, PolicySummary

MAX_LINES = 60
"""A longer table is shown by a few lines, and a summary of them all."""
FEW_LINES = 15
MAX_CANDIDATES = 8

_NUMERIC = re.compile(r"$|[-\[\d]|<0|any value$|never$")
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")

_Lines = tuple[list[str], list[tuple[Result, list[str]]]]


@dataclass(frozen=True)
class TextTable:
    headers: list[str]
    lines: list[list[str]]
    notes: Sequence[str] = ()

    @classmethod
    def of(cls, headers: list[str], lines: list[list[str]], notes: Sequence[str] = ()) -> "TextTable":
        """Without the columns that are empty."""
        kept = [index for index in range(len(headers)) if any(line[index] for line in lines)]
        return cls([headers[index] for index in kept], [[line[index] for index in kept] for line in lines], notes)

    @property
    def numeric(self) -> list[bool]:
        return [all(map(_NUMERIC.match, column)) for column in zip(*self.lines, strict=True)]


def printable(text: str) -> str:
    """Without the codes that steer a terminal, or that XML cannot hold."""
    return _CONTROL.sub("\ufffd", text)


def show_cell(value: Level) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def show_p_value(p_value: float | None) -> str:
    """As journals set it."""
    if p_value is None:
        return ""
    return "<0.001" if p_value < 0.001 else f"{p_value:.3f}"


def nodes_table(nodes: Sequence[NodeSummary]) -> TextTable:
    """The nodes that were fitted."""
    lines = [
        [
            node.name,
            node.family or "(mean only)",
            f"{node.conditioner}, log link" if node.is_log_linear else node.conditioner,
            "" if (score := node.heldout_loglik) is None else f"{score:.3f}",
        ]
        for node in nodes
        if node.conditioner
    ]
    return TextTable.of(["node", "family", "conditioner", "held-out loglik"], lines)


def answer_table(answer: AnswerData, with_p_values: bool = False) -> TextTable:
    """For an answer that has results."""
    results = answer.results
    shown: Sequence[Result] = results
    by_size = bool(answer.caption and answer.caption.share)
    if len(results) > MAX_LINES and by_size:
        shown = tuple(nlargest(FEW_LINES, results, lambda it: abs(it.value) if isinstance(it.value, float) else 0))
    elif len(results) > MAX_LINES:
        shown = tuple(results[round(step * (len(results) - 1) / (FEW_LINES - 1))] for step in range(FEW_LINES))
    columns, lines = _samples(shown) if shown[0].samples else _values(shown, answer.level, with_p_values)
    cells = [[*map(show_cell, result.at.values()), *line, ", ".join(result.flags)] for result, line in lines]
    cut = f"{'the greatest ' * by_size}{FEW_LINES} of {len(results):,} points; --json or --out DIR gives them all"
    notes = [] if shown is results else [cut, *_overview(results, numbers_of(shown))]
    return TextTable.of([*shown[0].at, *columns, "flags"], cells, notes)


def policy_shares(policy: PolicySummary) -> str:
    """Whom it gives what, in a line; or nothing, if it has not been learned."""
    given = {level: share for level, share in policy.shares.items() if share}
    if len(given) > MAX_CANDIDATES and not isinstance(next(iter(given)), str):
        return (
            f"gives {policy.treatment} {len(given)} values, from {show_level(min(given))} to {show_level(max(given))}"
        )
    shares = listed((f"{show_level(level)} to {share:.1%}" for level, share in given.items()), MAX_CANDIDATES)
    return f"gives {policy.treatment} = {shares}" if given else ""


def design_line(design: DesignSummary) -> str:
    """Its name and facts."""
    facts = ", ".join(f"{name.replace('_', ' ')} {_fact(value)}" for name, value in design.facts.items())
    return f"{design.name}: {facts}" if facts else design.name


def design_tables(design: DesignSummary) -> dict[str, TextTable]:
    """Each of its tables that has rows, by name, cut to a few lines. One that only repeats the facts is left out."""
    tables = {}
    for name, rows in design.tables.items():
        lines = [[*map(_fact, row.values())] for row in rows[:FEW_LINES]]
        notes = [f"{FEW_LINES} of {len(rows):,} lines; --json gives them all"] if len(rows) > FEW_LINES else []
        if rows and not (
            len(rows) == 1 and design.facts.items() >= {(key, fact) for key, fact in rows[0].items() if fact}
        ):
            tables[name.replace("_", " ")] = TextTable.of([key.replace("_", " ") for key in rows[0]], lines, notes)
    return tables


def design_tests_table(tests: Sequence[DesignTest]) -> TextTable:
    lines = [
        [test.name, _fact(test.estimate), f"{max(test.p_value, 1e-300):.2g}", "rejected" if test.rejected else ""]
        for test in tests
    ]
    return TextTable.of(["test", "estimate", "p", ""], lines)


def _fact(value: Fact) -> str:
    if isinstance(value, float):
        return f"{value:.4g}" if abs(value) < 1e3 else f"{value:.0f}"
    return f"{value:,}" if isinstance(value, int) else value or ""


def numbers_of(results: Sequence[Result]) -> Callable[[Level | None], str]:
    """How to write their numbers: as far as the narrowest interval, or the Monte Carlo error, gives digits meaning."""
    widths = [each.interval[1] - each.interval[0] for each in results if each.interval]
    steps = [width / 100 for width in widths if 1e-9 < width < inf] or [
        each.mc_error for each in results if each.mc_error
    ]
    digits = min(10, max(0, -floor(log10(min(steps))))) if steps else None

    def number(value: Level | None) -> str:
        if value is None:
            return "not finite"
        if isinstance(value, str) or digits is None:
            return show_cell(value)
        return f"{round(value, digits) + 0.0:.{digits}f}"

    return number


def in_figures(result: Result, number: Callable[[Level | None], str]) -> str:
    """Its value and interval, or else its bounds."""
    if result.value is None and result.bounds:
        return " to ".join(map(number, result.bounds))
    return number(result.value) + (f" [{', '.join(map(number, result.interval))}]" if result.interval else "")


def _overview(results: Sequence[Result], number: Callable[[Level | None], str]) -> list[str]:
    """What the lines that are left out could hide."""

    def at(index: int) -> str:
        where = ", ".join(f"{name} = {show_cell(value)}" for name, value in results[index].at.items())
        return f"{number(results[index].value)} at {where}"

    notes = []
    values = {index: each.value for index, each in enumerate(results) if isinstance(each.value, int | float)}
    if values:
        centre = f"mean {number(fmean(values.values()))}, median {number(median(values.values()))}"
        least, greatest = (at(pick(values, key=values.__getitem__)) for pick in (min, max))
        notes.append(f"{centre}; least {least}; greatest {greatest}")
    if flags := Counter(flag for each in results for flag in each.flags):
        notes.append("flagged: " + ", ".join(f"{count:,} {flag}" for flag, count in flags.items()))
    return notes


def _values(results: Sequence[Result], level: float, with_p_values: bool) -> _Lines:
    number = numbers_of(results)
    lines = [
        [
            "" if each.value is None and each.bounds else number(each.value),
            " to ".join(map(number, each.bounds)) if each.bounds and each.value is None else "",
            f"[{', '.join(map(number, each.interval))}]" if each.interval else "",
            show_p_value(each.p_value) if with_p_values else "",
            _candidates(each),
            " to ".join(map(number, each.bounds)) if each.bounds and each.value is not None else "",
            f"{each.mc_error:.2g}" if each.mc_error else "",
        ]
        for each in results
    ]
    columns = [
        "value",
        "bounds",
        f"{level * 100:g}% interval",
        "p",
        "not ruled out",
        "bounds without assuming",
        "MC error",
    ]
    return columns, list(zip(results, lines, strict=True))


def _candidates(result: Result) -> str:
    """Many numbers are only counted, since the interval gives their range."""
    candidates = result.candidates or ()
    if result.interval and len(candidates) > MAX_CANDIDATES:
        return f"{len(candidates):,} values"
    return listed(map(show_cell, candidates), MAX_CANDIDATES)


def _samples(results: Sequence[Result]) -> _Lines:
    lines = [
        (result, [label, f"{len(draws):,}", *_summary(draws)])
        for result in results
        for label, draws in (result.samples or {}).items()
    ]
    return ["of", "draws", "mean", "sd", "5%", "median", "95%", "most common"], lines


def _summary(draws: list[Level]) -> list[str]:
    numbers = sorted(float(each) for each in draws if not isinstance(each, str) and isfinite(each))
    if not numbers:
        shares = (f"{text} {count / len(draws):.0%}" for text, count in Counter(draws).most_common())
        return [*[""] * 5, listed(shares, 4)]
    quantiles = [numbers[int(share * (len(numbers) - 1))] for share in (0.05, 0.5, 0.95)]
    mean = fmean(numbers)
    statistics = [mean, hypot(*(each - mean for each in numbers)) / len(numbers) ** 0.5, *quantiles]
    return [*(f"{each:.4g}" if abs(each) < 1e4 else f"{each:,.0f}" for each in statistics), ""]
