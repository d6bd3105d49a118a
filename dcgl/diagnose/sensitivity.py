"""How strong a hidden confounder must be to erase an effect: Cinelli and Hazlett's bounds, in a partly linear model."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import copysign, inf, sqrt

import numpy as np
from scipy.optimize import brentq
from scipy.special import stdtrit

from dcgl.data.study import Study
from dcgl.diagnose.effects import Effect
from dcgl.diagnose.findings import Benchmark, Sensitivity
from dcgl.planner.results import Interval
from dcgl.stats.bases import Variable, flexible
from dcgl.stats.design import Design

_NOTHING_LEFT = 1e-10


@dataclass(frozen=True)
class Slope:
    """Of the outcome on the cause, once flexible functions of the covariates are taken out of both."""

    value: float
    error: float
    freedom: float
    cause_variance: float
    outcome_variance: float
    """What is left of each. That of the outcome is given the cause too."""

    def interval(self, level: float) -> Interval:
        half = float(stdtrit(self.freedom, (1 + level) / 2)) * self.error
        return self.value - half, self.value + half


def slope_of(variables: Sequence[Variable], design: Design, without: Variable | None = None) -> Slope | None:
    """The cause comes first and the outcome second. None if the covariates leave nothing of either."""
    if not variables:
        return None
    projection, rows = flexible(variables[2:], design, without), design.counts.sum()
    columns = np.column_stack([each.distinct[each.index] for each in variables[:2]])
    cause, outcome = projection.residuals(columns).T
    left, whole = design.share @ np.square([cause, outcome]).T, columns.var(axis=0)
    if min(rows - projection.rank, design.units) < 3 or (left <= _NOTHING_LEFT * whole).any() or not whole.all():
        return None
    value = design.share @ (cause * outcome) / left[0]
    outcome, inflation = outcome - value * cause, rows / (rows - projection.rank - 1)
    error = np.linalg.norm(design.totals((cause * outcome)[:, None])) / left[0] * sqrt(inflation)
    variances = left[0] * rows / (rows - projection.rank), design.share @ outcome**2 * inflation + 1e-300
    return Slope(float(value), float(error), min(rows - projection.rank, design.units) - 1, *map(float, variances))


def sensitivity(effect: Effect, study: Study, level: float) -> Sensitivity | None:
    given = effect.given or ()
    variables, design = effect.tests(study).prepared([effect.cause, effect.outcome_label, *given])
    if (slope := slope_of(variables, design)) is None:
        return None
    unit, (low, high) = sqrt(slope.outcome_variance / slope.cause_variance), slope.interval(level)
    benchmarks = [
        _benchmark(name, slope, other, unit)
        for name, each in zip(given, variables[2:], strict=True)
        if (other := slope_of(variables, design, without=each))
    ]
    benchmarks.sort(key=lambda each: inf if each.times is None else each.times)
    robustness = _robustness(abs(slope.value) / unit), _robustness(max(low, -high, 0.0) / unit)
    labels = effect.cause_label, effect.outcome_label
    return Sensitivity(*labels, given, slope.value, (low, high), *robustness, tuple(benchmarks))


def _robustness(bias: float) -> float:
    """The share r of both variances at which the bias, r / √(1 − r) in these units, is this large."""
    return 2 * bias / (sqrt(bias**2 + 4) + bias)


def _benchmark(name: str, slope: Slope, without: Slope, unit: float) -> Benchmark:
    of_cause = max(0.0, 1 - slope.cause_variance / without.cause_variance)
    of_outcome = max(0.0, 1 - slope.outcome_variance / without.outcome_variance)
    if not (of_cause and of_outcome):
        return Benchmark(name, of_cause, of_outcome, slope.value, None)

    def bias(times: float) -> float:
        """The most that a confounder so many times as strong can add, if it is unrelated to the covariates."""
        cause = times * of_cause / (1 - of_cause)
        induced = cause * of_cause / (1 - times * of_cause)
        outcome = (sqrt(times) + sqrt(induced)) ** 2 / (1 - induced) * of_outcome / (1 - of_outcome + 1e-300)
        return unit * sqrt(min(outcome, 1.0) * cause / (1 - cause))

    # At this multiple the confounder would determine the cause.
    most = (1 - 1e-9) * (1 - of_cause) / of_cause
    times = most if bias(most) <= abs(slope.value) else brentq(lambda each: bias(each) - abs(slope.value), 0, most)
    adjusted = slope.value - copysign(bias(1), slope.value) if most > 1 else None
    return Benchmark(name, of_cause, of_outcome, adjusted, float(times))
