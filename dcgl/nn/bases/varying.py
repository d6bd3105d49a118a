"""A varying-coefficient basis (Hastie and Tibshirani 1993): features times smooth functions of a dose."""

from math import pi

import torch
from torch import Tensor, nn

from dcgl.nn.bases.basis import Basis, crossed
from dcgl.nn.bases.network import squash

CURVE_WAVES, INDEX_WAVES, SLOPE_WAVES, BEND_WAVES = 24, 12, 8, 10
"""How many sines make up the dose's own curve, the index's coefficients, a feature's slope and a feature's own bend."""
BEND_LENGTH = 0.3
"""The length scale of a feature's own bend, as a share of its range."""
MARGIN = 0.1
"""How far beyond a feature's range, as a share of it, the sines are followed. From there they are level."""


class VaryingCoefficients(Basis):
    """The columns come in the `blocks`. With one ridge on a block, its function has a Gaussian-process prior."""

    def __init__(self, smooth: Tensor, limits: Tensor, length: float, modifiers: Tensor, index: Tensor) -> None:
        """`smooth` has the dose's feature and then those with a bend of their own, and `limits` [2, those] their
        ranges. `length` is the dose's length scale. The `modifiers` are the features whose slopes vary with it, and
        `index` [1 or 0, modifiers] weighs them into a sum whose slope and curvature vary too."""
        super().__init__()
        self.smooth, self.limits, self.modifiers, self.index = map(nn.Buffer, (smooth, limits, modifiers, index))
        self.length = length

    def forward(self, features: Tensor) -> Tensor:
        return torch.cat([block.T for block in self.blocks(features)]).T

    def blocks(self, features: Tensor) -> list[Tensor]:
        """Each [rows, columns]: the dose's curve, all the modifiers' slopes, the index's two, and each bend."""
        features = features.to(self.limits.dtype)
        low, high = self.limits
        dose, *others = ((features[:, self.smooth] - low) / (high - low)).T
        curve, modifiers = waves(dose, CURVE_WAVES, self.length), squash(features[:, self.modifiers], features.dtype)
        index = modifiers @ self.index.T
        by_index = [crossed(power, curve[:, :INDEX_WAVES]) for power in (index, (index**2 - 1) / 2)]
        bends = [waves(place, BEND_WAVES, BEND_LENGTH) for place in others]
        return [curve, crossed(modifiers, curve[:, :SLOPE_WAVES]), *by_index, *bends]


def waves(place: Tensor, count: int, length: float) -> Tensor:
    """[rows, count]: sines on twice the range that `place` [rows] has from 0 to 1, with a variance of about 1 in all.

    Their amplitudes follow the spectrum of a Matérn 5/2 kernel of this length scale (Solin and Särkkä 2020).
    """
    frequencies = torch.arange(1, count + 1, dtype=place.dtype, device=place.device)[:, None] * (pi / 2)
    amplitudes = (1 + (frequencies * length) ** 2 / 5) ** -1.5
    phases = frequencies * (place.clamp(-MARGIN, 1 + MARGIN) + 0.5)
    return (phases.sin() * (amplitudes * (2 / amplitudes.square().sum()).sqrt())).T
