"""Shapley values of a game that is played once for each draw."""

from collections.abc import Callable
from math import comb

import torch
from torch import Tensor

from dcgl.planner.attribution import MAX_EXACT

Worth = Callable[[Tensor], Tensor]
"""From who is in each coalition, [players, coalitions, draws or 1], to its worth, [members or 1, coalitions, draws]."""


def coalitions(players: int) -> int:
    """How many each draw takes."""
    return 2**players if players <= MAX_EXACT else 2 * (players + 1)


def shapley(worth: Worth, turns: Tensor) -> Tensor:
    """[members or 1, players, draws]. In each draw they add up to the worth of all less the worth of none.

    Many players join one by one in the order of `turns`, [players, draws], and again in the opposite order. That is
    unbiased, and exact wherever no more than two of them interact.
    """
    players = len(turns)
    if players <= MAX_EXACT:
        inside = (torch.arange(2**players) >> torch.arange(players)[:, None]) % 2 == 1
        chance = torch.tensor([1 / (players * comb(players - 1, size)) for size in range(players)], dtype=torch.float64)
        others = chance[inside.sum(0) - inside.long()]
        return torch.where(inside, others, -others) @ worth(inside[..., None])
    place = turns.argsort(0).argsort(0)
    joined = place[:, None] < torch.arange(players + 1)[:, None]
    forwards, backwards = worth(torch.cat([joined, ~joined], 1)).chunk(2, 1)
    steps = (forwards - backwards).diff(dim=1) / 2
    return steps.gather(1, place.expand(len(steps), -1, -1))
