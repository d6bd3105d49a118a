"""The correction of a censored node, by the doubly robust transformation of Rubin and van der Laan (2007).

With Q(j) the model's mean of the expression given all that is seen before period j, a row's residual is

    Σ over the periods j that it reaches   W(j) · (Q(j + 1) − Q(j))

W(j) is 0 if the row is censored within the period, and otherwise 1 over its chance of not being censored until the
period's end or its own event. Q(j + 1) is the expression itself once the event is seen. The residual has the right mean
if either the node's hazards or those of being censored are right. With no covariates, it gives Kaplan and Meier's
estimate, and through a child Aalen and Johansen's (1978).

Each Q(j) is a sum over the later periods. So the residual is the usual one, the expression at the row less its mean
over the periods, with a scale on the first and on each period's part of the second.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from dcgl.engine.checks import Checks
from dcgl.nn.factor import Factor
from dcgl.nn.members import Members
from dcgl.units.base import Written
from dcgl.units.ordinal import Ordinal
from dcgl.units.scores import below

RARELY_FOLLOWED = 0.01
"""A row is not followed to where its chance of not yet being censored is under this, as for a rare treatment."""
MOST_UNSEEN = 0.1
"""A judgement: a measure has no value if a greater share of its population outlasts the follow-up of rows like it. For
a probability, that share is the width of the bounds that the data leaves."""


class InPeriods(Factor):
    """A censored node's factor, with each value moved to the one that stands for its period."""

    def __init__(self, factor: Factor, ends: Tensor, values: Tensor, points: int = 1) -> None:
        """The second axis of its inputs runs over so many `points`, and within each over the rows."""
        super().__init__(*factor.arguments)
        self.factor, self.ends, self.values, self.points = factor, ends, values, points

    def forward(self, inputs: Sequence[Tensor], written: Written, members: Members) -> Ordinal:
        """The points of a curve mostly have the same inputs, and each set of those is evaluated once."""
        _, size, draws = np.broadcast_shapes((1, 1, 1), *(column.shape for column in inputs))
        points = min(self.points, size)
        by_point = [column.expand(1, size, draws).reshape(points, -1) for column in inputs]
        kinds = [column.unique(dim=0, return_inverse=True)[1] for column in by_point if (column != column[:1]).any()]
        kind = torch.stack([self.ends.new_zeros(points).long(), *kinds]).unique(dim=1, return_inverse=True)[1]
        some = kind.new_empty(int(kind.max()) + 1).scatter_(0, kind, torch.arange(points, device=kind.device))
        unit = self.factor([column[some].view(1, -1, 1) for column in by_point], written, members).ranked
        lasting = below(-unit.scores(self.ends.view(1, 1, -1))[1])[0].expand(len(some) * size * draws // points, -1)
        chances = -pad(pad(lasting, (1, 0), value=1.0), (0, 1)).diff().clamp(max=0)
        return Ordinal(self.values, chances.unflatten(0, (len(some), -1))[kind].view(1, size, draws, -1))

    def mean(self, inputs: Sequence[Tensor], members: Members) -> None:
        """There is no shortcut: the factor's fitted mean is that of values which have not been moved."""


class AtRows(InPeriods):
    """`InPeriods` at the rows' own predictors, for which the `chances` [rows, periods + 1] are known already."""

    def __init__(self, periods: InPeriods, chances: Tensor) -> None:
        super().__init__(periods.factor, periods.ends, periods.values, periods.points)
        self.chances = chances

    def forward(self, inputs: Sequence[Tensor], written: Written, members: Members) -> Ordinal:
        return Ordinal(self.values, self.chances.repeat(self.points, 1)[None, :, None])


@dataclass(frozen=True)
class FollowUp:
    """How the records were followed for one censored node. Tensors are [records] unless stated."""

    recorded: Tensor
    is_censored: Tensor
    ends: Tensor
    """[periods]"""
    values: Tensor
    """[periods + 1]: those that stand for the periods, and for all past the last."""
    staying: Tensor
    """[records, periods + 1]: the chance of not being censored before each end, and last before the record's value."""
    is_rare: Tensor
    """[records, periods + 1]: whether a record like it is hardly ever followed as far as each of the `values`."""
    least: float
    """Where the chances in `staying` are truncated."""
    chances: Tensor
    """[records, periods + 1]: the node's held-out chance of each of the `values`."""

    @cached_property
    def cells(self) -> Tensor:
        """What stands for the node's value. A censored one has no weight, and counts as no event."""
        return torch.where(self.is_censored, self.values[-1], self.recorded)

    @cached_property
    def event_scales(self) -> Tensor:
        """The inverse probability of censoring weights, which are 0 where a record is censored."""
        return ~self.is_censored / self.staying[:, -1].clamp(min=self.least)

    @cached_property
    def period_scales(self) -> Tensor:
        """[records, periods + 1]: the scale of each period's part of the model's mean."""
        outlasts = self._outlasts
        through = outlasts / self.staying[:, :-1].clamp(min=self.least)
        has_event = pad(outlasts, (1, 0), value=True)[:, :-1] & ~outlasts
        seen = pad(through + has_event * self.event_scales[:, None], (0, 1))
        return ((seen - pad(through, (1, 0))) / self._reaching.clamp(min=1e-200)).cumsum(1)

    def scales_at(self, horizons: Tensor) -> Tensor:
        """[points, records]: the inverse probability of censoring weights for what is settled by these periods."""
        through = 1 / self.staying[:, :-1].clamp(min=self.least)
        by_period = pad(torch.where(self._outlasts, through, self.event_scales[:, None]), (1, 0), value=1.0)
        return by_period.T.gather(0, (horizons + 1).clamp(max=len(self.ends)))

    def horizons(self, drawn: Tensor, terms: Tensor) -> Tensor:
        """[points, rows]: the last period in which an event gives the expression another value than no event does.

        `terms` is [points, rows, draws], and `drawn` has the index of each draw's period. It is -1 if there is none.
        """
        by_period = terms.new_zeros(*terms.shape[:2], len(self.values))
        by_period.index_add_(2, drawn, terms.nan_to_num(0, 0, 0).expand(-1, -1, len(drawn)))
        differs = ~by_period.isclose(by_period[..., -1:], rtol=1e-9, atol=0)
        return (differs * torch.arange(1, len(self.values) + 1, device=terms.device)).amax(-1) - 1

    def checks(self, name: str, horizons: Tensor, mass: Tensor, rows: Tensor) -> Checks:
        """Whether the rows that count are followed as far as the measure reads. `horizons` and `mass` are [points,
        records]. The share that is not followed is reported if it exceeds 0.5 / √`rows`, a proportion's greatest error.
        """
        counts, is_read = (mass != 0) & ~self.recorded.isnan(), horizons >= 0
        horizon = torch.where(counts & is_read, self.values[horizons], -torch.inf).amax(1)
        lost, ended = (
            torch.where(counts & among, self.recorded, -torch.inf).amax(1)
            for among in (self.is_censored, ~self.is_censored)
        )
        # The chance of reaching a period falls, so the greatest is that of the first to which a row is not followed.
        outlasts = (self._reaching * self.is_rare).cummax(1).values.T.gather(0, horizons.clamp(min=0))
        unseen = ((mass.abs() * outlasts * is_read).sum(1) / mass.abs().sum(1)).nan_to_num(0)
        is_past = ((lost >= ended) & (horizon > lost)) | (unseen > MOST_UNSEEN)
        is_material = unseen > 0.5 / rows.sqrt()
        return {("outlasting", name): is_past, ("unfollowed", name): unseen * (is_material & ~is_past)}

    @cached_property
    def _outlasts(self) -> Tensor:
        """[records, periods]: whether the record is known to have no event up to each end."""
        recorded = self.recorded[:, None]
        return torch.where(self.is_censored[:, None], recorded >= self.ends, recorded > self.ends)

    @cached_property
    def _reaching(self) -> Tensor:
        """[records, periods + 1]: the node's chance of reaching each period."""
        return self.chances.flip(1).cumsum(1).flip(1)
