"""A learner of one's own: any regressor with scikit-learn's `fit` and `predict`."""

from copy import deepcopy
from dataclasses import dataclass
from inspect import signature
from math import sqrt

import numpy as np
import torch
from scipy.special import ndtri, stdtrit
from torch import Tensor

from dcgl.estimation.learners.base import LearningTask, SingleTaskLearner
from dcgl.estimation.learners.fits import RegressionFit
from dcgl.estimation.learners.registry import LEARNERS
from dcgl.estimation.learners.regression import Regression
from dcgl.model.options import CONDITIONERS, LEARNER_CLASSES
from dcgl.nn.bases.regressor import Predictions, Regressor
from dcgl.nn.predictor import BasisTerm, Predictor
from dcgl.nn.seeds import generator, normal

MAX_REPEATED = 2**20
"""Whole weights become repeated rows, up to so many in all."""


def register_learner(name: str, regressor: Regressor) -> None:
    """Lets models that are read afterwards say `conditioner = name`. Copies of the unfitted regressor are fitted."""
    if not (isinstance(name, str) and name.isidentifier()):
        raise ValueError(f"a learner's name must be one word, and {name!r} is not")
    if name in ("auto", *LEARNER_CLASSES):
        raise ValueError(f"{name} is a conditioner already; give the learner another name")
    if isinstance(regressor, type) or not (hasattr(regressor, "fit") and hasattr(regressor, "predict")):
        raise TypeError(f"{name} must be an object, not a class, with fit(X, y) and predict(X)")
    if hasattr(regressor, "predict_proba"):
        raise TypeError(f"{name} is a classifier; give a regressor, which is fitted to each class's indicator")
    LEARNERS[name] = CustomLearner(name, deepcopy(regressor))
    if name not in CONDITIONERS:
        CONDITIONERS.append(name)


class CustomLearner(SingleTaskLearner):
    """Fits a copy of the regressor without each fold, for each output. It is never tried unasked."""

    def __init__(self, name: str, regressor: Regressor) -> None:
        super().__init__(name)
        self.regressor = regressor

    def fit_task(self, task: LearningTask) -> RegressionFit:
        regression = task.regression
        raw = torch.zeros_like(regression.target)
        by_fold = []
        for fold, weight in enumerate(regression.dataset.training(regression.weight)):
            by_fold.append([self._fitted(regression, target, weight) for target in regression.target.T])
            if (rows := regression.dataset.fold == fold).any():
                columns = Predictions([[fit] for fit in by_fold[-1]], regression.loss)(regression.features[rows])
                raw[rows] = columns[:, ::2]
        if not raw.isfinite().all():
            raise ValueError(f"the learner {self.name} predicts values that are not finite")
        return CustomFit(self.name, regression, raw, regression.confined(raw, flexible=True), by_fold)

    def _fitted(self, regression: Regression, target: Tensor, weight: Tensor) -> Regressor:
        """Features are rounded to single precision, as they are for every basis when it predicts."""
        regressor, rows = deepcopy(self.regressor), weight > 0
        inputs, outputs, weights = (
            x[rows].double().cpu().numpy() for x in (regression.features.float(), target, weight)
        )
        if np.allclose(weights, weights.round()) and weights.sum() <= max(MAX_REPEATED, len(weights)):
            repeats = weights.round().astype(int)
            regressor.fit(inputs.repeat(repeats, 0), outputs.repeat(repeats))
        elif "sample_weight" in signature(regressor.fit).parameters:
            regressor.fit(inputs, outputs, sample_weight=weights)
        else:
            raise TypeError(f"the fit of {self.name} must take sample_weight: the rows have weights or imputed cells")
        return regressor


@dataclass(frozen=True)
class CustomFit(RegressionFit):
    """The mean of the folds' regressors. Their spread gives the replicates, as a delete-a-group jackknife."""

    by_fold: list[list[Regressor]]
    """For each fold, a regressor for each output."""

    def _whole(self) -> Predictor:
        dataset, folds = self.regression.dataset, self.regression.folds
        # The jackknife's variance has folds - 1 degrees of freedom, so it is widened as a 95% t interval would be.
        scale = sqrt((folds - 1) / folds) * stdtrit(folds - 1, 0.975) / ndtri(0.975)
        mixes = scale * normal(
            (dataset.members.size, 1 + folds), generator(dataset.seed, self.regression.task.name), self.raw
        )
        mixes[:folds] = 0
        mixes[:, 0] = 1
        return self._predictor(self.by_fold, mixes)

    def _without_folds(self) -> list[Predictor]:
        return [self._predictor([regressors], self.raw.new_tensor([[1, 0]])) for regressors in self.by_fold]

    def _predictor(self, by_fold: list[list[Regressor]], mixes: Tensor) -> Predictor:
        """`mixes` [members, 1 + regressors] weighs the columns that `Predictions` has for one output."""
        regression = self.regression
        basis = Predictions(list(zip(*by_fold, strict=True)), regression.loss)
        coefficients = torch.kron(torch.eye(regression.outputs, device=mixes.device)[None], mixes[:, None])
        linear = mixes.new_zeros(len(mixes), regression.outputs, 1 + regression.feature_count)
        return regression.predictor(self.conditioner, self.output, linear, [BasisTerm(basis, coefficients)])
