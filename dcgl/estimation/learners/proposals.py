"""The terms that a stepwise search tries next. They are screened by histograms, as the splits of boosted trees are."""

from collections.abc import Iterator

import torch
from torch import Tensor

from dcgl.estimation.learners.histograms import Histograms
from dcgl.estimation.learners.spline_terms import LINE, RAMP, STEP, Pieces, SplinePiece, Term, is_step, product
from dcgl.nn.seeds import permutation

# These were set by hand, beside simulated surfaces and the benchmarks.
MAX_ORDER = 6
"""How many pieces a term may have."""
SCREENED = 96
"""How many lone pieces, and how many products, are proposed in a round."""
LONE_STEPS = 38
"""How many lone steps are proposed besides: all those of two features."""
HINGED_FEATURES = 2
"""How many features are given a lone hinge at many knots: those whose lone pieces gain most."""
MAX_PARTNERS = 32
"""How many features are tried in pairs with every piece, though they may have no term of their own."""
MAX_REVISED = 40
"""How many of the present terms are tried with other knots and kinds in a round."""
CUT_QUANTILES = (0.15, 0.85)
"""A step is tried at these quantiles of the likelihood of its place, besides the mode."""


class Proposals:
    """Proposes terms for the rows of `features` [rows, features].

    `strength` [features] is each one's part in the linear fit. The strongest are tried in products from the start.
    """

    def __init__(self, pieces: Pieces, features: Tensor, strength: Tensor, rng: torch.Generator) -> None:
        self.pieces = pieces
        self.rng = rng
        self.columns = features.float().T.contiguous()
        self.histograms = Histograms(pieces, self.columns)
        kinds = [(feature, kind // 2) for feature, kind, _ in pieces.coarse]
        numbers = {kind: number for number, kind in enumerate(dict.fromkeys(kinds))}
        self.kinds = torch.tensor([numbers[kind] for kind in kinds], device=features.device)
        self.steps = self.kinds.new_tensor([place for place, piece in enumerate(pieces.coarse) if is_step(piece)])
        strong = [feature for feature in strength.argsort(descending=True).tolist() if pieces.sizes[feature]]
        self.partners = [(piece,) for piece in self._partners(set(strong[:MAX_PARTNERS]))]

    def around(self, terms: list[Term], slopes: Tensor, weights: Tensor, residuals: Tensor) -> list[Term]:
        """A fit's `terms`, followed by those to try next. `slopes` [terms] are their coefficients.

        `weights` and `residuals` [rows] are the working ones of IRLS, with the weights divided by the dispersion.
        """
        working = weights.float(), residuals.float()
        places = permutation(len(terms), self.rng, slopes.device)[:MAX_REVISED]
        revised = [terms[place] for place in places.tolist()]
        others = *self._screened(terms, *working), *self._neighbours(revised), *self._recut(terms, slopes, *working)
        return list(dict.fromkeys([*terms, *others]))

    def _partners(self, strong: set[int]) -> list[SplinePiece]:
        """A few pieces of each of these features, which every other piece is tried in a product with."""
        pieces = self.pieces
        if pieces.only_steps:
            return [(feature, kind, pieces.sizes[feature] // 2) for feature in strong for kind in (STEP, STEP + 1)]
        plain = (LINE,) if len(strong) > MAX_PARTNERS // 4 else (LINE, RAMP)
        return [
            piece
            for piece in pieces.coarse
            if piece[0] in strong and (piece[1] in plain or pieces.sizes[piece[0]] == 1)
        ]

    def _screened(self, terms: list[Term], weights: Tensor, residuals: Tensor) -> Iterator[Term]:
        """The products of a term, or a part of one, with a coarse piece that correlate most with the residuals."""
        parts = [rest for term in terms for rest, _ in _splits(term)]
        parents = list(dict.fromkeys([(), *self.partners, *parts, *(term for term in terms if len(term) < MAX_ORDER)]))
        gains = self.histograms.product_gains(parents, weights, residuals)
        best_of_kind = gains.new_zeros(len(gains), int(self.kinds[-1]) + 1)
        best_of_kind.scatter_reduce_(1, self.kinds.expand_as(gains), gains, "amax")
        # One feature may need many steps, of which none shows much without the next.
        steps = self.steps[gains[0, self.steps].argsort(descending=True)[:LONE_STEPS]]
        gains = torch.where(gains >= best_of_kind[:, self.kinds], gains, 0)
        # The linear fit has taken most of a lone piece, so that its gain here says too little.
        lone = torch.cat([gains[0].topk(min(SCREENED, best_of_kind.shape[1])).indices, steps])
        # The linear fit takes most from a hinge with a central knot, so all the knots are proposed, for exact gains.
        features = dict.fromkeys(self.pieces.coarse[index][0] for index in lone.tolist())
        yield from ((hinge,) for feature in [*features][:HINGED_FEATURES] for hinge in self.pieces.hinges(feature))
        joint = gains[1:].flatten().topk(min(SCREENED, best_of_kind[1:].numel())).indices + gains.shape[1]
        for index in torch.cat([lone, joint]).tolist():
            row, column = divmod(index, gains.shape[1])
            parent = parents[row]
            feature, kind, place = self.pieces.coarse[column]
            sides = (kind, kind ^ 1) if parent and kind >= STEP else (kind,)
            yield from (product(parent, (feature, side, place)) for side in sides)

    def _neighbours(self, terms: list[Term]) -> Iterator[Term]:
        """These terms, with one piece replaced by a similar one or dropped."""
        for term in terms:
            for rest, piece in _splits(term):
                yield from (product(rest, other) for other in self.pieces.near(piece))
                if rest:
                    yield rest

    def _recut(self, terms: list[Term], slopes: Tensor, weights: Tensor, residuals: Tensor) -> Iterator[Term]:
        """These terms, with one step moved to a likely cut."""
        movable = [
            (rest, piece, place)
            for place, term in enumerate(terms)
            for rest, piece in _splits(term)
            if is_step(piece) and self.pieces.sizes[piece[0]] > 1
        ]
        if not movable:
            return
        rests, steps, places = zip(*movable, strict=True)
        gains = self.histograms.cut_gains(rests, steps, slopes[list(places)].float(), weights, residuals)
        chances = (gains / 2).softmax(1).cumsum(1)
        quantiles = torch.searchsorted(chances, chances[:, -1:] * chances.new_tensor(CUT_QUANTILES))
        cuts = torch.cat([gains.argmax(1, keepdim=True), quantiles], 1).tolist()
        for rest, (feature, kind, _), likely in zip(rests, steps, cuts, strict=True):
            yield from (product(rest, (feature, kind, cut)) for cut in likely if cut < self.pieces.sizes[feature])


def _splits(term: Term) -> list[tuple[Term, SplinePiece]]:
    """For each piece of the term: the term without it, and the piece."""
    return [(term[:at] + term[at + 1 :], piece) for at, piece in enumerate(term)]
