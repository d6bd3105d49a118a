"""What covariates add to a difference in differences, which makes it doubly robust (Sant'Anna and Zhao 2020).

Each has a slope in each period. The learners cross-fit any trend that is not linear in them, and the chance of being
treated, whose odds weigh the units that never are.
"""

from dataclasses import dataclass

import numpy as np
import torch
from scipy import sparse

from dcgl.arrays import Flags, Floats, Indices
from dcgl.data.table import Table
from dcgl.estimation.dataset import dataset_of
from dcgl.estimation.learners.base import MIN_ROWS_FOR_FLEXIBLE
from dcgl.estimation.learners.selection import regress
from dcgl.estimation.learners.task import Task
from dcgl.estimation.panel.rows import PanelRows
from dcgl.estimation.panel.two_way import CovariateTerms, TwoWayFit
from dcgl.model.domains import CONTINUOUS, Domain
from dcgl.model.options import Options
from dcgl.nn.encoding import Encoding
from dcgl.nn.members import Members
from dcgl.parallel import Progress
from dcgl.units import Moments

# These limits are local heuristics, set by judgement.
LEAST_UNITS = 20
"""With fewer units that are ever treated, or never, no propensity is fitted."""
MAX_PROPENSITY = 0.98
MIN_CHANCE = 0.05
"""The least chance of being recorded, so that no row stands for more than 20."""
MAX_TRAINED = 2**15
"""The learners see about so many rows, in whole clusters. The slopes are fitted to all."""

Columns = dict[str, tuple[Floats, Domain]]


