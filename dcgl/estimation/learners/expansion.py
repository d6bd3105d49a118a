"""Fits that are linear in a learned basis. The basis is learned without a fold; the last layer is a GLM."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

import torch
from torch import Tensor
from torch.nn.functional import pad

from dcgl.estimation.crossfit import FoldedGlm
from dcgl.estimation.glm import ROUGH, GlmProblem
from dcgl.estimation.learners.regression import Regression
from dcgl.nn.bases.arms import NO_ARMS, Arms
from dcgl.nn.bases.basis import Basis
from dcgl.nn.chunks import Lazy, chunks
from dcgl.nn.predictor import BasisTerm

MAX_PRIOR_WEIGHT = 1.0
"""In the replicates no prior weighs more than this many times the data, so that what was shrunk away stays uncertain.
A local heuristic."""
TIE = 1.0
"""By how many standard errors a candidate's held-out deviance may exceed that of a fit with which it ties: the
one-standard-error rule of Breiman, Friedman, Olshen and Stone (1984)."""

Layer = tuple[Tensor, list[BasisTerm]]
"""A last layer as a `Predictor` takes it: linear coefficients [members, outputs, 1 + features], and basis terms."""


@dataclass(frozen=True)
class Expansion:
    """A basis expansion with its last layer. The columns are the intercept, the features, and those of each basis."""

    bases: dict[Basis, int]
    """Each with its number of columns."""
    coefficients: Tensor
    """[outputs, columns]"""
    ridge: Tensor
    """[columns]"""
    prior: Tensor
    """[outputs, columns]: what the ridge pulls the coefficients toward."""

    def problem(self, regression: Regression) -> GlmProblem:
        """The last layer's GLM, on all the records. Its design is lazy."""
        design = Lazy(lambda rows: self.design(regression.features_of(rows)))
        return GlmProblem(design, regression.target, regression.loss, self.ridge, self.prior)

    def design(self, features: Tensor) -> Tensor:
        """From [rows, features] to [rows, columns]."""
        design = features.new_empty(len(self.ridge), len(features)).T
        intercept, linear, *blocks = design.split([1, features.shape[1], *self.bases.values()], 1)
        intercept.fill_(1)
        linear.copy_(features)
        for basis, block in zip(self.bases, blocks, strict=True):
            block.copy_(basis(features))
        return design

    def raw(self, features: Tensor) -> Tensor:
        """From [rows, features] to [rows, outputs]."""
        row_chunks = chunks(len(features), len(self.ridge)) or [slice(0)]
        return torch.cat([self.design(features[rows]) @ self.coefficients.T for rows in row_chunks])

    def with_bases(self, bases: dict[Basis, int], ridge: Tensor) -> "Expansion":
        """With further columns, whose coefficients are 0 so far. `ridge` has an entry for each of them."""
        coefficients, prior = (pad(part, (0, len(ridge))) for part in (self.coefficients, self.prior))
        return Expansion(self.bases | bases, coefficients, torch.cat([self.ridge, ridge]), prior)

    def solved(self, regression: Regression, weight: Tensor) -> "Expansion":
        """With the last layer fitted again, under these weights of the records."""
        solution = self.problem(regression).held().solve(weight[None], self.coefficients[None], tolerance=ROUGH)
        return replace(self, coefficients=solution.coefficients[0])

    def without_folds(self, regression: Regression) -> list["Expansion"]:
        """With the last layer fitted again without each fold, by way of the one that is fitted to all the rows."""
        problem = FoldedGlm.of(self.problem(regression).held(), regression.dataset)
        problem.solve(regression.weight[None], self.coefficients[None], tolerance=ROUGH)
        return [replace(self, coefficients=coefficients) for coefficients in problem.without_folds()]

    def members(self, regression: Regression, held_out: Tensor, fold: int | None) -> Tensor:
        """[members, outputs, columns]: the last layer fitted to all the rows, for all the folds' members or one's.

        The replicates are a one-step bootstrap from the residuals of the raw outputs `held_out`.
        """
        return self._members(self.problem(regression).held(), regression, held_out, fold)

    def cross_fitted(self, regression: Regression, held_out: Tensor) -> tuple[Tensor, list["Expansion"]]:
        """The `members` of all the folds, and the last layer without each fold, from the same passes over the rows."""
        problem = FoldedGlm.of(self.problem(regression), regression.dataset)
        members = self._members(problem, regression, held_out, None)
        return members, [replace(self, coefficients=coefficients) for coefficients in problem.without_folds()]

    def layer(self, members: Tensor, fold: int | None = None) -> Layer:
        """Coefficients [members, outputs, columns], divided among the bases. They serve all folds, or only one."""
        widths = list(self.bases.values())
        linear, *blocks = members.split([members.shape[2] - sum(widths), *widths], 2)
        return linear, [BasisTerm(basis, block, fold) for basis, block in zip(self.bases, blocks, strict=True)]

    def _members(self, problem: GlmProblem, regression: Regression, held_out: Tensor, fold: int | None) -> Tensor:
        bootstrap = regression.bootstrap(problem, held_out, fold)
        whole = problem.solve(regression.weight[None], self.coefficients[None], bootstrap, ROUGH)
        weaker = replace(problem, ridge=weakened(self.ridge, whole.information, regression))
        return regression.members(weaker, whole, bootstrap, fold)


