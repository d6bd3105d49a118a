"""A plan: the steps that compute a measure, as a plain value."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Literal

from dcgl.identify.worlds import Apply, Known
from dcgl.model import terms as t


@dataclass(frozen=True, order=True)
class FactorKey:
    """A learned conditional distribution: of `target`, given `predictors`."""

    target: str
    predictors: tuple[str, ...]


@dataclass(frozen=True)
class Mechanism:
    """A node's unit, given its predictors' values and the parameters that are written out."""

    node: str
    factor: FactorKey | None
    predictors: tuple[int, ...]
    written: tuple[tuple[str, tuple[int, ...]], ...] = ()
    distribution: t.Distribution | None = field(default=None, compare=False)

    @property
    def args(self) -> tuple[int, ...]:
        return self.predictors + tuple(step for _, steps in self.written for step in steps)


@dataclass(frozen=True)
class Cell:
    """An input, read from the rows of the data together with the plan's other cells."""

    node: str
    args: tuple[int, ...] = ()


@dataclass(frozen=True)
class Draw:
    """A value of a mechanism.

    `sample` draws it; `enumerate` branches over its `levels`; `observe` takes `value` and weighs by its likelihood;
    `abduct` follows from noise that an observed draw has fixed. A sampled value can be confined by `bounds`.
    """

    mechanism: int
    noise: Hashable
    how: Literal["sample", "enumerate", "observe", "abduct"] = "sample"
    value: int | None = None
    bounds: tuple[tuple[str, int], ...] = ()
    levels: int = 0
    shared: bool = False
    """Whether another draw in the plan has the same noise."""
    gumbel: bool = False
    """Whether that noise is a Gumbel draw for each level. With two levels, a rank couples them just as well."""

    @property
    def uniforms(self) -> int:
        """How many random numbers it takes."""
        return self.levels if self.gumbel else int(self.how == "sample")

    @property
    def args(self) -> tuple[int, ...]:
        return (self.mechanism, *([] if self.value is None else [self.value]), *(bound for _, bound in self.bounds))


@dataclass(frozen=True)
class Closed:
    """A property of a mechanism in closed form.

    `kind` is `mean`, a comparison (the chance that a draw compares so with the value), `unusual` (whether the value
    lacks support), `impossible`, or `unseen` (whether a table has no row of the data for these predictors).
    """

    kind: str
    args: tuple[int, ...]
    """The mechanism, then the value if there is one."""


@dataclass(frozen=True)
class Beyond:
    """Whether a value lies beyond those that the node takes in the data."""

    node: str
    args: tuple[int]


Step = Known | Apply | Mechanism | Cell | Draw | Closed | Beyond


@dataclass(frozen=True)
class Plan:
    steps: dict[int, Step]
    """In the order in which they run."""
    outputs: tuple[int, ...]
    filters: tuple[int, ...] = ()
    slopes: tuple[int, ...] = ()
    names: dict[int, t.In] = field(default_factory=dict, compare=False)

    @property
    def cells(self) -> tuple[str, ...]:
        return tuple(sorted(step.node for step in self.steps.values() if isinstance(step, Cell)))

    @property
    def draws(self) -> list[Draw]:
        return [step for step in self.steps.values() if isinstance(step, Draw)]

    @property
    def factors(self) -> list[FactorKey]:
        return sorted({step.factor for step in self.steps.values() if isinstance(step, Mechanism) and step.factor})

    @property
    def is_random(self) -> bool:
        return any(draw.uniforms for draw in self.draws)

    @property
    def is_weighted(self) -> bool:
        return bool(self.filters) or any(draw.how == "observe" or draw.bounds for draw in self.draws)

    @property
    def method(self) -> str:
        if any(draw.shared and (draw.how == "observe" or draw.bounds) for draw in self.draws):
            return "abduction"
        if not self.is_random:
            return "enumeration"
        return "likelihood weighting" if self.is_weighted else "sampling"


@dataclass(frozen=True)
class Guard:
    """A plan whose outputs say, for each unit of the population asked about, whether the data lacks what it needs."""

    plan: Plan
    checks: tuple[tuple[str, str], ...]
    """For each output, what it checks (`unusual`, `impossible`, `unseen` or `beyond`) and of which node."""


@dataclass(frozen=True)
class Strategy:
    """How one measure is answered."""

    plan: Plan
    evidence: Plan | None = None
    """For a density, the plan for the evidence alone, by whose total weight it is divided."""
    guard: Guard | None = None
