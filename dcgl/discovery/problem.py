"""What is to be searched: a table, read as the proposed model will read it, and the partial model that is known."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from dcgl.data.notation import MISSING
from dcgl.data.study import join
from dcgl.data.table import Table
from dcgl.data.whole import WholeTable, read_whole
from dcgl.diagnostics import Diagnostic, Log, Source, Span, error, listed, nearest
from dcgl.discovery.data import SearchData
from dcgl.discovery.graphs import Knowledge
from dcgl.discovery.options import SearchOptions
from dcgl.discovery.screening import screened
from dcgl.formats.model_text import written
from dcgl.model import terms as t
from dcgl.model.build import Program, build
from dcgl.model.files import statements_of
from dcgl.model.graph import Data, Graph, Node
from dcgl.model.names import declare
from dcgl.syntax.tree import Syntax

OBSERVED = ("none", "obs", "observed", "observational", "-")
"""What a regime column may hold in place of an empty cell."""
LIKELIHOOD_PARENTS = 3
"""The plain likelihood gains from every arrow, so it needs a limit."""


@dataclass(frozen=True)
class SearchProblem:
    """The columns to search and the partial model, with the columns that are `formulas` or were `skipped`."""

    program: Program
    """The knowledge, with a declaration for every other column."""
    statements: list[Syntax]
    """The statements of the knowledge."""
    data: Data
    sample: SearchData
    rows: int
    formulas: dict[str, t.Term]
    skipped: dict[str, str]

    @property
    def graph(self) -> Graph:
        return self.program.graph

    def is_fixed(self, node: Node) -> bool:
        """Whether its declaration leaves no room for other parents."""
        in_joint = any(node.name in joint for joint in self.graph.joints)
        return bool(node.latent or node.formula or node.written or node.family == "Input" or in_joint)

    def knowledge(self, options: SearchOptions) -> Knowledge:
        """The partial model and the experiments, as constraints on the search."""
        graph, names, sets = self.graph, self.sample.names, self.sample.regimes[0]
        required = self._marks(graph.arrows)
        free = np.array([not self.is_fixed(graph.nodes[name]) for name in names]) & (~sets.all(0) | options.imperfect)
        allowed = required | ~(self._marks(graph.forbidden) | required.T | np.eye(len(names), dtype=bool)) & free
        joined = required | self._marks(graph.undirected)
        # A change of mechanism shows only against rows without it.
        parted = (sets.T @ ~sets) & np.reshape(~sets.all(0), (-1, 1))
        max_parents = options.max_parents or (LIKELIHOOD_PARENTS if options.score == "likelihood" else len(names))
        allowed |= (joined | joined.T) & ~(allowed | allowed.T)
        return Knowledge(allowed, joined | joined.T, parted | parted.T, max_parents)

    def _marks(self, pairs: Collection[tuple[str, str]]) -> np.ndarray:
        places = {name: place for place, name in enumerate(self.sample.names)}
        marks = np.zeros((self.sample.size,) * 2, dtype=bool)
        for a, b in pairs:
            if a in places and b in places:
                marks[places[a], places[b]] = True
        return marks


def problem_of(
    source: Any, known: Source | None, ignored: Collection[str], options: SearchOptions, log: Log
) -> SearchProblem:
    """Reads the table at `source` and the `known` model, and screens the columns. Warnings go to `log`."""
    known = known or Source("<knowledge>", "")
    statements = statements_of(known, log)
    declared = declare(statements, log)
    log.stop_if_failed()
    clauses = next((statement.children[1:] for statement in statements if statement.kind == "data"), ())
    given = {clause.kind: clause.children[0].text for clause in clauses} | options.clauses
    reading = Log()
    whole = read_whole(source, reading, None, given.get("weight"), given.get("sheet"), given.get("encoding"))
    span = whole.data.span
    all_columns = [*whole.table.values, *whole.skipped]
    if unknown := [name for name in ignored if name not in all_columns]:
        hint = nearest(unknown[0], all_columns) or f"its columns are {listed(all_columns)}"
        raise error("unknown-column", span, f"{whole.table.name} has no column called {unknown[0]}", hint)

    read = {word.text for statement in statements if (part := statement.part("source")) for word in _words(part)}
    in_clauses = [given.get(clause) for clause in ("regime", "cluster", "panel", "time", "survey")]
    taken = {*declared, *ignored, *read, *in_clauses}
    log.add(*(note for note in reading if not (note.cell and note.cell.column in taken)))
    columns = [name for name in whole.table.values if name not in taken]
    text = known.text + "".join(f"\nnode {written(name)}" for name in columns)
    program = build(Source(known.name, text), log)
    log.stop_if_failed()
    graph = program.graph
    data = _data(whole, graph.data, options.regime)
    _require_searchable(graph)

    table = _table(source, graph, data) if statements or data.regime else whole.table
    names = [name for name in graph.nodes if name in table.values]
    mentioned = {word.text for statement in statements for word in _words(statement)}
    computed = [name for name in names if graph.nodes[name].formula]
    names, formulas, skipped = screened(table, [n for n in names if n not in computed], mentioned, graph, span, log)
    names += [name for name in computed if len(np.unique(table.values[name])) > 1]
    sample = SearchData.of(table, names, options.imperfect, options.seed)
    log.add(*_notes(table, sample, span))
    skipped |= {name: reason for name, reason in whole.skipped.items() if name not in taken}
    return SearchProblem(program, statements, data, sample, table.size, formulas, skipped)


def _require_searchable(graph: Graph) -> None:
    if inner := next((node for node in graph.nodes.values() if node.latent and node.parents), None):
        message = f"a search cannot place {inner.name}, which is a latent with parents"
        raise error("knowledge", inner.span, message, "add it to the model afterwards")
    if censored := next((node for node in graph.nodes.values() if node.censored), None):
        message = f"a search cannot place {censored.name}, since its tests would take censored values for true ones"
        raise error("knowledge", censored.span, message, "ignore its columns, and add it to the model afterwards")


def _words(syntax: Syntax) -> list[Syntax]:
    return [syntax] if syntax.kind == "name" else [word for child in syntax.children for word in _words(child)]


def _data(whole: WholeTable, declared: Data | None, regime: str | None) -> Data:
    data = whole.data
    if declared:
        data = replace(declared, path=data.path, weight=data.weight, sheet=data.sheet, encoding=data.encoding)
        data = replace(data, missing=declared.missing or whole.data.missing)
    if regime:
        data = replace(data, regime=t.Var(regime, span=data.span))
    levels = {name: set(domain.levels) for name, domain in whole.table.domains.items()}
    if data.regime:
        marks = levels.pop(data.regime.name, set()).difference(levels, *levels.values())
        if words := sorted(mark for mark in marks if isinstance(mark, str) and mark.casefold() in OBSERVED):
            data = replace(data, missing=(*(data.missing or MISSING), *words))
    return data


def _table(source: Any, graph: Graph, data: Data) -> Table:
    log = Log()
    study = join(replace(graph, data=data), Path(source) if data.path else source, log)
    log.stop_if_failed()
    assert study.table is not None
    return replace(study.table, domains=study.domains)


def _notes(table: Table, sample: SearchData, span: Span) -> list[Diagnostic]:
    notes = {}
    if len(sample.weight) < table.size:
        notes["rows-sampled"] = f"the search reads {len(sample.weight):,} of the {table.size:,} rows, drawn at random"
    if gaps := [name for name in sample.names if np.isnan(table.values[name]).any()]:
        notes["missing-cell"] = f"cells of {listed(gaps)} are missing, and are taken to be missing at random"
    return [Diagnostic(code, span, message, severity="warning") for code, message in notes.items()]
