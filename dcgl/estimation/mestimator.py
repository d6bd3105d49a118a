"""M-estimation: Newton's method finds an estimate, and its rows' scores give influence values and bootstrap replicates.

An M-estimate maximises a weighted sum over rows, such as a log-likelihood. A row's *score* is the gradient of its term,
and the *information* is minus the Hessian of the sum, or a stand-in with the same expectation.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property

import torch
from torch import Tensor

FIRST_DAMPING, DAMPING_DOWN, DAMPING_UP = 1e-3, 0.2, 8.0
"""Marquardt's schedule starts at 0.01 and moves by factors of 10. These are local variations on it."""


@dataclass(frozen=True)
class Quadratic:
    """An objective's second-order Taylor expansion at one point for each member of a batch, without any ridge."""

    value: Tensor
    """[members]"""
    gradient: Tensor
    """[members, size]"""
    information: Tensor
    """[members, size, size]; or [members, blocks, width, width] for a block-diagonal one."""
    scale: Tensor | None = None
    """[members, size]: a positive stand-in for the information's diagonal. Give it if the objective is not concave."""


@dataclass(frozen=True)
class Optimum:
    """Where `maximise` stopped. Each field has a row for each member."""

    point: Tensor
    value: Tensor
    """The penalised objective; minus infinity for a member whose start was impossible."""
    information: Tensor
    """Without the ridge, at the last point that was expanded: one small step before `point`."""
    converged: Tensor
    """False for a member that ran out of steps, or whose start or step was not finite."""


def maximise(
    expand: Callable[[Tensor, Tensor], Quadratic],
    start: Tensor,
    *,
    max_steps: int,
    tolerance: float,
    relative_tolerance: Tensor | float = 0.0,
    ridge: Tensor | float = 0.0,
    prior: Tensor | float = 0.0,
    objective: Callable[[Tensor, Tensor], Tensor] | None = None,
    at_start: Quadratic | None = None,
    solver: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None,
) -> Optimum:
    """Newton's method for f(x) - sum(ridge * (x - prior)**2) / 2, from each row of `start` [members, size].

    With g and I the penalised gradient and information, a step solves (I + damping * D) step = g. One that does not
    raise the objective is tried again with more damping. For a concave f, D is I and the damping runs 0, 1, 3, 7 ...,
    which is step halving (Nocedal and Wright, Numerical Optimization, 2006, chapter 3). If the expansion has a `scale`,
    D is that diagonal (Marquardt 1963), and I is replaced by its absolute value, so that steps lead away from saddles.

    `expand(points, members)` expands f at the points of those members (indices) that are still moving. `at_start` is
    that for `start`, if the caller has it. `objective(points, members)` gives f alone, if that is much cheaper.
    `solver(information, ridge, gradient)` gives the undamped step, for a sparse information packed as [members, ...].

    A step promises the gain g'step / 2. Without `objective`, a member ends with an unchecked step once the promise is
    negligible: within `tolerance`, plus `relative_tolerance` times the objective. With `objective`, all steps are
    checked, and a member ends once the promise and the gain differ negligibly.
    """
    point, members = start.clone(), torch.arange(len(start), device=start.device)
    ridge, prior = (torch.as_tensor(x, dtype=point.dtype, device=point.device).expand_as(point) for x in (ridge, prior))

    def penalised(value: Tensor, points: Tensor, members: Tensor) -> Tensor:
        penalty = (ridge[members] * (points - prior[members]).square()).sum(1) / 2
        return (value - penalty).nan_to_num(-torch.inf, -torch.inf, -torch.inf)

    local = at_start or expand(point, members)
    value = penalised(local.value, point, members)
    damping = torch.full_like(value, 0.0 if local.scale is None else FIRST_DAMPING)
    steps, converged = torch.zeros_like(members), torch.zeros_like(members, dtype=torch.bool)
    moving = members[value.isfinite() & (max_steps > 0)]
    while len(moving):
        gradient = (local.gradient - ridge * (point - prior))[moving]
        if local.scale is None:
            step = (solver or _dense_step)(local.information[moving], ridge[moving], gradient)
            step = step / (1 + damping[moving, None])
        else:
            information = with_ridge(local.information[moving], ridge[moving])
            inverse = absolute_inverse(information, (local.scale + ridge)[moving], damping[moving])
            step = (inverse @ gradient[..., None])[..., 0]
        trial, promise = point[moving] + step, (step * gradient).sum(1) / 2
        negligible = (tolerance + relative_tolerance * value.abs())[moving]

        if objective:
            reached = penalised(objective(trial, moving), trial, moving)
        else:
            reached = value[moving] + promise
            if (unsure := promise > negligible).any():
                expanded = expand(trial[unsure], moving[unsure])
                reached[unsure] = penalised(expanded.value, trial[unsure], moving[unsure])
        accepted = reached >= value[moving]
        gain = torch.where(accepted, reached - value[moving], 0)
        converged[moving] = (promise - gain if objective else promise).abs() <= negligible
        point[moving[accepted]] = trial[accepted]
        value[moving[accepted]] = reached[accepted]
        steps[moving] += accepted
        if local.scale is None:
            damping[moving] = torch.where(accepted, 0, 2 * damping[moving] + 1)
        else:
            damping[moving] *= torch.where(accepted, DAMPING_DOWN, DAMPING_UP)

        onward = ~converged[moving] & promise.isfinite() & (steps[moving] < max_steps)
        if len(stale := moving[onward & accepted]):
            if objective:
                local = _updated(local, stale, expand(point[stale], stale), slice(None))
            else:
                local = _updated(local, stale, expanded, (onward & accepted)[unsure])
        moving = moving[onward]
    return Optimum(point, value, local.information, converged)


