"""The noise of one node, as the draws of that node in every world come to know it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dcgl.engine.particles import Particles
from dcgl.planner.plan import Draw
from dcgl.units import Unit
from dcgl.units.base import Ranked
from dcgl.units.categorical import gumbel
from dcgl.units.scores import MAX_SCORE, between, log_mass

Interval = tuple[Tensor, Tensor]

NO_CHANGE = 1e-9
"""A counterfactual with a smaller chance than this of differing from the factual value is taken not to."""


@dataclass
class Noise:
    """A rank lies in `interval`, which each observed or enumerated value narrows and a sampled one closes.

    A node with three or more unordered levels has `gumbels` instead (Oberst and Sontag 2019).
    """

    particles: Particles
    interval: Interval | None = None
    gumbels: Tensor | None = None
    factual: Tensor | None = None
    """The value that it was inferred from, if any. The counterfactuals of that are not rounded to its decimals."""
    uniform: Tensor | None = None
    """The random number that `oversampled` has taken. It is still unused wherever the interval is still open."""

    def abduct(self, unit: Unit, value: Tensor) -> None:
        """Sets the interval to the ranks that give this value."""
        self.interval = unit.ranked.scores(value)
        self.factual = value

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
        return (unit.ranked.recorded if self.factual is None else unit.ranked).sample(score)

    def may_oversample(self, draw: Draw, unit: Unit) -> bool:
        """Whether the draw is a counterfactual that may equal the factual value, and the particles are stratified."""
        if self.uniform is not None:
            return True
        is_counterfactual = bool(draw.uniforms) and self.factual is not None
        return is_counterfactual and self.particles.is_stratified and unit.ranked.has_mass

    def oversampled(self, unit: Ranked) -> tuple[Tensor, Tensor]:
        """Importance sampling that gives a rare change of the value half the draws. Returns a value and log-weight.

        A small effect on a count, or on an amount that is mostly 0, changes it only at the very ends of its interval.
        A few plain draws would miss those, and so show neither the effect nor its uncertainty.
        """
        assert self.interval is not None and self.factual is not None
        self.uniform = uniform = self.particles.random(1)[..., 0] if self.uniform is None else self.uniform
        (low, high), (start, end) = self.interval, unit.scores(self.factual)
        total = log_mass(low, high)
        falls = (log_mass(low, high.minimum(start)) - total).exp()
        changes = falls + (log_mass(low.maximum(end), high) - total).exp()
        is_unchanged = changes < NO_CHANGE
        is_rare = (changes < 0.5) & ~is_unchanged
        at_ends = (2 * uniform - 1) * changes
        at_ends = torch.where(at_ends < falls, at_ends, at_ends + 1 - changes)
        place = torch.where(uniform < 0.5, falls + 2 * uniform * (1 - changes), at_ends)
        weight = 2 * torch.where(uniform < 0.5, 1 - changes, changes)
        score = between(low, high, torch.where(is_rare, place, uniform)).nan_to_num(0, MAX_SCORE, -MAX_SCORE)
        self.interval = torch.where(is_unchanged, low, score), torch.where(is_unchanged, high, score)
        return unit.sample(score), torch.where(is_rare, weight, 1).log()
