"""What the fitted model adds to a debiased estimate: its own error at a point, and the answer where rows are few."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

from dcgl.engine.checks import ESTIMATOR, Checks, merge
from dcgl.engine.debiasing.allowances import spanned, unexplained
from dcgl.engine.debiasing.debiased import UNSUPPORTED, Debiased
from dcgl.estimation.dataset import Dataset
from dcgl.nn.members import Members
from dcgl.planner.influence.derivation import LOCAL, ONE_STEP, PLUG_IN
from dcgl.planner.sweeps import Points
from dcgl.stats.student import Z_95

LACKS_ROWS = ("stand-in", "")
_OF_DEBIASED = ("eventless", "outlier", "remainder", "disagrees", "outlasting")
"""The checks of a debiased estimate, which are dropped at a point that the model answers."""
OUTLIER_MARGIN = 1.5
"""A judgement: how many times the gap to the model's value is spanned, since that rests on few outliers too."""


class PlugIn(Protocol):
    def __call__(self, points: Points, /, targeted: bool = True, traced: bool = True) -> tuple[Tensor, Checks]:
        """The measure under the fitted model, as [members, points].

        If it is `traced`, its Monte Carlo error is measured, and may call for further draws.
        """


@dataclass(frozen=True)
class BesideModel:
    kind: str
    """The kind of the measure, such as "E" or "quantile"."""
    estimator: str
    """The name of its estimator where no kernel is needed."""
    points: Points
    plug_in: PlugIn
    dataset: Dataset
    members: Members

    def combined(self, estimate: Debiased) -> tuple[Tensor, Checks]:
        """The measure as [members, points], and checks that include which estimator gave each point."""
        is_local, is_unsupported = estimate.has("local"), estimate.checks[UNSUPPORTED] > 0
        lacks_rows = estimate.checks[LACKS_ROWS] > 0
        is_debiased = ~(is_unsupported | lacks_rows)
        checks = {key: share * (is_debiased | (key[0] not in _OF_DEBIASED)) for key, share in estimate.checks.items()}
        values = self._with_model_errors(estimate, is_debiased)
        if is_unsupported.any():
            values[:, is_unsupported] = self._model(is_unsupported, checks, targeted=True)
        if self.kind in ("E", "P") and (where := estimate.has("uncovered") & is_unsupported & ~is_local).any():
            # Poorer overlap must not make an answer surer, so the interval keeps the error of the rows' own estimate.
            values[:, where] += self._of_members(unexplained(estimate.moves[:, where], self._moves(values[:, where])))
        if (where := lacks_rows & ~is_unsupported).any():
            values[:, where] = self._model(where, checks)
            if self.estimator == ONE_STEP and not self.kind.endswith("density"):
                # The error that the rows would have left stands for the bias that cannot be taken out without them.
                values[:, where] += self._of_members(estimate.moves[:, where]).nan_to_num(0, 0, 0)
        checks.pop((ESTIMATOR, PLUG_IN), None)
        names = {PLUG_IN: ~is_debiased, LOCAL: is_local & is_debiased, self.estimator: ~is_local & is_debiased}
        return values, checks | {(ESTIMATOR, name): where.float() for name, where in names.items() if where.any()}

    def _with_model_errors(self, estimate: Debiased, is_debiased: Tensor) -> Tensor:
        """[members, points]: the estimate, with the errors that only the model shows. A density's are of its log.

        A kernel corrects the mean of the fitted curve over its window, and leaves the curve's shape within it. So the
        part of the model's error that the correction does not follow stays in the estimate. It is nearly all the error
        of a contrast between near doses. A part also stays where weights do not add up to the rows that they stand for.
        """
        centre, moves = estimate.value.clone(), estimate.moves.clone()
        if self.kind.endswith("density"):
            centre, moves = centre.log(), (moves / centre).nan_to_num(0, 0, 0)
        is_ratio, lacks_outliers = estimate.has("ratio"), estimate.has("lacks_outliers")
        leaves_error = estimate.has("local") | estimate.has("partial") | estimate.has("levels")
        is_assisted = is_ratio | (leaves_error & (self.estimator == ONE_STEP)) | lacks_outliers
        if (where := is_debiased & (is_assisted | estimate.smoothed.isfinite())).any():
            # Where the model only moves the replicates, a pass without them is needed just to learn its cost.
            fitted = self._model(where, {}, traced=bool(self.members.rounds or is_ratio[where].any()))
            fitted = fitted.log() if self.kind == "density" else fitted
            sampling_moves = moves[:, where]
            gap = (fitted[0] - centre[where]).nan_to_num(0, 0, 0)
            # A smoothed first stage differs from the model's value by the bias of one. The rows cannot tell which.
            bias = (estimate.smoothed[where] - fitted[0]).nan_to_num(0, 0, 0)
            if self.kind in ("E", "P"):
                # The rows of a level are in one another's fits, so influence values miss most of the correction's
                # noise. Its square stands for its variance, up to theirs: a local heuristic.
                error = sampling_moves.square().mean(0).sqrt()
                is_grouped = (estimate.has("levels") & is_assisted)[where]
                bias -= Z_95 * gap.clamp(-error, error) * is_grouped
            # The model knows whether outliers come to rows like these.
            bias -= OUTLIER_MARGIN * gap * lacks_outliers[where]
            moves[:, where] += spanned(bias, self.dataset)[: len(sampling_moves)]
            moves[:, where] += unexplained(self._moves(fitted), sampling_moves) * is_assisted[where]
            centre[where] += torch.where(is_ratio[where], fitted[0], 0)
        values = centre + self._of_members(moves)
        return values.exp() if self.kind == "density" else values

    def _model(self, where: Tensor, checks: Checks, targeted: bool = False, traced: bool = True) -> Tensor:
        """The plug-in value at the marked points, as [members, those points]. Its failures are added to `checks`."""
        fitted, failures = self.plug_in(self.points.take(where.nonzero()[:, 0].cpu().numpy()), targeted, traced)
        merge(checks, {key: (0.0 * where).masked_scatter(where, share.float()) for key, share in failures.items()})
        return fitted.expand(self.members.size, -1)

    def _moves(self, values: Tensor) -> Tensor:
        """From [members, points] to [replicates, points]."""
        return values[self.members.folds :] - values[0]

    def _of_members(self, moves: Tensor) -> Tensor:
        """From [replicates, points] to [members, points]. The members of the fit itself do not move."""
        return pad(moves, (0, 0, self.members.folds, 0))
