"""An identification formula as the steps of a plan, by likelihood weighting.

Each variable is drawn from the first conditional that has it as a target. Any other conditional weighs the draws by its
likelihood, and a denominator is a plan of its own.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import count, product

from dcgl.identify.factorisation import CFactor, Factorisation
from dcgl.identify.formulas import Conditional, Formula, Regime, Sum
from dcgl.planner.builder import Builder, Weights
from dcgl.planner.plan import Divisor, Draw, FactorKey


@dataclass(frozen=True)
class _Scope:
    values: dict[str, int]
    slots: dict[str, int]
    """The instance behind each variable that this formula must draw. Its value may be one that evidence has fixed."""
    weights: Weights


@dataclass
class FormulaExpansion:
    """Adds the draws and the weights of a factorisation's formulas to a builder."""

    builder: Builder
    factorisation: Factorisation
    normalised: bool
    """Whether the plan's weights are divided by their total, so that a constant divisor can be left out."""
    _undrawn: set[int] = field(default_factory=set)
    _turn: Iterator[int] = field(default_factory=count)
    _from_rows: set[str] = field(default_factory=set)
    """The districts of the inputs that come from the rows. A plan has one row, so each can do so once."""

    def expand(self, c_factors: list[CFactor]) -> None:
        """Adds the steps of each district's formula to the builder, those of the inputs first."""
        inputs = self.builder.study.graph.inputs
        for factor in sorted(c_factors, key=lambda factor: factor.members.keys().isdisjoint(inputs)):
            self._undrawn.update(factor.members.values())
            self._formula(factor.identified.formula, _Scope(factor.context, factor.members, self.builder.weights))

    def _formula(self, formula: Formula, scope: _Scope) -> None:
        worlds = self.builder.unfolded.worlds
        formula = _without_common_marginal(formula)
        for part in formula.above:
            if isinstance(part, Conditional):
                self._conditional(part, scope)
                continue
            copies = {name: worlds.copy_of(name) for name in sorted(part.over)}
            self._undrawn.update(copies.values())
            self._formula(part.body, _Scope(scope.values | copies, scope.slots | copies, scope.weights))
        for part in formula.below:
            self._divide(part, scope)

    def _divide(self, part: Conditional | Sum, scope: _Scope) -> None:
        outer = {scope.values[name] for name in part.free}
        if self.normalised and scope.weights is self.builder.weights and outer <= self.builder.unfolded.worlds.fixed:
            return
        inner = _Scope(scope.values, {}, Weights())
        self._formula(Formula((part,)), inner)
        scope.weights.divisors.append(self.builder.add(Divisor(self.builder.integral(inner.weights, outer))))

    def _conditional(self, part: Conditional, scope: _Scope) -> None:
        """Draws each target that is not drawn yet, and weights by the likelihood of the others."""
        builder = self.builder
        slots = [scope.slots.get(name) for name in part.targets]
        outermost_inputs = builder.study.graph.nodes[part.targets[0]].is_input and scope.weights is builder.weights
        is_fresh = self._undrawn.issuperset(slots) and self._from_rows.isdisjoint(part.targets)
        if outermost_inputs and not part.given and is_fresh:
            self._from_rows |= self.factorisation.admg.district(part.targets)
            self._undrawn.difference_update(slots)
            return
        for index, (name, slot) in enumerate(zip(part.targets, slots, strict=True)):
            given = part.given + part.targets[:index]
            regime = Regime(part.regime.held, tuple(node for node in part.regime.free if node != name))
            predictors = [self._value(node, scope) for node in given]
            mechanism = builder.conditional(FactorKey(name, given, regime), predictors)
            if slot is not None and slot in self._undrawn:
                self._undrawn.remove(slot)
                builder.define(slot, Draw(mechanism, ("drawn", slot)))
                self._note_crossings(part, scope)
            else:
                noise = "weighed", next(self._turn)
                scope.weights.observed.append(builder.add(Draw(mechanism, noise, "observe", scope.values[name])))

    def _note_crossings(self, part: Conditional, scope: _Scope) -> None:
        """The front door reads a mediator that one treatment gave rise to beside another, which the data must show."""
        builder, graph = self.builder, self.builder.study.graph
        for name in sorted(part.reads - scope.slots.keys()):
            key = builder.keys.get(name)
            if key is None or part.regime.held or graph.nodes[name].written:
                continue
            reads = graph.sources(key.predictors, self.factorisation.assigned_formulas)
            if scope.slots.keys() & reads and scope.values.keys() >= reads:
                mechanism = builder.conditional(key, [self._value(node, scope) for node in key.predictors])
                scope.weights.crossings.append((name, mechanism, scope.values[name]))

    def _value(self, name: str, scope: _Scope) -> int:
        formula = self.builder.study.graph.nodes[name].formula
        if formula is None or name in self.factorisation.assigned_formulas:
            return scope.values[name]
        return self.builder.unfolded.worlds.compute(formula, lambda parent: self._value(parent, scope))


def _without_common_marginal(formula: Formula) -> Formula:
    """In a ratio of two sums over w that both hold P(w, x), P(x) cancels and leaves P(w | x)."""
    for top, bottom in product(formula.above, formula.below):
        if not (isinstance(top, Sum) and isinstance(bottom, Sum)):
            continue
        for joint in top.body.above:
            if not (isinstance(joint, Conditional) and joint in bottom.body.above):
                continue
            given = tuple(name for name in joint.targets if name not in top.over | bottom.over)
            targets = tuple(name for name in joint.targets if name in top.over & bottom.over)
            if given and targets and not joint.given and len(given + targets) == len(joint.targets):
                conditional = replace(joint, targets=targets, given=given, reads=frozenset(given))
                sums: dict[Conditional | Sum, Sum] = {}
                for total in (top, bottom):
                    parts = tuple(conditional if part == joint else part for part in total.body.above)
                    sums[total] = Sum(total.over, replace(total.body, above=parts))
                above, below = (tuple(sums.get(part, part) for part in side) for side in (formula.above, formula.below))
                return Formula(above, below)
    return formula
