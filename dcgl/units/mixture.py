"""Mixtures. Their noise is the rank in the whole mixture, so a counterfactual does not depend on how it is divided."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import pad

from dcgl.units.base import Ranked
from dcgl.units.scores import MAX_NOISE, below, log_below, log_density, score_of, score_of_logs
from dcgl.units.tensors import LIST, mapped, pick, piece_of, taken, with_gradient_of

MAX_STEPS = 120
CLOSE = 1e-5
"""A gap in the score from which one more Newton step leaves only rounding."""


@dataclass(frozen=True)
class Mixed(Ranked):
    """A finite mixture, with the parts' `weights` along the last axis. Subclasses say how the parts are held."""

    weights: Tensor = field(metadata=LIST)

    @abstractmethod
    def _by_part(self, of: Callable[[Ranked, Tensor], Tensor], value: Tensor) -> Tensor:
        """A function of a part and the value, with the parts along the last axis."""

    @abstractmethod
    def _draw_from(self, part: Tensor, noise: Tensor) -> Tensor:
        """A draw from the part with this index."""

    def draw(self, noise: Tensor) -> Tensor:
        """The rank picks a part, and what is left of it serves as that part's noise."""
        rank = below(noise)
        ends = pad(self.weights.cumsum(-1), (1, 0))
        part = piece_of(ends, rank)
        under, over = rank - pick(ends, part), below(-noise) - pick(ends[..., -1:] - ends, part + 1)
        weight = pick(self.weights, part)
        return self._draw_from(part, score_of(under.clamp(min=1e-17) / weight, over.clamp(min=1e-17) / weight))

    def sample(self, noise: Tensor) -> Tensor:
        """The quantile. If the mixture has a density, its gradient follows from the implicit function theorem
        (Figurnov, Mohamed and Mnih 2018): that of the gap in the score, over the score's slope in the value."""
        value = self._quantile(noise)
        if not torch.is_grad_enabled() or self.has_mass:
            return value
        gap = noise - self.scores(value)[1]
        if not gap.requires_grad:
            return value
        with torch.no_grad():
            inverse_slope = (log_density(noise) - self.loglk(value)).exp().nan_to_num(0, 0, 0)
        return with_gradient_of(gap * inverse_slope, value)

    @torch.no_grad()
    def _quantile(self, noise: Tensor) -> Tensor:
        """Newton's method on the score, from a `draw`. Where a step cannot be trusted, a bracket is halved instead."""
        noise = noise.clamp(-MAX_NOISE, MAX_NOISE)
        result = self._guess(noise)
        done = ~result.isfinite()
        for atom in self.atoms:
            result, done = self._at_atom(atom, noise, result, done)
        shape, result = result.shape, result.flatten().clone()
        places = (~done).flatten().nonzero()[:, 0]
        unit = taken(self, shape, places)
        value = result[places]
        noise = noise.expand(shape).flatten()[places]
        low, high, last = (torch.full_like(value, fill) for fill in (-torch.inf, torch.inf, torch.inf))
        for _ in range(MAX_STEPS):
            gap, step = unit._newton(value, noise)
            low, high = torch.where(gap < 0, value, low), torch.where(gap < 0, high, value)
            trusted = step.isfinite() & (step >= low) & (step <= high) & (gap.abs() < last / 2)
            if len(loose := (~trusted & (high - low).isinf()).nonzero()[:, 0]):
                least, most = taken(unit, value.shape, loose)._bracket(noise[loose])
                low[loose], high[loose] = low[loose].clamp(least, most), high[loose].clamp(least, most)
            middle = torch.where((low > 0) & (high > 4 * low), low.sqrt() * high.sqrt(), (low + high) / 2)
            done = torch.where(trusted, gap.abs() < CLOSE, ~((middle > low) & (middle < high)))
            value, last = torch.where(trusted, step, middle), torch.where(trusted, gap.abs(), torch.inf)
            if self.has_counts:
                value, done = unit._at_atom(value.round(), noise, value, done)
            result[places] = value
            if not len(rest := (~done).nonzero()[:, 0]):
                break
            unit = taken(unit, done.shape, rest)
            places, value, last, noise, low, high = (tensor[rest] for tensor in (places, value, last, noise, low, high))
        return result.view(shape) + 0.0

    def scores(self, value: Tensor) -> tuple[Tensor, Tensor]:
        high = self._total(self._by_part(lambda part, at: part.scores(at)[1], value))
        return self._total(self._by_part(lambda part, at: part.scores(at)[0], value)) if self.has_mass else high, high

    def loglk(self, value: Tensor) -> Tensor:
        """A mass outweighs any density."""
        anything = self._log_average(self._by_part(lambda part, at: part.loglk(at), value))
        if self.is_discrete or not self.has_mass:
            return anything
        return torch.where((mass := self.logmass(value)) > -torch.inf, mass, anything)

    def logmass(self, value: Tensor) -> Tensor:
        return self._log_average(self._by_part(lambda part, at: part.logmass(at), value))

    @property
    def mean(self) -> Tensor:
        means = self._by_part(lambda part, zero: part.mean + zero, self.weights.new_zeros(()))
        return (self.weights * means.where(self.weights > 0, 0)).sum(-1)

    def _guess(self, noise: Tensor) -> Tensor:
        """Where the search for the quantile starts."""
        return self.draw(noise)

    def _bracket(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The value lies among those that the parts give for this noise. They can cost more than all the steps."""
        quantiles, weights = torch.broadcast_tensors(
            self._by_part(lambda part, at: part.sample(at), noise), self.weights
        )
        return quantiles.where(weights > 0, torch.inf).amin(-1), quantiles.where(weights > 0, -torch.inf).amax(-1)

    def _newton(self, value: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """By how much the value's score is over the noise, and the value that would close that gap."""
        side = torch.where(noise > 0, -1.0, 1.0)
        tails = self._by_part(lambda part, at: below(side.view(at.shape) * part.scores(at)[1]), value)
        score = side * torch.special.ndtri((self.weights * tails).sum(-1).clamp(max=1))
        if self.is_discrete:
            return score - noise, value + torch.inf
        density = (self.weights * self._by_part(lambda part, at: part.loglk(at).exp(), value)).sum(-1)
        return score - noise, value - (score - noise) * log_density(score).exp() / density

    def _at_atom(self, atom: Tensor, noise: Tensor, value: Tensor, done: Tensor) -> tuple[Tensor, Tensor]:
        low, high = self.scores(atom)
        is_atom = (low < noise) & (noise <= high)
        return torch.where(is_atom, atom, value), done | is_atom

    def _total(self, scores: Tensor) -> Tensor:
        return score_of_logs(self._log_average(log_below(scores)), self._log_average(log_below(-scores)))

    def _log_average(self, logs: Tensor) -> Tensor:
        """What is impossible in every part has no gradient, in place of NaN."""
        if self.weights.all():
            logs = logs + self.weights.log()
        else:
            logs = torch.where(self.weights == 0, -torch.inf, logs + self.weights.clamp(min=1e-320).log())
        if not logs.requires_grad:
            return logs.logsumexp(-1)
        impossible = (logs == -torch.inf).all(-1)
        return torch.where(impossible, -torch.inf, torch.where(impossible[..., None], 0, logs).logsumexp(-1))


@dataclass(frozen=True)
class Mixture(Mixed):
    """A mixture whose parts may be of any families."""

    parts: tuple[Ranked, ...]

    def _by_part(self, of: Callable[[Ranked, Tensor], Tensor], value: Tensor) -> Tensor:
        return torch.stack(torch.broadcast_tensors(*(of(part, value) for part in self.parts)), -1)

    def _draw_from(self, part: Tensor, noise: Tensor) -> Tensor:
        return pick(self._by_part(lambda unit, at: unit.draw(at), noise), part)

    @property
    def is_discrete(self) -> bool:
        return all(part.is_discrete for part in self.parts)

    @property
    def has_counts(self) -> bool:
        return any(part.has_counts for part in self.parts)

    @property
    def atoms(self) -> list[Tensor]:
        return [atom for part in self.parts for atom in part.atoms]


@dataclass(frozen=True)
class Compound(Mixed):
    """One family, whose parameters have a last axis that runs over the values of its latents."""

    family: Ranked = field(metadata=LIST)

    def _by_part(self, of: Callable[[Ranked, Tensor], Tensor], value: Tensor) -> Tensor:
        return of(self.family, value[..., None])

    def _draw_from(self, part: Tensor, noise: Tensor) -> Tensor:
        def chosen(tensor: Tensor, _: int) -> Tensor:
            return pick(tensor.expand(*tensor.shape[:-1], self.weights.shape[-1]), part)

        return mapped(self.family, chosen).sample(noise)

    def _guess(self, noise: Tensor) -> Tensor:
        """The family's quantile at its average parameters."""
        return mapped(self.family, lambda tensor, _: (self.weights * tensor).sum(-1)).sample(noise)

    @property
    def is_discrete(self) -> bool:
        return self.family.is_discrete
