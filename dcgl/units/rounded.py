"""A continuous unit on whole numbers."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dcgl.units.base import Discrete, Ranked
from dcgl.units.scores import log_mass


@dataclass(frozen=True)
class Rounded(Discrete):
    """Each whole number gets the mass within a half of it, and `least` also gets all that is under it."""

    smooth: Ranked
    least: float

    def sample(self, noise: Tensor) -> Tensor:
        return self._rounded(self.smooth.sample(noise))

    def draw(self, noise: Tensor) -> Tensor:
        return self._rounded(self.smooth.draw(noise))

    def scores(self, value: Tensor) -> tuple[Tensor, Tensor]:
        return self._up_to(value.ceil() - 1), self._up_to(value.floor())

    def loglk(self, value: Tensor) -> Tensor:
        """Evidence between two whole numbers, as a grid gives it, is scored by the mass within a half of it too."""
        return log_mass(self._up_to(value - 1), self._up_to(value))

    @property
    def mean(self) -> Tensor:
        """The fitted mean, which is that of the whole numbers in the data."""
        return self.smooth.mean

    def _rounded(self, value: Tensor) -> Tensor:
        return (value - 0.5).ceil().clamp(min=self.least) + 0.0

    def _up_to(self, value: Tensor) -> Tensor:
        return torch.where(value < self.least, -torch.inf, self.smooth.scores(value + 0.5)[0])
