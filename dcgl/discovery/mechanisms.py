"""Fits one node's mechanism, with only the parts that pay their way: curves, interactions, uneven and odd noise."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from scipy.linalg.lapack import dpotrf, dtrtrs
from scipy.ndimage import gaussian_filter1d
from scipy.optimize import minimize

from dcgl.arrays import Floats, Indices
from dcgl.discovery.columns import Column
from dcgl.discovery.moments import CURVE_COST
from dcgl.discovery.scores import bdeu, cells_of, log_shares, tabulated

MOST_INTERACTING = 5
BINS = 512
RIDGE = 3e-5
LEAST_NOISE = 1e-4

Rows = Indices | slice


@dataclass(frozen=True)
class Fitted:
    loglik: Floats
    """Of each row."""
    penalty: float
    noise: Floats | None = None
    """Each row's standardised residual."""

    def score(self, weight: Floats) -> float:
        return float(weight @ self.loglik) - self.penalty


def straight(target: Floats, parents: Sequence[Column], rows: Rows, weight: Floats) -> Fitted:
    """A straight line with Normal noise."""
    mean = _Selection(_lines(parents, rows, weight), [], target[:, None], weight, _price(weight))
    return _normal(target - mean.fitted[:, 0], weight, mean.penalty)


def continuous(target: Floats, parents: Sequence[Column], rows: Rows, weight: Floats, uneven: bool = True) -> Fitted:
    """A flexible mean and, if the noise may be `uneven`, a flexible scale, around noise of any shape."""
    lines, extras, price = _lines(parents, rows, weight), _curves(parents, rows), _price(weight)
    spreads = [part for each in parents for part in _parts(each.bounded[rows], each.discrete, (1, 2))] if uneven else []
    mean = _Selection(lines, extras + _products(parents, rows, 0), target[:, None], weight, price)
    if len(parents) > 1:
        # Functions of the fitted sum stand for a link, and for noise that grows with the mean.
        index = _waves(mean.fitted[:, 0])
        extras, spreads = [index[:, :3], index[:, 3:], *extras], [index[:, :2], *spreads] if uneven else []
        extras += _products(parents, rows, 3)
    residuals = target - mean.fitted[:, 0]
    scale, cost = _scale(residuals, spreads, weight, price)
    noise = _standard(residuals / scale, weight)
    heavy = np.average(noise**4, weights=weight) > 5
    if len(parents) > 1 or cost or heavy:
        typical = max(float(np.median(np.abs(noise))) / 0.74, LEAST_NOISE)
        trust = weight / scale**2 / (1 + heavy * (noise / typical) ** 2 / 4)
        mean = _Selection(lines, extras, target[:, None], trust * (weight.sum() / trust.sum()), price)
        residuals = target - mean.fitted[:, 0]
        scale, cost = _scale(residuals, spreads, weight, price)
    normal = _normal(residuals / scale, weight, mean.penalty + cost)
    free = Fitted(_kernel_loglik(residuals / scale, weight), normal.penalty + CURVE_COST, normal.noise)
    best = max(normal, free, key=lambda each: each.score(weight))
    return Fitted(best.loglik - np.log(scale), best.penalty, best.noise)


def discrete(codes: Indices, parents: Sequence[Column], rows: Rows, weight: Floats) -> Fitted:
    """A table of counts or a logistic regression, whichever scores better."""
    fits, levels = [], int(codes.max()) + 1
    if all(each.discrete for each in parents) or levels == 1:
        cells, size = cells_of([each for each in parents if each.discrete], len(parents[0].values) if parents else 0)
        cells = cells[rows] if parents else np.zeros_like(codes)
        counts = tabulated(codes, cells, weight)
        loglik = log_shares(counts)[cells, codes]
        fits.append(Fitted(loglik, float(weight @ loglik) - bdeu(counts, size, levels)))
        if len(parents) < 4 or levels == 1:
            return fits[0]
    return max([*fits, _logistic(codes, parents, rows, weight)], key=lambda each: each.score(weight))


