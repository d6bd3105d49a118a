"""The Poisson unit."""

from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor

from dcgl.units.base import Moments, Ranked, Written
from dcgl.units.scores import score_of

_MAX_CORRECTIONS = 200


@dataclass(frozen=True)
class Poisson(Ranked):
    rate: Tensor

    is_discrete: ClassVar[bool] = True

    def sample(self, noise: Tensor) -> Tensor:
        """The least count whose cumulative probability reaches the noise: a Cornish-Fisher guess, then corrected."""
        shape = torch.broadcast_shapes(self.rate.shape, noise.shape)
        rate, noise = self.rate.expand(shape).flatten(), noise.expand(shape).flatten()
        deviation = rate.sqrt()
        score = noise.maximum(-3 * deviation)
        count = (rate + deviation * score + (score**2 - 1) / 6).round().clamp(min=0)
        unsure = torch.arange(len(count))
        for _ in range(_MAX_CORRECTIONS):
            guess, unit, target = count[unsure], Poisson(rate[unsure]), noise[unsure]
            move = (unit._up_to(guess) < target).double() - ((unit._up_to(guess - 1) >= target) & (guess > 0)).double()
            count[unsure] = guess + move
            if not len(unsure := unsure[move != 0]):
                break
        return count.view(shape)

    def scores(self, value: Tensor) -> tuple[Tensor, Tensor]:
        return self._up_to(value.ceil() - 1), self._up_to(value.floor())

    def loglk(self, value: Tensor) -> Tensor:
        mass = torch.xlogy(value, self.rate) - self.rate - torch.lgamma(value + 1)
        return torch.where((value >= 0) & (value == value.round()), mass, -torch.inf)

    @property
    def mean(self) -> Tensor:
        return self.rate

    @classmethod
    def mean_of(cls, value: Tensor, written: Written) -> Moments | None:
        return None if written else Moments("count", value)

    @classmethod
    def assemble(cls, mean: Tensor | None, spread: Tensor | None, written: Written) -> Self:
        return cls(written["rate"] if mean is None else mean)

    def _up_to(self, count: Tensor) -> Tensor:
        """The score of the probability of this count or fewer."""
        shape = count.clamp(min=0) + 1
        score = score_of(torch.special.gammaincc(shape, self.rate), torch.special.gammainc(shape, self.rate))
        return torch.where(count < 0, -torch.inf, score)
