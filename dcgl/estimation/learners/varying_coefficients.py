"""The varying-coefficient learner: the slopes of the other features are smooth functions of one number, the dose.

All the slopes are first fitted under one prior. The direction in which they vary most then becomes an index with a
prior of its own, so that covariates which modify the dose's effect together share their evidence. Each prior's
variance maximises the marginal likelihood. A *modifier* is a feature whose slope varies with the dose, and a *bend* is
the additive curve of another number.
"""

from dataclasses import dataclass
from functools import partial
from math import pi

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from dcgl.estimation.learners.base import LearnerResult, LearningTask, SingleTaskLearner
from dcgl.estimation.learners.empirical_bayes import RidgeFit, TrainingSample, times
from dcgl.estimation.learners.expansion import Expansion
from dcgl.estimation.learners.regression import is_coarse
from dcgl.estimation.weighted import quantiles, symmetric_product
from dcgl.nn.bases.network import squash
from dcgl.nn.bases.varying import CURVE_WAVES, SLOPE_WAVES, VaryingCoefficients

# These are local heuristics, set by judgement beside simulated dose surfaces.
LENGTHS = (0.08, 0.2, 0.5)
"""The dose's length scales to try, as shares of its range."""
TAIL = 0.005
"""The share of the rows that lies beyond each end of a feature's range."""
MAX_MODIFIERS, MAX_BENDS = 10, 6
MIN_BEND_FREEDOM = 0.5
"""A bend with fewer effective parameters is dropped."""
SCREENED_ROWS = 4096
SCREEN_WAVES = 4
EVIDENCE = 4.0
"""The z statistic from which `auto` tries the learner."""
FEW_ROWS = 2500
"""With more rows, the other learners find most of a smooth surface, and the evidence must lie in what they leave."""
UPDATES, IRLS_STEPS = 12, 4
RIDGE_LIMITS = (1e-6, 1e6)


class VaryingCoefficientModel(SingleTaskLearner):
    """The learner of `conditioner = varying`."""

    is_multiclass = False

    def is_promising(self, task: LearningTask) -> bool:
        if not task.is_flexible_mean or not (numbers := _possible_doses(task)):
            return False
        earlier = task.candidates if task.regression.rows > FEW_ROWS else task.candidates[:1]
        raw = min(earlier, key=lambda fit: fit.validation_deviance).validation_raw
        return bool(_ScoreTests.of(task, numbers, raw).evidence.max() > EVIDENCE)

    def fit_task(self, task: LearningTask) -> LearnerResult:
        if not (numbers := _possible_doses(task)):
            return None
        return task.candidate(self.name, _expansions(task, _initial_basis(task, numbers)))


