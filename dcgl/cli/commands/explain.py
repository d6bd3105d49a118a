"""`dcgl explain`."""

from pathlib import Path

import click

from dcgl.cli.output import finish
from dcgl.cli.shared import checked_model, data_option, json_option, model_argument, query_option, reporting, set_option


@click.command()
@model_argument
@data_option
@query_option
@set_option
@json_option
def explain(model: Path, data: Path | None, asked: tuple[str, ...], settings: tuple[str, ...], as_json: bool) -> None:
    """Show how each query would be answered."""
    with reporting(as_json):
        checked = checked_model(model, data, asked or None, settings)
        report, plans = checked.report(planned=True), checked.plans()
    finish(report, as_json, plans)
