"""Model selection: runs the learners that suit each regression, and chooses among their fits on held-out rows."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch

from dcgl.estimation.dataset import Dataset
from dcgl.estimation.learners.arms import with_arms
from dcgl.estimation.learners.base import MIN_ROWS_FOR_FLEXIBLE, Learner, LearningTask
from dcgl.estimation.learners.curves import with_curves
from dcgl.estimation.learners.expansion import BasisFit
from dcgl.estimation.learners.fits import LinearFit, RegressionFit
from dcgl.estimation.learners.refinement import label_features, refined, without_level_effects
from dcgl.estimation.learners.registry import LEARNERS, MULTICLASS_FALLBACK, QUICK_LEARNERS
from dcgl.estimation.learners.regression import Regression
from dcgl.estimation.learners.selection_uncertainty import with_selection_uncertainty
from dcgl.estimation.learners.stacking import stack
from dcgl.estimation.learners.task import Task
from dcgl.nn.encoding import Encoding
from dcgl.parallel import Progress


def regress(
    tasks: Sequence[Task], encodings: dict[str, Encoding], dataset: Dataset, progress: Progress
) -> list[RegressionFit]:
    """The best fit for each task. Each learner gets its tasks as one batch, so that networks train together."""
    ordinary = [_learning_task(without_level_effects(whole)) for whole in _regressions(tasks, encodings, dataset)]
    _run_learners(ordinary, dataset, progress)
    return [_finished(task, encodings) for task in ordinary]


def _run_learners(ordinary: list[LearningTask], dataset: Dataset, progress: Progress) -> None:
    """Gives each task its candidates, and perhaps a better baseline."""
    # A task's copy for the second round shares its list of candidates.
    second_round = [
        replace(task, high_capacity=True)
        for task in ordinary
        if task.allows_flexible and not task.regression.task.fixed_capacity
    ]
    rounds = [(learner, ordinary) for learner in LEARNERS.values()]
    rounds += [(learner, second_round) for learner in LEARNERS.values() if learner.can_add_capacity]
    for done, (learner, offered) in enumerate(rounds):
        if not (batch := [task for task in offered if _suits(learner, task)]):
            continue
        report = partial(_report, progress, done, len(rounds))
        for number, (task, fit) in enumerate(zip(batch, learner.fit(batch, dataset, report), strict=True), 1):
            report("searching", number / len(batch))
            if isinstance(fit, BasisFit):
                task.candidates.append(fit)
            elif fit:
                task.baseline = fit


def _regressions(tasks: Sequence[Task], encodings: dict[str, Encoding], dataset: Dataset) -> list[Regression]:
    """Each task's standardised problem. A linear conditioner reads no normal scores of ranks."""
    names = sorted({name for task in tasks for name in task.predictors})
    widths = [encodings[name].width for name in names]
    places = torch.arange(sum(widths), device=dataset.device)
    columns = dict(zip(names, places.split(widths), strict=False))
    regressions = []
    for task in tasks:
        read = {
            name: encodings[name].straight if task.options.is_linear else encodings[name] for name in task.predictors
        }
        mask = torch.cat([places[:0], *(columns[name][: encoding.width] for name, encoding in read.items())])
        regressions.append(Regression(task, list(read.values()), mask, dataset))
    return regressions


def _learning_task(regression: Regression) -> LearningTask:
    """With the linear fit as its baseline. That of a spread is a constant, unless slopes clearly do better."""
    linear_fit = LinearFit.of(regression, regression.feature_count)
    if (
        regression.task.is_spread
        and regression.encodings
        and not linear_fit.beats(constant := LinearFit.of(regression, 0))
    ):
        linear_fit = constant
    if requested := _requested(regression):
        return LearningTask(
            regression, linear_fit, linear_fit, is_automatic=False, allows_flexible=requested.is_flexible
        )
    allows_flexible = (
        bool(regression.encodings) and not regression.fills_table and regression.rows >= MIN_ROWS_FOR_FLEXIBLE
    )
    labels = label_features(linear_fit) if allows_flexible and not regression.task.is_spread else []
    return LearningTask(
        regression, linear_fit, linear_fit, is_automatic=True, allows_flexible=allows_flexible, labels=labels
    )


def _requested(regression: Regression) -> Learner | None:
    """The learner that the model names, if that applies. A flexible one is for means, and leaves spreads automatic."""
    learner = LEARNERS.get(regression.task.options.conditioner)
    if not (learner and regression.encodings) or (regression.task.is_spread and learner.is_flexible):
        return None
    return learner if learner.is_multiclass or regression.outputs == 1 else MULTICLASS_FALLBACK


def _suits(learner: Learner, task: LearningTask) -> bool:
    """Whether the learner is to run on this task, in this round."""
    if task.high_capacity and not (task.regression.task.high_capacity or learner.needs_more_rows(task)):
        return False
    if not task.is_automatic:
        return learner is _requested(task.regression)
    if task.is_separated and not task.regression.task.high_capacity:
        return False
    has_classes = task.regression.outputs > 1
    is_quick = learner in QUICK_LEARNERS or (has_classes and learner is MULTICLASS_FALLBACK)
    if task.regression.task.quick and not is_quick:
        return False
    return (learner.is_multiclass or not has_classes) and learner.is_promising(task)


def _select(task: LearningTask) -> RegressionFit:
    """The stack of the candidates, if it was asked for or beats the baseline."""
    if not task.candidates:
        return task.baseline
    task.refit_best()
    if task.is_automatic and task.is_flexible_mean and (curved := with_curves(task)):
        task.candidates.append(curved)
    stacked, optimism = stack(task.candidates, None if task.further_rows is None else task.simplest_of_best)
    return stacked if not task.is_automatic or stacked.beats(task.baseline, optimism) else task.baseline


def _searched(task: LearningTask) -> RegressionFit:
    """The selected fit of one task on its own."""
    _run_learners([task], task.regression.dataset, lambda what, share: None)
    return _select(task)


def _finished(task: LearningTask, encodings: dict[str, Encoding]) -> RegressionFit:
    """The selected fit, refined on its residuals.

    A mean that `auto` has searched for also gets the uncertainty of that selection, and fits for its small arms.
    """
    selected = _select(task)
    fit = refined(selected, task)
    if task.is_automatic and task.is_flexible_mean and not task.regression.task.quick:
        # After a refinement, the other candidates lack what it has added.
        fit = with_selection_uncertainty(fit, task.candidates if fit is selected else [])
        fit = fit if task.is_separated else with_arms(fit, task, encodings, _searched)
    is_grown = any(candidate.is_grown for candidate in task.candidates)
    return replace(fit, is_selected=task.allows_flexible, is_grown=is_grown)


def _report(progress: Progress, done: int, rounds: int, what: str, share: float) -> None:
    progress(what, (done + share) / rounds)
