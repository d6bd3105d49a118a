"""Nearest neighbours, whose residuals agree where a fit has missed a pattern."""

import torch
from torch import Tensor

from dcgl.nn.chunks import chunks

NEIGHBOURS = 5
MAX_PAIRED = 2048
"""Up to so many points, to try every pair is no slower than a k-d tree."""


def nearest_neighbours(points: Tensor) -> Tensor:
    """From [points, coordinates] to [points, NEIGHBOURS]: the indices of each point's nearest others."""
    if len(points) <= MAX_PAIRED:
        # A squared distance, less the first point's own squared norm.
        norms, nearest = points.square().sum(1), []
        for rows in chunks(len(points), 4 * len(points), least=1):
            distances = norms.addmm(points[rows], points.T, alpha=-2)
            distances.diagonal(rows.start).fill_(torch.inf)
            nearest.append(distances.topk(NEIGHBOURS, largest=False).indices)
        return torch.cat(nearest)
    from scipy.spatial import KDTree

    array = points.cpu().numpy()
    return torch.as_tensor(KDTree(array).query(array, 1 + NEIGHBOURS, eps=0.5)[1][:, 1:], device=points.device)


def morans_i(points: Tensor, residuals: Tensor) -> tuple[float, float]:
    """How far the residuals [points] agree with those of their nearest neighbours: Moran's I, and its z statistic."""
    if len(points) <= NEIGHBOURS:
        return 0.0, 0.0
    products = residuals * residuals[nearest_neighbours(points)].mean(1)
    # Most pairs are counted from both ends, which doubles the variance.
    total, deviation = products.sum(), (2 * products.square().sum() + 1e-300).sqrt()
    return float(total / (residuals.square().sum() + 1e-300)), float(total / deviation)
