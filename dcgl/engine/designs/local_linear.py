"""Local linear regression at one point, as a weighted sum of the rows (Fan and Gijbels 1996)."""

import numpy as np

from dcgl.arrays import Floats, Indices
from dcgl.engine.debiasing.kernels import bandwidth

UNDERSMOOTHING = 0.7
"""The share of the Normal-reference bandwidth used. A judgement that halves the bias, checked by simulation."""
LEAST_CLUSTERS = 10
"""A judgement: the fewest clusters that the window may have."""


def local_linear_weights(offsets: Floats, weight: Floats, cluster: Indices) -> Floats | None:
    """[rows]: the equivalent kernel at an offset of 0, from `offsets` of [rows, dimensions], which may be NaN.

    The kernel is a product of Epanechnikov's, at a share of the Normal-reference bandwidth. None if the window has
    too few clusters, or all its rows lie to one side.
    """
    is_known = ~np.isnan(offsets.sum(1))
    clusters = len(np.unique(cluster[is_known]))
    if clusters < LEAST_CLUSTERS or not (spread := offsets[is_known].std(0)).all():
        return None
    scaled = np.where(is_known[:, None], offsets, np.inf) / (UNDERSMOOTHING * bandwidth(clusters, len(spread)) * spread)
    scaled = scaled.clip(-1, 1)
    kernel = weight * (1 - scaled**2).prod(1)
    inside = scaled[kernel > 0]
    if len(np.unique(cluster[kernel > 0])) < LEAST_CLUSTERS or (inside.min(0) * inside.max(0) > 0).any():
        return None
    design = np.column_stack([np.ones(len(scaled)), scaled])
    return kernel * (design @ np.linalg.pinv(design.T @ (design * kernel[:, None]))[0])
