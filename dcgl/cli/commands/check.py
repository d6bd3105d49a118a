"""`dcgl check`."""

import sys
from pathlib import Path

import click

from dcgl.cli import options, steps
from dcgl.cli.output import finish, say
from dcgl.diagnostics import DcglError
from dcgl.report.printing import print_diagnostics, print_report
from dcgl.report.summary import Report


@click.command()
@click.argument("models", type=options.FILE, nargs=-1, required=True, metavar="MODEL...")
@options.data
@options.query
@options.settings
@options.as_json
def check(
    models: tuple[Path, ...], data: Path | None, asked: tuple[str, ...], settings: tuple[str, ...], as_json: bool
) -> None:
    """Report errors and verdicts, without fitting."""
    reports = []
    for model in models:
        try:
            reports.append(steps.checked_model(model, data, asked or None, settings).report())
        except DcglError as failure:
            reports.append(Report(diagnostics=failure.diagnostics))
    merged = reports[0] if len(reports) == 1 else Report.merged(reports)
    if as_json:
        finish(merged, as_json)
    for model, report in zip(models, reports, strict=True):
        if report.status != 1:
            say(f"{model}: no errors", bold=True)
        print_report(report, sys.stdout)
        print_diagnostics(report.diagnostics, sys.stderr)
    sys.exit(merged.status)
