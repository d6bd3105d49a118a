"""A head with a correction: a few columns along the nodes that a query sets or conditions on."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dcgl.compiler.bases.basis import crossed
from dcgl.compiler.encoding import Encoding, features
from dcgl.compiler.heads import Head, times
from dcgl.compiler.records import Members

TAIL = 0.02
SHARPNESS = 1.5


@dataclass(frozen=True)
class Bumps:
    """Overlapping bumps at even steps, which add up to 1 everywhere. Past the outer ones nothing changes."""

    low: float
    step: float
    count: int

    @classmethod
    def over(cls, values: Tensor, weight: Tensor, count: int) -> "Bumps":
        ascending, order = values.sort()
        cumulative = weight[order].cumsum(0)
        low, high = ascending[torch.searchsorted(cumulative, cumulative[-1] * weight.new_tensor([TAIL, 1 - TAIL]))]
        return cls(float(low), float(high - low) / (count - 1) or 1.0, count)

    def __call__(self, values: Tensor) -> Tensor:
        places = ((values.float() - self.low) / self.step)[..., None]
        return (-SHARPNESS * (places - torch.arange(self.count)) ** 2).softmax(-1)


@dataclass(frozen=True)
class Profile:
    """One predictor as a share in each of its levels, or else in each bump."""

    place: int
    encoding: Encoding
    bumps: Bumps | None

    def __call__(self, predictors: Sequence[Tensor]) -> Tensor:
        if self.bumps:
            return self.bumps(self.encoding(predictors[self.place])[..., -1])
        index, onward = self.encoding.between(predictors[self.place])
        return (1 - ((index + onward)[..., None] - torch.arange(len(self.encoding.levels))).abs()).clamp(min=0).float()


@dataclass(frozen=True)
class Propensity:
    """What the other predictors lead one to expect of an assigned one."""

    head: Head
    places: tuple[int, ...]
    bumps: Bumps | None = None

    def raw(self, predictors: Sequence[Tensor]) -> Tensor:
        own = torch.broadcast_tensors(*(predictors[place] for place in self.places))
        return self.head.raw([each.reshape(1, 1, -1) for each in own], Members()).view(*own[0].shape, -1)


@dataclass(frozen=True)
class Columns:
    """First the plain columns: a constant, the profiles' predictors and the expected value of the first of those.

    Then the first profile, alone and crossed with the propensity and with each other profile. For single rows it is
    crossed with all the features instead.
    """

    profiles: list[Profile]
    propensity: Propensity | None
    every: list[Encoding] | None

    def blocks(self, predictors: Sequence[Tensor]) -> list[Tensor]:
        lead, *others = (profile(predictors) for profile in self.profiles)
        plain = [features([each.encoding], [predictors[each.place]], (1, 1, 1)) for each in self.profiles]
        if self.propensity:
            raw, output = self.propensity.raw(predictors), self.propensity.head.output
            plain.append(output.loss.mean(raw.clamp(output.low, output.high)))
            others += [self.propensity.bumps(raw[..., 0])] if self.propensity.bumps else []
        if self.every is not None:
            others = [features(self.every, predictors, (1, 1, 1)).clamp(-4, 4).float()]
        plain = [each.float() for each in (torch.ones(1, 1, 1, 1), *plain)]
        shape = np.broadcast_shapes(*(each.shape[:-1] for each in plain))
        return [
            torch.cat([each.expand(*shape, -1) for each in plain], -1),
            lead,
            *(crossed(lead, each) for each in others),
        ]


class Corrected(Head):
    def __init__(self, head: Head, columns: Columns, moves: Tensor) -> None:
        """`moves` has the columns' coefficients, as [members, outputs, columns]."""
        super().__init__(
            head.conditioner,
            head.encodings,
            head.output,
            head.coefficients.mT,
            head.each_addend,
            head.table,
            head.unseen,
        )
        self.columns, self.moves = columns, moves.mT.float().contiguous()

    @property
    def width(self) -> int:
        return max(super().width, self.moves.shape[1])

    def raw(self, predictors: Sequence[Tensor], members: Members) -> Tensor:
        raw, blocks = super().raw(predictors, members), self.columns.blocks(predictors)
        for block, moves in zip(
            blocks, self.moves[: members.size].split([b.shape[-1] for b in blocks], 1), strict=True
        ):
            raw += times(block.flatten(1, 2), moves).unflatten(1, block.shape[1:3])
        return raw
