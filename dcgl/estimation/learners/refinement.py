"""Adds to a fit what smooth functions miss: periods, and an effect for each of many levels."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from dcgl.estimation.learners.base import LearningTask
from dcgl.estimation.learners.crossed_levels import find_crossed_effects
from dcgl.estimation.learners.expansion import BasisFit, Expansion
from dcgl.estimation.learners.fits import MEAN_EVIDENCE, RegressionFit
from dcgl.estimation.learners.level_screening import (
    distinct_groupings,
    find_effects,
    find_heaps,
    find_slopes,
    has_effects,
    is_label,
)
from dcgl.estimation.learners.periodogram import PeriodAxis, axes, find_period
from dcgl.estimation.learners.random_effects import RandomEffects, backfitted
from dcgl.estimation.learners.regression import DiscreteNumber, Regression
from dcgl.estimation.learners.stacking import StackedFit
from dcgl.nn.bases.basis import Basis
from dcgl.nn.bases.levels import CrossedEffects, LevelEffects
from dcgl.nn.losses import MultinomialLoss

# These are local heuristics, set by judgement.
MAX_ROWS = 2**17
"""In how many records' residuals to look."""
MAX_PERIODS = 8
"""The most periods that one predictor gets."""
MAX_CROSSINGS = 3
"""The most pairs of predictors whose combinations get effects."""
ADDED_RIDGE = 1.0
"""The ridge on a harmonic or a heap's indicator. It keeps one that no row shows within the size of the noise."""


def label_features(linear_fit: RegressionFit) -> list[int]:
    """The features of the numbers that, by the linear fit's residuals, are mere labels."""
    regression = linear_fit.regression
    rows = regression.sample_rows(MAX_ROWS)
    scores = _scores(linear_fit, rows)
    labels = [
        number for number in regression.discrete_numbers(rows) if is_label(number, scores, rows, regression.dataset)
    ]
    return [feature for number in labels for feature in number.features]


def without_level_effects(regression: Regression) -> Regression:
    """The regression that the learners are to see: less the effects that names of many levels have in a linear fit.

    Those effects would be noise to a search for bends. This is a step of backfitting, and `refined` makes the next.
    """
    bases = list(regression.indexed_names(regression.dataset.fold[:0]))
    is_searched = not (regression.task.options.is_linear or regression.task.is_spread or regression.can_tabulate)
    if not (bases and is_searched) or isinstance(regression.loss, MultinomialLoss):
        return regression
    line = _line(regression.target.new_zeros(1, 1), regression)
    pilot = _effects_beside(line, bases, regression).added_to(line).solved(regression, regression.weight)
    return regression.without_effects(pilot.level_effects(regression.features))


def refined(fit: RegressionFit, task: LearningTask) -> RegressionFit:
    """The fit with the effects of its indexed names, and each addition that its residuals call for and that lowers
    its held-out deviance.

    The smooth part keeps its bases, so it goes on interpolating and extrapolating. Only the last layers are refitted.
    """
    regression = task.regression
    if not (isinstance(fit, StackedFit) or fit is task.linear_fit):
        assert regression.original is regression, "a fit without the levels' effects must have a last layer for them"
        # A table whose cells have few rows may have won only for want of their effects, which are better shrunk.
        shrunk = refined(task.linear_fit, task) if task.is_automatic and task.is_flexible_mean else task.linear_fit
        return shrunk if shrunk is not task.linear_fit and shrunk.beats(fit) else fit
    rows = regression.sample_rows(MAX_ROWS)
    if regression.task.is_spread:
        return _with_spread_effects(fit, task, rows)
    is_searched = task.is_automatic and _may_search(task, fit, rows)
    numbers = regression.discrete_numbers(rows) if is_searched else []
    if is_searched:
        fit = _with_periods(fit, task, axes(regression, rows, numbers), rows)
    if numbers and (heaps := find_heaps(numbers, _scores(fit, rows), rows, regression)):
        fit = _with_basis(fit, task, heaps, len(heaps.terms), "levels")
    return _with_mean_effects(fit, task, numbers, rows)


