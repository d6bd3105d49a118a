"""Networks of like shape as one batch, with a member for each task and fold, and their loss and its gradient."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product, repeat
from math import ceil
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from dcgl.estimation.adam import Schedule
from dcgl.estimation.dataset import Dataset
from dcgl.nn.bases.network import LayerSizes, activations, squash
from dcgl.nn.chunks import chunks
from dcgl.nn.losses import Loss
from dcgl.nn.seeds import generator, permutation

# These were set by hand, beside simulated surfaces and the benchmarks.
LASSO = 0.25
"""Divided by the root of the number of rows, it is the weight of a group lasso on the weights of each input."""
RELAXATION = 0.3
"""The norm of an input's weights above which that penalty grows only as a logarithm."""
LARGE_RATE = 0.01
"""The learning rate of a large network. With six times the steps between checks, it about halved the squared error on a
rough surface of 80,000 rows."""
BATCH = 512
MAX_FULL_BATCH = 1024
EARLY_CHECKS = 8
MAX_VALIDATION = 4096
"""On how many held-out rows a member's early stopping is decided."""


@dataclass(frozen=True, eq=False)
class NetworkTask:
    """What one network must learn: the part of the target that the linear fits of the folds have left."""

    name: str
    columns: Tensor
    """Its mask: where its features are among those of all the nodes."""
    features: Tensor
    """[records, features]"""
    gates: Tensor
    """[records, heads]: which output layers add to each record's output. The first always does."""
    target: Tensor
    weight: Tensor
    start: Tensor
    """[folds, records, outputs]: the linear fits' raw outputs. On a long table only the first fold has a network."""
    loss: Loss
    width: int
    depth: int
    shared: bool
    """Whether its hidden layers are those of a trunk for all nodes."""
    seed: int
    is_large: bool = False
    """Whether to train it for longer, at a lower rate."""


@dataclass(frozen=True)
class TrainedNetworks:
    """One task's weights, each with a leading axis of folds. The networks' outputs add to the task's `start`."""

    layers: list[Tensor]
    output: Tensor
    skip: Tensor
    bias: Tensor
    optimism: float
    """By how much a row's held-out deviance is too low, because each member stopped where its own fold did best."""
    late_gain: float
    """By what share of its least the held-out deviance still fell after the first `EARLY_CHECKS` checks."""


class _Minibatch(NamedTuple):
    """Some rows for each member, as [members, columns, rows]. But `scale` and `lasso` are [members, 1, 1]."""

    features: Tensor
    squashed: Tensor
    gates: Tensor
    target: Tensor
    start: Tensor
    share: Tensor
    """Each row's share of the weight, over the deviance of the start."""
    scale: Tensor
    lasso: Tensor

    def of(self, members: Tensor | slice) -> "_Minibatch":
        return _Minibatch(*(tensor[members] for tensor in self))


