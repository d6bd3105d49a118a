"""One summand of a measure by its one-step estimator: a mean, a variance, a quantile or a density."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from math import prod

import torch
from torch import Tensor

from dcgl.engine.checks import REJECTION_SCORE
from dcgl.engine.debiasing.allowances import spanned
from dcgl.engine.debiasing.debiased import UNSUPPORTED, Debiased
from dcgl.engine.debiasing.execution import Block, StageRun
from dcgl.engine.debiasing.jumps import jumps_at
from dcgl.engine.debiasing.nuisances import Nuisances
from dcgl.engine.debiasing.one_step import Features, OneStep, StageSums
from dcgl.engine.debiasing.small_levels import small_levels_correction
from dcgl.engine.debiasing.small_samples import (
    effective_rows,
    is_indicator,
    is_skewed,
    lacks_outliers,
    mid_ranks,
    with_long_tail,
    with_rare_events,
)
from dcgl.engine.debiasing.smoothing import Smoothing, bandwidths, by_lepski
from dcgl.engine.debiasing.support import LEAST_ROWS, Support
from dcgl.model import terms as t
from dcgl.planner.influence.derivation import Influence
from dcgl.planner.influence.plans import Stage
from dcgl.stats.student import Z_95

LEAST_ROWS_FOR_VARIANCE = 30
"""With fewer effective rows, fourth moments are too uncertain to give an interval."""
MAX_PAST_ROWS = 0.025
"""The share of a quantile's replicates that may lie beyond every row: one tail of a 95% interval."""


