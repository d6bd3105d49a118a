"""Forward selection of an imputation model's terms by score tests."""

from collections import Counter
from itertools import compress
from math import isqrt, log

import torch
from torch import Tensor
from torch.nn.functional import pad

from dcgl.estimation.missing.conditional import NO_KNOT, Hinge, ImputationModel, Observations, Product, regularised
from dcgl.estimation.missing.score_tests import PICKS, CandidateTerms, ScoreTest

MIN_KNOTS = 5
"""A feature gets sqrt(rows) / 10 knots if that is more, since a longer table shows a smaller bias."""
SHIFTS = tuple(sign * 0.3 * 0.6**power for sign in (-1, 1) for power in range(14))
"""Steps are also tried at these distances from one that is in the model, in standard deviations. A step that is out of
place by the knots' spacing would leave a bias that shrinks no faster than the standard error."""
MAX_DEGREE = 4
"""The most factors in a product."""
BASES, PARTNERS = 8, 128
"""So many of the strongest terms, and of the strongest numbers, are tried in products with so many features."""
SHAPE_TRIES = 4
"""For a term of the scale or the shape, Bonferroni's correction counts each candidate so many times."""
MAX_ROUNDS = 6
"""How many times terms are added and the model is fitted again."""
LEAST_WALD = 6.0
"""The chi-square statistic that keeps a term in the model. It is well under what lets one in."""
SHORTLIST = 32
"""How many candidates get the exact test. All the others are only screened."""
SCREEN_SLACK = 0.7
"""The share of the threshold that a candidate must pass in the screen."""


def with_more_terms(
    model: ImputationModel, sample: Observations, linear: list[Hinge], hinges: list[Hinge] | None, outputs: range
) -> ImputationModel:
    """The model with the terms that these outputs call for; the same object if they call for none.

    The candidates are the `linear` terms and, unless `hinges` is None, those hinge functions and products.
    """
    start = model
    for _ in range(MAX_ROUNDS if outputs else 0):
        bases, partners = ([], []) if hinges is None else _factors(model, linear)
        candidates = CandidateTerms([*linear, *(hinges or ())], _shifted_steps(model), bases, partners)
        if not (picks := _picks(model, sample, candidates, outputs) if candidates.hinges else []):
            break
        terms = tuple(dict.fromkeys([*model.terms, *(term for term, _ in picks)]))
        free, coefficients = (pad(old, (0, 0, 0, len(terms) - len(old))) for old in (model.free, model.coefficients))
        for term, output in picks:
            free[terms.index(term), output] = True
        model = ImputationModel(model.distribution, terms, free, coefficients).maximised_from(outputs.start, sample, 8)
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
    point = model.coefficients[model.free]
    covariance = torch.linalg.inv(regularised(model.information(sample)))
    kept = torch.ones_like(is_optional)
    while True:
        statistic, worst = torch.where(is_optional & kept, point**2 / covariance.diagonal(), torch.inf).min(0)
        if not statistic < LEAST_WALD:
            break
        kept[worst] = False
        # The other coefficients and their covariance, given that this one is 0.
        slopes = covariance[worst] / covariance[worst, worst]
        point = point - slopes * point[worst]
        covariance = covariance - slopes.outer(covariance[worst])
    if kept.all():
        return model
    free, coefficients = model.free.masked_scatter(model.free, kept), model.at(point * kept).coefficients
    used = free.any(1)
    terms = tuple(compress(model.terms, used.tolist()))
    return ImputationModel(model.distribution, terms, free[used], coefficients[used]).maximised(sample, 2)


def _shifted_steps(model: ImputationModel) -> list[Hinge]:
    """Steps at the `SHIFTS` from each of the model's strongest steps."""
    steps = [term[0] for term in _strongest(model) if len(term) == 1 and term[0].is_step][:PICKS]
    return [step._replace(knot=step.knot + shift) for step in steps for shift in SHIFTS]


def _strongest(model: ImputationModel) -> list[Product]:
    """The terms but the constant, from the greatest coefficient to the least."""
    order = model.coefficients[1:].abs().amax(1).argsort(descending=True, stable=True).tolist()
    return [model.terms[1 + index] for index in order]


def _factors(model: ImputationModel, linear: list[Hinge]) -> tuple[list[Product], list[Hinge]]:
    """The bases and the partners, whose products are candidates.

    The bases are the model's strongest terms and numbers. The partners are the `linear` terms, strongest first.
    """
    strong = _strongest(model)
    partners = list(dict.fromkeys([*(term[0] for term in strong if term[0] in linear), *linear]))
    # A number whose slope differs by level may have none on average, so the levels must not crowd it out.
    widths = Counter(hinge.node for hinge in linear)
    numbers = sorted(partners, key=lambda hinge: widths[hinge.node] > 2)
    bases = dict.fromkeys([*strong[:BASES], *((hinge,) for hinge in numbers[:BASES])])
    return [term for term in bases if len(term) < MAX_DEGREE], partners[:PARTNERS]


def _picks(
    model: ImputationModel, sample: Observations, candidates: CandidateTerms, outputs: range
) -> list[tuple[Product, int]]:
    """One round's new terms, each with its output. All the candidates are screened, and a shortlist is tested."""
    design, share = sample.design(model.terms), sample.weight.float()
    raw = model.coefficients.T.float() @ design
    scores = model.distribution.score(raw, sample.state)
    informations = model.distribution.diagonal_information(raw, scores)[outputs.start : outputs.stop] * share
    scores = scores[outputs.start : outputs.stop]
    gradients, squares = candidates.totals(sample, scores * share, informations)
    # The risk inflation criterion (Foster and George 1994), on top of Akaike's 2.
    threshold = 2 + 2 * log(len(candidates.discounts) * len(outputs) * (SHAPE_TRIES if outputs.start else 1))
    discounts = squares.new_tensor([candidates.discounts[term] for term in candidates.terms])
    picks = []
    for place, output in enumerate(outputs):
        basis = design if model.free[:, output].all() else design[model.free[:, output]]
        test = ScoreTest(sample, basis, scores[place], informations[place])
        screened = test.screen(candidates, gradients[place], squares[place]) * discounts
        statistics, order = screened.sort(descending=True, stable=True)
        passed = [*dict.fromkeys(candidates.terms[at] for at in order[statistics > SCREEN_SLACK * threshold].tolist())]
        # The very best are all alike, so a long list is thinned evenly.
        shortlist = {term: candidates.discounts[term] for term in passed[:: 1 + len(passed) // SHORTLIST]}
        picks += [(term, output) for term in test.select(shortlist, threshold)] if passed else []
    return picks
