"""`dcgl import`."""

import sys
from dataclasses import replace
from pathlib import Path

import click

from dcgl.cli import options, steps
from dcgl.cli.output import check_output, writing
from dcgl.data.study import join
from dcgl.data.whole import data_statement
from dcgl.diagnostics import Log, Source, Span
from dcgl.formats.bif import from_bif
from dcgl.formats.drawing import Drawing
from dcgl.formats.model_text import comment, effect_queries, statements, written
from dcgl.formats.reading import read_graph
from dcgl.model.build import build
from dcgl.model.files import read_source
from dcgl.model.graph import Data
from dcgl.report.printing import print_diagnostics

_GRAPHS = (".dagitty", ".dag", ".txt", ".dot", ".gv", ".gml")


@click.command("import")
@click.argument("file", type=options.FILE)
@options.model_output
@click.option(
    "--data", type=options.FILE, metavar="FILE", help="A table for the model to name. Its levels shape the query."
)
def import_(file: Path, output: Path | None, data: Path | None) -> None:
    """Turn a graph in dagitty, DOT or GML, or a Bayesian network in BIF, into a model."""
    suffix = file.suffix.lower()
    if suffix not in (".bif", "", *_GRAPHS):
        raise click.UsageError(f"{file} must end in one of {', '.join(_GRAPHS)} or .bif")
    if suffix == ".bif" and data:
        raise click.UsageError("a BIF file has its own tables, and needs no --data")
    check_output(output, file, data)
    log = Log()
    with steps.reporting(as_json=False):
        source = read_source(file)
        text = from_bif(source) if suffix == ".bif" else _model(read_graph(source, log), data, output)
    with writing(output) as stream:
        stream.write(text)
    print_diagnostics(list(log), sys.stderr)


def _model(drawing: Drawing, data: Path | None, output: Path | None) -> str:
    diagram, log = drawing.diagram(), drawing.log
    for name in drawing.having("selected"):
        message = f"{name} is marked as selected, so the model keeps the rows with {name} = 1, and allows for that"
        hint = "name the table in the `data` statement; if it holds selected rows only, give it that column, of ones"
        log.warn("selected", drawing.nodes[name], message, hint)
    notes = [f"{name}: {label}" for name, label in drawing.labels.items()] + [warning.message for warning in log]
    if adjusted := drawing.having("adjusted"):
        notes.append(f"marked as adjusted: {', '.join(adjusted)}. dcgl chooses what to adjust for, and shows it")
    where = " and ".join(f"{written(name)} = 1" for name in drawing.having("selected"))
    clause = data_statement(Data(Span(drawing.source), data), output) + (where and f" where {where}")
    parts = [
        "".join(f"{comment(note)}\n" for note in notes),
        f"{clause}\n" if data or where else "",
        statements(diagram),
    ]
    text = "\n".join(filter(None, parts))

    faults = Log()
    graph = build(Source(str(output or "<model>"), text), faults).graph
    faults.stop_if_failed()
    domains = join(graph, data, faults).domains if data else {}
    log.add(*(replace(fault, severity="warning") for fault in faults))  # they are mended in the model, so it is written
    return "\n".join(filter(None, [text, effect_queries(diagram, domains)]))
