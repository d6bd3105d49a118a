"""The units that histories start from: those with a row in the first period."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from dcgl.arrays import Floats, Indices
from dcgl.data.history import Histories
from dcgl.data.roles import panel_nodes
from dcgl.estimation.dataset import Dataset
from dcgl.estimation.store import FactorStore
from dcgl.nn.members import Members
from dcgl.planner.designs.unrolling import Unrolled

SERIES_COPIES = 512
"""One series stands for so many units, whose draws differ by Monte Carlo error alone."""
DONORS = 5
"""Among how many nearest units a missing input's donor is drawn, as is usual in predictive mean matching."""


@dataclass(frozen=True)
class BaselineCohort:
    store: FactorStore
    unrolled: Unrolled

    @cached_property
    def histories(self) -> Histories:
        assert self.store.study.table is not None
        return Histories(self.store.study.table)

    @cached_property
    def units(self) -> Indices:
        """The number in `histories` of each unit of the cohort."""
        if self.unrolled.timeline.is_series:
            return np.zeros(SERIES_COPIES, dtype=np.intp)
        return np.flatnonzero(self.histories.row[:, 0] >= 0)

    @cached_property
    def records(self) -> Tensor:
        """[units]: the record of each one's first row."""
        return self.records_of(self.histories.row[self.units, 0])

    @cached_property
    def weight(self) -> Tensor:
        """[units]. Without the rows, one unit stands for all, and has no input but the time."""
        if not self.store.has_rows:
            return self._tensor(np.ones(1))
        table, rows = self.histories.table, self.histories.row[self.units, 0]
        return self._tensor(table.weights[rows])

    @cached_property
    def fold(self) -> Tensor:
        """[units]: the member of the fit that draws each one's histories, which has not seen its rows."""
        if self.unrolled.timeline.is_series:
            return torch.arange(SERIES_COPIES, device=self.store.device) % self.store.options.folds
        return self.store.dataset.fold[self.records]

    def cells(self, name: str) -> Tensor:
        """[units]: an unrolled node. An input has no missing cell."""
        node, period = self.unrolled.places[name]
        if node == self.unrolled.model.graph.time_node:
            return torch.full_like(self.weight, self.unrolled.timeline.times[period])
        if self.unrolled.study.graph.nodes[name].is_input:
            return self._tensor(self._inputs[name][self.units])
        return self._tensor(self._column(node, period)[self.units])

    def records_of(self, rows: Indices | slice) -> Tensor:
        """The record of each of these rows of the table."""
        dataset = self.store.dataset
        return torch.searchsorted(dataset.distinct_of_record.contiguous(), dataset.distinct_of_row[rows])

    def in_period(self, names: tuple[str, ...], period: int) -> tuple[Dataset, Tensor]:
        """The rows of a period that show all these unrolled nodes, as a dataset; and their records in the table's."""
        columns = {name: self._column(*self.unrolled.places[name]) for name in names}
        shown = (self.histories.row[:, period] >= 0) & ~np.isnan([*columns.values()]).any(0)
        table, rows, whole = self.histories.table, self.histories.row[shown, period], self.store.dataset
        records, places = self.records_of(rows), torch.arange(len(rows), device=whole.device)
        weight = table.weights[rows]
        dataset = replace(
            whole,
            values={name: self._tensor(column[shown]) for name, column in columns.items()},
            count=self._tensor(table.counts[rows]),
            weight=self._tensor(weight * table.counts[rows].sum() / max(weight.sum(), 1e-300)),
            fold=whole.fold[records],
            cluster=None if whole.cluster is None else whole.cluster[records].unique(return_inverse=True)[1],
            members=Members(whole.members.folds, 1),
            distinct_of_record=places,
            distinct_of_row=places,
            set_in={},
        )
        return dataset, records

    @cached_property
    def _inputs(self) -> dict[str, Floats]:
        """[all units]: each unrolled input. A unit that lacks it, as after its last row, takes that of a unit with like
        inputs so far: a sequential hot deck (Andridge and Little 2010)."""
        unrolled, graph = self.unrolled, self.unrolled.model.graph
        rng = np.random.default_rng([self.store.dataset.seed, 2])
        inputs: dict[str, Floats] = {}
        latest: dict[str, Floats] = {}
        names = sorted(
            unrolled.study.graph.inputs, key=lambda name: (unrolled.places[name].period, name not in graph.nodes)
        )
        for name in names:
            node, period = unrolled.places[name]
            if node == graph.time_node:
                continue
            column = self._column(node, period)
            if np.isnan(column).all():
                typical = np.nanquantile(self.histories.table.values[node], 0.5, method="lower")
                column = latest.get(node, np.full_like(column, typical))
            elif np.isnan(column).any():
                column = _hot_deck(column, [*latest.values()], rng)
            inputs[name] = column
            if node not in panel_nodes(graph):
                latest[node] = column
        return inputs

    def _column(self, node: str, period: int) -> Floats:
        """[all units]: a node in a period, and NaN where there is no such cell."""
        row = self.histories.row
        rows = row.max(1) if node in self.unrolled.timeline.constant else row[:, period]
        return np.where(rows >= 0, self.histories.table.values[node][rows], np.nan)

    def _tensor(self, values: Floats) -> Tensor:
        return torch.as_tensor(values, device=self.store.device)


def _hot_deck(column: Floats, others: list[Floats], rng: np.random.Generator) -> Floats:
    """The column with each missing value drawn from the units that are nearest in the ranks of the other columns."""
    from scipy.spatial import KDTree

    is_missing = np.isnan(column)
    donors = column[~is_missing]
    ranks = [np.searchsorted(np.sort(other), other) for other in others]
    # The random column is too small to change an order, and breaks ties.
    places = np.column_stack([*ranks, rng.uniform(0, 0.5, len(column))])
    nearest = KDTree(places[~is_missing]).query(places[is_missing], [*range(1, min(DONORS, len(donors)) + 1)])[1]
    filled = column.copy()
    filled[is_missing] = donors[nearest[np.arange(len(nearest)), rng.integers(nearest.shape[1], size=len(nearest))]]
    return filled
