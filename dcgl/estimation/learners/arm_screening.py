"""Finds the arms that a fit to all the rows may serve badly. An arm is a level of any parent that has few levels."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from heapq import nlargest

import torch
from torch import Tensor

from dcgl.estimation.learners.base import MAX_ARMS, LearningTask
from dcgl.estimation.learners.fits import RegressionFit
from dcgl.estimation.learners.regression import Regression
from dcgl.estimation.learners.stacking import StackedFit
from dcgl.estimation.weighted import group_sums

# These are local heuristics, set beside simulated tables and the benchmarks.
MIN_ROWS = 12
"""How many of an arm's rows each fold must leave, for the arm to have fits of its own."""
MAX_ROWS = 4096
"""In how many of an arm's records, and of the table's, to look."""
POOR_OVERLAP = 2.5
"""The population's mean squared distance from an arm's mean prognostic score, over the arm's. A trial has 1."""
MATERIAL = 0.25
"""That distance must also be so many times the variance of the noise, or there is little to extrapolate."""
LACK_OF_FIT = 3.0
"""The z statistic from which an arm's residuals count as having a pattern."""
MAX_POOR_OVERLAP, MAX_LACK_OF_FIT = 2, 1
"""How many arms are taken for each reason, worst first. They bound the time of a fit, and of each use of it."""


@dataclass(frozen=True, eq=False)
class Arm:
    """One level of one predictor."""

    position: int
    """The predictor's place."""
    level: int
    reference: int
    """The commonest level. Both index the encoding's levels."""
    in_arm: Tensor
    """[records]: whether each has the level, and a weight."""
    sample: Tensor
    """The indices of some of those, at random."""

    @cached_property
    def rows(self) -> Tensor:
        """The indices of all its records."""
        return self.in_arm.nonzero()[:, 0]


def doubtful_arms(fit: RegressionFit, task: LearningTask) -> list[Arm]:
    """The arms that overlap poorly with the population, or in which `fit` shows lack of fit. The smallest is last."""
    regression = task.regression
    population = regression.sample_rows(MAX_ROWS)
    is_unshrunk = fit.raw is task.linear_fit.raw
    slopes = (task.linear_fit.whole.coefficients[0] if is_unshrunk else task.shrunk.coefficients).mean(0)[1:]
    noise = _noise(fit, population)
    arms = list(_arms(regression))
    scores = partial(_prognostic_scores, fit, slopes)
    distances = {arm: _prognostic_distance(fit, partial(scores, arm), arm, population, noise) for arm in arms}
    misfits = {arm: _lack_of_fit(fit, arm.sample) for arm in arms}
    doubtful = _worst(distances, POOR_OVERLAP, MAX_POOR_OVERLAP) + _worst(misfits, LACK_OF_FIT, MAX_LACK_OF_FIT)
    return sorted(dict.fromkeys(doubtful), key=lambda arm: -len(arm.rows))


def _arms(regression: Regression) -> Iterator[Arm]:
    """Every level but the commonest of each predictor with few levels, if it has rows enough."""
    dataset, is_used = regression.dataset, regression.weight > 0
    for position, (name, encoding) in enumerate(zip(regression.task.predictors, regression.encodings, strict=True)):
        if not 1 < len(encoding.levels) <= MAX_ARMS:
            continue
        levels = dataset.values[name] == encoding.levels[:, None]
        reference = int((levels * regression.weight).sum(1).argmax())
        for level, in_arm in enumerate(levels & is_used):
            if level == reference:
                continue
            sample = dataset.sample(in_arm, MAX_ROWS)
            by_fold = group_sums(dataset.count[sample], dataset.fold[sample], regression.folds)
            if by_fold.sum() - by_fold.max() >= MIN_ROWS:
                yield Arm(position, level, reference, in_arm, sample)


def _worst(scores: dict[Arm, float], threshold: float, most: int) -> list[Arm]:
    return [arm for arm in nlargest(most, scores, key=scores.__getitem__) if scores[arm] > threshold]


def _noise(fit: RegressionFit, rows: Tensor) -> float:
    """The variance of these records' noise, on the scale of the link."""
    loss, raw, weight = fit.regression.loss, fit.raw[rows], fit.regression.weight[rows]
    information = float(weight @ loss.information(raw[:, 0]) / weight.sum())
    return loss.dispersion(raw, fit.regression.target[rows], weight) / max(information, 1e-12)


def _prognostic_scores(fit: RegressionFit, slopes: Tensor, arm: Arm, rows: Tensor) -> Tensor:
    """What the fit predicts for these records at the arm's reference level, up to a constant (Hansen 2008).

    That is the fit less the linear effect, by `slopes` [features], of the arm's predictor; unless the best candidate
    has a function for each of its levels.
    """
    regression = fit.regression
    span, features = regression.spans[arm.position], regression.features_of(rows)
    leader = fit.weighted[0][0] if isinstance(fit, StackedFit) else None
    if leader and leader.arms and leader.arms.first == span.start:
        encoding = regression.encodings[arm.position]
        features = features.clone()
        features[:, span.start : span.stop] = encoding(encoding.levels[arm.reference])
        return leader.expansions[0].raw(features)[:, 0]
    return fit.raw[rows, 0] - features[:, span.start : span.stop] @ slopes[span.start : span.stop]


def _prognostic_distance(
    fit: RegressionFit, scores_of: Callable[[Tensor], Tensor], arm: Arm, population: Tensor, noise: float
) -> float:
    """The mean squared distance from the arm's mean prognostic score: the population's over the arm's.

    `population` has the indices of some records. It is 0 if their distance is small beside the variance of the `noise`.
    """
    regression = fit.regression
    in_arm, overall = scores_of(arm.sample), scores_of(population)
    arm_weight, overall_weight = regression.weight[arm.sample], regression.weight[population]
    centre = arm_weight @ in_arm / arm_weight.sum()
    within = float(arm_weight @ (in_arm - centre) ** 2 / arm_weight.sum())
    # The variance of few rows may be too low by chance, and is taken three standard errors higher.
    within *= 1 + 3 * (2 / float(regression.dataset.count[arm.sample].sum())) ** 0.5
    distance = float(overall_weight @ (overall - centre) ** 2 / overall_weight.sum())
    return distance / max(within, 1e-12) if distance > MATERIAL * noise else 0.0


def _lack_of_fit(fit: RegressionFit, rows: Tensor) -> float:
    """The greater of two z statistics on these records' held-out residuals.

    One is for a slope in the fit itself, which tests its calibration. The other is for random slopes in all the
    features: a score test of a variance component (Goeman, van de Geer and van Houwelingen 2006).
    """
    regression = fit.regression
    weight, count = regression.weight[rows], regression.dataset.count[rows]
    columns = torch.cat([fit.raw[rows], regression.features[rows]], 1)
    scores = regression.scores(fit.raw[rows], rows) * (columns - weight @ columns / weight.sum())
    totals = scores.sum(0)
    covariance = regression.dataset.covariance(scores, weight, rows)
    calibration = totals[0].abs() / covariance[0, 0].sqrt()
    totals, covariance = totals[1:], covariance[1:, 1:]
    same_row = (scores[:, 1:].square().sum(1) / count).square().sum()
    variance = 2 * (covariance.square().sum() - same_row).clamp(min=0.1 * float(same_row))
    slopes = (totals @ totals - covariance.trace()) / variance.sqrt()
    return float(torch.stack([calibration, slopes]).nan_to_num(0, 0, 0).max())
