"""Best order score search (Andrews and others, 2023): each node in turn moves to its best place in the order."""

from collections.abc import Callable, Sequence

import numpy as np

from dcgl.discovery.graphs import Knowledge, Marks, Parents, dag_of, members, order_of
from dcgl.discovery.scores import Score

TIE = 1e-6
"""In nats. Equivalent graphs differ by rounding, which must not steer a search."""


def boss(
    score: Score,
    knowledge: Knowledge,
    start: Marks | None = None,
    restarts: int = 0,
    progress: Callable[[float], None] = lambda share: None,
) -> Marks:
    """The best graph found. Each restart throws a few nodes of the best order out of place and searches again."""
    rng = np.random.default_rng([score.sample.seed, 2])
    start = knowledge.least() if start is None else start
    order = order_of(start, np.argsort(knowledge.allowed.sum(0), kind="stable").tolist())
    best = _Search(score, knowledge, order, [members(each) for each in start.T])
    best.improve(order)
    for number in range(restarts):
        progress((number + 1) / (restarts + 1))
        moved = _kicked(best.parents, rng)
        order = [node for node in best.order if node not in moved]
        for node in moved:
            order.insert(rng.integers(len(order) + 1), node)
        other = _Search(score, knowledge, order_of(knowledge.least(), order), best.parents)
        other.improve([node for node in order if other.parents[node] != best.parents[node] or node in moved])
        if other.total > best.total - TIE:
            best = other
    return dag_of(best.parents)


def _kicked(parents: list[Parents], rng: np.random.Generator) -> list[int]:
    """A node with some of its family. A search that is stuck has drawn too many arrows, so large families go first."""
    sizes = np.array([len(each) ** 2 + 0.1 for each in parents])
    node = int(rng.choice(len(parents), p=sizes / sizes.sum()))
    return [node, *rng.permutation(sorted(parents[node]))[:3].astype(int).tolist()]


class _Search:
    def __init__(self, score: Score, knowledge: Knowledge, order: list[int], parents: Sequence[Parents]) -> None:
        self.score, self.order, self.most = score, list(order), knowledge.most_parents
        self.allowed = [members(each) for each in knowledge.allowed.T]
        self.joined = [members(each) for each in knowledge.joined]
        self.bound = [members(each) for each in knowledge.required | knowledge.required.T]
        self.parents = list(parents)
        for place, node in enumerate(order):
            self.parents[node] = self._climb(node, parents[node], set(order[:place]))

    @property
    def total(self) -> float:
        return sum(self.score.local(node, own) for node, own in enumerate(self.parents))

    def improve(self, nodes: Sequence[int]) -> None:
        """Moves these nodes, and then those around any that moved, until none gains."""
        pending = list(nodes)
        while pending:
            before = list(self.parents)
            self._move(pending.pop(0))
            changed = [node for node, own in enumerate(self.parents) if own != before[node]]
            around = {each for node in changed for each in (node, *before[node], *self.parents[node])}
            pending += sorted(around.difference(pending))

    def _move(self, node: int) -> None:
        """Passes the node over its neighbours in the order, each way. Only the two that swap can change parents."""
        local, home = self.score.local, self.order.index(node)
        best: tuple[float, int, dict[int, Parents]] = (TIE, home, {})
        for places in (range(home + 1, len(self.order)), range(home - 1, -1, -1)):
            earlier, own, gain, changes = set(self.order[:home]), self.parents[node], 0.0, {}
            for place in places:
                other = self.order[place]
                if other in self.bound[node]:
                    break
                mine, theirs = own, self.parents[other]
                if place > home:
                    if node in theirs:
                        theirs = self._climb(other, theirs, earlier)
                    earlier.add(other)
                    if self._wants(node, own, other):
                        mine = self._climb(node, own, earlier)
                else:
                    earlier.remove(other)
                    if other in own:
                        mine = self._climb(node, own, earlier)
                    if self._wants(other, theirs, node):
                        theirs = self._climb(other, theirs, earlier | {node})
                if mine is not own or theirs is not self.parents[other]:
                    gain += (
                        local(node, mine) - local(node, own) + local(other, theirs) - local(other, self.parents[other])
                    )
                    own, changes[other] = mine, theirs
                    if gain > best[0] + TIE:
                        best = gain, place, changes | {node: own}
        self.order.insert(best[1], self.order.pop(home))
        for each, parents in best[2].items():
            self.parents[each] = parents

    def _wants(self, node: int, parents: Parents, other: int) -> bool:
        return other in self.allowed[node] and (
            other in self.joined[node] or other in self.score.additions(node, parents)
        )

    def _climb(self, node: int, parents: Parents, earlier: set[int]) -> Parents:
        """From these parents, adds or drops the best one until none gains."""
        score, pool = self.score, self.allowed[node] & earlier
        kept = self.joined[node] & pool
        parents = parents & pool | kept
        while True:
            additions = [each for each in score.additions(node, parents) if each in pool][: score.breadth]
            options = [parents | {each} for each in additions if len(parents) < self.most]
            options += [parents - {each} for each in score.removals(node, parents) if each not in kept]
            best = max(options, key=lambda each: score.local(node, each), default=parents)
            if score.local(node, best) < score.local(node, parents) + TIE:
                return parents
            parents = best
