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
from dcgl.units.scores import MAX_NOISE, below, log_mass, score_of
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
        if self.weights is None:
            return self._value(self._nearest(self.latent.sample(noise), 1))
        return self._value(self._quantile(below(noise), below(-noise), self.weights))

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

    def _quantile(self, under: Tensor, over: Tensor, weights: Tensor) -> Tensor:
        """The point of the finest grid with this much mass under and over it, among the grids that have `weights`.

        It lies within a step of the coarsest grid's own quantile. On either side of that heap the coarsest grid's part
        is constant, which leaves the same problem for the finer grids.
        """
        grids, total = weights.shape[-1], weights.sum(-1)
        multiple = self._multiples[grids - 1]
        noise = score_of(under / total, over / total).clamp(-MAX_NOISE, MAX_NOISE)
        heap = self._nearest(self.latent.sample(noise), multiple)
        if grids == 1:
            return heap
        scores = self._scores_up_to(heap, grids)
        up_to, beyond = ((weights * below(side * scores)).sum(-1) for side in (1, -1))
        is_above = torch.where(under < over, under > up_to, over < beyond)
        edge = torch.where(is_above, scores[..., -1], self.latent.scores((heap - multiple / 2) * self.steps[0])[1])
        under, over = under - weights[..., -1] * below(edge), over - weights[..., -1] * below(-edge)
        finer = self._quantile(under.clamp(min=0), over.clamp(min=0), weights[..., :-1])
        return torch.where(is_above, finer.fmax(heap + 1), finer.fmin(heap).where(over > 0, heap))

    def _up_to(self, index: Tensor) -> Tensor:
        """The normal score of the probability of this point of the finest grid or a lower one."""
        scores = self._scores_up_to(index, len(self.steps))
        if self.weights is None:
            return scores[..., 0]
        return score_of((self.weights * below(scores)).sum(-1), (self.weights * below(-scores)).sum(-1))

    def _scores_up_to(self, index: Tensor, grids: int) -> Tensor:
        """[..., grids]: the same under each of the first grids alone."""
        edges = (((index / size).floor() + 0.5) * size * self.steps[0] for size in self._multiples[:grids])
        return torch.stack([self.latent.scores(edge)[1] for edge in edges], -1)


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
