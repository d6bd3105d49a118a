"""Reads a table for a graph, and checks that the graph can be learned from it."""

from dataclasses import replace
from functools import reduce
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow

from dcgl.arrays import Flags
from dcgl.data.identities import as_formula
from dcgl.data.lagged import with_history
from dcgl.data.nodes import read_table
from dcgl.data.reading import read_sheet
from dcgl.data.roles import is_series
from dcgl.data.series import in_blocks
from dcgl.data.table import MAX_TABLE_ENTRIES, MIN_ROWS, Table, require_few_levels, wanted_columns
from dcgl.diagnostics import Cell, Log, error, listed
from dcgl.model import terms as t
from dcgl.model.arithmetic import evaluate_on
from dcgl.model.censoring import censored_in
from dcgl.model.coercion import coerced_graph
from dcgl.model.domains import BINARY, NUMBER, Domain
from dcgl.model.graph import Data, Graph, Node
from dcgl.model.printer import show
from dcgl.model.typecheck import node_domains


def with_table(graph: Graph, source: Any, data: Data, log: Log) -> tuple[Graph, dict[str, Domain], Table | None]:
    """The graph as the table completes it, its nodes' domains, and the table.

    After an error there is no table, so that the queries can still be checked.
    """
    table = None
    with log.catching():
        sheet = read_sheet(source, wanted_columns(graph, data), data, log)
        table = read_table(sheet, graph, data, _needed(graph, set(sheet.columns)), log, {})
        del sheet
        pyarrow.default_memory_pool().release_unused()  # or it would keep as much again as the table takes
    columns = dict(table.domains) if table else {}
    columns |= {name: columns[lag.node] for name, lag in graph.lags.items() if lag.node in columns}
    graph = coerced_graph(graph, columns)
    if table and graph.is_dynamic and not log.failed:
        with log.catching():
            graph, table = with_history(graph, table, log)
    domains = node_domains(graph, table.domains if table else {}, log)
    if table is None or log.failed:
        return graph, domains, None

    table = _with_formulas(table, graph, log)
    with log.catching():
        _check_size(graph, table)
        for node in graph.nodes.values():
            with log.catching():
                _check_learnable(node, graph, table, domains)
    if log.failed:
        return graph, domains, None
    if is_series(graph):
        table = in_blocks(table, graph, log)
    # A formula would hold in the first periods too, and could not end a unit's rows.
    static = [node for node in graph.nodes.values() if not node.is_event and graph.lags.keys().isdisjoint(node.parents)]
    exact = {node.name: formula for node in static if (formula := as_formula(node, table, domains, log))}
    return replace(graph, nodes=graph.nodes | exact), domains, table


def other_table(graph: Graph, domains: dict[str, Domain], path: Path, sweep: t.RowsOf, log: Log) -> Table:
    """The rows of a sweep's own file, read with the domains of the model's table."""
    main = graph.data or Data(sweep.span)
    tab = main.sheet if path == main.path else None
    data = Data(sweep.span, missing=main.missing, encoding=main.encoding, sheet=tab, as_in_0_1=main.as_in_0_1)
    sheet = read_sheet(path, wanted_columns(graph, data), data, log)
    named = graph.ancestors(sweep.nodes) if sweep.nodes else graph.nodes
    graph = replace(graph, nodes={name: node for name, node in graph.nodes.items() if name in named})
    table_log = Log()
    known = {name: domain for name, domain in domains.items() if domain.kind != "unknown"}
    # An input that has only been 0 or 1 may be a count, and a row beyond that is an extrapolation.
    known |= {name: NUMBER for name in graph.inputs if known.get(name) == BINARY and not graph.nodes[name].family}
    needed = {name for name in sweep.nodes if not graph.nodes[name].formula}
    table = _with_formulas(read_table(sheet, graph, data, needed, table_log, known), graph, table_log)
    table_log.stop_if_failed()
    log.add(*table_log)
    if not table.values:
        hint = f"its columns are {listed(sheet.header)}"
        raise error("unknown-column", sweep.span, f"{path} has no column for any node", hint, Cell(str(path)))
    return table


def _needed(graph: Graph, columns: set[str]) -> set[str]:
    """The nodes that must have a column: those that are learned, and those that a learned one is computed from."""
    needed = {name for name in graph.learned if not graph.nodes[name].formula}
    needed |= graph.sources(lag.node for lag in graph.lags.values())
    for name, policy in graph.policies.items():
        needed.update(other for other in graph.sources([name, policy.treatment]) if not graph.nodes[other].latent)
    for name, node in reversed(graph.nodes.items()):
        if name in needed and (not node.formula or name not in columns or name in graph.parametric):
            needed.update(node.parents)
    return {name for name in needed if not graph.nodes[name].formula}


