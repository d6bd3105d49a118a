"""Cheap diagnostics on held-out residuals, which say what is worth fitting. Held-out likelihood says what is kept."""

from dataclasses import dataclass
from functools import cached_property
from math import inf, pi, sqrt

import scipy.special
import torch
from torch import Tensor

from dcgl.estimation.families.subsample import Subsample
from dcgl.estimation.mestimator import Quadratic, maximise
from dcgl.estimation.weighted import quantiles, whitening
from dcgl.nn.bases.network import squash
from dcgl.nn.seeds import normal
from dcgl.units import Ranked
from dcgl.units.scores import below

MAX_ROWS = 4096
ROWS_PER_COLUMN = 40
"""With fewer rows for each feature, a rough fit reads the pilot mean alone."""
RANDOM_COLUMNS = 24
SIGNIFICANCE = 0.003
"""The level of the score tests. It is low because each factor takes many."""
NON_NORMAL_Z = 2.5
BIAS_Z = 3.0
STRONG_MISFIT = 0.05
"""The nats a row beyond which a difference of shape is plain."""
EM_STEPS = 20
SEPARATION = 3.0
"""How many of their standard deviations two modes must be apart."""
LEAST_DISTANCE = 0.04
"""The Kolmogorov distance under which a misfit is not reported, however many rows show it."""
CRITICAL_DISTANCE = 1.95
"""The 0.1% point of Kolmogorov's distribution."""


@dataclass(frozen=True)
class Misfit:
    """How held-out ranks differ from uniform. Each field is 0 if chance explains it."""

    marginal: float = 0.0
    """About the nats a row that a better shape would gain."""
    conditional: float = 0.0
    """About the nats a row that a shape would gain by varying with the parents."""
    distance: float = 0.0
    """The Kolmogorov distance of the ranks from uniform."""


