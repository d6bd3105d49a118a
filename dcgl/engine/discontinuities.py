"""The interval of an answer that rests on limits at a threshold: robust to their bias, and to a weak first stage."""

from dataclasses import replace
from math import inf

import torch
from torch import Tensor

from dcgl.engine.checks import Checks, merge
from dcgl.engine.intervals import t_critical
from dcgl.engine.monte_carlo import MonteCarlo
from dcgl.engine.reductions import Grid
from dcgl.estimation.instruments import WEAK_BELOW
from dcgl.model import terms as t
from dcgl.model.printer import show
from dcgl.planner.designs.threshold import Limit
from dcgl.planner.estimand import rewritten
from dcgl.planner.sweeps import Points


def bias_corrected(term: t.Term) -> t.Term:
    """The term whose estimate the interval is built around. It equals the term if that has no limits."""
    return rewritten(term, lambda part: replace(part, is_corrected=True) if isinstance(part, Limit) else None)


def with_fieller_intervals(
    term: t.Term, ends: Tensor, points: Points, monte_carlo: MonteCarlo, checks: Checks
) -> Tensor:
    """A ratio of limits' own interval, [points, 2]; or `ends`, widened to hold the term at each ratio's ends.

    A reduction over ratios keeps its own interval, unless one of theirs has no end.
    """
    for ratio in dict.fromkeys(part for part in t.walk(term, (t.Reduce, t.Measure)) if _divides_by_limit(part)):
        assert isinstance(ratio, t.Op)
        own = _fieller(ratio, points, monte_carlo, checks)
        if ratio is term:
            return own
        variable = t.Swept("ratio#", span=ratio.span)
        substitution: dict[t.Term, t.Term] = {ratio: variable}
        for end in own.nan_to_num(0, 0, 0).T:
            at_end = replace(points, values=points.values | {variable.name: end.cpu().numpy()})
            there = monte_carlo.estimate(rewritten(term, substitution.get), at_end, {}, replicated=False).value
            ends = torch.stack([ends[:, 0].fmin(there), ends[:, 1].fmax(there)], 1)
        ends[own.isinf().any(1)] = ends.new_tensor([-inf, inf])
    for part in t.walk(term, (t.Reduce, t.Measure)):
        if isinstance(part, t.Reduce) and any(map(_divides_by_limit, t.walk(part))):
            grid, failed = Grid.of(part, points, monte_carlo.axis), Checks()
            inner = with_fieller_intervals(
                part.body, ends.new_zeros(grid.points.size, 2), grid.points, monte_carlo, failed
            )
            merge(checks, grid.reduced_checks(failed))
            ends[inner.isinf().reshape(points.size, -1).any(1)] = ends.new_tensor([-inf, inf])
    return ends


def _divides_by_limit(term: t.Term) -> bool:
    return isinstance(term, t.Op) and term.name == "div" and any(isinstance(it, Limit) for it in t.walk(term.args[1]))


def _fieller(ratio: t.Op, points: Points, monte_carlo: MonteCarlo, checks: Checks) -> Tensor:
    """[points, 2]: each value at which a t test of top - value × bottom does not reject 0 (Fieller 1954; for
    thresholds, Feir, Lemieux and Marmer 2016). Where the bottom may be 0, there is no end."""
    top, bottom = (monte_carlo.estimate(part, points, {}) for part in ratio.args)
    count = min(len(top.replicates), len(bottom.replicates))
    top_errors, bottom_errors = (it.replicates[:count] - it.value for it in (top, bottom))
    critical = t_critical(monte_carlo.options.level, count, monte_carlo.runner.store.dataset.units) ** 2
    variance = bottom_errors.square().mean(0)
    square = bottom.value**2 - critical * variance
    cross = top.value * bottom.value - critical * (top_errors * bottom_errors).mean(0)
    constant = top.value**2 - critical * top_errors.square().mean(0)
    half = (cross**2 - square * constant).clamp(min=0).sqrt()
    divisor = next(part for part in t.walk(ratio.args[1]) if isinstance(part, Limit))
    merge(checks, {("weak-threshold", show(divisor.outcome)): bottom.value**2 <= WEAK_BELOW * variance})
    ends = torch.stack([cross - half, cross + half], 1) / square[:, None]
    return torch.where(square[:, None] > 0, ends, ends.new_tensor([-inf, inf]))
