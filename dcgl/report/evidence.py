"""The evidence for an answer, as plain values. Their fields are the keys of `evidence` in the JSON of `diagnose`."""

from dataclasses import dataclass, field

from dcgl.model.terms import Level
from dcgl.planner.designs.summary import DesignSummary
from dcgl.planner.results import Interval


@dataclass(frozen=True)
class Propensities:
    """The held-out chances that an arm's rows had of one level of the treatment."""

    of: str
    """Such as `t = 1`. It is the same for all the arms of a comparison."""
    least: float
    median: float
    greatest: float
    histogram: tuple[float, ...]
    """The share of the rows in each of some equal bins from 0 to 1."""


@dataclass(frozen=True)
class ArmSummary:
    """The rows that show one side of a comparison."""

    label: str
    rows: int
    effective_rows: float
    """Kish's effective sample size, under the estimator's weights."""
    largest_weight: float
    """The share of all the arm's weight that one row has."""
    propensities: Propensities | None


@dataclass(frozen=True)
class Balance:
    """A covariate's standardised mean difference between the arms, or between one arm and the population."""

    covariate: str
    before: float
    after: float
    means_before: tuple[float, ...]
    means_after: tuple[float, ...]
    """In the order of the arms."""


@dataclass(frozen=True)
class EffectEstimate:
    estimator: str
    """`unadjusted`, `regression`, `weighting` or `debiased`."""
    value: float
    interval: Interval | None
    is_answer: bool = False


@dataclass(frozen=True)
class Benchmark:
    """An observed covariate as a benchmark for the strength of a hidden confounder."""

    covariate: str
    cause_share: float
    """Its share of the Riesz representer's mean square. In a linear model, that is its partial R² with the cause."""
    outcome_share: float
    """Its partial R² with the outcome."""
    adjusted: float | None
    """The effect, if a hidden confounder as strong worked against it."""
    times: float | None
    """How many times as strong one must be to erase the effect. None if no multiple would."""


@dataclass(frozen=True)
class Sensitivity:
    cause: str
    outcome: str
    given: tuple[str, ...]
    effect: float
    interval: Interval
    robustness: float
    """The robustness value: the share of both the cause and the outcome with which a confounder erases the effect."""
    robustness_of_interval: float
    benchmarks: tuple[Benchmark, ...]
    no_effect: float = 0.0
    query: str | None = None
    """None for an effect that no query asks for as a contrast."""
    at: dict[str, Level] = field(default_factory=dict)


@dataclass(frozen=True)
class Comparison:
    """The evidence at one point of a query's sweep."""

    at: dict[str, Level]
    value: float
    interval: Interval | None
    p_value: float | None
    arms: tuple[ArmSummary, ...]
    balance: tuple[Balance, ...]
    estimates: tuple[EffectEstimate, ...]
    sensitivity: Sensitivity | None


@dataclass(frozen=True)
class QueryEvidence:
    query: str
    rows: int | None = None
    excluded_rows: int | None = None
    """How many lines of the table `where` has dropped."""
    clusters: int | None = None
    comparisons: tuple[Comparison, ...] = ()
    design: DesignSummary | None = None
    """With all its tests."""
    methods: str = ""
    """A paragraph for a paper."""
    notes: tuple[str, ...] = ()
    """What is not shown, and why."""
