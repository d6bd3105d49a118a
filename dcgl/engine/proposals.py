"""The proposal of importance sampling: a defensive mixture (Hesterberg 1995) of Normals over the noise.

Its constants are heuristics. They bear on the precision alone, since the weights make up for any proposal.
"""

from dataclasses import dataclass, fields
from math import log

import torch
from torch import Tensor

from dcgl.units.scores import MAX_NOISE

MAX_COMPONENTS = 8
DRAWS_PER_DIMENSION = 24
"""How many draws each component needs for each dimension."""
EM_STEPS = 8
LEAST_GAIN = 0.4
"""The nats a draw by which a mixture must beat one Normal, which is cheaper and keeps Sobol draws even."""
WIDTHS, SHARES = (1.15, 3.0), (0.75, 0.17)
"""Each component is drawn at two widths, and the rest of the draws are plain. So no weight can be far too large."""
DEFENSIVE_SHARE = 1 - sum(SHARES)
NEAR_UNIT_VARIANCE = (0.45, 2.0)
"""A variance in this range is taken to be the noise's own, which many dimensions would otherwise add up to lose."""


@dataclass(frozen=True)
class ImportanceProposal:
    """For each point, a mixture of Normals over the scores of some dimensions. Tensors are [points, components, …]."""

    dimensions: Tensor
    shares: Tensor
    means: Tensor
    axes: Tensor
    spreads: Tensor

    @classmethod
    def around(cls, dimensions: Tensor, scores: Tensor, components: int | None = None) -> "ImportanceProposal":
        """Fitted to draws, as [points, draws, dimensions], by EM from slices along their longest axis."""
        _, draws, width = scores.shape
        count = components or max(1, min(MAX_COMPONENTS, draws // (DRAWS_PER_DIMENSION * (width + 1))))
        single = cls._fitted(dimensions, scores, scores.new_ones(len(scores), 1, draws))
        if count == 1:
            return single
        along = single.standardised(scores, 0)[..., -1].argsort(1).argsort(1)
        responsibilities = (
            along[:, None] * count // draws == torch.arange(count, device=along.device)[:, None]
        ).double()
        for _ in range(EM_STEPS):
            mixture = cls._fitted(dimensions, scores, responsibilities)
            parts = torch.stack([mixture.log_part(scores, index) for index in range(count)], 1)
            responsibilities = parts.softmax(1)
        gains = (parts.logsumexp(1) - single.log_part(scores, 0)).mean(1)
        return mixture if gains.max() > LEAST_GAIN else single

    @classmethod
    def _fitted(cls, dimensions: Tensor, scores: Tensor, responsibilities: Tensor) -> "ImportanceProposal":
        """A component with few draws of its own borrows the spread within the others."""
        sizes, width = responsibilities.sum(2) + 1e-9, scores.shape[2]
        means = responsibilities @ scores / sizes[..., None]
        deviations = scores[:, None] - means[:, :, None]
        squares = deviations.mT @ (responsibilities[..., None] * deviations)
        within = squares.sum(1, keepdim=True) / scores.shape[1]
        variances, axes = torch.linalg.eigh((squares + 2 * within) / (sizes + 2)[..., None, None])
        is_standard = (variances > NEAR_UNIT_VARIANCE[0]) & (variances < NEAR_UNIT_VARIANCE[1]) & (width > 4)
        spreads = torch.where(is_standard, 1 / WIDTHS[0], variances.clamp(min=1e-18).sqrt())
        return cls(dimensions, (sizes + 8) / (sizes + 8).sum(1, keepdim=True), means, axes, spreads)

    @property
    def cost(self) -> int:
        """The cost of drawing one particle, in draws of written nodes."""
        return self.shares.shape[1] * (4 + len(self.dimensions))

    def at(self, points: Tensor | slice) -> "ImportanceProposal":
        return ImportanceProposal(self.dimensions, *(part[points] for part in self._parts))

    def joined(self, other: "ImportanceProposal") -> "ImportanceProposal":
        """Half of each."""
        shares, *rest = (torch.cat(pair, 1) for pair in zip(self._parts, other._parts, strict=True))
        return ImportanceProposal(self.dimensions, shares / 2, *rest)

    def standardised(self, scores: Tensor, component: int) -> Tensor:
        return (scores - self.means[:, component, None]) @ self.axes[:, component] / self.spreads[:, component, None]

    def placed(self, standard: Tensor, component: int) -> Tensor:
        return self.means[:, component, None] + standard * self.spreads[:, component, None] @ self.axes[:, component].mT

    def log_part(
        self, scores: Tensor, component: int, widths: tuple[float, ...] = (1,), shares: tuple[float, ...] = (1,)
    ) -> Tensor:
        """What a component adds to the density, less the Normal's constant."""
        square = self.standardised(scores, component).square().sum(-1)
        size = len(self.dimensions)
        parts = [
            log(share) - size * log(width) - square / (2 * width**2)
            for width, share in zip(widths, shares, strict=True)
        ]
        log_constant = self.shares[:, component].log() - self.spreads[:, component].log().sum(-1)
        return log_constant[:, None] + torch.stack(parts).logsumexp(0)

    def sample(self, scores: Tensor, choice: Tensor) -> tuple[Tensor, Tensor]:
        """Turns plain scores, [members or 1, points or 1, particles, dimensions], into draws with log-weights.

        `choice` is uniform, and picks the component.
        """
        scores = scores.expand(-1, len(self.shares), -1, -1).clone()
        plain = scores[..., self.dimensions]
        components = range(self.shares.shape[1])
        moved = plain
        start = self.shares.new_full((len(self.shares), 1), DEFENSIVE_SHARE)
        for component in components:
            middle = start + SHARES[0] * self.shares[:, component, None]
            width = torch.where(choice < middle, plain.new_tensor(WIDTHS[0]), WIDTHS[1])
            moved = torch.where((choice >= start)[..., None], self.placed(width[..., None] * plain, component), moved)
            start = middle + SHARES[1] * self.shares[:, component, None]
        prior = -0.5 * moved.square().sum(-1)
        density = prior + log(DEFENSIVE_SHARE)
        for component in components:
            density = density.logaddexp(self.log_part(moved, component, WIDTHS, SHARES))
        scores[..., self.dimensions] = moved.clamp(-MAX_NOISE, MAX_NOISE)
        return scores, prior - density

    @property
    def _parts(self) -> list[Tensor]:
        return [getattr(self, field.name) for field in fields(self)[1:]]
