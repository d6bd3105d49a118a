"""The unit of a name with many levels, whose probabilities are a row of a sparse table."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from dcgl.units.base import Discrete, Unit
from dcgl.units.categorical import Categorical
from dcgl.units.scores import below, score_of


@dataclass(frozen=True)
class SparseOrdinal(Discrete):
    """Levels in ascending order. A draw is a binary search, and never takes a number for each level."""

    levels: Tensor
    entries: Tensor
    """[entries], ascending: a row of the table times the number of levels, plus the index of a level."""
    shares: Tensor
    """[entries]: the probabilities, which add up to 1 in each row of the table."""
    row: Tensor
    """Which row of the table each draw follows."""

    def sample(self, noise: Tensor) -> Tensor:
        size = len(self.levels)
        first, end = (torch.searchsorted(self.entries, (self.row + step) * size) for step in (0, 1))
        entry = torch.searchsorted(self._cumulative, self._cumulative[first] + below(noise), right=True) - 1
        return self.levels[self.entries[entry.clamp(first, end - 1)] % size]

    def scores(self, value: Tensor) -> tuple[Tensor, Tensor]:
        start = self._cumulative[torch.searchsorted(self.entries, self.row * len(self.levels))]
        low, high = ((self._cumulative[entry] - start).clamp(0, 1) for entry in self._entries_around(value))
        return score_of(low, 1 - low), score_of(high, 1 - high)

    def loglk(self, value: Tensor) -> Tensor:
        first, end = self._entries_around(value)
        return (pad(self.shares, (0, 1))[first] * (end > first)).log()

    @property
    def mean(self) -> Tensor:
        rows, index = self.entries // len(self.levels), self.entries % len(self.levels)
        return rows.bincount(self.shares * self.levels[index])[self.row]

    @cached_property
    def _cumulative(self) -> Tensor:
        return pad(self.shares.cumsum(0), (1, 0))

    def _entries_around(self, value: Tensor) -> tuple[Tensor, Tensor]:
        """In each draw's row, the first entry at or over the value, and the first over it."""
        indices = (torch.searchsorted(self.levels, value.contiguous(), right=right) for right in (False, True))
        first, end = (torch.searchsorted(self.entries, self.row * len(self.levels) + index) for index in indices)
        return first, end


@dataclass(frozen=True)
class SparseCategorical(Unit):
    """Sparse levels in no order. Only a counterfactual, which keeps a Gumbel draw for each, makes the row dense."""

    sparse: SparseOrdinal

    @property
    def is_discrete(self) -> bool:
        return True

    @property
    def gumbels(self) -> int:
        return len(self.sparse.levels)

    def sample(self, noise: Tensor) -> Tensor:
        return self._dense.sample(noise)

    def loglk(self, value: Tensor) -> Tensor:
        return self.sparse.loglk(value)

    def abduct(self, value: Tensor, uniform: Tensor) -> Tensor:
        return self._dense.abduct(value, uniform)

    @property
    def mean(self) -> Tensor:
        return self.sparse.mean

    @property
    def ranked(self) -> SparseOrdinal:
        return self.sparse

    @cached_property
    def _dense(self) -> Categorical:
        sparse = self.sparse
        rows, index = sparse.row.unique(return_inverse=True)
        table = replace(sparse, row=rows[:, None]).loglk(sparse.levels).exp()
        return Categorical(sparse.levels, table[index])
