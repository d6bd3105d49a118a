"""A tensor-product spline basis, as MARS (Friedman 1991) selects it."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from dcgl.nn.bases.basis import Basis


class Splines(Basis):
    """Each column is a product of univariate pieces: lines, hinges and smoothed steps."""

    def __init__(self, features: Tensor, shapes: Tensor, terms: Tensor) -> None:
        """`features` is [pieces]: the feature that each piece reads. `shapes` is [pieces, 7]: its knot, the range that
        confines its input, its slope and offset, and the range that confines its output. `terms` is [columns, degree]:
        the pieces of each product, counted from 1, with 0 for none."""
        super().__init__()
        self.features, self.shapes, self.terms = map(nn.Buffer, (features, shapes, terms))

    @property
    def is_sharp(self) -> Tensor:
        """[pieces]: whether each is a jump."""
        return self.shapes[:, 3].abs() > 1

    @property
    def is_interaction(self) -> Tensor:
        """[columns]: whether each reads several features."""
        read = nn.functional.pad(self.features, (1, 0), value=-1)[self.terms]
        return ((read != read.amax(1, keepdim=True)) & (read >= 0)).any(1)

    def counts(self, marked: Tensor) -> Tensor:
        """[columns]: how many of each one's pieces are in the mask `marked` [pieces]."""
        return nn.functional.pad(marked, (1, 0))[self.terms].sum(1)

    def forward(self, features: Tensor) -> Tensor:
        return self.across(features.to(self.shapes.dtype).T.contiguous()).T

    def across(self, columns: Tensor) -> Tensor:
        """The basis in transposed layout: from [features, rows] to [columns, rows]."""
        knot, low, high, slope, offset, floor, ceiling = self.shapes.T[..., None]
        pieces = columns.index_select(0, self.features).clamp_min_(low).clamp_max_(high)
        pieces = pieces.sub_(knot).mul_(slope).add_(offset).clamp_min_(floor).clamp_max_(ceiling)
        if (is_step := (ceiling[:, 0] == 1) & (slope[:, 0].abs() <= 1)).any():
            ramps = pieces[is_step]
            pieces[is_step] = ramps.square() * (3 - 2 * ramps)
        pieces = torch.cat([pieces.new_ones(1, pieces.shape[1]), pieces])
        values = pieces.index_select(0, self.terms[:, 0])
        for others in self.terms.T[1:]:
            values *= pieces.index_select(0, others)
        return values


class WeightedSums(nn.Module):
    """Weighted sums of some features, or of their logarithms."""

    def __init__(self, read: Tensor, origins: Tensor, weights: Tensor) -> None:
        """`read` [columns] indexes the features. A column with a finite entry in `origins` is the logarithm of how far
        its feature is above that. `weights` is [sums, columns]."""
        super().__init__()
        self.read, self.origins, self.weights = map(nn.Buffer, (read, origins, weights))

    def columns(self, features: Tensor) -> Tensor:
        """From [rows, features] to [columns, rows]."""
        columns, origins = features.T[self.read].to(self.weights.dtype), self.origins[:, None]
        return torch.where(origins.isfinite(), (columns - origins.nan_to_num(0, 0, 0)).clamp(min=1e-7).log(), columns)

    def forward(self, features: Tensor) -> Tensor:
        """The features, followed by the sums."""
        return torch.cat([features.T, (self.weights @ self.columns(features)).to(features.dtype)]).T


class Transitions(nn.Module):
    """Logistic functions of scores. Each score weighs a constant, the features and the columns of its own splines."""

    def __init__(self, splines: Sequence[Splines], weights: Sequence[Tensor]) -> None:
        """Each of the `weights` is [1 + features + columns]."""
        super().__init__()
        self.splines = nn.ModuleList(splines)
        self.weights = nn.ParameterList(nn.Parameter(row, requires_grad=False) for row in weights)

    def forward(self, features: Tensor) -> Tensor:
        """The features, followed by the transitions."""
        scores = [
            weights[0] + weights[1:] @ torch.cat([features.T.to(weights.dtype), splines(features).T])
            for splines, weights in zip(self.splines, self.weights, strict=True)
        ]
        return torch.cat([features.T, torch.stack(scores).sigmoid().to(features.dtype)]).T


class ObliqueSplines(Basis):
    """Splines that read the `sums`, or the transitions in their place, as further features."""

    def __init__(self, sums: WeightedSums | Transitions, splines: Splines) -> None:
        super().__init__()
        self.sums = sums
        self.splines = splines

    def forward(self, features: Tensor) -> Tensor:
        return self.splines(self.sums(features))
