"""A measure's plug-in value: how many particles its plan gets at one level of effort, and the statistic of those.

The budgets and the first numbers of draws are heuristics, which trade time for precision.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from math import ceil, log2

import torch
from torch import Tensor

from dcgl.engine.checks import Checks, impossible, merge
from dcgl.engine.cost import cost_of
from dcgl.engine.execution import Outcome
from dcgl.engine.importance_sampling import LEAST_PARTICLES, Efficiency, adapt
from dcgl.engine.moments import quantile, weighted_moments
from dcgl.engine.proposals import ImportanceProposal
from dcgl.engine.row_subsets import DRAWS_PER_ROW, SCRAMBLES
from dcgl.engine.runner import Knowns, Runner, at, knowns
from dcgl.model import terms as t
from dcgl.nn.members import Members
from dcgl.parallel import parallel_map
from dcgl.planner.plan import Plan
from dcgl.planner.sweeps import Points

MAX_WORK = 2**24
"""The most draws of nodes for one measure in one scramble, counted over members and points."""
MAX_PARTICLES = 2**20
FEW_DRAWS, FEW_ROWS = 100, 10
"""Under these effective sample sizes, a result is flagged."""
MIN_PARALLEL_WORK = 2**25
"""Fewer draws of nodes than this take less time than sending the factors to a worker."""


@dataclass(frozen=True)
class Effort:
    """How much work one pass may do, and with which random numbers."""

    members: Members
    seed: int
    level: int = 0
    """Each level doubles the draws."""
    draws: int | None = None
    """The number of draws, if the user has fixed it."""
    chunks: int = 1
    """How many chunks of a sweep share the budget."""
    scrambles: int = SCRAMBLES
    """How many passes there are. With fewer than `SCRAMBLES`, each takes more draws to make up."""

    def repeats(self, plan: Plan, strata: int, points: int, cost: int) -> tuple[int, bool]:
        """How many draws each row and branch gets, and whether more effort would get it no more.

        `cost` is that of one particle at one point, for all the members.
        """
        if not any(draw.uniforms for draw in plan.draws):
            return 1, True
        if self.draws:
            return ceil(self.draws / self.scrambles / strata), True
        points *= self.chunks
        # Replicates share their draws with the fit, so that most of the noise cancels in how far they are from it.
        start = 8192 if self.members.folds == 1 else 32 if self.members.rounds and not plan.has_varying_weights else 128
        least = 32 if any(draw.bounds for draw in plan.draws) or plan.filters else 2
        first = _power_of_two(max(least, min(start, 128 * start / points)) / strata)
        most = _power_of_two(min(MAX_PARTICLES, MAX_WORK / (points * cost)) / strata)
        return max(first, min(first << self.level, most)) * SCRAMBLES // self.scrambles, first << self.level >= most

    def without_replicates(self, level: int) -> "Effort":
        return replace(self, members=Members(self.members.folds), level=level, draws=None, scrambles=SCRAMBLES)


@dataclass(frozen=True)
class Trace:
    """What one Monte Carlo estimate looked like. Tensors are [points], for the members of the fit itself."""

    measure: t.Measure
    points: Points
    value: Tensor
    spread: Tensor
    effective_size: Tensor
    """Infinite where the weights are nearly even."""
    particles: int
    is_capped: bool
    reads_subset: bool = False
    """Whether each scramble has read other rows."""
    copies: int = 1
    """How many members had random numbers of their own."""


@dataclass(frozen=True)
class Evaluated:
    """A term in one pass."""

    value: Tensor
    """[members or 1, points]"""
    checks: Checks
    traces: list[Trace]
    """Empty if it took no random numbers."""
    work: int
    """Draws of nodes for each member, over all the scrambles."""


@dataclass(frozen=True)
class _Statistics:
    """Tensors are [members, points]. Only the value, or a total that stands for it, has the replicates."""

    value: Tensor
    spread: Tensor
    """The standard deviation of what is averaged."""
    log_total: Tensor
    effective_size: Tensor
    effective_rows: Tensor
    particles: int
    is_capped: bool
    work: int


def plug_in(
    measure: t.Measure,
    plan: Plan,
    evidence: Plan | None,
    points: Points,
    runner: Runner,
    effort: Effort,
    known: Callable[[t.Term], Tensor],
) -> Evaluated:
    """The plan's statistic; or with a plan of the `evidence`, the ratio of their total weights, as for a density."""
    joint = given = _run(measure.kind, plan, knowns(plan, known), points.size, runner, effort)
    value, spread, work = joint.value, joint.spread, joint.work
    if evidence:
        given = _run(measure.kind, evidence, knowns(evidence, known), points.size, runner, effort)
        value, work = joint.log_total - given.log_total, work + given.work
        value, spread = (value, torch.ones_like(value)) if measure.kind == "logdensity" else (value.exp(),) * 2

    members = effort.members
    folds = effort.members.folds
    last = evidence or plan
    centre = central_value(value[:folds], jumps=measure.kind == "quantile")
    checks = Checks()
    traces = []
    if not last.is_random and (empty := (given.log_total[:folds] == -torch.inf).all(0)).any():
        raise impossible(measure, points, int(empty.int().argmax()), bool(last.cells))
    if plan.is_random or last.is_random:
        # A density of 0 takes no draws to establish; it is the evidence that must be seen.
        size = torch.where(joint.effective_size > 0, joint.effective_size, given.effective_size)[:folds].mean(0)
        size = torch.where((size < joint.particles / 2) & (plan.is_weighted | (size == 0)), size, torch.inf)
        is_capped = joint.is_capped and given.is_capped
        spread = spread[:folds].mean(0)
        layout = bool(runner.subset(plan, members) or runner.subset(last, members)), runner.copies(plan, members)
        traces.append(Trace(measure, points, centre, spread, size, joint.particles, is_capped, *layout))
        merge(checks, {("draws", ""): size * effort.scrambles < FEW_DRAWS})
    if plan.reads_rows and plan.is_weighted and measure.evidence:
        merge(checks, {("rows", ""): given.effective_rows[:folds].mean(0) < FEW_ROWS})
    return Evaluated(torch.cat([centre.expand(folds, -1), value[folds:]]), checks, traces, work)


