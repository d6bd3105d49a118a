"""The basis functions of a sieve: main effects, Legendre polynomials and products of a mechanism's predictors."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations, product
from math import prod

import torch
from torch import Tensor

from dcgl.estimation.weighted import commonest

# These sizes are local heuristics, set by judgement and checked by benchmarks/feedback.py.
MAX_INDICATORS = 64
"""How many levels or periods get an indicator."""
FEW_LEVELS = 5
"""A number with at most so many values gets an indicator for each."""
LOW_DEGREE, DEGREE = 3, 6
"""The degrees of a number's polynomials. Those above the lower degree come after the products."""
_KNOTS = 33


@dataclass(frozen=True)
class BasisColumn:
    """A predictor as it is in the rows of a mechanism."""

    levels: Tensor
    """The levels that get an indicator, after the commonest, which is the reference."""
    knots: Tensor
    """Evenly spaced quantiles of a number; empty for a name or a node of two values."""
    centre: float
    scale: float
    low: float
    high: float
    is_parent: bool
    """A predictor that is no parent is a part of a confounded node's history, and gets only a main effect."""

    @classmethod
    def of(cls, values: Tensor, is_name: bool, is_time: bool, is_parent: bool) -> "BasisColumn":
        levels = commonest(values)
        is_number = len(levels) > 2 and not is_name
        has_levels = not is_number or len(levels) <= (MAX_INDICATORS if is_time else FEW_LEVELS)
        levels = levels[: MAX_INDICATORS * has_levels]
        ordered = values.sort().values
        knots = ordered[torch.linspace(0, len(values) - 1, _KNOTS * is_number, device=values.device).long()]
        low, high = float(ordered[0]), float(ordered[-1])
        return cls(levels, knots, float(values.mean()), float(values.std()), low, high, is_parent)

    @property
    def is_number(self) -> bool:
        return len(self.knots) > 0

    @property
    def indicators(self) -> int:
        return max(0, len(self.levels) - 1)

    def terms(self, values: Tensor) -> list[Tensor]:
        """Its indicators; then for a number, itself, itself within bounds, and Legendre polynomials of its rank."""
        terms = [*((values == self.levels[1:, None]).float() - 0.5 * (len(self.levels) == 2))]
        if not self.is_number:
            return terms
        standard = ((values - self.centre) / self.scale).float()
        if not self.is_parent:
            return [*terms, standard]
        ends = (torch.searchsorted(self.knots, values.contiguous(), right=right) for right in (False, True))
        rank = (sum(ends, torch.zeros_like(standard)) / _KNOTS) - 1
        legendre = [torch.ones_like(rank), rank]
        for degree in range(2, DEGREE + 1):
            legendre.append(((2 * degree - 1) * rank * legendre[-1] - (degree - 1) * legendre[-2]) / degree)
        return [*terms, standard, standard.clamp(-3, 3), *legendre[1:]]


@dataclass(frozen=True)
class ParentBasis:
    """Functions of a mechanism's predictors: 1, the main effects, and as many curves and products as the rows allow."""

    columns: list[BasisColumn]
    factors: Tensor
    """[3, features]: the terms whose product each feature is, numbered over all the columns from 1. 0 is no factor."""
    kinds: Tensor
    """[features]: 0 for the constant and the main effects, which come first; and a number for each other kind."""

    @classmethod
    def of(cls, columns: list[BasisColumn], time: int | None, size: int, device: torch.device) -> "ParentBasis":
        """`time` is the place of the column that tells the period, whose every value has effects of its own.

        `size` is how many features there may be beyond the main effects."""
        main: list[int] = []
        curves: list[int] = []
        high_degree: list[int] = []
        periods: list[int] = []
        bounded: list[list[int]] = []
        start = 1
        for place, column in enumerate(columns):
            indicators, number = [*range(start, start + column.indicators)], start + column.indicators
            start = number + (2 + DEGREE if column.is_parent else 1) * column.is_number
            main += [number] if column.is_number else indicators
            if not column.is_parent:
                bounded.append([])
                continue
            bounded.append([number + 1] if column.is_number else indicators[: 2 * FEW_LEVELS])
            polynomials = [] if indicators else [*range(number + 2, start)]
            curves += (indicators or polynomials[:LOW_DEGREE]) if column.is_number else []
            high_degree += polynomials[LOW_DEGREE:]
            periods += indicators if place == time and column.is_number else []

        def products(count: int, groups: list[list[int]]) -> list[tuple[int, ...]]:
            return [terms for chosen in combinations(groups, count) for terms in product(*chosen)]

        # What has few values comes first, as treatments mostly do.
        order = sorted(range(len(columns)), key=lambda place: columns[place].is_number)
        others = [term for place in order if place != time for term in bounded[place]]
        categorical = [bounded[place] for place in order if not columns[place].is_number]
        pairs, categorical_terms = (
            products(2, [bounded[place] for place in order]),
            {term for terms in categorical for term in terms},
        )
        triples = products(3, categorical) if prod(1 + len(terms) for terms in categorical) <= MAX_INDICATORS else []
        kinds = [
            [(), *products(1, [main])],
            products(1, [curves]),
            [*(pair for pair in pairs if pair[0] in categorical_terms), *triples],
            [pair for pair in pairs if pair[0] not in categorical_terms],
            products(1, [high_degree]),
            products(2, [others, periods]),
        ]
        features = [(kind, *terms, 0, 0, 0)[:4] for kind, members in enumerate(kinds) for terms in members]
        table = torch.tensor(features[: len(kinds[0]) + size], device=device).T
        return cls(columns, table[1:], table[0])

    @property
    def main(self) -> int:
        return int((self.kinds == 0).sum())

    def __len__(self) -> int:
        return self.factors.shape[1]

    def __call__(self, predictors: Sequence[Tensor], size: int) -> Tensor:
        """From [size] values of each predictor to [features, size], in single precision."""
        terms = [term for column, values in zip(self.columns, predictors, strict=True) for term in column.terms(values)]
        stacked = torch.stack([torch.ones(size, device=self.factors.device, dtype=torch.float32), *terms])
        features = stacked[self.factors[0]].mul_(stacked[self.factors[1]])
        if (triples := self.factors[2] > 0).any():
            features[triples] *= stacked[self.factors[2, triples]]
        return features
