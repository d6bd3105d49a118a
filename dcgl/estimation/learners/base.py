"""The interface of a learner, and what it is given."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from dcgl.estimation.dataset import Dataset
from dcgl.estimation.learners.empirical_bayes import RidgeFit, TrainingSample
from dcgl.estimation.learners.expansion import BasisFit, Expansion
from dcgl.estimation.learners.fits import LinearFit, RegressionFit
from dcgl.estimation.learners.regression import Regression
from dcgl.model.options import MAX_HEADS
from dcgl.nn.bases.arms import NO_ARMS, Arms
from dcgl.nn.sorting import ascending
from dcgl.parallel import Progress

# These limits bound the time of a search. They were set by judgement.
MAX_ROWS_BY_FOLD, MAX_ROWS_A_COLUMN = 6000, 1000
"""With more records than this, in all or for each column of a linear fit, one basis serves all the folds."""
MAX_SAMPLE = 16_384
"""On how many records that basis is learned, unless a learner finds that it needs more."""
MAX_RECORDS = 2**18
"""How many records an ordinary network draws its minibatches from, and the best candidate's last layer is fitted to."""
MAX_VALIDATION_ROWS = 65_536
MIN_ROWS_FOR_FLEXIBLE = 50
"""With fewer rows than this, no flexible fit is tried unasked."""
MAX_ARMS = 5
"""A parent with at most so many levels may get a function for each, unasked."""
MANY_LEVELS = 8
"""A parent with more levels than this has a prior of its own for their effects."""