def _with_spread_effects(fit: RegressionFit, task: LearningTask, rows: Tensor) -> RegressionFit:
    """A spread, with random effects for the indexed names that the residuals of these records call for."""
    regression = task.regression
    bases = [
        basis
        for basis, name in regression.indexed_names(rows).items()
        if has_effects(name.values, _scores(fit, rows), rows, regression.dataset)
    ]
    return wider if bases and (wider := _with_effects(fit, task, bases)).beats(fit) else fit


def _with_mean_effects(
    fit: RegressionFit, task: LearningTask, numbers: list[DiscreteNumber], rows: Tensor
) -> RegressionFit:
    """A mean, with the effects of all its indexed names. Those of the `numbers`, random slopes, and those of crossed
    levels are added in turn, if the residuals of these records call for them and they lower the held-out deviance."""
    regression = task.regression
    grouped_by = regression.indexed_names(rows)
    best = _with_effects(fit, task, list(grouped_by)) if grouped_by else fit
    if not ((grouped_by or task.is_automatic) and _may_search(task, best, rows)):
        return best
    scores = _scores(best, rows)
    of_numbers = {basis: number for number in numbers if (basis := find_effects(number, scores, rows, regression))}
    of_numbers = distinct_groupings(of_numbers, scores, rows, regression.dataset)
    bases = list(grouped_by)

    def try_adding(offered: Iterable[LevelEffects]) -> bool:
        """Refits `best` with the useful ones of these effects, if that is better. Returns whether it was."""
        nonlocal best, scores
        if not (useful := _useful(offered, best)):
            return False
        if not (wider := _best_with_effects(fit, task, bases + useful)).beats(best):
            return False
        best, scores = wider, _scores(wider, rows)
        bases.extend(useful)
        return True

    try_adding(of_numbers)
    grouped_by |= {basis: number for basis, number in of_numbers.items() if basis in bases}
    try_adding(
        slope for basis, number in grouped_by.items() for slope in find_slopes(number, basis, scores, rows, regression)
    )
    for _ in range(MAX_CROSSINGS if task.is_automatic else 0):
        crossed = find_crossed_effects(regression, numbers, bases, scores, rows)
        if not (crossed and try_adding([crossed])):
            break
    return best


def _useful(offered: Iterable[LevelEffects], fit: RegressionFit) -> list[LevelEffects]:
    """The bases whose effects lower the held-out deviance when each in turn is fitted to what is left: one pass of
    backfitting, which costs a fraction of a refit of the stack."""
    regression, raw, useful = fit.regression, fit.raw, []
    for basis in offered:
        wider = backfitted(basis, raw, regression)
        if regression.gain(wider, raw) > MEAN_EVIDENCE:
            useful.append(basis)
            raw = wider
    return useful


def _with_periods(fit: RegressionFit, task: LearningTask, along: Iterable[PeriodAxis], rows: Tensor) -> RegressionFit:
    """With the harmonics of each period that the residuals of these records show along one of the axes."""
    scores = _scores(fit, rows)
    for axis in along:
        for _ in range(MAX_PERIODS):
            basis = find_period(axis, scores)
            if not basis or (wider := _with_basis(fit, task, basis, 2 * basis.count, "periods")) is fit:
                break
            fit, scores = wider, _scores(wider, rows)
    return fit


def _with_basis(fit: RegressionFit, task: LearningTask, basis: Basis, width: int, what: str) -> RegressionFit:
    """The fit with the basis's `width` columns, shown as `+ what`, if they lower the held-out deviance; or `fit`."""
    ridge = fit.raw.new_full((width,), ADDED_RIDGE * task.regression.ridge_scale)
    widen = partial(Expansion.with_bases, bases={basis: width}, ridge=ridge)
    wider = _widened(_stack_parts(fit, task), task.regression, what, widen)
    return wider if wider.beats(fit) else fit


