"""The linear learner: a GLM as it is if it is asked for, or else with coefficients shrunk by empirical Bayes."""

import torch

from dcgl.estimation.learners.base import LearnerResult, LearningTask, SingleTaskLearner
from dcgl.estimation.learners.expansion import BasisFit, Expansion


class Linear(SingleTaskLearner):
    """The learner of `conditioner = linear`."""

    is_flexible = False

    def is_promising(self, task: LearningTask) -> bool:
        return task.allows_flexible and task.regression.outputs == 1

    def fit_task(self, task: LearningTask) -> LearnerResult:
        return shrunk_line(task) if task.is_automatic else task.linear_fit


def shrunk_line(task: LearningTask) -> BasisFit:
    """The linear fit by empirical Bayes, as a candidate."""
    fits = zip(task.shrunk.coefficients[:, None], task.shrunk.ridge, strict=True)
    return task.candidate("linear", [Expansion({}, slopes, ridge, torch.zeros_like(slopes)) for slopes, ridge in fits])
