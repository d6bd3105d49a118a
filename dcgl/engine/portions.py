"""On a long table, each batch of draws takes its own portion of the rows."""

from dataclasses import dataclass

import numpy as np
import torch

from dcgl.compiler.records import Members, Records
from dcgl.planner.plan import Plan

BATCHES = 8
"""How many independent scrambles give the Monte Carlo error."""
LONG = 2**15
"""With more rows than this the fit's members hardly differ, and one draw for each row is precise enough."""
REPLICATE_ROWS = 2**10
"""How many rows in each batch show how far the replicates are from the fit."""
DRAWS_PER_ROW = 4
"""Replicates reweigh the rows, and would take the noise of a row's only draw for a difference between rows."""
WITH_EVIDENCE = 4
"""How many times as many it takes if evidence picks among them."""


@dataclass(frozen=True)
class Portion:
    batch: int
    share: float
    """Of all the rows. At one over `BATCHES`, the batches have every row once between them."""

    @classmethod
    def of(cls, plan: Plan, members: Members, rows: int, batch: int, level: int) -> "Portion | None":
        """`rows` is how many independent and distinct rows the plan reads. Each `level` doubles a small portion."""
        enough = REPLICATE_ROWS * (WITH_EVIDENCE if plan.is_weighted else 1) << level
        if rows <= (min(enough, LONG) if members.rounds else LONG):
            return None
        return cls(batch, min(1 / BATCHES, enough / rows) if members.rounds else 1 / BATCHES)

    def taken_from(self, records: Records, members: Members) -> Records:
        """Its replicates are drawn in, so that all the batches together vary as much as the whole table would."""
        unit = records.distinct_of_record if records.cluster is None else records.cluster
        places = torch.as_tensor(np.random.default_rng([records.seed, 2]).random(int(unit.max()) + 1))[unit]
        rows = ((places - self.batch / BATCHES) % 1 < self.share).nonzero()[:, 0]
        excess = records.excess[: members.size - members.folds, rows] * (BATCHES * self.share) ** 0.5
        return records.copied(rows, torch.ones(()), {}, excess)
