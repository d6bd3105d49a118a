"""A sheet as the values of a model's nodes, under the clauses of its `data` statement."""

from dataclasses import replace

import numpy as np

from dcgl.arrays import Flags, Floats, Indices
from dcgl.data.cells import Cells
from dcgl.data.censoring import check_censoring, check_statuses, with_follow_up
from dcgl.data.column_text import Column
from dcgl.data.inferred_domains import inferred_domain
from dcgl.data.periods import check_pairs, period_numbers, read_times
from dcgl.data.roles import period_nodes, unit_nodes
from dcgl.data.sheet import Sheet
from dcgl.data.table import Table, columns_of
from dcgl.diagnostics import Cell, DcglError, Log, error, listed, nearest
from dcgl.families import FAMILIES
from dcgl.model import terms as t
from dcgl.model.arithmetic import COMPARISONS, decode, encode, evaluate_on
from dcgl.model.censoring import censored_in, hiding, indicator_of
from dcgl.model.coercion import Coercion
from dcgl.model.dates import Date, as_date
from dcgl.model.domains import BINARY, DATE, NUMBER, TEXT, UNKNOWN, Domain, of_distribution, of_levels
from dcgl.model.graph import Data, Graph, Node
from dcgl.model.printer import nearest_level, show, show_level
from dcgl.model.supports import off_the_bounds, support_of
from dcgl.model.typecheck import Checker

MAX_COUNT = 10**12
"""The greatest weight of a row. Sums of thousands of such counts are still exact in double precision."""


def read_table(sheet: Sheet, graph: Graph, data: Data, needed: set[str], log: Log, known: dict[str, Domain]) -> Table:
    """The nodes' values. Those `needed` must have a column. `known` holds domains that another table has fixed."""
    cells = Cells(sheet, np.arange(len(sheet.rows)), data.missing, log, data.as_in_0_1)
    if data.where and len(cells.rows):
        cells = replace(cells, rows=_kept(cells, graph, data.where))
    excluded = len(sheet.rows) - len(cells.rows)
    counts, survey = np.ones((2, len(cells.rows)))
    with log.catching():
        counts = _weights(cells, data.weight, whole=True) if data.weight else counts
    with log.catching():
        survey = _weights(cells, data.survey, whole=False) if data.survey else survey
    has_weight = counts * survey > 0
    if not has_weight.all():
        cells, counts, survey = replace(cells, rows=cells.rows[has_weight]), counts[has_weight], survey[has_weight]
    if not len(cells.rows):
        filtered = data.where is not None and len(sheet.rows) > 0
        message = f"no row of {sheet.name} passes `where`" if filtered else f"{sheet.name} has no rows"
        raise error("no-rows", data.where.span if data.where else data.span, message, cell=Cell(sheet.name))

    clusters = panel = times = periods = None
    with log.catching():
        panel = _names(cells, data.panel, "panel", "unit") if data.panel else None
    with log.catching():
        clusters = _names(cells, data.cluster, "cluster", "cluster") if data.cluster else panel
    with log.catching():
        times = read_times(cells, data.time) if data.time else None
        periods = period_numbers(times.values, times.domain.date) if times else None
        if data.panel and panel is not None and times and periods is not None:
            check_pairs(cells, data.panel, panel, times, periods)
    set_in = {}
    with log.catching():
        set_in = _experiments(cells, graph, data.regime) if data.regime else {}
    # Dates that repeat have effects of their own already.
    named = unit_nodes(graph) | (set() if times and times.domain.date else period_nodes(graph))
    values, domains = _read_nodes(cells, graph, counts, needed, known, named)
    if not known:
        check_statuses(graph, values, domains, log)
    numbers = sheet.rows[cells.rows]
    table = Table(
        sheet.name, values, domains, cells.rows, numbers, counts, survey, clusters, set_in, panel, excluded=excluded
    )
    if times is None:
        return table
    return replace(table, times=times.values, periods=periods, times_are_dates=times.domain.date)


def _read_nodes(
    cells: Cells, graph: Graph, counts: Floats, needed: set[str], known: dict[str, Domain], named: set[str]
) -> tuple[dict[str, Floats], dict[str, Domain]]:
    """Each node's values and domain. Those `named` are categorical unless they declare a family. Faults are logged."""
    values: dict[str, Floats] = {}
    domains: dict[str, Domain] = {}
    for name, node in graph.nodes.items():
        has_columns = all(column in cells.sheet.columns for column in columns_of(node))
        if not (node.latent or node.lag or node.policy) and (name in needed or has_columns):
            with cells.log.catching():
                expected = known.get(name) or of_distribution(node.distribution)
                is_name = name in named and not node.family
                as_read = replace(node, distribution=t.Distribution("Categorical", span=node.span)) if is_name else node
                hiders = [hider for hider in hiding(graph, [name]) if hider in values]
                shown = ~censored_in(values, hiders) if hiders else slice(None)
                columns, domains[name] = _read_columns(
                    replace(cells, rows=cells.rows[shown]), graph, as_read, expected, counts[shown], bool(known)
                )
                for column, read in columns.items():
                    if hiders:
                        values[column] = np.full(len(cells.rows), np.nan)
                        values[column][shown] = read
                    else:
                        values[column] = np.require(read, np.float64, ["C", "W"])
    return values, domains


