"""Projection pursuit regression (Friedman and Stuetzle 1981): smooth functions of one or two indices.

An index is a weighted sum of the features. Each arm has its own function of it, but the arms share the weights, so a
small arm learns from a large one which parents matter, and how much. It is fitted by Gauss-Newton steps.
"""

from math import inf

import torch
from torch import Tensor
from torch.nn.functional import pad

from dcgl.estimation.learners.base import LearnerResult, LearningTask, SingleTaskLearner
from dcgl.estimation.learners.empirical_bayes import RidgeFit, TrainingSample, times
from dcgl.estimation.learners.expansion import Expansion
from dcgl.estimation.weighted import whitening
from dcgl.nn.bases.arms import NO_ARMS, Arms
from dcgl.nn.bases.basis import crossed
from dcgl.nn.bases.ridge import SHAPES, RidgeFunctions, by_arm, ridge_shapes
from dcgl.nn.losses import BinomialLoss

# These were set by hand, beside simulated surfaces and the benchmarks.
MAX_FEATURES = 40
TRIAL_STEPS = 2
"""How many steps each choice of arms gets before the best goes on."""
MAX_STEPS = 12
FREEDOM_COST = 2.5
"""The cost of each effective parameter, in units of chi-square. Akaike's would be 2."""
HOPELESS = 1.1
"""The search ends if the trial's deviance is over this many times that of the best earlier candidate."""
TOLERANCE = 0.3
"""The change in deviance, in units of chi-square, at which the steps end."""
MARGIN = 0.5
"""How many standard deviations beyond its range an index's function is followed. From there it goes straight on."""


class ProjectionPursuit(SingleTaskLearner):
    """The learner of `conditioner = index`."""

    is_multiclass = False

    def is_promising(self, task: LearningTask) -> bool:
        return task.is_flexible_mean

    def fit_task(self, task: LearningTask) -> LearnerResult:
        try:
            expansions, arms = _expansions(task)
        except torch.linalg.LinAlgError:  # type: ignore[attr-defined]
            return None  # Where classes are nearly separated, a Gauss-Newton step can be singular.
        return task.candidate(self.name, expansions, arms=arms) if expansions else None


def _arms_to_try(task: LearningTask) -> list[Arms]:
    """A parent with a large effect is the likeliest to change those of the others."""
    if task.named_arms or not task.possible_arms:
        return [task.named_arms]
    slopes = task.shrunk.coefficients[:, 1:].mean(0).abs()
    strongest = max(task.possible_arms.values(), key=lambda arms: slopes[arms.first :][: arms.levels.shape[1]].max())
    return list(dict.fromkeys([NO_ARMS, strongest, task.interacting_arms]))


def _expansions(task: LearningTask) -> tuple[list[Expansion], Arms]:
    """A basis for each of the sample's fits, and the best of the arms. The first index starts from the linear fit.

    There is no basis if that fit leaves no nonlinearity, or if the deviance stays well over an earlier candidate's.
    """
    sample, line = task.sample, task.shrunk
    best_deviance = task.leader.validation_deviance if task.candidates else inf
    slopes = line.coefficients[:, 1:]
    read = slopes.abs().mean(0).argsort(descending=True)[:MAX_FEATURES].sort().values
    trials = []
    for arms in _arms_to_try(task):
        # What the arms differ by is left to their own functions.
        others = (read < arms.first) | (read >= arms.first + arms.levels.shape[1] * bool(arms))
        model = _IndexModel(sample, arms, read[others] if others.any() else read)
        trials.append((model, model.optimised(model.with_index(None, slopes[:, model.read]), TRIAL_STEPS)))
    model, fit = min(trials, key=lambda trial: _criterion(sample, trial[0].raw(trial[1].coefficients), trial[1]))
    raw = model.raw(fit.coefficients)
    if sample.deviance(raw).sum() > HOPELESS * best_deviance * sample.weights.sum():
        return [], NO_ARMS
    is_nonlinear = _criterion(sample, raw, fit) < _criterion(sample, times(sample.design, line.coefficients), line)
    if len(model.read) > 1 and (direction := model.hessian_direction(fit)) is not None:
        fit = model.with_index(fit, direction)
    elif not is_nonlinear and best_deviance < inf:
        return [], NO_ARMS
    fit = model.optimised(fit, MAX_STEPS)
    return list(map(model.expansion, fit.coefficients, fit.ridge)), model.arms