@dataclass(frozen=True)
class Covariates:
    panel: PanelRows
    columns: Columns
    """Each covariate in each row. It has a value wherever the outcome has."""
    options: Options
    progress: Progress

    def adjustment(self) -> CovariateTerms:
        """A covariate that changes within units enters by its first value too."""
        panel, size = self.panel, len(self.panel.outcome)
        if not self.columns:
            return CovariateTerms.none(size)
        rows = np.flatnonzero(~np.isnan(panel.outcome))
        is_first = np.diff(panel.adoption.unit[rows], prepend=-1) != 0
        first = rows[is_first][is_first.cumsum() - 1]
        is_panel = panel.is_nested and (np.diff(panel.adoption.period[rows])[~is_first[1:]] > 0).all()
        changing = [name for name, (values, _) in self.columns.items() if (values[rows] != values[first]).any()]
        blocks = [_features(values, domain, rows) for values, domain in self.columns.values()]
        for name in changing if is_panel else ():
            values, domain = self.columns[name]
            initial = np.full(size, np.nan)
            initial[rows] = values[first]
            blocks.append(_features(initial, domain, rows))
        features = sparse.hstack([sparse.csr_array(np.ones((size, 1))), *blocks], "csr")
        offset, odds = np.zeros(size), np.ones(size)
        if is_panel:
            offset[rows] = self._trend(rows, is_first, changing)
            odds[rows] = self._odds(rows[is_first])[is_first.cumsum() - 1]
        else:
            offset[rows] = self._curvature(rows, CovariateTerms(features, offset, odds))
        return CovariateTerms(features, offset, odds)

    def _curvature(self, rows: Indices, linear: CovariateTerms) -> Floats:
        """[rows], in cross-sections: what the covariates predict of the residuals of the `linear` fit.

        The groups' mix of covariates may change, so a bend in the outcome does not cancel as it does within a unit.
        """
        panel, is_known = self.panel, self.panel.is_known()[rows]
        if self.options.is_linear or is_known.sum() < MIN_ROWS_FOR_FLEXIBLE:
            return np.zeros(len(rows))
        fit, residuals = TwoWayFit(panel, linear, 0.0, 0), np.zeros(len(rows))
        residuals[is_known] = fit.remainder - fit.level[fit.unit]
        predictors = {name: (values[rows], domain) for name, (values, domain) in self.columns.items()}
        if np.ptp(panel.adoption.period[rows][is_known]):
            predictors["the period"] = panel.adoption.period[rows].astype(float), CONTINUOUS
        predicted, conditioner = self._cross_fit("curvature", predictors, residuals, rows, is_known)
        return np.zeros(len(rows)) if conditioner == "linear" else predicted

    def chance_recorded(self) -> Floats | None:
        """[rows]: the cross-fitted chance that a treated row has its outcome, given the period and the covariates that
        all such rows have; and 1 for the untreated. None if there are none of those, or too few rows lack it."""
        panel = self.panel
        rows = np.flatnonzero(panel.adoption.elapsed >= 0)
        is_recorded = ~np.isnan(panel.outcome[rows])
        predictors = {name: (values[rows], domain) for name, (values, domain) in self.columns.items()}
        predictors = {name: column for name, column in predictors.items() if not np.isnan(column[0]).any()}
        clusters = (len(np.unique(panel.cluster[rows[arm]])) for arm in (is_recorded, ~is_recorded))
        if not predictors or min(clusters) < LEAST_UNITS:
            return None
        predictors["the period"] = panel.adoption.period[rows].astype(float), CONTINUOUS
        chance = np.ones(len(panel.outcome))
        chance[rows] = self._cross_fit("recorded", predictors, is_recorded, rows, np.ones_like(is_recorded))[0]
        return chance.clip(min=MIN_CHANCE)

    def _trend(self, rows: Indices, is_first: Flags, changing: list[str]) -> Floats:
        """[rows]: the sum, along each unit, of the changes that its covariates predict. 0 if that is linear in them."""
        panel, later = self.panel, rows[~is_first]
        earlier = rows[np.flatnonzero(~is_first) - 1]
        period, is_known = panel.adoption.period, panel.is_known()[later]
        if self.options.is_linear or is_known.sum() < MIN_ROWS_FOR_FLEXIBLE:
            return np.zeros(len(rows))
        gap, column = period[later] - period[earlier], panel.column[later]
        change = (panel.outcome[later] - panel.outcome[earlier]) / gap
        change -= (np.bincount(column, change * is_known) / np.bincount(column, is_known).clip(1))[column]
        predictors = {name: (values[later], domain) for name, (values, domain) in self.columns.items()}
        for name in changing:
            values, domain = self.columns[name]
            step = (
                (values[earlier], domain) if domain.nominal else ((values[later] - values[earlier]) / gap, CONTINUOUS)
            )
            predictors[f"{name} before"] = step
        if np.ptp(period[later][is_known]):
            predictors["the period"] = period[later].astype(float), CONTINUOUS
        steps = np.zeros(len(rows))
        predicted, conditioner = self._cross_fit("trend", predictors, change, later, is_known)
        steps[~is_first] = 0 if conditioner == "linear" else predicted * gap
        totals = steps.cumsum()
        return totals - totals[is_first][is_first.cumsum() - 1]

    def _odds(self, rows: Indices) -> Floats:
        """[units], from their first rows: 1 if ever treated, and else the odds of treatment, scaled to a mean of 1."""
        adoption = self.panel.adoption
        is_treated = np.isfinite(adoption.start)[adoption.unit[rows]]
        is_compared = ~adoption.is_always_treated[adoption.unit[rows]]
        clusters = (len(np.unique(self.panel.cluster[rows[arm & is_compared]])) for arm in (is_treated, ~is_treated))
        if min(clusters) < LEAST_UNITS:
            return np.ones(len(rows))
        predictors = {name: (values[rows], domain) for name, (values, domain) in self.columns.items()}
        chance = self._cross_fit("propensity", predictors, is_treated, rows, is_compared)[0].clip(1e-4, MAX_PROPENSITY)
        odds = chance / (1 - chance)
        return np.where(is_treated, 1, odds / odds[~is_treated].mean())

    def _cross_fit(
        self, name: str, predictors: Columns, target: np.ndarray, rows: Indices, is_known: Flags
    ) -> tuple[Floats, str]:
        """The mean of a target in these rows, each from a fit to the known rows of other clusters; and its learner."""
        cluster, options = self.panel.cluster[rows], self.options
        lot = np.random.default_rng([options.seed, 2]).random(self.panel.clusters)
        used = np.flatnonzero(is_known & (lot[cluster] * is_known.sum() < MAX_TRAINED))
        values = {key: column[used] for key, (column, _) in predictors.items()} | {"": target[used].astype(float)}
        weight = self.panel.weight[rows[used]]
        table = Table(
            name,
            values,
            dict.fromkeys(values, CONTINUOUS),
            used,
            used,
            np.ones(len(used)),
            weight,
            cluster[used].astype(float),
        )
        dataset = dataset_of(table, options.folds, options.seed)
        encodings = {
            key: Encoding.of(domain, dataset.values[key], dataset.weight, ranked=True)
            for key, (_, domain) in predictors.items()
        }
        observed = dataset.values[""]
        is_class = target.dtype == bool
        moments = (
            Moments("class", torch.stack([1 - observed, observed], 1)) if is_class else Moments("squared", observed)
        )
        task = Task(name, tuple(predictors), moments, dataset.weight, options)
        (fit,) = regress([task], encodings, dataset, self.progress)
        assert dataset.cluster is not None
        fold_of_cluster = np.arange(self.panel.clusters) % options.folds
        fold_of_cluster[np.unique(cluster[used])[dataset.cluster.numpy()]] = dataset.fold.numpy()
        models, predicted = fit.cross_fit, np.zeros(len(rows))
        for fold in np.unique(fold_of_cluster[cluster]):
            here = fold_of_cluster[cluster] == fold
            inputs = [torch.as_tensor(column[here])[None, None] for column, _ in predictors.values()]
            means = models.without(fold)(inputs, Members())[0, 0]
            predicted[here] = (means[:, 1] if is_class else means).numpy()
        return predicted, fit.conditioner


def _features(values: Floats, domain: Domain, rows: Indices) -> sparse.csr_array:
    """[all rows, features], 0 outside `rows`: the standardised value, or an indicator of each level but the first."""
    if domain.nominal:
        level = np.unique(values[rows], return_inverse=True)[1]
        return sparse.csr_array((np.ones(len(rows)), (rows, level)), (len(values), level.max() + 1))[:, 1:]
    standardised = (values[rows] - values[rows].mean()) / (values[rows].std() or 1.0)
    return sparse.csr_array((standardised, (rows, 0 * rows)), (len(values), 1))