@dataclass(frozen=True)
class _ScoreTests:
    """Squared score statistics for cosines of each number's rank, alone and times each feature."""

    bends: Tensor
    """[numbers]: the statistics' sum for the cosines alone, less what chance gives."""
    slopes: Tensor
    """[numbers, features]: the statistics' sum for the cosines times each feature, less what chance gives."""

    @classmethod
    def of(cls, task: LearningTask, numbers: list[int], raw: Tensor) -> "_ScoreTests":
        """The tests of the features `numbers`, on the residuals of `raw` [validation rows, 1]."""
        regression = task.regression
        thinned = slice(None, None, 1 + len(task.validation) // SCREENED_ROWS)
        rows = task.validation[thinned]
        features = squash(regression.features[rows])
        scores = regression.scores(raw[thinned], rows)[:, 0].float()
        values = features[:, numbers].T.contiguous()
        ranks = torch.searchsorted(values.sort().values, values) / len(rows)
        cosines = (pi * ranks[:, None] * torch.arange(1, SCREEN_WAVES + 1, device=rows.device)[:, None]).cos()
        parts = (cosines - cosines.mean(2, keepdim=True)) * scores
        columns = pad(features, (1, 0), value=1.0)
        variances = (parts.square() / regression.dataset.count[rows].float()) @ columns.square()
        excess = ((parts @ columns).square() / (variances + 1e-12) - 1).sum(1)
        slopes = excess[:, 1:]
        slopes[range(len(numbers)), numbers] = 0
        return cls(excess[:, 0], slopes)

    @property
    def evidence(self) -> Tensor:
        """[numbers]: in standard errors, that each has a curve or changes the slopes of others."""
        deviation = (2 * SCREEN_WAVES * self.slopes.shape[1]) ** 0.5
        return (self.bends + self.slopes.sum(1)) / deviation


def _possible_doses(task: LearningTask) -> list[int]:
    """The features that could be a dose: of each number with many values, its rank's score or else its value."""
    regression = task.regression
    lasts = [
        span[-1]
        for encoding, span in zip(regression.encodings, regression.spans, strict=True)
        if not is_coarse(encoding)
    ]
    return [feature for feature in lasts if feature not in task.labels]


def _initial_basis(task: LearningTask, numbers: list[int]) -> VaryingCoefficients:
    """A basis with the dose, the bends and the modifiers that the linear fit's residuals suggest, and no index."""
    sample, regression = task.sample, task.regression
    screen = _ScoreTests.of(task, numbers, task.linear_fit.raw[task.validation])
    dose = int(screen.evidence.argmax())
    others = [place for place in screen.bends.argsort(descending=True).tolist() if place != dose][:MAX_BENDS]
    smooth = task.validation.new_tensor(numbers)[[dose, *others]]
    weight = sample.weights.sum(0)
    levels = weight.new_tensor([TAIL, 1 - TAIL])
    limits = torch.stack([quantiles(column, weight, levels) for column in sample.features.T[smooth]], 1)
    limits[1] += limits[1] == limits[0]

    # A feature with a large effect is the likeliest to change that of the dose.
    strength = task.shrunk.coefficients[:, 1:].mean(0).square() * regression.rows
    order = (screen.slopes[dose] + strength.log1p()).argsort(descending=True)
    first = next(span.start for span in regression.spans if numbers[dose] in span)
    modifiers = order[(order < first) | (order > numbers[dose])][:MAX_MODIFIERS]
    return VaryingCoefficients(
        smooth, limits.float(), LENGTHS[0], modifiers, limits.new_zeros(0, len(modifiers)).float()
    )


def _expansions(task: LearningTask, initial: VaryingCoefficients) -> list[Expansion]:
    """A basis and its last layer for each of the sample's fits. The first fit chooses the length scale for all."""
    parts = initial.smooth, initial.limits
    trials = [VaryingCoefficients(*parts, length, initial.modifiers, initial.index) for length in LENGTHS]
    expansions = []
    for number, slopes in enumerate(task.shrunk.coefficients):
        sample = task.sample.only(number)
        fit = max((_fitted(sample, slopes, basis) for basis in trials), key=lambda fit: fit.log_marginal_likelihood)
        trials = [fit.basis]
        fit = _fitted(sample, slopes, _with_index(fit, sample))
        coefficients, ridge = fit.ridge_fit.coefficients, fit.ridge_fit.ridge[0]
        expansions.append(Expansion({fit.basis: len(ridge) - len(slopes)}, coefficients, ridge, 0 * coefficients))
    return expansions


@dataclass(frozen=True)
class _BlockRidgeFit:
    """A GLM on the linear columns and a basis, with a ridge for each block."""

    basis: VaryingCoefficients
    ridge_fit: RidgeFit
    freedom: Tensor
    """[blocks]: the effective number of parameters in each of the basis's blocks."""
    log_marginal_likelihood: float


def _fitted(sample: TrainingSample, slopes: Tensor, basis: VaryingCoefficients) -> _BlockRidgeFit:
    """IRLS for one fit from the line's `slopes`, with MacKay's (1992) updates of a ridge for each block.

    The dose's own slope is hardly shrunk, and the other linear ones share their groups' priors.
    """
    blocks = basis.blocks(sample.features)
    design = torch.cat([sample.design.T, *(block.T for block in blocks)]).T
    linear_groups = sample.groups.index_fill(0, 1 + basis.smooth[:1], 0)
    first = int(linear_groups.max()) + 1
    widths = linear_groups.new_tensor([block.shape[1] for block in blocks])
    groups = torch.cat([linear_groups, first + torch.repeat_interleave(widths)])
    membership = one_hot(groups, first + len(blocks)).double()
    precisions = torch.full_like(membership[0], 3.0)
    fit = RidgeFit(pad(slopes, (0, len(groups) - len(slopes)))[None], membership[:, 0][None])
    steps = 1 if sample.loss.is_quadratic else IRLS_STEPS
    for _ in range(steps):
        raw = times(design, fit.coefficients)
        (weights,), (residuals,) = sample.working(raw)
        target, weighted = raw[0] + residuals, design.T * weights
        gram, score, squares = symmetric_product(weighted, design), weighted @ target, weights @ target**2
        for _ in range(UPDATES // steps):
            ridge = torch.where(groups > 0, precisions[groups], sample.loss.ridge) + 1e-9 * gram.diagonal()
            root = torch.linalg.cholesky(gram + ridge.diag())
            inverse = torch.cholesky_inverse(root)
            coefficients = inverse @ score
            freedom = (1 - ridge * inverse.diagonal()).clamp(min=0) @ membership
            penalised = (squares - coefficients @ score).clamp(min=1e-12 * squares)
            dispersion = sample.dispersion((penalised - ridge @ coefficients**2)[None], freedom.sum())
            precisions = (dispersion * (freedom + 1e-3) / (coefficients**2 @ membership + 1e-9)).clamp(*RIDGE_LIMITS)
        fit = sample.line_search(partial(times, design), fit.coefficients, RidgeFit(coefficients[None], ridge[None]))
    if sample.loss.is_quadratic:
        misfit = sample.rows * penalised.log()
    else:
        misfit = (2 * sample.deviance(times(design, fit.coefficients)) + ridge @ coefficients**2) / dispersion
    log_marginal_likelihood = -misfit / 2 - root.diagonal().log().sum() + ridge.log().sum() / 2
    return _BlockRidgeFit(basis, fit, freedom[first:], float(log_marginal_likelihood))


def _with_index(fit: _BlockRidgeFit, sample: TrainingSample) -> VaryingCoefficients:
    """The fit's basis without the bends that it has no use for, and with the index along which its slopes vary most."""
    basis = fit.basis
    first = len(sample.groups) + CURVE_WAVES
    is_kept = pad(fit.freedom[4:] >= MIN_BEND_FREEDOM, (1, 0), value=True)
    index = basis.index
    if count := len(basis.modifiers):
        curve = basis.blocks(sample.features)[0][:, :SLOPE_WAVES].double()
        slopes = curve @ fit.ridge_fit.coefficients[0, first : first + count * SLOPE_WAVES].view(count, -1).T
        direction = torch.linalg.eigh(slopes.T.cov().view(count, count)).eigenvectors[:, -1]
        deviation = (squash(sample.features[:, basis.modifiers]).double() @ direction).std()
        index = (direction / deviation.clamp(min=0.01))[None].float()
    return VaryingCoefficients(basis.smooth[is_kept], basis.limits[:, is_kept], basis.length, basis.modifiers, index)
