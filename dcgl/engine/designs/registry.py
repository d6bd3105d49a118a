"""The estimator of each kind of `DesignTerm`."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from dcgl.engine.checks import Checks
from dcgl.engine.designs import before_after, threshold
from dcgl.engine.designs.feedback import estimator as feedback
from dcgl.engine.designs.task import DesignTask
from dcgl.model import terms as t
from dcgl.planner.designs.feedback import GFormula
from dcgl.planner.designs.limits import Limit
from dcgl.planner.designs.treated_means import ParallelTrends, SyntheticControl, TreatedMean

ESTIMATORS: dict[type[t.DesignTerm], Callable[[Any, DesignTask], tuple[Tensor, Checks]]] = {
    GFormula: feedback.estimate,
    Limit: threshold.estimate,
    TreatedMean: before_after.estimate,
    ParallelTrends: before_after.estimate,
    SyntheticControl: before_after.estimate,
}
