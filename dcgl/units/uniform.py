"""The Uniform unit."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from dcgl.units.base import Continuous, Moments, Written
from dcgl.units.scores import below, score_of


@dataclass(frozen=True)
class Uniform(Continuous):
    low: Tensor
    high: Tensor

    def sample(self, noise: Tensor) -> Tensor:
        inset = (self.high - self.low) * below(-noise.abs())
        return torch.where(noise < 0, self.low + inset, self.high - inset)

    def score(self, value: Tensor) -> Tensor:
        width = self.high - self.low
        return score_of(((value - self.low) / width).clamp(0, 1), ((self.high - value) / width).clamp(0, 1))

    def loglk(self, value: Tensor) -> Tensor:
        return torch.where((value < self.low) | (value > self.high), -torch.inf, -(self.high - self.low).log())

    @property
    def mean(self) -> Tensor:
        return (self.low + self.high) / 2

    @classmethod
    def mean_of(cls, value: Tensor, written: Written) -> Moments | None:
        return None if written else Moments("squared", value)

    @classmethod
    def spread_of(cls, value: Tensor, mean: Tensor | None, written: Written) -> Moments | None:
        """The distance from the middle, or from the bound that is written out. Its mean is half the most it can be."""
        origin = next(iter(written.values()), mean)
        return None if len(written) == 2 or origin is None else Moments("relative", (value - origin).abs())

    @classmethod
    def assemble(cls, mean: Tensor | None, spread: Tensor | None, written: Written) -> Self:
        if spread is None:
            return cls(written["low"], written["high"])
        origin = next(iter(written.values())) if mean is None else mean
        return cls(written.get("low", origin - 2 * spread), written.get("high", origin + 2 * spread))
