"""A long table as each unit's history, and the nodes whose first period stands apart."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from dcgl.arrays import Floats, Indices, np
from dcgl.data.roles import panel_nodes
from dcgl.data.table import MIN_ROWS, Table, ranks
from dcgl.model.graph import Graph
from dcgl.model.timeline import Timeline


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
