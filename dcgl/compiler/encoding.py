"""A node's values as a conditioner's inputs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dcgl.model.arithmetic import encode
from dcgl.model.domains import Domain

SKEWED_BELOW = 0.92
"""The correlation between a column and its normal scores under which the scores are added."""
_KNOTS = 33


@dataclass(frozen=True, eq=False)
class Encoding:
    """A number is standardised. A name becomes a column for each level, or a single column if there are two.

    Standardising a very skewed column, or one with a wild cell, squeezes most of its rows into a point. Such a column
    can get a second one: the normal score of its rank.
    """

    levels: Tensor
    """Ascending, and empty if the node has many values."""
    nominal: bool
    centre: Tensor
    scale: Tensor
    ranks: tuple[Tensor, Tensor] | None = None
    """Rising values, and their scores."""

    @classmethod
    def of(cls, domain: Domain, values: Tensor, weight: Tensor, ranked: bool = False) -> "Encoding":
        levels = torch.tensor(sorted(map(encode, domain.levels)), dtype=torch.float64)
        present = ~values.isnan() & (weight > 0)
        values, share = values[present], weight[present] / weight[present].sum()
        ranks = _ranks(values, share) if ranked and not domain.closed and len(values.unique()) > 2 else None
        columns = cls(levels, domain.nominal, torch.tensor(0.0), torch.tensor(1.0), ranks)(values)
        centre = share @ columns
        spread = (share @ (columns - centre) ** 2).sqrt()
        # Scaling up a rare level would make its few rows look like a large effect waiting to be fitted.
        constant = spread <= 1e-12 * centre.abs()
        scale = torch.full_like(spread, 0.5) if domain.nominal or (len(levels) == 2 and domain.closed) else spread
        encoding = cls(levels, domain.nominal, centre, torch.where(constant, 1.0, scale), ranks)
        return encoding.straight if ranks and share @ encoding(values).prod(1) >= SKEWED_BELOW else encoding

    @property
    def straight(self) -> "Encoding":
        """Without the scores."""
        return Encoding(self.levels, False, self.centre[:1], self.scale[:1]) if self.ranks else self

    def __call__(self, values: Tensor) -> Tensor:
        columns = values[..., None]
        if self.nominal:
            columns = (columns == self.levels[int(len(self.levels) == 2) :]).double()
        elif self.ranks:
            knots, scores = self.ranks
            index, onward = _between(knots, values)
            columns = torch.stack(
                [values, scores[index].lerp(scores[(index + 1).clamp(max=len(knots) - 1)], onward)], -1
            )
        return (columns - self.centre) / self.scale

    def between(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """The index of the level at or under each value, and how far the value is on the way to the next level."""
        return _between(self.levels, values)


def features(encodings: Sequence[Encoding], values: Sequence[Tensor], shape: tuple[int, ...]) -> Tensor:
    """The encoded values side by side. `shape` is the least that their other axes broadcast to."""
    shape = np.broadcast_shapes(shape, *(each.shape for each in values))
    columns = [encoding(each).expand(*shape, -1) for encoding, each in zip(encodings, values, strict=True)]
    return torch.cat([torch.zeros(*shape, 0, dtype=torch.float64), *columns], -1)


def _between(knots: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    index = (torch.searchsorted(knots, values.contiguous(), right=True) - 1).clamp(min=0)
    gap = knots[(index + 1).clamp(max=len(knots) - 1)] - knots[index]
    return index, torch.where(gap > 0, (values - knots[index]) / gap, 0).nan_to_num().clamp(0, 1)


def _ranks(values: Tensor, share: Tensor) -> tuple[Tensor, Tensor]:
    distinct, which = values.unique(return_inverse=True)
    masses = share.new_zeros(len(distinct)).index_add_(0, which, share)
    scores = torch.special.ndtri(masses.cumsum(0) - masses / 2)
    wanted = torch.linspace(float(scores[0]), float(scores[-1]), _KNOTS, dtype=torch.float64)
    kept = torch.searchsorted(scores, wanted).clamp(max=len(scores) - 1).unique()
    return distinct[kept], scores[kept]
