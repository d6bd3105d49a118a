"""A predictor of a district's node, in the form in which the marginal likelihood fits it."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, replace
from functools import reduce
from math import inf

import torch
from torch import Tensor
from torch.nn.functional import pad

from dcgl.nn.bases.network import Network, hidden, squash
from dcgl.nn.bases.splines import Splines
from dcgl.nn.encoding import Encoding
from dcgl.nn.predictor import BasisTerm, Output, Predictor


@dataclass(frozen=True, eq=False)
class LatentRegression:
    """Its raw output is its coefficients times a design: the linear terms, any splines, and any hidden units."""

    output: Output
    coefficients: Tensor
    """[members, outputs, columns]"""
    ridge: Tensor
    """For each column, the precision with which its coefficients are pulled toward the prior."""
    encodings: Mapping[str, Encoding]
    layers: tuple[Tensor, ...] = ()
    reads: Set[str] = frozenset()
    """The predictors that the network reads. Its weights on the others are 0."""
    splines: Splines | None = None
    curved: Set[str] = frozenset()
    """The predictors that the splines read."""

    @property
    def prior(self) -> Tensor:
        """0, but for the hidden units, whose coefficients are held near those that they have."""
        return pad(self.coefficients[..., self.spline_columns.stop :], (self.spline_columns.stop, 0))

    def design(self, values: Mapping[str, Tensor]) -> Tensor:
        """[members, records, points, columns]"""
        return _side_by_side(self._blocks(values))

    def raw(self, values: Mapping[str, Tensor]) -> Tensor:
        """[members, records, points, outputs]. A predictor that is the same at all points is multiplied once."""
        blocks = self._blocks(values)
        parts = self.coefficients.mT.split([block.shape[-1] for block in blocks], 1)
        return reduce(torch.add, map(_times, blocks, parts))

    def columns(self, name: str) -> slice:
        """Where a predictor is in the design."""
        names = list(self.encodings)
        start = 1 + sum(self.encodings[earlier].width for earlier in names[: names.index(name)])
        return slice(start, start + self.encodings[name].width)

    @property
    def spline_columns(self) -> slice:
        """Where the splines are in the design."""
        start = 1 + sum(encoding.width for encoding in self.encodings.values())
        return slice(start, start + (len(self.splines.terms) if self.splines else 0))

    def with_splines(self, knots: Mapping[str, Tensor], ridge: float) -> "LatentRegression":
        """With a quadratic spline in each of these predictors, so far flat. Each one's `knots` ascend.

        A column is the square of a hinge that points away from the middle knot. Past the outer knots it is a line.
        """
        features, shapes = [], []
        for name, places in knots.items():
            low, *inner, high = self.encodings[name](places).flatten().tolist()
            middle = len(inner) // 2
            for knot, side in [*((knot, -1) for knot in inner[: middle + 1]), *((knot, 1) for knot in inner[middle:])]:
                features += [self.columns(name).start - 1] * 2
                shapes += [[knot, low, high, side, 0, 0, inf], [knot, -inf, inf, side, 0, 0, inf]]
        pieces = torch.tensor(features, device=self.ridge.device)
        terms = torch.arange(1, 1 + len(pieces), device=pieces.device).view(-1, 2)
        splines = Splines(pieces, self.ridge.new_tensor(shapes).float(), terms)
        return replace(self._widened(len(terms), ridge), splines=splines, curved=knots.keys())

    def reading(self, encodings: Mapping[str, Encoding], ridge: float) -> "LatentRegression":
        """A constant as a linear function of these predictors, so far with no slope."""
        columns = sum(encoding.width for encoding in encodings.values())
        return replace(self._widened(columns, ridge), encodings=encodings)

    def deepened(self, layers: list[Tensor], ridge: float, reads: Set[str]) -> "LatentRegression":
        """The regression with a network on the predictors in `reads`.

        It keeps any network that it has. Otherwise it gets these `layers`, which so far add nothing to the mean.
        """
        if self.layers:
            return replace(self, reads=reads)
        is_read = [name in reads for name, encoding in self.encodings.items() for _ in range(encoding.width)]
        first = layers[0] * layers[0].new_tensor(is_read)[:, None]
        return replace(self._widened(layers[-1].shape[-1], ridge), layers=(first, *layers[1:]), reads=reads)

    def only(self, members: Tensor) -> "LatentRegression":
        layers = tuple(layer[members] for layer in self.layers)
        return replace(self, coefficients=self.coefficients[members], layers=layers)

    def predictor(self) -> Predictor:
        """The fitted module."""
        simplest = "splines" if self.splines else "linear" if self.encodings else "constant"
        curves = self.spline_columns
        slopes, bends, weights = self.coefficients.tensor_split([curves.start, curves.stop], -1)
        folds = len(self.layers[0]) if self.layers else 0
        networks = [
            BasisTerm(
                Network([layer[fold, None] for layer in self.layers]), weights[fold::folds], fold if folds > 1 else None
            )
            for fold in range(folds)
        ]
        terms = [BasisTerm(self.splines, bends), *networks] if self.splines else networks
        conditioner = "network" if networks else simplest
        return Predictor(conditioner, list(self.encodings.values()), self.output, slopes, terms)

    def _widened(self, columns: int, ridge: float) -> "LatentRegression":
        return replace(
            self, coefficients=pad(self.coefficients, (0, columns)), ridge=pad(self.ridge, (0, columns), value=ridge)
        )

    def _blocks(self, values: Mapping[str, Tensor]) -> list[Tensor]:
        constant = self.coefficients.new_ones(len(self.coefficients), 1, 1, 1)
        inputs = [encoding(values[name]) for name, encoding in self.encodings.items()]

        def only(names: Set[str]) -> Tensor:
            """The inputs, with 0 for the others, which then add no axis of points."""
            pairs = zip(self.encodings, inputs, strict=True)
            return _side_by_side([x if name in names else x.new_zeros(1, 1, 1, x.shape[-1]) for name, x in pairs])

        blocks = [constant, *inputs]
        if self.splines:
            features = only(self.curved)
            blocks.append(self.splines(features.flatten(0, 2)).unflatten(0, features.shape[:3]))
        if self.layers:
            squashed = squash(only(self.reads)).expand(len(constant), -1, -1, -1)
            blocks.append(hidden(list(self.layers), squashed.flatten(1, 2)).unflatten(1, squashed.shape[1:3]))
        return blocks


def _side_by_side(blocks: list[Tensor]) -> Tensor:
    shape = [max(block.shape[axis] for block in blocks) for axis in range(3)]
    return torch.cat([block.expand(*shape, -1) for block in blocks], -1)


def _times(block: Tensor, coefficients: Tensor) -> Tensor:
    return (block.flatten(1, 2) @ coefficients.to(block.dtype)).unflatten(1, block.shape[1:3])
