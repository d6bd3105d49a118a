"""Local polynomial regression at a boundary, with a triangular kernel, and the choice of its bandwidths.

The bandwidths and the bias correction are those of Calonico, Cattaneo and Titiunik (2014).
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from dcgl.arrays import Flags, Floats, Indices
from dcgl.stats.student import t_widening

MIN_ROWS = 10
"""The fewest rows that a side, and any window on it, may have. A judgement: three to a coefficient of a parabola."""
MIN_VALUES = 3
"""The fewest values of the score likewise, since the bias is measured by a parabola."""
RARE_SHARE, FEW_EVENTS = 0.2, 100
"""Judgements: events are rare in a window if they are no more than this share of its rows, and fewer than so many."""
_QUARTIC = 4
_RULE_OF_THUMB = 2.576
"""The constant of the Normal-reference bandwidth of a triangular kernel."""


@dataclass(frozen=True)
class Side:
    """The records on one side of a threshold, nearest first. Each array is [records], and `columns` [records, k]."""

    records: Indices
    """Their places in the dataset."""
    distance: Floats
    weight: Floats
    count: Floats
    """How many rows each record stands for."""
    cluster: Indices | None
    columns: Floats
    min_rows: int = MIN_ROWS
    """The fewest that a window may have."""

    def where(self, kept: Flags) -> "Side":
        cluster = None if self.cluster is None else self.cluster[kept]
        distance, weight, count = self.distance[kept], self.weight[kept], self.count[kept]
        return Side(self.records[kept], distance, weight, count, cluster, self.columns[kept])

    def with_columns(self, columns: Floats) -> "Side":
        return replace(self, columns=columns)

    @cached_property
    def values(self) -> Floats:
        """The distinct distances, ascending."""
        return self.distance[np.diff(self.distance, prepend=-1) > 0]

    @cached_property
    def _rows(self) -> Floats:
        return self.count.cumsum()

    @property
    def is_enough(self) -> bool:
        return self.count.sum() >= MIN_ROWS and len(self.values) >= MIN_VALUES

    @property
    def extent(self) -> float:
        """The bandwidth that covers the side, but for scores over three times as far out as its ninth decile. That is a
        heuristic: a few outlying scores would flatten any polynomial over the whole side."""
        decile = self.distance[self._rows.searchsorted(0.9 * self._rows[-1])]
        return max(min(self.least_bandwidth(len(self.values)), 3 * decile), self.least_bandwidth(2 * _QUARTIC))

    def within(self, bandwidth: float) -> int:
        """How many records have weight under this bandwidth."""
        return int(self.distance.searchsorted(bandwidth))

    def least_bandwidth(self, values: int) -> float:
        """The least bandwidth that gives weight to so many values and to `min_rows` rows, or to all that there are."""
        enough_rows = self.distance[min(int(self._rows.searchsorted(self.min_rows)), len(self.count) - 1)]
        values = max(values, int(self.values.searchsorted(enough_rows)) + 1)
        if values < len(self.values):
            return float(self.values[values])
        return float(self.values[-1] + np.ptp(self.values) / (len(self.values) - 1))

    def kernel(self, bandwidth: float) -> Floats:
        """The weights of the records `within` the bandwidth."""
        size = self.within(bandwidth)
        return self.weight[:size] * (1 - self.distance[:size] / bandwidth)

    def totals(self, parts: Floats) -> Floats:
        """From the first records' shares in some sums, [records, k], terms whose squares add up to their variances."""
        if self.cluster is None:
            return parts / np.sqrt(self.count[: len(parts), None])
        return np.column_stack([np.bincount(self.cluster[: len(parts)], part) for part in parts.T])


