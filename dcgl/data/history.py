"""A long table as each unit's history: its lags as columns, and its rows up to the first event."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations

from dcgl.arrays import Flags, Floats, Indices, np
from dcgl.data.roles import panel_nodes
from dcgl.data.table import MIN_ROWS, Table, ranks
from dcgl.diagnostics import Log, Span, error
from dcgl.model import terms as t
from dcgl.model.arithmetic import evaluate_on
from dcgl.model.dates import Date
from dcgl.model.domains import CONTINUOUS, NUMBER, Domain
from dcgl.model.graph import Graph, closure
from dcgl.model.printer import show_level
from dcgl.model.timeline import Timeline
from dcgl.model.typecheck import node_domains

MAX_CELLS = 50_000_000
"""Units times periods. It bounds the memory of one column laid out by period, at 400 MB."""


@dataclass(frozen=True)
class Histories:
    """The rows of a table that has a time, by unit and period."""

    table: Table

    @cached_property
    def unit(self) -> Indices:
        """[rows], numbered from 0."""
        panel = self.table.panel
        return np.zeros_like(self.period) if panel is None else np.unique(panel, return_inverse=True)[1]

    @property
    def period(self) -> Indices:
        assert self.table.periods is not None
        return self.table.periods

    @property
    def shape(self) -> tuple[int, int]:
        return int(self.unit.max()) + 1, int(self.period.max()) + 1

    @cached_property
    def row(self) -> Indices:
        """[units, periods]: the index of each row, and -1 where there is none."""
        row = np.full(self.shape, -1)
        row[self.unit, self.period] = np.arange(len(self.unit))
        return row

    def wide(self, column: Floats) -> Floats:
        """[units, periods]: a value for each row, and NaN where there is none."""
        return np.where(self.row >= 0, column[self.row], np.nan)

    def earlier(self, column: Floats, periods: int, rows: Indices | slice = slice(None)) -> Floats:
        """For each of the rows, its unit's value so many periods before; NaN if it has no row then."""
        then = self.period[rows] - periods
        source = np.where(then >= 0, self.row[self.unit[rows], then.clip(0)], -1)
        return np.where(source >= 0, column[source], np.nan)


def with_history(graph: Graph, table: Table, log: Log) -> tuple[Graph, Table]:
    """The graph with its timeline, and the table with a column for each lag and no cell that follows an event."""
    assert graph.data and graph.data.time
    span = graph.data.time.span
    _check_layout(Histories(table), span)
    table = _until_events(graph, Histories(table), log)
    histories, earlier_events = Histories(table), earlier_events_of(graph, table.values)
    values, at_risk = dict(table.values), {}
    for name in table.values:
        at_risk[name] = ~_has_event(table, earlier_events.get(name, ()))
        values[name] = np.where(at_risk[name], values[name], np.nan)

    constant = _constant(graph, histories, values)
    for name in constant & values.keys():
        values[name] = np.fmax.reduce(histories.wide(values[name]), axis=1)[histories.unit]
    _check_causes_of_events(graph, replace(table, values=values))
    random = [name for name in values if not graph.nodes[name].formula]
    is_recorded = {name: np.bincount(histories.period, ~np.isnan(values[name])) > 0 for name in random}
    is_due = {name: at_risk[name] & is_recorded[name][histories.period] for name in random}
    missing = {name: int((np.isnan(values[name]) & is_due[name]).sum()) for name in random}
    unrecorded = {name: tuple(np.flatnonzero(~is_recorded[name]).tolist()) for name in random}

    values |= _formulas_of_lags(graph, histories, values)
    values |= {name: histories.earlier(values[lag.node], lag.periods) for name, lag in graph.lags.items()}
    table = replace(table, values=values, domains=table.domains | _domains_of_lags(graph, table.domains, values))
    timeline = replace(
        _timeline(histories, _has_event(table, graph.events), span, log),
        constant=constant,
        earlier_events=earlier_events,
        missing={name: count for name, count in missing.items() if count},
        unrecorded={name: periods for name, periods in unrecorded.items() if periods},
    )
    return replace(graph, timeline=timeline), table


def lag_in_column(name: str, among: Iterable[str], table: Table | None) -> str | None:
    """Which of these nodes a column holds the last period's value of, as when a lag has been added to the table."""
    if table is None or table.panel is None or table.periods is None or name not in table.values:
        return None
    keys = ranks(table.panel) * (table.periods.max() + 2) + table.periods
    order = np.argsort(keys, kind="stable")
    steps = np.flatnonzero(np.diff(keys[order]) == 1)
    later, earlier, column = order[steps + 1], order[steps], table.values[name]
    for other in (other for other in among if other != name and other in table.values):
        is_known = ~np.isnan(column[later] + table.values[other][earlier])
        copies, sources = column[later[is_known]], table.values[other][earlier[is_known]]
        if (copies != table.values[other][later[is_known]]).sum() >= MIN_ROWS and np.allclose(copies, sources, 1e-6, 0):
            return other
    return None


