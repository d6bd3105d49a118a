"""The Exponential unit."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from dcgl.units.base import Moments, Ranked, Written
from dcgl.units.scores import score_of


@dataclass(frozen=True)
class Exponential(Ranked):
    rate: Tensor

    def sample(self, noise: Tensor) -> Tensor:
        return -torch.special.log_ndtr(-noise) / self.rate

    def scores(self, value: Tensor) -> tuple[Tensor, Tensor]:
        hazard = self.rate * value.clamp(min=0)
        score = score_of(-torch.expm1(-hazard), torch.exp(-hazard))
        return score, score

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
