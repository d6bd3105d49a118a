"""The options and the steps that the commands have in common. A cached rerun imports this, so it imports little."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import click

from dcgl.cli.output import finish
from dcgl.diagnostics import DcglError, Log, Source, Span, error
from dcgl.parallel import MAX_JOBS, WorkersError, workers
from dcgl.report.summary import Report
from dcgl.store.cache import Cache

if TYPE_CHECKING:
    from dcgl.checked import Checked
    from dcgl.fit import Fit
    from dcgl.model.build import Program
    from dcgl.parallel import Progress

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
fit_option = click.option("--fit", "saved", type=FILE, metavar="FILE", help="Use this saved fit, and do not train.")
cache_option = click.option("--no-cache", is_flag=True, help="Neither read nor write the cache.")
jobs_option = click.option(
    "-j", "--jobs", type=click.IntRange(1, MAX_JOBS), default=1, metavar="N", help="Work in this many processes."
)
scheduler_option = click.option("--scheduler", metavar="ADDRESS", help="Work on the Dask cluster at this address.")
device_option = click.option("--device", default="cpu", metavar="NAME", help="cpu, or a GPU: cuda or cuda:N.")


@contextmanager
def placed(device: str) -> Iterator[None]:
    if device == "cpu":
        yield
        return
    from dcgl.compiler.devices import DeviceError, on_device

    try:
        with on_device(device):
            yield
    except DeviceError as failure:
        option = f"--device {device}"
        raise error("device", Span(Source("<device>", option), 0, len(option)), str(failure), "leave it out") from None


@contextmanager
def working(jobs: int, scheduler: str | None) -> Iterator[None]:
    if jobs > 1 and scheduler is not None:
        raise click.UsageError("give --jobs or --scheduler, not both")
    try:
        with workers(jobs, scheduler):
            yield
    except WorkersError as failure:
        option = f"--jobs {jobs}" if scheduler is None else f"--scheduler {scheduler}"
        raise error("workers", Span(Source("<workers>", option), 0, len(option)), str(failure)) from None


def read_program(model: Path, asked: Sequence[str] | None, settings: Sequence[str], log: Log) -> "Program":
    from dcgl.checked import asking
    from dcgl.model.build import build
    from dcgl.model.files import read_source

    program = build(read_source(model), log, settings)
    if wrong := [each for each in log if each.span.source.name == "<set>"]:
        raise click.BadParameter("; ".join(filter(None, (wrong[0].message, wrong[0].hint))), param_hint="--set")
    return asking(program, asked, log)


def checked_model(model: Path, data: Path | None, asked: Sequence[str] | None, settings: Sequence[str]) -> "Checked":
    from dcgl.checked import Checked

    log = Log()
    return Checked.of(read_program(model, asked, settings, log), data, None, log)


def fitted(
    program: "Program", data: Path | None, saved: Path | None, cache: Cache | None, log: Log, progress: "Progress"
) -> "Fit":
    """The saved fit if there is one, else that of the cache, else a new one."""
    from dcgl.checked import Checked
    from dcgl.fit import Fit

    if saved:
        return Fit.restored(program, data, saved, log, progress)
    return Fit.cached(Checked.of(program, data, None, log), cache, progress)


def spare_inputs(output: Path | None, program: "Program", *inputs: Path | None) -> None:
    """Refuses an output that is one of the files which the command reads."""
    from dcgl.store.reruns import imports_of, paths_in

    if output and output.exists():
        named = paths_in([program.graph.data, program.every_query])
        read = [*filter(None, inputs), *named, *imports_of(Path(program.graph.source.name))]
        if any(path.exists() and output.samefile(path) for path in read):
            raise click.UsageError(f"{output} is the model or its data, and would be overwritten")


@contextmanager
def reporting(as_json: bool) -> Iterator[None]:
    try:
        yield
    except DcglError as failure:
        finish(Report(diagnostics=failure.diagnostics), as_json)
