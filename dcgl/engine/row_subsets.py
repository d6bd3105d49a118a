"""The rows that a plan reads. On a long table, each scramble of the random numbers takes its own subset of them.

The sizes are heuristics, which trade time for precision.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from dcgl.engine.cost import LEARNED_COST, cost_of
from dcgl.engine.particles import Population
from dcgl.estimation.dataset import LONG, Dataset
from dcgl.estimation.store import FactorStore
from dcgl.nn.members import Members
from dcgl.planner.plan import Plan

SCRAMBLES = 8
"""How many independent scrambles give the Monte Carlo error."""
REPLICATE_ROWS = 2**10
"""How many rows in each scramble show how far the replicates are from the fit."""
FEW_NODES, LEAST_ROWS = 8, 64
"""A plan that costs more than so many simple nodes reads fewer rows in proportion, but no fewer than that."""
MANY_NODES = 64
"""For a plan that costs more than so many simple nodes, `LONG` is lowered in proportion, down to a quarter."""
DRAWS_PER_ROW = 4
"""Replicates reweigh the rows, and would take the noise of a row's only draw for a difference between rows."""
WITH_EVIDENCE = 4
"""How many times as many rows it takes if evidence picks among them."""


@dataclass(frozen=True)
class RowSubset:
    scramble: int
    share: float
    """Its share of all the rows. At one over `SCRAMBLES`, the scrambles have every row once between them."""


@dataclass
class Populations:
    """Makes and keeps the populations of input rows that one query's passes read."""

    store: FactorStore
    made: dict[Hashable, Population] = field(default_factory=dict)
    _sizes: dict[tuple[str, ...], int] = field(default_factory=dict)

    def of(self, cells: tuple[str, ...], members: Members, subset: RowSubset | None) -> Population:
        if (key := (cells, members, subset)) not in self.made:
            dataset = self._taken(subset, members) if subset else self.store.dataset
            self.made[key] = Population.of(cells, dataset, members)
        return self.made[key]

    def subset(self, plan: Plan, members: Members, scramble: int, level: int) -> RowSubset | None:
        """Past `LONG` rows one draw for each is precise enough. Each `level` doubles the replicates' subset."""
        rows = self._size(plan.cells)
        nodes = max(FEW_NODES, len(plan.draws), cost_of(plan, self.store.factors_of(plan)) // LEARNED_COST)
        wanted = REPLICATE_ROWS * (WITH_EVIDENCE if plan.is_weighted else 1)
        enough = max(LEAST_ROWS, wanted * FEW_NODES // nodes) << level
        longest = max(LONG // 4, LONG * MANY_NODES // max(nodes, MANY_NODES))
        if rows <= (min(enough, longest) if members.rounds else longest):
            return None
        return RowSubset(scramble, min(1 / SCRAMBLES, enough / rows) if members.rounds else 1 / SCRAMBLES)

    def _size(self, cells: tuple[str, ...]) -> int:
        """How many rows of these inputs are both distinct and independent."""
        if cells not in self._sizes:
            dataset = self.store.dataset
            first, _ = dataset.distinct_in(cells, dataset.showing(cells))
            self._sizes[cells] = min(dataset.units, len(first))
        return self._sizes[cells]

    def _taken(self, subset: RowSubset, members: Members) -> Dataset:
        """Its multipliers are shrunk, so that all the scrambles together vary as much as the whole table would."""
        dataset, start = self.store.dataset, subset.scramble / SCRAMBLES
        rows = ((self._places >= start) & (self._places < start + subset.share)).nonzero()[:, 0]
        multipliers = dataset.multipliers[: members.replicates, rows] * (SCRAMBLES * subset.share) ** 0.5
        return dataset.subset(rows, multipliers)

    @cached_property
    def _places(self) -> Tensor:
        """A uniform number for each record, which equal rows and those of one cluster share."""
        dataset = self.store.dataset
        unit = dataset.distinct_of_record if dataset.cluster is None else dataset.cluster
        uniforms = np.random.default_rng([dataset.seed, 2]).random(int(unit.max()) + 1)
        return torch.as_tensor(uniforms, device=unit.device)[unit]
