"""The distributions from which cells are filled in: smooth in their outputs, so that Newton's method fits them.

They are not the `dcgl.units`, which are fitted by regressions of moments. These give scores, information and proposals.

A distribution describes a **state**, which gives a value. `raw` has its outputs along the first axis. The first
`main` outputs follow the predictors from the start, and the first `varying` may come to. All that has an entry for each
row is in single precision, which is far finer than the noise of an imputation.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from math import inf, pi, sqrt

import torch
from torch import Tensor
from torch.nn.functional import softplus
from torch.special import erfcx, log_ndtr

from dcgl.data.table import FEW_WHOLE_LEVELS
from dcgl.estimation.missing.transforms import Transform, transforms_for
from dcgl.estimation.weighted import symmetric_product
from dcgl.model.domains import Domain
from dcgl.model.graph import Node
from dcgl.nn.seeds import normal, uniform
from dcgl.units.scores import LOG_ROOT_TWO_PI

TRIES = 4
"""How many proposals a number gets at each move."""
NARROWEST = -2.5
"""The logarithm of the least width of a component, as a share of the scale. Tied values would take it to 0."""
DAMPING = 0.003
"""Marquardt's damping of the components' information. They can undo any change in the location and the scale, and an
undamped step along that curved ridge is halved until nothing else moves either."""
TAIL_ROWS, TAIL_REACH = 10, 3.0
"""An imputation may pass the highest value by so many times the range of the ten highest: about 2.5 standard deviations
in a Normal tail, and next to nothing at a sharp end."""
PILE_ROWS, PILE_HEIGHT = 10, 2.0
"""Values pile up at an end if so many rows have it, and so many times as many as have each of the next few values."""

Outputs = Tensor | Sequence[Tensor]
"""[outputs, ...], or a tensor for each output. Those need only broadcast together."""
Proposed = tuple[Tensor, Tensor]
"""States as [tries, rows], of which the first is the present one, and their log-weights before the likelihood of the
node's children is added."""


@dataclass(frozen=True, eq=False)
class Multinomial:
    """Finitely many values, with logits `basis.T @ raw`. Many numeric ones are tilted by a parabola, like a Poisson."""

    levels: Tensor
    basis: Tensor
    main: int
    varying: int
    components = 1

    @classmethod
    def of(cls, levels: Tensor, values: Tensor, nominal: bool) -> "Multinomial":
        identity = torch.eye(len(levels), dtype=torch.float32, device=levels.device)
        if len(levels) == 2:
            return cls(levels, identity[1:], 1, 1)
        if nominal or len(levels) == 1:
            return cls(levels, identity, len(levels), len(levels))
        scores = ((levels - values.mean()) / values.std()).float()
        return cls(levels, torch.cat([torch.stack([scores, scores**2 / 2]), identity]), 1, min(2 + len(levels), 7))

    @property
    def outputs(self) -> int:
        return len(self.basis)

    def state(self, value: Tensor, rng: torch.Generator) -> Tensor:
        return torch.searchsorted(self.levels, value).clamp(max=len(self.levels) - 1)

    def value(self, state: Tensor) -> Tensor:
        return self.levels[state]

    def loglk(self, raw: Outputs, state: Tensor) -> Tensor:
        if len(self.levels) == 2:
            return -softplus(raw[0] * (1 - 2 * state).float())
        logits = self._logits(raw)
        return logits.gather(0, state.expand(logits.shape[1:])[None])[0] - logits.logsumexp(0)

    def score(self, raw: Tensor, state: Tensor) -> Tensor:
        """[outputs, rows]: the gradient of `loglk` in `raw`."""
        return self.basis.index_select(1, state) - self.basis @ self._logits(raw).softmax(0)

    def diagonal_information(self, raw: Tensor, score: Tensor) -> Tensor:
        """[outputs, rows]: the variance of each output's score."""
        chances = self._logits(raw).softmax(0)
        return (self.basis**2 @ chances - (self.basis @ chances) ** 2).clamp(min=0)

    def information(self, raw: Tensor, state: Tensor, design: Tensor, weight: Tensor, free: Tensor) -> Tensor:
        """The Fisher information in the coefficients that `free` [terms, outputs] marks."""
        terms, outputs = free.nonzero().T
        basis, columns, chances = self.basis.double(), design[terms].double(), self._logits(raw).double().softmax(0)
        if len(self.levels) == 2:
            return symmetric_product(columns * (weight * chances.prod(0)), columns.T)
        centres = columns * (basis @ chances)[outputs]
        # The second moments: those with a constant all at once, and then those of each output that has other terms.
        total = basis[outputs] @ (weight * chances @ columns.T * basis[outputs].T)
        for output in outputs[terms > 0].unique():
            in_block, moments = outputs == output, basis[output] * basis @ chances
            total[in_block] = weight * columns[in_block] @ (columns * moments[outputs]).T
        return total - symmetric_product(weight * centres, centres.T)

    def sample(self, raw: Tensor, rng: torch.Generator) -> Tensor:
        return categorical_draw(self._logits(raw), rng)

    def proposals(self, raw: Tensor, state: Tensor, rng: torch.Generator) -> Iterator[Proposed]:
        """Every level if they are few, and otherwise fresh draws."""
        logits = self._logits(raw)
        if len(self.levels) <= 2 * TRIES:
            levels = (state + torch.arange(len(self.levels), device=raw.device)[:, None]) % len(self.levels)
            yield levels, logits.gather(0, levels)
        else:
            drawn = torch.multinomial(logits.softmax(0).T.cpu(), TRIES, replacement=True, generator=rng)
            yield torch.cat([state[None], drawn.T.to(raw.device)]), raw.new_zeros(1 + TRIES, len(state))

    def _logits(self, raw: Outputs) -> Tensor:
        stacked = raw if isinstance(raw, Tensor) else torch.stack(torch.broadcast_tensors(*raw))
        return torch.tensordot(self.basis.T, stacked, 1)


