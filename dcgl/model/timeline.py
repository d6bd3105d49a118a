"""What a table shows of a model with lags or events, apart from its rows."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Timeline:
    times: tuple[float, ...]
    """The time of each period."""
    constant: frozenset[str]
    """The nodes that never change within a unit."""
    are_dates: bool = False
    is_series: bool = False
    """Whether there is only one unit."""
    earlier_events: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """For each node that has any, the events that come before it within a period."""
    censored: int = 0
    """How many units' rows stop before the last period, without an event."""
    late: int = 0
    """How many units have no row in the first period."""
    gaps: int = 0
    """How many rows are absent between a unit's first and its last."""
    missing: dict[str, int] = field(default_factory=dict)
    """How many cells are missing, for each node that misses any."""
    unrecorded: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """The periods in which no unit has a node, such as all but the last for an outcome that is measured at the end."""
