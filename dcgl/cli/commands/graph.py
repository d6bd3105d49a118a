"""`dcgl graph`."""

import sys
from dataclasses import replace
from pathlib import Path

import click

from dcgl.checked import Checked
from dcgl.cli import options, steps
from dcgl.cli.output import check_output, say, write_bytes, writing
from dcgl.diagnostics import Log, listed
from dcgl.formats.export import WRITERS
from dcgl.model.build import Program
from dcgl.planner.answer import AnswerData
from dcgl.report.drawing import PICTURES, blamed, diagram_of, picture, styled_dot
from dcgl.report.printing import print_answer

_SUFFIXES = listed([*PICTURES, *WRITERS])


@click.command()
@options.model
@click.option(
    "-o", "--output", type=options.FILE, metavar="FILE", help=f"One of {_SUFFIXES}. By default, DOT is printed."
)
@options.data
@click.option(
    "-q", "--query", "asked", multiple=True, metavar="EXPR", help="A query, or the name of one, in place of them all."
)
@click.option("--plain", "is_plain", is_flag=True, help="Highlight nothing, and read no data.")
def graph(model: Path, output: Path | None, data: Path | None, asked: tuple[str, ...], is_plain: bool) -> None:
    """Draw or export the graph. What makes a query refused is red."""
    suffix = output.suffix.lower() if output else ".dot"
    if suffix not in (*PICTURES, *WRITERS):
        raise click.BadParameter(f"its name must end in one of {_SUFFIXES}", param_hint="-o")
    check_output(output, model, data)
    is_dot = WRITERS.get(suffix) is WRITERS[".dot"]
    with steps.reporting(as_json=False):
        program = steps.read_program(model, None, (), log := Log())
        log.stop_if_failed()
        highlights = not is_plain and (is_dot or suffix in PICTURES) and bool(asked or data or program.queries)
        answers = blamed(_verdicts(program, data, asked)) if highlights else []
        if output and suffix in PICTURES:
            write_bytes(picture(program, suffix[1:], answers), output)
        else:
            with writing(output) as file:
                file.write(styled_dot(program, answers) if is_dot else WRITERS[suffix](diagram_of(program)))
    for answer in answers:
        print_answer(answer, sys.stderr)


def _verdicts(program: Program, data: Path | None, asked: tuple[str, ...]) -> list[AnswerData]:
    """A graph is often drawn before there is a table, so a model's own file need not exist."""
    clause = program.graph.data
    if data is None and clause and clause.path and not clause.path.exists():
        say(f"{clause.path} is not there, so the verdicts come from the graph alone", err=True)
        program = replace(program, graph=replace(program.graph, data=replace(clause, path=None)))
    names = {query.name for query in program.queries}
    if asked and set(asked) <= names:
        return [answer for answer in Checked.of(program, data, None, Log()).report().answers if answer.name in asked]
    return Checked.of(program, data, asked or None, Log()).report().answers
