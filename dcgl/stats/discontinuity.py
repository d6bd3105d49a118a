"""The limits of some outcomes at a threshold, adjusted for covariates; and the tests that nothing else jumps there."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import log

import numpy as np
from scipy.special import ndtr, pdtrc

from dcgl.arrays import Flags, Floats, Indices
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

HEAP_LEVEL = 1e-6
"""How unlikely a value's count must be for it to be a heap. It is strict, since every value is looked at."""
MAX_BINS = 2000
"""On each side, in the histogram of the test for bunching."""
_NORMAL_MAD = 0.6745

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
    bandwidths: Bandwidths
    covariates: list[str]
    """Those that were adjusted for."""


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
    influence = []
    for place, (side, columns) in enumerate(zip(sides, parts, strict=True)):
        estimate = boundary_estimate(side.with_columns(np.hstack(columns)), chosen)
        shares = np.kron([np.eye(len(sides))[place], np.full(len(sides), 1 / len(sides))], np.eye(size))
        value, corrected = value + estimate.value @ shares, corrected + estimate.corrected @ shares
        influence.append(estimate.influence @ shares * estimate.widening(units) * overfit)
    return Limits(value.reshape(-1, size), corrected.reshape(-1, size), influence, chosen, names)


def _matrix(features: Features, names: Sequence[str], side: Side) -> Floats:
    return np.array([features[name][side.records] for name in names], dtype=float).reshape(-1, len(side.records)).T


def _covariate_slopes(sides: Sequence[Side], features: Features, heaped: Flags) -> tuple[list[str], Floats, float]:
    """The covariates that forward selection by BIC takes for any outcome, near the threshold.

    Returns their names; their slopes, [covariates + 1, k], with that of being heaped last; and the factor by which
    fitting them has shrunk the residuals.
    """
    pilot, size, names = pilot_bandwidth(sides), sides[0].columns.shape[1], list(features)
    gram, rows = np.zeros((len(names) + 1 + size,) * 2), 0.0
    for side in (side.where(side.distance < pilot) for side in sides):
        columns = np.column_stack([_matrix(features, names, side), heaped[side.records], side.columns])
        residuals, kernel = LocalFit(side.with_columns(columns), 2, pilot).residuals, side.kernel(pilot)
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
        gains = np.where(is_open, gram[outcome, :candidates] ** 2, 0) / np.where(
            is_open, gram.diagonal()[:candidates], 1
        )
        needed = max(-np.expm1(-log(rows) / rows) * gram[outcome, outcome], 1e-10 * original[outcome])
        if gains.max(initial=0) <= needed or MIN_ROWS * (len(taken) + 1) > rows:
            return taken
        pending = [int(gains.argmax())]


@dataclass(frozen=True)
class Heaps:
    """Which scores are far commoner than their neighbours, as rounding makes them. Each array is [records]."""

    p_value: Floats
    """The Poisson chance of so many rows, at twice the median count of the ten nearest values. A local heuristic,
    which a smooth density over whole numbers passes."""
    usual_share: Floats
    """That median over the score's own count."""

    @classmethod
    def of(cls, score: Floats, count: Floats) -> "Heaps":
        which = np.unique(score, return_inverse=True)[1]
        tally = np.bincount(which, np.where(np.isnan(score), 0, count))
        p_value, usual_share = np.ones((2, len(tally)))
        common = np.flatnonzero(tally >= MIN_ROWS)
        usual = np.median(tally[(common[:, None] + np.r_[-5:0, 1:6]).clip(0, len(tally) - 1)], axis=1).clip(min=1)
        p_value[common], usual_share[common] = pdtrc(tally[common] - 1, 2 * usual), usual / tally[common]
        return cls(p_value[which], usual_share[which])

    @cached_property
    def mask(self) -> Flags:
        return self.p_value < HEAP_LEVEL

    def levelled(self, side: Side) -> Side:
        """The side with each heap weighted down to its neighbours."""
        share = np.where(self.mask, self.usual_share, 1)[side.records]
        return replace(side, weight=side.weight * share, count=side.count * share)


