"""Forward selection of an imputation model's terms by score tests. The limits on the search are local heuristics."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import compress, groupby
from math import isqrt, log

import torch
from torch import Tensor
from torch.nn.functional import pad

from dcgl.estimation.missing.conditional import NO_KNOT, RIDGE, Hinge, ImputationModel, Observations, Product, bend_
from dcgl.nn.chunks import chunks

MIN_KNOTS = 5
"""A feature gets sqrt(rows) / 10 knots if that is more, since a longer table shows a smaller bias."""
SHIFTS = tuple(sign * 0.3 * 0.6**power for sign in (-1, 1) for power in range(14))
"""Steps are also tried at these distances from one that is in the model, in standard deviations. A step that is out of
place by the knots' spacing would leave a bias that shrinks no faster than the standard error."""
MAX_DEGREE = 4
"""The most factors in a product."""
BASES, PARTNERS = 8, 128
"""So many of the strongest terms, and of the strongest numbers, are tried in products with so many features."""
PICKS = 4
"""The most terms that one round adds to an output."""
SHAPE_TRIES = 4
"""For a term of the scale or the shape, Bonferroni's correction counts each candidate so many times."""
MAX_ROUNDS = 6
STEP_DISCOUNT = 0.4
"""What a new step's statistic is multiplied by. Steps look best to a greedy search even on a smooth curve."""
LEAST_WALD = 6.0
"""The chi-square statistic that keeps a term in the model. It is well under what lets one in."""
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
    start = model
    for _ in range(MAX_ROUNDS):
        bases, partners = ([], []) if hinges is None else _factors(model, linear)
        candidates = _Candidates([*linear, *(hinges or ())], _shifted_steps(model), bases, partners)
        if not (picks := _picks(model, sample, candidates, outputs) if candidates.hinges and outputs else []):
            break
        terms = tuple(dict.fromkeys([*model.terms, *(term for term, _ in picks)]))
        free, coefficients = (pad(old, (0, 0, 0, len(terms) - len(old))) for old in (model.free, model.coefficients))
        for term, output in picks:
            free[terms.index(term), output] = True
        model = ImputationModel(model.distribution, terms, free, coefficients).maximised(sample, 8)
    return model if model is start else _pruned(model, sample)


