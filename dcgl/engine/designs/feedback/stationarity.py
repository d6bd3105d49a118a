"""A test of the assumption that periods share a mechanism, where the time is not a parent.

A hazard that rises with time would otherwise be spread evenly, and bias every risk but the last. The held-out residuals
are summed within groups of periods, for a score test like that of Hosmer and Lemeshow (1980).
"""

import torch
from scipy.special import chdtri

from dcgl.engine.designs.feedback.cohort import BaselineCohort
from dcgl.engine.designs.feedback.components import Components
from dcgl.estimation.weighted import group_sums

GROUPS = 4
"""How many groups of periods, with about equally many rows. A judgement: a few show a trend, and each has events."""
LEVEL = 1e-4
"""The chance of a false alarm in each test."""


def changes_over_time(components: Components, cohort: BaselineCohort) -> bool:
    """Whether a shared mechanism's mean, or the chance of one of its levels, differs from one time to another."""
    mechanism, table = components.mechanism, cohort.histories.table
    if mechanism.dataset is not cohort.store.dataset or mechanism.study.graph.time_node in mechanism.key.predictors:
        return False
    # The moments are [residual or variance, components, records], and 0 where the mechanism has no row.
    tested = slice(1 if components.levels is None else None)
    parts = [torch.stack([chunk.components, chunk.covariance.diagonal().T])[:, tested] for chunk in components.held_out]
    moments = mechanism.dataset.weight.new_zeros(*parts[0].shape[:2], len(mechanism.dataset))
    for chunk, part in zip(components.held_out, parts, strict=True):
        moments[..., mechanism.rows[chunk.places]] = part.double()
    residuals, variances = moments[..., cohort.records_of(slice(None))]

    period, count, weight = (
        torch.as_tensor(column, device=moments.device)
        for column in (cohort.histories.period, table.counts, table.weights)
    )
    sizes = period.bincount(count * (variances > 0).any(0))
    group = (GROUPS * (sizes.cumsum(0) - sizes / 2) / sizes.sum()).nan_to_num(0).long().clamp(max=GROUPS - 1)[period]
    scores = group_sums(weight * residuals, group, GROUPS, -1)
    expected, observed = (group_sums(weight**2 / count * part, group, GROUPS, -1) for part in (variances, residuals**2))
    information = expected.maximum(observed)
    scores -= information * (scores.sum(1) / information.sum(1))[:, None]
    return bool(((scores**2 / information).nansum(1) > chdtri(GROUPS - 1, LEVEL)).any())