def _logistic(codes: Indices, parents: Sequence[Column], rows: Rows, weight: Floats) -> Fitted:
    chosen = (codes[:, None] == np.arange(codes.max() + 1)).astype(float)
    shares, price = (weight @ chosen + 0.5) / weight.sum(), _price(weight)
    lines = _lines(parents, rows, weight)

    def fit(design: Floats, penalty: float) -> tuple[Fitted, Floats]:
        root = np.linalg.cholesky((design.T * weight) @ design + np.eye(design.shape[1]))
        features, step = np.linalg.solve(root, design.T), 1 / np.sqrt(shares[:, None])

        def logs(slopes: Floats) -> Floats:
            logits = (step * slopes.reshape(len(shares), -1)) @ features + np.log(shares[:, None])
            logits -= logits.max(0)
            return logits - np.log(np.exp(logits).sum(0))

        def loss(slopes: Floats) -> tuple[float, Floats]:
            found = logs(slopes)
            gradient = step * (((np.exp(found) - chosen.T) * weight) @ features.T)
            return float(-weight @ found[codes, np.arange(len(codes))]), gradient.ravel()

        options = {"maxiter": 40, "gtol": 0.02}
        found = logs(
            minimize(loss, np.zeros(len(shares) * len(features)), jac=True, method="L-BFGS-B", options=options).x
        )
        return Fitted(found[codes, np.arange(len(codes))], penalty), np.exp(found).T

    levels = len(shares) - 1
    # The intercepts cost what the table without parents does.
    plain, fitted = fit(lines, discrete(codes, [], rows, weight).penalty + price * (lines.shape[1] - 1) * levels)
    # What is left over points to the further features that are worth a second fit.
    variance = (fitted * (1 - fitted)).mean(1) + 1e-3
    left = (chosen - fitted)[:, 1:] / variance[:, None]
    richer = _Selection(
        lines, _curves(parents, rows) + _products(parents, rows, 1), left, weight * variance / variance.mean(), price
    )
    if richer.design.shape[1] == lines.shape[1]:
        return plain
    penalty = plain.penalty + richer.penalty - price * (lines.shape[1] - 1) * levels
    return max(plain, fit(richer.design, penalty)[0], key=lambda each: each.score(weight))


class _Selection:
    """Least squares on the base, whose first feature is constant, and on the extra groups that BIC lets in."""

    def __init__(self, base: Floats, extras: Sequence[Floats], target: Floats, weight: Floats, price: float) -> None:
        size, rows = target.shape[1], weight.sum()
        # Single precision is enough to choose by, once the base is taken out of the target.
        rest = target - _fitted(base, target, weight)
        rooted = np.concatenate([each.T for each in (base, *extras, rest / (rest.std() + 1e-12))], dtype=np.float32)
        rooted *= np.sqrt(weight / rows).astype(np.float32)
        gram = (rooted @ rooted.T).astype(float)
        gram += np.diag(RIDGE * gram.diagonal() + 1e-10)
        widths = np.array([each.shape[1] for each in extras], dtype=np.intp)
        starts, costs = base.shape[1] + widths.cumsum() - widths, price * size * widths + CURVE_COST
        kept, self.penalty = [base], price * size * (base.shape[1] - 1)
        left, untried = _swept(gram, slice(base.shape[1])), np.ones(len(extras), dtype=bool)
        while untried.any():
            # The features' own gains add up to about their group's, which picks the one to try.
            variances = left.diagonal().clip(1e-10)
            shares = (left[:-size, -size:] ** 2 / variances[-size:]).sum(1) / variances[:-size]
            hopes = np.where(untried, rows / 2 * np.add.reduceat(shares, starts) - 0.7 * costs, 0)
            if hopes[best := int(hopes.argmax())] <= 0:
                break
            group, untried[best] = slice(starts[best], starts[best] + widths[best]), False
            after = _swept(left, group)
            before, now = (np.linalg.slogdet(each[-size:, -size:])[1] for each in (left, after))
            if rows / 2 * (before - now) > costs[best] and self.penalty / price / size + widths[best] < rows / 4:
                left, self.penalty = after, self.penalty + costs[best]
                kept.append(extras[best])
        self.design = np.vstack([each.T for each in kept]).T
        self.fitted = _fitted(self.design, target, weight) if len(kept) > 1 else target - rest


def _fitted(design: Floats, target: Floats, weight: Floats) -> Floats:
    weighted = design.T * (weight / weight.sum())
    return design @ np.linalg.solve(weighted @ design + 1e-9 * np.eye(len(weighted)), weighted @ target)


def _swept(gram: Floats, group: slice) -> Floats:
    """The covariances that are left once a group of features is accounted for."""
    known = dtrtrs(dpotrf(gram[group, group], lower=1)[0], gram[group], lower=1)[0]
    return gram - known.T @ known


