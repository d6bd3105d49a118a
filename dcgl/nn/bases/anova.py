"""The basis of a functional ANOVA: a smooth curve for each of some features, and the products of pairs."""

import torch
from torch import Tensor, nn

from dcgl.nn.bases.basis import Basis
from dcgl.nn.bases.network import squash

CURVE_COLUMNS = 3
"""How many columns `curves` gives for each feature."""


class AnovaBasis(Basis):
    """The columns are the `curves` of the `curved` features, and then the products of each pair of `crossed` ones."""

    def __init__(self, curved: Tensor, crossed: Tensor) -> None:
        """`curved` and `crossed` index the features."""
        super().__init__()
        self.curved, self.crossed = map(nn.Buffer, (curved, crossed))

    @property
    def block_sizes(self) -> list[int]:
        """The number of columns for each shape of curve, and then for the products."""
        return [len(self.curved)] * CURVE_COLUMNS + [len(self.crossed) * (len(self.crossed) - 1) // 2]

    def forward(self, features: Tensor) -> Tensor:
        factors = squash(features.T.index_select(0, self.crossed))
        first, second = torch.triu_indices(len(factors), len(factors), 1, device=features.device)
        products = factors.index_select(0, first) * factors.index_select(0, second)
        return torch.cat([*curves(features.T.index_select(0, self.curved)), products]).T.to(features.dtype)


def curves(columns: Tensor) -> list[Tensor]:
    """A quadratic, a sine and a cosine of the features. Like `columns`, each is [features, rows].

    For a standard Normal feature each has a variance of about 1, and is nearly uncorrelated with a line.
    """
    values = squash(columns)
    return [values.square() - 0.8, (3 * (1.5 * values).sin()).sub_(values, alpha=1.8), 1.5 * (2.5 * values).cos()]
