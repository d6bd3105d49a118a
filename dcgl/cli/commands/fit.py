"""`dcgl fit`."""

from dataclasses import replace
from pathlib import Path

import click

from dcgl.cli import shared
from dcgl.cli.output import failing_to_write, finish, progress_bar
from dcgl.fit import Fit


@click.command()
@shared.model_argument
@click.option("-o", "--output", type=shared.FILE, required=True, metavar="FILE", help="The file to write.")
@shared.data_option
@shared.set_option
@shared.json_option
@shared.jobs_option
@shared.scheduler_option
@shared.device_option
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
    if output.is_dir() or not output.parent.is_dir():
        raise click.ClickException(f"cannot write {output}: name a file in a folder that exists")
    with shared.reporting(as_json), shared.working(jobs, scheduler), shared.placed(device), progress_bar() as progress:
        checked = shared.checked_model(model, data, None, settings)
        shared.spare_inputs(output, checked.program, data)
        made = Fit(checked, progress)
        with failing_to_write(output):
            made.save(output)
    click.echo(f"Saved the fit to {output}", err=True)
    finish(replace(checked.report(), nodes=made.nodes, answers=[]), as_json)
