"""One summand of a measure by its one-step estimator: a mean, a variance, a quantile or a density."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from math import prod
from typing import Literal, get_args

import torch
from torch import Tensor

from dcgl.engine.checks import REJECTION_SCORE, Checks
from dcgl.engine.debiasing.execution import Block, StageRun
from dcgl.engine.debiasing.kernels import bandwidth
from dcgl.engine.debiasing.nuisances import Nuisances
from dcgl.engine.debiasing.one_step import Features, OneStep, StageSums
from dcgl.engine.debiasing.remainder import is_biased, remainder_p_values
from dcgl.engine.debiasing.small_levels import small_levels_correction
from dcgl.engine.debiasing.small_samples import (
    effective_rows,
    is_indicator,
    mid_ranks,
    with_long_tail,
    with_rare_events,
)
from dcgl.estimation.weighted import group_sums
from dcgl.model import terms as t
from dcgl.planner.influence.derivation import Influence
from dcgl.planner.influence.plans import Stage

LEAST_ROWS = 5
"""A judgement: with fewer effective rows than this, the model answers."""
LEAST_ROWS_FOR_VARIANCE = 30
"""With fewer effective rows, fourth moments are too uncertain to give an interval."""
LEAST_COVERED = 2 / 3
"""If the weights add up to clearly less than this, too much of the population has no row like it."""
NEARLY_COVERED = 0.95
"""A judgement: if they seem to add up to less than this, the model's own error is part of the interval."""
IN_ONE_FOLD = 0.9
"""With this share of a stage's weight in one fold, there is nothing to cross-fit."""
MAX_PAST_ROWS = 0.025
"""The share of a quantile's replicates that may lie beyond every row: one tail of a 95% interval."""
NARROWINGS = (1, 3, 9)
"""By what the bandwidth is divided, in search of a feature that the fit has smoothed away."""
LEAST_LOCAL_ROWS = 20
"""A judgement: a narrower window with fewer effective rows is not compared with the wider one."""
LEPSKI = 2.5
"""By how many standard errors a narrower window must differ from a wider one, before it has any say."""

UNSUPPORTED = ("unsupported", "")
"""The check that leaves a point to the model."""

Trait = Literal["local", "ratio", "levels", "uncovered", "partial", "non_binary"]
"""How an estimate was made at a point, which decides what its interval allows for.

- local: a kernel was used.
- ratio: the value is a density's ratio to the model's.
- levels: a corrected fit has an effect for each of many levels, whose error all the rows of a level share.
- uncovered: rows are not few, but too much of the population has none like it. `UNSUPPORTED` then fails.
- partial: the weights fall a little short of the population, so the correction leaves a part of the model's error.
- non_binary: it is the mean of an outcome that is no indicator, and so may have a long tail.
"""


