"""Score tests on a fit's residuals: which predictors' values need random effects or slopes, and which are labels."""

import numpy as np
import torch
from torch import Tensor

from dcgl.estimation.dataset import Dataset
from dcgl.estimation.learners.regression import MAX_COARSE_LEVELS, MIN_LABELS, DiscreteNumber, Regression
from dcgl.estimation.weighted import group_sums
from dcgl.nn.bases.levels import LevelEffects

# These are local heuristics, set by judgement.
EVIDENCE = 4.0
"""The z statistic from which effects are tried. With 200 values, effects too small to reach it have a variance of under
0.4 times the sampling variance of one value's mean."""
HEAP_SIZE, HEAP_EVIDENCE = 50, 5.0
"""A value with so many times the average rows, such as an income of 0, counts only at so many standard errors."""
MIN_ROWS_PER_VALUE = 1.5
"""With fewer on average, a value that occurs once gets no effect, so that a fit has no entry for each row."""
TREND_EVIDENCE = 2.5
"""The z statistic from which slopes are tried because they go with the levels' means."""
MAX_SLOPES = 3
"""In how many features the values of one predictor may have slopes of their own."""
LAGS = (1, 2, 3)
MAX_AUTOCORRELATION = 0.3
"""A number is a label if its values' effects have less autocorrelation at each lag. A smooth function's is near 1."""


def has_effects(values: Tensor, scores: Tensor, rows: Tensor, dataset: Dataset) -> bool:
    """Whether the centred `scores` [rows, outputs] of records with equal `values` are alike by more than chance."""
    return bool(_variance_component(values, scores, rows, dataset)[0].any())


def find_effects(number: DiscreteNumber, scores: Tensor, rows: Tensor, regression: Regression) -> LevelEffects | None:
    """A basis for the values, if the residual `scores` [rows, outputs] show that they have effects."""
    if not has_effects(number.values, _without_null_heaps(number.values, scores), rows, regression.dataset):
        return None
    values = regression.features[regression.weight > 0, number.feature].float()
    if len(levels := repeated_values(values, regression)) < 2:
        return None
    step = 1 / number.scale if number.is_whole else float(values.unique().diff().min())
    return LevelEffects(number.feature, levels, step)


def repeated_values(values: Tensor, regression: Regression) -> Tensor:
    """Which of the `values` of the records that have weight are to get an effect, in ascending order."""
    levels, level = values.unique(return_inverse=True)
    if regression.rows >= MIN_ROWS_PER_VALUE * len(levels):
        return levels
    return levels[group_sums(regression.dataset.count[regression.weight > 0], level, len(levels)) > MIN_ROWS_PER_VALUE]


def one_for_each_grouping(numbers: dict[LevelEffects, DiscreteNumber]) -> dict[LevelEffects, DiscreteNumber]:
    """The first of the numbers that divide the rows alike, as all the measurements of a household do."""
    kept: dict[bytes, LevelEffects] = {}
    for basis, number in numbers.items():
        _, first, level = np.unique(number.values.cpu().numpy(), return_index=True, return_inverse=True)
        kept.setdefault(first[level].tobytes(), basis)
    return {basis: numbers[basis] for basis in kept.values()}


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
    columns = regression.features[:, features][rows]
    slope_scores = columns[..., None] * scores[:, None]
    products, _ = _variance_component(number.values, slope_scores.flatten(1), rows, regression.dataset)
    strengths = products.view(len(features), -1).sum(1) + _slope_trends(number.values, columns, scores)
    strengths, places = strengths.topk(min(MAX_SLOPES, len(features)))
    return [
        LevelEffects(effects.feature, effects.levels, effects.step, features[place])
        for place in places[strengths > 0].tolist()
    ]


def is_label(number: DiscreteNumber, scores: Tensor, rows: Tensor, dataset: Dataset) -> bool:
    """Whether many values have effects, and those of neighbouring values are unrelated, as with serial numbers.

    Each value counts by its z statistic, or a measurement that is heaped at round numbers would pass for a label.
    """
    products, statistics = _variance_component(number.values, scores, rows, dataset)
    shares = number.values.unique(return_counts=True)[1] / len(rows)
    if len(shares) < MIN_LABELS or 1 / shares.square().sum() < MIN_LABELS / 2 or not products.all():
        return False
    neighbours = torch.stack([(statistics[lag:] * statistics[:-lag]).sum(0) for lag in LAGS])
    return bool((neighbours.abs() < MAX_AUTOCORRELATION * (statistics.square() - 1).sum(0)).all())


def _without_null_heaps(values: Tensor, scores: Tensor) -> Tensor:
    """The scores, with 0 at each heap that has no clear effect. One heap would otherwise decide the test for all."""
    levels, level = values.unique(return_inverse=True)
    sizes = level.bincount()
    sums, squares = (group_sums(parts, level, len(levels)) for parts in (scores, scores**2))
    is_null = (sizes[:, None] > HEAP_SIZE * len(values) / len(levels)) & (sums**2 < HEAP_EVIDENCE**2 * squares)
    return scores * ~is_null[level]


def _slope_trends(values: Tensor, columns: Tensor, scores: Tensor) -> Tensor:
    """[columns]: the squared score statistic for a slope in each column that goes with the column's mean in the level,
    or 0 if chance explains it. Such a trend biases an average effect, even where the slopes vary too little to show."""
    levels, level = values.unique(return_inverse=True)
    means = (group_sums(columns, level, len(levels)) / level.bincount()[:, None])[level]
    parts = group_sums(((columns - means) * means)[..., None] * scores[:, None], level, len(levels))
    squares = (parts.sum(0).square() / (parts.square().sum(0) + 1e-12)).amax(1)
    return squares * (squares > TREND_EVIDENCE**2)


def _variance_component(values: Tensor, scores: Tensor, rows: Tensor, dataset: Dataset) -> tuple[Tensor, Tensor]:
    """The score test of a variance component (Lin 1997), with a standard error that allows for uneven noise.

    Returns, for each output, the sum of the products of two independent scores with the same value, or 0 if chance
    explains it; and each value's z statistic [values, outputs].
    """
    levels, level = values.unique(return_inverse=True)
    count = dataset.count[rows, None]
    if dataset.cluster is not None and not dataset.cluster_nodes:
        pairs, pair = (level * dataset.units + dataset.cluster[rows]).unique(return_inverse=True)
        scores, level, count = group_sums(scores, pair, len(pairs)), pairs // dataset.units, count.new_ones(())
    sums, squares = group_sums(scores, level, len(levels)), group_sums(scores**2 / count, level, len(levels))
    products = (sums**2 - squares).sum(0)
    variance = 2 * ((1 + 1e-9) * squares.square().sum(0) - (scores**4 / count**3).sum(0))
    return products * (products > EVIDENCE * variance.sqrt()), sums / (squares + 1e-300).sqrt()
