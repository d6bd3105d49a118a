"""A report as tables for a terminal. Users' text is printed as text, never as markup or control codes."""

from collections.abc import Iterable
from io import StringIO

import rich.table
from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.text import Text

from dcgl.diagnostics import Diagnostic
from dcgl.planner.answer import Answer
from dcgl.report.summary import Report
from dcgl.report.tables import Table, answer_table, nodes_table, printable

_COLOURS = {"specified": "green", "identified": "green", "assumed": "yellow", "bounded": "yellow", "refused": "red"}


def plain(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def print_report(report: Report, console: Console) -> None:
    fitted = nodes_table(report.nodes)
    if fitted.lines:
        console.print(plain(f"Fitted to {report.rows:,} rows, with seed {report.seed}", "bold"))
        print_table(fitted, console)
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
    if answer.results:
        print_table(answer_table(answer), console)


def as_text(answer: Answer) -> str:
    text = StringIO()
    print_answer(answer, Console(file=text, width=200, force_jupyter=False, color_system=None))
    return text.getvalue().rstrip()


def print_diagnostics(diagnostics: Iterable[Diagnostic], console: Console) -> None:
    for diagnostic in diagnostics:
        text, colour = plain(f"{diagnostic}\n"), "bold red" if diagnostic.severity == "error" else "bold yellow"
        text.highlight_regex(r"^\w+\[[\w-]+\]|(?<= )\^+(?=\n)", colour)
        console.print(text, soft_wrap=True)


def print_table(table: Table, console: Console) -> None:
    """Columns of numbers are set to the right."""
    shown = rich.table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, header_style="dim")
    for header, numeric in zip(table.headers, table.numeric, strict=True):
        shown.add_column(plain(header), justify="right" if numeric else "left", overflow="fold")
    for line in table.lines:
        shown.add_row(*map(plain, line))
    console.print(Padding(shown, (0, 0, 0, 2), expand=False))
    for note in table.notes:
        console.print(plain(f"  {note}", "dim"), soft_wrap=True)
