"""Functional ANOVA (Wahba 1990) by ridge regression: a curve in every number, and products of all the main features.

MARS keeps only the terms that stand out one by one. Many weak bends or interactions together can confound as much as a
few strong ones, and only a shared prior finds them. `auto` looks for them by an omnibus score test.
"""

from dataclasses import dataclass
from math import sqrt

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from dcgl.estimation.learners.base import MAX_SAMPLE, LearnerResult, LearningTask, SingleTaskLearner
from dcgl.estimation.learners.empirical_bayes import RidgeFit, TrainingSample, times
from dcgl.estimation.learners.expansion import Expansion
from dcgl.estimation.learners.mars import mars_basis
from dcgl.estimation.learners.racing import race
from dcgl.estimation.learners.regression import is_coarse
from dcgl.estimation.weighted import whitening
from dcgl.nn.bases.anova import AnovaBasis, curves
from dcgl.nn.bases.basis import Basis
from dcgl.nn.bases.network import squash
from dcgl.nn.bases.splines import Splines

# These were set by judgement.
MAX_CURVED, MAX_CROSSED = 64, 24
"""How many features may have a curve, and how many may be multiplied. They bound the time."""
MIN_FEATURES = 4
"""With fewer, MARS can weigh every term on its own."""
EVIDENCE = 3.0
"""The z statistic from which `auto` fits the curves, or the products."""
FEW_TERMS = 4
"""How many of the strongest terms the test of the linear fit leaves out, since MARS finds so few on its own."""
CLEAR_CHI_SQUARE = 16.0
"""A term with a greater statistic stands out. It counts for no more in the omnibus test, and a term of MARS needs so
much to be kept beside the ridge fit."""
WHITENING_RIDGE = 0.1
"""It keeps nearly collinear features from being blown up before their products are tested."""
PRIOR_UPDATES = 6
"""How many times empirical Bayes updates the ridges in one fit."""


@dataclass(frozen=True)
class _Job:
    """What one of the sample's fits needs."""

    sample: TrainingSample
    basis: AnovaBasis
    splines: Splines | None
    """What MARS has found, if anything."""


class Anova(SingleTaskLearner):
    """The learner of `conditioner = anova`."""

    is_multiclass = False

    def is_promising(self, task: LearningTask) -> bool:
        return task.is_flexible_mean and task.regression.feature_count >= MIN_FEATURES

    def fit_task(self, task: LearningTask) -> LearnerResult:
        curved, crossed = _features(task)
        if task.is_automatic:
            curved, crossed = _screened(task, curved, crossed)
        basis = AnovaBasis(curved, crossed)

        def job(task: LearningTask, fit: int) -> _Job:
            return _Job(task.sample.only(fit), basis, mars_basis(task, fit))

        return race(self.name, task, job, _expansion) if any(basis.block_sizes) else None


def _features(task: LearningTask) -> tuple[Tensor, Tensor]:
    """The features that may have curves, and those that may be multiplied, in the order of their slopes.

    A number with a second feature, the normal score of its rank or its logarithm, is read by that one alone.
    """
    regression = task.regression
    numbers: list[int] = []
    others: list[int] = []
    for encoding, span in zip(regression.encodings, regression.spans, strict=True):
        if is_coarse(encoding) or encoding.nominal:
            others += [] if encoding.is_indexed else span
        elif span[-1] not in task.labels:
            numbers.append(span[-1])
    slopes = task.shrunk.coefficients[:, 1:].mean(0).abs().tolist()
    curved, crossed = (sorted(features, key=lambda f: -slopes[f]) for features in (numbers, numbers + others))
    return task.validation.new_tensor(curved[:MAX_CURVED]), task.validation.new_tensor(crossed[:MAX_CROSSED])


