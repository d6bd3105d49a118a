"""Normalising flows of rational-quadratic splines (Durkan, Bekasov, Murray and Papamakarios, 2019)."""

from dataclasses import dataclass, field
from math import log
from typing import Protocol, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from dcgl.units.base import Continuous
from dcgl.units.scores import log_density
from dcgl.units.tensors import LIST

REACH = 4.0
"""A learned spline is the identity beyond this."""
LIMIT = 5.0
"""Of the raw numbers of a spline, so that no bin closes and no slope vanishes."""


class Step(Protocol):
    """A rising map, from the side of the value to that of the noise."""

    def forward(self, value: Tensor) -> tuple[Tensor, Tensor]:
        """The image, and the logarithm of the slope."""

    def inverse(self, image: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class Affine:
    shift: Tensor
    log_scale: Tensor

    def forward(self, value: Tensor) -> tuple[Tensor, Tensor]:
        return (value - self.shift) * (-self.log_scale).exp(), -self.log_scale

    def inverse(self, image: Tensor) -> Tensor:
        return self.shift + image * self.log_scale.exp()


@dataclass(frozen=True)
class Squash:
    """Straight within about 2 of 0, and logarithmic beyond: it gives a flow tails as heavy as a LogNormal's."""

    def forward(self, value: Tensor) -> tuple[Tensor, Tensor]:
        return 2 * (value / 2).asinh(), log(2) - value.hypot(value.new_tensor(2.0)).log()

    def inverse(self, image: Tensor) -> Tensor:
        return 2 * (image / 2).sinh()


@dataclass(frozen=True)
class Spline:
    """Through the knots with the given slopes, and straight beyond them. The knots are along the last axis."""

    xs: Tensor = field(metadata=LIST)
    ys: Tensor = field(metadata=LIST)
    slopes: Tensor = field(metadata=LIST)

    @classmethod
    def of(cls, raw: Tensor) -> Self:
        """From any `3 * bins - 1` numbers: widths, heights and inner slopes. Zeros give the identity."""
        bins = (raw.shape[-1] + 1) // 3
        sizes, slopes = (LIMIT * (raw / LIMIT).tanh()).exp().split([2 * bins, bins - 1], -1)
        edges = pad(sizes.unflatten(-1, (2, bins)).cumsum(-1), (1, 0))
        xs, ys = (edges * (2 * REACH / edges[..., -1:]) - REACH).unbind(-2)
        return cls(xs, ys, pad(slopes, (1, 1), value=1.0))

    @classmethod
    def through(cls, xs: Tensor, ys: Tensor) -> Self:
        """With slopes that make it smooth."""
        secants = (ys.diff() / xs.diff()).log()
        both = torch.cat([secants[..., :1], secants, secants[..., -1:]], -1)
        return cls(xs, ys.expand_as(xs), ((both[..., 1:] + both[..., :-1]) / 2).exp())

    def forward(self, value: Tensor) -> tuple[Tensor, Tensor]:
        (x, end), (y, top), (first, last) = self._bin(self.xs, value)
        inside = value.clamp(x, end)
        along, secant = (inside - x) / (end - x), (top - y) / (end - x)
        middle = along * (1 - along)
        divisor = secant + (first + last - 2 * secant) * middle
        slope = (secant / divisor) ** 2 * (last * along**2 + 2 * secant * middle + first * (1 - along) ** 2)
        return y + (top - y) * (secant * along**2 + first * middle) / divisor + slope * (value - inside), slope.log()

    def inverse(self, image: Tensor) -> Tensor:
        (x, end), (y, top), (first, last) = self._bin(self.ys, image)
        inside = image.clamp(y, top)
        rise, secant = (inside - y) / (top - y), (top - y) / (end - x)
        linear = first - rise * (first + last - 2 * secant)
        root = (linear**2 + 4 * (secant - linear) * secant * rise).clamp(min=0).sqrt()
        beyond = (image - inside) / torch.where(image < y, first, last)
        return x + (end - x) * 2 * secant * rise / (linear + root) + beyond

    def _bin(self, edges: Tensor, at: Tensor) -> list[tuple[Tensor, ...]]:
        """Both ends of the bin that each point is in or beyond: their xs, their ys and their slopes."""
        index = (edges[..., 1:-1] < at[..., None]).sum(-1, keepdim=True)
        ends = torch.cat([index, index + 1], -1)
        return [
            each.expand(*ends.shape[:-1], -1).gather(-1, ends).unbind(-1) for each in (self.xs, self.ys, self.slopes)
        ]


@dataclass(frozen=True)
class Flow(Continuous):
    steps: tuple[Step, ...]

    def sample(self, noise: Tensor) -> Tensor:
        for step in reversed(self.steps):
            noise = step.inverse(noise)
        return noise

    def score(self, value: Tensor) -> Tensor:
        return self._forward(value)[0]

    def loglk(self, value: Tensor) -> Tensor:
        score, stretch = self._forward(value)
        return log_density(score) + stretch

    def _forward(self, value: Tensor) -> tuple[Tensor, Tensor]:
        stretch = value.new_zeros(())
        for step in self.steps:
            value, slope = step.forward(value)
            stretch = stretch + slope
        return value, stretch
