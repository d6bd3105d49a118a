"""Normalising flows of rational-quadratic splines (Durkan, Bekasov, Murray and Papamakarios 2019)."""

from dataclasses import dataclass, field
from math import log
from typing import Protocol, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from dcgl.units.base import Continuous
from dcgl.units.scores import log_density
from dcgl.units.tensors import LIST, limited, piece_of

REACH = 4.0
"""A learned spline is the identity beyond this."""
LIMIT = 5.0
"""The bound on a spline's unconstrained parameters, so that no bin closes and no slope vanishes."""


class Step(Protocol):
    """One increasing transformation of a flow. `forward` goes from the value toward the noise."""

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
        # With the knots along the first axis in memory, each step runs over long rows.
        positive = limited(raw.movedim(-1, 0).contiguous(), LIMIT).exp_().double()
        sizes, slopes = positive.view(len(positive), -1).split([2 * bins, bins - 1])
        edges = pad(sizes.view(2, bins, -1), (0, 0, 1, 0)).cumsum_(1)
        xs, ys = (edges * (2 * REACH / edges[:, -1:])).sub_(REACH)
        knots = xs, ys, pad(slopes, (0, 0, 1, 1), value=1.0)
        return cls(*(row.T.view(*raw.shape[:-1], bins + 1) for row in knots))

    @classmethod
    def through(cls, xs: Tensor, ys: Tensor) -> Self:
        """With slopes that make it smooth."""
        secants = (ys.diff() / xs.diff()).log()
        both = torch.cat([secants[..., :1], secants, secants[..., -1:]], -1)
        return cls(xs, ys.expand_as(xs), ((both[..., 1:] + both[..., :-1]) / 2).exp())

    def forward(self, value: Tensor) -> tuple[Tensor, Tensor]:
        (x, end), (y, top), (first, last) = self._bin(self.xs, value)
        inside, width, height = value.clamp(x, end), end - x, top - y
        along, secant = (inside - x) / width, height / width
        # The quadratics of the paper, with what they share worked out once.
        excess, lead = first + last - 2 * secant, first - secant
        bend = excess * along
        divisor = secant + bend * (1 - along)
        slope = (secant / divisor).square() * (first + along * (bend - 2 * lead))
        return y + height * along * (first - lead * along) / divisor + slope * (value - inside), slope.log()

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
        index = piece_of(edges, at)
        ends = torch.stack([index, index + 1])
        tables = (table.expand(*index.shape, -1).movedim(-1, 0) for table in (self.xs, self.ys, self.slopes))
        return [table.gather(0, ends).unbind() for table in tables]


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
        score, log_jacobian = self._forward(value)
        return log_density(score) + log_jacobian

    def loglk_and_scores(self, value: Tensor, others: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """In one pass, which on a small batch costs hardly more than either."""
        every = torch.stack(torch.broadcast_tensors(value, *others))
        axes = max(step.shift.ndim for step in self.steps if isinstance(step, Affine))
        scores, log_jacobian = self._forward(every[(slice(None), *[None] * (1 + axes - every.ndim))])
        score, *rest = scores.unbind()
        return log_density(score) + log_jacobian.expand_as(scores)[0], rest

    def _forward(self, value: Tensor) -> tuple[Tensor, Tensor]:
        log_jacobian = value.new_zeros(())
        for step in self.steps:
            value, log_slope = step.forward(value)
            log_jacobian = log_jacobian + log_slope
        return value, log_jacobian