class NetworkBatch:
    """The objective of several tasks' networks. `weights` are [members, size], and `members` says which those are."""

    def __init__(self, tasks: list[NetworkTask], dataset: Dataset) -> None:
        first, inputs, size = tasks[0], max(len(task.columns) for task in tasks), len(dataset)
        self.tasks = tasks
        self.loss = first.loss
        self.folds = len(first.start)
        self.shape = LayerSizes(inputs, first.width, first.depth, first.gates.shape[1] * first.target.shape[1])
        length = min(3, ceil(size / (8 * BATCH)))
        self.schedule = Schedule(steps=10 * length, patience=8 if length == 1 else 5)
        if first.is_large:
            self.schedule = Schedule(rate=LARGE_RATE, steps=20 * length**2)

        # A record's numbers lie side by side, so that a minibatch is one gather.
        self._widths = [inputs, inputs, first.gates.shape[1], first.target.shape[1], 1]
        self._records = first.features.new_empty(size, len(tasks), sum(self._widths))
        for (place, task), rows in product(enumerate(tasks), chunks(size, sum(self._widths))):
            features = pad(task.features[rows].T, (0, 0, 0, inputs - len(task.columns)))
            others = task.gates[rows].T, task.target[rows].T, task.weight[None, rows].float()
            self._records[rows, place] = torch.cat([features, squash(features), *others]).T
        self._starts = torch.cat([task.start for task in tasks]).transpose(0, 1).contiguous()
        self._fold_of_record = dataset.fold

        members = torch.arange(len(tasks) * self.folds, device=dataset.device)
        self.task, self.fold = members // self.folds, members % self.folds
        self.start_deviance, self.output_scale = self._records.new_tensor([*map(_scales, tasks)])[self.task].T
        counts = self._records.new_tensor([float(dataset.count[task.weight > 0].sum()) for task in tasks])
        self.lasso = (LASSO / counts.sqrt())[self.task]
        self._rng = generator(dataset.seed, "batches")
        self._validation = self._validation_batch()
        self._streams: dict[int, Iterator[_Minibatch]] = {}
        """The minibatches to come, by the number of members. That only falls, so it tells which they are."""

    def initial(self) -> Tensor:
        """The first weights of all the members."""
        rows = [
            self.shape.initial(self.folds, len(task.columns), generator(task.seed, task.name), self.fold.device)
            for task in self.tasks
        ]
        return torch.cat(rows)

    def held_out(self, weights: Tensor, members: Tensor) -> Tensor:
        """[members]: the deviance on each one's own fold, as a share of that of the start."""
        batch = self._validation if len(members) == len(self.fold) else self._validation.of(members)
        groups = self._groups(weights, batch)
        return torch.cat([self._forward(self.shape.unpack(stack), part)[0].flatten() for stack, part in groups])

    def gradient(self, weights: Tensor, members: Tensor) -> Tensor:
        """[members, size]: the gradient of the penalised training loss, on a fresh minibatch."""
        if len(members) not in self._streams:
            self._streams = {len(members): self._minibatches(members)}
        groups = self._groups(weights, next(self._streams[len(members)]))
        return torch.cat([self._gradient(*group) for group in groups]).nan_to_num_(0, 0, 0)

    def trained(self, weights: Tensor, curves: Tensor) -> list[TrainedNetworks]:
        """Each task's networks. `curves` [members, checks] has the results of `held_out` during training.

        A member's optimism is what it would lose by stopping where the other folds do best.
        """
        self._streams.clear()  # They refer to the batch, whose records would then wait for the garbage collector.
        deviances = curves.nan_to_num(1e6, 1e6) * self.start_deviance[:, None]
        by_task = self.tasks, weights.split(self.folds), deviances.split(self.folds), self.output_scale[:: self.folds]
        networks = []
        for task, members, history, scale in zip(*by_task, strict=True):
            unbiased = history.gather(1, (history.sum(0) - history).argmin(1, keepdim=True))[:, 0]
            optimism = float((unbiased - history.amin(1)).mean()) if self.folds > 1 else 0.0
            late_gain = float(history[:, : 1 + EARLY_CHECKS].amin(1).sum() / (history.amin(1).sum() + 1e-30)) - 1
            first, *layers, output, skip, bias = self.shape.unpack(members)
            inputs = len(task.columns)
            output, skip, bias = ((scale * part).double() for part in (output, skip[:, :inputs], bias))
            networks.append(TrainedNetworks([first[:, :inputs], *layers], output, skip, bias, optimism, late_gain))
        return networks

    def _validation_batch(self) -> _Minibatch:
        """For each member, rows of its own fold first. Any others that pad the batch get no weight."""
        shuffled = permutation(len(self._records), self._rng, self.fold.device)[: 32 * MAX_VALIDATION]
        elsewhere = self._fold_of_record[shuffled] != self.fold[: self.folds, None]
        length = min(MAX_VALIDATION, int((~elsewhere).sum(1).max()))
        by_fold = [
            self._minibatch((self.fold == fold).nonzero()[:, 0], rows[None], held_out=True)[0]
            for fold, rows in enumerate(shuffled[elsewhere.int().argsort(stable=True)[:, :length]])
        ]
        return _Minibatch(*(torch.stack(parts, 1).flatten(0, 1) for parts in zip(*by_fold, strict=True)))

    def _minibatches(self, members: Tensor) -> Iterator[_Minibatch]:
        """An endless stream. Those of several steps are gathered at once, since most of the time goes on the calls."""
        size = len(self._records)
        if size <= MAX_FULL_BATCH:
            yield from repeat(self._minibatch(members, torch.arange(size, device=members.device)[None])[0])
        steps = chunks(self.schedule.steps, len(members) * sum(self._widths) * BATCH, least=1)[0].stop
        while True:
            rows = torch.randint(size, (steps, BATCH), generator=self._rng, device=self._rng.device)
            yield from self._minibatch(members, rows.to(members.device))

    def _minibatch(self, members: Tensor, rows: Tensor, held_out: bool = False) -> list[_Minibatch]:
        """For each row of indices, those records. They have weight only outside each member's fold, or if `held_out`
        only inside it."""
        records = self._records.index_select(0, rows.flatten()).unflatten(0, rows.shape).permute(0, 2, 3, 1)
        *columns, weight = records.contiguous().index_select(1, self.task[members]).split(self._widths, 2)
        starts = self._starts[rows].permute(0, 2, 3, 1).contiguous().index_select(1, members)
        weight = weight * ((self._fold_of_record[rows][:, None, None] == self.fold[members, None, None]) == held_out)
        shares = weight / weight.sum(3, keepdim=True).clamp(min=1e-30) / self.start_deviance[members, None, None]
        own = self.output_scale[members, None, None], self.lasso[members, None, None]
        return [_Minibatch._make((*step, *own)) for step in zip(*columns, starts, shares, strict=True)]

    def _groups(self, weights: Tensor, batch: _Minibatch) -> list[tuple[Tensor, _Minibatch]]:
        """So many members at once that their hidden layers stay in the cache."""
        groups = chunks(len(weights), batch.share.shape[2] * self.shape.width, least=1)
        return [(weights[at], batch.of(at)) for at in groups] if len(groups) > 1 else [(weights, batch)]

    def _forward(self, parts: list[Tensor], batch: _Minibatch) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Each member's relative deviance; its raw output; and each hidden layer, before and after its activation."""
        *layers, output, skip, bias = parts
        units = activations(layers, batch.squashed)
        change = bias.mT.baddbmm(output.mT, units[-1]).baddbmm_(skip.mT, batch.features)
        if batch.gates.shape[1] > 1:
            change = (change.unflatten(1, (batch.gates.shape[1], -1)) * batch.gates[:, :, None]).sum(1)
        raw = batch.start.addcmul(batch.scale, change).mT
        return batch.share.bmm(self.loss.deviance(raw, batch.target.mT).unsqueeze(2)), raw, units

    def _gradient(self, weights: Tensor, batch: _Minibatch) -> Tensor:
        """The gradient of the deviance's root, as in the square-root lasso, whose penalty follows the noise's level.

        Backpropagation is written out, since autograd would take as long again.
        """
        *layers, above, _, _ = parts = self.shape.unpack(weights)
        deviance, raw, units = self._forward(parts, batch)
        rate = deviance.clamp_(min=1e-8).rsqrt_().mul_(batch.scale).div_(2)
        back = self.loss.derivatives(raw, batch.target.mT)[0].mT * (batch.share * rate)
        if batch.gates.shape[1] > 1:
            back = (batch.gates[:, :, None] * back[:, None]).flatten(1, 2)
        gradients = [units[-1].bmm(back.mT), batch.features.bmm(back.mT), back.sum(2)]
        for layer in reversed(range(self.shape.depth)):
            back = above * back if back.shape[1] == 1 else above.bmm(back)
            back, above = torch.ops.aten.silu_backward.default(back, units[2 * layer + 1]), layers[2 * layer]
            gradients = [units[2 * layer].bmm(back.mT), back.sum(2), *gradients]
        norms = torch.linalg.vector_norm(layers[0], dim=2, keepdim=True).clamp_(min=1e-4)
        gradients[0].addcdiv_(batch.lasso * layers[0], norms.addcmul(norms, norms, value=1 / RELAXATION))
        return torch.cat([gradient.flatten(1) for gradient in gradients], 1)


def _scales(task: NetworkTask) -> tuple[float, float]:
    """The mean deviance that the start leaves, and a change of the raw output that is about as large as that."""
    share, raw, target = task.weight / task.weight.sum(), task.start.mean(0).double(), task.target.double()
    deviance = float(share @ task.loss.deviance(raw, target)) + 1e-12
    hessian = float(share @ task.loss.derivatives(raw, target)[1].sum(1)) + 1e-12
    return deviance, (2 * deviance / hessian) ** 0.5