@dataclass(frozen=True)
class Debiased:
    """An estimate at some points."""

    value: Tensor
    """[points]"""
    moves: Tensor
    """[replicates, points]: how far each bootstrap replicate is from it."""
    checks: Checks
    smoothed: Tensor
    """[points]: its first stage alone, where a kernel stands in for exact evidence there; and NaN elsewhere."""
    traits: dict[Trait, Tensor] = field(default_factory=dict)
    """For some traits, the mask of the points that have it."""

    def has(self, trait: Trait) -> Tensor:
        return self.traits.get(trait, torch.zeros_like(self.value, dtype=torch.bool))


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
        return replace(estimate, smoothed=self._where_evidence_is_smoothed(estimate.value))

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
        estimate = self._feature_mean(one_step)
        if len(one_step.stages) > 1:
            smoothed = self._where_evidence_is_smoothed(one_step.plug_in[0, 0])
            estimate = replace(estimate, value=self._shrunk(estimate.value, one_step), smoothed=smoothed)
            estimate.checks["outlier", ""] = one_step.has_decisive_outlier(torch.ones_like(one_step.means))
        sums, stage = one_step.stages[self.influence.outcome], self.influence.stages[self.influence.outcome]
        if self.influence.is_constant or not (stage.is_observed or stage.is_drawn):
            return estimate
        weights, dataset = sums.given_evidence[0], self.nuisances.dataset
        estimate.traits["non_binary"] = ~is_indicator(sums.values.nan_to_num(0))
        rows = effective_rows(weights * self._censoring_weights(one_step), dataset)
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
        treatments = (treatment for stage in self.influence.stages for treatment in stage.treatments)
        is_dose = self._any_smoothed((treatment.node, False) for treatment in treatments if treatment.is_fixed)
        correction = value - one_step.plug_in[0, 0]
        noise = correction * (one_step.correction_variance() / correction**2).nan_to_num(0).clamp(max=1)
        return value - torch.where(is_dose, noise, one_step.outlying_term())

    def _variance(self) -> Debiased:
        # Squares about a value that occurs lose no precision, however far from 0 the values lie.
        centre = next(self._runs[0].blocks()).copies[0][0].nanmedian()
        one_step = self._one_step(lambda values: [values - centre, (values - centre) ** 2])
        first, second = one_step.means
        variance, gradient = second - first**2, torch.stack([-2 * first, torch.ones_like(first)])
        estimate = self._delta_method(one_step, variance, gradient)
        # A correction that makes a variance negative, by more than rounding, is too noisy to use.
        estimate.checks[UNSUPPORTED] |= estimate.value < -1e-9 * first[0] ** 2
        if len(one_step.stages) > 1:
            estimate.checks["outlier", ""] = one_step.has_decisive_outlier(gradient)
        # On the scale of the logarithm a variance is nearer Normal, and stays positive.
        value, power = estimate.value.clamp(min=0), 1.0 if self.kind == "var" else 0.5
        # That suffices for Normal values, whose squared deviations have a variance of twice their squared mean.
        excess_kurtosis = one_step.leverages[-1].rows[0] * estimate.moves.var(0) / value**2 - 2
        moves = estimate.moves.lerp(with_long_tail(estimate.moves), (excess_kurtosis / 2).nan_to_num(0).clamp(0, 1))
        factors = (power * moves / value).nan_to_num(0, 0, 0).clamp(-5, 5).expm1()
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
        return replace(estimate, value=inverse(aim), moves=inverse(aim - moves) - inverse(aim), checks=checks)

    def _one_step(self, features: Features, blocks: list[list[Block]] | None = None) -> OneStep:
        dataset, shape = self.nuisances.dataset, (len(self._widths), self.points)
        every: Sequence[Iterable[Block]] = blocks or [run.blocks() for run in self._runs]
        stages = [StageSums.of(stage, features, shape, dataset.weight) for stage in every]
        return OneStep(stages, dataset, self._small_levels(stages, features))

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
        """A smooth function of the means, given its values at each bandwidth and its gradient.

        From the narrowest window up, each wider one is taken unless the narrower differs by more than chance (Lepski
        1991). The choice is made gradually, so that a curve has no jumps, and the variance moves first, so that the
        interval allows for a bias that is only suspected.
        """
        moves = one_step.moves(gradient)
        rows = reduce(torch.minimum, (leverage.rows for leverage in one_step.leverages))
        value, narrower, is_usable = values[-1], moves[:, -1], rows[-1] >= LEAST_LOCAL_ROWS
        for wider in reversed(range(len(values) - 1)):
            difference, noise = value - values[wider], narrower - moves[:, wider]
            evidence = (difference.abs() / (LEPSKI * noise.std(0))).nan_to_num(0, 0, 0) * is_usable
            value = values[wider] + ((1 - evidence**-2).clamp(min=0) * difference).nan_to_num(0)
            narrower = moves[:, wider] + (evidence.clamp(max=1) * noise).nan_to_num(0)
            is_usable = rows[wider] >= LEAST_LOCAL_ROWS
        checks, traits = self._examined(one_step, gradient, narrower.std(0))
        checks[UNSUPPORTED] |= ~(rows[0] >= LEAST_ROWS)
        return Debiased(value, narrower, checks, torch.full_like(value, torch.nan), traits)

    def _examined(self, one_step: OneStep, gradient: Tensor, error: Tensor) -> tuple[Checks, dict[Trait, Tensor]]:
        """The checks and the traits of an estimate with this standard `error`, gathered over its stages."""
        dataset, population = self.nuisances.dataset, one_step.stages[0].mass[0] / one_step.masses[0][0, :, None]
        checks = {UNSUPPORTED: torch.zeros_like(error, dtype=torch.bool)}
        traits: dict[Trait, Tensor] = {trait: torch.zeros_like(error, dtype=torch.bool) for trait in get_args(Trait)}
        for run, sums, leverage in zip(self._runs, one_step.stages, one_step.leverages, strict=True):
            stage = run.stage
            shares = sums.mass[0] / one_step.masses[0][0, :, None]
            covered = shares.sum(-1)
            spread = ((shares - covered[:, None] * population) ** 2 / dataset.count).sum(-1).sqrt()
            # Beside a threshold, only the half of a window that lies on the evidence's side has comparable rows.
            sides = 1 + self._any_smoothed((equality.node, False) for equality in stage.baseline.equalities)
            is_uncovered = ~(covered >= (1 - 3 * spread).clamp(max=LEAST_COVERED) / sides)
            checks[UNSUPPORTED] |= is_uncovered
            traits["uncovered"] |= is_uncovered & (leverage.rows[0] >= LEAST_ROWS)
            if (is_few := leverage.has_few_clusters[0]).any():
                # A question about one named cluster is a question about its rows.
                is_named = one_step.leverages[0].has_few_clusters[0] & self._names_clusters
                checks["clusters", ""] = checks.get(("clusters", ""), False) | (is_few & ~is_named)
            if stage.expected:
                # The fit without that fold lacks what all the others have, and its residuals would add it again.
                by_fold = group_sums(shares, dataset.fold, dataset.members.folds, -1)
                checks[UNSUPPORTED] |= by_fold.amax(1) > IN_ONE_FOLD * covered
                traits["partial"] |= covered < (1 - spread / 2).clamp(max=NEARLY_COVERED) / sides
                traits["levels"] |= bool(self.nuisances.groupings(stage))
            if stage.period is not None and self.nuisances.store.has_rows:
                follow_up = self.nuisances.follow_up(stage.followed[-1])
                checks |= follow_up.checks(stage.nodes[0], sums.horizons, sums.mass[0], leverage.rows[0])
            if stage.expected and self.nuisances.store.has_rows:
                # The assigned arm's residuals are the ones that matter; those of all arms show a shared error better.
                kinds = sums.totals[:, 0], sums.residuals[:-1]
                residuals = torch.stack([OneStep.centred(kind, gradient[:, 0], one_step.means[:, 0]) for kind in kinds])
                excess = shares / covered[:, None] - population
                p_values = remainder_p_values(stage, self.nuisances, excess, residuals, sums.residuals[-1], error)
                checks["remainder", stage.nodes[-1]] = is_biased(run, p_values, error, self.sweep_size)
        traits["local"] = self._any_smoothed(self._is_smoothed) | bool(self._set_at_atoms)
        return checks, traits

    @cached_property
    def _names_clusters(self) -> bool:
        """Whether the first stage reads which cluster a row is in."""
        dataset = self.nuisances.dataset
        assert dataset.cluster is not None
        columns = (dataset.values[name] for name in self.influence.stages[0].nodes)
        pairs = (torch.stack([column, dataset.cluster]).unique(dim=1) for column in columns)
        return any(pair.shape[1] == len(pair[0].unique()) == dataset.units for pair in pairs)

    @cached_property
    def _runs(self) -> list[StageRun]:
        first, *later = (
            StageRun(stage, self.nuisances, self.known, self.points, self._widths) for stage in self.influence.stages
        )
        return [first.regression_adjusted(), *later]

    @cached_property
    def _is_smoothed(self) -> dict[tuple[str, bool], Tensor]:
        """For each node with a fixed value, and whether that is a density's point: where a kernel stands in for it."""
        is_smoothed: dict[tuple[str, bool], Tensor] = {}
        for run in self._runs:
            for name, step, is_point in run.stage.fixed_values:
                is_exact = self.nuisances.marginal(name).is_exact(run.fixed(step))
                is_smoothed[name, is_point] = ~is_exact | is_smoothed.get((name, is_point), False)
        return is_smoothed

    @cached_property
    def _set_at_atoms(self) -> set[str]:
        """The numeric nodes that a rule sets to point masses which differ by row, as `round(t)` and `2 * x` do."""
        treatments = (treatment for stage in self.influence.stages for treatment in stage.treatments)
        domains = self.nuisances.store.study.domains
        return {treatment.node for treatment in treatments if treatment.atoms and not domains[treatment.node].levels}

    def _where_evidence_is_smoothed(self, values: Tensor) -> Tensor:
        """These values, and NaN at the other points. A kernel blurs nothing if the first stage reads no other node."""
        first = self.influence.stages[0]
        given = {equality.node for equality in first.observed.equalities if equality.is_evidence}
        is_smoothed = self._any_smoothed((name, False) for name in given if set(first.nodes) - given)
        return torch.where(is_smoothed, values, torch.nan)

    def _any_smoothed(self, keys: Iterable[tuple[str, bool]]) -> Tensor:
        nowhere = self.nuisances.dataset.weight.new_zeros(self.points, dtype=torch.bool)
        return reduce(torch.logical_or, (self._is_smoothed[key] for key in keys), nowhere)

    @cached_property
    def _has_mass(self) -> Tensor:
        """Whether a density's point has a mass in each of its nodes."""
        first = self._runs[0]
        points = [(name, step) for name, step, is_point in first.stage.fixed_values if is_point]
        return torch.stack([self.nuisances.marginal(name).has_mass(first.fixed(step)) for name, step in points]).all(0)

    @cached_property
    def _widths(self) -> Tensor:
        """[bandwidths, 1, 1, 1]. A quantile has one, since its equation is solved for each."""
        dataset, domains = self.nuisances.dataset, self.nuisances.store.study.domains
        names = {name for stage in self.influence.stages for name, *_ in stage.fixed_values if not domains[name].levels}
        narrowings = NARROWINGS if (names or self._set_at_atoms) and self.kind != "quantile" else NARROWINGS[:1]
        widest = bandwidth(float(dataset.count.sum()), len(names))
        return widest / dataset.weight.new_tensor(narrowings).view(-1, 1, 1, 1)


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
