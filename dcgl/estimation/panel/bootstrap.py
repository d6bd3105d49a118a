"""New outcomes for a panel's rows, by a parametric bootstrap in which trends are parallel."""

from dataclasses import dataclass

import numpy as np

from dcgl.arrays import Floats, Indices
from dcgl.estimation.panel.rows import Imputer, PanelRows
from dcgl.estimation.panel.two_way import CovariateTerms, TwoWayFit, with_autocorrelation


@dataclass(frozen=True)
class OutcomeModel:
    """The effects of the unit, the period and the covariates; a treatment effect for each cohort and period; and
    Normal AR(1) noise."""

    mean: Floats
    """[rows], and NaN where the table has no outcome."""
    period: Indices
    scale: float
    correlation: float

    @classmethod
    def of(cls, panel: PanelRows, imputer: Imputer) -> "OutcomeModel":
        """The treatment effects are the `imputer`'s. Where it has none, they are 0."""
        adoption, size = panel.adoption, len(panel.outcome)
        fit = imputer if isinstance(imputer, TwoWayFit) else with_autocorrelation(panel, CovariateTerms.none(size))(0)
        treated = np.flatnonzero(adoption.elapsed >= 0)
        treated = treated[imputer.covers(treated)]
        differences = panel.outcome[treated] - imputer.impute(treated, np.ones(len(treated)), False).values
        cell, weight = adoption.cells(treated), panel.weight[treated]
        effect = np.zeros(size)
        effect[treated] = (np.bincount(cell, weight * differences) / np.bincount(cell, weight))[cell]

        mean, has_outcome = fit.trend(np.arange(size)) + effect, ~np.isnan(panel.outcome)
        totals = np.bincount(adoption.unit, np.where(has_outcome, panel.outcome - mean, 0))
        mean += (totals / np.bincount(adoption.unit, has_outcome).clip(1))[adoption.unit]
        freedom = max(1, fit.continues.sum() - len(adoption.periods) + 1)
        scale = np.sqrt(fit.residuals @ fit.residuals / fit.weight.mean() / freedom)
        return cls(np.where(has_outcome, mean, np.nan), adoption.period, float(scale), fit.correlation)

    def draw(self, rows: Indices, unit: Indices, rng: np.random.Generator) -> Floats:
        """[rows]: new outcomes for copies of these rows, which come in order of their new `unit` and of time."""
        noise, period = rng.normal(size=len(rows)), self.period[rows]
        continuing = np.flatnonzero(np.diff(unit) == 0) + 1
        for now in np.unique(period[continuing]):
            here = continuing[period[continuing] == now]
            decay = self.correlation ** (now - period[here - 1])
            noise[here] = decay * noise[here - 1] + np.sqrt(1 - decay**2) * noise[here]
        return self.mean[rows] + self.scale * noise
