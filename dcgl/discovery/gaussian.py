"""Gaussian scores (likelihood, BIC, BGe) from one covariance matrix, whose time does not grow with the rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg.lapack import dpotrf, dpotri, dtrtrs
from scipy.special import multigammaln

from dcgl.arrays import Floats, Indices
from dcgl.discovery.data import SearchData
from dcgl.discovery.graphs import Parents
from dcgl.discovery.scores import Criterion, Score, bic_penalty

NONLINEAR_COST = 2.0
"""In nats, the prior log odds against a nonlinear effect. A local choice, so that a line wins a near tie."""
RIDGE = 1e-8
DISCRETE_RIDGE = 1e-3
"""Without it, a level that the parents determine would have no end of likelihood."""


@dataclass(frozen=True, eq=False)
class _Moments:
    rows: float
    covariance: Floats

    def root(self, index: Indices) -> Floats:
        """The lower Cholesky factor of these features' covariance."""
        return dpotrf(self.covariance.take(index, 0).take(index, 1), lower=1, overwrite_a=1)[0]


class GaussianScore(Score):
    """A Normal node around a sum of its parents' effects. A discrete column stands as its dummy variables.

    With linear effects, equivalent graphs score alike. If they may be `nonlinear`, each takes as many basis functions
    as BIC selects, which is a causal additive model (Bühlmann et al. 2014). A `sparse` score has a prior against
    edges.
    """

    breadth = 1

    def __init__(
        self, sample: SearchData, criterion: Criterion = "bic", nonlinear: bool = False, sparse: bool = False
    ) -> None:
        super().__init__(sample)
        self.criterion = criterion
        self._blocks = [column.features if nonlinear else column.linear for column in sample.columns]
        widths = [block.shape[1] for block in self._blocks]
        self._places = np.split(np.arange(sum(widths)), np.cumsum(widths)[:-1])
        self._targets = [self._places[node][: column.linear.shape[1]] for node, column in enumerate(sample.columns)]
        self.owners = np.repeat(np.arange(sample.size), widths)
        self._removable: dict[tuple[int, Parents], list[int]] = {}
        self._costs = sample.edge_costs * sparse
        self._chosen: dict[tuple[int, Parents], list[Indices]] = {}
        self._ranked: dict[tuple[int, Parents], list[int]] = {}
        self._moments = self._mechanisms()

    def additions(self, node: int, parents: Parents) -> Sequence[int]:
        """The nodes that would raise the score as a further parent, the best first."""
        if self.criterion == "bayes":
            scores = {other: self.local(node, parents | {other}) for other in super().additions(node, parents)}
            return sorted(scores, key=scores.__getitem__, reverse=True)
        if (node, parents) not in self._ranked:
            gains = self.gains(node, parents)
            self._ranked[node, parents] = np.argsort(-gains)[: (gains > 0).sum()].tolist()
        return self._ranked[node, parents]

    def removals(self, node: int, parents: Parents) -> Sequence[int]:
        """The parents whose Wald statistics do not clearly outweigh their penalty."""
        if len(parents) < 2 or len(self._targets[node]) > 1 or len(self._moments[node]) != 1:
            return sorted(parents)
        if (node, parents) not in self._removable:
            self.local(node, parents)
            (moments,), (chosen,) = self._moments[node], self._chosen[node, parents]
            precision = dpotri(moments.root(np.concatenate([chosen, self._targets[node]])), lower=1)[0]
            # A parent is worth at least as much as its best feature.
            wald = moments.rows / 2 * precision[-1, :-1] ** 2 / precision.diagonal()[:-1] / precision[-1, -1]
            owners = self.owners[chosen]
            feature_cost = self._parameter_cost(moments) + NONLINEAR_COST
            costs = self._costs[node, owners] + np.bincount(owners)[owners] * feature_cost
            safe = owners[wald > costs].tolist() if self.criterion != "bayes" else []
            self._removable[node, parents] = sorted(parents.difference(safe))
        return self._removable[node, parents]

    def gains(self, node: int, parents: Parents) -> Floats:
        """[nodes]: what each would add to the score as a further parent, from partial correlations, all at once."""
        self.local(node, parents)
        target, gains = self._targets[node], -self._costs[node]
        for moments, chosen in zip(self._moments[node], self._chosen[node, parents], strict=True):
            index, size = np.concatenate([chosen, target]), len(target)
            # The last rows are each feature's covariance with the standardised residuals.
            known = dtrtrs(moments.root(index), moments.covariance.take(index, 0), lower=1)[0]
            for nodes, places, penalties in self._batches:
                if places.shape[1] == 1:
                    squares = known[:, places[:, 0]] ** 2
                    before = moments.covariance.diagonal()[places[:, 0]] - squares[:-size].sum(0)
                    unexplained = (1 - squares[-size:].sum(0) / before.clip(RIDGE / 2)).clip(RIDGE)[:, None]
                else:
                    parts = known[:, places].transpose(1, 2, 0)
                    given, target_part = parts[:, :, :-size], parts[:, :, -size:]
                    before = moments.covariance[places[:, :, None], places[:, None]] - given @ given.mT
                    before += RIDGE * np.eye(places.shape[1])
                    after = before - target_part @ target_part.mT
                    roots = np.linalg.cholesky(np.array([before, after])).diagonal(0, 2, 3)
                    unexplained = (roots[1] / roots[0]) ** 2
                logliks = -moments.rows / 2 * np.log(unexplained).cumsum(1)
                net_gains = logliks - self._penalties(moments, size, penalties)
                gains[nodes] += net_gains.max(1)
        gains[[node, *parents]] = -np.inf
        return gains

    def covariances(self) -> tuple[list[Floats], Indices]:
        """The covariance matrices of the rows in which a node is not set, and each node's index among them, or -1."""
        first = [mechanisms[0] if mechanisms else None for mechanisms in self._moments]
        distinct = list(dict.fromkeys(moments for moments in first if moments))
        which = np.array([distinct.index(moments) if moments else -1 for moments in first])
        return [moments.covariance for moments in distinct], which

    def _local(self, node: int, parents: Parents) -> float:
        fits = [self._fit(node, sorted(parents), moments) for moments in self._moments[node]]
        self._chosen[node, parents] = [chosen for _, chosen in fits]
        return sum(score for score, _ in fits) - sum(self._costs[node, parent] for parent in parents)

    def _fit(self, node: int, parents: list[int], moments: _Moments) -> tuple[float, Indices]:
        """The score, and the features kept: each parent's basis in turn is cut off where the penalised fit is best."""
        target = self._targets[node]
        kept = [self._places[parent] for parent in parents]
        penalty = 0.0
        for place, parent in enumerate(parents):
            if (width := len(kept[place])) > 1 and not self.sample.columns[parent].discrete:
                root = moments.root(np.concatenate([*kept[:place], *kept[place + 1 :], kept[place], target]))
                size, penalties = len(target), self._truncation_costs(parent)
                block = root[-size:, -size - width :]
                if size == 1:
                    log_variances = np.log((block[0, ::-1] ** 2).cumsum()[-2::-1])
                else:
                    covariances = (block.T[::-1, :, None] * block.T[::-1, None]).cumsum(0)[-2::-1][:width]
                    log_variances = np.linalg.slogdet(covariances)[1]
                best = int((moments.rows / 2 * log_variances + self._penalties(moments, size, penalties)).argmin())
                kept[place], penalty = kept[place][: best + 1], penalty + penalties[best]
        chosen = np.concatenate([target[:0], *kept])
        index = np.concatenate([chosen, target])
        if self.criterion == "bayes":
            return _bge(moments, index) - _bge(moments, chosen), chosen
        spread = np.log(moments.root(index).diagonal()[len(chosen) :]).sum()
        bic = -moments.rows * spread - self._parameter_cost(moments) * len(chosen) * len(target)
        return float(bic - penalty), chosen

    def _parameter_cost(self, moments: _Moments) -> float:
        return bic_penalty(moments.rows) if self.criterion == "bic" else 0.0

    def _penalties(self, moments: _Moments, targets: int, extra: Floats) -> Floats:
        return self._parameter_cost(moments) * targets * np.arange(1, extra.shape[-1] + 1) + extra

    def _truncation_costs(self, node: int) -> Floats:
        """What it costs to stop after each feature. A discrete parent needs all of its own."""
        width = len(self._places[node])
        if self.sample.columns[node].discrete:
            return np.array([np.inf] * (width - 1) + [0.0])
        return np.array([0.0] + [NONLINEAR_COST] * (width - 1))

    @cached_property
    def _batches(self) -> list[tuple[list[int], Indices, Floats]]:
        """The nodes in batches of one width, with their features and penalties."""
        batches: dict[int, list[int]] = {}
        for node, places in enumerate(self._places):
            batches.setdefault(len(places), []).append(node)
        return [
            (nodes, np.array([self._places[node] for node in nodes]), np.array([*map(self._truncation_costs, nodes)]))
            for nodes in batches.values()
        ]

    def _mechanisms(self) -> list[list[_Moments]]:
        """For each node, the covariance matrix of the rows of each of its mechanisms."""
        sample = self.sample
        features = np.vstack([np.ones(len(sample.weight)), *(block.T for block in self._blocks)])
        weighted = (features * sample.weight**0.5).T
        ridges = [DISCRETE_RIDGE if column.discrete else RIDGE for column in sample.columns]
        ridge = np.diag(np.repeat(ridges, [len(places) for places in self._places]))
        whole, moments = weighted.T @ weighted, {}
        for regimes in {regimes for node in range(sample.size) for regimes in sample.mechanisms(node)}:
            inside = np.isin(sample.regimes[1], regimes)
            fewer = weighted[~inside if inside.mean() > 0.5 else inside]
            sums = whole - fewer.T @ fewer if inside.mean() > 0.5 else fewer.T @ fewer
            rows = max(sums[0, 0], 1e-9)
            covariance = sums[1:, 1:] / rows - np.outer(sums[0, 1:], sums[0, 1:]) / rows**2
            moments[regimes] = _Moments(rows, covariance + ridge)
        return [[moments[regimes] for regimes in sample.mechanisms(node)] for node in range(sample.size)]


def _bge(moments: _Moments, index: Indices) -> float:
    """The BGe marginal likelihood (Geiger and Heckerman 2002), under a Normal-Wishart prior worth about one row."""
    size, rows, scale = len(index), moments.rows, 0.5
    if not size:
        return 0.0
    scatter = np.linalg.slogdet(rows * moments.covariance[np.ix_(index, index)] + scale * np.eye(size))[1]
    freedom = size + 2
    gammas = multigammaln((rows + freedom) / 2, size) - multigammaln(freedom / 2, size)
    constant = size / 2 * (freedom * np.log(scale) - np.log(rows + 1) - rows * np.log(np.pi))
    return float(gammas + constant - (rows + freedom) / 2 * scatter)
