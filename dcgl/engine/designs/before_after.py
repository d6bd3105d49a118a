"""Means over treated rows, whose untreated outcomes `estimation.panel` imputes."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from dcgl.diagnostics import error
from dcgl.engine.checks import Checks
from dcgl.engine.debiasing.debiased import Debiased
from dcgl.engine.debiasing.estimator import MAX_POINTS
from dcgl.engine.designs.panel_summary import summary_of
from dcgl.engine.designs.task import DesignTask
from dcgl.engine.designs.treated_rows import NO_ROWS, TreatedRows
from dcgl.estimation.store import FactorStore
from dcgl.model import terms as t
from dcgl.planner.designs.summary import DesignSummary
from dcgl.planner.designs.treated_means import ESTIMATED, ImputedMean, SyntheticControl, TreatedMean
from dcgl.planner.estimand import rewritten

_PREPARED: WeakKeyDictionary[FactorStore, dict[TreatedMean, TreatedRows]] = WeakKeyDictionary()
"""The fits that a store's queries share. They have entries for each row, and are made again rather than stored."""


def estimate(term: TreatedMean, task: DesignTask) -> tuple[Tensor, Checks]:
    """The mean at each point of the sweep, as [members, points], with its checks."""
    store = task.store
    if task.points.size > MAX_POINTS:
        raise error("limit", term.span, f"before and after takes a sweep of at most {MAX_POINTS:,} different points")
    design = replace(term, target=t.Const(0.0, span=term.span), evidence=())

    def rows() -> TreatedRows:
        store.require_rows(term.span, "a comparison of each unit before and after")
        prepared = _PREPARED.setdefault(store, {})
        return prepared.get(design) or prepared.setdefault(design, TreatedRows.of(design, store))

    def stored_mean(at_point: TreatedMean) -> Debiased:
        parts = (part for root in (at_point.target, *at_point.evidence) for part in t.walk(root))
        lookups = [repr(part) for part in parts if isinstance(part, t.Lookup)]  # The text leaves out their rows.
        key = "before_after", design.name, " ".join([str(at_point), *lookups])
        return store.once(key, lambda: rows().mean(at_point), saved=not task.points.rows)

    def as_constant(part: t.Term) -> t.Term | None:
        assert task.value is not None
        return t.Const(float(task.value(part)[0, 0]), span=part.span) if isinstance(part, ESTIMATED) else None

    at_points = (t.mapped(at_point, partial(rewritten, change=as_constant)) for at_point in task.at_each_point(term))
    estimates = [stored_mean(at_point) for at_point in at_points]
    value = torch.cat([estimate.value for estimate in estimates])
    moves = torch.cat([estimate.moves for estimate in estimates], 1)
    passed = torch.zeros_like(value[:1])
    keys = dict.fromkeys(key for estimate in estimates for key in estimate.checks)
    checks = {key: torch.cat([estimate.checks.get(key, passed) for estimate in estimates]) for key in keys}
    if NO_ROWS in checks and checks[NO_ROWS].all():
        message = "no treated row has this evidence, an earlier row of its own and untreated rows to compare with"
        hint = (
            "ask about periods and units that the table has; if each unit has times of its own, round them to periods"
        )
        raise error("impossible-evidence", term.span, message, hint)
    if isinstance(design, ImputedMean):
        summary = _stored_summary(design, store, lambda: summary_of(design, rows(), stored_mean))
        task.summaries.append(summary)
        checks["rejected", str(design.assumption)] = torch.full_like(
            value, any(test.rejected for test in summary.tests)
        )
    return task.by_member(value, moves), checks


def _stored_summary(design: ImputedMean, store: FactorStore, make: Callable[[], DesignSummary]) -> DesignSummary:
    """A saved fit keeps neither the path of a treated unit nor the weight of each donor."""
    key = "before_after_summary", design.name
    if not isinstance(design, SyntheticControl) or not store.has_rows:
        return store.once(key, make)
    whole = store.once(key, make, saved=False)
    store.once(key, lambda: replace(whole, tables={}, pictures=()))
    return whole
