"""The features of a Gaussian process, by the Nyström approximation (Williams and Seeger 2001)."""

from math import log

import torch
from torch import Tensor, nn

from dcgl.nn.bases.basis import Basis
from dcgl.nn.bases.network import squash
from dcgl.nn.chunks import chunks

_LEAST_POWER = -29.0
"""Kernels under this power of 2 would be denormal numbers once multiplied, which are slow."""


class KernelFeatures(Basis):
    """A sum of Gaussian kernels between the input and each of some inducing points, times a projection."""

    def __init__(self, features: Tensor, scales: Tensor, variances: Tensor, points: Tensor, projection: Tensor) -> None:
        """`features` has the indices of those that are read. `scales` is [kernels, features read], `variances`
        [kernels], `points` [points, features read] and `projection` [points, columns]."""
        super().__init__()
        self.features, self.scales, self.variances = map(nn.Buffer, (features, scales, variances))
        self.points, self.projection = map(nn.Buffer, (points, projection))

    def forward(self, features: Tensor) -> Tensor:
        inputs = squash(features[:, self.features], self.points.dtype)
        parts = [
            self.projection.T @ gaussian_kernels(self.points, inputs[rows], self.scales, self.variances).sum(0)
            for rows in chunks(len(inputs), len(self.scales) * len(self.points)) or [slice(0)]
        ]
        return torch.cat(parts, 1).T


def gaussian_kernels(left: Tensor, right: Tensor, scales: Tensor, variances: Tensor) -> Tensor:
    """[kernels, left rows, right rows], where each row of `scales` has one over a length scale for each column."""
    left, right = left * scales[:, None], right * scales[:, None]
    left_norms = variances.log()[:, None, None] - 0.5 * left.square().sum(2, keepdim=True)
    right_norms = -0.5 * right.square().sum(2, keepdim=True)
    # With two more columns, one product gives the whole exponent.
    left = torch.cat([left, left_norms, torch.ones_like(left_norms)], 2)
    right = torch.cat([right, torch.ones_like(right_norms), right_norms], 2)
    return (left / log(2) @ right.mT).clamp_(min=_LEAST_POWER).exp2_()  # which is four times as fast as exp
