"""The unit with one value."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dcgl.units.base import Discrete


@dataclass(frozen=True)
class Point(Discrete):
    value: Tensor

    def sample(self, noise: Tensor) -> Tensor:
        return self.value + torch.zeros_like(noise)

    def scores(self, value: Tensor) -> tuple[Tensor, Tensor]:
        endless = value.new_tensor(torch.inf)
        return torch.where(value > self.value, endless, -endless), torch.where(value < self.value, -endless, endless)

    def loglk(self, value: Tensor) -> Tensor:
        return (value == self.value).double().log()

    @property
    def mean(self) -> Tensor:
        return self.value

    @property
    def has_counts(self) -> bool:
        return False

    @property
    def atoms(self) -> list[Tensor]:
        return [self.value]
