"""The fitted distribution of a name with many levels: the levels' shares in each stratum of one predictor."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from dcgl.nn.encoding import level_buffer
from dcgl.nn.factor import Factor, Quality
from dcgl.nn.family import FamilySpec
from dcgl.nn.members import Members
from dcgl.nn.predictor import Predictor
from dcgl.units.base import Written
from dcgl.units.sparse import SparseCategorical, SparseOrdinal


class SparseFactor(Factor):
    """A conditional probability table that holds only the pairs which occur. All the members share it."""

    def __init__(
        self, levels: Tensor, entries: Tensor, shares: Tensor, position: int | None, edges: Tensor, quality: Quality
    ) -> None:
        """`levels`, `entries` and `shares` are as in `SparseOrdinal`. The table has a row for each stratum of the
        input at `position`, or one row if that is None. `edges` has the least value of each stratum but the first."""
        super().__init__(FamilySpec("Categorical"), {}, levels, None, quality)
        self.entries, self.shares = nn.Buffer(entries), nn.Parameter(shares, requires_grad=False)
        self.position = position
        self.edge_bits = level_buffer(edges)

    @property
    def edges(self) -> Tensor:
        return self.edge_bits.view(torch.float64)

    @property
    def conditioner(self) -> str:
        return "table"

    @property
    def width(self) -> int:
        return 1

    def forward(self, inputs: Sequence[Tensor], written: Written, members: Members) -> SparseCategorical:
        assert self.levels is not None
        row = self.entries.new_zeros(1, 1, 1)
        if self.position is not None:
            row = torch.searchsorted(self.edges, inputs[self.position].detach().contiguous(), right=True)
        return SparseCategorical(SparseOrdinal(self.levels, self.entries, self.shares.double(), row))

    def with_predictors(self, predictors: Mapping[str, Predictor]) -> "SparseFactor":
        return self

    def pooled(self, folds: int) -> "SparseFactor":
        return self
