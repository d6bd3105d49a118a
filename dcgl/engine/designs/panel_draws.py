"""A simulated table for a model that has `panel` or `time`, and no lag or event.

Such a model does not say how a unit's rows go together. So the units are resampled from the table, with their times,
their inputs and whatever else of them never changes, and the mechanisms draw the other nodes row by row. Under
`parallel` or `synthetic` the treatment is resampled too, and the outcome is drawn from the design's own fit.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from dcgl.arrays import Floats, Indices
from dcgl.data.roles import unit_nodes
from dcgl.data.table import Table, columns_of, ranks
from dcgl.engine.designs.treated_rows import TreatedRows
from dcgl.estimation.families.coarsening import decimals_of
from dcgl.estimation.panel.bootstrap import OutcomeModel
from dcgl.estimation.store import FactorStore
from dcgl.model import terms as t
from dcgl.model.arithmetic import decode
from dcgl.model.graph import Graph
from dcgl.planner.designs.before_after import stated_designs
from dcgl.planner.designs.treated_means import ImputedMean
from dcgl.planner.sweeps import Points, Rows

Columns = dict[str, list[t.Level | None]]


def draws_panel(store: FactorStore) -> bool:
    """Whether `simulate` keeps the table's units and times. A saved fit without its data has none."""
    data, graph = store.study.graph.data, store.study.graph
    return bool(data and (data.panel or data.time) and store.study.table and store.has_rows and not graph.is_dynamic)


