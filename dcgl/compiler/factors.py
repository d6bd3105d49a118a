"""A fitted conditional distribution: a family, and the heads that give its parameters."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from dcgl.compiler.candidates import Candidate, shaped
from dcgl.compiler.heads import Head
from dcgl.compiler.records import Members
from dcgl.units import Unit
from dcgl.units.base import Written

ROLES = ("mean", "centre", "spread", "spike")


@dataclass(frozen=True)
class Quality:
    heldout_loglik: float
    misfit: float
    """How far the held-out ranks are from uniform, by Kolmogorov's distance; 0 if chance explains it."""


class Factor(nn.Module):
    def __init__(
        self,
        candidate: Candidate,
        heads: dict[str, Head],
        levels: Tensor | None,
        shape: tuple[Tensor, Tensor] | None,
        quality: Quality,
    ) -> None:
        """`heads` has those of the `ROLES` that are learned. `shape` is knots and their heights."""
        super().__init__()
        self.candidate, self.levels, self.quality = candidate, levels, quality
        self.heads = nn.ModuleDict(heads)
        self.knots = None if shape is None else shape[0]
        self.heights = None if shape is None else nn.Parameter(shape[1])

    @property
    def conditioner(self) -> str:
        """That of its mean, or if the mean is written out, of its spread."""
        return self._head("mean" if "mean" in self.heads else "spread").conditioner.replace("constant", "linear")

    @property
    def width(self) -> int:
        """How many numbers it holds for each draw, at most."""
        return max(max(self._head(name).coefficients.shape[1:]) for name in self.heads)

    def forward(self, predictors: Sequence[Tensor], written: Written, members: Members) -> Unit:
        given = {name: head(predictors, members) for name, head in self.heads.items()}
        written = written if self.levels is None else {**written, "levels": self.levels}
        unit = self.candidate.smooth(given.get("centre", given.get("mean")), given.get("spread"), written)
        if self.knots is not None and self.heights is not None:
            unit = shaped(unit, self.knots, self.heights[: members.size, None, None], given["mean"])
        return self.candidate.wrapped(unit, given.get("spike"))

    def mean(self, predictors: Sequence[Tensor], members: Members) -> Tensor | None:
        """The unit's mean, if one head gives it, so that the others need not run."""
        alone = self.levels is None and self.candidate.base != "Bernoulli" and self.candidate.spike is None
        return self._head("mean")(predictors, members) if alone else None

    def lacks_rows(self, predictors: Sequence[Tensor]) -> Tensor:
        return (
            self._head("mean").lacks_rows(predictors)
            if "mean" in self.heads
            else torch.zeros(1, 1, 1, dtype=torch.bool)
        )

    def _head(self, name: str) -> Head:
        head = self.heads[name]
        assert isinstance(head, Head)
        return head
