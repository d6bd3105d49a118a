"""Synthetic difference in differences (Arkhangelsky, Athey, Hirshberg, Imbens and Wager 2021), cohort by cohort.

Convex weights on the donors make their mix follow the cohort before its treatment, up to a constant. Convex weights on
those periods make them resemble the later ones, and give that constant. Each donor in turn is also taken for treated,
and the errors of those placebos show how far off few treated units may be.
"""

from dataclasses import dataclass, field
from functools import cached_property
from math import sqrt

import numpy as np
from scipy.special import stdtr

from dcgl.arrays import Flags, Floats, Indices
from dcgl.estimation.panel.rows import Imputation, PanelRows
from dcgl.stats.convex_weights import convex_weights

LEAST_DONORS = 3
"""The fewest donors that leave each placebo two to mix."""
LEAST_SEEN = 0.5
"""The share of the periods that a donor must have, since the others are interpolated. Set by judgement."""
MAX_PLACEBOS = 100
"""With so many placebos, the standard error is itself known to within 7%."""
TEST_PLACEBOS, LEAST_PLACEBOS = 500, 15
"""The placebos that the tests of all cohorts share, and the fewest for one. Set by judgement, to bound the time."""
MAX_POOL = 1000
"""Placebos draw on so many donors, beyond which more hardly help."""
FOLDS = 10
"""The folds of donors over which the period weights are cross-fitted. Set by judgement."""
SLIGHT_RIDGE = 1e-4
"""As a share of the noise's variance. It only makes the weights unique."""
CLOSER_RIDGE = 0.1
"""The ridge draws a mix toward the mean donor, which biases a cohort that is unlike it. The interval allows for as
much as this share of the ridge would change. A local heuristic, checked by simulation."""


@dataclass(frozen=True, eq=False)
class Donors:
    """The paths of the untreated units, [donors, periods], of which the first `before` periods precede a treatment."""

    paths: Floats
    before: int
    _gaps: list[Floats] = field(default_factory=list)

    @cached_property
    def noise(self) -> float:
        """The variance of their changes before the treatment, which scales the ridges."""
        early = self.paths[:, : self.before]
        return float(np.diff(early).var(ddof=1)) or 1e-12 * float(early.var()) or 1.0

    @cached_property
    def period_weights(self) -> Floats:
        """[periods], and 0 after the treatment."""
        early, late = np.split(self.paths, [self.before], 1)
        return np.r_[convex_weights(early, late.mean(1), SLIGHT_RIDGE * self.noise), 0 * late[0]]

    def unit_weights(self, path: Floats, units: int, share: float = 1.0) -> Floats:
        """[donors], for the mean path of so many units, with this share of the ridge of Arkhangelsky and others."""
        ridge = share * sqrt(units * (self.paths.shape[1] - self.before)) * self.noise * self.before
        return convex_weights(self.paths[:, : self.before].T, path[: self.before], ridge)

    @cached_property
    def held_out_period_weights(self) -> Floats:
        """[donors, periods], each fitted without that donor's fold. Many periods fit few donors' noise exactly."""
        fold = np.arange(len(self.paths)) % FOLDS
        fits = [Donors(self.paths[fold != held_out], self.before).period_weights for held_out in np.unique(fold)]
        return np.array(fits)[fold]

    def placebo_gaps(self, placebos: int) -> Floats:
        """[placebos, periods]: the mix of the other donors, less each of the first so many."""
        for donor in range(len(self._gaps), min(placebos, len(self.paths))):
            others, path = Donors(np.delete(self.paths[:MAX_POOL], donor, 0), self.before), self.paths[donor]
            self._gaps.append(others.unit_weights(path, 1) @ others.paths - path)
        return np.array(self._gaps[:placebos])

    @cached_property
    def placebo_errors(self) -> Floats:
        """[placebos, periods]: by how much their synthetic controls miss them, which is a gap less its earlier mean."""
        gaps = self.placebo_gaps(MAX_PLACEBOS)
        return gaps - (gaps * self.held_out_period_weights[: len(gaps)]).sum(1, keepdims=True)


