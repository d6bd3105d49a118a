"""Indicators of the values of a predictor, such as a store's name or number, so that each has an effect."""

import torch
from torch import Tensor, nn

from dcgl.nn.bases.basis import Basis

SPARE = 16
"""How many columns the values that have none of their own share among them, by their remainders."""


class LevelEffects(Basis):
    """A column for each of the `levels`, then the spare ones. They are never formed: `add_to` gathers coefficients.

    Between two levels that are a step apart the effect is interpolated. A spare column's coefficient is 0, with
    replicates from the effects' prior.
    """

    def __init__(self, feature: int, levels: Tensor, step: float, times: int | None = None) -> None:
        """`levels` are ascending values of this feature in float32, at least `step` apart.

        If `times` is the index of another feature, that multiplies the columns, so that each value has a slope in it.
        """
        super().__init__()
        self.feature = feature
        self.levels = nn.Buffer(levels)
        self.step = step
        self.times = times

    @property
    def features(self) -> list[int]:
        """The indices of the features that say which level a row has."""
        return [self.feature]

    def value(self, inputs: Tensor) -> Tensor:
        """From features [..., features] to what is looked up among the `levels`, [...]."""
        return inputs[..., self.feature].float()

    def multiplier(self, inputs: Tensor) -> Tensor:
        """From features [..., features] to what multiplies the columns, [...]."""
        return torch.ones_like(inputs[..., 0]) if self.times is None else inputs[..., self.times]

    def place(self, value: Tensor) -> Tensor:
        """The index of the last level at or under each value, or 0. Levels at even steps need no search."""
        levels = self.levels.float()
        guess = ((value - levels[0]) / self.step).nan_to_num().round().clamp(0, len(levels) - 1).long()
        if torch.equal(levels[guess], value):
            return guess
        return (torch.searchsorted(levels, value.contiguous(), right=True) - 1).clamp(min=0)

    def add_to(self, total: Tensor, inputs: Tensor, coefficients: Tensor) -> None:
        value, levels = self.value(inputs).flatten(1), self.levels.float()
        below = self.place(value)
        multiplier = self.multiplier(inputs).flatten(1)
        shares = [(below, multiplier)]
        if value.requires_grad or not torch.equal(levels[below], value):
            below = below.clamp(max=len(levels) - 2)
            lower, upper = ((1 - (value - levels[at]).abs() / self.step).clamp(min=0) for at in (below, below + 1))
            spare = len(levels) + ((value - levels[0]) / self.step).nan_to_num().round().long() % SPARE
            parts = (below, lower), (below + 1, upper), (spare, 1 - lower - upper)
            shares = [(column, share * multiplier) for column, share in parts]
        for column, share in shares:
            effects = coefficients.mT.gather(2, column[:, None].expand(*total.shape[:2], -1))
            total += (effects * share[:, None]).unflatten(2, inputs.shape[1:3])


class CrossedEffects(LevelEffects):
    """A column for each of some combinations of several predictors' values, then the spare ones."""

    def __init__(self, codes: Tensor, edges: Tensor, cells: Tensor) -> None:
        """The features times `codes` [features, predictors] give a number for each predictor's value. Its ascending
        `edges` [predictors, edges] part those numbers. `cells` are the ascending `cells_of` that have an effect."""
        super().__init__(0, torch.arange(len(cells), device=cells.device).float(), 1.0)
        self.codes, self.edges, self.cells = map(nn.Buffer, (codes, edges, cells))

    @property
    def features(self) -> list[int]:
        return self.codes.any(1).nonzero()[:, 0].tolist()

    def value(self, inputs: Tensor) -> Tensor:
        cell = self.cells_of(inputs.detach().to(self.codes.dtype) @ self.codes, self.edges)
        place = torch.searchsorted(self.cells, cell).clamp(max=len(self.cells) - 1)
        return torch.where(self.cells[place] == cell, place, len(self.cells) + cell % SPARE).float()

    @staticmethod
    def cells_of(values: Tensor, edges: Tensor) -> Tensor:
        """From the predictors' numbers [..., predictors] to a whole number for each combination of their bins."""
        cell = values.new_zeros(values.shape[:-1], dtype=torch.long)
        for numbers, own_edges in zip(values.unbind(-1), edges, strict=True):
            cell = cell * (len(own_edges) + 1) + torch.bucketize(numbers.contiguous(), own_edges)
        return cell
