"""The periods in which a censored node is followed. Staying under observation is one assignment in each."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

from dcgl.arrays import Flags, Floats, np
from dcgl.data.study import Study
from dcgl.model.arithmetic import encode
from dcgl.model.censoring import censored_in, past
from dcgl.stats.survival import KaplanMeier

EVENT_GROUPS = 14
"""Into how many periods the events are cut. The Kaplan-Meier curve falls by about as much in each."""
STAYING = tuple(0.6**step for step in range(1, 10))
"""A period also ends where the share of rows that are not yet censored falls under one of these. Both numbers are
judgements. Longer periods add variance, since a row that is censored within one says nothing of it. They add bias only
as far as the weights are wrong."""
STEEP, LEAST_LOST, MAX_LEVELS = 0.36, 10, 32
"""A period is split where the rows at one level of a parent have less chance than `STEEP` to be followed through it,
and `LEAST_LOST` are lost in it. Otherwise none might be left to show who outlasts it. These are judgements."""
MAX_HEAPS = 6
"""Periods end at so many of the commonest times of censoring, at which the follow-up of some group may end."""


@dataclass(frozen=True)
class Periods:
    ends: tuple[float, ...]
    """Ascending. Each period holds its end, and the last ends at the greatest value that is recorded."""
    values: tuple[float, ...]
    """The value that stands for each period: the median of its events. One more stands for all past the last."""


@lru_cache(maxsize=1)
def periods_of(study: Study, name: str) -> Periods:
    table = study.table
    assert table is not None
    present = ~np.isnan(table.values[name])
    values, is_censored = table.values[name][present], censored_in(table.values, [name])[present]
    weights, losses = table.weights[present], table.counts[present] * is_censored
    events = KaplanMeier.of(values, ~is_censored, weights)
    falls = replace(events, events=-np.diff(events.survival, prepend=1.0))
    groups = falls.group_ends(EVENT_GROUPS) if len(events.times) > EVENT_GROUPS else slice(None)
    # A period for an event at once shows how much one would matter, even if none is seen. Its logarithm is finite.
    at_once = min(values.min(), values.min() / 1000)
    ends = np.unique([at_once, *events.times[groups], *_heaps(values, losses), values.max()])
    ends = np.union1d(ends, _steps(KaplanMeier.of(values, is_censored, weights, ties_at_risk=False)))
    for rows in (among[present] for among in _levels_of_parents(study, name)):
        staying = KaplanMeier.of(values[rows], is_censored[rows], weights[rows], ties_at_risk=False)
        is_steep = staying.at_least(ends) < STEEP * staying.above(np.append(-np.inf, ends[:-1]))
        is_steep &= np.bincount(ends.searchsorted(values[rows]), losses[rows], len(ends)) >= LEAST_LOST
        ends = np.union1d(ends, [step for step in _steps(staying) if is_steep[ends.searchsorted(step)]])

    reached = np.append(0.0, events.events.cumsum())
    before, after = (reached[np.searchsorted(events.times, at, "right")] for at in ([-np.inf, *ends[:-1]], ends))
    medians = events.times[np.searchsorted(reached[1:], (before + after) / 2).clip(max=len(events.times) - 1)]
    typical = np.where(after > before, medians, ends)
    return Periods(tuple(ends.tolist()), (*typical.tolist(), past(study.domains[name], float(ends[-1]))))


def _heaps(values: Floats, losses: Floats) -> Floats:
    """The commonest values at which rows are censored. `losses` has how many are at each of the `values`."""
    distinct, place = np.unique(values, return_inverse=True)
    tally = np.bincount(place, losses)
    commonest = np.argsort(-tally, kind="stable")[:MAX_HEAPS]
    return distinct[commonest[tally[commonest] >= LEAST_LOST]]


def _steps(staying: KaplanMeier) -> Floats:
    """The values at which the chance of not yet being censored falls under each of `STAYING`."""
    places = np.searchsorted(-staying.survival, -np.array(STAYING))
    return staying.times[places[places < len(staying.times)]]


def _levels_of_parents(study: Study, name: str) -> Iterator[Flags]:
    """The table's rows at each level of each parent that has few."""
    assert study.table is not None
    for parent in study.graph.nodes[name].parents:
        if parent in study.table.values and len(levels := study.domains[parent].levels) <= MAX_LEVELS:
            yield from (study.table.values[parent] == encode(level) for level in levels)
