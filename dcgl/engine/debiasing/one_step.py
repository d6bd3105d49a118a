"""The one-step estimator: from what the stages give on each row to a value, its influence values and its replicates.

Each stage's weights are scaled to add up to 1, as in Hájek's estimator. With evidence the measure is a ratio of two
means, and its influence values are those of the ratio.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from dcgl.engine.debiasing.allowances import spanned
from dcgl.engine.debiasing.execution import Block
from dcgl.engine.debiasing.small_samples import Leverage
from dcgl.estimation.dataset import Dataset
from dcgl.estimation.weighted import multiplier_bootstrap
from dcgl.nn.seeds import generator, normal
from dcgl.stats.student import Z_95

HEAVY = 10
"""A judgement: a row with so many times the mean weight of its arm stands for too many others to decide alone."""

Features = Callable[[Tensor], list[Tensor]]
"""From the values of a measure's expression to the functions of them whose means are wanted."""


@dataclass(frozen=True)
class StageSums:
    """A stage's draws, summed for each record and times the record's weight. Tensors end in [points, records]."""

    totals: Tensor
    """[1 + features, bandwidths, ...]: the weight of the evidence, and each feature times that."""
    mass: Tensor
    """[bandwidths, ...]: the Riesz representer."""
    given_evidence: Tensor
    """[bandwidths, ...]: the representer times the weight of all the evidence. A record counts where it is not 0."""
    residuals: Tensor
    """[2 + features, ...]: `totals` at the widest bandwidth, and the baseline's weight, without the representer."""
    values: Tensor
    """The measure's expression on the record's own cells, at the widest bandwidth."""
    horizons: Tensor
    """If the stage's node is censored, the last of its periods that the features read; and otherwise -1."""

    @classmethod
    def of(cls, blocks: Iterable[Block], features: Features, shape: tuple[int, int], weight: Tensor) -> "StageSums":
        """`shape` is the bandwidths and the points."""
        columns: list[Tensor] = []
        for block in blocks:

            def summed(draws: Tensor, block: Block = block) -> Tensor:
                sums = torch.where(block.chance > 0, draws * block.chance, 0).sum(-1) * weight[block.rows]
                return sums.expand(*shape, -1)

            copies = block.scaled_copies
            terms = [[weights, *(_weighted(f, weights) for f in features(values))] for values, weights in copies]
            differences = [sum(copies[1:], copies[0]) for copies in zip(*terms, strict=True)]
            totals = torch.stack([summed(_weighted(difference, block.representer)) for difference in differences])
            residuals = torch.stack([summed(draws)[0] for draws in (*differences, block.baseline)])
            mass, given_evidence = (
                summed(block.representer * weights) for weights in (block.baseline, block.copies[0][1])
            )
            values = block.copies[0][0][..., 0].expand(*shape, len(block.rows))[0]
            horizons = block.rows.new_tensor(-1)
            if block.horizons:
                drawn, weights = block.copies[1]
                horizons = block.horizons(_weighted(features(drawn)[0], weights[:1])[0])
            parts = totals, mass, given_evidence, residuals, values, horizons.expand_as(values)
            columns = columns or [part.new_empty(*part.shape[:-1], len(weight)) for part in parts]
            for column, part in zip(columns, parts, strict=True):
                column.index_copy_(-1, block.rows, part)
        return cls(*columns)


