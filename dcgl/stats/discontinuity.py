"""The limits of some outcomes at a threshold, adjusted for covariates; and tests of what they rest on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import log

import numpy as np
from scipy.special import fdtrc, ndtr

from dcgl.arrays import Flags, Floats
from dcgl.stats.local_polynomial import (
    MIN_ROWS,
    MIN_VALUES,
    Bandwidths,
    LocalFit,
    Side,
    bandwidths,
    boundary_estimate,
    pilot_bandwidth,
)

LEAST_DEPARTURE = 0.2
"""Ties that depart by less of the jump are let pass. A judgement: rounding moves them by half, a wrong rule by all."""
LEAST_TIED, LEAST_F = 5, 2
"""Judgements: how many rows a score needs to count as a group, and what design effect of such groups matters."""

Features = Mapping[str, Floats]
"""Complete numeric columns over all of a dataset's records, by name."""


@dataclass(frozen=True)
class Limits:
    """The limits of k outcomes from each of some sides."""

    value: Floats
    """[sides, k]"""
    corrected: Floats
    """[sides, k], less the estimated bias."""
    influence: list[Floats]
    """For each side, [its first records, sides × k]: their shares in the errors of `corrected`."""
    least_variance: Floats
    """[sides, k]: where events are rare, that of `corrected` is no less, whatever those shares say."""
    bandwidths: Bandwidths
    covariates: list[str]
    """The names of the covariates that were adjusted for."""


def limits(sides: Sequence[Side], features: Features, heaped: Flags, units: int) -> Limits:
    """The local linear limits of the sides' columns. `units` is the number of independent observations in the dataset.

    Covariates enter linearly, with one slope for both sides (Calonico, Cattaneo, Farrell and Titiunik 2019). What they
    explain has one limit, which is estimated from both sides and added back, so that it drops out of a jump. Records
    whose score is `heaped` may be unlike the others (Barreca, Lindo and Waddell 2016), and get a level of their own.
    """
    names, slopes, overfit = _covariate_slopes(sides, features, heaped)
    size, parts = sides[0].columns.shape[1], []
    for side in sides:
        explained = _matrix(features, names, side) @ slopes[:-1]
        parts.append((side.columns - explained - np.outer(heaped[side.records], slopes[-1]), explained))
    chosen = bandwidths([side.with_columns(rest) for side, (rest, _) in zip(sides, parts, strict=True)])
    heaps = np.concatenate([heaped[side.records[: side.within(chosen.bias)]] for side in sides])
    value = corrected = np.tile(slopes[-1] * heaps.mean(), len(sides))
    influence, least_variance = [], []
    for place, (side, columns) in enumerate(zip(sides, parts, strict=True)):
        estimate = boundary_estimate(side.with_columns(np.hstack(columns)), chosen)
        shares = np.kron([np.eye(len(sides))[place], np.full(len(sides), 1 / len(sides))], np.eye(size))
        value, corrected = value + estimate.value @ shares, corrected + estimate.corrected @ shares
        influence.append(estimate.influence @ shares * estimate.widening(units) * overfit)
        least_variance.append(LocalFit(side, 2, chosen.bias).least_variance(estimate.weights))
    value = value.reshape(-1, size)
    corrected = corrected.reshape(-1, size)
    return Limits(value, corrected, influence, np.array(least_variance), chosen, names)


def _matrix(features: Features, names: Sequence[str], side: Side) -> Floats:
    return np.array([features[name][side.records] for name in names], dtype=float).reshape(-1, len(side.records)).T


def _covariate_slopes(sides: Sequence[Side], features: Features, heaped: Flags) -> tuple[list[str], Floats, float]:
    """The covariates that forward selection by BIC takes for any outcome, near the threshold.

    Returns their names; their slopes, [covariates + 1, k], with that of being heaped last; and the factor by which
    fitting them has shrunk the residuals.
    """
    pilot = pilot_bandwidth(sides)
    size = sides[0].columns.shape[1]
    names = list(features)
    gram, rows = np.zeros((len(names) + 1 + size,) * 2), 0.0
    for side in (side.where(side.distance < pilot) for side in sides):
        columns = np.column_stack([_matrix(features, names, side), heaped[side.records], side.columns])
        residuals = LocalFit(side.with_columns(columns), 2, pilot).residuals
        kernel = side.kernel(pilot)
        # A column that is a parabola in the score leaves only rounding error.
        residuals[:, abs(residuals).max(0) <= 1e-9 * np.ptp(columns, axis=0)] = 0
        gram += residuals.T @ (residuals * kernel[:, None])
        rows += kernel.sum() ** 2 / (kernel**2 / side.count).sum()
    heap = len(names)
    start = [heap] if gram[heap, heap] > 0 else []
    selected = (_forward_selection(gram, start, heap, outcome, rows) for outcome in range(heap + 1, len(gram)))
    taken = sorted({heap}.union(*selected))
    scale = np.sqrt(gram.diagonal()[taken]).clip(min=1e-150)[:, None]
    slopes = np.linalg.pinv(gram[np.ix_(taken, taken)] / scale / scale.T, 1e-9) @ (gram[taken, heap + 1 :] / scale)
    slopes = np.where(gram.diagonal()[taken, None] > 0, slopes / scale, 0)
    return [names[place] for place in taken[:-1]], slopes, np.sqrt(rows / max(rows - len(taken) + 1, 1))


