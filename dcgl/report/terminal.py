"""A report as tables for a terminal. Users' text is printed as text, never as markup or control codes."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from math import floor, isfinite, log10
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
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def plain(text: str, style: str = "") -> Text:
    return Text(_CONTROL.sub("\ufffd", text), style)


def print_report(report: Report, console: Console) -> None:
    fitted = [node for node in report.nodes if node.conditioner]
    if fitted:
        console.print(plain(f"Fitted to {report.rows:,} rows, with seed {report.seed}", "bold"))
        lines = [[node.name, str(node.family), str(node.conditioner), f"{node.heldout_loglik:.3f}"] for node in fitted]
        _print_table(console, ["node", "family", "conditioner", "held-out loglik"], lines, numeric={3})
        console.print()
    for answer in report.answers:
        print_answer(answer, console)
        console.print()
    if report.assertions_held:
        console.print(
            plain(
                "1 assertion holds" if report.assertions_held == 1 else f"{report.assertions_held} assertions hold",
                "green",
            )
        )


def print_answer(answer: Answer, console: Console) -> None:
    heading = Text.assemble(
        plain(answer.name, "bold"), "  ", plain(answer.verdict, _COLOURS[answer.verdict]), ": ", plain(answer.reason)
    )
    console.print(heading, soft_wrap=True)
    for note in [
        *(f"assumes {each}" for each in answer.assumptions),
        *([f"hint: {answer.hint}"] if answer.hint else []),
    ]:
        console.print(plain(f"  {note}"), soft_wrap=True)
    if not answer.results:
        return
    shown = _abridged(answer.results)
    variables = list(answer.results[0].at)
    columns, lines = _samples(shown) if answer.results[0].samples else _values(shown, answer.level)
    cells = [
        [*(_level(value) for value in result.at.values()), *line, ", ".join(result.flags)] for result, line in lines
    ]
    headers = [*variables, *columns, "flags"]
    used = [index for index in range(len(headers)) if any(line[index] for line in cells)]
    numeric = {
        place
        for place, index in enumerate(used)
        if headers[index] not in ("flags", "of", "most common")
        and all(re.match(r"$|[-\[\d]", line[index]) for line in cells)
    }
    _print_table(
        console, [headers[index] for index in used], [[line[index] for index in used] for line in cells], numeric
    )
    if len(shown) < len(answer.results):
        console.print(plain(f"  the first and last of {len(answer.results):,} points; --json gives them all", "dim"))


def print_diagnostics(diagnostics: Iterable[Diagnostic], console: Console) -> None:
    for diagnostic in diagnostics:
        text, colour = plain(f"{diagnostic}\n"), "bold red" if diagnostic.severity == "error" else "bold yellow"
        text.highlight_regex(r"^\w+\[[\w-]+\]|(?<= )\^+(?=\n)", colour)
        console.print(text, soft_wrap=True)


def _print_table(console: Console, headers: list[str], lines: list[list[str]], numeric: set[int]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, header_style="dim")
    for index, header in enumerate(headers):
        table.add_column(plain(header), justify="right" if index in numeric else "left", overflow="fold")
    for line in lines:
        table.add_row(*map(plain, line))
    console.print(Padding(table, (0, 0, 0, 2), expand=False))


def _abridged(results: Sequence[Result]) -> Sequence[Result]:
    return results if len(results) <= MAX_LINES else [*results[:10], *results[-5:]]


def _values(results: Sequence[Result], level: float) -> tuple[list[str], list[tuple[Result, list[str]]]]:
    """Digits go as far as the narrowest interval, or the Monte Carlo error, gives them meaning."""
    widths = [each.interval[1] - each.interval[0] for each in results if each.interval]
    steps = [width / 100 for width in widths if width > 1e-9] or [each.mc_error for each in results if each.mc_error]
    digits = min(10, max(0, -floor(log10(min(steps))))) if steps else None

    def number(value: Level | None) -> str:
        if value is None or isinstance(value, str) or digits is None:
            return "not finite" if value is None else _level(value)
        return f"{round(value, digits) + 0.0:.{digits}f}"

    lines = [
        [
            number(each.value),
            f"[{number(each.interval[0])}, {number(each.interval[1])}]" if each.interval else "",
            f"{each.mc_error:.2g}" if each.mc_error else "",
        ]
        for each in results
    ]
    return ["value", f"{level * 100:g}% interval", "MC error"], list(zip(results, lines, strict=True))


def _samples(results: Sequence[Result]) -> tuple[list[str], list[tuple[Result, list[str]]]]:
    lines = []
    for result in results:
        for label, draws in (result.samples or {}).items():
            numbers = sorted(each for each in draws if not isinstance(each, str) and isfinite(each))
            summary = [""] * 5
            if numbers:
                quantiles = [numbers[int(share * (len(numbers) - 1))] for share in (0.05, 0.5, 0.95)]
                summary = [
                    f"{each:.4g}" if abs(each) < 1e4 else f"{each:,.0f}"
                    for each in (fmean(numbers), pstdev(map(float, numbers)), *quantiles)
                ]
            common = (
                [] if numbers else [f"{text} {count / len(draws):.0%}" for text, count in Counter(draws).most_common()]
            )
            lines.append((result, [label, f"{len(draws):,}", *summary, listed(common, 4)]))
    return ["of", "draws", "mean", "sd", "5%", "median", "95%", "most common"], lines


def _level(value: Level) -> str:
    return value if isinstance(value, str) else str(value) if isinstance(value, int) else f"{value:.6g}"
