"""Checks of an answer about a censored node: whether it lies past the last follow-up, or reads an exact value."""

from collections.abc import Callable
from math import ceil

import numpy as np
import torch
from torch import Tensor

from dcgl.engine.check_table import CHECKS
from dcgl.engine.checks import Checks, merge, place
from dcgl.estimation.store import FactorStore
from dcgl.identify.verdict import Judgement, refusal
from dcgl.model import terms as t
from dcgl.model.censoring import censored_above
from dcgl.planner.designs.censoring import POINTS_AT_ONCE, Tail, deciding_variables
from dcgl.planner.plan import Mechanism, Strategy
from dcgl.planner.sweeps import Points
from dcgl.planner.term_builder import TermBuilder


def past_last_follow_up(measure: t.Measure, points: Points, store: FactorStore) -> Checks:
    """The points of a sweep that read a censored node past its last follow-up, though others may not."""
    checks, names = Checks(), {variable.name for variable in deciding_variables(measure)}
    if not names or store.fits_latents or not censored_above(store.study.graph, t.names_in(measure, ())):
        return checks
    for chunk in np.array_split(np.arange(points.size), ceil(points.size / POINTS_AT_ONCE)):
        values = {name: column[chunk] for name, column in points.values.items() if name in names}
        read = Tail(TermBuilder(store.study, measure.span), points=values).read_at_points(measure)
        failing = {("outlasting", name): torch.as_tensor(at, device=store.device) for name, at in read.items()}
        place(checks, failing, chunk, points.size)
    return checks


def quantile_within_follow_up(
    measure: t.Measure, values: Tensor, store: FactorStore, known: Callable[[t.Term], Tensor], checks: Checks
) -> Tensor:
    """A quantile, [members, points], with each replicate that lies past the last follow-up made endless.

    Where the estimate itself does, the check `outlasting` fails. `known` evaluates a term at the points.
    """
    censored = censored_above(store.study.graph, t.names_in(measure.args[0], ()))
    ends = censored and Tail(TermBuilder(store.study, measure.span)).fixed_range(measure.args[0])
    if not ends or store.fits_latents:
        return values
    low, high = known(ends.low), known(ends.high)
    is_past = (low <= values) & (values <= high) & (low < high)
    merge(checks, {("outlasting", censored[-1]): is_past[0]})
    is_past[: store.options.folds] = False
    return torch.where(
        is_past & ~checks["outlasting", censored[-1]].bool(), torch.where(values[0] < low, high, low), values
    )


def censored_with_exact_values(strategy: Strategy, store: FactorStore) -> list[str]:
    """The censored nodes that the plans assign or give an exact value, which the rows cannot correct the model for."""
    nodes = store.study.graph.nodes
    names = {name for plan in strategy.plans for name in plan.assigned}
    for plan in strategy.plans:
        mechanisms = (plan.steps[draw.mechanism] for draw in plan.draws if draw.how == "observe")
        names |= {mechanism.node for mechanism in mechanisms if isinstance(mechanism, Mechanism) and mechanism.factor}
    return sorted(name for name in names if name in nodes and nodes[name].censored)


def past_follow_up(checks: Checks) -> dict[str, Tensor]:
    """For each censored node, the points that have no value because they lie past its last follow-up."""
    return {node: share > 0 for (kind, node), share in checks.items() if kind == "outlasting" and share.any()}


def refused_past_follow_up(checks: Checks) -> Judgement | None:
    """The refusal of a query none of whose points has a value."""
    failures, check = past_follow_up(checks), CHECKS["outlasting"]
    if not (failures and torch.stack([*failures.values()]).any(0).all()):
        return None
    return refusal(check.message.format(node=min(failures)), check.hint, culprit=failures)
