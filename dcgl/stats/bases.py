"""Basis expansions of columns (splines, polynomials, indicators, interactions), and least squares on them.

The sizes of the bases are local heuristics: they grow with the rows, so that bias falls while variance stays small.
"""

from collections.abc import Sequence
from functools import cached_property, reduce
from itertools import combinations
from math import comb, prod

import numpy as np

from dcgl.arrays import Floats, Indices
from dcgl.model.dates import calendar_columns
from dcgl.stats.cells import cells_of
from dcgl.stats.design import Design, products, whitener

FEW_VALUES = 8
"""A number with at most so many values is treated as discrete."""
GROUPS = 12
"""Into how many groups a name's levels are pooled, where it is tested or modifies an effect."""
MAX_FEATURES = 160
MAX_INDICATORS = 200
MAX_SWEEPS, SWEEP_TOLERANCE = 100, 1e-7
"""When alternating projections stop. The tolerance is a share of each column's size."""


class Variable:
    """A column with no missing cell. Features are [rows, features], and do not depend on its units."""

    def __init__(self, values: Floats, share: Floats, nominal: bool = False, date: bool = False) -> None:
        self.date = date
        self.distinct, self.index = np.unique(values, return_inverse=True)
        self.frequencies = np.bincount(self.index, share)
        self.nominal = nominal and len(self.distinct) > 2
        self.is_discrete = nominal or len(self.distinct) <= FEW_VALUES
        self._ranks = self.frequencies.cumsum() - self.frequencies / 2
        centred = self.distinct - self.frequencies @ self.distinct
        self._standard = centred / (np.sqrt(self.frequencies @ centred**2) or 1.0)

    @cached_property
    def raw(self) -> Floats:
        """[rows, 1]: the values, standardised."""
        return self._standard[self.index, None]

    @cached_property
    def normal_score(self) -> Floats:
        """[rows, 1]: the Normal score of the rank (van der Waerden's)."""
        from scipy.special import ndtri

        return ndtri(self._ranks)[self.index, None]

    @property
    def calendar(self) -> Floats:
        """The weekday, season and hour of a date, which no smooth function of it follows. Nothing for a number."""
        if not self.date:
            return np.empty((len(self.index), 0))
        columns = np.column_stack(calendar_columns(np, self.distinct))
        return columns[:, np.ptp(columns, axis=0) > 0][self.index]

    def polynomials(self, count: int) -> Floats:
        """Legendre polynomials of the rank, at most `count` of them, from the second degree on."""
        degree = min(count + 1, len(self.distinct) - 1)
        return np.polynomial.legendre.legvander(2 * self._ranks - 1, degree)[self.index, 2:]

    def indicators(self, max_groups: int) -> Floats:
        """Dummy variables for every level but the commonest. Past `max_groups`, levels are pooled in turn."""
        group = np.argsort(np.argsort(-self.frequencies, kind="stable")) % max_groups
        return (group[self.index, None] == np.arange(1, group.max() + 1)).astype(float)

    def low_order(self, count: int) -> Floats:
        """A few low-order features, for use in interactions: the value and polynomials of its rank, or dummies."""
        return self.indicators(2 * count + 1) if self.nominal else np.hstack([self.raw, self.polynomials(count - 1)])

    def splines(self, count: int) -> Floats:
        """About `count` features that span the smooth functions: cubic B-splines with knots far into both tails."""
        from scipy.interpolate import BSpline
        from scipy.special import ndtr

        if self.is_discrete:
            return self.indicators(MAX_INDICATORS)
        if count < 6:
            return np.hstack([self.raw, self.normal_score, self.polynomials(3)])[:, :count]
        reach = min(2.5, np.sqrt(count - 5) * 0.8)
        inner = self._standard[np.searchsorted(self.frequencies.cumsum(), ndtr(np.linspace(-reach, reach, count - 4)))]
        knots = np.pad(np.unique([self._standard[0], *inner, self._standard[-1]]), 3, mode="edge")
        return np.hstack([BSpline.design_matrix(self._standard, knots, 3).toarray()[self.index, 1:], self.normal_score])


