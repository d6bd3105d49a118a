"""A report's numbers as tables of text, for a terminal or a page."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from heapq import nlargest
from math import ceil, floor, hypot, inf, isfinite, log10
from statistics import fmean, median

from dcgl.diagnostics import listed
from dcgl.model.printer import show_level
from dcgl.model.terms import Level
from dcgl.planner.answer import AnswerData
from dcgl.planner.designs.summary import DesignSummary, DesignTest, Fact
from dcgl.planner.results import Interval, Result
from dcgl.report.summary import NodeSummary, PolicySummary

MAX_LINES = 60
"""A longer table is shown by a few lines, and a summary of them all."""
FEW_LINES = 15
MAX_CANDIDATES = 8

_NUMERIC = re.compile(r"$|[-\[\d]|<0|any value$|never$")
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")

NumberFormat = Callable[[Level | None], str]
_Lines = tuple[list[str], list[tuple[Result, list[str]]]]


@dataclass(frozen=True)
class TextTable:
    headers: list[str]
    lines: list[list[str]]
    notes: Sequence[str] = ()

    @classmethod
    def of(cls, headers: list[str], lines: list[list[str]], notes: Sequence[str] = ()) -> "TextTable":
        """The table without its empty columns."""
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


def show_point(at: Mapping[str, Level]) -> str:
    """A point of a sweep, as in `t = 1, u = 2`."""
    return ", ".join(f"{name} = {show_cell(value)}" for name, value in at.items())


def show_interval(interval: Interval | None, number: Callable[[float], str]) -> str:
    return f"[{', '.join(map(number, interval))}]" if interval else ""


def show_bounds(bounds: Interval | None, number: NumberFormat) -> str:
    return " to ".join(map(number, bounds or ()))


def show_exact_p_value(p_value: float) -> str:
    """To two digits, however small."""
    return f"{max(p_value, 1e-300):.2g}"


def show_p_value(p_value: float | None) -> str:
    """As journals set it."""
    if p_value is None:
        return ""
    return "<0.001" if p_value < 0.001 else f"{p_value:.3f}"


def spaced(count: int, most: int) -> list[int]:
    """At most so many indices, evenly spread, with the first and the last."""
    size = min(count, most)
    return [round(step * (count - 1) / max(1, size - 1)) for step in range(size)]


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
    """The table of an answer that has results. A long one is abridged, with notes on what that hides."""
    shown: Sequence[Result] = answer.results
    notes = []
    if (count := len(shown)) > MAX_LINES:
        if answer.caption and answer.caption.share:
            shown = tuple(nlargest(FEW_LINES, shown, _magnitude))
            which = f"the greatest {FEW_LINES}"
        else:
            shown = tuple(shown[index] for index in spaced(count, FEW_LINES))
            which = str(FEW_LINES)
        notes = [f"{which} of {count:,} points; --json or --out DIR gives them all"]
        notes += _overview(answer.results, numbers_of(shown))
    columns, lines = _samples(shown) if shown[0].samples else _values(shown, answer.level, with_p_values)
    cells = [[*map(show_cell, result.at.values()), *line, ", ".join(result.flags)] for result, line in lines]
    return TextTable.of([*shown[0].at, *columns, "flags"], cells, notes)


def _magnitude(result: Result) -> float:
    return abs(result.value) if isinstance(result.value, float) else 0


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
        [test.name, _fact(test.estimate), show_exact_p_value(test.p_value), "rejected" if test.rejected else ""]
        for test in tests
    ]
    return TextTable.of(["test", "estimate", "p", ""], lines)


def _fact(value: Fact) -> str:
    if isinstance(value, float):
        return f"{value:.4g}" if abs(value) < 1e3 else f"{value:.0f}"
    return f"{value:,}" if isinstance(value, int) else value or ""


def numbers_of(results: Sequence[Result]) -> NumberFormat:
    """How to write their numbers: as far as the narrowest interval, or the Monte Carlo error, gives digits meaning."""
    widths = [result.interval[1] - result.interval[0] for result in results if result.interval]
    steps = [width / 100 for width in widths if 1e-9 < width < inf]
    steps = steps or [result.mc_error for result in results if result.mc_error]
    digits = min(10, max(0, -floor(log10(min(steps))))) if steps else None

    def number(value: Level | None) -> str:
        if value is None:
            return "no value"
        if isinstance(value, str) or digits is None:
            return show_cell(value)
        return f"{round(value, digits) + 0.0:.{digits}f}"

    return number


def in_figures(result: Result, number: NumberFormat) -> str:
    """Its value and interval, or else its bounds."""
    if has_only_bounds(result):
        return show_bounds(result.bounds, number)
    return f"{number(result.value)} {show_interval(result.interval, number)}".rstrip()


def estimate_cells(result: Result, number: NumberFormat) -> list[str]:
    """Its value, the bounds that stand in place of one, and its interval."""
    interval = show_interval(result.interval, number)
    if has_only_bounds(result):
        return ["", show_bounds(result.bounds, number), interval]
    return [number(result.value), "", interval]


def has_only_bounds(result: Result) -> bool:
    return result.value is None and result.bounds is not None


def _overview(results: Sequence[Result], number: NumberFormat) -> list[str]:
    """What the lines that are left out could hide."""

    def at(index: int) -> str:
        return f"{number(results[index].value)} at {show_point(results[index].at)}"

    notes = []
    values = {index: result.value for index, result in enumerate(results) if isinstance(result.value, int | float)}
    if values:
        centre = f"mean {number(fmean(values.values()))}, median {number(median(values.values()))}"
        least, greatest = (at(pick(values, key=values.__getitem__)) for pick in (min, max))
        notes.append(f"{centre}; least {least}; greatest {greatest}")
    if flags := Counter(flag for result in results for flag in result.flags):
        notes.append("flagged: " + ", ".join(f"{count:,} {flag}" for flag, count in flags.items()))
    return notes


def _values(results: Sequence[Result], level: float, with_p_values: bool) -> _Lines:
    number = numbers_of(results)
    lines = [
        [
            *estimate_cells(result, number),
            show_p_value(result.p_value) if with_p_values else "",
            _candidates(result),
            "" if has_only_bounds(result) else show_bounds(result.bounds, number),
            f"{result.mc_error:.2g}" if result.mc_error else "",
        ]
        for result in results
    ]
    interval = f"{level * 100:g}% interval"
    columns = ["value", "bounds", interval, "p", "not ruled out", "bounds without assuming", "MC error"]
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
    numbers = sorted(float(draw) for draw in draws if not isinstance(draw, str) and isfinite(draw))
    if not numbers:
        shares = (f"{text} {count / len(draws):.0%}" for text, count in Counter(draws).most_common())
        return ["", "", "", "", "", listed(shares, 4)]
    quantiles = [numbers[ceil(share * len(numbers)) - 1] for share in (0.05, 0.5, 0.95)]
    mean = fmean(numbers)
    statistics = [mean, hypot(*(number - mean for number in numbers)) / len(numbers) ** 0.5, *quantiles]
    return [*(f"{statistic:.4g}" if abs(statistic) < 1e4 else f"{statistic:,.0f}" for statistic in statistics), ""]
