"""Events in a unit's history: their order within a period, and the rows that they end."""

from itertools import combinations

from dcgl.arrays import Flags, Floats, np
from dcgl.data.history import Histories
from dcgl.data.table import Table
from dcgl.diagnostics import Log, error
from dcgl.model.graph import Graph, closure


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


def any_event(table: Table, events: tuple[str, ...]) -> Flags:
    """[rows]: whether any of these events happens."""
    happens = [table.values[name] == 1 for name in events if name in table.values]
    return np.any([np.zeros(len(table.counts), dtype=bool), *happens], axis=0)


def until_events(graph: Graph, histories: Histories, log: Log) -> Table:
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


def check_causes_of_events(graph: Graph, table: Table) -> None:
    """An event's parent is not empty wherever the event happens, or no complete row would show it happen."""
    for name in (name for name in graph.events if name in table.values):
        happens = table.values[name] == 1
        for parent in (parent for parent in graph.nodes[name].parents if parent in table.values):
            if happens.any() and np.isnan(table.values[parent][happens]).all():
                message = f"{parent} is empty wherever {name} is 1, so no row shows how it bears on {name}"
                hint = f"if {name} comes first in a period, make it a parent of {parent}, and give it lag({parent})"
                raise error("event", graph.nodes[name].span, message, hint, table.cell(int(happens.argmax()), parent))
