"""One pass over a query's term: every measure once, at one level of effort, with one scramble of the random numbers."""

from dataclasses import dataclass, field
from math import ceil, log2

import numpy as np
import torch
from torch import Tensor

from dcgl.compiler.records import Members
from dcgl.engine.mishaps import impossible
from dcgl.engine.runner import Knowns, Runner, knowns
from dcgl.engine.statistics import Tally, quantile, tally
from dcgl.model import terms as t
from dcgl.model.arithmetic import evaluate
from dcgl.planner.plan import Draw, Mechanism, Plan, Strategy
from dcgl.planner.sweeps import Points, Rows, axis_of, row_events, variables_in

BATCHES = 8
"""How many independent scrambles give the Monte Carlo error."""
MAX_WORK = 2**24
"""The most draws of nodes for one measure in one batch, counted over members and points."""
MAX_PARTICLES = 2**20
FEW_DRAWS = 100
FEW_ROWS = 10

Shares = dict[tuple[str, str], Tensor]
"""For each check and node, the share of the population that fails it, point by point."""


@dataclass(frozen=True)
class Trace:
    """What one Monte Carlo estimate looked like. Tensors are [points], for the members of the fit itself."""

    measure: t.Measure
    points: Points
    value: Tensor
    spread: Tensor
    effective: Tensor
    particles: int
    is_capped: bool


