"""Hazard regressions: of a censored node, and of being censored.

The values are cut into periods with equally many events, and the learners regress whether a row has its event in a
period that it reaches on its predictors and the period: pooled logistic regression (Efron 1988), with whatever terms
held-out rows call for. So hazards need not be proportional. A row that is censored within a period counts for the part
of it that it was seen, as in the actuarial life table. Within a period, events are spread as Kaplan and Meier's are.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from math import nan, prod

import numpy as np
import torch
from torch import Tensor

from dcgl.arrays import Flags, Floats
from dcgl.data.study import Study
from dcgl.estimation.baseline_hazard import BaselineHazard
from dcgl.estimation.crossfit import CrossFit
from dcgl.estimation.dataset import Dataset
from dcgl.estimation.learners.selection import regress
from dcgl.estimation.learners.task import Task
from dcgl.model.censoring import censored_in, indicator_of
from dcgl.model.domains import CONTINUOUS, of_levels
from dcgl.model.options import Options
from dcgl.nn.chunks import chunks
from dcgl.nn.encoding import Encoding
from dcgl.nn.factor import Factor, Quality
from dcgl.nn.hazard import HazardFactor
from dcgl.nn.members import Members
from dcgl.nn.predictor import Predictor
from dcgl.nn.seeds import generator, uniform
from dcgl.parallel import Progress
from dcgl.planner.inputs import has_enough_rows
from dcgl.planner.plan import FactorKey
from dcgl.stats.cells import cells_of
from dcgl.stats.survival import KaplanMeier, in_emptied_group
from dcgl.units import Moments
from dcgl.units.hazard import as_recorded
from dcgl.units.scores import below

# These sizes are local heuristics, set by judgement.
MAX_PERSON_PERIODS, MAX_WITHOUT_SEARCH = 2**16, 2**19
"""About how many person-periods are sampled for a regression: with a search for terms, and for a table or a line."""
JITTER = 0.01
"""What is added to the period as a number, at most. Were it whole, the learners would search it for effects of its own,
which the period as a name has already."""
LEAST_CENSORED = 20
"""With fewer censored rows, the chance of being censored is taken to be the same for all."""
MAX_SCORED = 4096
"""On how many records the held-out likelihood is measured."""

PERIOD, TREND, EVENT = "`period`", "`trend`", "`event`"
"""The columns of a person-period: its index as a name and as a number, and whether the event is in it. No node's name
holds a backtick."""


@dataclass(frozen=True)
class HazardProblem:
    """A censored node given some predictors, in the records that have `weight`."""

    key: FactorKey
    study: Study
    dataset: Dataset
    weight: Tensor
    options: Options
    progress: Progress

    def factor(self) -> CrossFit[Factor]:
        """The node's distribution. Within strata it is not cross-fitted, so that answers are exactly Kaplan-Meier's."""
        fit = self._fit(of_censoring=False)
        sample = self.dataset.sample(self.weight > 0, MAX_SCORED)
        loglk, indicator = torch.zeros_like(self.weight), self.dataset.values.get(indicator_of(self.key.target))
        for fold in range(self.dataset.members.folds):
            rows = sample[self.dataset.fold[sample] == fold]
            unit = fit.without(fold)(self._predictors(rows), {}, Members())
            recorded = as_recorded(unit, None if indicator is None else indicator[rows, None])
            loglk[rows] = recorded.loglk(self.dataset.values[self.key.target][rows, None]).flatten()
        fit.whole.quality = Quality(float(self.weight @ loglk / self.weight[sample].sum()), 0.0)
        return fit if self._strata is None else CrossFit(fit.whole)

    def chances_of_staying(self, ends: Tensor) -> Tensor:
        """[records, ends + 1]: the held-out chance that a record is not censored before each of the `ends`, and last,
        before its own value. Within strata it is the Kaplan-Meier estimate."""
        values = self.dataset.values[self.key.target].nan_to_num()
        times = torch.column_stack([ends.expand(len(values), -1), values])
        chances = torch.ones_like(times)
        is_lost = self._is_lost
        if self.is_stratified:
            strata = np.zeros_like(self._values) if self._strata is None else self._strata
            for stratum in np.unique(strata):
                among = strata == stratum
                curve = KaplanMeier.of(self._values[among], is_lost[among], self._weights[among], ties_at_risk=False)
                rows = self._rows[torch.as_tensor(among, device=times.device)]
                chances[rows] = times.new_tensor(curve.at_least(times[rows].cpu().numpy()))
            return chances
        # Splines alone, as for the chance that a cell is missing: the other learners take several times as long.
        fit = replace(self, options=self.options.updated({"conditioner": "splines"}))._fit(of_censoring=True)
        for fold in range(self.dataset.members.folds):
            in_fold = self._rows[self.dataset.fold[self._rows] == fold]
            for rows in (in_fold[chunk] for chunk in chunks(len(in_fold), times.shape[1])):
                unit = fit.without(fold)(self._predictors(rows), {}, Members()).ranked
                chances[rows] = below(-unit.scores(times[None, rows])[0])[0]
        return chances

    def person_periods(self) -> Dataset:
        """The records to which the node's hazard is fitted."""
        return self._person_periods(self._baseline(of_censoring=False), of_censoring=False)

    def past_follow_up(self, times: Tensor) -> Tensor:
        """[records, times]: whether a record has a level of some predictor whose rows are never followed so long.

        A regression of being censored would smooth over the end of such a group's follow-up.
        """
        is_past = self.weight.new_zeros(len(self.weight), len(times), dtype=torch.bool)
        for name in (name for name in self.key.predictors if self.study.domains[name].levels):
            levels = self._in_rows(self.dataset.values[name])
            in_group = in_emptied_group(self._values, levels, self._counts, times.cpu().numpy())
            is_past[self._rows] |= torch.as_tensor(in_group, device=times.device)
        return is_past

    @cached_property
    def is_stratified(self) -> bool:
        """Whether the chance of being censored needs no regression."""
        return self._strata is not None or bool(self._counts @ self._is_lost < LEAST_CENSORED)

    @cached_property
    def _rows(self) -> Tensor:
        return self.weight.nonzero()[:, 0]

    @cached_property
    def _values(self) -> Floats:
        return self._in_rows(self.dataset.values[self.key.target])

    @cached_property
    def _weights(self) -> Floats:
        return self._in_rows(self.weight)

    @cached_property
    def _counts(self) -> Floats:
        return self._in_rows(self.dataset.count)

    @cached_property
    def _is_censored(self) -> Flags:
        return self._in_rows(censored_in(self.dataset.values, [self.key.target]))

    @cached_property
    def _is_lost(self) -> Flags:
        """Censored before the end of all follow-up."""
        return self._is_censored & (self._values < self._values.max())

    @property
    def _is_searched(self) -> bool:
        """Whether the learners search for the regression's terms."""
        return self._strata is None and not (self.options.is_linear or self.options.is_table)

    @cached_property
    def _strata(self) -> np.ndarray | None:
        """Each row's combination of the predictors' levels, if each has the rows for a curve of its own."""
        cells = prod(len(self.study.domains[name].levels) for name in self.key.predictors)
        if not (cells == 1 or (cells and has_enough_rows(int(self._counts @ ~self._is_censored), cells))):
            return None
        columns = (self._in_rows(self.dataset.values[name]) for name in self.key.predictors)
        return cells_of((np.unique(column, return_inverse=True)[1] for column in columns), len(self._values))

    def _in_rows(self, column: Tensor) -> np.ndarray:
        return column[self._rows].cpu().numpy()

    def _predictors(self, rows: Tensor) -> list[Tensor]:
        return [self.dataset.values[name][None, rows, None] for name in self.key.predictors]

    def _is_event(self, of_censoring: bool) -> Flags:
        return self._is_lost if of_censoring else ~self._is_censored

    def _name(self, of_censoring: bool) -> str:
        return f"{self.key} {'censoring' if of_censoring else 'hazard'}"

    def _baseline(self, of_censoring: bool) -> BaselineHazard:
        is_event, kind = self._is_event(of_censoring), self.study.domains[self.key.target].kind
        curve = KaplanMeier.of(self._values, is_event, self._weights, ties_at_risk=not of_censoring)
        counts = KaplanMeier.of(self._values, is_event, self._counts).events
        return BaselineHazard(curve, counts, may_tie=of_censoring or kind != "continuous", is_whole=kind == "discrete")

    def _fit(self, of_censoring: bool) -> CrossFit[Factor]:
        """The hazard of the node's event, or else that of being censored."""
        baseline = self._baseline(of_censoring)
        hazard = self._regression(self._person_periods(baseline, of_censoring), len(baseline.ends), of_censoring)
        line, edges = map(self.weight.new_tensor, (baseline.line(self._values.max()), baseline.edges))
        whole = HazardFactor(hazard.whole, line, edges, baseline.is_whole, Quality(nan, 0.0))
        return CrossFit(whole, tuple(whole.with_predictors({"hazard": fold}) for fold in hazard.folds))

    def _person_periods(self, baseline: BaselineHazard, of_censoring: bool) -> Dataset:
        """A record for each period that a row reaches, with the row's fold and bootstrap weights. The hazard of being
        censored needs no replicates."""
        dataset, rng = self.dataset, generator(self.dataset.seed, self._name(of_censoring))
        exposure = self.weight.new_tensor(baseline.exposure(self._values, ties_at_risk=not of_censoring))
        event_period = np.where(self._is_event(of_censoring), baseline.period_of(self._values), -1)
        has_event = self._rows.new_tensor(event_period)[:, None] == self._rows.new_tensor(range(len(baseline.ends)))
        row, period = (has_event | (exposure > 0)).nonzero().T
        most = MAX_PERSON_PERIODS if self._is_searched else MAX_WITHOUT_SEARCH
        sampling_weight = _case_control_weights(period, has_event[row, period], most, rng)
        row, period, sampling_weight = (column[sampling_weight > 0] for column in (row, period, sampling_weight))

        source, event = self._rows[row], has_event[row, period]
        weight = self.weight[source] * torch.where(event, 1, exposure[row, period]) * sampling_weight
        if of_censoring and dataset.cluster is not None and not dataset.cluster_nodes:
            weight = weight / _design_effect(event, weight, period, dataset.cluster[source])
        trend = period + JITTER * (uniform(weight.shape, rng, weight) - 0.5)
        copies = dataset.copied(source, weight.new_ones(()), {}, weight.new_empty(0, len(source)))
        return replace(
            copies,
            values=copies.values | {PERIOD: period.double(), TREND: trend, EVENT: event.double()},
            weight=weight,
            members=Members(dataset.members.folds, 1) if of_censoring else dataset.members,
            imputed_multipliers=None if of_censoring else dataset.multipliers[:, source],
        )

    def _regression(self, person_periods: Dataset, periods: int, of_censoring: bool) -> CrossFit[Predictor]:
        key, weight = self.key, person_periods.weight
        domains = {parent: self.study.domains[parent] for parent in key.predictors}
        if periods > 1:
            domains[PERIOD] = of_levels(tuple(map(float, range(periods))), nominal=True)
        if periods > 2 and self._is_searched:
            domains[TREND] = CONTINUOUS
        encodings = {
            column: Encoding.of(domain, person_periods.values[column], weight, ranked=column != TREND)
            for column, domain in domains.items()
        }
        name, target = self._name(of_censoring), events_in(person_periods)
        task = Task(
            name,
            tuple(domains),
            target,
            weight,
            self.options,
            high_capacity=key.high_capacity,
            fixed_capacity=key.fixed_capacity,
        )
        (fit,) = regress([task], encodings, person_periods, lambda _, share: self.progress("fitting hazards", share))
        return fit.cross_fit


