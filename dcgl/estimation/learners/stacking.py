"""Stacking (Wolpert 1992; Breiman 1996): a convex combination of candidates, chosen on held-out rows."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, combinations_with_replacement

import torch
from torch import Tensor

from dcgl.estimation.learners.expansion import BasisFit, LastLayers, Layer
from dcgl.estimation.learners.fits import RegressionFit
from dcgl.nn.predictor import Predictor

PARTS = 4
"""The weights are multiples of one over this. A local heuristic: finer ones would fit the held-out rows' noise."""
CANDIDATE_COST = 1.0
"""The cost in nats of each candidate after the first: Akaike's charge for one more parameter."""
CLEAR_GAIN = 2.0
"""By how many standard errors a stack must beat a preferred candidate. One would be too few, since the stack is the
best of dozens on the same rows."""


@dataclass(frozen=True)
class StackedFit(RegressionFit):
    """A weighted sum of candidates on the scale of the link. It is named for the one with the largest weight."""

    weighted: list[tuple[BasisFit, float]]

    @classmethod
    def of(cls, weighted: list[tuple[BasisFit, float]]) -> "StackedFit":
        """`weighted` has the candidates with their weights, largest first."""
        first = weighted[0][0]
        raw = torch.stack([share * candidate.raw for candidate, share in weighted]).sum(0)
        return cls(first.conditioner, first.regression, raw, first.regression.confined(raw, flexible=True), weighted)

    @cached_property
    def refitted(self) -> list[LastLayers]:
        """For each candidate, its last layers fitted to all the rows."""
        return [candidate.refitted(self.raw) for candidate, _ in self.weighted]

    def shifted(self, multiples: Tensor) -> Predictor:
        """The fit to all the rows, with each member shifted toward each candidate in the stack.

        `multiples` [candidates, members] says by what share of the difference between that candidate and the stack.
        """
        layers = []
        for (candidate, share), refitted, own in zip(self.weighted, self.refitted, multiples, strict=True):
            moves = (own / share - multiples.sum(0)).view(-1, len(refitted.members), 1, 1).unbind(1)
            moved = [members + move * members[0] for members, move in zip(refitted.members, moves, strict=True)]
            layers.append(candidate.whole(moved, share))
        return self._sum(layers)

    def _whole(self) -> Predictor:
        return self.shifted(self.raw.new_zeros(len(self.weighted), self.regression.dataset.members.size))

    def _without_folds(self) -> list[Predictor]:
        pairs = zip(self.weighted, self.refitted, strict=True)
        by_candidate = [refitted.without_folds(share) for (_, share), refitted in pairs]
        return [self._sum(layers) for layers in zip(*by_candidate, strict=True)]

    def _sum(self, layers: Iterable[Layer]) -> Predictor:
        linear, terms = zip(*layers, strict=True)
        return self.regression.predictor(self.conditioner, self.output, torch.stack(linear).sum(0), list(chain(*terms)))


def stack(candidates: Sequence[BasisFit], preferred: BasisFit | None = None) -> tuple[StackedFit, float]:
    """Convex weights that minimise validation deviance. Returns the stacked fit and its optimism per row.

    A `preferred` candidate is taken alone unless the stack is clearly better. That suits a long table, where a stack
    averages out noise that a fit to all the rows does not have, and each part costs passes over them.
    """
    regression, rows = candidates[0].regression, candidates[0].validation
    weight, target = regression.weight[rows], regression.target[rows]
    raws = [candidate.validation_raw for candidate in candidates]
    nat = min(regression.loss.dispersion(raw, target, weight) for raw in raws) / float(weight.sum())

    def optimism(parts: tuple[int, ...]) -> float:
        return sum(candidates[part].optimism for part in parts) / PARTS + CANDIDATE_COST * nat * (len(set(parts)) - 1)

    def raw_of(parts: tuple[int, ...]) -> Tensor:
        return torch.stack([raws[part] for part in parts]).mean(0)

    def cost(parts: tuple[int, ...]) -> float:
        deviance = regression.loss.deviance(raw_of(parts), target)
        return float((weight @ deviance / weight.sum()).nan_to_num(torch.inf)) + optimism(parts)

    best = min(combinations_with_replacement(range(len(candidates)), PARTS), key=cost)
    if preferred:
        alone = PARTS * tuple(index for index, candidate in enumerate(candidates) if candidate is preferred)
        gain = regression.gain(raw_of(best), raw_of(alone), rows, optimism(best) - optimism(alone))
        best = best if gain > CLEAR_GAIN else alone
    weighted = [(candidates[index], count / PARTS) for index, count in Counter(best).most_common()]
    return StackedFit.of(weighted), optimism(best)
