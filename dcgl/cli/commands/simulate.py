"""`dcgl simulate`."""

from dataclasses import replace
from io import BytesIO
from pathlib import Path

import click

from dcgl.cli import shared
from dcgl.cli.output import finish, progress_bar, write_bytes, write_table
from dcgl.cli.shared import FILE, data_option, json_option, model_argument, reporting, set_option
from dcgl.data.reading import FOREIGN, FORMATS
from dcgl.data.writing import MAX_WORKBOOK_ROWS, WRITERS
from dcgl.diagnostics import Log
from dcgl.model.options import MAX_DRAWS
from dcgl.store.cache import Cache


@click.command()
@model_argument
@click.option("-n", "--rows", type=click.IntRange(1, MAX_DRAWS), default=1000, show_default=True, help="How many rows.")
@click.option(
    "-o",
    "--output",
    type=FILE,
    metavar="FILE",
    help="The .csv, .tsv, .xlsx, .parquet or .dta file to write.  [default: standard output]",
)
@click.option("--do", metavar="ASSIGNMENTS", help='Draw under an intervention, such as "t = 1".')
@data_option
@set_option
@json_option
@shared.fit_option
@shared.cache_option
def simulate(
    model: Path,
    rows: int,
    output: Path | None,
    do: str | None,
    data: Path | None,
    settings: tuple[str, ...],
    as_json: bool,
    saved: Path | None,
    no_cache: bool,
) -> None:
    """Draw a table from the model."""
    if as_json and output is None:
        raise click.UsageError("--json takes standard output, so name a file for the table with -o")
    suffix = output.suffix.lower() if output else ""
    if suffix in (*FOREIGN, ".xlsm"):
        raise click.UsageError(f"dcgl writes {FORMATS} files, and no {suffix} file")
    if suffix == ".xlsx" and rows > MAX_WORKBOOK_ROWS:
        raise click.UsageError(f"a sheet holds at most {MAX_WORKBOOK_ROWS:,} rows; name a .parquet or .csv file")
    with reporting(as_json), progress_bar() as progress:
        program = shared.read_program(model, (), settings, log := Log())
        shared.spare_inputs(output, program, data, saved)
        fit = shared.fitted(program, data, saved, None if no_cache else Cache.open(), log, progress)
        answer = fit.simulate(rows, do)
    if answer.results and output and suffix in WRITERS:
        content = BytesIO()
        try:
            WRITERS[suffix](answer.samples, content)
        except ValueError as failure:
            raise click.ClickException(f"cannot write {output}: {failure}") from None
        write_bytes(content.getvalue(), output)
    elif answer.results:
        write_table(answer.samples, output)
    report = fit.checked.report()
    report.diagnostics += answer.diagnostics
    report.answers = [replace(answer, results=())] if as_json or not answer.results else []
    finish(report, as_json)
