"""`dcgl init`."""

import sys
from pathlib import Path

import click

from dcgl.cli import options, steps
from dcgl.cli.output import check_output, writing
from dcgl.data.sheet import plain
from dcgl.data.starter import starter
from dcgl.data.whole import WholeTable, read_whole
from dcgl.diagnostics import Log, listed, nearest
from dcgl.report.printing import print_diagnostics


@click.command()
@click.argument("data", type=options.FILE)
@options.model_output
@click.option("--treatment", metavar="COLUMN", help="With --outcome: ask for this column's effect.")
@click.option("--outcome", metavar="COLUMN", help="The other columns are then drawn as causes of both.")
@options.weight
@options.sheet
@options.encoding
@click.option("--force", is_flag=True, help="Replace the model if it exists.")
def init(
    data: Path,
    output: Path | None,
    treatment: str | None,
    outcome: str | None,
    weight: str | None,
    sheet: str | None,
    encoding: str | None,
    force: bool,
) -> None:
    """Write a starter model from a table's columns."""
    if (treatment is None) != (outcome is None):
        raise click.UsageError("--treatment and --outcome go together")
    check_output(output, data)
    if output and output.is_file() and output.stat().st_size and not force:
        raise click.UsageError(f"{output} exists; --force replaces it")
    log = Log()
    with steps.reporting(as_json=False):
        whole = read_whole(data, log, weight=weight, sheet=sheet, encoding=encoding)
    effect = None
    if treatment is not None and outcome is not None:
        effect = _node(whole, treatment, "--treatment"), _node(whole, outcome, "--outcome")
        if effect[0] == effect[1]:
            raise click.UsageError("the treatment and the outcome must be different columns")
    text = starter(whole, output, effect, log)
    with writing(output) as stream:
        stream.write(text)
    print_diagnostics(list(log), sys.stderr)


def _node(whole: WholeTable, given: str, option: str) -> str:
    names = [*whole.table.values, *whole.skipped]
    name = given if given in names else next((column for column in names if plain(column) == plain(given)), None)
    if name is None:
        hint = nearest(given, names) or f"the columns are {listed(names)}"
        raise click.BadParameter(f"there is no column called {given}; {hint}", param_hint=option)
    if name in whole.skipped:
        raise click.BadParameter(f"{name} is left out: {whole.skipped[name]}", param_hint=option)
    return name
