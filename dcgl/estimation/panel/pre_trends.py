"""The test that each cohort, before its treatment, changes as the units do that are treated later or never.

It compares their slopes, and in each of the last few periods their departures from their own earlier means, cohort by
cohort and pooled. Each comparison is Welch's t test between clusters, and the least p-value is corrected by
Bonferroni's rule. A cohort's variance is never taken for less than the others' would give it, so one of a single
unit is judged as a new observation of theirs.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr, ndtri, stdtr

from dcgl.arrays import Flags, Floats, Indices
from dcgl.estimation.panel.two_way import TwoWayFit

LEAST_OTHERS = 3
"""The fewest clusters that a cohort is compared with. Set by judgement."""
LEADS = 4
"""In how many periods before a cohort's treatment its departure is tested. Set by judgement."""
FREEDOM_PER_CLUSTER = 10
"""The level is 0.001, where a few clusters' mean has heavier tails than the Normal if each has. So a cohort's test has
at most so many degrees of freedom for each of its clusters. A local heuristic, checked by simulation."""


def pre_trend_p_value(fit: TwoWayFit) -> float | None:
    """None if no cohort has two periods before its treatment."""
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

    # Weighted sums over each unit's rows so far: of 1, the time, its square, the noise, and the time times the noise.
    sums = np.zeros((5, units))
    scores: dict[int, list[tuple[float, float]]] = {}
    by_period = np.split(
        np.argsort(column, kind="stable"), np.bincount(column, minlength=len(adoption.periods)).cumsum()
    )
    for period, rows in zip(adoption.periods, by_period, strict=False):
        size, times, squares, total, product = sums
        mean_time, mean = times / size.clip(1e-300), total / size.clip(1e-300)
        weight, weighted = (
            np.bincount(fit.unit[rows], part, units) for part in (fit.weight[rows], fit.weight[rows] * noise[rows])
        )
        for start in cohorts[(period <= cohorts) & (cohorts <= period + LEADS)]:
            if start == period:
                totals, information = product - mean_time * total, squares - mean_time * times
                information *= information > 1e-9 * squares
            else:
                information = weight * size / (weight + size).clip(1e-300)
                totals = information * (weighted / weight.clip(1e-300) - mean)
            cohort, others = (
                is_usable & (information > 0) & arm for arm in (adoption.start == start, adoption.start > start)
            )
            if score := compare.score(totals, information, cohort, others):
                scores.setdefault(int(start - period), []).append(score)
        sums += [weight, weight * period, weight * period**2, weighted, weighted * period]

    z_values = [z for kind in scores.values() for z, _ in kind]
    for z, precision in (np.array(kind).T for kind in scores.values() if len(kind) > 1):
        z_values.append(z @ np.sqrt(precision / precision.sum()))
    return min(1.0, float(2 * ndtr(-np.abs(z_values).max()) * len(z_values))) if z_values else None


def _change_variances(fit: TwoWayFit) -> Floats:
    """[units]: the variance of each one's changes from row to row, which a different slope leaves alone; or NaN."""
    steps, units = np.flatnonzero(fit.continues), len(fit.level)
    changes, unit = fit.remainder[steps] - fit.remainder[steps - 1], fit.unit[steps]
    count = np.bincount(unit, minlength=units)
    scatter = np.bincount(unit, changes**2, units) - np.bincount(unit, changes, units) ** 2 / count.clip(1)
    return np.where(count > 1, scatter / (count - 1).clip(1), np.nan)


@dataclass(frozen=True)
class _Comparison:
    cluster: Indices
    """[units]"""
    change_variances: Floats
    is_nested: bool

    def score(self, totals: Floats, information: Floats, cohort: Flags, others: Flags) -> tuple[float, float] | None:
        """The Normal score and the precision of the gap in `totals` over `information`, which are [units]."""
        cohort_means, cohort_shares = self._by_cluster(totals, information, cohort)
        rest_means, rest_shares = self._by_cluster(totals, information, others)
        if not len(cohort_means) or len(rest_means) < LEAST_OTHERS:
            return None
        cohort_count, rest_count = (float(1 / (shares @ shares)) for shares in (cohort_shares, rest_shares))
        cohort_squares = (cohort_means - cohort_shares @ cohort_means) ** 2 * cohort_count / max(cohort_count - 1, 0.5)
        rest_squares = (rest_means - rest_shares @ rest_means) ** 2 * rest_count / max(rest_count - 1, 1e-9)

        # A cluster with less information than the others, or more variable changes, is taken to vary that much more.
        scarcity = (information[others].sum() / len(rest_means) / (information[cohort].sum() * cohort_shares)).clip(1)
        of_cohort, of_others = (
            self.change_variances[arm & ~np.isnan(self.change_variances)] for arm in (cohort, others)
        )
        ratio = max(1.0, float(of_cohort.mean() / of_others.mean())) if len(of_cohort) and of_others.any() else 1.0
        like_others = float(rest_shares @ rest_squares * (cohort_shares**2 @ scarcity)) * ratio ** (1 / cohort_count)
        excess = max(0.0, float(cohort_shares**2 @ cohort_squares) - like_others)
        from_others = like_others + float(rest_shares**2 @ rest_squares)
        if not (variance := excess + from_others) > 0:
            return None

        freedom = variance**2 / (excess**2 / max(cohort_count - 1, 1) + from_others**2 / max(rest_count - 1, 1))
        gap = cohort_shares @ cohort_means - rest_shares @ rest_means
        tail = stdtr(min(freedom, FREEDOM_PER_CLUSTER * cohort_count), -abs(gap) / np.sqrt(variance))
        return float(-np.sign(gap) * ndtri(max(tail, 1e-300))), 1 / variance

    def _by_cluster(self, totals: Floats, information: Floats, units: Flags) -> tuple[Floats, Floats]:
        """Each cluster's own estimate, and its share of the information. In cross-sections a group is the cluster."""
        cluster = self.cluster[units] if self.is_nested else np.flatnonzero(units)
        sums, sizes = np.bincount(cluster, totals[units]), np.bincount(cluster, information[units])
        return sums[sizes > 0] / sizes[sizes > 0], sizes[sizes > 0] / sizes.sum()
