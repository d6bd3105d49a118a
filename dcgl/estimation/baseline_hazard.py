"""A baseline hazard from the Kaplan-Meier curve, cut into periods with equally many events."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dcgl.arrays import Flags, Floats, Indices
from dcgl.stats.survival import KaplanMeier

# These sizes are local heuristics, set by judgement.
PERIODS = (2, 12)
"""The fewest and the most periods."""
EVENTS_PER_PERIOD = 25
MAX_KNOTS, EVENTS_PER_KNOT = 64, 3
TIED_EVENTS = 5
"""So many events at one value give it a mass of its own."""
CERTAIN = 40.0
"""A cumulative hazard that nothing outlasts."""
FAINT = 1e-9
"""The cumulative hazard that is spread over the whole range, so that no value between two events is impossible."""


@dataclass(frozen=True)
class BaselineHazard:
    """Its arrays and indices run over the times of the `curve`, unless stated."""

    curve: KaplanMeier
    counts: Floats
    """The number of events at each time."""
    may_tie: bool
    """Whether a value may have a mass."""
    is_whole: bool
    """Whether the values are whole numbers. Each then reaches half a step to either side."""

    @cached_property
    def ends(self) -> Indices:
        """The times that end the periods.

        One with enough events for a period has that to itself, since they may be one group's, as at a study's end.
        """
        periods = int(np.clip(self.counts.sum() // EVENTS_PER_PERIOD, *PERIODS))
        is_heap = self.counts >= max(EVENTS_PER_PERIOD, self.counts.sum() / periods)
        ends = np.union1d(self.curve.group_ends(periods), np.flatnonzero(is_heap[1:]))
        # Nobody outlasts a period that takes the curve to 0, so it is left to the relative risk of the one before.
        return ends[:-1] if self.curve.survival[-1] == 0 and len(ends) > 1 else ends

    @cached_property
    def edges(self) -> Floats:
        """[periods + 1]: the cumulative hazard where each period starts, and where the last ends."""
        return np.append(0.0, self._cumulative[self.ends])

    def exposure(self, values: Floats, ties_at_risk: bool) -> Floats:
        """[values, periods]: the share of each period's hazard that a row with this value has been through."""
        reached = np.searchsorted(self.curve.times, values, "right" if ties_at_risk else "left")
        return ((np.append(0.0, self._cumulative)[reached, None] - self.edges[:-1]) / np.diff(self.edges)).clip(0, 1)

    def period_of(self, values: Floats) -> Indices:
        return np.searchsorted(self.curve.times[self.ends], values)

    def line(self, last: float) -> Floats:
        """[2, knots]: values, and the cumulative hazard there.

        From the last event it is level as far as the `last` value that is seen, and then rises at the mean hazard of
        the last period.
        """
        points, last = self._points(), last + 0.5 * self.is_whole
        total, span = points[-1, 1], last - points[0, 0]
        last_period = (last - points[points[:, 1] <= self.edges[-2]][-1, 0]) or span
        onward = [[last, total], [last + last_period, 2 * total - self.edges[-2]]]
        values, hazards = np.unique(np.vstack([points, onward]), axis=0).T
        return np.stack([values, hazards + FAINT * (values - values[0]) / span])

    @cached_property
    def _is_tied(self) -> Flags:
        return self.may_tie & ((self.counts >= TIED_EVENTS) | (self.counts.mean() >= TIED_EVENTS))

    @cached_property
    def _cumulative(self) -> Floats:
        """Minus the logarithm of the curve. A single last event that would take it to 0 only halves it."""
        hazards = -np.log(self.curve.survival.clip(1e-300))
        if self.curve.survival[-1] == 0:
            hazards[-1] = np.append(0.0, hazards)[-2] + (CERTAIN if self._is_tied[-1] else np.log(2))
        return hazards

    def _knots(self) -> Indices:
        """The times at which the line meets the curve."""
        if self._is_tied.all() and len(self.counts) <= MAX_KNOTS:
            return np.arange(len(self.counts))
        groups = int(np.clip(self.counts.sum() // EVENTS_PER_KNOT, 1, MAX_KNOTS))
        return np.unique([0, *self.ends, *self.curve.group_ends(groups)])

    def _points(self) -> Floats:
        """[points, 2]: the line from its start to the last event. It jumps at a tied time."""
        times, knots, half = self.curve.times, self._knots(), 0.5 * self.is_whole
        tied = knots[self._is_tied[knots]]
        before_ties = np.column_stack([times[tied] - half, np.append(0.0, self._cumulative)[tied]])
        after = np.column_stack([times[knots] + half, self._cumulative[knots]])
        start = np.floor(self._start()) + half if self.is_whole else self._start()
        return np.unique(np.vstack([[start, 0.0], before_ties, after]), axis=0)

    def _start(self) -> float:
        """One gap before the first event, or just before it if it is tied; but not under 0 unless that is."""
        times = self.curve.times
        span = np.ptp(times) or abs(times[0]) or 1.0
        gap = FAINT * span if self._is_tied[0] else times[1] - times[0] if len(times) > 1 else span
        return float(max(times[0] - gap, -FAINT * span) if times[0] >= 0 else times[0] - gap)
