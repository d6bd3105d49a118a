"""Learned columns, and the fit that comes with them."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn


class Basis(nn.Module):
    """From encoded predictors, as [rows, features], to columns, as [rows, columns]."""


@dataclass(frozen=True)
class Expansion:
    """A fit on the intercept, the features and a basis's columns, in turn. Coefficients are [outputs, columns]."""

    basis: Basis | None
    coefficients: Tensor
    ridge: Tensor
    prior: Tensor
    """What the ridge pulls the coefficients toward."""

    def design(self, features: Tensor) -> Tensor:
        columns = [] if self.basis is None else [self.basis(features).double()]
        return torch.cat([torch.ones_like(features[:, :1]), features, *columns], 1)


def crossed(left: Tensor, right: Tensor) -> Tensor:
    """Each column of the one times each column of the other."""
    return (left[..., :, None] * right[..., None, :]).flatten(-2)
