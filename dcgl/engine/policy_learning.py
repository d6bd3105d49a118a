"""Learns a policy from the rows' doubly robust scores (Athey and Wager 2021): once from all, and without each fold."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from dcgl.diagnostics import error
from dcgl.engine.gain_curve import gain_curve
from dcgl.engine.row_scores import RowScores, row_scores
from dcgl.estimation.dataset import Dataset
from dcgl.estimation.policies.actions import Actions
from dcgl.estimation.policies.flexible import ScoreRegression
from dcgl.estimation.policies.learned import LearnedPolicy
from dcgl.estimation.policies.splits import BinnedNode
from dcgl.estimation.policies.tree import policy_tree
from dcgl.estimation.store import FactorStore
from dcgl.model import terms as t
from dcgl.model.graph import Node, Policy
from dcgl.model.printer import show
from dcgl.nn.rules import Rule, TreeRule
from dcgl.planner.policies import ACTION, scored_measure
from dcgl.planner.sweeps import Points

LEAST_PRECISION = 0.01
"""A row that could hardly have had one of two actions keeps this weight in their regression, where the most is 1/4."""

_Fitted = tuple[Rule, Tensor]
"""A rule, and the gain that it expects of each action but the control, as [records, actions - 1]."""


def learn_policy(name: str, store: FactorStore) -> LearnedPolicy:
    """The policy of this name, which must not be refused. The store keeps it."""
    node = store.study.graph.nodes[name]
    has_rows = store.study.table is not None and store.has_rows

    def learn() -> LearnedPolicy:
        assert node.policy is not None
        if not has_rows:
            hint = 'add: data "table.csv"; or pass --data'
            raise error("no-data", node.span, f"the policy {name} must be learned, and there is no data", hint)
        # The folds' rules are of use only while the rows are dealt into the same folds.
        return store.once(("policy", name, store.folds_digest), PolicyLearner(node, node.policy, store).learn)

    kept = store.once(("policy", name), learn)
    store.policies[name] = learn() if has_rows else kept
    return store.policies[name]


@dataclass(frozen=True)
class PolicyLearner:
    """Learns one policy: by a tree search if it has a `depth`, and otherwise by a DR-learner (Kennedy 2023)."""

    node: Node
    policy: Policy
    store: FactorStore

    def learn(self) -> LearnedPolicy:
        """The rule from all the rows and without each fold, with its shares and its Qini curve."""
        dataset = self._dataset
        weight = dataset.weight * dataset.showing([], self.node.parents)
        weights = [weight, *dataset.training(weight)]
        (rule, _), *by_fold = self._trees(weights, self.policy.depth) if self.policy.depth else self._flexible(weights)
        chosen = rule([dataset.values[name] for name in self.node.parents])
        shares = [float(weight @ (chosen == code).double() / weight.sum()) for code in self._actions.codes]
        return LearnedPolicy(
            rule,
            tuple(rule for rule, _ in by_fold),
            show(rule.formula) if isinstance(rule, TreeRule) else None,
            dict(zip(self._actions.levels, shares, strict=True)),
            *gain_curve([gains for _, gains in by_fold], self._rewards, weight, dataset),
        )

    @property
    def _control(self) -> t.Const | None:
        """Only a budget needs the default to be a value that the treatment has."""
        default = None if self.policy.share is None else t.Const(0.0, span=self.node.span)
        return self.policy.control or default

    @cached_property
    def _actions(self) -> Actions:
        return Actions.of(self.store.study, self.policy.treatment, self._control)

    @cached_property
    def _summands(self) -> list[RowScores]:
        codes = self._actions.codes
        measure = scored_measure(self.policy.treatment, self.policy.value, self.node.parents)
        return row_scores(measure, self.store, Points(len(codes), {ACTION: codes}))

    @property
    def _dataset(self) -> Dataset:
        return self._summands[0].dataset

    @cached_property
    def _rewards(self) -> Tensor:
        """[records, actions - 1]: each action's score less the control's."""
        scores = torch.stack([summand.scores for summand in self._summands]).sum(0).T
        if not scores.isfinite().all():
            message = (
                f"`{show(self.policy.value)}` is not a finite number in every row at every {self.policy.treatment}"
            )
            hint = "look for a division by zero, or the log of a value not above 0"
            raise error("not-finite", self.policy.value.span, message, hint)
        return scores[:, 1:] - scores[:, :1]

    @cached_property
    def _targets(self) -> Tensor:
        """[records, terms]"""
        return self._rewards @ self._rewards.new_tensor(self._actions.projection)

    @cached_property
    def _loadings(self) -> Tensor:
        return self._rewards.new_tensor(self._actions.loadings)

    def _trees(self, weights: list[Tensor], depth: int) -> list[_Fitted]:
        dataset, domains, names = self._dataset, self.store.study.domains, self.node.parents
        span, share = self.node.span, self.policy.share
        nodes = [
            BinnedNode.of(t.Var(name, span=span), dataset.values[name].cpu().numpy(), domains[name], share)
            for name in names
        ]
        smoothed = (self._targets @ self._loadings).cpu().numpy()
        fitted: list[_Fitted] = []
        for weight in weights:
            self._progress("", len(fitted) / len(weights))
            tree = policy_tree(nodes, weight.cpu().numpy(), smoothed, depth, share)
            gains = np.empty_like(smoothed)
            for leaf, rows in tree.leaves(np.arange(len(dataset))):
                gains[rows] = leaf.totals[1:] / leaf.totals[0]
            fitted.append((TreeRule(names, tree.formula(self._actions.levels, span)), weight.new_tensor(gains)))
        return fitted

    def _flexible(self, weights: list[Tensor]) -> list[_Fitted]:
        dataset, store = self._dataset, self.store
        values = {name: dataset.values[name] for name in self.node.parents}
        regression = ScoreRegression(
            self.node.name,
            dataset,
            {name: dataset.encoding(name, store.study.domains[name]) for name in values},
            self._targets,
            self._loadings,
            self._precision,
            dataset.weight.new_tensor(self._actions.codes),
            store.options.updated(self.node.settings),
        )
        rules = regression.rules(weights, self.policy.share, self._progress)
        return [(rule, rule.gains([*values.values()])) for rule in rules]

    @property
    def _precision(self) -> Tensor:
        """[records, regressions]: overlap weights (Li, Morgan and Zaslavsky 2018), which are the inverse of a score's
        variance under even noise. If the propensity reads more than the rule does, they would change whose gain is
        learned, and are left out."""
        graph, treatment, codes = self.store.study.graph, self.policy.treatment, self._actions.codes
        even = self._rewards.new_ones(len(self._dataset), len(self._loadings))
        if len(self._loadings) < len(codes) - 1:  # The regressions are of a dose's curve, and not of single actions.
            return even
        for summand in self._summands:
            key = summand.influence.propensities.get(treatment)
            if key and graph.sources(set(key.predictors) - set(self.node.parents)) <= set(self.node.parents):
                chances = [chance for code in codes if (chance := summand.propensity(treatment, code)) is not None]
                if chances:
                    control, others = chances[0][:, None], torch.stack(chances[1:], 1)
                    return (control * others / (control + others)).nan_to_num(0).clamp(min=LEAST_PRECISION)
        return even

    def _progress(self, _: str, share: float) -> None:
        self.store.progress(f"learning {self.node.name}", share)