class _IndexModel:
    """A fit's coefficients are those of the linear columns, then the functions' heights, then the indices' weights."""

    def __init__(self, sample: TrainingSample, arms: Arms, read: Tensor) -> None:
        """`read` lists the features that an index may weigh."""
        self.sample = sample
        self.arms = arms
        self.read = read
        self.indices = 0
        self.features = sample.features[:, read]
        self.gates = pad(arms(sample.features), (1, 0), value=1.0)
        self.linear = torch.cat([sample.design, by_arm(self.gates, self.features)], 1)
        self.covariance = self.features.T * (sample.weights.sum(0) / sample.weights.sum()) @ self.features
        self.covariance.diagonal().add_(1e-6)

    def parts(self, coefficients: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The slopes, the heights [..., indices, 1 + arms, shapes] and the weights [..., indices, features read]."""
        sizes = [self.linear.shape[1], self.indices * self.gates.shape[1] * SHAPES, self.indices * len(self.read)]
        slopes, heights, directions = coefficients.split(sizes, -1)
        return slopes, heights.unflatten(-1, (self.indices, -1, SHAPES)), directions.unflatten(-1, (self.indices, -1))

    def raw(self, coefficients: Tensor) -> Tensor:
        """[fits, rows]"""
        slopes, heights, directions = self.parts(coefficients)
        functions = heights @ ridge_shapes(directions @ self.features.T)
        return times(self.linear, slopes) + (functions * self.gates.T).sum((1, 2))

    def with_index(self, fit: RidgeFit | None, direction: Tensor) -> RidgeFit:
        """Adds an index along `direction` [fits, features read], and fits the functions with the indices held still."""
        direction = direction + 1e-9
        direction = direction / ((direction @ self.covariance) * direction).sum(1, keepdim=True).sqrt()
        heights = direction.new_zeros(len(direction), self.gates.shape[1] * SHAPES)
        if fit is None:
            ridge = self.sample.rows[:, None].expand(-1, self.linear.shape[1]) / 10
            fit = RidgeFit(torch.zeros_like(ridge), ridge)
        cut = self.linear.shape[1] + self.indices * heights.shape[1]
        self.indices += 1
        free = RidgeFit(
            torch.cat([fit.coefficients[:, :cut], heights], 1), torch.cat([fit.ridge[:, :cut], heights + 1], 1)
        )
        directions = torch.cat([fit.coefficients[:, cut:], direction], 1)
        columns = free.ridge.shape[1]
        design = self._jacobian(torch.cat([free.coefficients, directions], 1))[..., :columns]
        free = self.sample.regress(design, self._groups[:columns], free, 1 if self.sample.loss.is_quadratic else 10)
        ridge = torch.cat([free.ridge, fit.ridge[:, cut:], torch.ones_like(direction)], 1)
        return RidgeFit(torch.cat([free.coefficients, directions], 1), ridge)

    def optimised(self, fit: RidgeFit, steps: int) -> RidgeFit:
        """After at most so many Gauss-Newton steps in all the coefficients, with their priors fitted at each."""
        sample, raw = self.sample, self.raw(fit.coefficients)
        for _ in range(steps):
            # An index keeps its variance of 1, or its weights would shrink to nothing while its function grew.
            normals = self.parts(fit.coefficients)[2] @ self.covariance
            constraints = crossed(torch.eye(self.indices, device=raw.device), normals)
            constraints = pad(constraints, (fit.ridge.shape[1] - normals[0].numel(), 0))
            damping = 1e3 * sample.rows[:, None, None] * constraints.mT @ constraints
            goal = sample.shrunk_step(self._jacobian(fit.coefficients), raw, fit, self._groups, 3, damping)
            fit = sample.line_search(self.raw, fit.coefficients, goal)
            before, raw = raw, self.raw(fit.coefficients)
            if abs(_criterion(sample, before, fit) - _criterion(sample, raw, fit)) < TOLERANCE:
                break
        return fit

    def hessian_direction(self, fit: RidgeFit) -> Tensor | None:
        """[fits, features read]: the residuals' principal Hessian direction (Li 1992), if it is more than chance."""
        weights, residuals = self.sample.working(self.raw(fit.coefficients))
        whiten = whitening(self.covariance, 0.1)
        white, scores = (self.features @ whiten).clamp(-4, 4), weights * residuals
        eigenvalues, directions = torch.linalg.eigh(white.T * scores[:, None] @ white)
        direction = directions.take_along_dim(eigenvalues.abs().argmax(1)[:, None, None], 2)[..., 0]
        parts = scores * (times(white, direction) ** 2 - 1)
        statistic = parts.sum(1) ** 2 / (parts**2 / self.sample.count).sum(1)
        return direction @ whiten.T if statistic.median() > 12 + 2 * len(self.read) else None

    def expansion(self, coefficients: Tensor, ridge: Tensor) -> Expansion:
        """One fit, linearised in its indices' weights: their coefficients become moves from where they are."""
        _, heights, directions = self.parts(coefficients)
        sums = self.features @ directions.T
        limits = torch.stack([sums.amin(0) - MARGIN, sums.amax(0) + MARGIN])
        basis = RidgeFunctions(self.arms, self.read, directions.float(), limits.float(), heights.float())
        weights = pad(directions.flatten(), (len(ridge) - directions.numel(), 0))[None]
        return Expansion({basis: len(ridge) - self.sample.design.shape[1]}, coefficients - weights, ridge, -weights)

    @property
    def _groups(self) -> Tensor:
        """The arms' slopes share a prior, as do all the heights, and the weights of each index."""
        groups = self.sample.groups
        sizes = [self.linear.shape[1] - len(groups), self.indices * self.gates.shape[1] * SHAPES]
        sizes += [len(self.read)] * self.indices
        return torch.cat([groups, groups.max() + 1 + torch.repeat_interleave(groups.new_tensor(sizes))])

    def _jacobian(self, coefficients: Tensor) -> Tensor:
        """[fits, rows, coefficients]"""
        _, heights, directions = self.parts(coefficients)
        basis = RidgeFunctions(self.arms, self.read, directions, directions.new_tensor([-inf, inf]), heights)
        columns = basis(self.sample.features)
        return torch.cat([self.sample.design.T.expand(len(columns), -1, -1), columns.mT], 1).mT


def _criterion(sample: TrainingSample, raw: Tensor, fit: RidgeFit) -> float:
    """An information criterion, in units of chi-square. The logarithm stands for a dispersion that is fitted too."""
    deviance = sample.deviance(raw)
    misfit = 2 * deviance if isinstance(sample.loss, BinomialLoss) else sample.rows * (deviance + 1e-300).log()
    return float(misfit.mean()) + FREEDOM_COST * fit.degrees_of_freedom