def starts_apart(name: str, graph: Graph, timeline: Timeline) -> bool:
    """Whether a node's first period has a mechanism of its own, even if it reads no lag. A baseline often differs:
    nobody is treated yet, or nobody has died. What is written holds throughout, and a fixed effect needs every row."""
    node = graph.nodes[name]
    is_free = not (node.is_input or node.formula or node.written or name in timeline.constant or timeline.is_series)
    return is_free and len(timeline.times) > 1 and panel_nodes(graph).isdisjoint(node.parents)


def without_first_period(table: Table, graph: Graph) -> Table:
    """The table for fitting shared mechanisms. Rows that do not follow them are left out, as if they had been set."""
    assert graph.timeline is not None and table.periods is not None
    names = [name for name in graph.nodes if name in table.values and starts_apart(name, graph, graph.timeline)]
    return replace(table, set_in=dict.fromkeys(names, table.periods == 0))


def earlier_events_of(graph: Graph, values: dict[str, Floats]) -> dict[str, tuple[str, ...]]:
    """For each node that has any, the events that come before it within a period.

    Those are its ancestors. Two events that no arrow orders, and that never happen in one row, are put in order too:
    the one whose cell may be empty when the other happens comes later.
    """
    parents = {name: list(node.parents) for name, node in graph.nodes.items()}
    for pair in combinations([name for name in graph.events if name in values], 2):
        first, second = sorted(pair, key=lambda name: np.isnan(values[name][values[_other(pair, name)] == 1]).any())
        is_ordered = any(_other(pair, name) in closure([name], parents.__getitem__) for name in pair)
        if not (is_ordered or ((values[first] == 1) & (values[second] == 1)).any()):
            parents[second].append(first)
    ancestors = {name: closure(parents[name], parents.__getitem__) for name in graph.nodes}
    earlier = {name: graph.ordered(ancestors[name].intersection(graph.events)) for name in graph.nodes}
    return {name: events for name, events in earlier.items() if events}


def _other(pair: tuple[str, str], name: str) -> str:
    return pair[0] if name == pair[1] else pair[1]


def _has_event(table: Table, events: tuple[str, ...]) -> Flags:
    """[rows]: whether any of these events happens."""
    happens = [table.values[name] == 1 for name in events if name in table.values]
    return np.any([np.zeros(len(table.counts), dtype=bool), *happens], axis=0)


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


def _until_events(graph: Graph, histories: Histories, log: Log) -> Table:
    """The table without the rows that follow a unit's first event. In those, the event must not be 0 again."""
    table, is_late = histories.table, np.zeros(len(histories.unit), dtype=bool)
    for name in (name for name in graph.events if name in table.values):
        if not (table.values[name] == 0).any() and (is_empty := np.isnan(table.values[name])).any():
            message = f"{name} is an Event, and no cell of it is 0, so no row shows that it did not happen"
            hint = "an empty cell is unknown; if it means that nothing happened, put 0 there"
            raise error("event", graph.nodes[name].span, message, hint, table.cell(int(is_empty.argmax()), name))
        has_happened = histories.wide(table.values[name]) == 1
        is_after = (has_happened.cumsum(1) > has_happened)[histories.unit, histories.period]
        if (returns := is_after & (table.values[name] == 0)).any():
            message = f"{name} is an Event, which stays 1 once it happens, and here it is 0 again"
            hint = "if it can happen more than once, leave the family out"
            raise error("event", graph.nodes[name].span, message, hint, table.cell(int(returns.argmax()), name))
        is_late |= is_after
    if is_late.any():
        message = f"an event ends a unit's rows, so {is_late.sum():,} later rows are left out"
        log.warn("after-event", graph.nodes[graph.events[0]].span, message, cell=table.cell(int(is_late.argmax())))
    return table.take(np.flatnonzero(~is_late))


def _check_causes_of_events(graph: Graph, table: Table) -> None:
    """An event's parent is not empty wherever the event happens, or no complete row would show it happen."""
    for name in (name for name in graph.events if name in table.values):
        happens = table.values[name] == 1
        for parent in (parent for parent in graph.nodes[name].parents if parent in table.values):
            if happens.any() and np.isnan(table.values[parent][happens]).all():
                message = f"{parent} is empty wherever {name} is 1, so no row shows how it bears on {name}"
                hint = f"if {name} comes first in a period, make it a parent of {parent}, and give it lag({parent})"
                raise error("event", graph.nodes[name].span, message, hint, table.cell(int(happens.argmax()), parent))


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
