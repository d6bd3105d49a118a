"""Recognises a panel, a series, censoring or a threshold in a table, so that `init` can suggest what to write."""

import re

import numpy as np

from dcgl.arrays import Indices
from dcgl.data.table import MIN_ROWS, Table
from dcgl.data.whole import Whole
from dcgl.formats.model_text import comment, written
from dcgl.model.dates import Date
from dcgl.model.printer import roundest, show_level

_TIME = re.compile(r"(?i)(.*[\W_])?(year|quarter|month|week|day|hour|date|time|period|wave|visit|t0)")
LEAST_FILLED = 0.25
"""The share of all pairs of a unit and a time that a panel's rows must fill. Set by judgement."""
MIN_VALUES = 10
"""On each side of a threshold. A judgement: with fewer, a column may split the arms by chance, or only rename them."""
DURATIONS = re.compile("time|duration|tenure|surv|follow|days|weeks?$|months|years$", re.IGNORECASE)
EVENTS = re.compile("event|status|die|death|dead|fail|censor|observed|recur|relapse|churn|arrest", re.IGNORECASE)
"""What is usual in the name of a time to an event, and in that of the column which says whether it was seen."""


def time_hints(whole: Whole, effect: tuple[str, str] | None) -> list[str]:
    """Comments that give the `panel` and `time` clauses; and `parallel`, if the treatment of `effect` never ends."""
    table = whole.table
    times = [name for name, domain in table.domains.items() if domain.date or _TIME.fullmatch(name)]
    times = [name for name in times if table.domains[name].kind != "text" and not np.isnan(table.values[name]).any()]
    for time in (name for name in times if name not in (effect or ())):
        period = np.unique(table.values[time], return_inverse=True)[1]
        if abs(period[-1] - period[0]) == len(period) - 1 and period.max() + 1 == len(period) > MIN_ROWS:
            return [
                comment(f"The rows look like one series. For intervals that allow for it, add: time {written(time)}")
            ]
        if unit_column := _unit_column(whole, period):
            name, unit = unit_column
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


def threshold_hints(table: Table, treatment: str, outcome: str) -> list[str]:
    """Comments that say how to ask for the effect, if the treatment's two levels lie on two sides of some column."""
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
            cutoff = roundest(float(below[-1]), float(above[0]))
            score, at = written(name), show_level(Date(cutoff) if domain.date else cutoff)
            lines = [
                f"{treatment} changes where {name} reaches about {at}, so no like rows show both of its values.",
                "If a rule with a threshold decides it, put `above` in its place, and ask at the threshold:",
                f"  node above = {score} >= {at}",
                f"  assume continuous({score})",
                f"  query jump = cate(above, {written(outcome)}, {score} = {at})",
            ]
            return list(map(comment, lines))
    return []


def censoring_hints(table: Table, outcome: str | None) -> list[str]:
    """A comment, if by their names and values two columns look like a duration and whether its event was seen."""
    names = [name for name, domain in table.domains.items() if domain.kind != "text" and not domain.date]
    flags = [name for name in names if table.domains[name].levels in ((0, 1), (1, 2)) and EVENTS.search(name)]
    durations = [
        name
        for name in names
        if DURATIONS.search(name) and len(table.domains[name].levels) != 2 and np.nanmin(table.values[name]) >= 0
    ]
    if not (flags and durations):
        return []
    flag, duration = (outcome if outcome in columns else columns[0] for columns in (flags, durations))
    level = table.domains[flag].levels["censor" in flag.casefold()]
    return [
        comment(f"If {duration} ends early in rows that had no event, leave out {flag} and write:"),
        comment(f"  node {written(duration)} censored {written(flag)} = {show_level(level)} <- ..."),
    ]
