"""The plan of one stage: the measure's own steps twice over, with the stage at the row's values and with it drawn."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from statistics import NormalDist

from dcgl.arrays import np
from dcgl.data.study import Study
from dcgl.identify.formulas import Regime
from dcgl.identify.worlds import Apply, Known
from dcgl.model import terms as t
from dcgl.model.arithmetic import RULE, STEP_FUNCTIONS, encode
from dcgl.model.censoring import hiding
from dcgl.model.graph import closure
from dcgl.planner.builder import Builder
from dcgl.planner.closed_form import RaoBlackwelliser
from dcgl.planner.influence.own_values import OwnValues, own_values
from dcgl.planner.influence.periods import periods_of
from dcgl.planner.influence.stages import Matching
from dcgl.planner.plan import Closed, Divisor, Draw, FactorKey, Given, InputCell, Mechanism, Plan, Step

GRID_SCORES = [step / 8 for step in range(-24, 25)]
"""The Normal scores of the quantiles at which a node with many values is binned. A step is half a kernel's width."""
LARGE_HEAP = 10
"""A judgement: a rule that moves this percentage of the rows from one value sets a point on a dose curve."""


@dataclass(frozen=True)
class Equality:
    """That a node equals a fixed value. Where the data has no mass at the value, a kernel around it stands in."""

    node: str
    value: int
    target: int
    is_evidence: bool = True
    """False for the point at which a density is asked for."""


@dataclass(frozen=True)
class Integrand:
    """The measure is the mean of `value`, under the product of `weights` and of the equalities' kernels."""

    value: int
    weights: tuple[int, ...]
    equalities: tuple[Equality, ...]

    @property
    def steps(self) -> list[int]:
        sides = [step for equality in self.equalities for step in (equality.value, equality.target)]
        return [self.value, *self.weights, *sides]

    def renumbered(self, numbers: Mapping[int, int]) -> "Integrand":
        equalities = tuple(replace(equality, value=numbers[equality.value]) for equality in self.equalities)
        return Integrand(numbers[self.value], tuple(numbers[step] for step in self.weights), equalities)


@dataclass(frozen=True)
class Treatment:
    """A node that the plan sets. A row counts as far as it has that value, over its propensity to have it."""

    node: str
    value: int
    constants: tuple[int, ...]
    """The steps of the constants that it can be set to: a fixed dose, or the 40 in `max(hours, 40)`."""
    atoms: tuple[int, ...]
    """The steps that give a number other point masses, given a row's history: `2 * x` or `round(t)`, but `t + 1` only
    if many rows share one t. As at a fixed dose, smoothing there leaves a bias."""
    propensity: FactorKey

    @property
    def is_fixed(self) -> bool:
        return self.constants == (self.value,)


@dataclass(frozen=True)
class Stage:
    """One term of an influence function: a plan to run on each row, and what weighs the row."""

    plan: Plan
    """Its cells are those of one row. Its weight is the likelihood that the plan gives to the nodes of `ratios`."""
    observed: Integrand
    """The integrand with the stage's instances at the row's values."""
    expected: Integrand | None
    """The integrand with the stage's instances drawn from their factors. The first stage has none."""
    baseline: Integrand
    """The evidence that is settled before any treatment. Its value is 1."""
    nodes: tuple[str, ...]
    history: tuple[str, ...]
    """The other nodes that are read from the row."""
    factors: tuple[FactorKey, ...]
    """The factors that the stage corrects."""
    treatments: tuple[Treatment, ...]
    ratios: tuple[FactorKey, ...]
    """The data's distribution of each node of the history that the plan draws otherwise."""
    regime: Regime
    binned: FactorKey | None
    """The factor of a treatment's natural value, if the assignment reads it. The plan sums over its `grid_of`."""
    followed: tuple[FactorKey, ...] = ()
    """The factors of the censored nodes that are read from the row. It counts only where they are not censored."""
    period: int | None = None
    """If the last of the `followed` nodes is the stage's own, the step that sums over its periods."""

    @property
    def propensities(self) -> list[FactorKey]:
        return [treatment.propensity for treatment in self.treatments]

    @property
    def is_drawn(self) -> bool:
        """Whether the measure's expression still needs draws once the stage has the row's values."""
        return any(isinstance(step, Draw) for step in self._expression)

    @property
    def is_observed(self) -> bool:
        """Whether the row's cells give the expression, with nothing drawn or integrated out."""
        return not any(isinstance(step, Draw | Closed) for step in self._expression)

    @property
    def measured(self) -> set[str]:
        """The nodes whose cells the expression reads, other than through the rule of a policy."""
        return self._cells_read([self.observed.value])

    @property
    def selects_by_outcome(self) -> bool:
        """Whether the evidence reads a node that the expression does."""
        return not self.measured.isdisjoint(self._cells_read(self.observed.steps[1:]))

    def _cells_read(self, roots: Iterable[int]) -> set[str]:
        def arguments(number: int) -> tuple[int, ...]:
            step = self.plan.steps[number]
            return () if isinstance(step, Apply) and step.name.startswith(RULE) else step.args

        steps = map(self.plan.steps.get, closure(roots, arguments))
        return {step.node for step in steps if isinstance(step, InputCell)}

    @property
    def _expression(self) -> list[Step]:
        steps = self.plan.steps
        return [steps[number] for number in closure([self.observed.value], lambda number: steps[number].args)]

    @property
    def fixed_values(self) -> list[tuple[str, int, bool]]:
        """Each node that a row must have a fixed value of, the step of that value, and whether it is a density's."""
        equalities = [(equal.node, equal.target, not equal.is_evidence) for equal in self.observed.equalities]
        doses = [(treatment.node, step, False) for treatment in self.treatments for step in treatment.constants]
        return equalities + doses


