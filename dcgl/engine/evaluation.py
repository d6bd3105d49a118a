"""One pass over a term: every measure once, at one level of effort, with one scramble of the random numbers."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import cache, partial, reduce

import numpy as np
import torch
from torch import Tensor

from dcgl.engine.attribution import attributed
from dcgl.engine.checks import ESTIMATOR, Checks, merge, place
from dcgl.engine.debiasing import estimator as debiasing
from dcgl.engine.designs.follow_up import censored_with_exact_values, past_last_follow_up, quantile_within_follow_up
from dcgl.engine.designs.registry import ESTIMATORS
from dcgl.engine.designs.task import DesignTask
from dcgl.engine.guards import FEW_POINTS, guard_checks, poor_fits
from dcgl.engine.linear_programs import WORK_PER_PROGRAM, sharp_bound
from dcgl.engine.plug_in import Effort, Evaluated, Trace, plug_in
from dcgl.engine.reductions import Axis, Grid, reduced
from dcgl.engine.runner import Runner
from dcgl.estimation.instruments import WEAK_BELOW
from dcgl.identify.events import RowNodes
from dcgl.model import terms as t
from dcgl.model.arithmetic import evaluate
from dcgl.planner.estimand import Extreme, Slope
from dcgl.planner.influence.derivation import PLUG_IN
from dcgl.planner.plan import Strategy
from dcgl.planner.policies import validated_policies
from dcgl.planner.sweeps import Points, axis_of, row_events, variables_in
from dcgl.units.tensors import torch_on


@dataclass(frozen=True)
class TermCache:
    """Evaluated terms, for the other passes and chunks of a query to use again."""

    constant: dict[Hashable, Evaluated] = field(default_factory=dict)
    """Those that read no variable of a sweep."""
    swept: dict[Hashable, Evaluated] = field(default_factory=dict)
    """Those at the points of one chunk. They go with the chunk, so that memory stays flat."""

    def for_chunk(self) -> "TermCache":
        return TermCache(self.constant)


@dataclass
class Evaluation:
    """Evaluates terms as [members, points]. `_estimate` chooses between a measure's debiased and plug-in values."""

    runner: Runner
    effort: Effort
    guards: bool = False
    """Whether to check that the data supports each measure."""
    cache: TermCache = field(default_factory=TermCache)
    traces: list[Trace] = field(default_factory=list)
    """The Monte Carlo summary of each plan so far that has drawn random numbers."""
    work: int = 0
    """The draws of nodes so far, which count against the budget."""

    def value(self, term: t.Term, points: Points, checks: Checks) -> Tensor:
        """The term as [members or 1, points or 1]. Adds to `checks` what its measures find."""
        members, store = self.effort.members, self.runner.store

        @cache
        def leaf(part: t.Term) -> Tensor:
            match part:
                case t.Swept(name):
                    return torch.as_tensor(points.values[name], device=store.device)[None]
                case t.Field(row, node):
                    return torch.as_tensor(points.cells(row, node), device=store.device)[None]
                case t.Param(name):
                    return store.param(name, members)[:, None]
                case Slope(cause):
                    slope = store.slope(part)
                    of_slope = {
                        ("weak", cause): slope.first_stage_f < WEAK_BELOW,
                        ("rejected", slope.claim): slope.is_rejected,
                        (ESTIMATOR, Slope.estimator): True,
                    }
                    merge(checks, {key: slope.members.new_full((points.size,), it) for key, it in of_slope.items()})
                    return slope.members[: members.size, None]
            distinct, which = points.distinct(_variables_in(part))
            evaluated = self._cached(part, distinct)
            merge(checks, {key: share[which] for key, share in evaluated.checks.items()})
            return evaluated.value if distinct is points else evaluated.value[:, which]

        return torch.atleast_2d(evaluate(torch_on(store.device), term, leaf))

    def axis(self, sweep: t.Sweep) -> Axis:
        """The values of a sweep variable. They are the same in every pass."""

        def model_quantile(node: str, probability: float) -> float:
            args = t.Var(node, span=sweep.span), t.Const(probability, span=sweep.span)
            fixed = Evaluation(self.runner, replace(self.effort.without_replicates(3), seed=0))
            return float(fixed.value(t.Measure("quantile", args, span=sweep.span), Points(), {})[0])

        return axis_of(sweep, self.runner.store.declared, model_quantile)

    def untargeted(self, measure: t.Measure, points: Points) -> Tensor:
        """[members, points]: a measure under the model as it was fitted, with no correction."""
        return self._plug_in(measure, self.runner.strategy(measure, {}), points, targeted=False)[0]

    def guarded(self, strategy: Strategy, points: Points) -> Checks:
        """The checks of overlap and of the data's range that a measure fails, if this pass is to run them."""
        if not self.guards:
            return {}
        inner = Evaluation(self.runner, self.effort.without_replicates(4 if points.size <= FEW_POINTS else 0))
        return guard_checks(strategy, points.size, self.runner, inner.effort, lambda it: inner.value(it, points, {}))

    def fit_checks(self, strategy: Strategy, points: Points) -> Checks:
        """Which of the fits that a measure's plans rest on are poor."""
        store = self.runner.store
        keys = [key for plan in strategy.plans for key in poor_fits(plan, store)] if self.guards else []
        return dict.fromkeys(keys, torch.ones(points.size, device=store.device))

    def _cached(self, term: t.Term, points: Points) -> Evaluated:
        """The term, evaluated once for all that can share it.

        One that takes no random numbers serves every pass, and one that reads no sweep variable serves every chunk.
        """
        sharers = 1 if points.values else self.effort.chunks
        effort = replace(self.effort, chunks=self.effort.chunks // sharers)
        entries = self.cache.swept if points.values else self.cache.constant
        exact = term, effort.members, *((name, values.tobytes()) for name, values in points.values.items())
        guarded, unguarded = (exact, True), (exact, self.guards)
        drawn = unguarded, effort, self.runner.turn
        if not (evaluated := entries.get(guarded) or entries.get(unguarded) or entries.get(drawn)):
            runner = replace(self.runner, proposals={}) if sharers > 1 else self.runner
            evaluated = Evaluation(runner, effort, self.guards, self.cache)._evaluated(term, points)
            if sharers > 1 or not evaluated.traces:
                entries[drawn if evaluated.traces else unguarded] = evaluated
        self.traces += evaluated.traces
        self.work += evaluated.work // sharers
        return evaluated

    def _evaluated(self, term: t.Term, points: Points) -> Evaluated:
        match term:
            case t.Attribution():
                return attributed(term, points, self.runner, self.effort, self.guards)
            case t.Reduce():
                grid = Grid.of(term, points, self.axis)
                body = partial(self._chunk, term.body)
                value, checks = reduced(grid, body, self.runner.store, self.effort.members)
            case t.Measure():
                value, checks = self._where_known(term, points, partial(self._measure, term))
            case t.DesignTerm():
                value, checks = self._where_known(term, points, partial(self._design, term))
            case Extreme():
                value, checks = self._where_known(term.measure, points, partial(self._bound, term))
        return Evaluated(value, checks, self.traces, self.work)

    def _chunk(self, term: t.Term, points: Points, checks: Checks, among: int) -> Tensor:
        """The value in one of so many chunks, which share the budget."""
        effort = replace(self.effort, chunks=self.effort.chunks * among)
        chunk = replace(self, effort=effort, cache=self.cache.for_chunk() if among > 1 else self.cache)
        value = chunk.value(term, points, checks)
        self.work = chunk.work
        return value

    def _where_known(
        self, measure: t.Term, points: Points, find: Callable[[Points], tuple[Tensor, Checks]]
    ) -> tuple[Tensor, Checks]:
        """A measure has no value where it reads a cell that is missing."""
        if len(known := np.flatnonzero(points.have(measure))) == points.size:
            return find(points)
        value = self._empty(points).fill_(torch.nan)
        checks = Checks()
        if len(known):
            value[:, known], own_checks = find(points.take(known))
            place(checks, own_checks, known, points.size)
        return value, checks

    def _bound(self, term: Extreme, points: Points) -> tuple[Tensor, Checks]:
        self.work += WORK_PER_PROGRAM * points.size
        return sharp_bound(term, points, self.runner, self.effort.members, lambda known: self.value(known, points, {}))

    def _design(self, term: t.DesignTerm, points: Points) -> tuple[Tensor, Checks]:
        runner = self.runner
        other = partial(self.value, points=Points(), checks={})
        task = DesignTask(points, runner.store, self.effort.members, runner.summaries, runner.is_diagnosis, other)
        value, checks = ESTIMATORS[type(term)](term, task)
        return value, checks | {(ESTIMATOR, term.estimator): torch.ones(points.size, device=runner.store.device)}

    def _measure(self, measure: t.Measure, points: Points) -> tuple[Tensor, Checks]:
        """Rows that lack different cells give different evidence, so each pattern of them has a strategy of its own."""
        value = self._empty(points)
        checks = Checks()
        for rows, indices in points.by_pattern(row_events(measure)):
            columns = indices if len(indices) < points.size else slice(None)
            value[:, columns], own_checks = self._estimate(measure, rows, points.take(indices))
            place(checks, own_checks, indices, points.size)
        merge(checks, past_last_follow_up(measure, points, self.runner.store))
        return value, checks

    def _estimate(self, measure: t.Measure, rows: RowNodes, points: Points) -> tuple[Tensor, Checks]:
        """A measure as [members, points]: debiased if that can be done, and otherwise the plug-in value."""
        strategy = self.runner.strategy(measure, rows)
        checks = Checks()
        plugged_in = partial(self._plug_in, measure, strategy)
        known = partial(self.value, points=points, checks=checks)
        store, members, uses_fold_rules = self.runner.store, self.effort.members, self.runner.uses_fold_rules
        debiased = debiasing.estimate(measure, rows, points, store, members, known, plugged_in, uses_fold_rules)
        value, own_checks = debiased or plugged_in(points)
        if not (debiased or rows) and any(plan.weight_factors and plan.factors for plan in strategy.plans):
            checks["solved", ""] = torch.ones_like(value[0])
        if store.planner_for(()).is_about_one_unit(measure, rows, store.options):
            checks["unsupported", ""] = torch.ones_like(value[0])
        for name in () if debiased or rows else censored_with_exact_values(strategy, self.runner.store):
            checks["exact", name] = torch.ones_like(value[0])
        for name in validated_policies(measure, store.study.graph) if (ESTIMATOR, PLUG_IN) in own_checks else ():
            checks["optimistic", name] = own_checks[ESTIMATOR, PLUG_IN]
        merge(checks, own_checks)
        merge(checks, self.guarded(strategy, points))
        if measure.kind == "quantile":
            value = quantile_within_follow_up(measure, value, self.runner.store, known, checks)
        self.work += points.size if debiased else 0
        return value, checks

    def _plug_in(
        self, measure: t.Measure, strategy: Strategy, points: Points, targeted: bool = True, traced: bool = True
    ) -> tuple[Tensor, Checks]:
        """The measure under the fitted model, with the checks on the fits that it rests on.

        Only if it is `traced` is its Monte Carlo error measured, which may call for further draws.
        """
        runner = replace(self.runner, is_targeted=targeted)
        summands = []
        checks = self.fit_checks(strategy, points)
        if any(plan.factors or plan.cells for plan in strategy.plans):
            checks[ESTIMATOR, PLUG_IN] = torch.ones(points.size, device=runner.store.device)
        known = partial(self.value, points=points, checks=checks)
        for plan in strategy.plans:
            summand = plug_in(measure, plan, strategy.evidence, points, runner, self.effort, known)
            summands.append(summand.value)
            merge(checks, summand.checks)
            self.traces += summand.traces if traced else []
            self.work += summand.work
        return reduce(torch.add, summands), checks

    def _empty(self, points: Points) -> Tensor:
        return torch.empty(self.effort.members.size, points.size, dtype=torch.float64, device=self.runner.store.device)


def _variables_in(term: t.Term) -> set[str]:
    """With those that only a bound reads, whose measure is none of its children."""
    bounded = (part.measure for part in t.walk(term) if isinstance(part, Extreme))
    return variables_in(term).union(*map(variables_in, bounded))
