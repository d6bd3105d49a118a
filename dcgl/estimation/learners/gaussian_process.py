"""Gaussian process regression, with a sum of Gaussian kernels that each have a length scale for each feature.

That is automatic relevance determination (Rasmussen and Williams 2006, chapter 5). With several kernels, a baseline
and an effect can depend on different features. The length scales maximise the marginal likelihood of random subsets of
the rows, by Adam. A loss other than squares is taken as its working problem at the linear fit until the last layer.
"""

from dataclasses import dataclass
from math import sqrt

import torch
from torch import Tensor

from dcgl.estimation.adam import Schedule, last_average
from dcgl.estimation.dataset import LONG
from dcgl.estimation.glm import GlmProblem
from dcgl.estimation.learners.base import LearnerResult, LearningTask, SingleTaskLearner
from dcgl.estimation.learners.empirical_bayes import TrainingSample
from dcgl.estimation.learners.expansion import Expansion
from dcgl.estimation.learners.mars import piece_counts, spline_bases
from dcgl.estimation.learners.racing import race
from dcgl.nn.bases.kernels import KernelFeatures, gaussian_kernels
from dcgl.nn.bases.network import squash
from dcgl.nn.seeds import generator, normal, permutation, uniform

# These were set by hand, beside simulated surfaces.
KERNELS = 4
MAX_FEATURES = 24
POINTS = 256
"""How many inducing points there are."""
BATCH = 256
SCHEDULE = Schedule(rate=0.08, steps=60, checks=1, averaging=0.08)
LOG_RATE = 2.0
"""How many times as fast as the scales the logarithms of the variances move."""
SPARSITY, RELAXATION = 2.0, 0.2
"""A scale is penalised by the first times the logarithm of its size plus the second, in units of deviance."""
MIN_NOISE = 1e-3
"""The least noise, as a share of the target's variance. It keeps a Cholesky factor possible in single precision."""
MIN_SIGNAL = 0.2
"""The least ratio of prior to sampling variance for an eigenfunction of the kernel to be kept."""
MIN_INTERACTIONS = 3
"""How many of the terms of MARS must be products of smooth pieces for a process to be tried, if MARS leads."""


class GaussianProcess(SingleTaskLearner):
    """The learner of `conditioner = kernel`."""

    is_multiclass = False

    def is_promising(self, task: LearningTask) -> bool:
        if not task.is_flexible_mean or len(task.regression.dataset) > LONG:
            return False
        steps, smooth = piece_counts(task)
        return int((smooth > 1).sum()) >= MIN_INTERACTIONS and bool(smooth.sum() > steps.sum())

    def fit_task(self, task: LearningTask) -> LearnerResult:
        return race(self.name, task, _MarginalLikelihood.of, _expansion)


