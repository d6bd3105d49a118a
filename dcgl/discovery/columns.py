"""A column as the searches read it, with basis expansions that do not depend on its units."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.optimize import minimize
from scipy.special import ndtri

from dcgl.arrays import Flags, Floats, Indices

MAX_LEVELS = 24
"""The most levels that a discrete column keeps. The last stands for all the rarest."""
MIN_TRANSFORM_GAIN = 0.02
"""In nats a row, how much nearer to Normal a transformation must bring a column."""


@dataclass(frozen=True)
class EncodedColumn:
    values: Floats
    """Standardised; or if it is discrete, codes from the commonest level on, with the rarest levels as one."""
    discrete: bool
    jittered: Floats
    """The values jittered (dequantised): each tie is spread over the gap around it, so that they have a density."""
    spike: Flags | None = None
    """The rows on a point mass: a value that repeats often."""
    log_jacobian: Floats | float = 0.0
    """If this is a transformation of another column, the log Jacobian in each row."""

    @classmethod
    def of(cls, values: Floats, discrete: bool, spike: float | None, rng: np.random.Generator) -> "EncodedColumn":
        """From raw values with no missing cell. `spike` is the place of a point mass, if there is one."""
        distinct, index, counts = np.unique(values, return_inverse=True, return_counts=True)
        if discrete:
            codes = np.argsort(np.argsort(-counts, kind="stable")).clip(max=MAX_LEVELS - 1)[index].astype(float)
            return cls(codes, True, codes)
        distinct = distinct / np.abs(distinct).max()
        distinct = (distinct - distinct[index].mean()) / distinct[index].std()
        gaps = np.diff(distinct, prepend=-np.inf, append=np.inf)
        widths = np.minimum(gaps[:-1], gaps[1:]) * (counts > 1)
        jittered = distinct[index] + widths[index] * rng.uniform(-0.5, 0.5, len(index))
        return cls(distinct[index], False, jittered, None if spike is None else values == spike)

    @cached_property
    def codes(self) -> Indices:
        return self.values.astype(np.intp)

    @cached_property
    def levels(self) -> int:
        return int(self.codes.max()) + 1

    @cached_property
    def features(self) -> Floats:
        """[rows, features], orthonormal, the simplest first: the value, its square and cube, cosines of its rank."""
        if self.discrete:
            return orthonormal((self.codes[:, None] == np.arange(1, self.levels)).astype(float))
        cosines = int(np.clip(1.1 * len(self.values) ** 0.25, 1, 9))
        spike = [] if self.spike is None else [self.spike]
        powers = [self.values**2, self.values**3]
        return orthonormal(np.column_stack([self.values, *spike, *powers, self._cosines(cosines)]))

    @property
    def linear(self) -> Floats:
        """[rows, features] for a linear model: the value, or the dummy variables."""
        return self.features if self.discrete else self.features[:, :1]

    @cached_property
    def bounded(self) -> Floats:
        """[rows, features], orthonormal and robust to outliers: the rank's Normal score, and its cosines."""
        if self.discrete:
            return self.features
        return orthonormal(np.column_stack([ndtri(self._ranks), self._cosines(5)[:, 1:]]))

    @cached_property
    def transformed(self) -> "EncodedColumn":
        """Under Johnson's (1949) transformation asinh((x - centre) / width), fitted by maximum likelihood to make it
        Normal. The log is a limit of these. It is the column itself if that gains too little."""
        if self.discrete:
            return self
        smooth = self.jittered if self.spike is None else self.jittered[~self.spike]
        points = np.sort(smooth)[np.linspace(0, len(smooth) - 1, min(len(smooth), 500)).astype(int)]
        low, high = np.quantile(points, [0.25, 0.75])
        middle, spread = (low + high) / 2, max(high - low, 1e-9)

        def transform(values: Floats, parameters: Floats) -> tuple[Floats, Floats]:
            width = spread * np.exp(parameters[1])
            shifted = (values - middle - spread * parameters[0]) / width
            return np.arcsinh(shifted), -np.log(width * np.hypot(1, shifted))

        def loss(parameters: Floats) -> float:
            scaled, log_jacobian = transform(points, parameters)
            return float(np.log(scaled.std() + 1e-300) - log_jacobian.mean())

        ends = (points[[0, -1]] - middle) / spread
        starts = np.array([[0, 0], [ends[0] - 0.05, -3], [ends[1] + 0.05, -3]])
        start = min(starts, key=loss)
        options = {"xatol": 1e-2, "fatol": 1e-4}
        bounds = [(ends[0] - 10, ends[1] + 10), (-6, 3)]
        simplex = {"initial_simplex": start + np.array([[0, 0], [0.1, 0], [0, 0.5]])}
        best = minimize(loss, start, method="Nelder-Mead", bounds=bounds, options=options | simplex)
        if np.log(points.std() + 1e-300) - best.fun < MIN_TRANSFORM_GAIN + 5 / len(smooth):
            return self
        values, (jittered, log_jacobian) = transform(self.values, best.x)[0], transform(self.jittered, best.x)
        mean, deviation = values.mean(), values.std()
        values, jittered = (values - mean) / deviation, (jittered - mean) / deviation
        return EncodedColumn(values, False, jittered, self.spike, log_jacobian - np.log(deviation))

    @cached_property
    def _ranks(self) -> Floats:
        _, index, tally = np.unique(self.values, return_inverse=True, return_counts=True)
        return ((tally.cumsum() - tally / 2) / len(index))[index]

    def _cosines(self, count: int) -> Floats:
        return np.cos(np.pi * self._ranks[:, None] * np.arange(1, count + 1))


def orthonormal(features: Floats) -> Floats:
    """Gram-Schmidt on [rows, features], after a constant. A feature that the earlier ones span is dropped."""
    basis = np.ones((features.shape[1] + 1, len(features)))
    size = 1
    for feature in np.ascontiguousarray(features.T):
        residual = feature - (basis[:size] @ feature / len(feature)) @ basis[:size]
        if (length := np.linalg.norm(residual)) > 1e-6 * np.linalg.norm(feature):
            basis[size], size = residual * (np.sqrt(len(residual)) / length), size + 1
    return basis[1:size].T
