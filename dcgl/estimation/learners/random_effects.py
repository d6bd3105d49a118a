"""Random effects for the levels of a name, a date or a number that repeats, such as a store's.

Effects that were shrunk toward 0 would leave part of their confounding to the other predictors. So each is shrunk
toward a regression on its own rows' means of those predictors (Mundlak, 1978), whose slopes then come from comparisons
within one value, as with fixed effects. The means read no target, so that all the folds' rows may go into them.
A value's own slope in another predictor, such as a store's effect of a treatment, is shrunk in the same way.
Under a linear conditioner the effects are fixed: they are not shrunk.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from dcgl.estimation.dataset import Dataset
from dcgl.estimation.glm import Bootstrap, GlmProblem
from dcgl.estimation.learners.derived_features import level_means
from dcgl.estimation.learners.expansion import Expansion, weakened
from dcgl.estimation.learners.mixed_model import FIXED_RIDGE, MixedModel
from dcgl.estimation.learners.regression import MAX_COARSE_LEVELS, MIN_LABELS, DiscreteNumber, Regression
from dcgl.estimation.weighted import group_sums
from dcgl.nn.bases.levels import SPARE, LevelEffects
from dcgl.nn.chunks import chunks, matrix
from dcgl.nn.losses import MultinomialLoss
from dcgl.nn.seeds import generator, normal

# These are local heuristics, set by judgement.
EVIDENCE = 4.0
"""In standard errors, for effects to be tried. With 200 values, effects too small to reach it have a variance of under
0.4 times the sampling variance of one value's mean."""
HEAP_SIZE, HEAP_EVIDENCE = 50, 5.0
"""A value with so many times the average rows, such as an income of 0, counts only at so many standard errors."""
MEANS_RIDGE = 0.1
MIN_ROWS_PER_VALUE = 1.5
"""With fewer on average, a value that occurs once gets no effect, so that a fit has no entry for each row."""
VARIANCE_UPDATES, STEPS_PER_UPDATE = 4, 2
MAX_LEVERAGE = 0.9
TREND_EVIDENCE = 2.5
"""In standard errors, for slopes to be tried because they go with the levels' means."""
MAX_SLOPES = 3
"""In how many features the values of one predictor may have slopes of their own."""
LAGS = (1, 2, 3)
MAX_AUTOCORRELATION = 0.3
"""Of the values' effects, at each of those lags, for a number to count as a label. A smooth function's is near 1."""


def has_effects(values: Tensor, scores: Tensor, rows: Tensor, dataset: Dataset) -> bool:
    """Whether the centred `scores` [rows, outputs] of records with equal `values` are alike by more than chance."""
    return bool(_variance_component(values, scores, rows, dataset)[0].any())


def find_effects(number: DiscreteNumber, scores: Tensor, rows: Tensor, regression: Regression) -> LevelEffects | None:
    """A basis for the values, if the residual `scores` [rows, outputs] show that they have effects."""
    if not has_effects(number.values, _without_quiet_heaps(number.values, scores), rows, regression.dataset):
        return None
    used = regression.weight > 0
    levels, level = regression.features[used, number.feature].float().unique(return_inverse=True)
    gaps = levels.diff()
    if regression.rows < MIN_ROWS_PER_VALUE * len(levels):
        levels = levels[group_sums(regression.dataset.count[used], level, len(levels)) > MIN_ROWS_PER_VALUE]
    if len(levels) < 2:
        return None
    return LevelEffects(number.feature, levels, 1 / number.scale if number.is_whole else float(gaps.min()))


def find_slopes(
    number: DiscreteNumber, effects: LevelEffects, scores: Tensor, rows: Tensor, regression: Regression
) -> list[LevelEffects]:
    """Bases for each value's own slope in other features, by the residual `scores` of a fit that has its `effects`."""
    features = [
        feature
        for first, encoding in zip(regression.first_features, regression.encodings, strict=True)
        if first not in number.features and len(encoding.centre) <= MAX_COARSE_LEVELS
        for feature in range(first + encoding.mean_columns + encoding.is_indexed, first + len(encoding.centre))
    ]
    if not features:
        return []
    columns = regression.features[:, features][rows]
    slope_scores = columns[..., None] * scores[:, None]
    products, _ = _variance_component(number.values, slope_scores.flatten(1), rows, regression.dataset)
    strengths = products.view(len(features), -1).sum(1) + _slope_trends(number.values, columns, scores)
    strengths, places = strengths.topk(min(MAX_SLOPES, len(features)))
    return [
        LevelEffects(effects.feature, effects.levels, effects.step, features[place])
        for place in places[strengths > 0].tolist()
    ]


