"""The summands of an estimand as weighted sets of rows: who is compared with whom, and how well they overlap."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from dcgl.diagnostics import in_natural_order, listed
from dcgl.engine.debiasing.small_samples import effective_rows
from dcgl.engine.row_scores import RowScores
from dcgl.estimation.dataset import Dataset
from dcgl.estimation.weighted import quantiles
from dcgl.identify.worlds import Known
from dcgl.model import terms as t
from dcgl.model.arithmetic import decode
from dcgl.model.censoring import censored_above
from dcgl.model.domains import Domain
from dcgl.model.printer import show, show_level, show_name
from dcgl.planner.influence.plans import Stage
from dcgl.report.evidence import ArmSummary, Propensities

# These are set by judgement.
HISTOGRAM_BINS = 20
MAX_DOSE_BINS = 50
ROWS_PER_DOSE_BIN = 25


@dataclass(frozen=True, eq=False)
class WeightedRows:
    """One summand of a measure, at one point of the sweep. Tensors are [records], and shares add up to 1."""

    measure: t.Measure
    summand: RowScores
    point: int

    @property
    def dataset(self) -> Dataset:
        return self.summand.dataset

    @property
    def stage(self) -> Stage:
        """The stage of the influence function whose rows show the outcome."""
        return self.summand.influence.stages[self.summand.influence.outcome]

    @property
    def is_adjusted(self) -> bool:
        """Whether fitted models have a part in it. Otherwise it is a mean of the rows."""
        return len(self.summand.influence.stages) > 1

    @property
    def shows_outcome(self) -> bool:
        """Whether `outcomes` are the rows' own. A censored row does not show its time."""
        graph = self.summand.nuisances.store.study.graph
        return self.stage.is_observed and not censored_above(graph, t.names_in(self.measure, ()))

    @property
    def treatments(self) -> list[str]:
        return [treatment.node for treatment in self.stage.treatments]

    @cached_property
    def outcomes(self) -> Tensor:
        return self.summand.outcomes[self.point].nan_to_num(0, 0, 0)

    @cached_property
    def shares(self) -> Tensor:
        """Under the estimator's weights."""
        return _shares(self.summand.weights[self.point] * self.dataset.weight)

    @cached_property
    def population_shares(self) -> Tensor:
        """In the population that the measure is about."""
        return _shares(self.summand.population[self.point] * self.dataset.weight)

    @cached_property
    def is_member(self) -> Tensor:
        return self.shares != 0

    @cached_property
    def unadjusted_shares(self) -> Tensor:
        """The weights averaged within the `strata`, so that they read no covariate.

        In an arm of one level they are equal. For a dose they are its kernel, and for a shift the ratio of the shifted
        density to the observed one.
        """
        if not self.is_adjusted:
            return self.shares
        weight = self.dataset.weight * self.is_member
        return _shares(weight * (self.strata.bincount(self.shares) / self.strata.bincount(weight))[self.strata])

    @cached_property
    def strata(self) -> Tensor:
        """A number for each combination of the treatments' values. A dose is cut at quantiles."""
        weight = self.dataset.weight * self.is_member
        strata = torch.zeros_like(self.dataset.fold)
        bins = int((self.dataset.count @ self.is_member.double() / ROWS_PER_DOSE_BIN).clamp(2, MAX_DOSE_BINS))
        for name in self.treatments:
            values = self.dataset.values[name].nan_to_num(0)
            if not self.domain(name).levels:
                values = torch.bucketize(values, quantiles(values, weight, weight.new_tensor(range(1, bins)) / bins))
            levels, which = values.unique(return_inverse=True)
            strata = (strata * len(levels) + which).unique(return_inverse=True)[1]
        return strata

    def domain(self, name: str) -> Domain:
        return self.summand.nuisances.store.study.domains[name]

    def level(self, name: str) -> float | None:
        """The code of the value that all its rows have, if they have but one."""
        values = self.dataset.values[name][self.is_member]
        return float(values[0]) if len(values) and (values == values[0]).all() else None

    def decoded(self, name: str, code: float) -> t.Level:
        return decode(torch.tensor([code], dtype=torch.float64), self.domain(name).date)[0]

    def equation(self, name: str, code: float) -> str:
        return f"{show_name(name)} = {show_level(self.decoded(name, code))}"