@dataclass(frozen=True)
class LocalFit:
    """A polynomial in the distance, fitted to each column of a side over the records within the bandwidth."""

    side: Side
    order: int
    bandwidth: float

    @cached_property
    def _powers(self) -> Floats:
        """[order + 1, records], of the distance in bandwidths."""
        scaled = self.side.distance[: self.side.within(self.bandwidth)] / self.bandwidth
        powers = np.ones((self.order + 1, len(scaled)))
        for power in range(self.order):
            np.multiply(powers[power], scaled, out=powers[power + 1])
        return powers

    @cached_property
    def _weighted(self) -> Floats:
        return self._powers * self.side.kernel(self.bandwidth)

    @cached_property
    def _gram(self) -> Floats:
        return self._weighted @ self._powers.T

    @cached_property
    def _solver(self) -> Floats:
        return np.linalg.pinv(self._gram, hermitian=True) @ self._weighted

    def weights(self, power: int) -> Floats:
        """[records]: the coefficient of this power of the distance is their product with a column."""
        return self._solver[power] / self.bandwidth**power

    def coefficient(self, power: int) -> Floats:
        """[k]: the coefficient of this power of the distance, in the fit to each column."""
        return self.weights(power) @ self.side.columns[: self._powers.shape[1]]

    def bias_constant(self, power: int) -> float:
        """The bias of that coefficient, for each unit of the coefficient of the first power that the fit lacks."""
        return float(self.weights(power) @ (self._powers[-1] * self._powers[1])) * self.bandwidth ** (self.order + 1)

    def variance(self, power: int) -> Floats:
        """[k]: the sandwich estimate for that coefficient, or its `least_variance` if that is more."""
        sandwich = np.square(self.side.totals(self.weights(power)[:, None] * self.adjusted_residuals)).sum(0)
        return np.maximum(sandwich, self.least_variance(self.weights(power)))

    def least_variance(self, weights: Floats) -> Floats:
        """[k]: a floor on the variance of a weighted sum of the window's records, for rare events; and otherwise 0.

        An event is a value other than the usual one. Whether a few happen to lie near the threshold decides both the
        estimate and its sandwich variance. So the noise is pooled over the window, with one more event of the side's
        mean size. A local heuristic after Agresti and Coull (1998), checked by simulation.
        """
        side, count = self.side, self.side.count[: len(weights)]
        usual = np.median(side.columns[: MIN_ROWS + 1], axis=0)
        events = count @ (side.columns[: len(weights)] != usual)
        is_rare = (events <= RARE_SHARE * count.sum()) & (events < FEW_EVENTS)
        if not is_rare.any():
            return np.zeros(len(usual))
        squares = np.square(side.columns - usual).sum(0) / (side.columns != usual).sum(0).clip(1)
        noise = (count @ self.residuals**2 + squares) / count.sum()
        return np.where(is_rare, noise * (weights**2 / count).sum(), 0)

    @cached_property
    def residuals(self) -> Floats:
        """[records, k]. Those of a constant column are exactly 0."""
        columns = self.side.columns[: self._powers.shape[1]] - self.side.columns[0]
        return columns - self._powers.T @ (self._solver @ columns)

    @cached_property
    def adjusted_residuals(self) -> Floats:
        """[records, k]: each row's residual from the fit without that row (HC3), or without its cluster (CR3)."""
        size, side = self._powers.shape[1], self.side
        if side.cluster is None:
            leverage = np.einsum("pr,pr->r", self._powers, self._solver) / side.count[:size]
            return self.residuals / (1 - leverage).clip(min=0.1)[:, None]
        cluster = np.unique(side.cluster[:size], return_inverse=True)[1]

        def by_cluster(right: Floats) -> Floats:
            sums = [[np.bincount(cluster, left * other) for other in right] for left in self._weighted]
            return np.moveaxis(np.array(sums), 2, 0)

        # The factor keeps a direction that one cluster decides from being singular.
        shifts = np.linalg.solve(self._gram - 0.999 * by_cluster(self._powers), by_cluster(self.residuals.T))
        return self.residuals + np.einsum("pr,rpk->rk", self._powers, shifts[cluster])


@dataclass(frozen=True)
class Bandwidths:
    main: float
    """The bandwidth of the local line."""
    bias: float
    """The bandwidth of the parabola that measures the line's bias. It is at least `main`."""
    is_coarse: bool = False
    """Whether the values of the score are too far apart for a bandwidth as small as the curvature asks."""


def pilot_bandwidth(sides: Sequence[Side]) -> float:
    """The Normal-reference bandwidth, for as many observations as the score has values."""
    score = np.concatenate([side.distance * (-1) ** place for place, side in enumerate(sides)])
    count = np.concatenate([side.count for side in sides])
    deviation = np.sqrt(np.cov(score, aweights=count))
    quartiles = np.quantile(score, [0.25, 0.75], weights=count, method="inverted_cdf")
    spread = min(deviation, np.ptp(quartiles) / 1.349 or deviation)
    bandwidth = _RULE_OF_THUMB * spread * sum(len(side.values) for side in sides) ** -0.2
    return max(float(bandwidth), *(side.least_bandwidth(2 * _QUARTIC) for side in sides))


