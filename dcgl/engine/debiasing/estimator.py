"""A measure by its one-step estimator wherever the rows can answer it, and by the fitted model elsewhere."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from hashlib import blake2b
from itertools import chain
from typing import TypeVar

import torch
from torch import Tensor

from dcgl.engine.checks import Checks
from dcgl.engine.debiasing.allowances import fold_dependence, spanned
from dcgl.engine.debiasing.beside_model import LACKS_ROWS, BesideModel, PlugIn
from dcgl.engine.debiasing.debiased import UNSUPPORTED, Debiased
from dcgl.engine.debiasing.functionals import Summand
from dcgl.engine.debiasing.nuisances import Nuisances
from dcgl.engine.debiasing.small_samples import with_long_tail
from dcgl.estimation.dataset import Dataset
from dcgl.estimation.store import FactorStore
from dcgl.identify.events import RowNodes
from dcgl.identify.worlds import Apply, Known
from dcgl.model import terms as t
from dcgl.model.arithmetic import RULE
from dcgl.model.printer import show
from dcgl.nn.members import Members
from dcgl.planner.influence.derivation import Influence, estimator_of
from dcgl.planner.influence.plans import Stage
from dcgl.planner.plan import FactorKey
from dcgl.planner.sweeps import Points

MAX_POINTS = 1024
"""Each point takes a pass over the rows, so a sweep with more different points than this is left to the model."""
MAX_HELD = 2**20
"""How many pairs of a point and a record are worked on at once."""
DIFFERENCE_STEP = 1.5
"""In its standard errors, how far a value that is itself estimated is moved, to see how the measure follows it."""
FEW_VALUES = 12
"""If an estimated value has at most so many distinct replicates, the measure is found at each."""

Key = TypeVar("Key")
_Join = Callable[[list[Tensor]], Tensor]


def estimate(
    measure: t.Measure,
    rows: RowNodes,
    points: Points,
    store: FactorStore,
    members: Members,
    value: Callable[[t.Term], Tensor],
    plug_in: PlugIn,
    uses_fold_rules: bool = False,
) -> tuple[Tensor, Checks] | None:
    """The measure as [members, points], with its checks; or None if it has no influence function.

    `value` evaluates a known term at the points, as [members or 1, points or 1]. If it `uses_fold_rules`, each row
    gets the rule of a policy that was learned without it.
    """
    summands = store.planner_for(()).influences(measure, rows, store.options)
    if not summands:
        return None
    uses_fold_rules &= bool(store.study.graph.policies_in(measure))
    estimator = _Estimator(measure, summands, store, not points.rows, uses_fold_rules)
    known = [value(term).expand(-1, points.size) for term in estimator.terms]
    at_fit = torch.stack([store.dataset.weight.new_zeros(points.size), *(values[0] for values in known)])
    distinct, which = at_fit.unique(dim=1, return_inverse=True)
    if distinct.shape[1] > MAX_POINTS:
        values, checks = plug_in(points)
        return values, checks | ({} if points.rows else {("long", ""): torch.ones_like(values[0])})
    debiased = _joined([estimator.at(distinct)], lambda tensors: tensors[0][..., which])
    moves = debiased.moves[: members.replicates].double()
    for index, values in enumerate(known, 1):
        if members.rounds and len(values) > 1 and (values != values[0]).any():
            moves = moves + estimator.moves_with(at_fit, index, values[members.folds :])
    at_points = replace(debiased, moves=moves, checks={key: share.float() for key, share in debiased.checks.items()})
    return BesideModel(measure.kind, estimator.name, points, plug_in, store.dataset, members).combined(at_points)


@dataclass(frozen=True)
class _Estimator:
    measure: t.Measure
    summands: Sequence[Influence]
    store: FactorStore
    is_saved: bool
    """Whether a saved fit may keep its estimates, which it may not for the rows of a table."""
    uses_fold_rules: bool
    """Whether each row gets the rule of a policy that was learned without its fold."""

    @property
    def name(self) -> str:
        return estimator_of(self.summands)

    @cached_property
    def terms(self) -> list[t.Term]:
        return known_terms(self.summands)

    def at(self, known: Tensor) -> Debiased:
        """At some values of the known terms, [1 + terms, points]. The store keeps it."""
        digest = blake2b(known.cpu().numpy().tobytes(), digest_size=16).hexdigest()
        key = "validated_one_step" if self.uses_fold_rules else "one_step", _text(self.measure), digest
        return self.store.once(key, lambda: self._estimated(known), self.is_saved)

    def moves_with(self, known: Tensor, index: int, replicates: Tensor) -> Tensor:
        """[replicates, points]: how the measure follows the replicates of a known term that is itself estimated.

        If they take few values, as a median of levels does, it is found at each. Otherwise a central difference serves.
        """

        def at(values: Tensor) -> Tensor:
            moved = known.clone()
            moved[index] = values
            return self.at(moved).value

        levels, which = replicates.unique(return_inverse=True)
        if len(levels) <= FEW_VALUES:
            moves = torch.stack([at(level) for level in levels]).gather(0, which) - at(known[index])
        else:
            step = DIFFERENCE_STEP * replicates.std(0)
            moves = (at(known[index] + step) - at(known[index] - step)) / (2 * step) * (replicates - known[index])
        return moves.nan_to_num(0, 0, 0)

    def _estimated(self, known: Tensor) -> Debiased:
        nuisances = nuisances_for(self.measure, self.summands, self.store, self.uses_fold_rules)
        points_at_once = 1 if self.measure.kind == "quantile" else max(1, MAX_HELD // len(nuisances.dataset))
        parts = []
        for chunk in known.split(points_at_once, 1):
            summands = [self._summand(summand, nuisances, chunk, known.shape[1]) for summand in self.summands]
            parts.append(reduce(_sum, summands))
        estimate = _joined(parts, partial(torch.cat, dim=-1))
        moves = torch.where(estimate.has("skewed"), with_long_tail(estimate.moves), estimate.moves)
        estimate = replace(estimate, moves=moves)
        estimate.checks[LACKS_ROWS] = torch.full_like(estimate.value, not self.store.has_rows, dtype=torch.bool)
        return estimate

    def _summand(self, influence: Influence, nuisances: Nuisances, known: Tensor, sweep_size: int) -> Debiased:
        """Where bias is left, the fits behind it are made again with more capacity.

        No test sees all of a bias, so the interval allows for as much again as added capacity has taken out, whether
        the test has asked for it or the learners have. That is a heuristic, in the spirit of Richardson extrapolation.
        """
        terms: Mapping[t.Term, Tensor] = dict(zip(self.terms, known[1:], strict=True))
        summand = Summand(self.measure.kind, influence, nuisances, terms, known.shape[1], sweep_size)
        estimate = self._estimate(summand)
        leaner = _with_lean_fits(summand)
        first_value = leaner.estimate().value if leaner else estimate.value
        if remedy := with_richer_fits(summand, estimate):
            richer, is_biased = remedy
            estimate = _joined([self._estimate(richer), estimate], lambda pair: pair[0].where(is_biased, pair[1]))
        if leaner or remedy:
            estimate = estimate.widened(spanned(estimate.value - first_value, nuisances.dataset))
        if influence.residuals and self.store.has_rows:
            estimate.checks["disagrees", influence.irrelevant] = summand.has_biased_residuals(influence.residuals)
        return estimate

    def _estimate(self, summand: Summand) -> Debiased:
        """The summand's estimate. If each fold has its own policy rule, it allows for the folds' dependence."""
        estimate, stages = summand.estimate(), summand.influence.stages
        steps = (step for stage in stages for _, step in stage.plan.every_step)
        if not (self.uses_fold_rules and any(isinstance(step, Apply) and step.name.startswith(RULE) for step in steps)):
            return estimate
        rotated = replace(summand, nuisances=summand.nuisances.with_next_rules()).estimate()
        return estimate.widened(fold_dependence(estimate.moves, rotated.moves, self.store.options.folds))


def with_richer_fits(summand: Summand, estimate: Debiased) -> tuple[Summand, Tensor] | None:
    """The summand with more capacity in each stage that has left bias, and the mask of the points where any has.

    A point that the model is to answer needs no such fits.
    """
    is_debiased = estimate.checks[UNSUPPORTED] == 0
    remainders = {name: where & is_debiased for (kind, name), where in estimate.checks.items() if kind == "remainder"}
    biased = {name: where for name, where in remainders.items() if where.any()}
    if not biased:
        return None
    stages = [stage for stage in summand.influence.stages if stage.expected and stage.nodes[-1] in biased]
    keys = {key for stage in stages for key in (*stage.factors, *stage.propensities)}
    richer = summand.nuisances.once(frozenset(keys), lambda: replace(summand.nuisances, high_capacity=keys))
    return replace(summand, nuisances=richer), reduce(torch.logical_or, biased.values())


def _with_lean_fits(summand: Summand) -> Summand | None:
    """The summand without added capacity in each stage where both fits have needed some. None if there is no such."""
    nuisances, keys = summand.nuisances, set[FactorKey]()
    for stage in summand.influence.stages if nuisances.store.has_rows else ():
        propensities = [key for key in stage.propensities if nuisances.is_grown(key)]
        outcomes = [key for key in stage.factors if propensities and nuisances.is_grown(key)]
        if outcomes:
            keys.update(outcomes, propensities)
    return replace(summand, nuisances=replace(nuisances, fixed_capacity=keys)) if keys else None


def known_terms(summands: Sequence[Influence]) -> list[t.Term]:
    """The terms that the summands' plans take as known, in the order of their text."""
    steps = [step for stage in _every_stage(summands) for _, step in stage.plan.every_step]
    terms = {step.term for step in steps if isinstance(step, Known)} | {summand.probability for summand in summands}
    return sorted(filter(None, terms), key=_text)


