"""The test that each cohort, before its treatment, changes as the units do that are treated later or never.

It compares their slopes, and in each of the last few periods their departures from their own earlier means, cohort by
cohort and pooled. Each comparison is Welch's t test between clusters, and the least p-value is corrected by
Šidák's rule. A cohort's variance is never taken for less than the others' would give it, so one of a single unit is
judged as a new observation of theirs. If the others are fewer, the same holds of their variance.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr, ndtri, stdtr

from dcgl.arrays import Floats, Indices
from dcgl.estimation.panel.two_way import TwoWayFit
from dcgl.stats.multiplicity import sidak

LEAST_OTHERS = 3
"""The fewest clusters that a cohort is compared with. Set by judgement."""
LEADS = 4
"""In how many periods before a cohort's treatment its departure is tested. Set by judgement."""
FREEDOM_PER_CLUSTER = 10
"""The most degrees of freedom that a cohort's test has for each of its clusters. At a level of 0.001, the mean of a few
heavy-tailed clusters is far from Normal. A local heuristic, checked by simulation."""


def pre_trend_p_value(fit: TwoWayFit) -> float | None:
    """The p-value of parallel trends before treatment. None if no cohort has two periods before its treatment."""
    panel, adoption = fit.panel, fit.panel.adoption
    units, column = len(adoption.start), panel.column[fit.rows]
    cluster = np.zeros(units, dtype=np.intp)
    cluster[adoption.unit] = panel.cluster
    noise = fit.remainder - fit.level[fit.unit]
    outcome = panel.outcome[fit.rows]
    if not np.ptp(outcome) or noise @ noise <= 1e-16 * np.var(outcome) * len(noise):
        return None
    compare = _Comparison(cluster, _change_variances(fit), panel.is_nested)
    cohorts = np.unique(adoption.start[np.isfinite(adoption.start)])
    is_usable = ~adoption.is_always_treated

    scores: dict[int, list[tuple[float, float]]] = {}
    earlier = _UnitSums(*np.zeros((5, units)))
    ends = np.bincount(column, minlength=len(adoption.periods)).cumsum()
    for period, rows in zip(adoption.periods, np.split(np.argsort(column, kind="stable"), ends[:-1]), strict=True):
        weight = np.bincount(fit.unit[rows], fit.weight[rows], units).astype(float)
        weighted_noise = np.bincount(fit.unit[rows], fit.weight[rows] * noise[rows], units).astype(float)
        for start in cohorts[(period <= cohorts) & (cohorts <= period + LEADS)]:
            totals, information = earlier.slopes() if start == period else earlier.departures(weight, weighted_noise)
            is_informative = is_usable & (information > 0)
            cohort = np.flatnonzero(is_informative & (adoption.start == start))
            others = np.flatnonzero(is_informative & (adoption.start > start))
            if score := compare.score(totals, information, cohort, others):
                scores.setdefault(int(start - period), []).append(score)
        earlier.add(period, weight, weighted_noise)

    z_values = [z for kind in scores.values() for z, _ in kind]
    for z, precision in (np.array(kind).T for kind in scores.values() if len(kind) > 1):
        z_values.append(z @ np.sqrt(precision / precision.sum()))
    return sidak((2 * ndtr(-np.abs(z_values))).tolist()) if z_values else None


@dataclass
class _UnitSums:
    """Weighted sums over each unit's rows so far. An estimate for a unit is a total over its information."""

    weight: Floats
    time: Floats
    time_squared: Floats
    noise: Floats
    time_by_noise: Floats

    def add(self, period: int, weight: Floats, weighted_noise: Floats) -> None:
        self.weight += weight
        self.time += weight * period
        self.time_squared += weight * period**2
        self.noise += weighted_noise
        self.time_by_noise += weighted_noise * period

    def slopes(self) -> tuple[Floats, Floats]:
        """The totals and the information for the least-squares slope of the noise in time."""
        mean_time = self.time / self.weight.clip(1e-300)
        information = self.time_squared - mean_time * self.time
        return self.time_by_noise - mean_time * self.noise, information * (information > 1e-9 * self.time_squared)

    def departures(self, weight: Floats, weighted_noise: Floats) -> tuple[Floats, Floats]:
        """The totals and the information for the noise of one more period, less the earlier mean."""
        information = weight * self.weight / (weight + self.weight).clip(1e-300)
        gap = weighted_noise / weight.clip(1e-300) - self.noise / self.weight.clip(1e-300)
        return information * gap, information


