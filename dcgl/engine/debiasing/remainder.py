"""A test of the bias that a one-step estimator leaves, which is the product of the two fits' errors.

If both fits miss the same pattern in the covariates, a row's excess weight goes with the residuals of the rows near
it. Their mean product estimates the second-order remainder (Liu, Mukherjee and Robins 2020), here with nearest
neighbours and rows of equal value in place of a basis. They come from any fold, or they would be too sparse to show
a fine pattern: their noise is independent of the weights all the same. The imputations of one row are no evidence for
each other.
"""

from dataclasses import replace
from math import ceil

import numpy as np
import torch
from torch import Tensor

from dcgl.engine.debiasing.execution import Block, StageRun
from dcgl.engine.debiasing.nuisances import Nuisances
from dcgl.engine.debiasing.one_step import StageSums
from dcgl.estimation.dataset import Dataset
from dcgl.estimation.neighbours import MAX_PAIRED, NEIGHBOURS, nearest_neighbours
from dcgl.estimation.weighted import group_sums
from dcgl.nn.seeds import generator, normal, permutation
from dcgl.nn.sorting import distinct_values
from dcgl.planner.influence.plans import Stage
from dcgl.stats.cells import cells_of

FEW_COVARIATES = 6
MAX_IN_TREE = 2**17
"""How many rows are searched if the covariates are few. They form one pool, since nearer neighbours show more."""
MAX_POOLS = 5
"""With more covariates a k-d tree is no faster than trying every pair, so this many pools of `MAX_PAIRED` rows are
searched. These limits bound the time, and were set by judgement."""
LEVEL, LEVEL_IF_KNOWN = 0.0005, 0.05
"""The chance of a false alarm, which is shared among the estimates (Bonferroni). The second serves once a bias has been
found: it is then for the richer fits, or for a subgroup, to show that they are free of it."""
LEAST_GROUPS = 13
"""With fewer groups, no sum can be far enough from 0 beside the root of its squares."""
MATERIAL = 0.25
"""The least bias that matters, in the answer's standard errors. Neighbours show only a part of it."""


def is_biased(run: StageRun, p_values: Tensor, error: Tensor, tests: int) -> Tensor:
    """[points]: whether a stage's `remainder_p_values` show a bias. So many `tests` share the chance of a false alarm.

    A subgroup has too few rows to meet the strict level. So a bias that they only suggest counts, if the whole
    population shows one in the same fits.
    """
    is_suspected, stage = p_values < LEVEL_IF_KNOWN, run.stage
    if run.nuisances.high_capacity:
        return is_suspected
    is_found, baseline = p_values < LEVEL / tests, stage.baseline
    is_subgroup = (baseline.weights or baseline.equalities) and len(baseline.steps) == len(stage.observed.steps)
    if is_subgroup and (is_suspected & ~is_found).any():
        is_found |= is_suspected & (_p_values_without_evidence(run, error) < LEVEL / tests)
    return is_found


def remainder_p_values(
    stage: Stage, nuisances: Nuisances, excess: Tensor, residuals: Tensor, weights: Tensor, error: Tensor
) -> Tensor:
    """[points]: the p-value of the remainder, or 1 if it is not material beside the standard `error`.

    `excess` is the stage's representer less the population's own weight, both adding up to 1, as [points, records].
    `residuals` are [kinds, points, records], and already times their `weights`. A bias in any kind counts.
    """
    least = torch.ones_like(error)
    treatments = {treatment.node for treatment in stage.treatments}
    covariates = tuple(name for name in stage.history if name not in treatments)
    if not (stage.treatments and covariates):
        return least
    dataset = nuisances.dataset
    # What the rows of a stratum share is taken out by `small_levels`.
    strata = {name for names in nuisances.strata(stage) for name in names}
    unbalanced = tuple(name for name in covariates if name not in strata)
    partitions = nuisances.once(("ties", unbalanced), lambda: _ties(unbalanced, dataset))
    estimates = [_among_ties(groups, dataset, excess, residuals, weights) for groups in partitions]
    # Rows that were merged because they are equal would be each other's nearest neighbours.
    if unbalanced and len(dataset) >= 0.9 * float(dataset.count.sum()):
        rows, neighbours = nuisances.once(("neighbours", unbalanced), lambda: _neighbours(unbalanced, nuisances))
        estimates.append(_among_neighbours(rows, neighbours, dataset, excess, residuals, weights))
    for bias, variance in estimates:
        p_values = 2 * torch.special.ndtr(-bias.abs() / variance.sqrt()) * len(estimates) * len(residuals)
        least = least.fmin(torch.where(bias.abs() > MATERIAL * error, p_values, 1).amin(0))
    return least


