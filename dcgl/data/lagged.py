"""Prepares a long table for a model with lags or events: a column for each lag, and the graph's timeline."""

from dataclasses import replace

from dcgl.arrays import Flags, Floats, np
from dcgl.data.events import any_event, check_causes_of_events, earlier_events_of, until_events
from dcgl.data.history import Histories
from dcgl.data.table import MIN_ROWS, Table
from dcgl.diagnostics import Log, Span, error
from dcgl.model import terms as t
from dcgl.model.arithmetic import evaluate_on
from dcgl.model.dates import Date
from dcgl.model.domains import CONTINUOUS, NUMBER, Domain
from dcgl.model.graph import Graph
from dcgl.model.printer import show_level
from dcgl.model.timeline import Timeline
from dcgl.model.typecheck import node_domains

MAX_CELLS = 50_000_000
"""Units times periods. It bounds the memory of one column laid out by period, at 400 MB."""


def with_history(graph: Graph, table: Table, log: Log) -> tuple[Graph, Table]:
    """The graph with its timeline, and the table with a column for each lag and no cell that follows an event."""
    assert graph.data and graph.data.time
    span = graph.data.time.span
    _check_layout(Histories(table), span)
    table = until_events(graph, Histories(table), log)
    histories, earlier_events = Histories(table), earlier_events_of(graph, table.values)
    values, at_risk = dict(table.values), {}
    for name in table.values:
        at_risk[name] = ~any_event(table, earlier_events.get(name, ()))
        values[name] = np.where(at_risk[name], values[name], np.nan)

    constant = _constant(graph, histories, values)
    for name in constant & values.keys():
        values[name] = np.fmax.reduce(histories.wide(values[name]), axis=1)[histories.unit]
    check_causes_of_events(graph, replace(table, values=values))
    random = [name for name in values if not graph.nodes[name].formula]
    is_recorded = {name: np.bincount(histories.period, ~np.isnan(values[name])) > 0 for name in random}
    is_due = {name: at_risk[name] & is_recorded[name][histories.period] for name in random}
    missing = {name: int((np.isnan(values[name]) & is_due[name]).sum()) for name in random}
    unrecorded = {name: tuple(np.flatnonzero(~is_recorded[name]).tolist()) for name in random}

    values |= _formulas_of_lags(graph, histories, values)
    values |= {name: histories.earlier(values[lag.node], lag.periods) for name, lag in graph.lags.items()}
    table = replace(table, values=values, domains=table.domains | _domains_of_lags(graph, table.domains, values))
    timeline = replace(
        _timeline(histories, any_event(table, graph.events), span, log),
        constant=constant,
        earlier_events=earlier_events,
        missing={name: count for name, count in missing.items() if count},
        unrecorded={name: periods for name, periods in unrecorded.items() if periods},
    )
    return replace(graph, timeline=timeline), table


def _show_time(table: Table, time: float) -> str:
    return show_level(Date(time) if table.times_are_dates else time)


def _check_layout(histories: Histories, span: Span) -> None:
    """Each unit has at most one row in a period, a panel has some in every period, and rows mostly follow on."""
    table, (units, periods) = histories.table, histories.shape
    assert table.times is not None
    if units * periods > MAX_CELLS:
        raise error(
            "limit", span, f"{units:,} units over {periods:,} periods are over the limit of {MAX_CELLS:,} pairs"
        )
    kept = histories.row[histories.unit, histories.period]
    if len(repeated := np.flatnonzero(kept != np.arange(len(kept)))):
        row, time = int(repeated[0]), _show_time(table, table.times[repeated[0]])
        message = f"rows {table.numbers[row]} and {table.numbers[kept[row]]} are both at time {time}"
        hint = "a lag needs to know whose row it is: add `panel COLUMN`"
        raise error("repeated-row", span, message, hint, table.cell(row))
    if units > 1 and len(empty := np.flatnonzero((histories.row < 0).all(0))):
        before, after = (table.times[side] for side in (histories.period < empty[0], histories.period > empty[0]))
        ends = f"{_show_time(table, before.max())} and {_show_time(table, after.min())}"
        message = f"there is a gap in time: no unit has a row between {ends}, which are further apart than other times"
        hint = "if a lag is the visit before, however long ago, number the visits 0, 1, 2 … and make that the `time`"
        raise error("gap", span, message, hint)
    unit, period = (histories.row >= 0).nonzero()
    steps = np.diff(period)[np.diff(unit) == 0]
    if len(steps) and (usual := np.bincount(steps).argmax()) > 1:
        message = f"the units have times of their own: a unit's next row is mostly {usual} of the table's times later"
        raise error("gap", span, message, "round the times to periods, or number each unit's visits 0, 1, 2 …")


