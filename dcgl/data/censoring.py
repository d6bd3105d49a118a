"""What a table shows of a censored node: in which rows it is censored, and how far its follow-up goes."""

from dataclasses import replace

import numpy as np

from dcgl.arrays import Flags, Floats
from dcgl.data.cells import Cells
from dcgl.data.table import columns_of
from dcgl.diagnostics import Log
from dcgl.model import terms as t
from dcgl.model.censoring import indicator_of
from dcgl.model.domains import Domain
from dcgl.model.graph import Graph, Node
from dcgl.model.printer import show

LAST_ROWS = 10
"""Follow-up counts as complete if none of so many rows with the greatest values is censored. A heuristic: that the very
last row has an event, which takes the Kaplan-Meier curve to 0, is often chance."""
FEW_NEGATIVE = 0.1
"""A judgement: where a greater share of the values is negative, they are amounts and not mistaken durations."""
STATUS_ROWS = 20
"""A judgement: so many censored rows and so many others do not differ in a node by chance."""


def check_censoring(cells: Cells, node: Node, values: Floats, domain: Domain, indicator: Floats) -> None:
    """A censored node is a number, and each row that has it says whether it is censored.

    A duration is not negative. Warns of a condition that never holds, which is often a slip.
    """
    assert node.censored is not None
    if domain.kind == "text" or domain.date:
        message = f"{node.name} is censored, so it must be a number, and it is {'a date' if domain.date else 'text'}"
        hint = f"for a duration, subtract two dates: node {node.name} from END - START censored ..."
        raise cells.fault("censored", node.span, int(np.isnan(values).argmin()), None, message, hint)
    if (undecided := ~np.isnan(values) & np.isnan(indicator)).any():
        message = f"`{show(node.censored)}` reads a missing cell, so it is not known whether {node.name} is censored"
        hint = "fill in the cell, or leave such rows out with `where`"
        raise cells.fault("censored", node.censored.span, int(undecided.argmax()), None, message, hint)
    if (indicator == 1).any() and np.isnan(values[indicator == 1]).all():
        message = f"{node.name} is empty in every censored row, so it is not known how long those were followed"
        hint = "give each such row the value at which it was last seen, such as the time to the end of the study"
        raise cells.fault("censored", node.span, int((indicator == 1).argmax()), None, message, hint)
    if not (indicator == 1).any():
        message = f"`{show(node.censored)}` holds in no row, so every value of {node.name} is taken as true"
        hint = "check how the column is coded, and that `where` keeps the rows with no event"
        cells.log.warn("never-censored", node.censored.span, message, hint)
    is_top_coded = not set(columns_of(node)).isdisjoint(t.names_in(node.censored))
    if 0 < (negative := values < 0).mean() <= FEW_NEGATIVE and not (node.distribution or is_top_coded):
        row = int(negative.argmax())
        message = f"{node.name} is negative in {negative.sum():,} of {len(values):,} rows; here it is {values[row]:g}"
        hint = "if it is a duration, mend them or leave them out with `where`; if they are meant, add `~ Empirical`"
        raise cells.fault("negative-duration", node.span, row, None, message, hint)


def check_statuses(graph: Graph, values: dict[str, Floats], domains: dict[str, Domain], log: Log) -> None:
    """Warns of a node whose levels tell which rows are censored, unless it is downstream of the censored one.

    Its cells would be taken as true, although "alive" only says that no event was seen.
    """
    for censored in (name for name in graph.nodes if indicator_of(name) in values):
        indicator, downstream = values[indicator_of(censored)], graph.descendants([censored])
        for name in (name for name, domain in domains.items() if domain.levels and name not in downstream):
            lost, seen = (values[name][(indicator == side) & ~np.isnan(values[name])] for side in (1, 0))
            if min(len(lost), len(seen)) >= STATUS_ROWS and not np.isin(lost, seen).any():
                message = f"{name} tells which rows of {censored} are censored, and is taken as known in them all"
                hint = f"if it is how {censored} ends, make it a child: node {name} <- {censored}, ..."
                log.warn("censoring-status", graph.nodes[name].span, message, hint)


def with_follow_up(domain: Domain, values: Floats, is_censored: Flags, counts: Floats) -> Domain:
    """A censored node's domain, from that of its recorded values. True values may differ, so it has no levels."""
    rows = np.flatnonzero(~np.isnan(values))
    if not len(rows):
        return domain
    rows = rows[np.lexsort((is_censored[rows], values[rows]))[::-1]]
    last_rows = rows[counts[rows].cumsum() - counts[rows] < LAST_ROWS]
    is_whole = (values[rows] == values[rows].round()).all()
    kind = "mixed" if domain.kind == "discrete" and not is_whole else domain.kind
    follow_up = float(values[rows[0]]) if is_censored[last_rows].any() else None
    return replace(
        domain, kind=kind, levels=(), closed=False, follow_up=follow_up, recorded=tuple(map(float, domain.levels))
    )