@dataclass
class LearningTask:
    """A regression, the rows on which to learn and to validate, and what earlier learners have made of it."""

    regression: Regression
    linear_fit: LinearFit
    baseline: RegressionFit
    """The fit to beat."""
    is_automatic: bool
    """False if the model names the learner."""
    allows_flexible: bool
    """Whether flexible fits are to be tried."""
    labels: list[int] = field(default_factory=list)
    """Features in which no knot is to be put, since each value will get an effect of its own."""
    candidates: list[BasisFit] = field(default_factory=list)
    high_capacity: bool = False
    """Whether this is the second round, in which learners are to use more capacity."""

    @property
    def is_flexible_mean(self) -> bool:
        """Whether it is a mean for which flexible fits are to be tried. Most learners fit no spread unasked."""
        return self.allows_flexible and not self.regression.task.is_spread

    @cached_property
    def validation(self) -> Tensor:
        """The indices of the validation records: all, by cross-validation, or on a long table the first fold's."""
        dataset, used = self.regression.dataset, self.regression.weight > 0
        return (
            dataset.sample(used & (dataset.fold == 0), MAX_VALIDATION_ROWS) if self._is_long else used.nonzero()[:, 0]
        )

    @cached_property
    def sample(self) -> TrainingSample:
        """The rows to learn a basis from: with weights that leave out each fold, or on a long table just the first."""
        return self.sample_of(MAX_SAMPLE // 4 if self.regression.task.quick else MAX_SAMPLE)

    def sample_of(self, size: int) -> TrainingSample:
        """The rows to learn a basis from, with up to `size` records of a long table, in a fixed random order."""
        regression, dataset = self.regression, self.regression.dataset
        if self._is_long:
            rows = dataset.sample((regression.weight > 0) & (dataset.fold != 0), size)
            weights = regression.weight[None, rows]
        else:
            rows = self.validation
            weights = dataset.training(regression.weight)[:, rows]
        sizes = rows.new_tensor([1, *(encoding.width for encoding in regression.encodings)])
        groups = torch.where(sizes > MANY_LEVELS, 1 + (sizes > MANY_LEVELS).cumsum(0), 1)
        groups = pad(groups.repeat_interleave(sizes), (0, 1 + regression.feature_count - int(sizes.sum())), value=1)
        groups[[0, *regression.steep]] = 0
        data = regression.features_of(rows), regression.target[rows], weights, dataset.count[rows]
        return TrainingSample(*data, regression.loss, groups, regression.steep)

    @cached_property
    def shrunk(self) -> RidgeFit:
        """The linear fit to the sample by empirical Bayes, from which searches start. For one output only."""
        return self.sample.regress(self.sample.design, self.sample.groups)

    @cached_property
    def possible_arms(self) -> dict[str, Arms]:
        """The predictors with so few levels that each could have its own function, as a trial's arms might."""
        regression, task = self.regression, self.regression.task
        return {
            name: Arms(span.start, encoding(encoding.levels).float())
            for name, encoding, span in zip(task.predictors, regression.encodings, regression.spans, strict=True)
            if 1 < len(encoding.levels) <= (MAX_HEADS if name == task.options.heads else MAX_ARMS)
        }

    @property
    def named_arms(self) -> Arms:
        """The arms of the predictor that the option `heads` names, or none."""
        return self.possible_arms.get(self.regression.task.options.heads or "", NO_ARMS)

    @cached_property
    def interactions(self) -> dict[Arms, float]:
        """For each of the possible arms, a score that is above 0 if they seem to interact with other predictors.

        It is a local heuristic: the squared score statistics for each arm's own slope in each feature, in the linear
        fit and in its square, summed where they exceed 3, less about what chance would give.
        """
        sample = self.sample
        raw = self.shrunk.coefficients @ sample.design.T
        weights, residuals = sample.working(raw)
        centred = raw.mean(0) - raw.mean()
        columns = torch.column_stack([sample.features, centred, centred**2 - centred.var()])

        def score(arms: Arms) -> float:
            indicators = arms(sample.features)
            scores = (indicators - indicators.mean(0))[:, 1:].T * (weights * residuals).mean(0)
            squares = (scores @ columns).square() / (scores.square() / sample.count @ columns.square() + 1e-30)
            return float((squares - 3).clamp(min=0).sum()) - 6 - 0.25 * squares.numel()

        return {arms: score(arms) for arms in self.possible_arms.values()}

    @property
    def interacting_arms(self) -> Arms:
        """The arms with the highest score in `interactions`, or none if that is under 0."""
        scores = self.interactions | {NO_ARMS: 0.0}
        return max(scores, key=scores.__getitem__)

    @property
    def leader(self) -> BasisFit:
        """The candidate with the least validation deviance so far."""
        return min(self.candidates, key=lambda candidate: candidate.validation_deviance)

    @property
    def is_separated(self) -> bool:
        """Whether a candidate tells the classes apart."""
        return bool(self.candidates) and self.regression.is_separated_by(self.leader.validation_raw, self.validation)

    @cached_property
    def further_rows(self) -> Tensor | None:
        """Where the table is much longer than the sample, more of the records outside the first fold, ascending."""
        regression = self.regression
        rows = regression.dataset.sample((regression.weight > 0) & (regression.dataset.fold != 0), MAX_RECORDS)
        return ascending(rows) if len(rows) >= 2 * MAX_SAMPLE else None

    @property
    def simplest_of_best(self) -> BasisFit:
        """The first candidate that ties with the leader. Those that come earlier are the simpler."""
        best = self.leader.validation_raw
        return next(candidate for candidate in self.candidates if candidate.ties_with(best))

    def refit_best(self) -> None:
        """Gives the last layer of `simplest_of_best` the `further_rows`, if there are any.

        Otherwise it would be stacked with worse ones only to average out noise that its final fit will not have.
        """
        if self.further_rows is None or len(self.candidates) == 1:
            return
        best = self.simplest_of_best
        if len(best.expansions) > 1:
            return
        refitted = best.on_more_rows(self.further_rows)
        if refitted.validation_deviance <= best.validation_deviance:  # or else the step has overshot
            self.candidates[:] = [refitted if candidate is best else candidate for candidate in self.candidates]

    def candidate(
        self, name: str, expansions: list[Expansion], optimism: float = 0.0, arms: Arms = NO_ARMS
    ) -> BasisFit:
        """A candidate for this task. `expansions` has one for each fold, or one that has not seen the first fold."""
        return BasisFit(name, self.regression, self.validation, expansions, optimism, arms, self.high_capacity)

    @cached_property
    def _is_long(self) -> bool:
        most = min(MAX_ROWS_BY_FOLD, MAX_ROWS_A_COLUMN * (1 + self.regression.feature_count))
        return bool(self.regression.weight.count_nonzero() > most)


LearnerResult = BasisFit | RegressionFit | None


class Learner(ABC):
    """A way to fit regressions. A new one is a subclass in its own file, and a line in `options.LEARNER_CLASSES`."""

    is_flexible = True
    """False if its form is fixed, so that to ask for it is to assume that form, for spreads too."""
    is_multiclass = True
    """Whether it can fit three or more classes."""
    can_add_capacity = False
    """Whether it does more for a task that asks for `high_capacity`."""

    def __init__(self, name: str) -> None:
        self.name = name

    def is_promising(self, task: LearningTask) -> bool:
        """Whether `conditioner = auto` should try it, given what the earlier learners have found."""
        return False

    def needs_more_rows(self, task: LearningTask) -> bool:
        """Whether its high-capacity form is to run unasked, once all the learners have had their turn."""
        return False

    @abstractmethod
    def fit(self, tasks: Sequence[LearningTask], data: Dataset, progress: Progress) -> Iterable[LearnerResult]:
        """For each task in turn: a `BasisFit` to be stacked with others, a fit to replace the baseline, or None."""


class SingleTaskLearner(Learner):
    """A learner that gains nothing from a batch. Only networks train together."""

    def fit(self, tasks: Sequence[LearningTask], data: Dataset, progress: Progress) -> Iterable[LearnerResult]:
        return map(self.fit_task, tasks)

    @abstractmethod
    def fit_task(self, task: LearningTask) -> LearnerResult:
        """A `BasisFit` to be stacked with others, a fit to replace the baseline, or None."""
