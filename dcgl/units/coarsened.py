"""Units whose values are rounded to a grid, or heaped: rounded to one of several grids at random.

Heaping is the coarse-data model of Heitjan and Rubin (1990), with a choice of grid that is independent of the value,
given the parents.
"""

from dataclasses import dataclass, field
from fractions import Fraction

import torch
from torch import Tensor
from torch.nn.functional import pad

from dcgl.units.base import Discrete, Ranked
from dcgl.units.scores import below, log_mass, score_of
from dcgl.units.tensors import LIST, piece_of

LEAST_WEIGHT = 1e-4
"""The least probability of a grid, so that no value in the data is impossible."""
_STRIPES = 1009
"""Into how many stripes the ranks are cut. A rank's place in its stripe is all but independent of the value."""


@dataclass(frozen=True)
class Coarsened(Discrete):
    """`latent`, rounded to a multiple of one of `steps`. Each step divides the next. The noise is the value's rank."""

    latent: Ranked
    steps: tuple[float, ...]
    weights: Tensor | None = field(default=None, metadata=LIST)
    """[..., steps]: the probability of each grid. None if there is one."""

    def sample(self, noise: Tensor) -> Tensor:
        """With heaps, by bisection: the quantile is within half the largest step of the latent one."""
        index = self._nearest(self.latent.sample(noise), 1)
        if self.weights is None:
            return self._value(index)
        halvings = (self._multiples[-1] + 2).bit_length()
        under = index - 2 ** (halvings - 1)
        for power in reversed(range(halvings)):
            under = under + 2**power * (self._up_to(under + 2**power) < noise)
        return self._value(under + 1)

    def draw(self, noise: Tensor) -> Tensor:
        if self.weights is None:
            return self._value(self._nearest(self.latent.draw(noise), 1))
        grid = piece_of(pad(self.weights.cumsum(-1), (1, 0)), (below(noise) * _STRIPES).frac())
        return self._value(self._nearest(self.latent.draw(noise), noise.new_tensor(self._multiples)[grid]))

    def scores(self, value: Tensor) -> tuple[Tensor, Tensor]:
        index = (value / self.steps[0]).round(decimals=4)
        return self._up_to(index.ceil() - 1), self._up_to(index.floor())

    def loglk(self, value: Tensor) -> Tensor:
        """Evidence between two values of the grid is scored by the mass of the nearer."""
        index = self._nearest(value, 1)
        return log_mass(self._up_to(index - 1), self._up_to(index))

    @property
    def mean(self) -> Tensor:
        """The fitted mean, which is that of the rounded values in the data."""
        return self.latent.mean

    @property
    def _multiples(self) -> list[int]:
        return [round(step / self.steps[0]) for step in self.steps]

    def _nearest(self, value: Tensor, multiple: Tensor | int) -> Tensor:
        """The nearest point of a grid, in units of the finest step."""
        return (value / (self.steps[0] * multiple) - 0.5).ceil() * multiple

    def _value(self, index: Tensor) -> Tensor:
        """By a division of whole numbers, which gives the very float that the decimal is read as."""
        step = Fraction(str(self.steps[0]))
        return index * step.numerator / index.new_tensor(step.denominator) + 0.0

    def _up_to(self, index: Tensor) -> Tensor:
        """The normal score of the probability of this point of the finest grid or a lower one."""
        edges = [((index / multiple).floor() + 0.5) * multiple * self.steps[0] for multiple in self._multiples]
        scores = [self.latent.scores(edge)[1] for edge in edges]
        if self.weights is None:
            return scores[0]
        stacked = torch.stack(scores, -1)
        return score_of((self.weights * below(stacked)).sum(-1), (self.weights * below(-stacked)).sum(-1))


def grid_weights(steps: tuple[float, ...], shares: Tensor) -> Tensor:
    """The probability of rounding to each grid, from the `shares` [..., steps] of values whose coarsest grid it is.

    Some values fall on a coarse grid by chance. This takes those out, supposing that they do so evenly.
    """
    sizes = shares.new_tensor(steps)
    mass_per_value = shares / -pad(1 / sizes, (0, 1)).diff()
    weights = (pad(mass_per_value, (1, 0)).diff() / sizes).clamp(min=LEAST_WEIGHT)
    return weights / weights.sum(-1, keepdim=True)


@dataclass(frozen=True)
class FixedPrecision(Ranked):
    """A continuous node that is recorded to some decimals.

    Its draws and the probabilities of comparisons are those of `rounded`. Its density, and the noise that is abducted
    from a row, are those of `exact`: rounding a row's counterfactual would hide any effect under half a step.
    """

    exact: Ranked
    rounded: Ranked

    def sample(self, noise: Tensor) -> Tensor:
        return self.exact.sample(noise)

    def scores(self, value: Tensor) -> tuple[Tensor, Tensor]:
        return self.exact.scores(value)

    def loglk(self, value: Tensor) -> Tensor:
        return self.exact.loglk(value)

    def logmass(self, value: Tensor) -> Tensor:
        return self.exact.logmass(value)

    def draw(self, noise: Tensor) -> Tensor:
        return self.rounded.draw(noise)

    def where(self, comparison: str, value: Tensor) -> tuple[Tensor, Tensor]:
        return self.rounded.where(comparison, value)

    @property
    def recorded(self) -> Ranked:
        return self.rounded

    @property
    def mean(self) -> Tensor:
        return self.exact.mean

    @property
    def atoms(self) -> list[Tensor]:
        return self.exact.atoms
