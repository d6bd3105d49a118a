"""A unit whose values are clamped between a floor and a cap, as in the Tobit model (Tobin 1958)."""

from dataclasses import dataclass
from math import isfinite

import torch
from torch import Tensor

from dcgl.units.base import Ranked
from dcgl.units.scores import log_below
from dcgl.units.tensors import device_within


@dataclass(frozen=True)
class Censored(Ranked):
    """Each bound gets all the mass that `latent` has beyond it. An infinite bound is absent."""

    latent: Ranked
    low: float
    high: float

    def sample(self, noise: Tensor) -> Tensor:
        return self.latent.sample(noise).clamp(self.low, self.high)

    def draw(self, noise: Tensor) -> Tensor:
        return self.latent.draw(noise).clamp(self.low, self.high)

    def scores(self, value: Tensor) -> tuple[Tensor, Tensor]:
        start, end = self.latent.scores(value)
        start = start.masked_fill(value <= self.low, -torch.inf).masked_fill(value > self.high, torch.inf)
        return start, end.masked_fill(value < self.low, -torch.inf).masked_fill(value >= self.high, torch.inf)

    def loglk(self, value: Tensor) -> Tensor:
        return self._with_bounds(self.latent.loglk(value), value)

    def logmass(self, value: Tensor) -> Tensor:
        return self._with_bounds(self.latent.logmass(value), value)

    @property
    def mean(self) -> Tensor:
        """The fitted mean, which is that of the censored values in the data."""
        return self.latent.mean

    @property
    def is_discrete(self) -> bool:
        return self.latent.is_discrete

    @property
    def has_counts(self) -> bool:
        return self.latent.has_counts

    @property
    def atoms(self) -> list[Tensor]:
        bounds = [*filter(isfinite, (self.low, self.high))]
        return [*torch.tensor(bounds, dtype=torch.float64, device=device_within(self)), *self.latent.atoms]

    def _with_bounds(self, inside: Tensor, value: Tensor) -> Tensor:
        logs = inside.masked_fill((value < self.low) | (value > self.high), -torch.inf)
        at_floor, at_cap = value == self.low, value == self.high
        if not (at_floor | at_cap).any():
            return logs
        start, end = self.latent.scores(value)
        return torch.where(at_floor | at_cap, log_below(torch.where(at_floor, end, -start)), logs)
