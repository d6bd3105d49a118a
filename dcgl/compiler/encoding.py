"""A node's values as a conditioner's inputs."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dcgl.model.arithmetic import encode
from dcgl.model.domains import Domain


@dataclass(frozen=True, eq=False)
class Encoding:
    """A number is standardised. A name becomes a column for each level, or a single column if there are two."""

    levels: Tensor
    """Ascending, and empty if the node has many values."""
    nominal: bool
    centre: Tensor
    scale: Tensor

    @classmethod
    def of(cls, domain: Domain, values: Tensor, weight: Tensor) -> "Encoding":
        levels = torch.tensor(sorted(map(encode, domain.levels)), dtype=torch.float64)
        plain = cls(levels, domain.nominal, torch.tensor(0.0), torch.tensor(1.0))
        present = ~values.isnan()
        columns, share = plain(values[present]), weight[present] / weight[present].sum()
        centre = share @ columns
        spread = (share @ (columns - centre) ** 2).sqrt()
        # Scaling up a rare level would make its few rows look like a large effect waiting to be fitted.
        constant = spread <= 1e-12 * centre.abs()
        scale = torch.full_like(spread, 0.5) if domain.nominal or (len(levels) == 2 and domain.closed) else spread
        return cls(levels, domain.nominal, centre, torch.where(constant, 1.0, scale))

    def __call__(self, values: Tensor) -> Tensor:
        columns = values[..., None]
        if self.nominal:
            columns = (columns == self.levels[int(len(self.levels) == 2) :]).double()
        return (columns - self.centre) / self.scale

    def between(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """The index of the level at or under each value, and how far the value is on the way to the next level."""
        index = (torch.searchsorted(self.levels, values.contiguous(), right=True) - 1).clamp(min=0)
        gap = self.levels[(index + 1).clamp(max=len(self.levels) - 1)] - self.levels[index]
        return index, torch.where(gap > 0, (values - self.levels[index]) / gap, 0).nan_to_num().clamp(0, 1)


def features(encodings: Sequence[Encoding], values: Sequence[Tensor], shape: tuple[int, ...]) -> Tensor:
    """The encoded values side by side. `shape` is the least that their other axes broadcast to."""
    shape = tuple(torch.broadcast_shapes(shape, *(each.shape for each in values)))
    columns = [encoding(each).expand(*shape, -1) for encoding, each in zip(encodings, values, strict=True)]
    return torch.cat([torch.zeros(*shape, 0, dtype=torch.float64), *columns], -1)