def _with_formulas(table: Table, graph: Graph, log: Log) -> Table:
    """The table with a column for each deterministic node whose parents have one."""
    values = dict(table.values)
    for name, node in graph.nodes.items():
        if node.formula and name in graph.parametric:
            values.pop(name, None)
        if not node.formula or node.params or node.policy or not all(parent in values for parent in node.parents):
            continue
        parents = {parent: np.where(censored_in(values, [parent]), np.nan, values[parent]) for parent in node.parents}
        computed = np.broadcast_to(evaluate_on(parents, node.formula), table.counts.shape)
        present = reduce(np.logical_and, [~np.isnan(column) for column in parents.values()], table.counts > 0)
        if (faulty := present & ~np.isfinite(computed)).any():
            message = f"{show(node.formula)} is {computed[faulty][0]} in this row"
            log.error("not-finite", node.formula.span, message, cell=table.cell(int(faulty.argmax())))
        stored = values.get(name, computed)
        if (differs := present & ~np.isnan(stored) & ~np.isclose(stored, computed, rtol=5e-3, atol=1e-9)).any():
            message = f"the column {name} differs from this formula in {differs.sum():,} rows; the formula is used"
            log.warn("formula-differs", node.span, message, cell=table.cell(int(differs.argmax()), name))
        # A column that agrees with its formula can give back a parent's missing cell; one that differs must not.
        fallback = stored if name in values and not differs.any() else np.nan
        values[name] = np.where(np.isfinite(computed), computed, fallback)
    return replace(table, values=values)


def _learns(node: Node, graph: Graph) -> bool:
    return not (node.formula or node.latent) and node.name in graph.learned


def _check_size(graph: Graph, table: Table) -> None:
    """A table that is too short is one error, however many nodes learn from it."""
    if learner := next((node for node in graph.nodes.values() if _learns(node, graph)), None):
        _check_enough(table.name, learner, graph, table, table.counts > 0)


def _check_enough(what: str, node: Node, graph: Graph, table: Table, rows: Flags) -> None:
    needed = max(graph.options.folds, MIN_ROWS)
    count = int(table.counts[rows].sum()) if table.clusters is None else len(np.unique(table.clusters[rows]))
    if count < needed:
        units = "rows" if table.clusters is None else "clusters"
        message = f"{what} has values in {count} {units}, and at least {needed} are needed"
        hint = "if each row stands for many, name the column of counts: data ... weight COLUMN"
        if table.panel is not None:
            hint = "of so few units, make one series: a row for each time, and the controls' outcomes as parents"
        raise error("too-few-rows", node.span, message, hint if rows.all() else None, Cell(table.name))


def _check_learnable(node: Node, graph: Graph, table: Table, domains: dict[str, Domain]) -> None:
    if not _learns(node, graph):
        return
    _check_enough(node.name, node, graph, table, ~np.isnan(table.values[node.name]))
    for parent in node.parents:
        if parent in table.values:
            _check_together(node, parent, graph, table)
        if not node.is_written and graph.nodes[parent].formula and parent in graph.parametric:
            message = f"{parent} depends on a parameter, so it cannot be the parent of a node that is not written out"
            raise error("parameter", node.span, message, f"write every parameter of {node.name} as a formula")
    if graph.options.updated(node.settings).is_table and not node.is_written:
        _check_table(node, domains)
    _check_dense_levels(node, graph, domains)


def _check_together(node: Node, parent: str, graph: Graph, table: Table) -> None:
    """Nothing could tell how a node follows a parent that it is never seen with."""
    present, other = (~np.isnan(table.values[name]) for name in (node.name, parent))
    if not other.all() and (other.any() or not graph.nodes[parent].is_learned):
        _check_enough(f"{node.name}, together with its parent {parent},", node, graph, table, present & other)


def _check_dense_levels(node: Node, graph: Graph, domains: dict[str, Domain]) -> None:
    if node.family == "Ordinal":
        require_few_levels(node, domains[node.name], "an Ordinal node", "leave the family out")
    for parent in node.parents if graph.options.updated(node.settings).is_custom else ():
        use = "the parent of a learner of your own"
        require_few_levels(graph.nodes[parent], domains[parent], use, "leave the conditioner out")


def _check_table(node: Node, domains: dict[str, Domain]) -> None:
    hint = "leave the conditioner out, and one is chosen"
    if dense := [parent for parent in node.parents if not domains[parent].levels]:
        message = f"a table needs parents with few levels, and {dense[0]} has many values"
        raise error("conditioner", node.span, message, hint)
    if prod(max(1, len(domains[name].levels)) for name in (node.name, *node.parents)) > MAX_TABLE_ENTRIES:
        raise error("limit", node.span, f"the table of {node.name} would have over {MAX_TABLE_ENTRIES:,} entries", hint)
