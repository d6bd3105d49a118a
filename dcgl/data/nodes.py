"""A sheet as the values of a model's nodes, under the clauses of its `data` statement."""

from dataclasses import replace

import numpy as np

from dcgl.arrays import Flags, Floats, Indices
from dcgl.data.cells import Cells
from dcgl.data.censoring import check_censoring, check_statuses, with_follow_up
from dcgl.data.column_text import Column
from dcgl.data.level_cells import most_levels
from dcgl.data.periods import check_pairs, period_numbers, read_times
from dcgl.data.piles import piles
from dcgl.data.roles import period_nodes, unit_nodes
from dcgl.data.sheet import Sheet
from dcgl.data.table import FEW_LEVELS, FEW_WHOLE_LEVELS, Table, columns_of
from dcgl.diagnostics import Cell, DcglError, Log, error, listed, nearest
from dcgl.families import FAMILIES
from dcgl.model import terms as t
from dcgl.model.arithmetic import COMPARISONS, decode, encode, evaluate_on
from dcgl.model.censoring import censored_in, hiding, indicator_of
from dcgl.model.coercion import Coercion
from dcgl.model.dates import Date, as_date
from dcgl.model.domains import BINARY, DATE, NUMBER, TEXT, UNKNOWN, Domain, Kind, of_distribution, of_levels
from dcgl.model.graph import Data, Graph, Node
from dcgl.model.printer import nearest_level, show, show_level
from dcgl.model.supports import off_the_bounds, support_of
from dcgl.model.typecheck import Checker

MAX_COUNT = 10**12
MIN_ROWS_PER_DATE = 4
"""On average, for dates to be levels. Set by judgement."""
MAX_DAYS_AS_LEVELS = 366
"""More days are fitted far quicker as random effects, and with less bias. Two months were fitted better as levels."""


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
    weighty = counts * survey > 0
    if not weighty.all():
        cells, counts, survey = replace(cells, rows=cells.rows[weighty]), counts[weighty], survey[weighty]
    if not len(cells.rows):
        filtered = data.where is not None and len(sheet.rows) > 0
        message = f"no row of {sheet.name} passes `where`" if filtered else f"{sheet.name} has no rows"
        raise error("no-rows", data.where.span if data.where else data.span, message, cell=Cell(sheet.name))

    clusters = panel = times = periods = None
    values: dict[str, Floats] = {}
    domains: dict[str, Domain] = {}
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
    for name, node in graph.nodes.items():
        has_columns = all(column in sheet.columns for column in columns_of(node))
        if not (node.latent or node.lag or node.policy) and (name in needed or has_columns):
            with log.catching():
                expected = known.get(name) or of_distribution(node.distribution)
                is_name = name in named and not node.family
                as_read = replace(node, distribution=t.Distribution("Categorical", span=node.span)) if is_name else node
                hiders = [hider for hider in hiding(graph, [name]) if hider in values]
                shown = ~censored_in(values, hiders) if hiders else slice(None)
                columns, domains[name] = _read_columns(
                    replace(cells, rows=cells.rows[shown]), graph, as_read, expected, counts[shown], bool(known)
                )
                for column, read in columns.items():
                    values[column] = np.full(len(cells.rows), np.nan)
                    values[column][shown] = read
    if not known:
        check_statuses(graph, values, domains, log)
    numbers = sheet.rows[cells.rows]
    table = Table(
        sheet.name, values, domains, cells.rows, numbers, counts, survey, clusters, set_in, panel, excluded=excluded
    )
    if times is None:
        return table
    return replace(table, times=times.values, periods=periods, times_are_dates=times.domain.date)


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
        return column.values, _domain(node, column, counts, graph)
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
    if column.domain.date and (column.values % 1 > 0).any():
        return replace(DATE, kind="continuous")
    binary = column.domain == NUMBER and np.isin(column.values[~np.isnan(column.values)], (0, 1)).all()
    return replace(BINARY, closed=False) if binary else column.domain


def _kept(cells: Cells, graph: Graph, where: t.Term) -> Indices:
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


def _domain(node: Node, column: Column, counts: Floats, graph: Graph) -> Domain:
    """What the values say of a node whose declaration leaves its domain open."""
    if column.domain.levels:
        if node.family == "Ordinal" and not column.domain.ordered:
            hint = f"list them from lowest to highest: Ordinal([{listed(map(show_level, column.domain.levels))}])"
            raise error("arguments", node.span, f"the order of the levels of {node.name} is not known", hint)
        return column.domain
    missing = np.isnan(column.values)
    present = ~missing if missing.any() else slice(None)  # a mask copies, and a slice does not
    distinct, tally = _tallied(column.values[present], counts[present])
    if not len(distinct):
        return UNKNOWN
    if column.domain.date:
        children = [child for child in graph.nodes.values() if node.name in child.parents]
        is_automatic = all(graph.options.updated(child.settings).is_automatic for child in children)
        return _of_dates(distinct, tally, is_automatic)
    if node.family in ("Categorical", "Ordinal"):
        return of_levels(tuple(distinct.tolist()), nominal=node.family == "Categorical")
    if np.isin(distinct, (0, 1)).all() and FAMILIES[node.family or "Input"].support != "count":
        return BINARY
    whole = bool((distinct == np.round(distinct)).all())
    few = len(distinct) <= min(FEW_WHOLE_LEVELS if whole else FEW_LEVELS, tally.sum() / 4)
    spike = None if few and len(distinct) <= FEW_LEVELS else _spike(distinct, tally, whole)
    is_censored = node.family in (None, "Input") and not whole and np.isfinite(piles(distinct, tally)).any()
    kind: Kind = "discrete" if whole or few else "mixed" if is_censored or spike is not None else "continuous"
    return Domain(kind, tuple(distinct.tolist()) if few else (), spike=spike)


def _of_dates(distinct: Floats, tally: np.ndarray, is_automatic: bool) -> Domain:
    """Dates that repeat are levels, each with an effect of its own. Others are whole numbers, or continuous times.

    If the children's conditioners are automatic, whole numbers get random effects, which serve many days better.
    """
    whole = bool((distinct == np.round(distinct)).all())
    repeats = len(distinct) <= most_levels(tally.sum(), MIN_ROWS_PER_DATE)
    days = tuple(map(Date, distinct)) if whole or repeats else ()
    if repeats and not (whole and is_automatic and len(days) > MAX_DAYS_AS_LEVELS):
        return replace(of_levels(days, nominal=True), days=days)
    return Domain("discrete" if whole else "continuous", date=True, days=days)


def _tallied(values: Floats, counts: Floats) -> tuple[Floats, np.ndarray]:
    if (counts == 1).all():  # sorting the values is several times quicker than sorting their places
        return np.unique(values, return_counts=True)
    distinct, index = np.unique(values, return_inverse=True)
    return distinct, np.bincount(index, counts)


def _spike(distinct: Floats, tally: np.ndarray, whole: bool) -> float | None:
    """A common value that is far more common than the next few; or, among counts, a common zero."""
    common = max(10, 0.05 * tally.sum())
    if tally.max() >= max(common, 3 * np.sort(tally)[-5:][0]):
        return float(distinct[tally.argmax()])
    return 0.0 if whole and distinct[0] == 0 and tally[0] >= common else None
