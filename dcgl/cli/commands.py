"""The commands and their options."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import click

from dcgl.api import Checked, Fit
from dcgl.cli.output import console, finish, progress_bar, write_table, writing
from dcgl.data.sheet import OTHER_FORMATS
from dcgl.diagnostics import DcglError, Log
from dcgl.formats.bif import from_bif
from dcgl.model.build import build
from dcgl.model.files import read_source
from dcgl.model.options import MAX_DRAWS
from dcgl.report.summary import Report
from dcgl.report.terminal import plain, print_diagnostics, print_report

PLANNED_COMMANDS = ("fit", "diagnose", "graph", "discover", "fmt", "lsp")
PLANNED_OPTIONS = ("--out", "--report", "--fit", "--jobs", "--scheduler")

_FILE = click.Path(path_type=Path)
_model = click.argument("model", type=_FILE)
_data = click.option(
    "--data", type=_FILE, metavar="FILE", help="A table to use in place of the one that the model names."
)
_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
_set = click.option("--set", "settings", multiple=True, metavar="NAME=VALUE", help="Set an option, such as seed=1.")
_asked = click.option(
    "-q",
    "--query",
    "asked",
    multiple=True,
    metavar="EXPR",
    help="Ask this in place of the model's queries. Repeatable.",
)


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="dcgl")
def main() -> None:
    """Answers causal questions from a model and a table, and says of each whether the data can determine it.

    Exit status: 0 all answered; 1 an error in the model or data; 2 a wrong call; 3 a query refused or an assert failed.
    """


@main.command()
@_model
@_data
@_asked
@_set
@_json
@click.option("--no-cache", is_flag=True, hidden=True, expose_value=False)
@click.option("--device", default="cpu", hidden=True)
def run(
    model: Path, data: Path | None, asked: tuple[str, ...], settings: tuple[str, ...], as_json: bool, device: str
) -> None:
    """Fit the model and answer its queries."""
    if device != "cpu":
        raise click.UsageError(f"--device {device} is not supported yet")
    with _reporting(as_json), progress_bar() as progress:
        report = Fit(_checked(model, data, asked or None, settings), progress).report()
    finish(report, as_json)


@main.command()
@click.argument("models", type=_FILE, nargs=-1, required=True, metavar="MODEL...")
@_data
@_asked
@_set
@_json
def check(
    models: tuple[Path, ...], data: Path | None, asked: tuple[str, ...], settings: tuple[str, ...], as_json: bool
) -> None:
    """Report errors and verdicts, without training."""
    reports = []
    for model in models:
        try:
            reports.append(_checked(model, data, asked or None, settings).report())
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


@main.command()
@_model
@_data
@_asked
@_set
@_json
def explain(model: Path, data: Path | None, asked: tuple[str, ...], settings: tuple[str, ...], as_json: bool) -> None:
    """Show how each query would be answered."""
    with _reporting(as_json):
        checked = _checked(model, data, asked or None, settings)
        report, plans = checked.report(planned=True), checked.plans()
    finish(report, as_json, plans)


@main.command()
@_model
@click.option("-n", "--rows", type=click.IntRange(1, MAX_DRAWS), default=1000, show_default=True, help="How many rows.")
@click.option("-o", "--output", type=_FILE, metavar="FILE", help="The CSV file to write.  [default: standard output]")
@click.option("--do", metavar="ASSIGNMENTS", help='Draw under an intervention, such as "t = 1".')
@_data
@_set
@_json
def simulate(
    model: Path,
    rows: int,
    output: Path | None,
    do: str | None,
    data: Path | None,
    settings: tuple[str, ...],
    as_json: bool,
) -> None:
    """Draw a table from the model."""
    if as_json and output is None:
        raise click.UsageError("--json takes standard output, so name a file for the table with -o")
    if output and output.suffix.lower() in OTHER_FORMATS:
        raise click.UsageError(f"writing a {output.suffix} file is not supported yet; name a .csv file")
    with _reporting(as_json), progress_bar() as progress:
        checked = _checked(model, data, (), settings)
        own = checked.program.graph.data
        inputs = [path for path in (model, data, own and own.path) if path and path.exists()]
        if output and output.exists() and any(map(output.samefile, inputs)):
            raise click.UsageError(f"{output} is the model or its data, and would be overwritten")
        answer = Fit(checked, progress).simulate(rows, do)
    if answer.results:
        write_table(answer.samples, output)
    report = checked.report()
    report.diagnostics += answer.diagnostics
    report.answers = [replace(answer, results=())] if as_json or not answer.results else []
    finish(report, as_json)


@main.command("import")
@click.argument("file", type=_FILE)
@click.option("-o", "--output", type=_FILE, metavar="MODEL", help="The .dcg file to write.  [default: standard output]")
def import_(file: Path, output: Path | None) -> None:
    """Turn a Bayesian network in BIF into a model, with its tables."""
    if file.suffix.lower() != ".bif":
        raise click.UsageError("importing anything but a .bif file is not supported yet")
    if output and output.exists() and file.exists() and output.samefile(file):
        raise click.UsageError(f"{output} is the file to import, and would be overwritten")
    with _reporting(as_json=False):
        text = from_bif(read_source(file))
    with writing(output) as stream:
        stream.write(text)


def _checked(model: Path, data: Path | None, asked: Sequence[str] | None, settings: Sequence[str]) -> Checked:
    log = Log()
    program = build(read_source(model), log, settings)
    if wrong := [each for each in log if each.span.source.name == "<set>"]:
        raise click.BadParameter("; ".join(filter(None, (wrong[0].message, wrong[0].hint))), param_hint="--set")
    return Checked.of(program, data, asked, log)


@contextmanager
def _reporting(as_json: bool) -> Iterator[None]:
    try:
        yield
    except DcglError as failure:
        finish(Report(diagnostics=failure.diagnostics), as_json)


def _refuse_option(context: click.Context, option: click.Parameter, value: str | None) -> None:
    if value is not None:
        raise click.UsageError(f"{option.opts[0]} is not supported yet")


def _refuse_command() -> None:
    raise click.UsageError(f"{click.get_current_context().command_path} is not supported yet")


for _name in PLANNED_OPTIONS:
    run.params.append(click.Option([_name], hidden=True, expose_value=False, callback=_refuse_option))
for _name in PLANNED_COMMANDS:
    _anything = {"ignore_unknown_options": True, "allow_extra_args": True}
    main.add_command(click.Command(_name, _anything, _refuse_command, hidden=True))
