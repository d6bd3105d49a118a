"""How far a row counts as having a given value of a node: exactly, or by a kernel.

Kernels are laid on the Normal scores of the ranks, so that one bandwidth suits a column of any scale or skew. Each has
mean 1 over the rows.
"""

from dataclasses import dataclass, field
from functools import cached_property
from statistics import NormalDist

import torch
from torch import Tensor

from dcgl.estimation.dataset import Dataset
from dcgl.model.domains import Domain
from dcgl.nn.encoding import piecewise_linear
from dcgl.planner.influence.plans import GRID_SCORES

SILVERMAN = 2.34
"""The Epanechnikov kernel's half-width for Normal data, over n^(-1/5) (Silverman 1986)."""
LEAST_WIDTH = 0.25
"""Two steps of the grid on which a treatment is binned, so that a smoothed density does not show the bins."""
ENOUGH_TIES = 20
HEAP = 0.01
"""Judgements: no kernel is used for a value that `ENOUGH_TIES` rows have, if it is whole or has a share of `HEAP`."""
_BINS_PER_SCORE = 128
"""How finely the scores are binned to normalise a moving kernel. The narrowest one spans at least 7 bins."""


def bandwidth(rows: float, dimensions: int) -> float:
    """The half-width, in Normal scores, of a product of so many kernels."""
    return SILVERMAN * rows ** (-1 / (4 + dimensions))


