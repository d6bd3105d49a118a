"""Random effects for the levels of a name, a date or a number that repeats, such as a store's.

Effects that were shrunk toward 0 would leave part of their confounding to the other predictors. So each is shrunk
toward a regression on its own rows' means of those predictors (Mundlak 1978), whose slopes then come from comparisons
within one value, as with fixed effects. The means read no target, so that all the folds' rows may go into them.
A value's own slope in another predictor, such as a store's effect of a treatment, is shrunk in the same way.
Under a linear conditioner the effects are fixed: they are not shrunk.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import torch
from torch import Tensor
from torch.nn.functional import pad

from dcgl.estimation.glm import Bootstrap, GlmProblem
from dcgl.estimation.learners.expansion import Expansion, weakened
from dcgl.estimation.learners.mixed_model import FIXED_RIDGE, EffectsDesign, MixedModel
from dcgl.estimation.learners.mundlak import mundlak_covariates
from dcgl.estimation.learners.regression import Regression
from dcgl.nn.bases.levels import SPARE, LevelEffects
from dcgl.nn.chunks import chunks
from dcgl.nn.losses import MultinomialLoss
from dcgl.nn.seeds import generator, normal

# These are local heuristics, set by judgement.
MEANS_RIDGE = 0.1
"""The ridge on the slopes of the effects' prior mean."""
VARIANCE_UPDATES, STEPS_PER_UPDATE = 4, 2
"""How many of Schall's updates are made, and how many Newton steps come before each."""
MAX_LEVERAGE = 0.9
"""It caps the inflation of a residual, which would be infinite in a level of one row."""


@dataclass(frozen=True)
class RandomEffects:
    """The effects of some bases in one regression, numbered through, and their prior."""

    bases: dict[LevelEffects, int]
    """Each with its number of effects."""
    columns: Tensor
    """[bases, records]: each record's effect, or the number of effects if it has none."""
    means: Tensor
    """[effects, covariates]: the prior mean is linear in these."""
    ridge: Tensor
    """[effects]: the dispersion over the prior variance."""

    @classmethod
    def of(
        cls, bases: Sequence[LevelEffects], fixed: GlmProblem, start: Tensor, regression: Regression
    ) -> "RandomEffects":
        """The effects of these bases, with prior variances that are estimated beside the `fixed` terms, whose
        coefficients are near `start`."""
        widths = {basis: len(basis.levels) + SPARE for basis in bases}
        columns, means = [], []
        first = 0
        for basis, width in widths.items():
            value = basis.value(regression.features)
            level = basis.place(value)
            has_effect = basis.levels[level] == value
            columns.append(torch.where(has_effect, first + level, sum(widths.values())))
            covariates = regression.features[:, :0] if regression.task.is_linear_mean else regression.features
            weight = regression.weight * has_effect
            means.append(mundlak_covariates(covariates, weight, regression.rows, level, width, basis.times))
            first += width
        effects = cls(widths, torch.stack(columns), torch.block_diag(*means), regression.weight.new_ones(first))
        if regression.task.is_linear_mean:
            ridge = FIXED_RIDGE if regression.loss.is_quadratic else regression.loss.ridge
            return replace(effects, ridge=ridge * effects.ridge)
        return effects._with_variances(fixed, start, regression)

    def added_to(self, expansion: Expansion) -> "MixedExpansion":
        """The expansion with a column for each effect, whose coefficient starts at 0."""
        wider = expansion.with_bases(dict(self.bases.items()), self.ridge)
        return MixedExpansion(wider.bases, wider.coefficients, wider.ridge, wider.prior, self)

    def model(self, fixed: GlmProblem, start: Tensor, regression: Regression) -> tuple[MixedModel, Tensor, Tensor]:
        """The model with these effects beside the `fixed` terms, and its start and ridge. `start` has the coefficients
        of those terms, followed by any of the effects."""
        covariates = self.means.shape[1]
        of_fixed, of_effects = start.tensor_split([len(fixed.ridge)], 1)
        values = torch.stack([basis.multiplier(regression.features) for basis in self.bases])
        model = MixedModel(fixed, EffectsDesign(self.columns, len(self.ridge), values), self.means)
        start = torch.cat(
            [pad(of_fixed, (0, covariates)), pad(of_effects, (0, len(self.ridge) - len(of_effects.T)))], 1
        )
        ridge = pad(fixed.ridge, (0, covariates), value=MEANS_RIDGE * regression.ridge_scale)
        return model, start, torch.cat([ridge, self.ridge])

    def _with_variances(self, fixed: GlmProblem, start: Tensor, regression: Regression) -> "RandomEffects":
        """With each basis's variance component estimated by Schall's (1991) updates.

        A value that was never seen has no Mundlak covariates either, so its variance includes their part.
        """
        weight, loss, widths = regression.weight, regression.loss, list(self.bases.values())
        model, coefficients, ridge = self.model(fixed, start, regression)
        for _ in range(VARIANCE_UPDATES):
            coefficients = model.solve(weight, coefficients, ridge, STEPS_PER_UPDATE)
            raw = model.raw(coefficients)
            hessian = weight[:, None] * loss.derivatives(raw, regression.target)[1]
            information = model.random.totals(hessian, power=2)
            freedom = (information / (information + ridge[model.dense :, None])).sum(1)
            dispersion = loss.dispersion(raw, regression.target, weight)
            if not isinstance(loss, MultinomialLoss):
                dispersion /= max(0.1, 1 - float(freedom.sum()) / regression.rows)
            squares = coefficients[:, model.dense :].square().sum(0)
            blocks = (part.split(widths) for part in (ridge[model.dense :], freedom, squares))
            for block, block_freedom, block_squares in zip(*blocks, strict=True):
                block.fill_((dispersion * block_freedom.sum() / (block_squares.sum() + 1e-300)).clamp(1e-6, 1e9))
        predicted = model.merged(coefficients)[:, -sum(widths) :] - coefficients[:, model.dense :]
        for block, block_predicted in zip(ridge[model.dense :].split(widths), predicted.split(widths, 1), strict=True):
            block[-SPARE:] = 1 / (1 / block[0] + block_predicted[:, :-SPARE].square().mean() / dispersion)
        return replace(self, ridge=ridge[model.dense :])


