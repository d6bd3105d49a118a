"""The unit whose noise has the shape of the data's own residuals."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dcgl.units.base import Ranked
from dcgl.units.ordinal import pick
from dcgl.units.scores import below, log_density


@dataclass(frozen=True)
class Empirical(Ranked):
    """`loc + scale * shape(noise)`, where `shape` joins its knots with straight lines and runs on past them."""

    loc: Tensor
    scale: Tensor
    knots: Tensor
    """Rising scores."""
    heights: Tensor
    """The shape at each knot, along the last axis: rising."""
    expectation: Tensor | None = None
    """The mean, if the heights are not `centred`."""

    def sample(self, noise: Tensor) -> Tensor:
        piece = torch.searchsorted(self.knots[1:-1], noise.contiguous())
        shape = pick(self.heights, piece) + pick(self._slopes, piece) * (noise - self.knots[piece])
        return self.loc + self.scale * shape

    def scores(self, value: Tensor) -> tuple[Tensor, Tensor]:
        score, _ = self._invert(value)
        return score, score

    def loglk(self, value: Tensor) -> Tensor:
        score, slope = self._invert(value)
        return log_density(score) - (slope * self.scale).log()

    @property
    def mean(self) -> Tensor:
        return self.loc if self.expectation is None else self.expectation

    @property
    def _slopes(self) -> Tensor:
        return self.heights.diff() / self.knots.diff()

    def _invert(self, value: Tensor) -> tuple[Tensor, Tensor]:
        height = (value - self.loc) / self.scale
        piece = (self.heights[..., 1:-1] < height[..., None]).sum(-1)
        slope = pick(self._slopes, piece)
        return self.knots[piece] + (height - pick(self.heights, piece)) / slope, slope


def centred(knots: Tensor, heights: Tensor) -> Tensor:
    """The heights, moved so that the shape has mean 0."""
    slopes = heights.diff() / knots.diff()
    ends = torch.cat([knots.new_tensor([-torch.inf]), knots[1:-1], knots.new_tensor([torch.inf])])
    mass, moment = below(ends).diff(), -log_density(ends).exp().diff()
    return heights - ((heights[..., :-1] - slopes * knots[:-1]) * mass + slopes * moment).sum(-1, keepdim=True)