@dataclass(frozen=True)
class BasisFit:
    """A candidate for stacking."""

    conditioner: str
    regression: Regression
    validation: Tensor
    """The indices of the records that no basis has seen when it predicts them."""
    expansions: list[Expansion]
    """For each fold, one that has not seen it. On a long table, one for all, learned without the validation rows."""
    optimism: float = 0.0
    """By how much a row's held-out deviance is too low, because the held-out rows had a say in the fit."""
    arms: Arms = NO_ARMS
    """The parent for each of whose levels it has a function."""
    is_grown: bool = False
    """Whether it has more capacity than a learner starts with."""

    @property
    def shares_bases(self) -> bool:
        """Whether one set of bases serves all the folds. They may still have a last layer each."""
        return len(self.expansions) == 1 or self.expansions[0].bases is self.expansions[1].bases

    @cached_property
    def raw(self) -> Tensor:
        """[records, outputs]: the raw outputs, out of fold. One expansion for all has seen some of the records."""
        regression = self.regression
        if len(self.expansions) == 1:
            return self.expansions[0].raw(regression.features)
        raw = torch.empty_like(regression.target)
        for rows, expansion in zip(regression.dataset.fold_records, self.expansions, strict=True):
            raw[rows] = expansion.raw(regression.features_of(rows))
        return raw

    @cached_property
    def validation_raw(self) -> Tensor:
        """The out-of-fold raw outputs of the validation rows, which is all that is needed of a candidate that loses."""
        if len(self.expansions) == 1:
            return self.expansions[0].raw(self.regression.features_of(self.validation))
        return self.raw[self.validation]

    @cached_property
    def validation_deviance(self) -> float:
        """The mean deviance of the validation rows."""
        regression, weight = self.regression, self.regression.weight[self.validation]
        deviance = regression.loss.deviance(self.validation_raw, regression.target[self.validation])
        return float(weight @ deviance / weight.sum())

    def ties_with(self, validation_raw: Tensor, optimism: float = 0.0) -> bool:
        """Whether another fit's raw outputs do no better by over `TIE`, once charged their `optimism` per row."""
        return not self.regression.gain(validation_raw, self.validation_raw, self.validation, optimism) > TIE

    def on_more_rows(self, rows: Tensor) -> "BasisFit":
        """A candidate with one expansion for all the folds, after a Newton step of its last layer on these records."""
        (expansion,) = self.expansions
        problem = expansion.problem(self.regression).subset(rows)
        coefficients = problem.newton_step(self.regression.weight[rows], expansion.coefficients)
        return replace(self, expansions=[replace(expansion, coefficients=coefficients)])

    def refitted(self, held_out: Tensor) -> "LastLayers":
        """Its last layers fitted to all the rows. The replicates use the residuals of the raw outputs `held_out`."""
        regression, first = self.regression, self.expansions[0]
        if len(self.expansions) == 1:
            members, by_fold = first.cross_fitted(regression, held_out)
            return LastLayers([members], by_fold)
        if self.shares_bases:
            return LastLayers([first.members(regression, held_out, None)], self.expansions)
        folds = enumerate(self.expansions)
        return LastLayers([expansion.members(regression, held_out, fold) for fold, expansion in folds], self.expansions)

    def whole(self, refitted: list[Tensor], share: float) -> Layer:
        """`share` times the last layer of all the members, given as in `LastLayers.members`."""
        layers = [
            self.expansions[fold].layer(share * members, None if self.shares_bases else fold)
            for fold, members in enumerate(refitted)
        ]
        linear, terms = zip(*layers, strict=True)
        return torch.stack(linear, 1).flatten(0, 1), list(chain(*terms))


@dataclass(frozen=True)
class LastLayers:
    """What a candidate that has been chosen is finished with."""

    members: list[Tensor]
    """The `Expansion.members` of each fold's expansion, or if the folds share their bases, of one for all."""
    by_fold: list[Expansion]
    """For each fold, an expansion whose last layer has not seen it."""

    def without_folds(self, share: float) -> list[Layer]:
        """For each fold, `share` times the last layer that has not seen it, with one member."""
        return [expansion.layer(share * expansion.coefficients[None]) for expansion in self.by_fold]


def weakened(ridge: Tensor, information: Tensor, regression: Regression) -> Tensor:
    """The ridge for the replicates, given the data's information on each column."""
    return ridge.minimum(MAX_PRIOR_WEIGHT * information + regression.loss.ridge)
