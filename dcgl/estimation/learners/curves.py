"""Adds a radial basis to the splines of a long table, for each feature along which they leave a curve.

A search on some of the rows misses fine detail, and whatever happens where the rows are few. More rows show both. The
residuals are binned, and the basis's spacing and prior maximise the marginal likelihood of the bins.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dcgl.estimation.learners.base import MAX_SAMPLE, LearningTask
from dcgl.estimation.learners.expansion import BasisFit
from dcgl.estimation.learners.term_search import MAX_ROWS
from dcgl.estimation.weighted import group_sums
from dcgl.nn.bases.basis import Basis
from dcgl.nn.bases.kernels import KernelFeatures, gaussian_kernels
from dcgl.nn.bases.network import squash
from dcgl.nn.bases.splines import Splines
from dcgl.nn.sorting import ascending

# These were set by judgement.
BINS = 256
MIN_EXCESS = 100.0
"""By how much the bins' chi-square must exceed its mean under chance, for a curve to be worth its time. In 100,000 rows
that is a squared error of 0.1% of the noise's variance."""
MAX_CURVES = 4
"""How many features may get a curve: those with the greatest excess."""
KERNEL_COUNTS = (12, 24, 48, 96)
"""The sizes of basis that are tried for each."""


def with_curves(task: LearningTask) -> BasisFit | None:
    """A further candidate: the splines with a curve in each of their features where they lack fit."""
    regression = task.regression
    is_training = (regression.weight > 0) & (regression.dataset.fold != 0)
    splines = next((candidate for candidate in reversed(task.candidates) if candidate.conditioner == "splines"), None)
    if not splines or is_training.count_nonzero() < 2 * MAX_SAMPLE:
        return None
    rows = ascending(regression.dataset.sample(is_training, MAX_ROWS))
    lacking = [bins for bins in _binned(splines, rows) if bins.excess > MIN_EXCESS]
    if not (worst := sorted(lacking, key=lambda bins: -bins.excess)[:MAX_CURVES]):
        return None
    curves = [max(map(bins.curve, KERNEL_COUNTS), key=lambda curve: curve.evidence) for bins in worst]
    bases: dict[Basis, int] = {curve.basis: len(curve.ridge) for curve in curves}
    wider = splines.expansions[0].with_bases(bases, torch.cat([curve.ridge for curve in curves]))
    solution = wider.problem(regression).subset(rows).solve(regression.weight[None, rows], wider.coefficients[None])
    return task.candidate("splines + curves", [replace(wider, coefficients=solution.coefficients[0])])


@dataclass(frozen=True)
class _Curve:
    """Gaussian kernels at even steps along one feature."""

    basis: KernelFeatures
    ridge: Tensor
    """[kernels]"""
    evidence: float
    """Twice the log Bayes factor against no curve."""


@dataclass(frozen=True)
class _Bins:
    """A fit's residuals, summed over even steps of a squashed feature. Tensors are [bins]."""

    feature: int
    centres: Tensor
    scores: Tensor
    """The sums of the rows' weighted residuals."""
    variances: Tensor
    """The empirical variances of those sums."""
    information: Tensor
    """The sums of the rows' Fisher information, times the dispersion."""
    dispersion: float

    @property
    def excess(self) -> float:
        """The chi-square of a lack-of-fit test, less its degrees of freedom."""
        return float((self.scores**2 / self.variances - 1).nansum())

    def curve(self, count: int) -> _Curve:
        """A basis of `count` kernels, with the prior variance of their coefficients chosen by empirical Bayes."""
        centres = self.centres
        points = torch.linspace(centres[0], centres[-1], count, device=centres.device)[:, None]
        scale = 1 / (points[1:2] - points[:1])
        design = gaussian_kernels(centres[:, None], points, scale, points.new_ones(1))[0].double()
        eigenvalues, vectors = torch.linalg.eigh(design.T * self.information @ design / self.dispersion)
        squares = (self.scores @ design @ vectors / self.dispersion) ** 2
        # The prior variances that are tried give the best-seen direction a signal-to-noise ratio of 0.1 to 10 million.
        priors = torch.logspace(-1, 7, 33).to(squares)[:, None] / eigenvalues[-1]
        evidence = (priors * squares / (1 + priors * eigenvalues) - (priors * eigenvalues).log1p()).sum(1)
        feature = torch.tensor([self.feature], device=centres.device)
        basis = KernelFeatures(feature, scale, points.new_ones(1), points, torch.eye(count, device=centres.device))
        return _Curve(basis, (self.dispersion / priors[evidence.argmax()]).repeat(count), float(evidence.max()))


def _binned(fit: BasisFit, rows: Tensor) -> list[_Bins]:
    """The residuals of these records along each feature that has a spline term."""
    regression = fit.regression
    raw = fit.raw[rows]
    weight, scores = regression.weight[rows], regression.scores(raw, rows)[:, 0]
    dispersion = regression.loss.dispersion(raw, regression.target[rows], weight)
    squares = scores**2 / regression.dataset.count[rows]
    row_information = weight * regression.loss.information(raw)[:, 0]
    binned = []
    (basis,) = fit.expansions[0].bases
    assert isinstance(basis, Splines)
    for feature in basis.features.unique().tolist():
        values = squash(regression.features[:, feature][rows])
        low, high = values.aminmax()
        step = (high - low) / BINS
        place = ((values - low) / step).long().clamp_(0, BINS - 1)
        centres = low + step * (torch.arange(BINS, device=rows.device) + 0.5)
        sums, variances, information = (group_sums(part, place, BINS) for part in (scores, squares, row_information))
        binned.append(_Bins(feature, centres, sums, variances, information, dispersion))
    return binned
