"""Sorting by NumPy, which takes a tenth of the time that torch does on a CPU."""

import numpy as np
import torch
from torch import Tensor


def ascending(values: Tensor) -> Tensor:
    """The values, sorted along their last axis."""
    return torch.as_tensor(np.sort(values.cpu().numpy()), device=values.device)


def distinct_values(values: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct ones among values [rows] that have no NaN, ascending, and which of them each value is."""
    distinct, which = np.unique(values.cpu().numpy(), return_inverse=True)
    return torch.as_tensor(distinct, device=values.device), torch.as_tensor(which, device=values.device)
