"""The sampling design of a table's rows, and a score test with a sandwich variance that allows for it."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from dcgl.arrays import Floats, Indices
from dcgl.data.table import Table

BLOCK_ROWS = 20_000


def design_of(table: Table, rows: Indices) -> tuple[Indices, "Design"]:
    """The rows with those of a cluster side by side, and their design."""
    if table.clusters is None:
        return rows, Design(table.counts[rows], table.survey[rows], None)
    rows = rows[np.argsort(table.clusters[rows], kind="stable")]
    return rows, Design(table.counts[rows], table.survey[rows], np.unique(table.clusters[rows], return_index=True)[1])


@dataclass(frozen=True, eq=False)
class Design:
    """Each row's frequency weight and sampling weight, and the clusters."""

    counts: Floats
    survey: Floats
    starts: Indices | None
    """The first row of each cluster. Without clusters, each repetition of a row stands alone."""

    @cached_property
    def share(self) -> Floats:
        """Each row's share of the population."""
        return self.counts * self.survey / (self.counts @ self.survey)

    @cached_property
    def units(self) -> float:
        """How many independent units were sampled: rows, or clusters."""
        return float(self.counts.sum() if self.starts is None else len(self.starts))

    def totals(self, terms: Floats) -> Floats:
        """What each independent unit adds to the means of [rows, terms]. Their Gram matrix is the means' covariance."""
        if self.starts is None:
            return terms * (self.share / np.sqrt(self.counts))[:, None]
        return np.add.reduceat(terms * self.share[:, None], self.starts)

    def test(self, a: Floats, b: Floats, inflation: float = 1.0) -> float:
        """The p-value of the score test that features `a` and `b` are uncorrelated. `inflation` scales the variance.

        Where cells are sparse either covariance can be too small: the empirical one if a cell is emptier than it should
        be, and the model-based one if it is fuller. Taking the smaller statistic is a local heuristic against both.
        """
        from scipy.special import chdtrc

        a, b = self.standardised(a), self.standardised(b)
        if not (a.size and b.size):
            return 1.0
        score = ((a.T * self.counts * self.survey) @ b).ravel()
        covariances = self._empirical_covariance(a, b), self._null_covariance(a, b)
        statistics = [np.sum((score @ whitener(covariance)) ** 2) for covariance in covariances]
        return float(chdtrc(len(score), min(statistics) / inflation))

    def standardised(self, features: Floats) -> Floats:
        """Uncorrelated features of mean 0 and variance 1 that span the same."""
        shifted = features - features[0]
        return self.whitened(shifted - self.share @ shifted)

    def whitened(self, centred: Floats, floor: float = 0.0) -> Floats:
        """Uncorrelated features of variance 1 from centred ones, without the directions of variance under `floor`."""
        return centred @ whitener((centred.T * self.share) @ centred, floor)

    def _empirical_covariance(self, a: Floats, b: Floats) -> Floats:
        """The scores' empirical (cluster-robust) covariance, summed in blocks of rows to bound the memory."""
        starts = np.arange(len(a)) if self.starts is None else self.starts
        weights = self.survey * (np.sqrt(self.counts) if self.starts is None else self.counts)
        edges = [*starts[np.unique(starts // BLOCK_ROWS, return_index=True)[1]], len(a)]
        covariance = np.zeros((a.shape[1] * b.shape[1],) * 2)
        for low, high in pairwise(edges):
            terms = products(a[low:high] * weights[low:high, None], b[low:high])
            if self.starts is not None:
                terms = np.add.reduceat(terms, starts[(low <= starts) & (starts < high)] - low)
            covariance += terms.T @ terms
        return covariance

    def _null_covariance(self, a: Floats, b: Floats) -> Floats:
        """The scores' covariance if the columns are independent, and the rows of a cluster are exchangeable."""
        weights, squares = self.counts * self.survey, self.counts * self.survey**2
        diagonal = squares.sum() * np.eye(a.shape[1] * b.shape[1])
        if self.starts is None or (len(self.starts) == len(a) and (self.counts == 1).all()):
            return diagonal

        def over_pairs(features: Floats, starts: Indices = self.starts) -> Floats:
            sums = np.add.reduceat(features * weights[:, None], starts)
            return sums.T @ sums - (features.T * squares) @ features

        return diagonal + np.kron(over_pairs(a), over_pairs(b)) / over_pairs(np.ones((len(a), 1)))


def products(a: Floats, b: Floats) -> Floats:
    """Each feature of `a` times each of `b`, row by row."""
    return np.einsum("ij,ik->ijk", a, b).reshape(len(a), -1)


def whitener(covariance: Floats, floor: float = 0.0) -> Floats:
    """W such that Wᵀ covariance W is the identity, without the directions that do not vary."""
    variances, directions = np.linalg.eigh(covariance)
    kept = variances > max(1e-12 * variances.max(initial=0.0), floor)
    return directions[:, kept] / np.sqrt(variances[kept])
