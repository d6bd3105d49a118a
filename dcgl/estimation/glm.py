"""Generalised linear models with a ridge, fitted by IRLS (Nelder and Wedderburn 1972), and their one-step bootstrap.

The design is read a chunk of rows at a time, so memory does not grow with the table.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dcgl.estimation.mestimator import Quadratic, maximise, solve, with_ridge
from dcgl.estimation.weighted import multiplier_bootstrap, symmetric_product
from dcgl.nn.chunks import Lazy, RowIndex, chunks, matrix, rows_at
from dcgl.nn.losses import Loss
from dcgl.nn.seeds import normal, uniform

MAX_STEPS = 40
"""The most steps of IRLS. This and the other limits here are set by judgement."""
TOLERANCE = 5e-4
"""The gain, as a share of a row's mean loss, at which a fit stops: that of a move of about 0.02 standard errors."""
ROUGH = 0.04
"""The same for a fold's fit or a learner's last layer: a last step of 0.2 standard errors, which leaves about 0.04."""
MAX_COUPLED = 600
"""With more coefficients than this, the Hessian is taken as block-diagonal in the classes, to save time."""
SUBSAMPLE = 2**14
"""How many rows of a long table serve for a regression that has no noise."""


@dataclass(frozen=True)
class Bootstrap:
    """What the replicates of a fit are made from."""

    multipliers: Tensor
    """[replicates, rows]: the bootstrap weights less 1."""
    gradients: Tensor
    """[rows, outputs]: the weighted gradient of each row's loss in its linear predictor."""
    dispersion: float

    @classmethod
    def of(cls, problem: "GlmProblem", weight: Tensor, held_out: Tensor, multipliers: Tensor) -> "Bootstrap":
        """With gradients at the held-out linear predictors [rows, outputs], since an overfit would shrink them."""
        gradients = weight[:, None] * problem.loss.derivatives(held_out, problem.target)[0]
        return cls(multipliers, gradients, problem.loss.dispersion(held_out, problem.target, weight))

    def subset(self, rows: Tensor) -> "Bootstrap":
        multipliers = self.multipliers.gather(1, rows.expand(len(self.multipliers), -1))
        return Bootstrap(multipliers, self.gradients[rows], self.dispersion)

    def gradient(self, rows: slice, design: Tensor) -> Tensor:
        """[replicates, outputs, columns]: what these rows add to the gradient of each replicate's loss."""
        return multiplier_bootstrap(self.multipliers[:, rows], self.gradients[rows].T[:, None] * design.T)


@dataclass(frozen=True)
class GlmSolution:
    """The fits of one model under several sets of row weights."""

    coefficients: Tensor
    """[fits, outputs, columns]"""
    hessian: Tensor
    """[fits, blocks, size, size]: the Hessian of the loss without the ridge, in one block or one for each class."""
    bootstrap_gradient: Tensor | None = None
    """`Bootstrap.gradient` over all the rows, if `solve` has summed it."""

    @property
    def information(self) -> Tensor:
        """[columns]: the diagonal of the first fit's Hessian, averaged over the outputs."""
        return self.hessian[0].diagonal(dim1=1, dim2=2).reshape(self.coefficients.shape[1:]).mean(0)


