"""The functions of a node's value that its scores are made of. Under the fit, each has mean 0 given the parents."""

from dataclasses import dataclass
from functools import cached_property
from math import pi, sqrt

import torch
from torch import Tensor

from dcgl.engine.designs.feedback.dynamics import FittedMechanism
from dcgl.engine.designs.feedback.parent_basis import FEW_LEVELS, MAX_INDICATORS
from dcgl.model.arithmetic import encode
from dcgl.nn.members import Members
from dcgl.nn.seeds import generator, uniform
from dcgl.nn.written import written_of
from dcgl.units import Unit
from dcgl.units.scores import below

_DRAWS = 8
"""How many stratified draws of a number give the variance of its components in a row."""
_CHUNK = 2**14


@dataclass(frozen=True)
class HeldOutRows:
    """Some of a mechanism's rows, under the fit without their fold. The last axis of each tensor is the rows."""

    places: Tensor
    """Their places among the mechanism's rows."""
    weight: Tensor
    components: Tensor
    """[components, rows]: the components of the observed values."""
    covariance: Tensor
    """[components, components, rows]"""
    natural: Tensor
    """[components, rows]: the fit as a tilt of a constant along each component, such as its log odds."""


@dataclass(frozen=True)
class Components:
    """For a node with few levels they are its indicators, less their probabilities. For a number they are its residual,
    a cosine of its rank that tells of spread, and three that tell of shape."""

    mechanism: FittedMechanism
    params: dict[str, Tensor]

    def of(self, unit: Unit, values: Tensor, rng: torch.Generator) -> Tensor:
        """[components, values]. The rank of a value that has mass is drawn within its range."""
        if self.levels is not None:
            return (values == self.levels[1:, None]).float() - self._chances(unit, len(values))
        low, high = (below(score).flatten() for score in unit.ranked.scores(values.view(1, 1, -1)))
        rank = (low + (high - low) * uniform(values.shape, rng, values)).nan_to_num(0.5).float()
        residual = ((values - unit.mean.flatten()) / self._residual_scale).float()
        return torch.stack([residual, *(sqrt(2) * torch.cos(frequency * pi * rank) for frequency in (2, 1, 3, 4))])

    @cached_property
    def levels(self) -> Tensor | None:
        """The levels that get an indicator; None if the node is treated as a number."""
        domain = self.mechanism.study.domains[self.mechanism.key.target]
        if not (domain.closed and (domain.nominal or len(domain.levels) <= FEW_LEVELS)):
            return None
        return self.mechanism.dataset.weight.new_tensor([*map(encode, domain.levels[:MAX_INDICATORS])])

    @cached_property
    def held_out(self) -> list[HeldOutRows]:
        """All the mechanism's rows, in chunks."""
        mechanism, chunks = self.mechanism, []
        cells, rng = mechanism.cells(mechanism.key.target), generator(mechanism.dataset.seed, "scores")
        for places, unit in self._distributions:
            if self.levels is None:
                shifts = uniform((1, 1, len(places)), rng, cells).clamp(1e-9, 1 - 1e-9)
                noise = [torch.special.ndtri((stratum + shifts) / _DRAWS) for stratum in range(_DRAWS)]
                draws = torch.stack([self.of(unit, unit.ranked.draw(z).flatten(), rng) for z in noise])
                covariance = (draws[:, :, None] * draws[:, None]).mean(0)
                natural = torch.zeros_like(draws[0])
                natural[0] = (unit.mean.flatten() - cells.mean()) / self._residual_scale
            else:
                chances = self._chances(unit, len(places))
                covariance = torch.diag_embed(chances.T).movedim(0, -1) - chances[:, None] * chances
                natural = (chances.clamp(min=1e-7) / (1 - chances.sum(0)).clamp(min=1e-7)).log()
            weight = mechanism.dataset.weight[mechanism.rows[places]].float()
            chunks.append(HeldOutRows(places, weight, self.of(unit, cells[places], rng), covariance, natural))
        return chunks

    @cached_property
    def _distributions(self) -> list[tuple[Tensor, Unit]]:
        """Chunks of the rows, by their places among them, each with its distribution under the fit without its fold."""
        mechanism, dataset, rows, units = self.mechanism, self.mechanism.dataset, self.mechanism.rows, []
        for fold in range(dataset.members.folds):
            for places in filter(len, (dataset.fold[rows] == fold).nonzero()[:, 0].split(_CHUNK)):
                values = {name: column[rows[places]][None, None] for name, column in dataset.values.items()}
                written = written_of(mechanism.node, mechanism.study.graph, values, self.params)
                predictors = [values[name] for name in mechanism.key.predictors]
                units.append((places, mechanism.fit.without(fold)(predictors, written, Members())))
        return units

    @cached_property
    def _residual_scale(self) -> float:
        cells = self.mechanism.cells(self.mechanism.key.target)
        residuals = torch.cat([cells[places] - unit.mean.flatten() for places, unit in self._distributions])
        return max(float(residuals.square().mean().sqrt()), 1e-9 * float(cells.abs().max()), 1e-300)

    def _chances(self, unit: Unit, size: int) -> Tensor:
        """[levels - 1, size]: the probability of each level but the first."""
        assert self.levels is not None
        chances = [unit.loglk(level.view(1, 1, 1)).exp().flatten().expand(size) for level in self.levels]
        return torch.stack(chances)[1:].float()
