"""A node's values as a conditioner's inputs."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from dcgl.data.table import MAX_ONE_HOT_LEVELS
from dcgl.model.arithmetic import encode
from dcgl.model.dates import calendar_columns
from dcgl.model.domains import Domain
from dcgl.nn.sorting import distinct_values

SKEWED_BELOW = 0.92
"""The correlation between a column and its normal scores under which the scores are added."""
MAX_RANKED = 2**15
"""On about how many rows the ranks are found."""
INDEX_STEP = 2.0**-40
"""What an indexed name's column rises by from one level to the next. Single precision holds the index exactly, for a
basis to look up, and to any smooth function the column is 0."""
CURVED_BELOW = 0.98
"""The correlation between a column and its logarithm under which a log link gets that too. A judgement."""
_LOG_KNOTS, _LOG_REACH = 257, 3.0
"""How many knots the broken line from values to logarithms has, and how far in the logarithm it passes the data."""
_KNOTS = 33
"""How many knots the broken line from values to normal scores has."""
_INDICATOR_SCALE = 0.5
"""The standard deviation of a fair coin, by which every indicator is divided."""


def level_buffer(levels: Tensor) -> Tensor:
    """Levels as the bits of their float64 values, so that `.float()` cannot round the code of a text."""
    return nn.Buffer(levels.double().clone().view(torch.int64))


class Encoding(nn.Module):
    """A number is standardised. A name becomes a column for each level, or a single column if there are two.

    A name of many levels is *indexed*: its one column only says which level it is. Such a name acts on nothing but
    through `LevelEffects`, so a regression that has none must take `one_hot`, or absorb the levels itself.

    Standardising a very skewed column, or one with an outlier, squeezes most of its rows into a point. Such a column
    can get a second one: the normal score of its rank, or under a log link its logarithm.

    A date gives its own levels if it repeats, then those of `calendar_columns` that vary, and last its trend.

    Before all these come any `level_means`: columns that are looked up by the value.
    """

    def __init__(
        self,
        levels: Tensor,
        nominal: bool,
        centre: Tensor,
        scale: Tensor,
        transform: tuple[Tensor, Tensor] | None = None,
        calendar: Tensor | None = None,
        is_indexed: bool = False,
        level_means: tuple[Tensor, Tensor] | None = None,
    ) -> None:
        """`centre` and `scale` have an entry for each column. A date's `calendar` indexes `calendar_columns`.
        `level_means` has ascending values, and what is looked up by them, as [values, columns]."""
        super().__init__()
        self.nominal = nominal
        self.is_indexed = is_indexed
        self.mean_key_bits = None if level_means is None else level_buffer(level_means[0])
        self.mean_table = None if level_means is None else nn.Buffer(level_means[1])
        self.level_bits = level_buffer(levels)
        self.centre, self.scale = nn.Buffer(centre), nn.Buffer(scale)
        self.transform_table = None if transform is None else nn.Buffer(torch.stack(transform))
        self.calendar = None if calendar is None else nn.Buffer(calendar)

    @property
    def levels(self) -> Tensor:
        """Ascending, and empty if the node has many values."""
        return self.level_bits.view(torch.float64)

    @property
    def transform(self) -> tuple[Tensor, Tensor] | None:
        """The knots of its second column: ascending values, and their normal scores or their logarithms."""
        table = self.transform_table
        return None if table is None else (table[0].double(), table[1].double())

    @property
    def level_means(self) -> tuple[Tensor, Tensor] | None:
        if self.mean_key_bits is None or self.mean_table is None:
            return None
        return self.mean_key_bits.view(torch.float64), self.mean_table.double()

    @property
    def is_binary(self) -> bool:
        """Whether the node has at most two levels, and so no shape to fit."""
        return 0 < len(self.levels) <= 2

    @property
    def width(self) -> int:
        """How many columns it gives."""
        return len(self.centre)

    @property
    def mean_columns(self) -> int:
        """How many `level_means` it has. An indexed name's index is the next column."""
        return 0 if self.mean_table is None else self.mean_table.shape[1]

    @property
    def value_column(self) -> int:
        """Which column of a number or a date is the standardised value."""
        return self.width - (2 if self.transform else 1)

    @classmethod
    def of(cls, domain: Domain, values: Tensor, weight: Tensor, ranked: bool = False) -> "Encoding":
        levels = torch.tensor(sorted(map(encode, domain.levels)), dtype=torch.float64, device=values.device)
        if not (present := ~values.isnan() & (weight > 0)).all():
            values, weight = values[present], weight[present]
        calendar = _varying_calendar(values.unique()) if domain.date else None
        is_indexed = domain.nominal and len(levels) > MAX_ONE_HOT_LEVELS
        unscaled = cls(levels, domain.nominal, values.new_zeros(()), values.new_ones(()), None, calendar, is_indexed)
        centre, spread = _moments(unscaled(values), weight)
        # Scaling up a rare level would make its few rows look like a large effect waiting to be fitted.
        is_bounded = domain.nominal or domain.date or (len(levels) == 2 and domain.closed)
        scale = torch.full_like(spread, _INDICATOR_SCALE) if is_bounded else spread
        if domain.date:
            scale[-1] = spread[-1]
        scale = torch.where(spread <= 1e-12 * centre.abs(), 1.0, scale)
        if is_indexed:
            centre[0], scale[0] = 0, 1
        straight = cls(levels, domain.nominal, centre, scale, None, calendar, is_indexed)
        if not ranked or domain.closed or is_bounded:
            return straight
        some = slice(None, None, 1 + len(values) // MAX_RANKED)
        return straight._with_ranks(values[some], weight[some] / weight[some].sum())

    @property
    def straight(self) -> "Encoding":
        """The encoding without its transformed column."""
        return Encoding(self.levels, False, self.centre[:1], self.scale[:1]) if self.transform else self

    @property
    def indexed(self) -> "Encoding":
        """A one-hot name of three or more levels, with an index in place of its indicators."""
        centre = pad(self.centre[len(self.levels) :], (1, 0))
        scale = pad(self.scale[len(self.levels) :], (1, 0), value=1.0)
        return Encoding(self.levels, True, centre, scale, None, self.calendar, is_indexed=True)

    @property
    def one_hot(self) -> "Encoding":
        """With an indicator for each level in place of any index."""
        if not self.is_indexed:
            return self
        centre = pad(self.centre[1:], (len(self.levels), 0), value=1 / len(self.levels))
        scale = pad(self.scale[1:], (len(self.levels), 0), value=_INDICATOR_SCALE)
        return Encoding(self.levels, True, centre, scale, None, self.calendar)

    def with_level_means(self, values: Tensor, means: Tensor) -> "Encoding":
        """With further columns, which are `means` [values, columns] at these ascending values, and linear between."""
        centre, scale = pad(self.centre, (means.shape[1], 0)), pad(self.scale, (means.shape[1], 0), value=1.0)
        return Encoding(
            self.levels, self.nominal, centre, scale, self.transform, self.calendar, self.is_indexed, (values, means)
        )

    def with_logarithm(self, values: Tensor) -> "Encoding":
        """With the logarithm as its second column, if it is of a positive number that these `values` show to be skewed.

        Under a log link a power law, such as a count in proportion to a population, is then a line. Normal scores are
        kept where the logarithm would be skewed too.
        """
        if self.nominal or self.calendar is not None or self.is_binary or not values.min() > 0:
            return self
        logs, own = values.log(), self(values)
        with_value, *with_scores = torch.column_stack([logs, own]).T.corrcoef()[0, 1:].tolist()
        if not with_value < CURVED_BELOW or min(with_scores, default=1) < SKEWED_BELOW:
            return self
        heights = torch.linspace(logs.min() - _LOG_REACH, logs.max() + _LOG_REACH, _LOG_KNOTS).to(logs)
        centre, scale = torch.stack([self.centre[0], logs.mean()]), torch.stack([self.scale[0], logs.std()])
        return Encoding(self.levels, False, centre, scale, (heights.exp(), heights))

    def forward(self, values: Tensor) -> Tensor:
        """The columns of float64 values, along a new last axis. Each column is contiguous."""
        columns: list[Tensor] = []
        if level_means := self.level_means:
            keys, means = level_means
            columns += [piecewise_linear(keys, heights, values) for heights in means.T]
        if self.is_indexed:
            columns.append(INDEX_STEP * self.index(values).double())
        elif self.nominal:
            levels = self.levels[int(len(self.levels) == 2) :]
            columns += (values == levels.view(-1, *[1] * values.ndim)).double()
        if self.calendar is not None:
            columns += [*calendar_columns(torch, values, self.calendar.tolist()), values]
        elif not self.nominal:
            columns += [values, piecewise_linear(*knots, values)] if (knots := self.transform) else [values]
        stacked = torch.stack(columns).movedim(0, -1) if len(columns) > 1 else columns[0].unsqueeze(-1)
        return (stacked - self.centre).div_(self.scale)

    def index(self, values: Tensor) -> Tensor:
        """Which level each value is, or -1 if it is none."""
        index = torch.searchsorted(self.levels, values.contiguous()).clamp_(max=len(self.levels) - 1)
        return index.masked_fill_(self.levels[index] != values, -1)

    def between(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """The index of the level at or under each value, and how far the value is on the way to the next level."""
        return _between(self.levels, values)

    def _with_ranks(self, values: Tensor, share: Tensor) -> "Encoding":
        """With a column of normal scores, if that adds anything. An outlier elsewhere still shows in the scale."""
        values, which = distinct_values(values)  # In ascending order, they are looked up faster too.
        share = share.new_zeros(len(values)).index_add_(0, which, share)
        ranks = _ranks(values, share)
        if len(ranks[0]) <= 2:
            return self
        centre, spread = _moments(piecewise_linear(*ranks, values)[:, None], share)
        both = Encoding(self.levels, False, torch.cat([self.centre, centre]), torch.cat([self.scale, spread]), ranks)
        return self if share @ both(values).prod(1) >= SKEWED_BELOW else both


def features(
    encodings: Sequence[Encoding], values: Sequence[Tensor], shape: tuple[int, ...], device: torch.device | None = None
) -> Tensor:
    """The encoded values side by side. `shape` is the least that their other axes broadcast to.

    Each column is contiguous, since work along a short last axis is slow. Pass `device` if there may be no values.
    """
    blocks = [encoding(tensor) for encoding, tensor in zip(encodings, values, strict=True)]
    return side_by_side(blocks, shape, device)


def side_by_side(blocks: Sequence[Tensor], shape: tuple[int, ...], device: torch.device | None = None) -> Tensor:
    """Blocks of encoded columns, joined along the last axis. The other arguments are as in `features`."""
    shape = np.broadcast_shapes(shape, *(block.shape[:-1] for block in blocks))
    none = torch.zeros(0, *shape, dtype=torch.float64, device=blocks[0].device if blocks else device)
    return torch.cat([none, *(block.expand(*shape, -1).movedim(-1, 0) for block in blocks)]).movedim(0, -1)


def with_derived(columns: Tensor, derived: Tensor | None) -> Tensor:
    """The result of `features`, followed by the affine combinations of it in `derived` [1 + columns, further]."""
    if derived is None:
        return columns
    further = columns @ derived[1:].double() + derived[0]
    return torch.cat([columns.movedim(-1, 0), further.movedim(-1, 0)]).movedim(0, -1)


def _varying_calendar(distinct: Tensor) -> Tensor:
    """The indices of the calendar's columns that differ among these dates. Two dates need none beside their levels."""
    columns = torch.stack(calendar_columns(torch, distinct), 1)
    return ((columns != columns[:1]).any(0) & (len(distinct) > 2)).nonzero()[:, 0]


def _moments(columns: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    centre = weight @ columns / weight.sum()
    return centre, (weight @ (columns - centre).square_() / weight.sum()).sqrt()


def piecewise_linear(knots: Tensor, heights: Tensor, values: Tensor) -> Tensor:
    """The broken line through these points, and level beyond them."""
    index, onward = _between(knots, values)
    return heights[index].lerp(heights[(index + 1).clamp(max=len(knots) - 1)], onward)


def _between(knots: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    # For a gradient, the last knot counts as the end of the last piece, and so has that piece's slope.
    last = max(0, len(knots) - 1 - values.requires_grad)
    index = (torch.searchsorted(knots, values.contiguous(), right=True) - 1).clamp(0, last)
    gap = knots[(index + 1).clamp(max=len(knots) - 1)] - knots[index]
    return index, ((values - knots[index]) / gap.where(gap > 0, torch.inf)).nan_to_num().clamp(0, 1)


def _ranks(distinct: Tensor, masses: Tensor) -> tuple[Tensor, Tensor]:
    """Some of these ascending values, and the normal scores of their mid-ranks. Their `masses` sum to 1."""
    scores = torch.special.ndtri(masses.cumsum(0) - masses / 2)
    wanted = torch.linspace(float(scores[0]), float(scores[-1]), _KNOTS, dtype=torch.float64, device=scores.device)
    kept = torch.searchsorted(scores, wanted).clamp(max=len(scores) - 1).unique()
    return distinct[kept], scores[kept]
