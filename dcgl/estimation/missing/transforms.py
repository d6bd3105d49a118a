"""The scales on which a number may be described: its own, its logarithm, or one that draws in both tails."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import log
from typing import Literal

import torch
from torch import Tensor

HEAVY = 2.0
"""Tails are heavy where the standard deviation is this many times the interquartile range."""

_Curve = Callable[[Tensor], Tensor]
_CURVES: dict[str, tuple[_Curve, _Curve]] = {
    "line": (torch.clone, torch.clone),
    "exp": (torch.exp, torch.log),
    "sinh": (torch.sinh, torch.asinh),
}


@dataclass(frozen=True)
class Transform:
    """A value is `middle + knee * curve(centre + scale * state)`."""

    curve: Literal["line", "exp", "sinh"]
    middle: float = 0.0
    knee: float = 1.0
    centre: float = 0.0
    scale: float = 1.0

    def __call__(self, value: Tensor) -> Tensor:
        _, inverse = _CURVES[self.curve]
        return (inverse((value - self.middle) / self.knee) - self.centre) / self.scale

    def inverse(self, state: Tensor) -> Tensor:
        curve, _ = _CURVES[self.curve]
        return self.middle + self.knee * curve(self.centre + self.scale * state)

    def log_jacobian(self, state: Tensor) -> Tensor:
        """The logarithm of the value's derivative in the state."""
        inner = self.centre + self.scale * state
        logs = {"line": 0 * inner, "exp": inner, "sinh": inner.logaddexp(-inner) - log(2)}
        return log(self.knee * self.scale) + logs[self.curve]


def transforms_for(values: Tensor) -> list[Transform]:
    """The transforms that are worth trying for these values, each standardised."""
    low, middle, high = values.sort().values[[len(values) * quarter // 4 for quarter in (1, 2, 3)]].tolist()
    transforms = [Transform("line")]
    if values.min() > 0:
        transforms.append(Transform("exp"))
    if 0 < HEAVY * (high - low) < values.std():
        transforms.append(Transform("sinh", middle, 2 * (high - low)))
    return [
        replace(transform, centre=float(transform(values).mean()), scale=float(transform(values).std()))
        for transform in transforms
    ]
