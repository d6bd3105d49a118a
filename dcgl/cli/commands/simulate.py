"""`dcgl simulate`."""

from dataclasses import replace
from io import BytesIO
from pathlib import Path

import click

from dcgl.cli import options, steps
from dcgl.cli.output import check_output, finish, progress_bar, write_bytes, writing
from dcgl.data.delimited import OPENERS
from dcgl.data.reading import FOREIGN, PACKAGES
from dcgl.data.writing import BINARY_WRITERS, MAX_WORKBOOK_ROWS, write_csv
from dcgl.diagnostics import Log
from dcgl.model.options import MAX_DRAWS
from dcgl.planner.results import Results
from dcgl.store.cache import Cache


@click.command()
@options.model
@click.option(
    "-n",
    "--rows",
    type=click.IntRange(1, MAX_DRAWS),
    default=1000,
    show_default=True,
    help="How many rows; in a panel, how many units.",
)
@click.option(
    "-o",
    "--output",
    type=options.FILE,
    metavar="FILE",
    help="The .csv, .tsv, .xlsx, .parquet or .dta file to write.  [default: standard output]",
)
@click.option("--do", metavar="ASSIGNMENTS", help='Draw under an intervention, such as "t = 1".')
@options.data
@options.settings
@options.as_json
@options.fit
@options.no_cache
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
    if suffix in (*FOREIGN, *PACKAGES, *OPENERS, ".xlsm") and suffix not in BINARY_WRITERS:
        raise click.UsageError(f"dcgl writes CSV, TSV, xlsx, Parquet and Stata files, and no {suffix} file")
    if suffix == ".xlsx" and rows > MAX_WORKBOOK_ROWS:
        raise click.UsageError(f"a sheet holds at most {MAX_WORKBOOK_ROWS:,} rows; name a .parquet or .csv file")
    with steps.reporting(as_json), progress_bar() as progress:
        program = steps.read_program(model, (), settings, log := Log())
        check_output(output, data, saved, *steps.files_of(program))
        fit = steps.fitted(program, data, saved, None if no_cache else Cache.open(), log, progress)
        answer = fit.simulate(rows, do)
    if answer.results and output and suffix in BINARY_WRITERS:
        content = BytesIO()
        try:
            BINARY_WRITERS[suffix](answer.samples, content)
        except ValueError as failure:
            raise click.ClickException(f"cannot write {output}: {failure}") from None
        write_bytes(content.getvalue(), output)
    elif answer.results:
        with writing(output) as file:
            write_csv(answer.samples, file, "\t" if suffix == ".tsv" else ",")
    report = fit.checked.report()
    report.diagnostics += answer.diagnostics
    report.answers = [replace(answer, results=Results())] if as_json or not answer.results else []
    finish(report, as_json)