def grid_of(study: Study, name: str) -> tuple[float, ...]:
    """A node's levels, or if it has many values, quantiles that stand for them."""
    assert study.table is not None
    if levels := study.domains[name].levels:
        return tuple(sorted(map(encode, levels)))
    return tuple(np.unique(study.table.quantiles(study.table.values[name], list(map(NormalDist().cdf, GRID_SCORES)))))


def stage_of(matching: Matching, integrand: Integrand, baseline: Integrand, is_first: bool, close: bool) -> Stage:
    """The stage for a matching. `close` allows closed forms, which keep only the integrand's mean."""
    instances, builder = matching.instances, matching.instances.builder
    history = {
        matching.matched[name]: builder.add(InputCell(name)) for name in matching.history if name in matching.matched
    }
    history |= _unmatched_inputs(matching) | _natural_treatment(matching)
    binned = _bin_natural_treatment(matching, history)
    given = {equal.node: equal.target for equal in integrand.equalities if equal.is_evidence}
    fixed = matching.assigned | {name: given[name] for name in matching.matched if name in given}
    own = own_values(matching, integrand.value, fixed)
    cells = {number: builder.add(InputCell(instances.nodes[number])) for number in matching.members}
    at_row = _substituted(matching, history | cells, own)
    drawn = None if is_first else _substituted(matching, history | _drawn_members(matching), own)

    ratios = [name for name in matching.history if name in matching.matched and not matching.cancels(name)]
    likelihoods = [_likelihood(builder, name, matching.matched[name], at_row) for name in ratios]
    treatments = tuple(_treatment(matching, name, at_row[step]) for name, step in matching.assigned.items())
    agreements = tuple(
        builder.add(Apply("eq", (builder.add(InputCell(name)), at_row[step])))
        for name, step in matching.implied.items()
        if builder.study.domains[name].levels and step in builder.fixed
    )
    censored = [number for name, number in matching.matched.items() if instances.graph.nodes[name].censored]
    censored.sort(key=matching.members.__contains__)
    period = drawn[censored[-1]] if drawn and censored and censored[-1] in matching.members else None
    roots = [*likelihoods, *(treatment.value for treatment in treatments), *([] if period is None else [period])]

    def finished(original: Integrand, numbers: Mapping[int, int]) -> Integrand:
        copy = original.renumbered(numbers)
        copy = replace(copy, weights=copy.weights + agreements)
        if not close:
            return copy
        closed_forms = RaoBlackwelliser(builder.step, builder.add, builder.unfolded.worlds.constant(1.0))
        return replace(copy, value=closed_forms.close(copy.value, closed_forms.noises(*roots, *copy.steps[1:])))

    observed, expected = finished(integrand, at_row), finished(integrand, drawn) if drawn else None
    baseline = finished(baseline, at_row)
    roots += [*observed.steps, *baseline.steps, *(expected.steps if expected else ())]
    return Stage(
        _summed_over_periods(builder.plan_for_rows(roots), builder.study, period),
        observed,
        expected,
        baseline,
        tuple(instances.nodes[number] for number in matching.members),
        tuple(matching.history),
        tuple(key for number in matching.members if (key := instances.factor(number))),
        treatments,
        tuple(map(matching.conditional, ratios)),
        matching.regime,
        binned,
        tuple(filter(None, map(instances.factor, censored))),
        period,
    )


