"""Learns a basis without the first fold, and those without the other folds only if it can compete."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import TypeVar

from dcgl.estimation.learners.base import LearningTask
from dcgl.estimation.learners.expansion import BasisFit, Expansion
from dcgl.parallel import spread

MAX_DEFICIT = 1.0
"""By how many standard errors it may trail the best earlier candidate on the first fold. Set by judgement."""

Job = TypeVar("Job")


def race(
    name: str,
    tasks: Sequence[LearningTask],
    job_of: Callable[[LearningTask, int], Job],
    learn: Callable[[Job], Expansion],
    against_leader: bool = True,
) -> Iterator[BasisFit | None]:
    """Each task's candidate. `learn` runs in a worker, on the job for a task and one of its sample's fits.

    There is none if the first fit has no basis, or trails the task's leader.
    """
    firsts = list(spread(learn, (job_of(task, 0) for task in tasks)))
    goes_on = [
        bool(first.bases) and not (against_leader and _trails(first, task))
        for task, first in zip(tasks, firsts, strict=True)
    ]
    survivors = [task for task, survives in zip(tasks, goes_on, strict=True) if survives]
    others = spread(learn, (job_of(task, fit) for task in survivors for fit in range(1, len(task.sample.weights))))
    for task, first, survives in zip(tasks, firsts, goes_on, strict=True):
        yield task.candidate(name, [first, *islice(others, len(task.sample.weights) - 1)]) if survives else None


def _trails(first: Expansion, task: LearningTask) -> bool:
    regression = task.regression
    in_first_fold = regression.dataset.fold[task.validation] == 0
    if not (task.candidates and in_first_fold.any()):
        return False
    rows = task.validation[in_first_fold]
    raw = first.raw(regression.features[rows])
    return regression.gain(raw, task.leader.validation_raw[in_first_fold], rows) < -MAX_DEFICIT
