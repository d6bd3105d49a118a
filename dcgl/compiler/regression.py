"""One regression, standardised, and its linear fit, from which every conditioner starts."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from dcgl.compiler.encoding import Encoding
from dcgl.compiler.heads import Head, Output
from dcgl.compiler.losses import LOSSES, Class, Loss, Relative, Squared
from dcgl.compiler.newton import Problem
from dcgl.compiler.records import Records, generator
from dcgl.model.options import Options
from dcgl.units import Moments

SPREAD_RIDGE = 1.0
SPREAD_MARGIN = 2.0
"""How far the logarithm of a spread may go beyond the range that it has in the data."""


@dataclass(frozen=True)
class Task:
    name: str
    predictors: tuple[str, ...]
    moments: Moments
    weight: Tensor
    """0 in the rows to leave out."""
    options: Options
    is_spread: bool = False


@dataclass(frozen=True)
class Draft:
    """A fit that is known by its held-out predictions. Only one that is chosen is finished, with its replicates."""

    conditioner: str
    raw: Tensor
    output: Output
    finish: Callable[[], Head]

    @cached_property
    def held_out(self) -> Tensor:
        return self.output(self.raw)


@dataclass(frozen=True)
class Line:
    """A linear fit on the first `columns` columns: all of them, or none. Coefficients are [outputs, 1 + columns]."""

    columns: int
    whole: Tensor
    by_fold: Tensor
    draft: Draft


class Regression:
    def __init__(self, task: Task, encodings: list[Encoding], shared: Tensor, mask: Tensor, records: Records) -> None:
        """`shared` has the features of many nodes, and `mask` the columns of it that this one may read."""
        self.task, self.encodings, self.shared, self.mask, self.records = task, encodings, shared, mask, records
        self.loss, self.weight, self.folds = LOSSES[task.moments.loss], task.weight, records.members.folds
        self.rows = int(records.count[self.weight > 0].sum())
        target, used = task.moments.target.view(len(records), -1), self.weight[:, None] > 0
        share = self.weight / self.weight.sum()
        mean = share @ torch.where(used, target, 0)
        target = torch.where(used, target, mean)
        self.output = standardising(self.loss, target, share)
        target = (target - self.output.centre) / self.output.scale
        self.target = target.clamp(min=1e-12) if isinstance(self.loss, Relative) else target

    def line(self, columns: int) -> Line:
        problem, name = self.problem(self.design(columns)), "linear" if columns else "constant"
        whole = problem.solve(self.weight[None], problem.prior[None])
        by_fold = problem.solve(self.records.training(self.weight), whole)
        raw, output = self.records.held_out(problem.raw(by_fold)), self.confined(problem.raw(whole)[0])

        def finish() -> Head:
            coefficients = self.with_replicates(self.problem(self.design(columns)), whole[0], raw)
            return Head(name, self.encodings if columns else [], output, coefficients)

        return Line(columns, whole[0], by_fold, Draft(name, raw, output, finish))

    def design(self, columns: int) -> Tensor:
        return torch.cat([torch.ones(len(self.records), 1), self.shared[:, self.mask[:columns]]], 1)

    def padded(self, coefficients: Tensor) -> Tensor:
        """Coefficients of a line, with a 0 for each column that it does not read."""
        return torch.nn.functional.pad(coefficients, (0, 1 + len(self.mask) - coefficients.shape[-1]))

    def problem(self, design: Tensor) -> Problem:
        ridge = design.new_full((design.shape[1],), SPREAD_RIDGE if self.task.is_spread else self.loss.ridge)
        ridge[0] = self.loss.ridge / 10
        return Problem(design, self.target, self.loss, ridge, design.new_zeros(self.target.shape[1], len(ridge)))

    def with_replicates(self, problem: Problem, coefficients: Tensor, raw: Tensor, fold: int | None = None) -> Tensor:
        """The coefficients of every member, or of one fold's members. `raw` is held out."""
        excess = self.records.excess if fold is None else self.records.excess[fold :: self.folds]
        rng = generator(self.records.seed, self.task.name, fold)
        moves = problem.replicates(coefficients, self.weight, raw, excess, rng)
        return torch.cat([coefficients.expand(self.folds if fold is None else 1, -1, -1), coefficients + moves])

    def confined(self, raw: Tensor) -> Output:
        if not self.task.is_spread:
            return self.output
        used = raw[self.weight > 0]
        return replace(self.output, low=float(used.min()) - SPREAD_MARGIN, high=float(used.max()) + SPREAD_MARGIN)


def standardising(loss: Loss, target: Tensor, share: Tensor) -> Output:
    """The output that gives a raw value of size 1 the target's own centre and scale."""
    if isinstance(loss, Class):
        return Output(loss, 0.0, 1.0)
    mean = float(share @ target)
    if isinstance(loss, Squared):
        return Output(loss, mean, float((share @ (target - mean) ** 2).sqrt()) or 1.0)
    return Output(loss, 0.0, mean or 1e-24)
