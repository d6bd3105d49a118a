"""Statistics of weighted particles (self-normalised importance sampling), each as [members or 1, points or 1]."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from dcgl.engine.execution import Outcome
from dcgl.engine.particles import inverse_cdf


@dataclass(frozen=True)
class WeightedMoments:
    log_total: Tensor
    """The logarithm of the total weight, which estimates the probability or density of the evidence."""
    means: list[Tensor]
    """One for each output of the plan."""
    variances: list[Tensor]
    effective_size: Tensor
    """The effective sample size of the particles (Kish 1965)."""
    effective_rows: Tensor
    """The effective sample size of the rows of the data that the particles come from."""


def weighted_moments(outcomes: Iterable[Outcome]) -> WeightedMoments:
    """Chunks are summed one by one, so memory does not grow with their number."""
    parts = [*map(_moments, outcomes)]
    if len(parts) == 1:
        return parts[0]
    log_totals = torch.stack([part.log_total for part in parts])
    log_total = log_totals.logsumexp(0)
    shares = (log_totals - log_total).exp()

    def pooled(values: Iterable[Tensor], power: int = 1) -> Tensor:
        return (shares**power * torch.where(shares > 0, torch.stack(list(values)), 0)).sum(0)

    means = [pooled(part.means[output] for part in parts) for output in range(len(parts[0].means))]
    variances = [
        pooled(part.variances[output] + (part.means[output] - mean) ** 2 for part in parts)
        for output, mean in enumerate(means)
    ]
    effective_size = (1 / pooled((1 / part.effective_size for part in parts), 2)).nan_to_num(0)
    effective_rows = (1 / pooled((1 / part.effective_rows for part in parts), 2)).nan_to_num(0)
    return WeightedMoments(log_total, means, variances, effective_size, effective_rows)


def quantile(outcomes: list[Outcome]) -> Tensor:
    """The weighted quantile of the first output, at the probability that the second gives."""
    probability = torch.stack([outcome.outputs[1].amax(-1) for outcome in outcomes]).amax(0)
    values, order = torch.cat([outcome.outputs[0] for outcome in outcomes], -1).sort(-1)
    weights = torch.cat([outcome.log_weight for outcome in outcomes], -1).softmax(-1).gather(-1, order)
    reached = values.gather(-1, inverse_cdf(weights, probability[..., None] * (1 - 1e-12)))[..., 0]
    return torch.where(weights[..., -1].isnan() | values[..., -1].isnan(), torch.nan, reached)


def _moments(outcome: Outcome) -> WeightedMoments:
    """The moments of one chunk of particles. A single particle, as an exact plan has, takes a quicker way."""
    if outcome.log_weight.shape[2] == 1:
        log_weight = outcome.log_weight[..., 0]
        means = [output[..., 0] for output in outcome.outputs]
        alive = log_weight.new_ones(())
        variance = log_weight.new_zeros(())
        if not outcome.is_alive:
            alive = (log_weight > -torch.inf).double()
            means = [mean / alive for mean in means]
            variance = variance / alive
        variance, alive, rows = (it.expand_as(log_weight) for it in (variance, alive, alive * outcome.rows[0]))
        return WeightedMoments(log_weight, means, [variance] * len(means), alive, rows)
    peak = outcome.log_weight.amax(-1, keepdim=True).nan_to_num(neginf=0)
    weights = (outcome.log_weight - peak).exp_()
    total = weights.sum(-1, keepdim=True)
    weights /= total
    squares = (weights**2).sum(-1)
    first = weights[:1]
    row = torch.arange(first.shape[-1], device=first.device) if outcome.row is None else outcome.row - outcome.row[0]
    row_weights = first.new_zeros(*first.shape[:2], int(row[-1]) + 1).index_add_(2, row, first)
    row_squares = (first * row_weights[..., row] / outcome.rows).sum(-1).expand_as(squares)
    means = [(weights * output).sum(-1) for output in outcome.outputs]
    pairs = zip(outcome.outputs, means, strict=True)
    variances = [(weights * (output - mean[..., None]) ** 2).sum(-1) for output, mean in pairs]
    effective_size = (1 / squares).nan_to_num(0)
    effective_rows = (1 / row_squares).nan_to_num(0)
    return WeightedMoments((peak + total.log())[..., 0], means, variances, effective_size, effective_rows)
