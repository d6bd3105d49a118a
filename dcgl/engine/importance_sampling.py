"""Adaptive importance sampling: where plain draws seldom meet the evidence or the event, a proposal is fitted to it.

The thresholds are heuristics, which say when the search is likely to repay its cost.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dcgl.engine.proposals import ImportanceProposal
from dcgl.engine.runner import Knowns, Runner, at
from dcgl.engine.smc import TemperedSMC, relevant_dimensions
from dcgl.nn.chunks import MAX_HELD
from dcgl.nn.members import Members
from dcgl.nn.seeds import generator
from dcgl.planner.plan import Plan

INEFFICIENT = 0.02
"""Under this effective sample size, as a share of the draws, a proposal is sought."""
RARE = 0.002
"""A proposal is also sought if the event that is asked about occurs in under this share of the draws."""
LEAST_PARTICLES = 100
"""Fewer draws than this cannot show whether a proposal is needed."""
SEARCH_DRAWS = (128, 1024)
SEARCH_WORK = 2**23
"""The most draws of nodes for one move of the search, counted over members and points."""


@dataclass(frozen=True)
class Efficiency:
    """What some draws gave, for each point."""

    share: Tensor
    """Their effective sample size over their number."""
    is_rare: Tensor
    """Whether the event that is asked about hardly occurs in them."""

    @classmethod
    def of(cls, effective_size: Tensor, particles: int, event: tuple[Tensor, Tensor] | None = None) -> "Efficiency":
        """`event` is the mean and the standard deviation of the draws of a probability."""
        share = effective_size / particles
        if event is None:
            return cls(share, torch.zeros_like(share, dtype=torch.bool))
        chance, spread = event
        hits = (chance**2 / (chance**2 + spread**2)).nan_to_num()
        return cls(share, (chance < 10 * RARE) & (hits < (2 / effective_size).clamp(min=RARE)))


def adapt(
    plan: Plan,
    known: Knowns,
    plain: Efficiency,
    runner: Runner,
    members: Members,
    cost: int,
    trial: Callable[[Tensor, ImportanceProposal], Efficiency],
) -> tuple[Tensor, ImportanceProposal] | None:
    """The points that need a proposal and gain by it, the neediest first if not all can be afforded.

    `cost` is that of one particle, and `trial` draws at some points from a proposal for them.
    """
    inefficient = (plain.share < INEFFICIENT) & bool(relevant_dimensions(plan, False))
    needy = (inefficient | plain.is_rare).nonzero()[:, 0]
    if not len(needy) or not (dimensions := relevant_dimensions(plan, bool(plain.is_rare.any()))):
        return None
    # The evidence may need other noise under a replicate than under the fit.
    members = Members(members.folds, int(members.folds > 1 and len(needy) <= 32))
    held = max(len(plan.steps), plan.elimination.size // SEARCH_DRAWS[0] if plan.elimination else 0) * members.size
    room = min(SEARCH_WORK // (cost * members.size), MAX_HELD // max(held, 8 * len(dimensions)))
    points = needy[plain.share[needy].argsort(stable=True)][: max(1, room // SEARCH_DRAWS[0])].sort().values
    shape = len(points), max(SEARCH_DRAWS[0], min(SEARCH_DRAWS[1], room // len(points)))
    population = runner.population(plan, members)
    rng = generator(runner.store.options.seed, "search")
    search = TemperedSMC(
        plan, runner.store, population, members, at(known, points), points.new_tensor(dimensions), shape, rng
    )

    proposal = search.proposal()
    tried = trial(points, proposal)
    rare = plain.is_rare[points] & ~inefficient[points] | tried.is_rare
    if rare.any():
        proposal = proposal.joined(replace(search, event=True).proposal())
    gains = rare | (tried.share > 2 * plain.share[points])
    return points[gains], proposal.at(gains)
