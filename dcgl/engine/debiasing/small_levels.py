"""The bias that many small levels leave, such as stores of five rows. Neither fit is consistent for one level's effect.

A level's inverse-probability weights do not add up to its share of the population, so an error that its rows share
stays in the estimate. The difference is spread over its rows, as in a calibration estimator, and that error cancels.

A level that lacks an arm has its effect extrapolated from the others, on the scale of the fit's link, which may be
wrong. So the true effect is taken to differ from the usual one by 1 + β times as much as the fitted effect does.
Comparisons within the other levels estimate β. Its prior is a standard Normal, so that an effect which is the same
everywhere lies one standard deviation away. That is a local method, checked by simulation.
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from torch import Tensor

from dcgl.engine.debiasing.execution import StageRun
from dcgl.engine.debiasing.nuisances import Nuisances
from dcgl.engine.debiasing.one_step import Features, StageSums
from dcgl.estimation.weighted import group_sums


def small_levels_correction(run: StageRun, first: StageSums, sums: StageSums, features: Features) -> Tensor:
    """[2, 1 + features, points]: what to add to each of the totals, and the standard error that is left.

    `sums` are those of the stage that `run` executes, and `first` those of the first stage.
    """
    nuisances, dataset = run.nuisances, run.nuisances.dataset
    blocks = (replace(block, copies=block.scaled_copies[1:], scales=(), horizons=None) for block in run.blocks())
    unassigned = StageSums.of(blocks, features, (len(sums.mass), run.points), dataset.weight).residuals
    population, representer = first.mass[0], sums.mass[0]
    shown = population * (unassigned[-1] != 0)
    # The weights of a stage's drawn copy are negative, so adding it takes the fit at the record's own treatment away.
    changes = (first.totals[:, 0] + unassigned[:-1] * shown / unassigned[-1]).nan_to_num(0, 0, 0)
    within = partial(
        SmallLevels,
        changes=changes,
        population=shown,
        residuals=sums.residuals[:-1],
        weights=sums.residuals[-1],
        excess=representer / representer.sum(-1, keepdim=True) - population / population.sum(-1, keepdim=True),
        is_assigned=representer != 0,
        count=dataset.count,
        arm=nuisances.groups(treatment.node for treatment in run.stage.treatments),
    )
    strata = _finest(nuisances.strata(run.stage), nuisances)
    return torch.stack([within(level=nuisances.groups(names)).correction() for names in strata]).sum(0)


def _finest(strata: list[tuple[str, ...]], nuisances: Nuisances) -> list[tuple[str, ...]]:
    """The strata in which no other is nested. A comparison within stores is one within their districts already."""

    def count(names: tuple[str, ...]) -> int:
        return int(nuisances.groups(names).max())

    kept: list[tuple[str, ...]] = []
    for names in sorted(strata, key=count, reverse=True):
        if all(count(finer + names) > count(finer) for finer in kept):
            kept.append(names)
    return kept


@dataclass(frozen=True)
class SmallLevels:
    """A stage's fit within the levels of one predictor. Tensors end in [points, records], and are weighted."""

    changes: Tensor
    """[features, ...]: what the fit says that the assignment does to each record, times its `population`."""
    population: Tensor
    """Each record's weight in the population asked about; 0 if the stage does not show it."""
    residuals: Tensor
    """[features, ...]: at the record's own treatment, times its `weights`."""
    weights: Tensor
    """The weight of the evidence that is settled before the treatment."""
    excess: Tensor
    """The stage's representer less the population's own weight, both adding up to 1."""
    is_assigned: Tensor
    """Whether the record has the treatment that is assigned to it."""
    count: Tensor
    """[records]: how many rows each stands for."""
    arm: Tensor
    """[records]: its own treatment, numbered from 0."""
    level: Tensor
    """[records]: its level, numbered from 0."""

    def correction(self) -> Tensor:
        """[2, features, points]: what to add to the mean of each feature, and the standard error that is left."""
        mean_residuals = (self._totals(self.residuals) / self._totals(self.weights)).nan_to_num(0, 0, 0)
        imbalance = (self._totals(self.excess) * mean_residuals).sum(-1)
        score, precision = self._slope_score()
        posterior_mean, posterior_sd = score / (1 + precision), (1 + precision).rsqrt()
        extrapolated = self._extrapolated()
        return torch.stack([extrapolated * posterior_mean - imbalance, extrapolated * posterior_sd]).nan_to_num(0, 0, 0)

    def _extrapolated(self) -> Tensor:
        """What the levels that lack an arm add to the mean, beyond what they would with the usual change."""
        arms = int(self.arm.max()) + 1
        is_mixed = (self.level * arms + self.arm).unique().div(arms, rounding_mode="floor").bincount() > 1
        has_arm = (is_mixed & (self._totals(self.is_assigned.double()) > 0))[:, self.level]
        # Records are alike if they have the same treatment, and the assignment changes it in both or in neither.
        kind = 2 * self.arm + self.is_assigned

        def by_kind(values: Tensor) -> Tensor:
            return values.new_zeros(*values.shape[:-1], 2 * arms).scatter_add_(-1, kind.expand_as(values), values)

        usual = by_kind(self.changes * has_arm) / by_kind(self.population * has_arm)
        gaps = by_kind(self.changes * ~has_arm) - usual * by_kind(self.population * ~has_arm)
        return gaps.nan_to_num(0, 0, 0).sum(-1) / self.population.sum(-1)

    def _slope_score(self) -> tuple[Tensor, Tensor]:
        """The estimate of β times its precision, and that precision.

        It is the slope of each level's contrast of residuals on its fitted change. That change has read the level's
        outcomes, so it is instrumented by a parabola in the log-odds of having the assigned treatment.
        """

        def means(values: Tensor, weights: Tensor, among: Tensor) -> Tensor:
            return self._totals(values * among) / self._totals(weights * among)

        assigned, others = self.is_assigned, ~self.is_assigned
        changes = means(self.changes, self.population, others)
        contrasts = means(self.residuals, self.weights, assigned) - means(self.residuals, self.weights, others)
        sizes = [self._totals(among * self.count) for among in (assigned, others)]
        log_odds = ((sizes[0] + 0.5) / (sizes[1] + 0.5)).log()
        root = (1 / sizes[0] + 1 / sizes[1]).rsqrt() * (changes + contrasts).isfinite().all(0)
        design = torch.stack([root, root * log_odds, root * log_odds**2], -1)
        changes, contrasts = ((root * values).nan_to_num(0, 0, 0) for values in (changes, contrasts))
        trend = _projected(changes, design) - _projected(changes, design[..., :1])
        information, products = trend.square().sum(-1), trend * contrasts
        scale = (information / products.square().sum(-1)).nan_to_num(0, 0, 0)
        return scale * products.sum(-1), scale * information

    def _totals(self, values: Tensor) -> Tensor:
        return group_sums(values, self.level, self._levels, -1)

    @cached_property
    def _levels(self) -> int:
        return int(self.level.max()) + 1


def _projected(values: Tensor, design: Tensor) -> Tensor:
    """The least-squares fit of `values`, [features, points, levels], on `design`, [points, levels, columns]."""
    inverse = torch.linalg.pinv(design.mT @ design, rtol=1e-9, hermitian=True)
    return (design @ (inverse @ (design.mT @ values[..., None])))[..., 0]
