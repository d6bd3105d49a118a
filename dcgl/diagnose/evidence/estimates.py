"""One estimand by four estimators, all from the same fits and the same bootstrap weights."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from math import ceil, isclose, isfinite

import torch
from torch import Tensor

from dcgl.diagnose.evidence.arms import WeightedRows
from dcgl.engine.debiasing.small_samples import Leverage, effective_rows
from dcgl.engine.evaluation import Evaluation
from dcgl.engine.intervals import Estimate, interval
from dcgl.engine.particles import Population
from dcgl.engine.plug_in import Effort
from dcgl.engine.row_subsets import Populations, RowSubset
from dcgl.engine.runner import Runner
from dcgl.estimation.dataset import Dataset
from dcgl.estimation.store import FactorStore
from dcgl.estimation.weighted import multiplier_bootstrap
from dcgl.model import terms as t
from dcgl.model.arithmetic import evaluate
from dcgl.model.censoring import censored_above
from dcgl.nn.members import Members
from dcgl.nn.seeds import generator
from dcgl.planner.results import Interval
from dcgl.planner.sweeps import Points
from dcgl.report.evidence import EffectEstimate
from dcgl.units.tensors import torch_on

UNADJUSTED, REGRESSION, WEIGHTING, DEBIASED = "unadjusted", "regression", "weighting", "debiased"
MODEL_REPLICATES = 100
"""Each runs the plan again. So many give a standard error to about 7%."""
MODEL_ROWS = 2000
"""They read a sample with about so many rows of the population asked about. Both are set by judgement."""
STEP = 1e-6
"""The step of a central difference, as a share of the value."""


@dataclass(frozen=True)
class Estimators:
    """A term that is arithmetic on means, at one point. Estimates are [1 + replicates]: the value, then replicates."""

    term: t.Term
    summands: Sequence[WeightedRows]
    point: Points
    store: FactorStore
    level: float

    def side_by_side(self) -> Iterator[EffectEstimate]:
        """The weighting estimate takes its weights as known, which tends to widen its interval."""
        shows_outcome = all(rows.shows_outcome for rows in self.summands)
        if shows_outcome and not any(rows.stage.ratios for rows in self.summands):
            yield self._estimate(UNADJUSTED, self._by_measure(_unadjusted_mean))
        yield self._estimate(REGRESSION, self._regression())
        if shows_outcome:
            yield self._estimate(WEIGHTING, self._by_measure(_weighted_mean))
        yield self._estimate(DEBIASED, self._debiased)

    def slopes(self, null: float) -> dict[t.Measure, float]:
        """The linear contrast of the measures that equals the term less `null`, at the estimates and under no effect.

        A ratio is 1 just where the difference is 0, so its coefficients are in the difference's proportions, and the
        same bias erases both. With no such contrast, these are the term's derivatives at the estimates.
        """
        values = {measure: estimate[:1] for measure, estimate in self._debiased.items()}
        others = [torch.zeros_like(next(iter(values.values()))), *values.values()]
        for moved, other in product(values, others):
            erased = values | {moved: other}
            if isclose(float(self._combined(erased)), null):
                slopes = self._derivatives(erased)
                if change := slopes[moved] * float(values[moved] - other):
                    secant = (float(self._combined(values)) - null) / change
                    if isfinite(secant):
                        return {measure: slope * secant for measure, slope in slopes.items()}
        return self._derivatives(values)

    def _derivatives(self, values: dict[t.Measure, Tensor]) -> dict[t.Measure, float]:
        slopes = {}
        for measure, value in values.items():
            step = STEP * (float(value.abs()) or 1.0)
            high, low = self._combined(values | {measure: value + value.new_tensor([step, -step])}).expand(2)
            slopes[measure] = float(high - low) / (2 * step)
        return slopes

    @cached_property
    def _debiased(self) -> dict[t.Measure, Tensor]:
        return self._by_measure(_mean_score)

    def _regression(self) -> dict[t.Measure, Tensor]:
        """The mean of the cross-fitted predictions, with the replicates of the fitted model's own value."""
        store, folds = self.store, self.store.options.folds
        members = Members(folds, min(store.dataset.members.rounds, ceil(MODEL_REPLICATES / folds)))
        fewest = min(float(effective_rows(rows.population_shares, rows.dataset)) for rows in self.summands)
        runner = Runner(store, _SampledPopulations(store, share=min(1.0, MODEL_ROWS / max(1.0, fewest))))
        evaluation = Evaluation(runner, Effort(members, generator(store.options.seed).initial_seed()))
        estimates = {}
        for measure, value in self._by_measure(_mean_prediction).items():
            if censored_above(store.study.graph, t.names_in(measure, ())):
                # Those predictions move each time to the middle of its period, which only the correction undoes.
                whole = Evaluation(Runner.of(store), replace(evaluation.effort, members=Members(folds)))
                value = whole.untargeted(measure, self.point).mean()
            fitted = evaluation.untargeted(measure, self.point).expand(members.size, 1)[:, 0]
            estimates[measure] = value + torch.cat([fitted[:1], fitted[folds:]]) - fitted[0]
        return estimates

    def _by_measure(self, estimator: Callable[[WeightedRows], Tensor]) -> dict[t.Measure, Tensor]:
        estimates: dict[t.Measure, Tensor] = {}
        for rows in self.summands:
            estimates[rows.measure] = estimator(rows) + estimates.get(rows.measure, 0)
        return estimates

    def _combined(self, measures: Mapping[t.Measure, Tensor]) -> Tensor:
        def leaf(part: t.Term) -> Tensor:
            if isinstance(part, t.Swept):
                return torch.as_tensor(self.point.values[part.name], device=self.store.device)
            assert isinstance(part, t.Measure)
            return measures[part]

        return evaluate(torch_on(self.store.device), self.term, leaf)

    def _estimate(self, name: str, measures: Mapping[t.Measure, Tensor]) -> EffectEstimate:
        values = self._combined(measures)[:, None]
        estimate = Estimate(values[0], torch.zeros_like(values[0]), values[1:])
        low, high = interval(estimate, self.level, self.store.dataset.units)[0].tolist()
        ends: Interval | None = (low, high) if isfinite(low) and isfinite(high) else None
        return EffectEstimate(name, float(values[0]), ends)


