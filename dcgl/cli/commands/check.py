"""`dcgl check`."""

import sys
from pathlib import Path

import click

from dcgl.cli.output import console, finish
from dcgl.cli.shared import (
    FILE,
    checked_model,
    data_option,
    json_option,
    query_option,
    set_option,
)
from dcgl.diagnostics import DcglError
from dcgl.report.summary import Report
from dcgl.report.terminal import plain, print_diagnostics, print_report


@click.command()
@click.argument("models", type=FILE, nargs=-1, required=True, metavar="MODEL...")
@data_option
@query_option
@set_option
@json_option
def check(
    models: tuple[Path, ...], data: Path | None, asked: tuple[str, ...], settings: tuple[str, ...], as_json: bool
) -> None:
    """Report errors and verdicts, without training."""
    reports = []
    for model in models:
        try:
            reports.append(checked_model(model, data, asked or None, settings).report())
        except DcglError as failure:
            reports.append(Report(diagnostics=failure.diagnostics))
    merged = reports[0] if len(reports) == 1 else Report.merged(reports)
    if as_json:
        finish(merged, as_json)
    for model, report in zip(models, reports, strict=True):
        if report.status != 1:
            console().print(plain(f"{model}: no errors", "bold"), soft_wrap=True)
        print_report(report, console())
        print_diagnostics(report.diagnostics, console(stderr=True))
    sys.exit(merged.status)
