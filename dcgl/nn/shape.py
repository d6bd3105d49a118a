"""Gives the parameters that no regression does, which are learned by maximum likelihood: shapes, flows, mixtures."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from dcgl.nn.assembly import Frame
from dcgl.nn.bases.network import hidden, squash
from dcgl.nn.encoding import Encoding, features
from dcgl.nn.members import Members
from dcgl.units.flow import Spline

_NUMBERS = ("loc", "scale", "centre_loc", "centre_scale")


@dataclass(frozen=True)
class Standardisation:
    """The location and scale that standardise the data for a flexible family. If it is `anchored`, the location is an
    offset from the fitted centre; otherwise it is fixed.

    Noise that is added to a mean suits the first. Modes or a peak that stay put while the mean moves suit the second.
    """

    anchored: bool
    loc: float
    scale: float
    centre_loc: float = 0.0
    centre_scale: float = 1.0
    """With `centre_loc`, what standardises the fitted centre as an input."""
    knots: tuple[Tensor, Tensor] | None = None
    """The knots of a flow's fixed first spline: standardised values, [folds, knots], and normal scores, [knots]."""

    def frame(self, centre: Tensor | None, fold: Tensor) -> Frame:
        """The frame at each fitted centre, for the members whose folds are given."""
        loc = fold.new_tensor(self.loc, dtype=torch.float64)
        if self.anchored and centre is not None:
            loc = centre + loc
        if (warp := self._warp) is None:
            return Frame(loc, self.scale)
        return Frame(loc, self.scale, Spline(warp.xs[fold], warp.ys[0], warp.slopes[fold]))

    @cached_property
    def _warp(self) -> Spline | None:
        return Spline.through(*self.knots) if self.knots else None


def inputs_of(
    encoded: Tensor,
    centre: Tensor | None,
    standardisation: Standardisation | None,
    deep: bool,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """A shape model's inputs: the features, then the fitted centre, which passes on what the mean's learner found."""
    if centre is not None and standardisation is not None:
        size = np.broadcast_shapes(encoded.shape[:-1], centre.shape)
        column = ((centre - standardisation.centre_loc) / standardisation.centre_scale).expand(size)[..., None]
        encoded = torch.cat([encoded.expand(*size, -1), column], -1)
    return squash(encoded, dtype) if deep else encoded.to(dtype)


def bottleneck_columns(layers: Sequence[Tensor], inputs: Tensor) -> Tensor:
    """The bottleneck that all raw parameters are linear in: a constant and a few columns, [folds, rows, columns].

    `layers` has a linear skip connection and then, if it is deep, the hidden layers and their output weights.
    """
    if not layers:
        return inputs.new_ones(1, inputs.shape[1], 1)
    skip, *network = layers
    columns = inputs @ skip
    if network:
        columns = columns + hidden(network[:-1], inputs) @ network[-1]
    return pad(columns, (1, 0), value=1.0)


class ShapeModel(nn.Module):
    """Gives a family's raw (unconstrained) parameters from the predictors. With no encodings, they are constants.

    `layers` are those of the bottleneck, with a member for each fold. `last` is [members, its columns, parameters].
    `slopes` is [members, inputs, a few]: the first few parameters also read each input directly.
    """

    def __init__(
        self,
        encodings: Sequence[Encoding],
        layers: Sequence[Tensor],
        last: Tensor,
        slopes: Tensor,
        standardisation: Standardisation | None,
    ) -> None:
        super().__init__()
        self.encodings = list(encodings)
        self.inputs = nn.ModuleList(encodings)
        self._standardisation = standardisation and replace(standardisation, knots=None)
        self.knots = nn.Buffer(standardisation.knots[0]) if standardisation and standardisation.knots else None
        self.scores = nn.Buffer(standardisation.knots[1]) if standardisation and standardisation.knots else None
        self.layers, self.last, self.slopes = nn.ParameterList(layers), nn.Parameter(last), nn.Parameter(slopes)

    @property
    def is_standardised(self) -> bool:
        return self._standardisation is not None

    @property
    def standardisation(self) -> Standardisation | None:
        """Made anew from the buffers, since moving the module or loading its state changes them."""
        if self._standardisation is None or self.knots is None or self.scores is None:
            return self._standardisation
        return replace(self._standardisation, knots=(self.knots.double(), self.scores.double()))

    @property
    def is_deep(self) -> bool:
        return len(self.layers) > 1

    @property
    def width(self) -> int:
        return max(self.last.shape[2], *self.slopes.shape[1:])

    def first_member(self) -> "ShapeModel":
        """The first fold's fit alone. The folds cannot be averaged, since a mixture's parts may differ in order."""
        standardisation = self.standardisation
        if standardisation and standardisation.knots:
            knots, scores = standardisation.knots
            standardisation = replace(standardisation, knots=(knots[:1].clone(), scores))
        *layers, last, slopes = (weights.detach()[:1] for weights in (*self.layers, self.last, self.slopes))
        return ShapeModel(self.encodings, layers, last, slopes, standardisation)

    def get_extra_state(self) -> Tensor:
        """The standardisation's numbers, which are fitted too, and so belong in the `state_dict`."""
        numbers = [getattr(self._standardisation, name) for name in _NUMBERS] if self._standardisation else []
        return self.last.new_tensor(numbers, dtype=torch.float64)

    def set_extra_state(self, state: Tensor) -> None:
        if self._standardisation:
            self._standardisation = replace(self._standardisation, **dict(zip(_NUMBERS, state.tolist(), strict=True)))

    def forward(self, predictors: Sequence[Tensor], centre: Tensor | None, members: Members) -> Tensor:
        """Predictors and centre are `by_fold`. The result is [members, points or 1, draws or 1, parameters]."""
        last, slopes = (layer[: members.size].unflatten(0, (-1, members.folds)) for layer in (self.last, self.slopes))
        if not self.encodings:
            return last.flatten(0, 1)[:, None]
        encoded = features(self.encodings, predictors, (1, 1, 1))
        inputs = inputs_of(encoded, centre, self._standardisation, self.is_deep, last.dtype)
        columns = bottleneck_columns([layer[: members.folds] for layer in self.layers], inputs.flatten(1, 2))
        columns = columns.unflatten(1, inputs.shape[1:3])
        rounds = len(last) if any(len(values) > 1 for values in predictors) else 1
        # Each raw parameter is laid out in one piece, since each is then read alone.
        raw = torch.einsum("rfco,frpdc->rfopd", last, columns.unflatten(1, (rounds, -1)))
        raw[:, :, : slopes.shape[-1]] += torch.einsum("rfco,frpdc->rfopd", slopes, inputs.unflatten(1, (rounds, -1)))
        return raw.flatten(0, 1).movedim(1, -1)


def by_fold(predictors: Sequence[Tensor], members: Members) -> list[Tensor]:
    """If the members' predictors differ, as [folds, rounds times points, draws], so that one member serves a fold."""
    if all(len(values) == 1 for values in predictors):
        return list(predictors)
    whole = torch.broadcast_tensors(*predictors)
    return [values.unflatten(0, (-1, members.folds)).transpose(0, 1).flatten(1, 2) for values in whole]


def by_member(folded: Tensor, predictors: Sequence[Tensor], members: Members) -> Tensor:
    """What was computed from `by_fold(predictors)`, as [members, points, draws] again."""
    rounds = 1 + members.rounds
    if all(len(values) == 1 for values in predictors) or folded.shape[1] == 1:
        return folded.expand(members.folds, -1, -1).repeat(rounds, 1, 1)
    return folded.unflatten(1, (rounds, -1)).transpose(0, 1).flatten(0, 1)
