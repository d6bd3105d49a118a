"""Decomposable scores: a graph's is the sum of each node's given its parents, in nats, and higher is better."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from math import prod
from typing import Literal

import numpy as np
from scipy.special import gammaln

from dcgl.arrays import Floats, Indices
from dcgl.discovery.data import SearchData
from dcgl.discovery.graphs import Adjacency, Parents, members
from dcgl.stats.cells import cells_of

Criterion = Literal["likelihood", "bic", "bayes"]
EQUIVALENT_SAMPLE_SIZE = 4.0
"""The weight of BDeu's Dirichlet prior, in rows."""


class Score(ABC):
    """A decomposable score. A subclass gives `_local`, and may narrow the additions and removals to try."""

    breadth: int | None = None
    """How many of the `additions` are worth trying, if they come best first."""

    def __init__(self, sample: SearchData, candidates: Adjacency | None = None) -> None:
        self.sample = sample
        self.candidates = ~np.eye(sample.size, dtype=bool) if candidates is None else candidates
        """The pairs that may be joined: by default, all."""
        self._cache: dict[tuple[int, Parents], float] = {}

    def local(self, node: int, parents: Parents) -> float:
        """The node's score given these parents. It is computed once."""
        score = self._cache.get((node, parents))
        if score is None:
            score = self._cache[node, parents] = self._local(node, parents)
        return score

    def total(self, dag: Adjacency) -> float:
        return sum(self.local(node, members(dag[:, node])) for node in range(len(dag)))

    def additions(self, node: int, parents: Parents) -> Sequence[int]:
        """The nodes that might raise the score as a further parent."""
        return sorted(members(self.candidates[node]) - parents)

    def removals(self, node: int, parents: Parents) -> Sequence[int]:
        """The parents without which the score might be higher."""
        return sorted(parents)

    @abstractmethod
    def _local(self, node: int, parents: Parents) -> float: ...


class DiscreteScore(Score):
    """For discrete columns, from their contingency tables: the multinomial likelihood, BIC (Schwarz 1978) or BDeu."""

    def __init__(self, sample: SearchData, criterion: Criterion, sparse: bool = False) -> None:
        super().__init__(sample)
        self.criterion, self._costs = criterion, sample.edge_costs * sparse

    def _local(self, node: int, parents: Parents) -> float:
        sample = self.sample
        total = -float(self._costs[node, sorted(parents)].sum())
        cells = cells_of((sample.columns[parent].codes for parent in parents), len(sample.weight))
        size = prod(float(sample.columns[parent].levels) for parent in parents)
        for rows in map(sample.rows, sample.mechanisms(node)):
            counts = tabulated(sample.columns[node].codes[rows], cells[rows], sample.weight[rows])
            levels = sample.columns[node].levels
            if self.criterion == "bayes":
                total += bdeu(counts, size, levels)
            else:
                total += float((counts * log_shares(counts)).sum())
                total -= (self.criterion == "bic") * size * (levels - 1) * bic_penalty(counts.sum())
        return total


def bic_penalty(rows: float) -> float:
    """In nats, what BIC charges for a parameter. It is at least 1, as AIC's is."""
    return float(np.log(max(rows, 8))) / 2


def tabulated(codes: Indices, cells: Indices, weight: Floats) -> Floats:
    """[cells, levels]: the weighted contingency table."""
    levels = codes.max() + 1
    return np.bincount(cells * levels + codes, weight, (cells.max() + 1) * levels).reshape(-1, levels).astype(float)


def log_shares(counts: Floats) -> Floats:
    """[cells, levels]: the log of each level's relative frequency within its cell."""
    return np.log(counts.clip(1e-300) / counts.sum(1, keepdims=True).clip(1e-300))


def bdeu(counts: Floats, size: float, levels: int) -> float:
    """The BDeu marginal likelihood (Heckerman et al. 1995) of a table that could have `size` cells."""

    def evidence(seen: Floats, prior: float) -> float:
        return float((gammaln(seen[seen > 0] + prior) - gammaln(prior)).sum())

    prior = EQUIVALENT_SAMPLE_SIZE / size
    return evidence(counts, prior / levels) - evidence(counts.sum(1), prior)
