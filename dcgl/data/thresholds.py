"""Finds a threshold that decides a treatment, so that a first model can state the design."""

import numpy as np

from dcgl.data.table import Table
from dcgl.formats.model_text import written
from dcgl.model.dates import Date
from dcgl.model.printer import show_level

MIN_VALUES = 10
"""On each side. A judgement: with fewer, the column may split the arms by chance, or be the arms under other names."""


def threshold_advice(table: Table, treatment: str, outcome: str) -> list[str]:
    """Lines that say how to ask for the effect, if the treatment's two levels lie on two sides of some column."""
    arms, levels = table.values[treatment], table.domains[treatment].levels
    if len(levels) != 2:
        return []
    for name, values in table.values.items():
        domain, is_known = table.domains[name], ~np.isnan(values + arms)
        if name in (treatment, outcome) or domain.nominal or not is_known.any():
            continue
        is_first = arms[is_known] == arms[is_known][values[is_known].argmin()]
        below, above = np.unique(values[is_known][is_first]), np.unique(values[is_known][~is_first])
        if min(len(below), len(above)) >= MIN_VALUES and below[-1] < above[0]:
            cutoff = _roundest(float(below[-1]), float(above[0]))
            score, at = written(name), show_level(Date(cutoff) if domain.date else cutoff)
            return [
                f"{treatment} changes where {name} reaches about {at}, so no like rows show both of its values.",
                "If a rule with a threshold decides it, put `above` in its place, and ask at the threshold:",
                f"  node above = {score} >= {at}",
                f"  assume continuous({score})",
                f"  query jump = cate(above, {written(outcome)}, {score} = {at})",
            ]
    return []


def _roundest(low: float, high: float) -> float:
    """The number with the fewest digits that is over `low` and at most `high`."""
    steps = (10.0**power for power in range(15, -16, -1))
    return next(
        (cutoff + 0.0 for step in steps if low < (cutoff := float(f"{high // step * step:.15g}")) <= high), high
    )
