"""Networks of like shape as one stack, with a member for each lesson and fold."""

from dataclasses import dataclass, fields
from math import ceil

import torch
from torch import Tensor
from torch.nn.functional import pad

from dcgl.compiler.conditioners.network import Shape, hidden, squash
from dcgl.compiler.descent import Schedule
from dcgl.compiler.losses import Loss
from dcgl.compiler.records import Records, generator

LASSO = 0.25
"""Divided by the root of the number of rows. It acts on all the weights of one input together."""
RELAXATION = 0.3
"""The size of an input's weights above which the lasso lets go of them."""
BATCH = 512
MAX_FULL_BATCH = 1024
MAX_VALIDATION = 4096


@dataclass(frozen=True, eq=False)
class Lesson:
    """What one network must learn: the part of the target that the linear fits of the folds have left."""

    name: str
    columns: Tensor
    """Its mask: where its features are among those of all the nodes."""
    features: Tensor
    gates: Tensor
    """[records, heads]: which heads add to each record's output. The first always does."""
    target: Tensor
    weight: Tensor
    start: Tensor
    """The raw output of each fold's linear fit. On a long table only the first fold has one, and so a network."""
    loss: Loss
    width: int
    depth: int
    shared: bool
    """Whether its hidden layers are those of a trunk for all nodes."""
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
    members: Tensor
    features: Tensor
    squashed: Tensor
    start: Tensor
    target: Tensor
    gates: Tensor
    share: Tensor

    def of(self, members: Tensor) -> "_Batch":
        if len(members) == len(self.members):
            return self
        kept = torch.isin(self.members, members)
        return _Batch(*(getattr(self, each.name)[kept] for each in fields(self)))


class Block:
    def __init__(self, lessons: list[Lesson], records: Records) -> None:
        like, used, size = lessons[0], max(len(lesson.columns) for lesson in lessons), len(records)
        self.lessons, self.loss, self.folds, self.fold_of = lessons, like.loss, len(like.start), records.fold
        self.shape = Shape(used, like.width, like.depth, like.gates.shape[1] * like.target.shape[1])
        stretch = min(3, ceil(size / (8 * BATCH)))
        self.schedule = Schedule(steps=10 * stretch, patience=8 if stretch == 1 else 5)
        self.features = torch.stack([pad(each.features, (0, used - len(each.columns))) for each in lessons])
        self.targets = torch.stack([each.target for each in lessons])
        self.gates = torch.stack([each.gates for each in lessons])
        self.weights = torch.stack([each.weight.float() for each in lessons])
        self.starts = torch.cat([each.start for each in lessons])
        members = torch.arange(len(lessons) * self.folds)
        self.lesson, self.fold = members // self.folds, members % self.folds
        self.deviance, self.gain = torch.tensor([_noise(lesson) for lesson in lessons])[self.lesson].T
        rows = torch.tensor([float(records.count[each.weight > 0].sum()) for each in lessons])
        self.lasso = (LASSO / rows.sqrt())[self.lesson]
        self._rng = generator(records.seed, "batches")
        self._validation = self._batch(members, self._held_out_rows(), held_out=True)
        self._whole = self._batch(members, torch.arange(size)[None], held_out=False) if size <= MAX_FULL_BATCH else None

    def initial(self) -> Tensor:
        return torch.cat(
            [
                self.shape.initial(self.folds, len(each.columns), generator(each.seed, each.name))
                for each in self.lessons
            ]
        )

    def held_out(self, stack: Tensor, members: Tensor) -> Tensor:
        self._validation = self._validation.of(members)
        return self._deviance(stack, self._validation)

    @torch.enable_grad()
    def gradient(self, stack: Tensor, members: Tensor) -> Tensor:
        """Of the root of the deviance, so that the lasso follows the level of the noise."""
        if self._whole:
            batch = self._whole = self._whole.of(members)
        else:
            batch = self._batch(members, torch.randint(len(self.fold_of), (1, BATCH), generator=self._rng), False)
        stack = stack.detach().requires_grad_()
        sizes = (self.shape.unpack(stack)[0].square().sum(2) + 1e-8).sqrt()
        penalty = self.lasso[members] * RELAXATION * torch.log1p(sizes / RELAXATION).sum(1)
        objective = (self._deviance(stack, batch).clamp(min=1e-8).sqrt() + penalty).sum()
        return torch.autograd.grad(objective, stack)[0].nan_to_num(0, 0, 0)

    def trained(self, stack: Tensor, curves: Tensor) -> list[Trained]:
        """`curves` is each member's held-out deviance at each check. The luck is judged against stopping where the
        other folds like best."""
        histories = (curves.nan_to_num(1e6, 1e6) * self.deviance[:, None]).split(self.folds)
        found, gains = [], self.gain[:: self.folds]
        for lesson, members, own, gain in zip(self.lessons, stack.split(self.folds), histories, gains, strict=True):
            unbiased, used = own.gather(1, (own.sum(0) - own).argmin(1, keepdim=True))[:, 0], len(lesson.columns)
            first, *layers, output, skip, bias = self.shape.unpack(members)
            output, skip, bias = ((gain * each).double() for each in (output, skip[:, :used], bias))
            luck = float((unbiased - own.amin(1)).mean()) if self.folds > 1 else 0.0
            found.append(Trained([first[:, :used], *layers], output, skip, bias, luck))
        return found

    def _held_out_rows(self) -> Tensor:
        """For each member, rows of its own fold first. Any others that fill the line get no weight."""
        shuffled = torch.randperm(len(self.fold_of), generator=self._rng)[: 32 * MAX_VALIDATION]
        elsewhere = self.fold_of[shuffled] != torch.arange(self.folds)[:, None]
        length = min(MAX_VALIDATION, int((~elsewhere).sum(1).max()))
        return shuffled[elsewhere.int().argsort(stable=True)[:, :length]][self.fold]

    def _batch(self, members: Tensor, rows: Tensor, held_out: bool) -> _Batch:
        """`rows` has a line for each member, or one for all."""
        cells = self.lesson[members, None], rows
        weight = self.weights[cells] * ((self.fold_of[rows] == self.fold[members, None]) == held_out)
        share, features = weight / weight.sum(1, keepdim=True).clamp(min=1e-30), self.features[cells]
        start = self.starts[members[:, None], rows]
        return _Batch(members, features, squash(features), start, self.targets[cells], self.gates[cells], share)

    def _deviance(self, stack: Tensor, batch: _Batch) -> Tensor:
        *layers, output, skip, bias = self.shape.unpack(stack)
        change = torch.baddbmm(bias, batch.features, skip).baddbmm(hidden(layers, batch.squashed), output)
        if batch.gates.shape[2] > 1:
            change = (change.unflatten(2, (batch.gates.shape[2], -1)) * batch.gates[..., None]).sum(2)
        deviance = self.loss.deviance(batch.start + self.gain[batch.members, None, None] * change, batch.target)
        return (deviance * batch.share).sum(1) / self.deviance[batch.members]


def _noise(lesson: Lesson) -> tuple[float, float]:
    """The deviance that the start leaves, and a change of the raw output that is about as large as that."""
    share, raw, target = lesson.weight / lesson.weight.sum(), lesson.start.mean(0).double(), lesson.target.double()
    deviance = float(share @ lesson.loss.deviance(raw, target)) + 1e-12
    curvature = float(share @ lesson.loss.derivatives(raw, target)[1].sum(1)) + 1e-12
    return deviance, (2 * deviance / curvature) ** 0.5
