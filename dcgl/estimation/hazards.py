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

from dcgl.arrays import Flags, Floats, Indices
from dcgl.data.study import Study
from dcgl.estimation.crossfit import CrossFit
from dcgl.estimation.dataset import Dataset
from dcgl.estimation.learners.regression import Task
from dcgl.estimation.learners.selection import regress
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
PERIODS = (2, 12)
"""The least and the most."""
EVENTS_PER_PERIOD = 25
MAX_KNOTS, EVENTS_PER_KNOT = 64, 3
TIED_EVENTS = 5
"""So many events at one value give it a mass of its own."""
MAX_PERSON_PERIODS, MAX_WITHOUT_SEARCH = 2**16, 2**19
"""More are sampled down to at most about so many; or to the second, for a table or a line, which take no search."""
JITTER = 0.01
"""What is added to the period as a number, at most. Were it whole, the learners would search it for effects of its own,
which the period as a name has already."""
LEAST_CENSORED = 20
"""With fewer censored rows, the chance of being censored is taken to be the same for all."""
MAX_SCORED = 4096
"""On how many records the held-out likelihood is measured."""
CERTAIN = 40.0
"""A cumulative hazard that nothing outlasts."""
FAINT = 1e-9
"""The cumulative hazard that is spread over the whole range, so that no value between two events is impossible."""

PERIOD, TREND = "`period`", "`trend`"
"""The columns of the period's index, as a name and as a number. No node's name holds a backtick."""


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
        """The node's distribution. Within strata it is not crossed, so that answers stay exactly Kaplan-Meier's."""
        domain = self.study.domains[self.key.target]
        fit = self._fit(~self._is_censored, False, domain.kind != "continuous")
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
        is_lost = self._is_censored & (self._values < self._values.max())
        if self.is_stratified:
            strata = np.zeros_like(self._values) if self._strata is None else self._strata
            for stratum in np.unique(strata):
                among = strata == stratum
                curve = KaplanMeier.of(self._values[among], is_lost[among], self._weights[among], ties_at_risk=False)
                rows = self._rows[torch.as_tensor(among, device=times.device)]
                chances[rows] = times.new_tensor(curve.at_least(times[rows].cpu().numpy()))
            return chances
        # Splines alone, as for the chance that a cell is missing: the other learners take several times as long.
        fit = replace(self, options=self.options.updated({"conditioner": "splines"}))._fit(is_lost, True, True)
        for fold in range(self.dataset.members.folds):
            in_fold = self._rows[self.dataset.fold[self._rows] == fold]
            for rows in (in_fold[chunk] for chunk in chunks(len(in_fold), times.shape[1])):
                unit = fit.without(fold)(self._predictors(rows), {}, Members()).ranked
                chances[rows] = below(-unit.scores(times[None, rows])[0])[0]
        return chances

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
        is_lost = self._is_censored & (self._values < self._values.max())
        return self._strata is not None or bool(self._counts @ is_lost < LEAST_CENSORED)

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

    def _fit(self, is_event: Flags, of_censoring: bool, has_ties: bool) -> CrossFit[Factor]:
        """The hazard of these events. If they are the censorings, no replicates are needed."""
        values, like = self._values, self.weight
        curve = KaplanMeier.of(values, is_event, self._weights, ties_at_risk=not of_censoring)
        counts = KaplanMeier.of(values, is_event, self._counts).events
        ends = _period_ends(curve, counts)
        is_whole = self.study.domains[self.key.target].kind == "discrete"
        is_tied = has_ties & ((counts >= TIED_EVENTS) | (counts.mean() >= TIED_EVENTS))
        cumulative = _cumulative_hazard(curve, is_tied[-1])
        edges = np.append(0.0, cumulative[ends])

        seen_to = np.append(0.0, cumulative)[np.searchsorted(curve.times, values, "left" if of_censoring else "right")]
        exposure = ((seen_to[:, None] - edges[:-1]) / np.diff(edges)).clip(0, 1)
        has_event = is_event[:, None] & (np.searchsorted(curve.times[ends], values)[:, None] == np.arange(len(ends)))
        hazard = self._regression(like.new_tensor(exposure), torch.as_tensor(has_event).to(like.device), of_censoring)

        points = _baseline_points(curve.times, cumulative, _knots(curve, counts, ends, is_tied), is_tied, is_whole)
        line = _continued(points, values.max() + 0.5 * is_whole, edges[-2])
        whole = HazardFactor(hazard.whole, like.new_tensor(line), like.new_tensor(edges), is_whole, Quality(nan, 0.0))
        return CrossFit(whole, tuple(whole.with_predictors({"hazard": fold}) for fold in hazard.folds))

    def _regression(self, exposure: Tensor, has_event: Tensor, of_censoring: bool) -> CrossFit[Predictor]:
        """Both are [rows, periods]: the part of each period that a row is seen, and whether its event is in it.

        The periods of a row share its fold and its bootstrap weights.
        """
        dataset, key, periods = self.dataset, self.key, exposure.shape[1]
        name = f"{key} {'censoring' if of_censoring else 'hazard'}"
        rng = generator(dataset.seed, name)
        row, period = (has_event | (exposure > 0)).nonzero().T
        is_searched = self._strata is None and not (self.options.is_linear or self.options.is_table)
        most = MAX_PERSON_PERIODS if is_searched else MAX_WITHOUT_SEARCH
        sampling_weight = _case_control_weights(period, has_event[row, period], most, rng)
        row, period, sampling_weight = (column[sampling_weight > 0] for column in (row, period, sampling_weight))
        source, event = self._rows[row], has_event[row, period]
        weight = self.weight[source] * torch.where(event, 1, exposure[row, period]) * sampling_weight

        multipliers = None if of_censoring else dataset.multipliers[:, source]
        pooled = dataset.copied(source, weight.new_ones(()), {}, weight.new_empty(0, len(source)))
        pooled = replace(pooled, imputed_multipliers=multipliers)
        columns = {PERIOD: period.double(), TREND: period + JITTER * (uniform(weight.shape, rng, weight) - 0.5)}
        members = Members(dataset.members.folds, 1) if of_censoring else dataset.members
        pooled = replace(pooled, values=pooled.values | columns, weight=weight, members=members)
        domains = {parent: self.study.domains[parent] for parent in key.predictors}
        if periods > 1:
            domains[PERIOD] = of_levels(tuple(map(float, range(periods))), nominal=True)
        if periods > 2 and is_searched:
            domains[TREND] = CONTINUOUS
        encodings = {
            column: Encoding.of(domain, pooled.values[column], weight, ranked=column != TREND)
            for column, domain in domains.items()
        }
        classes = Moments("class", torch.stack([~event, event], 1).double())
        task = Task(name, tuple(domains), classes, weight, self.options, rich=key.rich, lean=key.lean)
        return regress([task], encodings, pooled, lambda _, share: self.progress("fitting hazards", share))[0].cross_fit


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


