"""A policy tree: the shallow tree whose actions have the greatest total score (Zhou, Athey and Wager 2023).

Each split is chosen by an exhaustive search two levels deep, so that an interaction is found although neither of its
nodes pays alone. That search runs on coarse cuts, and the cuts are then refined. A budget is shared between the two
sides of a split by dynamic programming.
"""

from dataclasses import dataclass
from functools import cached_property
from math import inf, isqrt, sqrt

import numpy as np

from dcgl.arrays import Flags, Floats, Indices
from dcgl.diagnostics import Span
from dcgl.estimation.policies.splits import BinnedNode
from dcgl.model import terms as t

CHANCE_GAIN = 0.4
"""If no action has an effect, to sort k groups into two earns about this many standard errors of the total reward,
times the root of k."""
FREE_GAIN = 0.28
"""A split must earn that, less this. On simulated surfaces a greater cost raised the regret, and a smaller one did not
lower it."""

# These are local heuristics, set by judgement.
MIN_LEAF_ROWS, MIN_LEAF_SHARE = 20, 0.005
MAX_COARSE_SPLITS, MIN_COARSE_SPLITS = 256, 64
MAX_PAIR_WORK = 2**29
"""Between those limits, the rows times the square of the number of coarse splits."""
LEAST_CUTS = 8
"""How many cuts each node gets in the search two levels deep. If not all the nodes fit, it takes those along which the
rewards vary most."""
BUDGET_STEPS = 100
"""Into how many steps the dynamic programme divides a budget."""


@dataclass(frozen=True)
class Split:
    node: BinnedNode
    subset: Flags
    """[bins]: those that go left."""
    cost: float

    def goes_left(self, rows: Indices) -> Flags:
        return self.subset[self.node.bins[rows]]


@dataclass(frozen=True)
class Leaf:
    totals: Floats
    """Its training rows' weight, and then their reward under each action but the control."""
    is_treated: bool

    @property
    def reward(self) -> float:
        return float(self.totals[1:].max()) if self.is_treated else 0.0

    @property
    def used(self) -> float:
        return float(self.totals[0]) if self.is_treated else 0.0

    def leaves(self, rows: Indices) -> list[tuple["Leaf", Indices]]:
        return [(self, rows)]

    def formula(self, actions: tuple[t.Level, ...], span: Span) -> t.Term:
        return t.Const(actions[1 + self.totals[1:].argmax() if self.is_treated else 0], span=span)


@dataclass(frozen=True)
class Branch:
    split: Split
    left: "Tree"
    right: "Tree"

    @cached_property
    def reward(self) -> float:
        """Less the costs of its splits."""
        return self.left.reward + self.right.reward - self.split.cost

    @cached_property
    def used(self) -> float:
        """The weight of the rows that it treats."""
        return self.left.used + self.right.used

    def leaves(self, rows: Indices) -> list[tuple[Leaf, Indices]]:
        """Each leaf, with those of these rows that reach it."""
        goes_left = self.split.goes_left(rows)
        return self.left.leaves(rows[goes_left]) + self.right.leaves(rows[~goes_left])

    def formula(self, actions: tuple[t.Level, ...], span: Span) -> t.Term:
        """The tree as an `if`. The first action is the control."""
        branches = (side.formula(actions, span) for side in (self.left, self.right))
        return t.Op("if", (self.split.node.condition(self.split.subset), *branches), span=span)


Tree = Leaf | Branch


def policy_tree(nodes: list[BinnedNode], weight: Floats, rewards: Floats, depth: int, share: float | None) -> Tree:
    """The tree for the rows with a `weight`. `rewards` is [rows, actions]: the score of each less the control's."""
    rows = np.flatnonzero(weight)
    weighted = weight[:, None] * rewards
    variance = (weight[rows] @ (rewards[rows] - weighted.sum(0) / weight.sum()) ** 2).mean()
    total = weight.sum()
    affordable = 1 if share is None else share
    # A small budget leaves few rows for chance to act on, and must still pay for a leaf.
    error = sqrt(variance * min(1, 2 * affordable))
    least = min(max(MIN_LEAF_ROWS, MIN_LEAF_SHARE * total), total / 5, affordable * total / 2 or inf)
    search = TreeSearch(nodes, np.vstack([weight, weighted.T]), error + 1e-9 * np.abs(weighted).sum(), least)
    return search.grow(rows, depth, inf if share is None else share * total * (1 + 1e-12))


