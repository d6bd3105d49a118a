"""The Bernoulli unit."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from dcgl.units.base import Discrete, Moments, Written
from dcgl.units.scores import score_of


@dataclass(frozen=True)
class Bernoulli(Discrete):
    p: Tensor

    def sample(self, noise: Tensor) -> Tensor:
        return (noise > score_of(1 - self.p, self.p)).double()

    def scores(self, value: Tensor) -> tuple[Tensor, Tensor]:
        cut = score_of(1 - self.p, self.p)
        low = torch.where(value <= 0, -torch.inf, torch.where(value <= 1, cut, torch.inf))
        return low, torch.where(value < 0, -torch.inf, torch.where(value < 1, cut, torch.inf))

    def loglk(self, value: Tensor) -> Tensor:
        return torch.where(value == 1, self.p, torch.where(value == 0, 1 - self.p, 0)).log()

    @property
    def mean(self) -> Tensor:
        return self.p

    @classmethod
    def mean_of(cls, value: Tensor, written: Written) -> Moments | None:
        return None if "p" in written else Moments("class", torch.stack([1 - value, value], -1))

    @classmethod
    def assemble(cls, mean: Tensor | None, spread: Tensor | None, written: Written) -> Self:
        return cls(written["p"] if mean is None else mean[..., 1])
