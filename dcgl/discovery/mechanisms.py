"""Fits one node given its parents, with the terms that BIC selects: nonlinear effects, interactions, a varying scale
and a free noise density. The thresholds are local heuristics, which keep a fit quick enough to run inside a search."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from math import prod

import numpy as np
from scipy.linalg.lapack import dpotrf, dtrtrs
from scipy.ndimage import gaussian_filter1d
from scipy.optimize import minimize

from dcgl.arrays import Floats, Indices
from dcgl.discovery.columns import EncodedColumn
from dcgl.discovery.gaussian import NONLINEAR_COST
from dcgl.discovery.scores import bdeu, bic_penalty, log_shares, tabulated
from dcgl.stats.cells import cells_of

MAX_INTERACTING = 5
"""With more parents, only plain products are tried as interactions; with over twice as many, none."""
BINS = 512
"""How many bins the kernel density estimate has."""
RIDGE = 3e-5
MIN_NOISE = 1e-4

Rows = Indices | slice


@dataclass(frozen=True)
class MechanismFit:
    loglik: Floats
    """[rows]: the log-likelihood of each."""
    penalty: float
    noise: Floats | None = None
    """Each row's standardised residual."""

    def score(self, weight: Floats) -> float:
        """The penalised log-likelihood under these weights of the rows."""
        return float(weight @ self.loglik) - self.penalty


def linear_gaussian(target: Floats, parents: Sequence[EncodedColumn], rows: Rows, weight: Floats) -> MechanismFit:
    """A linear regression with Normal noise."""
    design = _linear_terms(parents, rows, weight)
    mean = _ForwardSelection(design, [], target[:, None], weight, bic_penalty(weight.sum()))
    return _normal(target - mean.fitted[:, 0], weight, mean.penalty)


def continuous(
    target: Floats, parents: Sequence[EncodedColumn], rows: Rows, weight: Floats, heteroscedastic: bool = True
) -> MechanismFit:
    """A location-scale model, with a constant scale unless `heteroscedastic`, and a Normal or a kernel noise density.

    The mean is fitted again by weighted least squares once the scale is known, with Student's weights for heavy tails.
    """
    linear = _linear_terms(parents, rows, weight)
    extras = _nonlinear_terms(parents, rows)
    price = bic_penalty(weight.sum())
    scaling = parents if heteroscedastic else ()
    scale_terms = [part for parent in scaling for part in _parts(parent.bounded[rows], parent.discrete, (1, 2))]
    mean = _ForwardSelection(linear, extras + _interactions(parents, rows, 0), target[:, None], weight, price)
    if len(parents) > 1:
        # Functions of the fitted sum stand for a link, and for noise that grows with the mean.
        index = _chebyshev(mean.fitted[:, 0])
        extras = [index[:, :3], index[:, 3:], *extras]
        scale_terms = [index[:, :2], *scale_terms] if heteroscedastic else []
        extras += _interactions(parents, rows, 3)
    residuals = target - mean.fitted[:, 0]
    scale, cost = _scale(residuals, scale_terms, weight, price)
    noise = residuals / scale / _deviation(residuals / scale, weight)
    heavy_tailed = np.average(noise**4, weights=weight) > 5
    if len(parents) > 1 or cost or heavy_tailed:
        robust_scale = max(float(np.median(np.abs(noise))) / 0.74, MIN_NOISE)
        precision = weight / scale**2 / (1 + heavy_tailed * (noise / robust_scale) ** 2 / 4)
        mean = _ForwardSelection(linear, extras, target[:, None], precision * (weight.sum() / precision.sum()), price)
        residuals = target - mean.fitted[:, 0]
        scale, cost = _scale(residuals, scale_terms, weight, price)
    normal = _normal(residuals / scale, weight, mean.penalty + cost)
    kernel = MechanismFit(_kernel_loglik(residuals / scale, weight), normal.penalty + NONLINEAR_COST, normal.noise)
    best = max(normal, kernel, key=lambda fit: fit.score(weight))
    return MechanismFit(best.loglik - np.log(scale), best.penalty, best.noise)


def discrete(codes: Indices, parents: Sequence[EncodedColumn], rows: Rows, weight: Floats) -> MechanismFit:
    """The better of a conditional probability table under BDeu, and a multinomial logistic regression under BIC."""
    fits, levels = [], int(codes.max()) + 1
    if all(parent.discrete for parent in parents) or levels == 1:
        nominal = [parent for parent in parents if parent.discrete]
        cells = cells_of((parent.codes[rows] for parent in nominal), len(codes))
        size = prod(float(parent.levels) for parent in nominal)
        counts = tabulated(codes, cells, weight)
        loglik = log_shares(counts)[cells, codes]
        fits.append(MechanismFit(loglik, float(weight @ loglik) - bdeu(counts, size, levels)))
        if len(parents) < 4 or levels == 1:
            return fits[0]
    return max([*fits, _logistic(codes, parents, rows, weight)], key=lambda fit: fit.score(weight))


