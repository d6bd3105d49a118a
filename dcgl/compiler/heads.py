"""A fitted regression: the part of the Graphical Conditioner that gives one node one of its parameters."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from dcgl.compiler.encoding import Encoding, features
from dcgl.compiler.losses import Class, Loss
from dcgl.compiler.network import hidden, squash
from dcgl.compiler.records import Members


@dataclass(frozen=True)
class Output:
    """From a raw output to a mean in the target's own units."""

    loss: Loss
    centre: float
    scale: float
    low: float = -torch.inf
    high: float = torch.inf

    def __call__(self, raw: Tensor) -> Tensor:
        mean = self.loss.mean(raw.clamp(self.low, self.high))
        return mean if isinstance(self.loss, Class) else self.centre + self.scale * mean[..., 0]


class Head(nn.Module):
    """A linear function of the predictors, to which a network or a table may add.

    Predictors are [members or 1, points or 1, draws or 1]. Every coefficient has a leading member axis, but the hidden
    layers have one member for each fold, which that fold's replicates share.
    """

    def __init__(
        self,
        conditioner: str,
        encodings: Sequence[Encoding],
        output: Output,
        coefficients: Tensor,
        layers: Sequence[Tensor] = (),
        table: Tensor | None = None,
        unseen: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.conditioner, self.encodings, self.output = conditioner, list(encodings), output
        self.coefficients = nn.Parameter(coefficients.mT.contiguous())
        self.layers = nn.ParameterList(layers)
        self.table = None if table is None else nn.Parameter(table)
        self.unseen = unseen

    def forward(self, predictors: Sequence[Tensor], members: Members) -> Tensor:
        predictors = predictors[: len(self.encodings)]
        inputs = features(self.encodings, predictors, (1, 1, 1))
        flat, coefficients = inputs.flatten(1, 2), self.coefficients[: members.size]
        bias, slopes, weights = coefficients.tensor_split([1, 1 + flat.shape[2]], 1)
        raw = bias + (torch.einsum("qd,mdo->mqo", flat[0], slopes) if len(flat) == 1 else flat @ slopes)
        if len(self.layers):
            raw = raw + self._network(squash(flat), weights.float().unflatten(0, (-1, members.folds)))
        raw = raw.unflatten(1, inputs.shape[1:3])
        if self.table is not None:
            member = torch.arange(members.size)[:, None, None]
            raw = raw + sum(share[..., None] * self.table[member, cell] for cell, share in self._corners(predictors))
        return self.output(raw)

    def lacks_rows(self, predictors: Sequence[Tensor]) -> Tensor:
        """Whether a table is asked about a combination that the data does not have."""
        if self.unseen is None:
            return torch.zeros(1, 1, 1, dtype=torch.bool)
        return sum(share * self.unseen[cell] for cell, share in self._corners(predictors)) > 0  # type: ignore[return-value]

    def _network(self, squashed: Tensor, weights: Tensor) -> Tensor:
        rounds, folds = weights.shape[:2]
        if len(squashed) == 1:
            units = hidden(list(self.layers), squashed.expand(folds, -1, -1))
            return torch.einsum("kqh,jkho->jkqo", units, weights).flatten(0, 1)
        by_fold = squashed.unflatten(0, (rounds, folds)).transpose(0, 1).flatten(1, 2)
        units = hidden(list(self.layers), by_fold).unflatten(1, (rounds, -1))
        return (units @ weights.transpose(0, 1)).transpose(0, 1).flatten(0, 1)

    def _corners(self, predictors: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
        """The cells around each point, with their shares. A number between two levels lies between two cells."""
        corners = [(torch.zeros(1, 1, 1, dtype=torch.long), torch.ones(1, 1, 1, dtype=torch.float64))]
        for encoding, values in zip(self.encodings, predictors, strict=True):
            index, onward = encoding.between(values)
            sides = [(index, 1 - onward), (index + (onward > 0), onward)] if onward.any() else [(index, 1 - onward)]
            corners = [
                (cell * len(encoding.levels) + side, share * part) for cell, share in corners for side, part in sides
            ]
        return corners
