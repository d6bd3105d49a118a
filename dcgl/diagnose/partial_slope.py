"""The slope in a partially linear model (Robinson 1988)."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import sqrt

import numpy as np
from scipy.special import stdtrit

from dcgl.planner.results import Interval
from dcgl.stats.bases import Variable, series_regression
from dcgl.stats.design import Design

_NO_RESIDUAL = 1e-10


@dataclass(frozen=True)
class PartialSlope:
    """The outcome's slope on the cause once the covariates are partialled out of both."""

    value: float
    error: float
    freedom: float

    def interval(self, level: float) -> Interval:
        """Student's interval, with the sandwich standard error."""
        half = float(stdtrit(self.freedom, (1 + level) / 2)) * self.error
        return self.value - half, self.value + half


def slope_of(variables: Sequence[Variable], design: Design) -> PartialSlope | None:
    """The variables are the cause, the outcome and the covariates. None if either of the first two has no residual."""
    if not variables:
        return None
    projection = series_regression(variables[2:], design)
    rows = design.counts.sum()
    columns = np.column_stack([variable.distinct[variable.index] for variable in variables[:2]])
    cause, outcome = projection.residuals(columns).T
    residual = design.share @ np.square([cause, outcome]).T
    total = columns.var(axis=0)
    if min(rows - projection.rank, design.units) < 3 or (residual <= _NO_RESIDUAL * total).any() or not total.all():
        return None
    value = design.share @ (cause * outcome) / residual[0]
    outcome, inflation = outcome - value * cause, rows / (rows - projection.rank - 1)
    error = np.linalg.norm(design.totals((cause * outcome)[:, None])) / residual[0] * sqrt(inflation)
    return PartialSlope(float(value), float(error), min(rows - projection.rank, design.units) - 1)
