"""What `parallel` and `synthetic` show beside an answer: the cohorts, the test of the assumption, and the pictures."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from dcgl.arrays import Floats, Indices
from dcgl.engine.debiasing.debiased import Debiased
from dcgl.engine.designs.treated_rows import TreatedRows
from dcgl.engine.intervals import t_critical
from dcgl.estimation.panel.pre_trends import pre_trend_p_value
from dcgl.estimation.panel.synthetic import Cohort, SyntheticFit
from dcgl.estimation.panel.two_way import TwoWayFit
from dcgl.identify.verdict import REJECTION_LEVEL
from dcgl.model import terms as t
from dcgl.model.arithmetic import decode
from dcgl.planner.designs.summary import Curve, DesignSummary, DesignTest, Fact, Picture
from dcgl.planner.designs.treated_means import ImputedMean
from dcgl.planner.designs.treatment import arms
from dcgl.planner.term_builder import TermBuilder, at_nodes
from dcgl.stats.multiplicity import sidak

# How much is shown, by judgement.
LEADS, LAGS = 5, 30
MAX_COHORT_PICTURES = 4
LEAST_WEIGHT = 0.005
MAX_ROWS_PICTURED = 200_000
"""An event study takes a fit for each lead, so in a longer table it must be asked for."""


def summary_of(design: ImputedMean, rows: TreatedRows, mean: Callable[[ImputedMean], Debiased]) -> DesignSummary:
    """`mean` estimates a term of the design at one point."""
    assert rows.imputer is not None
    adoption, fit = rows.panel.adoption, rows.imputer(0)
    is_treated = np.isfinite(adoption.start) & ~adoption.is_always_treated
    starts, sizes = np.unique(adoption.start[is_treated], return_counts=True)
    facts: dict[str, Fact] = {
        "treated_units": int(is_treated.sum()),
        "never_treated_units": int((np.isinf(adoption.start) & ~adoption.is_unknown).sum()),
        "cohorts": len(starts),
        "periods": len(adoption.periods),
    }
    if adoption.is_always_treated.any():
        facts["always_treated_units"] = int(adoption.is_always_treated.sum())
    if isinstance(fit, SyntheticFit):
        return _synthetic(design, rows, fit, facts)
    assert isinstance(fit, TwoWayFit)
    times = decode(_times(rows)[np.searchsorted(adoption.periods, starts)], _are_dates(rows))
    cohorts: tuple[dict[str, Fact], ...] = tuple(
        {"first_treated": _label(time), "units": int(size)} for time, size in zip(times, sizes, strict=True)
    )
    facts["pre_trend_p_value"] = p_value = pre_trend_p_value(fit)
    tests = _tests("parallel trends before treatment", p_value)
    pictures = _event_study(design, rows, mean) if len(adoption.unit) <= MAX_ROWS_PICTURED else ()
    return DesignSummary(design.method, facts, {"cohorts": cohorts}, tests, pictures)


def _tests(name: str, p_value: float | None) -> tuple[DesignTest, ...]:
    return () if p_value is None else (DesignTest(name, p_value, p_value < REJECTION_LEVEL),)


def _event_study(
    design: ImputedMean, rows: TreatedRows, mean: Callable[[ImputedMean], Debiased]
) -> tuple[Picture, ...]:
    build, (treatment,) = TermBuilder(rows.study, design.span), t.names_in(design.treated)
    outcome, since = build.var(design.outcome), rows.panel.adoption.since
    domain = rows.study.domains[design.outcome]
    untreated, _ = arms(design.treated, build)
    if domain.nominal:
        outcome = build.op("eq", outcome, domain.levels[1])
    target = build.op("sub", outcome, at_nodes(build.setting(outcome, treatment, untreated)))
    points = []
    for lag in range(max(-LEADS, int(np.nanmin(since)) + 1), min(LAGS, int(np.nanmax(since))) + 1):
        event = build.op("eq", t.Op("since", (build.var(treatment),), span=build.span), lag)
        estimate = mean(replace(design, target=target, evidence=(event,)))
        critical = t_critical(rows.study.graph.options.level, len(estimate.moves), rows.dataset.units)
        value, half = float(estimate.value), critical * float(estimate.moves.std())
        points += [(float(lag), value, value - half, value + half)] if np.isfinite(value) else []
    series = []
    for label, part in ("placebo", [p for p in points if p[0] < 0]), ("effect", [p for p in points if p[0] >= 0]):
        if part:
            lags, values, low, high = zip(*part, strict=True)
            series.append(Curve(label, lags, values, "points", low, high))
    x_label, y_label = f"periods since {treatment} began", f"effect on {design.outcome}"
    return (Picture(x_label, y_label, tuple(series), (-0.5,), shows_zero=True),) if series else ()


def _synthetic(design: ImputedMean, rows: TreatedRows, fit: SyntheticFit, facts: dict[str, Fact]) -> DesignSummary:
    """The weights are those of each whole cohort. A query about some of its units fits a mix to those."""
    panel, table = rows.panel, rows.study.table
    assert table is not None and table.panel is not None
    treated = np.flatnonzero(panel.adoption.elapsed >= 0)
    cohorts = sorted(fit.cohorts(treated[fit.covers(treated)]), key=lambda cohort: -len(cohort.units))
    first_rows = panel.adoption.order[np.searchsorted(panel.adoption.unit, fit.donor_units)]
    names, times = decode(table.panel[first_rows]), _times(rows)
    weights: list[dict[str, Fact]] = []
    for cohort in cohorts:
        start = _label(decode(times[[cohort.first + cohort.donors.before]], _are_dates(rows))[0])
        for donor in np.argsort(-cohort.weights)[: (cohort.weights >= LEAST_WEIGHT).sum()]:
            weights.append({"first_treated": start, "donor": names[donor], "weight": float(cohort.weights[donor])})
    p_values = [cohort.misfit_p_value(len(cohorts)) for cohort in cohorts]
    p_value = sidak(p_values) if cohorts else None
    tests = _tests("a mix follows the treated before treatment", p_value)
    facts |= {"donors": len(fit.donor_units), "misfit_p_value": p_value}
    pictures = tuple(_paths(design, rows, cohort, times) for cohort in cohorts[:MAX_COHORT_PICTURES])
    return DesignSummary(design.method, facts, {"donor_weights": tuple(weights)}, tests, pictures)


def _paths(design: ImputedMean, rows: TreatedRows, cohort: Cohort, times: Floats) -> Picture:
    """The cohort's mean outcome and its synthetic control, over the rows that it has."""
    panel, (low, high), synthetic = rows.panel, rows.levels, cohort.synthetic
    in_cohort = np.isin(panel.adoption.unit, cohort.units) & ~np.isnan(panel.outcome)
    cohort_rows: Indices = np.flatnonzero(
        in_cohort & (panel.column >= cohort.first) & (panel.column < cohort.first + synthetic.shape[1])
    )
    columns, column = np.unique(panel.column[cohort_rows], return_inverse=True)
    imputed = synthetic[
        np.searchsorted(cohort.units, panel.adoption.unit[cohort_rows]), panel.column[cohort_rows] - cohort.first
    ]
    low, high = (0.0, 1.0) if rows.study.domains[design.outcome].nominal else (low, high)
    series = []
    for label, values in ("treated", panel.outcome[cohort_rows]), ("synthetic", imputed):
        means = np.bincount(column, panel.weight[cohort_rows] * values) / np.bincount(column, panel.weight[cohort_rows])
        series.append(Curve(label, tuple(times[columns].tolist()), tuple((low + (high - low) * means).tolist())))
    start = float(times[cohort.first + cohort.donors.before])
    assert rows.study.graph.data and rows.study.graph.data.time
    return Picture(rows.study.graph.data.time.name, design.outcome, tuple(series), (start,), _are_dates(rows))


def _times(rows: TreatedRows) -> Floats:
    """The time of each period that occurs."""
    assert rows.study.table is not None and rows.study.table.times is not None
    times = np.zeros(len(rows.panel.adoption.periods))
    times[rows.panel.column] = rows.study.table.times[rows.panel.adoption.order]
    return times


def _are_dates(rows: TreatedRows) -> bool:
    return bool(rows.study.table and rows.study.table.times_are_dates)


def _label(time: t.Level) -> str:
    """As text, so that a year is not printed with a comma."""
    return time if isinstance(time, str) else f"{time:.12g}"
