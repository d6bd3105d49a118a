"""A head while it is being fitted."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from dcgl.compiler.encoding import Encoding, features
from dcgl.compiler.heads import Head, Output
from dcgl.compiler.network import hidden, squash


@dataclass(frozen=True, eq=False)
class Regression:
    """Its raw output is its coefficients times a design: a constant, the encoded predictors, and any hidden units."""

    output: Output
    coefficients: Tensor
    """[members, outputs, columns]"""
    ridge: Tensor
    """For each column, the precision with which its coefficients are pulled toward the prior."""
    encodings: Mapping[str, Encoding]
    layers: tuple[Tensor, ...] = ()

    @property
    def prior(self) -> Tensor:
        """0, but for the hidden units, whose coefficients are held near those that they have."""
        linear = 1 + sum(len(each.centre) for each in self.encodings.values())
        return pad(self.coefficients[..., linear:], (linear, 0))

    def design(self, values: Mapping[str, Tensor]) -> Tensor:
        members = len(self.coefficients)
        inputs = features(list(self.encodings.values()), [values[name] for name in self.encodings], (members, 1, 1))
        parts = [inputs.new_ones(*inputs.shape[:3], 1), inputs]
        if self.layers:
            parts.append(hidden(list(self.layers), squash(inputs.flatten(1, 2))).unflatten(1, inputs.shape[1:3]))
        return torch.cat(parts, -1)

    def raw(self, design: Tensor) -> Tensor:
        return (design.flatten(1, 2) @ self.coefficients.mT).unflatten(1, design.shape[1:3])

    def columns(self, name: str) -> slice:
        """Where a predictor is in the design."""
        names = list(self.encodings)
        start = 1 + sum(len(self.encodings[each].centre) for each in names[: names.index(name)])
        return slice(start, start + len(self.encodings[name].centre))

    def reading(self, encodings: Mapping[str, Encoding], ridge: float) -> "Regression":
        """A constant as a linear function of these predictors, so far with no slope."""
        return replace(self._widened(sum(len(each.centre) for each in encodings.values()), ridge), encodings=encodings)

    def deepened(self, layers: list[Tensor], ridge: float) -> "Regression":
        """A linear function with a network that so far adds nothing."""
        return replace(self._widened(layers[-1].shape[-1], ridge), layers=tuple(layers))

    def head(self) -> Head:
        conditioner = "network" if self.layers else "linear" if self.encodings else "constant"
        return Head(conditioner, list(self.encodings.values()), self.output, self.coefficients, self.layers)

    def _widened(self, columns: int, ridge: float) -> "Regression":
        return replace(
            self, coefficients=pad(self.coefficients, (0, columns)), ridge=pad(self.ridge, (0, columns), value=ridge)
        )
