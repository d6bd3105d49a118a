"""The Poisson unit."""

from dataclasses import dataclass
from typing import Self

import scipy.special
import torch
from torch import Tensor

from dcgl.units.base import Discrete, Moments, Written
from dcgl.units.scores import score_of
from dcgl.units.special import least_count, special


@dataclass(frozen=True)
class Poisson(Discrete):
    rate: Tensor

    def sample(self, noise: Tensor) -> Tensor:
        deviation = self.rate.sqrt()
        score = noise.maximum(-3 * deviation)
        return least_count(_up_to, [self.rate], noise, self.rate + deviation * score + (score**2 - 1) / 6)

    def scores(self, value: Tensor) -> tuple[Tensor, Tensor]:
        return _up_to(value.ceil() - 1, self.rate), _up_to(value.floor(), self.rate)

    def loglk(self, value: Tensor) -> Tensor:
        mass = torch.xlogy(value, self.rate) - self.rate - torch.lgamma(value + 1)
        return torch.where((value >= 0) & (value == value.round()), mass, -torch.inf)

    @property
    def mean(self) -> Tensor:
        return self.rate

    @classmethod
    def mean_of(cls, value: Tensor, written: Written) -> Moments | None:
        return None if written else Moments("count", value)

    @classmethod
    def assemble(cls, mean: Tensor | None, spread: Tensor | None, written: Written) -> Self:
        return cls(written["rate"] if mean is None else mean)


def _up_to(count: Tensor, rate: Tensor) -> Tensor:
    """The score of the probability of this count or fewer."""
    shape = count.clamp(min=0) + 1
    score = score_of(special(scipy.special.gammaincc, shape, rate), special(scipy.special.gammainc, shape, rate))
    return torch.where(count < 0, -torch.inf, score)
