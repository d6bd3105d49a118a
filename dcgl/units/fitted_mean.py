"""A unit whose mean was fitted as a mean."""

from collections.abc import Callable
from dataclasses import dataclass
from math import isinf
from typing import Self

import torch
from torch import Tensor

from dcgl.units.base import Ranked


@dataclass(frozen=True)
class WithFittedMean(Ranked):
    """A unit that was fitted by maximum likelihood, with the mean of a regression, which a wrong family cannot bias.

    Its values are those of `unit` times `factor`, plus `shift`.
    """

    unit: Ranked
    expectation: Callable[[], Tensor]
    """Called only for the mean, since it can cost more than all the rest of a draw."""
    shift: Tensor | float = 0.0
    factor: Tensor | float = 1.0

    @classmethod
    def matched(cls, unit: Ranked, expectation: Tensor, bound: float) -> Self:
        """With its values moved to have that mean; or if it has a finite bound, stretched from there."""
        if isinf(bound):
            return cls(unit, lambda: expectation, expectation - unit.mean)
        factor = ((expectation - bound) / (unit.mean - bound)).clamp(min=0.01)
        return cls(unit, lambda: expectation, bound * (1 - factor), factor)

    def sample(self, noise: Tensor) -> Tensor:
        return self.shift + self.factor * self.unit.sample(noise)

    def draw(self, noise: Tensor) -> Tensor:
        return self.shift + self.factor * self.unit.draw(noise)

    def scores(self, value: Tensor) -> tuple[Tensor, Tensor]:
        return self.unit.scores((value - self.shift) / self.factor)

    def loglk(self, value: Tensor) -> Tensor:
        log_jacobian = torch.as_tensor(self.factor, device=value.device).log()
        return self.unit.loglk((value - self.shift) / self.factor) - log_jacobian

    @property
    def mean(self) -> Tensor:
        return self.expectation()

    @property
    def is_discrete(self) -> bool:
        return self.unit.is_discrete

    @property
    def has_counts(self) -> bool:
        return self.unit.has_counts

    @property
    def atoms(self) -> list[Tensor]:
        return [self.shift + self.factor * atom for atom in self.unit.atoms]
