"""Finds a jump in a curve at the very value that is asked about, as at a threshold, or where sales meet their stock.

No row has that value, so the rows cannot tell to which side it belongs. A step is fitted beside a local parabola at
each gap between rows, and the likelihood ratio gives a confidence set for its place.
"""

import torch
from torch import Tensor

from dcgl.estimation.dataset import Dataset

EVIDENCE = 3.5
"""A judgement: the z statistic from which there is a step."""
MAX_LIKELIHOOD_RATIO = 13.0
"""The likelihood-ratio statistic that rejects a place for the step. Its tail is about 2 exp(-x / 2), or 0.3% here."""


def jumps_at(targets: Tensor, cells: Tensor, outcomes: Tensor, weights: Tensor, dataset: Dataset) -> Tensor:
    """[points]: the size of a step that may lie at the target, plus two standard errors; or 0.

    `cells` [records] are a node's, and `targets` are [points]. The `outcomes` and their `weights`, which are a kernel's
    around each target, are [points, records].
    """
    sizes = torch.zeros_like(targets)
    for point, target in enumerate(targets):
        rows = weights[point].nonzero()[:, 0]
        offsets, order = (cells[rows] - target).sort()
        rows = rows[order]
        if len(rows) and offsets[0] < 0 < offsets[-1]:
            sizes[point] = _jump(offsets, outcomes[point, rows], weights[point, rows].abs(), rows, dataset)
    return sizes


def _jump(offsets: Tensor, outcomes: Tensor, weights: Tensor, rows: Tensor, dataset: Dataset) -> Tensor:
    """One entry of `jumps_at`, from the `rows` of its window, in ascending order of their `offsets` from the target."""
    root = (weights / weights.sum()).sqrt()
    basis = torch.linalg.qr(root[:, None] * torch.linalg.vander(offsets / offsets.std(), N=3)).Q
    residuals = root * outcomes - basis @ (basis.T @ (root * outcomes))
    # Each entry is for a step just after that row.
    scores = (root * residuals).cumsum(0)
    information = root.square().cumsum(0) - (root[:, None] * basis).cumsum(0).square().sum(1)
    gains = torch.where((offsets.diff(append=offsets[-1:]) > 0) & (information > 1e-9), scores**2 / information, 0)
    # Rows at the target may go with either side, unless they show which.
    last = min((offsets < 0).sum() - 1, (offsets <= 0).sum() - 1, key=lambda row: gains[row])
    size, step = scores[last] / information[last], root * (offsets <= offsets[last])
    step = step - basis @ (basis.T @ step)
    influence = step * (residuals - size * step) / information[last]
    error = dataset.covariance(influence[:, None], weights, rows).squeeze().sqrt()
    statistic = (size / error) ** 2
    likelihood_ratio = statistic * (gains.max() / gains[last] - 1)
    is_here = (statistic > EVIDENCE**2) & (likelihood_ratio < MAX_LIKELIHOOD_RATIO)
    return torch.where(is_here, size.abs() + 2 * error, 0)
