"""A long sweep goes chunk by chunk, so that memory stays flat. Workers get the same chunks as a local run."""

from math import ceil

import numpy as np

from dcgl.arrays import Indices

CHUNK_POINTS = 2**14
FEW_MEMBERS = 180
"""With fewer members than this, a chunk of a query's sweep has more points in proportion, up to four times as many."""


def chunks(size: int, width: float = 1) -> list[Indices]:
    """The indices of `size` places, in even chunks. A place stands for `width` points."""
    return np.array_split(np.arange(size), min(size, ceil(size * width / CHUNK_POINTS)))
