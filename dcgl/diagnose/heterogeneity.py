"""Who responds: whether an effect varies from row to row, and along which nodes.

If it does not, the rows' doubly robust scores have the same mean whatever their covariates (Semenova and Chernozhukov
2021). Each node gets a robust score test of that, and so does the product of each pair. Nodes are then named one at a
time, each tested given those before it, so that one that merely goes with another is not named.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import numpy as np
import torch
from scipy.special import chdtrc, ndtri
from torch import Tensor
from torch.nn.functional import one_hot

from dcgl.arrays import Floats
from dcgl.data.study import Study
from dcgl.diagnose.effects import Effect
from dcgl.diagnose.findings import Heterogeneity, Modifier, Subgroup
from dcgl.engine.row_scores import row_scores
from dcgl.estimation.dataset import Dataset
from dcgl.estimation.policies.actions import Actions
from dcgl.estimation.store import FactorStore
from dcgl.estimation.weighted import quantiles, whitening
from dcgl.model import terms as t
from dcgl.model.arithmetic import decode, encode
from dcgl.model.domains import Domain
from dcgl.model.graph import closure
from dcgl.model.printer import roundest, show_level, show_name
from dcgl.planner.policies import ACTION, scored_measure
from dcgl.planner.sweeps import Points

# These are set by judgement.
MAX_NAMES = 20
"""So many of a categorical node's levels, the commonest, are told apart."""
MIN_GROUP_ROWS = 20
MAX_PAIRED = 16
"""With more nodes than this, pairs are not tested."""
SHARE_FOR_PAIRS = 0.2
"""The share of the significance level that is spent on the pairs."""
MAX_MODIFIERS = 5


def heterogeneities(store: FactorStore, effects: Sequence[Effect], level: float) -> list[Heterogeneity]:
    """A test for each effect that has scores and covariates. `level` is the chance of any false alarm among them."""
    tests = [(effect, test) for effect in effects if (test := _test_of(effect, store))]
    results = []
    for effect, test in tests:
        p_value, modifiers = test.run(level / len(tests))
        along = tuple(dict.fromkeys(name for modifier in modifiers for name in modifier.nodes))
        results.append(Heterogeneity(effect.cause_label, effect.outcome_label, p_value, bool(along), along, modifiers))
    return results


def _test_of(effect: Effect, store: FactorStore) -> "ModifierSearch | None":
    """The covariates are the outcome's other causes that the cause does not affect."""
    study, graph = store.study, store.study.graph
    assert study.table is not None
    causes = closure(t.names_in(effect.outcome), lambda name: () if name == effect.cause else graph.nodes[name].parents)
    names = graph.ordered((causes & study.table.values.keys()) - graph.descendants([effect.cause]))
    values = study.table.values[effect.cause]
    if not names or graph.nodes[effect.cause].formula or np.nanmin(values) == np.nanmax(values):
        return None
    codes, contrast = _contrast(effect, study)
    measure = scored_measure(effect.cause, effect.outcome, names)
    summands = row_scores(measure, store, Points(len(codes), {ACTION: codes}))
    if not any(summand.influence.reads_rows for summand in summands):
        return None
    dataset = summands[0].dataset
    scores = dataset.weight.new_tensor(contrast) @ torch.stack([summand.scores for summand in summands]).sum(0)
    weight = dataset.weight * dataset.showing([], names) * scores.isfinite()
    covariates = [Covariate(name, study.domains[name], dataset.values[name].nan_to_num(), weight) for name in names]
    return ModifierSearch(scores.nan_to_num(0, 0, 0), weight, covariates, dataset, store.options.level)


def _contrast(effect: Effect, study: Study) -> tuple[Floats, Floats]:
    """The values of the cause, and the weights that take their scores to the effect: a difference, or for a dose the
    least-squares slope over the rows' own doses."""
    if effect.levels:
        return np.array([*map(encode, effect.levels)]), np.array([1.0, -1.0])
    actions = Actions.of(study, effect.cause)
    centred = actions.codes - actions.shares @ actions.codes
    return actions.codes, actions.shares * centred / (actions.shares @ centred**2)


