"""What the checks on an answer find, point by point."""

import torch
from torch import Tensor

from dcgl.arrays import Indices
from dcgl.model.terms import Level
from dcgl.planner.sweeps import Rows

Shares = dict[tuple[str, str], Tensor]
"""For each check and node, the share of the population that fails it."""


def merge(shares: Shares, found: Shares) -> None:
    for key, share in found.items():
        shares[key] = shares[key].maximum(share.float()) if key in shares else share.float()


def place(shares: Shares, found: Shares, at: Indices, size: int) -> None:
    """Puts what was found at some points among those of all."""
    for key, share in found.items():
        shares.setdefault(key, torch.zeros(size))[at] = share.float()


def joined(parts: list[tuple[Shares, int]], outer: int = 1) -> Shares:
    """Those of some stretches, each with its number of points. With `outer`, each is a stretch of so many sweeps."""
    keys = dict.fromkeys(key for shares, _ in parts for key in shares)
    return {
        key: torch.cat([shares.get(key, torch.zeros(size)).view(outer, -1) for shares, size in parts], 1).flatten()
        for key in keys
    }


def over_sweeps(shares: Tensor, axes: list[list[Level] | Rows]) -> Tensor:
    """[outer points, these sweeps' points] to [outer points]: the mean over rows, and the worst of other values."""
    sizes = [len(axis.pattern_of) if isinstance(axis, Rows) else len(axis) for axis in axes]
    shares = shares.unflatten(1, sizes or [1])
    for index, axis in enumerate(axes, 1):
        if isinstance(axis, Rows) and axis.table:
            weights = torch.as_tensor(axis.table.counts * axis.table.survey)
            shares = (shares.movedim(index, -1).double() @ (weights / weights.sum())).unsqueeze(index)
    return shares.flatten(1).amax(1)
