"""A policy as it is kept once it has been learned."""

from dataclasses import dataclass

from torch import Tensor

from dcgl.model import terms as t
from dcgl.nn.rules import Rule


@dataclass(frozen=True)
class LearnedPolicy:
    rule: Rule
    """From all the rows."""
    folds: tuple[Rule, ...]
    """For each fold, the rule that was learned without it."""
    text: str | None
    """A tree's `if` expression."""
    shares: dict[t.Level, float]
    """The share of the rows that the rule gives each action, with the control first."""
    gains: Tensor
    """[points]: the held-out gain over the control, if evenly spaced shares of the rows from 0 to 1 are treated, in the
    order in which the rules rank them."""
    moves: Tensor
    """[replicates, points]: how far each bootstrap replicate is from that."""
