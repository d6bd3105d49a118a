"""Multilayer perceptrons. One that all nodes share is the Graphical Conditioner (Parafita and Vitrià 2022)."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod, sqrt

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from dcgl.nn.bases.arms import Arms
from dcgl.nn.bases.basis import Basis, crossed
from dcgl.nn.seeds import normal


def squash(features: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """`3 * asinh(features / 3)`: a heuristic that keeps a few outliers from setting the scale of the hidden units."""
    features = features.to(dtype)
    one = features.new_ones(())
    sign = (3 * one).copysign(features.detach())
    size = features / sign
    return sign * (size + size.hypot(one)).log()  # asinh, in a third of the time


@dataclass(frozen=True)
class LayerSizes:
    """The sizes of a network. Its weights are one flat row, so that a stack of networks is [members, weights]."""

    inputs: int
    width: int
    depth: int
    outputs: int

    @cached_property
    def parts(self) -> list[tuple[int, int]]:
        """The hidden layers' weights and biases in turn; then the output's weights, linear skip and bias."""
        sizes = [self.inputs] + [self.width] * (self.depth - 1)
        hidden = [part for size in sizes for part in [(size, self.width), (1, self.width)]]
        return [*hidden, (self.width, self.outputs), (self.inputs, self.outputs), (1, self.outputs)]

    def unpack(self, stack: Tensor) -> list[Tensor]:
        """Views of the stack, [members, *part] for each of the `parts`."""
        pieces = stack.split_with_sizes([rows * columns for rows, columns in self.parts], 1)
        return [piece.view(stack.shape[0], *part) for piece, part in zip(pieces, self.parts, strict=True)]

    def initial(self, members: int, used: int, rng: torch.Generator, device: torch.device | None = None) -> Tensor:
        """A stack with LeCun-Normal hidden weights on the first `used` inputs, and an output layer of zeros."""
        stack = torch.zeros(members, sum(map(prod, self.parts)), device=device or rng.device)
        parts = self.unpack(stack)
        for layer in range(self.depth):
            weight, bias = parts[2 * layer], parts[2 * layer + 1]
            size = self.width if layer else used
            weight[:, :size] = normal((members, size, self.width), rng, stack) / sqrt(size)
            bias[:] = 0.5 * normal(bias.shape, rng, stack)
        return stack


def activations(layers: Sequence[Tensor], inputs: Tensor, keep: bool = True) -> list[Tensor]:
    """The forward pass of SiLU layers, for all members at once. Every tensor is [members, columns, rows].

    `layers` has each layer's weights, [members, inputs, units], and then its bias, [members, 1, units]. Returns the
    inputs, and each layer before and after its activation; or unless `keep`, the last layer's output alone.
    """
    outputs = [inputs]
    for weight, bias in zip(layers[::2], layers[1::2], strict=True):
        sums = torch.baddbmm(bias.mT, weight.mT, outputs[-1].expand(weight.shape[0], -1, -1))
        outputs = [*outputs, sums, silu(sums)] if keep else [silu(sums, inplace=True)]
    return outputs


def hidden(layers: Sequence[Tensor], inputs: Tensor) -> Tensor:
    """The last hidden layer, [members, rows, units], from inputs that are [members or 1, rows, columns]."""
    return activations(layers, inputs.mT, keep=False)[-1].mT


class Network(Basis):
    """The last hidden layer of one multilayer perceptron.

    With `arms` it is a two-headed network, as in TARNet (Shalit, Johansson and Sontag 2017): further columns give
    each arm an output layer of its own.
    """

    def __init__(self, layers: Sequence[Tensor], arms: Arms | None = None) -> None:
        """`layers` are as `activations` takes them, with one member."""
        super().__init__()
        self.layers = nn.ParameterList(layer.clone() for layer in layers)
        self.arms = arms

    def weights(self) -> list[Tensor]:
        return list(self.layers)

    def forward(self, features: Tensor) -> Tensor:
        layers = self.weights()
        features = features.to(layers[0].dtype)
        units = hidden(layers, squash(features, features.dtype)[None])[0]
        if not self.arms:
            return units
        common = torch.cat([torch.ones_like(units.T[:1]), features.T, units.T]).T
        return torch.cat([units.T, crossed(self.arms(features), common).T]).T


class MaskedNetwork(Network):
    """One node's view of a trunk that the nodes share: the rows of the first layer that belong to its parents.

    Its only weights of its own are the first bias, which tells the trunk which node is asking.
    """

    def __init__(self, trunk: nn.ParameterList, mask: Tensor, bias: Tensor, arms: Arms | None) -> None:
        """`trunk` has the layers without the first bias, and `mask` the row of the first layer for each feature."""
        super().__init__([bias], arms)
        self.trunk = trunk
        self.mask = nn.Buffer(mask)

    def weights(self) -> list[Tensor]:
        first, *deeper = self.trunk
        return [first[:, self.mask], self.layers[0], *deeper]


def tied(networks: Sequence[Network]) -> list[MaskedNetwork]:
    """Networks that were trained as one trunk, and hold copies of its weights, as views of a single set of them."""
    first_layers = [network.layers[0].detach() for network in networks]
    first, masks = torch.cat(first_layers, 1).unique(dim=1, return_inverse=True)
    trunk = nn.ParameterList([first, *networks[0].weights()[2:]])
    masks = masks.split([layer.shape[1] for layer in first_layers])
    return [
        MaskedNetwork(trunk, mask.clone(), network.layers[1].detach(), network.arms)
        for network, mask in zip(networks, masks, strict=True)
    ]