def _read_columns(
    cells: Cells, graph: Graph, node: Node, expected: Domain, counts: Floats, is_other: bool
) -> tuple[dict[str, Floats], Domain]:
    """A node's values, with its indicator if it is censored. Another table than the model's may do without that."""
    values, domain = _read_node(cells, graph, node, expected, counts)
    if not node.censored or (is_other and cells.sheet.columns.keys().isdisjoint(t.names_in(node.censored))):
        return {node.name: values}, domain
    indicator, of_condition, _ = _computed(cells, graph, node.censored)
    if not of_condition.may_be_event:
        hint = f"compare it with something: {show(node.censored)} = 0"
        raise error("type", node.censored.span, "`censored` needs a condition", hint)
    check_censoring(cells, node, values, domain, indicator)
    if not (is_other or node.is_written) and not (indicator == 0)[~np.isnan(values)].any():
        message = f"{node.name} is censored in every row, so the data shows none of its values"
        raise error("censored", node.censored.span, message, "the condition must hold where no event was seen")
    domain = domain if is_other else with_follow_up(domain, values, indicator == 1, counts)
    return {node.name: values, indicator_of(node.name): indicator}, domain


def _read_node(cells: Cells, graph: Graph, node: Node, expected: Domain, counts: Floats) -> tuple[Floats, Domain]:
    column = _node_column(cells, graph, node, expected)
    _check_support(cells, node, column, expected)
    if expected.kind == "unknown" or (node.family and FAMILIES[node.family].support == "count"):
        return column.values, inferred_domain(node, column, counts, graph)
    return off_the_bounds(column.values, support_of(node.distribution) if node.distribution else []), expected


def _node_column(cells: Cells, graph: Graph, node: Node, expected: Domain) -> Column:
    categorical, codes = node.family in ("Categorical", "Ordinal"), node.family == "Ordinal"
    match node.source:
        case None:
            return cells.read(node.name, node.span, expected, categorical, codes)
        case t.Var(name):
            return cells.read(name, node.source.span, expected, categorical, codes)
    values, domain, present = _computed(cells, graph, node.source)
    if (faulty := present & ~np.isfinite(values)).any():
        message = f"{show(node.source)} is {values[faulty][0]} in this row"
        hint = "change the expression so that it holds there, or leave such rows out with `where`"
        raise cells.fault("not-finite", node.source.span, int(faulty.argmax()), columns_of(node)[0], message, hint)
    levels = tuple(sorted(str(level) for level in domain.levels if domain.kind == "text" and encode(level) in values))
    if levels and expected.kind not in ("text", "unknown"):
        raise error("type", node.source.span, f"{node.name} must be a number, and this gives text")
    typed = of_levels(levels) if levels else DATE if domain.date else NUMBER
    return Column(np.where(np.isfinite(values), values, np.nan), typed)


def _computed(cells: Cells, graph: Graph, term: t.Term) -> tuple[Floats, Domain, Flags]:
    """An expression over columns: its values, its domain, and the rows in which no cell that it reads is missing."""
    spans = {part.name: part.span for part in t.walk(term) if isinstance(part, t.Var)}
    expected = _expected_by(term)
    columns = {name: cells.read(name, span, expected.get(name, UNKNOWN), codes=True) for name, span in spans.items()}
    domains = {name: _plain(column) for name, column in columns.items()}
    term = Coercion(Checker(graph, domains, Log())).term(term)
    checking = Log()
    domain = Checker(graph, domains, checking).domain(term)
    # Another table may well lack a level that the expression names.
    cells.log.add(*(replace(fault, severity="warning") for fault in checking if fault.code == "unknown-level"))
    if faults := [fault for fault in checking if fault.code != "unknown-level"]:
        raise DcglError(*faults)
    if any(isinstance(part, t.Invalid) for part in t.walk(term)):
        raise DcglError
    values = evaluate_on({name: column.values for name, column in columns.items()}, term)
    present = np.ones(len(cells.rows), dtype=bool)
    for column in columns.values():
        present &= ~np.isnan(column.values)
    return np.broadcast_to(values, present.shape), domain, present


