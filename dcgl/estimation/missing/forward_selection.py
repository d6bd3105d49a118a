"""Forward selection of an imputation model's terms by score tests. The limits on the search are local heuristics."""

from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from math import isqrt, log

import torch
from torch import Tensor
from torch.nn.functional import pad

from dcgl.estimation.missing.conditional import NO_KNOT, RIDGE, Hinge, ImputationModel, Observations, Product
from dcgl.nn.chunks import chunks

MIN_KNOTS = 5
"""A feature gets sqrt(rows) / 10 knots if that is more, since a longer table shows a smaller bias."""
MAX_DEGREE = 4
"""The most factors in a product."""
PARTNERS = 8
"""So many of the strongest terms are tried in products, each with three times as many of the strongest features."""
PICKS = 4
"""The most terms that one round adds to an output."""
SHAPE_TRIES = 4
"""For a term of the scale or the shape, Bonferroni's correction counts each candidate so many times."""
MAX_ROUNDS = 6
SHORTLIST = 32
"""How many candidates get the exact test. All the others are only screened."""
SCREEN_ROWS = 2**11
"""On so many rows at least, the screen finds how much of each candidate the present terms explain."""
SCREEN_SLACK = 0.7
"""The share of the threshold that a candidate must pass in the screen."""
COLLINEAR = 1e-6
"""The share of a candidate's sum of squares that the present terms must leave."""


def with_more_terms(
    model: ImputationModel, sample: Observations, linear: list[Hinge], hinges: list[Hinge] | None, outputs: range
) -> ImputationModel:
    """The model with the terms that these outputs call for; the same object if they call for none.

    The candidates are the `linear` terms and, unless `hinges` is None, those hinge functions and products.
    """
    for _ in range(MAX_ROUNDS):
        bases, partners = ([], []) if hinges is None else _factors(model, linear)
        candidates = _Candidates([*linear, *(hinges or ())], bases, partners)
        if not (picks := _picks(model, sample, candidates, outputs) if candidates.hinges and outputs else []):
            break
        terms = tuple(dict.fromkeys([*model.terms, *(term for term, _ in picks)]))
        free, coefficients = (pad(old, (0, 0, 0, len(terms) - len(old))) for old in (model.free, model.coefficients))
        for term, output in picks:
            free[terms.index(term), output] = True
        model = ImputationModel(model.distribution, terms, free, coefficients).maximised(sample, 8)
    return model