@dataclass(frozen=True)
class Covariate:
    """A candidate effect modifier, with its value and weight in each record."""

    name: str
    domain: Domain
    values: Tensor
    weight: Tensor

    @cached_property
    def tested(self) -> Tensor:
        """[records, columns]: indicators of names, or a cubic in the rank."""
        if self._has_names:
            return one_hot(self.groups[0]).double()
        which = self.values.unique(return_inverse=True)[1]
        shares = which.bincount(self.weight) / self.weight.sum()
        rank = (2 * shares.cumsum(0) - shares - 1)[which]
        return torch.stack([rank, rank**2, rank**3], 1)

    @property
    def held(self) -> Tensor:
        """[records, columns]: what later tests are given, once it is named. It follows steps and tails more closely."""
        if self._has_names:
            return self.tested
        tenths = ((self.tested[:, 0] + 1) * 5).long()
        standardised = ((self.values - self.values.mean()) / self.values.std()).nan_to_num(0, 0, 0)
        return torch.column_stack([self.tested, standardised, one_hot(tenths)])

    @property
    def trend(self) -> Tensor:
        """[records]: its factor in a pair's product."""
        return self.tested[:, 0] - self.weight @ self.tested[:, 0] / self.weight.sum()

    @cached_property
    def groups(self) -> tuple[Tensor, list[str]]:
        """Each record's group, and each group's label: the common levels and then all others, or thirds."""
        name = show_name(self.name)
        if self._has_names:
            distinct, which = self.values.unique(return_inverse=True)
            totals, order = which.bincount(self.weight).sort(descending=True, stable=True)
            kept = min(MAX_NAMES, int((totals >= MIN_GROUP_ROWS).sum()))
            labels = [f"{name} = {show_level(level)}" for level in decode(distinct[order[:kept]], self.domain.date)]
            return order.argsort()[which].clamp(max=kept), [*labels, f"any other {name}"]
        cuts = quantiles(self.values, self.weight, self.values.new_tensor([1 / 3, 2 / 3])).unique()
        ends = [*map(show_level, decode(cuts, True) if self.domain.date else map(self._rounded_up, cuts.tolist()))]
        between = [f"{ends[0]} < {name} <= {ends[-1]}"] if len(ends) > 1 else []
        return torch.bucketize(self.values, cuts), [f"{name} <= {ends[0]}", *between, f"{name} > {ends[-1]}"]

    def _rounded_up(self, cut: float) -> float:
        """The number with the fewest digits that has the same values at or below it."""
        greater = self.values[self.values > cut]
        return -roundest(-float(greater.min()), -cut) + 0.0 if len(greater) else cut

    @property
    def _has_names(self) -> bool:
        return self.domain.is_categorical or 0 < len(self.domain.levels) <= 3


@dataclass(frozen=True)
class ModifierSearch:
    """Forward selection of effect modifiers, by score tests."""

    scores: Tensor
    """[records]: the doubly robust scores of the effect."""
    weight: Tensor
    covariates: list[Covariate]
    dataset: Dataset
    confidence: float
    """The level of the subgroups' intervals."""

    def run(self, level: float) -> tuple[float, tuple[Modifier, ...]]:
        """The p-value against a constant effect, and the modifiers that are significant. Both are Bonferroni's."""
        held = torch.ones_like(self.scores)[:, None]
        modifiers = list[Modifier]()
        p_values = []
        while len(modifiers) < MAX_MODIFIERS:
            basis = held @ whitening(held.T * self.weight @ held / self.weight.sum())
            residuals = self._residuals(self.scores[:, None], basis)
            tests = [
                (self._p_value(residuals, self._residuals(columns, basis)) / share, covariates, columns)
                for covariates, columns, share in self._candidates()
            ]
            p_value, covariates, columns = min(tests, key=lambda test: test[0])
            p_values.append(min(1.0, p_value))
            if p_value > level:
                break
            modifiers.append(
                Modifier(tuple(covariate.name for covariate in covariates), p_value, self._subgroups(covariates))
            )
            held = torch.column_stack([held, columns, *(covariate.held for covariate in covariates)])
        return p_values[0], tuple(modifiers)

    def _candidates(self) -> Iterator[tuple[tuple[Covariate, ...], Tensor, float]]:
        """Each node and each pair, with the columns to test and its share of the level."""
        pairs = list(combinations(self.covariates, 2)) if len(self.covariates) <= MAX_PAIRED else []
        for covariate in self.covariates:
            yield (covariate,), covariate.tested, (1 - SHARE_FOR_PAIRS if pairs else 1) / len(self.covariates)
        for first, second in pairs:
            yield (first, second), (first.trend * second.trend)[:, None], SHARE_FOR_PAIRS / len(pairs)

    def _residuals(self, columns: Tensor, basis: Tensor) -> Tensor:
        """What is left after weighted least squares on an orthonormal basis."""
        return columns - basis @ (basis.T * self.weight @ columns / self.weight.sum())

    def _p_value(self, residuals: Tensor, columns: Tensor) -> float:
        """The score test that the residuals do not go with the columns. Its variance is taken about 0, which keeps the
        level where a few rows or clusters have large scores."""
        columns = columns @ whitening(columns.T * self.weight @ columns / self.weight.sum())
        parts = self.weight[:, None] * residuals * columns
        totals = parts.sum(0)
        covariance = self.dataset.covariance(parts, self.weight) + totals.outer(totals) / self.dataset.units
        if not covariance.trace() > 1e-18 * (self.weight @ self.scores**2):
            return 1.0
        standardised = totals @ whitening(covariance / covariance.trace()) / covariance.trace().sqrt()
        return float(chdtrc(len(standardised), float(standardised @ standardised)))

    def _subgroups(self, covariates: tuple[Covariate, ...]) -> tuple[Subgroup, ...]:
        """The effect in each group of the nodes that has enough rows."""
        group, labels = covariates[0].groups
        for other, names in (covariate.groups for covariate in covariates[1:]):
            group = group * len(names) + other
            labels = [f"{label}, {name}" for label in labels for name in names]
        subgroups = []
        for index, label in enumerate(labels):
            if (weight := self.weight * (group == index)).sum() >= MIN_GROUP_ROWS:
                effect = float(weight @ self.scores / weight.sum())
                variance = self.dataset.covariance((weight * self.scores)[:, None], weight)
                half = float(ndtri((1 + self.confidence) / 2) * variance.sqrt() / weight.sum())
                subgroups.append(Subgroup(label, effect, (effect - half, effect + half)))
        return tuple(subgroups)