def _run(kind: str, plan: Plan, known: Knowns, points: int, runner: Runner, effort: Effort) -> _Statistics:
    """Draws plainly, and from an adapted proposal at the points where plain draws do badly."""
    members, folds = effort.members, effort.members.folds
    strata = runner.strata(plan, members)
    every_point = torch.arange(points, device=runner.store.device)
    # A proposal is adapted once, and serves every scramble and every level of effort.
    searches = runner.proposals.setdefault((id(plan), points), [])
    adapted = next((search[1:] for search in searches if _alike(search[0], known)), None)
    extra = adapted[1].cost * len(adapted[0]) // points if adapted else 0
    cost = cost_of(plan, runner.store.factors_of(plan))
    repeats, is_capped = effort.repeats(plan, strata, points, members.size * cost + extra)
    if members.rounds and runner.subset(plan, members):
        repeats = max(repeats, DRAWS_PER_ROW)
    heights = [members.size, folds, folds if plan.outputs else members.size, folds, folds]
    columns = [every_point.new_empty(height, points, dtype=torch.float64) for height in heights]
    summarise = partial(_summarised, kind, plan, folds)

    def run(some: Tensor, proposal: ImportanceProposal | None = None) -> Efficiency:
        """Fills in the columns at some points."""
        here = known if len(some) == points else at(known, some)
        chunks = partial(runner.outcomes, plan, members, here, len(some), repeats, effort.seed, proposal)
        is_large = not plan.elimination and members.size * len(some) * strata * repeats * cost >= MIN_PARALLEL_WORK
        for where, statistics in parallel_map(summarise, chunks) if is_large else map(summarise, chunks()):
            for column, statistic in zip(columns, statistics, strict=True):
                column[:, where if len(some) == points else some[where]] = statistic[: len(column)]
        value, spread, _, effective_size, _ = (column[:folds].mean(0)[some] for column in columns)
        event = (value, spread) if kind == "P" and plan.outputs else None
        return Efficiency.of(effective_size, strata * repeats, event)

    if adapted is None:
        plain = run(every_point)
        if plan.is_random and strata * repeats >= LEAST_PARTICLES:
            before_trial = [column.clone() for column in columns]
            if adapted := adapt(plan, known, plain, runner, members, cost, run):
                searches.append((known, *adapted))
                columns[:] = before_trial
    elif len(adapted[0]) < points:
        run(every_point[~torch.isin(every_point, adapted[0])])
    if adapted and len(adapted[0]):
        run(*adapted)

    value, spread, log_total, effective_size, effective_rows = columns
    work = strata * repeats * cost + (plan.elimination.size if plan.elimination else 0)
    work *= points * (effort.scrambles if plan.is_random else 1)
    return _Statistics(value, spread, log_total, effective_size, effective_rows, strata * repeats, is_capped, work)


def _summarised(
    kind: str, plan: Plan, folds: int, chunk: tuple[slice, Iterator[Outcome]]
) -> tuple[slice, tuple[Tensor, ...]]:
    """The tensors of `_Statistics` at one chunk of points."""
    where, outcomes = chunk
    kept = list(outcomes) if kind == "quantile" else []
    moments = weighted_moments(kept or outcomes)
    value = spread = moments.log_total
    if plan.outputs:
        variance = moments.variances[0] if kind in ("var", "sd") else moments.variances[0][:folds]
        spread = variance if kind == "var" else variance.sqrt()
        value = quantile(kept) if kept else spread if kind in ("var", "sd") else moments.means[0]
    return where, (value, spread, moments.log_total, moments.effective_size, moments.effective_rows)


def _alike(first: Knowns, second: Knowns) -> bool:
    """A known value that is itself a measure differs a little from scramble to scramble."""
    return all(torch.isclose(first[key][0], second[key][0], rtol=0.01, equal_nan=True).all() for key in first)


def central_value(values: Tensor, jumps: bool) -> Tensor:
    """The mean over the first axis; or the median, if the values move in jumps, as a quantile of counts does."""
    if len(values) == 1:
        return values[0]
    mean, median = values.nanmean(0), values.nanmedian(0).values
    agree = (values == median).sum(0)
    return torch.where(agree > (1 if jumps else len(values) - 1), median, mean)


def _power_of_two(number: float) -> int:
    return 1 << ceil(log2(max(number, 1)))