@dataclass(frozen=True)
class _MarginalLikelihood:
    """The marginal likelihood of one fit. Its parameters are a flat row: the scales, and then the logarithms of the
    kernels' variances and of the noise's, divided by `LOG_RATE`."""

    sample: TrainingSample
    read: Tensor
    """The indices of the features that the kernels read."""
    inputs: Tensor
    """[rows, features read]"""
    linear_deviations: Tensor
    """[1 + features]: the prior standard deviations of the intercept and the slopes."""
    target: Tensor
    weights: Tensor
    seed: tuple[object, ...]

    @classmethod
    def of(cls, task: LearningTask, fit: int) -> "_MarginalLikelihood":
        """For one fit of the task's sample. It reads first the features with spline terms, then the largest slopes."""
        sample = task.sample.only(fit)
        line = task.shrunk.coefficients[fit]
        relevance = line[1:].abs()
        for basis in spline_bases(task, fit):
            relevance[basis.features] += 1
        relevance[task.labels] = -1
        read = relevance.argsort(descending=True)[: min(MAX_FEATURES, max(1, len(relevance) - len(task.labels)))]
        raw = (sample.design @ line)[None]
        weights, residuals = sample.working(raw)
        sizes = torch.cat([line[:1].abs() + 1, line[1:].abs()])
        seed = task.regression.task.options.seed, task.regression.task.name, fit
        return cls(sample, read, squash(sample.features[:, read]), sizes, (raw + residuals)[0], weights[0], seed)

    def unpack(self, parameters: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The scales [kernels, features read], the kernels' variances, and the noise's variance at a weight of 1."""
        scales, log_variances, log_noise = parameters.split([KERNELS * len(self.read), KERNELS, 1])
        return scales.view(KERNELS, -1), (LOG_RATE * log_variances).exp(), (LOG_RATE * log_noise).exp() + MIN_NOISE

    def gradient(self, parameters: Tensor, rows: Tensor) -> Tensor:
        """[parameters]: the gradient of minus twice the log marginal likelihood of these rows, with their share of the
        penalty. Each `by_` below is its derivative with respect to that quantity."""
        scales, variances, noise = self.unpack(parameters)
        inputs, linear = self.inputs[rows], (self.sample.design[rows] * self.linear_deviations).to(parameters)
        kernels = gaussian_kernels(inputs, inputs, scales, variances)
        noises = noise / self.weights[rows].to(parameters)
        factor, failed = torch.linalg.cholesky_ex(kernels.sum(0).addmm_(linear, linear.T) + torch.diag(noises))
        if failed:
            return torch.cat([0 * parameters[:-1], -parameters.new_ones(1)])
        inverse = torch.cholesky_inverse(factor).T  # It is symmetric, and so lies row by row as the kernels do.
        dual = inverse @ self.target[rows].to(parameters)
        by_covariance = inverse.addr(dual, dual, alpha=-1)
        by_exponents = kernels.mul_(by_covariance)
        sums = by_exponents.sum(2)
        by_scales = 2 * scales * ((inputs.T @ by_exponents * inputs.T).sum(2) - sums @ inputs.square())
        penalty = SPARSITY * scales / (scales.square() + 1e-3).sqrt() / (RELAXATION + scales.abs())
        by_scales += penalty * len(rows) / len(self.inputs)
        by_noise = (by_covariance.diagonal() @ noises) * (1 - MIN_NOISE / noise)
        return torch.cat([by_scales.flatten(), LOG_RATE * sums.sum(1), LOG_RATE * by_noise])

    def maximiser(self, rng: torch.Generator) -> Tensor:
        """[parameters]: the optimum, by Adam. The kernels start with random scales, so that they can come to differ."""
        inputs = self.inputs
        scales = (0.5 * normal((KERNELS * len(self.read),), rng, inputs)).exp() / sqrt(len(self.read))
        start = torch.cat([scales, inputs.new_full((KERNELS + 1,), -1.5 / LOG_RATE)])

        def gradient(parameters: Tensor, _: Tensor) -> Tensor:
            return self.gradient(parameters[0], permutation(len(inputs), rng, inputs.device)[:BATCH])[None]

        return last_average(start[None], gradient, SCHEDULE)[0]


def _expansion(likelihood: _MarginalLikelihood) -> Expansion:
    """The fitted process as a basis: its leading Nyström eigenfunctions, with the ridge that is its prior."""
    sample, inputs = likelihood.sample, likelihood.inputs
    rng = generator(*likelihood.seed)
    scales, variances, noise = likelihood.unpack(likelihood.maximiser(rng))
    points = _latin_hypercube(inputs, rng)
    covariance = gaussian_kernels(*(part.double() for part in (points, points, scales, variances))).sum(0)
    eigenvalues, vectors = torch.linalg.eigh(covariance)
    kept = eigenvalues >= (MIN_SIGNAL * POINTS * noise / likelihood.weights.sum()).minimum(eigenvalues[-1])
    projection = (vectors[:, kept] / eigenvalues[kept].sqrt()).float()
    basis = KernelFeatures(likelihood.read, scales.clone(), variances, points, projection)
    ridge = noise / torch.cat([likelihood.linear_deviations.square() + 1e-6, torch.ones_like(eigenvalues[kept])])
    zeros = torch.zeros_like(ridge[None])
    design = torch.cat([sample.design, basis(sample.features)], 1)
    solution = GlmProblem(design, sample.target, sample.loss, ridge, zeros).solve(sample.weights, zeros[None])
    return Expansion({basis: projection.shape[1]}, solution.coefficients[0], ridge, zeros)


def _latin_hypercube(inputs: Tensor, rng: torch.Generator) -> Tensor:
    """[POINTS, columns]: each column's quantiles in an order of its own, so that no point is a row of the table."""
    levels = (torch.arange(POINTS, device=inputs.device) + 0.5) / POINTS
    quantiles = inputs.quantile(levels.to(inputs), dim=0, interpolation="nearest")
    return quantiles.gather(0, uniform(quantiles.shape, rng, inputs).argsort(0))
