"""Scores from one matrix of the features' covariances, whose time does not grow with the rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg.lapack import dpotrf, dpotri, dtrtrs
from scipy.special import multigammaln

from dcgl.arrays import Floats, Indices
from dcgl.discovery.graphs import Parents
from dcgl.discovery.sample import Sample
from dcgl.discovery.scores import Criterion, Score

CURVE_COST = 2.0
"""In nats, the prior odds against a parent's being more than a straight line."""
RIDGE = 1e-8
DISCRETE_RIDGE = 1e-3
"""Without it, a level that the parents determine would have no end of likelihood."""


@dataclass(frozen=True, eq=False)
class _Moments:
    rows: float
    covariance: Floats

    def root(self, index: Indices) -> Floats:
        return dpotrf(self.covariance.take(index, 0).take(index, 1), lower=1, overwrite_a=1)[0]


class Additive(Score):
    """A Normal node around a sum of its parents' effects. A discrete column stands as the indicators of its levels.

    With straight lines, equivalent graphs score alike, and the Bayesian score is BGe. If effects may be `curved`, each
    takes as many features as pay their way. A `sparse` score has a prior against each edge.
    """

    breadth = 1

    def __init__(
        self, sample: Sample, criterion: Criterion = "bic", curved: bool = False, sparse: bool = False
    ) -> None:
        super().__init__(sample)
        self.criterion = criterion
        self._blocks = [each.features[:, : None if curved or each.discrete else 1] for each in sample.columns]
        widths = [block.shape[1] for block in self._blocks]
        self._places = np.split(np.arange(sum(widths)), np.cumsum(widths)[:-1])
        self._targets = [
            own[: None if each.discrete else 1] for own, each in zip(self._places, sample.columns, strict=True)
        ]
        self.owners = np.repeat(np.arange(sample.size), widths)
        self._doubtful: dict[tuple[int, Parents], list[int]] = {}
        self._costs = sample.edge_costs * sparse
        self._chosen: dict[tuple[int, Parents], list[Indices]] = {}
        self._ranked: dict[tuple[int, Parents], list[int]] = {}
        self._moments = self._mechanisms()

    def additions(self, node: int, parents: Parents) -> Sequence[int]:
        if self.criterion == "bayes":
            gains = {other: self.local(node, parents | {other}) for other in super().additions(node, parents)}
            return sorted(gains, key=gains.__getitem__, reverse=True)
        if (node, parents) not in self._ranked:
            found = self.gains(node, parents)
            self._ranked[node, parents] = np.argsort(-found)[: (found > 0).sum()].tolist()
        return self._ranked[node, parents]

    def removals(self, node: int, parents: Parents) -> Sequence[int]:
        if len(parents) < 2 or len(self._targets[node]) > 1 or len(self._moments[node]) != 1:
            return sorted(parents)
        if (node, parents) not in self._doubtful:
            self.local(node, parents)
            (moments,), (chosen,) = self._moments[node], self._chosen[node, parents]
            precision = dpotri(moments.root(np.concatenate([chosen, self._targets[node]])), lower=1)[0]
            # A parent is worth at least as much as its best feature.
            worth = moments.rows / 2 * precision[-1, :-1] ** 2 / precision.diagonal()[:-1] / precision[-1, -1]
            owners = self.owners[chosen]
            costs = self._costs[node, owners] + np.bincount(owners)[owners] * (self._price(moments) + CURVE_COST)
            safe = owners[worth > costs].tolist() if self.criterion != "bayes" else []
            self._doubtful[node, parents] = sorted(parents.difference(safe))
        return self._doubtful[node, parents]

    def gains(self, node: int, parents: Parents) -> Floats:
        """For every other node at once, what it would add to the score if the parents kept their features."""
        self.local(node, parents)
        target, gains = self._targets[node], -self._costs[node]
        for moments, chosen in zip(self._moments[node], self._chosen[node, parents], strict=True):
            index, size = np.concatenate([chosen, target]), len(target)
            # The last rows are each feature's covariance with the standardised residuals.
            known = dtrtrs(moments.root(index), moments.covariance.take(index, 0), lower=1)[0]
            for nodes, places, fees in self._alike:
                if places.shape[1] == 1:
                    squares = known[:, places[:, 0]] ** 2
                    before = moments.covariance.diagonal()[places[:, 0]] - squares[:-size].sum(0)
                    left = (1 - squares[-size:].sum(0) / before.clip(RIDGE / 2)).clip(RIDGE)[:, None]
                else:
                    parts = known[:, places].transpose(1, 2, 0)
                    given, own = parts[:, :, :-size], parts[:, :, -size:]
                    before = moments.covariance[places[:, :, None], places[:, None]] - given @ given.mT
                    before += RIDGE * np.eye(places.shape[1])
                    roots = np.linalg.cholesky(np.array([before, before - own @ own.mT])).diagonal(0, 2, 3)
                    left = (roots[1] / roots[0]) ** 2
                worth = -moments.rows / 2 * np.log(left).cumsum(1) - self._penalties(moments, size, fees)
                gains[nodes] += worth.max(1)
        gains[[node, *parents]] = -np.inf
        return gains

    def covariances(self) -> tuple[list[Floats], Indices]:
        """Those of the rows in which a node is not set, and which is each node's; -1 if it has no such rows."""
        own = [each[0] if each else None for each in self._moments]
        distinct = list(dict.fromkeys(each for each in own if each))
        return [each.covariance for each in distinct], np.array([distinct.index(each) if each else -1 for each in own])

    def _local(self, node: int, parents: Parents) -> float:
        fits = [self._fit(node, sorted(parents), moments) for moments in self._moments[node]]
        self._chosen[node, parents] = [chosen for _, chosen in fits]
        return sum(score for score, _ in fits) - sum(self._costs[node, each] for each in parents)

    def _fit(self, node: int, parents: list[int], moments: _Moments) -> tuple[float, Indices]:
        """Each parent in turn gives up the features that do not pay their way."""
        target, kept, fee = self._targets[node], [self._places[each] for each in parents], 0.0
        for place, parent in enumerate(parents):
            if (width := len(kept[place])) > 1 and not self.sample.columns[parent].discrete:
                root = moments.root(np.concatenate([*kept[:place], *kept[place + 1 :], kept[place], target]))
                size, fees = len(target), self._fees(parent)
                own = root[-size:, -size - width :]
                if size == 1:
                    left = np.log((own[0, ::-1] ** 2).cumsum()[-2::-1])
                else:
                    left = np.linalg.slogdet((own.T[::-1, :, None] * own.T[::-1, None]).cumsum(0)[-2::-1][:width])[1]
                best = int((moments.rows / 2 * left + self._penalties(moments, size, fees)).argmin())
                kept[place], fee = kept[place][: best + 1], fee + fees[best]
        chosen = np.concatenate([target[:0], *kept])
        index = np.concatenate([chosen, target])
        if self.criterion == "bayes":
            return _bge(moments, index) - _bge(moments, chosen), chosen
        spread = np.log(moments.root(index).diagonal()[len(chosen) :]).sum()
        return float(-moments.rows * spread - self._price(moments) * len(chosen) * len(target) - fee), chosen

    def _price(self, moments: _Moments) -> float:
        return float(np.log(max(moments.rows, 8))) / 2 * (self.criterion == "bic")

    def _penalties(self, moments: _Moments, targets: int, fees: Floats) -> Floats:
        return self._price(moments) * targets * np.arange(1, fees.shape[-1] + 1) + fees

    def _fees(self, node: int) -> Floats:
        """What it costs to stop after each feature. A discrete parent needs all of its own."""
        width = len(self._places[node])
        if self.sample.columns[node].discrete:
            return np.array([np.inf] * (width - 1) + [0.0])
        return np.array([0.0] + [CURVE_COST] * (width - 1))

    @cached_property
    def _alike(self) -> list[tuple[list[int], Indices, Floats]]:
        """The nodes in batches of one width, with their features and fees."""
        batches: dict[int, list[int]] = {}
        for node, places in enumerate(self._places):
            batches.setdefault(len(places), []).append(node)
        return [
            (nodes, np.array([self._places[each] for each in nodes]), np.array([*map(self._fees, nodes)]))
            for nodes in batches.values()
        ]

    def _mechanisms(self) -> list[list[_Moments]]:
        sample = self.sample
        rooted = (np.vstack([np.ones(len(sample.weight)), *(each.T for each in self._blocks)]) * sample.weight**0.5).T
        ridges = [DISCRETE_RIDGE if each.discrete else RIDGE for each in sample.columns]
        ridge = np.diag(np.repeat(ridges, [len(each) for each in self._places]))
        whole, found = rooted.T @ rooted, {}
        for regimes in {each for node in range(sample.size) for each in sample.mechanisms(node)}:
            inside = np.isin(sample.regimes[1], regimes)
            fewer = rooted[~inside if inside.mean() > 0.5 else inside]
            sums = whole - fewer.T @ fewer if inside.mean() > 0.5 else fewer.T @ fewer
            rows = max(sums[0, 0], 1e-9)
            found[regimes] = _Moments(rows, sums[1:, 1:] / rows - np.outer(sums[0, 1:], sums[0, 1:]) / rows**2 + ridge)
        return [[found[each] for each in sample.mechanisms(node)] for node in range(sample.size)]


def _bge(moments: _Moments, index: Indices) -> float:
    """The marginal likelihood of some features under a Normal-Wishart prior that is worth about one row."""
    size, rows, scale = len(index), moments.rows, 0.5
    if not size:
        return 0.0
    scatter = np.linalg.slogdet(rows * moments.covariance[np.ix_(index, index)] + scale * np.eye(size))[1]
    freedom = size + 2
    gammas = multigammaln((rows + freedom) / 2, size) - multigammaln(freedom / 2, size)
    constant = size / 2 * (freedom * np.log(scale) - np.log(rows + 1) - rows * np.log(np.pi))
    return float(gammas + constant - (rows + freedom) / 2 * scatter)
