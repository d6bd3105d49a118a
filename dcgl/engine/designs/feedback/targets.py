"""What is read off the simulated histories: each summand of each measure, and its influence values."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dcgl.engine.designs.feedback.dynamics import Dynamics
from dcgl.engine.designs.feedback.simulation import EvidenceSteps
from dcgl.identify.events import unfold
from dcgl.identify.summands import summands
from dcgl.model import terms as t
from dcgl.model.arithmetic import evaluate_on

QUANTILE_WINDOW = 0.05
"""How far to each side of its probability a quantile is followed, to find its slope. Set by judgement."""


@dataclass(frozen=True)
class Target:
    """A summand of an expectation, or else a whole measure. No node is in it twice, so its histories have a density."""

    measure: t.Measure
    place: int
    """The measure's index among all that are estimated."""
    step: int
    evidence: EvidenceSteps
    assignments: frozenset[tuple[int, int]]
    """The natural instance and the value of each assigned node."""

    def linearised(self, values: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Its value over weighted histories, and each history's influence on that, times its share of the weight."""
        shares, kind = weights / weights.sum(), self.measure.kind
        values = torch.where(weights > 0, values, 0)
        if kind == "quantile":
            return _quantile(values, shares, float(evaluate_on({}, self.measure.args[1])))
        mean = shares @ values
        if kind not in ("var", "sd"):
            return mean, shares * (values - mean)
        squares = (values - mean) ** 2
        variance = shares @ squares
        if kind == "var":
            return variance, shares * (squares - variance)
        return variance.sqrt(), shares * (squares - variance) / (2 * variance.sqrt()).clamp(min=1e-300)


def targets_by_worlds(measures: Sequence[t.Measure], dynamics: Dynamics) -> dict[frozenset[t.World], list[Target]]:
    """The targets, grouped by the histories that they are read off. One side of a contrast goes with the contrast."""
    groups: dict[frozenset[t.World], list[Target]] = {}
    naturals: dict[tuple[int, str, tuple[t.Term, ...]], tuple[int, int]] = {}
    for place, measure in enumerate(measures):
        unfolded = unfold(dynamics.unrolled.measure(measure), {}, dynamics.study)
        worlds = unfolded.worlds
        roots = summands(worlds, unfolded.targets[0]) if measure.kind == "E" else unfolded.targets[:1]
        # Hashing a long world is slow, so each assignment's natural value is looked up for one measure alone.
        read = {
            (id(world), assignment.node, measure.evidence): (world, value)
            for assignment, world, value in unfolded.assignments
        }
        new = {key: (worlds.natural(key[1], read[key][0]), read[key][1]) for key in read if key not in naturals}
        numbers = dynamics.adopt(unfolded)
        naturals |= {key: (numbers[natural], numbers[value]) for key, (natural, value) in new.items()}
        evidence, assignments = EvidenceSteps.of(unfolded, numbers, dynamics), frozenset(naturals[key] for key in read)
        named = frozenset(part.world for part in t.walk(measure) if isinstance(part, t.In))
        group = groups.setdefault(next((other for other in groups if named <= other), named), [])
        group += [Target(measure, place, numbers[root], evidence, assignments) for root in roots]
    return groups


def _quantile(values: Tensor, shares: Tensor, probability: float) -> tuple[Tensor, Tensor]:
    ordered, order = values.sort()
    window = min(QUANTILE_WINDOW, probability / 2, (1 - probability) / 2)
    levels = probability + values.new_tensor([-window, 0, window])
    low, value, high = ordered[torch.searchsorted(shares[order].cumsum(0), levels).clamp(max=len(values) - 1)]
    is_below = (values <= value).double()
    return value, shares * (shares @ is_below - is_below) * (high - low) / (2 * window)