@dataclass
class _SampledPopulations(Populations):
    """A share of the records. Unless clusters decide them, their bootstrap weights are shrunk to vary as all would."""

    share: float = 1.0

    def of(self, cells: tuple[str, ...], members: Members, subset: RowSubset | None) -> Population:
        if (cells, members) not in self.made:
            whole = self.store.dataset
            records = whole.sample(whole.showing([]), max(MODEL_ROWS, round(self.share * len(whole))))
            scale = (len(records) / len(whole)) ** 0.5 if whole.cluster is None else 1.0
            multipliers = whole.multipliers[: members.replicates, records] * scale
            sample = whole.subset(records, multipliers)
            self.made[cells, members] = Population.of(cells, sample, members)
        return self.made[cells, members]


def _weighted_mean(rows: WeightedRows) -> Tensor:
    """[1 + replicates]: the inverse probability weighted mean, with weights that add up to 1 (Hájek's estimator)."""
    value = rows.shares @ rows.outcomes
    influence = rows.shares * (rows.outcomes - value) * Leverage.of(rows.shares, rows.dataset).inflation
    return _with_replicates(value, influence, rows.dataset)


def _unadjusted_mean(rows: WeightedRows) -> Tensor:
    """The plain mean in each stratum of the treatment, averaged by the strata's weights. Both have their errors."""
    shares, strata = rows.unadjusted_shares, rows.strata
    value = shares @ rows.outcomes
    means = (strata.bincount(shares * rows.outcomes) / strata.bincount(shares)).nan_to_num(0, 0, 0)[strata]
    influence = shares * (rows.outcomes - means) + rows.shares * (means - value)
    return _with_replicates(value, influence * Leverage.of(shares, rows.dataset).inflation, rows.dataset)


def _mean_score(rows: WeightedRows) -> Tensor:
    """[1 + replicates]: the mean of the doubly robust scores, which is the one-step (AIPW) estimator."""
    weight = rows.dataset.weight
    scores, evidence = (
        column[rows.point].nan_to_num(0, 0, 0) for column in (rows.summand.scores, rows.summand.evidence)
    )
    value = weight @ scores / (weight @ evidence)
    return _with_replicates(value, weight * (scores - value * evidence) / (weight @ evidence), rows.dataset)


def _mean_prediction(rows: WeightedRows) -> Tensor:
    """The mean of the cross-fitted predictions over the population asked about."""
    weight = rows.dataset.weight
    return weight @ rows.summand.regression[rows.point] / (weight @ rows.summand.population[rows.point])


def _with_replicates(value: Tensor, influence: Tensor, dataset: Dataset) -> Tensor:
    return torch.cat([value[None], value + multiplier_bootstrap(dataset.multipliers, influence)])