def _forward_selection(gram: Floats, start: list[int], candidates: int, outcome: int, rows: float) -> list[int]:
    """The columns that join those of `start`, one by one, while each lowers BIC. Each takes `MIN_ROWS` rows."""
    taken: list[int] = []
    original, pending = gram.diagonal(), list(start)
    while True:
        for place in pending:
            gram = gram - np.outer(gram[place], gram[place]) / gram[place, place]
        taken += pending
        is_open = gram.diagonal()[:candidates] > 1e-8 * original[:candidates]
        variances = np.where(is_open, gram.diagonal()[:candidates], np.inf)
        gains = gram[outcome, :candidates] ** 2 / variances
        needed = max(-np.expm1(-log(rows) / rows) * gram[outcome, outcome], 1e-10 * original[outcome])
        if gains.max(initial=0) <= needed or MIN_ROWS * (len(taken) + 1) > rows:
            return taken
        pending = [int(gains.argmax())]


def jump_test(sides: Sequence[Side]) -> tuple[float, float]:
    """The jump in the sides' one column, and the robust bias-corrected p-value of there being none."""
    chosen = bandwidths(sides)
    above, below = (boundary_estimate(side, chosen) for side in sides)
    variance = 0.0
    for side, estimate in zip(sides, (above, below), strict=True):
        sandwich = np.square(side.totals(estimate.influence * estimate.widening())).sum()
        variance += max(float(sandwich), float(LocalFit(side, 2, chosen.bias).least_variance(estimate.weights)[0]))
    jump, corrected = (above.value - below.value)[0], (above.corrected - below.corrected)[0]
    return float(jump), normal_p_value(float(corrected), variance)


def tie_test(side: Side, opposite: Floats) -> tuple[float, float] | None:
    """Whether the rows at a side's nearest score lie on the curve of its other rows, or toward the `opposite` limits.

    Returns the share of the jump by which they depart, and the p-value, for the column that departs most clearly.
    None if they are too few, or the other rows cannot show a curve.
    """
    is_tied = side.distance == side.distance[0]
    tied, rest = side.where(is_tied), side.where(~is_tied)
    if tied.count.sum() < MIN_ROWS or not rest.is_enough or (chosen := bandwidths([rest])).is_coarse:
        return None
    limit, shares = boundary_estimate(rest, chosen), tied.weight / tied.weight.sum()
    mean = shares @ tied.columns
    sandwich = np.square(tied.totals(shares[:, None] * (tied.columns - mean))).sum(0)
    pooled = np.square(LocalFit(rest, 2, chosen.bias).residuals).mean(0) * (shares**2 / tied.count).sum()
    variance = np.maximum(sandwich, pooled) + np.square(rest.totals(limit.influence * limit.widening())).sum(0)
    departure, jump = mean - limit.corrected, opposite - limit.corrected
    share = np.divide(departure, jump, out=np.zeros_like(jump), where=jump != 0)
    p_values = np.where(share > LEAST_DEPARTURE, [*map(normal_p_value, departure, variance)], 1)
    return float(share[p_values.argmin()]), min(1.0, float(p_values.min()) * len(p_values))


def lack_of_fit_test(sides: Sequence[Side], bandwidth: float) -> tuple[float, float] | None:
    """Whether rows that share a score share an error too (Lee and Card 2008), by an F test of the local parabolas.

    Returns the greatest F statistic of any column, and its p-value. None if few scores are shared.
    """
    between, within = np.zeros((2, sides[0].columns.shape[1]))
    between_freedom = within_freedom = 0.0
    for side in sides:
        value = side.values.searchsorted(side.distance)
        side = side.where(np.bincount(value, side.count)[value] >= LEAST_TIED)
        if (values := side.values.searchsorted(bandwidth)) <= MIN_VALUES:
            continue
        residuals = LocalFit(replace(side, weight=side.count), 2, bandwidth).residuals
        value, count = side.values.searchsorted(side.distance[: len(residuals)]), side.count[: len(residuals)]
        totals = np.column_stack([np.bincount(value, count * column) for column in residuals.T])
        means = (totals / np.bincount(value, count)[:, None])[value]
        between += count @ means**2
        within += count @ (residuals - means) ** 2 + 1e-12 * count.sum() * side.columns.var(0)
        between_freedom += values - MIN_VALUES
        within_freedom += count.sum() - values
    if not (between_freedom and within.any()):
        return None
    statistic = float((between[within > 0] / within[within > 0]).max()) * within_freedom / between_freedom
    p_value = min(1.0, float(fdtrc(between_freedom, within_freedom, statistic)) * len(within))
    return statistic, p_value if statistic > LEAST_F else 1.0


def normal_p_value(estimate: float, variance: float) -> float:
    """The two-sided p-value against a mean of 0. With no variance it is 1 if the estimate is 0, and else 0."""
    if variance > 0:
        return float(2 * ndtr(-abs(estimate) / np.sqrt(variance)))
    return float(abs(estimate) < 1e-9)
