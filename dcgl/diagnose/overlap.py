"""Overlap (positivity): the share of rows for which a value of the cause is very unlikely given their covariates."""

from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from dcgl.data.table import Table, commonest
from dcgl.diagnose.effects import Effect, worlds_of
from dcgl.diagnose.findings import Overlap
from dcgl.diagnose.predictions import cdf_limits, showing, unit_given
from dcgl.diagnostics import in_natural_order
from dcgl.estimation.store import FactorStore
from dcgl.model import terms as t
from dcgl.model.arithmetic import decode, evaluate_on
from dcgl.model.dates import Date
from dcgl.model.domains import Domain
from dcgl.model.graph import Node, Query
from dcgl.model.printer import show
from dcgl.planner.estimand import Estimand
from dcgl.planner.plan import FactorKey

UNLIKELY, POOR_ABOVE = 0.01, 0.05
"""By judgement, overlap is poor if a value has a propensity under the first for a share of the rows over the second."""
MAX_VALUES = 6


def overlaps(
    store: FactorStore, effects: Collection[Effect], queries: Sequence[Query], estimands: Mapping[str, Estimand]
) -> list[Overlap]:
    """The overlap of each cause that the queries set; or with none, of each discrete node with parents and children.

    Bounds and instruments need no overlap of the treatment, and their estimands do not set it.
    """
    graph, table, domains = store.study.graph, store.study.table, store.study.domains
    assert table is not None
    inner = [name for name, node in graph.nodes.items() if graph.children[name] and not node.formula]
    terms = (estimands[query.name].term if query.name in estimands else query.term for query in queries)
    estimated = {assignment.node for term in terms if term for assignment in t.assignments_in(term)}
    causes = [(effect.cause, effect.given) for effect in effects if effect.given or effect.cause in estimated]
    if not effects:
        causes = [(name, None) for name in inner if domains[name].closed]
    assignments = [assignment for query in queries for assignment in _assignments(query)]
    results: dict[FactorKey, list[Overlap]] = {}
    for name, given in causes:
        node = graph.nodes[name]
        key = FactorKey(name, graph.ordered(node.parents if given is None or node.written else given))
        if key.predictors and key not in results and {name, *key.predictors} <= table.values.keys():
            rows = table.take(np.flatnonzero(showing(table, name, key.predictors)))
            if rows.size >= store.options.folds:
                asked = [value for assigned, value in assignments if assigned == name]
                results[key] = list(_overlaps(store, key, rows, _values(node, domains[name], rows, asked)))
    return [result for results_of_key in results.values() for result in results_of_key]


def _assignments(query: Query) -> Iterator[tuple[str, t.Term]]:
    """A sweep over a list gives its two ends."""
    lists = {sweep.name: sweep.values.items for sweep in query.sweeps if isinstance(sweep.values, t.Vector)}
    for (assignment,) in (term.world for term in worlds_of(query)):
        items = lists.get(assignment.value.name) if isinstance(assignment.value, t.Swept) else None
        yield from ((assignment.node, value) for value in ((items[0], items[-1]) if items else (assignment.value,)))


def _values(node: Node, domain: Domain, table: Table, asked: list[t.Term]) -> list[t.Term]:
    """Those that are asked for. Any other sweep stands for the commonest levels, or the first and last deciles."""

    def is_plain(term: t.Term) -> bool:
        parts = all(isinstance(part, t.Const | t.Var | t.Op) for part in t.walk(term))
        return parts and table.values.keys() >= set(t.names_in(term))

    plain = list(filter(is_plain, asked))
    if len(plain) < len(asked) or not asked:
        column = table.values[node.name]
        values = commonest(column, table.weights)
        if not domain.closed and len(values) > MAX_VALUES:
            values = table.quantiles(column, [0.1, 0.9])
        plain += [t.Const(level, span=node.span) for level in (map(Date, values) if domain.date else decode(values))]
    return list(dict.fromkeys(plain))[:MAX_VALUES]


def _overlaps(store: FactorStore, key: FactorKey, table: Table, values: list[t.Term]) -> Iterator[Overlap]:
    unit, weights = unit_given(store, key, table), table.weights
    domain = store.study.domains[key.target]
    finite = domain.closed or 0 < len(domain.levels) <= MAX_VALUES
    for term in values:
        low, high = cdf_limits(store, unit, evaluate_on(table.values, term), len(weights))
        unlikely = high - low < UNLIKELY if finite else (high < UNLIKELY / 2) | (low > 1 - UNLIKELY / 2)
        share = float(weights @ unlikely / weights.sum())
        chances = table.quantiles(high - low, [0.01, 0.5, 0.99]).tolist()
        percentiles = tuple(chances) if finite else None
        yield Overlap(
            key.target, tuple(in_natural_order(key.predictors)), show(term), share, percentiles, share > POOR_ABOVE
        )
