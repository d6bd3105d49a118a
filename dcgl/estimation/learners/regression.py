"""The standardised problem that every learner works on."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, compress, pairwise
from math import prod

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from dcgl.data.table import MAX_ONE_HOT_LEVELS, MAX_TABLE_ENTRIES
from dcgl.estimation.dataset import Dataset
from dcgl.estimation.glm import Bootstrap, GlmProblem, GlmSolution
from dcgl.estimation.learners import derived_features
from dcgl.estimation.learners.task import Task
from dcgl.estimation.weighted import centred_scores
from dcgl.nn.bases.levels import LevelEffects
from dcgl.nn.chunks import RowIndex, matrix, rows_at
from dcgl.nn.encoding import INDEX_STEP, MAX_RANKED, Encoding, with_derived
from dcgl.nn.losses import (
    BINOMIAL_LOSS,
    LOSSES,
    BinomialLoss,
    GammaLoss,
    Loss,
    MultinomialLoss,
    PoissonLoss,
    SquaredLoss,
)
from dcgl.nn.predictor import BasisTerm, Output, Predictor
from dcgl.nn.seeds import generator
from dcgl.planner.inputs import FEW_CELLS, has_enough_rows

# These limits are local heuristics, set by judgement.
SPREAD_RIDGE = 1.0
"""The prior precision of a slope in the logarithm of a spread."""
STEEP_RIDGE_SHARE = 1e-4
"""What is left of the prior precision of a steep slope. It still keeps the fit to separated classes finite."""
SPREAD_MARGIN = 2.0
"""How far the logarithm of a spread may go beyond the range that it has in the data."""
MEAN_MARGIN = 0.5
"""How far the logarithm of a flexible mean may go above its range in the data. A linear one may go half that range."""
MAX_COARSE_LEVELS = 5
"""A number with more levels than this may be better served by a smooth function than by a table."""
MIN_LABELS = 30
"""So many levels or values are taken for the labels of groups."""
MAX_ROWS_PER_LEVEL = 50
"""The effects of smaller levels are shrunk enough to need the prior means that sparse effects have."""
SEPARATED = 0.01
"""Classes count as separated by a fit that leaves under this share of their entropy, on held-out rows."""
TIE_ROWS = 2**13
"""In how many records to look for a repeated value. They show about 30 ties if a million rows come in pairs."""


def has_many_levels(levels: int, rows: int) -> bool:
    """Whether a name gets a random effect for each level."""
    return levels > MAX_ONE_HOT_LEVELS or (levels >= MIN_LABELS and rows <= MAX_ROWS_PER_LEVEL * levels)


def is_coarse(encoding: Encoding) -> bool:
    """Whether it is of a name, or of a number with too few values for a curve."""
    return encoding.nominal or 0 < len(encoding.levels) <= MAX_COARSE_LEVELS


@dataclass(frozen=True)
class DiscreteNumber:
    """A numeric predictor whose values are whole or repeat; or the index of a name's levels."""

    values: Tensor
    """In some rows."""
    feature: int
    """The index of the feature that is the value, less a centre and divided by `scale`."""
    scale: float
    features: range
    """The indices of all its features."""
    is_whole: bool


