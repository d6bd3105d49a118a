"""Evaluates a predictor for all the replicates at the price of a few.

Replicates that have drawn a parent each hold their own value of it, so that each would need its own pass through the
bases. But the values lie close together. The predictor is evaluated at the ends of their range, which all the members
share, and is taken to be linear in between: the same first order to which the replicates themselves are right. Where
the middle of the range shows that it is not, as at a threshold, each replicate gets its own pass after all. This is a
local heuristic, and its limits were set by judgement.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from dcgl.nn.encoding import Encoding

NEAR = 0.5
"""The widest range that is interpolated, in standard deviations of the predictor."""
STRAIGHT = 0.05
"""How far the middle may be from the straight line, as a share of how far the members are from one another."""
LEAST_SAVED = 2**14
"""How many evaluations interpolation must save, to pay for its further calls."""
_ROUNDING = 1e-5

Exact = Callable[[Sequence[Tensor]], Tensor]


def interpolated(exact: Exact, encodings: Sequence[Encoding], predictors: Sequence[Tensor]) -> Tensor:
    """`exact` takes predictors as [members or 1, points or 1, draws or 1], and adds an axis of outputs."""
    _, points, draws = np.broadcast_shapes(*(values.shape for values in predictors))
    lows = [values.amin(0, keepdim=True) if len(values) > 1 else values for values in predictors]
    highs = {place: values.amax(0, keepdim=True) for place, values in enumerate(predictors) if len(values) > 1}
    near = lows[0].new_ones(points, draws, dtype=torch.bool)
    for place, high in highs.items():
        if encodings[place].nominal:
            near &= (high == lows[place])[0]
        else:
            near &= (encodings[place](high) - encodings[place](lows[place])).abs().amax(-1)[0] <= NEAR
    if 2 * near.count_nonzero() < near.numel():
        return exact(predictors)

    def at_corners(place: int, low: Tensor) -> Tensor:
        if place not in highs and low.shape[1] == 1:
            return low
        ends = [low, *(high if other == place else low for other, high in highs.items())]
        ends.append(low.lerp(highs.get(place, low), 0.5))
        return torch.cat([end.expand(-1, points, -1) for end in ends], 1)

    base, *raised, middle = exact([at_corners(place, low) for place, low in enumerate(lows)]).split(points, 1)
    raw, rises = base, [corner.sub_(base) for corner in raised]
    middle = middle.sub_(base)
    for (place, high), rise in zip(highs.items(), rises, strict=True):
        onward = (predictors[place] - lows[place]).div_((high - lows[place]).clamp_(min=1e-300))
        raw.addcmul_(rise, onward[..., None])
        middle.sub_(rise, alpha=0.5)
    near &= (middle.abs_().amax(0) <= STRAIGHT * (raw.amax(0) - raw.amin(0)) + _ROUNDING).all(-1)
    if not near.all():
        raw[:, ~near] = exact([values.expand(-1, points, draws)[:, ~near][:, None] for values in predictors])[:, 0]
    return raw
