"""Imputation by chained equations (van Buuren 2007) with predictive mean matching (Little 1988)."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial import KDTree

from dcgl.arrays import Floats
from dcgl.discovery.columns import EncodedColumn

ROUNDS = 6
DONORS = 5
"""How many of the nearest rows a donor is drawn from."""


def imputed(columns: Sequence[Floats], discrete: Sequence[bool], rng: np.random.Generator) -> list[Floats]:
    """The columns with each NaN replaced by the value of a donor: one of the rows whose prediction is nearest."""
    missing = {index: absent for index, column in enumerate(columns) if (absent := np.isnan(column)).any()}
    columns = [column.copy() for column in columns]
    if not missing:
        return columns
    for index, absent in missing.items():
        columns[index][absent] = rng.choice(columns[index][~absent], absent.sum())
    # Curves are used as far as there are rows to fit them.
    width = int(np.clip(len(columns[0]) / len(columns) / 25, 1, 6))

    def features(index: int) -> Floats:
        column = EncodedColumn.of(columns[index], discrete[index], None, rng)
        return column.features if column.discrete else column.features[:, :width]

    blocks = [features(index) for index in range(len(columns))]
    for _ in range(ROUNDS):
        for index, absent in missing.items():
            design = np.hstack([np.ones((len(absent), 1)), *blocks[:index], *blocks[index + 1 :]])
            observed, target = design[~absent], blocks[index][~absent, : 4 if discrete[index] else 1]
            fitted = design @ np.linalg.solve(observed.T @ observed + np.eye(observed.shape[1]), observed.T @ target)
            # Ties are broken at random, or a few rows would give all the values.
            fitted += rng.normal(0, 1e-6, fitted.shape)
            donors = min(DONORS, len(observed))
            nearest = KDTree(fitted[~absent]).query(fitted[absent], range(1, donors + 1))[1]
            chosen = nearest[np.arange(len(nearest)), rng.integers(donors, size=len(nearest))]
            columns[index][absent] = columns[index][~absent][chosen]
            blocks[index] = features(index)
    return columns