@dataclass(frozen=True)
class NormalMixture:
    """A location and a scale on a mixture of Normals, of the transformed value, beside a point mass (`spike`) if any.

    The outputs are the location, the spike's logit, the log of the scale, and for each of several components a logit, a
    mean and the log of a width. The state of the spike is infinite. The mixture may be censored, as in a Tobit model:
    a state at one of the `bounds` then stands for the whole tail beyond, and gives the value at that end of `limits`.
    """

    transform: Transform
    whole: bool
    limits: tuple[float, float]
    spike: float | None
    bounds: tuple[float, float] = (-inf, inf)
    components: int = 1

    @property
    def is_censored(self) -> bool:
        return self.bounds != (-inf, inf)

    @property
    def is_normal(self) -> bool:
        """Whether, but for the spike, it is one whole Normal, whose information is known."""
        return self.components == 1 and not self.is_censored

    @property
    def main(self) -> int:
        return 1 + (self.spike is not None)

    @property
    def shared(self) -> int:
        """How many outputs all the components share."""
        return self.main + 1

    @property
    def outputs(self) -> int:
        return self.shared + (3 * self.components if self.components > 1 else 0)

    varying = outputs

    def state(self, value: Tensor, rng: torch.Generator) -> Tensor:
        state = self.transform(value + self.whole * (uniform(value.shape, rng, value) - 0.5)).float()
        state = state.clamp(*self.bounds)
        return (state if self.spike is None else torch.where(value == self.spike, inf, state)).nan_to_num(0, inf, 0)

    def value(self, state: Tensor) -> Tensor:
        value = self.transform.inverse(state.double())
        value = (value.round() if self.whole else value).clamp(*self.limits)
        if self.is_censored:
            value = value.masked_fill(state <= self.bounds[0], self.limits[0])
            value = value.masked_fill(state >= self.bounds[1], self.limits[1])
        return value if self.spike is None else torch.where(state == inf, self.spike, value)

    def loglk(self, raw: Outputs, state: Tensor) -> Tensor:
        log_scale, side = self._log_scale(raw), self._side(state)
        residual = (state.nan_to_num(posinf=0) - raw[0]) / log_scale.exp()
        if self.components == 1:
            smooth = _normal_loglk(residual, log_scale, side)
        else:
            logits, means, widths = self._mixture(raw)
            parts = (
                logit + _normal_loglk((residual - mean) / width.exp(), width + log_scale, side)
                for logit, mean, width in zip(logits, means, widths, strict=True)
            )
            smooth = reduce(torch.logaddexp, parts) - reduce(torch.logaddexp, logits)
        return smooth if self.spike is None else torch.where(state == inf, raw[1], smooth) - softplus(raw[1])

    def score(self, raw: Tensor, state: Tensor) -> Tensor:
        """[outputs, rows]: the gradient of `loglk` in `raw`."""
        scale, is_smooth, side = self._log_scale(raw).exp(), state != inf, self._side(state)
        residual = (state.nan_to_num(posinf=0) - raw[0]) / scale
        uncensored = 1 if side is None else 1 - side.abs()
        if self.components == 1:
            slope, shape = _generalised_residual(residual, side), []
        else:
            logits, means, widths = map(torch.stack, self._mixture(raw))
            distances = (residual - means) / widths.exp()
            posterior = (logits + _normal_loglk(distances, widths, side)).softmax(0)
            generalised = _generalised_residual(distances, side)
            slopes = posterior * generalised / widths.exp()
            width_scores = posterior * (generalised * distances - uncensored) * (widths > NARROWEST)
            slope, shape = slopes.sum(0), [*posterior - logits.softmax(0), *slopes, *width_scores]
        scale_score = (slope * residual - uncensored) * (raw[self.main] == self._log_scale(raw))
        if self.spike is None:
            return torch.stack([slope / scale, scale_score, *shape])
        score = torch.stack([slope / scale, slope, scale_score, *shape]) * is_smooth
        score[1] = (~is_smooth).float() - raw[1].sigmoid()
        return score

    def diagonal_information(self, raw: Tensor, score: Tensor) -> Tensor:
        """[outputs, rows]: the variance of each output's score; unless `is_normal`, the square of that score."""
        variance = score**2
        if self.is_normal:
            smooth = True if self.spike is None else score[1] < 0
            variance[0], variance[self.main] = smooth * (-2 * self._log_scale(raw)).exp(), smooth * 2.0
        if self.spike is not None:
            variance[1] = raw[1].sigmoid() * (-raw[1]).sigmoid()
        return variance

    def information(self, raw: Tensor, state: Tensor, design: Tensor, weight: Tensor, free: Tensor) -> Tensor:
        """Fisher's information in the `free` coefficients; unless `is_normal`, the scores' outer product (BHHH)."""
        (terms, outputs), score = free.nonzero().T, self.score(raw, state)
        # The matrix has a block for each output, but in an outer product all but the point mass's share one.
        every = torch.arange(self.outputs, device=raw.device)
        coupled = (every != (-1 if self.spike is None else 1)) & (not self.is_normal)
        roots = torch.where(coupled[:, None], score, self.diagonal_information(raw, score).sqrt()) * weight.sqrt()
        blocks, total = every.masked_fill(coupled, 0)[outputs], weight.new_zeros(len(terms), len(terms))
        for block in blocks.unique():
            in_block = (blocks == block).nonzero()[:, 0]
            columns = roots[outputs[in_block]].mul_(design[terms[in_block]])
            total[in_block[:, None], in_block] = symmetric_product(columns, columns.T)
        return total + (DAMPING * total.diagonal() * (outputs >= self.shared)).diag()

    def sample(self, raw: Tensor, rng: torch.Generator) -> Tensor:
        residual = normal(raw.shape[1:], rng, raw)
        if self.components > 1:
            logits, means, widths = map(torch.stack, self._mixture(raw))
            chosen = categorical_draw(logits, rng)[None]
            residual = means.gather(0, chosen)[0] + widths.gather(0, chosen)[0].exp() * residual
        state = (raw[0] + self._log_scale(raw).exp() * residual).clamp(*self.bounds)
        if self.spike is None:
            return state
        return torch.where(uniform(state.shape, rng, raw) < raw[1].sigmoid(), inf, state)

    def proposals(self, raw: Tensor, state: Tensor, rng: torch.Generator) -> Iterator[Proposed]:
        """Fresh draws, which cross between modes; then states nearby, which suit children that leave little room.

        The nearby ones are laid around a point near the state, so that none of them stands out (Tjelmeland 2004).
        """
        fresh = torch.cat([state[None], self.sample(raw[:, None].expand(-1, TRIES, -1), rng)])
        yield fresh, torch.zeros_like(fresh)
        reach = self._log_scale(raw).exp() * 100 ** -uniform(state.shape, rng, raw)
        steps = reach * normal(fresh.shape, rng, raw)
        # A mass cannot be weighed against a density, so only fresh draws reach a bound or leave one.
        near = torch.where(self.has_density(state), state + (steps - steps[0]), state)
        yield near, self.loglk(raw, near).masked_fill(self.has_density(near) != self.has_density(state), -inf)

    def has_density(self, state: Tensor) -> Tensor:
        """Whether the state is neither the spike nor at a bound."""
        return (state > self.bounds[0]) & (state < self.bounds[1])

    def split(self, shape: Tensor) -> tuple["NormalMixture", Tensor]:
        """With one more component, and a start for the outputs that describe them all."""
        parts = shape.view(3, -1) if len(shape) else shape.new_zeros(3, 1)
        chosen = int((parts[0] + parts[2]).argmax())
        logit, mean, width = parts[:, chosen].tolist()
        apart = 0.6 * float(parts[2, chosen].exp())
        halves = parts.new_tensor([[logit - 0.7] * 2, [mean - apart, mean + apart], [width - 0.5, width - 0.1]])
        parts = torch.cat([parts[:, :chosen], halves, parts[:, chosen + 1 :]], 1)
        return replace(self, components=self.components + 1), parts.flatten()

    def _side(self, state: Tensor) -> Tensor | None:
        """1 at the upper bound, -1 at the lower and 0 between; None if there are no bounds."""
        return (state >= self.bounds[1]).float() - (state <= self.bounds[0]).float() if self.is_censored else None

    def _log_scale(self, raw: Outputs) -> Tensor:
        return raw[self.main].clamp(-9, 4)

    def _mixture(self, raw: Outputs) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        """Each component's logit, mean and log of a width."""
        shape, count = list(raw[self.shared :]), self.components
        return shape[:count], shape[count:-count], [width.clamp(min=NARROWEST) for width in shape[-count:]]


