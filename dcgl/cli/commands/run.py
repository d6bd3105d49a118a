"""`dcgl run`."""

from pathlib import Path

import click

from dcgl.cli import options, steps
from dcgl.cli.output import finish, progress_bar
from dcgl.cli.pictures import write_pictures
from dcgl.diagnostics import Log
from dcgl.store.cache import Cache
from dcgl.store.reruns import Rerun, imports_of, paths_in


def _checked_page(context: click.Context, option: click.Parameter, path: Path | None) -> Path | None:
    """A slip here could replace the model or its table, and would show only after the fit."""
    if path and path.suffix.lower() not in (".html", ".htm"):
        raise click.BadParameter("the report is a page, so its name must end in .html")
    return path


@click.command()
@options.model
@options.data
@options.query
@options.settings
@options.as_json
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="Write each answer here, as a plot and as a table in CSV, Markdown and LaTeX.",
)
@click.option(
    "--report",
    "page",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE.html",
    callback=_checked_page,
    help="Write one page with the model, its graph, the answers and their evidence.",
)
@options.fit
@options.no_cache
@options.jobs
@options.scheduler
@options.device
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
    with steps.reporting(as_json), steps.working(jobs, scheduler):
        steps.require_device(device)
        rerun = Rerun(cache, model, [data, asked, settings, saved, device])
        report = rerun.found()
        if page and report and report.evidence is None:
            report = None
        if report is None or out or page:
            rerun.note(imports_of(model))
            program = steps.read_program(model, asked or None, settings, log)
        if report is None:
            rerun.note(paths_in([data or program.graph.data, saved, program.every_query]))
            with progress_bar() as progress:
                fit = steps.fitted(program, data, saved, cache, log, progress, device)
                report = fit.with_evidence(fit.report()) if page else fit.report()
            rerun.keep(report, program)
    try:
        finish(report, as_json)
    finally:  # The answers are printed first, so that a file which cannot be written loses none.
        if out or page:
            write_pictures(report, program, data, out, page)
