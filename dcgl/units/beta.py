"""The Beta unit."""

from dataclasses import dataclass
from typing import Self

import scipy.special
import torch
from torch import Tensor

from dcgl.units.base import Continuous, Moments, Written
from dcgl.units.gamma import EDGE
from dcgl.units.scores import beta_score
from dcgl.units.special import quantile


@dataclass(frozen=True)
class Beta(Continuous):
    a: Tensor
    b: Tensor

    def sample(self, noise: Tensor) -> Tensor:
        return quantile(scipy.special.betaincinv, scipy.special.betainccinv, noise, self.a, self.b)

    def score(self, value: Tensor) -> Tensor:
        value = value.clamp(0, 1)
        return beta_score(self.a, self.b, value, 1 - value)

    def loglk(self, value: Tensor) -> Tensor:
        inside = torch.where(value <= 0, EDGE, torch.where(value >= 1, 1 - EDGE, value))
        total = torch.lgamma(self.a) + torch.lgamma(self.b) - torch.lgamma(self.a + self.b)
        density = (self.a - 1) * inside.log() + (self.b - 1) * (-inside).log1p() - total
        return torch.where((value < 0) | (value > 1), -torch.inf, density)

    @property
    def mean(self) -> Tensor:
        return self.a / (self.a + self.b)

    @classmethod
    def mean_of(cls, value: Tensor, written: Written) -> Moments | None:
        return None if len(written) == 2 else Moments("class", torch.stack([1 - value, value], -1))

    @classmethod
    def spread_of(cls, value: Tensor, mean: Tensor | None, written: Written) -> Moments | None:
        """Its mean is 1 / (1 + a + b)."""
        return None if written or mean is None else Moments("relative", (value - mean[..., 1]) ** 2 / mean.prod(-1))

    @classmethod
    def assemble(cls, mean: Tensor | None, spread: Tensor | None, written: Written) -> Self:
        if mean is None:
            return cls(written["a"], written["b"])
        rest, share = mean.clamp(min=EDGE).unbind(-1)
        if spread is None:
            total = written["a"] / share if "a" in written else written["b"] / rest
        else:
            total = 1 / spread.clamp(max=0.95) - 1
        return cls(total * share, total * rest)
