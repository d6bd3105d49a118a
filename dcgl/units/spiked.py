"""A unit with a point mass mixed in."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dcgl.units.base import Ranked
from dcgl.units.scores import below, score_of


@dataclass(frozen=True)
class Spiked(Ranked):
    """`spike` with probability `p`, and otherwise `rest`. The noise is the rank in the whole mixture."""

    spike: float
    p: Tensor
    rest: Ranked

    def sample(self, noise: Tensor) -> Tensor:
        low, high = self.scores(noise.new_tensor(self.spike))
        under, over = below(noise), below(-noise)
        under, over = torch.where(noise < low, under, under - self.p), torch.where(noise < low, over - self.p, over)
        rest = self.rest.sample(score_of(under.clamp(min=1e-300) / (1 - self.p), over.clamp(min=1e-300) / (1 - self.p)))
        return torch.where((noise >= low) & (noise <= high), self.spike, rest)

    def scores(self, value: Tensor) -> tuple[Tensor, Tensor]:
        def mixed(score: Tensor, past_spike: Tensor) -> Tensor:
            return score_of(
                (1 - self.p) * below(score) + self.p * past_spike, (1 - self.p) * below(-score) + self.p * ~past_spike
            )

        low, high = self.rest.scores(value)
        return mixed(low, value > self.spike), mixed(high, value >= self.spike)

    def loglk(self, value: Tensor) -> Tensor:
        rest = torch.log1p(-self.p) + self.rest.loglk(value)
        at_spike = torch.logaddexp(self.p.log(), rest) if self.rest.is_discrete else self.p.log()
        return torch.where(value == self.spike, at_spike, rest)

    def logmass(self, value: Tensor) -> Tensor:
        return torch.where(value == self.spike, self.loglk(value), torch.log1p(-self.p) + self.rest.logmass(value))

    @property
    def atoms(self) -> list[Tensor]:
        return [self.p.new_tensor(self.spike), *self.rest.atoms]

    @property
    def is_discrete(self) -> bool:
        return self.rest.is_discrete

    @property
    def mean(self) -> Tensor:
        return self.p * self.spike + (1 - self.p) * self.rest.mean
