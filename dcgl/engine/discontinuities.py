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
from dcgl.planner.designs.limits import Limit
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
        fieller = _fieller(ratio, points, monte_carlo, checks)
        if ratio is term:
            return fieller
        variable = t.Swept("ratio#", span=ratio.span)
        substitution: dict[t.Term, t.Term] = {ratio: variable}
        for end in fieller.nan_to_num(0, 0, 0).T:
            at_end = replace(points, values=points.values | {variable.name: end.cpu().numpy()})
            there = monte_carlo.estimate(rewritten(term, substitution.get), at_end, {}, replicated=False).value
            ends = torch.stack([ends[:, 0].fmin(there), ends[:, 1].fmax(there)], 1)
        ends[fieller.isinf().any(1)] = ends.new_tensor([-inf, inf])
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
    return (
        isinstance(term, t.Op)
        and term.name == "div"
        and any(isinstance(operand, Limit) for operand in t.walk(term.args[1]))
    )


def _fieller(ratio: t.Op, points: Points, monte_carlo: MonteCarlo, checks: Checks) -> Tensor:
    """[points, 2]: each value at which a t test of numerator - value × denominator does not reject 0 (Fieller 1954;
    for thresholds, Feir, Lemieux and Marmer 2016). Where the denominator may be 0, there is no end."""
    numerator, denominator = (monte_carlo.estimate(part, points, {}) for part in ratio.args)
    count = min(len(numerator.replicates), len(denominator.replicates))
    numerator_errors, denominator_errors = (
        operand.replicates[:count] - operand.value for operand in (numerator, denominator)
    )
    critical = t_critical(monte_carlo.options.level, count, monte_carlo.runner.store.dataset.units) ** 2
    variance = denominator_errors.square().mean(0)
    square = denominator.value**2 - critical * variance
    cross = numerator.value * denominator.value - critical * (numerator_errors * denominator_errors).mean(0)
    constant = numerator.value**2 - critical * numerator_errors.square().mean(0)
    half = (cross**2 - square * constant).clamp(min=0).sqrt()
    divisor = next(part for part in t.walk(ratio.args[1]) if isinstance(part, Limit))
    merge(checks, {("weak-threshold", show(divisor.outcome)): denominator.value**2 <= WEAK_BELOW * variance})
    ends = torch.stack([cross - half, cross + half], 1) / square[:, None]
    return torch.where(square[:, None] > 0, ends, ends.new_tensor([-inf, inf]))
