"""Fits a regression with each conditioner that suits it, and chooses among them on held-out rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

import numpy as np
import torch
from torch import Tensor

from dcgl.compiler.encoding import Encoding, features
from dcgl.compiler.heads import Head, Output
from dcgl.compiler.losses import LOSSES, Class, Count, Squared
from dcgl.compiler.network import hidden, squash
from dcgl.compiler.newton import Problem
from dcgl.compiler.records import Records, generator
from dcgl.compiler.training import Lesson, Progress, Trained, train
from dcgl.data.study import MAX_TABLE_ENTRIES
from dcgl.model.options import Options
from dcgl.planner.inputs import fills
from dcgl.units import Moments

EVIDENCE = {False: 0.25, True: 2.0}
"""By how many standard errors a richer conditioner must win, for a mean and for a spread. A mean that is too simple
biases every effect, while one that is too rich only widens the intervals."""
HIDDEN_RIDGE = 10.0
"""How many rows' worth of trust the last layer keeps in its trained weights, when it is fitted again on all rows."""
SPREAD_RIDGE = 1.0
SPREAD_MARGIN = 2.0
"""How far the logarithm of a spread may go beyond the range that it has in the data."""
MAX_STEPS_IN_TABLE = 5
MIN_ROWS_FOR_NETWORK = 50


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


def regress(tasks: Sequence[Task], encodings: dict[str, Encoding], records: Records, progress: Progress) -> list[Draft]:
    """The best conditioner for each task. All their networks train together."""
    names = sorted({name for task in tasks for name in task.predictors})
    shared = features([encodings[name] for name in names], [records.values[name] for name in names], (len(records),))
    shared = shared.nan_to_num()
    columns = dict(
        zip(names, torch.arange(shared.shape[1]).split([len(encodings[name].centre) for name in names]), strict=False)
    )

    fits, drafts, lessons = [], [], {}
    for index, task in enumerate(tasks):
        mask = torch.cat([torch.zeros(0, dtype=torch.long), *(columns[name] for name in task.predictors)])
        fit = _Regression(task, [encodings[name] for name in task.predictors], shared, mask, records)
        fits.append(fit)
        drafts.append(fit.closed_form())
        if fit.wants_network:
            lessons[index] = fit.lesson()
    for index, trained in zip(lessons, train(list(lessons.values()), shared, records, progress), strict=True):
        fit, network = fits[index], fits[index].network(trained)
        forced = fit.task.options.conditioner == "network" and not fit.task.is_spread
        drafts[index] = network if forced else fit.better(drafts[index], network, trained.luck)
    return drafts