def is_label(number: DiscreteNumber, scores: Tensor, rows: Tensor, dataset: Dataset) -> bool:
    """Whether many values have effects, and those of neighbouring values are unrelated, as with serial numbers.

    Each value counts by its z statistic, or a measurement that is heaped at round numbers would pass for a label.
    """
    products, statistics = _variance_component(number.values, scores, rows, dataset)
    shares = number.values.unique(return_counts=True)[1] / len(rows)
    if len(shares) < MIN_LABELS or 1 / shares.square().sum() < MIN_LABELS / 2 or not products.all():
        return False
    neighbours = torch.stack([(statistics[lag:] * statistics[:-lag]).sum(0) for lag in LAGS])
    return bool((neighbours.abs() < MAX_AUTOCORRELATION * (statistics.square() - 1).sum(0)).all())


def _without_quiet_heaps(values: Tensor, scores: Tensor) -> Tensor:
    """The scores, with 0 at each heap that has no clear effect. One heap would otherwise decide the test for all."""
    levels, level = values.unique(return_inverse=True)
    sizes = level.bincount()
    sums, squares = (group_sums(parts, level, len(levels)) for parts in (scores, scores**2))
    is_quiet = (sizes[:, None] > HEAP_SIZE * len(values) / len(levels)) & (sums**2 < HEAP_EVIDENCE**2 * squares)
    return scores * ~is_quiet[level]


def _slope_trends(values: Tensor, columns: Tensor, scores: Tensor) -> Tensor:
    """[columns]: the squared score statistic for a slope in each column that goes with the column's mean in the level,
    or 0 if chance explains it. Such a trend biases an average effect, even where the slopes vary too little to show."""
    levels, level = values.unique(return_inverse=True)
    means = (group_sums(columns, level, len(levels)) / level.bincount()[:, None])[level]
    parts = group_sums(((columns - means) * means)[..., None] * scores[:, None], level, len(levels))
    squares = (parts.sum(0).square() / (parts.square().sum(0) + 1e-12)).amax(1)
    return squares * (squares > TREND_EVIDENCE**2)