def _treatment(matching: Matching, name: str, value: int) -> Treatment:
    """The node set to the step `value`, with the constants and other point masses among the values that it gives."""
    builder = matching.instances.builder

    def choices(number: int) -> tuple[int, ...]:
        """The arguments among which a step picks, such as the two branches of an `if`."""
        step = builder.step(number)
        if number in builder.fixed or not isinstance(step, Apply):
            return ()
        if step.name == "if":
            return step.args[1:]
        return step.args if step.name in ("same", "min", "max") else ()

    def is_atom(number: int) -> bool:
        """Whether a step reads no draw, other than through a step function."""
        step = builder.step(number)
        if isinstance(step, Apply):
            return step.name in STEP_FUNCTIONS or all(map(is_atom, step.args))
        return not isinstance(step, Draw)

    leaves = sorted(number for number in closure([value], choices) if not choices(number))
    constants = tuple(number for number in leaves if number in builder.fixed)
    rules = () if builder.study.domains[name].levels else (number for number in leaves if number not in constants)
    atoms = tuple(number for number in rules if is_atom(number) or _has_large_heap(builder.study, name))
    return Treatment(name, value, constants, atoms, matching.conditional(name))


def _has_large_heap(study: Study, name: str) -> bool:
    """Whether about `LARGE_HEAP` percent of the rows or more share one value of the node."""
    assert study.table is not None
    percentiles = study.table.quantiles(study.table.values[name], list(np.linspace(0, 1, 101)))
    return bool((percentiles[LARGE_HEAP:] == percentiles[:-LARGE_HEAP]).any())


def _summed_over_periods(plan: Plan, study: Study, corrected: int | None) -> Plan:
    """The plan with each draw of a censored node enumerated, at the values that stand for its periods.

    One that follows another is sampled, unless it is the draw that is `corrected`, or their periods would multiply.
    """
    steps = dict(plan.steps)
    for number, draw in plan.steps.items():
        mechanism = plan.steps[draw.mechanism] if isinstance(draw, Draw) else None
        if not (isinstance(draw, Draw) and isinstance(mechanism, Mechanism)):
            continue
        is_sampled = number != corrected and hiding(study.graph, [mechanism.node])
        if study.graph.nodes[mechanism.node].censored and not is_sampled:
            steps[number] = replace(draw, how="enumerate", levels=periods_of(study, mechanism.node).values)
    return replace(plan, steps=steps)


def _unmatched_inputs(matching: Matching) -> dict[int, int]:
    """Draws for the inputs whose cells stand for something else, given the other inputs."""
    instances, builder = matching.instances, matching.instances.builder
    cells = [number for number in instances.nodes if instances.is_cell(number)]
    given = {name: builder.add(InputCell(name)) for name, number in matching.matched.items() if number in cells}
    draws = {}
    for number in (number for number in cells if number not in matching.matched.values()):
        key = FactorKey(name := instances.nodes[number], tuple(sorted(given)), rough=True)
        mechanism = builder.conditional(key, map(given.__getitem__, key.predictors))
        draws[number] = given[name] = builder.add(Draw(mechanism, ("input", name)))
    return draws


def _natural_treatment(matching: Matching) -> dict[int, int]:
    """A draw from the propensity, at the row's own history."""
    if matching.natural is None:
        return {}
    name, natural = matching.natural
    builder, key = matching.instances.builder, matching.conditional(name)
    mechanism = builder.conditional(key, (builder.add(InputCell(given)) for given in key.predictors))
    return {natural: builder.add(Draw(mechanism, ("natural", key.target)))}


