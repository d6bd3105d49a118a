"""The steps that the commands have in common. A cached rerun imports this, so it imports little."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import click

from dcgl.cli.output import finish
from dcgl.diagnostics import DcglError, Log, Source, error
from dcgl.parallel import WorkersError, importing, workers
from dcgl.report.summary import Report

if TYPE_CHECKING:
    from dcgl.checked import Checked
    from dcgl.fit import Fit
    from dcgl.model.build import Program
    from dcgl.parallel import Progress
    from dcgl.store.cache import Cache

_TABLES = (".csv", ".tsv", ".xlsx", ".xlsm", ".parquet", ".dta", ".sav", ".zsav", ".sas7bdat", ".xpt")


def require_device(device: str) -> None:
    if device == "cpu":
        return
    from dcgl.estimation.devices import DeviceError, device_named

    try:
        device_named(device)
    except DeviceError as failure:
        raise error("device", Source("<device>", f"--device {device}").span, str(failure), "leave it out") from None


@contextmanager
def working(jobs: int, scheduler: str | None) -> Iterator[None]:
    """A block that has these workers. Their failure becomes a diagnostic at the option."""
    if jobs > 1 and scheduler is not None:
        raise click.UsageError("give --jobs or --scheduler, not both")
    try:
        with workers(jobs, scheduler):
            yield
    except WorkersError as failure:
        option = f"--jobs {jobs}" if scheduler is None else f"--scheduler {scheduler}"
        raise error("workers", Source("<workers>", option).span, str(failure)) from None


def read_program(model: Path, asked: Sequence[str] | None, settings: Sequence[str], log: Log) -> "Program":
    """The model in a file, with the options of `--set`, and with the `asked` queries, if any, in place of its own."""
    from dcgl.checked import asking
    from dcgl.model.build import build
    from dcgl.model.files import read_source

    if model.suffix.lower() in _TABLES:
        hint = f"`dcgl init {model}` writes a model for it; a model takes another table with --data"
        raise error("file", Source(str(model), "").span, f"{model} is a table, and a model is needed here", hint)
    program = build(read_source(model), log, settings)
    if wrong := [diagnostic for diagnostic in log if diagnostic.span.source.name == "<set>"]:
        raise click.BadParameter("; ".join(filter(None, (wrong[0].message, wrong[0].hint))), param_hint="--set")
    return asking(program, asked, log)


def checked_model(model: Path, data: Path | None, asked: Sequence[str] | None, settings: Sequence[str]) -> "Checked":
    from dcgl.checked import Checked

    log = Log()
    return Checked.of(read_program(model, asked, settings, log), data, None, log)


def fitted(
    program: "Program",
    data: Path | None,
    saved: Path | None,
    cache: "Cache | None",
    log: Log,
    progress: "Progress",
    device: str = "cpu",
) -> "Fit":
    """The saved fit if there is one, else that of the cache, else a new one."""
    from dcgl.checked import Checked
    from dcgl.fit import Fit

    with importing("dcgl.estimation.store"), _without_garbage_collection():
        if saved:
            return Fit.restored(program, data, saved, log, progress, device)
        return Fit.cached(Checked.of(program, data, None, log), cache if device == "cpu" else None, progress, device)


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """A block that makes lasting objects, as importing torch does. They join the oldest generation unexamined."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.unfreeze()
        gc.enable()


def files_of(program: "Program") -> list[Path]:
    """The model, its imports and its tables."""
    from dcgl.store.reruns import imports_of, paths_in

    return [*imports_of(Path(program.graph.source.name)), *paths_in([program.graph.data, program.every_query])]


@contextmanager
def reporting(as_json: bool) -> Iterator[None]:
    """A block in which an error ends the command, with its diagnostics printed."""
    try:
        yield
    except DcglError as failure:
        finish(Report(diagnostics=failure.diagnostics), as_json)