def _normal_loglk(distance: Tensor, log_width: Tensor, side: Tensor | None) -> Tensor:
    """The log-density so many widths from the mean; or where `side` is not 0, the log-probability of that tail."""
    density = torch.addcmul(-LOG_ROOT_TWO_PI - log_width, distance, distance, value=-0.5)
    return density if side is None else torch.where(side == 0, density, log_ndtr(-side * distance))


def _generalised_residual(distance: Tensor, side: Tensor | None) -> Tensor:
    """Minus the derivative of `_normal_loglk` in the distance. For a tail, that is the inverse Mills ratio."""
    if side is None:
        return distance
    return torch.where(side == 0, distance, side * sqrt(2 / pi) / erfcx(side * distance / sqrt(2)))


Distribution = Multinomial | NormalMixture


def distributions_for(node: Node, domain: Domain, values: Tensor) -> list[Distribution]:
    """The distributions that suit the values present. None gives a value that the node's family may rule out."""
    levels = values.unique()
    if domain.levels or len(levels) <= (FEW_WHOLE_LEVELS if node.family == "Poisson" else 2):
        return [Multinomial.of(levels, values, domain.nominal)]
    spike = domain.spike if len(levels) >= 4 else None
    # A point mass at an end may have causes of its own (a hurdle), or be the tail of the other values.
    spikes = [spike, None] if spike in _piled_ends(values) and spike is not None else [spike]
    return [mixture for spike in spikes for mixture in _mixtures(node, values, spike)]


