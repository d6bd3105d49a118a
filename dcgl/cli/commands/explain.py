"""`dcgl explain`."""

from pathlib import Path

import click

from dcgl.cli import options, steps
from dcgl.cli.output import finish


@click.command()
@options.model
@options.data
@options.query
@options.settings
@options.as_json
def explain(model: Path, data: Path | None, asked: tuple[str, ...], settings: tuple[str, ...], as_json: bool) -> None:
    """Show how each query would be answered."""
    with steps.reporting(as_json):
        checked = steps.checked_model(model, data, asked or None, settings)
        report, plans = checked.report(planned=True), checked.plans()
    finish(report, as_json, plans)
