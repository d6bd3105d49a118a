"""A test of whether two columns are independent.

Each column is turned into features, and a score test asks whether any feature of one is correlated with any of the
other. Three sets of features share the level: one for a trend, one for a smooth curve, and one for any pattern.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from dcgl.data.cells import Floats
from dcgl.data.table import Table
from dcgl.model.domains import Domain
from dcgl.stats.design import design_of

SHARES = (0.5, 0.25, 0.25)
DEGREE = 4
GROUPS = 12


def p_value(table: Table, domains: Mapping[str, Domain], a: str, b: str) -> float:
    """The p-value of "a and b are independent", from the rows that have both."""
    rows = np.flatnonzero(~np.isnan(table.values[a]) & ~np.isnan(table.values[b]))
    if not len(rows):
        return 1.0
    rows, design = design_of(table, rows)
    left, right = (_features(table.values[name][rows], design.counts, domains[name].nominal) for name in (a, b))
    return min(1.0, *(design.test(x, y) / share for share, x, y in zip(SHARES, left, right, strict=True)))


def _features(values: Floats, counts: Floats, nominal: bool) -> Iterator[Floats]:
    """The three sets of [rows, features]: a normal score, polynomials of the rank, and indicators of groups."""
    from scipy.special import ndtri

    index = np.unique(values, return_inverse=True)[1]
    tally = np.bincount(index, counts)
    if nominal:
        # Levels are dealt to the groups in turn, commonest first.
        group = np.argsort(np.argsort(-tally, kind="stable")) % GROUPS
        yield from [np.eye(group.max() + 1)[group[index]]] * len(SHARES)
        return
    rank = (tally.cumsum() - tally / 2) / tally.sum()
    group = np.arange(len(tally)) if len(tally) <= GROUPS else (rank * GROUPS).astype(int)
    yield ndtri(rank)[index, None]
    yield np.polynomial.legendre.legvander(2 * rank - 1, min(DEGREE, len(tally) - 1))[index]
    yield np.eye(group.max() + 1)[group[index]]
