"""Trains the networks of all nodes, candidates and folds together, in one batched pass for each block of like shape."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import partial
from math import ceil, log2

import torch
from torch import Tensor

from dcgl.compiler.losses import Loss
from dcgl.compiler.network import Shape, hidden, squash
from dcgl.compiler.records import Records, generator

Progress = Callable[[str, float], None]
"""Told what is being done, and what share of it is done."""

RATE = 0.02
LASSO = 0.25
"""Divided by the root of the number of rows. It acts on all the weights of one input together."""
RELAXATION = 0.3
"""The size of an input's weights above which the lasso lets go of them."""
BATCH = 512
MAX_FULL_BATCH = 1024
MAX_VALIDATION = 4096
CHECK_EVERY = 10
PATIENCE = 8
MAX_CHECKS = 100
MAX_BLOCK = 40


@dataclass(frozen=True)
class Lesson:
    """What one network must learn: the part of the target that the linear fits of the folds have left."""

    name: str
    columns: Tensor
    """Its mask: the columns of the shared features that it may read."""
    target: Tensor
    weight: Tensor
    start: Tensor
    """The raw output of each fold's linear fit."""
    loss: Loss
    width: int
    depth: int
    seed: int


@dataclass(frozen=True)
class Trained:
    """A network for each fold. Their outputs add to the start."""

    layers: list[Tensor]
    output: Tensor
    skip: Tensor
    bias: Tensor
    luck: float
    """How much a row's held-out deviance is flattered, because each member stopped where its fold liked best."""


@dataclass(frozen=True)
class _Batch:
    features: Tensor
    squashed: Tensor
    start: Tensor
    target: Tensor
    share: Tensor

    def keep(self, members: Tensor) -> "_Batch":
        return _Batch(*(getattr(self, each.name)[members] for each in fields(self)))


def train(lessons: list[Lesson], features: Tensor, records: Records, progress: Progress) -> list[Trained]:
    groups: dict[tuple[Loss, Shape], list[int]] = defaultdict(list)
    for index, lesson in enumerate(lessons):
        inputs = max(8, 2 ** ceil(log2(len(lesson.columns))))
        groups[lesson.loss, Shape(inputs, lesson.width, lesson.depth, lesson.target.shape[1])].append(index)
    trained: dict[int, Trained] = {}
    for (loss, shape), group in groups.items():
        for first in range(0, len(group), MAX_BLOCK):
            indices = group[first : first + MAX_BLOCK]
            block = _Block([lessons[index] for index in indices], features, records, loss, shape)
            done, part = len(trained) / len(lessons), len(indices) / len(lessons)
            results = block.run(partial(_report, progress, done, part))
            trained |= dict(zip(indices, results, strict=True))
    return [trained[index] for index in range(len(lessons))]


def _report(progress: Progress, done: float, part: float, share: float) -> None:
    progress("training", done + part * share)