def hinges_at_quantiles(node: str, features: Tensor) -> list[Hinge]:
    """Hinges at evenly spaced quantiles of each column of a node's `features` [columns, rows].

    Give only the rows that have the node. A knot beyond those would be fitted to the model's own imputations.
    """
    rows = features.shape[1]
    count = max(MIN_KNOTS, isqrt(rows) // 10)
    places = [(2 * knot + 1) * rows // (2 * count) for knot in range(count)]
    quantiles = features.sort().values[:, places].tolist() if rows else []
    return [(node, column, knot) for column, knots in enumerate(quantiles) for knot in dict.fromkeys(knots)]


def _factors(model: ImputationModel, linear: list[Hinge]) -> tuple[list[Product], list[Hinge]]:
    """What is tried in products: the model's strongest terms, and the strongest of the `linear` ones."""
    order = model.coefficients[1:].abs().amax(1).argsort(descending=True, stable=True).tolist()
    strong = [model.terms[1 + index] for index in order]
    partners = list(dict.fromkeys([*(term[0] for term in strong if term[0] in linear), *linear]))[: 3 * PARTNERS]
    bases = dict.fromkeys([*strong[:PARTNERS], *((hinge,) for hinge in partners[:PARTNERS])])
    return [term for term in bases if len(term) < MAX_DEGREE], partners


@dataclass(frozen=True)
class _Candidates:
    """Some hinge functions, and the product of each of `bases` with each of `partners`."""

    hinges: list[Hinge]
    bases: list[Product]
    partners: list[Hinge]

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
        for (name, column), places, knots in self._runs:
            feature = sample.features[name][column]
            if knots == [NO_KNOT]:
                hinges[places] = feature
            else:
                torch.sub(feature, feature.new_tensor(knots)[:, None], out=hinges[places]).relu_()
        factors = (self.bases, [(hinge,) for hinge in self.partners]) if self.bases else ()
        return [hinges, *(sample.design(terms, as_factors=True) for terms in factors)]

    @cached_property
    def _runs(self) -> list[tuple[tuple[str, int], slice, list[float]]]:
        """Each run of hinges on one feature: the feature, the run's places and its knots."""
        runs, start = [], 0
        for (name, column, _), run in groupby(self.hinges, lambda hinge: (*hinge[:2], hinge[2] == NO_KNOT)):
            knots = [hinge[2] for hinge in run]
            runs.append(((name, column), slice(start, start + len(knots)), knots))
            start += len(knots)
        return runs


def _sums(weights: Tensor, hinges: Tensor, bases: Tensor | None = None, partners: Tensor | None = None) -> Tensor:
    products = [] if bases is None or partners is None else [(weights[:, None] * bases @ partners.T).flatten(1)]
    return torch.cat([weights @ hinges.T, *products], 1)


def _picks(
    model: ImputationModel, sample: Observations, candidates: _Candidates, outputs: range
) -> list[tuple[Product, int]]:
    """One round's new terms, each with its output."""
    design, share = sample.design(model.terms), sample.weight.float()
    raw = model.coefficients.T.float() @ design
    scores = model.distribution.score(raw, sample.state)
    informations = model.distribution.diagonal_information(raw, scores)[outputs.start : outputs.stop] * share
    scores = scores[outputs.start : outputs.stop]
    gradients, sizes = candidates.totals(sample, scores * share, informations)
    # The risk inflation criterion (Foster and George 1994), on top of Akaike's 2.
    threshold = 2 + 2 * log(len(set(candidates.terms)) * len(outputs) * (SHAPE_TRIES if outputs.start else 1))
    picks = []
    for place, output in enumerate(outputs):
        basis = design if model.free[:, output].all() else design[model.free[:, output]]
        test = _ScoreTest(sample, basis, scores[place], informations[place])
        statistics, order = test.screen(candidates, gradients[place], sizes[place]).sort(descending=True, stable=True)
        passed = [*dict.fromkeys(candidates.terms[at] for at in order[statistics > SCREEN_SLACK * threshold].tolist())]
        # The very best are all alike, so a long list is thinned evenly.
        shortlist = passed[:: 1 + len(passed) // SHORTLIST]
        picks += [(term, output) for term in test.select(shortlist, threshold)] if passed else []
    return picks


@dataclass(frozen=True)
class _ScoreTest:
    """Whether one output needs more than the terms of `basis` [terms, rows]."""

    sample: Observations
    basis: Tensor
    score: Tensor
    information: Tensor
    """Each row's, times its weight."""

    def screen(self, candidates: _Candidates, gradients: Tensor, sizes: Tensor) -> Tensor:
        """Roughly, each candidate's chi-square statistic, from its gradient and sum of squares in all the rows."""
        rows = slice(None, None, max(1, min(isqrt(len(self.score)) // 10, len(self.score) // SCREEN_ROWS)))
        basis, weight = self.basis[:, rows].double(), self.information[rows].double()
        crossed, seen = candidates.totals(self.sample[rows], basis * weight, weight[None])
        explained = _solve(basis * weight @ basis.T, crossed)
        left = 1 - ((explained * crossed).sum(0) / seen[0]).nan_to_num()
        gradients = gradients - (self.basis @ (self.sample.weight.float() * self.score)).double() @ explained
        return ((left > COLLINEAR) * gradients**2 / (left * sizes + RIDGE)).nan_to_num()

    def select(self, terms: list[Product], threshold: float) -> list[Product]:
        """The terms that pass the threshold, each given those before it, under both the model's variance and the
        data's."""
        size = len(self.basis) + len(terms)
        expected, seen = self.sample.weight.new_zeros(2, size, size)
        gradient = self.sample.weight.new_zeros(size)
        for rows in chunks(len(self.score), size, least=2**12):
            columns = torch.cat([self.basis[:, rows], self.sample[rows].design(terms)]).double()
            weighted = self.sample.weight[rows] * self.score[rows]
            expected += columns * self.information[rows] @ columns.T
            seen += columns * (weighted * self.score[rows]) @ columns.T
            gradient += columns @ weighted
        kept, picks = list(range(len(self.basis))), []
        for _ in range(PICKS):
            # Each term less its weighted regression on those kept, as a combination of the columns.
            residuals = torch.eye(size, dtype=gradient.dtype, device=gradient.device)[:, -len(terms) :]
            residuals[kept] -= _solve(expected[kept][:, kept], expected[kept, -len(terms) :])
            left, noise = ((residuals * (moments @ residuals)).sum(0) for moments in (expected, seen))
            is_new = left > COLLINEAR * expected.diagonal()[-len(terms) :]
            statistics = (is_new * (gradient @ residuals) ** 2 / (left.maximum(noise) + RIDGE)).nan_to_num()
            if not statistics[best := int(statistics.argmax())] > threshold:
                break
            kept.append(len(self.basis) + best)
            picks.append(terms[best])
        return picks


def _solve(gram: Tensor, crossed: Tensor) -> Tensor:
    """Least-squares coefficients, for columns that may be collinear."""
    return torch.linalg.solve(gram + (1e-10 * gram.diagonal() + 1e-9).diag(), crossed)