@dataclass
class Evaluation:
    runner: Runner
    members: Members
    seed: int
    effort: int = 0
    draws: int | None = None
    guards: bool = False
    exact: dict[int, tuple[Tensor, Shares, int]] = field(default_factory=dict)
    """Measures that took no random numbers, by their turn, for other passes with the same members to use again."""
    traces: list[Trace] = field(default_factory=list)
    work: int = 0
    """Draws of nodes for each member."""
    _turn: int = 0

    def value(self, term: t.Term, points: Points, shares: Shares) -> Tensor:
        """The term as [members or 1, points or 1]. Adds to `shares` what its measures find."""

        def leaf(each: t.Term) -> Tensor:
            match each:
                case t.Swept(name):
                    return torch.from_numpy(points.values[name])[None]
                case t.Field(row, node):
                    return torch.from_numpy(points.cells(row, node))[None]
                case t.Param(name):
                    return self.runner.module.param(name, self.members)[:, None]
                case t.Reduce():
                    return self._reduce(each, points, shares)
            assert isinstance(each, t.Measure)
            distinct, which = points.distinct(variables_in(each))
            value, found = self._cached(each, distinct)
            merge(shares, {key: share[which] for key, share in found.items()})
            return value[:, which]

        return torch.atleast_2d(evaluate(torch, term, leaf))

    def axis(self, sweep: t.Sweep) -> list[t.Level] | Rows:
        def model_quantile(node: str, probability: float) -> float:
            args = t.Var(node, span=sweep.span), t.Const(probability, span=sweep.span)
            measure = t.Measure("quantile", args, span=sweep.span)
            return float(Evaluation(self.runner, Members(self.members.folds), 0, 3).value(measure, Points(), {})[0])

        return axis_of(sweep, self.runner.module.study, model_quantile)

    def guard(self, strategy: Strategy, points: Points) -> Shares:
        """What the data lacks for this measure, and which of the shapes that it rests on fit the data poorly."""
        plan, members = strategy.plan, Members(self.members.folds)
        factors = self.runner.module.factors_for(plan.factors)
        shaped = {
            step.args[0]
            for step in plan.steps.values()
            if isinstance(step, Draw) or getattr(step, "kind", "mean") != "mean"
        }
        keys = [step.factor for number in shaped if isinstance(step := plan.steps[number], Mechanism) and step.factor]
        shares: Shares = {
            ("misfit", key.target): torch.ones(points.size) for key in sorted(keys) if factors[key].quality.misfit
        }
        if guard := strategy.guard:
            inner = Evaluation(self.runner, members, self.seed)
            known = knowns(guard.plan, lambda term: inner.value(term, points, {}))
            repeats, _ = inner._repeats(guard.plan, points.size, start=4096)
            parts = self.runner.outcomes(guard.plan, members, known, points.size, repeats, self.seed)
            means = [
                torch.stack(tally(each).means).mean(1).expand(-1, where.stop - where.start) for where, each in parts
            ]
            shares |= dict(zip(guard.checks, torch.cat(means, 1).nan_to_num(), strict=True))
        return shares

    def _cached(self, measure: t.Measure, points: Points) -> tuple[Tensor, Shares]:
        turn, traces = self._turn, len(self.traces)
        if turn in self.exact:
            value, shares, self._turn = self.exact[turn]
            return value, shares
        self._turn += 1
        value = torch.empty(self.members.size, points.size, dtype=torch.float64)
        shares = {}
        for rows, indices in points.by_pattern(row_events(measure)):
            found: Shares = {}
            value[:, indices] = self._measure(measure, self.runner.strategy(measure, rows), points.take(indices), found)
            for key, share in found.items():
                shares.setdefault(key, torch.zeros(points.size))[indices] = share.float()
        if len(self.traces) == traces:
            self.exact[turn] = value, shares, self._turn
        return value, shares

    def _measure(self, measure: t.Measure, strategy: Strategy, points: Points, shares: Shares) -> Tensor:
        plans = [strategy.plan, *([strategy.evidence] if strategy.evidence else [])]
        known: Knowns = {}
        for plan in plans:
            known |= knowns(plan, lambda term: self.value(term, points, shares))
        repeats, is_capped = self._repeats(strategy.plan, points.size)
        value, spread, joint = self._statistic(measure, strategy.plan, known, points.size, repeats)
        given = joint
        if strategy.evidence:
            size = self._repeats(strategy.evidence, points.size)[0]
            given = self._statistic(measure, strategy.evidence, known, points.size, size)[2]
            value = joint.log_total - given.log_total
            value, spread = (
                (value, torch.ones_like(value)) if measure.kind == "logdensity" else (value.exp(), value.exp())
            )

        fit = slice(self.members.folds)
        centre = middle(value[fit], jumps=measure.kind == "quantile")
        value = torch.cat([centre.expand(self.members.folds, -1), value[self.members.folds :]])
        if not plans[-1].is_random and (empty := (given.log_total[fit] == -torch.inf).all(0)).any():
            raise impossible(measure, points, int(empty.int().argmax()), bool(plans[-1].cells))
        if any(plan.is_random for plan in plans):
            particles = self.runner.strata(strategy.plan, self.members) * repeats
            # A density of 0 takes no draws to establish; it is the evidence that must be seen.
            effective = torch.where(joint.effective > 0, joint.effective, given.effective)[fit].mean(0)
            effective = torch.where((effective < particles / 2) & strategy.plan.is_weighted, effective, torch.inf)
            self.traces.append(Trace(measure, points, centre, spread[fit].mean(0), effective, particles, is_capped))
            merge(shares, {("draws", ""): (effective * BATCHES < FEW_DRAWS).double()})
        elif strategy.plan.cells and strategy.plan.is_weighted:
            merge(shares, {("rows", ""): (given.effective_rows[fit].mean(0) < FEW_ROWS).double()})
        if self.guards:
            merge(shares, self.guard(strategy, points))
        return value

    def _statistic(
        self, measure: t.Measure, plan: Plan, known: Knowns, size: int, repeats: int
    ) -> tuple[Tensor, Tensor, Tally]:
        """The measure's value, the spread of what it averages, and the weights' totals."""
        self.work += (
            size * self.runner.strata(plan, self.members) * repeats * _cost(plan) * (BATCHES if plan.is_random else 1)
        )
        parts = []
        for where, outcomes in self.runner.outcomes(plan, self.members, known, size, repeats, self.seed):
            kept = list(outcomes) if measure.kind == "quantile" else []
            sums = tally(kept or outcomes)
            value = spread = sums.log_total
            if plan.outputs:
                variance = sums.variances[0]
                value, spread = {"var": (variance, variance), "sd": (variance.sqrt(),) * 2}.get(
                    measure.kind, (sums.means[0], variance.sqrt())
                )
            if kept:
                value = quantile(kept, torch.stack([each.outputs[1].amax(-1) for each in kept]).amax(0))
            columns = (value, spread, sums.log_total, sums.effective, sums.effective_rows)
            parts.append(torch.stack([each.expand(self.members.size, where.stop - where.start) for each in columns]))
        value, spread, log_total, effective, effective_rows = torch.cat(parts, 2)
        return value, spread, Tally(log_total, [], [], effective, effective_rows)

    def _repeats(self, plan: Plan, size: int, start: int | None = None) -> tuple[int, bool]:
        """How many draws each row and branch gets, and whether more effort would get it no more."""
        if not plan.is_random:
            return 1, True
        strata = self.runner.strata(plan, self.members)
        if self.draws:
            return ceil(self.draws / BATCHES / strata), True
        start = start or (256 if self.members.folds > 1 else 8192)
        least = 32 if any(draw.bounds for draw in plan.draws) or plan.filters else 2
        first = _power_of_two(max(least, min(start, 128 * start / size)) / strata)
        most = _power_of_two(min(MAX_PARTICLES, MAX_WORK / (self.members.size * size * _cost(plan))) / strata)
        return max(first, min(first << self.effort, most)), first << self.effort >= most

    def _reduce(self, term: t.Reduce, points: Points, shares: Shares) -> Tensor:
        inner, weights = points, torch.ones(1, 1, dtype=torch.float64)
        axes = [self.axis(sweep) for sweep in term.sweeps]
        for sweep, axis in zip(term.sweeps, axes, strict=True):
            inner = inner.crossed(sweep, axis)
            weights = (weights[:, :, None] * self._weights(axis, resampled=term.kind == "mean")[:, None]).flatten(1)
        found: Shares = {}
        values = self.value(term.body, inner, found).expand(-1, inner.size).unflatten(1, (points.size, -1))
        merge(shares, {key: over_sweeps(share.view(points.size, -1), axes) for key, share in found.items()})
        if term.kind in ("sum", "mean"):
            total = (values * weights[:, None]).sum(2)
            return total if term.kind == "sum" else total / weights.sum(1, keepdim=True)
        best, place = values.min(2) if term.kind.endswith("min") else values.max(2)
        if not term.kind.startswith("arg"):
            return best
        axis, swept = axes[0], inner.values[term.sweeps[0].name][: values.shape[2]]
        labels = axis.table.positions.astype(np.float64) if isinstance(axis, Rows) and axis.table else swept
        return torch.where(best.isnan(), best, torch.from_numpy(labels)[place])

    def _weights(self, axis: list[t.Level] | Rows, resampled: bool) -> Tensor:
        """What each value of a sweep counts for. A mean over the model's own rows shares in their sampling error."""
        if not isinstance(axis, Rows):
            return torch.ones(1, len(axis), dtype=torch.float64)
        assert axis.table is not None
        weights = torch.from_numpy(axis.table.counts * axis.table.survey)[None]
        if not (resampled and self.members.rounds and axis.table is self.runner.module.study.table):
            return weights
        records = self.runner.module.records
        totals = records.totals(records.distinct_of_record, self.members)
        return weights * (totals / totals[0])[:, records.distinct_of_row]