@dataclass(frozen=True)
class Cohort:
    """Units that are first seen in one period and first treated in one, with their synthetic control."""

    units: Indices
    first: int
    """The column of that first period. The paths begin there."""
    donors: Donors
    paths: Floats
    """[units, periods before the treatment]"""
    shares: Floats
    weights: Floats
    """[donors]"""

    @property
    def synthetic(self) -> Floats:
        """[units, periods]: the untreated outcome of each."""
        mix, before = self.weights @ self.donors.paths, self.donors.before
        return mix + ((self.paths - mix[:before]) @ self.donors.period_weights[:before])[:, None]

    def misfit_p_value(self, cohorts: int) -> float:
        """The chance that a placebo misses by as much, before the treatment, as the closest mix misses the cohort.

        A rank among the donors could never reach a level of 0.001. So it is a t test on the logarithms of the root mean
        squares, and no misfit counts that some placebo's exceeds. This is a local heuristic, checked by simulation.
        The more `cohorts` are tested, the fewer placebos each gets.
        """
        donors, path = self.donors, self.shares @ self.paths
        early = donors.paths[:, : donors.before].T
        gaps = donors.placebo_gaps(int(np.clip(TEST_PLACEBOS // cohorts, LEAST_PLACEBOS, MAX_PLACEBOS)))
        misfits = np.r_[(early @ convex_weights(early, path, 0) - path).std(), gaps[:, : donors.before].std(1)]
        of_cohort, *placebos = np.log(misfits.clip(SLIGHT_RIDGE * sqrt(donors.noise)))
        statistic = (of_cohort - np.mean(placebos)) / (np.std(placebos, ddof=1) * sqrt(1 + 1 / len(placebos)) + 1e-12)
        return max(float(np.mean(placebos >= of_cohort)), float(stdtr(len(placebos) - 1, -statistic)))


class SyntheticFit:
    """The donors and cohorts of a panel, if every treatment is taken to begin `lead` periods early.

    Donors are never treated. If too few are, the last units to be treated serve until they are.
    """

    def __init__(self, panel: PanelRows, lead: int) -> None:
        self.panel, adoption = panel, panel.adoption
        horizon = np.sort(adoption.start)[-LEAST_DONORS:][0]
        self.periods = int(np.searchsorted(adoption.periods, horizon))
        is_donor = adoption.start >= horizon
        is_known = np.where(is_donor[adoption.unit], panel.is_known(), panel.is_known(lead))
        rows = np.flatnonzero(is_known & (panel.column < self.periods))
        self.paths = np.full((len(adoption.start), self.periods), np.nan)
        self.paths[adoption.unit[rows], panel.column[rows]] = panel.outcome[rows]
        is_seen = ~np.isnan(self.paths)
        columns = np.arange(self.periods)
        longest_gap = (columns - np.maximum.accumulate(np.where(is_seen, columns, -1), 1)).max(1, initial=0)
        is_dense = (is_seen.sum(1) >= max(1, LEAST_SEEN * self.periods)) & (longest_gap <= max(2, self.periods // 5))
        self.donor_units = np.flatnonzero(is_donor & is_dense)
        self.before = np.searchsorted(adoption.periods, adoption.start - lead)
        """[units]: how many periods precede each one's treatment."""
        self.first = (~is_seen).cumprod(1).sum(1)
        self.is_covered = ~is_donor & (is_seen.sum(1) >= 2) & (len(self.donor_units) >= LEAST_DONORS)
        self.has_donors = np.r_[is_seen[self.donor_units].sum(0) >= 2, np.zeros(len(adoption.periods), bool)]
        self._donors: dict[tuple[int, int], Donors] = {}

    def covers(self, rows: Indices) -> Flags:
        is_covered = self.is_covered[self.panel.adoption.unit[rows]] & self.has_donors[self.panel.column[rows]]
        return is_covered & ~np.isnan(self.panel.outcome[rows])

    def cohorts(self, rows: Indices) -> list[Cohort]:
        """The cohorts of the units that these rows are in, each fitted to these units alone."""
        unit = self.panel.adoption.unit[rows]
        units, weight = np.unique(unit), np.bincount(unit, self.panel.weight[rows]) / np.bincount(unit).clip(1)
        cohorts = []
        for first, before in sorted(set(zip(self.first[units].tolist(), self.before[units].tolist(), strict=True))):
            members = units[(self.first[units] == first) & (self.before[units] == before)]
            if (first, before) not in self._donors:
                self._donors[first, before] = Donors(self._donor_paths[:, first:], before - first)
            donors, shares = self._donors[first, before], weight[members] / weight[members].sum()
            paths = self._filled(self.paths[members, :before])[:, first:]
            weights = donors.unit_weights(shares @ paths, len(members))
            cohorts.append(Cohort(members, first, donors, paths, shares, weights))
        return cohorts

    def impute(self, rows: Indices, coefficients: Floats, are_few: bool) -> Imputation:
        """The synthetic controls of these rows. If the treated `are_few`, the placebos' errors hold the donors' noise.
        Otherwise the donors' influence values are their cross-fitted residuals."""
        panel, unit, values = self.panel, self.panel.adoption.unit[rows], np.zeros(len(rows))
        influence, loadings = np.zeros(len(self.donor_units)), np.zeros((len(self.donor_units), self.periods))
        parts, bias = [], 0.0
        for cohort in self.cohorts(rows):
            here, donors = np.isin(unit, cohort.units), cohort.donors
            column = panel.column[rows[here]] - cohort.first
            values[here] = cohort.synthetic[np.searchsorted(cohort.units, unit[here]), column]
            contrast = np.bincount(column, coefficients[here], donors.paths.shape[1])
            held_out = contrast - contrast.sum() * donors.held_out_period_weights
            influence += cohort.weights * ((donors.paths - cohort.weights @ donors.paths) * held_out).sum(1)
            contrast -= contrast.sum() * donors.period_weights
            loadings[:, cohort.first :] += np.outer(cohort.weights, contrast)
            closer = donors.unit_weights(cohort.shares @ cohort.paths, len(cohort.units), CLOSER_RIDGE)
            bias += float((cohort.weights - closer) @ donors.paths @ contrast)
            parts.append((here, column, donors))

        def errors(mask: Flags) -> Floats:
            used = [(here, column, donors) for here, column, donors in parts if mask[here].any()]
            misses = sum(
                donors.placebo_errors[:, column] @ (coefficients * mask)[here] for here, column, donors in used
            )
            return np.asarray(misses) / sqrt(np.size(misses))

        firsts = np.searchsorted(panel.adoption.unit, self.donor_units)
        variances = np.ones(len(firsts)) if are_few else (loadings**2).sum(1)
        influence = panel.totals(influence * (not are_few), firsts)
        return Imputation(values, influence, panel.totals(variances, firsts), errors, np.zeros(len(rows), bool), bias)

    @cached_property
    def _common(self) -> Floats:
        """[periods]: the running sum of the donors' mean changes."""
        changes = np.diff(self.paths[self.donor_units])
        return np.r_[0, (np.nansum(changes, 0) / (~np.isnan(changes)).sum(0).clip(1)).cumsum()]

    @cached_property
    def _donor_paths(self) -> Floats:
        return self._filled(self.paths[self.donor_units])

    def _filled(self, paths: Floats) -> Floats:
        """Gaps are filled along a straight line, in the distance from the donors' common path."""
        common = self._common[: paths.shape[1]]
        distances = paths - common
        for distance in (distances[row] for row in np.flatnonzero(np.isnan(distances).any(1))):
            seen = np.flatnonzero(~np.isnan(distance))
            distance[:] = np.interp(np.arange(len(distance)), seen, distance[seen])
        return distances + common
