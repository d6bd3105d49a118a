"""The Normal unit."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor

from dcgl.units.base import Continuous, Moments, Written, centre_of
from dcgl.units.scores import log_density


@dataclass(frozen=True)
class Normal(Continuous):
    loc: Tensor
    scale: Tensor

    def sample(self, noise: Tensor) -> Tensor:
        return self.loc.addcmul(self.scale, noise)

    def score(self, value: Tensor) -> Tensor:
        return (value - self.loc) / self.scale

    def loglk(self, value: Tensor) -> Tensor:
        return log_density((value - self.loc) / self.scale) - self.scale.log()

    @property
    def mean(self) -> Tensor:
        return self.loc

    @classmethod
    def mean_of(cls, value: Tensor, written: Written) -> Moments | None:
        return None if "loc" in written else Moments("squared", value)

    @classmethod
    def spread_of(cls, value: Tensor, mean: Tensor | None, written: Written) -> Moments | None:
        return None if "scale" in written else Moments("relative", (value - centre_of(mean, written)) ** 2)

    @classmethod
    def assemble(cls, mean: Tensor | None, spread: Tensor | None, written: Written) -> Self:
        return cls(centre_of(mean, written), written["scale"] if spread is None else spread.sqrt())
