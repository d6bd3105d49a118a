"""The imputation model of one node: a generalised linear model on a few terms.

It is cheap enough to be fitted again at every round of EM. `forward_selection` chooses the terms.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from dcgl.estimation.mestimator import Quadratic, maximise
from dcgl.estimation.missing.distributions import Distribution, NormalMixture
from dcgl.nn.chunks import RowIndex, chunks
from dcgl.nn.encoding import Encoding

RIDGE = 0.1
"""A weak Normal prior on the coefficients of standardised features. It keeps them finite under separation."""
TOLERANCE = 0.005
"""The gain in log-likelihood, in nats a coefficient, at which Fisher scoring stops: a tenth of a standard error."""
REACH = 4.0
"""A product of features reads each only up to this size, so that it cannot run away from the data."""
MANY_SLOPES = 40
"""A mean with more is held while the shape is searched for. EM then fits both."""
MAX_COMPONENTS = 3
COMPONENT_GAIN = 8.0
"""The nats that one more component must gain."""
NORMAL_BELOW = 12.0
"""The Jarque-Bera statistic under which no mixture is tried. Censored residuals have none."""

NO_KNOT = -torch.inf


class Hinge(NamedTuple):
    """How far a column of a node's features is past a knot; or for a step, whether it is. With no knot, the column."""

    node: str
    column: int
    knot: float = NO_KNOT
    is_step: bool = False


Product = tuple[Hinge, ...]
"""A term of a model. The empty product is the constant."""
Features = Mapping[str, Tensor]
"""Each node's encoded values, as [columns, ...]."""


@dataclass(frozen=True)
class Observations:
    """The predictors' features [columns, rows], and the node's states and weights [rows]."""

    features: Features
    state: Tensor
    weight: Tensor

    def __getitem__(self, rows: RowIndex) -> "Observations":
        return Observations(LazyRows(self.features, rows), self.state[rows], self.weight[rows])

    def design(self, terms: Sequence[Product], as_factors: bool = False) -> Tensor:
        """The design matrix, as [terms, rows]. Terms that serve `as_factors` of products read only up to `REACH`."""
        columns = _columns(filter(None, terms), self.features, as_factors)
        constant = torch.ones_like(self.state, dtype=torch.float32)
        return torch.stack([next(columns) if term else constant for term in terms])


class LazyRows(dict[str, Tensor]):
    """Some rows, along the last axis, of each tensor. They are taken when it is first read."""

    def __init__(self, columns: Mapping[str, Tensor], rows: RowIndex) -> None:
        self.columns, self.rows = columns, rows

    def __missing__(self, name: str) -> Tensor:
        return self.setdefault(name, self.columns[name][..., self.rows])


