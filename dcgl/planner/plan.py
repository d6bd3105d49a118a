"""A plan: the steps that compute a measure, as a plain value."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import Literal

from dcgl.identify.formulas import Regime
from dcgl.identify.worlds import Apply, Known, Origin
from dcgl.model import terms as t


@dataclass(frozen=True, order=True)
class FactorKey:
    """A learned conditional distribution: of `target`, given `predictors`."""

    target: str
    predictors: tuple[str, ...]
    regime: Regime = field(default_factory=Regime)
    """Which rows show it, apart from leaving out those in which the target itself is set."""
    rough: bool = False
    """Whether it only serves as a propensity or for a guard, so that it is worth no flow or mixture."""
    high_capacity: bool = field(default=False, repr=False)
    """Whether it is fitted with more capacity, because an ordinary fit has left bias in an answer."""
    fixed_capacity: bool = field(default=False, repr=False)
    """Whether its capacity is kept from growing with the rows, to see how much bias the growth takes out."""
    pooled: bool = field(default=False, repr=False)
    """Whether the rows in which an experiment sets the target count too, as they do for its propensity."""
    mean_only: bool = field(default=False, repr=False)
    """Whether only its mean is read, so that a simple family serves even if its shape fits poorly."""
    quick: bool = field(default=False, repr=False)
    """Whether it only serves a guard or a column of a fluctuation, so that `splines` on some rows will do."""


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
class InputCell:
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
    levels: tuple[float, ...] = ()
    shared: bool = False
    """Whether another draw in the plan has the same noise."""
    gumbel: bool = False
    """Whether that noise is a Gumbel draw for each level. With two levels, a rank couples them just as well."""

    @property
    def uniforms(self) -> int:
        """How many random numbers it takes."""
        return len(self.levels) if self.gumbel else int(self.how == "sample")

    @property
    def args(self) -> tuple[int, ...]:
        return (self.mechanism, *([] if self.value is None else [self.value]), *(bound for _, bound in self.bounds))


@dataclass(frozen=True)
class Closed:
    """A property of a mechanism in closed form.

    `kind` is `mean`, or a comparison such as `lt`: the chance that a draw compares so with the value. The other kinds
    are checks: `doubtful`, `unusual` or `strained` (the value is unlikely), `impossible`, `unseen` (a table has no row
    for these predictors) and `unrecorded` (the node is nearly always missing at them).
    """

    kind: str
    args: tuple[int, ...]
    """The mechanism, then the value if there is one."""


_OF_THE_MEAN = ("mean", "unseen", "unrecorded")
"""The kinds of `Closed` that do not depend on a distribution's shape."""


@dataclass(frozen=True)
class Beyond:
    """Whether a value lies beyond those that the node takes in the data, or in a wide gap between them."""

    node: str
    args: tuple[int]
    when_set: bool = False
    """Whether only the rows in which an experiment sets it count."""
    margin: float = 1e-9
    """By what share of the data's range a number must lie beyond it."""


@dataclass(frozen=True)
class Choice:
    """Branches over some values, whose weights an elimination supplies."""

    levels: tuple[float, ...]
    args: tuple[int, ...] = ()


@dataclass(frozen=True)
class Given:
    """In the plan of an integral, a step of the plan around it."""

    args: tuple[int, ...] = ()


@dataclass(frozen=True, eq=False)
class Divisor:
    """One over the total weight of another plan, which is run afresh for each value of the steps that it is given."""

    plan: "Plan"

    @property
    def args(self) -> tuple[int, ...]:
        return tuple(number for number, step in self.plan.steps.items() if isinstance(step, Given))


Step = Known | Apply | Mechanism | InputCell | Draw | Closed | Beyond | Choice | Given | Divisor


@dataclass(frozen=True)
class Elimination:
    """Variable elimination. Each table is a plan that branches over its variables, and gives their weights."""

    tables: tuple["Plan", ...]
    order: tuple[int, ...]
    """The variables to sum out, by their steps' numbers. `ROWS` stands for the row of the inputs."""
    size: int
    """The entries in the largest table on the way."""


ROWS = 2**62
"""In an elimination, the variable that is the row of the inputs. No step has this number."""


