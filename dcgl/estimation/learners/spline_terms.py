"""The terms of MARS and of trees: products of a few pieces, each a line, hinge, step or ramp in one feature."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain
from math import inf

import torch
from torch import Tensor, nn

from dcgl.nn import sorting
from dcgl.nn.bases.splines import Splines

SplinePiece = tuple[int, int, int]
"""A feature, a kind, and the place of its knot among that feature's cuts."""
Term = tuple[SplinePiece, ...]

MAX_CUTS = 512
STRIDES = 160
"""Into how many strides a feature's cuts are divided, for moving a knot."""
HINGE_MOVES = (2, 5, 9, 16, 40)
"""By how many cuts a hinge's knot is moved, if its feature has `MAX_CUTS`. Set by hand, to place a kink closely."""
MAX_FEATURES_FOR_KINKS = 32
"""With more, hinges are not favoured: on ACIC's 80 features that raised the error of unit effects by about a tenth."""
MIN_RANGE = 1e-6
"""A feature that varies less, such as the column that indexes a name's levels, gets no cuts."""
MARGIN = 0.15
"""How far beyond a feature's range a product follows it, as a share of that range. From there the fit is linear."""

LINE, HINGE, STEP, RAMP, STEEP_RAMP = 0, 2, 4, 6, 8
"""The kinds of piece that rise. The number after each stands for its mirror image."""
_SHAPES = [
    [sign * slope, offset, floor, ceiling]
    for slope, offset, floor, ceiling in [
        (1, 0, -inf, inf), (1, 0, 0, inf), (1e6, 0.5, 0, 1), (0.4, 0.5, 0, 1), (1.0, 0.5, 0, 1),
    ]
    for sign in (1, -1)
]  # fmt: skip
"""For each kind, the last four of the `shapes` that `Splines` takes."""
EDGES = (0.01, 0.03, 0.06, 0.1, 0.16, 0.22, 0.29, 0.36, 0.43, 0.5, 0.57, 0.64, 0.71, 0.78, 0.84, 0.9, 0.94, 0.97, 0.99)
"""The quantiles that divide a feature into bins for screening. A step is tried at each."""
_COARSE = {
    HINGE: (0.08, 0.27, 0.5, 0.73, 0.92),
    HINGE + 1: (0.08, 0.27, 0.5, 0.73, 0.92),
    STEP: EDGES,
    RAMP: (0.15, 0.5, 0.85),
    STEEP_RAMP: (0.1, 0.35, 0.65, 0.9),
}
"""For each kind, the quantiles at which screening tries a knot. Set by hand; the search then moves the knots."""
_SIMILAR = {
    LINE: (HINGE, HINGE + 1, RAMP),
    HINGE: (RAMP,),
    STEP: (STEEP_RAMP,),
    RAMP: (STEEP_RAMP, HINGE),
    STEEP_RAMP: (STEP, RAMP),
}