def series_regression(given: Sequence[Variable], design: Design) -> "Projection":
    """The series regression on these variables: an intercept for each cell of the discrete ones, splines of the others,
    and interactions as far as the rows allow."""
    rows = len(design.share)
    budget = int(min(design.units / 6, 5 * np.sqrt(design.units), MAX_FEATURES))
    discrete = sorted((v for v in given if v.is_discrete), key=lambda v: -len(v.distinct))
    if cells_of((v.index for v in discrete), rows).max() > design.units / (3 if len(discrete) == len(given) else 8):
        discrete = discrete[:1]
    crossed = [v for v in given if v.nominal and len(v.distinct) > MAX_INDICATORS and v not in discrete]
    expanded = [v for v in given if v not in discrete and v not in crossed]
    width = int(np.clip(0.6 * budget / max(len(expanded), 1), 1, 2 + 2 * design.units**0.25))
    features: dict[tuple[Variable, ...], Floats] = {(v,): np.hstack([v.splines(width), v.calendar]) for v in expanded}
    for order, sizes in ((2, (6, 4, 3, 2, 1)), (3, (2, 1))):
        room = budget - sum(block.shape[1] for block in features.values())
        features |= _interactions(given, discrete, order, sizes, room)
    cells = cells_of([v.index for v in discrete], rows)
    columns = np.hstack([np.empty((rows, 0)), *features.values()])
    return Projection(columns, design.share, cells, crossed=[v.index for v in crossed])


def _interactions(
    given: Sequence[Variable], absorbed: Sequence[Variable], order: int, sizes: Sequence[int], room: int
) -> dict[tuple[Variable, ...], Floats]:
    """The products of `order` variables' features, of the largest size that there is room for."""
    if comb(len(given), order) - comb(len(absorbed), order) > room:
        return {}
    groups = [group for group in combinations(given, order) if not all(v in absorbed for v in group)]
    for size in sizes if groups else ():
        coarse = {v: v.low_order(size) for v in given}
        if sum(prod(coarse[v].shape[1] for v in group) for group in groups) <= room:
            return {group: reduce(products, (coarse[v] for v in group)) for group in groups}
    return {}


class Projection:
    """Weighted least squares on features, with an intercept for each cell, after any `earlier` projection.

    Each of the `crossed` groupings has intercepts too, which alternating projections take out (Gaure 2013).
    """

    def __init__(
        self,
        features: Floats,
        share: Floats,
        cells: Indices | None = None,
        earlier: "Projection | None" = None,
        crossed: Sequence[Indices] = (),
    ) -> None:
        from scipy.sparse import csr_array

        self.share, self.earlier = share, earlier
        self.cells = np.zeros(len(share), dtype=int) if cells is None else cells
        self.groupings = [
            (group, csr_array((share / np.bincount(group, share)[group], (group, np.arange(len(share))))))
            for group in (self.cells, *crossed)
        ]
        """Each with the matrix that takes a column to its groups' means."""
        scales = np.sqrt(np.einsum("i,ij,ij->j", share, features, features)) + 1e-300
        self.features = self._partialled(features)
        weighted = self.features * np.sqrt(share)[:, None]
        self.whitener = whitener(weighted.T @ weighted / np.outer(scales, scales), 1e-11) / scales[:, None]
        self.rank: int = self.whitener.shape[1] + (earlier.rank if earlier else int(self.cells.max()) + 1)
        self.rank += sum(int(group.max()) for group in crossed)

    def extended(self, features: Floats) -> "Projection":
        """The projection onto these features as well, by the Frisch-Waugh-Lovell theorem."""
        return Projection(features, self.share, earlier=self)

    def residuals(self, targets: Floats) -> Floats:
        """[rows, targets]: each target less its fitted values."""
        targets = self._partialled(targets)
        moments = self.features.T @ (targets * self.share[:, None])
        return targets - self.features @ (self.whitener @ (self.whitener.T @ moments))

    def _partialled(self, values: Floats) -> Floats:
        if self.earlier:
            return self.earlier.residuals(values)
        for _ in range(MAX_SWEEPS if self.groupings[1:] else 1):
            before = values
            for group, means in self.groupings:
                values = values - (means @ values)[group]
            if self.groupings[1:] and (abs(values - before) <= SWEEP_TOLERANCE * abs(before).max(0, initial=0)).all():
                break
        return values
