"""The splits that a policy tree may make: each node's values in bins, and conditions that print exactly."""

from dataclasses import dataclass

import numpy as np

from dcgl.arrays import Flags, Floats, Indices
from dcgl.model import terms as t
from dcgl.model.arithmetic import encode
from dcgl.model.dates import Date, as_date
from dcgl.model.domains import Domain
from dcgl.model.printer import roundest, show_level

# These sizes are set by judgement.
MAX_BINS = 255
MAX_SORTED = 2**14
"""The quantiles that bound the bins are taken from about so many rows."""
TAIL_CUTS = 12
"""Under a budget, so many more cuts lie in each tail, evenly spaced up to the budget's share of the rows."""
ALL_SUBSETS_UP_TO = 6
"""With more names than this, they are put in order of their rewards and cut, as in CART (Breiman et al. 1984)."""


@dataclass(frozen=True)
class BinnedNode:
    variable: t.Var
    bins: Indices
    """[rows]: each row's bin."""
    names: tuple[t.Level, ...]
    """The level in each bin, if the levels have no order."""
    cuts: tuple[float, ...]
    """Otherwise, the least value of each bin after the first."""

    @classmethod
    def of(cls, variable: t.Var, values: Floats, domain: Domain, share: float | None = None) -> "BinnedNode":
        """`share` is the policy's budget. A missing value gets any bin."""
        if not domain.date and (domain.nominal or (domain.closed and len(domain.levels) == 2)):
            codes = np.array([*map(encode, domain.levels)])
            order = codes.argsort()
            return cls(
                variable, order[np.searchsorted(codes[order], values).clip(max=len(codes) - 1)], domain.levels, ()
            )
        present = values[~np.isnan(values)]
        has_few = 0 < len(domain.levels) <= MAX_BINS
        edges = np.sort(domain.levels) if has_few else _quantiles(present, share)
        lows = np.maximum(edges[:-1], edges[1:] - 1) if has_few else edges[:-1]  # A whole level is its own cut.
        cuts = [float(show_level(cut)) for cut in map(roundest, lows.tolist(), edges[1:].tolist())]  # As printed.
        if domain.date:
            cuts = [date for cut in cuts if (date := as_date(str(Date(cut)))) is not None]
        cuts = sorted(set(cuts))
        return cls(variable, np.searchsorted(cuts, values, side="right"), (), tuple(cuts))

    @property
    def size(self) -> int:
        return len(self.names) or len(self.cuts) + 1

    @property
    def groups(self) -> int:
        """How many groups a split is free to sort: the names, or else two."""
        return max(2, len(self.names))

    def totals(self, rows: Indices, columns: Floats) -> Floats:
        """[bins, columns]: the sums over these rows of `columns`, which is [columns, those rows]."""
        bins = self.bins[rows]
        return np.stack([np.bincount(bins, column, self.size) for column in columns], 1)

    def subsets(self, totals: Floats) -> Flags:
        """[splits, bins]: the bins on the left of each split. `totals` has each bin's weight, and then its rewards."""
        prefixes = np.tri(self.size - 1, self.size, dtype=bool)
        if not self.names:
            return prefixes
        if self.size <= ALL_SUBSETS_UP_TO:
            subsets = np.arange(1, 2 ** (self.size - 1))[:, None] >> np.arange(self.size)[::-1] & 1 > 0
        else:
            means = totals[:, 1:] / np.maximum(totals[:, :1], 1e-300)
            subsets = np.concatenate([prefixes[:, column.argsort().argsort()] for column in means.T])
        return subsets ^ (2 * subsets.sum(1, keepdims=True) > self.size)

    def condition(self, subset: Flags) -> t.Op:
        """What holds in these bins and in no others."""
        if self.names:
            levels = [level for level, is_in in zip(self.names, subset, strict=True) if is_in]
            name = "in" if len(levels) > 1 else "eq"
        else:
            name, levels = "lt", [self.cuts[subset.sum() - 1]]
        span = self.variable.span
        return t.Op(name, (self.variable, *(t.Const(level, span=span) for level in levels)), span=span)


def _quantiles(values: Floats, share: float | None) -> Floats:
    """Evenly spaced ones, and finer ones in the tails if those are too coarse to spend a small budget."""
    some = np.sort(values[:: 1 + len(values) // MAX_SORTED])
    edges = some[np.linspace(0, len(some) - 1, MAX_BINS).astype(int)]
    if share and share * MAX_BINS < TAIL_CUTS:
        counts = np.linspace(0, share * len(values), TAIL_CUTS + 1).astype(int)[1:]
        edges = np.concatenate([edges, np.sort(values)[[*counts, *-counts, *(counts - 1), *(-counts - 1)]]])
    return np.unique(edges)
