"""Difference in differences by imputation (Borusyak, Jaravel and Spiess 2024).

Effects of the unit and of the period are fitted to the untreated rows alone, so that effects which differ or grow bias
nothing. The fit is generalised least squares with AR(1) noise. With no autocorrelation a unit's baseline is its earlier
mean, as in that paper; with much it is its last untreated row, as in Callaway and Sant'Anna (2021). The autocorrelation
only makes the estimate precise: the variance is cluster-robust.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from scipy import sparse

from dcgl.arrays import Flags, Floats, Indices
from dcgl.estimation.panel.rows import Imputation, PanelRows
from dcgl.stats.student import MAX_LEVERAGE

MAX_AUTOCORRELATION = 0.98
"""At 1 the Prais-Winsten transform would be singular. Set by judgement."""
PERIOD_RIDGE, SLOPE_RIDGE = 1e-10, 1e-5
"""As shares of a period's information. They only settle what the rows leave open, and set such a slope to 0."""
MAX_PLACEBOS = 2000
"""The most clusters from which the covariance of the noise is estimated."""
LEAST_KEPT = 0.3
"""The least share of a contrast's variance that negative eigenvalues may leave. Set by judgement."""
_CHUNK = 4096


@dataclass(frozen=True)
class CovariateTerms:
    """What covariates add to the fit."""

    features: sparse.csr_array
    """[rows, features], of which the first is 1. Each has a slope in each period."""
    offset: Floats
    """[rows]: a trend that is taken as known."""
    odds: Floats
    """[rows]: a further weight for the untreated rows."""

    @classmethod
    def none(cls, rows: int) -> "CovariateTerms":
        ones = sparse.csr_array((np.ones(rows), np.zeros(rows, np.int32), np.arange(rows + 1, dtype=np.int32)))
        return cls(ones, np.zeros(rows), np.ones(rows))

    def within(self, subgroup: Flags) -> "CovariateTerms":
        """With effects of the period for a subgroup of the rows, so that its own untreated rows correct its trend."""
        return replace(self, features=sparse.hstack([self.features, sparse.csr_array(1.0 * subgroup[:, None])], "csr"))


def with_autocorrelation(panel: PanelRows, adjustment: CovariateTerms) -> Callable[[int], "TwoWayFit"]:
    """The fit for each lead, by feasible generalised least squares. Trends that follow the covariates would pass for
    autocorrelation, so where there are any, that is estimated again from a first fit's residuals."""
    correlation = _autocorrelation(panel, panel.outcome[panel.is_known()])
    if adjustment.features.shape[1] > 1:
        correlation = _autocorrelation(panel, TwoWayFit(panel, adjustment, correlation, 0).remainder)
    return partial(TwoWayFit, panel, adjustment, correlation)


def _autocorrelation(panel: PanelRows, values: Floats) -> float:
    """The AR(1) coefficient of the untreated rows, from the correlation of their successive changes in `values`."""
    rows, adoption = np.flatnonzero(panel.is_known()), panel.adoption
    is_same = np.diff(adoption.unit[rows]) == 0
    gaps = np.diff(adoption.period[rows])
    is_step = is_same & (gaps == 1)
    if not panel.is_nested or (gaps[is_same] == 0).any():
        return 0.0
    column, changes = panel.column[rows[1:]], np.diff(values) * is_step
    changes = (changes - (np.bincount(column, changes) / np.bincount(column, is_step).clip(1))[column]) * is_step
    pairs = is_step[1:] & is_step[:-1]
    before, after = changes[:-1][pairs], changes[1:][pairs]
    correlation = before @ after / (np.sqrt((before @ before) * (after @ after)) or np.inf)
    return float(np.clip(1 + 2 * correlation, 0, MAX_AUTOCORRELATION)) if pairs.any() else 0.0


