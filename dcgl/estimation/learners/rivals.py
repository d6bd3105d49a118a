"""Rivals: candidates that fit as well as the chosen fit. Where they disagree with it, its intervals hold them too."""

from collections.abc import Sequence
from dataclasses import dataclass

from dcgl.estimation.learners.expansion import BasisFit
from dcgl.estimation.learners.fits import RegressionFit
from dcgl.estimation.learners.stacking import StackedFit
from dcgl.nn.adjustments import Rival
from dcgl.nn.predictor import Predictor
from dcgl.nn.seeds import generator, normal

EQUALLY_GOOD = 1.0
"""By how many standard errors a rival's held-out deviance may be the higher: the one-standard-error rule of Breiman,
Friedman, Olshen and Stone (1984)."""
NORMAL_QUANTILE = 1.96


def with_rivals(fit: RegressionFit, candidates: Sequence[BasisFit]) -> RegressionFit:
    """The same fit, with replicates that also span its differences from each of these candidates that is equally good.

    So they do for each of several parts of a stack, since the held-out rows could not do without any.
    """
    parts = [part for part, _ in fit.weighted] if isinstance(fit, StackedFit) else []
    others = [candidate for candidate in candidates if all(candidate is not part for part in parts)]
    rivals = [candidate for candidate in others if _is_as_good(candidate, fit)] + (parts if len(parts) > 1 else [])
    return RivalledFit(fit.conditioner, fit.regression, fit.raw, fit.output, fit, rivals) if rivals else fit


def _is_as_good(candidate: BasisFit, fit: RegressionFit) -> bool:
    rows = candidate.validation
    return fit.regression.gain(fit.raw[rows], candidate.validation_raw, rows, -candidate.optimism) <= EQUALLY_GOOD


@dataclass(frozen=True)
class RivalledFit(RegressionFit):
    """Each replicate moves toward or away from each rival, so far that a 95% interval reaches it."""

    chosen: RegressionFit
    rivals: list[BasisFit]

    def _whole(self) -> Predictor:
        predictor, regression = self.chosen._whole(), self.regression
        members, rng = regression.dataset.members, generator(regression.dataset.seed, regression.task.name, "rivals")
        for rival in self.rivals:
            multiples = normal((members.size,), rng, self.raw) / NORMAL_QUANTILE
            multiples[: members.folds] = 0
            predictor.adjustments.append(Rival(self._refitted(rival), multiples))
        return predictor

    def _without_folds(self) -> list[Predictor]:
        return self.chosen._without_folds()

    def _refitted(self, rival: BasisFit) -> Predictor:
        """With its last layer fitted to all the rows, as the chosen fit's is, and a member for each fold."""
        regression = self.regression
        expansions, copies = (rival.expansions[:1], regression.folds) if rival.shares_bases else (rival.expansions, 1)
        layers = [expansion.solved(regression, regression.weight).coefficients for expansion in expansions]
        linear, terms = rival.whole([layer.expand(copies, -1, -1) for layer in layers], 1.0)
        return regression.predictor(rival.conditioner, self.output, linear, terms)