def nuisances_for(
    measure: t.Measure, summands: Sequence[Influence], store: FactorStore, uses_fold_rules: bool
) -> Nuisances:
    """The fits and the records for a measure's summands."""
    dataset = _dataset(summands, store)
    named = t.names_in(measure, ())
    return Nuisances(store, dataset, named, _mean_only_factors(summands), rule_offset=0 if uses_fold_rules else None)


def _every_stage(summands: Sequence[Influence]) -> list[Stage]:
    """The summands' stages, with those that only test the residuals."""
    return [stage for summand in summands for stage in (*summand.stages, summand.residuals) if stage]


def _mean_only_factors(summands: Sequence[Influence]) -> set[FactorKey]:
    """The factors whose shape no stage reads. One fit must serve all the stages, for their errors to cancel."""
    stages = _every_stage(summands)
    means = {key for stage in stages for key in stage.plan.factors}
    for stage in stages:
        means -= {*stage.plan.shaped, *stage.ratios, *stage.propensities}
    return means


def _dataset(summands: Sequence[Influence], store: FactorStore) -> Dataset:
    """The records to work on. All cells are imputed, but for those of a node corrected given its own predictors."""
    for stage in (stage for summand in summands for stage in summand.stages):
        weighted = {key.target for key in stage.factors if store.is_own(key) and stage.expected}
        if not store.dataset.showing([], set(stage.plan.cells) - weighted).all():
            return store.full_dataset
    return store.dataset


