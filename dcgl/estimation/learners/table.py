"""The table learner: the mean in each cell, as an offset from the linear fit, which stands in for an empty cell."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from dcgl.estimation.learners.base import LearnerResult, LearningTask, SingleTaskLearner
from dcgl.estimation.learners.fits import LinearFit, RegressionFit
from dcgl.estimation.learners.regression import Regression
from dcgl.nn.encoding import features
from dcgl.nn.losses import BinomialLoss, MultinomialLoss, PoissonLoss
from dcgl.nn.predictor import Predictor
from dcgl.nn.seeds import generator

NO_EVENTS_SCALE = 1.6
"""A replicate of a cell with no events gets an exponential number of them with this mean, shared out if there are many
classes. It is set so that the 95% interval is no narrower than Wilson's for a risk, or Newcombe's for a difference."""


class CellMeans(SingleTaskLearner):
    """A table of means is taken outright if it is asked for or filled. Any other must beat the linear fit."""

    is_flexible = False

    def is_promising(self, task: LearningTask) -> bool:
        return bool(task.regression.encodings) or not task.regression.task.is_spread

    def fit_task(self, task: LearningTask) -> LearnerResult:
        regression = task.regression
        if not regression.can_tabulate:
            return None
        tabulation = _Tabulation(regression)
        means, totals = tabulation.without_folds
        entries = regression.dataset.fold, regression.cell
        raw = torch.where(totals[entries] > 0, means[entries], task.linear_fit.raw)
        table = TableFit(self.name, regression, raw, regression.confined(raw), task.linear_fit, tabulation)
        outright = not regression.task.is_spread and (regression.fills_table or not task.is_automatic)
        return table if outright or table.beats(task.linear_fit) else None


@dataclass(frozen=True)
class _Tabulation:
    """A regression's records, sorted into the cells of its predictors' levels."""

    regression: Regression

    @cached_property
    def target(self) -> Tensor:
        """[records, components], with a component for each class, even of two."""
        target = self.regression.target
        return torch.cat([1 - target, target], 1) if isinstance(self.regression.loss, BinomialLoss) else target

    @property
    def pseudo_count(self) -> float:
        """The events that a prior adds to a cell, so that one with none does not rule them out. 0 for a plain mean."""
        if isinstance(self.regression.loss, MultinomialLoss):
            return 1 / self.target.shape[1]
        return 0.5 if isinstance(self.regression.loss, PoissonLoss) else 0.0

    @property
    def event(self) -> float:
        """What one event adds to the standardised target."""
        return 1 / self.regression.output.scale

    @cached_property
    def without_folds(self) -> tuple[Tensor, Tensor]:
        """Without each fold: the smoothed raw means [folds, cells, outputs], and the weights [folds, cells, 1]."""
        regression = self.regression
        sums, totals = self.tally(regression.dataset.training(regression.weight))
        return regression.loss.link((sums + self.pseudo_count * self.event) / totals), totals

    def tally(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Under weights [fits, records]: the target's sums [fits, cells, components], and weights [fits, cells, 1]."""
        cell, cells, components = self.regression.cell, self.regression.cells, self.target.shape[1]
        row, column = self.target.nonzero().T
        sums = weights.new_zeros(len(weights), cells * components)
        sums.index_add_(1, cell[row] * components + column, weights[:, row] * self.target[row, column])
        totals = weights.new_zeros(len(weights), cells).index_add_(1, cell, weights)
        return sums.view(-1, cells, components), totals[..., None]


@dataclass(frozen=True)
class TableFit(RegressionFit):
    """Its replicates are exact Bayesian-bootstrap means (Rubin 1981), with a prior for cells that have few rows."""

    linear_fit: LinearFit
    tabulation: _Tabulation

    def _whole(self) -> Predictor:
        regression, dataset, tabulation = self.regression, self.regression.dataset, self.tabulation
        tallies = [tabulation.tally(weights) for weights in dataset.reweighed(regression.weight, dataset.members)]
        sums, totals = map(torch.cat, zip(*tallies, strict=True))
        replicates, rows = slice(regression.folds, None), totals[0]
        rng = np.random.default_rng(generator(dataset.seed, regression.task.name).initial_seed())
        noise = sums.new_tensor(rng.standard_normal(sums[replicates].shape))
        is_empty = (sums[0] == 0).cpu().numpy()
        shape, scale = np.where(is_empty, 2, 1) * tabulation.pseudo_count, np.where(is_empty, NO_EVENTS_SCALE, 1)
        sums[replicates] += tabulation.event * sums.new_tensor(rng.gamma(shape, scale, noise.shape))
        means = regression.loss.link(sums / totals.clamp(min=1e-300))
        if not tabulation.pseudo_count:
            # The bootstrap of n rows shows only a share 1 - 2/n of their mean's variance.
            variance = regression.weight @ regression.loss.derivatives(self.raw, regression.target)[0] ** 2
            means[replicates] += noise * (2 * variance / regression.weight.sum()).sqrt() / rows.clamp(min=1)
        # An empty cell may lie a standard deviation from the line, or 2 on the scale of a log or logit.
        guess = pad(noise * (2 if tabulation.pseudo_count else 1), (0, 0, 0, 0, regression.folds, 0))
        guess = guess.diff() if isinstance(regression.loss, BinomialLoss) else guess
        return self._predictor(regression.padded(self.linear_fit.members(self.raw)), means, rows, guess)

    def _without_folds(self) -> list[Predictor]:
        """A filled table is not crossed, so that its means stay exactly those of the rows."""
        if self.regression.fills_table:
            return []
        fits = zip(self.linear_fit.starts, *self.tabulation.without_folds, strict=True)
        return [self._predictor(slopes[None].clone(), means[None], rows, 0.0) for slopes, means, rows in fits]

    def _predictor(self, coefficients: Tensor, means: Tensor, rows: Tensor, guess: Tensor | float) -> Predictor:
        """With raw `means` [members, cells, outputs] where `rows` [cells, 1] > 0, else the line plus `guess`."""
        encodings, coefficients = self.regression.encodings, self.regression.on_encoded(coefficients)
        grids = torch.meshgrid(*(encoding.levels for encoding in encodings), indexing="ij") if encodings else []
        inputs = features(encodings, [grid.flatten() for grid in grids], (1,), means.device)
        linear = (coefficients @ pad(inputs, (1, 0), value=1.0).T).mT
        table = torch.where(rows > 0, means - linear, guess)
        return Predictor(self.conditioner, encodings, self.output, coefficients, table=table, unseen=rows[:, 0] == 0)