class Regression:
    """A task with its predictors encoded as `features` and its target standardised, as [records, outputs].

    A *raw* output is a prediction on the scale of the link: a linear predictor, in the words of GLMs.
    """

    def __init__(self, task: Task, encodings: list[Encoding], mask: Tensor, dataset: Dataset) -> None:
        """`mask` [columns] says where its encoded columns are among those of its batch, for a shared trunk."""
        self.task = task
        self.dataset = dataset
        self.weight = task.weight
        self.folds = dataset.members.folds
        self.rows = int(dataset.count @ (self.weight > 0).double())
        target = torch.where(self.weight[:, None] > 0, task.moments.target.view(len(dataset), -1), 0)
        loss = LOSSES[task.moments.loss]
        self.loss = BINOMIAL_LOSS if isinstance(loss, MultinomialLoss) and target.shape[1] == 2 else loss
        self.output = standardising(self.loss, target, self.weight / self.weight.sum())
        self.target = self.output.standardised(target, self.weight)
        self.ridge_scale = 1.0
        """The linear fit lowers it if the target has next to no noise."""
        self.steep: list[int] = []
        """The linear columns whose prior is widened: the intercept and any slopes that `LinearFit.of` finds steep."""
        self._adjusted_from: Regression | None = None
        self.encodings = list(map(self._recoded, task.predictors, encodings))
        columns = self._encoded()
        self.fixed_by_levels: set[int] = set()
        """The places of the predictors that another's levels nearly fix."""
        if not task.options.is_linear and self._add_level_means(columns):
            columns = self._encoded()
        sample = self.sample_rows(derived_features.MAX_ROWS)
        cells = [] if task.options.is_linear else [dataset.values[name] for name in task.predictors]
        self.derived = derived_features.derive(self.encodings, columns, self.weight, sample, cells)
        """[1 + encoded columns, derived features], or None if there are none."""
        self.features = with_derived(columns, self.derived)
        """[records, features]: the encoded columns, then the derived features, which are 0 in rows with no weight."""
        self.features[:, columns.shape[1] :] *= self.weight[:, None] > 0
        self.mask = -1 - torch.arange(self.features.shape[1], device=mask.device)
        """[features]: their places in the batch. Those that are this regression's alone are negative."""
        blocks = mask.split([encoding.width for encoding in encodings]) if encodings else ()
        for block, given, encoding, span in zip(blocks, encodings, self.encodings, self.spans, strict=True):
            if encoding is given:
                self.mask[span.start : span.stop] = block

    @property
    def outputs(self) -> int:
        """1, unless there are three or more classes."""
        return self.target.shape[1]

    @property
    def feature_count(self) -> int:
        return self.features.shape[1]

    @property
    def spans(self) -> list[range]:
        """For each predictor, the indices of its features."""
        ends = accumulate((encoding.width for encoding in self.encodings), initial=0)
        return [range(start, stop) for start, stop in pairwise(ends)]

    def features_of(self, rows: RowIndex) -> Tensor:
        """`features[rows]`, with each column contiguous."""
        return rows_at(self.features, rows)

    def sample_rows(self, size: int) -> Tensor:
        """The indices of up to `size` of the records that have weight, in a random order that is always the same."""
        return self.dataset.sample(self.weight > 0, size)

    def scores(self, raw: Tensor, rows: Tensor) -> Tensor:
        """[rows, outputs]: the centred and weighted residuals of these records, whose raw outputs are `raw`."""
        gradient, _ = self.loss.derivatives(raw, self.target[rows])
        return centred_scores(-gradient, self.weight[rows])

    def discrete_numbers(self, rows: Tensor) -> list[DiscreteNumber]:
        """The numeric predictors with more than a few values, which in these shuffled records are whole or repeat.

        A value repeats if rows that are not copies of one another have it. A number that another predictor nearly
        fixes is left out, since it would only stand in for that one.
        """
        numbers = []
        distinct_rows = len(self.dataset.distinct_of_record[rows[:TIE_ROWS]].unique())
        for place, (encoding, span) in enumerate(zip(self.encodings, self.spans, strict=True)):
            if is_coarse(encoding) or place in self.fixed_by_levels:
                continue
            cells = self.dataset.values[self.task.predictors[place]]
            first = cells[rows[:TIE_ROWS]]
            is_whole = _are_whole(first[:16]) and _are_whole(cells[rows])
            if is_whole or len(np.unique(first.cpu().numpy(), equal_nan=False)) < distinct_rows:
                column = encoding.value_column
                numbers.append(DiscreteNumber(cells[rows], span[column], float(encoding.scale[column]), span, is_whole))
        return numbers

    def indexed_names(self, rows: Tensor) -> dict[LevelEffects, DiscreteNumber]:
        """For each name of many levels: a basis with an effect for each, and its index in these records."""
        names = {}
        for encoding, span in zip(self.encodings, self.spans, strict=True):
            if encoding.is_indexed:
                feature = span[encoding.mean_columns]
                levels = INDEX_STEP * torch.arange(len(encoding.levels), device=rows.device).float()
                index = DiscreteNumber(self.features[rows, feature] / INDEX_STEP, feature, 1 / INDEX_STEP, span, True)
                names[LevelEffects(feature, levels, INDEX_STEP)] = index
        return names

    @property
    def original(self) -> "Regression":
        """The regression itself, or the one that `without_effects` made it from."""
        return self._adjusted_from or self

    def without_effects(self, effects: Tensor) -> "Regression":
        """A copy whose target has these raw `effects` [records, 1] taken out. It is not for classes."""
        adjusted = copy(self)
        adjusted._adjusted_from = self.original
        adjusted.target = self.target - effects if self.loss.is_quadratic else self.target / self.loss.mean(effects)
        return adjusted

    @cached_property
    def cell(self) -> Tensor:
        """[records]: which combination of the predictors' levels each has, if there can be a table."""
        cell = torch.zeros_like(self.dataset.fold)
        for name, encoding in zip(self.task.predictors, self.encodings, strict=True):
            cell = cell * len(encoding.levels) + encoding.between(self.dataset.values[name].nan_to_num())[0]
        return cell

    @cached_property
    def cells(self) -> int:
        """How many combinations of levels the predictors have; 0 if one has many values."""
        return prod(len(encoding.levels) for encoding in self.encodings)

    @cached_property
    def can_tabulate(self) -> bool:
        """Whether there can be a table of cell means at all.

        With an indexed name it must be asked for, or have rows in every cell: the linear fit, which stands in for an
        empty one, has no effects of the levels.
        """
        entries = self.cells * (2 if isinstance(self.loss, BinomialLoss) else self.outputs)
        if not (0 < entries <= MAX_TABLE_ENTRIES and self.cells <= max(self.rows, FEW_CELLS)):
            return False
        if self.task.options.is_table or not any(encoding.is_indexed for encoding in self.encodings):
            return True
        is_wanted = self.task.options.is_automatic and not self.task.is_spread
        return is_wanted and self._has_rows_for_cells and len(self.cell[self.weight > 0].unique()) == self.cells

    @property
    def fills_table(self) -> bool:
        """Whether each cell has the rows for a mean of its own: a saturated model, which nothing can improve on."""
        return self.can_tabulate and self._has_rows_for_cells

    def padded(self, coefficients: Tensor) -> Tensor:
        """Linear coefficients [..., 1 + some features], with a 0 for each further feature."""
        return pad(coefficients, (0, 1 + self.feature_count - coefficients.shape[-1]))

    def on_encoded(self, coefficients: Tensor) -> Tensor:
        """From linear coefficients [..., 1 + features] to the same function's on the encoded columns alone."""
        if self.derived is None:
            return coefficients
        encoded, derived = coefficients.split(list(self.derived.shape), -1)
        return encoded + derived @ self.derived.T

    def predictor(self, conditioner: str, output: Output, linear: Tensor, terms: Sequence[BasisTerm] = ()) -> Predictor:
        """The fitted module, from `linear` [members, outputs, 1 + features] and the terms of any bases."""
        derived = self.derived if terms else None
        return Predictor(conditioner, self.encodings, output, self.on_encoded(linear), terms, derived=derived)

    def ridge(self, columns: int) -> Tensor:
        """The weak prior precisions of an intercept and `columns` - 1 slopes."""
        ridge = self.target.new_full((columns,), SPREAD_RIDGE if self.task.is_spread else self.loss.ridge)
        ridge[0] = self.loss.ridge / 10
        ridge[[column for column in self.steep if column < columns]] *= STEEP_RIDGE_SHARE
        return ridge * self.ridge_scale

    def linear_problem(self, columns: int) -> GlmProblem:
        """The GLM on an intercept and the first `columns` features."""
        ridge = self.ridge(1 + columns)
        design = matrix(
            lambda rows: pad(self.features_of(rows).T[:columns], (0, 0, 1, 0), value=1.0).T,
            len(self.target),
            len(ridge),
        )
        return GlmProblem(design, self.target, self.loss, ridge, ridge.new_zeros(self.outputs, len(ridge)))

    def bootstrap(self, problem: GlmProblem, held_out: Tensor, fold: int | None = None) -> Bootstrap:
        """The scores at the raw outputs `held_out`, with the multipliers of all replicates or of one fold's."""
        multipliers = self.dataset.multipliers if fold is None else self.dataset.multipliers[fold :: self.folds]
        return Bootstrap.of(problem, self.weight, held_out, multipliers)

    def members(self, problem: GlmProblem, whole: GlmSolution, bootstrap: Bootstrap, fold: int | None = None) -> Tensor:
        """[members, outputs, columns]: a fit and its one-step bootstrap replicates, for all folds or for one."""
        whole = problem.with_least_information(whole, self.weight)
        moves = problem.replicates(whole, bootstrap, generator(self.dataset.seed, self.task.name, fold))
        return whole.coefficients + pad(moves, (0, 0, 0, 0, self.folds if fold is None else 1, 0))

    def confined(self, raw: Tensor, flexible: bool = False) -> Output:
        """The output, with a log link clamped near the range of `raw`, so that a rare far draw is not blown up.

        A row far out in a skewed predictor may be blown up in `raw` already, so the greatest target bounds it too.
        """
        if not (self.task.is_spread or isinstance(self.loss, PoissonLoss | GammaLoss)):
            return self.output
        low, high = map(float, torch.where(self.weight[:, None] > 0, raw, raw[self.weight.argmax()]).aminmax())
        greatest = float(self.original.target.max().clamp(min=1).log())
        if self.task.is_spread:
            return replace(self.output, low=low - SPREAD_MARGIN, high=min(high, greatest) + SPREAD_MARGIN)
        if self.task.options.is_linear:
            return self.output
        high += MEAN_MARGIN if flexible else max(SPREAD_MARGIN, high - low) / 2
        may_overshoot = flexible or any(encoding.transform for encoding in self.encodings)
        return replace(self.output, high=min(high, greatest + MEAN_MARGIN) if may_overshoot else high)

    def is_separated_by(self, raw: Tensor, rows: Tensor) -> bool:
        """Whether the raw outputs of these records tell the classes apart, so that next to nothing is left to find."""
        if not isinstance(self.loss, MultinomialLoss):
            return False
        weight, target = self.weight[rows], self.target[rows]
        constant = self.loss.link(_class_shares(weight @ target / weight.sum())).expand_as(raw)
        entropy = weight @ self.loss.deviance(constant, target)
        return bool(weight @ self.loss.deviance(raw, target) < SEPARATED * entropy)

    def gain(self, rich: Tensor, simple: Tensor, rows: Tensor | slice = slice(None), optimism: float = 0.0) -> float:
        """By how many standard errors the raw outputs `rich` of these records have less deviance than `simple`."""
        saved = self.loss.deviance(simple, self.target[rows]) - self.loss.deviance(rich, self.target[rows])
        return self.dataset.z_statistic(saved - optimism, self.weight[rows], rows)

    @property
    def _has_rows_for_cells(self) -> bool:
        return all(map(is_coarse, self.encodings)) and has_enough_rows(self.rows, self.cells)

    def _recoded(self, name: str, encoding: Encoding) -> Encoding:
        """The encoding that suits the task: one-hot for a user's learner, indexed for many levels of few rows, and
        with a logarithm for a mean with a log link."""
        options, levels = self.task.options, len(encoding.levels)
        if options.is_custom and not self.task.is_spread:
            return encoding.one_hot
        if encoding.is_indexed or options.is_linear or options.is_table:
            return encoding
        if not encoding.nominal:
            if self.task.is_spread or not isinstance(self.loss, PoissonLoss | GammaLoss):
                return encoding
            return encoding.with_logarithm(self.dataset.values[name][self.sample_rows(MAX_RANKED)])
        return encoding.indexed if has_many_levels(levels, self.rows) else encoding

    def _encoded(self) -> Tensor:
        """[records, encoded columns], filled in one predictor at a time so that a long table is not held twice."""
        widths = [encoding.width for encoding in self.encodings]
        columns = self.weight.new_empty(sum(widths), len(self.dataset))
        for name, encoding, block in zip(self.task.predictors, self.encodings, columns.split(widths), strict=False):
            torch.nan_to_num(encoding(self.dataset.values[name]).T, out=block)
        return columns.T

    def _add_level_means(self, columns: Tensor) -> bool:
        """Gives each encoding its levels' means of the numbers that they nearly fix. Returns whether any got some."""
        rows = self.sample_rows(TIE_ROWS)
        # One record of each row, since its imputations agree in all its other cells whether or not a level fixes them.
        rows = rows[np.sort(np.unique(self.dataset.distinct_of_record[rows].cpu().numpy(), return_index=True)[1])]
        spans = self.spans
        numbers = [place for place, encoding in enumerate(self.encodings) if not encoding.nominal]
        value_columns = {place: spans[place][self.encodings[place].value_column] for place in numbers}
        values = columns[rows][:, list(value_columns.values())]
        variances = (values - values.mean(0)).square().mean(0)
        repeating = {number.features.start for number in self.discrete_numbers(rows)}
        for place, (name, encoding) in enumerate(zip(self.task.predictors, list(self.encodings), strict=True)):
            if not (numbers and (spans[place].start in repeating or len(encoding.levels) > 2)):
                continue
            level = self.dataset.values[name][rows].unique(return_inverse=True)[1]
            trend = None if encoding.nominal else values[:, numbers.index(place)]
            is_fixed = derived_features.fixed_features(level, values, variances, trend)
            if fixed := list(compress(numbers, is_fixed.tolist())):
                means_of = columns[:, [value_columns[other] for other in fixed]]
                self.encodings[place] = derived_features.with_level_means(
                    encoding, self.dataset.values[name], means_of, self.weight
                )
                self.fixed_by_levels.update(fixed)
        return bool(self.fixed_by_levels)


def _class_shares(mean_target: Tensor) -> Tensor:
    """[classes], from the mean of a target, which for two classes has only the second."""
    return mean_target if len(mean_target) > 1 else torch.cat([1 - mean_target, mean_target])


def _are_whole(values: Tensor) -> bool:
    return bool(((values == values.round()) & (values.abs() < 2**53)).all())


def standardising(loss: Loss, target: Tensor, share: Tensor) -> Output:
    """The output that gives a raw value of size 1 the target's own centre and scale. `share` [records] sums to 1."""
    if isinstance(loss, MultinomialLoss):
        return Output(loss, 0.0, 1.0)
    mean = float(share @ target)
    if isinstance(loss, SquaredLoss):
        return Output(loss, mean, float((share @ (target - mean) ** 2).sqrt()) or 1.0)
    return Output(loss, 0.0, mean or 1e-24)