class Pieces:
    """The pieces that the features [rows, features] of some rows allow."""

    def __init__(self, features: Tensor, only_steps: bool = False) -> None:
        ascending = sorting.ascending(features.float().T.contiguous())
        margin = MARGIN * (ascending[:, -1] - ascending[:, 0])
        self.ranges = torch.stack([ascending[:, 0] - margin, ascending[:, -1] + margin], 1)
        gaps = list(map(_gaps, ascending))
        self.sizes = list(map(len, gaps))
        self.gaps = nn.utils.rnn.pad_sequence(gaps, batch_first=True, padding_value=inf)
        self.cuts = self.gaps.mean(-1)
        self.only_steps = only_steps
        self.seeks_kinks = not only_steps and len(gaps) <= MAX_FEATURES_FOR_KINKS

    @cached_property
    def coarse(self) -> list[SplinePiece]:
        """A few of each kind, spread over each feature. A feature with two values has one step."""
        pieces = []
        for feature, size in enumerate(self.sizes):
            kinds = {STEP: EDGES} if self.only_steps or size == 1 else {LINE: (0.0,), **_COARSE}
            pieces += [(feature, kind, int(at * size)) for kind, places in kinds.items() for at in places if size]
        return list(dict.fromkeys(pieces))

    def hinges(self, feature: int) -> list[SplinePiece]:
        """A rising hinge at each of the `EDGES`, or none if the feature can have only steps."""
        size = self.sizes[feature]
        return [(feature, HINGE, int(at * size)) for at in EDGES if size > 1 and self.seeks_kinks]

    def near(self, piece: SplinePiece) -> Iterator[SplinePiece]:
        """The pieces that might serve better in this one's place."""
        (feature, kind, place), size = piece, self.sizes[piece[0]]
        if kind != LINE:
            yield feature, kind ^ 1, place
            moves = [sign * distance for distance in _distances(piece, size) for sign in (-1, 1)]
            yield from ((feature, kind, place + move) for move in moves if 0 <= place + move < size)
        if size > 1 and not self.only_steps:
            yield feature, LINE, 0
            place = size // 2 if kind == LINE else place
            yield from ((feature, other | kind & 1, place) for other in _SIMILAR[kind & ~1])

    def basis(self, terms: Sequence[Term]) -> Splines:
        """The basis with a column for each term."""
        device = self.cuts.device
        uses = [[(*piece, len(term) > 1) for piece in term] for term in terms]
        numbers = {use: number for number, use in enumerate(dict.fromkeys(chain(*uses)), 1)}
        feature, kind, place, multiplied = torch.tensor(list(numbers), dtype=torch.long, device=device).view(-1, 4).T
        # A step lies in the middle of a gap. A hinge lies on a value, such as a whole number of hours.
        knots = torch.where(kind < STEP, self.gaps[feature, place, kind % 2], self.cuts[feature, place])
        knots = knots.where(kind != LINE, 0)
        ranges = torch.where(multiplied[:, None] > 0, self.ranges[feature], knots.new_tensor([-inf, inf]))
        order = max(map(len, terms), default=0) or 1
        padded = [[numbers[use] for use in term] + [0] * (order - len(term)) for term in uses]
        shapes = torch.column_stack([knots, ranges, knots.new_tensor(_SHAPES)[kind]])
        return Splines(feature, shapes, feature.new_tensor(padded).view(-1, order))


def step_shape(knot: float, rises: bool) -> list[float]:
    """A sharp step at this value of a feature, as one of the `shapes` that `Splines` takes."""
    return [knot, -inf, inf, *_SHAPES[STEP if rises else STEP + 1]]


def is_hinge(piece: SplinePiece) -> bool:
    return piece[1] in (HINGE, HINGE + 1)


def is_ramp(piece: SplinePiece) -> bool:
    return piece[1] >= RAMP


def is_step(piece: SplinePiece) -> bool:
    return piece[1] in (STEP, STEP + 1)


def product(term: Term, piece: SplinePiece) -> Term:
    """The term times one more piece. A step times itself is that step."""
    return term if is_step(piece) and piece in term else tuple(sorted((*term, piece)))


def _distances(piece: SplinePiece, cuts: int) -> list[int]:
    """By how many of its feature's `cuts` a piece's knot is moved."""
    if is_hinge(piece):
        return sorted({max(1, round(move * max(cuts, 100) / MAX_CUTS)) for move in HINGE_MOVES})
    strides = (3,) if is_step(piece) else (1, 3, 9) if cuts < 40 else (5, 16)
    return [stride * max(1, cuts // STRIDES) for stride in strides]


def _gaps(ascending: Tensor) -> Tensor:
    """[cuts, 2]: pairs of neighbouring values, at even steps in rank."""
    gaps = ((ascending.diff() > 0) & (ascending[-1] - ascending[0] > MIN_RANGE)).nonzero()[:, 0]
    if len(gaps) > MAX_CUTS:
        ranks = torch.linspace(0, len(ascending), MAX_CUTS + 2, device=gaps.device)[1:-1]
        gaps = gaps[torch.searchsorted(gaps, ranks).clamp(max=len(gaps) - 1).unique()]
    return torch.stack([ascending[gaps], ascending[gaps + 1]], 1)
