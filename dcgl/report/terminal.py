"""A report as tables for a terminal. Users' text is printed as text, never as markup or control codes."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from math import floor, inf, isfinite, log10
from statistics import fmean, pstdev

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from dcgl.diagnostics import Diagnostic, listed
from dcgl.model.terms import Level
from dcgl.planner.answer import Answer, Result
from dcgl.report.summary import Report

MAX_LINES = 60
"""A longer table is shown by its first and last lines."""

_COLOURS = {"specified": "green", "identified": "green", "assumed": "yellow", "bounded": "yellow", "refused": "red"}
_NUMERIC = re.compile(r"$|[-\[\d]")
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def plain(text: str, style: str = "") -> Text:
    return Text(_CONTROL.sub("\ufffd", text), style)


def print_report(report: Report, console: Console) -> None:
    fitted = [node for node in report.nodes if node.conditioner]
    if fitted:
        console.print(plain(f"Fitted to {report.rows:,} rows, with seed {report.seed}", "bold"))
        lines = [[node.name, str(node.family), str(node.conditioner), _loglik(node.heldout_loglik)] for node in fitted]
        _print_table(console, ["node", "family", "conditioner", "held-out loglik"], lines)
        console.print()
    for answer in report.answers:
        print_answer(answer, console)
        console.print()
    if held := report.assertions_held:
        console.print(plain("1 assertion holds" if held == 1 else f"{held} assertions hold", "green"))


def print_answer(answer: Answer, console: Console) -> None:
    name, verdict = plain(answer.name, "bold"), plain(answer.verdict, _COLOURS[answer.verdict])
    console.print(Text.assemble(name, "  ", verdict, ": ", plain(answer.reason)), soft_wrap=True)
    for assumption in answer.assumptions:
        console.print(plain(f"  assumes {assumption}"), soft_wrap=True)
    if answer.hint:
        console.print(plain(f"  hint: {answer.hint}"), soft_wrap=True)
    if not answer.results:
        return
    shown = _abridged(answer.results)
    columns, lines = _samples(shown) if shown[0].samples else _values(shown, answer.level)
    cells = [[*map(_level, result.at.values()), *line, ", ".join(result.flags)] for result, line in lines]
    _print_table(console, [*shown[0].at, *columns, "flags"], cells)
    if len(shown) < len(answer.results):
        console.print(plain(f"  the first and last of {len(answer.results):,} points; --json gives them all", "dim"))


def print_diagnostics(diagnostics: Iterable[Diagnostic], console: Console) -> None:
    for diagnostic in diagnostics:
        text, colour = plain(f"{diagnostic}\n"), "bold red" if diagnostic.severity == "error" else "bold yellow"
        text.highlight_regex(r"^\w+\[[\w-]+\]|(?<= )\^+(?=\n)", colour)
        console.print(text, soft_wrap=True)


def _print_table(console: Console, headers: list[str], lines: list[list[str]]) -> None:
    """Empty columns are left out, and those of numbers are set to the right."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, header_style="dim")
    columns = [(header, cells) for header, *cells in zip(headers, *lines, strict=True) if any(cells)]
    for header, cells in columns:
        numeric = all(map(_NUMERIC.match, cells))
        table.add_column(plain(header), justify="right" if numeric else "left", overflow="fold")
    for line in zip(*(cells for _, cells in columns), strict=True):
        table.add_row(*map(plain, line))
    console.print(Padding(table, (0, 0, 0, 2), expand=False))


def _abridged(results: Sequence[Result]) -> Sequence[Result]:
    return results if len(results) <= MAX_LINES else [*results[:10], *results[-5:]]


def _values(results: Sequence[Result], level: float) -> tuple[list[str], list[tuple[Result, list[str]]]]:
    """Digits go as far as the narrowest interval, or the Monte Carlo error, gives them meaning."""
    widths = [each.interval[1] - each.interval[0] for each in results if each.interval]
    steps = [width / 100 for width in widths if 1e-9 < width < inf] or [
        each.mc_error for each in results if each.mc_error
    ]
    digits = min(10, max(0, -floor(log10(min(steps))))) if steps else None

    def number(value: Level | None) -> str:
        if value is None:
            return "not finite"
        if isinstance(value, str) or digits is None:
            return _level(value)
        return f"{round(value, digits) + 0.0:.{digits}f}"

    lines = [
        [
            "" if each.value is None and each.bounds else number(each.value),
            " to ".join(map(number, each.bounds)) if each.bounds and each.value is None else "",
            f"[{', '.join(map(number, each.interval))}]" if each.interval else "",
            " to ".join(map(number, each.bounds)) if each.bounds and each.value is not None else "",
            f"{each.mc_error:.2g}" if each.mc_error else "",
        ]
        for each in results
    ]
    columns = ["value", "bounds", f"{level * 100:g}% interval", "bounds without assuming", "MC error"]
    return columns, list(zip(results, lines, strict=True))


def _samples(results: Sequence[Result]) -> tuple[list[str], list[tuple[Result, list[str]]]]:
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
    statistics = [fmean(numbers), pstdev(numbers), *quantiles]
    return [*(f"{each:.4g}" if abs(each) < 1e4 else f"{each:,.0f}" for each in statistics), ""]


def _loglik(value: float | None) -> str:
    return "" if value is None else f"{value:.3f}"


def _level(value: Level) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)