@dataclass(frozen=True)
class Plan:
    """A simulation, which gives each particle some outputs and a weight. Steps refer to one another by number."""

    steps: dict[int, Step]
    """In the order in which they run."""
    outputs: tuple[int, ...] = ()
    """The steps whose weighted mean, or other statistic, is wanted."""
    filters: tuple[int, ...] = ()
    """Conditions. A particle that fails one gets the weight 0."""
    weight_factors: tuple[int, ...] = ()
    """Steps whose absolute value multiplies the weight: Jacobians, and the divisors of a formula."""
    elimination: Elimination | None = None
    names: dict[int, Origin] = field(default_factory=dict, compare=False)
    assigned: tuple[str, ...] = ()
    """The nodes that its measure assigns, at which the factors are targeted."""

    @cached_property
    def every_step(self) -> list[tuple[int, Step]]:
        """Its own steps, and those of the plans inside it."""
        inner = [step.plan for step in self.steps.values() if isinstance(step, Divisor)]
        inner += self.elimination.tables if self.elimination else ()
        return [*(pair for plan in inner for pair in plan.every_step), *self.steps.items()]

    @cached_property
    def cells(self) -> tuple[str, ...]:
        """The inputs that it reads from the rows."""
        return tuple(sorted({step.node for _, step in self.every_step if isinstance(step, InputCell)}))

    @cached_property
    def factors(self) -> list[FactorKey]:
        return sorted({step.factor for _, step in self.every_step if isinstance(step, Mechanism) and step.factor})

    @cached_property
    def shaped(self) -> set[FactorKey]:
        """The factors of which it reads more than the mean."""
        steps = dict(self.every_step)
        readers = [step for step in steps.values() if not (isinstance(step, Closed) and step.kind in _OF_THE_MEAN)]
        read = (steps.get(number) for step in readers for number in step.args)
        return {step.factor for step in read if isinstance(step, Mechanism) and step.factor}

    @cached_property
    def draws(self) -> list[Draw]:
        return [step for step in self.steps.values() if isinstance(step, Draw)]

    @cached_property
    def variables(self) -> dict[int, int]:
        """The steps that it branches over, each with its number of levels. The first changes fastest."""
        return {
            number: len(step.levels)
            for number, step in self.steps.items()
            if isinstance(step, Choice) or (isinstance(step, Draw) and step.how == "enumerate")
        }

    @property
    def branches(self) -> int:
        return prod(self.variables.values())

    @property
    def reads_rows(self) -> bool:
        return any(isinstance(step, InputCell) for step in self.steps.values())

    @cached_property
    def is_random(self) -> bool:
        return any(isinstance(step, Draw) and step.uniforms for _, step in self.every_step)

    @cached_property
    def constant_weight_draws(self) -> set[int]:
        """The observed draws that weigh all the particles alike, since all that they read is known."""
        fixed, constant, noises = set[int](), set(), set()
        for number, step in self.steps.items():
            if isinstance(step, Known | Apply | Mechanism) and fixed.issuperset(step.args):
                fixed.add(number)
            elif isinstance(step, Draw):
                if step.how == "observe" and step.value in fixed:
                    fixed.add(number)
                    if step.mechanism in fixed and step.noise not in noises and not step.gumbel:
                        constant.add(number)
                noises.add(step.noise)
        return constant

    @cached_property
    def is_weighted(self) -> bool:
        return bool(self.filters or self.weight_factors) or any(
            draw.how == "observe" or draw.bounds for draw in self.draws
        )

    @cached_property
    def has_varying_weights(self) -> bool:
        """Whether its weights can differ from one particle to the next."""
        draws = ((number, step) for number, step in self.steps.items() if isinstance(step, Draw))
        constant = self.constant_weight_draws
        weighs = any(step.bounds or (step.how == "observe" and number not in constant) for number, step in draws)
        return weighs or bool(self.filters or self.weight_factors)

    @property
    def method(self) -> str:
        draws = [step for _, step in self.every_step if isinstance(step, Draw)]
        if any(draw.shared and (draw.how == "observe" or draw.bounds) for draw in draws):
            return "abduction"
        if not self.is_random:
            return "variable elimination" if self.elimination else "enumeration"
        return "likelihood weighting" if self.is_weighted else "sampling"


@dataclass(frozen=True)
class Guard:
    """A plan whose outputs say, for each unit of the population asked about, whether the data lacks what it needs."""

    plan: Plan
    checks: tuple[tuple[str, str], ...]
    """For each output, what it checks (a kind of `Closed`, or `beyond`) and of which node."""


@dataclass(frozen=True)
class Strategy:
    """How one measure is answered."""

    plans: tuple[Plan, ...]
    """Their values add up. There are several where the summands of an expectation take different formulas."""
    evidence: Plan | None = None
    """If there is one, the measure is the plan's total weight divided by this one's, as a density is."""
    guards: tuple[Guard, ...] = ()