def hinges_at_quantiles(node: str, features: Tensor) -> list[Hinge]:
    """Hinges and steps at evenly spaced quantiles of each column of a node's `features` [columns, rows].

    Give only the rows that have the node. A knot beyond those would be fitted to the model's own imputations.
    """
    rows = features.shape[1]
    count = max(MIN_KNOTS, isqrt(rows) // 10)
    places = [(2 * knot + 1) * rows // (2 * count) for knot in range(count)]
    quantiles = features.sort().values[:, places].tolist() if rows else []
    return [
        Hinge(node, column, knot, is_step)
        for column, knots in enumerate(quantiles)
        for is_step in (False, True)
        for knot in dict.fromkeys(knots)
    ]


def _pruned(model: ImputationModel, sample: Observations) -> ImputationModel:
    """Backward elimination by Wald tests, of the terms with a knot. Later terms may have left them nothing to do."""
    has_knot = [any(hinge.knot != NO_KNOT for hinge in term) for term in model.terms]
    is_optional = model.free.new_tensor(has_knot)[model.free.nonzero()[:, 0]]
    if is_optional.sum() < 2:
        return model
    information, point = model.information(sample), model.coefficients[model.free]
    covariance = torch.linalg.inv(information + (1e-10 * information.diagonal() + RIDGE).diag())
    kept = torch.ones_like(is_optional)
    while True:
        statistic, worst = torch.where(is_optional & kept, point**2 / covariance.diagonal(), torch.inf).min(0)
        if not statistic < LEAST_WALD:
            break
        slopes, kept[worst] = covariance[worst] / covariance[worst, worst], False
        point, covariance = point - slopes * point[worst], covariance - slopes.outer(covariance[worst])
    if kept.all():
        return model
    free, coefficients = model.free.masked_scatter(model.free, kept), model.at(point * kept).coefficients
    used = free.any(1)
    terms = tuple(compress(model.terms, used.tolist()))
    return ImputationModel(model.distribution, terms, free[used], coefficients[used]).maximised(sample, 2)


def _shifted_steps(model: ImputationModel) -> list[Hinge]:
    """Steps on either side of the model's strongest."""
    steps = [term[0] for term in _strongest(model) if len(term) == 1 and term[0].is_step][:PICKS]
    return [step._replace(knot=step.knot + shift) for step in steps for shift in SHIFTS]


def _strongest(model: ImputationModel) -> list[Product]:
    """The terms but the constant, from the greatest coefficient to the least."""
    order = model.coefficients[1:].abs().amax(1).argsort(descending=True, stable=True).tolist()
    return [model.terms[1 + index] for index in order]


def _factors(model: ImputationModel, linear: list[Hinge]) -> tuple[list[Product], list[Hinge]]:
    """What is tried in products: the model's strongest terms, and the strongest of the `linear` ones."""
    strong = _strongest(model)
    partners = list(dict.fromkeys([*(term[0] for term in strong if term[0] in linear), *linear]))
    # A number whose slope differs by level may have none on average, so the levels must not crowd it out.
    widths = Counter(hinge.node for hinge in linear)
    numbers = sorted(partners, key=lambda hinge: widths[hinge.node] > 2)
    bases = dict.fromkeys([*strong[:BASES], *((hinge,) for hinge in numbers[:BASES])])
    return [term for term in bases if len(term) < MAX_DEGREE], partners[:PARTNERS]


@dataclass(frozen=True)
class _Candidates:
    """Some hinge functions, and the product of each of `bases` with each of `partners`."""

    fixed: list[Hinge]
    shifted: list[Hinge]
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
                bend_(torch.sub(feature, feature.new_tensor(knots)[:, None], out=hinges[places]), first.is_step)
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
    threshold = 2 + 2 * log(len(candidates.discounts) * len(outputs) * (SHAPE_TRIES if outputs.start else 1))
    picks, discounts = [], sizes.new_tensor([candidates.discounts[term] for term in candidates.terms])
    for place, output in enumerate(outputs):
        basis = design if model.free[:, output].all() else design[model.free[:, output]]
        test = _ScoreTest(sample, basis, scores[place], informations[place])
        statistics = test.screen(candidates, gradients[place], sizes[place]) * discounts
        statistics, order = statistics.sort(descending=True, stable=True)
        passed = [*dict.fromkeys(candidates.terms[at] for at in order[statistics > SCREEN_SLACK * threshold].tolist())]
        # The very best are all alike, so a long list is thinned evenly.
        shortlist = {term: candidates.discounts[term] for term in passed[:: 1 + len(passed) // SHORTLIST]}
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

    def select(self, shortlist: dict[Product, float], threshold: float) -> list[Product]:
        """The terms that pass the threshold, each given those before it, under both the model's variance and the
        data's. `shortlist` gives their discounts."""
        terms = list(shortlist)
        size = len(self.basis) + len(terms)
        expected, seen = self.sample.weight.new_zeros(2, size, size)
        gradient = self.sample.weight.new_zeros(size)
        for rows in chunks(len(self.score), size, least=2**12):
            columns = torch.cat([self.basis[:, rows], self.sample[rows].design(terms)]).double()
            weighted = self.sample.weight[rows] * self.score[rows]
            expected += columns * self.information[rows] @ columns.T
            seen += columns * (weighted * self.score[rows]) @ columns.T
            gradient += columns @ weighted
        kept, picks, discounts = list(range(len(self.basis))), [], gradient.new_tensor([*shortlist.values()])
        for _ in range(PICKS):
            # Each term less its weighted regression on those kept, as a combination of the columns.
            residuals = torch.eye(size, dtype=gradient.dtype, device=gradient.device)[:, -len(terms) :]
            residuals[kept] -= _solve(expected[kept][:, kept], expected[kept, -len(terms) :])
            left, noise = ((residuals * (moments @ residuals)).sum(0) for moments in (expected, seen))
            is_new = left > COLLINEAR * expected.diagonal()[-len(terms) :]
            statistics = (is_new * discounts * (gradient @ residuals) ** 2 / (left.maximum(noise) + RIDGE)).nan_to_num()
            if not statistics[best := int(statistics.argmax())] > threshold:
                break
            kept.append(len(self.basis) + best)
            picks.append(terms[best])
        return picks


def _solve(gram: Tensor, crossed: Tensor) -> Tensor:
    """Least-squares coefficients, for columns that may be collinear."""
    return torch.linalg.solve(gram + (1e-10 * gram.diagonal() + 1e-9).diag(), crossed)
