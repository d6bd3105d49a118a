"""`dcgl discover`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from dcgl.cli.output import console, progress_bar, writing
from dcgl.cli.shared import FILE, jobs_option, json_option, reporting, scheduler_option, working
from dcgl.discovery.choices import LEVEL, RESAMPLES, SCORES, Choices
from dcgl.model.files import read_source
from dcgl.report.as_json import dumps
from dcgl.report.summary import NodeSummary, Report
from dcgl.report.terminal import plain, print_diagnostics

if TYPE_CHECKING:
    from dcgl.discovery.proposal import Proposal


@click.command()
@click.argument("data", type=FILE)
@click.option("-o", "--output", type=FILE, metavar="MODEL", help="The .dcg file to write.  [default: standard output]")
@click.option("--method", type=click.Choice(list(RESAMPLES), case_sensitive=False), default="auto", show_default=True)
@click.option(
    "--score", type=click.Choice(SCORES, case_sensitive=False), help="For ges, hill and boss.  [default: bic]"
)
@click.option("--alpha", type=float, metavar="LEVEL", help=f"The level of the tests of pc and fci.  [default: {LEVEL}]")
@click.option("-k", "--knowledge", type=FILE, metavar="MODEL", help="A partial model: known arrows, forbid and tiers.")
@click.option("--regime", metavar="COLUMN", help="The column that names the nodes set by experiment in each row.")
@click.option("--imperfect", is_flag=True, help="Experiments change mechanisms, and need not cut off the parents.")
@click.option("--weight", metavar="COLUMN", help="The column that says how many rows each row stands for.")
@click.option("--sheet", metavar="NAME", help="The sheet of a workbook.")
@click.option("--encoding", metavar="NAME", help="The encoding of a text file, if not UTF-8.")
@click.option("--ignore", "ignored", multiple=True, metavar="COLUMN", help="Leave this column out. Repeatable.")
@click.option("--max-parents", type=int, metavar="N", help="At most this many parents, or nodes given in a test.")
@click.option("--bootstrap", type=int, metavar="N", help="How many resamples.  [default: 4 to 20, by method]")
@click.option("--seed", type=int, default=0, show_default=True)
@jobs_option
@scheduler_option
@json_option
def discover(
    data: Path,
    output: Path | None,
    knowledge: Path | None,
    ignored: tuple[str, ...],
    jobs: int,
    scheduler: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Propose a model from a table."""
    try:
        choices = Choices(**options)
    except ValueError as failure:
        raise click.UsageError(str(failure)) from None
    if (
        output
        and output.exists()
        and any(each and each.exists() and output.samefile(each) for each in (data, knowledge))
    ):
        raise click.UsageError(f"{output} is the table or the knowledge, and would be overwritten")
    if output and not output.parent.is_dir():
        raise click.ClickException(f"cannot write {output}: there is no folder {output.parent}")
    from dcgl.discovery.proposal import propose

    with reporting(as_json), working(jobs, scheduler), progress_bar() as progress:
        proposal = propose(data, read_source(knowledge) if knowledge else None, ignored, choices, progress)
        text = proposal.text_at(output)
    if output or not as_json:
        with writing(output) as stream:
            stream.write(text)
    if as_json:
        click.echo(_as_json(proposal, text))
    elif output:
        counts = {"arrows": proposal.directed, "open edges": proposal.undirected, "confounders": proposal.confounded}
        found = ", ".join(
            f"{len(each)} {what.removesuffix('s' * (len(each) == 1))}" for what, each in counts.items() if each
        )
        console().print(plain(f"{output}: {found or 'no arrows'}"), soft_wrap=True)
    print_diagnostics(proposal.diagnostics, console(stderr=True))


def _as_json(proposal: "Proposal", text: str) -> str:
    problem = proposal.problem
    nodes = [NodeSummary(name, None, None, None) for name in problem.graph.nodes if name not in problem.skipped]
    report = Report(proposal.choices.seed, problem.rows, nodes, diagnostics=list(proposal.diagnostics))
    more = {
        "method": proposal.choices.method,
        "directed": proposal.directed,
        "undirected": proposal.undirected,
        "confounded": proposal.confounded,
        "links": [asdict(link) for link in proposal.links],
        "left_out": problem.skipped,
        "model": text,
    }
    return dumps(report, more=more)