class _Regression:
    def __init__(self, task: Task, encodings: list[Encoding], shared: Tensor, mask: Tensor, records: Records) -> None:
        self.task, self.encodings, self.shared, self.mask, self.records = task, encodings, shared, mask, records
        self.loss, self.weight, self.folds = LOSSES[task.moments.loss], task.weight, records.members.folds
        self.rows = int(records.count[self.weight > 0].sum())
        target = task.moments.target.view(len(records), -1)
        share = self.weight / self.weight.sum()
        mean = share @ torch.where(self.weight[:, None] > 0, target, 0)
        target = torch.where(self.weight[:, None] > 0, target, mean)
        if isinstance(self.loss, Class):
            self.output = Output(self.loss, 0.0, 1.0)
        elif isinstance(self.loss, Squared):
            self.output = Output(self.loss, float(mean), float((share @ (target - mean) ** 2).sqrt()) or 1.0)
        else:
            self.output = Output(self.loss, 0.0, float(mean) or 1e-24)
        self.target = (target - self.output.centre) / self.output.scale
        if task.moments.loss == "relative":
            self.target = self.target.clamp(min=1e-12)
        self.start = (0, torch.zeros(0))
        self.cells = prod(len(encoding.levels) for encoding in encodings)

    @property
    def has_table(self) -> bool:
        return 0 < self.cells * self.target.shape[1] <= MAX_TABLE_ENTRIES and self.cells <= max(self.rows, 8)

    @property
    def table_suffices(self) -> bool:
        """Whether every combination of levels can have a value of its own, which nothing can improve on."""
        coarse = all(each.nominal or len(each.levels) <= MAX_STEPS_IN_TABLE for each in self.encodings)
        return self.has_table and coarse and fills(self.rows, self.cells)

    @property
    def wants_network(self) -> bool:
        automatic = not self.table_suffices and self.rows >= MIN_ROWS_FOR_NETWORK
        return bool(self.encodings) and {"network": True, "auto": automatic}.get(self.task.options.conditioner, False)

    def closed_form(self) -> Draft:
        conditioner = self.task.options.conditioner
        outright = (conditioner == "table" and self.has_table) or (
            self.table_suffices and (conditioner == "auto" or not self.encodings)
        )
        if self.task.is_spread:
            constant = self.linear(0)
            if not self.encodings:
                return constant
            start, linear = self.start, self.linear(len(self.mask))
            if (best := self.better(constant, linear)) is constant:
                self.start = start
        else:
            best = self.linear(len(self.mask))
            if outright:
                return self.table()
        return self.better(best, self.table()) if conditioner in ("auto", "table") and self.has_table else best

    def better(self, simple: Draft, rich: Draft, luck: float = 0.0) -> Draft:
        saved = self.loss.deviance(simple.raw, self.target) - self.loss.deviance(rich.raw, self.target) - luck
        return rich if self.records.gain(saved, self.weight) > EVIDENCE[self.task.is_spread] else simple

    def linear(self, columns: int) -> Draft:
        """A fit on all the columns, or on none. It becomes the start of a network or a table."""
        problem = self._problem(self._design(columns))
        whole = problem.solve(self.weight[None], problem.prior[None])
        by_fold = problem.solve(self.records.training(self.weight), whole)
        self.start = (columns, torch.cat([whole, by_fold]))
        raw = self.records.held_out(problem.raw(by_fold))
        output = self._confined(problem.raw(whole)[0])

        def finish() -> Head:
            coefficients = self._with_replicates(self._problem(self._design(columns)), whole[0], raw)
            return Head("linear" if columns else "constant", self.encodings if columns else [], output, coefficients)

        return Draft("linear" if columns else "constant", raw, output, finish)

    def table(self) -> Draft:
        """The mean in each cell, as an offset from the linear fit, which stands where a cell has no rows."""
        records, outputs = self.records, self.target.shape[1]
        cell = torch.zeros(len(records), dtype=torch.long)
        for name, encoding in zip(self.task.predictors, self.encodings, strict=True):
            cell = cell * len(encoding.levels) + encoding.between(records.values[name].nan_to_num())[0]
        row, column = self.target.nonzero().T

        def tally(weights: Tensor) -> tuple[Tensor, Tensor]:
            sums = weights.new_zeros(len(weights), self.cells * outputs)
            sums.index_add_(1, cell[row] * outputs + column, weights[:, row] * self.target[row, column])
            totals = weights.new_zeros(len(weights), self.cells).index_add_(1, cell, weights)
            return sums.view(-1, self.cells, outputs), totals[..., None]

        # Half a row in each class, or half an event, keeps a cell that has none from ruling one out.
        pseudo = (
            1 / outputs
            if isinstance(self.loss, Class)
            else 0.5 / self.output.scale
            if isinstance(self.loss, Count)
            else 0
        )
        columns, lines = self.start
        sums, totals = tally(records.training(self.weight))
        cells = self.loss.link((sums + pseudo) / totals)[records.fold, cell]
        raw = torch.where(
            totals[records.fold, cell] > 0, cells, records.held_out((lines[1:] @ self._design(columns).T).mT)
        )
        output = self._confined(raw)

        def finish() -> Head:
            sums, totals = map(
                torch.cat, zip(*map(tally, records.reweighed(self.weight, records.members)), strict=True)
            )
            replicates, rows = slice(self.folds, None), totals[0]
            rng = np.random.default_rng(generator(records.seed, self.task.name).initial_seed())
            noise = torch.from_numpy(rng.standard_normal(sums[replicates].shape))
            if pseudo:
                shape = pseudo if isinstance(self.loss, Class) else 0.5
                sums[replicates] += torch.from_numpy(rng.standard_gamma(shape, noise.shape)) * pseudo / shape
            values = self.loss.link(sums / totals.clamp(min=1e-300))
            if not pseudo:
                # The bootstrap of n rows shows only a share 1 - 2/n of their mean's variance.
                slope, _ = self.loss.derivatives(raw, self.target)
                values[replicates] += (
                    noise * (2 * self.weight @ slope**2 / self.weight.sum()).sqrt() / rows.clamp(min=1)
                )

            grids = torch.meshgrid(*(each.levels for each in self.encodings), indexing="ij") if self.encodings else []
            inputs = features(self.encodings, [grid.flatten() for grid in grids], (1,))
            coefficients = self._with_replicates(self._problem(self._design(columns)), lines[0], raw)
            coefficients = torch.nn.functional.pad(coefficients, (0, len(self.mask) - columns))
            line = (coefficients @ torch.cat([torch.ones(len(inputs), 1), inputs], 1).T).mT
            guess = torch.cat([torch.zeros(self.folds, *noise.shape[1:]), noise * (2 if pseudo else 1)])
            table = torch.where(rows > 0, values - line, guess)
            return Head("table", self.encodings, output, coefficients, table=table, unseen=rows[:, 0] == 0)

        return Draft("table", raw, output, finish)

    def lesson(self) -> Lesson:
        columns, lines = self.start
        options, start = self.task.options, (lines[1:] @ self._design(columns).T).mT
        return Lesson(
            self.task.name,
            self.mask,
            self.target,
            self.weight,
            start,
            self.loss,
            options.width,
            options.depth,
            options.seed,
        )

    def network(self, trained: Trained) -> Draft:
        """Each fold's network. When it is finished, its last layer is fitted again on all the rows."""
        columns, lines = self.start
        lines = torch.nn.functional.pad(lines[1:], (0, len(self.mask) - columns))
        last = torch.cat([lines + torch.cat([trained.bias, trained.skip], 1).mT, trained.output.mT], 2)

        def design(fold: int, rows: Tensor | slice) -> Tensor:
            linear = self._design(len(self.mask))[rows]
            units = hidden([each[fold, None] for each in trained.layers], squash(linear[None, :, 1:]))[0]
            return torch.cat([linear, units], 1)

        raw = torch.empty_like(self.target)
        for fold in range(self.folds):
            raw[self.records.fold == fold] = design(fold, self.records.fold == fold) @ last[fold].T
        output = self._confined(raw)

        def finish() -> Head:
            members = []
            for fold in range(self.folds):
                problem = self._problem(design(fold, slice(None)), last[fold])
                refitted = problem.solve(self.weight[None], last[fold, None])[0]
                members.append(self._with_replicates(problem, refitted, raw, fold))
            return Head("network", self.encodings, output, torch.stack(members, 1).flatten(0, 1), trained.layers)

        return Draft("network", raw, output, finish)

    def _design(self, columns: int) -> Tensor:
        return torch.cat([torch.ones(len(self.records), 1), self.shared[:, self.mask[:columns]]], 1)

    def _problem(self, design: Tensor, trained: Tensor | None = None) -> Problem:
        ridge = torch.full(
            (design.shape[1],), SPREAD_RIDGE if self.task.is_spread else self.loss.ridge, dtype=torch.float64
        )
        ridge[0] = self.loss.ridge / 10
        if trained is None:
            return Problem(design, self.target, self.loss, ridge, design.new_zeros(self.target.shape[1], len(ridge)))
        units = slice(1 + len(self.mask), None)
        ridge[units] = HIDDEN_RIDGE * (design[:, units].var(0) + 1e-3)
        return Problem(design, self.target, self.loss, ridge, trained)

    def _with_replicates(self, problem: Problem, coefficients: Tensor, raw: Tensor, fold: int | None = None) -> Tensor:
        """The coefficients of every member, or of one fold's members."""
        excess = self.records.excess if fold is None else self.records.excess[fold :: self.folds]
        moves = problem.replicates(
            coefficients, self.weight, raw, excess, generator(self.records.seed, self.task.name, fold)
        )
        return torch.cat([coefficients.expand(self.folds if fold is None else 1, -1, -1), coefficients + moves])

    def _confined(self, raw: Tensor) -> Output:
        if not self.task.is_spread:
            return self.output
        used = raw[self.weight > 0]
        return replace(self.output, low=float(used.min()) - SPREAD_MARGIN, high=float(used.max()) + SPREAD_MARGIN)
