"""Fits the distribution of a name that has too many levels for a multinomial regression."""

from dataclasses import replace

import torch
from torch import Tensor

from dcgl.data.table import MAX_DENSE_LEVELS, MAX_ONE_HOT_LEVELS
from dcgl.estimation.families.fits import FactorProblem
from dcgl.estimation.weighted import quantiles
from dcgl.model.arithmetic import encode
from dcgl.model.domains import Domain
from dcgl.nn.factor import Quality
from dcgl.nn.sparse_factor import SparseFactor

# These are local heuristics, set by judgement.
MAX_DENSE_CELLS = 2**24
"""The most records times levels in a multinomial regression."""
BINS = 8
"""How many strata a predictor of many values is cut into."""
MIN_ROWS_PER_ENTRY = 3
"""A table with more entries would all but copy the rows."""


def needs_sparse_table(problem: FactorProblem, domain: Domain) -> bool:
    """Whether the node is a name of many levels, for which a regression is too large, or no better than a table."""
    levels, encodings = len(domain.levels), problem.encodings
    if not domain.nominal or levels <= MAX_ONE_HOT_LEVELS or problem.written:
        return False
    is_large = levels > MAX_DENSE_LEVELS or levels * len(problem.weight) > MAX_DENSE_CELLS
    return is_large or _is_saturated(problem) or any(encoding.is_indexed for encoding in encodings)


def sparse_factor(problem: FactorProblem, domain: Domain) -> SparseFactor:
    """The levels' shares, within the strata of the one predictor that gives the best AIC, or of none.

    If a table of that predictor would miss what others, or its finer values, might say, the factor has a misfit.
    """
    dataset, used = problem.sample.dataset, problem.weight > 0
    weight, rows = problem.weight[used], float(dataset.count[used].sum())
    levels = weight.new_tensor(sorted(map(encode, domain.levels)))
    level = torch.searchsorted(levels, dataset.values[problem.key.target][used]).clamp(max=len(levels) - 1)
    tables = [_table(levels, level, weight, None, torch.zeros_like(weight))]
    for position, (name, encoding) in enumerate(zip(problem.key.predictors, problem.encodings, strict=True)):
        values = dataset.values[name][used]
        table = _table(levels, level, weight, position, values if len(encoding.levels) else _binned(values, weight))
        if MIN_ROWS_PER_ENTRY * len(table.entries) <= rows:
            tables.append(table)
    best = max(tables, key=lambda table: table.quality.heldout_loglik)
    best.quality = replace(best.quality, misfit=float(not _is_saturated(problem)))
    return best


def _is_saturated(problem: FactorProblem) -> bool:
    """Whether a table of one predictor can be the whole conditional distribution."""
    return len(problem.encodings) <= 1 and all(len(encoding.levels) for encoding in problem.encodings)


def _binned(values: Tensor, weight: Tensor) -> Tensor:
    """Each value, rounded down to one of `BINS` quantiles."""
    edges = quantiles(values, weight, torch.arange(BINS, device=weight.device).to(weight) / BINS)
    return edges[torch.searchsorted(edges, values, right=True) - 1]


def _table(levels: Tensor, level: Tensor, weight: Tensor, position: int | None, strata: Tensor) -> SparseFactor:
    """With a row for each distinct value of `strata` [records]. AIC stands in for its held-out log-likelihood."""
    edges, row = strata.unique(return_inverse=True)
    entries, entry = (row * len(levels) + level).unique(return_inverse=True)
    totals = entry.bincount(weight)
    shares = totals / row.bincount(weight)[entries // len(levels)]
    loglik = float((totals @ shares.log() - (len(entries) - len(edges))) / weight.sum())
    return SparseFactor(levels, entries, shares, position, edges[1:], Quality(loglik, 0.0))
