"""A table as the searches read it: in an order of its own, in no units, and with every cell filled."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from dcgl.arrays import Floats, Indices
from dcgl.data.table import Table
from dcgl.discovery.columns import Column
from dcgl.discovery.graphs import Marks
from dcgl.discovery.imputation import filled
from dcgl.stats.bases import FEW_VALUES

MAX_CELLS = 1_000_000
ROW_LIMITS = 10_000, 100_000
LEAST_ROWS = 15
"""A mechanism that fewer rows show is not scored."""


@dataclass(frozen=True)
class Sample:
    table: Table
    """The same rows, with their gaps. Its counts say how often a resample holds each."""
    names: tuple[str, ...]
    columns: tuple[Column, ...]
    imperfect: bool
    """Whether an experiment changes how a node depends on its parents, rather than cutting it off from them."""
    seed: int

    @classmethod
    def of(cls, table: Table, names: Sequence[str], imperfect: bool = False, seed: int = 0) -> "Sample":
        names, rng = tuple(sorted(names)), np.random.default_rng([seed, 0])
        keys = [*(table.values[name] for name in names), table.survey, *(table.set_in[n] for n in sorted(table.set_in))]
        rows = np.lexsort(np.array(keys, dtype=float))
        ends, most = table.counts[rows].cumsum(), int(np.clip(MAX_CELLS // len(names), *ROW_LIMITS))
        kept = np.arange(table.size) if table.size <= most else np.sort(rng.choice(table.size, most, replace=False))
        rows = rows[np.searchsorted(ends, kept, side="right")]
        # A rare value must not be drawn away so that its column is constant, or empty.
        lost = [each for each in keys[: len(names)] if len(np.unique(each[rows][~np.isnan(each[rows])])) < 2]
        rows = np.append(rows, [end(each) for each in lost for end in (np.nanargmin, np.nanargmax)]).astype(np.intp)
        set_in = {name: table.set_in[name] for name in names if name in table.set_in}
        table = replace(table, values={name: table.values[name] for name in names}, set_in=set_in)
        table = table.take(rows, np.ones(len(rows)))
        values, domains = [table.values[name] for name in names], [table.domains[name] for name in names]
        discrete = [each.nominal or 0 < len(each.levels) <= FEW_VALUES for each in domains]
        columns = (
            Column.of(each, few, domain.spike, rng)
            for each, few, domain in zip(filled(values, discrete, rng), discrete, domains, strict=True)
        )
        return cls(table, names, tuple(columns), imperfect, seed)

    @property
    def size(self) -> int:
        return len(self.names)

    @cached_property
    def weight(self) -> Floats:
        """Sampling weights are scaled to add up to the number of equal rows that they are worth."""
        survey = self.table.survey
        return self.table.counts * survey * (survey.sum() / (survey @ survey))

    @cached_property
    def regimes(self) -> tuple[Marks, Indices]:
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
        every = tuple(np.flatnonzero(~is_set).tolist()), *changed
        return [each for each in every if sum(self._sizes[regime] for regime in each) >= LEAST_ROWS]

    @cached_property
    def _sizes(self) -> list[int]:
        return np.bincount(self.regimes[1]).tolist()

    def rows(self, regimes: tuple[int, ...]) -> Indices | slice:
        sets, regime = self.regimes
        return slice(None) if len(regimes) == len(sets) else np.flatnonzero(np.isin(regime, regimes))

    @cached_property
    def edge_costs(self) -> Floats:
        """In nats: the prior odds against each edge, and the dependence that filled cells show by chance."""
        present = np.array([~np.isnan(self.table.values[name]) for name in self.names], dtype=np.float32)
        share = (present @ present.T / present.shape[1]).clip(0.05).astype(float)
        # An edge of many parameters pays for them already, and seldom turns up by chance.
        widths = np.array([each.levels - 1 if each.discrete else 1 for each in self.columns])
        prior = np.log(max(self.size - 1, 2)) / np.outer(widths, widths)
        return prior + (prior + np.log(self.weight.sum()) / 2) * 2 * (1 - share) / share

    def draw(self, number: int) -> Floats:
        """How often each row is in one bootstrap resample, which keeps clusters together."""
        clusters = self.table.clusters
        unit = np.arange(len(self.weight)) if clusters is None else np.unique(clusters, return_inverse=True)[1]
        size = unit.max() + 1
        picked = np.random.default_rng([self.seed, 1, number]).integers(size, size=size)
        return np.bincount(picked, minlength=size)[unit].astype(float)

    def resampled(self, number: int) -> "Sample":
        return replace(self, table=replace(self.table, counts=self.draw(number)))