def _variance_component(values: Tensor, scores: Tensor, rows: Tensor, dataset: Dataset) -> tuple[Tensor, Tensor]:
    """The score test of a variance component (Lin, 1997), with a standard error that allows for uneven noise.

    Returns, for each output, the sum of the products of two independent scores with the same value, or 0 if chance
    explains it; and each value's z statistic [values, outputs].
    """
    levels, level = values.unique(return_inverse=True)
    count = dataset.count[rows, None]
    if dataset.cluster is not None and not dataset.cluster_nodes:
        pairs, pair = (level * dataset.units + dataset.cluster[rows]).unique(return_inverse=True)
        scores, level, count = group_sums(scores, pair, len(pairs)), pairs // dataset.units, count.new_ones(())
    sums, squares = group_sums(scores, level, len(levels)), group_sums(scores**2 / count, level, len(levels))
    products = (sums**2 - squares).sum(0)
    variance = 2 * ((1 + 1e-9) * squares.square().sum(0) - (scores**4 / count**3).sum(0))
    return products * (products > EVIDENCE * variance.sqrt()), sums / (squares + 1e-300).sqrt()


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
    def of(cls, bases: Sequence[LevelEffects], expansion: Expansion, regression: Regression) -> "RandomEffects":
        """With the variances that they have beside this expansion."""
        widths = {basis: len(basis.levels) + SPARE for basis in bases}
        columns, means, first = [], [], 0
        for basis, width in widths.items():
            value = regression.features[:, basis.feature].float()
            level = torch.searchsorted(basis.levels, value).clamp(max=len(basis.levels) - 1)
            has_effect = basis.levels[level] == value
            columns.append(torch.where(has_effect, first + level, sum(widths.values())))
            covariates = regression.features[:, :0] if _are_fixed(regression) else regression.features
            means.append(level_means(covariates, regression.weight * has_effect, regression.rows, level, width))
            first += width
        effects = cls(widths, torch.stack(columns), torch.block_diag(*means), regression.weight.new_ones(first))
        if _are_fixed(regression):
            ridge = FIXED_RIDGE if regression.loss.is_quadratic else regression.loss.ridge
            return replace(effects, ridge=ridge * effects.ridge)
        return effects._with_variances(expansion, regression)

    def added_to(self, expansion: Expansion) -> "MixedExpansion":
        """With effects of 0 so far."""
        wider = expansion.with_bases(dict(self.bases.items()), self.ridge)
        return MixedExpansion(wider.bases, wider.coefficients, wider.ridge, wider.prior, self)

    def _with_variances(self, expansion: Expansion, regression: Regression) -> "RandomEffects":
        """By Schall's updates (1991). A value never seen has no means either, so its variance includes their part."""
        weight, loss, widths = regression.weight, regression.loss, list(self.bases.values())
        mixed = self.added_to(expansion)
        model, coefficients, ridge = mixed.model(regression)
        for _ in range(VARIANCE_UPDATES):
            coefficients = model.solve(weight, coefficients, ridge, STEPS_PER_UPDATE)
            raw = model.raw(coefficients)
            information = model.totals(weight[:, None] * loss.derivatives(raw, regression.target)[1], power=2)
            freedom = (information / (information + ridge[model.dense :, None])).sum(1)
            dispersion = loss.dispersion(raw, regression.target, weight)
            if not isinstance(loss, MultinomialLoss):
                dispersion /= max(0.1, 1 - float(freedom.sum()) / regression.rows)
            squares = coefficients[:, model.dense :].square().sum(0)
            blocks = (part.split(widths) for part in (ridge[model.dense :], freedom, squares))
            for block, block_freedom, block_squares in zip(*blocks, strict=True):
                block.fill_((dispersion * block_freedom.sum() / (block_squares.sum() + 1e-300)).clamp(1e-6, 1e9))
        predicted = mixed.merged(coefficients)[:, -sum(widths) :] - coefficients[:, model.dense :]
        for block, block_predicted in zip(ridge[model.dense :].split(widths), predicted.split(widths, 1), strict=True):
            block[-SPARE:] = 1 / (1 / block[0] + block_predicted[:, :-SPARE].square().mean() / dispersion)
        return replace(self, ridge=ridge[model.dense :])


