"""The score that the default ends on: each node's likelihood under a flexible mechanism."""

from collections.abc import Iterator, Sequence
from copy import copy

import numpy as np

from dcgl.arrays import Floats
from dcgl.discovery import mechanisms
from dcgl.discovery.graphs import Marks, Parents, members
from dcgl.discovery.mechanisms import Fitted, Rows
from dcgl.discovery.moments import CURVE_COST
from dcgl.discovery.sample import LEAST_ROWS, Sample
from dcgl.discovery.scores import Score

LEAST_RESAMPLES = 50


class Flexible(Score):
    """Each mechanism is fitted once, to all the rows. A resample only weighs the rows' log-likelihoods anew."""

    def __init__(self, sample: Sample, candidates: Marks, resamples: int = 0, uneven: bool = True) -> None:
        """`candidates` are the pairs that are worth a fit."""
        super().__init__(sample)
        self.candidates, self.uneven = candidates, uneven
        draws = [np.ones(len(sample.weight)), *map(sample.draw, range(max(resamples, LEAST_RESAMPLES)))]
        self._weights = np.array(draws) * sample.weight
        self._fits: dict[tuple[int, Parents], Floats] = {}
        self._latest: dict[int, tuple[Parents, Floats]] = {}
        """Each node's noise under the parents that it was last fitted with."""
        self._version = 0

    def resampled(self, number: int) -> "Flexible":
        other = copy(self)
        other._known, other._version = {}, number + 1
        return other

    def additions(self, node: int, parents: Parents) -> Sequence[int]:
        return [each for each in self.candidates[node].nonzero()[0].tolist() if each not in parents]

    def standard_error(self, dag: Marks, other: Marks) -> float:
        """Of the difference between two graphs' scores."""
        changed = np.flatnonzero((dag != other).any(0)).tolist()
        gaps = [self._versions(n, members(dag[:, n])) - self._versions(n, members(other[:, n])) for n in changed]
        return float(np.sum(gaps, 0)[1 : LEAST_RESAMPLES + 1].std())

    def noise(self, node: int, parents: Parents) -> Floats:
        """The node's standardised residuals, with NaN in the rows that have none."""
        if node not in self._latest or self._latest[node][0] != parents:
            self._fit(node, parents)
        return self._latest[node][1]

    def beyond_lines(self, node: int, parents: Parents) -> float:
        """By how much a continuous node's mechanism beats a straight line with Normal noise."""
        sample, total = self.sample, self.local(node, parents) + self._prior(node, parents)
        for rows in map(sample.rows, sample.mechanisms(node)):
            columns, weight = [sample.columns[each] for each in sorted(parents)], sample.weight[rows]
            total -= mechanisms.straight(sample.columns[node].untied[rows], columns, rows, weight).score(weight)
        return total

    def _local(self, node: int, parents: Parents) -> float:
        return float(self._versions(node, parents)[self._version])

    def _prior(self, node: int, parents: Parents) -> float:
        return float(self.sample.edge_costs[node, sorted(parents)].sum())

    def _versions(self, node: int, parents: Parents) -> Floats:
        """The score on the rows themselves, and then on each resample."""
        if (node, parents) not in self._fits:
            self._fit(node, parents)
        return self._fits[node, parents]

    def _fit(self, node: int, parents: Parents) -> None:
        loglik, penalty = np.zeros(len(self.sample.weight)), self._prior(node, parents)
        noise = np.full(len(loglik), np.nan)
        for rows, fit in self._parts(node, parents):
            loglik[rows] += fit.loglik
            penalty += fit.penalty
            noise[rows] = np.nan if fit.noise is None else fit.noise
        self._fits[node, parents], self._latest[node] = self._weights @ loglik - penalty, (parents, noise)

    def _parts(self, node: int, parents: Parents) -> Iterator[tuple[Rows, Fitted]]:
        """A node with a spike has two: whether it is on the spike, and its value if it is not."""
        sample, column = self.sample, self.sample.columns[node]
        columns = [sample.columns[each] for each in sorted(parents)]
        for rows in map(sample.rows, sample.mechanisms(node)):
            if column.discrete:
                yield rows, mechanisms.discrete(column.codes[rows], columns, rows, sample.weight[rows])
                continue
            if column.spike is not None:
                yield rows, mechanisms.discrete(column.spike[rows].astype(np.intp), columns, rows, sample.weight[rows])
                rows = np.arange(len(column.spike))[rows][~column.spike[rows]]
            if len(weight := sample.weight[rows]) < LEAST_ROWS:
                continue
            fits = [mechanisms.continuous(column.untied[rows], columns, rows, weight, self.uneven)]
            if any(each.warped is not each for each in (column, *columns)):
                warped, others = column.warped, [each.warped for each in columns]
                fit = mechanisms.continuous(warped.untied[rows], others, rows, weight, self.uneven)
                stretch = np.broadcast_to(warped.stretch, warped.untied.shape)[rows]
                fits.append(Fitted(fit.loglik + stretch, fit.penalty + CURVE_COST * (warped is not column), fit.noise))
            yield rows, max(fits, key=lambda each: each.score(weight))
