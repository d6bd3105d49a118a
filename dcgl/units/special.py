"""Numerical tools: SciPy's special functions as differentiable torch functions."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

_STEP = 1e-5


def special(function: Callable[..., Any], *args: Tensor) -> Tensor:
    """A SciPy function of tensors. Its gradient is a central difference, in steps that are small beside each."""
    return _Special.apply(function, *torch.broadcast_tensors(*args))


class _Special(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Callable[..., Any], *args: Tensor) -> Tensor:
        ctx.function = function
        ctx.save_for_backward(*args)
        return torch.from_numpy(np.asarray(function(*(arg.detach().cpu().numpy() for arg in args)))).to(args[0])

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        # A caller often keeps few of the values, as at a cap, and each slope takes two more calls.
        is_used = outer[0] != 0
        args = [arg[is_used] for arg in ctx.saved_tensors]

        def slope(index: int) -> Tensor:
            step = _STEP * torch.where(args[index].isfinite() & (args[index] != 0), args[index].detach().abs(), 1)
            up, down = (
                special(ctx.function, *args[:index], args[index] + side, *args[index + 1 :]) for side in (step, -step)
            )
            gradient = (outer[0][is_used] * ((up - down) / (2 * step)).nan_to_num(0, 0, 0)).nan_to_num(0, 0, 0)
            return torch.zeros_like(outer[0]).masked_scatter(is_used, gradient)

        return None, *(slope(index) if needed else None for index, needed in enumerate(ctx.needs_input_grad[1:]))


def quantile(under: Callable[..., Any], over: Callable[..., Any], noise: Tensor, *parameters: Tensor) -> Tensor:
    """The quantile at a Normal score, by the inverse of whichever tail that is in; the other has no precision there."""
    lower, *args = torch.broadcast_tensors(noise < 0, *parameters, torch.special.log_ndtr(-noise.abs()).exp())
    value = torch.empty_like(args[0])
    for function, rows in ((under, lower), (over, ~lower)):
        value[rows] = special(function, *(arg[rows] for arg in args))
    return value
