"""Turns each identified measure into the plans for its plug-in value, and the influence functions that debias it."""

from collections.abc import Collection
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property

from dcgl.data.study import Study
from dcgl.identify.events import Events, RowNodes, unfold
from dcgl.identify.explicit import explicit, predictors_of
from dcgl.identify.factorisation import Factorisation
from dcgl.identify.formulas import Regime
from dcgl.identify.judge import Judge
from dcgl.identify.projection import Nodes, admg_of, project
from dcgl.identify.tian import Identifier, pillow
from dcgl.model import terms as t
from dcgl.model.options import Options
from dcgl.planner.builder import Builder
from dcgl.planner.expansion import FormulaExpansion
from dcgl.planner.guards import combination_guard, value_guard
from dcgl.planner.influence.derivation import Influence, influence_of
from dcgl.planner.plan import FactorKey, Guard, Plan, Strategy

_Built = tuple[Plan, Plan | None, list[Guard]]
"""A plan, that of its evidence alone if it is for a density, and its guards."""


@dataclass
class Planner:
    """Makes the plans and the influence functions of one study's measures."""

    study: Study
    fits_latents: bool = False
    """Whether the latents are fitted and taken as true, which makes them nodes like any other."""
    finite: Collection[FactorKey] = ()
    """The factors whose unit has turned out to have finitely many levels."""
    _identifiers: dict[tuple[Study, Nodes], Identifier] = field(default_factory=dict, init=False, repr=False)
    _influences: dict[tuple[t.Measure, Options], list[Influence]] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def observed(self) -> Study:
        """The study whose nodes get factors."""
        return self.study if self.fits_latents else project(self.study)

    @cached_property
    def keys(self) -> dict[str, FactorKey]:
        """Each learned node's own factor, for those that the data shows. A confounded node's has more than parents."""
        study, keys = self.observed, {}
        admg, settable = admg_of(study), frozenset().union(*study.regimes)
        for name, node in study.graph.nodes.items():
            if node.is_written or node.is_input:
                continue
            district = admg.district([name])
            given = pillow(study.graph, admg, name, district) if len(district) > 1 else predictors_of(node, study.graph)
            if study.table and not self.fits_latents:
                given = tuple(other for other in given if other in study.table.values)
            regime = Regime(free=admg.ordered(district & settable - {name}))
            if any(regime.admits(row) and name not in row for row in study.regimes):
                keys[name] = FactorKey(name, given, regime)
        return keys

    def judge(self, settings: dict[str, object] | None = None) -> Judge:
        options = self.study.graph.options.updated(settings or {})
        return Judge(self.study, self.observed, options, self.fits_latents, self._identifiers)

    def knowing(self, finite: Collection[FactorKey]) -> "Planner":
        """A copy that may enumerate the draws of these factors, which were found to have finitely many levels."""
        known = copy(self)
        known.finite = finite
        return known

    @cached_property
    def with_latents(self) -> "Planner":
        """The planner for `assuming model`."""
        study = explicit(self.study)
        data = study.graph.data and replace(study.graph.data, where=None)
        return Planner(replace(study, graph=replace(study.graph, data=data)), fits_latents=True)

    def strategy(self, measure: t.Measure, rows: RowNodes, synthetic: bool = False) -> Strategy:
        """The plans and guards of a measure that is not refused. `synthetic` draws inputs from their fitted density."""
        derivation = self.judge().measure(measure, rows)
        parts, guards = derivation.parts, []
        study, unfolded = parts[0].study, parts[0].unfolded
        plans: tuple[Plan, ...]
        alone: Plan | None
        if derivation.divisor:
            plans = (self._total(parts[0]),)
            alone = self._total(derivation.divisor)
            unfolded, evidence = unfold(measure, rows, study), Events()
        else:
            built = self._summed(parts, synthetic)
            plans = tuple(plan for plan, _, _ in built)
            alone = built[0][1]
            guards = [guard for _, _, of_plan in built for guard in of_plan]
            evidence = _relevant_evidence(parts)
        if factors := [key for plan in plans for key in plan.factors]:
            guards += value_guard(Builder(study, self.keys, self.finite, unfolded), factors, evidence)
        if measure.kind != "sample":
            assigned = study.graph.ordered(unfolded.assigned)
            plans = tuple(replace(plan, assigned=assigned) for plan in plans)
            alone = alone and replace(alone, assigned=assigned)
        return Strategy(plans, alone, tuple(guards))

    def influences(self, measure: t.Measure, rows: RowNodes, options: Options) -> list[Influence]:
        """The influence function of each summand of a measure that is not refused; none if the model must answer."""
        return [] if self.is_about_one_unit(measure, rows, options) else self._derived(measure, rows, options)

    def is_about_one_unit(self, measure: t.Measure, rows: RowNodes, options: Options) -> bool:
        """Whether the model must answer only because the evidence is too exact for any rows to be like it."""
        return any(summand.is_one_unit for summand in self._derived(measure, rows, options))

    def _derived(self, measure: t.Measure, rows: RowNodes, options: Options) -> list[Influence]:
        if rows or self.fits_latents or measure.kind == "sample" or self.study.table is None:
            return []
        if (measure, options) not in self._influences:
            # A model's own value of a policy that was learned beside it is too high, whatever form it has been given.
            summands = self.row_influences(measure, None if self.study.graph.policies_in(measure) else options)
            self._influences[measure, options] = summands if any(summand.reads_rows for summand in summands) else []
        return self._influences[measure, options]

    def row_influences(self, measure: t.Measure, options: Options | None = None) -> list[Influence]:
        """The influence function of every summand, or none if one lacks it.

        With `options`, one that is to be answered by a linear conditioner or a declared family lacks it too.
        """
        derivation = self.judge().measure(measure, {})
        parts = () if derivation.divisor or derivation.judgement.verdict == "refused" else derivation.parts
        summands = [influence for part in parts if (influence := self._influence(part, options))]
        return summands if len(summands) == len(parts) else []

    def _influence(self, part: Factorisation, options: Options | None) -> Influence | None:
        """One summand's influence function. Evidence on the actual world picks its rows, even if it is irrelevant."""
        builder = Builder(part.study, self.keys, (), part.unfolded)
        worlds = part.unfolded.worlds
        is_experiment = part.study.regimes != [frozenset()]
        if part.changed or is_experiment:
            assert isinstance(part.c_factors, list)
            FormulaExpansion(builder, part, True).expand(part.c_factors)
        evidence = part.unfolded.evidence
        relevant = _relevant_evidence([part])
        dropped = worlds.instances(worlds.ancestors(set(evidence.steps) - set(relevant.steps)))
        is_actual = all(number == worlds.unpinned(instance.node) for number, instance in dropped.items())
        keeps_all = is_actual and not (is_experiment or (part.changed and part.c_factors))
        return influence_of(builder, part, evidence if keeps_all else relevant, options)

    def _summed(self, parts: tuple[Factorisation, ...], synthetic: bool) -> list[_Built]:
        """One plan for all the summands, unless each takes a formula of its own, or is exact only on its own."""
        if len(parts) > 1 and any(part.c_factors for part in parts):
            return [self._planned([part], False, synthetic) for part in parts]
        whole = self._planned(list(parts), True, synthetic)
        if len(parts) > 1 and whole[0].is_random and all(draw.levels for draw in whole[0].draws if draw.uniforms):
            apart = [self._planned([part], False, synthetic) for part in parts]
            return [whole] if any(plan.is_random for plan, _, _ in apart) else apart
        return [whole]

    def _planned(self, parts: list[Factorisation], whole: bool, synthetic: bool) -> _Built:
        unfolded = parts[0].unfolded
        builder = self._builder(parts[0], normalised=True)
        kind = unfolded.measure.kind
        targets = unfolded.targets if whole else [*parts[0].roots]
        evidence = builder.place_inputs(targets, _relevant_evidence(parts), unfolded.point, synthetic)
        plan = builder.plan(targets, [evidence, unfolded.point], close=kind in ("E", "P"), branch=kind != "sample")
        alone = builder.plan([], [evidence]) if kind.endswith("density") else None
        return plan, alone, combination_guard(builder, plan, evidence)

    def _total(self, part: Factorisation) -> Plan:
        """The plan whose total weight is the probability of some events."""
        builder = self._builder(part, normalised=False)
        builder.place_inputs([], Events(), part.unfolded.point)
        return builder.plan([], [part.unfolded.point])

    def _builder(self, part: Factorisation, normalised: bool) -> Builder:
        builder = Builder(part.study, self.keys, self.finite, part.unfolded)
        assert isinstance(part.c_factors, list)
        FormulaExpansion(builder, part, normalised).expand(part.c_factors)
        return builder


def _relevant_evidence(parts: Collection[Factorisation]) -> Events:
    """The evidence that bears on the targets, and any other that the model could show to be impossible."""
    first = next(iter(parts))
    relevant = set().union(*(part.relevant for part in parts))
    worlds, evidence, nodes = first.unfolded.worlds, first.unfolded.evidence, first.study.graph.nodes
    has_formulas = any(part.c_factors for part in parts)

    def is_kept(number: int, fallible: bool = False) -> bool:
        if number in relevant:
            return True
        value = evidence.exact.get(number, number)
        upstream = [nodes[instance.node] for instance in worlds.instances(worlds.ancestors([number, value])).values()]
        entangled = any(first.is_confounded(node.name) or (node.is_input and has_formulas) for node in upstream)
        unshown = any(all(node.name in regime for regime in first.study.regimes) for node in upstream)
        return not (entangled or unshown) and (fallible or any(node.is_written for node in upstream))

    return Events(
        {number: value for number, value in evidence.exact.items() if is_kept(number)},
        {number: bounds for number, bounds in evidence.ranges.items() if is_kept(number)},
        [number for number in evidence.filters if is_kept(number, fallible=True)],
        [number for number in evidence.jacobians if number in relevant or number in worlds.fixed],
    )
