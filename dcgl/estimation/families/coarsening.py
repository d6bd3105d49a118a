"""Screens a node's values for coarsening: a floor or a cap, rounding to a step, and heaps on coarser grids.

These are local heuristics on the marginal counts. They cost little, and say which candidates are worth fitting.
"""

from dataclasses import dataclass
from math import gcd, inf, log

import numpy as np
import torch
from torch import Tensor

from dcgl.arrays import Floats
from dcgl.data.piles import MIN_PILE, piles
from dcgl.estimation.families.subsample import DECISIVE_NATS
from dcgl.nn.family import UNBOUNDED

MAX_DECIMALS = 6
MIN_DISTINCT = 14
"""So many whole numbers are all even by chance less than once in 10,000 times."""
MAX_SCREENED = 2**14
ROUND_NUMBERS = sorted(
    {3, 4, 6, 7, 12, 15, 30, 60} | {size * 10**power for size in (2, 5, 10, 25) for power in range(7)}
)
"""The grids that are tried, in steps: those of the decimal system, the clock and the calendar."""
MAX_GRIDS = 4
FINEST_HEAP = 1e-4
"""The finest grid of heaps, as a share of the interquartile range. Finer ones come from how numbers were printed."""
LEAST_HEAP = 1.25
"""How many times the rows of their neighbours the values of a heap must have, in all."""
LEAST_HEAPED = 0.02
"""The share of the rows that a grid must hold. Where the step is very fine, a few that fall on one look decisive."""


@dataclass(frozen=True)
class Coarsening:
    """What the screens find."""

    bounds: tuple[float, float] = UNBOUNDED
    """The least and the greatest value, where rows pile up on them."""
    grids: tuple[float, ...] = ()
    """The step of which every value is a multiple, if there is one; and then those of the heaps."""

    @classmethod
    def of(cls, values: Tensor, counts: Tensor, may_pile: bool) -> "Coarsening":
        """From the measured values [records], and how many rows have each."""
        low, high = values.aminmax()
        bounds = UNBOUNDED
        if may_pile and max(counts[values == low].sum(), counts[values == high].sum()) >= MIN_PILE:
            bounds = piles(*_tallied(values, counts))
        if (decimals := decimals_of(values)) is None:
            return cls(bounds)
        scaled = (values * 10**decimals).round().long()
        stride = 1 + len(values) // MAX_SCREENED
        distinct, tally = _tallied(scaled[::stride], counts[::stride])
        divisor = gcd(*distinct.tolist()) if len(distinct) >= MIN_DISTINCT else 1
        if divisor > 1:
            divisor = int(np.gcd.reduce(scaled.cpu().numpy()))
        multiples = _heaps(distinct // divisor, tally) if len(distinct) >= MIN_DISTINCT else [1]
        return cls(bounds, tuple(multiple * divisor / 10**decimals for multiple in multiples))


def coarsest_grid(values: Tensor, grids: tuple[float, ...]) -> Tensor:
    """For each value, the index of the last of the nested `grids` that it lies on; 0 if it lies on none."""
    multiples = (values.new_tensor(grids[1:]) / grids[0]).round()
    return ((values / grids[0]).round(decimals=4)[:, None] % multiples == 0).sum(1)


def _tallied(values: Tensor, counts: Tensor) -> tuple[np.ndarray, Floats]:
    distinct, index = values.unique(return_inverse=True)
    return distinct.cpu().numpy(), torch.bincount(index, counts).cpu().numpy()


def decimals_of(values: Tensor) -> int | None:
    """The fewest decimals that write every value exactly. A step must be well above the floats' own precision."""

    def is_enough(some: Tensor, decimals: int) -> bool:
        scale = some.new_tensor(10**decimals)
        return bool(((some * scale).round() / scale == some).all() and some.abs().max() * scale < 1e11)

    return next((d for d in range(MAX_DECIMALS + 1) if is_enough(values[:32], d) and is_enough(values, d)), None)


def _heaps(distinct: np.ndarray, tally: Floats) -> list[int]:
    """Nested grids on which ascending whole numbers are heaped, from 1 up, by forward selection on a likelihood ratio.

    The ends are left out and the mode is cut to the runner-up, since either may be a point mass. A grid must be
    within the interquartile range, so that without heaps the values would fall on it about evenly.
    """
    distinct, tally = distinct[1:-1], np.minimum(tally[1:-1], np.partition(tally[1:-1], -2)[-2])
    tally = tally / tally.min()  # Rows that come in blocks, as a cluster's do, count once.
    spread = np.ptp(distinct[np.searchsorted(tally.cumsum(), tally.sum() * np.array([0.25, 0.75]))])
    sizes = [size for size in ROUND_NUMBERS if FINEST_HEAP * spread <= size <= spread]
    rows_on = {size: float(tally[distinct % size == 0].sum()) for size in (1, *sizes)}

    def loglk(grids: list[int]) -> float:
        """The log-likelihood of each value's coarsest grid. Minus infinity unless the coarser has the fuller values."""
        rows = -np.diff([rows_on[size] for size in grids], append=0)
        rows_per_value = rows / -np.diff(1 / np.array(grids), append=0)
        is_rising = rows_per_value[0] > 0 and (rows_per_value[1:] > LEAST_HEAP * rows_per_value[:-1]).all()
        return float(rows @ np.log(rows_per_value)) if is_rising else -inf

    def stands_out(size: int, finer: int) -> bool:
        """Beside its neighbours, which a narrow peak on a round number does not."""
        beside = tally[distinct % size == finer].sum() + tally[distinct % size == size - finer].sum()
        return bool(rows_on[size] > max(LEAST_HEAP * beside / 2, LEAST_HEAPED * tally.sum()))

    grids, reached = [1], tally.sum() * log(tally.sum())
    while len(grids) < MAX_GRIDS:
        nested = [size for size in rows_on if all((size % grid == 0) != (grid % size == 0) for grid in grids)]
        gains = {size: loglk(sorted([*grids, size])) - reached for size in nested}
        finer = {size: max(grid for grid in grids if grid < size) for size in nested}
        if not (heaped := [size for size in nested if gains[size] > DECISIVE_NATS and stands_out(size, finer[size])]):
            break
        best = max(heaped, key=gains.__getitem__)
        grids = sorted([*grids, best])
        reached += gains[best]
    return grids
