"""Bootstrap replicates of a maximum-likelihood estimate that stay valid where a few rows or clusters decide it.

A plain bootstrap measures the variance by the scores at the estimate. Those are too small for a unit (a row or a
cluster) with leverage, and too few to show a variance. The corrections work in coordinates where the information is the
identity, so that the model's own variance is 1 along every axis:

1. Scores are scaled up by their leverage (HC2 and CR2), and the variance along each axis gets Satterthwaite's degrees
   of freedom (Bell and McCaffrey 2002).
2. Unless the rows are clustered, that variance is moderated toward the model's (Smyth 2004), times any overdispersion.
3. Each axis is stretched, so that a 95% t interval with `units - 1` degrees of freedom is as wide as its own would be.

The choice of axes, and the tests that drop the model's variance, are local heuristics, checked by simulation.
"""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import fdtrc
from torch import Tensor

from dcgl.estimation.dataset import Dataset
from dcgl.estimation.glm import GlmProblem, GlmSolution
from dcgl.estimation.mestimator import MEstimator, scaled_eigh
from dcgl.estimation.weighted import group_sums
from dcgl.nn.losses import MultinomialLoss
from dcgl.nn.seeds import normal
from dcgl.stats.student import t_widening

LOW_LEVERAGE = 0.01
"""A unit with less than this has its score shrunk by under half a percent, and is left alone."""
PRIOR_FREEDOM = 10.0
"""The degrees of freedom that the model's variance is worth. With 10, a t quantile is within 14% of the Normal one."""
TEST_LEVEL = 0.05
"""The level of the test by which the scores overrule the model's variance."""
MAX_COLUMNS = 32
"""The work grows with the fourth power of a regression's columns. Beyond this, held-out residuals serve alone."""
_ROUNDING = 1e-6


@dataclass(frozen=True)
class _Variance:
    """An estimate along each axis, or one for all, with its degrees of freedom."""

    value: np.ndarray
    freedom: np.ndarray

    def moderated(self, prior: "_Variance") -> "_Variance":
        """Pooled with the prior, unless an F test finds it larger than that."""
        overrules = fdtrc(self.freedom, prior.freedom, self.value / prior.value) < TEST_LEVEL
        borrowed = np.where(overrules, 0, np.minimum(prior.freedom, PRIOR_FREEDOM))
        freedom = self.freedom + borrowed
        return _Variance((self.freedom * self.value + borrowed * prior.value) / freedom, freedom)


def small_sample_replicates(
    estimator: MEstimator, roots: Tensor, dataset: Dataset, known_scale: bool, rng: torch.Generator
) -> Tensor | None:
    """[replicates, size], for one estimate from the records of `dataset`; None if no unit has leverage to correct.

    `roots` is [records, any, size], with `roots.mT @ roots` about each record's share of the information.
    `known_scale` says that the model fixes the variances, as a Poisson does, and does not estimate them.
    """
    variances, directions, unit = scaled_eigh(estimator.inverse_information, estimator.inverse_information.diagonal())
    whiten = directions / unit[:, None] * variances.clamp(min=0).sqrt()
    leverage = _Leverage(roots @ whiten, dataset)
    if not len(leverage.hats):
        return None
    scores = leverage.corrected(estimator.scores @ whiten) @ leverage.axes
    freedom, seen = leverage.freedom()
    robust = dataset.covariance(scores, dataset.weight).diagonal().cpu().numpy() + 1e-300
    rows = float(dataset.count[roots.flatten(1).any(1)].sum())
    target = _target(_Variance(robust / np.maximum(seen, _ROUNDING), freedom), dataset, rows, known_scale)
    widening = t_widening(np.maximum(target.freedom, 1), dataset.units - 1)
    variance = target.value * np.maximum(widening, 1) ** 2

    # The shared bootstrap weights carry the part of the variance that the scores show, and Normal draws the rest.
    moves = dataset.multipliers.double() @ scores
    if freedom.min() < PRIOR_FREEDOM:
        moves[::2] *= -1  # The Exponential weights of so few units would make the replicates lopsided.
    shown = freedom / np.maximum(target.freedom, freedom) * (robust > _ROUNDING**2)
    draws = normal(moves.shape, rng, moves)
    moves = moves * moves.new_tensor(np.sqrt(variance * shown / robust))
    moves += draws * moves.new_tensor(np.sqrt(variance * (1 - shown)))
    return estimator.solution + moves @ (whiten @ leverage.axes).T


def glm_replicates(
    problem: GlmProblem, solution: GlmSolution, weight: Tensor, dataset: Dataset, rng: torch.Generator
) -> Tensor | None:
    """[replicates, 1, columns]: `small_sample_replicates` for a GLM; None if it has several outputs or many columns."""
    if problem.target.shape[1] > 1 or len(problem.ridge) > MAX_COLUMNS:
        return None
    coefficients, design, loss = solution.coefficients[0], problem.design[:], problem.loss
    raw = problem.raw(coefficients)
    dispersion = loss.dispersion(raw, problem.target, weight)
    precision = weight[:, None] / dispersion
    scores = -precision * loss.derivatives(raw, problem.target)[0] * design
    roots = (precision * loss.information(raw)).sqrt() * design
    estimator = MEstimator(coefficients[0], scores, roots.T @ roots + problem.ridge.diag() / dispersion)
    replicates = small_sample_replicates(estimator, roots[:, None], dataset, isinstance(loss, MultinomialLoss), rng)
    return None if replicates is None else replicates[:, None]


