"""Model-selection uncertainty: a fit's intervals also hold the candidates that fit about as well as it does.

It is a local heuristic. It moves only the bootstrap replicates, and so changes no value.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dcgl.estimation.learners.expansion import BasisFit
from dcgl.estimation.learners.fits import RegressionFit
from dcgl.estimation.learners.stacking import StackedFit
from dcgl.nn.adjustments import CandidateShift
from dcgl.nn.predictor import Predictor
from dcgl.nn.seeds import generator, normal
from dcgl.stats.student import Z_95


def with_selection_uncertainty(fit: RegressionFit, candidates: Sequence[BasisFit]) -> RegressionFit:
    """The same fit, with replicates that also span its difference from each plausible candidate.

    Those are the `candidates` within one standard error of it, and its own parts if it is a stack of several.
    """
    parts = [part for part, _ in fit.weighted] if isinstance(fit, StackedFit) else []
    unused = [candidate for candidate in candidates if all(candidate is not part for part in parts)]
    plausible = [other for other in unused if other.ties_with(fit.raw[other.validation], -other.optimism)]
    if not plausible and len(parts) < 2:
        return fit
    return ShiftedFit(fit.conditioner, fit.regression, fit.raw, fit.output, fit, plausible)


@dataclass(frozen=True)
class ShiftedFit(RegressionFit):
    """The chosen fit, with each replicate shifted toward or away from each plausible candidate.

    A shift is a Normal multiple of the gap between the two, so large that a 95% interval just reaches the candidate.
    """

    chosen: RegressionFit
    plausible: list[BasisFit]
    """Those that are no part of the chosen fit. A shift toward a part only changes a replicate's stacking weights."""

    def _whole(self) -> Predictor:
        chosen, members = self.chosen, self.regression.dataset.members
        rng = generator(self.regression.dataset.seed, self.regression.task.name, "rivals")  # The label seeds the draws.

        def multiples() -> Tensor:
            draws = normal((members.size,), rng, self.raw) / Z_95
            draws[: members.folds] = 0
            return draws

        shifts = [CandidateShift(self._refitted(candidate), multiples()) for candidate in self.plausible]
        if isinstance(chosen, StackedFit) and len(chosen.weighted) > 1:
            predictor = chosen.shifted(torch.stack([multiples() for _ in chosen.weighted]))
        else:
            predictor = chosen._whole()
        predictor.adjustments.extend(shifts)
        return predictor

    def _without_folds(self) -> list[Predictor]:
        return self.chosen._without_folds()

    def _refitted(self, candidate: BasisFit) -> Predictor:
        """The candidate with its last layer fitted to all the rows. It has a member for each fold, and no replicate."""
        regression = self.regression
        expansions = candidate.expansions[:1] if candidate.shares_bases else candidate.expansions
        layers = [expansion.solved(regression, regression.weight).coefficients for expansion in expansions]
        copies = regression.folds // len(layers)
        linear, terms = candidate.whole([layer.expand(copies, -1, -1) for layer in layers], 1.0)
        return regression.predictor(candidate.conditioner, self.output, linear, terms)
