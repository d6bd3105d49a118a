"""The negative binomial unit."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Self

import scipy.special
import torch
from torch import Tensor

from dcgl.units.base import Discrete, Moments, Written
from dcgl.units.scores import score_of
from dcgl.units.special import least_count, special


@dataclass(frozen=True)
class NegativeBinomial(Discrete):
    """Its variance is `rate + dispersion * rate**2`."""

    rate: Tensor
    dispersion: Tensor

    shapes: ClassVar[Mapping[str, tuple[float, float]]] = {"dispersion": (0.0, 0.1)}

    def sample(self, noise: Tensor) -> Tensor:
        """The search starts from Wilson and Hilferty's quantile of the Gamma with the same mean and variance."""
        ninth = (self.dispersion + 1 / self.rate.clamp(min=1e-9)) / 9
        guess = self.rate * (1 - ninth + noise.clamp(-38, 38) * ninth.sqrt()).clamp(min=0) ** 3
        return least_count(_up_to, [self.rate, self.dispersion], noise, guess)

    def scores(self, value: Tensor) -> tuple[Tensor, Tensor]:
        return _up_to(value.ceil() - 1, self.rate, self.dispersion), _up_to(value.floor(), self.rate, self.dispersion)

    def loglk(self, value: Tensor) -> Tensor:
        count, size, odds = value.clamp(min=0), 1 / self.dispersion, self.rate * self.dispersion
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


def _up_to(count: Tensor, rate: Tensor, dispersion: Tensor) -> Tensor:
    """The score of the probability of this count or fewer."""
    more, size, odds, share = count.clamp(min=0) + 1, 1 / dispersion, rate * dispersion, scipy.special.betainc
    score = score_of(special(share, size, more, 1 / (1 + odds)), special(share, more, size, odds / (1 + odds)))
    return torch.where(count < 0, -torch.inf, score)
