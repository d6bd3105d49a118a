"""What the units of counts share: all follows from the probability of a count or fewer."""

from abc import abstractmethod

import torch
from torch import Tensor

from dcgl.units.base import Discrete
from dcgl.units.tensors import taken

MAX_PROBES = 200


class Counts(Discrete):
    """A unit on 0, 1, 2 and so on."""

    @abstractmethod
    def _up_to(self, count: Tensor) -> Tensor:
        """The score of the probability of this count, which is not negative, or fewer."""

    @abstractmethod
    def _guess(self, noise: Tensor) -> Tensor:
        """About what `sample` gives."""

    def scores(self, value: Tensor) -> tuple[Tensor, Tensor]:
        counts = value.ceil() - 1, value.floor()
        low, high = (torch.where(count < 0, -torch.inf, self._up_to(count.clamp(min=0))) for count in counts)
        return low, high

    @torch.no_grad()
    def sample(self, noise: Tensor) -> Tensor:
        """The search strides away from the guess until it has passed the answer, and then halves what is left."""
        guess = self._guess(noise)
        shape = guess.shape
        noise = noise.expand_as(guess).flatten()
        probe = guess.round().clamp(min=0).flatten()
        short = torch.full_like(probe, -1)
        enough = torch.where(probe.isfinite(), torch.inf, probe)
        unsure = probe.isfinite().nonzero()[:, 0]
        unit, probe = taken(self, shape, unsure), probe[unsure]
        for turn in range(MAX_PROBES):
            reached = unit._up_to(probe) >= noise[unsure]
            enough[unsure[reached]], short[unsure[~reached]] = probe[reached], probe[~reached]
            if not len(rest := (enough[unsure] - short[unsure] > 1).nonzero()[:, 0]):
                break
            unit, unsure = taken(unit, unsure.shape, rest), unsure[rest]
            low, high = short[unsure], enough[unsure]
            middle = ((low + high) / 2).floor()
            probe = torch.where(
                high == torch.inf, low + 2.0**turn, torch.where(low < 0, middle.maximum(high - 2.0**turn), middle)
            )
        return enough.view(shape)
