"""What a fitted regression offers, and the linear fit, against which all others are judged."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from dcgl.estimation.crossfit import CrossFit, FoldedGlm
from dcgl.estimation.dataset import LONG
from dcgl.estimation.glm import ROUGH, GlmSolution
from dcgl.estimation.learners.regression import Regression
from dcgl.estimation.leverage_correction import glm_replicates
from dcgl.estimation.weighted import group_sums
from dcgl.nn.losses import MultinomialLoss
from dcgl.nn.predictor import Output, Predictor, ResidualSummary
from dcgl.nn.seeds import generator

# These thresholds are local heuristics, set by judgement.
MEAN_EVIDENCE, SPREAD_EVIDENCE = 0.25, 2.0
"""By how many standard errors of held-out deviance a richer fit must win. A mean that is too simple biases every
effect, while one that is too rich only widens the intervals."""
LOW_NOISE = 1e-3
"""Under this share of the target's variance, the ridge shrinks with the noise, so that it biases no exact fit."""
STEEP = 2.0
"""A logit's slope is steep if its square is over this many prior variances. It then gets a wider prior, as does the
intercept. A pass mark on a score would otherwise be flattened."""
NO_LEVERAGE = 2e-3
"""If no row or cluster has a greater share in any column, a linear fit is judged on its own rows."""


@dataclass(frozen=True)
class RegressionFit(ABC):
    """A fit that is known by its out-of-fold predictions. Only one that is used is finished, with its replicates."""

    conditioner: str
    regression: Regression
    raw: Tensor
    """[records, outputs]: the out-of-fold raw outputs."""
    output: Output
    is_selected: bool = field(default=False, kw_only=True)
    """Whether it came out of a search among flexible fits, and so may have regularisation bias."""
    is_grown: bool = field(default=False, kw_only=True)
    """Whether that search has had to add capacity."""

    @cached_property
    def held_out(self) -> Tensor:
        """The out-of-fold means in the target's units: [records], or [records, classes]."""
        return self.output(self.raw)

    def beats(self, simpler: "RegressionFit", optimism: float = 0.0) -> bool:
        """Whether its held-out deviance, plus `optimism` for each row, is clearly the lower."""
        evidence = SPREAD_EVIDENCE if self.regression.task.is_spread else MEAN_EVIDENCE
        return self.regression.gain(self.raw, simpler.raw, optimism=optimism) > evidence

    def finish(self) -> Predictor:
        """The fit to all the rows, with a member for each fold and each bootstrap replicate."""
        predictor = self._whole()
        if self.is_selected:
            predictor.residuals = self._residual_summary()
        return predictor

    @cached_property
    def cross_fit(self) -> CrossFit[Predictor]:
        """The finished fit to all the rows, beside the fit without each fold."""
        return CrossFit(self.finish(), tuple(self._without_folds()))

    @abstractmethod
    def _whole(self) -> Predictor: ...

    @abstractmethod
    def _without_folds(self) -> list[Predictor]:
        """For each fold, the fit that has not seen it, with one member; or none, if the fit is not to be crossed."""

    def _residual_summary(self) -> ResidualSummary:
        regression, weight = self.regression, self.regression.weight
        gradient, hessian = regression.loss.derivatives(self.raw, regression.target)
        score_variance = regression.dataset.covariance(weight[:, None] * gradient, weight).trace()
        variance = score_variance * regression.outputs / (weight @ hessian.sum(1)) ** 2
        deviance = weight @ regression.loss.deviance(self.raw, regression.target) / weight.sum()
        return ResidualSummary(float(variance), float(deviance), self.is_grown)


