"""The Exponential unit."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from dcgl.units.base import Continuous, Moments, Written
from dcgl.units.scores import score_of_logs


@dataclass(frozen=True)
class Exponential(Continuous):
    rate: Tensor

    def sample(self, noise: Tensor) -> Tensor:
        return -torch.special.log_ndtr(-noise) / self.rate

    def score(self, value: Tensor) -> Tensor:
        hazard = self.rate * value.clamp(min=0)
        return score_of_logs(torch.where(value <= 0, -torch.inf, (1e-320 - torch.expm1(-hazard)).log()), -hazard)

    def loglk(self, value: Tensor) -> Tensor:
        return torch.where(value >= 0, self.rate.log() - self.rate * value, -torch.inf)

    @property
    def mean(self) -> Tensor:
        return 1 / self.rate

    @classmethod
    def mean_of(cls, value: Tensor, written: Written) -> Moments | None:
        return None if written else Moments("relative", value)

    @classmethod
    def assemble(cls, mean: Tensor | None, spread: Tensor | None, written: Written) -> Self:
        return cls(written["rate"] if mean is None else 1 / mean)