def _logistic(codes: Indices, parents: Sequence[EncodedColumn], rows: Rows, weight: Floats) -> MechanismFit:
    """Multinomial logistic regression. Further terms are selected on its working residuals, as in a score test."""
    one_hot = (codes[:, None] == np.arange(codes.max() + 1)).astype(float)
    shares = (weight @ one_hot + 0.5) / weight.sum()
    price = bic_penalty(weight.sum())
    linear = _linear_terms(parents, rows, weight)

    def fit(design: Floats, penalty: float) -> tuple[MechanismFit, Floats]:
        root = np.linalg.cholesky((design.T * weight) @ design + np.eye(design.shape[1]))
        features = np.linalg.solve(root, design.T)
        step = 1 / np.sqrt(shares[:, None])

        def log_softmax(coefficients: Floats) -> Floats:
            logits = (step * coefficients.reshape(len(shares), -1)) @ features + np.log(shares[:, None])
            logits -= logits.max(0)
            return logits - np.log(np.exp(logits).sum(0))

        def loss(coefficients: Floats) -> tuple[float, Floats]:
            log_chances = log_softmax(coefficients)
            gradient = step * (((np.exp(log_chances) - one_hot.T) * weight) @ features.T)
            return float(-weight @ log_chances[codes, np.arange(len(codes))]), gradient.ravel()

        options = {"maxiter": 40, "gtol": 0.02}
        optimum = minimize(loss, np.zeros(len(shares) * len(features)), jac=True, method="L-BFGS-B", options=options)
        log_chances = log_softmax(optimum.x)
        return MechanismFit(log_chances[codes, np.arange(len(codes))], penalty), np.exp(log_chances).T

    levels = len(shares) - 1
    # The intercepts cost what the table without parents does.
    plain, fitted = fit(linear, discrete(codes, [], rows, weight).penalty + price * (linear.shape[1] - 1) * levels)
    # What is left over points to the further features that are worth a second fit.
    variance = (fitted * (1 - fitted)).mean(1) + 1e-3
    working = (one_hot - fitted)[:, 1:] / variance[:, None]
    extras = _nonlinear_terms(parents, rows) + _interactions(parents, rows, 1)
    richer = _ForwardSelection(linear, extras, working, weight * variance / variance.mean(), price)
    if richer.design.shape[1] == linear.shape[1]:
        return plain
    penalty = plain.penalty + richer.penalty - price * (linear.shape[1] - 1) * levels
    return max(plain, fit(richer.design, penalty)[0], key=lambda candidate: candidate.score(weight))


class _ForwardSelection:
    """Forward selection of groups of features by BIC, in weighted least squares. The first of `base` is a constant."""

    def __init__(self, base: Floats, extras: Sequence[Floats], target: Floats, weight: Floats, price: float) -> None:
        size, rows = target.shape[1], weight.sum()
        # Single precision is enough to choose by, once the base is taken out of the target.
        residuals = target - _least_squares(base, target, weight)
        blocks = base, *extras, residuals / (residuals.std() + 1e-12)
        weighted = np.concatenate([block.T for block in blocks], dtype=np.float32)
        weighted *= np.sqrt(weight / rows).astype(np.float32)
        gram = (weighted @ weighted.T).astype(float)
        gram += np.diag(RIDGE * gram.diagonal() + 1e-10)
        widths = np.array([group.shape[1] for group in extras], dtype=np.intp)
        starts, costs = base.shape[1] + widths.cumsum() - widths, price * size * widths + NONLINEAR_COST
        kept, self.penalty = [base], price * size * (base.shape[1] - 1)
        partial = _swept(gram, slice(base.shape[1]))
        untried = np.ones(len(extras), dtype=bool)
        while untried.any():
            # The features' own gains add up to about their group's, which picks the one to try.
            variances = partial.diagonal().clip(1e-10)
            shares = (partial[:-size, -size:] ** 2 / variances[-size:]).sum(1) / variances[:-size]
            promise = np.where(untried, rows / 2 * np.add.reduceat(shares, starts) - 0.7 * costs, 0)
            if promise[best := int(promise.argmax())] <= 0:
                break
            group, untried[best] = slice(starts[best], starts[best] + widths[best]), False
            after = _swept(partial, group)
            before, now = (np.linalg.slogdet(matrix[-size:, -size:])[1] for matrix in (partial, after))
            if rows / 2 * (before - now) > costs[best] and self.penalty / price / size + widths[best] < rows / 4:
                partial, self.penalty = after, self.penalty + costs[best]
                kept.append(extras[best])
        self.design = np.vstack([block.T for block in kept]).T
        self.fitted = _least_squares(self.design, target, weight) if len(kept) > 1 else target - residuals


def _least_squares(design: Floats, target: Floats, weight: Floats) -> Floats:
    weighted = design.T * (weight / weight.sum())
    return design @ np.linalg.solve(weighted @ design + 1e-9 * np.eye(len(weighted)), weighted @ target)


