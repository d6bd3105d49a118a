"""A report as text for a terminal. Users' text is printed as text, never as markup or control codes."""

import os
import re
from collections.abc import Iterable
from dataclasses import replace
from io import StringIO
from typing import Any, TextIO

import click

from dcgl.diagnostics import Diagnostic
from dcgl.planner.answer import AnswerData
from dcgl.report.summary import PolicySummary, Report
from dcgl.report.tables import (
    TextTable,
    answer_table,
    design_line,
    design_tables,
    nodes_table,
    policy_shares,
    printable,
)
from dcgl.report.wording import stated

_COLOURS = {"specified": "green", "identified": "green", "assumed": "yellow", "bounded": "yellow", "refused": "red"}
_POINTERS = re.compile(r"^\w+\[[\w-]+\]|(?<= )\^+(?=\n)")


def styled(text: str, colour: str | None = None, **style: Any) -> str:
    return click.style(printable(text), colour, **style)


def print_line(text: str, file: TextIO) -> None:
    """The text is `styled`. Its styles are dropped unless the file is a terminal."""
    click.echo(text, file, color=file.isatty() and not os.environ.get("NO_COLOR"))


def print_report(report: Report, file: TextIO) -> None:
    fitted = nodes_table(report.nodes)
    if fitted.lines:
        print_line(styled(f"Fitted to {report.rows:,} rows, with seed {report.seed}", bold=True), file)
        print_table(fitted, file)
        print_line("", file)
    for policy in report.policies:
        print_policy(policy, file)
        print_line("", file)
    shown = []
    for answer in report.answers:
        # Queries on one design share its cohorts or donors, which need be listed only once.
        if answer.design and answer.design.tables in shown:
            answer = replace(answer, design=replace(answer.design, tables={}))
        elif answer.design:
            shown.append(answer.design.tables)
        print_answer(answer, file)
        print_line("", file)
    if held := report.assertions_held:
        print_line(styled("1 assertion holds" if held == 1 else f"{held} assertions hold", "green"), file)


def print_answer(answer: AnswerData, file: TextIO) -> None:
    _print_verdict(answer.name, answer, file)
    if answer.results:
        print_table(answer_table(answer), file)
    if answer.design:
        print_line(styled(f"  {design_line(answer.design)}", dim=True), file)
        for table in design_tables(answer.design).values():
            print_table(table, file)


def print_policy(policy: PolicySummary, file: TextIO) -> None:
    """A tree stands alone on one line, however long, so that it can be copied."""
    _print_verdict(f"policy {policy.name}", policy, file)
    for line in filter(None, [policy.rule, policy_shares(policy)]):
        print_line(styled(f"  {line}"), file)


def _print_verdict(name: str, judged: AnswerData | PolicySummary, file: TextIO) -> None:
    verdict = styled(judged.verdict, _COLOURS[judged.verdict])
    print_line(f"{styled(name, bold=True)}  {verdict}: {styled(judged.reason)}", file)
    for assumption in stated(judged.assumptions):
        print_line(styled(f"  assumes {assumption}"), file)
    if judged.hint:
        print_line(styled(f"  hint: {judged.hint}"), file)


def as_text(answer: AnswerData) -> str:
    print_answer(answer, text := StringIO())
    return text.getvalue().rstrip()


def print_diagnostics(diagnostics: Iterable[Diagnostic], file: TextIO) -> None:
    for diagnostic in diagnostics:
        style = styled(r"\g<0>", "red" if diagnostic.severity == "error" else "yellow", bold=True)
        print_line(_POINTERS.sub(style, printable(f"{diagnostic}\n")), file)


def print_table(table: TextTable, file: TextIO) -> None:
    """Columns of numbers are set to the right. Only in a terminal is a table folded to fit."""
    import rich.table
    from rich import box
    from rich.console import Console
    from rich.padding import Padding
    from rich.text import Text

    shown = rich.table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, header_style="dim")
    for header, numeric in zip(table.headers, table.numeric, strict=True):
        shown.add_column(Text(printable(header)), justify="right" if numeric else "left", overflow="fold")
    for line in table.lines:
        shown.add_row(*(Text(printable(cell)) for cell in line))
    console = Console(
        file=file, width=None if file.isatty() else 200, force_terminal=file.isatty(), force_jupyter=False
    )
    console.print(Padding(shown, (0, 0, 0, 2), expand=False))
    for note in table.notes:
        print_line(styled(f"  {note}", dim=True), file)
