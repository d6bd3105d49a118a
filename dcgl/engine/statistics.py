"""Weighted particles to a statistic. Each tensor that comes out is [members or 1, points or 1]."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from dcgl.engine.execution import Outcome


@dataclass(frozen=True)
class Tally:
    log_total: Tensor
    means: list[Tensor]
    variances: list[Tensor]
    effective: Tensor
    """How many equally weighted particles these are worth."""
    effective_rows: Tensor
    """How many equally weighted rows of the data they are worth."""


def tally(outcomes: Iterable[Outcome]) -> Tally:
    """Chunks are summed one by one, so memory does not grow with their number."""
    parts = [_moments(outcome) for outcome in outcomes]
    log_totals, moments = torch.stack([part[0] for part in parts]), torch.stack([part[1] for part in parts], 1)
    log_total = log_totals.logsumexp(0)
    shares = (log_totals - log_total).exp()
    squares, row_squares, *columns = torch.where(shares > 0, moments, 0)
    means = [(shares * mean).sum(0) for mean in columns[::2]]
    within = zip(columns[::2], columns[1::2], means, strict=True)
    variances = [(shares * (variance + (part - mean) ** 2)).sum(0) for part, variance, mean in within]
    effective, effective_rows = ((1 / (shares**2 * each).sum(0)).nan_to_num(0) for each in (squares, row_squares))
    return Tally(log_total, means, variances, effective, effective_rows)


def quantile(outcomes: list[Outcome], probability: Tensor) -> Tensor:
    """The least value at which the cumulative weight reaches the probability."""
    values, order = torch.cat([each.outputs[0] for each in outcomes], -1).sort(-1)
    cumulative = torch.cat([each.log_weight for each in outcomes], -1).softmax(-1).gather(-1, order).cumsum(-1)
    place = (cumulative < probability[..., None] * (1 - 1e-12)).sum(-1, keepdim=True).clamp(max=values.shape[-1] - 1)
    found = values.expand(*place.shape[:2], -1).gather(-1, place)[..., 0]
    return torch.where(cumulative[..., -1].isnan() | values[..., -1].isnan(), torch.nan, found)


def _moments(outcome: Outcome) -> tuple[Tensor, Tensor]:
    peak = outcome.log_weight.amax(-1, keepdim=True).nan_to_num(neginf=0)
    weights = (outcome.log_weight - peak).exp_()
    total = weights.sum(-1, keepdim=True)
    weights /= total
    squares, own = (weights**2).sum(-1), weights[:1]
    row = torch.arange(own.shape[-1]) if outcome.row is None else outcome.row - outcome.row[0]
    of_rows = own.new_zeros(*own.shape[:2], int(row[-1]) + 1).index_add_(2, row, own)
    columns = [squares, (own * of_rows[..., row] / outcome.rows).sum(-1).expand_as(squares)]
    for output in outcome.outputs:
        mean = (weights * output).sum(-1, keepdim=True)
        columns += [mean[..., 0], (weights * (output - mean) ** 2).sum(-1)]
    return (peak + total.log())[..., 0], torch.stack(columns)
