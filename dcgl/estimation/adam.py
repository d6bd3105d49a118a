"""Adam (Kingma and Ba 2015) for a batch of members, each with its own learning rate and early stopping."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from math import sqrt

import torch
from torch import Tensor

OfMembers = Callable[[Tensor, Tensor], Tensor]
"""A function of the weights [members, size] of the members that are still training, and of those members' indices."""


@dataclass(frozen=True)
class Schedule:
    """The defaults were set by hand, for small networks on standardised data."""

    rate: float = 0.02
    steps: int = 10
    """How many steps lie between one check of the held-out loss and the next."""
    checks: int = 100
    patience: int = 8
    """After so many checks with no progress, a member stops."""
    slow_every: int = 3
    """After every so many such checks, its rate is multiplied by `slowing`."""
    slowing: float = 0.6
    least_share: float = 3e-4
    least_gain: float = 0.0
    """Progress is a gain of this much, plus that share of the loss."""
    averaging: float | None = None
    """What is checked and kept is an exponential moving average of the weights, which has less of the steps' noise.
    This is the latest step's share in it; by default, one over `steps`."""


@dataclass(frozen=True)
class Descent:
    """The result of training."""

    best: Tensor
    """[members, size]: the weights at each member's lowest held-out loss."""
    curves: Tensor
    """[members, checks]: the held-out loss, from before the first step."""
    converged: bool
    """Whether every member stopped before the checks ran out."""


def descend(
    weights: Tensor, gradient: OfMembers, held_out: OfMembers, schedule: Schedule, progress: Callable[[float], None]
) -> Descent:
    """Trains from `weights` [members, size]. `held_out` gives each member's validation loss."""
    active = torch.arange(len(weights), device=weights.device)
    best, average = weights.clone(), weights.clone()
    momentum, mean_square = torch.zeros_like(weights), torch.zeros_like(weights)
    lowest = held_out(weights, active)
    curves = [lowest.clone()]
    rate = weights.new_full((len(weights),), schedule.rate)
    idle_checks = torch.zeros_like(active)
    for check in range(schedule.checks):
        rates = rate[active, None]
        for step in range(check * schedule.steps + 1, (check + 1) * schedule.steps + 1):
            gradients = gradient(weights, active)
            momentum.lerp_(gradients, 0.1)
            mean_square.lerp_(gradients * gradients, 0.01)
            moves = mean_square.clamp(min=1e-16).rsqrt_().mul_(momentum)
            weights = weights.addcmul(rates, moves, value=-sqrt(1 - 0.99**step) / (1 - 0.9**step))
            average.lerp_(
                weights, max(schedule.averaging, 4 / (step + 3)) if schedule.averaging else 1 / schedule.steps
            )

        loss, before = held_out(average, active), lowest[active]
        curves.append(curves[-1].index_put((active,), loss))
        improved = loss < before
        best[active[improved]] = average[improved]
        lowest[active[improved]] = loss[improved]
        progressed = before - loss > schedule.least_gain + schedule.least_share * before.abs()
        idle_checks[active] = idle = torch.where(progressed, 0, idle_checks[active] + 1)
        rate[active] *= torch.where((idle > 0) & (idle % schedule.slow_every == 0), schedule.slowing, 1.0)
        if not (is_active := idle < schedule.patience).all():
            active, weights, momentum, mean_square, average = (
                x[is_active] for x in (active, weights, momentum, mean_square, average)
            )
        progress(max(1 - len(active) / len(best), check / schedule.checks))
        if not len(active):
            break
    return Descent(best, torch.stack(curves, 1), not len(active))


def last_average(weights: Tensor, gradient: OfMembers, schedule: Schedule) -> Tensor:
    """The moving average of the weights [members, size] after all the schedule's steps, with no early stopping."""
    falling = count(-1, -1)
    return descend(
        weights, gradient, lambda _, active: weights.new_full(active.shape, next(falling)), schedule, lambda _: None
    ).best
