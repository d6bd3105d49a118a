"""A test of whether two columns are independent.

Each column is turned into features, and a score test asks whether any feature of one is correlated with any of the
other. Three sets of features share the level: one for a trend, one for a smooth curve, and one for any pattern.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from dcgl.data.cells import Floats, Indices
from dcgl.data.table import Table
from dcgl.model.domains import Domain

SHARES = (0.5, 0.25, 0.25)
DEGREE = 4
GROUPS = 12
BLOCK_ROWS = 20_000


def p_value(table: Table, domains: Mapping[str, Domain], a: str, b: str) -> float:
    """The p-value of "a and b are independent", from the rows that have both."""
    rows = np.flatnonzero(~np.isnan(table.values[a]) & ~np.isnan(table.values[b]))
    if not len(rows):
        return 1.0
    if table.clusters is None:
        design = _Design(table.counts[rows], table.survey[rows], None)
    else:
        rows = rows[np.argsort(table.clusters[rows], kind="stable")]
        design = _Design(table.counts[rows], table.survey[rows], np.unique(table.clusters[rows], return_index=True)[1])
    left, right = (_features(table.values[name][rows], design.counts, domains[name].nominal) for name in (a, b))
    return min(1.0, *(design.test(*pair) / share for share, *pair in zip(SHARES, left, right, strict=True)))


def _features(values: Floats, counts: Floats, nominal: bool) -> Iterator[Floats]:
    """The three sets of [rows, features]: a normal score, polynomials of the rank, and indicators of groups."""
    from scipy.special import ndtri

    index = np.unique(values, return_inverse=True)[1]
    tally = np.bincount(index, counts)
    if nominal:
        # Levels are dealt to the groups in turn, commonest first.
        group = np.argsort(np.argsort(-tally, kind="stable")) % GROUPS
        yield from [np.eye(group.max() + 1)[group[index]]] * len(SHARES)
        return
    rank = (tally.cumsum() - tally / 2) / tally.sum()
    group = np.arange(len(tally)) if len(tally) <= GROUPS else (rank * GROUPS).astype(int)
    yield ndtri(rank)[index, None]
    yield np.polynomial.legendre.legvander(2 * rank - 1, min(DEGREE, len(tally) - 1))[index]
    yield np.eye(group.max() + 1)[group[index]]


@dataclass(frozen=True)
class _Design:
    counts: Floats
    survey: Floats
    starts: Indices | None
    """The first row of each cluster. Without clusters, each repetition of a row stands alone."""

    def test(self, a: Floats, b: Floats) -> float:
        """The p-value for the products of two sets of features having mean 0.

        Either estimate of the scores' covariance can be too small where cells are sparse: the observed one if a cell is
        emptier than it should be, and the expected one if it is fuller. The smaller statistic is safe from both.
        """
        from scipy.special import chdtrc

        a, b = self._standardised(a), self._standardised(b)
        if not (a.size and b.size):
            return 1.0
        score = ((a.T * self.counts * self.survey) @ b).ravel()
        statistics = [np.sum((score @ _whitener(each)) ** 2) for each in (self._observed(a, b), self._expected(a, b))]
        return float(chdtrc(len(score), min(statistics)))

    def _standardised(self, features: Floats) -> Floats:
        """Uncorrelated features of mean 0 and variance 1 that span the same."""
        share = self.counts * self.survey / (self.counts @ self.survey)
        shifted = features - features[0]
        centred = shifted - share @ shifted
        return centred @ _whitener((centred.T * share) @ centred)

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


def _whitener(covariance: Floats) -> Floats:
    """W such that Wᵀ covariance W is the identity, without the directions that do not vary."""
    variances, directions = np.linalg.eigh(covariance)
    kept = variances > 1e-12 * max(variances.max(), 0.0)
    return directions[:, kept] / np.sqrt(variances[kept])
