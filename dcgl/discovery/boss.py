"""BOSS, best order score search (Andrews et al. 2023): each node in turn moves to its best place in the order."""

from collections.abc import Callable, Sequence

import numpy as np

from dcgl.discovery.graphs import Adjacency, Knowledge, Parents, dag_of, members, topological_order
from dcgl.discovery.scores import Score

TIE = 1e-6
"""In nats. Equivalent graphs differ by rounding, which must not steer a search."""


def boss(
    score: Score,
    knowledge: Knowledge,
    start: Adjacency | None = None,
    restarts: int = 0,
    progress: Callable[[float], None] = lambda share: None,
) -> Adjacency:
    """The best DAG found. Each restart moves a few nodes of the best order at random, as in iterated local search."""
    rng = np.random.default_rng([score.sample.seed, 2])
    start = knowledge.minimal_dag() if start is None else start
    order = topological_order(start, np.argsort(knowledge.allowed.sum(0), kind="stable").tolist())
    best = _OrderSearch(score, knowledge, order, [members(column) for column in start.T])
    best.improve(order)
    for number in range(restarts):
        progress((number + 1) / (restarts + 1))
        moved = _perturbed(best.parents, rng)
        order = [node for node in best.order if node not in moved]
        for node in moved:
            order.insert(rng.integers(len(order) + 1), node)
        trial = _OrderSearch(score, knowledge, topological_order(knowledge.minimal_dag(), order), best.parents)
        trial.improve([node for node in order if trial.parents[node] != best.parents[node] or node in moved])
        if trial.total > best.total - TIE:
            best = trial
    return dag_of(best.parents)


def _perturbed(parents: list[Parents], rng: np.random.Generator) -> list[int]:
    """A node and some parents. A local heuristic: a stuck search has too many arrows, so large families go first."""
    sizes = np.array([len(family) ** 2 + 0.1 for family in parents])
    node = int(rng.choice(len(parents), p=sizes / sizes.sum()))
    return [node, *rng.permutation(sorted(parents[node]))[:3].astype(int).tolist()]


class _OrderSearch:
    """A causal order, with each node's best parents among the nodes before it."""

    def __init__(self, score: Score, knowledge: Knowledge, order: list[int], parents: Sequence[Parents]) -> None:
        self.score, self.order, self.max_parents = score, list(order), knowledge.max_parents
        self.allowed = [members(column) for column in knowledge.allowed.T]
        self.joined = [members(row) for row in knowledge.joined]
        self.bound = [members(row) for row in knowledge.required | knowledge.required.T]
        self.parents = list(parents)
        for place, node in enumerate(order):
            self.parents[node] = self._best_parents(node, parents[node], set(order[:place]))

    @property
    def total(self) -> float:
        return sum(self.score.local(node, parents) for node, parents in enumerate(self.parents))

    def improve(self, nodes: Sequence[int]) -> None:
        """Moves these nodes, and then those around any that moved, until none gains."""
        pending = list(nodes)
        while pending:
            before = list(self.parents)
            self._move(pending.pop(0))
            changed = [node for node, parents in enumerate(self.parents) if parents != before[node]]
            around = {member for node in changed for member in (node, *before[node], *self.parents[node])}
            pending += sorted(around.difference(pending))

    def _move(self, node: int) -> None:
        """Passes the node over its neighbours in the order, each way. Only the two that swap can change parents."""
        local, home = self.score.local, self.order.index(node)
        best: tuple[float, int, dict[int, Parents]] = (TIE, home, {})
        for places in (range(home + 1, len(self.order)), range(home - 1, -1, -1)):
            earlier, current, gain, changes = set(self.order[:home]), self.parents[node], 0.0, {}
            for place in places:
                other = self.order[place]
                if other in self.bound[node]:
                    break
                updated, theirs = current, self.parents[other]
                if place > home:
                    if node in theirs:
                        theirs = self._best_parents(other, theirs, earlier)
                    earlier.add(other)
                    if self._may_gain(node, current, other):
                        updated = self._best_parents(node, current, earlier)
                else:
                    earlier.remove(other)
                    if other in current:
                        updated = self._best_parents(node, current, earlier)
                    if self._may_gain(other, theirs, node):
                        theirs = self._best_parents(other, theirs, earlier | {node})
                if updated is not current or theirs is not self.parents[other]:
                    own_gain = local(node, updated) - local(node, current)
                    gain += own_gain + local(other, theirs) - local(other, self.parents[other])
                    current, changes[other] = updated, theirs
                    if gain > best[0] + TIE:
                        best = gain, place, changes | {node: current}
        self.order.insert(best[1], self.order.pop(home))
        for changed, parents in best[2].items():
            self.parents[changed] = parents

    def _may_gain(self, node: int, parents: Parents, other: int) -> bool:
        if other not in self.allowed[node]:
            return False
        return other in self.joined[node] or other in self.score.additions(node, parents)

    def _best_parents(self, node: int, parents: Parents, earlier: set[int]) -> Parents:
        """Grow-shrink: from these parents, adds or drops the best of the `earlier` nodes until none gains."""
        score, pool = self.score, self.allowed[node] & earlier
        kept = self.joined[node] & pool
        parents = parents & pool | kept
        while True:
            additions = [other for other in score.additions(node, parents) if other in pool][: score.breadth]
            options = [parents | {other} for other in additions if len(parents) < self.max_parents]
            options += [parents - {other} for other in score.removals(node, parents) if other not in kept]
            best = max(options, key=lambda option: score.local(node, option), default=parents)
            if score.local(node, best) < score.local(node, parents) + TIE:
                return parents
            parents = best