def _dense_step(information: Tensor, ridge: Tensor, gradient: Tensor) -> Tensor:
    return solve(with_ridge(information, ridge), gradient[:, None])[:, 0]


def _updated(old: Quadratic, members: Tensor, new: Quadratic, rows: Tensor | slice) -> Quadratic:
    """`old`, with these rows of `new` for these members."""
    pairs = ((getattr(old, field.name), getattr(new, field.name)) for field in fields(old))
    return Quadratic(*(kept.index_copy(0, members, fresh[rows]) for kept, fresh in pairs if kept is not None))


@dataclass(frozen=True)
class MEstimator:
    """An estimate at which the rows' scores sum to 0, and its first-order behaviour (Stefanski and Boos 2002).

    Leading axes, written `...`, run over separate estimates.
    """

    solution: Tensor
    """[..., size]"""
    scores: Tensor
    """[..., rows, size]: each row's score at the solution, times the row's weight."""
    information: Tensor
    """[..., size, size]: minus the derivative of the scores' sum, with any ridge. Symmetric."""

    @cached_property
    def inverse_information(self) -> Tensor:
        """[..., size, size]"""
        return absolute_inverse(self.information, self.information.diagonal(dim1=-2, dim2=-1).abs())

    @cached_property
    def influence(self) -> Tensor:
        """[..., rows, size]: the derivative of the solution in the logarithm of each row's weight."""
        return self.scores @ self.inverse_information

    def replicates(self, multipliers: Tensor) -> Tensor:
        """The one-step bootstrap (Davidson and MacKinnon 1999): a Newton step from the solution under new weights.

        `multipliers` [..., replicates, rows] are the bootstrap weights less 1. Returns [..., replicates, size].
        """
        moves = multipliers.to(self.scores.dtype) @ self.scores @ self.inverse_information
        return self.solution[..., None, :] + moves


def with_ridge(information: Tensor, ridge: Tensor) -> Tensor:
    """The information, whole or in blocks as in `Quadratic`, with `ridge` [members or 1, size] on its diagonal."""
    return information + ridge.reshape(len(ridge), *information.shape[1:-1]).diag_embed()


def solve(information: Tensor, gradients: Tensor) -> Tensor:
    """The Newton steps for `gradients` [members, count, size], under a positive information shaped as in `Quadratic`.

    With the sums of the scores under bootstrap multipliers as gradients, this is `MEstimator.replicates` less the
    solution, for rows that are too many for their scores to be held.
    """
    blocks = information.reshape(len(information), -1, *information.shape[-2:]).clone()
    blocks.diagonal(dim1=-2, dim2=-1).mul_(1 + 1e-11)  # Collinear columns must not make it singular.
    columns = gradients.reshape(*gradients.shape[:2], *blocks.shape[1:3]).permute(0, 2, 3, 1)
    factor, failed = torch.linalg.cholesky_ex(blocks)
    steps = positive_inverse(blocks) @ columns if failed.any() else torch.cholesky_solve(columns, factor)
    return steps.permute(0, 3, 1, 2).reshape(gradients.shape)


def positive_inverse(information: Tensor) -> Tensor:
    """The inverse of each positive matrix in [..., size, size]; or `absolute_inverse`, if rounding has spoilt one.

    LU would take twice as long. And on a batch of large matrices torch's LU fails, after any call of `set_num_threads`.
    """
    factor, failed = torch.linalg.cholesky_ex(information)
    if failed.any():
        return absolute_inverse(information, information.diagonal(dim1=-2, dim2=-1).abs())
    return torch.cholesky_inverse(factor)


def absolute_inverse(information: Tensor, scale: Tensor, damping: Tensor | None = None) -> Tensor:
    """The inverse of |information| + damping * diag(scale), as in saddle-free Newton (Dauphin et al. 2014).

    The absolute value is that of the eigenvalues, in the units in which `scale` [..., size] is 1.
    """
    values, vectors, unit = scaled_eigh(information, scale)
    values = values.abs() + 1e-10 + (0 if damping is None else damping[..., None])
    return vectors / values[..., None, :] @ vectors.mT * (unit[..., :, None] * unit[..., None, :])


def scaled_eigh(matrix: Tensor, scale: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The eigenvalues and eigenvectors of U matrix U, and the diagonal of U, which is 1 / sqrt(`scale`).

    With the matrix's own diagonal as `scale`, no column's unit of measurement decides which eigenvalues are small.
    """
    unit = torch.where(scale > 0, scale.rsqrt(), 1)
    values, vectors = torch.linalg.eigh((matrix * (unit[..., :, None] * unit[..., None, :])).nan_to_num(0, 0, 0))
    return values, vectors, unit
