"""A column's features, none of which depends on its units."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.optimize import minimize
from scipy.special import ndtri

from dcgl.arrays import Floats, Indices
from dcgl.discovery.graphs import Marks

MAX_LEVELS = 24
WARP_GAIN = 0.02
"""In nats a row, how much nearer to Normal a change of scale must bring a column."""


@dataclass(frozen=True)
class Column:
    values: Floats
    """Standardised; or if it is discrete, codes from the commonest level on, with the rarest levels as one."""
    discrete: bool
    untied: Floats
    """The values with each tie spread over the gap around it, so that they have a density."""
    spike: Marks | None = None
    """The rows that hold a value which repeats often."""
    stretch: Floats | float = 0.0
    """If this is another column on a new scale, the log of the slope in each row."""

    @classmethod
    def of(cls, values: Floats, discrete: bool, spike: float | None, rng: np.random.Generator) -> "Column":
        distinct, index, tally = np.unique(values, return_inverse=True, return_counts=True)
        if discrete:
            codes = np.argsort(np.argsort(-tally, kind="stable")).clip(max=MAX_LEVELS - 1)[index].astype(float)
            return cls(codes, True, codes)
        distinct = distinct / np.abs(distinct).max()
        distinct = (distinct - distinct[index].mean()) / distinct[index].std()
        gaps = np.diff(distinct, prepend=-np.inf, append=np.inf)
        widths = np.minimum(gaps[:-1], gaps[1:]) * (tally > 1)
        untied = distinct[index] + widths[index] * rng.uniform(-0.5, 0.5, len(index))
        return cls(distinct[index], False, untied, None if spike is None else values == spike)

    @cached_property
    def codes(self) -> Indices:
        return self.values.astype(np.intp)

    @cached_property
    def levels(self) -> int:
        return int(self.codes.max()) + 1

    @cached_property
    def features(self) -> Floats:
        """Orthonormal, the simplest first: the value, its square and cube, and then waves in its rank."""
        if self.discrete:
            return orthonormal((self.codes[:, None] == np.arange(1, self.levels)).astype(float))
        waves = int(np.clip(1.1 * len(self.values) ** 0.25, 1, 9))
        spike = [] if self.spike is None else [self.spike]
        return orthonormal(np.column_stack([self.values, *spike, self.values**2, self.values**3, self._waves(waves)]))

    @cached_property
    def bounded(self) -> Floats:
        """Features that no wild value can dominate."""
        if self.discrete:
            return self.features
        return orthonormal(np.column_stack([ndtri(self._ranks), self._waves(5)[:, 1:]]))

    @cached_property
    def warped(self) -> "Column":
        """On the scale asinh((x - centre) / width) that brings it nearest to Normal. The log is a limit of these."""
        if self.discrete:
            return self
        smooth = self.untied if self.spike is None else self.untied[~self.spike]
        points = np.sort(smooth)[np.linspace(0, len(smooth) - 1, min(len(smooth), 500)).astype(int)]
        low, high = np.quantile(points, [0.25, 0.75])
        middle, spread = (low + high) / 2, max(high - low, 1e-9)

        def warp(values: Floats, at: Floats) -> tuple[Floats, Floats]:
            width = spread * np.exp(at[1])
            shifted = (values - middle - spread * at[0]) / width
            return np.arcsinh(shifted), -np.log(width * np.hypot(1, shifted))

        def loss(at: Floats) -> float:
            scaled, stretch = warp(points, at)
            return float(np.log(scaled.std() + 1e-300) - stretch.mean())

        ends = (points[[0, -1]] - middle) / spread
        starts = np.array([[0, 0], [ends[0] - 0.05, -3], [ends[1] + 0.05, -3]])
        start, options = min(starts, key=loss), {"xatol": 1e-2, "fatol": 1e-4}
        bounds = [(ends[0] - 10, ends[1] + 10), (-6, 3)]
        simplex = {"initial_simplex": start + np.array([[0, 0], [0.1, 0], [0, 0.5]])}
        best = minimize(loss, start, method="Nelder-Mead", bounds=bounds, options=options | simplex)
        if np.log(points.std() + 1e-300) - best.fun < WARP_GAIN + 5 / len(smooth):
            return self
        values, (untied, stretch) = warp(self.values, best.x)[0], warp(self.untied, best.x)
        mean, deviation = values.mean(), values.std()
        return Column(
            (values - mean) / deviation, False, (untied - mean) / deviation, self.spike, stretch - np.log(deviation)
        )

    @cached_property
    def _ranks(self) -> Floats:
        _, index, tally = np.unique(self.values, return_inverse=True, return_counts=True)
        return ((tally.cumsum() - tally / 2) / len(index))[index]

    def _waves(self, count: int) -> Floats:
        return np.cos(np.pi * self._ranks[:, None] * np.arange(1, count + 1))


def orthonormal(features: Floats) -> Floats:
    """Each feature less what the earlier ones explain, standardised. One of which nothing is left is dropped."""
    basis, size = np.ones((features.shape[1] + 1, len(features))), 1
    for feature in np.ascontiguousarray(features.T):
        rest = feature - (basis[:size] @ feature / len(feature)) @ basis[:size]
        if (length := np.linalg.norm(rest)) > 1e-6 * np.linalg.norm(feature):
            basis[size], size = rest * (np.sqrt(len(rest)) / length), size + 1
    return basis[1:size].T
