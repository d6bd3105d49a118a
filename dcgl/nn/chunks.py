"""Long tables go a few rows at a time, since arithmetic in the cache is ten times as fast as on new memory."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

CHUNK = 2**19
"""How many numbers a tensor holds, if it is to stay in the cache beside a few others."""
MAX_HELD = 2**23
"""The most cells in a design matrix that is held whole."""

RowIndex = slice | Tensor

# glibc hands freed memory back to the system, and faults it in again, until it has once seen a block this large freed.
torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")


def chunks(rows: int, width: int, least: int = 256) -> list[slice]:
    """Slices that divide the rows into even chunks that about fit the cache, if a row takes `width` numbers."""
    count = max(1, round(rows / max(least, CHUNK // max(1, width))))
    size = max(1, -(-rows // count))
    return [slice(start, min(rows, start + size)) for start in range(0, rows, size)]


@dataclass(frozen=True)
class Lazy:
    """A matrix whose rows are worked out when they are read."""

    rows: Callable[[RowIndex], Tensor]

    def __getitem__(self, rows: RowIndex) -> Tensor:
        return self.rows(rows)


def matrix(rows: Callable[[RowIndex], Tensor], height: int, width: int) -> Tensor | Lazy:
    """The [height, width] matrix with these rows: computed at once, or on demand if it has over `MAX_HELD` cells."""
    if height * width > MAX_HELD:
        return Lazy(rows)
    first, *others = chunks(height, width)
    whole = rows(first)
    if others:
        whole, part = whole.new_empty(width, height).T, whole
        whole[first] = part
        for chunk in others:
            whole[chunk] = rows(chunk)
    return whole


def rows_at(matrix: Tensor | Lazy, rows: RowIndex) -> Tensor:
    """`matrix[rows]`. Where each column is contiguous, to gather them one by one takes a third of the time."""
    if isinstance(matrix, Lazy) or isinstance(rows, slice) or matrix.is_contiguous():
        return matrix[rows]
    return matrix.T.gather(1, rows.expand(matrix.shape[1], -1)).T
