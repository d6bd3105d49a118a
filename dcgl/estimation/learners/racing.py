"""Racing: a learner is tried on one fold, and dropped before the others if it clearly trails the best candidate."""

from collections.abc import Callable
from typing import TypeVar

from dcgl.estimation.learners.base import LearningTask
from dcgl.estimation.learners.expansion import BasisFit, Expansion
from dcgl.parallel import spread

MAX_DEFICIT = 1.0
"""By how many standard errors it may trail the best earlier candidate on the first fold. Set by judgement."""

Job = TypeVar("Job")


def race(
    name: str,
    task: LearningTask,
    job_of: Callable[[LearningTask, int], Job],
    learn: Callable[[Job], Expansion],
    may_drop_out: bool = True,
) -> BasisFit | None:
    """A candidate with an expansion for each fit of the task's sample, or None if the first finds no basis or trails.

    `job_of` gives what `learn` needs for one of those fits. The later fits are spread over the workers. For a `quick`
    task they keep the first's basis.
    """
    first = learn(job_of(task, 0))
    if not first.bases or (may_drop_out and _trails(first, task)):
        return None
    if task.regression.task.quick and len(task.sample.weights) > 1:
        return task.candidate(name, first.without_folds(task.regression))
    later = spread(learn, (job_of(task, fit) for fit in range(1, len(task.sample.weights))))
    return task.candidate(name, [first, *later])


def _trails(first: Expansion, task: LearningTask) -> bool:
    """Whether the expansion that has not seen the first fold does clearly worse there than the best candidate."""
    regression = task.regression
    in_first_fold = regression.dataset.fold[task.validation] == 0
    if not (task.candidates and in_first_fold.any()):
        return False
    rows = task.validation[in_first_fold]
    raw = first.raw(regression.features[rows])
    return regression.gain(raw, task.leader.validation_raw[in_first_fold], rows) < -MAX_DEFICIT
