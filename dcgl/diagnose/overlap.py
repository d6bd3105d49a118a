"""For how many rows each value of a cause is one that they could well have had."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from scipy.special import ndtr

from dcgl.compiler.module import DeepCausalGraph
from dcgl.diagnose.effects import Effect
from dcgl.diagnose.findings import Overlap
from dcgl.diagnose.predictions import by_row, rows_of, showing, unit_given
from dcgl.model.arithmetic import decode
from dcgl.planner.plan import FactorKey

UNLIKELY = 0.01
POOR_ABOVE = 0.05
MAX_LEVELS = 6
"""A cause with more values is tried at its first and last deciles, or at its commonest levels."""


def overlaps(module: DeepCausalGraph, effects: Iterable[Effect]) -> list[Overlap]:
    """Of the causes that the queries set. With none, of each node that has both parents and children."""
    graph, table = module.study.graph, module.study.table
    assert table is not None
    causes = [(each.cause, each.given) for each in effects]
    causes = causes or [(name, None) for name, node in graph.nodes.items() if graph.children[name] and not node.formula]
    keys = [
        FactorKey(name, graph.ordered(graph.nodes[name].parents if given is None or graph.nodes[name].written else given))
        for name, given in causes
    ]
    shown = [key for key in dict.fromkeys(keys) if key.predictors and {key.target, *key.predictors} <= table.values.keys()]
    return [each for key in shown for each in _overlaps(module, key)]


def _overlaps(module: DeepCausalGraph, key: FactorKey) -> Iterator[Overlap]:
    table, domain = module.study.table, module.study.domains[key.target]
    assert table is not None
    table = rows_of(table, np.flatnonzero(showing(table, key.target, key.predictors)))
    if table.size < module.options.folds:
        return
    unit, weights = unit_given(module, key, table).ranked, table.counts * table.survey
    values, which = np.unique(table.values[key.target], return_inverse=True)
    finite = domain.nominal or len(values) <= MAX_LEVELS
    if finite:
        values = values[np.sort(np.argsort(-np.bincount(which, weights), kind="stable")[:MAX_LEVELS])]
    else:
        values = np.unique(np.quantile(table.values[key.target], [0.1, 0.9], weights=weights, method="inverted_cdf"))
    for value, level in zip(torch.from_numpy(values), decode(values), strict=True):
        low, high = (ndtr(by_row(each, len(weights))) for each in unit.scores(value))
        unlikely = high - low < UNLIKELY if finite else (high < UNLIKELY / 2) | (low > 1 - UNLIKELY / 2)
        share = float(weights @ unlikely / weights.sum())
        chances = np.quantile(high - low, [0.01, 0.5, 0.99], weights=weights, method="inverted_cdf").tolist()
        yield Overlap(key.target, key.predictors, level, share, tuple(chances) if finite else None, share > POOR_ABOVE)
