"""Model averaging for one arm: fits from fully pooled to fully separate, weighed by their deviance on its own rows.

A fit to all the rows is decided by the largest arm. A small arm inherits its slopes, and where the arms hardly overlap,
most of an effect is then extrapolation. So the arm's mean is averaged over five candidates:

- the pooled fit;
- the pooled fit at the reference level, plus an effect that is constant, or a line that is shrunk apart from it;
- the plain mean of the arm's rows, or a separate fit to them.

The weights are pseudo-Bayesian model averaging (Geisser and Eddy 1979; Yao et al. 2018): a prior times the held-out
likelihood. Each replicate is that of one candidate, so that an interval holds all that the rows leave open.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from dcgl.estimation.dataset import Dataset
from dcgl.estimation.glm import GlmProblem
from dcgl.estimation.learners.arm_screening import Arm, doubtful_arms
from dcgl.estimation.learners.base import MIN_ROWS_FOR_FLEXIBLE, LearningTask
from dcgl.estimation.learners.fits import LinearFit, RegressionFit
from dcgl.estimation.learners.linear import shrunk_line
from dcgl.estimation.learners.regression import Regression
from dcgl.estimation.learners.stacking import StackedFit
from dcgl.nn.adjustments import ArmMixture
from dcgl.nn.encoding import Encoding
from dcgl.nn.members import Members
from dcgl.nn.predictor import Predictor
from dcgl.units import Moments

PRIOR_ODDS = (1, 8, 1, 4, 4)
"""The odds of the candidates, in the order above. A local heuristic, set beside simulated tables and RealCause: over
half is on pooling, and where the rows reject a constant effect, the arms' slopes are likelier unrelated than near."""
WINDOW = 1 / 20
REJECTED = 1.645
"""A candidate is plausible if it has `WINDOW` times the best likelihood, as in Occam's window (Madigan and Raftery
1994); or if its deviance is higher by under so many standard errors, as when a few rows make all the difference."""
LEAST_REPLICATES = 1 / 8
"""About the least share of the replicates that a candidate gets: enough for a 95% interval to reach it."""
LEAST_INFORMATION = 1e-3
"""A row's information is taken to be at least this, which bounds its working residual. Set by judgement."""
LEAST_DISPERSION = 0.1
"""An arm's least dispersion, as a share of all the rows'. Without it, an arm with no events would reject every
candidate but one. Set by judgement."""
_GOLDEN = (5**0.5 - 1) / 2

Search = Callable[[LearningTask], RegressionFit]


def with_arms(fit: RegressionFit, task: LearningTask, encodings: dict[str, Encoding], search: Search) -> RegressionFit:
    """The fit, with a mixture for each arm in doubt whose own rows do not single out the pooled fit.

    `search` tries all the learners on a task. Three or more classes are left as they are.
    """
    for arm in doubtful_arms(fit, task) if fit.regression.outputs == 1 else ():
        fit = _ArmProblem(fit, arm, encodings, search).mixed()
    return fit