@dataclass(frozen=True)
class LinearFit(RegressionFit):
    """A GLM with a weak ridge, on all the features or on none."""

    columns: int
    whole: GlmSolution
    by_fold: Tensor | None
    """[folds, outputs, 1 + columns]. None on a long table where no row has leverage: `raw` is then that of `whole`."""

    @classmethod
    def of(cls, regression: Regression, columns: int) -> "LinearFit":
        """The fit on the first `columns` features."""
        dataset, weight = regression.dataset, regression.weight
        problem = regression.linear_problem(columns)
        whole = problem.solve(weight[None], problem.prior[None])
        raw = problem.raw(whole.coefficients[0])
        degrees_of_freedom = regression.rows - columns - 1
        if regression.loss.is_quadratic and regression.ridge_scale == 1 and degrees_of_freedom > 0:
            noise = regression.loss.dispersion(raw, regression.target, weight) * regression.rows / degrees_of_freedom
            if noise < LOW_NOISE:
                regression.ridge_scale = max(noise / LOW_NOISE, 1e-9)
                return cls.of(regression, columns)
        if isinstance(regression.loss, MultinomialLoss) and not regression.steep:
            is_steep = (problem.ridge * whole.coefficients[0].square()).amax(0) > STEEP
            if is_steep[1:].any():
                regression.steep = [0, *(1 + is_steep[1:].nonzero()[:, 0]).tolist()]
                return cls.of(regression, columns)
        fit = cls("linear" if columns else "constant", regression, raw, regression.confined(raw), columns, whole, None)
        if regression.rows > LONG and _leverage(regression, columns, raw) <= NO_LEVERAGE:
            return fit
        by_fold = problem.solve(dataset.training(weight), whole.coefficients, tolerance=ROUGH).coefficients
        return replace(fit, raw=problem.held_out(by_fold, dataset.fold), by_fold=by_fold)

    @property
    def starts(self) -> Tensor:
        """[folds, outputs, 1 + features]: the coefficients that gave each fold's `raw`."""
        folds = self.regression.folds
        return self.regression.padded(
            self.whole.coefficients.expand(folds, -1, -1) if self.by_fold is None else self.by_fold
        )

    def members(self, held_out: Tensor) -> Tensor:
        """[members, outputs, 1 + columns], with replicates from the residuals of the raw outputs `held_out`."""
        problem = self.regression.linear_problem(self.columns)
        return self.regression.members(problem, self.whole, self.regression.bootstrap(problem, held_out))

    def _whole(self) -> Predictor:
        """A mean that is declared linear has no other source of doubt, so it is corrected for small samples."""
        regression, task = self.regression, self.regression.task
        if task.is_linear_mean and self.by_fold is not None:
            problem, rng = regression.linear_problem(self.columns), generator(regression.dataset.seed, task.name)
            if (replicates := glm_replicates(problem, self.whole, task.weight, regression.dataset, rng)) is not None:
                return self._predictor(
                    torch.cat([self.whole.coefficients.expand(regression.folds, -1, -1), replicates])
                )
        return self._predictor(self.members(self.raw))

    def _without_folds(self) -> list[Predictor]:
        regression, by_fold = self.regression, self.by_fold
        if by_fold is None:
            problem = FoldedGlm.of(regression.linear_problem(self.columns), regression.dataset)
            problem.expand(self.whole.coefficients, regression.weight[None])
            by_fold = problem.without_folds()
        return [self._predictor(coefficients[None].clone()) for coefficients in by_fold]

    def _predictor(self, coefficients: Tensor) -> Predictor:
        if not self.columns:
            return Predictor(self.conditioner, [], self.output, coefficients)
        return self.regression.predictor(self.conditioner, self.output, coefficients)


def _leverage(regression: Regression, columns: int, raw: Tensor) -> float:
    """The greatest share that one row, or one cluster, has in the information on the intercept or on one slope."""
    dataset = regression.dataset
    weight = regression.weight * regression.loss.information(raw).mean(1)

    def greatest(parts: Tensor) -> float:
        if dataset.cluster is None:
            return float((parts / dataset.count).max() / parts.sum())
        return float(group_sums(parts, dataset.cluster, dataset.units).max() / parts.sum())

    return max([greatest(weight), *(greatest(weight * column**2) for column in regression.features.T[:columns])])
