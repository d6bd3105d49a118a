"""Inverse probability weights, under which the complete cases stand for all the rows (Robins et al. 1994)."""

from collections.abc import Sequence

import numpy as np

from dcgl.arrays import Floats
from dcgl.stats.bases import GROUPS, Variable
from dcgl.stats.design import Design

LEVEL = 0.01
"""The level of the test by which a column is taken to predict missingness."""
MIN_CHANCE = 0.02
"""The chances are truncated here, so that no row weighs more than 50 others."""
STEPS = 25
"""The most steps of IRLS. `dcgl.estimation.glm` cannot serve here, since it needs torch."""


def complete_case_weights(present: np.ndarray, complete: Sequence[Variable], design: Design) -> Floats:
    """For each row that is present, one over its chance of being so, given the columns that miss no cell.

    Leaving rows out selects on whatever makes cells go missing, and selecting on a common effect joins its causes.
    """
    indicator = present[:, None] * 1.0
    features = [v.indicators(GROUPS) if v.nominal else np.hstack([v.normal_score, v.polynomials(3)]) for v in complete]
    predictive = [block for block in features if block.size and design.test(indicator, block) < LEVEL]
    if not predictive:
        return np.ones(present.sum())
    return 1 / np.maximum(logistic(np.hstack(predictive), present, design)[present], MIN_CHANCE)


def logistic(features: Floats, target: np.ndarray, design: Design) -> Floats:
    """[rows]: the fitted probabilities of a logistic regression with a weak ridge penalty, by IRLS."""
    from scipy.special import expit

    basis = np.column_stack([np.ones(len(target)), design.standardised(features)])
    coefficients, ridge = np.zeros(basis.shape[1]), 0.25 / design.units
    for _ in range(STEPS):
        chance = expit(basis @ coefficients)
        hessian = (basis.T * design.share * chance * (1 - chance)) @ basis + ridge * np.eye(len(coefficients))
        step = np.linalg.solve(hessian, basis.T @ (design.share * (target - chance)) - ridge * coefficients)
        coefficients += step
        if np.abs(step).max() < 1e-6:
            break
    return expit(basis @ coefficients)
