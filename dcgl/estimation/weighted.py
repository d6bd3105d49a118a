"""Quantiles, support, whitening, group sums, scores and the multiplier bootstrap of weighted rows."""

import torch
from torch import Tensor

from dcgl.nn import sorting

GAP_NEIGHBOURS = 20
"""Under a smooth density, one spacing exceeds the sum of so many others with a chance of about 2 to the minus that."""
BAND = 24
"""How many rows of a Gram matrix one matrix product gives. This was the quickest, from 40 to 160 columns."""


def quantiles(values: Tensor, weights: Tensor, levels: Tensor) -> Tensor:
    """For each level, the least value at which the weighted distribution function reaches it.

    `values` is [rows], `weights` is [..., rows] and `levels` is [levels]. Returns [..., levels].
    """
    ascending, order = values.sort()
    cumulative = weights[..., order].cumsum(-1)
    return ascending[torch.searchsorted(cumulative, levels * cumulative[..., -1:]).clamp(max=len(order) - 1)]


def support(values: Tensor) -> Tensor:
    """[2, stretches]: where each stretch of the values starts and ends, in ascending order.

    A gap parts two stretches if it is wider than the span of the `GAP_NEIGHBOURS` distinct values on either side of it.
    """
    distinct = sorting.ascending(values).unique_consecutive()
    places, last = torch.arange(len(distinct) - 1, device=values.device), len(distinct) - 1
    below = distinct[:-1] - distinct[(places - GAP_NEIGHBOURS).clamp(min=0)]
    above = distinct[(places + 1 + GAP_NEIGHBOURS).clamp(max=last)] - distinct[1:]
    is_gap = (distinct.diff() > below.maximum(above)) & (last > GAP_NEIGHBOURS)
    starts, ends = torch.cat([distinct[:1], distinct[1:][is_gap]]), torch.cat([distinct[:-1][is_gap], distinct[-1:]])
    return torch.stack([starts, ends])


def commonest(values: Tensor, weights: Tensor | None = None) -> Tensor:
    """The distinct values, from the most frequent to the least: `dcgl.data.table.commonest` on any device."""
    distinct, index = values.unique(return_inverse=True)
    return distinct[index.bincount(weights).argsort(descending=True, stable=True)]


def whitening(covariance: Tensor, ridge: float = 0.0) -> Tensor:
    """PCA whitening: W [columns, rank] with W' (covariance + ridge I) W = I, for columns of about unit scale.

    Directions with a variance under 1e-9, which is rounding error, are left out.
    """
    variances, axes = torch.linalg.eigh(covariance)
    kept = variances + ridge > 1e-9
    return axes[:, kept] / (variances[kept] + ridge).sqrt()


def symmetric_product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, if that is known to be symmetric. A large one is worked out only up to the diagonal."""
    if right.shape[-1] <= BAND or right.shape[-2] < BAND**2:
        return left @ right
    product = left.new_zeros(*left.shape[:-1], right.shape[-1])
    for end in range(BAND, right.shape[-1] + BAND, BAND):
        product[..., end - BAND : end, :end] = left[..., end - BAND : end, :] @ right[..., :end]
    return product.tril() + product.tril(-1).mT


def group_sums(values: Tensor, group: Tensor, groups: int, dim: int = 0) -> Tensor:
    """The sum of the rows in each group. The axis `dim`, which runs over the rows, comes to run over the groups."""
    shape = list(values.shape)
    shape[dim] = groups
    return values.new_zeros(shape).index_add_(dim, group, values)


def centred_scores(residuals: Tensor, weight: Tensor) -> Tensor:
    """[rows, outputs]: the `residuals` less their weighted mean, times `weight` [rows]. Each column sums to 0."""
    return weight[:, None] * (residuals - weight @ residuals / weight.sum())


def multiplier_bootstrap(multipliers: Tensor, influence: Tensor) -> Tensor:
    """How far each replicate is from an estimate: the sum of the influence values, each times its multiplier.

    `multipliers` is [replicates, rows] and `influence` is [..., rows]. Returns [replicates, ...] in double precision.
    """
    return torch.inner(multipliers, influence.to(multipliers.dtype, memory_format=torch.contiguous_format)).double()
