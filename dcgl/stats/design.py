"""How rows were sampled, and the score test that allows for it."""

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
        """How many independent things were sampled."""
        return float(self.counts.sum() if self.starts is None else len(self.starts))

    def totals(self, terms: Floats) -> Floats:
        """What each independent unit adds to the means of [rows, terms]. Their Gram matrix is the means' covariance."""
        if self.starts is None:
            return terms * (self.share / np.sqrt(self.counts))[:, None]
        return np.add.reduceat(terms * self.share[:, None], self.starts)

    def test(self, a: Floats, b: Floats, inflation: float = 1.0) -> float:
        """The p-value for the products of two sets of features having mean 0. `inflation` multiplies their variance.

        Either estimate of the scores' covariance can be too small where cells are sparse: the observed one if a cell is
        emptier than it should be, and the expected one if it is fuller. The smaller statistic is safe from both.
        """
        from scipy.special import chdtrc

        a, b = self.standardised(a), self.standardised(b)
        if not (a.size and b.size):
            return 1.0
        score = ((a.T * self.counts * self.survey) @ b).ravel()
        statistics = [np.sum((score @ whitener(each)) ** 2) for each in (self._observed(a, b), self._expected(a, b))]
        return float(chdtrc(len(score), min(statistics) / inflation))

    def standardised(self, features: Floats) -> Floats:
        """Uncorrelated features of mean 0 and variance 1 that span the same."""
        shifted = features - features[0]
        centred = shifted - self.share @ shifted
        return centred @ whitener((centred.T * self.share) @ centred)

    def _observed(self, a: Floats, b: Floats) -> Floats:
        """The scores' covariance, from the spread of what each independent unit adds to them."""
        starts = np.arange(len(a)) if self.starts is None else self.starts
        weights = self.survey * (np.sqrt(self.counts) if self.starts is None else self.counts)
        edges = [*starts[np.unique(starts // BLOCK_ROWS, return_index=True)[1]], len(a)]
        covariance = np.zeros((a.shape[1] * b.shape[1],) * 2)
        for low, high in pairwise(edges):
            terms = np.einsum("ij,ik->ijk", a[low:high] * weights[low:high, None], b[low:high]).reshape(high - low, -1)
            if self.starts is not None:
                terms = np.add.reduceat(terms, starts[(low <= starts) & (starts < high)] - low)
            covariance += terms.T @ terms
        return covariance

    def _expected(self, a: Floats, b: Floats) -> Floats:
        """The scores' covariance if the columns are independent, and any two rows of a cluster are equally alike."""
        weights, squares = self.counts * self.survey, self.counts * self.survey**2
        alone = squares.sum() * np.eye(a.shape[1] * b.shape[1])
        if self.starts is None or (len(self.starts) == len(a) and (self.counts == 1).all()):
            return alone

        def over_pairs(features: Floats, starts: Indices = self.starts) -> Floats:
            sums = np.add.reduceat(features * weights[:, None], starts)
            return sums.T @ sums - (features.T * squares) @ features

        return alone + np.kron(over_pairs(a), over_pairs(b)) / over_pairs(np.ones((len(a), 1)))


def whitener(covariance: Floats, floor: float = 0.0) -> Floats:
    """W such that Wᵀ covariance W is the identity, without the directions that do not vary."""
    variances, directions = np.linalg.eigh(covariance)
    kept = variances > max(1e-12 * variances.max(initial=0.0), floor)
    return directions[:, kept] / np.sqrt(variances[kept])
