"""The unit of finitely many levels in no order, whose noise is a Gumbel draw for each level."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from dcgl.units.base import Moments, Unit, Written
from dcgl.units.ordinal import Ordinal
from dcgl.units.tensors import pick


def gumbel(uniform: Tensor) -> Tensor:
    return -(-uniform.log()).log()


@dataclass(frozen=True)
class Categorical(Unit):
    levels: Tensor
    probs: Tensor

    @property
    def is_discrete(self) -> bool:
        return True

    @property
    def gumbels(self) -> int:
        return len(self.levels)

    def sample(self, noise: Tensor) -> Tensor:
        return self.levels[(self.probs.log() + noise).argmax(-1)]

    def loglk(self, value: Tensor) -> Tensor:
        return self.ranked.loglk(value)

    def abduct(self, value: Tensor, uniform: Tensor) -> Tensor:
        """The winner's total is a standard Gumbel draw, and every other total is a Gumbel draw confined under it."""
        won = value[..., None] == self.levels
        logs, fresh = self.probs.log(), gumbel(uniform)
        top = pick(fresh, won.int().argmax(-1))[..., None]
        return torch.where(won, top - logs, -torch.logaddexp(-fresh, logs - top))

    @property
    def mean(self) -> Tensor:
        return self.ranked.mean

    @property
    def ranked(self) -> Ordinal:
        return Ordinal(self.levels, self.probs)

    @classmethod
    def mean_of(cls, value: Tensor, written: Written) -> Moments | None:
        return Ordinal.mean_of(value, written)

    @classmethod
    def assemble(cls, mean: Tensor | None, spread: Tensor | None, written: Written) -> Self:
        ordinal = Ordinal.assemble(mean, spread, written)
        return cls(ordinal.levels, ordinal.probs)
