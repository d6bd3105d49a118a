"""Rao's score tests of many candidate terms for an imputation model at once."""

from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from math import isqrt

import torch
from torch import Tensor

from dcgl.estimation.missing.conditional import (
    NO_KNOT,
    RIDGE,
    Hinge,
    Observations,
    Product,
    hinge_or_step_,
    regularised,
)
from dcgl.estimation.weighted import symmetric_product
from dcgl.nn.chunks import chunks

PICKS = 4
"""The most terms that one round adds to an output."""
STEP_DISCOUNT = 0.4
"""What a new step's statistic is multiplied by. Steps look best to a greedy search even on a smooth curve."""
SCREEN_ROWS = 2**11
"""On so many rows at least, the screen finds how much of each candidate the present terms explain."""
COLLINEAR = 1e-6
"""The share of a candidate's sum of squares that the present terms must leave."""


@dataclass(frozen=True)
class CandidateTerms:
    """Some hinge functions, and the product of each of `bases` with each of `partners`."""

    fixed: list[Hinge]
    """The linear terms, and the hinges and steps at quantiles."""
    shifted: list[Hinge]
    """Steps beside those that the model has. They get no discount."""
    bases: list[Product]
    partners: list[Hinge]

    @cached_property
    def hinges(self) -> list[Hinge]:
        return self.fixed + self.shifted

    @cached_property
    def discounts(self) -> dict[Product, float]:
        """What each term's statistic is multiplied by."""
        return dict.fromkeys(self.terms, 1.0) | {(hinge,): STEP_DISCOUNT for hinge in self.fixed if hinge.is_step}

    @cached_property
    def terms(self) -> list[Product]:
        products = (tuple(sorted((*term, hinge))) for term in self.bases for hinge in self.partners)
        return [*((hinge,) for hinge in self.hinges), *products]

    def totals(self, sample: Observations, weights: Tensor, square_weights: Tensor) -> tuple[Tensor, Tensor]:
        """The sums of each term under `weights` [count, rows], and of its square under `square_weights`.

        Both are [count, terms]. The products are never formed, and the other terms only for a few rows at a time.
        """
        sums = weights.new_zeros(len(weights), len(self.terms), dtype=torch.float64)
        squares = sums.new_zeros(len(square_weights), len(self.terms))
        width = len(self.hinges) + len(weights) * len(self.bases)
        for rows in chunks(len(sample.state), width, least=2**13):
            factors = [matrix.to(weights.dtype) for matrix in self._matrices(sample[rows])]
            sums += _sums(weights[:, rows], *factors)
            squares += _sums(square_weights[:, rows], *(matrix.square_() for matrix in factors))
        return sums, squares

    def _matrices(self, sample: Observations) -> list[Tensor]:
        """The hinge functions, and any bases and partners, each as [count, rows]."""
        hinges = sample.weight.new_empty(len(self.hinges), len(sample.state), dtype=torch.float32)
        for first, places, knots in self._runs:
            feature = sample.features[first.node][first.column]
            if first.knot == NO_KNOT:
                hinges[places] = feature
            else:
                excess = torch.sub(feature, feature.new_tensor(knots)[:, None], out=hinges[places])
                hinge_or_step_(excess, first.is_step)
        factors = (self.bases, [(hinge,) for hinge in self.partners]) if self.bases else ()
        return [hinges, *(sample.design(terms, as_factors=True) for terms in factors)]

    @cached_property
    def _runs(self) -> list[tuple[Hinge, slice, list[float]]]:
        """Each run of hinges that differ only in their knots: its first, its places and its knots."""
        runs, start = [], 0
        for _, run in groupby(self.hinges, lambda hinge: (*hinge[:2], hinge.knot == NO_KNOT, hinge.is_step)):
            knots = [hinge.knot for hinge in run]
            runs.append((self.hinges[start], slice(start, start + len(knots)), knots))
            start += len(knots)
        return runs


def _sums(weights: Tensor, hinges: Tensor, bases: Tensor | None = None, partners: Tensor | None = None) -> Tensor:
    """[count, terms]: the sums under `weights` [count, rows] of the hinges, and of each base times each partner."""
    products = [] if bases is None or partners is None else [(weights[:, None] * bases @ partners.T).flatten(1)]
    return torch.cat([weights @ hinges.T, *products], 1)


@dataclass(frozen=True)
class ScoreTest:
    """Tests whether one output of a model needs more than the terms of `basis` [terms, rows]."""

    sample: Observations
    basis: Tensor
    score: Tensor
    """[rows]: the derivative of each row's log-likelihood in that output."""
    information: Tensor
    """[rows]: the variance of each row's score, times its weight."""

    def screen(self, candidates: CandidateTerms, gradients: Tensor, squares: Tensor) -> Tensor:
        """Roughly, each candidate's chi-square statistic, from its gradient and sum of squares in all the rows."""
        rows = slice(None, None, max(1, min(isqrt(len(self.score)) // 10, len(self.score) // SCREEN_ROWS)))
        basis, weight = self.basis[:, rows].double(), self.information[rows].double()
        crossed, sampled_squares = candidates.totals(self.sample[rows], basis * weight, weight[None])
        explained = _solve(basis * weight @ basis.T, crossed)
        left = 1 - ((explained * crossed).sum(0) / sampled_squares[0]).nan_to_num()
        gradients = gradients - (self.basis @ (self.sample.weight.float() * self.score)).double() @ explained
        return ((left > COLLINEAR) * gradients**2 / (left * squares + RIDGE)).nan_to_num()

    def select(self, shortlist: dict[Product, float], threshold: float) -> list[Product]:
        """Up to `PICKS` terms whose chi-square statistics pass the threshold, each given those before it.

        A statistic takes the greater of the model's variance and the sandwich one. `shortlist` gives the discounts.
        """
        terms = list(shortlist)
        size = len(self.basis) + len(terms)
        expected, empirical = self.sample.weight.new_zeros(2, size, size)
        gradient = self.sample.weight.new_zeros(size)
        for rows in chunks(len(self.score), size, least=2**12):
            columns = torch.cat([self.basis[:, rows], self.sample[rows].design(terms)]).double()
            weighted = self.sample.weight[rows] * self.score[rows]
            expected += symmetric_product(columns * self.information[rows], columns.T)
            empirical += symmetric_product(columns * (weighted * self.score[rows]), columns.T)
            gradient += columns @ weighted
        kept, picks, discounts = list(range(len(self.basis))), [], gradient.new_tensor([*shortlist.values()])
        for _ in range(PICKS):
            # Each term less its weighted regression on those kept, as a combination of the columns.
            residuals = torch.eye(size, dtype=gradient.dtype, device=gradient.device)[:, -len(terms) :]
            residuals[kept] -= _solve(expected[kept][:, kept], expected[kept, -len(terms) :])
            left, noise = ((residuals * (moments @ residuals)).sum(0) for moments in (expected, empirical))
            is_new = left > COLLINEAR * expected.diagonal()[-len(terms) :]
            statistics = (is_new * discounts * (gradient @ residuals) ** 2 / (left.maximum(noise) + RIDGE)).nan_to_num()
            if not statistics[best := int(statistics.argmax())] > threshold:
                break
            kept.append(len(self.basis) + best)
            picks.append(terms[best])
        return picks


def _solve(gram: Tensor, crossed: Tensor) -> Tensor:
    """Least-squares coefficients, for columns that may be collinear."""
    return torch.linalg.solve(regularised(gram, 1e-9), crossed)
