"""The distribution of a running variable: heaps at round values, and McCrary's test for a jump in its density."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import pdtrc

from dcgl.arrays import Flags, Floats, Indices
from dcgl.stats.discontinuity import normal_p_value
from dcgl.stats.local_polynomial import (
    MIN_ROWS,
    MIN_VALUES,
    Side,
    bandwidths,
    boundary_estimate,
)

HEAP_LEVEL = 1e-6
"""How unlikely a value's count must be for it to be a heap. It is strict, since every value is looked at."""
_NORMAL_MAD = 0.6745
"""The median absolute value of a standard Normal."""


@dataclass(frozen=True)
class Heaps:
    """Which scores are far commoner than their neighbours, as rounding makes them. Each array is [records]."""

    p_value: Floats
    """The Poisson chance of so many rows, at twice the usual count: the median of the ten nearest values, or the mean
    of the two adjacent ones if that is more. A local heuristic, which a smooth density over a coarse grid passes."""
    usual_share: Floats
    """The usual count over the score's own count."""

    @classmethod
    def of(cls, score: Floats, count: Floats) -> "Heaps":
        which = np.unique(score, return_inverse=True)[1]
        tally = np.bincount(which, np.where(np.isnan(score), 0, count))
        p_value, usual_share = np.ones((2, len(tally)))
        common = np.flatnonzero(tally >= MIN_ROWS)
        nearest = tally[(common[:, None] + np.r_[-5:0, 1:6]).clip(0, len(tally) - 1)]
        usual = np.maximum(np.median(nearest, axis=1), nearest[:, 4:6].mean(1)).clip(min=1)
        p_value[common], usual_share[common] = pdtrc(tally[common] - 1, 2 * usual), usual / tally[common]
        return cls(p_value[which], usual_share[which])

    @cached_property
    def mask(self) -> Flags:
        return self.p_value < HEAP_LEVEL

    def levelled(self, side: Side) -> Side:
        """The side with each heap weighted down to its neighbours."""
        share = np.where(self.mask, self.usual_share, 1)[side.records]
        return replace(side, weight=side.weight * share, count=side.count * share)


def bunching_test(sides: Sequence[Side]) -> tuple[float, float] | None:
    """The ratio of the score's density above to that below, and the p-value of its being 1. None if bins are too few,
    or a wide hole has been cut around the threshold.

    As in McCrary (2008), a fine histogram is smoothed on each side; here with the robust bias correction. It reaches
    only as far as the shorter side, since a skewed score's long tail would hide the curvature. Each bin holds equally
    many values of a discrete score. The variance is that of sampling, or more if the bins are overdispersed, as under
    uneven rounding.
    """
    reach = min(side.extent for side in sides)
    sides = [side.where(side.distance < reach) for side in sides]
    if min(len(side.values) for side in sides) <= MIN_VALUES:
        return None
    step = float(np.median(np.concatenate([np.diff(side.values) for side in sides])))
    rows = sum(side.count.sum() for side in sides)
    width = step * max(1, round(reach / 2 / np.sqrt(rows) / step))
    nearest = min(sides, key=lambda side: side.distance[0])
    hole = nearest.distance[0] - step / 2  # negative if the nearest value's bin lies across the threshold
    if hole > 2 * width:
        return None
    histograms, bins = [], []
    for side in sides:
        bins.append(((side.distance - (hole if side is nearest else abs(hole))) / width).astype(np.intp))
        heights = np.bincount(bins[-1], side.weight)[:-1].astype(float)  # the last bin is not full
        places, ones = np.arange(len(heights)), np.ones(len(heights))
        centres = max(hole, 0) / width + places + 0.5
        histograms.append(Side(places, centres, ones, ones, None, heights[:, None], min_rows=1))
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
    return max(0.0, float(ratio)), normal_p_value(float((above.corrected - below.corrected)[0]), variance)


def _dispersion(sides: Sequence[Side], bins: Sequence[Indices]) -> float:
    """The variance of the bins' heights over that of Poisson counts. It is read from the median size of their second
    differences, which a distortion near the threshold alone hardly moves."""
    scores = []
    for side, places in zip(sides, bins, strict=True):
        differences = np.diff(np.bincount(places, side.weight)[:-1], 2)
        variances = np.convolve(np.bincount(places, side.weight**2 / side.count)[:-1], [1, 4, 1], "valid")
        scores.append(abs(differences[variances > 0]) / np.sqrt(variances[variances > 0]))
    return float(np.median(np.concatenate(scores)) / _NORMAL_MAD) ** 2