@dataclass(frozen=True)
class MixedExpansion(Expansion):
    """An expansion whose last bases are those of the `effects`."""

    effects: RandomEffects

    def model(self, regression: Regression) -> tuple[MixedModel, Tensor, Tensor]:
        """The last layer's model, with a start and a ridge."""
        return self.effects.model(self._fixed.problem(regression).held(), self.coefficients, regression)

    def raw(self, features: Tensor) -> Tensor:
        return self._fixed.raw(features) + self.level_effects(features)

    def level_effects(self, features: Tensor) -> Tensor:
        """[rows, outputs]: what the effects add to the raw outputs."""
        total = features.new_zeros(1, len(self.coefficients), 1, len(features))
        blocks = self._effect_coefficients.split(list(self.effects.bases.values()), 1)
        for basis, block in zip(self.effects.bases, blocks, strict=True):
            basis.add_to(total, features[None, None], block.T[None])
        return total[0, :, 0].T

    def solved(self, regression: Regression, weight: Tensor) -> "MixedExpansion":
        model, start, ridge = self.model(regression)
        return replace(self, coefficients=model.merged(model.solve(weight, start, ridge)))

    def without_folds(self, regression: Regression) -> list[Expansion]:
        model, start, ridge = self.model(regression)
        if not regression.loss.is_quadratic:  # Least squares takes one step from anywhere.
            start = model.solve(regression.weight, start, ridge)
        weights = regression.dataset.training(regression.weight)
        return [replace(self, coefficients=model.merged(model.solve(weight, start, ridge))) for weight in weights]

    def members(self, regression: Regression, held_out: Tensor, fold: int | None) -> Tensor:
        model, start, ridge = self.model(regression)
        whole = model.solve(regression.weight, start, ridge)
        fitted = model.raw(whole)
        hessian = regression.weight[:, None] * regression.loss.derivatives(fitted, regression.target)[1]
        bootstrap = _bootstrap(model, fitted, held_out, hessian, regression, fold)
        row_chunks = chunks(len(hessian), max(len(bootstrap.multipliers) * regression.outputs, len(model.fixed.ridge)))
        of_fixed = reduce(torch.add, (bootstrap.gradient(rows, model.fixed.design[rows]) for rows in row_chunks))
        of_effects = [model.random.totals(row[:, None] * bootstrap.gradients).T for row in bootstrap.multipliers]
        gradients = model.gradient(of_fixed, torch.stack(of_effects))
        information = model.information(hessian.mean(1))[0].diagonal()
        ridge[: model.dense] = weakened(ridge[: model.dense], information, regression)
        rng = generator(regression.dataset.seed, regression.task.name, fold)
        gradients += normal(gradients.shape, rng, ridge) * (bootstrap.dispersion * ridge).sqrt()
        moves = pad(model.solver(hessian, ridge)(gradients), (0, 0, 0, 0, regression.folds if fold is None else 1, 0))
        return model.merged(whole - moves)

    @cached_property
    def _fixed(self) -> Expansion:
        bases = {basis: width for basis, width in self.bases.items() if basis not in self.effects.bases}
        dense = len(self.ridge) - len(self.effects.ridge)
        return Expansion(bases, self.coefficients[:, :dense], self.ridge[:dense], self.prior[:, :dense])

    @property
    def _effect_coefficients(self) -> Tensor:
        return self.coefficients[:, len(self._fixed.ridge) :]


