"""Recognises a panel, a series, censoring or a threshold in a table, so that `init` can suggest what to write."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dcgl.arrays import Flags, Floats, Indices
from dcgl.data.table import MIN_ROWS, Table
from dcgl.data.whole import WholeTable
from dcgl.formats.diagram import fresh
from dcgl.formats.model_text import comment, listing, written
from dcgl.model.dates import Date
from dcgl.model.domains import Domain
from dcgl.model.printer import roundest, show_level
from dcgl.model.terms import Level
from dcgl.syntax.formatter import format_text

_TIME = re.compile(r"(?i)(.*[\W_])?(year|quarter|month|week|day|hour|date|time|period|wave|visit|t0)")
LEAST_FILLED = 0.25
"""The share of all pairs of a unit and a time that a panel's rows must fill. Set by judgement."""
MAX_LISTED = 3
"""More columns than this become a group in a suggestion, and only so many of them get a line."""
MIN_VALUES = 10
"""How many distinct values a score must have on each side of a threshold. A judgement: with fewer, a column may split
the arms by chance, or only rename them."""
DURATIONS = re.compile("time|duration|tenure|surv|follow|days|weeks?$|months|years$", re.IGNORECASE)
EVENTS = re.compile("event|status|die|death|dead|fail|censor|observed|recur|relapse|churn|arrest", re.IGNORECASE)
"""What is usual in the name of a time to an event, and in that of the column which says whether it was seen."""
NO_EVENT = ("alive", "living", "censored")


@dataclass(frozen=True)
class LongTable:
    """A table that looks like a panel."""

    table: Table
    panel: str
    time: str
    order: Indices
    """The rows by unit and time."""
    continues: Flags
    """[rows - 1]: whether each row in that order is followed by another of its unit."""

    @classmethod
    def of(cls, whole: WholeTable, effect: tuple[str, str] | None) -> "LongTable | None":
        for time, period in _times(whole.table, effect):
            if unit_column := _unit_column(whole, period):
                order = np.lexsort((period, unit_column[1]))
                return cls(whole.table, unit_column[0], time, order, np.diff(unit_column[1][order]) == 0)
        return None

    def hints(self, effect: tuple[str, str] | None) -> list[str]:
        """Comments that give the clauses; and `parallel` if the treatment never ends, or else lags and events."""
        lines = [f"The rows look like a panel. If so, add: panel {written(self.panel)} time {written(self.time)}"]
        if effect and self._stays_on(effect[0]) and not self._events:
            arrow = " -> ".join(map(written, effect))
            lines.append(f"To compare before and after, then add `assume parallel({arrow})`, and ask for att.")
        elif effect:
            lines.append("If the treatment responds to what it affects, then use these nodes and this query instead:")
            return [*map(comment, lines), *(f"# {line}" for line in "\n".join(self._feedback(*effect)).splitlines())]
        else:
            lines += [
                f"{name} ends a unit's rows, so then write: node {written(name)} ~ Event" for name in self._events
            ]
            for name in map(written, self._changing[:1]):
                lines.append(f"An earlier period can then be a parent, as in: node {name} <- lag({name})")
        return list(map(comment, lines))

    def _feedback(self, treatment: str, outcome: str) -> Iterator[str]:
        """A model in which, within a period, the covariates come in their order, and then the treatment."""

        def node(name: str, parents: list[str]) -> str:
            return f"node {written(name)}{' ~ Event' * (name in self._events)} <- {', '.join(parents)}"

        def grouped(title: str, names: list[str]) -> tuple[list[str], list[str]]:
            """What stands for these names, and the statement of their group if they need one."""
            if len(names) <= MAX_LISTED:
                return list(map(written, names)), []
            group = fresh(title, self.table.values)
            return [group], [format_text(listing(f"group {group} =", names)).rstrip()]

        named = (self.panel, self.time, treatment, outcome, *self._events)
        covariates = [name for name in self._changing if name not in named]
        fixed, fixed_lines = grouped("fixed", [name for name in self.table.values if name not in (*named, *covariates)])
        changing, changing_lines = grouped("changing", covariates)
        yield from (*fixed_lines, *changing_lines)
        earlier = [*fixed, written(self.time)]
        lagged = [written(name) for name in (treatment, outcome) if name in self._changing]
        lags = [f"lag({name})" for name in (*changing, *lagged)]
        for place, name in enumerate(covariates[:MAX_LISTED]):
            yield node(name, [*earlier, *map(written, covariates[:place]), *lags])
        if changing_lines:
            yield f"... and so on for the rest of {changing[0]}, each with those before it as parents"
        earlier += changing
        for name in (treatment, *(event for event in self._events if event != outcome), outcome):
            yield node(name, [*earlier, *lags] if name != treatment or name in self._changing else earlier)
            earlier.append(written(name))
        last = float(self.table.values[self.time].max())
        at = show_level(Date(last) if self.table.domains[self.time].date else last)
        yield f"query effect = ate({written(treatment)}, {written(outcome)}@{at})"

    @cached_property
    def _events(self) -> list[str]:
        """The 0/1 columns that are 1 only in a unit's last row, where that is sometimes before the last time."""
        times, is_last = self.table.values[self.time][self.order], np.r_[~self.continues, True]
        flags = (name for name, domain in self.table.domains.items() if domain.levels == (0, 1))
        happens = {name: self.table.values[name][self.order] == 1 for name in flags}
        return [name for name, rows in happens.items() if is_last[rows].all() and times[rows].min() < times.max()]

    @cached_property
    def _changing(self) -> list[str]:
        """The columns that change within a unit, but for the time and the events."""
        names = (name for name in self.table.values if name != self.time and name not in self._events)
        return [name for name in names if np.nan_to_num(self._steps(name)).any()]

    def _steps(self, name: str) -> Floats:
        return np.diff(self.table.values[name][self.order])[self.continues]

    def _stays_on(self, name: str) -> bool:
        """Whether it has two levels, and units move between them in one direction only."""
        steps = np.nan_to_num(self._steps(name))
        return len(self.table.domains[name].levels) == 2 and len(np.unique(steps[steps != 0])) == 1


