"""What a diagnosis finds, as plain values. Their fields are the keys of its JSON."""

from dataclasses import dataclass

from dcgl.planner.results import Interval


@dataclass(frozen=True)
class Independence:
    a: str
    b: str
    given: tuple[str, ...]
    p_value: float
    adjusted_p_value: float
    rejected: bool
    strength: float


@dataclass(frozen=True)
class Suggestion:
    """A change to the graph, and any others that the data cannot tell from it."""

    kind: str
    """`arrow`, from a to b, or `confounder`."""
    a: str
    b: str
    explains: int
    """How many rejected independences it accounts for."""
    alternatives: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.a} {'->' if self.kind == 'arrow' else '<->'} {self.b}"


@dataclass(frozen=True)
class Relation:
    node: str
    formula: str


@dataclass(frozen=True)
class Calibration:
    node: str
    rows: int
    coverage_50: float
    coverage_90: float
    gap: float
    """The PIT's largest distance from uniform: over all rows, or those with low, middle or high predictions."""
    p_value: float
    rejected: bool


@dataclass(frozen=True)
class Overlap:
    node: str
    given: tuple[str, ...]
    value: str
    """As it would be written in a `do`."""
    unsupported: float
    """The share of the rows for which the value is very unlikely."""
    chances: tuple[float, ...] | None
    """The 1st, 50th and 99th percentiles of its probability, if it has one."""
    poor: bool


@dataclass(frozen=True)
class Placebo:
    kind: str
    """`treatment` or `outcome`: which of the two is the placebo."""
    cause: str
    outcome: str
    value: float
    interval: Interval
    failed: bool


@dataclass(frozen=True)
class Subgroup:
    label: str
    effect: float
    interval: Interval


@dataclass(frozen=True)
class Modifier:
    """A node along which an effect varies, or two along whose product it does."""

    nodes: tuple[str, ...]
    p_value: float
    """Given the modifiers before it, and adjusted for the number that were tried."""
    subgroups: tuple[Subgroup, ...]


@dataclass(frozen=True)
class Heterogeneity:
    cause: str
    outcome: str
    p_value: float
    """Against an effect that is the same whatever the covariates."""
    varies: bool
    along: tuple[str, ...]
    """The nodes of the `modifiers`."""
    modifiers: tuple[Modifier, ...]
