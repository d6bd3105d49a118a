"""Columns that would mislead a search, each with a message that names the cause."""

from collections.abc import Collection, Iterator
from itertools import combinations

import numpy as np

from dcgl.arrays import Floats
from dcgl.data.table import Table
from dcgl.diagnostics import Cell, Log, Span, error
from dcgl.formats.model_text import written
from dcgl.model import terms as t
from dcgl.model.graph import Graph
from dcgl.model.printer import show
from dcgl.stats.relations import exact_relations

MIN_ROWS = 20
ROWS_PER_COLUMN = 10
MAX_COLUMNS = 200
MAX_CORRELATION = 0.999
"""Two columns that are more correlated get a warning."""
MAX_TEXTS = 100
"""The search pools all but the commonest levels, which would leave too little of a name with more. A judgement."""


def screened(
    table: Table, names: list[str], declared: Collection[str], graph: Graph, span: Span, log: Log
) -> tuple[list[str], dict[str, t.Term], dict[str, str]]:
    """The columns to search; those that are formulas of them; and why each of the others is left out.

    One that the user has `declared` is never left out. One stays in the search if a formula overruled the `graph`.
    """
    _check_size(table, len(names), span)
    names = sorted(names, key=lambda name: (name not in declared, name))
    reasons = {name: reason for name in names if (reason := _objection(table, name, name in declared))}
    if faulty := [name for name in reasons if name in declared]:
        message = f"nothing can be found about {faulty[0]}: {reasons[faulty[0]]}"
        hint = "take it out of the knowledge"
        raise error("column-left-out", span, message, hint, Cell(table.name, column=faulty[0]))

    formulas: dict[str, t.Term] = {}
    needed = {name for pair in (*graph.arrows, *graph.undirected, *graph.confounders) for name in pair}
    needed |= {name for name, node in graph.nodes.items() if node.distribution or node.source or name in table.set_in}
    for name, formula in exact_relations(table, {name: table.domains[name] for name in names if name not in reasons}):
        kind = "a duplicate of" if isinstance(formula, t.Var) else "collinear with other columns: it equals"
        stays = name in needed or any((source, name) in graph.forbidden for source in t.names_in(formula))
        outcome = "the search cannot tell them apart" if stays else "it is written as a formula, and not searched"
        advice = f"write it in the knowledge: node {written(name)} = {show(formula)}" if stays else None
        message = f"{name} is {kind} {show(formula)}, so {outcome}"
        log.warn("exact-function", span, message, advice, Cell(table.name, column=name))
        formulas |= {} if stays else {name: formula}
    read = {source for formula in formulas.values() for source in t.names_in(formula)}
    for name, first in _recodings(table, [name for name in names if name not in reasons and name not in formulas]):
        if name not in {*declared, *read, *table.set_in}:
            reasons[name] = f"it is a duplicate of {first}, on another scale or with other codes"
    for name, reason in reasons.items():
        log.warn("column-left-out", span, f"{name} is left out: {reason}", cell=Cell(table.name, column=name))

    kept = [name for name in names if name not in reasons and name not in formulas]
    if len(kept) < 2:
        message = f"a search needs at least two columns, and {table.name} has {len(kept)} that can be searched"
        raise error("no-nodes", span, message, cell=Cell(table.name))
    _warn_of_low_power(table, kept, span, log)
    return kept, formulas, reasons


def _check_size(table: Table, columns: int, span: Span) -> None:
    if columns > MAX_COLUMNS:
        message = f"{table.name} has {columns:,} columns, and the limit of a search is {MAX_COLUMNS}"
        raise error("limit", span, message, "leave some out with --ignore", Cell(table.name))
    if table.size < (needed := max(MIN_ROWS, columns + 5)):
        message = f"too few rows: {table.name} has {table.size}"
        message += f", and a search of {columns} columns needs at least {needed}"
        hint = "if each row stands for many, name the column of counts with --weight"
        raise error("too-few-rows", span, message, hint, Cell(table.name))


def _objection(table: Table, name: str, is_declared: bool) -> str | None:
    """Why the column cannot be searched, or None if it can."""
    present = ~np.isnan(table.values[name])
    distinct = np.unique(table.values[name][present])
    rows = int(table.counts[present].sum())
    if rows < MIN_ROWS:
        return f"it has values in too few rows ({rows})"
    if len(distinct) == 1:
        return "it is constant"
    if is_declared or table.domains[name].date:
        return None
    if table.domains[name].nominal and len(distinct) > rows / 2:
        return "it is an identifier, with another text in most rows"
    if table.domains[name].nominal and len(distinct) > MAX_TEXTS:
        return f"it has {len(distinct):,} different texts"
    if len(distinct) == len(present) >= MIN_ROWS and (np.diff(distinct) == 1).all():
        return "it is an identifier, which numbers the rows; if it is a time, declare it in the knowledge"
    return None


def _recodings(table: Table, names: list[str]) -> Iterator[tuple[str, str]]:
    """Each column that orders the rows as an earlier one does, or that groups them alike into a few levels."""
    seen: dict[bytes, str] = {}
    for name in names:
        _, first, codes = np.unique(table.values[name], return_index=True, return_inverse=True)
        if table.domains[name].levels:
            codes = first[codes]
        keys = codes.tobytes(), (codes.max() - codes).tobytes()
        if earlier := seen.get(keys[0]) or seen.get(keys[1]):
            yield name, earlier
        else:
            seen[keys[0]] = name


def _warn_of_low_power(table: Table, names: list[str], span: Span, log: Log) -> None:
    if table.size < max(ROWS_PER_COLUMN * len(names), 50):
        message = f"{table.size} rows are too few to search {len(names)} columns well, so arrows will be missed"
        log.warn("too-few-rows", span, message, cell=Cell(table.name))
    numeric = [name for name in names if not table.domains[name].nominal]
    standard = np.array([_standardised(table.values[name]) for name in numeric]).reshape(-1, len(table.counts))
    correlations = standard @ standard.T
    for a, b in combinations(range(len(numeric)), 2):
        if abs(correlations[a, b]) > MAX_CORRELATION:
            message = f"{numeric[a]} and {numeric[b]} are nearly collinear, so an arrow of one may belong to the other"
            log.warn("collinear", span, message, "leave one out with --ignore", Cell(table.name, column=numeric[b]))


def _standardised(values: Floats) -> Floats:
    values = values / np.nanmax(np.abs(values))
    centred = np.nan_to_num(values - np.nanmean(values))
    return centred / np.linalg.norm(centred)