def jump_test(sides: Sequence[Side]) -> tuple[float, float]:
    """The jump in the sides' one column, and the robust bias-corrected p-value of there being none."""
    chosen = bandwidths(sides)
    above, below = (boundary_estimate(side, chosen) for side in sides)
    totals = (side.totals(it.influence * it.widening()) for side, it in zip(sides, (above, below), strict=True))
    variance = sum(float(np.square(total).sum()) for total in totals)
    return float((above.value - below.value)[0]), _p_value(float((above.corrected - below.corrected)[0]), variance)


def bunching_test(sides: Sequence[Side]) -> tuple[float, float] | None:
    """The ratio of the score's density above to that below, and the p-value of its being 1. None if bins are too few,
    or the rows around the threshold have been cut out.

    As in McCrary (2008), a fine histogram is smoothed on each side; here with the robust bias correction. Each bin
    holds equally many values of a discrete score. The variance is that of sampling, or more if the bins
    are overdispersed, as under uneven rounding.
    """
    step = float(np.median(np.concatenate([np.diff(side.values) for side in sides])))
    rows = sum(side.count.sum() for side in sides)
    spread = np.median(np.concatenate([side.distance for side in sides])) / _NORMAL_MAD
    width = step * max(1, round(2 * spread / np.sqrt(rows) / step))
    if min(side.distance[0] for side in sides) > 2 * width:
        return None
    edge = sides[0].distance[0] - step / 2
    histograms, bins = [], []
    for side, shift in zip(sides, (-edge, edge), strict=True):
        bins.append(((side.distance + shift) / width).clip(0, MAX_BINS).astype(np.intp))
        heights = np.bincount(bins[-1], side.weight)[:-1].astype(float)  # the last bin is not full
        places, ones = np.arange(len(heights)), np.ones(len(heights))
        histograms.append(Side(places, ones.cumsum() - 0.5, ones, ones, None, heights[:, None], min_rows=1))
    if min(len(histogram.records) for histogram in histograms) <= MIN_VALUES:
        return None
    chosen, variance = bandwidths(histograms), 0.0
    dispersion = _dispersion(sides, bins)
    above, below = (boundary_estimate(histogram, chosen) for histogram in histograms)
    for side, places, estimate in zip(sides, bins, (above, below), strict=True):
        near = places[places < len(estimate.weights)]
        clustered = side.totals((estimate.weights[near] * side.weight[: len(near)])[:, None])
        poisson = estimate.weights**2 @ np.bincount(places, side.weight**2 / side.count)[: len(estimate.weights)]
        variance += max(float(np.square(clustered).sum()), dispersion * float(poisson))
    ratio = above.value[0] / below.value[0] if below.value[0] > 0 else np.inf
    return max(0.0, float(ratio)), _p_value(float((above.corrected - below.corrected)[0]), variance)


def _dispersion(sides: Sequence[Side], bins: Sequence[Indices]) -> float:
    """The variance of the bins' heights over that of Poisson counts. It is read from the median size of their second
    differences, which a distortion near the threshold alone hardly moves."""
    scores = []
    for side, places in zip(sides, bins, strict=True):
        differences = np.diff(np.bincount(places, side.weight)[:-1], 2)
        variances = np.convolve(np.bincount(places, side.weight**2 / side.count)[:-1], [1, 4, 1], "valid")
        scores.append(abs(differences[variances > 0]) / np.sqrt(variances[variances > 0]))
    return float(np.median(np.concatenate(scores)) / _NORMAL_MAD) ** 2


def _p_value(estimate: float, variance: float) -> float:
    if variance > 0:
        return float(2 * ndtr(-abs(estimate) / np.sqrt(variance)))
    return float(abs(estimate) < 1e-9)
