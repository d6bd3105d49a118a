"""Fits the quantile function of an Empirical unit to held-out residuals."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from dcgl.estimation.families.subsample import Subsample
from dcgl.estimation.weighted import quantiles
from dcgl.nn.seeds import uniform
from dcgl.units.empirical import centred
from dcgl.units.scores import below

KNOT_COUNTS = (5, 9, 17, 33)
ROWS_PER_KNOT = 20
ROWS_IN_TAIL = 4
"""How many rows lie beyond the outermost evenly spaced knot."""
LEAST_SLOPE = 0.01
"""The quantile function's least slope, as a share of its average. Tied residuals would make the density infinite."""

_CHUNK = 2**22


def dequantised(values: Tensor, steps: Tensor | float, rng: torch.Generator) -> Tensor:
    """Rounded values [rows], each spread evenly over its step, as [copies, rows]. Few rows need many copies."""
    copies = min(64, max(1, 4096 // len(values)))
    offsets = torch.arange(copies, device=values.device)[:, None] + uniform(values.shape, rng, values)
    return values + steps * (offsets / copies - 0.5)


def strictly_increasing(values: Tensor, least_rise: Tensor | float) -> Tensor:
    """Rows of quantiles, with ties pushed apart. The middle one of each row stays where it is."""
    rising, middle = pad(values.diff().clamp(min=least_rise).cumsum(1), (1, 0)), [values.shape[1] // 2]
    return rising - rising[:, middle] + values[:, middle]


@dataclass(frozen=True)
class ResidualQuantiles:
    """Standardised residuals, whose quantiles at some normal scores, the `knots`, give an Empirical unit its shape."""

    ascending: Tensor
    order: Tensor
    """The row of the sample that each of `ascending` belongs to."""
    sample: Subsample
    has_outliers: bool
    """If so, they are measured from a winsorised centre and not from the mean, and so need not average 0."""

    @classmethod
    def of(cls, residuals: Tensor, sample: Subsample, has_outliers: bool) -> "ResidualQuantiles":
        """`residuals` is [rows], or [copies, rows] if each row's weight is shared among several."""
        ascending, order = residuals.flatten().sort(stable=True)
        return cls(ascending, order % len(sample), sample, has_outliers)

    def knot_choices(self) -> list[Tensor]:
        """Sets of evenly spaced knots, of each size that the rows can support. Outliers get further knots."""
        rows = self.sample.dataset.count[self.sample.rows].sum()
        reach = float(torch.special.ndtri(1 - (ROWS_IN_TAIL / rows).clamp(max=0.15)).clamp(max=4))
        counts = [count for count in KNOT_COUNTS if count == KNOT_COUNTS[0] or count * ROWS_PER_KNOT <= rows]
        outer = -torch.special.ndtri(rows.new_tensor([2.5, 1.5, 0.5] if self.has_outliers else []) / rows)
        outer = outer[outer > reach]
        inner = [torch.linspace(-reach, reach, count, dtype=rows.dtype, device=rows.device) for count in counts]
        return [torch.cat([-outer.flip(0), knots, outer]) for knots in inner]

    def held_out(self, knots: Tensor) -> Tensor:
        """[folds, knots]: for each fold, the quantiles of the other folds."""
        return self._quantiles(self.sample.training()[:, self.order], knots)

    def members(self, knots: Tensor) -> Tensor:
        """[members, knots]: the quantiles of all the rows, and their bootstrap replicates.

        The spread has replicates of its own, so these are rescaled to differ in shape alone.
        """
        sample, dataset = self.sample, self.sample.dataset
        multipliers = pad(dataset.multipliers[:, sample.rows], (0, 0, dataset.members.folds, 0))
        shapes, scales = [], []
        for chunk in multipliers.split(max(1, _CHUNK // len(self.order))):
            weights = (sample.weight * (1 + chunk.double()).clamp(min=1e-12))[:, self.order]
            shapes.append(self._quantiles(weights, knots))
            scales.append((weights @ self.ascending**2 / weights.sum(1)).sqrt() + 1e-300)
        scale = torch.cat(scales)
        return torch.cat(shapes) * (1 if self.has_outliers else (scale[0] / scale)[:, None])

    def _quantiles(self, weights: Tensor, knots: Tensor) -> Tensor:
        """Under each row of weights on `ascending`, made strictly increasing."""
        raw = quantiles(self.ascending, weights, below(knots))
        typical = raw.diff().median(1, keepdim=True).values if self.has_outliers else raw.diff().mean(1, keepdim=True)
        rising = strictly_increasing(raw, LEAST_SLOPE * typical + 1e-9)
        return rising if self.has_outliers else centred(knots, rising)
