"""`dcgl init`."""

from pathlib import Path

import click

from dcgl.cli.output import console, writing
from dcgl.cli.shared import FILE, reporting
from dcgl.data.sheet import plain
from dcgl.data.starter import starter
from dcgl.data.whole import Whole, read_whole
from dcgl.diagnostics import Log, listed, nearest
from dcgl.report.terminal import print_diagnostics


@click.command()
@click.argument("data", type=FILE)
@click.option("-o", "--output", type=FILE, metavar="MODEL", help="The .dcg file to write.  [default: standard output]")
@click.option("--treatment", metavar="COLUMN", help="With --outcome: ask for this column's effect.")
@click.option("--outcome", metavar="COLUMN", help="The other columns are then drawn as causes of both.")
@click.option("--weight", metavar="COLUMN", help="The column that says how many times each row counts.")
@click.option("--sheet", metavar="NAME", help="The sheet of a workbook.")
@click.option("--encoding", metavar="NAME", help="The encoding of a text file, if it is not UTF-8.")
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
    if output and output.is_file() and data.exists() and output.samefile(data):
        raise click.UsageError(f"{output} is the table, and would be overwritten")
    if output and output.is_file() and output.stat().st_size and not force:
        raise click.UsageError(f"{output} exists; --force replaces it")
    log = Log()
    with reporting(as_json=False):
        whole = read_whole(data, log, weight=weight, sheet=sheet, encoding=encoding)
    effect = None
    if treatment is not None and outcome is not None:
        effect = _node(whole, treatment, "--treatment"), _node(whole, outcome, "--outcome")
        if effect[0] == effect[1]:
            raise click.UsageError("the treatment and the outcome must be different columns")
    text = starter(whole, output, effect)
    with writing(output) as stream:
        stream.write(text)
    print_diagnostics(list(log), console(stderr=True))


def _node(whole: Whole, given: str, option: str) -> str:
    names = [*whole.table.values, *whole.skipped]
    name = given if given in names else next((each for each in names if plain(each) == plain(given)), None)
    if name is None:
        hint = nearest(given, names) or f"the columns are {listed(names)}"
        raise click.BadParameter(f"there is no column called {given}; {hint}", param_hint=option)
    if name in whole.skipped:
        raise click.BadParameter(f"{name} is left out: {whole.skipped[name]}", param_hint=option)
    return name
