"""The factor of a censored node with no declared family."""

from collections.abc import Mapping, Sequence
from math import inf

import torch
from torch import Tensor, nn

from dcgl.nn.encoding import level_buffer
from dcgl.nn.factor import Factor, Quality
from dcgl.nn.family import FamilySpec
from dcgl.nn.members import Members
from dcgl.nn.predictor import Predictor
from dcgl.units import Unit
from dcgl.units.base import Written
from dcgl.units.hazard import PiecewiseHazard
from dcgl.units.rounded import Rounded

LEAST_CHANCE = 1e-12
"""The least probability of an event in a period, and of none. It keeps hazards positive and finite."""


class HazardFactor(Factor):
    """A discrete-time hazard regression, with a baseline hazard that spreads each period's events over it."""

    def __init__(self, hazard: Predictor, curve: Tensor, edges: Tensor, is_whole: bool, quality: Quality) -> None:
        """`hazard` gives the chance of an event in a period that is reached. It reads the node's predictors, and then
        the period's index, as often as it has further encodings.

        `curve` is [2, knots]: values, and the cumulative baseline hazard there. `edges` is [periods + 1], on the scale
        of that hazard.
        """
        super().__init__(FamilySpec("Empirical"), {"hazard": hazard}, None, None, quality)
        self.curve_bits, self.edges, self.is_whole = level_buffer(curve), nn.Buffer(edges), is_whole

    @property
    def hazard(self) -> Predictor:
        return self.predictor("hazard")

    @property
    def curve(self) -> Tensor:
        return self.curve_bits.view(torch.float64)

    @property
    def conditioner(self) -> str:
        return self.hazard.conditioner.replace("constant", "linear")

    @property
    def width(self) -> int:
        return 4 * len(self.edges)

    def cost(self, inverted: bool) -> int:
        return len(self.edges)

    def forward(self, inputs: Sequence[Tensor], written: Written, members: Members) -> Unit:
        """The draws of one row lie side by side, and its hazards are found once for them all."""
        edges = self.edges.double()
        starts, run = _runs(inputs, edges.device)
        periods = len(edges) - 1
        inputs = [
            values[..., starts.repeat_interleave(periods)] if values.shape[2] > 1 else values for values in inputs
        ]
        period = torch.arange(periods, dtype=edges.dtype, device=edges.device).repeat(len(starts)).view(1, 1, -1)
        lasting = self.hazard([*inputs, period, period], members)[..., 0].clamp(LEAST_CHANCE, 1 - LEAST_CHANCE)
        hazards = -lasting.log().expand(-1, -1, period.shape[2]).unflatten(2, (-1, periods))
        unit = PiecewiseHazard((hazards / edges.diff())[:, :, run], edges[:-1], *self.curve)
        return Rounded(unit, -inf) if self.is_whole else unit

    def with_predictors(self, predictors: Mapping[str, Predictor]) -> "HazardFactor":
        return HazardFactor(predictors.get("hazard", self.hazard), self.curve, self.edges, self.is_whole, self.quality)

    def pooled(self, folds: int) -> "HazardFactor":
        return self.with_predictors({"hazard": self.hazard.pooled(folds)})


def _runs(inputs: Sequence[Tensor], device: torch.device) -> tuple[Tensor, Tensor]:
    """Where each run of draws with equal inputs starts, and which run each draw is in. An input that needs a gradient
    has no runs."""
    varying = [values for values in inputs if values.shape[2] > 1]
    is_first = torch.zeros(varying[0].shape[2] if varying else 1, dtype=torch.bool, device=device)
    is_first[0] = True
    for values in varying:
        is_first[1:] |= (values.diff() != 0).flatten(0, 1).any(0) | values.requires_grad
    return is_first.nonzero()[:, 0], is_first.cumsum(0) - 1
