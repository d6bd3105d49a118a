"""A table as the searches read it: sorted, standardised and imputed, with its regimes and bootstrap resamples."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from dcgl.arrays import Flags, Floats, Indices
from dcgl.data.table import Table
from dcgl.discovery.columns import EncodedColumn
from dcgl.discovery.imputation import imputed
from dcgl.stats.bases import FEW_VALUES

MAX_CELLS = 1_000_000
ROW_LIMITS = 10_000, 100_000
"""A search reads as many rows as make `MAX_CELLS`, but within these limits."""
MIN_ROWS = 15
"""A mechanism that fewer rows show is not scored."""


@dataclass(frozen=True)
class SearchData:
    """The rows and columns of a search. A node is the index of its name in `names`."""

    table: Table
    """The same rows, with their missing cells. Its counts say how often a resample holds each."""
    names: tuple[str, ...]
    columns: tuple[EncodedColumn, ...]
    imperfect: bool
    """Whether an experiment changes how a node depends on its parents, rather than cutting it off from them."""
    seed: int

    @classmethod
    def of(cls, table: Table, names: Sequence[str], imperfect: bool = False, seed: int = 0) -> "SearchData":
        """The named columns. Rows are sorted, so that their order cannot matter, and subsampled if they are many."""
        names = tuple(sorted(names))
        rng = np.random.default_rng([seed, 0])
        keys = [*(table.values[name] for name in names), table.survey, *(table.set_in[n] for n in sorted(table.set_in))]
        rows = np.lexsort(np.array(keys, dtype=float))
        ends = table.counts[rows].cumsum()
        max_rows = int(np.clip(MAX_CELLS // len(names), *ROW_LIMITS))
        is_small = table.size <= max_rows
        kept = np.arange(table.size) if is_small else np.sort(rng.choice(table.size, max_rows, replace=False))
        rows = rows[np.searchsorted(ends, kept, side="right")]
        # A rare value must not be drawn away so that its column is constant, or empty.
        lost = [key for key in keys[: len(names)] if len(np.unique(key[rows][~np.isnan(key[rows])])) < 2]
        rows = np.append(rows, [end(key) for key in lost for end in (np.nanargmin, np.nanargmax)]).astype(np.intp)
        set_in = {name: table.set_in[name] for name in names if name in table.set_in}
        table = replace(table, values={name: table.values[name] for name in names}, set_in=set_in)
        table = table.take(rows, np.ones(len(rows)))
        values, domains = [table.values[name] for name in names], [table.domains[name] for name in names]
        discrete = [domain.nominal or 0 < len(domain.levels) <= FEW_VALUES for domain in domains]
        columns = (
            EncodedColumn.of(column, few, domain.spike, rng)
            for column, few, domain in zip(imputed(values, discrete, rng), discrete, domains, strict=True)
        )
        return cls(table, names, tuple(columns), imperfect, seed)

    @property
    def size(self) -> int:
        return len(self.names)

    @property
    def is_discrete(self) -> bool:
        return all(column.discrete for column in self.columns)

    @cached_property
    def weight(self) -> Floats:
        """[rows]: sampling weights, scaled to add up to Kish's effective sample size."""
        survey = self.table.survey
        return self.table.counts * survey * (survey.sum() / (survey @ survey))

    @cached_property
    def regimes(self) -> tuple[Flags, Indices]:
        """The nodes that each regime sets, and each row's regime."""
        unset = np.zeros(len(self.weight), dtype=bool)
        if not self.table.set_in:
            return np.zeros((1, self.size), dtype=bool), unset.astype(np.intp)
        cells = np.column_stack([self.table.set_in.get(name, unset) for name in self.names])
        return np.unique(cells, axis=0, return_inverse=True)

    def mechanisms(self, node: int) -> list[tuple[int, ...]]:
        """For each mechanism by which the node may depend on its parents, the regimes in which it holds."""
        is_set = self.regimes[0][:, node]
        changed = [(regime,) for regime in np.flatnonzero(is_set).tolist() if self.imperfect]
        groups = tuple(np.flatnonzero(~is_set).tolist()), *changed
        return [regimes for regimes in groups if sum(self._sizes[regime] for regime in regimes) >= MIN_ROWS]

    @cached_property
    def _sizes(self) -> list[int]:
        return np.bincount(self.regimes[1]).tolist()

    def rows(self, regimes: tuple[int, ...]) -> Indices | slice:
        """The rows of these regimes."""
        sets, regime = self.regimes
        return slice(None) if len(regimes) == len(sets) else np.flatnonzero(np.isin(regime, regimes))

    @cached_property
    def edge_costs(self) -> Floats:
        """[nodes, nodes], in nats: the prior log odds against each edge. As a local heuristic they grow with the share
        of imputed cells, which show some dependence by chance."""
        present = np.array([~np.isnan(self.table.values[name]) for name in self.names], dtype=np.float32)
        share = (present @ present.T / present.shape[1]).clip(0.05).astype(float)
        # An edge of many parameters pays for them already, and seldom turns up by chance.
        widths = np.array([column.levels - 1 if column.discrete else 1 for column in self.columns])
        prior = np.log(max(self.size - 1, 2)) / np.outer(widths, widths)
        return prior + (prior + np.log(self.weight.sum()) / 2) * 2 * (1 - share) / share

    def draw(self, number: int) -> Floats:
        """How often each row is in one bootstrap resample, which keeps clusters together."""
        clusters = self.table.clusters
        unit = np.arange(len(self.weight)) if clusters is None else np.unique(clusters, return_inverse=True)[1]
        size = unit.max() + 1
        picked = np.random.default_rng([self.seed, 1, number]).integers(size, size=size)
        return np.bincount(picked, minlength=size)[unit].astype(float)

    def resampled(self, number: int) -> "SearchData":
        """One bootstrap resample, as new counts for the same rows."""
        return replace(self, table=replace(self.table, counts=self.draw(number)))