def backfitted(basis: LevelEffects, offset: Tensor, regression: Regression) -> Tensor:
    """The raw outputs `offset` [records, outputs], plus the basis's effects as fitted without each record's fold."""
    zeros, dataset = offset.new_zeros(regression.outputs, 1), regression.dataset
    fixed = GlmProblem(
        torch.ones_like(offset[:, :1]), regression.target, regression.loss, regression.ridge(1), zeros, offset
    )
    model, start, ridge = RandomEffects.of([basis], fixed, zeros, regression).model(fixed, zeros, regression)
    raw = torch.empty_like(offset)
    for rows, weight in zip(dataset.fold_records, dataset.training(regression.weight), strict=True):
        raw[rows] = model.raw(model.solve(weight, start, ridge))[rows]
    return raw


def _bootstrap(
    model: MixedModel, fitted: Tensor, held_out: Tensor, hessian: Tensor, regression: Regression, fold: int | None
) -> Bootstrap:
    """The multiplier bootstrap, with residuals of the size of the noise. `fitted` and `held_out` are raw outputs.

    A held-out residual has the error of its level's effect in it too, which the redrawn prior would count again. A row
    with leverage h has a fitted residual of 1 - h times that one, so their geometric mean is the residual of HC2.
    """
    bootstrap = regression.bootstrap(model.fixed, fitted, fold)
    if regression.task.is_linear_mean:
        return replace(bootstrap, gradients=bootstrap.gradients * _inflation(model, hessian, regression))
    crossed = regression.bootstrap(model.fixed, held_out, fold)
    gradients = (bootstrap.gradients * crossed.gradients).abs().sqrt().copysign(bootstrap.gradients)
    return Bootstrap(bootstrap.multipliers, gradients, (bootstrap.dispersion * crossed.dispersion) ** 0.5)


def _inflation(model: MixedModel, hessian: Tensor, regression: Regression) -> Tensor:
    """[records, outputs]: what widens the residuals of fixed effects for each row's leverage on its own, as in HC2.

    `hessian` [records, outputs] is weighted. Effects that lie within the clusters take nothing from their totals.
    """
    dataset, leverage = regression.dataset, torch.zeros_like(hessian)
    information = pad(model.random.totals(hessian), (0, 0, 0, 1), value=torch.inf)
    for column in model.random.columns:
        if dataset.cluster is None or len((column * dataset.units + dataset.cluster).unique()) > len(column.unique()):
            leverage += (hessian / dataset.count[:, None] / information[column]).nan_to_num(0)
    return (1 - leverage.clamp(max=MAX_LEVERAGE)).rsqrt()
