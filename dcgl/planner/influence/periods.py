"""The periods in which a censored node is followed. Staying under observation is one assignment in each."""

from dataclasses import dataclass, replace
from functools import lru_cache

from dcgl.arrays import np
from dcgl.data.study import Study
from dcgl.model.censoring import censored_in, past
from dcgl.stats.survival import KaplanMeier

EVENT_GROUPS = 14
"""The Kaplan-Meier curve falls by about as much in each."""
STAYING = tuple(0.6**step for step in range(1, 10))
"""A period also ends where the share of rows that are not yet censored falls under one of these. Both numbers are
judgements. Longer periods add variance, since a row that is censored within one says nothing of it. They add bias only
as far as the weights are wrong."""


@dataclass(frozen=True)
class Periods:
    ends: tuple[float, ...]
    """Ascending. Each period holds its end, and the last ends at the greatest value that is recorded."""
    values: tuple[float, ...]
    """For each, the value that stands for it: the median of its events. One more stands for all past the last."""


@lru_cache(maxsize=1)
def periods_of(study: Study, name: str) -> Periods:
    table = study.table
    assert table is not None
    present = ~np.isnan(table.values[name])
    values, is_censored = table.values[name][present], censored_in(table.values, [name])[present]
    weights = table.weights[present]
    events = KaplanMeier.of(values, ~is_censored, weights)
    staying = KaplanMeier.of(values, is_censored, weights, ties_at_risk=False)
    losses = np.searchsorted(-staying.survival, -np.array(STAYING))
    falls = replace(events, events=-np.diff(events.survival, prepend=1.0))
    groups = falls.group_ends(EVENT_GROUPS) if len(events.times) > EVENT_GROUPS else slice(None)
    ends = np.unique([*events.times[groups], *staying.times[losses[losses < len(staying.times)]], values.max()])

    reached = np.append(0.0, events.events.cumsum())
    before, after = (reached[np.searchsorted(events.times, at, "right")] for at in ([-np.inf, *ends[:-1]], ends))
    medians = events.times[np.searchsorted(reached[1:], (before + after) / 2).clip(max=len(events.times) - 1)]
    typical = np.where(after > before, medians, ends)
    return Periods(tuple(ends.tolist()), (*typical.tolist(), past(study.domains[name], float(ends[-1]))))