@dataclass(frozen=True)
class MixedArmFit(RegressionFit):
    """A pooled fit, and the candidates that are plausible beside it in one arm."""

    pooled: RegressionFit
    arm: Arm
    effects: list[RegressionFit]
    separate: list[RegressionFit]
    weights: Tensor
    """[candidates]: of the pooled fit, the effects and the separate fits."""
    is_plausible: Tensor
    """[candidates]. Only the pooled fit may not be."""

    def _whole(self) -> Predictor:
        predictor, members = self.pooled._whole(), self.regression.dataset.members
        fits = [fit.finish() for fit in (*self.effects, *self.separate)]
        if self.effects:
            # An effect makes up for whatever the baseline is off by in the arm's rows, in a replicate too.
            rows = self.arm.sample
            baseline = predictor.raw(_inputs(self.regression, self.arm, self.arm.reference, rows), members).detach()
            weight = self.regression.weight[rows] * self.regression.loss.information(self.raw[rows, 0])
            means = baseline[:, 0, :, 0] @ (weight / weight.sum())
            for effect in fits[: len(self.effects)]:
                effect.coefficients.data[:, 0, 0] -= (means - means[: members.folds].mean()) / effect.output.scale
        shares = torch.cat([self.weights.expand(members.folds, -1), self._replicate_shares(members.replicates)])
        return self._mixed(predictor, fits, shares)

    def _without_folds(self) -> list[Predictor]:
        by_fold = zip(*(fit._without_folds() for fit in (self.pooled, *self.effects, *self.separate)), strict=True)
        return [self._mixed(predictor, fits, self.weights[None]) for predictor, *fits in by_fold]

    def _replicate_shares(self, replicates: int) -> Tensor:
        """[replicates, candidates], one-hot: the candidate that each replicate takes.

        They are dealt by a low-discrepancy sequence, so that even the first few replicates have the due shares.
        """
        chances = self.weights.clamp(min=LEAST_REPLICATES) * self.is_plausible
        places = (torch.arange(replicates, device=chances.device).double() * _GOLDEN + 0.5) % 1
        return one_hot(torch.searchsorted(chances.cumsum(0) / chances.sum(), places), len(chances)).double()

    def _mixed(self, predictor: Predictor, fits: list[Predictor], shares: Tensor) -> Predictor:
        """Adds the arm's `fits` to the pooled `predictor`, in place. `shares` is [members, 1 + fits]."""
        arm, encoding = self.arm, self.regression.encodings[self.arm.position]
        mixture = ArmMixture(
            arm.position, encoding, arm.level, arm.reference, fits, len(self.effects), shares[:, 1:].clone()
        )
        predictor.adjustments.append(mixture)
        predictor.conditioner = self.conditioner
        return predictor


