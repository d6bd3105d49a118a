"""Checks whether the rows hold less information than their number suggests.

They do if a treatment is determined by its parents, if the noise is serially dependent, or if effects of the unit and
the period meet a staggered adoption.
"""

from functools import partial

import numpy as np
import torch

from dcgl.arrays import Floats, Indices
from dcgl.data.roles import unit_nodes
from dcgl.data.table import Table
from dcgl.engine.debiasing.nuisances import Nuisances
from dcgl.estimation.store import FactorStore
from dcgl.model import terms as t
from dcgl.model.arithmetic import encode
from dcgl.model.censoring import censored_in
from dcgl.planner.plan import FactorKey
from dcgl.stats.serial import is_grouped, is_in_end_block, is_serially_dependent

FEW_MISPREDICTED = 0.04
"""A treatment counts as determined if it is mispredicted in fewer rows than this share of those outside its largest
arm. It is a heuristic: a sharp threshold leaves about 1%, and a logistic slope of 5 standard deviations 25%."""
LIKELIEST = 0.5 + 1e-6
"""A level is predicted if its propensity is over this. An even chance, as in a balanced trial, predicts nothing."""
SELDOM = 0.25
"""A judgement: a treatment is adopted for good if it ends no more than this share as often as it begins."""
MAX_SERIES = 2**15
"""So many consecutive rows show any dependence that matters."""


def is_determined(key: FactorKey, store: FactorStore) -> bool:
    """Whether a treatment of few levels is nearly always what its held-out propensity makes likeliest."""

    def test() -> bool:
        dataset, nuisances = store.dataset, Nuisances(store, store.dataset)
        if not dataset.values.keys() >= {key.target, *key.predictors}:  # A latent has no column to predict from.
            return False
        counts = dataset.count * dataset.showing([key.target], key.predictors)
        mispredicted = counts @ (nuisances.loglk(key).exp() < LIKELIEST).double()
        arms = dataset.values[key.target].nan_to_num().unique(return_inverse=True)[1].bincount(counts)
        return bool(mispredicted + 1 < FEW_MISPREDICTED * (arms.sum() - arms.max()))

    return bool(key.predictors) and store.once(("determined", key), test)


def serially_dependent(term: t.Term, store: FactorStore) -> list[str]:
    """The nodes that a query measures and whose noise is serially dependent, enough to matter to it.

    That of a contrast matters only as far as the treatment is too. A saved fit keeps what its data showed.
    """
    graph, table = store.study.graph, store.study.table
    measures = [part for part in t.walk(term) if isinstance(part, t.Measure)]
    if table is None or table.clusters is not None or (store.has_rows and (table.counts != 1).any()):
        return []
    assignments = set(t.assignments_in(term))
    treatments = (
        graph.ordered({part.node for part in assignments} & table.values.keys()) if len(assignments) > 1 else ()
    )
    named = {name for measure in measures for arg in measure.args for name in t.names_in(arg, (t.Assignment,))}
    dependent = []
    for name in graph.ordered(graph.sources(named & graph.nodes.keys()) & table.values.keys()):
        key = "serial", name, treatments[:1]
        found = store.has_rows and store.once(key, partial(_has_serial_noise, name, treatments[:1], store), saved=False)
        saved = store.once(key, lambda: found)  # noqa: B023
        dependent += [name] if (found if store.has_rows else saved) else []
    return dependent


def staggered(term: t.Term, store: FactorStore) -> list[str]:
    """The treatments of a query that units adopt at different times, and whose outcome has two-way fixed effects.

    Units that were treated earlier then serve as controls, which biases effects that differ (Goodman-Bacon 2021).
    """
    graph, table = store.study.graph, store.study.table
    units = unit_nodes(graph)
    read = graph.ancestors(graph.nodes.keys() & t.names_in(term, ())) if units else ()
    with_units = tuple(graph.ordered(name for name in read if units.intersection(graph.nodes[name].parents)))
    assigned = {part.node for part in t.assignments_in(term)} & graph.ancestors(with_units)

    def is_staggered(name: str) -> bool:
        if table is None or table.periods is None or name not in table.values:
            return False
        outcomes = graph.descendants([name]).intersection(with_units) - {name}
        parents = {parent for outcome in outcomes for parent in graph.nodes[outcome].parents} & table.values.keys()
        if not any(_is_function_of_period(table.values[parent], table.periods) for parent in parents):
            return False
        domain = store.study.domains[name]
        untreated = domain.levels if domain.nominal or len(domain.levels) == 2 else (0.0,)
        return any(_is_adopted_in_turn(table, name, encode(level)) for level in untreated)

    return [
        name
        for name in graph.ordered(assigned)
        if store.once(("staggered", name, with_units), partial(is_staggered, name))
    ]


def _is_function_of_period(values: Floats, periods: Indices) -> bool:
    """Whether a column changes, and only from one period to another."""
    is_known = ~np.isnan(values)
    of_period = np.zeros(periods.max() + 1)
    of_period[periods[is_known]] = values[is_known]
    return bool((values == of_period[periods])[is_known].all() and len(np.unique(values[is_known])) > 1)


def _is_adopted_in_turn(table: Table, name: str, untreated: float) -> bool:
    """Whether units leave the `untreated` value in different periods, and seldom come back to it."""
    assert table.panel is not None and table.periods is not None
    rows = np.lexsort((table.periods, table.panel))
    rows = rows[~np.isnan(table.values[name][rows])]
    is_treated = table.values[name][rows] != untreated
    is_first = np.diff(table.panel[rows], prepend=np.nan) != 0
    was_treated = np.roll(is_treated, 1) & ~is_first
    begins, ends = is_treated & ~was_treated, was_treated & ~is_treated
    switches = (begins & ~is_first).sum()
    return bool(switches and ends.sum() <= SELDOM * switches and len(np.unique(table.periods[rows][begins])) > 1)


def _has_serial_noise(name: str, treatments: tuple[str, ...], store: FactorStore) -> bool:
    """Tests the node's held-out residuals, in the order of the table's rows, for autocorrelation."""
    table, dataset = store.study.table, store.dataset
    assert table is not None
    # Rows that are grouped by how their follow-up ended are in the order of their outcome, and not of time.
    if not store.study.graph.nodes[name].is_learned or is_grouped(censored_in(table.values, [name])):
        return False
    needed = (name, *treatments, *dataset.weighted)
    is_whole = ~np.isnan([table.values[node] for node in needed]).any(0)
    rows = np.flatnonzero(is_whole)
    rows = rows[~is_in_end_block(table.values[name][rows])][:MAX_SERIES]
    if not len(rows):
        return False
    first = torch.searchsorted(
        dataset.distinct_of_record.contiguous(), dataset.distinct_of_row[torch.as_tensor(rows, device=store.device)]
    )
    values = table.values[name][rows]
    residuals = values if not store.study.domains[name].nominal else 1.0 * (values == np.median(values))
    key = store.own_keys.get(name)
    if key and not store.study.graph.nodes[name].written and dataset.values.keys() >= set(key.predictors):
        residuals = Nuisances(store, dataset, means=[key]).ranks(key, first).cpu().numpy()
    contrast = np.ones(len(rows))
    for treatment in treatments:
        arms = np.unique(table.values[treatment][rows], return_inverse=True)[1]
        contrast = arms - arms.mean()
    others = [np.nan_to_num(column[rows]) for node, column in table.values.items() if node != name]
    return is_serially_dependent(residuals, values, contrast, others)
