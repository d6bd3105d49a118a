"""A unit confined between two bounds."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from dcgl.units.base import Ranked
from dcgl.units.flow import Flow
from dcgl.units.mixture import Mixture
from dcgl.units.normal import Normal
from dcgl.units.scores import log_below, log_density, log_mass, score_of_logs

MAX_SUMMED = 2000
"""A mean over more whole numbers than this is as good by quadrature."""


@dataclass(frozen=True)
class Truncated(Ranked):
    """The bounds are included, and one that is None is absent. All is in logarithms, so they can be far in a tail."""

    family: Ranked
    low: Tensor | None
    high: Tensor | None

    def sample(self, noise: Tensor) -> Tensor:
        (start, end), mass = self._window, self._mass
        under, over = mass + log_below(noise), mass + log_below(-noise)
        score = score_of_logs(
            under if self.low is None else under.logaddexp(log_below(start)),
            over if self.high is None else over.logaddexp(log_below(-end)),
        )
        inside = score.clamp(start.detach().nextafter(end.detach()), end)
        return torch.where(mass > -torch.inf, self._clamped(self.family.sample(inside)), torch.nan)

    def scores(self, value: Tensor) -> tuple[Tensor, Tensor]:
        (start, end), mass = self._window, self._mass
        low, high = (
            score_of_logs(log_mass(start, score.minimum(end)) - mass, log_mass(score.maximum(start), end) - mass)
            for score in self.family.scores(value)
        )
        return low, high

    def loglk(self, value: Tensor) -> Tensor:
        if not (isinstance(self.family, Flow) and torch.is_grad_enabled()):
            return self._confined(self.family.loglk(value) - self._mass, value)
        logs, ends = self.family.loglk_and_scores(value, [end for end in (self.low, self.high) if end is not None])
        return self._confined(logs - self._mass_within(ends[0], ends[-1]), value)

    def logmass(self, value: Tensor) -> Tensor:
        if not self.has_mass:
            return super().logmass(value)
        return self._confined(self.family.logmass(value) - self._mass, value)

    @property
    def mean(self) -> Tensor:
        family, (start, end) = self.family, self._window
        if isinstance(family, Normal):
            shift = (log_density(start) - self._mass).exp() - (log_density(end) - self._mass).exp()
            return family.loc + family.scale * shift
        if isinstance(family, Mixture):
            parts = tuple(Truncated(part, self.low, self.high) for part in family.parts)
            masses = torch.stack(torch.broadcast_tensors(*(part._mass for part in parts)), -1)
            return Mixture((family.weights.log() + masses).softmax(-1), parts).mean
        if family.has_counts:
            ends = self.sample(start.new_tensor(-8.0)), self.sample(start.new_tensor(8.0))
            first = ends[0].ceil()
            width = float((ends[1] - ends[0]).nan_to_num().max())
            if width <= MAX_SUMMED:
                return sum(((first + k) * self.loglk(first + k).exp() for k in range(int(width) + 1)), 0 * first)
        # A tail that is left whole has no mean if the family has none.
        return super().mean + (0 * family.mean if self.low is None or self.high is None else 0)

    @property
    def is_discrete(self) -> bool:
        return self.family.is_discrete

    @property
    def has_counts(self) -> bool:
        return self.family.has_counts

    @property
    def atoms(self) -> list[Tensor]:
        return self.family.atoms

    @cached_property
    def _window(self) -> tuple[Tensor, Tensor]:
        """The family's scores at the bounds."""
        bound = self.high if self.low is None else self.low
        endless = torch.tensor(torch.inf, dtype=torch.float64, device="cpu" if bound is None else bound.device)
        start = -endless if self.low is None else self.family.scores(self.low)[0]
        return start, endless if self.high is None else self.family.scores(self.high)[1]

    @cached_property
    def _mass(self) -> Tensor:
        return self._mass_within(*self._window)

    def _mass_within(self, start: Tensor, end: Tensor) -> Tensor:
        return log_below(-start) if self.high is None else log_below(end) if self.low is None else log_mass(start, end)

    def _clamped(self, value: Tensor) -> Tensor:
        return value if self.low is None and self.high is None else value.clamp(self.low, self.high)

    def _confined(self, logs: Tensor, value: Tensor) -> Tensor:
        return torch.where(self._clamped(value) == value, logs, -torch.inf)