def series_hints(table: Table, effect: tuple[str, str] | None) -> list[str]:
    """A comment that gives the `time` clause, if some column puts the rows in order, one to a time."""
    for time, period in _times(table, effect):
        if abs(period[-1] - period[0]) == len(period) - 1 and period.max() + 1 == len(period) > MIN_ROWS:
            return [
                comment(f"The rows look like one series. For intervals that allow for it, add: time {written(time)}")
            ]
    return []


def _times(table: Table, effect: tuple[str, str] | None) -> Iterator[tuple[str, Indices]]:
    """Each column that may be the time, with the rank of each row in it."""
    for name, domain in table.domains.items():
        is_time = (domain.date or _TIME.fullmatch(name)) and domain.kind != "text" and name not in (effect or ())
        if is_time and not np.isnan(table.values[name]).any():
            yield name, np.unique(table.values[name], return_inverse=True)[1]


def _unit_column(whole: WholeTable, period: Indices) -> tuple[str, Indices] | None:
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
    levels = {name: _censored_level(name, domain) for name, domain in table.domains.items()}
    statuses = {name: level for name, level in levels.items() if level is not None}
    numbers = (name for name, domain in table.domains.items() if domain.kind != "text" and not domain.date)
    durations = [
        name
        for name in numbers
        if DURATIONS.search(name) and len(table.domains[name].levels) != 2 and np.nanmin(table.values[name]) >= 0
    ]
    if not (statuses and durations):
        return []
    status, duration = (outcome if outcome in columns else columns[0] for columns in ([*statuses], durations))
    return [
        comment(f"If {duration} ends early in rows that had no event, leave out {status} and write:"),
        comment(f"  node {written(duration)} censored {written(status)} = {show_level(statuses[status])} <- ..."),
    ]


def _censored_level(name: str, domain: Domain) -> Level | None:
    """The level that stands for no event, if the column looks like a status."""
    if domain.levels in ((0, 1), (1, 2)) and EVENTS.search(name):
        return domain.levels["censor" in name.casefold()]
    return next((level for level in domain.levels if str(level).casefold() in NO_EVENT), None)