@dataclass(frozen=True)
class _ArmProblem:
    """One arm's candidates. Its tensors run over the arm's records."""

    pooled: RegressionFit
    arm: Arm
    encodings: dict[str, Encoding]
    search: Search

    def mixed(self) -> RegressionFit:
        """The model average over the plausible candidates, or the pooled fit if no other is plausible."""
        pooled = self.pooled
        by_fold = pooled._without_folds()
        baseline = self._held_out(by_fold, self.arm.reference)
        effects = self._constant_and_line(self._effect_task(baseline))
        raws = [self._held_out(by_fold, self.arm.level), *(baseline + effect.held_out[:, None] for effect in effects)]
        separate = self._separate_fits(additive=raws[1])
        means = [*map(pooled.output, raws), *(fit.held_out for fit in separate)]
        likelihoods, is_plausible = self._likelihood_ratios([pooled.output.link(mean) for mean in means])
        if not is_plausible[1:].any():
            return pooled
        weights = likelihoods * is_plausible * likelihoods.new_tensor(PRIOR_ODDS)
        weights /= weights.sum()
        raw = pooled.raw.index_put((self.arm.rows,), pooled.output.link(torch.stack(means, -1).nan_to_num() @ weights))
        is_kept = pad(is_plausible[1:], (1, 0), value=True)
        return MixedArmFit(
            pooled.conditioner.removesuffix(" + arms") + " + arms",
            pooled.regression,
            raw,
            pooled.output,
            pooled,
            self.arm,
            list(compress(effects, is_plausible[1:])),
            list(compress(separate, is_plausible[1 + len(effects) :])),
            weights[is_kept],
            is_plausible[is_kept],
        )

    def _separate_fits(self, additive: Tensor) -> list[RegressionFit]:
        """The arm's plain mean and its own line, or in place of the line whatever a search finds to beat it.

        A search is worth its time only if the line beats the raw outputs `additive` of a constant effect, and the arm
        is not a level of a covariate. A filled table would not be cross-fitted.
        """
        whole, moments = self.pooled.regression.task, self.pooled.regression.task.moments
        is_covariate = bool(whole.endogenous) and whole.predictors[self.arm.position] not in whole.endogenous
        task = self._task("separate", replace(moments, target=moments.target[self.arm.rows]), self._weight)
        constant, line = self._constant_and_line(task)
        gain = self.pooled.regression.gain(self.pooled.output.link(line.held_out), additive, self.arm.rows)
        has_rows = task.regression.rows >= MIN_ROWS_FOR_FLEXIBLE and not task.regression.fills_table
        if gain > 0 and has_rows and not is_covariate:
            return [constant, self.search(replace(task, baseline=line))]
        return [constant, line]

    def _likelihood_ratios(self, raws: list[Tensor]) -> tuple[Tensor, Tensor]:
        """From held-out raw outputs: each one's quasi-likelihood over the best's, and whether it is plausible.

        Survey weights and clusters lessen what the rows count for, by way of a robust dispersion.
        """
        regression, weight, rows = self.pooled.regression, self._weight, self.arm.rows
        deviances = (regression.loss.deviance(torch.stack(raws), self._target) @ weight).nan_to_num(torch.inf)
        best = raws[int(deviances.argmin())]
        gradient, hessian = regression.loss.derivatives(best, self._target)
        robust = regression.dataset.covariance(weight[:, None] * gradient, weight, rows) / (weight @ hessian)
        overall = regression.loss.dispersion(self.pooled.raw, regression.target, regression.weight)
        pearson = regression.loss.dispersion(best, self._target, weight)
        dispersion = max(pearson, float(robust), LEAST_DISPERSION * overall)
        likelihoods = ((deviances.min() - deviances) / dispersion).exp()
        gains = deviances.new_tensor([regression.gain(best, raw, rows) for raw in raws])
        return likelihoods, (likelihoods >= WINDOW) | ((gains < REJECTED) & deviances.isfinite())

    def _held_out(self, by_fold: list[Predictor], level: int) -> Tensor:
        """[records, 1]: the pooled raw output, out of fold, with the arm's predictor at this level."""
        raw = torch.empty_like(self._target)
        for fold, predictor in enumerate(by_fold):
            if (is_in := self._dataset.fold == fold).any():
                inputs = _inputs(self.pooled.regression, self.arm, level, self.arm.rows[is_in])
                raw[is_in] = predictor.raw(inputs, Members())[0, 0].detach()
        return raw

    def _effect_task(self, baseline: Tensor) -> LearningTask:
        """The working problem of IRLS for what the arm adds to the raw `baseline`, from the best constant."""
        regression = self.pooled.regression
        zero = baseline.new_zeros(1, 1)
        problem = GlmProblem(
            torch.ones_like(baseline), self._target, regression.loss, regression.ridge(1), zero, baseline
        )
        constant = problem.solve(self._weight[None], zero[None]).coefficients[0]
        gradient, _ = regression.loss.derivatives(baseline + constant, self._target)
        information = regression.loss.information(baseline + constant).clamp(min=LEAST_INFORMATION)
        weight = self._weight * information[:, 0]
        target = (constant - gradient / information)[:, 0]
        return self._task("effect", Moments("squared", target), weight * (self._weight.sum() / weight.sum()))

    def _task(self, name: str, moments: Moments, weight: Tensor) -> LearningTask:
        """A regression on the arm's rows and the other predictors, which keep the scales that all the rows give."""
        whole, position = self.pooled.regression.task, self.arm.position
        others = whole.predictors[:position] + whole.predictors[position + 1 :]
        name = f"{whole.name} {name} {position} {self.arm.level}"
        task = replace(whole, name=name, predictors=others, moments=moments, weight=weight, high_capacity=False)
        encodings = [self.encodings[other] for other in others]
        mask = torch.arange(sum(encoding.width for encoding in encodings), device=weight.device)
        regression = Regression(task, encodings, mask, self._dataset)
        linear_fit = LinearFit.of(regression, regression.feature_count)
        return LearningTask(regression, linear_fit, linear_fit, is_automatic=True, allows_flexible=True)

    def _constant_and_line(self, task: LearningTask) -> list[RegressionFit]:
        return [LinearFit.of(task.regression, 0), StackedFit.of([(shrunk_line(task), 1.0)])]

    @cached_property
    def _dataset(self) -> Dataset:
        dataset, rows = self.pooled.regression.dataset, self.arm.rows
        return dataset.subset(rows, dataset.multipliers[:, rows])

    @cached_property
    def _weight(self) -> Tensor:
        return self.pooled.regression.weight[self.arm.rows]

    @cached_property
    def _target(self) -> Tensor:
        return self.pooled.regression.target[self.arm.rows]


def _inputs(regression: Regression, arm: Arm, level: int, rows: Tensor) -> list[Tensor]:
    """The predictors of these records as a `Predictor` takes them, with the arm's at one of its levels."""
    inputs = [regression.dataset.values[name][rows].view(1, 1, -1) for name in regression.task.predictors]
    inputs[arm.position] = regression.encodings[arm.position].levels[level].view(1, 1, 1)
    return inputs