def _expected_by(term: t.Term) -> dict[str, Domain]:
    """A column that is multiplied is numbers. One that is compared with text is text, or dates if that spells one."""
    expected: dict[str, Domain] = {}
    for operation in (part for part in t.walk(term) if isinstance(part, t.Op)):
        names = [arg.name for arg in operation.args if isinstance(arg, t.Var)]
        texts = [arg.value for arg in operation.args if isinstance(arg, t.Const) and isinstance(arg.value, str)]
        if texts and operation.name in (*COMPARISONS, "in"):
            may_be_dates = operation.name not in ("eq", "ne", "in") or None not in map(as_date, texts)
            expected |= dict.fromkeys(names, replace(TEXT, date=may_be_dates))
        elif operation.name in ("mul", "div"):
            expected = dict.fromkeys(names, NUMBER) | expected
    return expected


def _plain(column: Column) -> Domain:
    """The domain that a column has within an expression."""
    if column.domain.date and (column.values % 1 > 0).any():
        return replace(DATE, kind="continuous")
    binary = column.domain == NUMBER and np.isin(column.values[~np.isnan(column.values)], (0, 1)).all()
    return replace(BINARY, closed=False) if binary else column.domain


def _kept(cells: Cells, graph: Graph, where: t.Term) -> Indices:
    """The sheet's rows in which `where` holds."""
    values, domain, _ = _computed(cells, graph, where)
    if not domain.may_be_event:
        raise error("type", where.span, "`where` needs a condition", f"compare it with something: {show(where)} > 0")
    if (unknown := np.isnan(values)).any():
        message = f"`where` cannot be decided in {unknown.sum():,} rows with a missing cell, which are left out"
        cells.log.warn("undecided-rows", where.span, message, cell=cells.sheet.cell(int(unknown.argmax()), None))
    return cells.rows[values == 1]


def _weights(cells: Cells, column: t.Var, whole: bool) -> Floats:
    values = cells.read(column.name, column.span, NUMBER).values
    valid = (values >= 0) & (values <= MAX_COUNT) & ((values == np.round(values)) | (not whole))
    if not valid.all():
        row = int(valid.argmin())
        shown = "missing" if np.isnan(values[row]) else show_level(values[row])
        rule = "a count of rows must be a whole number" if whole else "a sampling weight must be a number"
        hint = f"for sampling weights, write: survey {show(column)}" if whole and 0 < values[row] < MAX_COUNT else None
        raise cells.fault("weight", column.span, row, column.name, f"{rule} from 0 to 10^12; this one is {shown}", hint)
    return values


def _names(cells: Cells, column: t.Var, clause: str, noun: str) -> Floats:
    """The encoded names of the clusters or of the units, of which there may be any number."""
    values = replace(cells, log=Log()).read(column.name, column.span, TEXT).values
    values = np.where(values == encode(""), np.nan, values)
    if (absent := np.isnan(values)).any():
        raise cells.fault(clause, column.span, int(absent.argmax()), column.name, f"this row has no {noun}")
    return values


def _experiments(cells: Cells, graph: Graph, column: t.Var) -> dict[str, Flags]:
    """For each node that the `regime` column names, the rows in which an experiment sets it."""
    typed = replace(cells, log=Log()).read(column.name, column.span, TEXT)
    settable = [name for name, node in graph.nodes.items() if not (node.latent or node.formula)]
    set_in: dict[str, Flags] = {}
    for text in map(str, typed.domain.levels):
        rows = typed.values == encode(text)
        for name in [text] if text in settable else text.split():
            if name not in settable:
                message = f'a regime names the nodes that were set, and "{name}" is not a node that can be'
                hint = nearest(name, settable) or "leave the cell empty in a row that was only observed"
                raise cells.fault("regime", column.span, int(rows.argmax()), column.name, message, hint)
            set_in[name] = set_in.get(name, rows) | rows
    return set_in


def _check_support(cells: Cells, node: Node, column: Column, expected: Domain) -> None:
    values, hint = column.values, None
    if expected.closed:
        valid = np.isin(values, [encode(level) for level in expected.levels])
        rule = "0 or 1" if expected == BINARY else f"one of {listed(map(show_level, expected.levels))}"
    elif node.distribution:
        support = support_of(node.distribution)
        valid = np.any([piece.holds(values) for piece in support], axis=0)
        rule = f"{', or '.join(dict.fromkeys(map(str, support)))} under {show(replace(node.distribution, written=()))}"
        hint = "leave the family out, or if this value marks a missing cell, list it after `missing`"
    else:
        return
    if (faulty := ~valid & ~np.isnan(values)).any():
        row = int(faulty.argmax())
        value = Date(values[row]) if expected.date else decode(values[row : row + 1])[0]
        hint = hint or nearest_level(value, expected.levels)
        message = f"{node.name} must be {rule}, and here it is {show_level(value)}"
        raise cells.fault("outside-support", node.span, row, next(iter(columns_of(node)), None), message, hint)