def bandwidths(sides: Sequence[Side]) -> Bandwidths:
    """The bandwidths that minimise the mean squared error of the jump between two sides, or of the limit from one.

    Each order's bias is measured by a fit of the next order, at the bandwidth that was found for that, from a quartic
    over the whole side down to the line. The columns share the least of their bandwidths (Imbens and Lemieux 2008).
    """

    def least(values: int) -> float:
        return max(side.least_bandwidth(values) for side in sides)

    if min(len(side.values) for side in sides) <= _QUARTIC:
        return Bandwidths(least(MIN_VALUES), least(MIN_VALUES), is_coarse=True)
    whole = [side.extent for side in sides]
    pilot = pilot_bandwidth(sides)
    columns = range(sides[0].columns.shape[1])
    pilots = {order: [LocalFit(side, order, pilot) for side in sides] for order in (1, 2, 3)}
    quartics = [LocalFit(side, _QUARTIC, reach) for side, reach in zip(sides, whole, strict=True)]
    cubic = _optimal(pilots[3], quartics, 3, regularised=False).clip(max=max(whole)).clip(min=least(5))

    def next_bandwidths(order: int, power: int, earlier: Floats) -> Floats:
        higher = ([LocalFit(side, order + 1, earlier[column]) for side in sides] for column in columns)
        optimal = [_optimal(pilots[order], fits, power)[column] for column, fits in enumerate(higher)]
        return np.minimum(optimal, max(whole))

    bias = next_bandwidths(2, 2, cubic)
    main = next_bandwidths(1, 0, bias.clip(min=least(4)))
    chosen = max(float(main.min()), least(MIN_VALUES))
    is_coarse = float(bias.min()) < max(side.values[MIN_VALUES - 1] for side in sides)
    return Bandwidths(chosen, max(float(bias.min()), chosen), is_coarse)


def _optimal(fits: Sequence[LocalFit], higher: Sequence[LocalFit], power: int, regularised: bool = True) -> Floats:
    """[k]: the bandwidth with the least mean squared error for the jump in one coefficient of the `fits`.

    The variance and the constant of the bias are scaled from the fits' own bandwidth. Regularising adds three times
    the variance of the bias to its square (Imbens and Kalyanaraman 2012), since a bias near 0 may be chance.
    """
    order, pilot = fits[0].order, fits[0].bandwidth
    signs = 1, -((-1) ** power)
    variance, bias, uncertainty = np.zeros((3, fits[0].side.columns.shape[1]))
    for sign, fit, next_order in zip(signs, fits, higher, strict=False):
        variance += fit.variance(power)
        bias += sign * fit.bias_constant(power) * next_order.coefficient(order + 1)
        if regularised:
            uncertainty += 3 * fit.bias_constant(power) ** 2 * next_order.variance(order + 1)
    with np.errstate(all="ignore"):
        ratio = (2 * power + 1) * variance / (2 * (order + 1 - power) * (bias**2 + uncertainty))
    return np.where(variance > 0, pilot * ratio ** (1 / (2 * order + 3)), np.inf)


@dataclass(frozen=True)
class BoundaryEstimate:
    """The limit of each column's mean at the threshold, from one side."""

    value: Floats
    """[k]: the intercept of the local line."""
    corrected: Floats
    """[k]: that, less its estimated bias."""
    weights: Floats
    """[records]: `corrected` is their product with the first records' columns."""
    influence: Floats
    """[records, k]: those records' shares in the error of `corrected`."""
    degrees_of_freedom: float
    """Satterthwaite's, for its variance, as if the noise were even and Normal."""

    def widening(self, units: float = np.inf) -> float:
        """How much wider its 95% interval is than one from so many independent observations."""
        return max(1.0, float(t_widening(self.degrees_of_freedom, units - 1)))


def boundary_estimate(side: Side, chosen: Bandwidths) -> BoundaryEstimate:
    """The local linear intercept, with the robust bias correction that a local parabola gives."""
    line, parabola = LocalFit(side, 1, chosen.main), LocalFit(side, 2, chosen.bias)
    weights = -line.bias_constant(0) * parabola.weights(2)
    weights[: side.within(chosen.main)] += line.weights(0)
    shares = weights**2 / side.count[: len(weights)]
    if side.cluster is None:
        degrees = shares.sum() ** 2 / (shares**2 / side.count[: len(weights)]).sum()
    else:
        degrees = shares.sum() ** 2 / np.square(np.bincount(side.cluster[: len(weights)], shares)).sum()
    influence = weights[:, None] * parabola.adjusted_residuals
    return BoundaryEstimate(line.coefficient(0), weights @ side.columns[: len(weights)], weights, influence, degrees)
