"""Learned columns, and the fit that comes with them."""

from dataclasses import dataclass

from torch import Tensor, nn

_CHUNK = 2**14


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
        """A few rows at a time, since a basis holds many times its own columns while it works."""
        design = features.new_ones(len(features), self.coefficients.shape[1])
        design[:, 1 : 1 + features.shape[1]] = features
        for rows, own in zip(design.split(_CHUNK), features.split(_CHUNK), strict=True):
            if self.basis is not None:
                rows[:, 1 + own.shape[1] :] = self.basis(own)
        return design


def crossed(left: Tensor, right: Tensor) -> Tensor:
    """Each column of the one times each column of the other."""
    return (left[..., :, None] * right[..., None, :]).flatten(-2)