def _target(robust: _Variance, dataset: Dataset, rows: float, known_scale: bool) -> _Variance:
    """The variance to use along each axis, given the leverage-corrected one and how many rows were fitted."""
    if dataset.cluster is not None or not torch.allclose(dataset.weight, dataset.count):
        # The model knows nothing of clusters or sampling weights. An axis that rests on one unit takes the worst other.
        unseen, worst = robust.freedom == 0, (robust.value * (robust.freedom > 0)).argmax()
        value = np.where(unseen, max(1, robust.value[worst]), robust.value)
        return _Variance(value, np.where(unseen, max(1, robust.freedom[worst]), robust.freedom))
    residual_freedom = max(1, rows - len(robust.value))
    if not known_scale:
        # One scale for all rows is only a convenience, so it may raise a variance but never lowers one.
        pooled = robust.moderated(_Variance(np.array(rows / residual_freedom), np.array(residual_freedom)))
        return _Variance(np.maximum(pooled.value, robust.value), pooled.freedom)
    total = robust.freedom.sum() + _ROUNDING
    dispersion = _Variance(np.maximum(robust.freedom @ robust.value / total, 1), np.minimum(total, residual_freedom))
    return robust.moderated(dispersion.moderated(_Variance(np.array(1.0), np.array(1e9))))


class _Leverage:
    """The hat matrices of the units that have leverage, from roots in coordinates where the information is 1."""

    def __init__(self, roots: Tensor, dataset: Dataset) -> None:
        flat = roots.flatten(0, 1)
        self.roots = roots @ _inverse_root(flat.T @ flat)
        if dataset.cluster is None:
            self.unit, self.copies = torch.arange(len(dataset), device=dataset.device), dataset.count
        else:
            self.unit, self.copies = dataset.cluster, dataset.count.new_ones(dataset.units)
        self.high = self._by_unit(self.roots.square().sum((1, 2))) > LOW_LEVERAGE
        pieces = self.roots.new_zeros(int(self.high.sum()), flat.shape[1], flat.shape[1])
        place = self.high.cumsum(0) - 1
        for records in self.high[self.unit].nonzero()[:, 0].split(4096):
            pieces.index_add_(0, place[self.unit[records]], self.roots[records].mT @ self.roots[records])
        self.hats = pieces / self.copies[self.high, None, None]
        """[high units, size, size]: each one's share of the information."""
        # The second term keeps the directions that no record informs on axes of their own.
        concentration = (pieces @ self.hats).sum(0) + LOW_LEVERAGE * torch.einsum("rka,rkb->ab", self.roots, self.roots)
        self.axes = torch.linalg.eigh(concentration).eigenvectors
        """[size, size]: from the direction whose information is spread most evenly to the most concentrated."""
        self.inflation = _inverse_root(torch.eye(flat.shape[1], device=flat.device) - self.hats)

    def corrected(self, scores: Tensor) -> Tensor:
        """The scores [records, size], changed so that each unit's total is multiplied by (1 - hat)^(-1/2)."""
        totals = self._by_unit(scores)
        change = torch.zeros_like(totals)
        change[self.high] = (self.inflation @ totals[self.high, :, None])[..., 0] - totals[self.high]
        return scores + (change * (self.copies / self.unit.bincount())[:, None])[self.unit]

    def freedom(self) -> tuple[np.ndarray, np.ndarray]:
        """For each axis, the degrees of freedom of the corrected scores' sum of squares, and its mean under the model.

        They follow from the covariance of the units' corrected scores, which is diag(variances) - shifts @ shifts.T.
        """
        inflated, copies = self.inflation @ self.axes, self.copies[:, None]
        shifts = self.hats @ inflated
        variances = self._by_unit((self.roots @ self.axes).square().sum(1))
        variances[self.high] = (inflated * shifts).sum(1)
        absorbed = torch.zeros_like(variances)
        absorbed[self.high] = shifts.square().sum(1)
        overlap = torch.einsum("u,uia,uja->aij", self.copies[self.high], shifts, shifts).square().sum((1, 2))
        mean = (copies * (variances - absorbed)).sum(0)
        squares = (copies * variances * (variances - 2 * absorbed)).sum(0) + overlap
        return torch.where(mean > _ROUNDING**0.5, mean**2 / squares, 0).cpu().numpy(), mean.cpu().numpy()

    def _by_unit(self, parts: Tensor) -> Tensor:
        """From [records, ...] to [units, ...]: the total of a cluster, or the part of one of a record's equal rows."""
        totals = group_sums(parts, self.unit, len(self.copies))
        return totals / self.copies.view(-1, *[1] * (parts.ndim - 1))


def _inverse_root(matrices: Tensor) -> Tensor:
    """The symmetric square root of the pseudo-inverse, of matrices whose eigenvalues are about 1 at most."""
    values, vectors = torch.linalg.eigh(matrices)
    return vectors * torch.where(values > _ROUNDING, values.rsqrt(), 0)[..., None, :] @ vectors.mT
