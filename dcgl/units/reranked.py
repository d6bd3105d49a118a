"""A unit whose ranks are moved, so that they fit a part of the data."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dcgl.units.base import Ranked
from dcgl.units.scores import log_density, log_mass
from dcgl.units.tensors import pick, piece_of


@dataclass(frozen=True)
class Reranked(Ranked):
    """Noise at a knot gives what `inner` gives for that knot's height. Past the outer knots the move is constant."""

    inner: Ranked
    knots: Tensor
    heights: Tensor
    """Both rise along the last axis."""

    @property
    def is_discrete(self) -> bool:
        return self.inner.is_discrete

    @property
    def mean(self) -> Tensor:
        return self.inner.mean

    def sample(self, noise: Tensor) -> Tensor:
        return self.inner.sample(_through(self.knots, self.heights, noise)[0])

    def scores(self, value: Tensor) -> tuple[Tensor, Tensor]:
        low, high = (_through(self.heights, self.knots, each)[0] for each in self.inner.scores(value))
        return low, high

    def loglk(self, value: Tensor) -> Tensor:
        low, high = self.inner.scores(value)
        (score, slope), (end, _) = (_through(self.heights, self.knots, each) for each in (low, high))
        change = (log_density(score) - log_density(low)).nan_to_num(0) + slope.log()
        return torch.where(low < high, log_mass(score, end), self.inner.loglk(value) + change)


def _through(sources: Tensor, goals: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """The broken line from the ones to the others, and its slope."""
    inside = values.clamp(sources[..., 0], sources[..., -1])
    piece = piece_of(sources, inside)
    slope = pick(goals.diff() / sources.diff(), piece)
    found = pick(goals, piece) + slope * (inside - pick(sources, piece)) + (values - inside)
    return found, torch.where(inside == values, slope, 1.0)