def _bin_natural_treatment(matching: Matching, replaced: dict[int, int]) -> FactorKey | None:
    """Has the plan sum over a shifted treatment's natural value. Draws would seldom come near a row in the tails."""
    instances, builder = matching.instances, matching.instances.builder
    for name, step in matching.assigned.items():
        for number in sorted(builder.upstream([step])):
            if instances.nodes.get(number) != name or builder.study.domains[name].closed:
                continue
            draw = builder.step(replaced.get(number) or _substituted(matching, replaced)[number])
            mechanism = builder.step(draw.mechanism) if isinstance(draw, Draw) else None
            if isinstance(draw, Draw) and isinstance(mechanism, Mechanism) and mechanism.factor:
                replaced[number] = builder.add(replace(draw, how="enumerate", levels=grid_of(builder.study, name)))
                return mechanism.factor
    return None


def _drawn_members(matching: Matching) -> dict[int, int]:
    """Each member drawn from its factor, at the row's own history."""
    instances, builder = matching.instances, matching.instances.builder
    draws: dict[str, int] = {}

    def read(name: str) -> int:
        formula = instances.graph.nodes[name].formula
        if formula and name not in matching.assigned and not draws.keys().isdisjoint(instances.graph.sources([name])):
            return _computed(builder, formula, read)
        return draws.get(name) or builder.add(InputCell(name))

    for number in matching.members:
        mechanism, draw = instances.mechanism(number), builder.step(number)
        assert mechanism.factor is not None and isinstance(draw, Draw)
        at_row = builder.add(replace(mechanism, predictors=tuple(map(read, mechanism.factor.predictors))))
        draws[mechanism.node] = builder.add(Draw(at_row, draw.noise))
    return {number: draws[instances.nodes[number]] for number in matching.members}


def _likelihood(builder: Builder, name: str, number: int, numbers: Mapping[int, int]) -> int:
    """A step that weighs the plan by the likelihood of the row's cell, under the instance's own mechanism."""
    draw = builder.step(number)
    assert isinstance(draw, Draw)
    return builder.add(Draw(numbers[draw.mechanism], ("likelihood", name), "observe", builder.add(InputCell(name))))


def _substituted(matching: Matching, replaced: Mapping[int, int], own: OwnValues | None = None) -> dict[int, int]:
    """The number of each step, once some have been replaced by others, and some arguments by the row's `own` cells."""
    builder, numbers = matching.instances.builder, dict[int, int]()
    for number in matching.instances.steps:
        step = builder.step(number)
        if number in replaced:
            numbers[number] = replaced[number]
        elif own and own.get(number):
            cells = {
                arg: _computed(builder, term, lambda name: builder.add(InputCell(name)))
                for arg, term in own[number].items()
            }
            numbers[number] = builder.add(_reading(step, numbers | cells))
        elif all(numbers[arg] == arg for arg in step.args):
            numbers[number] = number
        else:
            numbers[number] = builder.add(_reading(step, numbers))
    return numbers


def _reading(step: Step, numbers: Mapping[int, int]) -> Step:
    """The same step, with other arguments."""

    def mapped(args: Iterable[int]) -> tuple[int, ...]:
        return tuple(numbers[arg] for arg in args)

    match step:
        case Mechanism(predictors=predictors, written=written):
            written = tuple((name, mapped(entries)) for name, entries in written)
            return replace(step, predictors=mapped(predictors), written=written)
        case Draw(mechanism):
            return replace(step, mechanism=numbers[mechanism])
        case Divisor(plan):
            moved = {arg: numbers[arg] for arg in step.args if numbers[arg] != arg}
            aliases = {old: Apply("same", (new,)) for old, new in moved.items()}
            steps: dict[int, Step] = {**dict.fromkeys(moved.values(), Given()), **plan.steps, **aliases}
            return Divisor(replace(plan, steps=steps))
    assert isinstance(step, Apply)
    return replace(step, args=mapped(step.args))


def _computed(builder: Builder, term: t.Term, read: Callable[[str], int]) -> int:
    """The step for a formula, given the step for each node."""
    if isinstance(term, t.Var):
        return read(term.name)
    args = tuple(_computed(builder, operand, read) for operand in t.children(term))
    if isinstance(term, t.Lookup):
        return builder.add(Apply("lookup", args, term.keys))
    return builder.add(Apply(term.name, args) if isinstance(term, t.Op) else Known(term))
