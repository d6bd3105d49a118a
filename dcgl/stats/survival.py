"""The product-limit estimator of a survival function (Kaplan and Meier 1958)."""

from dataclasses import dataclass

from dcgl.arrays import Flags, Floats, Indices, np

EXPECTED_AT_RISK = 10
"""Where so many rows are expected, chance leaves none once in 22,000 times."""


@dataclass(frozen=True)
class KaplanMeier:
    """Its arrays have an entry for each distinct value at which there is an event, in ascending order."""

    times: Floats
    survival: Floats
    """The chance of a greater value."""
    events: Floats
    """The weight of the events there."""

    @classmethod
    def of(cls, values: Floats, is_event: Flags, weights: Floats, ties_at_risk: bool = True) -> "KaplanMeier":
        """From a recorded value for each row, which is the true one where `is_event` and less than it elsewhere.

        A row that is censored at the value of an event has outlasted that event. So where the censorings themselves
        are the events, pass `ties_at_risk = False`.
        """
        times, place = np.unique(values, return_inverse=True)
        leaving = np.bincount(place, weights, len(times))
        events = np.bincount(place, weights * is_event, len(times)).astype(np.float64)
        later = np.append(leaving[:0:-1].cumsum()[::-1], 0.0)[: len(times)]
        at_risk = later + (leaving if ties_at_risk else events)
        kept = events > 0
        return cls(times[kept], np.cumprod(1 - events[kept] / at_risk[kept]), events[kept])

    def above(self, values: Floats) -> Floats:
        """The chance of a greater value than each of these."""
        return np.append(1.0, self.survival)[np.searchsorted(self.times, values, "right")]

    def at_least(self, values: Floats) -> Floats:
        """The chance of each of these values or a greater one."""
        return np.append(1.0, self.survival)[np.searchsorted(self.times, values, "left")]

    def group_ends(self, groups: int) -> Indices:
        """The indices of the times that end so many groups of about equally many events. Ties make them fewer."""
        shares = self.events.cumsum() / self.events.sum()
        return np.unique(np.searchsorted(shares, np.arange(1, groups + 1) / groups - 1e-12))[: len(self.times)]


def in_emptied_group(values: Floats, groups: Floats, counts: Floats, times: Floats) -> Flags:
    """[rows, times]: whether none of a row's group is left at risk, though many would be if it were like the rest."""
    _, group = np.unique(groups, return_inverse=True)
    sizes = np.bincount(group, counts)
    last = np.full(len(sizes), -np.inf)
    np.maximum.at(last, group, values)
    at_risk = counts @ (values[:, None] >= times) / counts.sum()
    return ((last[:, None] < times) & (sizes[:, None] * at_risk > EXPECTED_AT_RISK))[group]
