"""A table that is one series, cut into blocks of consecutive periods that serve as its clusters.

Long blocks are nearly independent, and a t interval over few of them is valid (Bester, Conley and Hansen 2011). So the
folds, the bootstrap weights and every test allow for serial dependence as they do for any clusters. The blocks are as
long as the nodes' noise needs. Inputs often drift far longer, and `input_loadings` allows for that.
"""

from dataclasses import replace
from math import ceil, sqrt

import numpy as np

from dcgl.arrays import Floats, Indices
from dcgl.data.roles import time_nodes
from dcgl.data.table import MIN_ROWS, Table, commonest
from dcgl.diagnostics import Log
from dcgl.model.dates import calendar_columns
from dcgl.model.graph import Graph

BLOCK_FACTOR = 0.785
"""Lazarus, Lewis, Stock and Watson (2018) advise 1.3 √n lags for an autocorrelation of 0.7, whose `_memory` is 2.75."""
LEAST_BATCHES = 16
"""Periods are summed into longer batches while there are so many. Set by judgement."""
LEAST_Z = 2.75
"""The z statistic from which the autocorrelation of batches counts. Noise then passes at any size in about 1 series
in 50."""
MAX_INDICATORS = 50
"""How many of a name's commonest levels get a column. Set by judgement."""


def in_blocks(table: Table, graph: Graph, log: Log) -> Table:
    """The table with its blocks as clusters. With too few periods for that, its rows stay independent."""
    assert graph.data and graph.data.time and table.periods is not None
    period = np.unique(table.periods, return_inverse=True)[1]
    periods, least = int(period.max()) + 1, max(MIN_ROWS, graph.options.folds)
    if periods < least:
        message = f"{periods} periods cannot show how rows depend on their time, so the rows count as independent"
        log.warn("few-periods", graph.data.time.span, message, "if rows are about units, add: panel COLUMN")
        return table
    noises = [_period_sums(_residuals(table, name, graph), table, period) for name in _outcomes(table, graph)]
    count = min((_block_count(noise, least) for noise in noises), default=periods)
    return replace(table, clusters=(period * count // periods).astype(float))


def input_loadings(table: Table, graph: Graph) -> Floats:
    """[rows, directions]: added to the bootstrap weights, each times a Normal draw, these make the inputs' means vary
    as much as their own longer blocks show. An estimate gains that variance as far as it follows them linearly.

    This is a local method. Blocks that long for everything would leave an effect in a series no interval of any use.
    The directions are the inputs' maximum autocorrelation factors, which are uncorrelated with one another.
    """
    from scipy.special import stdtrit

    assert table.periods is not None and table.clusters is not None
    period = np.unique(table.periods, return_inverse=True)[1]
    names = [name for name in _random_nodes(table, graph) if name not in _outcomes(table, graph)]
    columns = np.column_stack([np.empty((len(period), 0)), *(_columns(table, name) for name in names)])
    share = table.weights / (table.counts @ table.survey)
    variances, axes = np.linalg.eigh((columns.T * share) @ columns)
    whitened = columns @ (axes[:, variances > 1e-9] / np.sqrt(variances[variances > 1e-9]))
    sums = np.zeros((period.max() + 1, whitened.shape[1]))
    np.add.at(sums, period, whitened * share[:, None])
    factors = np.linalg.eigh(sums[1:].T @ sums[:-1] + sums[:-1].T @ sums[1:])[1]

    def variance(series: Floats, blocks: int) -> float:
        totals = np.bincount(np.arange(len(series)) * blocks // len(series), series)
        return float(totals @ totals * blocks / (blocks - 1) * stdtrit(blocks - 1, 0.975) ** 2)

    blocks, excess = int(table.clusters.max()) + 1, []
    for series in (sums @ factors).T:
        longer = min(blocks, _block_count(series, MIN_ROWS))
        excess.append(max(0.0, variance(series, longer) - variance(series, blocks)))
    scales = np.sqrt(excess) / stdtrit(blocks - 1, 0.975)
    return (whitened @ factors * scales)[:, scales > 0]


def _random_nodes(table: Table, graph: Graph) -> list[str]:
    fixed = time_nodes(graph)
    return [name for name in sorted(table.values) if name not in fixed and not graph.nodes[name].formula]


def _outcomes(table: Table, graph: Graph) -> list[str]:
    """The nodes whose noise sets the blocks' length: all but the inputs and the two-level treatments of other nodes."""
    return [
        name
        for name in _random_nodes(table, graph)
        if not graph.children[name] or (graph.nodes[name].parents and len(table.domains[name].levels) != 2)
    ]


def _columns(table: Table, name: str) -> Floats:
    """[rows, columns], centred and 0 where a cell is missing: the standardised value, or the commonest levels."""
    values, domain = table.values[name], table.domains.get(name)
    present = ~np.isnan(values)
    columns = values[:, None]
    if domain and domain.date:
        columns = np.column_stack([values, *calendar_columns(np, np.nan_to_num(values))])
    elif domain and domain.nominal:
        columns = 1.0 * (columns == commonest(values[present])[:MAX_INDICATORS])
    weight = (table.weights * present)[:, None] + 1e-300
    columns = np.where(present[:, None], columns, 0)
    centred = (columns - (weight * columns).sum(0) / weight.sum()) * present[:, None]
    spread = centred.std(0)
    return centred / np.where(spread > 1e-12 * np.abs(columns).max(0, initial=0), spread, np.inf)


def _residuals(table: Table, name: str, graph: Graph) -> Floats:
    """Residuals of a regression on the parents and their squares. What it misses only lengthens the blocks."""
    parents = [_columns(table, parent) for parent in graph.nodes[name].parents if parent in table.values]
    present = ~np.isnan(table.values[name])
    design = np.column_stack([np.ones(len(present)), *parents, *(columns[:, :1] ** 2 for columns in parents)])
    design, target = design * present[:, None], _columns(table, name)[:, :1].sum(1)
    residuals = target - design @ np.linalg.lstsq(design.T @ design, design.T @ target, 1e-10)[0]
    return residuals * (np.abs(residuals) > 1e-7)


def _period_sums(values: Floats, table: Table, period: Indices) -> Floats:
    return np.bincount(period, values * table.counts * table.survey).astype(float)


def _block_count(series: Floats, least: int) -> int:
    """Into how many blocks to cut a centred series. Their length grows as √(memory · periods), which is best for a
    test's level and power (Sun, Phillips and Jin 2008)."""
    length = BLOCK_FACTOR * sqrt(_memory(series) * len(series))
    return max(least, min(len(series), ceil(len(series) / max(length, 1.0))))


def _memory(series: Floats) -> float:
    """The mean distance, in periods, between two values that covary: 2ρ / (1 - ρ²) for an AR(1) (Andrews 1991).

    A slow drift under much noise has a small ρ, so the same is found for the sums of 2, 4, 8 and more periods, and the
    greatest is taken. That is a local heuristic.
    """
    memory, size = 0.0, 1
    while series.any() and (size == 1 or len(series) >= LEAST_BATCHES):
        correlation = min(0.999, float(abs(series[1:] @ series[:-1]) / (series @ series)))
        if size == 1 or correlation * sqrt(len(series)) > LEAST_Z:
            memory = max(memory, size * 2 * correlation / (1 - correlation**2))
        series, size = series[:-1:2] + series[1::2], 2 * size
    return memory
