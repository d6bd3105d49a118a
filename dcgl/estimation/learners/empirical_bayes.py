"""The rows on which a basis is learned, and a ridge regression on them with penalties chosen by empirical Bayes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from dcgl.estimation.learners.regression import STEEP_RIDGE_SHARE
from dcgl.estimation.mestimator import positive_inverse
from dcgl.estimation.weighted import symmetric_product
from dcgl.nn.losses import BinomialLoss, Loss

MAX_HALVINGS = 8
EM_STEPS = 4
PRIOR_VARIANCES = [10 ** (power / 2) for power in range(-12, 3)]
"""The variances of the prior's components: from nothing to far more than a standardised coefficient has."""
_TINY = 1e-14
ROUNDING = {torch.float64: 1e-9, torch.float32: 1e-5}
"""The least ridge that outweighs a Gram matrix's rounding errors, as a share of its diagonal."""
SATURATED_DISPERSION = 0.05
"""The least dispersion of a standardised target where the columns could pass through every row, so that residuals
cannot show the noise. Set by judgement."""


@dataclass(frozen=True)
class RidgeFit:
    """Coefficients and the ridge on each, as [fits, columns]."""

    coefficients: Tensor
    ridge: Tensor
    degrees_of_freedom: float = 0.0
    """The effective number, averaged over the fits."""


