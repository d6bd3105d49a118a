"""Where the commands' results go: answers to standard output, progress and diagnostics to standard error."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import TextIOWrapper
from pathlib import Path
from typing import NoReturn, TextIO

import click

from dcgl.report.as_json import pieces
from dcgl.report.printing import print_answer, print_diagnostics, print_line, print_report, styled
from dcgl.report.summary import Report
from dcgl.report.tables import printable
from dcgl.store.files import replacing


def say(text: str, err: bool = False, bold: bool = False) -> None:
    print_line(styled(text, bold=bold), sys.stderr if err else sys.stdout)


def finish(report: Report, as_json: bool, plans: list[list[str]] | None = None) -> NoReturn:
    """Prints the report, with the `plans` of `explain` if there are any, and exits with its status."""
    if as_json:
        sys.stdout.writelines(pieces(report, plans))
        print(flush=True)
    elif plans is None:
        print_report(report, sys.stdout)
    else:
        for answer, plan in zip(report.answers, plans, strict=True):
            print_answer(answer, sys.stdout)
            say("".join(f"  {line}\n" for line in plan))
    print_diagnostics(report.diagnostics, sys.stderr)
    sys.exit(report.status)


@contextmanager
def progress_bar() -> Iterator[Callable[[str, float], None]]:
    """A bar on standard error, if that is a terminal."""
    if not sys.stderr.isatty():
        yield lambda what, share: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("starting", total=1.001)
        yield lambda what, share: bar.update(task, description=printable(what), completed=share)


def check_output(output: Path | None, *inputs: Path | None) -> None:
    """Before any work is done: the output has a folder, and is none of the files that the command reads."""
    if output is None:
        return
    with failing_to_write(output):
        if output.is_dir() or not output.parent.is_dir():
            raise click.ClickException(f"cannot write {output}: name a file in a folder that exists")
        if output.is_file() and any(path and os.path.exists(path) and output.samefile(path) for path in inputs):
            raise click.UsageError(f"{output} is one of the files to be read, and would be overwritten")


@contextmanager
def writing(path: Path | None) -> Iterator[TextIO]:
    """Standard output, or a file that is replaced only once all of it is written. Either way in UTF-8."""
    if path is None:
        if isinstance(sys.stdout, TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8")
        yield sys.stdout
        sys.stdout.flush()
        return
    with (
        failing_to_write(path),
        replacing(path) as temporary,
        temporary.open("w", encoding="utf-8", newline="") as file,
    ):
        yield file


def write_bytes(content: bytes, path: Path) -> None:
    with failing_to_write(path), replacing(path) as temporary:
        temporary.write_bytes(content)


@contextmanager
def failing_to_write(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as failure:
        raise click.ClickException(f"cannot write {path}: {failure.strerror}") from None
