"""Tables of independent draws."""

from math import ceil

import numpy as np
import torch
from torch import Tensor

from dcgl.compiler.records import generator
from dcgl.diagnostics import error
from dcgl.engine.evaluation import Evaluation
from dcgl.engine.execution import Execution
from dcgl.engine.measuring import FEW_DRAWS
from dcgl.engine.mishaps import impossible
from dcgl.engine.particles import independent
from dcgl.engine.runner import Knowns, at, knowns
from dcgl.engine.shares import Shares, merge
from dcgl.model import terms as t
from dcgl.model.options import MAX_DRAWS
from dcgl.planner.plan import Plan
from dcgl.planner.sweeps import Points, row_events

DEFAULT_DRAWS = 1000
POOL = 10
"""Under evidence, the draws are picked from a weighted pool that is worth this many times as many."""
MAX_POOL = 2**22


def sample(
    measure: t.Measure, points: Points, evaluation: Evaluation, draws: int, synthetic: bool
) -> tuple[Tensor, Shares]:
    """[expressions, points, draws]. The members of the fit take equal parts."""
    if draws * points.size > MAX_DRAWS:
        message = f"{draws:,} draws at each of {points.size:,} points is over the limit of {MAX_DRAWS:,} in all"
        raise error("limit", measure.span, message, "ask for fewer: with draws = 10")
    table = torch.empty(len(measure.args), points.size, draws, dtype=torch.float64)
    rng = generator(evaluation.effort.seed, "sample")
    shares: Shares = {}
    for rows, indices in points.by_pattern(row_events(measure)):
        strategy, here = evaluation.runner.strategy(measure, rows, synthetic), points.take(indices)
        found = evaluation.guarded(strategy, here)
        known = knowns(strategy.plans[0], lambda term: evaluation.value(term, here, found))  # noqa: B023
        width, worth = max(1, 2**14 // max(draws, FEW_DRAWS)), torch.empty(here.size, dtype=torch.float64)
        for start in range(0, here.size, width):
            where = slice(start, min(here.size, start + width))
            table[:, indices[where]], worth[where], tried = _draw(
                strategy.plans[0], evaluation, at(known, where), where.stop - start, draws, rng
            )
            if (empty := np.flatnonzero(worth[where] == 0)).size:
                raise impossible(measure, here, start + int(empty[0]), draws=tried)
        merge(found, {("draws", ""): worth < max(draws, FEW_DRAWS)})
        for key, share in found.items():
            shares.setdefault(key, torch.zeros(points.size))[indices] = share.float()
    return table, shares


def _draw(
    plan: Plan, evaluation: Evaluation, known: Knowns, size: int, draws: int, rng: torch.Generator
) -> tuple[Tensor, Tensor, int]:
    """The draws at some points, how many independent ones their pool was worth, and its size."""
    runner, members = evaluation.runner, evaluation.effort.members
    population, chunk = runner.population(plan, members), max(2, runner.chunk(plan) // (members.size * size))
    each, wanted = max(2, ceil(draws / members.size)), POOL * max(draws, FEW_DRAWS)
    factors = runner.module.factors_for(plan.factors)
    most = max(each, MAX_POOL // (members.size * size))
    while True:
        shapes = [(members.size, size, min(chunk, each - start)) for start in range(0, each, chunk)]
        outcomes = [
            Execution(plan, factors, runner.module, members, known, independent(plan, population, shape, rng)).run()
            for shape in shapes
        ]
        values = torch.cat(
            [
                torch.stack([output.expand(shape) for output in outcome.outputs])
                for outcome, shape in zip(outcomes, shapes, strict=True)
            ],
            3,
        )
        log_weight = torch.cat(
            [outcome.log_weight.expand(shape) for outcome, shape in zip(outcomes, shapes, strict=True)], 2
        )
        values, weights = (
            values.transpose(1, 2).flatten(2),
            log_weight.softmax(2).nan_to_num().transpose(0, 1).flatten(1),
        )
        worth = (weights.sum(1) ** 2 / (weights**2).sum(1)).nan_to_num()
        if not any(outcome.is_weighted for outcome in outcomes) and worth.all():
            picks = torch.rand(weights.shape, generator=rng).argsort(1)[:, :draws]
            return values.gather(2, picks.expand(len(values), -1, -1)), worth * torch.inf, each * members.size
        if worth.min() >= wanted or each >= most:
            uniforms = torch.rand(size, draws, generator=rng, dtype=torch.float64) * weights.sum(1, keepdim=True)
            picks = torch.searchsorted(weights.cumsum(1), uniforms, right=True).clamp(max=weights.shape[1] - 1)
            return values.gather(2, picks.expand(len(values), -1, -1)), worth, each * members.size
        each = min(most, ceil(each * min(64, 1.2 * wanted / max(1, float(worth.min())))))
