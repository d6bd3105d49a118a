"""A fit's distributions in the rows of a table."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.special import ndtr
from torch import Tensor

from dcgl.arrays import Flags, Floats
from dcgl.data.table import Table
from dcgl.estimation.store import FactorStore
from dcgl.nn.members import Members
from dcgl.nn.written import written_of, written_unit
from dcgl.planner.plan import FactorKey
from dcgl.units import Unit


def showing(table: Table, name: str, given: Sequence[str]) -> Flags:
    """The rows in which the node arose by itself, and none of these cells is missing."""
    return table.observational([name]) & ~np.isnan([table.values[column] for column in (name, *given)]).any(axis=0)


def unit_given(store: FactorStore, key: FactorKey, table: Table) -> Unit:
    """The fitted distribution in each row: [folds or 1, 1, rows or 1]. Written parameters are taken as written."""
    graph, members = store.study.graph, Members(store.options.folds)
    node = graph.nodes[key.target]
    absent = {name: np.zeros(len(table.counts)) for name in graph.nodes if not graph.nodes[name].formula}
    columns = {
        name: torch.as_tensor(cells, device=store.device).nan_to_num()[None, None]
        for name, cells in (absent | table.values).items()
    }
    params = {name: store.param(name, members)[:, None, None] for name in graph.params}
    written = written_of(node, graph, columns, params, store.device)
    if node.distribution and node.written and node.is_written:
        return written_unit(node.distribution, written, store.device)
    if node.written:
        key = store.own_keys[node.name]
    return store.get(key)([columns[name] for name in key.predictors], written, members)


def cdf_limits(store: FactorStore, unit: Unit, values: Floats, size: int) -> tuple[Floats, Floats]:
    """[size] twice: P(X < value) and P(X <= value) in each row. They are equal for a continuous node."""
    low, high = unit.ranked.scores(torch.as_tensor(values, dtype=torch.float64, device=store.device))
    return ndtr(by_row(low, size)), ndtr(by_row(high, size))


def by_row(values: Tensor, size: int) -> Floats:
    """[size]: a value for each row, from the folds' members of the fit in turn."""
    values = values.reshape((1,) * (3 - values.ndim) + values.shape).expand(-1, 1, size)
    rows = torch.arange(size, device=values.device)
    return values[rows % len(values), 0, rows].cpu().numpy()
