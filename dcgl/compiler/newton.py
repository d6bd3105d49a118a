"""Generalised linear fits by Newton's method, and their bootstrap replicates by one Newton step each."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from dcgl.compiler.losses import Loss

MAX_ITERATIONS = 40
MAX_COUPLED = 600
"""With more coefficients than this, the classes of a target are taken one by one in the curvature."""

_CHUNK = 2**20


@dataclass(frozen=True)
class Problem:
    """Coefficients are [fits, outputs, columns]. The ridge pulls them toward `prior`."""

    design: Tensor
    target: Tensor
    loss: Loss
    ridge: Tensor
    prior: Tensor
    offset: Tensor | None = None
    """What another fit adds to each row's raw output."""

    def raw(self, coefficients: Tensor) -> Tensor:
        raw = (coefficients @ self.design.T).mT
        return raw if self.offset is None else raw + self.offset

    def solve(self, weights: Tensor, start: Tensor) -> Tensor:
        """A fit for each row of weights."""
        coefficients = start.expand(len(weights), -1, -1)
        objective = self._objective(coefficients, weights)
        for _ in range(MAX_ITERATIONS):
            slope, curvature = self.loss.derivatives(self.raw(coefficients), self.target)
            gradient = (slope * weights[..., None]).mT @ self.design + self.ridge * (coefficients - self.prior)
            step = _times(self._inverse(curvature, weights), gradient)
            promise = (step * gradient).sum((1, 2))
            for _ in range(30):
                trial = self._objective(coefficients - step, weights)
                if not (worse := ~(trial <= objective * (1 + 1e-12))).any():
                    break
                step = torch.where(worse[:, None, None], step / 2, step)
            else:
                break
            coefficients, objective = coefficients - step, trial
            if (promise <= 1e-3 * objective / weights.sum(1) + 1e-12 * objective).all():
                break
        return coefficients

    def replicates(
        self, coefficients: Tensor, weight: Tensor, held_out: Tensor, excess: Tensor, rng: torch.Generator
    ) -> Tensor:
        """How one fit moves under each row of bootstrap weights.

        The scores are taken at the held-out predictions, which an overfit cannot shrink. The ridge's centre is drawn
        afresh from the prior, so that a direction which the data leaves open comes out uncertain, not fixed.
        """
        _, curvature = self.loss.derivatives(self.raw(coefficients[None]), self.target)
        slope, _ = self.loss.derivatives(held_out, self.target)
        dispersion = self.loss.dispersion(held_out, self.target, weight)
        shape = (len(excess), *coefficients.shape)
        gradient = torch.randn(shape, generator=rng, dtype=torch.float64) * (dispersion * self.ridge).sqrt()
        for rows in self._chunks(coefficients.numel()):
            scores = (weight[rows, None] * slope[rows])[:, :, None] * self.design[rows, None, :]
            gradient += (excess[:, rows].double() @ scores.flatten(1)).view(shape)
        return -_times(self._inverse(curvature, weight[None]), gradient)

    def answering(self, coefficients: Tensor, weight: Tensor, shifts: Iterable[tuple[slice, Tensor]]) -> Tensor:
        """How one fit moves when its offset does. Each shift is for a stretch of rows, as [fits, rows, outputs]."""
        _, curvature = self.loss.derivatives(self.raw(coefficients[None]), self.target)
        gradient = coefficients.new_zeros(())
        for rows, shift in shifts:
            own = curvature[:, rows]
            bent = own * (shift - (own * shift).sum(2, keepdim=True) * (own.shape[2] > 1))
            gradient = gradient + (bent * weight[rows, None]).mT @ self.design[rows]
        return -_times(self._inverse(curvature, weight[None]), gradient)

    def squares(self, weight: Tensor) -> Tensor:
        """Each column's weighted sum of squares."""
        return torch.stack([weight[rows] @ self.design[rows].square() for rows in self._chunks(len(self.ridge))]).sum(0)

    def _objective(self, coefficients: Tensor, weights: Tensor) -> Tensor:
        penalty = 0.5 * (self.ridge * (coefficients - self.prior) ** 2).sum((1, 2))
        return (weights * self.loss.deviance(self.raw(coefficients), self.target)).sum(1) + penalty

    def _inverse(self, curvature: Tensor, weights: Tensor) -> Tensor:
        """The inverse Hessian as [fits, blocks, size, size]: one block, or one for each class."""
        fits, _, outputs = curvature.shape
        width = self.design.shape[1]
        coupled = 1 < outputs <= MAX_COUPLED // width
        blocks = torch.diag(self.ridge).repeat(fits, outputs, 1, 1)
        overlap = blocks.new_zeros(fits, outputs * width, outputs * width) if coupled else None
        for rows in self._chunks(fits * outputs * width):
            weighted = (curvature[:, rows] * weights[:, rows, None]).mT[:, :, None, :] * self.design[rows].T
            blocks += weighted @ self.design[rows]
            if overlap is not None:
                overlap += weighted.flatten(1, 2) @ (curvature[:, rows, :, None] * self.design[rows, None, :]).flatten(
                    2
                )
        blocks.diagonal(dim1=-2, dim2=-1).mul_(1 + 1e-11)
        if overlap is not None:
            blocks = (torch.stack([torch.block_diag(*each) for each in blocks]) - overlap)[:, None]
        return torch.linalg.inv(blocks)

    def _chunks(self, cost_per_row: int) -> list[slice]:
        size = max(1, _CHUNK // cost_per_row)
        return [slice(start, start + size) for start in range(0, len(self.design), size)]


def _times(inverse: Tensor, gradient: Tensor) -> Tensor:
    columns = gradient.reshape(len(inverse), -1, *inverse.shape[1:3]).permute(0, 2, 3, 1)
    return (inverse @ columns).permute(0, 3, 1, 2).reshape(gradient.shape)
