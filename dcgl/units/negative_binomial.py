"""The negative binomial unit."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor

from dcgl.units.base import Moments, Written
from dcgl.units.counts import Counts
from dcgl.units.scores import beta_score


@dataclass(frozen=True)
class NegativeBinomial(Counts):
    """Its variance is `rate + dispersion * rate**2`."""

    rate: Tensor
    dispersion: Tensor

    shapes: ClassVar[Mapping[str, tuple[float, float]]] = {"dispersion": (0.0, 0.1)}

    def loglk(self, value: Tensor) -> Tensor:
        count = value.clamp(min=0)
        size = 1 / self.dispersion
        odds = self.rate * self.dispersion
        ways = torch.lgamma(count + size) - torch.lgamma(size) - torch.lgamma(count + 1)
        mass = ways + torch.xlogy(count, odds) - (count + size) * odds.log1p()
        return torch.where((value >= 0) & (value == value.round()), mass, -torch.inf)

    @property
    def mean(self) -> Tensor:
        return self.rate

    @classmethod
    def mean_of(cls, value: Tensor, written: Written) -> Moments | None:
        return None if "mean" in written else Moments("count", value)

    @classmethod
    def assemble(cls, mean: Tensor | None, spread: Tensor | None, written: Written) -> Self:
        return cls(written["mean"] if mean is None else mean, written["dispersion"])

    def _up_to(self, count: Tensor) -> Tensor:
        odds = self.rate * self.dispersion
        return beta_score(1 / self.dispersion, count + 1, 1 / (1 + odds), odds / (1 + odds))

    def _guess(self, noise: Tensor) -> Tensor:
        """Wilson and Hilferty's quantile of the Gamma with the same mean and variance."""
        ninth = (self.dispersion + 1 / self.rate.clamp(min=1e-9)) / 9
        return self.rate * (1 - ninth + noise.clamp(-38, 38) * ninth.sqrt()).clamp(min=0) ** 3
