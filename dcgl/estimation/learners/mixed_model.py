"""Newton's method for a generalised linear mixed model with known variances: penalised quasi-likelihood.

See Breslow and Clayton (1993). The effects' indicators are never dense, so thousands of effects cost little.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn.functional import pad

from dcgl.estimation.glm import MAX_STEPS, TOLERANCE, GlmProblem
from dcgl.estimation.mestimator import Quadratic, maximise, solve
from dcgl.estimation.weighted import group_sums
from dcgl.nn.chunks import chunks
from dcgl.nn.losses import LOSSES

FIXED_RIDGE = 1e-6
"""Of fixed effects in least squares. It only keeps them apart from the intercept, and from one another."""
RESIDUAL_TOLERANCE = 1e-7
MAX_ITERATIONS = 2000
"""Of conjugate gradients. These are judgements: levels that are crossed at random take about 20."""


@dataclass(frozen=True)
class MixedModel:
    """A GLM whose dense columns are followed by indicators. Coefficients are [outputs, dense + effects]."""

    fixed: GlmProblem
    columns: Tensor
    """[bases, records]: which effect of each basis a record has; or `effects`, for none."""
    effects: int
    values: Tensor
    """[bases, records]: what multiplies that effect: 1, or a feature for a random slope."""

    @property
    def dense(self) -> int:
        return len(self.fixed.ridge)

    def raw(self, coefficients: Tensor) -> Tensor:
        """[records, outputs]"""
        effects = pad(coefficients[:, self.dense :], (0, 1)).T
        return self.fixed.raw(coefficients[:, : self.dense]) + (effects[self.columns] * self.values[..., None]).sum(0)

    def totals(self, parts: Tensor, power: int = 1) -> Tensor:
        """The transpose of the effects' design, with its entries raised to `power`, times `parts` [records, any]."""
        pairs = zip(self.columns, self.values[..., None] ** power, strict=True)
        return torch.stack([group_sums(parts * value, column, self.effects + 1) for column, value in pairs]).sum(0)[:-1]

    def solve(self, weight: Tensor, start: Tensor, ridge: Tensor, max_steps: int = MAX_STEPS) -> Tensor:
        """The penalised maximum under the records' weights, by Newton's method."""
        loss, target = self.fixed.loss, self.fixed.target

        def expand(point: Tensor, _: Tensor) -> Quadratic:
            """In place of the information it gives each record's Hessian, from which `steps` builds that."""
            raw = self.raw(point.view_as(start))
            gradient, hessian = (weight[:, None] * part for part in loss.derivatives(raw, target))
            by_chunk = [gradient[rows].T @ self.fixed.design[rows] for rows in chunks(len(weight), self.dense)]
            gradient = torch.cat([torch.stack(by_chunk).sum(0), self.totals(gradient).T], 1)
            return Quadratic(-(weight @ loss.deviance(raw, target))[None], -gradient.view(1, -1), hessian[None])

        def step(hessian: Tensor, _: Tensor, gradient: Tensor) -> Tensor:
            return self.steps(hessian[0], ridge, gradient.view(1, *start.shape)).flatten(1)

        return maximise(
            expand,
            start.reshape(1, -1),
            max_steps=max_steps,
            tolerance=torch.inf if loss.is_quadratic else 1e-12,
            relative_tolerance=TOLERANCE / weight.sum(),
            ridge=ridge.repeat(len(start)),
            prior=pad(self.fixed.prior, (0, self.effects)).flatten(),
            solver=step,
        ).point.view_as(start)

    def steps(self, hessian: Tensor, ridge: Tensor, gradients: Tensor) -> Tensor:
        """Solves Henderson's mixed-model equations for `gradients` [count, outputs, columns], one output at a time.

        `hessian` [records, outputs] is weighted. The effects are eliminated first, which leaves the Schur complement.
        """
        steps, dense = torch.empty_like(gradients), self.dense
        for output, weight in enumerate(hessian.T):
            gram, cross = torch.diag(ridge[:dense]), ridge.new_zeros(self.effects + 1, dense)
            for rows in chunks(len(weight), dense):
                design = self.fixed.design[rows]
                weighted = (weight[rows, None] * design).contiguous()
                gram += weighted.T @ design
                for column, value in zip(self.columns, self.values, strict=True):
                    cross.index_add_(0, column[rows], weighted * value[rows, None])
            cross, gradient = cross[:-1], gradients[:, output]
            right = torch.cat([cross, gradient[:, dense:].T], 1)
            loadings, alone = self.eliminated(weight, ridge[dense:], right).split([dense, len(gradient)], 1)
            fixed = solve((gram - cross.T @ loadings)[None], (gradient[:, :dense] - alone.T @ cross)[None])[0]
            steps[:, output] = torch.cat([fixed, alone.T - fixed @ loadings.T], 1)
        return steps

    def eliminated(self, weight: Tensor, ridge: Tensor, right: Tensor) -> Tensor:
        """The inverse of the effects' own block of the Hessian, times `right` [effects, count].

        One basis makes the block diagonal. Crossed ones would make its Cholesky factor dense, so conjugate gradients
        solve for all the columns at once, in the units in which the diagonal is 1 (Jacobi's preconditioner).
        """
        diagonal = self.totals(weight[:, None], power=2) + ridge[:, None]
        if len(self.columns) == 1:
            return right / diagonal
        unit = diagonal.rsqrt()
        scaling = sparse.diags_array(unit[:, 0].cpu().numpy())
        block = self._indicators.T @ sparse.diags_array(weight.cpu().numpy()) @ self._indicators
        block = (scaling @ (block + sparse.diags_array(ridge.cpu().numpy())) @ scaling).tocsr()
        norms = (unit * right).norm(dim=0).clamp(min=1e-300)
        stacked = sparse.linalg.LinearOperator(
            (right.numel(),) * 2, lambda flat: (block @ flat.reshape(right.shape)).ravel(), dtype=float
        )
        scaled = (unit * right / norms).cpu().numpy().ravel()
        solution, _ = sparse.linalg.cg(stacked, scaled, rtol=RESIDUAL_TOLERANCE, maxiter=MAX_ITERATIONS)
        return right.new_tensor(solution).view(right.shape) * unit * norms

    @cached_property
    def _indicators(self) -> sparse.csr_array:
        columns = self.columns.cpu().numpy()
        rows = np.broadcast_to(np.arange(columns.shape[1]), columns.shape)
        shape = columns.shape[1], self.effects + 1
        return sparse.csr_array((self.values.cpu().numpy().ravel(), (rows.ravel(), columns.ravel())), shape)[:, :-1]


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
    nothing = GlmProblem(columns[:, :0], columns, LOSSES["squared"], weight[:0], columns[:0].T)
    model = MixedModel(nothing, index, effects, torch.ones_like(index, dtype=weight.dtype))
    ridge = weight.new_full((effects,), FIXED_RIDGE**2)
    return columns - model.eliminated(weight, ridge, model.totals(weight[:, None] * columns))[index].sum(0)