def _price(weight: Floats) -> float:
    return float(np.log(max(weight.sum(), 8))) / 2


def _lines(parents: Sequence[Column], rows: Rows, weight: Floats) -> Floats:
    lines = [each.features[rows, : None if each.discrete else 1] for each in parents]
    return np.hstack([np.ones((len(weight), 1)), *lines])


def _parts(features: Floats, whole: bool, cuts: Sequence[int]) -> list[Floats]:
    return [each for each in np.split(features, [] if whole else cuts, axis=1) if each.size]


def _curves(parents: Sequence[Column], rows: Rows) -> list[Floats]:
    curved = [each.features[rows, 1:] for each in parents if not each.discrete]
    return [part for each in curved for part in _parts(each, False, (1, 2, 4, 7))]


def _products(parents: Sequence[Column], rows: Rows, degrees: int) -> list[Floats]:
    """For each pair of parents their product, and then those of their curves, a group to each degree."""
    extras, bounded = [], {id(each): each.bounded.T[:, rows].astype(np.float32) for each in parents if degrees}
    for a, b in combinations(parents if len(parents) <= 2 * MOST_INTERACTING else (), 2):
        extras.append(a.features[rows, :1] * b.features[rows, :1])
        if degrees and len(parents) <= MOST_INTERACTING:
            left, right = bounded[id(a)], bounded[id(b)]
            for degree in range(1, degrees + 1):
                terms = [
                    left[i] * right[degree - i] for i in range(min(degree + 1, len(left))) if degree - i < len(right)
                ]
                extras += [np.array(terms).T] if terms else []
    return extras


def _waves(values: Floats) -> Floats:
    angle = np.arctan((values - values.mean()) / (1.5 * values.std() + 1e-12)) + np.pi / 2
    return np.polynomial.chebyshev.chebvander(np.cos(angle), 6)[:, 1:]


def _standard(values: Floats, weight: Floats) -> Floats:
    return values / (np.sqrt(np.average(values**2, weights=weight)) + LEAST_NOISE)


def _scale(residuals: Floats, groups: Sequence[Floats], weight: Floats, price: float) -> tuple[Floats, float]:
    """The noise's scale in each row, up to a factor, and its penalty."""
    sizes, ones = np.abs(residuals) + LEAST_NOISE, np.ones((len(weight), 1))
    found = _Selection(ones, groups, np.log(sizes + 0.3 * np.median(sizes))[:, None], weight, price)
    if not found.penalty:
        return ones[:, 0], 0.0
    design, logs = found.design, found.fitted[:, 0]
    inverse = np.linalg.inv((design.T * weight) @ design + 1e-6 * np.eye(design.shape[1]))
    for _ in range(4):
        logs = logs + design @ (inverse @ (design.T @ (weight * ((sizes * np.exp(-logs)).clip(max=6) - 1))))
    return np.exp((logs - np.median(logs)).clip(-3, 5)), found.penalty


def _normal(residuals: Floats, weight: Floats, penalty: float) -> Fitted:
    deviation = np.sqrt(np.average(residuals**2, weights=weight)) + LEAST_NOISE
    noise = residuals / deviation
    return Fitted(-(noise**2 + np.log(2 * np.pi)) / 2 - np.log(deviation), penalty, noise)


def _kernel_loglik(residuals: Floats, weight: Floats) -> Floats:
    """Each row's log density among the other rows, by kernels that widen in the tails."""
    centred = residuals - np.median(residuals)
    unit = 2 * float(np.abs(centred).mean()) + LEAST_NOISE
    drawn, total = np.arcsinh(centred / unit), weight.sum()
    step = (np.ptp(drawn) + 1) / (BINS - 2)
    places = (drawn - drawn.min() + 0.5) / step
    below, past = places.astype(np.intp), places % 1
    counts = np.bincount(below, weight * (1 - past), BINS) + np.bincount(below + 1, weight * past, BINS)
    options = []
    for width in np.array([1.2, 0.5]) * drawn.std() * total**-0.2:
        bins = max(width / step, 1.5)
        smooth = gaussian_filter1d(counts, bins, mode="constant")
        others = smooth[below] * (1 - past) + smooth[below + 1] * past - weight / (bins * np.sqrt(2 * np.pi))
        options.append(np.log((others.clip(0) / step + 0.5 * np.exp(-np.abs(drawn))) / total))
    return max(options, key=lambda each: float(weight @ each)) - np.log(np.hypot(unit, centred))
