"""`dcgl run`."""

from pathlib import Path

import click

from dcgl.api import Fit
from dcgl.cli.output import finish, progress_bar
from dcgl.cli.shared import checked_model, data_option, json_option, model_argument, query_option, reporting, set_option


@click.command()
@model_argument
@data_option
@query_option
@set_option
@json_option
@click.option("--no-cache", is_flag=True, hidden=True, expose_value=False)
@click.option("--device", default="cpu", hidden=True)
def run(
    model: Path, data: Path | None, asked: tuple[str, ...], settings: tuple[str, ...], as_json: bool, device: str
) -> None:
    """Fit the model and answer its queries."""
    if device != "cpu":
        raise click.UsageError(f"--device {device} is not supported yet")
    with reporting(as_json), progress_bar() as progress:
        report = Fit(checked_model(model, data, asked or None, settings), progress).report()
    finish(report, as_json)