@dataclass(frozen=True)
class OneStep:
    stages: Sequence[StageSums]
    features: Features
    dataset: Dataset
    small_levels: Tensor | None = None
    """[2, 1 + features, points]: what `small_levels_correction` adds to the totals, and its standard error."""

    @cached_property
    def masses(self) -> list[Tensor]:
        """Each stage's total representer, as [bandwidths, points]."""
        return [stage.mass.sum(-1) for stage in self.stages]

    @cached_property
    def means(self) -> Tensor:
        """[features, bandwidths, points]: the debiased mean of each feature, given the evidence."""
        return self._totals[1:] / self._totals[0]

    @cached_property
    def plug_in(self) -> Tensor:
        """[features, bandwidths, points]: the mean of each feature from the first stage alone."""
        totals = self.stages[0].totals.sum(-1)
        return totals[1:] / totals[0]

    @cached_property
    def leverages(self) -> list[Leverage]:
        """How each stage's weight is spread over the independent units. The last has all the evidence in it."""
        weights = [*(stage.mass for stage in self.stages[:-1]), self.stages[-1].given_evidence]
        return [Leverage.of(weight, self.dataset) for weight in weights]

    def correction_variance(self) -> Tensor:
        """[points]: the variance of what later stages add to the mean of a single feature, for independent rows."""
        return torch.stack([(terms.square() / self.dataset.count).sum(-1) for terms in self._terms[1:]]).sum(0)

    def outlying_term(self) -> Tensor:
        """[points]: what is to be trimmed from a single feature's mean, where one row's weight makes it decide.

        That row's term is cut to the other rows' standard error, but its weight no lower than `HEAVY` times the mean.
        """
        weight, variance = self.dataset.weight, self.correction_variance()[:, None]
        trimmed = torch.zeros_like(variance)
        for stage, terms in zip(self.stages[1:], self._terms[1:], strict=True):
            size, record = (terms / self._rows_in_record).abs().max(-1, keepdim=True)
            mass = stage.mass[0]
            arm_mean = mass.sum(-1, keepdim=True) / ((mass != 0) * weight).sum(-1, keepdim=True)
            relative_weight = (mass.gather(1, record) / weight[record] / arm_mean).abs()
            error_of_others = (variance - size**2).clamp(min=0).sqrt()
            kept = error_of_others.maximum(size * HEAVY / relative_weight)
            trimmed += (terms.gather(1, record).sign() * (size - kept).clamp(min=0)).nan_to_num(0, 0, 0)
        return trimmed[:, 0]

    def has_decisive_outlier(self, gradient: Tensor) -> Tensor:
        """[points]: whether the row with the most extreme fitted value has most of the estimate's variance."""
        terms = self._terms_along(gradient)
        fitted, influence = terms[0], torch.stack(terms).sum(0)
        outlier = (fitted / self._rows_in_record).abs().argmax(-1, keepdim=True)
        of_one_row = influence / self._rows_in_record
        return of_one_row.gather(1, outlier)[:, 0].square() > (of_one_row * influence).sum(-1) / 2

    def plug_in_residuals(self, stage: int, gradient: Tensor) -> Tensor:
        """[points, records]: a stage's observed features less the first stage's fitted ones, along the `gradient`."""
        first = self.stages[0].totals[:, 0]
        observed = torch.stack(self.features(self.stages[stage].values))
        return (gradient[:, 0, :, None] * (observed - (first[1:] / first[0]).nan_to_num(0, 0, 0))).sum(0).nan_to_num(0)

    def moves(self, gradient: Tensor) -> Tensor:
        """[replicates, bandwidths, points]: how far each bootstrap replicate moves a function of the `means`.

        `gradient` is that function's, in the shape of the means. The residuals of one or two clusters add up to about
        0, so there the rows' own variation is added.
        """
        influence, of_rows = torch.zeros_like(self.stages[0].mass), None
        for stage, mass, leverage in zip(self.stages, self.masses, self.leverages, strict=True):
            scores = self.centred(stage.totals, gradient, self.means)
            scores = (scores - stage.mass * (scores.sum(-1) / mass)[..., None]) / (mass * self._totals[0])[..., None]
            influence += scores * leverage.inflation
            if leverage.has_few_clusters.any():
                of_rows = scores * leverage.has_few_clusters[..., None] + (0 if of_rows is None else of_rows)
        moves = multiplier_bootstrap(self.dataset.multipliers, influence)
        if of_rows is not None:
            multipliers = self.dataset.multipliers
            noise = normal(multipliers.shape, generator(self.dataset.seed, "rows"), multipliers)
            moves += multiplier_bootstrap(noise, of_rows / self.dataset.count.sqrt())
        if self.small_levels is not None:
            error = self.centred(self.small_levels[1, :, None, :, None], gradient, self.means)[..., 0] / self._totals[0]
            moves += spanned(Z_95 * error, self.dataset, "small levels")
        return moves

    @staticmethod
    def centred(totals: Tensor, gradient: Tensor, means: Tensor) -> Tensor:
        """The features' totals less their means, combined by the gradient."""
        return (gradient[..., None] * (totals[1:] - means[..., None] * totals[0])).sum(0)

    @property
    def _rows_in_record(self) -> Tensor:
        """What a record's term is divided by for that of one row. An imputation is a part of a row, and stays one."""
        return self.dataset.count.clamp(min=1)

    @cached_property
    def _terms(self) -> list[Tensor]:
        """For each stage, what each record adds to the mean of a single feature, as [points, records]."""
        return self._terms_along(torch.ones_like(self.means))

    def _terms_along(self, gradient: Tensor) -> list[Tensor]:
        """For each stage, what each record adds to a function of the means with this gradient."""
        means, total = self.means[:, 0], self._totals[0, 0]
        return [
            self.centred(stage.totals[:, 0], gradient[:, 0], means) / (mass[0] * total)[:, None]
            for stage, mass in zip(self.stages, self.masses, strict=True)
        ]

    @cached_property
    def _totals(self) -> Tensor:
        parts = [stage.totals.sum(-1) / mass for stage, mass in zip(self.stages, self.masses, strict=True)]
        return torch.stack(parts).sum(0) + (0 if self.small_levels is None else self.small_levels[0, :, None])


def _weighted(values: Tensor, weights: Tensor) -> Tensor:
    """A value with no weight adds nothing, even if it is not a number."""
    return torch.where(weights != 0, values * weights, 0)