@dataclass(frozen=True)
class MixedExpansion(Expansion):
    """An expansion whose last bases are those of the `effects`."""

    effects: RandomEffects

    def model(self, regression: Regression) -> tuple[MixedModel, Tensor, Tensor]:
        """The last layer's model, with a start and a ridge. The levels' means are its last dense columns."""
        fixed, columns = self._fixed.problem(regression), self.effects.columns
        means, covariates = pad(self.effects.means, (0, 0, 0, 1)), self.effects.means.shape[1]
        ridge = pad(fixed.ridge, (0, covariates), value=MEANS_RIDGE * regression.ridge_scale)
        values = torch.stack([basis.multiplier(regression.features) for basis in self.effects.bases])
        design = matrix(
            lambda rows: torch.cat([fixed.design[rows], (means[columns[:, rows]] * values[:, rows, None]).sum(0)], 1),
            len(fixed.target),
            len(ridge),
        )
        problem = GlmProblem(design, fixed.target, fixed.loss, ridge, pad(fixed.prior, (0, covariates)))
        start = torch.cat([pad(self._fixed.coefficients, (0, covariates)), self._effect_coefficients], 1)
        model = MixedModel(problem, columns, len(self.effects.ridge), values)
        return model, start, torch.cat([ridge, self.effects.ridge])

    def merged(self, coefficients: Tensor) -> Tensor:
        """From the coefficients of `model` to its own, in which each effect includes its prior mean."""
        fixed, slopes, effects = coefficients.split([len(self._fixed.ridge), *self.effects.means.T.shape], -1)
        return torch.cat([fixed, effects + slopes @ self.effects.means.T], -1)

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
        return replace(self, coefficients=self.merged(model.solve(weight, start, ridge)))

    def without_folds(self, regression: Regression) -> list[Expansion]:
        model, start, ridge = self.model(regression)
        weights = regression.dataset.training(regression.weight)
        return [replace(self, coefficients=self.merged(model.solve(weight, start, ridge))) for weight in weights]

    def members(self, regression: Regression, held_out: Tensor, fold: int | None) -> Tensor:
        model, start, ridge = self.model(regression)
        whole = model.solve(regression.weight, start, ridge)
        hessian = regression.weight[:, None] * regression.loss.derivatives(model.raw(whole), regression.target)[1]
        bootstrap = _bootstrap(model, model.raw(whole), held_out, hessian, regression, fold)
        dense = information = ridge.new_zeros(())
        for rows in chunks(len(hessian), max(len(bootstrap.multipliers) * regression.outputs, model.dense)):
            design = model.fixed.design[rows]
            dense = dense + bootstrap.gradient(rows, design)
            information = information + hessian[rows].mean(1) @ design.square()
        effects = torch.stack(
            [model.totals(multipliers[:, None] * bootstrap.gradients).T for multipliers in bootstrap.multipliers]
        )
        ridge[: model.dense] = weakened(model.fixed.ridge, information, regression)
        gradients = torch.cat([dense, effects], 2)
        rng = generator(regression.dataset.seed, regression.task.name, fold)
        gradients += normal(gradients.shape, rng, ridge) * (bootstrap.dispersion * ridge).sqrt()
        moves = pad(model.steps(hessian, ridge, gradients), (0, 0, 0, 0, regression.folds if fold is None else 1, 0))
        return self.merged(whole - moves)

    @cached_property
    def _fixed(self) -> Expansion:
        bases = {basis: width for basis, width in self.bases.items() if basis not in self.effects.bases}
        dense = len(self.ridge) - len(self.effects.ridge)
        return Expansion(bases, self.coefficients[:, :dense], self.ridge[:dense], self.prior[:, :dense])

    @property
    def _effect_coefficients(self) -> Tensor:
        return self.coefficients[:, len(self._fixed.ridge) :]


def _are_fixed(regression: Regression) -> bool:
    return regression.task.options.is_linear and not regression.task.is_spread


def _bootstrap(
    model: MixedModel, fitted: Tensor, held_out: Tensor, hessian: Tensor, regression: Regression, fold: int | None
) -> Bootstrap:
    """With residuals of the size of the noise, from the raw outputs of the whole fit and those out of fold.

    A held-out residual has the error of its level's effect in it too, which the redrawn prior would count again. A row
    with leverage h has a fitted residual of 1 - h times that one, so their geometric mean is the residual of HC2.
    """
    bootstrap = regression.bootstrap(model.fixed, fitted, fold)
    if _are_fixed(regression):
        return replace(bootstrap, gradients=bootstrap.gradients * _inflation(model, hessian, regression))
    crossed = regression.bootstrap(model.fixed, held_out, fold)
    gradients = (bootstrap.gradients * crossed.gradients).abs().sqrt().copysign(bootstrap.gradients)
    return Bootstrap(bootstrap.multipliers, gradients, (bootstrap.dispersion * crossed.dispersion) ** 0.5)


def _inflation(model: MixedModel, hessian: Tensor, regression: Regression) -> Tensor:
    """[records, outputs]: what widens the residuals of fixed effects for each row's leverage on its own, as in HC2.

    `hessian` [records, outputs] is weighted. Effects that lie within the clusters take nothing from their totals.
    """
    dataset, leverage = regression.dataset, torch.zeros_like(hessian)
    information = pad(model.totals(hessian), (0, 0, 0, 1), value=torch.inf)
    for column in model.columns:
        if dataset.cluster is None or len((column * dataset.units + dataset.cluster).unique()) > len(column.unique()):
            leverage += (hessian / dataset.count[:, None] / information[column]).nan_to_num(0)
    return (1 - leverage.clamp(max=MAX_LEVERAGE)).rsqrt()
