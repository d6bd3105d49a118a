"""Evaluates a predictor for all the replicates at the price of a few.

Replicates that have drawn a parent each hold their own value of it, so that each would need its own pass through the
bases. But the values lie close together. So all the members are evaluated at the middle of their range, and each is
moved from there along the chord of the fit itself: the same first order to which the replicates are right. Where the
middle is off that chord, as at a threshold, each replicate gets its own pass after all. This is a local heuristic, and
its limits were set by judgement.
"""

from collections.abc import Callable, Sequence
from itertools import starmap

import numpy as np
import torch
from torch import Tensor

from dcgl.nn.encoding import Encoding
from dcgl.nn.members import Members

NEAR = 0.5
"""The widest range that is interpolated, in standard deviations of the predictor."""
STRAIGHT = 0.05
"""How far the middle may be from the straight line, as a share of how far the members are from one another."""
LEAST_SAVED = 2**14
"""How many evaluations interpolation must save, to pay for its further calls."""
_ROUNDING = 1e-5

RawFunction = Callable[[Sequence[Tensor], Members], Tensor]
"""From the predictors' values to a linear predictor, [members, points, draws, outputs]."""


def interpolated(
    exact: RawFunction, encodings: Sequence[Encoding], predictors: Sequence[Tensor], members: Members, own: Members
) -> Tensor:
    """Approximates `exact(predictors, members)`, where each predictor is [members or 1, points or 1, draws or 1].

    The chords are those of the `own` members, which have no replicates: one for each fold, or one for all.
    """
    _, points, draws = np.broadcast_shapes(*(values.shape for values in predictors))
    ends = {place: (values.amin(0), values.amax(0)) for place, values in enumerate(predictors) if len(values) > 1}
    near = predictors[0].new_ones(points, draws, dtype=torch.bool)
    for place, (low, high) in ends.items():
        encoding = encodings[place]
        near &= high == low if encoding.nominal else (encoding(high) - encoding(low)).abs().amax(-1) <= NEAR
    if 2 * near.count_nonzero() < near.numel():
        return exact(predictors, members)

    def at_corners(place: int, values: Tensor) -> Tensor:
        """[1, corners or 1, points * draws or 1]: at the low end, but in the predictor's own corner at the high."""
        if place in ends:
            values = torch.stack([ends[place][other == place] for other in (None, *ends)])
        return values if values.numel() == 1 else values.expand(-1, points, draws).flatten(1)[None]

    middles = [
        ends[at][0].lerp(ends[at][1], 0.5)[None] if at in ends else values for at, values in enumerate(predictors)
    ]
    raw = exact(middles, members)
    base, *raised = exact([*starmap(at_corners, enumerate(predictors))], own).unflatten(2, (points, draws)).unbind(1)
    off_chord = raw[: own.size] - base
    for (place, (low, high)), corner in zip(ends.items(), raised, strict=True):
        rise = corner - base
        off_chord.sub_(rise, alpha=0.5)
        slope = rise / (high - low).clamp_(min=1e-100)[..., None]
        moves = (predictors[place] - middles[place])[..., None]
        raw.unflatten(0, (-1, own.size)).addcmul_(slope, moves.unflatten(0, (-1, own.size)))
    near &= (off_chord.abs_().amax(0) <= STRAIGHT * (raw.amax(0) - raw.amin(0)) + _ROUNDING).all(-1)
    if not near.all():
        apart = [values.expand(-1, points, draws)[:, ~near][:, None] for values in predictors]
        raw[:, ~near] = exact(apart, members)[:, 0]
    return raw
