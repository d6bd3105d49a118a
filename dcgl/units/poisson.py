"""The Poisson unit."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from dcgl.units.base import Moments, Written
from dcgl.units.counts import Counts
from dcgl.units.scores import gamma_score


@dataclass(frozen=True)
class Poisson(Counts):
    rate: Tensor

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

    def _up_to(self, count: Tensor) -> Tensor:
        return -gamma_score(count + 1, self.rate)

    def _guess(self, noise: Tensor) -> Tensor:
        deviation = self.rate.sqrt()
        score = noise.maximum(-3 * deviation)
        return self.rate + deviation * score + (score**2 - 1) / 6
