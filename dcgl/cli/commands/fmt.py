"""`dcgl fmt`."""

import sys
from difflib import unified_diff
from pathlib import Path

import click

from dcgl.cli.output import say, writing
from dcgl.diagnostics import DcglError
from dcgl.model.files import read_source
from dcgl.report.printing import print_diagnostics
from dcgl.syntax.formatter import format_source

_STANDARD_INPUT = Path("-")


@click.command()
@click.argument("paths", type=click.Path(path_type=Path, allow_dash=True), nargs=-1, required=True, metavar="MODEL...")
@click.option("--check", is_flag=True, help="Write nothing, and exit with 1 if a model would change.")
@click.option("--diff", is_flag=True, help="As --check, and print the changes.")
def fmt(paths: tuple[Path, ...], check: bool, diff: bool) -> None:
    """Rewrite models in the standard layout.

    A folder stands for the .dcg files under it, and - formats standard input to standard output.
    """
    failed = False
    for model in (file for path in paths for file in (sorted(path.rglob("*.dcg")) if path.is_dir() else [path])):
        piped = model == _STANDARD_INPUT
        try:
            source = read_source(model, stream=sys.stdin.buffer if piped else None)
            text = format_source(source)
        except DcglError as failure:
            print_diagnostics(failure.diagnostics, sys.stderr)
            failed = True
            continue
        if piped and not (check or diff):
            click.echo(text.encode(), nl=False)
        elif text != source.text:
            if diff:
                changes = unified_diff(source.text.split("\n"), text.split("\n"), str(model), str(model), lineterm="")
                say("\n".join(changes).expandtabs())
            elif not check:
                _rewrite(model, text)
            failed |= check or diff
            outcome = "would be reformatted" if check or diff else "reformatted"
            say(f"{model}: {outcome}", err=True)
    sys.exit(int(failed))


def _rewrite(model: Path, text: str) -> None:
    """The file keeps its kind of line end."""
    line_end = "\r\n" if b"\r\n" in model.read_bytes() else "\n"
    with writing(model) as file:
        file.write(text.replace("\n", line_end))
