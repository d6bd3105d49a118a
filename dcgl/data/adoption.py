"""When each unit first had a treatment that, once on, stays on."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dcgl.arrays import Flags, Floats, Indices
from dcgl.data.roles import group_nodes
from dcgl.data.table import Table, ranks
from dcgl.diagnostics import Span, error
from dcgl.model import terms as t
from dcgl.model.arithmetic import evaluate_on
from dcgl.model.graph import Graph


@dataclass(frozen=True, eq=False)
class Adoption:
    """The table's rows in order of unit and time. Arrays are [rows] in that order unless stated."""

    order: Indices
    """Each row's index in the table."""
    unit: Indices
    """Numbered from 0."""
    period: Indices
    start: Floats
    """[units]: the period of the first treated row, or infinity."""
    last_untreated: Floats
    """[units]: the period of the last untreated row, or minus infinity."""

    @classmethod
    def of(cls, table: Table, graph: Graph, treated: t.Term, span: Span) -> "Adoption":
        """`treated` is an event about one node. It is an error if that ever stops holding in a unit."""
        assert table.periods is not None
        (name,) = t.names_in(treated)
        unit = ranks(_units(table, graph, name))
        order = np.argsort(unit * (table.periods.max() + 1) + table.periods, kind="stable")
        unit, period, state = unit[order], table.periods[order], evaluate_on(table.values, treated)[order]
        firsts = np.flatnonzero(np.diff(unit, prepend=-1))
        start = np.minimum.reduceat(np.where(state == 1, period, np.inf), firsts)
        last_untreated = np.maximum.reduceat(np.where(state == 0, period, -np.inf), firsts)
        if (is_off := (state == 0) & (period >= start[unit])).any():
            off = int(is_off.argmax())
            on = int(((unit == unit[off]) & (state == 1)).argmax())
            rows = table.numbers[order[[on, off]]]
            message = f"{name} switches off: a unit is treated in row {rows[0]}, and no longer in row {rows[1]}"
            hint = f"let {name} stay 1 from a unit's first treatment on, or leave its later rows out with `where`"
            raise error("switches-off", span, message, hint, table.cell(order[off]))
        return cls(order, unit, period, start, last_untreated)

    def filled(self, values: Floats) -> Floats:
        """A column with each unit's one value in all its rows; or as it is, if any unit has two."""
        if not np.isnan(values).any():
            return values
        firsts = np.flatnonzero(np.diff(self.unit, prepend=-1))
        least, greatest = np.fmin.reduceat(values, firsts), np.fmax.reduceat(values, firsts)
        return values if (least < greatest).any() else least[self.unit]

    def is_decided_by(self, values: Floats) -> bool:
        """Whether all the rows that share a value are of units with one start. Only units seen untreated count."""
        rows = np.flatnonzero(np.isfinite(self.last_untreated)[self.unit] & ~np.isnan(values))
        return len(np.unique(values[rows])) > 1 and _is_constant_within(values[rows], self.start[self.unit[rows]])

    def cells(self, rows: Indices) -> Indices:
        """For rows of units that are ever treated, a number from 0 for each pair of a cohort and a period."""
        pairs = self.start[self.unit[rows]] * (self.periods[-1] + 1) + self.period[rows]
        return np.unique(pairs, return_inverse=True)[1]

    @cached_property
    def periods(self) -> Indices:
        """The periods that any row has, ascending."""
        return np.flatnonzero(np.bincount(self.period))

    @cached_property
    def elapsed(self) -> Floats:
        """The periods since the unit's first treated row. Minus infinity if it has none."""
        return self.period - self.start[self.unit]

    @cached_property
    def is_untreated(self) -> Flags:
        return self.period <= self.last_untreated[self.unit]

    @cached_property
    def is_always_treated(self) -> Flags:
        """[units]"""
        return np.isfinite(self.start) & ~np.isfinite(self.last_untreated)

    @cached_property
    def is_unknown(self) -> Flags:
        """[units]: whether the treatment's cell is missing in every row."""
        return ~np.isfinite(self.start) & ~np.isfinite(self.last_untreated)

    @cached_property
    def is_after_gap(self) -> Flags:
        """[units]: whether the first treated row is taken for the start, although no row shows the period before it."""
        gap = self.start - self.last_untreated
        return np.isfinite(gap) & (gap > 1) & ~self.is_undated

    @cached_property
    def is_undated(self) -> Flags:
        """[units]: whether the treatment began somewhere in a gap between two rows, so that `since` is unknown.

        If that holds of every unit, their first treated rows are taken for the start.
        """
        switches = np.isfinite(self.start) & np.isfinite(self.last_untreated)
        gap = np.searchsorted(self.periods, self.start) - np.searchsorted(self.periods, self.last_untreated)
        return switches & (gap > 1) & (gap[switches] == 1).any()

    @cached_property
    def since(self) -> Floats:
        """The value of `since(t)`, which is NaN in a unit that shows no start."""
        is_dated = np.isfinite(self.start) & ~self.is_always_treated & ~self.is_undated
        return np.where(is_dated[self.unit], self.elapsed, np.nan)


def _units(table: Table, graph: Graph, treatment: str) -> Floats:
    """A code for each row's unit: from `panel`, else from the treatment's parents, else from `cluster`.

    `cluster` goes before parents that only sway the treatment. Where there is none of these, the table is one unit.
    """
    if table.panel is not None:
        return table.panel
    clusters = table.clusters if graph.data and graph.data.cluster else None
    if names := [name for name in group_nodes(graph, treatment) if name in table.values]:
        columns = np.nan_to_num(np.column_stack([table.values[name] for name in names]), nan=np.inf)
        groups = np.unique(columns, axis=0, return_inverse=True)[1].ravel().astype(float)
        if clusters is None or _are_treated_whole(groups, table, treatment):
            return groups
    return 0 * table.counts if clusters is None else clusters


def _are_treated_whole(groups: Floats, table: Table, treatment: str) -> bool:
    """Whether the groups recur over time, and the rows of a group and period all have one treatment."""
    assert table.periods is not None
    cells, values = groups * (table.periods.max() + 1) + table.periods, table.values[treatment]
    cells, groups, values = (column[~np.isnan(values)] for column in (cells, groups, values))
    return len(np.unique(cells)) > len(np.unique(groups)) and _is_constant_within(cells, values)


def _is_constant_within(groups: Floats, values: Floats) -> bool:
    _, first, group = np.unique(groups, return_index=True, return_inverse=True)
    return bool((values == values[first][group]).all())