@dataclass(frozen=True)
class Summand:
    kind: str
    """The kind of the measure, such as "E" or "quantile"."""
    influence: Influence
    nuisances: Nuisances
    known: Mapping[t.Term, Tensor]
    """The value of each known term, as [points]."""
    points: int
    sweep_size: int = 1
    """How many points are estimated in all, here and in other chunks."""

    def estimate(self) -> Debiased:
        if self.kind.endswith("density"):
            return self._density()
        methods = {"quantile": self._quantile, "var": self._variance, "sd": self._variance}
        estimate = methods.get(self.kind, self._mean)()
        if len(self.influence.stages) > 1:
            return estimate
        return replace(estimate, smoothed=estimate.value.where(self._smoothing.of_evidence, torch.nan))

    def has_biased_residuals(self, stage: Stage) -> Tensor:
        """[points]: whether the stage's weighted residuals differ from 0 by more than chance."""
        dataset = self.nuisances.dataset
        blocks = StageRun(stage, self.nuisances, self.known, self.points, self._widths[:1]).blocks()
        residuals = StageSums.of(blocks, lambda values: [values], (1, self.points), dataset.weight).totals[1, 0]
        error = dataset.covariance(residuals.T, dataset.weight).diagonal().sqrt()
        return residuals.sum(-1).abs() > REJECTION_SCORE * error

    def of_mean(self) -> OneStep:
        """The stages' sums for the mean of the expression."""
        return self._one_step(lambda values: [values])

    def _mean(self) -> Debiased:
        one_step = self.of_mean()
        estimate = self._spanning_jumps(self._feature_mean(one_step), one_step)
        if len(one_step.stages) > 1:
            smoothed = one_step.plug_in[0, 0].where(self._smoothing.of_evidence, torch.nan)
            estimate = replace(estimate, value=self._shrunk(estimate.value, one_step), smoothed=smoothed)
            estimate.checks["outlier", ""] = one_step.has_decisive_outlier(torch.ones_like(one_step.means))
        sums, stage = one_step.stages[self.influence.outcome], self.influence.stages[self.influence.outcome]
        if self.influence.is_constant or not (stage.is_observed or stage.is_drawn):
            return estimate
        weights, dataset = sums.given_evidence[0], self.nuisances.dataset
        rows = effective_rows(weights * self._censoring_weights(one_step), dataset)
        if (non_binary := ~is_indicator(sums.values.nan_to_num(0))).any():
            # One heavy weight skews the replicates too, but shows no tail.
            estimate.traits["skewed"] = non_binary & is_skewed(sums.residuals[1] / sums.residuals[-1])
            if not stage.selects_by_outcome:
                may_lack = lacks_outliers(sums.values, weights, rows, estimate.moves.std(0), dataset)
                estimate.traits["lacks_outliers"] = non_binary & may_lack
        value, moves, events = with_rare_events(
            estimate.value, estimate.moves, sums.values, weights, rows, dataset, self._greatest_event()
        )
        if stage.is_drawn:
            # Where a written mechanism gives the event, only the model's own search can find a rare one.
            estimate.checks[UNSUPPORTED] |= events < 2 * LEAST_ROWS
            return estimate
        domains = self.nuisances.store.study.domains
        has_tail = self.kind == "P" and not all(domains[name].levels for name in stage.measured)
        checks = estimate.checks | {("eventless", ""): (events == 0) & has_tail}
        return replace(estimate, value=value, moves=moves, checks=checks)

    def _censoring_weights(self, one_step: OneStep) -> Tensor | float:
        """[points, records]: what makes up for the records that are censored before the expression is settled."""
        stages = zip(self.influence.stages, one_step.stages, strict=True)
        followed = ((stage.followed[-1], sums.horizons) for stage, sums in stages if stage.period is not None)
        return prod((self.nuisances.follow_up(key).scales_at(horizons) for key, horizons in followed), start=1.0)

    def _greatest_event(self) -> Tensor | None:
        """[points]: if the outcome is censored, how much the time of its event can change the expression."""
        run = self._runs[self.influence.outcome]
        if run.stage.period is None:
            return None
        low, high = next(run.blocks(most_rows=16)).copies[1][0].nan_to_num(0, 0, 0).aminmax(dim=-1)
        return (high - low).amax(-1)

    def _shrunk(self, value: Tensor, one_step: OneStep) -> Tensor:
        """A mean, with the correction at a dose multiplied by 1 - 1/z², or by 0 if its z statistic is under 1.

        A window's residuals are far noisier than a fitted curve that is right. This is the non-negative garrote
        (Breiman 1995), which leaves a clear correction nearly whole. Elsewhere only an outlying term is trimmed. The
        replicates keep the variance of all of it.
        """
        correction = value - one_step.plug_in[0, 0]
        noise = correction * (one_step.correction_variance() / correction**2).nan_to_num(0).clamp(max=1)
        return value - torch.where(self._smoothing.of_doses, noise, one_step.outlying_term())

    def _variance(self) -> Debiased:
        # Squares about a value that occurs lose no precision, however far from 0 the values lie.
        centre = next(self._runs[0].blocks()).copies[0][0].nanmedian()
        one_step = self._one_step(lambda values: [values - centre, (values - centre) ** 2])
        first, second = one_step.means
        variance, gradient = second - first**2, torch.stack([-2 * first, torch.ones_like(first)])
        estimate = self._spanning_jumps(self._delta_method(one_step, variance, gradient), one_step, gradient)
        # Where the mean jumps, a window mixes its two sides, and takes their gap for spread.
        for _, sizes in self._jumps(one_step, torch.stack([torch.ones_like(first), torch.zeros_like(first)])):
            estimate.checks[UNSUPPORTED] |= sizes != 0
        # A correction that makes a variance negative, by more than rounding, is too noisy to use.
        estimate.checks[UNSUPPORTED] |= estimate.value < -1e-9 * first[0] ** 2
        if len(one_step.stages) > 1:
            estimate.checks["outlier", ""] = one_step.has_decisive_outlier(gradient)
        value, power = estimate.value.clamp(min=0), 1.0 if self.kind == "var" else 0.5
        # Only upward moves are on the log scale. Skewed replicates already fall short on the way down.
        relative = (with_long_tail(estimate.moves) / value).nan_to_num(0, 0, 0).clamp(-0.99, 5)
        factors = torch.where(relative > 0, relative.exp(), 1 + relative) ** power - 1
        estimate.checks[UNSUPPORTED] |= one_step.leverages[-1].rows[0] < LEAST_ROWS_FOR_VARIANCE
        # Rows that all agree do not show how seldom another would differ.
        sums, stage = one_step.stages[self.influence.outcome], self.influence.stages[self.influence.outcome]
        low, high = (
            torch.where(sums.given_evidence[0] != 0, sign * sums.values, torch.inf).amin(-1) for sign in (1, -1)
        )
        estimate.checks[UNSUPPORTED] |= (low == -high) & (stage.is_observed and not self.influence.is_constant)
        return replace(estimate, value=value**power, moves=value**power * factors)

    def _density(self) -> Debiased:
        """Where the point has no mass, the value is the ratio of the rows' kernel estimate to the model's own. The
        model's density times that has little smoothing bias (Hjort and Glad 1995)."""
        one_step = self.of_mean()
        scale = torch.where(self._has_mass, 1, one_step.plug_in)
        estimate = self._delta_method(one_step, (one_step.means / scale)[0], 1 / scale)
        last = one_step.stages[-1]
        rows = effective_rows((last.given_evidence[0] * last.values).abs(), self.nuisances.dataset)
        is_unsupported = estimate.checks[UNSUPPORTED] | ~(rows >= 2 * LEAST_ROWS) | ~(estimate.value > 0)
        estimate.checks[UNSUPPORTED] = is_unsupported
        estimate.traits["ratio"] = ~self._has_mass
        return estimate

    def _quantile(self) -> Debiased:
        """Solves the debiased distribution function (Firpo 2007), and inverts its replicates (Woodruff 1952)."""
        assert self.points == 1 and self.influence.probability is not None
        blocks, dataset = [list(run.blocks()) for run in self._runs], self.nuisances.dataset
        level = self.known[self.influence.probability]
        pilot = self._one_step(lambda values: [values], blocks)
        candidates = torch.cat([_weighted_values(block) for block in blocks[self.influence.outcome]]).unique()
        if not len(candidates):
            estimate = self._feature_mean(pilot)
            return replace(estimate, checks=estimate.checks | {UNSUPPORTED: torch.ones_like(level, dtype=torch.bool)})
        masses = sum(
            _histogram(block, candidates, dataset.weight) / mass[0, 0]
            for stage, mass in zip(blocks, pilot.masses, strict=True)
            for block in stage
        )
        assert isinstance(masses, Tensor)
        # Sorting mends a distribution function that negative weights have made dip (Chernozhukov et al. 2010).
        cumulative = (masses.cumsum(0) / masses.sum())[:-1].sort().values

        def inverse(levels: Tensor) -> Tensor:
            return candidates[torch.searchsorted(cumulative, levels * (1 - 1e-12)).clamp(max=len(candidates) - 1)]

        value = inverse(level)
        one_step = self._one_step(lambda values: [(values <= value).double()], blocks)
        estimate = self._feature_mean(one_step)
        # The histogram lacks the correction for small levels, which is taken to be the same at nearby values.
        aim = level - (one_step.means - replace(one_step, small_levels=None).means)[0, 0].nan_to_num(0)
        # At a value with mass the distribution function may jump far past the level, and has another variance there.
        reached = estimate.value.clamp(1e-9, 1 - 1e-9)
        rows, moves = one_step.leverages[-1].rows[0], estimate.moves
        binomial = torch.special.ndtri(mid_ranks(moves)) * (level * (1 - level) / rows).sqrt()
        if self.influence.stages[self.influence.outcome].is_observed:
            sums = one_step.stages[self.influence.outcome]
            is_below = (sums.values <= value).double()
            _, moves, _ = with_rare_events(reached, moves, is_below, sums.given_evidence[0], rows, dataset)
        moves = (moves * (level * (1 - level) / (reached * (1 - reached))).sqrt()).where(reached <= 1 - 1e-6, binomial)
        # An interval whose end lies past all the rows would stop at the last of them.
        is_past_rows = ((aim - moves - 0.5).abs() > 0.5).double().mean(0) > MAX_PAST_ROWS
        is_far = ~(rows * level.minimum(1 - level) >= LEAST_ROWS / 2) | is_past_rows
        checks = estimate.checks | {UNSUPPORTED: estimate.checks[UNSUPPORTED] | is_far}
        estimate = replace(estimate, value=inverse(aim), moves=inverse(aim - moves) - inverse(aim), checks=checks)
        return self._spanning_jumps(estimate, pilot)

    def _one_step(self, features: Features, blocks: list[list[Block]] | None = None) -> OneStep:
        dataset, shape = self.nuisances.dataset, (len(self._widths), self.points)
        every: Sequence[Iterable[Block]] = blocks or [run.blocks() for run in self._runs]
        stages = [StageSums.of(stage, features, shape, dataset.weight) for stage in every]
        return OneStep(stages, features, dataset, self._small_levels(stages, features))

    def _small_levels(self, stages: list[StageSums], features: Features) -> Tensor | None:
        """The correction for small levels, in the last stage whose fit compares arms within many, if any does."""
        index = max((index for index, run in enumerate(self._runs) if self.nuisances.strata(run.stage)), default=None)
        if index is None:
            return None
        return small_levels_correction(self._runs[index], stages[0], stages[index], features)

    def _feature_mean(self, one_step: OneStep) -> Debiased:
        """The mean of a single feature."""
        return self._delta_method(one_step, one_step.means[0], torch.ones_like(one_step.means))

    def _delta_method(self, one_step: OneStep, values: Tensor, gradient: Tensor) -> Debiased:
        """A smooth function of the means, given its values at each bandwidth and its gradient."""
        rows = reduce(torch.minimum, (leverage.rows for leverage in one_step.leverages))
        correction = (one_step.means - one_step.plug_in)[0, 0] * (self.kind in ("E", "P"))
        value, moves = by_lepski(values, one_step.moves(gradient), rows, correction)
        support = Support(self._runs, one_step, self._smoothing)
        checks = support.checks() | support.remainders(gradient, moves.std(0), self.sweep_size)
        return Debiased(value, moves, checks, torch.full_like(value, torch.nan), support.traits())

    def _spanning_jumps(self, estimate: Debiased, one_step: OneStep, gradient: Tensor | None = None) -> Debiased:
        """Widens the estimate's moves in place, until its interval spans any jump at a value that is smoothed.

        The jump is sought in the mean, or in a function of the features' means with this `gradient`.
        """
        dataset = self.nuisances.dataset
        for targets, sizes in self._jumps(one_step, torch.ones_like(one_step.means) if gradient is None else gradient):
            shortfall = sizes**2 - Z_95**2 * estimate.moves.var(0)
            for at in (shortfall > 0).nonzero()[:, 0]:
                estimate.moves[:, at] += spanned(shortfall[at].sqrt(), dataset, f"jump at {float(targets[at])}")
        return estimate

    def _jumps(self, one_step: OneStep, gradient: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """For each node that is smoothed: its values [points], and the size of any jump there along the `gradient`."""
        index, dataset = self.influence.outcome, self.nuisances.dataset
        run = self._runs[index]
        for name, step, _ in run.stage.fixed_values if run.stage.is_observed and not run.stage.followed else ():
            if (is_smoothed := self._smoothing.of_nodes([name])).any():
                targets = run.fixed(step)
                weights = one_step.stages[index].given_evidence[0] * is_smoothed[:, None]
                residuals = one_step.plug_in_residuals(index, gradient)
                yield targets, jumps_at(targets, dataset.values[name], residuals, weights, dataset)

    @cached_property
    def _runs(self) -> list[StageRun]:
        first, *later = (
            StageRun(stage, self.nuisances, self.known, self.points, self._widths) for stage in self.influence.stages
        )
        return [first.regression_adjusted(), *later]

    @cached_property
    def _has_mass(self) -> Tensor:
        """Whether a density's point has a mass in each of its nodes."""
        first = self._runs[0]
        points = [(name, step) for name, step, is_point in first.stage.fixed_values if is_point]
        return torch.stack([self.nuisances.marginal(name).has_mass(first.fixed(step)) for name, step in points]).all(0)

    @cached_property
    def _widths(self) -> Tensor:
        """[bandwidths, 1, 1, 1]. A quantile has one, since its equation is solved for each."""
        widths = bandwidths(self.influence.stages, self.nuisances)
        return widths[:1] if self.kind == "quantile" else widths

    @cached_property
    def _smoothing(self) -> Smoothing:
        return Smoothing(self._runs)


def _weighted_values(block: Block) -> Tensor:
    """The values of the expression in all the draws that have any weight."""
    values, weights = block.copies[0]
    values, weights = torch.broadcast_tensors(values, (block.chance * block.representer * weights).nan_to_num(0))
    return values[weights != 0].nan_to_num(0)


def _histogram(block: Block, candidates: Tensor, weight: Tensor) -> Tensor:
    """The signed weight of the draws at or under each candidate and over the one before; and last, over them all."""
    total = candidates.new_zeros(len(candidates) + 1)
    for values, weights in block.scaled_copies:
        weights = (block.chance * block.representer * weights * weight[block.rows, None]).nan_to_num(0)
        places = torch.searchsorted(candidates, values.contiguous()).expand(weights.shape)
        total.index_add_(0, places.flatten(), weights.flatten())
    return total
