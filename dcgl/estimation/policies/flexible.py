"""A flexible rule, by the DR-learner (Kennedy 2023): the doubly robust scores are regressed on the rule's nodes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dcgl.estimation.dataset import Dataset
from dcgl.estimation.learners.selection import regress
from dcgl.estimation.learners.task import Task
from dcgl.model.options import Options
from dcgl.nn.encoding import Encoding
from dcgl.nn.members import Members
from dcgl.nn.rules import RegressionRule
from dcgl.nn.seeds import generator, permutation
from dcgl.parallel import Progress
from dcgl.units import Moments

TIED = 1e-5
"""Predicted gains that differ by less than this share of their spread may differ by rounding alone."""


@dataclass(frozen=True)
class ScoreRegression:
    """What the rules of one policy are learned from."""

    name: str
    dataset: Dataset
    encodings: dict[str, Encoding]
    """The encodings of the nodes that the rule reads."""
    targets: Tensor
    """[records, regressions]: times `loadings`, [regressions, actions - 1], each action's score less the control's."""
    loadings: Tensor
    precision: Tensor
    """[records, regressions]: weights that are functions of those nodes alone, and so leave each mean as it is."""
    actions: Tensor
    options: Options

    def rules(self, weights: Sequence[Tensor], share: float | None, progress: Progress) -> list[RegressionRule]:
        """A rule for each of these weights of the records. A record with no weight has no part in its regressions:
        not in their bases, nor in the choice among the learners."""
        names, count = tuple(self.encodings), len(self.loadings)
        tasks = [
            Task(
                f"{self.name} {number} {index}",
                names,
                Moments("squared", target),
                self._scaled(weight, index),
                self.options,
            )
            for number, weight in enumerate(weights)
            for index, target in enumerate(self.targets.T.contiguous())
        ]
        fits = regress(tasks, self.encodings, _with_inner_folds(self.dataset), progress)
        predictors = [fit.finish().pooled(self.dataset.members.folds) for fit in fits]
        rules = [
            RegressionRule(predictors[start : start + count], self.loadings, self.actions, 0.0)
            for start in range(0, len(predictors), count)
        ]
        if share is not None:
            for rule in rules:
                gains = rule.gains([self.dataset.values[name] for name in names]).amax(-1)
                is_known = ~gains.isnan()
                rule.threshold = budget_threshold(gains[is_known], self.dataset.weight[is_known], share)
        return rules

    def _scaled(self, weight: Tensor, index: int) -> Tensor:
        weighted = weight * self.precision[:, index]
        return weighted * (weight.sum() / weighted.sum())


def budget_threshold(gains: Tensor, weight: Tensor, share: float) -> float:
    """The least threshold, from 0 up, that at most this share of the weight is over (Luedtke and van der Laan 2016b,
    on treatment under limited resources).

    It lies midway between two of the gains, and parts none that are tied.
    """
    descending, order = gains.sort(descending=True)
    is_affordable = weight[order].cumsum(0) <= share * weight.sum() * (1 + 1e-12)
    if is_affordable[descending > 0].all():
        return 0.0
    is_gap = -descending.diff() > TIED * gains.std() + 1e-12 * gains.abs().max()
    middles = (descending[:-1] + descending[1:]) / 2
    return float(torch.where(is_affordable[:-1] & is_gap, middles, torch.inf).min())


def _with_inner_folds(dataset: Dataset) -> Dataset:
    """With new folds for nested cross-validation, on the records outside any one of the old folds. A cluster
    stays together if it was, and so do the imputations of a row. A rule needs no replicates."""
    folds = dataset.members.folds
    is_by_cluster = dataset.cluster is not None and not dataset.cluster_nodes
    units = dataset.cluster if is_by_cluster else dataset.distinct_of_record * folds + dataset.fold
    assert units is not None
    distinct, which = units.unique(return_inverse=True)
    turns = permutation(len(distinct), generator(dataset.seed, "policy folds"), dataset.device)
    members = Members(folds, 1) if dataset.imputed_multipliers is None else dataset.members
    return replace(dataset, fold=turns[which] % folds, members=members)
