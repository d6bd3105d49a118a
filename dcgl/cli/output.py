"""Where the commands' results go: answers to standard output, progress and diagnostics to standard error."""

import csv
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import TextIOWrapper
from pathlib import Path
from typing import NoReturn, TextIO

import click
from rich.console import Console

from dcgl.model.terms import Level
from dcgl.report.as_json import dumps
from dcgl.report.summary import Report
from dcgl.report.terminal import plain, print_answer, print_diagnostics, print_report
from dcgl.store.files import replacing

_FORMULA = re.compile(r"[-+=@]")


def console(stderr: bool = False) -> Console:
    """Output to a file or a pipe is not folded to the width of a terminal."""
    stream = sys.stderr if stderr else sys.stdout
    if isinstance(stream, TextIOWrapper):
        stream.reconfigure(errors="backslashreplace")
    return Console(stderr=stderr, width=None if stream.isatty() else 200)


def finish(report: Report, as_json: bool, plans: list[list[str]] | None = None) -> NoReturn:
    if as_json:
        click.echo(dumps(report, plans))
    elif plans is None:
        print_report(report, console())
    else:
        for answer, plan in zip(report.answers, plans, strict=True):
            print_answer(answer, console())
            console().print(plain("".join(f"  {line}\n" for line in plan)), soft_wrap=True)
    print_diagnostics(report.diagnostics, console(stderr=True))
    sys.exit(report.status)


@contextmanager
def progress_bar() -> Iterator[Callable[[str, float], None]]:
    """A bar on standard error, if that is a terminal."""
    if not sys.stderr.isatty():
        yield lambda what, share: None
        return
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    with Progress(*columns, console=console(stderr=True), transient=True) as bar:
        task = bar.add_task("starting", total=1.001)
        yield lambda what, share: bar.update(task, description=plain(what).plain, completed=share)


def write_table(columns: dict[str, list[Level]], path: Path | None) -> None:
    with writing(path) as file:
        _write_csv(columns, file, "\t" if path and path.suffix.lower() == ".tsv" else ",")


@contextmanager
def writing(path: Path | None) -> Iterator[TextIO]:
    """Standard output, or a file that is replaced only once all of it is written. Either way in UTF-8."""
    if path is None:
        if isinstance(sys.stdout, TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8")
        yield sys.stdout
        sys.stdout.flush()
        return
    with _draft(path) as draft, draft.open("w", encoding="utf-8", newline="") as file:
        yield file


def write_bytes(content: bytes, path: Path) -> None:
    with _draft(path) as draft:
        draft.write_bytes(content)


@contextmanager
def _draft(path: Path) -> Iterator[Path]:
    with failing_to_write(path), replacing(path) as draft:
        yield draft


@contextmanager
def failing_to_write(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as failure:
        raise click.ClickException(f"cannot write {path}: {failure.strerror}") from None


def _write_csv(columns: dict[str, list[Level]], file: TextIO, delimiter: str) -> None:
    writer = csv.writer(file, delimiter=delimiter, lineterminator="\n")
    writer.writerow(map(_as_text, columns))
    cells = [map(_as_text, column) if str in map(type, column) else column for column in columns.values()]
    writer.writerows(zip(*cells, strict=True))


def _as_text(cell: Level) -> Level:
    """A space in front keeps a spreadsheet from running text as a formula, and is dropped when dcgl reads it."""
    return f" {cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell
