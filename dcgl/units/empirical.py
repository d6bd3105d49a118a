"""The unit whose noise has the shape of the data's own residuals."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dcgl.units.base import Continuous
from dcgl.units.scores import below, log_density
from dcgl.units.tensors import pick, piece_of


@dataclass(frozen=True)
class Empirical(Continuous):
    """`loc + scale * shape(noise)`, where `shape` is a quantile function that is linear between its knots.

    Past the outer knots it grows exponentially, so that a residual larger than any seen is unlikely and not absurd.
    """

    loc: Tensor
    scale: Tensor
    knots: Tensor
    """Normal scores, increasing."""
    quantiles: Tensor
    """The standardised residuals' quantile at each knot, increasing along the last axis."""
    expectation: Tensor | None = None
    """The mean, if the quantiles are not `centred`."""

    def sample(self, noise: Tensor) -> Tensor:
        inside = noise.clamp(self.knots[0], self.knots[-1])
        noise = inside + (noise - inside).sign() * (noise - inside).abs().expm1()
        piece = torch.searchsorted(self.knots[1:-1], noise.contiguous())
        shape = pick(self.quantiles, piece) + pick(self._slopes, piece) * (noise - self.knots[piece])
        return self.loc + self.scale * shape

    def score(self, value: Tensor) -> Tensor:
        return self._invert(value)[0]

    def loglk(self, value: Tensor) -> Tensor:
        score, slope = self._invert(value)
        return log_density(score) - (slope * self.scale).log()

    @property
    def mean(self) -> Tensor:
        return self.loc if self.expectation is None else self.expectation

    @property
    def _slopes(self) -> Tensor:
        return self.quantiles.diff() / self.knots.diff()

    def _invert(self, value: Tensor) -> tuple[Tensor, Tensor]:
        residual = (value - self.loc) / self.scale
        piece = piece_of(self.quantiles, residual)
        slope = pick(self._slopes, piece)
        straight = self.knots[piece] + (residual - pick(self.quantiles, piece)) / slope
        inside = straight.clamp(self.knots[0], self.knots[-1])
        past = straight - inside
        return inside + past.sign() * past.abs().log1p(), slope * (1 + past.abs())


def centred(knots: Tensor, quantiles: Tensor) -> Tensor:
    """The quantiles, moved so that the shape has mean 0. The knots run from under 0 to over it."""
    slopes = quantiles.diff() / knots.diff()
    mass = below(knots).diff()
    moment = -log_density(knots).exp().diff()
    inner = ((quantiles[..., :-1] - slopes * knots[:-1]) * mass + slopes * moment).sum(-1)
    reach = knots[[0, -1]].abs()
    growth = ((0.5 - reach).exp() * below(1 - reach) - below(-reach)) * knots.new_tensor([-1, 1])
    tails = quantiles[..., [0, -1]] @ below(-reach) + slopes[..., [0, -1]] @ growth
    return quantiles - (inner + tails)[..., None]
