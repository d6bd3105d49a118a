"""The linear learner: a GLM as it is if it is asked for, or else with coefficients shrunk by empirical Bayes."""

from dataclasses import replace

import torch
from torch.nn.functional import pad

from dcgl.estimation.glm import ROUGH, GlmProblem
from dcgl.estimation.learners.base import LearnerResult, LearningTask, SingleTaskLearner
from dcgl.estimation.learners.expansion import BasisFit, Expansion

NEGLIGIBLE_SHARE = 0.005
"""With fewer coefficients than this share of the rows, a multinomial fit has too little noise to be worth shrinking."""
RIDGE_UPDATES, SETTLED = 6, 0.2
"""The most of MacKay's updates of the multinomial ridge, and the relative change that ends them. All by judgement."""


class Linear(SingleTaskLearner):
    """The learner of `conditioner = linear`."""

    is_flexible = False

    def is_promising(self, task: LearningTask) -> bool:
        regression = task.regression
        is_noisy = regression.outputs * regression.feature_count > NEGLIGIBLE_SHARE * regression.rows
        return task.allows_flexible and (regression.outputs == 1 or is_noisy)

    def fit_task(self, task: LearningTask) -> LearnerResult:
        if not task.is_automatic:
            return task.linear_fit
        return shrunk_line(task) if task.regression.outputs == 1 else _multinomial_ridge(task)


def shrunk_line(task: LearningTask) -> BasisFit:
    """The linear fit by empirical Bayes, as a candidate."""
    fits = zip(task.shrunk.coefficients[:, None], task.shrunk.ridge, strict=True)
    return task.candidate("linear", [Expansion({}, slopes, ridge, torch.zeros_like(slopes)) for slopes, ridge in fits])


def _multinomial_ridge(task: LearningTask) -> BasisFit:
    """A multinomial GLM with one ridge for its slopes, set by MacKay's (1992) updates of the marginal likelihood."""
    sample, regression = task.sample, task.regression
    weak = regression.ridge(1 + regression.feature_count)
    coefficients = task.linear_fit.starts[:1]
    problem = GlmProblem(sample.design, sample.target, sample.loss, weak, torch.zeros_like(coefficients[0]))
    precision = 1.0
    for _ in range(RIDGE_UPDATES):
        ridge = weak + pad(torch.full_like(weak[1:], precision), (1, 0))
        solution = replace(problem, ridge=ridge).solve(sample.weights[:1], coefficients, tolerance=ROUGH)
        coefficients = solution.coefficients
        slopes = (torch.arange(solution.hessian.shape[-1], device=weak.device) % len(weak)).nonzero()[:, 0]
        eigenvalues = torch.linalg.eigvalsh(solution.hessian[0][:, slopes][..., slopes]).clamp(min=0)
        freedom = (eigenvalues / (eigenvalues + precision)).sum()
        before = precision
        precision = float((freedom / (coefficients[..., 1:].square().sum() + 1e-12)).clamp(1e-6, 1e6))
        if abs(precision / before - 1) < SETTLED:
            break
    # With so many coefficients, even a long table needs a fit without each fold.
    line = Expansion({}, coefficients[0], ridge, problem.prior)
    return task.candidate("linear", line.without_folds(regression))
