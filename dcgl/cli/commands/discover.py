"""`dcgl discover`."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from dcgl.cli import options, steps
from dcgl.cli.output import check_output, progress_bar, say, writing
from dcgl.discovery.options import LEVEL, RESAMPLES, SCORES, SearchOptions
from dcgl.model.files import read_source
from dcgl.report.as_json import dumps
from dcgl.report.printing import print_diagnostics
from dcgl.report.summary import NodeSummary, Report

if TYPE_CHECKING:
    from dcgl.discovery.proposal import Proposal


@click.command()
@click.argument("data", type=options.FILE)
@options.model_output
@click.option("--method", type=click.Choice(list(RESAMPLES), case_sensitive=False), default="auto", show_default=True)
@click.option(
    "--score", type=click.Choice(SCORES, case_sensitive=False), help="For ges, hill and boss.  [default: bic]"
)
@click.option("--alpha", type=float, metavar="LEVEL", help=f"The level of the tests of pc and fci.  [default: {LEVEL}]")
@click.option(
    "-k", "--knowledge", type=options.FILE, metavar="MODEL", help="A partial model: known arrows, forbid and tiers."
)
@click.option("--regime", metavar="COLUMN", help="The column that names the nodes set by experiment in each row.")
@click.option("--imperfect", is_flag=True, help="Experiments change mechanisms, and need not cut off the parents.")
@options.weight
@options.sheet
@options.encoding
@click.option("--ignore", "ignored", multiple=True, metavar="COLUMN", help="Leave this column out. Repeatable.")
@click.option("--max-parents", type=int, metavar="N", help="At most this many parents, or nodes given in a test.")
@click.option("--bootstrap", type=int, metavar="N", help="How many resamples.  [default: 4 to 20, by method]")
@click.option("--seed", type=int, default=0, show_default=True)
@options.jobs
@options.scheduler
@options.as_json
def discover(
    data: Path,
    output: Path | None,
    knowledge: Path | None,
    ignored: tuple[str, ...],
    jobs: int,
    scheduler: str | None,
    as_json: bool,
    **chosen: Any,
) -> None:
    """Propose a model from a table."""
    try:
        search = SearchOptions(**chosen)
    except ValueError as failure:
        raise click.UsageError(str(failure)) from None
    check_output(output, data, knowledge)
    from dcgl.discovery.proposal import propose

    with steps.reporting(as_json), steps.working(jobs, scheduler), progress_bar() as progress:
        proposal = propose(data, read_source(knowledge) if knowledge else None, ignored, search, progress)
        text = proposal.text_at(output)
    if output or not as_json:
        with writing(output) as stream:
            stream.write(text)
    if as_json:
        click.echo(_as_json(proposal, text))
    elif output:
        kinds = {"arrow": proposal.directed, "open edge": proposal.undirected, "confounder": proposal.confounded}
        summary = ", ".join(
            f"{len(edges)} {kind}{'s' if len(edges) > 1 else ''}" for kind, edges in kinds.items() if edges
        )
        say(f"{output}: {summary or 'no arrows'}")
    print_diagnostics(proposal.diagnostics, sys.stderr)


def _as_json(proposal: "Proposal", text: str) -> str:
    problem = proposal.problem
    nodes = [NodeSummary(name, None) for name in problem.graph.nodes if name not in problem.skipped]
    report = Report(proposal.options.seed, problem.rows, nodes, diagnostics=list(proposal.diagnostics))
    more = {
        "method": proposal.options.method,
        "directed": proposal.directed,
        "undirected": proposal.undirected,
        "confounded": proposal.confounded,
        "links": [asdict(link) for link in proposal.links],
        "left_out": problem.skipped,
        "model": text,
    }
    return dumps(report, more=more)
