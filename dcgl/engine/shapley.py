"""Shapley values (Shapley 1953) of a game that is played once for each draw."""

from collections.abc import Callable
from functools import partial
from math import comb

import torch
from torch import Tensor

from dcgl.planner.attribution import MAX_EXACT

Payoff = Callable[[Tensor], Tensor]
"""From who is in each coalition, [players, coalitions, draws or 1], to its payoff, [members, coalitions, draws]."""


def coalitions(players: int) -> int:
    """How many each draw takes."""
    return 2**players if players <= MAX_EXACT else 2 * (players + 1)


def shapley(payoff: Payoff, turns: Tensor) -> Tensor:
    """[members or 1, players, draws]. In each draw they add up to the payoff of all less that of none.

    Many players join one by one in the order of `turns`, [players, draws], and again in the opposite order (antithetic
    permutation sampling). That is unbiased, and exact wherever no more than two of them interact.
    """
    players = len(turns)
    indices = partial(torch.arange, device=turns.device)
    if players <= MAX_EXACT:
        inside = (indices(2**players) >> indices(players)[:, None]) % 2 == 1
        chance = turns.double().new_tensor([1 / (players * comb(players - 1, size)) for size in range(players)])
        others = chance[inside.sum(0) - inside.long()]
        return torch.where(inside, others, -others) @ payoff(inside[..., None])
    place = turns.argsort(0).argsort(0)
    joined = place[:, None] < indices(players + 1)[:, None]
    forwards, backwards = payoff(torch.cat([joined, ~joined], 1)).chunk(2, 1)
    steps = (forwards - backwards).diff(dim=1) / 2
    return steps.gather(1, place.expand(len(steps), -1, -1))
