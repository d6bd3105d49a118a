"""Features of columns, and least squares on them."""

from collections.abc import Sequence
from functools import cached_property, reduce
from itertools import combinations
from math import comb, prod

import numpy as np

from dcgl.arrays import Floats, Indices
from dcgl.stats.design import Design, whitener

FEW_VALUES = 8
GROUPS = 12
MAX_FEATURES = 160
MAX_INDICATORS = 200


class Variable:
    """A column with no missing cell. Features are [rows, features], and do not depend on its units."""

    def __init__(self, values: Floats, share: Floats, nominal: bool = False) -> None:
        self.distinct, self.index = np.unique(values, return_inverse=True)
        self.tally = np.bincount(self.index, share)
        self.nominal = nominal and len(self.distinct) > 2
        self.is_discrete = nominal or len(self.distinct) <= FEW_VALUES
        self._ranks = self.tally.cumsum() - self.tally / 2
        centred = self.distinct - self.tally @ self.distinct
        self._standard = centred / (np.sqrt(self.tally @ centred**2) or 1.0)

    @cached_property
    def raw(self) -> Floats:
        return self._standard[self.index, None]

    @cached_property
    def score(self) -> Floats:
        """The normal score of the rank."""
        from scipy.special import ndtri

        return ndtri(self._ranks)[self.index, None]

    def curves(self, count: int) -> Floats:
        """Polynomials of the rank, from the second degree on."""
        degree = min(count + 1, len(self.distinct) - 1)
        return np.polynomial.legendre.legvander(2 * self._ranks - 1, degree)[self.index, 2:]

    def indicators(self, most: int) -> Floats:
        """Of every level but the commonest. Past `most`, levels are dealt to the groups in turn."""
        group = np.argsort(np.argsort(-self.tally, kind="stable")) % most
        return (group[self.index, None] == np.arange(1, group.max() + 1)).astype(float)

    def coarse(self, count: int) -> Floats:
        """The few features that say most."""
        return self.indicators(2 * count + 1) if self.nominal else np.hstack([self.raw, self.curves(count - 1)])

    def fine(self, count: int) -> Floats:
        """About `count` features that span the smooth functions: cubic splines with knots far into both tails."""
        from scipy.interpolate import BSpline
        from scipy.special import ndtr

        if self.is_discrete:
            return self.indicators(MAX_INDICATORS)
        if count < 6:
            return np.hstack([self.raw, self.score, self.curves(3)])[:, :count]
        reach = min(2.5, np.sqrt(count - 5) * 0.8)
        inner = self._standard[np.searchsorted(self.tally.cumsum(), ndtr(np.linspace(-reach, reach, count - 4)))]
        knots = np.pad(np.unique([self._standard[0], *inner, self._standard[-1]]), 3, mode="edge")
        return np.hstack([BSpline.design_matrix(self._standard, knots, 3).toarray()[self.index, 1:], self.score])


def products(a: Floats, b: Floats) -> Floats:
    return np.einsum("ij,ik->ijk", a, b).reshape(len(a), -1)


def cells_of(variables: Sequence[Variable], rows: int) -> Indices:
    """A number for each combination of values that occurs."""
    cells = np.zeros(rows, dtype=int)
    for variable in variables:
        cells = cells * len(variable.distinct) + variable.index
        cells = np.unique(cells, return_inverse=True)[1] if cells.max() > 4 * rows else _renumbered(cells)
    return cells


def _renumbered(cells: Indices) -> Indices:
    return ((np.bincount(cells) > 0).cumsum() - 1)[cells]


def flexible(given: Sequence[Variable], design: Design, without: Variable | None = None) -> "Projection":
    """Onto as many functions of the variables as the rows can bear: cells, splines and interactions.

    Those that read `without` are left out, and the others stay as they would be with it.
    """
    rows = len(design.share)
    budget = int(min(design.units / 6, 5 * np.sqrt(design.units), MAX_FEATURES))
    discrete = sorted((each for each in given if each.is_discrete), key=lambda each: -len(each.distinct))
    if cells_of(discrete, rows).max() > design.units / (3 if len(discrete) == len(given) else 8):
        discrete = discrete[:1]
    rest = [each for each in given if each not in discrete]
    each_gets = int(np.clip(0.6 * budget / max(len(rest), 1), 1, 2 + 2 * design.units**0.25))
    features: dict[tuple[Variable, ...], Floats] = {(each,): each.fine(each_gets) for each in rest}
    for order, sizes in ((2, (6, 4, 3, 2, 1)), (3, (2, 1))):
        room = budget - sum(each.shape[1] for each in features.values())
        features |= _interactions(given, discrete, order, sizes, room)
    kept = [each for group, each in features.items() if without not in group]
    cells = cells_of([each for each in discrete if each is not without], rows)
    return Projection(np.hstack([np.empty((rows, 0)), *kept]), design.share, cells)


def _interactions(
    given: Sequence[Variable], absorbed: Sequence[Variable], order: int, sizes: Sequence[int], room: int
) -> dict[tuple[Variable, ...], Floats]:
    """The products of `order` variables' features, of the largest size that there is room for."""
    if comb(len(given), order) - comb(len(absorbed), order) > room:
        return {}
    groups = [group for group in combinations(given, order) if not all(each in absorbed for each in group)]
    for size in sizes if groups else ():
        coarse = {each: each.coarse(size) for each in given}
        if sum(prod(coarse[each].shape[1] for each in group) for group in groups) <= room:
            return {group: reduce(products, (coarse[each] for each in group)) for group in groups}
    return {}


class Projection:
    """Weighted least squares on features, with an intercept for each cell, after any `earlier` projection."""

    def __init__(
        self, features: Floats, share: Floats, cells: Indices | None = None, earlier: "Projection | None" = None
    ) -> None:
        from scipy.sparse import csr_array

        self.share, self.earlier = share, earlier
        self.cells = np.zeros(len(share), dtype=int) if cells is None else cells
        within = share / np.bincount(self.cells, share)[self.cells]
        self.means = csr_array((within, (self.cells, np.arange(len(share)))))
        scales = np.sqrt(np.einsum("i,ij,ij->j", share, features, features)) + 1e-300
        self.features = self._prepared(features)
        rooted = self.features * np.sqrt(share)[:, None]
        self.whitener = whitener(rooted.T @ rooted / np.outer(scales, scales), 1e-11) / scales[:, None]
        self.rank: int = self.whitener.shape[1] + (earlier.rank if earlier else int(self.cells.max()) + 1)

    def extended(self, features: Floats) -> "Projection":
        return Projection(features, self.share, earlier=self)

    def residuals(self, targets: Floats) -> Floats:
        targets = self._prepared(targets)
        moments = self.features.T @ (targets * self.share[:, None])
        return targets - self.features @ (self.whitener @ (self.whitener.T @ moments))

    def _prepared(self, values: Floats) -> Floats:
        return self.earlier.residuals(values) if self.earlier else values - (self.means @ values)[self.cells]
