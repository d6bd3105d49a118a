"""Multivariate adaptive regression splines (MARS; Friedman 1991), with smooth and sharp steps beside the hinges."""

from torch import Tensor

from dcgl.estimation.learners.base import MAX_SAMPLE, LearnerResult, LearningTask, SingleTaskLearner
from dcgl.estimation.learners.racing import race
from dcgl.estimation.learners.term_search import MAX_ROWS, SearchJob, search
from dcgl.nn.bases.splines import Splines

MANY_TERMS = 16
"""At about 10 units of chi-square each, so many leave an error of 1% of the noise's variance in `MAX_SAMPLE` rows."""
MAX_CELLS = 2**22
"""The most rows times features that a search may go on to, to bound its memory."""


class Mars(SingleTaskLearner):
    """The learner of `conditioner = splines`."""

    is_multiclass = False
    can_add_capacity = True
    only_steps = False

    def is_promising(self, task: LearningTask) -> bool:
        return task.allows_flexible

    def needs_more_rows(self, task: LearningTask) -> bool:
        """If it leads with many terms, on a table that is much longer than its sample.

        Where over a quarter are products of smooth pieces, more terms would hide a bias but not remove it.
        """
        regression = task.regression
        if regression.task.is_spread or regression.weight.count_nonzero() < 2 * MAX_SAMPLE or not task.candidates:
            return False
        _, smooth = piece_counts(task)
        is_intricate = 4 * int((smooth > 1).sum()) > len(smooth)
        return task.leader.conditioner == self.name and len(smooth) >= MANY_TERMS and not is_intricate

    def fit_task(self, task: LearningTask) -> LearnerResult:
        return race(self.name, task, self._job, search, may_drop_out=self.only_steps)

    def _job(self, task: LearningTask, fit: int) -> SearchJob:
        sample, line = task.sample, task.shrunk
        if task.high_capacity:
            sample = task.sample_of(min(MAX_ROWS, max(MAX_SAMPLE, MAX_CELLS // sample.features.shape[1])))
        return SearchJob(
            sample, fit, line.coefficients[fit], line.ridge[fit], task.labels, self.only_steps, task.high_capacity
        )


def spline_bases(task: LearningTask, fit: int = 0) -> list[Splines]:
    """What MARS, and then trees, have found for one of the sample's fits."""
    expansions = [candidate.expansions[fit] for candidate in task.candidates if fit < len(candidate.expansions)]
    return [basis for expansion in expansions for basis in expansion.bases if isinstance(basis, Splines)]


def mars_basis(task: LearningTask, fit: int) -> Splines | None:
    """The first of `spline_bases`, if there is one."""
    return next(iter(spline_bases(task, fit)), None)


def piece_counts(task: LearningTask) -> tuple[Tensor, Tensor]:
    """[terms] each: how many sharp steps each term of MARS has, and how many smooth pieces.

    A feature with two values counts as neither, since it has no shape.
    """
    features = task.sample.features
    if not (basis := mars_basis(task, 0)):
        return features[:0, 0], features[:0, 0]
    lowest, highest = features.aminmax(dim=0)
    has_shape = ((features > lowest) & (features < highest)).any(0)[basis.features]
    return basis.counts(has_shape & basis.is_sharp), basis.counts(has_shape & ~basis.is_sharp)
