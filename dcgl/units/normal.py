"""The Normal unit."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor

from dcgl.units.base import Moments, Ranked, Written
from dcgl.units.scores import log_density


@dataclass(frozen=True)
class Normal(Ranked):
    loc: Tensor
    scale: Tensor

    def sample(self, noise: Tensor) -> Tensor:
        return self.loc + self.scale * noise

    def scores(self, value: Tensor) -> tuple[Tensor, Tensor]:
        score = (value - self.loc) / self.scale
        return score, score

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
        return None if "scale" in written else Moments("relative", (value - written.get("loc", mean)) ** 2)  # type: ignore[operator]

    @classmethod
    def assemble(cls, mean: Tensor | None, spread: Tensor | None, written: Written) -> Self:
        return cls(written["loc"] if mean is None else mean, written["scale"] if spread is None else spread.sqrt())