@dataclass(frozen=True)
class PanelDraws:
    measure: t.Measure
    """The `sample` of each node, in one world."""
    store: FactorStore
    draws: int
    """How many units; or without `panel`, how many rows."""
    rng: np.random.Generator

    def columns(self, sample: Callable[[t.Measure, Points], Tensor]) -> Columns:
        """`sample` draws a measure once at each point, as [expressions, points]."""
        measure, span, (rows, _) = self.measure, self.measure.span, self._layout
        given = {name: self._table.values[name][rows] for name in self._resampled}
        given |= {design.outcome: self._outcome(design) for design in self._designs}
        filled = {name: self._filled(values) for name, values in given.items()}
        points = Points(len(rows), {"row": np.arange(len(rows), dtype=float)})
        points = replace(points, rows={"row": Rows(replace(self._table, values=filled), [tuple(filled)])})
        from_rows = (t.Assignment(name, t.Field("row", name, span=span), span=span) for name in given)
        world = tuple(sorted([*self._world, *from_rows], key=lambda assignment: assignment.node))
        names = tuple(name for name in measure.labels if name not in given)
        if names:
            args = tuple(t.In(world, t.Var(name, span=span), span=span) for name in names)
            given |= zip(names, sample(replace(measure, args=args, labels=names), points).cpu().numpy(), strict=True)
        domains, keys = self.store.study.domains, self._keys()
        return keys | {name: with_gaps(given[name], domains[name].date) for name in measure.labels if name not in keys}

    @property
    def _graph(self) -> Graph:
        return self.store.study.graph

    @property
    def _table(self) -> Table:
        assert self.store.study.table is not None
        return self.store.study.table

    @cached_property
    def _world(self) -> t.World:
        return next((arg.world for arg in self.measure.args if isinstance(arg, t.In)), ())

    @cached_property
    def _changed(self) -> set[str]:
        return set(self._graph.descendants({assignment.node for assignment in self._world}))

    @cached_property
    def _designs(self) -> list[ImputedMean]:
        """The model's designs whose outcome no assignment reaches."""
        designs = stated_designs(self.store.study) if self._table.periods is not None else []
        return [design for design in designs if design.outcome not in self._changed]

    @cached_property
    def _resampled(self) -> list[str]:
        graph, table = self._graph, self._table
        kept = set(graph.inputs)
        for design in self._designs:
            kept |= {design.assumption.cause, *design.covariates}
        if table.panel is not None and len(set(table.panel)) < len(table.panel):
            order = np.argsort(table.panel)
            continues = np.diff(table.panel[order]) == 0
            changes = {name: np.abs(np.diff(values[order]))[continues] for name, values in table.values.items()}
            kept |= {name for name in graph.nodes if name in changes and np.nanmax(changes[name], initial=-1) == 0}
        names = graph.ancestors(kept) - self._changed - {design.outcome for design in self._designs}
        return [name for name in graph.ordered(names) if name in table.values]

    @cached_property
    def _keeps_names(self) -> bool:
        """Whether a node is computed from the units' names, so that none can be drawn twice."""
        graph, units = self._graph, unit_nodes(self._graph)
        column = graph.data.panel.name if graph.data and graph.data.panel else None
        return any(
            units.intersection(node.parents) if node.formula else name not in units and column in columns_of(node)
            for name, node in graph.nodes.items()
        )

    @cached_property
    def _layout(self) -> tuple[Indices, Indices]:
        """For each new row, the table's row that it starts from, and the number of its unit.

        Each unit is taken equally often, and any further ones evenly from all cohorts. One series keeps its start.
        """
        table, size = self._table, len(self._table.counts)
        periods = np.zeros(size, dtype=np.intp) if table.periods is None else table.periods
        if table.panel is None and len(np.unique(periods)) == size:
            rows = np.argsort(periods)[: self.draws]
            return rows, 0 * rows
        unit = np.arange(size) if table.panel is None else ranks(table.panel)
        treated = [np.bincount(unit, np.nan_to_num(table.values[it.assumption.cause])) for it in self._designs]
        sizes = np.bincount(unit)
        shuffled = np.lexsort([self.rng.random(len(sizes)), *treated, np.bincount(unit, periods) * (sizes == 1)])
        count = min(self.draws, len(sizes)) if self._keeps_names else self.draws
        copies, further = divmod(count, len(sizes))
        spread = np.linspace(0, len(sizes), 2 * further + 1)[1::2].astype(np.intp)
        chosen = np.r_[np.tile(shuffled, copies), shuffled[spread]]
        new_unit = np.arange(count).repeat(sizes[chosen])
        place = np.arange(len(new_unit)) - (sizes[chosen].cumsum() - sizes[chosen])[new_unit]
        return np.lexsort((periods, unit))[(sizes.cumsum() - sizes)[chosen][new_unit] + place], new_unit

    def _outcome(self, design: ImputedMean) -> Floats:
        treated_rows, (rows, unit) = TreatedRows.of(design, self.store), self._layout
        assert treated_rows.imputer is not None
        model = OutcomeModel.of(treated_rows.panel, treated_rows.imputer(0))
        places = treated_rows.panel.adoption.order.argsort()[rows]
        (low, high), domain = treated_rows.levels, self.store.study.domains[design.outcome]
        if len(domain.levels) == 2:
            return np.where(self.rng.random(len(rows)) < model.mean[places], high, low) + 0 * model.mean[places]
        values, seen = model.draw(places, unit, self.rng), self._table.values[design.outcome]
        values = values.clip(min=0) if np.nanmin(seen) == 0 else values
        decimals = decimals_of(torch.as_tensor(seen[~np.isnan(seen)]))
        return values if decimals is None else values.round(decimals)

    def _filled(self, values: Floats) -> Floats:
        """A missing cell stays missing, and its children are drawn from the value of another row."""
        seen = values[~np.isnan(values)]
        return np.where(np.isnan(values), self.rng.choice(seen, len(values)), values) if len(seen) else values

    def _keys(self) -> Columns:
        """The columns that the data statement names."""
        data, table, (rows, unit) = self._graph.data, self._table, self._layout
        assert data is not None
        units = table.panel[rows] if self._keeps_names and table.panel is not None else unit + 1.0
        keys: Columns = {data.panel.name: [*decode(units)]} if data.panel else {}
        clauses = (data.time, table.times), (data.cluster, table.clusters), (data.weight, table.counts)
        for column, values in (*clauses, (data.survey, table.survey)):
            if column and values is not None:
                keys.setdefault(column.name, [*decode(values[rows], column is data.time and table.times_are_dates)])
        return keys


def with_gaps(values: Floats, are_dates: bool) -> list[t.Level | None]:
    """A column as levels, with None in an empty cell."""
    levels = iter(decode(values[~np.isnan(values)], are_dates))
    return [None if is_empty else next(levels) for is_empty in np.isnan(values).tolist()]
