"""Forward selection of an imputation model's terms by score tests. The limits on the search are local heuristics."""

from dataclasses import dataclass
from functools import cached_property, partial
from math import isqrt, log

import torch
from torch import Tensor
from torch.nn.functional import pad

from dcgl.estimation.missing.conditional import RIDGE, Hinge, ImputationModel, Observations, Product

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
MAX_CELLS = 2**22
"""How many rows times candidates are held at once. More candidates than that are screened first."""
COLLINEAR = 1e-4
"""The share of a candidate's sum of squares that the present terms must leave."""


def with_more_terms(
    model: ImputationModel, sample: Observations, linear: list[Hinge], hinges: list[Hinge] | None, outputs: range
) -> ImputationModel:
    """The model with the terms that these outputs call for; the same object if they call for none.

    The candidates are the `linear` terms and, unless `hinges` is None, those hinge functions and products.
    """
    for _ in range(MAX_ROUNDS):
        candidates: list[Product] = [(hinge,) for hinge in (*linear, *(hinges or ()))]
        candidates += [] if hinges is None else _products(model, linear)
        if not (picks := _picks(model, sample, candidates, outputs) if candidates and outputs else []):
            break
        terms = tuple(dict.fromkeys([*model.terms, *(term for term, _ in picks)]))
        free, coefficients = (pad(old, (0, 0, 0, len(terms) - len(old))) for old in (model.free, model.coefficients))
        for term, output in picks:
            free[terms.index(term), output] = True
        model = ImputationModel(model.distribution, terms, free, coefficients).maximised(sample, 8)
    return model


def hinges_at_quantiles(node: str, features: Tensor) -> list[Hinge]:
    """Hinges at evenly spaced quantiles of each column of a node's `features` [rows, columns].

    Give only the rows that have the node. A knot beyond those would be fitted to the model's own imputations.
    """
    count = max(MIN_KNOTS, isqrt(len(features)) // 10)
    places = [(2 * knot + 1) * len(features) // (2 * count) for knot in range(count)]
    quantiles = features.T.sort().values[:, places].tolist() if len(features) else []
    return [(node, column, knot) for column, knots in enumerate(quantiles) for knot in dict.fromkeys(knots)]


def _products(model: ImputationModel, linear: list[Hinge]) -> list[Product]:
    """The products of the model's strongest terms with the strongest of the `linear` ones."""
    order = model.coefficients[1:].abs().amax(1).argsort(descending=True, stable=True).tolist()
    strong = [model.terms[1 + index] for index in order]
    partners = list(dict.fromkeys([*(term[0] for term in strong if term[0] in linear), *linear]))[: 3 * PARTNERS]
    bases = [*strong[:PARTNERS], *((hinge,) for hinge in partners[:PARTNERS])]
    products = (tuple(sorted((*term, hinge))) for term in bases if len(term) < MAX_DEGREE for hinge in partners)
    return list(dict.fromkeys(products))


def _picks(
    model: ImputationModel, sample: Observations, candidates: list[Product], outputs: range
) -> list[tuple[Product, int]]:
    """One round's new terms, each with its output."""
    design, share = sample.design(model.terms), sample.weight.float()
    raw = design @ model.coefficients
    scores = model.distribution.score(raw, sample.state)
    informations = model.distribution.diagonal_information(raw, scores).clamp(min=0).float()
    tests = {
        output: _ScoreTest(design[:, model.free[:, output]], scores[:, output].float(), informations[:, output], share)
        for output in outputs
    }
    # The risk inflation criterion (Foster and George 1994), on top of Akaike's 2.
    threshold = 2 + 2 * log(len(candidates) * len(outputs) * (SHAPE_TRIES if outputs.start else 1))
    held = max(4 * PICKS, MAX_CELLS // max(1, len(share)))
    tried = partial(sample.design, dtype=torch.float32)
    if len(candidates) > held:
        blocks = (tried(candidates[first : first + held]) for first in range(0, len(candidates), held))
        screens = (torch.stack([test.screen(block) for test in tests.values()]).amax(0) for block in blocks)
        statistics, best = torch.cat(list(screens)).topk(held)
        candidates = [candidates[place] for place in best[statistics > threshold].tolist()]
    if not candidates:
        return []
    columns = tried(candidates)
    return [(candidates[place], output) for output, test in tests.items() for place in test.select(columns, threshold)]


@dataclass(frozen=True)
class _ScoreTest:
    """Whether one output needs more than the columns of `basis`. The other fields have an entry for each row."""

    basis: Tensor
    score: Tensor
    information: Tensor
    share: Tensor
    """The row's weight."""

    def screen(self, tried: Tensor) -> Tensor:
        """The chi-square statistic of each column of `tried` on its own, under the model's variance."""
        sizes, explained = self._weight @ tried**2, (self._projection @ tried).double()
        left = sizes - (explained * (self._gram @ explained)).sum(0)
        gradient = (self.share * self.score) @ tried - (self.share * self.score).double() @ self.basis @ explained
        return ((left > COLLINEAR * sizes) * gradient**2 / (left + RIDGE)).nan_to_num()

    def select(self, tried: Tensor, threshold: float) -> list[int]:
        """The columns that pass the threshold, each given those before it, under both the model's variance and the
        data's."""
        weight, picks = self._weight, []
        sizes, residual = weight @ tried**2, tried.addmm(self.basis.float(), self._projection @ tried, alpha=-1)
        for _ in range(PICKS):
            expected, seen = torch.stack([weight, self.share * self.score**2]) @ residual**2
            is_new = expected > COLLINEAR * sizes
            statistics = is_new * ((self.share * self.score) @ residual) ** 2 / (expected.maximum(seen) + RIDGE)
            best = int(statistics.nan_to_num().argmax())
            if not statistics[best] > threshold:
                break
            picks.append(best)
            chosen = residual[:, best].clone()
            residual.addr_(chosen, (weight * chosen) @ residual / expected[best], alpha=-1)
        return picks

    @cached_property
    def _weight(self) -> Tensor:
        return self.share * self.information

    @cached_property
    def _gram(self) -> Tensor:
        gram = self.basis.T @ (self._weight[:, None] * self.basis)
        gram.diagonal().mul_(1 + 1e-7).add_(1e-9)
        return gram

    @cached_property
    def _projection(self) -> Tensor:
        """[basis, rows]: what gives a column's coefficients in weighted least squares on the basis."""
        return (torch.linalg.inv(self._gram) @ (self._weight[:, None] * self.basis).T).float()