def merge(shares: Shares, found: Shares) -> None:
    for key, share in found.items():
        shares[key] = shares[key].maximum(share.float()) if key in shares else share.float()


def over_sweeps(shares: Tensor, axes: list[list[t.Level] | Rows]) -> Tensor:
    """[outer points, these sweeps' points] to [outer points]: the mean over rows, and the worst of other values."""
    shares = shares.unflatten(
        1, [len(axis.pattern_of) if isinstance(axis, Rows) else len(axis) for axis in axes] or [1]
    )
    for index, axis in enumerate(axes, 1):
        if isinstance(axis, Rows) and axis.table:
            weights = torch.from_numpy(axis.table.counts * axis.table.survey)
            shares = (shares.movedim(index, -1).double() @ (weights / weights.sum())).unsqueeze(index)
    return shares.flatten(1).amax(1)


def middle(values: Tensor, jumps: bool) -> Tensor:
    """The mean over the first axis. If the values move in jumps, as a quantile of counts does, one of them instead."""
    mean, median = values.nanmean(0), values.nanmedian(0).values
    agree = (values == median).sum(0)
    return torch.where(agree > (1 if jumps else len(values) - 1), median, mean)


def _cost(plan: Plan) -> int:
    return max(1, sum(isinstance(step, Mechanism) for step in plan.steps.values()))


def _power_of_two(number: float) -> int:
    return 1 << max(0, ceil(log2(max(number, 1))))
