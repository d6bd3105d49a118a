"""The imputation model of one node: a generalised linear model on a few terms.

It is cheap enough to be fitted again at every round of EM. `forward_selection` chooses the terms.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, reduce

import torch
from torch import Tensor
from torch.nn.functional import pad

from dcgl.estimation.mestimator import Quadratic, maximise
from dcgl.estimation.missing.distributions import Distribution, NormalMixture
from dcgl.nn.chunks import chunks

RIDGE = 0.1
"""A weak Normal prior on the coefficients of standardised features. It keeps them finite under separation."""
TOLERANCE = 0.02
"""The gain in log-likelihood, in nats over all the rows, below which Fisher scoring stops."""
REACH = 4.0
"""A product of features reads each only up to this size, so that it cannot run away from the data."""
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

    def design(self, terms: Sequence[Product], dtype: torch.dtype = torch.float64) -> Tensor:
        """The design matrix, as [rows, terms]."""
        constant = self.weight.new_ones(len(self.state), dtype=dtype)
        columns = _columns(filter(None, terms), self.features, dtype)
        return torch.stack([next(columns) if term else constant for term in terms]).T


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
        columns = torch.broadcast_tensors(*_columns((self.terms[index] for index in indices), features, torch.float64))
        return torch.stack(columns, -1) @ self.coefficients[indices]

    def scores(self, sample: Observations) -> Tensor:
        """[rows, free coefficients], float32: the gradient of each row's log-likelihood."""
        design, (terms, outputs) = sample.design(self.terms), self.free.nonzero().T
        score = self.distribution.score(design @ self.coefficients, sample.state)
        return (design.T.float()[terms] * score.T.float()[outputs]).T

    def information(self, sample: Observations) -> Tensor:
        """The information in the free coefficients, without the ridge."""
        return self._expand(sample.design(self.terms), sample).information[0]

    def loglik(self, sample: Observations) -> float:
        """The weighted log-likelihood, less the ridge's penalty."""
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

    def with_more_components(self, sample: Observations) -> "ImputationModel":
        """The model with as many Normal components as its residuals call for."""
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


def _columns(terms: Iterable[Product], features: Features, dtype: torch.dtype) -> Iterator[Tensor]:
    """The values of these terms, of which none is the constant."""

    @cache
    def factor(hinge: Hinge, is_in_product: bool) -> Tensor:
        name, index, knot = hinge
        column = features[name][..., index].to(dtype)
        column = column.clamp(-REACH, REACH) if is_in_product else column
        return column if knot == NO_KNOT else (column - knot).relu_()

    return (reduce(torch.mul, (factor(hinge, len(term) > 1) for hinge in term)) for term in terms)


def _jarque_bera(distribution: NormalMixture, raw: Tensor, sample: Observations) -> float:
    weight = sample.weight * sample.state.isfinite()
    residual = (sample.state.nan_to_num(posinf=0) - raw[:, 0]) / raw[:, distribution.main].exp()
    skew, kurtosis = (weight @ residual**power / weight.sum() for power in (3, 4))
    return float(weight.sum() * (skew**2 / 6 + (kurtosis - 3) ** 2 / 24))