def _p_values_without_evidence(run: StageRun, error: Tensor) -> Tensor:
    """The `remainder_p_values` of the expression's mean in the whole population."""

    def without_evidence(block: Block) -> Block:
        (observed, weights), (expected, _) = block.copies
        one = weights.new_ones(1, 1, 1, 1)
        return replace(block, baseline=one, copies=[(observed, one), (expected, -one)], horizons=None)

    weight, blocks = run.nuisances.dataset.weight, replace(run, widths=run.widths[:1]).blocks()
    sums = StageSums.of(map(without_evidence, blocks), lambda values: [values], (1, run.points), weight)
    excess = sums.mass[0] / sums.mass[0].sum(-1, keepdim=True) - weight / weight.sum()
    residuals = torch.stack([sums.totals[1, 0], sums.residuals[1]])
    return remainder_p_values(run.stage, run.nuisances, excess, residuals, sums.residuals[-1], error)


def _among_neighbours(
    rows: Tensor, neighbours: Tensor, dataset: Dataset, excess: Tensor, residuals: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    """The remainder and its variance, [kinds, points], from the residuals of each row's nearest neighbours."""
    source = _sources(dataset)
    is_other = source[neighbours] != source[rows, None]
    totals, sizes = ((values[..., neighbours] * is_other).sum(-1) for values in (residuals, weights.abs()))
    nearby = (totals / sizes).nan_to_num(0, 0, 0)
    parts = excess[:, rows] * nearby * len(dataset) / len(rows)
    variance = dataset.covariance(parts.flatten(0, 1).T, dataset.weight[rows], rows).diagonal()
    return parts.sum(-1), variance.view(len(parts), -1)


def _among_ties(
    groups: Tensor, dataset: Dataset, excess: Tensor, residuals: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    """The remainder and its variance, from the residuals of the other rows in each group. Groups are independent."""

    def totals(values: Tensor) -> Tensor:
        return group_sums(values, groups, int(groups.max()) + 1, -1)

    def of_others(values: Tensor) -> Tensor:
        return totals(values)[..., groups] - _of_own_row(values, groups, dataset)

    others = of_others(weights.abs())
    parts = totals(excess * torch.where(others > 1e-9 * weights.abs(), of_others(residuals) / others, 0))
    return parts.sum(-1), parts.square().sum(-1)


def _of_own_row(values: Tensor, groups: Tensor, dataset: Dataset) -> Tensor:
    """What one row of each record adds to its group's total of `values`, through all that row's imputations."""
    if not dataset.imputed:
        return values / dataset.count
    source = _sources(dataset)
    pairs, pair = (source * len(dataset) + groups).unique(return_inverse=True)
    return group_sums(values, pair, len(pairs), -1)[..., pair] / source.bincount(dataset.count)[source]


def _sources(dataset: Dataset) -> Tensor:
    """[records]: a number that only the imputations of one record share."""
    return dataset.distinct_of_record * dataset.members.folds + dataset.fold


def _ties(names: tuple[str, ...], dataset: Dataset) -> list[Tensor]:
    """Ways to group the records: by one covariate, and by all. Only those that can show a bias."""
    has_copies = bool((dataset.count > 1).any())
    columns = (dataset.values[name].nan_to_num(torch.inf).cpu().numpy() for name in names)
    # Sorting the values is several times quicker than sorting their places, and rules out most continuous columns.
    codes = [
        np.unique(column, return_inverse=True)[1]
        for column in columns
        if has_copies or np.count_nonzero(np.diff(np.sort(column)) == 0) >= LEAST_GROUPS
    ]
    if len(codes) == len(names) > 1:
        codes.append(cells_of(codes, len(dataset)))
    partitions = (torch.as_tensor(groups, device=dataset.device) for groups in codes)
    return [groups for groups in partitions if (groups.bincount(dataset.count) > 1).sum() >= LEAST_GROUPS]


def _neighbours(names: tuple[str, ...], nuisances: Nuisances) -> tuple[Tensor, Tensor]:
    """Some records, and each one's nearest others, as [records, neighbours]. A wide table is searched in pools."""
    dataset, rng = nuisances.dataset, generator(nuisances.dataset.seed, "neighbours")
    most, pools = (MAX_PAIRED, MAX_POOLS) if len(names) > FEW_COVARIATES else (MAX_IN_TREE, 1)
    searched, neighbours = [dataset.fold[:0]], [dataset.fold.new_zeros(0, NEIGHBOURS)]
    records = torch.cat(nuisances.folds)
    records = records[permutation(len(records), rng, records.device)[: pools * most]]
    for rows in records.tensor_split(ceil(len(records) / most)) if len(records) > NEIGHBOURS else ():
        domains = nuisances.store.study.domains
        points = torch.stack([_coordinate(dataset.values[name][rows], domains[name].nominal) for name in names], 1)
        points += 1e-4 * normal(points.shape, rng, points)  # Ties must not be broken by the records' order.
        searched.append(rows)
        neighbours.append(rows[nearest_neighbours(points)])
    return torch.cat(searched), torch.cat(neighbours)


def _coordinate(cells: Tensor, is_nominal: bool) -> Tensor:
    """Levels far apart, or else the Normal scores of the mid-ranks. A missing cell is the greatest value."""
    _, places = distinct_values(cells.nan_to_num(torch.inf))
    counts = places.bincount()
    if is_nominal:
        return 10.0 * places.double()
    return torch.special.ndtri((counts.cumsum(0) - counts.double() / 2) / len(cells))[places]
