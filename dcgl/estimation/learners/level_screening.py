"""Score tests on a fit's residuals: which predictors' values need random effects or slopes, and which are labels."""

from math import log
from typing import NamedTuple

import torch
from torch import Tensor

from dcgl.estimation.dataset import Dataset
from dcgl.estimation.learners.regression import MAX_COARSE_LEVELS, MIN_LABELS, DiscreteNumber, Regression
from dcgl.estimation.learners.spline_terms import step_shape
from dcgl.estimation.weighted import group_sums
from dcgl.nn.bases.levels import LevelEffects
from dcgl.nn.bases.splines import Splines

# These are local heuristics, set by judgement.
EVIDENCE = 4.0
"""The z statistic from which effects are tried. With 200 values, effects too small to reach it have a variance of under
0.4 times the sampling variance of one value's mean."""
HEAP_SIZE, HEAP_EVIDENCE = 50, 5.0
"""A heap, such as an income of 0, is a value with `HEAP_SIZE` times the average rows. It gets an indicator if its z
statistic exceeds `HEAP_EVIDENCE`, and is left out of the test of the other values."""
HEAP_WIDTH = 1e-5
"""How far the two steps of that indicator lie from the value, in standard deviations."""
MIN_ROWS_PER_VALUE = 1.5
"""With fewer on average, a value that occurs once gets no effect, so that a fit has no entry for each row."""
TREND_EVIDENCE = 2.5
"""The z statistic from which slopes are tried because they go with the levels' means. Slopes that vary must also reach
it within the levels."""
MAX_SLOPES, ROWS_PER_SLOPE = 3, 2
"""In how many features the values of one predictor may have slopes of their own; and how many rows each needs."""
LAGS = (1, 2, 3)
MAX_AUTOCORRELATION = 0.3
"""A number is a label if its values' effects have less autocorrelation at each lag. A smooth function's is near 1."""


class VarianceTest(NamedTuple):
    """The score test of a variance component (Lin 1997), with a standard error that allows for uneven noise."""

    products: Tensor
    """[outputs]: the sum of the products of two independent scores with the same level."""
    statistic: Tensor
    """[outputs]: its z statistic."""
    of_levels: Tensor
    """[levels, outputs]: each level's own z statistic."""

    @classmethod
    def of(
        cls, level: Tensor, scores: Tensor, rows: Tensor, dataset: Dataset, cluster: Tensor | None = None
    ) -> "VarianceTest":
        """From the `level` [rows], numbered from 0, and the centred `scores` [rows, outputs] of these records.

        The scores of one `cluster` [rows] are not independent. By default the clusters are the dataset's.
        """
        levels, count = int(level.max()) + 1, dataset.count[rows, None]
        if cluster is None and dataset.cluster is not None and not dataset.cluster_nodes:
            cluster = dataset.cluster[rows]
        if cluster is not None:
            pairs, pair = (cluster * levels + level).unique(return_inverse=True)
            scores, level, count = group_sums(scores, pair, len(pairs)), pairs % levels, count.new_ones(())
        own_squares = scores.square() / count
        sums, squares = (group_sums(parts.T, level, levels, dim=1).T for parts in (scores, own_squares))
        products = (sums.square() - squares).sum(0)
        variance = 2 * ((1 + 1e-9) * squares.square().sum(0) - (own_squares.square() / count).sum(0))
        return cls(products, (products / variance.sqrt()).nan_to_num(0), sums / (squares + 1e-300).sqrt())

    @property
    def is_clear(self) -> Tensor:
        """[outputs]: whether chance does not explain the products."""
        return self.statistic > EVIDENCE


def has_effects(values: Tensor, scores: Tensor, rows: Tensor, dataset: Dataset, cluster: Tensor | None = None) -> bool:
    """Whether the centred `scores` [rows, outputs] of records with equal `values` are alike by more than chance."""
    return bool(VarianceTest.of(_numbered(values), scores, rows, dataset, cluster).is_clear.any())


def find_effects(number: DiscreteNumber, scores: Tensor, rows: Tensor, regression: Regression) -> LevelEffects | None:
    """A basis for the values, if the residual `scores` [rows, outputs] show that they have effects."""
    if not has_effects(number.values, _without_heaps(_numbered(number.values), scores), rows, regression.dataset):
        return None
    values = regression.features[regression.weight > 0, number.feature].float()
    if len(levels := repeated_values(values, regression)) < 2:
        return None
    step = 1 / number.scale if number.is_whole else float(values.unique().diff().min())
    return LevelEffects(number.feature, levels, step)


def find_heaps(numbers: list[DiscreteNumber], scores: Tensor, rows: Tensor, regression: Regression) -> Splines | None:
    """An indicator for each heap that has an effect of its own, by the residual `scores` [rows, outputs]."""
    features, shapes = [], []
    for number in numbers:
        level = _numbered(number.values)
        if not (is_heap := _are_heaps(level)).any():
            continue
        statistics = VarianceTest.of(level, scores, rows, regression.dataset).of_levels.abs().amax(1)
        for heap in (is_heap & (statistics > HEAP_EVIDENCE)).nonzero()[:, 0]:
            value = float(regression.features[rows[level == heap][0], number.feature])
            width = HEAP_WIDTH * max(1, abs(value))
            features += [number.feature] * 2
            shapes += [step_shape(value - width, rises=True), step_shape(value + width, rises=False)]
    terms = 1 + torch.arange(len(features), device=rows.device).view(-1, 2)
    return Splines(rows.new_tensor(features), scores.new_tensor(shapes).float(), terms) if features else None


