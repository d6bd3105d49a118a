"""A sum, mean, least or greatest value over a sweep, for each member on its own."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dcgl.arrays import Floats, Indices
from dcgl.engine.checks import Checks, over_sweeps, place
from dcgl.engine.chunks import chunks
from dcgl.estimation.store import FactorStore
from dcgl.model import terms as t
from dcgl.nn.members import Members
from dcgl.planner.sweeps import Points, Rows

Axis = list[t.Level] | Rows


@dataclass(frozen=True)
class Grid:
    """The points of a reduction's body: each outer point with each of the `length` places of its own sweeps."""

    term: t.Reduce
    axes: list[Axis]
    points: Points
    length: int

    @classmethod
    def of(cls, term: t.Reduce, outer: Points, axis_of: Callable[[t.Sweep], Axis]) -> "Grid":
        points = outer
        axes = [*map(axis_of, term.sweeps)]
        for sweep, axis in zip(term.sweeps, axes, strict=True):
            points = points.crossed(sweep, axis)
        return cls(term, axes, points, points.size // outer.size)

    def indices(self, outer: Indices, places: Indices) -> Indices:
        return (outer[:, None] * self.length + places).ravel()

    @property
    def labels(self) -> Floats:
        """What `argmin` and `argmax` give for each place. A row goes by its place in its file."""
        axis = self.axes[0]
        if isinstance(axis, Rows) and axis.table:
            return axis.table.positions.astype(np.float64)
        return self.points.values[self.term.sweeps[0].name][: self.length]

    def weights(self, places: Indices, store: FactorStore, members: Members) -> Tensor:
        """[members or 1, places]. A mean over the model's own rows shares in their sampling error."""
        weights = torch.ones(1, len(places), dtype=torch.float64, device=store.device)
        for sweep, axis in zip(self.term.sweeps, self.axes, strict=True):
            if isinstance(axis, Rows) and (table := axis.table):
                rows = self.points.values[sweep.name][places].astype(np.intp)
                weights = weights * weights.new_tensor(table.counts[rows] * table.survey[rows])
                if self.term.kind == "mean" and members.rounds and table is store.study.table:
                    weights = weights * store.raw_dataset.of_rows(torch.as_tensor(rows, device=store.device), members)
        return weights

    def reduced_checks(self, checks: Checks) -> Checks:
        """From those at its points to those at the outer points."""
        return {key: over_sweeps(share.view(-1, self.length), self.axes) for key, share in checks.items()}


def reduced(
    grid: Grid, body: Callable[[Points, Checks, int], Tensor], store: FactorStore, members: Members
) -> tuple[Tensor, Checks]:
    """The reduction as [members, outer points], and its checks. `body` evaluates one of so many chunks."""
    kind = grid.term.kind
    outer = np.arange(grid.points.size // grid.length)
    checks = Checks()
    extreme = torch.min if kind.endswith("min") else torch.max
    parts = list[tuple[Tensor, Tensor]]()
    pieces = chunks(grid.length, len(outer))
    for places in pieces:
        indices = grid.indices(outer, places)
        own_checks = Checks()
        values = body(grid.points.take(indices), own_checks, len(pieces))
        values = values.expand(-1, len(indices)).unflatten(1, (len(outer), -1))
        place(checks, own_checks, indices, grid.points.size)
        if kind in ("sum", "mean"):
            weights = grid.weights(places, store, members)[:, None]
            parts.append(((values * weights).sum(2), weights.sum(2)))
        else:
            best, position = extreme(values, 2)
            parts.append((best, position + int(places[0])))

    values, weights_or_places = (torch.stack(column) for column in zip(*parts, strict=True))
    if kind in ("sum", "mean"):
        return values.sum(0) / (weights_or_places.sum(0) if kind == "mean" else 1), grid.reduced_checks(checks)
    best, piece = extreme(values, 0)
    if kind.startswith("arg"):
        best = torch.where(
            best.isnan(), best, best.new_tensor(grid.labels)[weights_or_places.gather(0, piece[None])[0]]
        )
    return best, grid.reduced_checks(checks)
