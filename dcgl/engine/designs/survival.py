"""What an answer about a censored node adds: its survival curves, and where it lies past the last follow-up."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from dcgl.engine.check_table import CHECKS
from dcgl.engine.checks import Checks, merge
from dcgl.engine.debiasing.nuisances import Nuisances, truncation
from dcgl.estimation.store import FactorStore
from dcgl.identify.verdict import Judgement, refusal
from dcgl.model import terms as t
from dcgl.model.arithmetic import encode
from dcgl.model.censoring import censored_above, censored_in
from dcgl.model.printer import show_level
from dcgl.planner.designs.censoring import Tail
from dcgl.planner.designs.summary import DesignSummary, Picture, Series
from dcgl.planner.phrasing import Phrasing
from dcgl.planner.plan import Mechanism, Strategy
from dcgl.stats.survival import KaplanMeier

MAX_CURVES = 6
CURVE_POINTS = 121
"""The curves are read on an even grid, so that a saved fit keeps no row's own time."""


def within_quantiles(
    measure: t.Measure, values: Tensor, store: FactorStore, known: Callable[[t.Term], Tensor], checks: Checks
) -> Tensor:
    """A quantile, [members, points], with each replicate that lies past the last follow-up made endless.

    Where the estimate itself does, the check `outlasting` fails. `known` evaluates a term at the points.
    """
    censored = censored_above(store.study.graph, t.names_in(measure.args[0], ()))
    ends = censored and Tail(Phrasing(store.study, measure.span), {}).fixed_range(measure.args[0])
    if not ends or store.fits_latents:
        return values
    low, high = known(ends.low), known(ends.high)
    is_past = (low <= values) & (values <= high) & (low < high)
    merge(checks, {("outlasting", censored[-1]): is_past[0]})
    is_past[: store.options.folds] = False
    return torch.where(
        is_past & ~checks["outlasting", censored[-1]].bool(), torch.where(values[0] < low, high, low), values
    )


def exact_values(strategy: Strategy, store: FactorStore) -> list[str]:
    """The censored nodes that the plans assign or give an exact value, which the rows cannot correct the model for."""
    nodes = store.study.graph.nodes
    names = {name for plan in strategy.plans for name in plan.assigned}
    for plan in strategy.plans:
        mechanisms = (plan.steps[draw.mechanism] for draw in plan.draws if draw.how == "observe")
        names |= {mechanism.node for mechanism in mechanisms if isinstance(mechanism, Mechanism) and mechanism.factor}
    return sorted(name for name in names if name in nodes and nodes[name].censored)


def outlasting(checks: Checks) -> dict[str, Tensor]:
    """For each censored node, the points that have no value because they lie past its last follow-up."""
    return {node: share > 0 for (kind, node), share in checks.items() if kind == "outlasting" and share.any()}


def refused_past_follow_up(checks: Checks) -> Judgement | None:
    """The refusal of a query none of whose points has a value."""
    failures, check = outlasting(checks), CHECKS["outlasting"]
    if not (failures and torch.stack([*failures.values()]).any(0).all()):
        return None
    return refusal(check.message.format(node=min(failures)), check.hint, culprit=failures)


def survival_summaries(term: t.Term, store: FactorStore) -> list[DesignSummary]:
    """One for each censored node that the term depends on: by the levels of a node that it assigns, if there is one,
    or else of one that its evidence reads."""
    study = store.study
    parts = list(t.walk(term))
    assigned = [part.node for part in parts if isinstance(part, t.Assignment)]
    given = [
        name for part in parts if isinstance(part, t.Measure) for event in part.evidence for name in t.names_in(event)
    ]
    summaries = []
    for name in censored_above(study.graph, t.names_in(term, ())):
        if study.table is None or name not in study.table.values or not study.graph.nodes[name].is_learned:
            continue
        upstream = study.graph.ancestors([name]) & study.table.values.keys()
        groups = [node for node in (*assigned, *given) if node in upstream and study.domains[node].closed]
        group = next((node for node in groups if len(study.domains[node].levels) <= MAX_CURVES), "")
        key = "survival", name, group, group in assigned
        if store.has_rows or key in store.learned.further:
            summaries.append(store.once(key, partial(_summary, name, group, group in assigned, store)))
    return summaries


def _summary(name: str, group: str, is_assigned: bool, store: FactorStore) -> DesignSummary:
    """Kaplan-Meier curves. Those of a treatment's arms are weighted by its propensity (Xie and Liu 2005)."""
    dataset, weight = store.dataset, store.dataset.weight
    key = store.own_keys.get(group) if is_assigned and not store.study.graph.nodes[group].written else None
    if key:
        weight = weight / Nuisances(store, dataset).loglk(key).exp().clamp(min=truncation(dataset.count.sum()))
    shown = dataset.showing([], [name])
    values, is_censored, counts, weights, arms = (
        column[shown].cpu().numpy()
        for column in (
            dataset.values[name],
            censored_in(dataset.values, [name]),
            dataset.count,
            weight,
            dataset.values[group or name],
        )
    )
    grid = np.linspace(min(0, values.min()), values.max(), CURVE_POINTS)
    levels = store.study.domains[group].levels if group else ()
    members = {f"{group} = {show_level(level)}": arms == encode(level) for level in levels} or {name: counts > 0}
    series, at_risk = [], []
    for label, among in ((label, among) for label, among in members.items() if among.any()):
        times = grid[grid <= values[among].max()]
        curve = KaplanMeier.of(values[among], ~is_censored[among], weights[among])
        series.append(Series(label, tuple(times.tolist()), tuple(curve.above(times).round(4).tolist()), "steps"))
        numbers = {f"{time:.4g}": round(counts[among] @ (values[among] >= time)) for time in grid[:: CURVE_POINTS // 4]}
        at_risk.append({"at_risk": label, **numbers, "events": round(counts[among] @ ~is_censored[among])})
    facts = {"events": round(counts @ ~is_censored), "censored": round(counts @ is_censored)}
    picture = Picture(name, f"survival (Kaplan-Meier, {'weighted' if key else 'unadjusted'})", tuple(series))
    return DesignSummary(
        "censoring", facts | {"last_follow_up": float(values.max())}, {"at_risk": (*at_risk,)}, (), (picture,)
    )
