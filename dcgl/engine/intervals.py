"""Intervals, p-values and simultaneous bands from Bayesian-bootstrap replicates (Rubin 1981).

No model is trained again for a replicate. Most are the value plus the rows' influence values, each times a random
weight, or a plug-in value under fits that were moved in that way. Their variance then estimates the sandwich variance.
"""

from dataclasses import dataclass
from math import sqrt

import torch
from scipy.special import ndtr, ndtri, stdtr, stdtrit
from torch import Tensor

ROUNDING = 1e-12
"""A difference under this share of a value is taken for rounding error."""
TIED = 0.2
"""A judgement: if this share of the replicates equal the value, a step is too coarse for a t interval."""


@dataclass(frozen=True)
class Estimate:
    """A term at some points, which run along the last axis of every tensor."""

    value: Tensor
    mc_error: Tensor
    replicates: Tensor
    """[replicates, points]. There are none if nothing is learned."""
    variants: Tensor | None = None
    """[variants, replicates or 1, points]: under a `max` or `min`, the replicates in each case of which is best."""
    band: Tensor | None = None
    """[2, points], if it is no multiple of the interval."""

    @property
    def sides(self) -> tuple[Tensor, Tensor]:
        """The replicates from which the lower and the upper end of the interval are read."""
        if self.variants is None:
            return self.replicates, self.replicates
        return self.variants.amin(0).expand_as(self.replicates), self.variants.amax(0).expand_as(self.replicates)

    def centre(self, side: Tensor) -> Tensor:
        """The value around which one of its `sides` varies."""
        return self.value + (side - self.replicates).nanmean(0).nan_to_num(0, 0, 0)


def interval(estimate: Estimate, level: float, units: int) -> Tensor:
    """The confidence interval, [points, 2]. `units` is the number of independent rows or clusters."""
    if estimate.variants is None:
        return _interval(estimate.value, estimate.replicates, estimate.mc_error, level, units)
    low, high = (_interval(estimate.centre(side), side, estimate.mc_error, level, units) for side in estimate.sides)
    return torch.stack([low[:, 0].minimum(estimate.value), high[:, 1].maximum(estimate.value)], 1)


def _interval(value: Tensor, replicates: Tensor, mc_error: Tensor, level: float, units: int) -> Tensor:
    """A t interval; or a percentile interval, where the replicates move in steps, as a quantile of counts does, or
    their skewness is over 0.5 and over three of its standard errors.

    Percentiles are read as far out as the replicates reach, and stretched from there. If the replicates lie off the
    value, the interval also holds that of the replicates moved onto it, so that the value is never at its end.
    """
    moves = replicates - value
    count = len(replicates)
    critical = t_critical(level, count, units)
    deviation = standard_deviation(moves)
    half = critical * deviation.hypot(mc_error)
    ends = torch.stack([-half, half], 1)
    skewness = _mean((moves - _mean(moves)).pow_(3)) / deviation**3
    has_steps = ((moves == 0).sum(0) > TIED * count) & (deviation > 0) & (mc_error == 0)
    if (skewed := has_steps | ~(skewness.abs() <= max(0.5, 3 * sqrt(6 / count)))).any():
        reach = min(float(stdtrit(units - 1, (1 + level) / 2)), float(ndtri(count / (count + 1))))
        low, median, high = moves[:, skewed].nanquantile(moves.new_tensor([ndtr(-reach), 0.5, ndtr(reach)]), 0)
        # Between two endless replicates a percentile is not a number.
        high = torch.where(high.isnan() & moves[:, skewed].isposinf().any(0), torch.inf, high)
        median = median.nan_to_num(0, 0, 0)
        ends[skewed] = torch.stack([low - median.clamp(min=0), high - median.clamp(max=0)], 1) * (critical / reach)
    return value[:, None] + ends