def _swept(gram: Floats, group: slice) -> Floats:
    """The partial covariances given a group of features: the Schur complement."""
    known = dtrtrs(dpotrf(gram[group, group], lower=1)[0], gram[group], lower=1)[0]
    return gram - known.T @ known


def _linear_terms(parents: Sequence[EncodedColumn], rows: Rows, weight: Floats) -> Floats:
    """The design of a linear model: a constant, and each parent's value or dummies."""
    return np.hstack([np.ones((len(weight), 1)), *(parent.linear[rows] for parent in parents)])


def _parts(features: Floats, whole: bool, cuts: Sequence[int]) -> list[Floats]:
    return [part for part in np.split(features, [] if whole else cuts, axis=1) if part.size]


def _nonlinear_terms(parents: Sequence[EncodedColumn], rows: Rows) -> list[Floats]:
    blocks = [parent.features[rows, 1:] for parent in parents if not parent.discrete]
    return [part for block in blocks for part in _parts(block, False, (1, 2, 4, 7))]


def _interactions(parents: Sequence[EncodedColumn], rows: Rows, degrees: int) -> list[Floats]:
    """For each pair of parents their product, and then the products of their bases, in a group for each degree."""
    extras = []
    bounded = {id(parent): parent.bounded.T[:, rows].astype(np.float32) for parent in parents if degrees}
    for a, b in combinations(parents if len(parents) <= 2 * MAX_INTERACTING else (), 2):
        extras.append(a.features[rows, :1] * b.features[rows, :1])
        if degrees and len(parents) <= MAX_INTERACTING:
            left, right = bounded[id(a)], bounded[id(b)]
            for degree in range(1, degrees + 1):
                terms = [term * right[degree - i] for i, term in enumerate(left) if 0 <= degree - i < len(right)]
                extras += [np.array(terms).T] if terms else []
    return extras


def _chebyshev(values: Floats) -> Floats:
    """Chebyshev polynomials of the values, once they are squashed into (-1, 1)."""
    angle = np.arctan((values - values.mean()) / (1.5 * values.std() + 1e-12)) + np.pi / 2
    return np.polynomial.chebyshev.chebvander(np.cos(angle), 6)[:, 1:]


def _scale(residuals: Floats, groups: Sequence[Floats], weight: Floats, price: float) -> tuple[Floats, float]:
    """The noise's scale in each row, up to a factor, and its penalty: a Gamma regression of the absolute residuals with
    a log link, by a few steps of Fisher scoring."""
    sizes = np.abs(residuals) + MIN_NOISE
    ones = np.ones((len(weight), 1))
    selection = _ForwardSelection(ones, groups, np.log(sizes + 0.3 * np.median(sizes))[:, None], weight, price)
    if not selection.penalty:
        return ones[:, 0], 0.0
    design, logs = selection.design, selection.fitted[:, 0]
    inverse = np.linalg.inv((design.T * weight) @ design + 1e-6 * np.eye(design.shape[1]))
    for _ in range(4):
        logs = logs + design @ (inverse @ (design.T @ (weight * ((sizes * np.exp(-logs)).clip(max=6) - 1))))
    return np.exp((logs - np.median(logs)).clip(-3, 5)), selection.penalty


def _deviation(residuals: Floats, weight: Floats) -> float:
    return float(np.sqrt(np.average(residuals**2, weights=weight))) + MIN_NOISE


def _normal(residuals: Floats, weight: Floats, penalty: float) -> MechanismFit:
    deviation = _deviation(residuals, weight)
    noise = residuals / deviation
    return MechanismFit(-(noise**2 + np.log(2 * np.pi)) / 2 - np.log(deviation), penalty, noise)


def _kernel_loglik(residuals: Floats, weight: Floats) -> Floats:
    """Each row's leave-one-out log density, by a binned kernel estimate on an asinh scale, for heavy tails."""
    centred = residuals - np.median(residuals)
    unit = 2 * float(np.abs(centred).mean()) + MIN_NOISE
    squashed, total = np.arcsinh(centred / unit), weight.sum()
    step = (np.ptp(squashed) + 1) / (BINS - 2)
    places = (squashed - squashed.min() + 0.5) / step
    below, past = places.astype(np.intp), places % 1
    counts = np.bincount(below, weight * (1 - past), BINS) + np.bincount(below + 1, weight * past, BINS)
    logliks = []
    for width in np.array([1.2, 0.5]) * squashed.std() * total**-0.2:
        bins = max(width / step, 1.5)
        smooth = gaussian_filter1d(counts, bins, mode="constant")
        others = smooth[below] * (1 - past) + smooth[below + 1] * past - weight / (bins * np.sqrt(2 * np.pi))
        logliks.append(np.log((others.clip(0) / step + 0.5 * np.exp(-np.abs(squashed))) / total))
    return max(logliks, key=lambda loglik: float(weight @ loglik)) - np.log(np.hypot(unit, centred))
