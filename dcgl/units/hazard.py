"""The unit of a censored node with no declared family, and the likelihood of a censored value."""

from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from dcgl.units.base import Ranked, Unit
from dcgl.units.scores import log_below, log_mass, score_of
from dcgl.units.tensors import LIST, pick, piece_of


@dataclass(frozen=True)
class PiecewiseHazard(Ranked):
    """A hazard that is a baseline hazard times a relative risk, which is constant within each of some periods.

    The cumulative baseline hazard is the broken line through the knots, continued past the last. A value that two knots
    share has mass.
    """

    risks: Tensor = field(metadata=LIST)
    """[..., periods]. The last holds from there on."""
    starts: Tensor = field(metadata=LIST)
    """[periods]: the cumulative baseline hazard at which each starts."""
    knots: Tensor = field(metadata=LIST)
    """Ascending values."""
    baseline: Tensor = field(metadata=LIST)
    """The cumulative baseline hazard at each knot, rising from 0."""

    def sample(self, noise: Tensor) -> Tensor:
        hazard = -log_below(-noise)
        period = piece_of(pad(self._at_starts, (0, 1)), hazard)
        baseline = self.starts[period] + (hazard - pick(self._at_starts, period)) / pick(self.risks, period)
        return _broken_line(self.baseline, self.knots, baseline, right=False)[0]

    def scores(self, value: Tensor) -> tuple[Tensor, Tensor]:
        high = self._score(value, right=True)
        return self._score(value, right=False) if self.atoms else high, high

    def loglk(self, value: Tensor) -> Tensor:
        baseline, slope = _broken_line(self.knots, self.baseline, value, right=True)
        hazard, risk = self._cumulative(baseline)
        density = torch.where(value < self.knots[0], -torch.inf, (risk * slope).log() - hazard)
        return torch.where(torch.isin(value, self._atoms), self.logmass(value), density) if self.atoms else density

    def logmass(self, value: Tensor) -> Tensor:
        return log_mass(*self.scores(value))

    @property
    def atoms(self) -> list[Tensor]:
        return [*self._atoms]

    @cached_property
    def _atoms(self) -> Tensor:
        return self.knots[1:][self.knots.diff() == 0]

    @cached_property
    def _at_starts(self) -> Tensor:
        """[..., periods]: the cumulative hazard at the start of each."""
        return pad((self.risks[..., :-1] * self.starts.diff()).cumsum(-1), (1, 0))

    def _cumulative(self, baseline: Tensor) -> tuple[Tensor, Tensor]:
        """The cumulative hazard where that of the baseline has this value, and the relative risk there."""
        period = torch.searchsorted(self.starts[1:], baseline.detach().contiguous())
        risk = pick(self.risks, period)
        return pick(self._at_starts, period) + risk * (baseline - self.starts[period]), risk

    def _score(self, value: Tensor, right: bool) -> Tensor:
        hazard, _ = self._cumulative(_broken_line(self.knots, self.baseline, value, right)[0])
        return score_of(-(-hazard).expm1(), (-hazard).exp())


@dataclass(frozen=True)
class RightCensored(Ranked):
    """A unit as rows show it: where one `is_censored`, its value stands for all the greater ones."""

    unit: Ranked
    is_censored: Tensor

    def sample(self, noise: Tensor) -> Tensor:
        return self.unit.sample(noise)

    def scores(self, value: Tensor) -> tuple[Tensor, Tensor]:
        low, high = self.unit.scores(value)
        return torch.where(self.is_censored, high, low), torch.where(self.is_censored, torch.inf, high)

    def loglk(self, value: Tensor) -> Tensor:
        return torch.where(self.is_censored, log_below(-self.unit.scores(value)[1]), self.unit.loglk(value))

    @property
    def has_mass(self) -> bool:
        return True


def as_recorded(unit: Unit, indicator: Tensor | None) -> Unit:
    """The unit for rows that are censored where the `indicator` is 1; or if there is none, the unit itself."""
    return unit if indicator is None else RightCensored(unit.ranked, indicator == 1)


def _broken_line(knots: Tensor, heights: Tensor, at: Tensor, right: bool) -> tuple[Tensor, Tensor]:
    """Its height and its slope at some points. It is level before the first knot, and goes on past the last. Where it
    jumps, it has the limit from the `right`, or else from the left."""
    piece = torch.searchsorted(knots[1:-1], at.detach().contiguous(), right=right)
    slope = heights.diff()[piece] / knots.diff()[piece]
    return heights[piece] + slope * (at - knots[piece]).clamp(min=0), slope