@dataclass(frozen=True)
class NodeSplits:
    """All the splits of some rows by one node."""

    node: BinnedNode
    subsets: Flags
    """[splits, bins]"""
    left: Floats
    """[splits, 1 + actions]: the totals on the left."""
    cost: float

    def split(self, index: int) -> Split:
        return Split(self.node, self.subsets[index], self.cost)


@dataclass(frozen=True)
class TreeSearch:
    nodes: list[BinnedNode]
    columns: Floats
    """[1 + actions, rows]: the weight, and the weighted reward of each action but the control."""
    error: float
    """The standard error of the total reward."""
    least_weight: float
    """The least weight of a leaf's rows."""

    def grow(self, rows: Indices, depth: int, budget: float) -> Tree:
        """The best tree that was found for these rows, among those that treat at most the weight `budget`."""
        columns = self.columns[:, rows]
        total = columns.sum(1)
        options = [splits for node in self.nodes if (splits := self._splits(node, rows, columns, total))]
        stump = self._stump(options, total, budget)
        if depth == 1 or not options:
            return stump
        split, reserved = self._root(options, rows, columns, budget)
        tree = self._branch(rows, split, 1, budget, reserved)
        refined, reserved = self._best_cut(tree, options, rows, budget)
        if depth > 2 and max(tree.reward, stump.reward) > self._stump([], total, budget).reward:
            tree = self._branch(rows, refined, depth - 1, budget, reserved)
        elif (refined.subset != split.subset).any():
            tree = self._branch(rows, refined, 1, budget, reserved)
        return tree if tree.reward > stump.reward else stump

    def _splits(self, node: BinnedNode, rows: Indices, columns: Floats, total: Floats) -> NodeSplits | None:
        """The splits by this node that leave enough rows on each side, if there are any."""
        totals = node.totals(rows, columns)
        subsets = node.subsets(totals)
        left = subsets @ totals if node.names else totals.cumsum(0)[:-1]
        is_allowed = np.minimum(left[:, 0], total[0] - left[:, 0]) >= self.least_weight
        cost = self.error * (CHANCE_GAIN * sqrt(node.groups) - FREE_GAIN)
        return NodeSplits(node, subsets[is_allowed], left[is_allowed], cost) if is_allowed.any() else None

    def _stump(self, options: list[NodeSplits], total: Floats, budget: float) -> Tree:
        """The best tree of at most one split."""
        best: Tree = Leaf(total, bool(total[0] <= budget and total[1:].max() > 0))
        for splits in options:
            rewards, used = _stump_rewards(splits.left, total)
            rewards = np.where(used <= budget, rewards - splits.cost, -inf)
            index, sides = np.unravel_index(rewards.argmax(), rewards.shape)
            if rewards[index, sides] > best.reward:
                left = splits.left[index]
                best = Branch(splits.split(int(index)), Leaf(left, sides != 1), Leaf(total - left, sides != 0))
        return best

    def _branch(self, rows: Indices, split: Split, depth: int, budget: float, reserved: float) -> Branch:
        """The left side may use all the budget but what is `reserved`, and the right side what is then left."""
        goes_left = split.goes_left(rows)
        left = self.grow(rows[goes_left], depth, budget - reserved)
        return Branch(split, left, self.grow(rows[~goes_left], depth, budget - left.used))

    def _root(self, options: list[NodeSplits], rows: Indices, columns: Floats, budget: float) -> tuple[Split, float]:
        """The first split of the best tree two levels deep on coarse cuts, and the budget of its right side."""
        total = columns.sum(1)
        splits = _coarse(
            options, total, min(MAX_COARSE_SPLITS, max(MIN_COARSE_SPLITS, isqrt(MAX_PAIR_WORK // len(rows))))
        )
        costs = np.array([split.cost for split in splits])
        indicators = np.array([split.goes_left(rows) for split in splits], dtype=np.float32)
        both = np.stack([indicators * column @ indicators.T for column in columns.astype(np.float32)], -1).astype(float)
        left = both.diagonal().T
        on_left = self._frontier(both, left, costs, budget)
        on_right = self._frontier(left - both, total - left, costs, budget)
        rewards = on_left[:, ::-1] + on_right - costs[:, None]
        index, steps = np.unravel_index(rewards.argmax(), rewards.shape)
        return splits[index], 0.0 if budget == inf else float(steps * budget / BUDGET_STEPS)

    def _frontier(self, inner: Floats, total: Floats, costs: Floats, budget: float) -> Floats:
        """[sides, steps]: the reward of each side's best stump, with each number of steps of the budget.

        `total` is [sides, 1 + actions], and `inner` [sides, splits, 1 + actions] is its part left of a further split.
        """
        rewards, used = _stump_rewards(inner, total[:, None])
        is_allowed = np.minimum(inner[..., 0], total[:, None, 0] - inner[..., 0]) >= self.least_weight
        rewards = np.where(is_allowed[..., None], rewards - costs[:, None], -inf)
        rewards = np.column_stack([total[:, 1:].max(1), rewards.reshape(len(total), -1)])
        if budget == inf:
            return rewards.max(1, keepdims=True).clip(min=0)
        used = np.column_stack([total[:, 0], used.reshape(len(total), -1)])
        steps = np.ceil(used * BUDGET_STEPS / max(budget, 1e-9)).clip(0, BUDGET_STEPS + 1).astype(int)
        best = np.zeros((len(total), BUDGET_STEPS + 2))
        np.maximum.at(best.ravel(), (steps + np.arange(len(total))[:, None] * best.shape[1]).ravel(), rewards.ravel())
        return np.maximum.accumulate(best[:, :-1], 1)

    def _best_cut(self, tree: Branch, options: list[NodeSplits], rows: Indices, budget: float) -> tuple[Split, float]:
        """The best split by the same node, given both subtrees; and the budget that the right one then uses."""
        splits = next(splits for splits in options if splits.node is tree.split.node)
        left, right = (splits.node.totals(rows, self._row_rewards(side, rows)) for side in (tree.left, tree.right))
        on_left, on_right = splits.subsets @ left, ~splits.subsets @ right
        used, rewards = (on_left + on_right).T
        index = int(np.where(used <= budget * (1 + 1e-9), rewards, -inf).argmax())
        return splits.split(index), min(budget, float(on_right[index, 0]))

    def _row_rewards(self, tree: Tree, rows: Indices) -> Floats:
        """[2, these rows]: the weight that the tree treats in each, and its reward."""
        earned = np.zeros((2, self.columns.shape[1]))
        for leaf, reached in tree.leaves(rows):
            if leaf.is_treated:
                earned[:, reached] = self.columns[[0, 1 + int(leaf.totals[1:].argmax())]][:, reached]
        return earned[:, rows]


def _stump_rewards(left: Floats, total: Floats) -> tuple[Floats, Floats]:
    """From totals [..., 1 + actions] to the reward and the weight, [..., 3], of treating left, right or both."""
    right = total - left
    rewards, weights = (left[..., 1:].max(-1), right[..., 1:].max(-1)), (left[..., 0], right[..., 0])
    return np.stack([*rewards, sum(rewards)], -1), np.stack([*weights, sum(weights)], -1)


def _coarse(options: list[NodeSplits], total: Floats, count: int) -> list[Split]:
    """About so many splits: for the nodes with the greatest CUSUM statistics, evenly spaced cuts and the best one."""

    def cusums(splits: NodeSplits) -> Floats:
        return np.abs(splits.left[:, 1:] - splits.left[:, :1] * total[1:] / total[0]).max(1) / sqrt(splits.node.groups)

    kept = sorted(options, key=lambda splits: -cusums(splits).max())[: count // LEAST_CUTS]
    chosen: list[Split] = []
    for done, splits in enumerate(sorted(kept, key=lambda splits: len(splits.left))):
        size = (count - len(chosen)) // (len(kept) - done)
        places = np.linspace(0, len(splits.left), size + 1)[1:-1].astype(int)
        chosen += map(splits.split, sorted({*places.tolist(), int(cusums(splits).argmax())}))
    return chosen
