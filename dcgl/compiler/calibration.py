"""Fits a factor's ranks to the data along one parent, for a query that reads more of its distribution than the mean.

A family keeps one spread and one shape unless the rows clearly show more. That is best for prediction, and would make
the effect on a quantile equal that on the mean, with an interval that allows for nothing else.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from dcgl.compiler.corrections import Profile
from dcgl.compiler.factors import Factor
from dcgl.compiler.records import Members, Records, generator
from dcgl.units import Unit
from dcgl.units.base import Written
from dcgl.units.reranked import Reranked
from dcgl.units.scores import below, between

KNOTS = (-2.7, -2.1, -1.5, -0.75, 0.0, 0.75, 1.5, 2.1, 2.7)
TRUST = 1.5
"""How many rows beyond a knot the family's own shape is worth there."""
LEAST_SLOPE = 0.1
MAX_ROWS = 2**17


class Calibrated(Factor):
    def __init__(self, factor: Factor, profile: Profile, moves: Tensor) -> None:
        """`moves` is [members, the profile's parts, knots]."""
        super().__init__(*factor.arguments)
        self.profile, self.moves = profile, moves

    def forward(self, predictors: Sequence[Tensor], written: Written, members: Members) -> Unit:
        shares, knots = self.profile(predictors).double(), self.moves.new_tensor(KNOTS)
        heights = knots + (shares / shares.sum(-1, keepdim=True)) @ self.moves[: members.size, None]
        return Reranked(super().forward(predictors, written, members).ranked, knots, heights)


def calibrated(factor: Factor, profile: Profile, columns: Sequence[Tensor], weight: Tensor, records: Records) -> Factor:
    """`columns` are the factor's predictors and then its target, for each record."""
    rng, members = generator(records.seed, "calibration"), records.members
    rows = (weight > 0).nonzero()[:, 0]
    rows = rows[torch.randperm(len(rows), generator=rng)[:MAX_ROWS]]
    *predictors, value = (each[rows][None, None] for each in columns)
    uniform, size = (
        torch.rand(len(rows), generator=rng, dtype=torch.float64),
        max(1, 2**22 // members.size // factor.width),
    )
    parts = []
    for some in torch.arange(len(rows)).split(size):
        unit = factor([each[..., some] for each in predictors], {}, members).ranked
        parts.append(between(*unit.scores(value[..., some]), uniform[some])[:, 0].expand(members.size, -1))
    scores = torch.cat(parts, 1).nan_to_num(0, 40, -40)
    # The spread was fitted to held-out residuals, which are larger than these.
    scores /= (weight[rows] @ scores[0].square() / weight[rows].sum()).sqrt().clamp(0.8, 1)

    ascending, order = scores.sort(1)
    weights, knots = torch.cat([each[:, rows] for each in records.reweighed(weight, members)]), scores.new_tensor(KNOTS)
    moves = []
    for share in profile(predictors)[0, 0].double().T:
        cumulative = (weights * share).gather(1, order).cumsum(1)
        places = torch.searchsorted(cumulative, below(knots) * cumulative[:, -1:]).clamp(max=len(rows) - 1)
        beyond = share @ records.count[rows] * below(-knots.abs())
        heights = knots + (ascending.gather(1, places) - knots) * beyond / (beyond + TRUST)
        moves.append((heights - LEAST_SLOPE * knots).cummax(1).values - (1 - LEAST_SLOPE) * knots)
    return Calibrated(factor, profile, torch.stack(moves, 1))
