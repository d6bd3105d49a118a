"""Networks of like shape as one batch, with a member for each task and fold, and their loss and its gradient."""

from dataclasses import dataclass, fields
from math import ceil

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


@dataclass(frozen=True)
class _Minibatch:
    """Some rows for each member. Every field is [members, columns, rows]."""

    features: Tensor
    squashed: Tensor
    gates: Tensor
    target: Tensor
    start: Tensor
    share: Tensor

    @property
    def tensors(self) -> list[Tensor]:
        return [getattr(self, field.name) for field in fields(self)]

    def __getitem__(self, members: Tensor | slice) -> "_Minibatch":
        return _Minibatch(*(tensor[members] for tensor in self.tensors))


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

        features = torch.stack([pad(task.features.T, (0, 0, 0, inputs - len(task.columns))) for task in tasks])
        gates, target = torch.stack([task.gates.T for task in tasks]), torch.stack([task.target.T for task in tasks])
        parts = [features, squash(features), gates, target, torch.stack([task.weight.float()[None] for task in tasks])]
        # A record's numbers lie side by side, so that a minibatch is one gather.
        self._records = torch.cat([part.permute(2, 0, 1) for part in parts], 2)
        self._widths = [part.shape[1] for part in parts]
        self._starts = torch.cat([task.start for task in tasks]).transpose(0, 1).contiguous()
        self._fold_of_record = dataset.fold

        members = torch.arange(len(tasks) * self.folds, device=dataset.device)
        self.task, self.fold = members // self.folds, members % self.folds
        self.start_deviance, self.output_scale = features.new_tensor([_scales(task) for task in tasks])[self.task].T
        rows = features.new_tensor([float(dataset.count[task.weight > 0].sum()) for task in tasks])
        self.lasso = (LASSO / rows.sqrt())[self.task]
        self._rng = generator(dataset.seed, "batches")
        self._validation = self._validation_batch()
        every_row = torch.arange(size, device=dataset.device)
        self._full = self._minibatch(members, every_row, held_out=False) if size <= MAX_FULL_BATCH else None

    def initial(self) -> Tensor:
        """The first weights of all the members."""
        rows = [
            self.shape.initial(self.folds, len(task.columns), generator(task.seed, task.name), self.fold.device)
            for task in self.tasks
        ]
        return torch.cat(rows)

    def held_out(self, weights: Tensor, members: Tensor) -> Tensor:
        """[members]: the deviance on each one's own fold, as a share of that of the start."""
        groups = self._groups(len(members), self._validation)
        return torch.cat([self._forward(weights[at], members[at], self._validation[members[at]])[0] for at in groups])

    def gradient(self, weights: Tensor, members: Tensor) -> Tensor:
        """[members, size]: the gradient of the penalised training loss, on a fresh minibatch."""
        if self._full is None:
            rows = torch.randint(len(self._records), (BATCH,), generator=self._rng, device=self._rng.device)
            batch = self._minibatch(members, rows.to(members.device), held_out=False)
        else:
            batch = self._full if len(members) == len(self.fold) else self._full[members]
        groups = self._groups(len(members), batch)
        return torch.cat([self._gradient(weights[at], members[at], batch[at]) for at in groups]).nan_to_num_(0, 0, 0)

    def trained(self, weights: Tensor, curves: Tensor) -> list[TrainedNetworks]:
        """Each task's networks. `curves` [members, checks] has the results of `held_out` during training.

        A member's optimism is what it would lose by stopping where the other folds do best.
        """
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
            self._minibatch((self.fold == fold).nonzero()[:, 0], rows, held_out=True).tensors
            for fold, rows in enumerate(shuffled[elsewhere.int().argsort(stable=True)[:, :length]])
        ]
        return _Minibatch(*(torch.stack(parts, 1).flatten(0, 1) for parts in zip(*by_fold, strict=True)))

    def _minibatch(self, members: Tensor, rows: Tensor, held_out: bool) -> _Minibatch:
        """These rows, with weight only in each member's own fold if `held_out`, and else only outside it."""
        records = self._records.index_select(0, rows).permute(1, 2, 0).contiguous().index_select(0, self.task[members])
        features, squashed, gates, target, weight = records.split(self._widths, 1)
        weight = weight * ((self._fold_of_record[rows] == self.fold[members, None, None]) == held_out)
        start = self._starts.index_select(0, rows).permute(1, 2, 0).index_select(0, members)
        share = weight / weight.sum(2, keepdim=True).clamp(min=1e-30)
        return _Minibatch(features, squashed, gates, target, start, share)

    def _groups(self, members: int, batch: _Minibatch) -> list[slice]:
        """So many members at once that their hidden layers stay in the cache."""
        return chunks(members, batch.share.shape[2] * self.shape.width, least=1)

    def _forward(self, weights: Tensor, members: Tensor, batch: _Minibatch) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Each member's relative deviance; its raw output; and each hidden layer, before and after its activation."""
        *layers, output, skip, bias = self.shape.unpack(weights)
        units = activations(layers, batch.squashed)
        change = (output.mT @ units[-1]).baddbmm_(skip.mT, batch.features).add_(bias.mT)
        if batch.gates.shape[1] > 1:
            change = (change.unflatten(1, (batch.gates.shape[1], -1)) * batch.gates[:, :, None]).sum(1)
        raw = batch.start.addcmul(self.output_scale[members, None, None], change).mT
        deviance = (self.loss.deviance(raw, batch.target.mT) * batch.share[:, 0]).sum(1)
        return deviance / self.start_deviance[members], raw, units

    def _gradient(self, weights: Tensor, members: Tensor, batch: _Minibatch) -> Tensor:
        """The gradient of the deviance's root, as in the square-root lasso, whose penalty follows the noise's level.

        Backpropagation is written out, since autograd would take as long again.
        """
        deviance, raw, units = self._forward(weights, members, batch)
        *layers, output, _, _ = self.shape.unpack(weights)
        rate = self.output_scale[members] / (2 * self.start_deviance[members] * deviance.clamp(min=1e-8).sqrt())
        back = self.loss.derivatives(raw, batch.target.mT)[0].mT * (batch.share * rate[:, None, None])
        back = (batch.gates[:, :, None] * back[:, None]).flatten(1, 2)
        gradients, above = [units[-1] @ back.mT, batch.features @ back.mT, back.sum(2)], output
        for layer in reversed(range(self.shape.depth)):
            back = above * back if back.shape[1] == 1 else above @ back
            back, above = torch.ops.aten.silu_backward(back, units[2 * layer + 1]), layers[2 * layer]
            gradients = [units[2 * layer] @ back.mT, back.sum(2), *gradients]
        norms = (layers[0].square().sum(2, keepdim=True) + 1e-8).sqrt()
        gradients[0] += self.lasso[members, None, None] * layers[0] / (norms * (1 + norms / RELAXATION))
        return torch.cat([gradient.flatten(1) for gradient in gradients], 1)


def _scales(task: NetworkTask) -> tuple[float, float]:
    """The mean deviance that the start leaves, and a change of the raw output that is about as large as that."""
    share, raw, target = task.weight / task.weight.sum(), task.start.mean(0).double(), task.target.double()
    deviance = float(share @ task.loss.deviance(raw, target)) + 1e-12
    hessian = float(share @ task.loss.derivatives(raw, target)[1].sum(1)) + 1e-12
    return deviance, (2 * deviance / hessian) ** 0.5