def _best_with_effects(fit: RegressionFit, task: LearningTask, bases: list[LevelEffects]) -> StackedFit:
    """The better of this fit and the linear one, each with these effects.

    A flexible fit may have won only by following the effects of a number that is a label, or of crossed levels.
    """
    wider = _with_effects(fit, task, bases)
    if not (task.labels or isinstance(bases[-1], CrossedEffects)) or fit is task.linear_fit:
        return wider
    plain = _with_effects(task.linear_fit, task, bases)
    return wider if wider.beats(plain) else plain


def _with_effects(fit: RegressionFit, task: LearningTask, bases: list[LevelEffects]) -> StackedFit:
    """The fit with random effects for these bases, refitted to the target that still has the levels' effects in it."""
    regression = task.regression.original
    weighted = _stack_parts(fit, task)
    leader, _ = weighted[0]
    return _widened(weighted, regression, "levels", _effects_beside(leader.expansions[0], bases, regression).added_to)


def _effects_beside(expansion: Expansion, bases: list[LevelEffects], regression: Regression) -> RandomEffects:
    return RandomEffects.of(bases, expansion.problem(regression).held(), expansion.coefficients, regression)


def _scores(fit: RegressionFit, rows: Tensor) -> Tensor:
    """[rows, outputs]: the weighted out-of-fold residuals, centred."""
    return fit.regression.scores(fit.raw[rows], rows)


def _may_search(task: LearningTask, fit: RegressionFit, rows: Tensor) -> bool:
    """Whether to look for more in the residuals of these records. Each class multiplies the cost of what is found."""
    is_too_costly = task.regression.task.quick and task.regression.outputs > 1
    return task.allows_flexible and not is_too_costly and not _is_separated(fit, rows)


def _is_separated(fit: RegressionFit, rows: Tensor) -> bool:
    """Whether the fit separates the classes, or all its residuals amount to less than one row's.

    Score tests take no account of the residuals' size, and would find effects in them.
    """
    has_no_errors = isinstance(fit.regression.loss, MultinomialLoss) and bool(_scores(fit, rows).square().sum() < 1)
    return has_no_errors or fit.regression.is_separated_by(fit.raw[rows], rows)


def _stack_parts(fit: RegressionFit, task: LearningTask) -> list[tuple[BasisFit, float]]:
    """The candidates of a stack with their weights, or the linear fit as the only one."""
    if isinstance(fit, StackedFit):
        return fit.weighted
    return [(task.candidate(fit.conditioner, [_line(task.linear_fit.whole.coefficients[0], task.regression)]), 1.0)]


def _line(coefficients: Tensor, regression: Regression) -> Expansion:
    """An expansion with no basis and a weak ridge, from `coefficients` [outputs, 1 + some features]."""
    coefficients = regression.padded(coefficients)
    return Expansion({}, coefficients, regression.ridge(coefficients.shape[1]), torch.zeros_like(coefficients))


def _widened(
    weighted: list[tuple[BasisFit, float]], regression: Regression, what: str, widen: Callable[[Expansion], Expansion]
) -> StackedFit:
    """The stack with `widen` applied to each expansion, and last layers fitted to `regression` without each fold."""
    wider = []
    for candidate, share in weighted:
        if candidate.shares_bases:
            expansions = widen(candidate.expansions[0]).without_folds(regression)
        else:
            folds = zip(candidate.expansions, regression.dataset.training(regression.weight), strict=True)
            expansions = [widen(expansion).solved(regression, weight) for expansion, weight in folds]
        name = f"{candidate.conditioner.removesuffix(f' + {what}')} + {what}"
        wider.append((replace(candidate, conditioner=name, regression=regression, expansions=expansions), share))
    return StackedFit.of(wider)
