"""From the estimates of an estimand's terms to the numbers of its results, at one chunk of the sweep."""

from dataclasses import dataclass, field
from math import inf, isfinite

import torch
from torch import Tensor

from dcgl.engine.checks import REJECTION_SCORE, Checks, merge
from dcgl.engine.discontinuities import bias_corrected, with_fieller_intervals
from dcgl.engine.intervals import Estimate, interval, t_statistics
from dcgl.engine.monte_carlo import MonteCarlo
from dcgl.engine.post_selection import Selection, allowing_for_bias, selects
from dcgl.estimation.instruments import WEAK_BELOW
from dcgl.model import terms as t
from dcgl.planner.captioning import no_effect
from dcgl.planner.designs.summary import DesignSummary
from dcgl.planner.estimand import Estimand, Slope, TestableImplication, rewritten
from dcgl.planner.sweeps import Points


@dataclass
class Inferred:
    """The results at one chunk of a sweep, which `answering` joins."""

    columns: dict[str, Tensor] = field(default_factory=dict)
    """By the fields of a result: [points], or [points, 2] for the ends of a range."""
    checks: Checks = field(default_factory=dict)
    candidates: list[frozenset[float]] = field(default_factory=list)
    """For a choice among levels or numbers, those that cannot be ruled out at each point."""
    sups: list[Tensor] = field(default_factory=list)
    """For each term that has an interval, each replicate's greatest absolute t statistic over the points."""
    summaries: list[DesignSummary] = field(default_factory=list)


def inferred(estimand: Estimand, points: Points, monte_carlo: MonteCarlo, sweep_size: int, is_text: bool) -> Inferred:
    """The values, bounds and intervals at these points. If it `is_text`, the value is a level, and gets candidates.

    Most intervals come straight from the replicates. Those at a threshold or from a weak instrument are widened.
    """
    term = estimand.term
    result = Inferred(summaries=monte_carlo.runner.summaries)
    columns, checks = result.columns, result.checks

    def banded_interval(estimate: Estimate) -> Tensor:
        if sweep_size > 1:
            result.sups.append(t_statistics(estimate.replicates - estimate.value, estimate.value).abs_().amax(1))
        return _interval(estimate, monte_carlo)

    if estimand.bounds and not is_text:
        sides = estimand.bounds.low, estimand.bounds.high
        low, high = (
            _without_interval(end, points, monte_carlo, checks) if term else monte_carlo.estimate(end, points, checks)
            for end in sides
        )
        columns["bounds"] = _outward(low.value, high.value).sort(1).values
        columns["mc_error"] = low.mc_error.maximum(high.mc_error)
        if monte_carlo.is_learned and term is None:
            # Each bound takes the tightest of several noisy constraints, which biases it inward.
            low, high = allowing_for_bias(low, 1), allowing_for_bias(high, -1)
            columns["interval"] = _outward(banded_interval(low)[:, 0], banded_interval(high)[:, 1])
    if term is None:
        return result

    estimate = Selection(monte_carlo, sweep_size).estimate(term, points, checks)
    columns |= {"value": estimate.value, "mc_error": estimate.mc_error}
    implications = () if is_text else estimand.implications
    zero_divisors = [_tested(implication, points, monte_carlo, checks) for implication in implications]
    if not monte_carlo.is_learned:
        return result
    if isinstance(term, t.Reduce) and term.kind.startswith("arg") and selects(term):
        assert estimate.variants is not None and estimate.band is not None
        result.candidates = [*map(frozenset, estimate.variants[:, 0].T.tolist())]
        columns |= {"interval": torch.stack([side[0] for side in estimate.sides], 1), "band": estimate.band.T}
    elif is_text:
        result.candidates = _often_chosen(estimate, 1 - monte_carlo.options.level)
    else:
        if (corrected := bias_corrected(term)) != term:
            robust = banded_interval(Selection(monte_carlo, sweep_size).estimate(corrected, points, {}))
            low, high = with_fieller_intervals(corrected, robust, points, monte_carlo, checks).T
            ends = torch.stack([low.fmin(estimate.value), high.fmax(estimate.value)], 1)
        else:
            ends = banded_interval(estimate)
            zero_divisors += [_may_be_zero(effect, points, monte_carlo) for effect in _effects_that_divide(term)]
        columns["interval"] = _with_weak_instruments(term, ends, points, monte_carlo, checks)
        for may_be_zero in zero_divisors:
            columns["interval"][may_be_zero] = estimate.value.new_tensor([-inf, inf])
    return result