def features_of(encoding: Encoding, values: Tensor) -> Tensor:
    """[columns, ...]: the encoded values, with 0 for any that is missing."""
    return encoding(values).movedim(-1, 0).float().nan_to_num_(0, 0, 0)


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
    def size(self) -> int:
        """How many coefficients are free."""
        return int(self.free.sum())

    @cached_property
    def reading(self) -> dict[str, list[int]]:
        """The terms that read each node."""
        readers: dict[str, list[int]] = {}
        for index, term in enumerate(self.terms):
            for name in {hinge.node for hinge in term}:
                readers.setdefault(name, []).append(index)
        return readers

    @cached_property
    def _moved_outputs(self) -> list[list[int]]:
        """For each term, the outputs in which it has a coefficient."""
        return [[output for output, is_free in enumerate(row) if is_free] for row in self.free.tolist()]

    @cached_property
    def _slopes(self) -> Tensor:
        """[outputs, terms], in single precision."""
        return self.coefficients.T.float().contiguous()

    def raw(self, sample: Observations) -> Tensor:
        """[outputs, rows]: the linear predictors."""
        return torch.cat([self._slopes @ design for _, design in self._designs(sample)], 1)

    def contribution(self, features: Features, indices: list[int]) -> dict[int, Tensor]:
        """What the terms with these indices add to each output in which they have a coefficient."""
        parts: dict[int, Tensor] = {}
        for index, column in zip(indices, _columns((self.terms[index] for index in indices), features), strict=True):
            for output in self._moved_outputs[index]:
                slope = self._slopes[output, index]
                parts[output] = torch.addcmul(parts[output], slope, column) if output in parts else slope * column
        return parts

    def scores(self, sample: Observations) -> Tensor:
        """[free coefficients, rows]: the gradient of each row's log-likelihood."""
        design, (terms, outputs) = sample.design(self.terms), self.free.nonzero().T
        score = self.distribution.score(self._slopes @ design, sample.state)
        return design.index_select(0, terms).mul_(score.index_select(0, outputs))

    def information(self, sample: Observations) -> Tensor:
        """The information in the free coefficients, without the ridge."""
        return self._information(self._designs(sample))

    def loglik(self, sample: Observations) -> float:
        """The weighted log-likelihood, less the ridge's penalty."""
        return float(self._loglik(self.raw(sample), sample) - RIDGE / 2 * self.coefficients.square().sum())

    def at(self, free_coefficients: Tensor) -> "ImputationModel":
        """The same model with other values of its free coefficients."""
        return replace(self, coefficients=self.coefficients.masked_scatter(self.free, free_coefficients))

    def maximised(self, sample: Observations, steps: int, information: Tensor | None = None) -> "ImputationModel":
        """After at most so many steps of Fisher scoring. Any `information` that is given is used in each."""
        parts = list(self._designs(sample))

        def objective(points: Tensor, _: Tensor) -> Tensor:
            slopes = self.at(points[0])._slopes
            return reduce(torch.add, (self._loglik(slopes @ design, part) for part, design in parts))[None]

        optimum = maximise(
            lambda points, _: self.at(points[0])._expand(parts, information),
            self.coefficients[self.free][None],
            max_steps=steps,
            tolerance=TOLERANCE * self.size,
            ridge=RIDGE,
            objective=objective,
        )
        return self.at(optimum.point[0])

    def maximised_from(self, first_output: int, sample: Observations, steps: int) -> "ImputationModel":
        """With the slopes of the earlier outputs held, if they are so many that they would take most of the time."""
        if self.free[1:, :first_output].sum() <= MANY_SLOPES:
            return self.maximised(sample, steps)
        free = self.free.clone()
        free[1:, :first_output] = False
        return replace(replace(self, free=free).maximised(sample, steps), free=self.free)

    def with_more_components(self, sample: Observations) -> "ImputationModel":
        """The model with as many Normal components as its residuals call for."""
        best = self
        if not isinstance(self.distribution, NormalMixture) or (
            not self.distribution.is_censored
            and _jarque_bera(self.distribution, self.raw(sample), sample) < NORMAL_BELOW
        ):
            return self
        while isinstance(best.distribution, NormalMixture) and best.distribution.components < MAX_COMPONENTS:
            kept = best.distribution.shared
            distribution, shape = best.distribution.split(best.coefficients[0, kept:])
            free, coefficients = (pad(old[:, :kept], (0, len(shape))) for old in (best.free, best.coefficients))
            free[0], coefficients[0, kept:] = True, shape
            richer = ImputationModel(distribution, best.terms, free, coefficients)
            richer = richer.maximised_from(distribution.main, sample, 25).maximised(sample, 2)
            if richer.loglik(sample) < best.loglik(sample) + COMPONENT_GAIN:
                break
            best = richer
        return best

    def _loglik(self, raw: Tensor, sample: Observations) -> Tensor:
        return sample.weight @ self.distribution.loglk(raw, sample.state).double()

    def _designs(self, sample: Observations) -> Iterator[tuple[Observations, Tensor]]:
        """The rows in parts, each with its design matrix, since a long one would take new memory each time."""
        slices = chunks(len(sample.state), len(self.terms), least=2**15)
        parts = (sample[rows] for rows in slices) if len(slices) > 1 else [sample]
        return ((part, part.design(self.terms)) for part in parts)

    def _expand(self, parts: list[tuple[Observations, Tensor]], information: Tensor | None) -> Quadratic:
        loglik, gradient = self.coefficients.new_zeros(1), torch.zeros_like(self.coefficients)
        for part, design in parts:
            raw = self._slopes @ design
            loglik += self._loglik(raw, part)
            gradient += (self.distribution.score(raw, part.state) * part.weight.float() @ design.T).T
        information = self._information(parts) if information is None else information
        return Quadratic(loglik, gradient[self.free][None], information[None])

    def _information(self, parts: Iterable[tuple[Observations, Tensor]]) -> Tensor:
        total = self.coefficients.new_zeros(self.size, self.size)
        for part, design in parts:
            for rows in chunks(len(part.state), self.size, least=2**12):
                raw, state, weight = self._slopes @ design[:, rows], part.state[rows], part.weight[rows]
                total += self.distribution.information(raw, state, design[:, rows], weight, self.free)
        return total


def regularised(information: Tensor, ridge: float = RIDGE) -> Tensor:
    """With a ridge on its diagonal, and a jitter in proportion to that diagonal, so that collinear terms do no harm."""
    return information + (1e-10 * information.diagonal() + ridge).diag()


def hinge_or_step_(excess: Tensor, is_step: bool) -> Tensor:
    """In place: a hinge function or a step, from how far the feature is past its knot."""
    return excess.relu_().sign_() if is_step else excess.relu_()


def _columns(terms: Iterable[Product], features: Features, as_factors: bool = False) -> Iterator[Tensor]:
    """The values of these terms, of which none is the constant."""
    factors: dict[tuple[Hinge, bool], Tensor] = {}

    def factor(hinge: Hinge, is_in_product: bool) -> Tensor:
        if (hinge, is_in_product) not in factors:
            column = features[hinge.node][hinge.column]
            column = column.clamp(-REACH, REACH) if is_in_product else column
            if hinge.knot != NO_KNOT:
                column = hinge_or_step_(column - hinge.knot, hinge.is_step)
            factors[hinge, is_in_product] = column
        return factors[hinge, is_in_product]

    return (reduce(torch.mul, (factor(hinge, as_factors or len(term) > 1) for hinge in term)) for term in terms)


def _jarque_bera(distribution: NormalMixture, raw: Tensor, sample: Observations) -> float:
    weight = sample.weight * sample.state.isfinite()
    residual = ((sample.state.nan_to_num(posinf=0) - raw[0]) / raw[distribution.main].exp()).double()
    skew, kurtosis = (weight @ residual**power / weight.sum() for power in (3, 4))
    return float(weight.sum() * (skew**2 / 6 + (kurtosis - 3) ** 2 / 24))