@dataclass(frozen=True, eq=False)
class ResidualDiagnostics:
    """Score tests and rough fits around a pilot mean. Targets and results are [rows] of the sample."""

    sample: Subsample
    features: Tensor
    """[rows, features]: the encoded parents."""
    centre: Tensor
    """The held-out pilot mean."""
    rng: torch.Generator

    def smoothed(self, target: Tensor) -> Tensor:
        """The fitted values of a Gamma GLM of a positive target on cosines of the centre, and on the features if few.

        The design is orthonormal, so the information for Fisher scoring is the identity.
        """
        share, design = self._share, self._design
        mean = share @ target.clamp(min=1e-300)
        relative = target / mean

        def expand(coefficients: Tensor, _: Tensor) -> Quadratic:
            raw = coefficients @ design.T
            ratio = relative * (-raw).exp()
            return Quadratic(-(ratio + raw) @ share, ((ratio - 1) * share) @ design, torch.ones_like(coefficients))

        start = design.new_zeros(1, self.columns)
        optimum = maximise(expand, start, max_steps=12, tolerance=1e-4, solver=lambda _, __, gradient: gradient)
        return mean * (design @ optimum.point[0]).exp()

    def means(self, support: str) -> list[tuple[Tensor, int, tuple[float, float] | None]]:
        """Rough means for a family with this support, each with how many coefficients were fitted for it.

        One is the pilot mean itself. If that stays well inside the support, it comes with limits that keep it there.
        """
        value, centre = self.sample.value, self.centre
        if support == "real":
            return [(centre, 0, None)]
        smooth, floor = self.smoothed(value), float(centre.min()) / 4
        if support != "probability":
            limits = (floor, inf) if (centre > smooth / 2).all() else None
            return [(smooth, self.columns, None), (centre.maximum(smooth / 2), 0, limits)]
        smooth = smooth / (smooth + self.smoothed(1 - value))
        inside = centre.clamp(smooth / 2, (1 + smooth) / 2)
        limits = (floor, 1 - (1 - float(centre.max())) / 4) if (inside == centre).all() else None
        return [
            (torch.stack([1 - smooth, smooth], -1), self.columns, None),
            (torch.stack([1 - inside, inside], -1), 0, limits),
        ]

    @property
    def columns(self) -> int:
        """How many coefficients `smoothed` fits."""
        return self._design.shape[1]

    def varies(self, target: Tensor) -> bool:
        """Whether the mean of a positive target depends on the parents. For squared residuals this is Koenker's (1981)
        form of the Breusch-Pagan test, after winsorising the top 1%."""
        capped = target.minimum(quantiles(target, self.sample.weight, target.new_tensor([0.99])))
        capped = capped - self._share @ capped
        return self._dependence(capped[:, None] / (self._share @ capped**2 + 1e-300).sqrt()) > 0

    def looks_multiplicative(self) -> bool:
        """Whether the residuals' variance grows faster than a positive value's mean does: Park's (1966) test."""
        squares = (self.sample.value - self.centre) ** 2
        if not self.varies(squares):
            return False
        logs = torch.stack([self.smoothed(self.sample.value), self.smoothed(squares)]).log()
        covariance = logs.cov(aweights=self._share)
        return bool(covariance[0, 1] > covariance[0, 0])

    def looks_normal(self) -> bool:
        """Whether the residuals, over their rough spread, show neither skewness nor excess kurtosis."""
        residual = self.sample.value - self.centre
        scores = residual / self.smoothed(residual**2).sqrt()
        skewness = float(self._share @ scores**3)
        kurtosis = float(self._share @ scores**4) - 3
        return max(abs(skewness) / sqrt(6), kurtosis / sqrt(24)) * sqrt(self.sample.effective_size) < NON_NORMAL_Z

    def is_biased(self, mean: Tensor) -> bool:
        """Whether the values clearly differ from this mean, overall or where the centre is high or low."""
        high, residual = self.centre > self._share @ self.centre, self.sample.value - mean
        return any(abs(self.sample.z_statistic(residual * rows)) > BIAS_Z for rows in (high, ~high, True))

    def is_bimodal(self) -> bool:
        """Whether the values, or their residuals, are a mixture of two well separated Normals, fitted by EM."""
        both = torch.stack([self.sample.value, self.sample.value - self.centre])[:, None]
        both = both - (both @ self._share)[..., None]
        responsibilities = torch.cat([both < 0, both >= 0], 1).double()
        for _ in range(EM_STEPS):
            weights = responsibilities * self._share + 1e-300
            shares = weights.sum(2, keepdim=True)
            means = (weights * both).sum(2, keepdim=True) / shares
            variances = (weights * (both - means) ** 2).sum(2, keepdim=True) / shares + 1e-300
            responsibilities = (shares.log() - (variances.log() + (both - means) ** 2 / variances) / 2).softmax(1)
        return bool((means.diff(dim=1).abs() > SEPARATION * variances.mean(1, keepdim=True).sqrt()).any())

    def misfit(self, unit: Ranked) -> Misfit:
        """Neyman's (1937) smooth test of the ranks under the rows' held-out units, in a cosine basis, and Kolmogorov's.

        A value with mass is spread evenly over its ranks.
        """
        sample, share = self.sample, self._share
        low, high = (below(score).nan_to_num(0.5).expand(len(sample))[:, None] for score in unit.scores(sample.value))
        orders = torch.arange(1, 13, dtype=share.dtype, device=share.device)
        cosines = sqrt(2) * (pi * orders * (low + high) / 2).cos() * (orders * (high - low) / 2).sinc()
        marginal = max(self._gain((share @ cosines[:, :size]).square().sum(), size) for size in (4, 12))
        # The first cosine follows the median, which a mean that is right can miss without harm to the shape.
        conditional = self._dependence(cosines[:, 1:5] - share @ cosines[:, 1:5])
        levels = torch.linspace(0.025, 0.975, 39, dtype=share.dtype, device=share.device)
        distance = float((share @ ((levels - low) / (high - low + 1e-12)).clamp(0, 1) - levels).abs().max())
        critical = max(LEAST_DISTANCE, CRITICAL_DISTANCE / sqrt(min(sample.dataset.units, sample.effective_size)))
        return Misfit(marginal, conditional, distance if distance > critical else 0.0)

    @cached_property
    def _share(self) -> Tensor:
        return self.sample.weight / self.sample.weight.sum()

    @cached_property
    def _blocks(self) -> list[Tensor]:
        """The alternatives of the tests, each [rows, columns]: cosines of the centre's rank, the features, their
        squares, and random Fourier features (Rahimi and Recht 2007)."""
        if not self.features.shape[1]:
            return []
        ranks = torch.searchsorted(self.centre.sort().values, self.centre.contiguous()) / len(self.centre)
        cosines = (pi * ranks[:, None] * ranks.new_tensor([1, 2, 3])).cos().double()
        features = squash(self.features).double()
        mixing = normal((features.shape[1] + 1, RANDOM_COLUMNS), self.rng, features)
        fourier = (features @ mixing[1:] * 1.5 / sqrt(features.shape[1]) + pi * mixing[0]).cos()
        return [cosines, features, features**2, fourier]

    @cached_property
    def _bases(self) -> list[Tensor]:
        return [self._whitened(block - self._share @ block) for block in self._blocks]

    @cached_property
    def _design(self) -> Tensor:
        has_few_features = self.features.shape[1] * ROWS_PER_COLUMN <= self.sample.effective_size
        blocks = self._blocks[: 2 if has_few_features else 1]
        return self._whitened(torch.cat([torch.ones_like(self.centre)[:, None], *blocks], 1))

    def _whitened(self, columns: Tensor) -> Tensor:
        """A basis of the columns' span that is orthonormal under the rows' shares."""
        return columns @ whitening((columns.T * self._share) @ columns)

    def _dependence(self, scores: Tensor) -> float:
        """The greatest `_gain` of a block, or of one feature alone, on scores [rows, count] that have variance 1."""
        if not self._blocks:
            return 0.0
        weighted, count = scores * self._share[:, None], scores.shape[1]
        gains = [self._gain((basis.T @ weighted).square().sum(), basis.shape[1] * count) for basis in self._bases]
        alone = torch.cat(self._blocks[1:3], 1)
        alone = alone - self._share @ alone
        explained = (alone.T @ weighted).square().sum(1) / (self._share @ alone**2 + 1e-9)
        return max(*gains, self._gain(explained.max(), count, tests=len(explained)))

    def _gain(self, explained: Tensor, freedom: int, tests: int = 1) -> float:
        """The nats a row that a score test promises beyond chance; 0 unless it is significant, after Bonferroni."""
        size = self.sample.effective_size
        statistic = float(explained) * size
        is_significant = freedom and scipy.special.chdtrc(freedom, statistic) * tests < SIGNIFICANCE
        return (statistic - freedom) / (2 * size) if is_significant else 0.0
