"""`dcgl import`."""

from pathlib import Path

import click

from dcgl.cli.output import writing
from dcgl.cli.shared import FILE, reporting
from dcgl.formats.bif import from_bif
from dcgl.model.files import read_source


@click.command("import")
@click.argument("file", type=FILE)
@click.option("-o", "--output", type=FILE, metavar="MODEL", help="The .dcg file to write.  [default: standard output]")
def import_(file: Path, output: Path | None) -> None:
    """Turn a Bayesian network in BIF into a model, with its tables."""
    if file.suffix.lower() != ".bif":
        raise click.UsageError("importing anything but a .bif file is not supported yet")
    if output and output.exists() and file.exists() and output.samefile(file):
        raise click.UsageError(f"{output} is the file to import, and would be overwritten")
    with reporting(as_json=False):
        text = from_bif(read_source(file))
    with writing(output) as stream:
        stream.write(text)