def arms_among(summands: Sequence[WeightedRows]) -> list[WeightedRows]:
    """The summands that differ in their weights, and are about an outcome rather than a constant or a cost."""
    graph = summands[0].summand.nuisances.store.study.graph
    affected = graph.descendants(treatments_of(summands))
    arms: list[WeightedRows] = []
    for rows in summands:
        is_outcome = not rows.summand.influence.is_constant and (not affected or affected & set(rows.stage.nodes))
        if is_outcome and rows.is_member.any() and not any(torch.allclose(rows.shares, arm.shares) for arm in arms):
            arms.append(rows)
    return arms


def treatments_of(summands: Sequence[WeightedRows]) -> list[str]:
    return list(dict.fromkeys(name for rows in summands for name in rows.summand.influence.propensities))


def covariates_of(arms: Sequence[WeightedRows]) -> list[str]:
    """What the estimator adjusts for, and no treatment affects."""
    graph = arms[0].summand.nuisances.store.study.graph
    names = {name for arm in arms if arm.is_adjusted for name in arm.stage.history}
    names -= graph.descendants(treatments_of(arms))
    return in_natural_order(graph.ordered(names & arms[0].dataset.values.keys()))


def described(arms: Sequence[WeightedRows]) -> tuple[ArmSummary, ...]:
    """Each arm's label, rows, effective sample size, largest weight and propensities."""
    dataset, chances = arms[0].dataset, _chances(arms)
    return tuple(
        ArmSummary(
            _label(arm, arms),
            round(float(dataset.count @ arm.is_member.double())),
            float(effective_rows(arm.shares, dataset)),
            float((arm.shares / dataset.count).max()),
            _propensities(arm, *chances) if chances else None,
        )
        for arm in arms
    )


def _label(arm: WeightedRows, arms: Sequence[WeightedRows]) -> str:
    """Its treatments, and its evidence if the arms differ in that."""
    parts = []
    for name in treatments_of(arms):
        if (code := arm.level(name)) is not None:
            parts.append(arm.equation(name, code))
        elif name in arm.treatments:
            parts.append(_assignment(name, arm, arms))
        elif not arm.stage.ratios:
            parts.append(f"{show_name(name)} as observed")
    if not parts or len({other.measure.evidence for other in arms}) > 1:
        parts += map(show, arm.measure.evidence)
    label = ", ".join(dict.fromkeys(parts)) or "all rows"
    mediators = listed(show_name(key.target) for key in arm.stage.ratios)
    return f"{label}, reweighted by {mediators}" if mediators else label


def _assignment(name: str, arm: WeightedRows, arms: Sequence[WeightedRows]) -> str:
    """What the arm's treatment is set to, where its rows differ in that: a dose, or a rule."""
    treatment = next(treatment for treatment in arm.stage.treatments if treatment.node == name)
    if isinstance(step := arm.stage.plan.steps[treatment.value], Known):
        return f"{show_name(name)} near {show(step.term)}"
    parts = (part for part in t.assignments_in(arm.measure) if part.node == name)
    rules = list(dict.fromkeys(part for part in parts if not isinstance(part.value, t.Const | t.Swept)))
    # Summands come in the order in which they are written.
    peers = [
        peer for peer in arms if peer.measure == arm.measure and name in peer.treatments and peer.level(name) is None
    ]
    return show(rules[peers.index(arm)]) if len(rules) == len(peers) else f"{show_name(name)} as it is set"


def _chances(arms: Sequence[WeightedRows]) -> tuple[str, Tensor] | None:
    """The propensity of the first arm's level, or of the last level if that arm has several; with that event's text."""
    weighted = next((arm for arm in arms if arm.treatments), None)
    if weighted is None or len(treatments_of(arms)) > 1:
        return None
    name = weighted.treatments[0]
    code = arms[0].level(name)
    code = float(weighted.dataset.values[name].nan_to_num(-torch.inf).max()) if code is None else code
    chances = weighted.summand.propensity(name, code)
    return None if chances is None else (weighted.equation(name, code), chances)


def _propensities(arm: WeightedRows, event: str, chances: Tensor) -> Propensities:
    chances, counts = chances[arm.is_member], arm.dataset.count[arm.is_member]
    (median,) = quantiles(chances, counts, chances.new_tensor([0.5])).tolist()
    bins = (chances * HISTOGRAM_BINS).long().clamp(0, HISTOGRAM_BINS - 1)
    histogram = bins.bincount(counts / counts.sum(), HISTOGRAM_BINS)
    return Propensities(event, float(chances.min()), median, float(chances.max()), tuple(histogram.tolist()))


def _shares(weights: Tensor) -> Tensor:
    weights = weights.nan_to_num(0, 0, 0)
    return (weights / weights.sum()).nan_to_num(0, 0, 0)
