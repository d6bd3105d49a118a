"""The domain of a node whose declaration leaves it open: its levels, its kind and any point mass, from its values."""

from dataclasses import replace

import numpy as np

from dcgl.arrays import Floats
from dcgl.data.column_text import Column
from dcgl.data.level_cells import most_levels
from dcgl.data.piles import piles
from dcgl.data.table import FEW_LEVELS, FEW_WHOLE_LEVELS
from dcgl.diagnostics import error, listed
from dcgl.families import FAMILIES
from dcgl.model.dates import Date
from dcgl.model.domains import BINARY, UNKNOWN, Domain, Kind, of_levels
from dcgl.model.graph import Graph, Node
from dcgl.model.printer import show_level

MIN_ROWS_PER_DATE = 4
"""How many rows a date must have on average, for dates to be levels. Set by judgement."""
MAX_DAYS_AS_LEVELS = 366
"""More days are fitted far quicker as random effects, and with less bias. Two months were fitted better as levels."""


def inferred_domain(node: Node, column: Column, counts: Floats, graph: Graph) -> Domain:
    """What the values say of a node whose declaration leaves its domain open."""
    if column.domain.levels:
        if node.family == "Ordinal" and not column.domain.ordered:
            hint = f"list them from lowest to highest: Ordinal([{listed(map(show_level, column.domain.levels))}])"
            raise error("arguments", node.span, f"the order of the levels of {node.name} is not known", hint)
        return column.domain
    missing = np.isnan(column.values)
    present = ~missing if missing.any() else slice(None)  # a mask copies, and a slice does not
    distinct, tally = _tallied(column.values[present], counts[present])
    if not len(distinct):
        return UNKNOWN
    if column.domain.date:
        children = [child for child in graph.nodes.values() if node.name in child.parents]
        is_automatic = all(graph.options.updated(child.settings).is_automatic for child in children)
        return _of_dates(distinct, tally, is_automatic)
    if node.family in ("Categorical", "Ordinal"):
        return of_levels(tuple(distinct.tolist()), nominal=node.family == "Categorical")
    if np.isin(distinct, (0, 1)).all() and FAMILIES[node.family or "Input"].support != "count":
        return BINARY
    whole = distinct[0].is_integer() and bool((distinct == np.round(distinct)).all())
    few = len(distinct) <= min(FEW_WHOLE_LEVELS if whole else FEW_LEVELS, tally.sum() / 4)
    spike = None if few and len(distinct) <= FEW_LEVELS else _spike(distinct, tally, whole)
    is_censored = node.family in (None, "Input") and not whole and np.isfinite(piles(distinct, tally)).any()
    kind: Kind = "discrete" if whole or few else "mixed" if is_censored or spike is not None else "continuous"
    return Domain(kind, tuple(distinct.tolist()) if few else (), spike=spike)


def _of_dates(distinct: Floats, tally: np.ndarray, is_automatic: bool) -> Domain:
    """Dates that repeat are levels, each with an effect of its own. Others are whole numbers, or continuous times.

    If the children's conditioners are automatic, whole numbers get random effects, which serve many days better.
    """
    whole = bool((distinct == np.round(distinct)).all())
    repeats = len(distinct) <= most_levels(tally.sum(), MIN_ROWS_PER_DATE)
    days = tuple(map(Date, distinct)) if whole or repeats else ()
    if repeats and not (whole and is_automatic and len(days) > MAX_DAYS_AS_LEVELS):
        return replace(of_levels(days, nominal=True), days=days)
    return Domain("discrete" if whole else "continuous", date=True, days=days)


def _tallied(values: Floats, counts: Floats) -> tuple[Floats, np.ndarray]:
    """The distinct values, ascending, and how many rows have each."""
    if (counts == 1).all():  # sorting the values is several times quicker than sorting their places
        ascending = np.sort(values)
        has_ties = (ascending[1:] == ascending[:-1]).any()
        return np.unique(ascending, return_counts=True) if has_ties else (ascending, counts)
    distinct, index = np.unique(values, return_inverse=True)
    return distinct, np.bincount(index, counts)


def _spike(distinct: Floats, tally: np.ndarray, whole: bool) -> float | None:
    """The place of any point mass: a value that is far more common than the next few, or among counts a common zero.

    The thresholds are set by judgement.
    """
    common = max(10, 0.05 * tally.sum())
    if tally.max() >= common and tally.max() >= 3 * np.sort(tally)[-5:][0]:
        return float(distinct[tally.argmax()])
    return 0.0 if whole and distinct[0] == 0 and tally[0] >= common else None
