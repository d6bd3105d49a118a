"""Weights that let the rows with no missing cell stand for all of them."""

from collections.abc import Sequence

import numpy as np

from dcgl.arrays import Floats
from dcgl.stats.bases import GROUPS, Variable
from dcgl.stats.design import Design

LEVEL = 0.01
MIN_CHANCE = 0.02
STEPS = 25


def completeness_weights(present: np.ndarray, complete: Sequence[Variable], design: Design) -> Floats:
    """For each row that is present, one over its chance of being so, given the columns that miss no cell.

    Leaving rows out selects on whatever makes cells go missing, and selecting on a common effect joins its causes.
    """
    flag = present[:, None] * 1.0
    features = [
        each.indicators(GROUPS) if each.nominal else np.hstack([each.score, each.curves(3)]) for each in complete
    ]
    telling = [each for each in features if each.size and design.test(flag, each) < LEVEL]
    if not telling:
        return np.ones(present.sum())
    return 1 / np.maximum(logistic(np.hstack(telling), present, design)[present], MIN_CHANCE)


def logistic(features: Floats, target: np.ndarray, design: Design) -> Floats:
    """Fitted probabilities, by Newton's method under a weak prior."""
    from scipy.special import expit

    basis = np.column_stack([np.ones(len(target)), design.standardised(features)])
    slopes, prior = np.zeros(basis.shape[1]), 0.25 / design.units
    for _ in range(STEPS):
        chance = expit(basis @ slopes)
        curvature = (basis.T * design.share * chance * (1 - chance)) @ basis + prior * np.eye(len(slopes))
        step = np.linalg.solve(curvature, basis.T @ (design.share * (target - chance)) - prior * slopes)
        slopes += step
        if np.abs(step).max() < 1e-6:
            break
    return expit(basis @ slopes)
