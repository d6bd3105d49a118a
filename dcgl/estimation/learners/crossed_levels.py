"""Finds two discrete predictors whose combinations have effects of their own, as each state may have in each year."""

from itertools import combinations

import torch
from torch import Tensor

from dcgl.data.table import MAX_ONE_HOT_LEVELS
from dcgl.estimation.learners.level_screening import VarianceTest, has_effects, repeated_values
from dcgl.estimation.learners.regression import DiscreteNumber, Regression, is_coarse
from dcgl.nn.bases.levels import CrossedEffects, LevelEffects

# These are local heuristics, set by judgement.
MIN_CELLS = 20
"""Fewer combinations are left to the learners, which can afford a term for each."""
MAX_SCREENED, MIN_ROWS = 2**21, 2**11
"""The pairs times the records that are screened, to bound the time; and the fewest records."""


def find_crossed_effects(
    regression: Regression,
    numbers: list[DiscreteNumber],
    present: list[LevelEffects],
    scores: Tensor,
    rows: Tensor,
) -> CrossedEffects | None:
    """A basis for the pair whose combinations differ most in the `scores` [rows, outputs], if not by chance.

    The scores are residuals of these shuffled records, from a fit that has the `present` effects.
    """
    groupings = _groupings(regression, numbers, present, rows)
    sizes = {place: int(level.max()) + 1 for place, level in groupings.items()}
    pairs = [(first, second) for first, second in combinations(sizes, 2) if sizes[first] * sizes[second] >= MIN_CELLS]
    if not pairs:
        return None

    def cells(pair: tuple[int, int], records: int) -> Tensor:
        """A number for the pair's combination in each of the first so many records."""
        return groupings[pair[0]][:records] * sizes[pair[1]] + groupings[pair[1]][:records]

    def statistic(pair: tuple[int, int]) -> float:
        """The z statistic of the pair's variance component in the first records, with any excess of cells hashed."""
        screened = min(len(rows), max(MIN_ROWS, MAX_SCREENED // len(pairs)))
        level = cells(pair, screened) % (2 * screened + 1)
        return float(VarianceTest.of(level, scores[:screened], rows[:screened], regression.dataset).statistic.max())

    best = max(pairs, key=statistic)
    return _basis(best, regression) if has_effects(cells(best, len(rows)), scores, rows, regression.dataset) else None


def _groupings(
    regression: Regression, numbers: list[DiscreteNumber], present: list[LevelEffects], rows: Tensor
) -> dict[int, Tensor]:
    """By their places, the predictors that can be crossed, with the level of each of these records numbered from 0.

    They are the names, and the numbers that have few values or an effect for each.
    """
    discrete = {number.features for number in numbers}
    with_effects = {feature for basis in present for feature in basis.features}
    encodings, spans = regression.encodings, regression.spans
    places = [place for place, span in enumerate(spans) if is_coarse(encodings[place]) or span in discrete]
    if len(places) < 2:
        return {}
    groupings = {}
    for place in places:
        values, level = regression.dataset.values[regression.task.predictors[place]][rows].unique(return_inverse=True)
        is_fine = len(values) > MAX_ONE_HOT_LEVELS and not encodings[place].nominal
        if len(values) > 1 and not (is_fine and with_effects.isdisjoint(spans[place])):
            groupings[place] = level
    return groupings


def _basis(places: tuple[int, ...], regression: Regression) -> CrossedEffects | None:
    """The basis with an effect for each combination of these predictors, or None if under two are repeated.

    A basis sees only features, so `codes` [features, predictors] turns them back into a number for each predictor. A
    name's indicators count 1, 2, 3 and so on, and an index or a value counts as itself.
    """
    used = regression.weight > 0
    codes = regression.features.new_zeros(regression.feature_count, len(places))
    for column, place in enumerate(places):
        encoding, span = regression.encodings[place], regression.spans[place]
        if encoding.nominal:
            read = span[encoding.mean_columns :][: 1 if encoding.is_indexed else len(encoding.levels) or 1]
        else:
            read = span[encoding.value_column :][:1]
        codes[list(read), column] = 1 + torch.arange(len(read), device=codes.device).to(codes)
    values = (regression.features @ codes)[used]
    edges = torch.nn.utils.rnn.pad_sequence([*map(_edges, values.T)], batch_first=True, padding_value=torch.inf)
    cells = repeated_values(CrossedEffects.cells_of(values, edges), regression)
    return CrossedEffects(codes, edges, cells) if len(cells) > 1 else None


def _edges(codes: Tensor) -> Tensor:
    """The points midway between the distinct codes, and as far beyond the first and the last."""
    distinct = codes.float().unique().double()
    middles = (distinct[1:] + distinct[:-1]) / 2
    return torch.cat([2 * distinct[:1] - middles[:1], middles, 2 * distinct[-1:] - middles[-1:]])