def _period_ends(curve: KaplanMeier, counts: Floats) -> Indices:
    """The indices of the times that end the periods. `counts` has the number of events at each time.

    A time with enough events for a period has one to itself, since they may be those of one group, as at a study's end.
    """
    periods = int(np.clip(counts.sum() // EVENTS_PER_PERIOD, *PERIODS))
    is_heap = counts >= max(EVENTS_PER_PERIOD, counts.sum() / periods)
    ends = np.union1d(curve.group_ends(periods), np.flatnonzero(is_heap[1:]))
    # Nobody outlasts a period that takes the curve to 0, so it is left to the relative risk of the one before.
    return ends[:-1] if curve.survival[-1] == 0 and len(ends) > 1 else ends


def _cumulative_hazard(curve: KaplanMeier, ends_in_ties: bool) -> Floats:
    """Minus the logarithm of the curve. A single last event that would take it to 0 only halves it."""
    hazards = -np.log(curve.survival.clip(1e-300))
    if curve.survival[-1] == 0:
        hazards[-1] = np.append(0.0, hazards)[-2] + (CERTAIN if ends_in_ties else np.log(2))
    return hazards


def _knots(curve: KaplanMeier, counts: Floats, ends: Indices, is_tied: Flags) -> Indices:
    """The indices of the times at which the baseline hazard follows the curve. They include the periods' `ends`."""
    if is_tied.all() and len(counts) <= MAX_KNOTS:
        return np.arange(len(counts))
    groups = int(np.clip(counts.sum() // EVENTS_PER_KNOT, 1, MAX_KNOTS))
    return np.unique([0, *ends, *curve.group_ends(groups)])


def _baseline_points(times: Floats, cumulative: Floats, knots: Indices, is_tied: Flags, is_whole: bool) -> Floats:
    """[points, 2]: values in ascending order, and the `cumulative` hazard there, from 0 to the last event.

    It jumps at a tied time. A whole number reaches half a step to each side.
    """
    half, tied = 0.5 * is_whole, knots[is_tied[knots]]
    before_ties = np.column_stack([times[tied] - half, np.append(0.0, cumulative)[tied]])
    after = np.column_stack([times[knots] + half, cumulative[knots]])
    span = np.ptp(times) or abs(times[0]) or 1.0
    gap = FAINT * span if is_tied[0] else times[1] - times[0] if len(times) > 1 else span
    # It starts one gap before the first event, but not under 0 unless that is.
    first = max(times[0] - gap, -FAINT * span) if times[0] >= 0 else times[0] - gap
    first = np.floor(first) + half if is_whole else first
    return np.unique(np.vstack([[first, 0.0], before_ties, after]), axis=0)


def _continued(points: Floats, last: float, last_period_start: float) -> Floats:
    """[2, knots]: the broken line through the points of a cumulative hazard, and on past them.

    It is level as far as the `last` value that is seen. Then it rises at the mean hazard of the last period, which
    begins where the cumulative hazard is `last_period_start`.
    """
    total, span = points[-1, 1], last - points[0, 0]
    width = (last - points[points[:, 1] <= last_period_start][-1, 0]) or span
    onward = [[last, total], [last + width, 2 * total - last_period_start]]
    values, hazards = np.unique(np.vstack([points, onward]), axis=0).T
    return np.stack([values, hazards + FAINT * (values - values[0]) / span])