def _sum(first: Debiased, second: Debiased) -> Debiased:
    total = _joined([first, second], lambda pair: torch.add(*pair), lambda pair: torch.maximum(*pair))
    # Summands that are the same but for rounding cancel, or an interval of no width would exclude 0.
    return replace(total, value=torch.where(total.value.abs() < 1e-12 * first.value.abs(), 0, total.value))


def _joined(parts: Sequence[Debiased], join: _Join, join_masks: _Join | None = None) -> Debiased:
    """Each tensor joined with its like. A part that lacks a check or a trait has it at no point."""
    nowhere = [torch.zeros_like(part.value, dtype=torch.bool) for part in parts]

    def masks(every: list[dict[Key, Tensor]]) -> dict[Key, Tensor]:
        keys, pairs = dict.fromkeys(chain(*every)), list(zip(every, nowhere, strict=True))
        return {key: (join_masks or join)([own.get(key, none) for own, none in pairs]) for key in keys}

    return Debiased(
        join([part.value for part in parts]),
        join([part.moves for part in parts]),
        masks([part.checks for part in parts]),
        join([part.smoothed for part in parts]),
        masks([part.traits for part in parts]),
    )


def _text(term: t.Term) -> str:
    """The term's text, less the numbers that tell sweep variables apart, which depend on the model's other queries."""
    return re.sub(r"#\d+", "", show(term))
