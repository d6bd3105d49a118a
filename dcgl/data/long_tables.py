"""Recognises a panel or a series in a table that has no model, so that `init` can suggest the clauses."""

import re

import numpy as np

from dcgl.arrays import Indices
from dcgl.data.table import MIN_ROWS
from dcgl.data.whole import Whole
from dcgl.formats.model_text import comment, written

_TIME = re.compile(r"(?i)(.*[\W_])?(year|quarter|month|week|day|hour|date|time|period|wave|visit|t0)")
LEAST_FILLED = 0.25
"""The share of all pairs of a unit and a time that a panel's rows must fill. Set by judgement."""


def clause_hints(whole: Whole, effect: tuple[str, str] | None) -> list[str]:
    """Comments that give the clauses; and `parallel`, if the treatment of `effect` stays on once it is on."""
    table = whole.table
    times = [name for name, domain in table.domains.items() if domain.date or _TIME.fullmatch(name)]
    times = [name for name in times if table.domains[name].kind != "text" and not np.isnan(table.values[name]).any()]
    for time in (name for name in times if name not in (effect or ())):
        period = np.unique(table.values[time], return_inverse=True)[1]
        if abs(period[-1] - period[0]) == len(period) - 1 and period.max() + 1 == len(period) > MIN_ROWS:
            return [
                comment(f"The rows look like one series. For intervals that allow for it, add: time {written(time)}")
            ]
        if found := _unit_column(whole, period):
            name, unit = found
            lines = [f"The rows look like a panel. If so, add: panel {written(name)} time {written(time)}"]
            if effect and _stays_on(table.values[effect[0]], unit, period):
                arrow = " -> ".join(map(written, effect))
                lines.append(f"To compare before and after, then add `assume parallel({arrow})`, and ask for att.")
            return list(map(comment, lines))
    return []


def _unit_column(whole: Whole, period: Indices) -> tuple[str, Indices] | None:
    """The column of names or whole numbers with the fewest values, of those in which none repeats within a period."""
    table, periods, candidates = whole.table, period.max() + 1, []
    for name, stored in whole.sheet.columns.items():
        values = table.values.get(name)
        if "`" in name or (values is not None and (values != np.round(values)).any()):
            continue
        texts, unit = stored.texts(table.positions)
        is_long = MIN_ROWS <= len(texts) <= len(unit) / 1.5 and len(unit) >= LEAST_FILLED * len(texts) * periods
        if is_long and len(np.unique(unit * periods + period)) == len(unit):
            candidates.append((len(texts), name, unit))
    return min(candidates, key=lambda candidate: candidate[0])[1:] if candidates else None


def _stays_on(treatment: np.ndarray, unit: Indices, period: Indices) -> bool:
    order = np.lexsort((period, unit))
    steps = np.diff(treatment[order])[np.diff(unit[order]) == 0]
    return bool(np.isin(treatment, (0, 1)).all() and steps.min() >= 0 and steps.max() == 1)
