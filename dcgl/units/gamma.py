"""The Gamma unit."""

from dataclasses import dataclass
from typing import Self

import scipy.special
import torch
from torch import Tensor

from dcgl.units.base import Continuous, Moments, Written
from dcgl.units.scores import gamma_score
from dcgl.units.special import quantile

EDGE = 1e-12
"""How far inside its bound a value on it is scored, so that it is unlikely and not impossible."""


@dataclass(frozen=True)
class Gamma(Continuous):
    shape: Tensor
    rate: Tensor

    def sample(self, noise: Tensor) -> Tensor:
        return quantile(scipy.special.gammaincinv, scipy.special.gammainccinv, noise, self.shape) / self.rate

    def score(self, value: Tensor) -> Tensor:
        return gamma_score(self.shape, self.rate * value.clamp(min=0))

    def loglk(self, value: Tensor) -> Tensor:
        size = torch.where(value <= 0, EDGE, self.rate * value)
        density = (self.shape - 1) * size.log() - size + self.rate.log() - torch.lgamma(self.shape)
        return torch.where(value < 0, -torch.inf, density)

    @property
    def mean(self) -> Tensor:
        return self.shape / self.rate

    @classmethod
    def mean_of(cls, value: Tensor, written: Written) -> Moments | None:
        return None if len(written) == 2 else Moments("relative", value)

    @classmethod
    def spread_of(cls, value: Tensor, mean: Tensor | None, written: Written) -> Moments | None:
        """Half the deviance. Its mean is log(shape) - digamma(shape)."""
        return None if written or mean is None else Moments("relative", value / mean - 1 - (value / mean).log())

    @classmethod
    def assemble(cls, mean: Tensor | None, spread: Tensor | None, written: Written) -> Self:
        if mean is None:
            return cls(written["shape"], written["rate"])
        if spread is None:
            shape = written["shape"] if "shape" in written else mean * written["rate"]
        else:
            # Minka's approximation (Estimating a Gamma distribution, 2002), which is within 1.5%.
            shape = (3 - spread + ((spread - 3) ** 2 + 24 * spread).sqrt()) / (12 * spread)
        return cls(shape, shape / mean)
