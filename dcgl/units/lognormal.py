"""The LogNormal unit."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from dcgl.units.base import Continuous, Moments, Written
from dcgl.units.normal import Normal


@dataclass(frozen=True)
class LogNormal(Continuous):
    """Learned whole, its mean is fitted as a mean. With a parameter written out, it is a Normal of the logarithm."""

    loc: Tensor
    scale: Tensor

    def sample(self, noise: Tensor) -> Tensor:
        return (self.loc + self.scale * noise).exp()

    def score(self, value: Tensor) -> Tensor:
        score = (torch.where(value <= 0, 1, value).log() - self.loc) / self.scale
        return torch.where(value <= 0, -torch.inf, score)

    def loglk(self, value: Tensor) -> Tensor:
        logarithm = torch.where(value > 0, value, 1).log()
        return torch.where(value > 0, Normal(self.loc, self.scale).loglk(logarithm) - logarithm, -torch.inf)

    @property
    def mean(self) -> Tensor:
        return (self.loc + self.scale**2 / 2).exp()

    @classmethod
    def mean_of(cls, value: Tensor, written: Written) -> Moments | None:
        return Normal.mean_of(value.log(), written) if written else Moments("relative", value)

    @classmethod
    def spread_of(cls, value: Tensor, mean: Tensor | None, written: Written) -> Moments | None:
        if written or mean is None:
            return Normal.spread_of(value.log(), mean, written)
        return Moments("relative", (value / mean).log() ** 2)

    @classmethod
    def assemble(cls, mean: Tensor | None, spread: Tensor | None, written: Written) -> Self:
        if written or mean is None or spread is None:
            normal = Normal.assemble(mean, spread, written)
            return cls(normal.loc, normal.scale)
        # log(value / mean) has mean -v/2 and variance v, so the spread is v + v²/4.
        variance = 2 * spread / (1 + (1 + spread).sqrt())
        return cls(mean.log() - variance / 2, variance.sqrt())
