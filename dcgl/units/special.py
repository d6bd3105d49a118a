"""Numerical tools: SciPy's special functions as differentiable torch functions, and a search over counts."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

_STEP = 1e-5
_MAX_PROBES = 200


def special(function: Callable[..., Any], *args: Tensor) -> Tensor:
    """Its gradient is a central difference, in steps that are small beside each argument."""
    return _Special.apply(function, *torch.broadcast_tensors(*args))


class _Special(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Callable[..., Any], *args: Tensor) -> Tensor:
        ctx.function = function
        ctx.save_for_backward(*args)
        return torch.as_tensor(np.asarray(function(*(each.detach().cpu().numpy() for each in args)))).to(args[0])

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        args = ctx.saved_tensors

        def slope(index: int) -> Tensor:
            step = _STEP * torch.where(args[index].isfinite() & (args[index] != 0), args[index].detach().abs(), 1)
            up, down = (
                special(ctx.function, *args[:index], args[index] + side, *args[index + 1 :]) for side in (step, -step)
            )
            return (outer[0] * ((up - down) / (2 * step)).nan_to_num(0, 0, 0)).nan_to_num(0, 0, 0)

        return None, *(slope(index) if needed else None for index, needed in enumerate(ctx.needs_input_grad[1:]))


def quantile(under: Callable[..., Any], over: Callable[..., Any], noise: Tensor, *parameters: Tensor) -> Tensor:
    """From the inverse of whichever tail the noise is in, since the other has no precision left there."""
    noise, *others = torch.broadcast_tensors(noise, *parameters)
    tail, lower = torch.special.log_ndtr(-noise.abs()).exp(), noise < 0
    value = torch.empty_like(tail)
    for function, rows in ((under, lower), (over, ~lower)):
        value[rows] = special(function, *(each[rows] for each in others), tail[rows])
    return value


@torch.no_grad()
def least_count(up_to: Callable[..., Tensor], parameters: Sequence[Tensor], noise: Tensor, guess: Tensor) -> Tensor:
    """The least count whose score `up_to(count, *parameters)` reaches the noise.

    The search strides away from the guess until it has passed the answer, and then halves what is left.
    """
    guess, noise, *parameters = torch.broadcast_tensors(guess, noise, *parameters)
    shape, probe = guess.shape, guess.round().clamp(min=0).flatten()
    noise, parameters = noise.flatten(), [each.flatten() for each in parameters]
    short, enough = torch.full_like(probe, -1), torch.where(probe.isfinite(), torch.inf, probe)
    unsure = probe.isfinite().nonzero()[:, 0]
    probe = probe[unsure]
    for turn in range(_MAX_PROBES):
        reached = up_to(probe, *(each[unsure] for each in parameters)) >= noise[unsure]
        enough[unsure[reached]], short[unsure[~reached]] = probe[reached], probe[~reached]
        if not len(unsure := unsure[enough[unsure] - short[unsure] > 1]):
            break
        low, high = short[unsure], enough[unsure]
        middle = ((low + high) / 2).floor()
        probe = torch.where(
            high == torch.inf, low + 2.0**turn, torch.where(low < 0, middle.maximum(high - 2.0**turn), middle)
        )
    return enough.view(shape)