def _interval(estimate: Estimate, monte_carlo: MonteCarlo) -> Tensor:
    return interval(estimate, monte_carlo.options.level, monte_carlo.runner.store.dataset.units)


def _without_interval(term: t.Term, points: Points, monte_carlo: MonteCarlo, checks: Checks) -> Estimate:
    """A term that is not the answer itself, such as a bound shown with it. It gets no replicates or flags."""
    own_checks = Checks()
    estimate = monte_carlo.estimate(term, points, own_checks, replicated=False)
    merge(checks, {key: share for key, share in own_checks.items() if key[0] == "rejected"})
    return estimate


def _often_chosen(estimate: Estimate, share: float) -> list[frozenset[float]]:
    """At each point, the value and every level that over this share of the replicates give."""
    sides = torch.stack(estimate.sides)
    chosen = [estimate.value]
    for level in sides[~sides.isnan()].unique():
        chosen.append(torch.where((sides == level).double().mean(1).amax(0) > share, level, estimate.value))
    return [*map(frozenset, torch.stack(chosen, 1).tolist())]


def _with_weak_instruments(
    term: t.Term, ends: Tensor, points: Points, monte_carlo: MonteCarlo, checks: Checks
) -> Tensor:
    """Widens the interval to hold the term at both ends of each instrumented slope's Anderson-Rubin interval."""
    for slope in dict.fromkeys(part for part in t.walk(term) if isinstance(part, Slope)):
        for end in monte_carlo.runner.store.slope(slope).interval(monte_carlo.options.level):
            fixed: dict[t.Term, t.Term] = {slope: t.Const(end, span=slope.span)}
            at_end = ends.new_tensor([[-inf, inf]])
            if isfinite(end):
                at_end = _without_interval(rewritten(term, fixed.get), points, monte_carlo, checks).value[:, None]
            ends = torch.stack([ends[:, 0].minimum(at_end.amin(1)), ends[:, 1].maximum(at_end.amax(1))], 1)
    return ends


def _tested(implication: TestableImplication, points: Points, monte_carlo: MonteCarlo, checks: Checks) -> Tensor:
    """Tests an assumption's implication against the data. Returns the points at which it is a divisor that may be 0."""
    estimate = monte_carlo.estimate(implication.term, points, checks)
    # A bound takes the worse side of each noisy cell, so the bootstrap's bias is taken off first.
    replicates = estimate.replicates if monte_carlo.is_learned else estimate.value.expand(2, -1)
    error = replicates.std(0) + 3 * estimate.mc_error + 1e-6
    score = (2 * estimate.value - replicates.mean(0)) / error
    merge(checks, {("rejected", implication.assumption): score < -REJECTION_SCORE})
    if not (implication.divides and monte_carlo.is_learned):
        return torch.zeros_like(score, dtype=torch.bool)
    merge(checks, {("weak", "the treatment"): score**2 < WEAK_BELOW})
    return _interval(estimate, monte_carlo)[:, 0] <= 0


def _effects_that_divide(term: t.Term) -> list[t.Term]:
    """The divisors that are differences, as in the number needed to treat or the share that is mediated."""
    parts = t.walk(term, (t.Reduce, t.Measure))
    divisors = dict.fromkeys(part.args[1] for part in parts if isinstance(part, t.Op) and part.name == "div")
    return [divisor for divisor in divisors if no_effect(divisor) == 0]


def _may_be_zero(divisor: t.Term, points: Points, monte_carlo: MonteCarlo) -> Tensor:
    """The points at which its interval has both signs. Fieller's interval for the ratio has no end there."""
    low, high = _interval(monte_carlo.estimate(divisor, points, {}), monte_carlo).T
    return (low < 0) & (high > 0)


def _outward(low: Tensor, high: Tensor) -> Tensor:
    """[points, 2]. An end that is unknown could be anywhere."""
    return torch.stack([low.nan_to_num(-inf, inf, -inf), high.nan_to_num(inf, inf, -inf)], 1)
