"""`dcgl fit`."""

from dataclasses import replace
from pathlib import Path

import click

from dcgl.cli import options, steps
from dcgl.cli.output import check_output, failing_to_write, finish, progress_bar, say
from dcgl.fit import Fit


@click.command()
@options.model
@click.option("-o", "--output", type=options.FILE, required=True, metavar="FILE", help="The file to write.")
@options.data
@options.settings
@options.as_json
@options.jobs
@options.scheduler
@options.device
def fit(
    model: Path,
    output: Path,
    data: Path | None,
    settings: tuple[str, ...],
    as_json: bool,
    jobs: int,
    scheduler: str | None,
    device: str,
) -> None:
    """Fit the model, and save the fit for `run --fit`."""
    with steps.reporting(as_json), steps.working(jobs, scheduler), progress_bar() as progress:
        steps.require_device(device)
        checked = steps.checked_model(model, data, None, settings)
        check_output(output, data, *steps.files_of(checked.program))
        fitted = Fit(checked, progress, device)
        with failing_to_write(output):
            fitted.save(output)
    say(f"Saved the fit to {output}", err=True)
    finish(replace(checked.report(), nodes=fitted.nodes, answers=[]), as_json)
