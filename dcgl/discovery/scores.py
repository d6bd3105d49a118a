"""Scores of a node given its parents. A graph's score is the sum of its nodes', in nats, and higher is better."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Literal

import numpy as np
from scipy.special import gammaln

from dcgl.arrays import Floats, Indices
from dcgl.discovery.columns import Column
from dcgl.discovery.graphs import Marks, Parents, members
from dcgl.discovery.sample import Sample

Criterion = Literal["likelihood", "bic", "bayes"]
PRIOR_ROWS = 4.0


class Score(ABC):
    breadth: int | None = None
    """How many of the `additions` are worth trying, if they come best first."""

    def __init__(self, sample: Sample) -> None:
        self.sample = sample
        self._known: dict[tuple[int, Parents], float] = {}

    def local(self, node: int, parents: Parents) -> float:
        found = self._known.get((node, parents))
        if found is None:
            found = self._known[node, parents] = self._local(node, parents)
        return found

    def total(self, dag: Marks) -> float:
        return sum(self.local(node, members(dag[:, node])) for node in range(len(dag)))

    def additions(self, node: int, parents: Parents) -> Sequence[int]:
        """The nodes that might raise the score as a further parent."""
        return [other for other in range(self.sample.size) if other != node and other not in parents]

    def removals(self, node: int, parents: Parents) -> Sequence[int]:
        """The parents without which the score might be higher."""
        return sorted(parents)

    @abstractmethod
    def _local(self, node: int, parents: Parents) -> float: ...


class Counts(Score):
    """For discrete columns, from their tables of counts. The Bayesian score is BDeu."""

    def __init__(self, sample: Sample, criterion: Criterion, sparse: bool = False) -> None:
        super().__init__(sample)
        self.criterion, self._costs = criterion, sample.edge_costs * sparse

    def _local(self, node: int, parents: Parents) -> float:
        sample, total = self.sample, -float(self._costs[node, sorted(parents)].sum())
        cells, size = cells_of([sample.columns[each] for each in parents], len(sample.weight))
        for rows in map(sample.rows, sample.mechanisms(node)):
            counts = tabulated(sample.columns[node].codes[rows], cells[rows], sample.weight[rows])
            levels = sample.columns[node].levels
            if self.criterion == "bayes":
                total += bdeu(counts, size, levels)
            else:
                total += float((counts * log_shares(counts)).sum())
                total -= (self.criterion == "bic") * size * (levels - 1) * np.log(max(counts.sum(), 2)) / 2
        return total


def cells_of(columns: Sequence[Column], rows: int) -> tuple[Indices, float]:
    """A number for each row's combination of levels, and how many combinations there could be."""
    cells, size = np.zeros(rows, dtype=np.intp), 1.0
    for column in columns:
        cells, size = cells * column.levels + column.codes, size * column.levels
        if size > 4 * rows:
            cells = np.unique(cells, return_inverse=True)[1]
    return cells, size


def tabulated(codes: Indices, cells: Indices, weight: Floats) -> Floats:
    levels = codes.max() + 1
    return np.bincount(cells * levels + codes, weight, (cells.max() + 1) * levels).reshape(-1, levels).astype(float)


def log_shares(counts: Floats) -> Floats:
    return np.log(counts.clip(1e-300) / counts.sum(1, keepdims=True).clip(1e-300))


def bdeu(counts: Floats, size: float, levels: int) -> float:
    def evidence(seen: Floats, prior: float) -> float:
        return float((gammaln(seen[seen > 0] + prior) - gammaln(prior)).sum())

    return evidence(counts, PRIOR_ROWS / size / levels) - evidence(counts.sum(1), PRIOR_ROWS / size)
