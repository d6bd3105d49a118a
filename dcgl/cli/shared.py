"""The options and the steps that the commands have in common."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import click

from dcgl.api import Checked
from dcgl.cli.output import finish
from dcgl.diagnostics import DcglError, Log, Source, Span, error
from dcgl.model.build import build
from dcgl.model.files import read_source
from dcgl.parallel import MAX_JOBS, WorkersError, workers
from dcgl.report.summary import Report

FILE = click.Path(path_type=Path)
model_argument = click.argument("model", type=FILE)
data_option = click.option(
    "--data", type=FILE, metavar="FILE", help="A table to use in place of the one that the model names."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
set_option = click.option(
    "--set", "settings", multiple=True, metavar="NAME=VALUE", help="Set an option, such as seed=1."
)
query_option = click.option(
    "-q",
    "--query",
    "asked",
    multiple=True,
    metavar="EXPR",
    help="Ask this in place of the model's queries. Repeatable.",
)

jobs_option = click.option(
    "-j", "--jobs", type=click.IntRange(1, MAX_JOBS), default=1, metavar="N", help="Work in this many processes."
)
scheduler_option = click.option("--scheduler", metavar="ADDRESS", help="Work on the Dask cluster at this address.")


@contextmanager
def working(jobs: int, scheduler: str | None) -> Iterator[None]:
    if jobs > 1 and scheduler is not None:
        raise click.UsageError("give --jobs or --scheduler, not both")
    try:
        with workers(jobs, scheduler):
            yield
    except WorkersError as failure:
        raise error("workers", Span(Source("<workers>", scheduler or f"--jobs {jobs}")), str(failure)) from None


def checked_model(model: Path, data: Path | None, asked: Sequence[str] | None, settings: Sequence[str]) -> Checked:
    log = Log()
    program = build(read_source(model), log, settings)
    if wrong := [each for each in log if each.span.source.name == "<set>"]:
        raise click.BadParameter("; ".join(filter(None, (wrong[0].message, wrong[0].hint))), param_hint="--set")
    return Checked.of(program, data, asked, log)


@contextmanager
def reporting(as_json: bool) -> Iterator[None]:
    try:
        yield
    except DcglError as failure:
        finish(Report(diagnostics=failure.diagnostics), as_json)
