"""Fills missing cells by chained equations, each with the value of a row that the other columns make alike."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial import KDTree

from dcgl.arrays import Floats
from dcgl.discovery.columns import Column

ROUNDS = 6
DONORS = 5


def filled(columns: Sequence[Floats], discrete: Sequence[bool], rng: np.random.Generator) -> list[Floats]:
    gaps = {index: absent for index, each in enumerate(columns) if (absent := np.isnan(each)).any()}
    columns = [each.copy() for each in columns]
    if not gaps:
        return columns
    for index, absent in gaps.items():
        columns[index][absent] = rng.choice(columns[index][~absent], absent.sum())
    # Curves are used as far as there are rows to fit them.
    width = int(np.clip(len(columns[0]) / len(columns) / 25, 1, 6))

    def features(index: int) -> Floats:
        return Column.of(columns[index], discrete[index], None, rng).features[:, : None if discrete[index] else width]

    blocks = [features(index) for index in range(len(columns))]
    for _ in range(ROUNDS):
        for index, absent in gaps.items():
            design = np.hstack([np.ones((len(absent), 1)), *blocks[:index], *blocks[index + 1 :]])
            seen, target = design[~absent], blocks[index][~absent, : 4 if discrete[index] else 1]
            fitted = design @ np.linalg.solve(seen.T @ seen + np.eye(seen.shape[1]), seen.T @ target)
            # Ties are broken at random, or a few rows would give all the values.
            fitted += rng.normal(0, 1e-6, fitted.shape)
            donors = min(DONORS, len(seen))
            near = KDTree(fitted[~absent]).query(fitted[absent], range(1, donors + 1))[1]
            chosen = near[np.arange(len(near)), rng.integers(donors, size=len(near))]
            columns[index][absent] = columns[index][~absent][chosen]
            blocks[index] = features(index)
    return columns