def _change_variances(fit: TwoWayFit) -> Floats:
    """[units]: the variance of each one's changes from row to row, which a different slope leaves alone; or NaN."""
    steps, units = np.flatnonzero(fit.continues), len(fit.level)
    changes, unit = fit.remainder[steps] - fit.remainder[steps - 1], fit.unit[steps]
    count = np.bincount(unit, minlength=units)
    scatter = np.bincount(unit, changes**2, units) - np.bincount(unit, changes, units) ** 2 / count.clip(1)
    return np.where(count > 1, scatter / (count - 1).clip(1), np.nan)


@dataclass(frozen=True)
class _ClusterEstimates:
    """Each cluster's own estimate, and its share of the information."""

    means: Floats
    shares: Floats

    @property
    def mean(self) -> float:
        return float(self.shares @ self.means)

    @property
    def count(self) -> float:
        """Kish's effective number of clusters."""
        return float(1 / (self.shares @ self.shares))

    def squares(self, least_freedom: float) -> Floats:
        """The squared deviations from the mean, with Bessel's correction."""
        return (self.means - self.mean) ** 2 * self.count / max(self.count - 1, least_freedom)


@dataclass(frozen=True)
class _Comparison:
    cluster: Indices
    """[units]"""
    change_variances: Floats
    is_nested: bool

    def score(
        self, totals: Floats, information: Floats, cohort: Indices, others: Indices
    ) -> tuple[float, float] | None:
        """The Normal score and the precision of the gap in `totals` over `information`, which are [units]."""
        own, rest = self._by_cluster(totals, information, cohort), self._by_cluster(totals, information, others)
        if not len(own.means) or len(rest.means) < LEAST_OTHERS:
            return None
        own_squares, rest_squares = own.squares(least_freedom=0.5), rest.squares(least_freedom=1e-9)

        # A cluster with less information than the others, or more variable changes, is taken to vary that much more.
        scarcity = (information[others].sum() / len(rest.means) / (information[cohort].sum() * own.shares)).clip(1)
        like_others = float(rest.shares @ rest_squares * (own.shares**2 @ scarcity))
        like_others *= self._variance_ratio(cohort, others) ** (1 / own.count)
        excess = max(0.0, float(own.shares**2 @ own_squares) - like_others)
        from_others = like_others + float(rest.shares**2 @ rest_squares)
        if own.count > rest.count:
            excess += max(0.0, float(own.shares @ own_squares - rest.shares @ rest_squares)) / rest.count
        if not (variance := excess + from_others) > 0:
            return None

        satterthwaite = variance**2 / (excess**2 / max(own.count - 1, 1) + from_others**2 / max(rest.count - 1, 1))
        gap = own.mean - rest.mean
        tail = stdtr(min(satterthwaite, FREEDOM_PER_CLUSTER * own.count), -abs(gap) / np.sqrt(variance))
        return float(-np.sign(gap) * ndtri(max(tail, 1e-300))), 1 / variance

    def _variance_ratio(self, cohort: Indices, others: Indices) -> float:
        """How much more the cohort's changes vary than the others', and at least 1."""
        own, rest = self.change_variances[cohort], self.change_variances[others]
        own, rest = own[~np.isnan(own)], rest[~np.isnan(rest)]
        return max(1.0, float(own.mean() / rest.mean())) if len(own) and rest.any() else 1.0

    def _by_cluster(self, totals: Floats, information: Floats, units: Indices) -> _ClusterEstimates:
        """These units' estimates, pooled by cluster. In cross-sections a group is the cluster."""
        cluster = self.cluster[units] if self.is_nested else units
        sums, sizes = np.bincount(cluster, totals[units]), np.bincount(cluster, information[units])
        present = np.flatnonzero(sizes)
        return _ClusterEstimates(sums[present] / sizes[present], sizes[present] / sizes.sum())
