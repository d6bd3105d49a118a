"""What a table shows of a censored node: in which rows it is censored, and how far its follow-up goes."""

from dataclasses import replace

import numpy as np

from dcgl.arrays import Flags, Floats
from dcgl.data.cells import Cells
from dcgl.diagnostics import error
from dcgl.model.domains import Domain
from dcgl.model.graph import Graph, Node
from dcgl.model.printer import show

LAST_ROWS = 10
"""Follow-up counts as complete if none of so many rows with the greatest values is censored. A heuristic: that the very
last row has an event, which takes the Kaplan-Meier curve to 0, is often chance."""
FEW_NEGATIVE = 0.1
"""A judgement: where a greater share of the values is negative, they are amounts and not mistaken durations."""


def check_censoring(cells: Cells, graph: Graph, node: Node, values: Floats, domain: Domain, indicator: Floats) -> None:
    """A censored node is a number, and each row that has it says whether it is censored.

    Warns of negative values, and of a condition that never holds, which is more often a slip than a complete follow-up.
    """
    assert node.censored is not None
    if graph.is_dynamic:
        message = f"{node.name} cannot be censored in a model with lags or events"
        raise error("censored", node.span, message, "in a table with a row for each period, write it as an `Event`")
    if domain.kind == "text" or domain.date:
        message = f"{node.name} is censored, so it must be a number, and it is {'a date' if domain.date else 'text'}"
        hint = f"for a duration, subtract two dates: node {node.name} from END - START censored ..."
        raise cells.fault("censored", node.span, int(np.isnan(values).argmin()), None, message, hint)
    if (undecided := ~np.isnan(values) & np.isnan(indicator)).any():
        message = f"`{show(node.censored)}` reads a missing cell, so it is not known whether {node.name} is censored"
        hint = "fill in the cell, or leave such rows out with `where`"
        raise cells.fault("censored", node.censored.span, int(undecided.argmax()), None, message, hint)
    if not (indicator == 1).any():
        message = f"`{show(node.censored)}` holds in no row, so every value of {node.name} is taken as true"
        hint = "check how the column is coded, and that `where` keeps the rows with no event"
        cells.log.warn("never-censored", node.censored.span, message, hint)
    if 0 < (negative := values < 0).mean() <= FEW_NEGATIVE and not node.distribution:
        row = int(negative.argmax())
        message = f"{node.name} is negative in {negative.sum():,} of {len(values):,} rows; here it is {values[row]:g}"
        hint = "they are used as they are; if it is a duration, mend them or leave them out with `where`"
        cell = cells.sheet.cell(int(cells.rows[row]), None)
        cells.log.warn("negative-duration", node.span, message, hint, cell=cell)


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