def events_in(person_periods: Dataset) -> Moments:
    """The target of a hazard regression."""
    event = person_periods.values[EVENT]
    return Moments("class", torch.stack([1 - event, event], 1))


def _design_effect(event: Tensor, weight: Tensor, period: Tensor, cluster: Tensor) -> Tensor:
    """How many times as much the person-periods' residuals vary by cluster as they would if they were independent.

    The rows of a centre that closes are censored together. Were they to count singly, the learners would fit each
    closing to the centre's covariates, and give a held-out centre like it next to no chance of staying.
    """
    hazard = period.bincount(weight * event) / period.bincount(weight)
    residuals = weight * (event.double() - hazard[period])
    return (cluster.bincount(residuals).square().sum() / residuals.square().sum()).nan_to_num(1).clamp(min=1)


def _case_control_weights(period: Tensor, has_event: Tensor, most: int, rng: torch.Generator) -> Tensor:
    """For each person-period, the inverse of its chance of being among the `most` that are sampled, or 0 if it is not.

    Each period keeps as many with an event as without, as in a nested case-control study. The weights are divided by
    the design effect on the log odds, or the learners would take the sample's noise for signal, and search on and on.
    """
    if len(period) <= most:
        return torch.ones_like(period).double()
    stratum = 2 * period + has_event
    sizes = stratum.bincount(minlength=2 * int(period.max()) + 2).double().view(-1, 2)
    weights = (sizes * sizes.numel() / most).clamp(min=1)
    squared_residuals = sizes * (sizes.flip(1) / sizes.sum(1, keepdim=True).clamp(min=1)) ** 2
    design_effect = ((squared_residuals * weights).sum() / squared_residuals.sum()).nan_to_num(1)
    weight = weights.flatten()[stratum]
    return weight * (uniform(weight.shape, rng, weight) * weight < 1) / design_effect
