"""The flexible score: each node's penalised log-likelihood under the mechanism that `mechanisms` selects for it."""

from collections.abc import Iterator
from copy import copy

import numpy as np

from dcgl.arrays import Floats
from dcgl.discovery import mechanisms
from dcgl.discovery.data import MIN_ROWS, SearchData
from dcgl.discovery.gaussian import NONLINEAR_COST
from dcgl.discovery.graphs import Adjacency, Parents, members
from dcgl.discovery.mechanisms import MechanismFit, Rows
from dcgl.discovery.scores import Score

MIN_RESAMPLES = 50
"""How many give the standard error of a difference in score."""


class FlexibleScore(Score):
    """Each mechanism is fitted once, to all the rows. A bootstrap resample only reweights their log-likelihoods, as in
    RELL (Kishino et al. 1990)."""

    def __init__(
        self, sample: SearchData, candidates: Adjacency, resamples: int = 0, heteroscedastic: bool = True
    ) -> None:
        super().__init__(sample, candidates)
        self.heteroscedastic = heteroscedastic
        draws = [np.ones(len(sample.weight)), *map(sample.draw, range(max(resamples, MIN_RESAMPLES)))]
        self._weights = np.array(draws) * sample.weight
        self._fits: dict[tuple[int, Parents], Floats] = {}
        self._latest: dict[int, tuple[Parents, Floats]] = {}
        """Each node's noise under the parents that it was last fitted with."""
        self._replicate = 0

    def resampled(self, number: int) -> "FlexibleScore":
        """The score on one bootstrap resample. It shares this one's fits."""
        other = copy(self)
        other._cache, other._replicate = {}, number + 1
        return other

    def standard_error(self, dag: Adjacency, other: Adjacency) -> float:
        """The bootstrap standard error of the difference between two graphs' scores."""
        changed = np.flatnonzero((dag != other).any(0)).tolist()
        first, second = ([self._replicates(n, members(graph[:, n])) for n in changed] for graph in (dag, other))
        differences = np.subtract(first, second)
        return float(np.sum(differences, 0)[1 : MIN_RESAMPLES + 1].std())

    def noise(self, node: int, parents: Parents) -> Floats:
        """The node's standardised residuals, with NaN in the rows that have none."""
        if node not in self._latest or self._latest[node][0] != parents:
            self._fit(node, parents)
        return self._latest[node][1]

    def gain_over_linear(self, node: int, parents: Parents) -> float:
        """In nats, by how much a continuous node's mechanism beats a linear one with Normal noise."""
        sample = self.sample
        total = self.local(node, parents) + self._edge_penalty(node, parents)
        for rows in map(sample.rows, sample.mechanisms(node)):
            columns = [sample.columns[parent] for parent in sorted(parents)]
            weight = sample.weight[rows]
            target = sample.columns[node].jittered[rows]
            total -= mechanisms.linear_gaussian(target, columns, rows, weight).score(weight)
        return total

    def _local(self, node: int, parents: Parents) -> float:
        return float(self._replicates(node, parents)[self._replicate])

    def _edge_penalty(self, node: int, parents: Parents) -> float:
        return float(self.sample.edge_costs[node, sorted(parents)].sum())

    def _replicates(self, node: int, parents: Parents) -> Floats:
        """[1 + resamples]: the score on the rows themselves, and then on each resample."""
        if (node, parents) not in self._fits:
            self._fit(node, parents)
        return self._fits[node, parents]

    def _fit(self, node: int, parents: Parents) -> None:
        loglik = np.zeros(len(self.sample.weight))
        penalty = self._edge_penalty(node, parents)
        noise = np.full(len(loglik), np.nan)
        for rows, fit in self._parts(node, parents):
            loglik[rows] += fit.loglik
            penalty += fit.penalty
            noise[rows] = np.nan if fit.noise is None else fit.noise
        self._fits[node, parents], self._latest[node] = self._weights @ loglik - penalty, (parents, noise)

    def _parts(self, node: int, parents: Parents) -> Iterator[tuple[Rows, MechanismFit]]:
        """A fit for each regime. A point mass makes a hurdle model: whether a row is on it, and its value if not."""
        sample, column = self.sample, self.sample.columns[node]
        columns = [sample.columns[parent] for parent in sorted(parents)]
        for rows in map(sample.rows, sample.mechanisms(node)):
            if column.discrete:
                yield rows, mechanisms.discrete(column.codes[rows], columns, rows, sample.weight[rows])
                continue
            if column.spike is not None:
                yield rows, mechanisms.discrete(column.spike[rows].astype(np.intp), columns, rows, sample.weight[rows])
                rows = np.arange(len(column.spike))[rows][~column.spike[rows]]
            if len(weight := sample.weight[rows]) < MIN_ROWS:
                continue
            fits = [mechanisms.continuous(column.jittered[rows], columns, rows, weight, self.heteroscedastic)]
            if any(other.transformed is not other for other in (column, *columns)):
                target = column.transformed
                others = [other.transformed for other in columns]
                fit = mechanisms.continuous(target.jittered[rows], others, rows, weight, self.heteroscedastic)
                log_jacobian = np.broadcast_to(target.log_jacobian, target.jittered.shape)[rows]
                penalty = fit.penalty + (0.0 if target is column else NONLINEAR_COST)
                fits.append(MechanismFit(fit.loglik + log_jacobian, penalty, fit.noise))
            yield rows, max(fits, key=lambda candidate: candidate.score(weight))