class _Block:
    """A member for each lesson and fold. Each has its own learning rate, and stops on its own held-out rows."""

    def __init__(self, lessons: list[Lesson], features: Tensor, records: Records, loss: Loss, shape: Shape) -> None:
        folds = records.members.folds
        used = max(len(lesson.columns) for lesson in lessons)
        self.lessons, self.records, self.loss = lessons, records, loss
        self.shape = Shape(used, shape.width, shape.depth, shape.outputs)
        # A masked input reads the extra column of zeros.
        self.features = torch.cat([features.float(), torch.zeros(len(features), 1)], 1)
        self.squashed = squash(self.features)
        self.masks = torch.stack(
            [torch.cat([each.columns, torch.full((used - len(each.columns),), -1)]) for each in lessons]
        )
        self.targets = torch.stack([each.target.float() for each in lessons])
        self.weights = torch.stack([each.weight.float() for each in lessons])
        self.starts = torch.cat([each.start.float() for each in lessons])
        self.lesson = torch.arange(len(lessons)).repeat_interleave(folds)
        self.fold = torch.arange(folds).repeat(len(lessons))
        noise = torch.tensor([_noise(lesson) for lesson in lessons])[self.lesson]
        self.deviance, self.gain = noise[:, 0], noise[:, 1]
        rows = torch.tensor([float(records.count[each.weight > 0].sum()) for each in lessons])
        self.lasso = (LASSO / rows.sqrt())[self.lesson]

    @torch.enable_grad()
    def run(self, progress: Callable[[float], None]) -> list[Trained]:
        folds, size, rng = self.records.members.folds, len(self.records), generator(self.records.seed, "batches")
        stack = torch.cat(
            [self.shape.initial(folds, len(each.columns), generator(each.seed, each.name)) for each in self.lessons]
        )
        active = torch.arange(len(stack))
        validation = self._batch(active, self._held_out_rows(rng), held_out=True)
        whole = self._batch(active, torch.arange(size)[None], held_out=False) if size <= MAX_FULL_BATCH else None
        steps = CHECK_EVERY * (1 if whole else min(4, ceil(size / (8 * BATCH))))

        best, best_score = stack.clone(), self._deviance(stack, active, validation)
        curves = [best_score.clone()]
        # What is judged and kept is a running average of the weights, which the steps' own jitter has left.
        first, second, average = torch.zeros_like(stack), torch.zeros_like(stack), stack.clone()
        rate, waited = torch.full((len(stack),), RATE), torch.zeros(len(stack))
        for check in range(MAX_CHECKS):
            for step in range(check * steps + 1, (check + 1) * steps + 1):
                batch = whole or self._batch(active, torch.randint(size, (1, BATCH), generator=rng), held_out=False)
                gradient = self._gradient(stack, active, batch)
                first.lerp_(gradient, 0.1)
                second.lerp_(gradient**2, 0.01)
                direction = first / ((second / (1 - 0.99**step)).sqrt() + 1e-8) / (1 - 0.9**step)
                stack = stack - rate[active, None] * direction
                average.lerp_(stack, 1 / steps)

            score = self._deviance(average, active, validation)
            curves.append(curves[-1].index_put((active,), score))
            better = score < best_score[active]
            waited[active] = torch.where(score < best_score[active] * (1 - 3e-4), 0, waited[active] + 1)
            best[active[better]], best_score[active[better]] = average[better], score[better]
            rate[active] *= torch.where((waited[active] > 0) & (waited[active] % 3 == 0), 0.6, 1.0)
            if not (going := waited[active] < PATIENCE).all():
                active, stack, first, second, average = (
                    each[going] for each in (active, stack, first, second, average)
                )
                validation, whole = validation.keep(going), whole and whole.keep(going)
            progress(max(1 - len(active) / len(best), check / MAX_CHECKS))
            if not len(active):
                break
        histories = (torch.stack(curves, 1).nan_to_num(1e6, 1e6) * self.deviance[:, None]).split(folds)
        return [
            self._trained(index, *each) for index, each in enumerate(zip(best.split(folds), histories, strict=True))
        ]

    def _held_out_rows(self, rng: torch.Generator) -> Tensor:
        """For each member, rows of its own fold first. Any others that fill the line get no weight."""
        shuffled = torch.randperm(len(self.records), generator=rng)
        elsewhere = self.records.fold[shuffled] != torch.arange(self.records.members.folds)[:, None]
        length = min(MAX_VALIDATION, int((~elsewhere).sum(1).max()))
        return shuffled[elsewhere.int().argsort(stable=True)[:, :length]][self.fold]

    def _batch(self, members: Tensor, rows: Tensor, held_out: bool) -> _Batch:
        """`rows` has a line for each member, or one for all."""
        lesson = self.lesson[members, None]
        masks = self.masks[lesson].expand(-1, rows.shape[1], -1)
        features, squashed = (
            each[rows].expand(len(members), -1, -1).gather(2, masks % each.shape[1])
            for each in (self.features, self.squashed)
        )
        weight = self.weights[lesson, rows] * ((self.records.fold[rows] == self.fold[members, None]) == held_out)
        share = weight / weight.sum(1, keepdim=True).clamp(min=1e-30)
        return _Batch(features, squashed, self.starts[members[:, None], rows], self.targets[lesson, rows], share)

    def _deviance(self, stack: Tensor, members: Tensor, batch: _Batch) -> Tensor:
        *layers, output, skip, bias = self.shape.unpack(stack)
        change = torch.baddbmm(bias, batch.features, skip).baddbmm(hidden(layers, batch.squashed), output)
        deviance = self.loss.deviance(batch.start + self.gain[members, None, None] * change, batch.target)
        return (deviance * batch.share).sum(1) / self.deviance[members]

    def _gradient(self, stack: Tensor, members: Tensor, batch: _Batch) -> Tensor:
        """Of the root of the deviance, so that the lasso follows the level of the noise."""
        stack = stack.detach().requires_grad_()
        sizes = (self.shape.unpack(stack)[0].square().sum(2) + 1e-8).sqrt()
        penalty = self.lasso[members] * RELAXATION * torch.log1p(sizes / RELAXATION).sum(1)
        objective = (self._deviance(stack, members, batch).clamp(min=1e-8).sqrt() + penalty).sum()
        return torch.autograd.grad(objective, stack)[0].nan_to_num(0, 0, 0)

    def _trained(self, index: int, members: Tensor, curves: Tensor) -> Trained:
        """`curves` is each member's held-out deviance at each check. The luck is judged against stopping where the
        other folds like best."""
        unbiased = curves.gather(1, (curves.sum(0) - curves).argmin(1, keepdim=True))[:, 0]
        used, gain = len(self.lessons[index].columns), self.gain[index * len(members)]
        first, *layers, output, skip, bias = self.shape.unpack(members)
        layers = [each.clone() for each in (first[:, :used], *layers)]
        output, skip, bias = ((gain * each).double() for each in (output, skip[:, :used], bias))
        return Trained(layers, output, skip, bias, float((unbiased - curves.amin(1)).mean()))


def _noise(lesson: Lesson) -> tuple[float, float]:
    """The deviance that the start leaves, and a change of the raw output that is about as large as that."""
    share = lesson.weight / lesson.weight.sum()
    raw = lesson.start.median(0).values
    deviance = float(share @ lesson.loss.deviance(raw, lesson.target)) + 1e-12
    curvature = float(share @ lesson.loss.derivatives(raw, lesson.target)[1].sum(1)) + 1e-12
    return deviance, (2 * deviance / curvature) ** 0.5