@dataclass(frozen=True, eq=False)
class Marginal:
    """A column's empirical distribution. Each tensor has an entry for each distinct value, in ascending order."""

    domain: Domain
    values: Tensor
    shares: Tensor
    counts: Tensor
    is_smooth: bool
    """Whether rows with near values may speak for each other. Those of neighbouring store numbers may not."""
    _totals: dict[float, list[Tensor]] = field(default_factory=dict)
    _moments: dict[object, list[Tensor]] = field(default_factory=dict)

    @classmethod
    def of(cls, name: str, domain: Domain, dataset: Dataset, rows: Tensor, is_smooth: bool) -> "Marginal":
        """Over those of the marked records that have the node."""
        rows = rows & ~dataset.values[name].isnan()
        values, which = dataset.values[name][rows].unique(return_inverse=True)
        weights, counts = (which.bincount(column[rows]) for column in (dataset.weight, dataset.count))
        return cls(domain, values, weights / weights.sum(), counts, is_smooth)

    @cached_property
    def is_continuous(self) -> bool:
        """Whether no value has a mass of its own."""
        return self.domain.kind == "continuous" and not self.is_exact(self.values).any()

    def is_exact(self, targets: Tensor) -> Tensor:
        """Whether only rows with the very value count."""
        is_heap = (self._at(self.shares, targets) >= HEAP) | (self.domain.kind == "discrete")
        return (is_heap & (self.ties(targets) >= ENOUGH_TIES)) | (bool(self.domain.levels) or not self.is_smooth)

    def has_mass(self, targets: Tensor) -> Tensor:
        """Whether a density there is a probability. Ties that come from rounding a measurement do not make it one."""
        is_atom = torch.ones_like(targets, dtype=torch.bool) & (self.domain.kind != "continuous")
        if self.domain.kind == "mixed":
            spike = torch.nan if self.domain.spike is None else self.domain.spike
            is_atom = (targets == spike) | (targets == self.values[0]) | (targets == self.values[-1])
        return self.is_exact(targets) & (is_atom | bool(self.domain.levels))

    def ties(self, targets: Tensor) -> Tensor:
        return self._at(self.counts, targets)

    def indicator(self, values: Tensor, targets: Tensor) -> Tensor:
        """1 over the target's share where a value equals it, and 0 elsewhere."""
        return ((values == targets) / self._at(self.shares, targets)).nan_to_num(0, 0)

    def fixed_kernel(self, values: Tensor, targets: Tensor, widths: Tensor, linear: bool = True) -> Tensor:
        """The weights of a local linear (or else constant) fit at fixed targets (Fan and Gijbels 1996).

        `values` is [points or 1, rows, draws], `targets` is [points, 1, 1], and `widths` is [bandwidths, 1, 1, 1].
        """
        if (is_exact := self.is_exact(targets)).all():
            return self.indicator(values, targets)[None]
        if torch.equal(values, values[:1].expand_as(values)):
            values = values[:1]  # The rows' own cells are the same at every point.
        total, first, second = self._window_moments(targets, widths)
        determinant = total * second - first**2
        is_sloped = (determinant > 1e-6 * total * second) & linear
        level = torch.where(is_sloped, second / determinant, 1 / total)
        weights = _epanechnikov((self.scores(values) - self.scores(targets)) / widths)
        weights *= level.addcmul(torch.where(is_sloped, first / determinant, 0), targets - values)
        weights.nan_to_num_(0, 0, 0)
        return torch.where(is_exact, self.indicator(values, targets), weights) if is_exact.any() else weights

    def moving_kernel(self, values: Tensor, targets: Tensor, narrowing: float = 1) -> Tensor:
        """The weights of a local constant fit at targets that differ from row to row, as those of a shift do.

        The kernel's width is divided by `narrowing`.
        """
        if self.domain.levels:
            return self.indicator(values, targets)
        scores, centres = (
            self.scores(each).clamp(-self._greatest_score, self._greatest_score) for each in (values, targets)
        )
        width = self._width / narrowing
        places, totals = self._kernel_totals(width)
        weights = _epanechnikov((scores - centres) / width) / piecewise_linear(places, totals, centres)
        return weights.nan_to_num(0, 0, 0)

    def scores(self, values: Tensor) -> Tensor:
        """The Normal score of each value's rank; NaN beyond the data, where no row is near."""
        is_inside = (values >= self.values[0]) & (values <= self.values[-1])
        return torch.where(is_inside, piecewise_linear(self.values, self._scores, values), torch.nan)

    @cached_property
    def _scores(self) -> Tensor:
        return torch.special.ndtri(self.shares.cumsum(0) - self.shares / 2)

    @cached_property
    def _width(self) -> float:
        """Half the usual one, since a propensity's own variation must not be smoothed away."""
        return max(LEAST_WIDTH, bandwidth(float(self.counts.sum()), 1) / 2)

    @cached_property
    def _greatest_score(self) -> float:
        """`moving_kernel` pools the rows beyond this score. One by one, they would get weights that decide all."""
        return min(GRID_SCORES[-1], -NormalDist().inv_cdf(min(0.1, ENOUGH_TIES / float(self.counts.sum()))))

    def _kernel_totals(self, width: float) -> list[Tensor]:
        """Scores that the rows have, and the kernel's mean over the rows when it is centred there."""
        if width not in self._totals:
            bins = (self._scores.clamp(-self._greatest_score, self._greatest_score) * _BINS_PER_SCORE).round()
            places, which = (bins / _BINS_PER_SCORE).unique(return_inverse=True)
            totals = _epanechnikov((places[:, None] - places) / width) @ which.bincount(self.shares)
            self._totals[width] = [places, totals]
        return self._totals[width]

    def _window_moments(self, targets: Tensor, widths: Tensor) -> list[Tensor]:
        """Each kernel's mean over all the rows, times the powers 0, 1 and 2 of their distance from its target.

        They are kept, since every chunk of rows asks for the same.
        """
        key = tuple(targets.flatten().tolist()), tuple(widths.flatten().tolist())
        if key not in self._moments:
            masses = self.shares * _epanechnikov((self._scores - self.scores(targets)) / widths)
            self._moments[key] = [(masses * (self.values - targets) ** power).sum(-1, True) for power in range(3)]
        return self._moments[key]

    def _at(self, column: Tensor, targets: Tensor) -> Tensor:
        place = torch.searchsorted(self.values, targets.contiguous()).clamp(max=len(self.values) - 1)
        return column[place] * (self.values[place] == targets)


def local_slopes(offsets: Tensor, values: Tensor, weights: Tensor) -> Tensor:
    """[points, regressors, columns]: the weighted least-squares slopes of `values`, [records, columns], on each point's
    `offsets`, [points, records, regressors]. They are 0 along what does not vary."""
    shares = (weights / weights.sum(-1, keepdim=True)).nan_to_num(0)[..., None]
    centred = offsets - (shares * offsets).sum(1, keepdim=True)
    scales = (shares * centred**2).sum(1, keepdim=True).sqrt()
    standardised = (centred / scales).nan_to_num(0, 0, 0)
    weighted = (shares * standardised).mT
    slopes = torch.linalg.pinv(weighted @ standardised, rtol=1e-8, hermitian=True) @ weighted @ (values - values[0])
    return (slopes / scales.mT).nan_to_num(0, 0, 0)


def _epanechnikov(distances: Tensor) -> Tensor:
    return distances.square().neg_().add_(1).clamp_(min=0).nan_to_num_(0)
