"""Adaptive Gauss-Hermite quadrature over standard Normal noise (Naylor and Smith 1982).

A product rule is moved and scaled to where each integrand has its mass. The limits on its moves are local heuristics.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

import numpy as np
import torch
from torch import Tensor

from dcgl.units.scores import log_density

MAX_POINTS = 3**7
MAX_HERMITE = 9
"""Beyond this order the points are evenly spaced, which suits an integrand with several modes."""
REACH = 6.0
NEGLIGIBLE = 12.0
"""How many nats under its peak an integrand stops mattering."""
WINDOW = 2.5
"""The reach of an even rule, in standard deviations of the points that matter."""
MAX_SHIFT = 4.0
"""How far one pass may move the rule, in its own standard deviations."""
MIN_PRECISION = 0.1
MAX_PASSES = 10
FULL_PASSES = 3
"""Later passes go half of the way, so that the rule does not swing to and fro."""
SETTLED = 0.05
"""The squared move after which a row needs no further pass."""

Integrand = Callable[[Tensor, Tensor], Tensor]
"""From noise [..., points, dimensions] for some rows to the logarithm of what is averaged over it, [..., points]."""


@dataclass(frozen=True)
class QuadratureRule:
    dimensions: int
    order: int
    """How many points it has along each dimension."""
    device: torch.device | str = "cpu"

    @property
    def size(self) -> int:
        return self.order**self.dimensions

    @property
    def is_hermite(self) -> bool:
        return self.order <= MAX_HERMITE

    @property
    def finer(self) -> "QuadratureRule":
        return replace(self, order=2 * self.order - 1)

    def place(self, integrand: Integrand, shape: tuple[int, ...]) -> tuple[Tensor, Tensor, Tensor]:
        """The noise at which each integrand was last evaluated, the logarithms of its weights, and the integrand there.

        `shape` is that of the batch of integrands. Its second axis is rows, each of which moves until it has settled.
        """
        points, weights = self._grid
        identity = self._identity
        centre, root = points.new_zeros(*shape, 1, self.dimensions), identity.repeat(*shape, 1, 1)
        rows, noise = torch.arange(shape[1], device=self.device), centre + points
        values = integrand(noise, rows)
        for done in range(MAX_PASSES if self.dimensions else 0):
            logs = (values[:, rows] + log_density(noise[:, rows]).sum(-1)).nan_to_num(-1e12, neginf=-1e12)
            logs = logs - logs.amax(-1, keepdim=True)
            shift, stretch = self._normal_fit(logs) if self.is_hermite else self._window(logs)
            if done >= FULL_PASSES:
                shift, stretch = shift / 2, (stretch + identity) / 2
            if done:
                move = shift.square().sum(-1) + (stretch - identity).square().sum((-2, -1))
                moving = move.transpose(0, 1).flatten(1).amax(1) > SETTLED
                if not moving.any():
                    break
                rows, shift, stretch = rows[moving], shift[:, moving], stretch[:, moving]
            centre[:, rows] += shift[..., None, :] @ root[:, rows]
            root[:, rows] = stretch @ root[:, rows]
            noise[:, rows] = centre[:, rows] + points @ root[:, rows]
            values[:, rows] = integrand(noise[:, rows], rows)
        volume = root.diagonal(dim1=-2, dim2=-1).log().sum(-1, keepdim=True)
        return noise, weights.log() + volume + (log_density(noise) - log_density(points)).sum(-1), values

    @property
    def _identity(self) -> Tensor:
        return torch.eye(self.dimensions, dtype=torch.float64, device=self.device)

    @cached_property
    def _grid(self) -> tuple[Tensor, Tensor]:
        """The standard points [size, dimensions], and their weights."""
        if self.is_hermite:
            line, weights = np.polynomial.hermite_e.hermegauss(self.order)
        else:
            line = np.linspace(-REACH, REACH, self.order)
            weights = np.exp(-(line**2) / 2)
        index = np.array(list(product(range(self.order), repeat=self.dimensions)), dtype=int)
        products = (weights / weights.sum())[index].prod(-1)
        return torch.as_tensor(line[index], device=self.device), torch.as_tensor(products, device=self.device)

    def _normal_fit(self, logs: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and root covariance of the Normal that fits the log integrand; exact if that is Normal."""
        points, weights = self._grid
        identity = self._identity
        gradient = (logs * weights) @ points
        precision = torch.tensordot(logs * weights, identity - points[:, :, None] * points[:, None, :], 1)
        peaked = torch.linalg.cholesky_ex(precision - MIN_PRECISION * identity).info == 0
        lower = torch.linalg.cholesky_ex(torch.where(peaked[..., None, None], precision, identity)).L
        stretch = torch.linalg.solve_triangular(lower, identity, upper=False)
        shift = ((stretch * gradient[..., None, :]).sum(-1, keepdim=True) * stretch).sum(-2)
        trusted = peaked & (shift.abs().amax(-1) <= MAX_SHIFT)
        return (
            torch.where(trusted[..., None], shift, points[logs.argmax(-1)]),
            torch.where(trusted[..., None, None], stretch, identity),
        )

    def _window(self, logs: Tensor) -> tuple[Tensor, Tensor]:
        """The centre and root covariance of the points that matter. They count alike, so no narrow peak is lost."""
        points, _ = self._grid
        live = (logs > -NEGLIGIBLE).double()
        shares = live / live.sum(-1, keepdim=True)
        shift = shares @ points
        offsets = points - shift[..., None, :]
        blur = (REACH / (self.order - 1)) ** 2 * self._identity
        spread = torch.linalg.cholesky((offsets * shares[..., None]).mT @ offsets + blur, upper=True)
        return shift, spread * WINDOW / REACH
