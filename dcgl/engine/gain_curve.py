"""A policy's Qini curve: its gain against the share that is treated (Sverdrup et al. 2023), on held-out rows."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from dcgl.engine.debiasing.allowances import fold_dependence
from dcgl.engine.intervals import Estimate, band, interval, t_statistics
from dcgl.estimation.dataset import Dataset
from dcgl.estimation.policies.learned import LearnedPolicy
from dcgl.estimation.weighted import multiplier_bootstrap
from dcgl.model.graph import Policy
from dcgl.model.printer import show, show_level
from dcgl.planner.designs.summary import Curve, DesignSummary, Picture

POINTS = 21
"""The curve is read at each 5% of the rows."""


def gain_curve(expected: list[Tensor], rewards: Tensor, weight: Tensor, dataset: Dataset) -> tuple[Tensor, Tensor]:
    """The gain at evenly spaced shares, [points], and its replicates' moves, [replicates, points].

    `rewards` is [records, actions]: each action's score less the control's. `expected` has the same as each fold's rule
    predicts it. A record is treated in the order of its best predicted gain, with that action, and ties in part.
    """
    shares, population = _shares(weight), weight / weight.sum()
    rankings = torch.stack([_ranking(gains.nan_to_num(), rewards, population) for gains in expected])

    def estimate(offset: int) -> tuple[Tensor, Tensor]:
        ahead, tied, reward = dataset.held_out(rankings.roll(-offset, 0)).T
        scores = ((shares[:, None] - ahead) / tied).nan_to_num(0).clamp(0, 1) * reward
        gains = scores @ population
        influence = (scores - gains[:, None]) * population
        return gains, multiplier_bootstrap(dataset.multipliers, influence)

    gains, moves = estimate(0)
    return gains, moves + fold_dependence(moves, estimate(1)[1], len(expected))


def _shares(like: Tensor) -> Tensor:
    return torch.linspace(0, 1, POINTS, dtype=like.dtype, device=like.device)


def _ranking(expected: Tensor, rewards: Tensor, population: Tensor) -> Tensor:
    """[records, 3]: the share that is ranked ahead of each record, the share that is tied with it, and its reward."""
    priority, action = expected.max(1)
    which = (-priority).unique(return_inverse=True)[1]
    tied = which.bincount(population)
    ahead = pad(tied.cumsum(0), (1, 0))
    return torch.stack([ahead[which], tied[which], rewards.gather(1, action[:, None])[:, 0]], 1)


def curve_summary(name: str, policy: Policy, learned: LearnedPolicy, level: float, units: int) -> DesignSummary:
    """The curve with its simultaneous band, beside treating at random; and the area between the two."""
    gains, shares = learned.gains, _shares(learned.gains)
    ends = interval(Estimate(gains, torch.zeros_like(gains), gains + learned.moves), level, units)
    sups = t_statistics(learned.moves, gains).abs().amax(1)
    low, high = band(gains[:, None], ends, sups, level, units).T.tolist()
    control, untreated = next(iter(learned.shares.items()))
    series = (
        Curve(f"in the order of {name}", tuple(shares.tolist()), tuple(gains.tolist()), "line", (*low,), (*high,)),
        Curve("at random", (0.0, 1.0), (0.0, float(gains[-1]))),
    )
    y_label = f"gain over {show_level(control)} in {show(policy.value)}"
    picture = Picture(f"share treated (dashed: {name})", y_label, series, (1 - untreated,), shows_zero=True)
    qini = float(torch.trapezoid(gains - shares * gains[-1], shares))
    return DesignSummary(f"policy {name}", {"share_treated": 1 - untreated, "qini": qini}, pictures=(picture,))
