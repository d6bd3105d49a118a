"""Newton's method for a generalised linear mixed model with known variances: penalised quasi-likelihood.

See Breslow and Clayton (1993). The effects' indicators are never dense, so thousands of effects cost little.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce
from itertools import cycle

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn.functional import pad

from dcgl.estimation.glm import MAX_STEPS, TOLERANCE, GlmProblem
from dcgl.estimation.learners.sparse_solver import solve_sparse
from dcgl.estimation.mestimator import Quadratic, maximise, solve
from dcgl.estimation.weighted import symmetric_product
from dcgl.nn.chunks import chunks

FIXED_RIDGE = 1e-6
"""The ridge on fixed effects in least squares. It only keeps them apart from the intercept, and from one another."""
WIDE, CHORD_STEPS = 128, 5
"""With over `WIDE` dense columns, one information matrix serves for `CHORD_STEPS` Newton steps (Shamanskii's method),
since it costs dozens of times as much as a gradient. These are judgements."""

Information = tuple[Tensor, Tensor, sparse.sparray]
"""In blocks: [dense, dense], [effects, dense] and [effects, effects]."""


@dataclass(frozen=True)
class EffectsDesign:
    """The sparse design matrix Z, as [records, effects]. A record has at most one effect of each basis."""

    columns: Tensor
    """[bases, records]: which effect of each basis a record has; or `effects`, for none."""
    effects: int
    values: Tensor
    """[bases, records]: what multiplies that effect: 1, or a feature for a random slope."""

    def times(self, coefficients: Tensor) -> Tensor:
        """Z times `coefficients` [effects, any]."""
        padded = pad(coefficients.T, (0, 1))
        by_basis = (
            padded.index_select(1, column) * value for column, value in zip(self.columns, self.values, strict=True)
        )
        return reduce(torch.add, by_basis).T

    def totals(self, parts: Tensor, power: int = 1) -> Tensor:
        """The transpose of Z, with its entries raised to `power`, times `parts` [records, any]."""
        totals = parts.new_zeros(parts.shape[1], self.effects + 1)
        for column, value in zip(self.columns, self.values, strict=True):
            totals.index_add_(1, column, (parts.T * (value if power == 1 else value**power)).contiguous())
        return totals[:, :-1].T

    def gram(self, weight: Tensor) -> sparse.sparray:
        """Z'WZ, where W has the records' weights on its diagonal."""
        if len(self.columns) == 1:
            return _diagonal(self.totals(weight[:, None], power=2)[:, 0])
        return self._matrix.T @ _diagonal(weight) @ self._matrix

    def solve(self, gram: sparse.sparray, ridge: Tensor, right: Tensor) -> Tensor:
        """The inverse of `gram` with `ridge` on its diagonal, times `right` [effects, count]."""
        if len(self.columns) == 1:
            return right / (ridge + ridge.new_tensor(gram.diagonal()))[:, None]
        return torch.from_numpy(solve_sparse(gram + _diagonal(ridge), right.cpu().numpy())).to(right)

    @cached_property
    def _matrix(self) -> sparse.csr_array:
        columns = self.columns.cpu().numpy()
        rows = np.broadcast_to(np.arange(columns.shape[1]), columns.shape)
        shape = columns.shape[1], self.effects + 1
        return sparse.csr_array((self.values.cpu().numpy().ravel(), (rows.ravel(), columns.ravel())), shape)[:, :-1]


@dataclass(frozen=True)
class MixedModel:
    """A GLM whose linear predictor is X b + Z (M g + u), so that M g is the prior mean of the effects.

    Coefficients are [outputs, columns]: b, then g, then u. The first two are the `dense` ones.
    """

    fixed: GlmProblem
    """The GLM of the fixed effects, whose design matrix is X."""
    random: EffectsDesign
    means: Tensor
    """M, as [effects, covariates]."""
    _latest: list[tuple[Tensor, Information]] = field(default_factory=list)
    """The last weights that `information` was given, and its result. Under least squares they often come again."""

    @property
    def dense(self) -> int:
        return len(self.fixed.ridge) + self.means.shape[1]

    def merged(self, coefficients: Tensor) -> Tensor:
        """b, followed by the effects with their prior means added."""
        fixed, slopes, effects = coefficients.split([len(self.fixed.ridge), self.means.shape[1], len(self.means)], -1)
        return torch.cat([fixed, effects + slopes @ self.means.T], -1)

    def raw(self, coefficients: Tensor) -> Tensor:
        """[records, outputs]"""
        fixed, effects = self.merged(coefficients).split([len(self.fixed.ridge), self.random.effects], 1)
        return self.fixed.raw(fixed) + self.random.times(effects.T)

    def gradient(self, of_fixed: Tensor, of_effects: Tensor) -> Tensor:
        """A gradient in all the coefficients, from those in b and in u."""
        return torch.cat([of_fixed, of_effects @ self.means, of_effects], -1)

    def solve(self, weight: Tensor, start: Tensor, ridge: Tensor, max_steps: int = MAX_STEPS) -> Tensor:
        """The penalised maximum under the records' weights, by Newton's method."""
        loss, target, design = self.fixed.loss, self.fixed.target, self.fixed.design

        def expand(point: Tensor, _: Tensor) -> Quadratic:
            """In place of the information it gives each record's Hessian, from which `solver` builds that."""
            raw = self.raw(point.view_as(start))
            residuals, hessian = (weight[:, None] * part for part in loss.derivatives(raw, target))
            by_chunk = [residuals[rows].T @ design[rows] for rows in chunks(len(weight), len(self.fixed.ridge))]
            gradient = self.gradient(torch.stack(by_chunk).sum(0), self.random.totals(residuals).T)
            return Quadratic(-(weight @ loss.deviance(raw, target))[None], -gradient.view(1, -1), hessian[None])

        turns, solver = cycle(range(CHORD_STEPS if self.dense > WIDE else 1)), None

        def step(hessian: Tensor, _: Tensor, gradient: Tensor) -> Tensor:
            nonlocal solver
            if next(turns) == 0 or solver is None:
                solver = self.solver(hessian[0], ridge)
            return solver(gradient.view(1, *start.shape)).flatten(1)

        return maximise(
            expand,
            start.reshape(1, -1),
            max_steps=max_steps,
            tolerance=torch.inf if loss.is_quadratic else 1e-12,
            relative_tolerance=TOLERANCE * self.random.effects / weight.sum(),
            ridge=ridge.repeat(len(start)),
            prior=pad(self.fixed.prior, (0, len(ridge) - len(self.fixed.ridge))).flatten(),
            solver=step,
        ).point.view_as(start)

    def solver(self, hessian: Tensor, ridge: Tensor) -> Callable[[Tensor], Tensor]:
        """A function from gradients [count, outputs, columns] to the steps that solve Henderson's equations for them.

        `hessian` [records, outputs] is weighted. The effects are eliminated first, which leaves the Schur complement.
        """
        dense, eliminated = self.dense, []
        for weight in hessian.T:
            gram, cross, of_effects = self.information(weight)
            loadings = self.random.solve(of_effects, ridge[dense:], cross)
            complement = gram + torch.diag(ridge[:dense]) - symmetric_product(cross.T, loadings)
            eliminated.append((of_effects, loadings, complement))

        def steps(gradients: Tensor) -> Tensor:
            by_output = []
            for gradient, (of_effects, loadings, complement) in zip(gradients.unbind(1), eliminated, strict=True):
                alone = self.random.solve(of_effects, ridge[dense:], gradient[:, dense:].T)
                fixed = solve(complement[None], (gradient[:, :dense] - gradient[:, dense:] @ loadings)[None])[0]
                by_output.append(torch.cat([fixed, alone.T - fixed @ loadings.T], 1))
            return torch.stack(by_output, 1)

        return steps

    def information(self, weight: Tensor) -> Information:
        """One output's information, given each record's Hessian."""
        if not (self._latest and torch.equal(self._latest[0][0], weight)):
            self._latest[:] = [(weight, self._information(weight))]
        return self._latest[0][1]

    def _information(self, weight: Tensor) -> Information:
        """The entries of g follow from those of u, so that only X takes a pass over the records."""
        width = len(self.fixed.ridge)
        gram, cross = weight.new_zeros(width, width), weight.new_zeros(self.random.effects + 1, width)
        for rows in chunks(len(weight), width):
            design = self.fixed.design[rows]
            weighted = design.T * weight[rows]
            gram += symmetric_product(weighted, design)
            by_record = weighted.T.contiguous()
            for column, value in zip(self.random.columns, self.random.values, strict=True):
                cross.index_add_(0, column[rows], by_record * value[rows, None])
        of_effects = self.random.gram(weight)
        cross = torch.cat([cross[:-1], weight.new_tensor(of_effects @ self.means.cpu().numpy())], 1)
        of_means = self.means.T @ cross
        return torch.cat([torch.cat([gram, of_means[:, :width].T], 1), of_means]), cross, of_effects


def absorbed(columns: Tensor, groupings: Sequence[Tensor], weight: Tensor) -> Tensor:
    """The residuals of `columns` [records, any] in weighted least squares on a fixed effect for each value of each of
    the `groupings`, which are [records]: the within transformation. With no grouping they are left as they are."""
    if not groupings:
        return columns
    indices, effects = [], 0
    for values in groupings:
        levels, level = values.nan_to_num().unique(return_inverse=True)
        indices.append(effects + level)
        effects += len(levels)
    index = torch.stack(indices)
    design = EffectsDesign(index, effects, torch.ones_like(index, dtype=weight.dtype))
    ridge = weight.new_full((effects,), FIXED_RIDGE**2)
    return columns - design.times(design.solve(design.gram(weight), ridge, design.totals(weight[:, None] * columns)))


def _diagonal(entries: Tensor) -> sparse.dia_array:
    return sparse.diags_array(entries.cpu().numpy())
