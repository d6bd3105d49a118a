"""`dcgl diagnose`."""

from dataclasses import replace
from pathlib import Path

import click

from dcgl.cli import shared
from dcgl.cli.output import console, progress_bar
from dcgl.diagnostics import Log
from dcgl.report.as_json import dumps
from dcgl.report.terminal import print_diagnostics
from dcgl.store.cache import Cache


@click.command()
@shared.model_argument
@shared.data_option
@shared.query_option
@shared.set_option
@shared.json_option
@shared.cache_option
def diagnose(
    model: Path, data: Path | None, asked: tuple[str, ...], settings: tuple[str, ...], as_json: bool, no_cache: bool
) -> None:
    """Test the graph and the fit against the data, and the effects against hidden confounders."""
    from dcgl.diagnose.examination import examine

    log = Log()
    with shared.reporting(as_json), progress_bar() as progress:
        program = shared.read_program(model, asked or None, settings, log)
        fit = shared.fitted(program, data, None, None if no_cache else Cache.open(), log, progress)
        found = examine(fit.module, program.every_query)
    report = replace(fit.checked.report(), nodes=fit.nodes)
    report.diagnostics += found.diagnostics
    if as_json:
        click.echo(dumps(report, more=found.to_dict()))
    else:
        found.print(console())
    print_diagnostics(report.diagnostics, console(stderr=True))
