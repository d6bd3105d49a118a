"""Effects that must be 0: of a placebo treatment, and on negative control outcomes (Lipsitch et al. 2010)."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dcgl.data.study import Study
from dcgl.data.table import Table
from dcgl.diagnose.effects import Effect
from dcgl.diagnose.findings import Placebo
from dcgl.diagnose.partial_slope import slope_of
from dcgl.diagnose.predictions import by_row, unit_given
from dcgl.diagnostics import Log
from dcgl.engine.answering import answer
from dcgl.estimation.dataset import distinct_rows
from dcgl.estimation.store import FactorStore
from dcgl.identify.adjustment import BackDoors
from dcgl.identify.projection import admg_of
from dcgl.model import terms as t
from dcgl.model.censoring import censored_above
from dcgl.model.graph import Graph, Node, Query
from dcgl.nn.seeds import generator, normal
from dcgl.planner.plan import FactorKey
from dcgl.planner.planner import Planner
from dcgl.planner.resolver import resolve
from dcgl.planner.results import Interval
from dcgl.stats.conditional import MAX_ROWS

MAX_OUTCOMES = 3


def placebos(store: FactorStore, effects: Sequence[Effect], level: float, log: Log) -> list[Placebo]:
    """The placebo tests of these effects. With Bonferroni's correction, all the intervals hold at `level` at once."""
    study, results = store.study, list[Placebo]()
    controls = dict.fromkeys(control for effect in effects for control in _control_outcomes(effect, study))
    level = 1 - (1 - level) / max(1, len(effects) + len(controls))
    for effect in effects:
        with log.catching():
            # A bias shows again in a second draw, and bad luck hardly does.
            first = _placebo_effect(effect, store, level, 0)
            results += filter(None, [_placebo_effect(effect, store, level, 1) if first and first.failed else first])
    for control in controls:
        names = [control.cause, control.outcome_label, *(control.given or ())]
        if slope := slope_of(*control.tests(study).complete_cases(names)):
            results.append(_placebo("outcome", control, slope.value, slope.interval(level)))
    return results


def _placebo(kind: str, effect: Effect, value: float, interval: Interval) -> Placebo:
    return Placebo(kind, effect.cause_label, effect.outcome_label, value, interval, not interval[0] <= 0 <= interval[1])


def _control_outcomes(effect: Effect, study: Study) -> list[Effect]:
    """Negative controls: nodes that the same covariates separate from the cause, those nearest to the outcome first."""
    assert study.table is not None
    graph, given = study.graph, frozenset(effect.given or ())
    doors = BackDoors(admg_of(study), frozenset([effect.cause]))
    near = graph.ancestors(t.names_in(effect.outcome))
    names = [
        name
        for name in reversed(doors.admg.parents)
        if name in study.table.values and not (name in doors.downstream | given or study.domains[name].nominal)
        if not censored_above(graph, [name])
        if not graph.ancestors([name]).intersection(study.table.set_in) and doors.adjustment_set({name}, given) == ()
    ]
    names.sort(key=lambda name: name not in near)
    return [replace(effect, outcome=t.Var(name, span=effect.outcome.span)) for name in names[:MAX_OUTCOMES]]


def _placebo_effect(effect: Effect, store: FactorStore, level: float, turn: int) -> Placebo | None:
    """The effect of a placebo: the cause drawn afresh from its propensity model, so that it is as confounded as the
    real one and does nothing. The effect is estimated as any other is."""
    cause, outcome = effect.cause, effect.outcome_label
    study = _reduced(effect, store.study)
    assert study.table is not None
    table, key = study.table, FactorKey(cause, effect.given or ())
    causes = replace(study.graph, nodes={name: node for name, node in study.graph.nodes.items() if name != outcome})
    unit = unit_given(FactorStore(Planner(replace(study, graph=causes)), causes.options, store.progress), key, table)
    rng = generator(store.options.seed, "placebo", turn)
    noise = normal([len(table.counts)], rng, like=store.dataset.weight)
    drawn = by_row(unit.ranked.sample(noise), len(noise))
    if not np.ptp(drawn):
        return None
    study = replace(study, table=replace(table, values=table.values | {cause: drawn}))

    coded = replace(
        effect, levels=(1.0, 0.0) if effect.levels else (), outcome=t.Var(outcome, span=effect.outcome.span)
    )
    term = coded.contrast(study)
    query = Query("placebo", term.span, term, settings={"level": level})
    planner = Planner(study)
    estimand = resolve(query, planner, Log())
    if estimand.term is None:
        return None
    estimate = answer(query, estimand, FactorStore(planner, causes.options, store.progress))
    return _placebo("treatment", effect, estimate.value, estimate.interval) if estimate.interval else None


def _reduced(effect: Effect, whole: Study) -> Study:
    """The covariates as inputs, the cause and the outcome, which keeps its options and a family that it names."""
    (study, rows), given, span = effect.shown_by(whole), effect.given or (), effect.outcome.span
    assert study.table is not None
    cause, outcome, graph = effect.cause, effect.outcome_label, study.graph
    declared = graph.nodes.get(outcome, Node(outcome, span))
    nodes = {name: Node(name, span) for name in given} | {
        cause: Node(cause, span, given),
        outcome: Node(
            outcome,
            span,
            (*given, cause),
            None if declared.written else declared.distribution,
            settings=declared.settings,
        ),
    }
    table = replace(study.table, values={name: study.table.values[name] for name in nodes}, set_in={})
    table = table.take(np.flatnonzero(rows & ~np.isnan([*table.values.values()]).any(axis=0)))
    reduced = Graph(graph.source, nodes, (), {}, None, graph.options)
    return Study(reduced, {name: study.domains[name] for name in nodes}, _one_by_one(table))


def _one_by_one(table: Table) -> Table:
    """Each repetition of a row gets a draw of its own. The rows are sorted, and thinned evenly if they are many."""
    order = np.argsort(distinct_rows(list(table.values.values()))[1], kind="stable")
    places = np.linspace(0.5, table.size - 0.5, min(table.size, MAX_ROWS))
    return table.take(order[np.searchsorted(table.counts[order].cumsum(), places)], np.ones(len(places)))
