"""MARS that may also read which side of a curved boundary a row is on.

A risk score with a cutoff, a rule such as "two of six signs" and a zone on a map are such boundaries. Products of
pieces can only blur one. What they miss is the same in every node that it affects, and so biases an effect.
`smooth_transitions` finds the boundaries.
"""

from dataclasses import dataclass, replace

from dcgl.estimation.learners.base import MAX_SAMPLE, LearnerResult, LearningTask
from dcgl.estimation.learners.expansion import BasisFit, Expansion
from dcgl.estimation.learners.mars import Mars, mars_basis, piece_counts
from dcgl.estimation.learners.racing import race
from dcgl.estimation.learners.smooth_transitions import TransitionSearch
from dcgl.estimation.learners.term_search import SearchJob, search
from dcgl.nn.bases.splines import Splines

# These were set by judgement, to bound the time.
MIN_TERMS = 2
"""How many terms of MARS must be steps or interactions for a boundary to be sought, if no later learner wins."""
TRIAL_ROWS = 2048
"""On how many rows `auto` tests for a first transition."""


@dataclass(frozen=True)
class BoundaryJob:
    """What the search for one of the sample's fits needs."""

    search: SearchJob
    earlier: Expansion
    """The best fit so far."""
    splines: Splines | None
    """What MARS has found. Without that, nothing is sought."""

    def transition_search(self, rows: int) -> TransitionSearch:
        assert self.splines is not None
        return TransitionSearch(self.search.sample.only(self.search.fit, rows), self.earlier, self.splines)


class Boundary(Mars):
    """The learner of `conditioner = boundary`."""

    can_add_capacity = False

    def is_promising(self, task: LearningTask) -> bool:
        if not (task.is_flexible_mean and (basis := mars_basis(task, 0))):
            return False
        steps, _ = piece_counts(task)
        is_plain = (basis.is_interaction | (steps > 0)).sum() < MIN_TERMS
        if is_plain and task.simplest_of_best.conditioner in ("linear", "splines"):
            return False
        return self._boundary_job(task, 0).transition_search(TRIAL_ROWS).is_promising()

    def fit_task(self, task: LearningTask) -> LearnerResult:
        if not task.candidates:
            # The model has named this learner, so none has run before it.
            if not isinstance(plain := super().fit_task(task), BasisFit):
                return None
            task.candidates.append(plain)
        return race(self.name, task, self._boundary_job, _search)

    def _boundary_job(self, task: LearningTask, fit: int) -> BoundaryJob:
        return BoundaryJob(self._job(task, fit), task.leader.expansions[fit], mars_basis(task, fit))


def _search(job: BoundaryJob) -> Expansion:
    """Looks for boundaries, and then afresh for the terms.

    If the first fit finds none, it has no bases, which makes `race` drop the learner.
    """
    if job.splines and (transitions := job.transition_search(MAX_SAMPLE).transitions()):
        return search(replace(job.search, sums=transitions))
    return job.earlier if job.search.fit else replace(job.earlier, bases={})
