"""Ridge functions: smooth functions of a few projections, as in projection pursuit (Friedman and Stuetzle 1981)."""

from math import log

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from dcgl.nn.bases.arms import Arms
from dcgl.nn.bases.basis import Basis, crossed

_KERNEL_CENTRES = (-2.0, -1.0, 0.0, 1.0, 2.0)
_RATES = (-1.0, -0.5, 0.5, 1.0)
SHAPES = 2 + len(_KERNEL_CENTRES) + len(_RATES)


class RidgeFunctions(Basis):
    """The columns are each arm's slopes, each arm's `ridge_shapes` of each projection, and the derivative of the fit in
    each weight of a projection.

    The derivatives start with coefficients of 0. They make a linear refit a Gauss-Newton step in the weights too, so
    that bootstrap replicates allow for them. Past its `limits`, a ridge function goes on as a straight line.
    """

    def __init__(self, arms: Arms, read: Tensor, directions: Tensor, limits: Tensor, heights: Tensor) -> None:
        """`read` has the indices of the features that are used. `directions` is [projections, features read] and
        `heights` [projections, 1 + arms, shapes]; both may have a leading axis over fits."""
        super().__init__()
        self.arms = arms
        self.read, self.directions, self.limits, self.heights = map(nn.Buffer, (read, directions, limits, heights))

    def forward(self, features: Tensor) -> Tensor:
        dtype = self.directions.dtype
        gates = pad(self.arms(features).T, (0, 0, 1, 0), value=1.0).to(dtype)
        features = features.T[self.read].to(dtype)
        sums = self.directions @ features
        inside = sums.clamp(*self.limits[..., None])
        shapes = ridge_shapes(inside)
        slopes = _shape_slopes(inside, shapes)
        shapes = shapes.addcmul(slopes, (sums - inside)[..., None, :])
        derivative = (self.heights @ slopes * gates).sum(-2)
        arm_slopes = by_arm(gates.T, features.T).T.expand(*sums.shape[:-2], -1, -1)
        gated = (gates[:, None] * shapes[..., None, :, :]).flatten(-4, -2)
        return torch.cat([arm_slopes, gated, (derivative[..., None, :] * features).flatten(-3, -2)], -2).mT


def by_arm(gates: Tensor, features: Tensor) -> Tensor:
    """How each arm's slopes differ from the common ones. Two arms need one set."""
    return crossed(gates[:, 2:] - 0.5 if gates.shape[1] == 3 else gates[:, 1:], features)


def ridge_shapes(sums: Tensor) -> Tensor:
    """A line, a parabola, Gaussian kernels and exponentials: from [..., rows] to [..., SHAPES, rows]."""
    sums = sums[..., None, :]
    kernels = (sums - sums.new_tensor(_KERNEL_CENTRES)[:, None]).square().mul_(-0.5 / log(2))
    growths = (sums * sums.new_tensor(_RATES)[:, None]).clamp(max=5).div_(log(2))
    return torch.cat([sums, sums**2 / 2, kernels.exp2_(), growths.exp2_()], -2)  # exp2 is the quicker


def _shape_slopes(sums: Tensor, shapes: Tensor) -> Tensor:
    sums, (_, kernels, growths) = sums[..., None, :], shapes.split([2, len(_KERNEL_CENTRES), len(_RATES)], -2)
    centres, rates = sums.new_tensor(_KERNEL_CENTRES)[:, None], sums.new_tensor(_RATES)[:, None]
    return torch.cat(
        [torch.ones_like(sums), sums, (centres - sums) * kernels, rates * growths * (sums * rates < 5)], -2
    )