def p_values(centre: Tensor, ends: Tensor, null: float, level: float, replicates: int, units: int) -> Tensor:
    """[points]: two-sided p-values against `null`, from intervals, [points, 2] (after Altman and Bland 2011).

    The standard error is that of a t interval with the same end on the side of `null`. So p is under 1 - `level` just
    where the interval excludes `null`, whatever has widened it. A ratio whose interval is more symmetric on the log
    scale is tested there. NaN where that end is infinite, or the interval is a point.
    """
    points = torch.column_stack([centre, ends, torch.full_like(centre, null)])
    skews = [
        (scale[:, 1:3].mean(1) - scale[:, 0]).abs() / scale[:, 1:3].diff()[:, 0] for scale in (points, points.log())
    ]
    is_logarithmic = (skews[1] < skews[0]) & (null > 0)
    centre, low, high, nulls = torch.where(is_logarithmic[:, None], points.log(), points).T
    margin = torch.where(centre > nulls, centre - low, high - centre)
    statistic = ((centre - nulls).abs() / margin).where(centre != nulls, 0) * t_critical(level, replicates, units)
    tails = centre.new_tensor(2 * stdtr(_degrees_of_freedom(replicates, units), -statistic.cpu().numpy()))
    return tails.where(margin.isfinite() & (high - low > ROUNDING * centre.abs()), torch.nan)


def t_critical(level: float, replicates: int, units: int) -> float:
    return float(stdtrit(_degrees_of_freedom(replicates, units), (1 + level) / 2))


def t_statistics(moves: Tensor, value: Tensor) -> Tensor:
    """Each replicate's move, [replicates, ...], over the root mean square of the others'; 0 where nothing moves.

    Leaving each out makes them exchangeable with the estimate's own t statistic, however few they are.
    """
    squares = moves.nan_to_num(0, 0, 0).square_()
    total = squares.sum(0)
    is_moving = total > len(moves) * (ROUNDING * value) ** 2
    others = squares.neg_().add_(total).div_(len(moves) - 1)
    return others.rsqrt_().mul_(moves).nan_to_num_(0, 1e9, -1e9).mul_(is_moving)


def sup_t_critical(sups: Tensor, level: float, tests: int | Tensor, sides: int, units: int) -> Tensor:
    """The critical value of the greatest of some t statistics (Montiel Olea and Plagborg-Møller 2019).

    `sups` is that greatest in each replicate, as [replicates, ...]. Its quantile is uncertain, so it is read half a
    standard error further out (a heuristic, checked by simulation). If the replicates do not reach the level, the tail
    probability where they end is scaled down to it. The result lies between the value for one test and Bonferroni's.
    """
    count = len(sups)
    alpha = 1 - level
    reach = min(level, (count - 1) / (count + 1))
    rank = min(count, reach * (count + 1) + sqrt(count * reach * (1 - reach)) / 2)
    quantile = sups.quantile((rank - 1) / (count - 1), 0).cpu().numpy()
    bonferroni = alpha / sides / torch.as_tensor(tests, device="cpu").clamp(min=1).numpy()
    tail = (stdtr(count - 1, -quantile) * alpha / (1 - reach)).clip(bonferroni, alpha / sides)
    return sups.new_tensor(-stdtrit(_degrees_of_freedom(count, units), tail))


def band(centre: Tensor, ends: Tensor, sups: Tensor, level: float, units: int) -> Tensor:
    """The sup-t band, [points, 2]: the intervals `ends`, stretched about `centre` until they hold all at once.

    `sups` is each replicate's greatest absolute t statistic over all the points.
    """
    ratio = sup_t_critical(sups, level, len(ends), 2, units) / t_critical(level, len(sups), units)
    return ends + ((ends - centre) * (ratio - 1).clamp(min=0)).nan_to_num(0, 0, 0)


def standard_deviation(values: Tensor) -> Tensor:
    """Along the first axis, leaving out NaNs."""
    count = _count(values)
    return ((values - values.nansum(0) / count).square_().nansum(0) / (count - 1).clamp(min=1)).sqrt()


def _mean(values: Tensor) -> Tensor:
    """Along the first axis, leaving out NaNs."""
    return values.nansum(0) / _count(values)


def _count(values: Tensor) -> Tensor:
    """How many along the first axis are not NaN. Their total rules out NaNs in a tenth of the time of a count."""
    return (~values.isnan()).sum(0) if values.sum().isnan() else values.new_tensor(len(values))


def _degrees_of_freedom(replicates: int, units: int) -> float:
    """Few replicates and few independent rows both leave a standard error uncertain, and their variances add."""
    return 1 / (1 / (replicates - 1) + 1 / (units - 1))