class TwoWayFit:
    """The fit to the rows that are untreated, if every treatment is taken to begin `lead` periods early."""

    def __init__(self, panel: PanelRows, adjustment: CovariateTerms, correlation: float, lead: int) -> None:
        from scipy.sparse.linalg import splu

        self.panel, self.adjustment, self.correlation = panel, adjustment, correlation
        self.rows = rows = np.flatnonzero(panel.is_known(lead))
        adoption = panel.adoption
        self.unit, units = adoption.unit[rows], len(adoption.start)
        self.continues = np.diff(self.unit, prepend=-1) == 0
        ends = np.bincount(self.unit, minlength=units).cumsum()
        self.last = np.where(np.diff(ends, prepend=0) > 0, ends - 1, -1)
        """[units]: the place among `rows` of each unit's last one, or -1."""

        # The Prais-Winsten transform makes the noise white.
        gaps = np.diff(adoption.period[rows], prepend=0) * self.continues
        decay = (correlation ** np.arange(gaps.max(initial=0) + 1))[gaps] * (gaps > 0)
        self.weight = (panel.weight * adjustment.odds)[rows]
        scale = np.sqrt(self.weight / (1 - decay**2))
        self.whitening = sparse.diags_array([scale, -(scale * decay)[1:]], offsets=[0, -1], format="csr")
        ones = scale * (1 - decay)
        self.norm = np.sqrt(np.bincount(self.unit, ones**2, units)).clip(1e-300)
        self.units = sparse.csr_array(
            (ones / self.norm[self.unit], np.arange(len(rows)), np.r_[0, ends]), (units, len(rows))
        )
        """[units, rows]: the whitened indicator of each unit, of length 1."""

        self.design = self._design(rows)
        self.whitened = self.whitening @ self.design
        between = self.units @ self.whitened
        information = self.whitened.T @ self.whitened - between.T @ between
        ridge = np.r_[PERIOD_RIDGE, np.full(adjustment.features.shape[1] - 1, SLOPE_RIDGE)]
        sizes = np.bincount(panel.column[rows], self.weight, len(adoption.periods)) + 1e-9
        self.solver = splu(sparse.csc_array(information + sparse.diags_array(np.outer(sizes, ridge).ravel())))

        target = (panel.outcome - adjustment.offset)[rows]
        self.effects = self.solver.solve(self.whitened.T @ self._within(self.whitening @ target))
        self.remainder = target - self.design @ self.effects
        """[rows]: the unit's own level, plus noise."""
        white = self.whitening @ self.remainder
        self.level = self.units @ white / self.norm
        self.residuals = self._within(white)

    def covers(self, rows: Indices) -> Flags:
        """A chain of units with untreated rows must link the row's period with its unit's earlier ones."""
        from scipy.sparse.csgraph import connected_components

        column, periods = self.panel.column, len(self.panel.adoption.periods)
        steps = np.flatnonzero(self.continues)
        links = np.bincount(column[self.rows[steps - 1]] * periods + column[self.rows[steps]], minlength=periods**2)
        label = connected_components(sparse.csr_array(links.reshape(periods, periods)), directed=False)[1]
        last = self.last[self.panel.adoption.unit[rows]]
        is_linked = label[column[rows]] == label[column[self.rows[last]]]
        return (last >= 0) & is_linked & ~np.isnan(self.panel.outcome[rows])

    def trend(self, rows: Indices) -> Floats:
        """The untreated outcome of any rows, but for their units' effects."""
        return self.adjustment.offset[rows] + self._design(rows) @ self.effects

    def impute(self, rows: Indices, coefficients: Floats, are_few: bool) -> Imputation:
        """The best linear predictions (Goldberger 1962): the effects, and what lasts of the unit's last residual."""
        panel, unit = self.panel, self.panel.adoption.unit[rows]
        last, design = self.last[unit], self._design(rows)
        carry = self.correlation ** (panel.adoption.period[rows] - panel.adoption.period[self.rows[last]])
        values = self.trend(rows) + (1 - carry) * self.level[unit] + carry * self.remainder[last]

        def baseline(coefficients: Floats) -> Floats:
            """[fitted rows]: the weight that each has in the sum, as a part of its own unit's baseline."""
            of_level = np.bincount(unit, coefficients * (1 - carry), len(self.norm)) / self.norm
            of_last_row = np.bincount(last, coefficients * carry, len(self.rows))
            return self.whitening.T @ (self.units.T @ of_level) + of_last_row

        def errors(mask: Flags) -> Floats:
            periods = len(panel.adoption.periods)
            in_cluster = coefficients * mask
            in_baseline = baseline(in_cluster)
            contrast = np.bincount(panel.column[self.rows], in_baseline, periods)
            contrast -= np.bincount(panel.column[rows], in_cluster, periods)
            covariance, root = self._noise_covariance
            # The root has lost the negative eigenvalues that gaps bring, so it only shapes the errors.
            shape = contrast @ root
            size = shape @ shape or 1.0
            kept = np.clip(contrast @ covariance @ contrast / size, LEAST_KEPT, 1)
            # A mean of fewer rows than the other clusters have is noisier than theirs (Ferman and Pinto 2019).
            row_variance, inverse_size = self._noise_within_clusters
            scarcity = in_cluster @ in_cluster + in_baseline @ in_baseline - contrast @ contrast * inverse_size
            return shape * np.sqrt(kept + row_variance * max(0.0, float(scarcity)) / size)

        earlier = baseline(coefficients)
        weights = self._within(self.whitened @ self.solver.solve(design.T @ coefficients - self.design.T @ earlier))
        if not panel.is_nested:
            # Otherwise the noise of the baseline shows in how the treated clusters differ from one another.
            weights += earlier / np.sqrt(self.weight)
        influence = panel.totals(weights * self.residuals * self._inflation, self.rows)
        return Imputation(values, influence, panel.totals(weights**2, self.rows), errors, self._leverage(rows) > 1)

    def _within(self, whitened: Floats) -> Floats:
        """The within transformation: what is left of whitened values once each unit's effect is taken out."""
        return whitened - self.units.T @ (self.units @ whitened)

    def _design(self, rows: Indices) -> sparse.csr_array:
        """[rows, periods * features]: each row's features, in the columns of its period."""
        features = self.adjustment.features[rows]
        width, periods = features.shape[1], len(self.panel.adoption.periods)
        columns = features.indices + (width * self.panel.column[rows]).repeat(np.diff(features.indptr))
        return sparse.csr_array((features.data, columns, features.indptr), (len(rows), periods * width))

    def _leverage(self, rows: Indices) -> Floats:
        """The variance that the slopes give each row's prediction, over that of a typical row of its period."""
        features, leverage = self.adjustment.features, np.zeros(len(rows))
        if features.shape[1] == 1:
            return leverage
        for column, inverse in self._inverses.items():
            here = np.flatnonzero(self.panel.column[rows] == column)
            for chunk in np.split(here, range(_CHUNK, len(here), _CHUNK)):
                block = features[rows[chunk]]
                leverage[chunk] = block.multiply(block @ inverse).sum(1)
        return leverage

    @cached_property
    def _inverses(self) -> dict[int, Floats]:
        """For each period, the inverse of its features' cross-product, less the part of the intercept."""
        inverses = {}
        for column in np.unique(self.panel.column[self.rows]):
            here = self.panel.column[self.rows] == column
            block, weight = self.adjustment.features[self.rows[here]], self.weight[here] / self.weight[here].mean()
            product = (block.T @ block.multiply(weight[:, None])).toarray()
            inverses[column] = np.linalg.inv(product + SLOPE_RIDGE * np.eye(len(product)))
            inverses[column][0, 0] -= 1 / len(weight)
        return inverses

    @cached_property
    def _inflation(self) -> Floats:
        """[rows]: what makes up for the part of each residual that the slopes have taken, as in HC2."""
        column = self.panel.column[self.rows]
        means = np.bincount(column, self.weight) / np.bincount(column).clip(1)
        leverage = self._leverage(self.rows) * self.weight / means[column]
        return 1 / np.sqrt(1 - leverage.clip(0, MAX_LEVERAGE))

    @cached_property
    def _noise_within_clusters(self) -> tuple[float, float]:
        """The variance of a row's noise about the mean of its cluster and period, which is 0 where each has one row;
        and the mean share of that variance which such a mean has."""
        panel, noise = self.panel, self.remainder - self.level[self.unit]
        cluster = panel.cluster[self.rows]
        cell = np.unique(cluster * len(panel.adoption.periods) + panel.column[self.rows], return_inverse=True)[1]
        weights = np.bincount(cell, self.weight).clip(1e-300)
        deviations = noise - (np.bincount(cell, self.weight * noise) / weights)[cell]
        freedom = len(cell) - len(weights) - max(0, len(np.unique(self.unit)) - len(np.unique(cluster)))
        inverse_size = float(np.mean(np.bincount(cell, (self.weight / weights[cell]) ** 2)))
        return float(deviations @ deviations / freedom) if freedom > 0 else 0.0, inverse_size

    @cached_property
    def _noise_covariance(self) -> tuple[Floats, Floats]:
        """[periods, periods]: the covariance of a cluster's mean noise, for contrasts between periods; and a root.

        It comes from the variance of the change between each two periods, over the clusters that show both. That is
        how Conley and Taber (2011) judge few treated units, here with Normal errors.
        """
        panel, periods = self.panel, len(self.panel.adoption.periods)
        cluster = np.unique(panel.cluster[self.rows], return_inverse=True)[1]
        is_kept = cluster < MAX_PLACEBOS
        cell, shape = (cluster * periods + panel.column[self.rows])[is_kept], (cluster[is_kept].max() + 1, periods)
        noise = (self.remainder - self.level[self.unit]) * self._inflation
        weights = np.bincount(cell, self.weight[is_kept], np.prod(shape)).reshape(shape)
        paths = np.bincount(cell, (self.weight * noise)[is_kept], np.prod(shape)).reshape(shape) / weights.clip(1e-300)
        seen = 1.0 * (weights > 0)
        pairs, sums, squares = seen.T @ seen, paths.T @ seen, (paths**2).T @ seen
        scatter = squares + squares.T - 2 * paths.T @ paths - (sums - sums.T) ** 2 / pairs.clip(1)
        variogram = scatter / (pairs - 1).clip(1)
        variogram = np.where(pairs > 1, variogram, variogram.max()) * (1 - np.eye(periods))
        centring = np.eye(periods) - 1 / periods
        covariance = -centring @ variogram @ centring / 2
        variances, axes = np.linalg.eigh(covariance)
        return covariance, axes * np.sqrt(variances.clip(0)) @ axes.T
