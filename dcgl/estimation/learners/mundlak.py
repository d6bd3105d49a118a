"""Mundlak's (1978) covariates: the levels' own means of the other predictors, on which their effects are regressed."""

import torch
from torch import Tensor

from dcgl.estimation.weighted import group_sums

# These are local heuristics, set by judgement.
F_RATIO_EVIDENCE = 2.0
"""By how many standard errors a feature's F ratio between the levels must exceed 1, for its means to be used."""
MIN_CORRELATION, CORRELATION_EVIDENCE = 0.05, 3.0
"""For a feature to count as going with another: the least correlation, and by how many standard errors."""
MAX_RELATED = 8
"""How many such features a random slope may follow."""
MIN_PRIOR_ROWS = 1.0
"""By how many rows at the overall mean a level's mean is shrunk, at the least."""


def mundlak_covariates(
    features: Tensor, weight: Tensor, rows: int, level: Tensor, levels: int, times: int | None
) -> Tensor:
    """[levels, covariates]: each level's centred means of the `features` that differ both between and within levels.

    A mean of few rows says less of its level, so each comes a second time as the posterior mean of the level's own
    effect on the feature. Features that are correlated with these get a mean too: many treated rows say less of a
    level whose rows had other reasons to be treated. For random slopes, `times` is the feature that they multiply:
    only it and the `MAX_RELATED` features most correlated with it get means.
    """
    sizes = group_sums(weight, level, levels)[:, None]
    total = sizes.sum()
    sums = group_sums(features.T * weight, level, levels, dim=1).T
    centre = sums.sum(0) / total
    sums -= sizes * centre
    means = sums / sizes.clamp(min=1e-300)

    # A one-way analysis of variance of each feature.
    seen = max(2, int(sizes.count_nonzero()))
    squares = weight @ features.square()
    between = (sums * means).sum(0)
    within = squares - total * centre**2 - between
    f_ratio = (between / (seen - 1)) / (within / max(1, rows - seen))
    varies = within > 1e-10 * squares
    kept = varies & (f_ratio > 1 + F_RATIO_EVIDENCE * (2 / (seen - 1)) ** 0.5)
    if times is not None:
        kept &= torch.arange(len(kept), device=kept.device) == times

    products = (features[:, kept].T * weight) @ features - total * centre[kept, None] * centre
    squared_correlations = products**2 / ((within + between)[kept, None] * (within + between))
    is_related = varies & (squared_correlations > max(MIN_CORRELATION**2, CORRELATION_EVIDENCE**2 / rows)).any(0)
    if times is not None:
        is_related &= (squared_correlations.sum(0) * is_related).argsort(descending=True).argsort() <= MAX_RELATED

    prior_rows = (total / seen / (f_ratio[kept] - 1)).clamp(min=MIN_PRIOR_ROWS)
    posterior = sums[:, kept] / (sizes + prior_rows)
    low, high = (features[:, kept][weight > 0] - centre[kept]).aminmax(dim=0)
    # Only a feature of two values reaches this bound on its variance (Bhatia and Davis 2000).
    has_two_values = (within + between)[kept] / total > -low * high * (1 - 1e-9)
    logit = _expected_logit((posterior - low) / (high - low), sizes + prior_rows)
    logit = (logit - (sizes * logit).sum(0) / total) * (sizes > 0)
    return torch.cat([means[:, kept | is_related], torch.where(has_two_values, logit, posterior)], 1)


def _expected_logit(mean: Tensor, concentration: Tensor) -> Tensor:
    """The mean logit of a Beta distribution. Unlike the mean itself, it goes on falling as failures are added."""
    return (mean * concentration).digamma() - ((1 - mean) * concentration).digamma()
