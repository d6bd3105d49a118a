"""The noise of one node, as the draws of that node in every world come to know it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dcgl.engine.particles import Particles
from dcgl.planner.plan import Draw
from dcgl.units import Unit
from dcgl.units.categorical import gumbel
from dcgl.units.scores import MAX_SCORE, between, log_mass

Interval = tuple[Tensor, Tensor]


@dataclass
class Noise:
    """A rank lies in `interval`, which each observed or enumerated value narrows and a sampled one closes.

    A node with three or more unordered levels has `gumbels` instead (Oberst and Sontag 2019).
    """

    particles: Particles
    interval: Interval | None = None
    gumbels: Tensor | None = None
    is_abducted: bool = False
    """Whether it was inferred from a value. The counterfactuals of that value are not rounded to its decimals."""

    def abduct(self, unit: Unit, value: Tensor) -> None:
        """Sets the interval to the ranks that give this value."""
        self.interval = unit.ranked.scores(value)
        self.is_abducted = True

    def observe(self, draw: Draw, unit: Unit, value: Tensor) -> Tensor:
        """The log-likelihood of the value, given what is known already."""
        if draw.gumbel:
            uniforms = self.particles.random(draw.uniforms)
            if self.gumbels is not None:
                return (unit.sample(self.gumbels) == value).double().log()
            self.gumbels = unit.abduct(value, uniforms)
        elif self.interval is not None:
            return self.confine(unit.ranked.scores(value))
        elif draw.shared:
            self.abduct(unit, value)
        return unit.loglk(value)

    def confine(self, interval: Interval) -> Tensor:
        """The log-probability that the rank lies in the interval, given what is known already."""
        if self.interval is None:
            self.interval = interval
            return log_mass(*interval)
        low, high = self.interval
        self.interval = low.maximum(interval[0]), high.minimum(interval[1])
        inside = (interval[0] <= low) & (low <= interval[1]) & (interval[0] < interval[1])
        return torch.where(low == high, inside.double().log(), log_mass(*self.interval) - log_mass(low, high))

    def sample(self, draw: Draw, unit: Unit) -> Tensor:
        """A value of the unit, from noise that agrees with what is known already. Later worlds keep that noise."""
        if draw.gumbel:
            uniforms = self.particles.random(draw.uniforms)
            self.gumbels = gumbel(uniforms) if self.gumbels is None else self.gumbels
            return unit.sample(self.gumbels)
        if self.interval is None and not draw.shared:
            return unit.ranked.draw(self.particles.normal(1)[..., 0])
        if self.interval is None:
            score = self.particles.normal(1)[..., 0]
        else:
            score = between(*self.interval, self.particles.random(1)[..., 0]) if draw.uniforms else self.interval[0]
            score = score.nan_to_num(0, MAX_SCORE, -MAX_SCORE)
        self.interval = score, score
        return (unit.ranked if self.is_abducted else unit.ranked.recorded).sample(score)
