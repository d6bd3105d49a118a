"""A predictor with a fluctuation: a few more columns along the treatments, which targeting fits."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dcgl.nn.bases.basis import crossed
from dcgl.nn.encoding import Encoding, features
from dcgl.nn.members import Members
from dcgl.nn.predictor import Predictor
from dcgl.nn.products import add_products

REACH = 4.0
"""In standard deviations, how far a feature is followed in an interaction."""


@dataclass(frozen=True)
class Strata:
    """A treatment as shares in a few strata: linear B-splines at even steps of its encoded value, or its levels."""

    position: int
    """Its place among the predictors."""
    low: float
    step: float
    count: int

    def __call__(self, encoding: Encoding, values: Tensor) -> Tensor:
        """[..., count]. Levels beyond the count share the strata in turn."""
        if encoding.nominal:
            places = encoding.between(values)[0] % self.count
        else:
            places = ((encoding(values)[..., -1] - self.low) / self.step).clamp(0, self.count - 1)
        centres = torch.arange(self.count, device=values.device).view(-1, *[1] * places.ndim)
        return (1 - (places.float() - centres).abs_()).clamp_(min=0).movedim(0, -1)


@dataclass(frozen=True)
class Propensity:
    """A treatment's expected value, given the predictors at some `positions`."""

    predictor: Predictor
    positions: tuple[int, ...]

    def __call__(self, predictors: Sequence[Tensor]) -> Tensor:
        given = torch.broadcast_tensors(*(predictors[position] for position in self.positions))
        raw = self.predictor.raw([values.reshape(1, 1, -1) for values in given], Members())
        output = self.predictor.output
        return output.loss.mean(output.confined(raw)).view(*given[0].shape, -1)


class TargetedPredictor(Predictor):
    """Adds a constant, each treatment and each propensity; and then each treatment's strata times every feature."""

    def __init__(
        self, initial: Predictor, strata: Sequence[Strata], propensities: Sequence[Propensity], moves: Tensor
    ) -> None:
        """`moves` has those columns' coefficients, as [members, outputs, columns]."""
        super().__init__(
            initial.conditioner,
            initial.encodings,
            initial.output,
            initial.coefficients.mT,
            initial.basis_terms,
            initial.table,
            initial.unseen,
            initial.derived,
        )
        self.initial, self.strata, self.propensities = initial, strata, propensities
        self.moves = moves.mT.float().contiguous()

    def main_effects(self, predictors: Sequence[Tensor]) -> list[Tensor]:
        """The columns of the treatments and of the propensities."""
        treatments = [self.encodings[strata.position](predictors[strata.position]) for strata in self.strata]
        return [*treatments, *(propensity(predictors) for propensity in self.propensities)]

    def shares(self, predictors: Sequence[Tensor]) -> list[Tensor]:
        return [strata(self.encodings[strata.position], predictors[strata.position]) for strata in self.strata]

    def interacting(self, predictors: Sequence[Tensor]) -> Tensor:
        """The features as they multiply the strata."""
        return features(self.encodings, predictors, (1, 1, 1)).clamp_(-REACH, REACH)

    def raw(self, predictors: Sequence[Tensor], members: Members) -> Tensor:
        return self._interpolated_if_cheaper(self._fluctuated, predictors[: len(self.encodings)], members)

    @property
    def _width(self) -> int:
        return max(super()._width, self.moves.shape[1])

    def differs_among(self, folds: int) -> bool:
        return self.initial.differs_among(folds)

    def _fluctuated(self, predictors: Sequence[Tensor], members: Members) -> Tensor:
        raw = self.initial._adjusted(self.initial._unadjusted, predictors, members)
        blocks, shares = self.main_effects(predictors), self.shares(predictors)
        inputs = self.interacting(predictors)
        sizes = [
            1 + sum(block.shape[-1] for block in blocks),
            *(strata.count * inputs.shape[-1] for strata in self.strata),
        ]
        main, *interactions = self.moves[: members.size].split(sizes, 1)
        coefficients = [main]
        for share, slopes in zip(shares, interactions, strict=True):
            if share.shape[1:3] == (1, 1):  # One assigned value picks its slopes once, for all the draws.
                blocks.append(inputs)
                coefficients.append((share[:, 0, 0, :, None, None] * slopes.unflatten(1, (share.shape[-1], -1))).sum(1))
            else:
                blocks.append(crossed(share, inputs))
                coefficients.append(slopes)
        add_products(raw.movedim(-1, 1), blocks, torch.cat(coefficients, 1).double())
        return raw
