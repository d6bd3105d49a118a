"""Gathers the evidence for an answer, from the store whose fits gave it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import isfinite

import numpy as np
import torch

from dcgl.diagnose.effects import Effect, effects_in
from dcgl.diagnose.evidence.arms import WeightedRows, arms_among, described, treatments_of
from dcgl.diagnose.evidence.balance import balance
from dcgl.diagnose.evidence.estimates import DEBIASED, REGRESSION, Estimators
from dcgl.diagnose.evidence.methods import Methods
from dcgl.diagnose.evidence.sensitivity import BiasBound
from dcgl.diagnostics import Log, listed
from dcgl.engine.answering import answer, diagnosed_design, points_of
from dcgl.engine.row_scores import RowScores, row_scores
from dcgl.estimation.store import FactorStore
from dcgl.model import terms as t
from dcgl.model.graph import Query
from dcgl.model.printer import show
from dcgl.planner.answer import AnswerData
from dcgl.planner.captioning import no_effect
from dcgl.planner.estimand import Estimand
from dcgl.planner.influence.derivation import ONE_STEP, PLUG_IN
from dcgl.planner.resolver import resolve
from dcgl.planner.results import Result
from dcgl.planner.sweeps import Points
from dcgl.planner.term_builder import in_actual_world
from dcgl.report.evidence import Comparison, EffectEstimate, QueryEvidence, Sensitivity
from dcgl.report.tables import spaced

# How much is shown, by judgement.
MAX_POINTS = 8
FEW_POINTS = 5
"""A longer sweep has evidence at so many of its points, evenly spaced."""
NO_DATA = "there is none, since the fit's data is not at hand; pass --data"


def is_effect(query: Query) -> bool:
    """Whether it sets a node or is a contrast, and is about a population: no sample, attribution or single rows."""
    parts = query.parts
    if query.is_sample or any(isinstance(part, t.RowsOf | t.Attribution) for part in parts):
        return False
    return no_effect(query.term) is not None or any(isinstance(part, t.Assignment) for part in parts)


@torch.no_grad()
def evidence_for(query: Query, estimand: Estimand, answered: AnswerData, store: FactorStore) -> QueryEvidence:
    """For an answer that is not refused, or whose design has something to show."""
    table = store.study.table
    if not store.has_rows:
        return QueryEvidence(query.name, design=answered.design, notes=(NO_DATA,))
    of_answer = AnswerComparisons(query, estimand, answered, store)
    methods = Methods(query, estimand, answered, store, of_answer.refitted).paragraph() if answered.results else ""
    if table is None or (answered.results and answered.estimator is None):
        return QueryEvidence(query.name, methods=methods)
    clusters = None if table.clusters is None else store.raw_dataset.units
    design = diagnosed_design(query, estimand, store) if estimand.designs else answered.design
    comparisons = of_answer.comparisons()
    notes = of_answer.notes(comparisons)
    return QueryEvidence(query.name, table.size, table.excluded, clusters, comparisons, design, methods, notes)


def sensitivity_of(effect: Effect, store: FactorStore, log: Log) -> Sensitivity | None:
    """The sensitivity analysis of an effect that no query asks for, such as one between two points of a sweep."""
    query = Query(effect.cause_label, effect.outcome.span, effect.contrast(store.study))
    with log.catching():
        estimand = resolve(query, store.planner_for(()), Log())
        if estimand.term is not None:
            comparisons = AnswerComparisons(query, estimand, answer(query, estimand, store), store).comparisons()
            results = filter(None, (comparison.sensitivity for comparison in comparisons))
            return next((replace(result, query=None) for result in results), None)
    return None


@dataclass(frozen=True)
class AnswerComparisons:
    """The arms, balance, other estimates and sensitivity of one answer, at some points of its sweep."""

    query: Query
    estimand: Estimand
    answer: AnswerData
    store: FactorStore

    def comparisons(self) -> tuple[Comparison, ...]:
        if not self._summands:
            return ()
        comparisons = (self._comparison(point, self.answer.results[index]) for point, index in enumerate(self._indices))
        return tuple(filter(None, comparisons))

    def notes(self, comparisons: Sequence[Comparison]) -> tuple[str, ...]:
        """What the comparisons leave out, and why."""
        if self.estimand.designs or not is_effect(self.query):
            return ()
        if not comparisons:
            return ("no arms are shown: the answer is not a comparison of weighted sets of rows",)
        notes = []
        has_sensitivity = any(comparison.sensitivity for comparison in comparisons)
        if len(comparisons) < len(self.answer.results):
            notes.append(f"shown at {len(comparisons)} of its {len(self.answer.results):,} points")
        if comparisons[0].balance and not self._is_of_means:
            notes.append("other estimators and the sensitivity are given for means and probabilities alone")
        elif comparisons[0].estimates and self._null is not None and not has_sensitivity:
            notes.append("no sensitivity is given: that needs one adjustment, and one outcome that the rows show")
        return tuple(notes)

    @property
    def refitted(self) -> set[str]:
        """The nodes whose fits were made again with more capacity."""
        return {key.target for _, summand in self._summands for key in summand.nuisances.high_capacity}

    @cached_property
    def _leaves(self) -> list[t.Term]:
        """The parts of the estimand that are not arithmetic."""
        term = self.estimand.term
        parts = t.walk(term, (t.Measure, t.Reduce, t.DesignTerm)) if term else ()
        arithmetic = (t.Op, t.Const, t.Swept, t.Lookup)
        return list(dict.fromkeys(part for part in parts if not isinstance(part, arithmetic)))

    @property
    def _is_of_means(self) -> bool:
        return all(isinstance(leaf, t.Measure) and leaf.kind in ("E", "P") for leaf in self._leaves)

    @property
    def _null(self) -> float | None:
        return no_effect(self.query.term)

    @cached_property
    def _indices(self) -> list[int]:
        size = len(self.answer.results)
        return spaced(size, size if size <= MAX_POINTS else FEW_POINTS)

    @cached_property
    def _points(self) -> Points:
        return points_of(self.query, self.estimand, self.store).take(np.array(self._indices))

    @cached_property
    def _summands(self) -> list[tuple[t.Measure, RowScores]]:
        """The scores of every measure's summands, or none. A quantile or a variance has the weights of the mean."""
        if not (self.answer.results and self.answer.estimator and is_effect(self.query)) or self.store.fits_latents:
            return []
        summands = []
        for leaf in self._leaves:
            if not isinstance(leaf, t.Measure) or leaf.kind.endswith("density"):
                return []
            mean = leaf if leaf.kind == "P" else replace(leaf, kind="E", args=leaf.args[:1])
            if not (scores := row_scores(mean, self.store, self._points, as_answered=True)):
                return []
            summands += [(leaf, summand) for summand in scores]
        return summands if len({id(summand.dataset) for _, summand in summands}) == 1 else []

    def _comparison(self, point: int, result: Result) -> Comparison | None:
        summands = [WeightedRows(measure, summand, point) for measure, summand in self._summands]
        is_exact = result.interval == (result.value, result.value)
        if is_exact or not (isinstance(result.value, float) and (arms := arms_among(summands))):
            return None
        if len(arms) == 1 and not treatments_of(arms):
            return None
        estimates, sensitivity = tuple[EffectEstimate, ...](), None
        if self._is_of_means and treatments_of(arms):
            assert self.estimand.term is not None
            at = self._points.take(np.array([point]))
            estimators = Estimators(self.estimand.term, summands, at, self.store, self.answer.level)
            all_four = (self._as_answered(estimate, result) for estimate in estimators.side_by_side())
            estimates = tuple(estimate for estimate in all_four if isfinite(estimate.value))
            if self._null is not None and (bound := BiasBound.of(summands, estimators.slopes(self._null))):
                sensitivity = self._sensitivity(bound, arms, result)
        shown = described(arms), balance(arms), estimates, sensitivity
        return Comparison(result.at, result.value, result.interval, result.p_value, *shown)

    def _as_answered(self, estimate: EffectEstimate, result: Result) -> EffectEstimate:
        """The answer stands for its own estimator, since its interval allows for more."""
        used = self.answer.estimator or ""
        estimator = DEBIASED if PLUG_IN not in used else REGRESSION if ONE_STEP not in used else None
        if estimate.estimator != estimator:
            return estimate
        assert isinstance(result.value, float)
        return replace(estimate, value=result.value, interval=result.interval, is_answer=True)

    def _sensitivity(self, bound: BiasBound, arms: Sequence[WeightedRows], result: Result) -> Sensitivity | None:
        if result.interval is None:
            return None
        assert isinstance(result.value, float) and self._null is not None
        causes = treatments_of(arms)
        effects = [effect for effect in effects_in([self.query], self.store.study) if effect.cause in causes]
        outcomes = [effect.outcome_label for effect in effects] or [arms[0].stage.nodes[-1]]
        if arms[0].measure.kind == "P":
            outcomes = [listed(show(in_actual_world(event)) for event in arms[0].measure.args)]
        cause = listed(causes)
        codes = [arm.level(causes[0]) for arm in arms]
        levels = tuple(dict.fromkeys(arms[0].decoded(causes[0], code) for code in codes if code is not None))
        if len(causes) == 1 and len(levels) == 2 and None not in codes:
            cause = Effect(cause, levels, self.query.term, None).cause_label
        sensitivity = bound.sensitivity(cause, outcomes[0], result.value, result.interval, self._null)
        return replace(sensitivity, query=self.query.name, at=result.at)
