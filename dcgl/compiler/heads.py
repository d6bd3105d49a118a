"""A fitted regression: the part of the Graphical Conditioner that gives one node one of its parameters."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from dcgl.compiler.conditioners.basis import Basis
from dcgl.compiler.encoding import Encoding, features
from dcgl.compiler.losses import Binary, Class, Loss, Relative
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

    def standardised(self, target: Tensor, weight: Tensor) -> Tensor:
        """The target as the loss reads it, [records, outputs]. Records with no weight get a harmless value."""
        target = target.view(len(weight), -1)[:, isinstance(self.loss, Binary) :]
        target = (torch.where(weight[:, None] > 0, target, target[weight.argmax()]) - self.centre) / self.scale
        return target.clamp(min=1e-12) if isinstance(self.loss, Relative) else target


@dataclass(frozen=True)
class Noise:
    """What a correction needs to know of the rows behind a head."""

    variance: float
    """That of the raw output, had it been fitted as a constant."""
    deviance: float
    """The mean on held-out rows."""


class Addend(nn.Module):
    """What one basis adds to the raw output: for every member, or for those of one fold."""

    def __init__(self, basis: Basis, coefficients: Tensor, fold: int | None = None) -> None:
        """`coefficients` is [members, outputs, the basis's columns]."""
        super().__init__()
        self.basis, self.fold = basis, fold
        self.coefficients = nn.Parameter(coefficients.mT.float().contiguous())

    def add_to(self, raw: Tensor, inputs: Tensor, folds: int) -> None:
        own = slice(None) if self.fold is None else slice(self.fold, None, folds)
        inputs = inputs if len(inputs) == 1 else inputs[own]
        columns = self.basis(inputs.flatten(0, 1)).unflatten(0, inputs.shape[:2])
        raw[own] += times(columns, self.coefficients[: len(raw[own])])


class Head(nn.Module):
    """A linear function of the predictors, to which bases or a table may add.

    Predictors are [members or 1, points or 1, draws or 1]. Every coefficient has a leading member axis.
    """

    def __init__(
        self,
        conditioner: str,
        encodings: Sequence[Encoding],
        output: Output,
        coefficients: Tensor,
        addends: Sequence[Addend] = (),
        table: Tensor | None = None,
        unseen: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.conditioner, self.encodings, self.output = conditioner, list(encodings), output
        self.coefficients = nn.Parameter(coefficients.mT.contiguous())
        self.addends = nn.ModuleList(addends)
        self.table = None if table is None else nn.Parameter(table)
        self.unseen = unseen
        self.noise: Noise | None = None
        """None if the head has no bias to correct: it is a full table, or has the form that the user asked for."""

    @property
    def width(self) -> int:
        """How many numbers it holds for each draw, at most."""
        return max(*self.coefficients.shape[1:], *(each.coefficients.shape[1] for each in self.each_addend))

    def forward(self, predictors: Sequence[Tensor], members: Members) -> Tensor:
        return self.output(self.raw(predictors, members))

    def raw(self, predictors: Sequence[Tensor], members: Members) -> Tensor:
        predictors = predictors[: len(self.encodings)]
        inputs = features(self.encodings, predictors, (1, 1, 1))
        flat, coefficients = inputs.flatten(1, 2), self.coefficients[: members.size]
        raw, single = coefficients[:, :1] + times(flat, coefficients[:, 1:]), flat.float() if self.addends else flat
        for addend in self.each_addend:
            if (addend.fold or 0) < members.folds:
                addend.add_to(raw, single, members.folds)
        raw = raw.unflatten(1, inputs.shape[1:3])
        if self.table is not None:
            member = torch.arange(members.size)[:, None, None]
            raw = raw + sum(share[..., None] * self.table[member, cell] for cell, share in self._corners(predictors))
        return raw

    def lacks_rows(self, predictors: Sequence[Tensor]) -> Tensor:
        """Whether a table is asked about a combination that the data does not have."""
        if self.unseen is None:
            return torch.zeros(1, 1, 1, dtype=torch.bool)
        return sum(share * self.unseen[cell] for cell, share in self._corners(predictors)) > 0  # type: ignore[return-value]

    @property
    def each_addend(self) -> list[Addend]:
        return [each for each in self.addends if isinstance(each, Addend)]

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


def times(columns: Tensor, coefficients: Tensor) -> Tensor:
    """Columns that all the members share take one matrix product."""
    if len(columns) > 1:
        return (coefficients.mT @ columns.mT).mT
    return (coefficients.mT.flatten(0, 1) @ columns[0].T).unflatten(0, (len(coefficients), -1)).mT
