"""The Kaplan-Meier curves and the numbers at risk that are shown beside an answer about a censored node."""

from functools import partial

import numpy as np

from dcgl.engine.debiasing.nuisances import Nuisances, truncation
from dcgl.estimation.store import FactorStore
from dcgl.model import terms as t
from dcgl.model.arithmetic import encode
from dcgl.model.censoring import censored_above, censored_in
from dcgl.model.printer import show_level
from dcgl.planner.designs.summary import Curve, DesignSummary, Picture
from dcgl.stats.survival import KaplanMeier

MAX_CURVES = 6
CURVE_POINTS = 121
"""The curves are read on an even grid, so that a saved fit keeps no row's own time."""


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
        if store.has_rows or key in store.learned.query_fits:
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
        series.append(Curve(label, tuple(times.tolist()), tuple(curve.above(times).round(4).tolist()), "steps"))
        numbers = {f"{time:.4g}": round(counts[among] @ (values[among] >= time)) for time in grid[:: CURVE_POINTS // 4]}
        at_risk.append({"at_risk": label, **numbers, "events": round(counts[among] @ ~is_censored[among])})
    facts = {"events": round(counts @ ~is_censored), "censored": round(counts @ is_censored)}
    picture = Picture(name, f"survival (Kaplan-Meier, {'weighted' if key else 'unadjusted'})", tuple(series))
    return DesignSummary(
        "censoring", facts | {"last_follow_up": float(values.max())}, {"at_risk": (*at_risk,)}, (), (picture,)
    )
