"""The draws of a `sample` query. Under evidence they come by sampling-importance-resampling (Rubin 1988)."""

from dataclasses import dataclass
from math import ceil

import torch
from torch import Tensor

from dcgl.engine.checks import Checks, impossible, merge, place
from dcgl.engine.cost import cost_of
from dcgl.engine.evaluation import Evaluation
from dcgl.engine.execution import Execution
from dcgl.engine.importance_sampling import LEAST_PARTICLES, Efficiency, adapt
from dcgl.engine.particles import independent, inverse_cdf
from dcgl.engine.plug_in import FEW_DRAWS
from dcgl.engine.proposals import ImportanceProposal
from dcgl.engine.runner import Knowns, Runner, at, knowns
from dcgl.model import terms as t
from dcgl.nn.members import Members
from dcgl.nn.seeds import generator, uniform
from dcgl.planner.plan import Plan
from dcgl.planner.sweeps import Points, row_events

POOL = 10
"""The draws are resampled from a pool whose effective size is this many times their number, so that few repeat."""
MAX_POOL = 2**22


def sample(
    measure: t.Measure, points: Points, evaluation: Evaluation, draws: int, synthetic: bool
) -> tuple[Tensor, Checks]:
    """[expressions, points, draws]. The members of the fit take equal parts."""
    runner = evaluation.runner
    members = evaluation.effort.members
    checks = Checks()
    table = torch.empty(len(measure.args), points.size, draws, dtype=torch.float64, device=runner.store.device)
    rng = generator(evaluation.effort.seed, "sample")
    width = max(1, 2**14 // max(draws, FEW_DRAWS))
    for rows, indices in points.by_pattern(row_events(measure)):
        strategy = runner.strategy(measure, rows, synthetic)
        here = points.take(indices)
        own_checks = evaluation.guarded(strategy, here) | evaluation.fit_checks(strategy, here)
        effective_size = table.new_empty(here.size)
        known = knowns(strategy.plans[0], lambda term: evaluation.value(term, here, own_checks))  # noqa: B023
        for start in range(0, here.size, width):
            where = slice(start, min(here.size, start + width))
            table[:, indices[where]], effective_size[where], tried = _draw(
                strategy.plans[0], runner, members, at(known, where), where.stop - start, draws, rng
            )
            if (empty := effective_size[where] == 0).any():
                raise impossible(measure, here, start + int(empty.int().argmax()), draws=tried)
        merge(own_checks, {("draws", ""): effective_size < max(draws, FEW_DRAWS)})
        place(checks, own_checks, indices, points.size)
    return table, checks


@dataclass(frozen=True)
class _WeightedDraws:
    values: Tensor
    """[expressions, points, draws]"""
    weights: Tensor
    is_weighted: bool

    @property
    def effective_size(self) -> Tensor:
        return (self.weights.sum(1) ** 2 / (self.weights**2).sum(1)).nan_to_num()

    @property
    def efficiency(self) -> Efficiency:
        return Efficiency.of(self.effective_size, self.weights.shape[1])

    def picked(self, indices: Tensor) -> Tensor:
        return self.values.gather(2, indices.expand(len(self.values), -1, -1))


def _draw(
    plan: Plan, runner: Runner, members: Members, known: Knowns, size: int, draws: int, rng: torch.Generator
) -> tuple[Tensor, Tensor, int]:
    """The draws at `size` points, and the effective and the actual size of their pool, which grows until it will do."""
    per_member = max(2, ceil(draws / members.size))
    wanted = POOL * max(draws, FEW_DRAWS)
    most = max(per_member, MAX_POOL // (members.size * size))
    adapted = None

    def pool_at(points: Tensor, proposal: ImportanceProposal | None = None) -> _WeightedDraws:
        return _pool(plan, runner, members, at(known, points), (len(points), per_member), rng, proposal)

    while True:
        pool = pool_at(torch.arange(size, device=runner.store.device))
        tried = per_member * members.size
        if not pool.is_weighted and pool.effective_size.all():
            order = uniform(pool.weights.shape, rng, pool.weights.float()).argsort(1)
            return pool.picked(order[:, :draws]), pool.effective_size * torch.inf, tried
        if adapted is None and tried >= LEAST_PARTICLES:
            cost = cost_of(plan, runner.store.factors_of(plan))
            adapted = adapt(plan, known, pool.efficiency, runner, members, cost, lambda *it: pool_at(*it).efficiency)
        if adapted and len(adapted[0]):
            better = pool_at(*adapted)
            pool.values[:, adapted[0]], pool.weights[adapted[0]] = better.values, better.weights
        least = float(pool.effective_size.min())
        if least >= wanted or per_member >= most:
            picks = inverse_cdf(pool.weights, uniform((size, draws), rng, pool.weights))
            return pool.picked(picks), pool.effective_size, tried
        per_member = min(most, ceil(per_member * min(64, 1.2 * wanted / max(1, least))))


def _pool(
    plan: Plan,
    runner: Runner,
    members: Members,
    known: Knowns,
    size: tuple[int, int],
    rng: torch.Generator,
    proposal: ImportanceProposal | None,
) -> _WeightedDraws:
    """`size` is the points, and the draws at each for each member."""
    points, per_member = size
    factors = runner.store.factors_of(plan)
    population = runner.population(plan, members)
    chunk = max(2, runner.chunk(plan) // (members.size * points))
    values = []
    log_weights = []
    is_weighted = False
    for start in range(0, per_member, chunk):
        shape = members.size, points, min(chunk, per_member - start)
        particles = independent(plan, population, shape, rng, proposal)
        outcome = Execution(plan, factors, runner.store, members, known, particles).run()
        values.append(torch.stack([output.expand(shape) for output in outcome.outputs]))
        log_weights.append(outcome.log_weight.expand(shape))
        is_weighted |= outcome.is_weighted
    weights = torch.cat(log_weights, 2).softmax(2).nan_to_num().transpose(0, 1).flatten(1)
    return _WeightedDraws(torch.cat(values, 3).transpose(1, 2).flatten(2), weights, is_weighted)
