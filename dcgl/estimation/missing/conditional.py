"""The imputation model of one node: a generalised linear model on a few terms that score tests choose.

It is cheap enough to be fitted again at every round of EM. The limits on the search are local heuristics.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from math import log

import torch
from torch import Tensor
from torch.nn.functional import pad

from dcgl.estimation.mestimator import Quadratic, maximise
from dcgl.estimation.missing.distributions import Distribution, NormalMixture
from dcgl.nn.chunks import chunks

RIDGE = 0.1
TOLERANCE = 0.02
"""In nats over all the rows."""
KNOTS = (-1.3, -0.5, 0.0, 0.5, 1.3)
"""Of the hinges, on a standardised feature: near the 10%, 30%, 50%, 70% and 90% points of a Normal."""
REACH = 4.0
"""A product of features reads each only up to this size, so that it cannot run away from the data."""
MAX_DEGREE = 4
PARTNERS = 8
"""So many of the strongest terms are tried in products, each with three times as many of the strongest features."""
PICKS = 4
"""The most terms that one round of forward selection adds to an output."""
SHAPE_TRIES = 4
"""A term of the shape must stand out as if so many times as many had been tried."""
MAX_ROUNDS = 6
MAX_COMPONENTS = 3
COMPONENT_GAIN = 8.0
"""The nats that one more component must gain."""
NORMAL_BELOW = 12.0
"""The Jarque-Bera statistic under which no mixture is tried."""

Hinge = tuple[str, int, float]
"""A node, a column of its features, and a knot past which that is read; or minus infinity, to read it as it is."""
Product = tuple[Hinge, ...]
Features = Mapping[str, Tensor]
NO_KNOT = -torch.inf


@dataclass(frozen=True)
class Observations:
    """The predictors' features [rows, columns], and the node's states and weights [rows]."""

    features: Features
    state: Tensor
    weight: Tensor

    def design(self, terms: Collection[Product]) -> Tensor:
        """[rows, terms]"""
        constant = self.weight.new_ones(len(self.state))
        return torch.stack([_product(term, self.features) if term else constant for term in terms]).T


@dataclass(frozen=True, eq=False)
class ImputationModel:
    """A node's distribution, whose raw outputs are linear in some products of hinge functions, as in MARS."""

    distribution: Distribution
    terms: tuple[Product, ...]
    """The first is the constant."""
    free: Tensor
    """Which of the coefficients, as [terms, outputs], are fitted. The others are 0."""
    coefficients: Tensor

    @classmethod
    def linear(cls, distribution: Distribution, hinges: list[Hinge], device: torch.device) -> "ImputationModel":
        """A term for each feature, with coefficients of 0."""
        free = torch.zeros(1 + len(hinges), distribution.outputs, dtype=torch.bool, device=device)
        free[0] = free[:, : distribution.main] = True
        return cls(distribution, ((), *((hinge,) for hinge in hinges)), free, torch.zeros_like(free).double())

    @cached_property
    def reading(self) -> dict[str, list[int]]:
        """The terms that read each node."""
        readers: dict[str, list[int]] = {}
        for index, term in enumerate(self.terms):
            for name in {hinge[0] for hinge in term}:
                readers.setdefault(name, []).append(index)
        return readers

    def raw(self, sample: Observations) -> Tensor:
        return sample.design(self.terms) @ self.coefficients

    def contribution(self, features: Features, indices: list[int]) -> Tensor:
        """What some terms add to the outputs. The features need only broadcast together."""
        columns = torch.broadcast_tensors(*(_product(self.terms[index], features) for index in indices))
        return torch.stack(columns, -1) @ self.coefficients[indices]

    def scores(self, sample: Observations) -> Tensor:
        """[rows, free coefficients], float32: the gradient of each row's log-likelihood."""
        design, (terms, outputs) = sample.design(self.terms), self.free.nonzero().T
        score = self.distribution.score(design @ self.coefficients, sample.state)
        return (design.T.float()[terms] * score.T.float()[outputs]).T

    def information(self, sample: Observations) -> Tensor:
        """In the free coefficients, without the ridge."""
        return self._expand(sample.design(self.terms), sample).information[0]

    def loglik(self, sample: Observations) -> float:
        """Weighted, and with the ridge's penalty."""
        loglk = self.distribution.loglk(self.raw(sample), sample.state)
        return float(sample.weight @ loglk - RIDGE / 2 * self.coefficients.square().sum())

    def at(self, free_coefficients: Tensor) -> "ImputationModel":
        return replace(self, coefficients=self.coefficients.masked_scatter(self.free, free_coefficients))

    def maximised(self, sample: Observations, steps: int, information: Tensor | None = None) -> "ImputationModel":
        """After at most so many steps of Fisher scoring. Any `information` that is given is used in each."""
        design = sample.design(self.terms)

        def objective(points: Tensor, _: Tensor) -> Tensor:
            return self.distribution.loglk(design @ self.at(points[0]).coefficients, sample.state)[None] @ sample.weight

        optimum = maximise(
            lambda points, _: self.at(points[0])._expand(design, sample, information),
            self.coefficients[self.free][None],
            max_steps=steps,
            tolerance=TOLERANCE,
            ridge=RIDGE,
            objective=objective,
        )
        return self.at(optimum.point[0])

    def with_more_terms(
        self, sample: Observations, hinges: list[Hinge], curved: Collection[Hinge] | None, outputs: range
    ) -> "ImputationModel":
        """With the terms that these outputs call for: hinges, and unless `curved` is None, bends and products."""
        best = self
        for _ in range(MAX_ROUNDS):
            candidates: list[Product] = [(hinge,) for hinge in hinges]
            candidates += [] if curved is None else best._candidates(hinges, curved)
            if not (picks := best._select(sample, candidates, outputs)):
                break
            terms = tuple(dict.fromkeys([*best.terms, *(term for term, _ in picks)]))
            free, coefficients = (pad(old, (0, 0, 0, len(terms) - len(old))) for old in (best.free, best.coefficients))
            for term, output in picks:
                free[terms.index(term), output] = True
            best = ImputationModel(best.distribution, terms, free, coefficients).maximised(sample, 8)
        return best

    def with_more_components(self, sample: Observations) -> "ImputationModel":
        """With as many components as the residuals call for."""
        best = self
        if (
            not isinstance(self.distribution, NormalMixture)
            or _jarque_bera(self.distribution, self.raw(sample), sample) < NORMAL_BELOW
        ):
            return self
        while isinstance(best.distribution, NormalMixture) and best.distribution.components < MAX_COMPONENTS:
            kept = best.distribution.shared
            distribution, shape = best.distribution.split(best.coefficients[0, kept:])
            free, coefficients = (pad(old[:, :kept], (0, len(shape))) for old in (best.free, best.coefficients))
            free[0], coefficients[0, kept:] = True, shape
            richer = ImputationModel(distribution, best.terms, free, coefficients).maximised(sample, 25)
            if richer.loglik(sample) < best.loglik(sample) + COMPONENT_GAIN:
                break
            best = richer
        return best

    def _expand(self, design: Tensor, sample: Observations, information: Tensor | None = None) -> Quadratic:
        raw = design @ self.coefficients
        score = self.distribution.score(raw, sample.state)
        loglik = sample.weight @ self.distribution.loglk(raw, sample.state)
        gradient = (design.T @ (sample.weight[:, None] * score))[self.free]
        if information is None:
            by_chunk = (
                self.distribution.information(raw[rows], score[rows], design[rows], sample.weight[rows], self.free)
                for rows in chunks(len(raw), len(gradient), least=2**12)
            )
            information = reduce(torch.add, by_chunk, gradient.new_zeros(len(gradient), len(gradient)))
        return Quadratic(loglik[None], gradient[None], information[None])

    def _candidates(self, hinges: list[Hinge], curved: Collection[Hinge]) -> list[Product]:
        """Hinges at each knot, and products of the strongest terms with the strongest features."""
        order = self.coefficients[1:].abs().amax(1).argsort(descending=True, stable=True).tolist()
        strong = [self.terms[1 + index] for index in order]
        partners = list(dict.fromkeys([*(term[0] for term in strong if term[0] in hinges), *hinges]))[: 3 * PARTNERS]
        bends = [((*hinge[:2], knot),) for hinge in hinges if hinge in curved for knot in KNOTS]
        bases = [*strong[:PARTNERS], *((hinge,) for hinge in partners[:PARTNERS])]
        products = [tuple(sorted((*term, hinge))) for term in bases if len(term) < MAX_DEGREE for hinge in partners]
        return list(dict.fromkeys([*bends, *products]))

    def _select(self, sample: Observations, candidates: list[Product], outputs: range) -> list[tuple[Product, int]]:
        """Forward selection by score tests. One must beat chance under the model's variance, and under the data's."""
        if not candidates:
            return []
        design, tried, picks = sample.design(self.terms), sample.design(candidates).float(), []
        raw, share = design @ self.coefficients, sample.weight.float()
        scores = self.distribution.score(raw, sample.state)
        informations = self.distribution.diagonal_information(raw, scores).clamp(min=0).float()
        for output in outputs:
            score, weight = scores[:, output].float(), share * informations[:, output]
            basis, sizes = design[:, self.free[:, output]], weight @ tried**2
            gram = basis.T @ (weight[:, None] * basis)
            gram.diagonal().mul_(1 + 1e-7).add_(1e-9)
            residual = tried.addmm(
                basis.float(), torch.linalg.solve(gram, (weight[:, None] * basis).T).float() @ tried, alpha=-1
            )
            for _ in range(PICKS):
                expected, seen = torch.stack([weight, share * score**2]) @ residual**2
                is_new = expected > 1e-4 * sizes
                statistics = is_new * ((share * score) @ residual) ** 2 / (expected.maximum(seen) + RIDGE)
                best = int(statistics.nan_to_num().argmax())
                tries = max(1, int(is_new.sum())) * len(outputs) * (SHAPE_TRIES if outputs.start else 1)
                if not statistics[best] > 2 + 2 * log(tries):
                    break
                picks.append((candidates[best], output))
                chosen = residual[:, best].clone()
                residual.addr_(chosen, (weight * chosen) @ residual / expected[best], alpha=-1)
        return picks


def _product(term: Product, features: Features) -> Tensor:
    columns = [features[name][..., column] for name, column, _ in term]
    if len(term) == 1:
        return columns[0] if term[0][2] == NO_KNOT else (columns[0] - term[0][2]).relu()
    parts = [(column.clamp(-REACH, REACH), hinge[2]) for column, hinge in zip(columns, term, strict=True)]
    return reduce(torch.mul, (column if knot == NO_KNOT else (column - knot).relu() for column, knot in parts))


def _jarque_bera(distribution: NormalMixture, raw: Tensor, sample: Observations) -> float:
    weight = sample.weight * sample.state.isfinite()
    residual = (sample.state.nan_to_num(posinf=0) - raw[:, 0]) / raw[:, distribution.main].exp()
    skew, kurtosis = (weight @ residual**power / weight.sum() for power in (3, 4))
    return float(weight.sum() * (skew**2 / 6 + (kurtosis - 3) ** 2 / 24))
