"""A proposed graph, with the stability of each edge."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from dcgl.diagnostics import Diagnostic, Log, Source, listed
from dcgl.discovery.graphs import LearnedGraph
from dcgl.discovery.links import Link, links_of
from dcgl.discovery.methods import search
from dcgl.discovery.options import SearchOptions
from dcgl.discovery.problem import SearchProblem, problem_of
from dcgl.discovery.writing import model_text
from dcgl.model import terms as t
from dcgl.parallel import Progress, parallel_map
from dcgl.store.files import replacing

Pair = tuple[str, str]
UNSTABLE = 0.5
"""An edge that a smaller share of the resamples have gets a warning."""
MANY_COLUMNS = 25
"""With more, the default number of resamples is cut to save time."""


@dataclass(frozen=True)
class Proposal:
    """What `dcgl.discover` returns: the graph that was found, and its model as `text`."""

    links: tuple[Link, ...]
    """Every arrow, open edge and confounder of the search, with its stability."""
    options: SearchOptions
    problem: SearchProblem = field(repr=False)
    diagnostics: tuple[Diagnostic, ...] = field(repr=False)

    @property
    def directed(self) -> list[Pair]:
        """As cause and effect. It includes the arrows into columns that are formulas."""
        formulas = [(cause, name) for name, formula in self.problem.formulas.items() for cause in t.names_in(formula)]
        return [*self._pairs("->"), *formulas]

    @property
    def undirected(self) -> list[Pair]:
        return self._pairs("--")

    @property
    def confounded(self) -> list[Pair]:
        """The pairs for which FCI finds a hidden common cause."""
        return self._pairs("<->")

    @property
    def text(self) -> str:
        """The model. Its path to the table is from the working directory."""
        return self.text_at(None)

    def text_at(self, path: Path | None) -> str:
        """The model, with its path to the table as seen from a file at `path`."""
        return model_text(self.problem, self.links, self.options, path)

    def save(self, path: str | PathLike[str]) -> None:
        with replacing(Path(path)) as draft:
            draft.write_text(self.text_at(Path(path)), encoding="utf-8")

    def _pairs(self, kind: str) -> list[Pair]:
        return [(link.a, link.b) for link in self.links if link.kind == kind]


def propose(
    source: Any,
    known: Source | None,
    ignored: Collection[str],
    options: SearchOptions,
    progress: Progress = lambda what, share: None,
) -> Proposal:
    """Learns a graph from the table at `source`, and learns it again on bootstrap resamples for its stability."""
    log = Log()
    progress("reading the table", 0)
    with log.catching():
        problem = problem_of(source, known, ignored, options, log)
    log.stop_if_failed()
    if options.bootstrap is None and problem.sample.size > MANY_COLUMNS:
        options = replace(options, bootstrap=min(options.resamples, 10))
    knowledge = problem.knowledge(options)
    graph, bootstrap = search(problem.sample, knowledge, options, progress)
    replicates: list[LearnedGraph] = []
    for replicate in parallel_map(bootstrap, partial(range, options.resamples)):
        replicates.append(replicate)
        progress("bootstrap", len(replicates) / options.resamples)
    links = links_of(graph, replicates, knowledge.required, problem.sample.names)
    unstable = [link for link in links if link.stability is not None and link.stability < UNSTABLE]
    if weak := [f"{link.a} {link.kind} {link.b}" for link in unstable]:
        hint = "settle them with what you know, or with more rows"
        log.warn("unstable", problem.data.span, f"under half of the resamples agree on {listed(weak, 8)}", hint)
    return Proposal(links, options, problem, tuple(log))
