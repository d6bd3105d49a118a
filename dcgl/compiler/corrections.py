"""A head with a correction: a few columns along the nodes that a query sets or conditions on."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from dcgl.compiler.conditioners.basis import crossed
from dcgl.compiler.encoding import Encoding, features
from dcgl.compiler.heads import Head, times
from dcgl.compiler.records import Members

TAIL = 0.02
REACH = 1.5
"""Of a bump, in steps."""


@dataclass(frozen=True)
class Bumps:
    """Overlapping bumps at even steps, which add up to about 1. Past the outer ones nothing changes."""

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
        places = ((values.float() - self.low) / self.step).clamp_(0, self.count - 1)[..., None]
        squares = (places / REACH - torch.arange(self.count) / REACH).square_()
        return (1 - squares).clamp_(min=0).square_().mul_(15 / 16 / REACH)


@dataclass(frozen=True)
class Profile:
    """One predictor as a share in each stretch between its cuts, or else in each bump, or else in each level."""

    place: int
    encoding: Encoding
    bumps: Bumps | None = None
    cuts: tuple[float, ...] = ()

    def __call__(self, predictors: Sequence[Tensor]) -> Tensor:
        if self.cuts:
            values = predictors[self.place]
            return one_hot((values[..., None] > values.new_tensor(self.cuts)).sum(-1), len(self.cuts) + 1).float()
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

    def parts(self, predictors: Sequence[Tensor]) -> tuple[list[Tensor], Tensor, list[Tensor]]:
        """The plain columns but the constant, the first profile, and what that is crossed with."""
        lead, *others = (profile(predictors) for profile in self.profiles)
        plain = [features([each.encoding], [predictors[each.place]], (1, 1, 1)) for each in self.profiles]
        if self.propensity:
            raw, output = self.propensity.raw(predictors), self.propensity.head.output
            plain.append(output.loss.mean(raw.clamp(output.low, output.high)))
            others += [self.propensity.bumps(raw[..., 0])] if self.propensity.bumps else []
        if self.every is not None:
            others = [features(self.every, predictors, (1, 1, 1)).clamp(-4, 4).float()]
        return [each.float() for each in plain], lead, others

    def blocks(self, predictors: Sequence[Tensor]) -> list[Tensor]:
        """For predictors that all have one shape: the plain columns, the first profile, and each of its crossings."""
        plain, lead, others = self.parts(predictors)
        return [pad(torch.cat(plain, -1), (1, 0), value=1.0), lead, *(crossed(lead, each) for each in others)]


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
        raw, (plain, lead, others) = super().raw(predictors, members), self.columns.parts(predictors)
        alone = [*plain, lead]
        sizes = [1, *(each.shape[-1] for each in alone), *(lead.shape[-1] * each.shape[-1] for each in others)]
        constant, *moves = self.moves[: members.size].split(sizes, 1)
        change = constant[:, None]
        for columns, own in zip([*alone, *others], moves, strict=True):
            if own.shape[1] > columns.shape[-1] and lead.shape[1:3] == (1, 1):
                # One assigned value picks its coefficients once, for all the draws.
                own = (lead[:, 0, 0, :, None, None] * own.unflatten(1, (lead.shape[-1], -1))).sum(1)
            elif own.shape[1] > columns.shape[-1]:
                columns = crossed(lead, columns)
            change = change + times(columns.flatten(1, 2), own).unflatten(1, columns.shape[1:3])
        return raw.add_(change)