@dataclass(frozen=True)
class TrainingSample:
    """Some records of a regression with one output, and weights for one or more fits. Raw outputs are [fits, rows]."""

    features: Tensor
    """[rows, features]"""
    target: Tensor
    """[rows, 1]"""
    weights: Tensor
    """[fits, rows]"""
    count: Tensor
    """[rows]: how many of the table's rows each record stands for."""
    loss: Loss
    groups: Tensor
    """[1 + features]: for the intercept and each feature, the group whose prior it shares."""
    steep: Sequence[int] = ()
    """The linear columns that are spared even the loss's weak ridge: see `Regression.steep`."""

    @cached_property
    def design(self) -> Tensor:
        """[rows, 1 + features]"""
        return pad(self.features.T, (0, 0, 1, 0), value=1.0).T

    @cached_property
    def rows(self) -> Tensor:
        """[fits]: how many of the table's rows each fit sees."""
        return (self.weights > 0).double() @ self.count

    @property
    def precision(self) -> torch.dtype:
        """The dtype of Gram matrices. Single is twice as quick, but least squares can fit too exactly for it."""
        return torch.float64 if self.loss.is_quadratic else torch.float32

    def only(self, fit: int, size: int | None = None) -> "TrainingSample":
        """With one of the fits, and only the records that it sees, or the first `size` of those."""
        return replace(self, weights=self.weights[fit, None]).subset((self.weights[fit] > 0).nonzero()[:size, 0])

    def subset(self, rows: Tensor) -> "TrainingSample":
        weights = self.weights[:, rows]
        return replace(
            self, features=self.features[rows], target=self.target[rows], weights=weights, count=self.count[rows]
        )

    def deviance(self, raw: Tensor) -> Tensor:
        """[fits]: half the weighted deviance."""
        return (self.weights * self.loss.deviance(raw[..., None], self.target)).nan_to_num(1e30).sum(1)

    def working(self, raw: Tensor) -> tuple[Tensor, Tensor]:
        """The working weights and working residuals of IRLS, each [fits, rows]."""
        gradient, _ = self.loss.derivatives(raw[..., None], self.target)
        information = self.loss.information(raw).clamp(min=1e-6)
        return self.weights * information, -gradient[..., 0] / information

    def dispersion(self, squares: Tensor, degrees_of_freedom: Tensor | int) -> Tensor:
        """[fits]: Pearson's estimate, from the sums of weighted squares of the working residuals."""
        if isinstance(self.loss, BinomialLoss):
            return torch.ones_like(squares)
        return squares.clamp(min=_TINY * self.rows) / (self.rows - degrees_of_freedom).maximum(self.rows / 10)

    def regress(self, design: Tensor, groups: Tensor, start: RidgeFit | None = None, rounds: int = 10) -> RidgeFit:
        """A GLM on `design` [rows, columns] or [fits, rows, columns], with `rounds` updates of the priors in all."""
        zeros = design.new_zeros(len(self.weights), len(groups))
        fit = start or RidgeFit(zeros, zeros + 1)
        steps = 1 if self.loss.is_quadratic else max(1, rounds // 2)
        for _ in range(steps):
            goal = self.shrunk_step(design, times(design, fit.coefficients), fit, groups, rounds // steps)
            fit = self.line_search(partial(times, design), fit.coefficients, goal)
        return fit

    def shrunk_step(
        self, jacobian: Tensor, raw: Tensor, fit: RidgeFit, groups: Tensor, rounds: int, damping: Tensor | int = 0
    ) -> RidgeFit:
        """One Gauss-Newton step, under priors that are fitted to the same working problem. Group 0 has no prior.

        The coefficients of a group come from one mixture of Normals around 0, as in Stephens's adaptive shrinkage
        (2017). So a group of many small effects gets a ridge, and one of a few large effects loses all the others.
        `jacobian` is that of `raw`, shaped like a design. `damping` [fits, columns, columns] penalises the step.
        """
        weights, residuals = self.working(raw)
        jacobian = jacobian.to(self.precision)
        weighted = jacobian.mT * weights[:, None].to(jacobian)
        gram, score = symmetric_product(weighted, jacobian).double(), times(weighted, residuals)
        squares = (weights * residuals**2).sum(1)
        membership = one_hot(groups).double()
        mixtures = gram.new_ones(len(gram), membership.shape[1], len(PRIOR_VARIANCES))
        least = ROUNDING[self.precision] * gram.diagonal(dim1=1, dim2=2) + _TINY
        weak = gram.new_full((len(groups),), 0 if self.loss.is_quadratic else self.loss.ridge)
        weak[list(self.steep)] *= STEEP_RIDGE_SHARE
        least += weak
        least_dispersion = SATURATED_DISPERSION * (self.rows <= len(groups) + 1).double()
        proposal = fit.ridge
        for _ in range(rounds):
            ridge = torch.where(groups > 0, proposal.maximum(least), least)
            information = gram + damping + torch.diag_embed(ridge)
            information.diagonal(dim1=1, dim2=2).mul_(1 + 1e-13)  # A heavy damping must not make it singular.
            inverse = positive_inverse(information)
            step = times(inverse, score - ridge * fit.coefficients)
            variance = inverse.diagonal(dim1=1, dim2=2)
            freedom = (1 - ridge * variance).clamp(1e-9, 1)
            remaining = squares - (step * (2 * score - times(gram, step))).sum(1)
            dispersion = self.dispersion(remaining, freedom.sum(1)).maximum(least_dispersion)[:, None]
            # What the data says of each coefficient, apart from its own prior.
            estimate = (fit.coefficients + step) / freedom
            sampling_variance = dispersion * variance.abs() / freedom
            kept, mixtures = _shrinkage(estimate, sampling_variance, membership, mixtures)
            # Half the way, or two columns that stand in for each other would both go and both come back.
            proposal = (ridge * dispersion / sampling_variance * (1 / kept - 1).clamp(1e-6, 1e3)).sqrt()
        return RidgeFit(fit.coefficients + step, ridge, float(freedom.sum(1).mean()))

    def line_search(self, raw_of: Callable[[Tensor], Tensor], start: Tensor, goal: RidgeFit) -> RidgeFit:
        """Halves each fit's step from `start` to the goal until it lowers the deviance, under the goal's ridge."""

        def cost(coefficients: Tensor) -> Tensor:
            return self.deviance(raw_of(coefficients)) + 0.5 * (goal.ridge * coefficients**2).sum(1)

        before, step = cost(start), goal.coefficients - start
        for _ in range(MAX_HALVINGS):
            if not (worse := ~(cost(start + step) <= before * (1 + 1e-9))).any():
                break
            step = torch.where(worse[:, None], step / 2, step)
        return replace(goal, coefficients=start + torch.where(worse[:, None], 0, step))


def _shrinkage(estimate: Tensor, variance: Tensor, membership: Tensor, mixtures: Tensor) -> tuple[Tensor, Tensor]:
    """The share of each estimate [fits, columns] that its posterior mean keeps, and the mixtures after steps of EM.

    `membership` is [columns, groups], one-hot, and `mixtures` [fits, groups, components].
    """
    prior_variances = variance.new_tensor(PRIOR_VARIANCES)
    total = variance[..., None] + prior_variances
    likelihood = (-0.5 * (estimate[..., None] ** 2 / total + total.log())).softmax(2)
    for _ in range(EM_STEPS):
        responsibilities = likelihood * (membership @ mixtures)
        responsibilities /= responsibilities.sum(2, keepdim=True)
        mixtures = membership.T @ responsibilities + 1 / len(prior_variances)
    return (responsibilities * prior_variances / total).sum(2), mixtures


def times(matrices: Tensor, vectors: Tensor) -> Tensor:
    """One matrix, or a matrix for each fit, times each fit's vector."""
    vectors = vectors.to(matrices)
    return (vectors @ matrices.T if matrices.ndim == 2 else (vectors[:, None] @ matrices.mT)[:, 0]).double()
