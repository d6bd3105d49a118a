"""`dcgl diagnose`."""

import sys
from dataclasses import replace
from pathlib import Path

import click

from dcgl.cli import options, steps
from dcgl.cli.output import progress_bar
from dcgl.diagnostics import Log
from dcgl.report.as_json import dumps
from dcgl.report.printing import print_diagnostics
from dcgl.store.cache import Cache


@click.command()
@options.model
@options.data
@options.query
@options.settings
@options.as_json
@options.no_cache
def diagnose(
    model: Path, data: Path | None, asked: tuple[str, ...], settings: tuple[str, ...], as_json: bool, no_cache: bool
) -> None:
    """Test the graph and the fit against the data, and show the evidence for each effect."""
    log = Log()
    with steps.reporting(as_json), progress_bar() as progress:
        program = steps.read_program(model, asked or None, settings, log)
        fit = steps.fitted(program, data, None, None if no_cache else Cache.open(), log, progress)
        diagnosis = fit.examined()
    report = replace(fit.checked.report(), nodes=fit.nodes)
    report.diagnostics += diagnosis.diagnostics
    if as_json:
        click.echo(dumps(report, more=diagnosis.to_dict()))
    else:
        diagnosis.print(sys.stdout)
    print_diagnostics(report.diagnostics, sys.stderr)