def _constant(graph: Graph, histories: Histories, values: dict[str, Floats]) -> frozenset[str]:
    """The nodes that are drawn once: those that never change within a unit. That leaves out events, nodes that read a
    lag, and outcomes of what changes that are first recorded after the first period."""
    constant: set[str] = set()
    for name, node in graph.nodes.items():
        varying = [parent for parent in node.parents if parent not in constant]
        if node.lag or node.is_event or not graph.lags.keys().isdisjoint(varying):
            continue
        if node.formula or name not in values:
            if not varying and (node.formula or node.latent):
                constant.add(name)
            continue
        wide = histories.wide(values[name])
        changes = (np.fmin.reduce(wide, axis=1) < np.fmax.reduce(wide, axis=1)).any()
        is_final = bool(varying) and np.isnan(wide[:, 0]).all()
        if not (changes or is_final):
            constant.add(name)
    return frozenset(constant)


def _formulas_of_lags(graph: Graph, histories: Histories, values: dict[str, Floats]) -> dict[str, Floats]:
    """The columns of the deterministic nodes that have a lag or read one. Before the first period a lag is 0."""
    lagged = {lag.node for lag in graph.lags.values()}
    columns, formulas = dict(values), dict[str, t.Term]()
    for name in graph.ordered(graph.ancestors(lagged | graph.descendants(graph.lags))):
        node = graph.nodes[name]
        if node.lag or (node.formula and not node.params and columns.keys() >= set(node.parents)):
            columns[name] = np.full(len(histories.unit), np.nan)
            if node.formula:
                formulas[name] = node.formula
    if lacking := sorted(lagged - columns.keys()):
        message = f"{lacking[0]} has no value in the table, so no row shows its lag"
        raise error("lag", graph.nodes[lacking[0]].span, message, "a formula that has a lag cannot read a `param`")
    for period, rows in enumerate(histories.row.T if formulas else ()):
        rows = rows[rows >= 0]
        here = {name: column[rows] for name, column in columns.items()}
        for name, lag in graph.lags.items():
            here[name] = (
                histories.earlier(columns[lag.node], lag.periods, rows) if period >= lag.periods else 0.0 * rows
            )
        for name, formula in formulas.items():
            columns[name][rows] = evaluate_on(here, formula)
            here[name] = columns[name][rows]
    return {name: np.where(np.isfinite(columns[name]), columns[name], np.nan) for name in formulas}


def _domains_of_lags(graph: Graph, columns: dict[str, Domain], values: dict[str, Floats]) -> dict[str, Domain]:
    """A lag has the domain of its node. That of a formula of its own lag, such as a running total, is any number."""
    known = node_domains(graph, columns, Log())
    domains = {}
    for name, lag in graph.lags.items():
        numbers = CONTINUOUS if (values[lag.node] % 1 > 0).any() else NUMBER
        domains[name] = numbers if known[lag.node].kind == "unknown" else known[lag.node]
    return domains


def _timeline(histories: Histories, has_event: Flags, span: Span, log: Log) -> Timeline:
    """The times, and how many units start late, stop early or skip a period."""
    table, is_present = histories.table, histories.row >= 0
    assert table.times is not None
    (units, size), (periods, rows) = histories.shape, np.unique(histories.period, return_index=True)
    times = np.interp(np.arange(size), periods, table.times[rows])
    first, last = is_present.argmax(1), size - 1 - is_present[:, ::-1].argmax(1)
    is_censored = (last < size - 1) & ~has_event[histories.row[np.arange(units), last]]
    late, start = int((first > 0).sum()), _show_time(table, times[0])
    if units > 1 and units - late < MIN_ROWS:
        message = f"{units - late} units have a row at time {start}, where all histories start; {MIN_ROWS} are needed"
        raise error("too-few-rows", span, message, "count the time from each unit's entry, or start later with `where`")
    if late:
        message = (
            f"{late:,} units enter after time {start}: they inform the mechanisms, and answers are about the others"
        )
        log.warn("late-entry", span, message, "for answers about them all, count the time from each unit's entry")
    if not table.times_are_dates and size > 2 and np.diff(times).max() > 1.5 * np.diff(times).min():
        log.warn("uneven-times", span, "the times are unevenly spaced; a lag is the time before, however long ago")
    gaps = int((last - first + 1 - is_present.sum(1)).sum())
    timeline = Timeline(tuple(times.tolist()), frozenset(), table.times_are_dates, is_series=units == 1)
    return replace(timeline, censored=int(is_censored.sum()), late=late, gaps=gaps)