def repeated_values(values: Tensor, regression: Regression) -> Tensor:
    """Which of the `values` of the records that have weight are to get an effect, in ascending order."""
    levels, level = values.unique(return_inverse=True)
    if regression.rows >= MIN_ROWS_PER_VALUE * len(levels):
        return levels
    return levels[group_sums(regression.dataset.count[regression.weight > 0], level, len(levels)) > MIN_ROWS_PER_VALUE]


def distinct_groupings(
    numbers: dict[LevelEffects, DiscreteNumber], scores: Tensor, rows: Tensor, dataset: Dataset
) -> dict[LevelEffects, DiscreteNumber]:
    """The numbers whose values have effects beyond those of each finer one, by the residual `scores` [rows, outputs].

    Every measurement of a person who has several rows seems to have effects, but they are all the person's.
    """
    levels = {basis: _numbered(number.values) for basis, number in numbers.items()}
    kept: list[LevelEffects] = []
    for basis in sorted(numbers, key=lambda basis: float(levels[basis].bincount().square().sum())):
        without_heaps = _without_heaps(levels[basis], scores)
        if all(has_effects(levels[basis], without_heaps, rows, dataset, levels[finer]) for finer in kept):
            kept.append(basis)
    return {basis: number for basis, number in numbers.items() if basis in kept}


def find_slopes(
    number: DiscreteNumber, effects: LevelEffects, scores: Tensor, rows: Tensor, regression: Regression
) -> list[LevelEffects]:
    """Bases for each value's own slope in other features, by the residual `scores` of a fit that has its `effects`."""
    features = [
        feature
        for span, encoding in zip(regression.spans, regression.encodings, strict=True)
        if span.start not in number.features and encoding.width <= MAX_COARSE_LEVELS
        for feature in span[encoding.mean_columns + encoding.is_indexed :]
    ]
    if not features:
        return []
    columns, level = regression.features[:, features][rows], _numbered(number.values)
    means = (group_sums(columns, level, int(level.max()) + 1) / level.bincount()[:, None])[level]
    # What is left of the levels' own effects, or their overfit, can pass one of these tests. Only slopes pass both.
    overall, within = (
        VarianceTest.of(level, (parts[..., None] * scores[:, None]).flatten(1), rows, regression.dataset)
        for parts in (columns, columns - means)
    )
    is_clear = overall.is_clear & (within.statistic > TREND_EVIDENCE)
    strengths = (overall.products * is_clear).view(len(features), -1).sum(1)
    strengths += _slope_trends(level, (columns - means) * means, scores)
    room = max(1, regression.rows // (ROWS_PER_SLOPE * len(effects.levels)))
    strengths, places = strengths.topk(min(MAX_SLOPES, room, len(features)))
    return [
        LevelEffects(effects.feature, effects.levels, effects.step, features[place])
        for place in places[strengths > 0].tolist()
    ]


def is_label(number: DiscreteNumber, scores: Tensor, rows: Tensor, dataset: Dataset) -> bool:
    """Whether many values have effects, and those of neighbouring values are unrelated, as with serial numbers.

    Each value counts by its z statistic, or a measurement that is heaped at round numbers would pass for a label.
    """
    level = _numbered(number.values)
    test, shares = VarianceTest.of(level, scores, rows, dataset), level.bincount() / len(rows)
    if len(shares) < MIN_LABELS or 1 / shares.square().sum() < MIN_LABELS / 2 or not test.is_clear.all():
        return False
    statistics = test.of_levels
    neighbours = torch.stack([(statistics[lag:] * statistics[:-lag]).sum(0) for lag in LAGS])
    return bool((neighbours.abs() < MAX_AUTOCORRELATION * (statistics.square() - 1).sum(0)).all())


def _are_heaps(level: Tensor) -> Tensor:
    """[levels]: whether each is a heap."""
    sizes = level.bincount()
    return sizes > HEAP_SIZE * len(level) / len(sizes)


def _without_heaps(level: Tensor, scores: Tensor) -> Tensor:
    """The scores, with 0 at each heap. One heap would otherwise decide the test for all."""
    return scores * ~_are_heaps(level)[level, None]


def _slope_trends(level: Tensor, trends: Tensor, scores: Tensor) -> Tensor:
    """[columns]: the squared score statistic for a slope in each column that goes with the column's mean in the level,
    or 0 if chance explains it. Such a trend biases an average effect, even where the slopes vary too little to show.

    `trends` [rows, columns] are the products of those means and the deviations from them.
    """
    parts = group_sums(trends[..., None] * scores[:, None], level, int(level.max()) + 1)
    squares = (parts.sum(0).square() / (parts.square().sum(0) + 1e-12)).amax(1)
    return squares * (squares > TREND_EVIDENCE**2 + 2 * log(len(squares)))  # Bonferroni's correction, roughly.


def _numbered(values: Tensor) -> Tensor:
    """The rank of each value among the distinct ones."""
    return values.unique(return_inverse=True)[1]
