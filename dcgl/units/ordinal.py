"""The unit of finitely many levels in an order."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from dcgl.model.arithmetic import apply
from dcgl.units.base import Discrete, Moments, Written
from dcgl.units.scores import score_of
from dcgl.units.tensors import pick, piece_of, torch_on


@dataclass(frozen=True)
class Ordinal(Discrete):
    levels: Tensor
    """The values, in their order."""
    probs: Tensor
    """With the levels along the last axis."""

    def sample(self, noise: Tensor) -> Tensor:
        return self.levels[piece_of(self._cuts, noise)]

    def scores(self, value: Tensor) -> tuple[Tensor, Tensor]:
        place, is_level = self._place(value)
        return pick(self._cuts, place), pick(self._cuts, place + is_level)

    def loglk(self, value: Tensor) -> Tensor:
        place, is_level = self._place(value)
        return torch.where(is_level, pick(self.probs, place * is_level).log(), -torch.inf)

    def chance(self, comparison: str, value: Tensor) -> Tensor:
        return (self.probs * apply(torch_on(value.device), comparison, (self.levels, value[..., None]))).sum(-1)

    @property
    def mean(self) -> Tensor:
        return self.probs @ self.levels

    @classmethod
    def mean_of(cls, value: Tensor, written: Written) -> Moments | None:
        return None if "probs" in written else Moments("class", (value[..., None] == written["levels"]).double())

    @classmethod
    def assemble(cls, mean: Tensor | None, spread: Tensor | None, written: Written) -> Self:
        probs = written["probs"] if mean is None else mean
        return cls(written["levels"], probs / probs.sum(-1, keepdim=True))

    @cached_property
    def _cuts(self) -> Tensor:
        """The scores at which one level gives way to the next, from minus to plus infinity."""
        return score_of(pad(self.probs.cumsum(-1), (1, 0)), pad(self.probs.flip(-1).cumsum(-1).flip(-1), (0, 1)))

    def _place(self, value: Tensor) -> tuple[Tensor, Tensor]:
        """A level's index, or for another value the number of levels under it; and whether it is a level."""
        ascending, order = self.levels.sort()
        under = torch.searchsorted(ascending, value.contiguous())
        nearest = under.clamp(max=len(order) - 1)
        is_level = ascending[nearest] == value
        return torch.where(is_level, order[nearest], under), is_level
