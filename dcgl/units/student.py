"""Student's t."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import pi
from typing import ClassVar, Self

import scipy.special
import torch
from torch import Tensor

from dcgl.units.base import Continuous, Moments, Written, centre_of
from dcgl.units.laplace import Laplace
from dcgl.units.scores import below, score_of
from dcgl.units.special import special


@dataclass(frozen=True)
class StudentT(Continuous):
    df: Tensor
    loc: Tensor
    scale: Tensor

    shapes: ClassVar[Mapping[str, tuple[float, float]]] = {"df": (1.0, 5.0)}

    def sample(self, noise: Tensor) -> Tensor:
        size = special(scipy.special.stdtrit, self.df, below(-noise.abs())).abs()
        return self.loc + self.scale * noise.sign() * size

    def score(self, value: Tensor) -> Tensor:
        z = (value - self.loc) / self.scale
        tail = special(scipy.special.stdtr, self.df, -z.abs())
        return -z.sign() * score_of(tail, 1 - tail)

    def loglk(self, value: Tensor) -> Tensor:
        df, z = self.df, (value - self.loc) / self.scale
        log_constant = torch.lgamma((df + 1) / 2) - torch.lgamma(df / 2) - (pi * df).log() / 2
        return log_constant - self.scale.log() - (df + 1) / 2 * (z**2 / df).log1p()

    @property
    def mean(self) -> Tensor:
        return torch.where(self.df > 1, self.loc, torch.nan)

    @classmethod
    def mean_of(cls, value: Tensor, written: Written) -> Moments | None:
        return Laplace.mean_of(value, written)

    @classmethod
    def spread_of(cls, value: Tensor, mean: Tensor | None, written: Written) -> Moments | None:
        return Laplace.spread_of(value, mean, written)

    @classmethod
    def assemble(cls, mean: Tensor | None, spread: Tensor | None, written: Written) -> Self:
        return cls(written["df"], centre_of(mean, written), written["scale"] if spread is None else spread)
