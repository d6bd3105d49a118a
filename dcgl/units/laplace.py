"""The Laplace unit, and the asymmetric one."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar, Self

import torch
from torch import Tensor

from dcgl.units.base import Continuous, Moments, Written, centre_of
from dcgl.units.scores import log_below, score_of_logs


@dataclass(frozen=True)
class Laplace(Continuous):
    """The density falls by a factor of e every `scale * asymmetry` under `loc`, and every `scale / asymmetry` over."""

    loc: Tensor
    scale: Tensor
    asymmetry: Tensor = field(default_factory=lambda: torch.ones((), dtype=torch.float64, device="cpu"))

    def sample(self, noise: Tensor) -> Tensor:
        under, over = self._log_tails
        left, right = (log_below(noise) - under) * self.asymmetry, (over - log_below(-noise)) / self.asymmetry
        return self.loc + self.scale * torch.where(left < 0, left, right)

    def score(self, value: Tensor) -> Tensor:
        tail = torch.where(value < self.loc, *self._log_tails) - self._exponent(value)
        score = score_of_logs(tail, torch.log(-torch.expm1(tail)))
        return torch.where(value < self.loc, score, -score)

    def loglk(self, value: Tensor) -> Tensor:
        return -self._exponent(value) - (self.scale * (self.asymmetry + 1 / self.asymmetry)).log()

    @property
    def mean(self) -> Tensor:
        return self.loc + self.scale * (1 / self.asymmetry - self.asymmetry)

    @classmethod
    def mean_of(cls, value: Tensor, written: Written) -> Moments | None:
        return None if "loc" in written else Moments("squared", value)

    @classmethod
    def spread_of(cls, value: Tensor, mean: Tensor | None, written: Written) -> Moments | None:
        return None if "scale" in written else Moments("relative", (value - centre_of(mean, written)).abs())

    @classmethod
    def assemble(cls, mean: Tensor | None, spread: Tensor | None, written: Written) -> Self:
        skew = written.get("asymmetry", centre_of(mean, written).new_ones(()))
        scale = written["scale"] if spread is None else 2 * spread / (skew + 1 / skew)
        return cls(written["loc"] if mean is None else mean - scale * (1 / skew - skew), scale, skew)

    @property
    def _log_tails(self) -> tuple[Tensor, Tensor]:
        """The log-probabilities under and over `loc`."""
        return -(self.asymmetry**-2).log1p(), -(self.asymmetry**2).log1p()

    def _exponent(self, value: Tensor) -> Tensor:
        z = (value - self.loc) / self.scale
        return torch.where(z < 0, -z / self.asymmetry, z * self.asymmetry)


class AsymmetricLaplace(Laplace):
    shapes: ClassVar[Mapping[str, tuple[float, float]]] = {"asymmetry": (0.0, 1.0)}
