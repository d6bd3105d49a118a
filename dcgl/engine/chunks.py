"""A long sweep goes chunk by chunk, so that memory stays flat. Workers get the same chunks as a local run."""

import numpy as np

from dcgl.arrays import Indices

CHUNK_POINTS = 2**14


def chunks(size: int, width: int = 1) -> list[Indices]:
    """The indices of `size` places, in even chunks. A place stands for `width` points."""
    return np.array_split(np.arange(size), min(size, -(-size * width // CHUNK_POINTS)))
