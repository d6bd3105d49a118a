"""Whether noise is serially dependent in the order of a table's rows, beyond what sorting the table would explain."""

from collections.abc import Iterable, Sequence

import numpy as np
from scipy.special import chdtrc, ndtri

from dcgl.arrays import Flags, Floats

BATCH_SIZES = (4, 16, 64, 256, 1024)
LEAST_BATCHES = 12
LEVEL = 1e-4
MATERIAL = 1.5
"""The least inflation of a variance that matters. It takes a 95% interval's coverage to 89%."""
MOSTLY = 0.9
"""A column counts as sorted if this share of its steps go one way or nowhere."""
ROWS_PER_GROUP = 5
FEW_RUNS = 0.25
"""A judgement: a share of the runs that chance would give. The sign of an AR(1) series at 0.9 still has 0.29."""


def is_serially_dependent(residuals: Floats, values: Floats, contrast: Floats, others: Iterable[Floats]) -> bool:
    """Whether the sum of `contrast` times `residuals` varies more than it would for independent rows.

    The long-run variance is estimated by batch means (Flegal and Jones 2010). `values` is the column that the residuals
    belong to, and `others` are the table's other columns. A table that is sorted gives residuals a trend, or a step at
    each group, so those are taken out first. One that is sorted by the column itself shows nothing of time.
    """
    sorted_by = [column for column in others if _share_of_descents(column) <= 1 - MOSTLY]
    if len(values) < BATCH_SIZES[0] * LEAST_BATCHES or _is_sorted_within(values, sorted_by):
        return False
    # The difference between the arms' residuals may have a trend or steps of its own.
    series = _detrended(contrast * _detrended(_normal_scores(residuals), sorted_by), sorted_by)
    for size in BATCH_SIZES:
        if (batches := len(series) // size) >= LEAST_BATCHES:
            blocks = series[: batches * size].reshape(batches, size)
            inflation = (blocks.sum(1) ** 2).sum() / max((blocks**2).sum(), 1e-300)
            # A few rows with a large contrast leave fewer batches that count.
            squares = (blocks**2).sum(1)
            freedom = squares.sum() ** 2 / max((squares**2).sum(), 1e-300)
            if inflation > MATERIAL and chdtrc(freedom, inflation * freedom) < LEVEL:
                return True
    return False


def is_grouped(flags: Flags) -> bool:
    """Whether the rows in which something holds come in far fewer runs than they would in a random order."""
    return bool(np.count_nonzero(np.diff(flags)) < FEW_RUNS * 2 * len(flags) * flags.var())


def is_in_end_block(values: Floats) -> Flags:
    """Marks the rows of any value that occurs only in one run at the table's start or end, as when all the rows with an
    amount come before those with none. They were put there for their value, so their order says nothing of time."""
    runs = (values == end for end in (values[:1], values[-1:]))
    blocks = [run for run in runs if run.sum() > 1 and np.count_nonzero(np.diff(run)) == 1]
    return np.any([np.zeros(len(values), dtype=bool), *blocks], axis=0)


def _share_of_descents(column: Floats) -> float:
    """The share of the steps from row to row that go the less common way, up or down."""
    steps = np.diff(column)
    return float(min(np.mean(steps < 0), np.mean(steps > 0)))


def _is_sorted_within(values: Floats, sorted_by: Sequence[Floats]) -> bool:
    """Whether the values go one way except where another column steps on, or with few ties, nearly always."""
    steps = np.diff(values)
    is_new_group = np.zeros(len(values) - 1, dtype=bool)
    for changes in (np.diff(column) != 0 for column in sorted_by):
        is_new_group |= changes if changes.mean() < 0.5 else False
    if min(np.sum(steps[~is_new_group] < 0), np.sum(steps[~is_new_group] > 0)) == 0:
        return True
    return _share_of_descents(values) < (1 - MOSTLY) * np.mean(steps != 0)


def _detrended(scores: Floats, sorted_by: Sequence[Floats]) -> Floats:
    """Less the mean of each group of a sorted column, and a smooth function of the row's place and of those columns."""
    columns = [np.arange(len(scores), dtype=float)]
    for column in sorted_by:
        _, first, group, sizes = np.unique(column, return_index=True, return_inverse=True, return_counts=True)
        if len(sizes) * ROWS_PER_GROUP > len(scores):
            columns.append(column)
            continue
        scores = scores - (np.bincount(group, scores) / sizes)[group]
        if np.count_nonzero(np.diff(column)) < len(sizes):  # Each group is one run, which may be sorted in turn.
            columns.append((columns[0] - first[group]) / sizes[group])
    design = np.column_stack([np.vander(_normal_scores(column), 4) for column in columns])
    return scores - design @ np.linalg.lstsq(design, scores)[0]


def _normal_scores(values: Floats) -> Floats:
    _, which, counts = np.unique(values, return_inverse=True, return_counts=True)
    return ndtri((counts.cumsum() - counts / 2) / len(values))[which]
