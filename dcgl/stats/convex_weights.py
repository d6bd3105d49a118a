"""Ridge regression with an intercept, and coefficients that are not negative and add up to 1."""

from math import ceil, log, sqrt

import numpy as np

from dcgl.arrays import Floats

MAX_ACTIVE_SET = 150
"""The active-set method takes a step for each weight, so with more it is slower than Newton's."""
_MAX_STEPS = 200
_STAGE = 3
"""The factor between the roots of successive ridges. Set by timing."""


def convex_weights(columns: Floats, target: Floats, ridge: float) -> Floats:
    """The weights on the simplex that minimise |constant + columns @ weights - target|² + ridge |weights|².

    The loss is homogeneous in the weights, so they are those of non-negative least squares with a sum near 1, rescaled.
    """
    from scipy.optimize import nnls

    gaps = columns - target[:, None]
    gaps = gaps - gaps.mean(0)
    if ridge and gaps.shape[1] > max(MAX_ACTIVE_SET, len(gaps)):
        return _by_duality(gaps / sqrt(ridge))
    stacked = np.vstack([np.linalg.qr(gaps, "r"), *([sqrt(ridge) * np.eye(gaps.shape[1])] if ridge else [])])
    stacked = np.vstack([stacked / (np.abs(stacked).max() or 1.0), np.ones(gaps.shape[1])])
    weights = nnls(stacked, np.r_[np.zeros(len(stacked) - 1), 1], maxiter=30 * gaps.shape[1])[0]
    return weights / weights.sum()


def _by_duality(gaps: Floats) -> Floats:
    """The convex weights that minimise |gaps @ weights|² + |weights|², where `gaps` is [rows, weights].

    The dual problem has a variable for each row alone. Under a slight ridge Newton's method crawls from a cold start,
    so it follows a path of ever smaller ridges.
    """
    stages = max(1, ceil(log(max(1.0, float(np.linalg.norm(gaps, axis=0).max())), _STAGE)))
    residuals = np.zeros(len(gaps))
    for stage in reversed(range(stages)):
        residuals, weights = _newton(gaps / _STAGE**stage, residuals / _STAGE)
    return weights


def _newton(gaps: Floats, residuals: Floats) -> tuple[Floats, Floats]:
    """The dual's optimum and its weights, by Newton's method with a backtracking line search from `residuals`."""

    def dual(residuals: Floats) -> tuple[float, Floats]:
        unprojected = -residuals @ gaps
        weights = _onto_simplex(unprojected)
        return float(residuals @ residuals + 2 * unprojected @ weights - weights @ weights), weights

    value, weights = dual(residuals)
    for _ in range(_MAX_STEPS):
        active = gaps[:, weights > 0] - gaps[:, weights > 0].mean(1, keepdims=True)
        gradient = residuals - gaps @ weights
        step = np.linalg.solve(np.eye(len(gaps)) + active @ active.T, gradient)
        if gradient @ step <= 1e-11 * (1 + abs(value)):
            break
        for size in 0.5 ** np.arange(50):
            if (trial := dual(residuals - size * step))[0] <= value - size * (gradient @ step) / 5:
                break
        else:
            break
        residuals, (value, weights) = residuals - size * step, trial
    return residuals, weights


def _onto_simplex(point: Floats) -> Floats:
    """The Euclidean projection onto the simplex, by sorting."""
    point = point - point.max()
    means = (np.sort(point)[::-1].cumsum() - 1) / np.arange(1, len(point) + 1)
    return (point - means.max()).clip(0)
