"""How well the rows support a one-step estimate: its effective rows, overlap and clusters, and any bias left."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from dcgl.engine.checks import Checks
from dcgl.engine.debiasing.debiased import UNSUPPORTED, Trait
from dcgl.engine.debiasing.execution import StageRun
from dcgl.engine.debiasing.one_step import OneStep
from dcgl.engine.debiasing.remainder import is_biased, remainder_p_values
from dcgl.engine.debiasing.smoothing import Smoothing
from dcgl.estimation.weighted import group_sums

LEAST_ROWS = 5
"""A judgement: with fewer effective rows than this, the model answers."""
LEAST_COVERED = 2 / 3
"""If the weights add up to clearly less than this, too much of the population has no row like it."""
NEARLY_COVERED = 0.95
"""A judgement: if they seem to add up to less than this, the model's own error is part of the interval."""
EVEN_WEIGHTS = 0.9
"""A judgement: weights are even if their effective rows are more than this share of the rows that have any."""
IN_ONE_FOLD = 0.9
"""With this share of a stage's weight in one fold, there is nothing to cross-fit."""


@dataclass(frozen=True)
class Support:
    """Looks at each stage's weights at the widest bandwidth. Masks are [points], or [stages, points]."""

    runs: Sequence[StageRun]
    one_step: OneStep
    smoothing: Smoothing

    def checks(self) -> Checks:
        """Where the model must answer instead, where clusters are too few, and where follow-up is too short."""
        one_step, nuisances = self.one_step, self.runs[0].nuisances
        has_few_rows = ~(self._rows >= LEAST_ROWS)
        checks = {UNSUPPORTED: (has_few_rows | self._is_uncovered | self._is_in_one_fold).any(0)}
        # The first stage has weights but no fit, so nothing makes up for the rows that it cannot stand for.
        if nuisances.store.study.regimes != [frozenset()]:
            checks[UNSUPPORTED] |= nuisances.share_outside_regime(self.runs[0].stage) > 1 - NEARLY_COVERED
        has_few_clusters = torch.stack([leverage.has_few_clusters[0] for leverage in one_step.leverages])
        if has_few_clusters.any():
            # A question about one named cluster is a question about its rows.
            checks["clusters", ""] = has_few_clusters.any(0) & ~(has_few_clusters[0] & self._names_clusters)
        for run, sums, rows in zip(self.runs, one_step.stages, self._rows, strict=True):
            if run.stage.period is not None and nuisances.store.has_rows:
                follow_up = nuisances.follow_up(run.stage.followed[-1])
                checks |= follow_up.checks(run.stage.nodes[0], sums.horizons, sums.mass[0], rows)
        return checks

    def traits(self) -> dict[Trait, Tensor]:
        nowhere = torch.zeros_like(self._is_uncovered[0])
        has_levels = any(run.stage.expected and run.nuisances.groupings(run.stage) for run in self.runs)
        return {
            "local": self.smoothing.of_anything,
            "uncovered": (self._is_uncovered & (self._rows >= LEAST_ROWS)).any(0),
            "partial": (self._falls_short & self._corrects).any(0),
            "levels": nowhere | has_levels,
        }

    def remainders(self, gradient: Tensor, error: Tensor, tests: int) -> Checks:
        """For each stage that corrects a fit, where it leaves a bias.

        The estimate is a function of the means with this `gradient` and standard `error`, and one of so many `tests`.
        """
        checks, means = Checks(), self.one_step.means[:, 0]
        for run, sums, shares in zip(self.runs, self.one_step.stages, self._shares, strict=True):
            if run.stage.expected and run.nuisances.store.has_rows:
                # The assigned arm's residuals are the ones that matter; those of all arms show a shared error better.
                kinds = sums.totals[:, 0], sums.residuals[:-1]
                residuals = torch.stack([OneStep.centred(kind, gradient[:, 0], means) for kind in kinds])
                excess = shares / shares.sum(-1, keepdim=True) - self._shares[0]
                p_values = remainder_p_values(run.stage, run.nuisances, excess, residuals, sums.residuals[-1], error)
                checks["remainder", run.stage.nodes[-1]] = is_biased(run, p_values, error, tests)
        return checks

    @cached_property
    def _rows(self) -> Tensor:
        """[stages, points]: the effective sample size."""
        return torch.stack([leverage.rows[0] for leverage in self.one_step.leverages])

    @cached_property
    def _shares(self) -> list[Tensor]:
        """For each stage, the share of the population that each record stands for, as [points, records]."""
        return [sums.mass[0] / self.one_step.masses[0][0, :, None] for sums in self.one_step.stages]

    @cached_property
    def _covered(self) -> Tensor:
        """[stages, points]: the share of the population that all the records stand for. It is 1 under good overlap."""
        return torch.stack([shares.sum(-1) for shares in self._shares])

    @cached_property
    def _covered_error(self) -> Tensor:
        """[stages, points]: the standard error of that share."""
        pairs = zip(self._shares, self._covered, strict=True)
        deviations = (shares - covered[:, None] * self._shares[0] for shares, covered in pairs)
        return torch.stack([(deviation**2 / self.one_step.dataset.count).sum(-1).sqrt() for deviation in deviations])

    @cached_property
    def _reachable(self) -> Tensor:
        """[stages, points]: the most that `_covered` can be expected to reach. It is a half beside a threshold, where
        only the side of a window on which the evidence lies has comparable rows."""
        evidence = ([equality.node for equality in run.stage.baseline.equalities] for run in self.runs)
        return 1 / (1 + torch.stack([*map(self.smoothing.of_nodes, evidence)]).double())

    @cached_property
    def _is_uncovered(self) -> Tensor:
        return ~(self._covered >= (1 - 3 * self._covered_error).clamp(max=LEAST_COVERED) * self._reachable)

    @property
    def _falls_short(self) -> Tensor:
        """Uneven weights hint at poor overlap, so half a standard error of shortfall counts. Even ones, as in a
        subgroup of a trial, must fall short by two."""
        count = self.one_step.dataset.count
        weighted_rows = torch.stack([(shares != 0).double() @ count for shares in self._shares])
        errors = torch.where(self._rows > EVEN_WEIGHTS * weighted_rows, 2.0, 0.5)
        return self._covered < (1 - errors * self._covered_error).clamp(max=NEARLY_COVERED) * self._reachable

    @property
    def _is_in_one_fold(self) -> Tensor:
        """[stages, points]: whether a stage that corrects a fit has nearly all its weight in one fold.

        The fit without that fold lacks what all the others have, and its residuals would add it again.
        """
        dataset = self.one_step.dataset
        by_fold = torch.stack([group_sums(shares, dataset.fold, dataset.members.folds, -1) for shares in self._shares])
        return (by_fold.amax(-1) > IN_ONE_FOLD * self._covered) & self._corrects

    @property
    def _corrects(self) -> Tensor:
        """[stages, 1]: whether each corrects a fit by its residuals."""
        return self._rows.new_tensor([[bool(run.stage.expected)] for run in self.runs], dtype=torch.bool)

    @property
    def _names_clusters(self) -> bool:
        """Whether the first stage reads which cluster a row is in."""
        dataset = self.one_step.dataset
        assert dataset.cluster is not None
        columns = (dataset.values[name] for name in self.runs[0].stage.nodes)
        pairs = (torch.stack([column, dataset.cluster]).unique(dim=1) for column in columns)
        return any(pair.shape[1] == len(pair[0].unique()) == dataset.units for pair in pairs)