def _mixtures(node: Node, values: Tensor, spike: float | None) -> Iterator[NormalMixture]:
    """One for each transform. They are censored at any end, other than the `spike`, where the values pile up."""
    rest = values if spike is None else values[values != spike]
    low, high, whole = float(rest.min()), float(rest.max()), bool((values == values.round()).all())
    piled = _piled_ends(values)
    has_floor, has_cap = low in piled, high in piled
    open_ended = node.family in (None, "Input", "Normal")
    limits = (
        -_upper_end(-rest) if open_ended and low < 0 and not has_floor else low,
        _upper_end(rest) if open_ended and not 0 <= low <= high <= 1 and not has_cap else high,
    )
    for transform in transforms_for(rest):
        floor, cap = transform(values.new_tensor([low + whole / 2, high - whole / 2])).float().tolist()
        yield NormalMixture(transform, whole, limits, spike, (floor if has_floor else -inf, cap if has_cap else inf))


def _piled_ends(values: Tensor) -> list[float]:
    """Those of the least and the greatest value at which the values pile up."""
    levels, counts = values.unique(return_counts=True)
    ends = (levels[0], counts[:5]), (levels[-1], counts[-5:].flip(0))
    return [float(end) for end, tally in ends if tally[0] >= max(PILE_ROWS, PILE_HEIGHT * int(tally[1:].max()))]


def _upper_end(values: Tensor) -> float:
    """An upper endpoint from the spacing of the highest values: a local heuristic, after Robson and Whitlock (1964).

    Nothing tells a model what happens beyond the cells that are present, so EM could put any odd row there.
    """
    highest = values.topk(min(TAIL_ROWS, len(values))).values
    return float(highest[0] + TAIL_REACH * (highest[0] - highest[-1]))


def categorical_draw(log_weights: Tensor, rng: torch.Generator) -> Tensor:
    """An index along the first axis, drawn by these weights; the first, if none has any."""
    cumulative = log_weights.nan_to_num(-inf, -inf, -inf).softmax(0).cumsum(0)
    return (cumulative[:-1] < uniform(cumulative.shape[1:], rng, cumulative) * cumulative[-1]).sum(0)