@dataclass(frozen=True)
class GlmProblem:
    """Minimise sum(weight * loss(design @ coefficients + offset, target)) + sum(ridge * (coefficients - prior)**2) / 2.

    `design` is [rows, columns], `target` and `offset` [rows, outputs], `ridge` [columns], `prior` [outputs, columns].
    """

    design: Tensor | Lazy
    target: Tensor
    loss: Loss
    ridge: Tensor
    prior: Tensor
    offset: Tensor | None = None

    def subset(self, rows: Tensor) -> "GlmProblem":
        """The problem on the rows with these indices."""
        design = Lazy(lambda chunk: rows_at(self.design, rows[chunk]))
        offset = None if self.offset is None else self.offset[rows]
        return GlmProblem(design, self.target[rows], self.loss, self.ridge, self.prior, offset)

    def held(self) -> "GlmProblem":
        """With a lazy design worked out once and for all, if it is small enough. That pays from the second pass."""
        return replace(self, design=matrix(self.design.__getitem__, len(self.target), len(self.ridge)))

    def raw(self, coefficients: Tensor) -> Tensor:
        """The linear predictor [rows, outputs] of one fit."""
        return torch.cat([self._raw(coefficients, self.design[rows], rows) for rows in self._chunks()])

    def held_out(self, coefficients: Tensor, fold: Tensor) -> Tensor:
        """Given a fit for each fold, each row's linear predictor [rows, outputs] from the one that left it out."""
        raws = ((self._raw(coefficients, self.design[rows], rows), fold[None, rows, None]) for rows in self._chunks())
        return torch.cat([raw.take_along_dim(folds, 0)[0] for raw, folds in raws])

    def solve(
        self,
        weights: Tensor,
        start: Tensor,
        bootstrap: Bootstrap | None = None,
        tolerance: float = TOLERANCE,
        negligible: float = 1e-12,
    ) -> GlmSolution:
        """A fit for each row of `weights` [fits, rows], from `start` [fits or 1, outputs, columns].

        If the design is not held, the gradients of a `bootstrap` are summed during the first step, to save a pass.
        A step that promises to lower the loss by no more than `negligible`, plus `tolerance` times a row's mean loss,
        is the last.
        """
        at_start, bootstrap_gradient = self._expand(
            start, weights, bootstrap if isinstance(self.design, Lazy) else None
        )
        shape = start.shape[1:]
        optimum = maximise(
            lambda points, fits: self.expand(points.unflatten(1, shape), weights[fits]),
            start.flatten(1).expand(len(weights), -1),
            tolerance=torch.inf if self.loss.is_quadratic else negligible,
            relative_tolerance=tolerance / weights.sum(1) + 1e-12,
            max_steps=MAX_STEPS,
            ridge=self._flat_ridge,
            prior=self.prior.flatten(),
            at_start=at_start,
        )
        return GlmSolution(optimum.point.unflatten(1, shape), optimum.information, bootstrap_gradient)

    def newton_step(self, weight: Tensor, start: Tensor) -> Tensor:
        """Where one unchecked step leads from `start` [outputs, columns]. For least squares that is the optimum."""
        local = self.expand(start[None], weight[None])
        gradient = self.ridge * (start - self.prior) - local.gradient.view_as(start)
        return start + self._steps(GlmSolution(start[None], local.information), gradient[None])[0]

    def expand(self, coefficients: Tensor, weights: Tensor) -> Quadratic:
        """Minus the loss and its derivatives, without the ridge, for arguments shaped as those of `solve`."""
        return self._expand(coefficients, weights)[0]

    def replicates(self, solution: GlmSolution, bootstrap: Bootstrap, rng: torch.Generator) -> Tensor:
        """[replicates, outputs, columns]: how far one Newton step under each replicate's weights moves one fit.

        The ridge's centre is drawn afresh from the prior, so that a direction which the data leaves open comes out
        uncertain, not fixed.
        """
        shape = (len(bootstrap.multipliers), *solution.coefficients.shape[1:])
        gradient = normal(shape, rng, self.ridge) * (bootstrap.dispersion * self.ridge).sqrt()
        if solution.bootstrap_gradient is not None:
            gradient += solution.bootstrap_gradient
        else:
            for rows in chunks(len(self.target), shape[1] * shape[2]):
                gradient += bootstrap.gradient(rows, self.design[rows])
        return self._steps(solution, gradient)

    def with_least_information(self, solution: GlmSolution, weight: Tensor) -> GlmSolution:
        """One fit to n rows, in which any row whose information is under 1 / n² gets 1 / n: that of one event in all.

        Where an outcome never varies, the Hessian vanishes although the rows rule out any but a tiny chance of another
        value (Hauck and Donner 1977). Replicates would then take it from 0 to 1. This is a local heuristic. It spares
        a fit that is less extreme, whose replicates must still reach a risk of a few in n.
        """
        if self.loss.is_quadratic or self.target.shape[1] > 1:
            return solution
        hessian, least = solution.hessian.clone(), 1 / weight.sum()
        for rows in self._chunks():
            design = self.design[rows]
            information = self.loss.information(self._raw(solution.coefficients[0], design, rows))[:, 0]
            is_extreme = information < least**2
            hessian[0, 0] += design[is_extreme].T @ (least * weight[rows][is_extreme, None] * design[is_extreme])
        return replace(solution, hessian=hessian)

    def moves_under_offsets(
        self,
        solution: GlmSolution,
        weight: Tensor,
        offsets: Callable[[RowIndex], Tensor],
        count: int,
        rng: torch.Generator,
    ) -> Tensor:
        """[count, outputs, columns]: how one fit moves under other offsets, which come as [count, rows, outputs].

        This is a regression of one smooth function on others, with no noise, so some of a long table's rows settle it.
        """
        assert self.offset is not None
        if len(weight) > 2 * SUBSAMPLE:
            kept, weight = self._leverage_subsample(solution, weight, rng)
            fewer = self.subset(kept)
            solution = replace(solution, hessian=fewer.expand(solution.coefficients, weight[None]).information)
            return fewer.moves_under_offsets(solution, weight, lambda rows: offsets(kept[rows]), count, rng)
        gradient = weight.new_zeros(())
        for rows in chunks(len(weight), count * self.target.shape[1]):
            design, shift = self.design[rows], offsets(rows) - self.offset[rows]
            variance = self.loss.derivatives(self._raw(solution.coefficients, design, rows), self.target[rows])[1]
            shift = shift - (variance * shift).sum(2, keepdim=True) if variance.shape[2] > 1 else shift
            gradient = gradient + (shift * (variance * weight[rows, None])).mT @ design
        return self._steps(solution, gradient)

    def _leverage_subsample(self, solution: GlmSolution, weight: Tensor, rng: torch.Generator) -> tuple[Tensor, Tensor]:
        """Sample rows in proportion to leverage. Returns their indices and inverse-probability weights."""
        column_variances, leverage = 1 / (solution.information + self.ridge), weight.clone()
        for rows in self._chunks():
            design = self.design[rows]
            variance = self.loss.derivatives(self._raw(solution.coefficients[0], design, rows), self.target[rows])[1]
            leverage[rows] *= variance.mean(1) * (design.square() @ column_variances)
        chance = (leverage * (SUBSAMPLE / leverage.sum())).clamp(max=1)
        kept = (uniform(chance.shape, rng, chance) < chance).nonzero()[:, 0]
        return kept, weight[kept] / chance[kept]

    def _expand(
        self, coefficients: Tensor, weights: Tensor, bootstrap: Bootstrap | None = None
    ) -> tuple[Quadratic, Tensor | None]:
        """The expansion of minus the loss, and the bootstrap's gradients, in one pass over the design."""
        fits, outputs, width = len(weights), self.target.shape[1], len(self.ridge)
        coupled = 1 < outputs <= MAX_COUPLED // width
        # A Hessian that leaves out the classes' coupling is rough in any case, and single precision is twice as quick.
        precision = torch.float32 if outputs > 1 and not coupled else coefficients.dtype
        loss = gradient = overlap = coefficients.new_zeros(())
        blocks = coefficients.new_zeros(fits, outputs, width, width)
        replicates = len(bootstrap.multipliers) if bootstrap else 0
        bootstrap_gradient = coefficients.new_zeros(replicates, outputs, width)
        for rows in chunks(len(self.target), outputs * max(8, fits * width)):
            design, target, weight = self.design[rows], self.target[rows], weights[:, rows, None]
            raw = self._raw(coefficients, design, rows)
            residual, variance = self.loss.derivatives(raw, target)
            loss = loss + (weight[..., 0] * self.loss.deviance(raw, target)).sum(1)
            gradient = gradient + (residual * weight).mT @ design
            # A product with four axes would be laid out channels last, which slows a narrow Gram matrix fivefold.
            columns, row_weights = design.to(precision), (variance * weight).mT.flatten(0, 1).to(precision)
            weighted = (columns.T * row_weights[:, None]).unflatten(0, (fits, outputs))
            blocks += symmetric_product(weighted, columns)
            if bootstrap:
                bootstrap_gradient += bootstrap.gradient(rows, design)
            if coupled:
                # The Hessian of a softmax is diag(p) - p p'. This is the second part.
                by_class = (variance.mT[:, :, None] * design.T).flatten(1, 2)
                overlap = overlap + symmetric_product(weighted.flatten(1, 2), by_class.mT)
        if coupled:
            blocks = (torch.stack([torch.block_diag(*fit) for fit in blocks]) - overlap)[:, None]
        return Quadratic(-loss, -gradient.flatten(1), blocks), bootstrap_gradient if bootstrap else None

    @property
    def _flat_ridge(self) -> Tensor:
        return self.ridge.repeat(self.target.shape[1])[None]

    def _steps(self, solution: GlmSolution, gradients: Tensor) -> Tensor:
        """The Newton step of one fit against each of `gradients` [count, outputs, columns]."""
        hessian = with_ridge(solution.hessian, self._flat_ridge)
        return -solve(hessian, gradients.flatten(1)[None]).reshape(gradients.shape)

    def _raw(self, coefficients: Tensor, design: Tensor, rows: slice) -> Tensor:
        raw = (coefficients @ design.T).mT
        return raw if self.offset is None else raw + self.offset[rows]

    def _chunks(self) -> list[slice]:
        return chunks(len(self.target), max(8, len(self.ridge)))
