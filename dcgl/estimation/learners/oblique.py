"""MARS with oblique splits: its pieces may also read a few weighted sums of features, in which the target jumps."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import combinations

import torch
from torch import Tensor

from dcgl.estimation.learners.base import MAX_SAMPLE, LearnerResult, LearningTask
from dcgl.estimation.learners.change_planes import ChangePlaneSearch
from dcgl.estimation.learners.expansion import Expansion
from dcgl.estimation.learners.mars import Mars, spline_bases
from dcgl.estimation.learners.racing import race
from dcgl.estimation.learners.term_search import SearchJob, search
from dcgl.nn.bases.ridge import RidgeFunctions

# These bound the time, and were set by judgement.
MAX_PLANES = 3
MAX_PAIRED, MAX_READ = 5, 12
"""How many numeric predictors are screened in pairs, and how many a sum may weigh."""


@dataclass(frozen=True)
class ObliqueJob:
    search: SearchJob
    start: Expansion | None
    """The best fit so far, if there is any."""
    numbers: list[range]
    """The features of each numeric predictor, from the most promising on."""
    indices: Tensor
    """[indices, features]: weighted sums in which to look for a jump, besides the pairs."""


class Oblique(Mars):
    """The learner of `conditioner = oblique`."""

    can_add_capacity = False

    def is_promising(self, task: LearningTask) -> bool:
        return task.is_flexible_mean and len(_numbers(task)) > 1

    def fit_task(self, task: LearningTask) -> LearnerResult:
        return race(self.name, task, self._oblique_job, _search, may_drop_out=False)

    def _oblique_job(self, task: LearningTask, fit: int) -> ObliqueJob:
        job = self._job(task, fit)
        slopes = job.slopes[1:]
        pieces = torch.zeros_like(slopes)
        for basis in spline_bases(task, fit):
            pieces += basis.features.bincount(minlength=len(slopes))
        promise = pieces + slopes.abs() / (slopes.abs().max() + 1e-30)
        numbers = sorted(_numbers(task), key=lambda span: -float(promise[span].sum()))
        # A jump in a sum gives each of its features a linear slope in proportion to its weight (Brillinger 1982).
        indices = [(slopes * (pieces > 0))[None], *_indices(task, fit)]
        start = task.leader.expansions[fit] if task.candidates else None
        return ObliqueJob(job, start, numbers[:MAX_READ], torch.cat(indices))


def _indices(task: LearningTask, fit: int) -> Iterator[Tensor]:
    """The weights that projection pursuit has found for one of the sample's fits, as [indices, features]."""
    for candidate in task.candidates:
        for basis in candidate.expansions[fit].bases:
            if isinstance(basis, RidgeFunctions):
                zeros = basis.directions.new_zeros(len(basis.directions), task.regression.feature_count)
                yield zeros.index_copy_(1, basis.read, basis.directions).double()


def _numbers(task: LearningTask) -> list[range]:
    """The features of each number or date that has over two values and is no label: its value, and any rank."""
    regression = task.regression
    return [
        span[encoding.value_column :]
        for encoding, span in zip(regression.encodings, regression.spans, strict=True)
        if (not encoding.nominal or encoding.calendar is not None)
        and len(encoding.levels) not in (1, 2)
        and span[-1] not in task.labels
    ]


def _search(job: ObliqueJob) -> Expansion:
    """Adds one change plane after another, each time searching afresh for the terms. If there is none, a fit that has
    a `start` gets no basis in its first fold, and so drops out."""
    sample = job.search.sample.only(job.search.fit, MAX_SAMPLE)
    read = sample.groups.new_tensor([feature for span in job.numbers for feature in span])
    # A ratio is a plane in the values, and for skewed columns it is more easily seen in their ranks.
    paired = list(combinations(job.numbers[:MAX_PAIRED], 2))
    pairs = list(dict.fromkeys((first[end], second[end]) for first, second in paired for end in (0, -1)))
    expansion, planes = job.start or search(job.search), job.indices[:0]
    while pairs and len(planes) < MAX_PLANES:
        design = expansion.design(sample.features)
        raw = design @ expansion.coefficients[0]
        if (plane := ChangePlaneSearch(sample, design, raw, read).best(pairs, job.indices)) is None:
            break
        planes = torch.cat([planes, plane[None]])
        expansion = search(replace(job.search, directions=planes))
    return replace(expansion, bases={}) if expansion is job.start and not job.search.fit else expansion
