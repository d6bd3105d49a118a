"""`dcgl run`."""

from pathlib import Path

import click

from dcgl.cli import shared
from dcgl.cli.output import finish, progress_bar
from dcgl.cli.pictures import out_option, report_option, write_pictures
from dcgl.diagnostics import Log
from dcgl.store.cache import Cache
from dcgl.store.reruns import Rerun, imports_of, paths_in


@click.command()
@shared.model_argument
@shared.data_option
@shared.query_option
@shared.set_option
@shared.json_option
@out_option
@report_option
@shared.fit_option
@shared.cache_option
@shared.jobs_option
@shared.scheduler_option
@shared.device_option
def run(
    model: Path,
    data: Path | None,
    asked: tuple[str, ...],
    settings: tuple[str, ...],
    as_json: bool,
    out: Path | None,
    page: Path | None,
    saved: Path | None,
    no_cache: bool,
    jobs: int,
    scheduler: str | None,
    device: str,
) -> None:
    """Fit the model and answer its queries."""
    cache, log = None if no_cache else Cache.open(), Log()
    with shared.reporting(as_json), shared.working(jobs, scheduler), shared.placed(device):
        rerun = Rerun(cache, model, [data, asked, settings, saved, device])
        report = rerun.found()
        if report is None or out or page:
            rerun.note(imports_of(model))
            program = shared.read_program(model, asked or None, settings, log)
        if report is None:
            rerun.note(paths_in([data or program.graph.data, saved, program.every_query]))
            with progress_bar() as progress:
                report = shared.fitted(program, data, saved, cache if device == "cpu" else None, log, progress).report()
            rerun.keep(report, program)
    try:
        finish(report, as_json)
    finally:  # The answers are printed first, so that a file which cannot be written loses none.
        if out or page:
            write_pictures(report, program, data, out, page)
