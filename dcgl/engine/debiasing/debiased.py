"""A debiased estimate: its value and replicates, and what is known of how it was made."""

from dataclasses import dataclass, field, replace
from typing import Literal

import torch
from torch import Tensor

from dcgl.engine.checks import Checks

UNSUPPORTED = ("unsupported", "")
"""The check that leaves a point to the model."""

Trait = Literal["local", "ratio", "levels", "uncovered", "partial", "skewed", "lacks_outliers"]
"""How an estimate was made at a point, which decides what its interval allows for.

- local: a kernel was used.
- ratio: the value is a density's ratio to the model's.
- levels: a corrected fit has an effect for each of many levels, whose error all the rows of a level share.
- uncovered: rows are not few, but too much of the population has none like it. `UNSUPPORTED` then fails.
- partial: the weights fall a little short of the population, so the correction leaves a part of the model's error.
- skewed: it is the mean of an outcome that is no indicator, and whose residuals have a long tail.
- lacks_outliers: its rows have less than their share of the table's rare, huge outcomes, perhaps by chance.
"""


@dataclass(frozen=True)
class Debiased:
    """An estimate at some points."""

    value: Tensor
    """[points]"""
    moves: Tensor
    """[replicates, points]: how far each bootstrap replicate is from it."""
    checks: Checks
    smoothed: Tensor
    """[points]: its first stage alone, where a kernel stands in for exact evidence there; and NaN elsewhere."""
    traits: dict[Trait, Tensor] = field(default_factory=dict)
    """For some traits, the mask of the points that have it."""

    def has(self, trait: Trait) -> Tensor:
        return self.traits.get(trait, torch.zeros_like(self.value, dtype=torch.bool))

    def widened(self, moves: Tensor) -> "Debiased":
        return replace(self, moves=self.moves + moves)