def _screened(task: LearningTask, curved: Tensor, crossed: Tensor) -> tuple[Tensor, Tensor]:
    """The two sets of features, each emptied unless an omnibus score test of its columns is significant.

    The held-out residuals of the best candidate show what MARS has missed. Those of the linear fit, which is the first
    candidate, also show what MARS has found one term at a time, and so with more noise than a shared prior leaves.
    """
    regression, thinned = task.regression, slice(None, None, 1 + len(task.validation) // MAX_SAMPLE)
    rows = task.validation[thinned]
    features = regression.features_of(rows)
    columns, factors = torch.stack(curves(features.T[curved])), squash(features[:, crossed])
    columns -= columns.mean(2, keepdim=True)
    factors -= factors.mean(0)
    # Whitening makes the statistics independent. The symmetric kind keeps one product from showing as many.
    whiten = whitening((factors.T @ factors).double() / len(rows), WHITENING_RIDGE).float()
    factors = factors @ (whiten @ normalize(whiten, dim=0).T)
    pairs = tuple(torch.triu_indices(factors.shape[1], factors.shape[1], 1, device=rows.device))
    has_curves = has_products = False
    for fit, skipped in ((task.leader, 0), (task.candidates[0], FEW_TERMS)):
        scores = regression.scores(fit.validation_raw[thinned], rows)[:, 0].float()
        squares = scores**2 / regression.dataset.count[rows].float()
        by_shape = (columns @ scores) ** 2 / (columns.square() @ squares)
        by_pair = (factors.T * scores @ factors) ** 2 / (factors.T.square() * squares @ factors.square())
        has_curves |= any(_omnibus_z(statistics, skipped) > EVIDENCE for statistics in by_shape)
        has_products |= _omnibus_z(by_pair[pairs], skipped) > EVIDENCE
    return curved if has_curves else curved[:0], crossed if has_products else crossed[:0]


def _omnibus_z(statistics: Tensor, skipped: int) -> float:
    """By how many standard errors some chi-squares exceed what chance gives, without the `skipped` greatest."""
    statistics = statistics.nan_to_num(1).sort(descending=True).values[skipped:].clamp(max=CLEAR_CHI_SQUARE)
    return float((statistics - 1).sum()) / sqrt(2 * max(1, len(statistics)))


def _expansion(job: _Job) -> Expansion:
    """The ridge fit, made again with those terms of MARS that clearly explain what it leaves."""
    sample, basis = job.sample, job.basis
    blocks = torch.repeat_interleave(sample.groups.new_tensor(basis.block_sizes))
    groups = torch.cat([sample.groups, sample.groups.max() + 1 + blocks])
    design = torch.cat([sample.design, basis(sample.features)], 1)
    bases: dict[Basis, int] = {basis: len(blocks)}
    solution = sample.regress(design, groups, rounds=PRIOR_UPDATES)
    if splines := job.splines:
        terms = splines.terms[_is_needed(splines, sample, times(design, solution.coefficients))]
        if count := len(terms):
            needed = Splines(splines.features, splines.shapes, terms)
            bases[needed] = count
            groups = pad(groups, (0, count), value=int(groups.max()) + 1)
            design = torch.cat([design, needed(sample.features)], 1)
            start = RidgeFit(pad(solution.coefficients, (0, count)), pad(solution.ridge, (0, count), value=0.1))
            solution = sample.regress(design, groups, start, PRIOR_UPDATES)
    return Expansion(bases, solution.coefficients, solution.ridge[0], torch.zeros_like(solution.coefficients))


def _is_needed(splines: Splines, sample: TrainingSample, raw: Tensor) -> Tensor:
    """[terms]: whether each passes Wald's test, in a regression of the residuals on the features and all the terms."""
    (weights,), (residuals,) = sample.working(raw)
    design = torch.cat([sample.design, splines(sample.features)], 1)
    covariance = torch.linalg.pinv(design.T * weights @ design, hermitian=True)
    slopes = covariance @ (weights * residuals @ design)
    dispersion = sample.dispersion((weights @ residuals**2)[None], 0)
    return (slopes**2 > CLEAR_CHI_SQUARE * dispersion * covariance.diagonal())[sample.design.shape[1] :]
