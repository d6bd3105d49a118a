"""Trains the networks of all tasks and folds by Adam, with one batched pass for each group of like shape."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import chain
from math import ceil, log2, prod

import torch
from torch import Tensor

from dcgl.estimation.adam import descend
from dcgl.estimation.dataset import Dataset
from dcgl.estimation.learners.batched_networks import NetworkBatch, NetworkTask, TrainedNetworks
from dcgl.nn.bases.network import LayerSizes
from dcgl.parallel import Local, Progress, spread

MAX_BATCH = 12
"""More tasks would train no faster together, and would leave workers idle."""

Job = list[list[NetworkTask]]
"""The batches that one optimiser trains: a single one, or all that share a trunk."""


def train(tasks: list[NetworkTask], dataset: Dataset, progress: Progress) -> list[TrainedNetworks]:
    """Each task's networks. The jobs are spread over the workers."""
    jobs, done = [], 0
    for job in _jobs(tasks):
        size = sum(map(len, job))
        jobs.append((job, Local(partial(_report, progress, done / len(tasks), size / len(tasks)))))
        done += size
    trained: dict[NetworkTask, TrainedNetworks] = {}
    for (job, _), networks in zip(jobs, spread(partial(_train, dataset), jobs), strict=True):
        trained.update(zip(chain(*job), networks, strict=True))
    return [trained[task] for task in tasks]


def _jobs(tasks: list[NetworkTask]) -> list[Job]:
    """Tasks share a batch if their shapes agree, and their numbers of features do to within a factor of 2."""
    groups: dict[object, list[NetworkTask]] = defaultdict(list)
    for task in tasks:
        sizes = task.gates.shape[1], *task.start.shape, max(3, ceil(log2(len(task.columns)))), task.width, task.depth
        groups[type(task.loss), task.shared, task.is_large, sizes].append(task)
    jobs: dict[object, Job] = defaultdict(list)
    for group in groups.values():
        for start in range(0, len(group), MAX_BATCH):
            first = group[start]
            key = (len(first.start), first.width, first.depth) if first.shared else first
            jobs[key].append(group[start : start + MAX_BATCH])
    return list(jobs.values())


def _train(dataset: Dataset, job: tuple[Job, Local]) -> list[TrainedNetworks]:
    groups, progress = job
    batches = [NetworkBatch(tasks, dataset) for tasks in groups]
    if groups[0][0].shared:
        return _train_trunk(batches, progress)
    (batch,) = batches
    descent = descend(batch.initial(), batch.gradient, batch.held_out, batch.schedule, progress)
    return batch.trained(descent.best, descent.curves)


def _report(progress: Progress, done: float, part: float, share: float) -> None:
    progress("training", done + part * share)


def _train_trunk(batches: list[NetworkBatch], progress: Callable[[float], None]) -> list[TrainedNetworks]:
    """With tied weights. Each fold has one row of them, from which the member of every task gathers its own."""
    places: dict[object, int] = {}
    gathers = [
        batch.fold.new_tensor(
            [
                [places.setdefault(name, len(places)) for name in _weight_names(task, batch.shape)]
                for task in batch.tasks
            ]
        )
        for batch in batches
    ]
    pairs = list(zip(batches, gathers, strict=True))
    folds = batches[0].folds
    trunk = batches[0].lasso.new_zeros(folds, len(places))
    for batch, gather in pairs:
        for start, task_places in zip(batch.initial().split(folds), gather, strict=True):
            trunk[:, task_places] = start

    def members(trunk: Tensor, active: Tensor, gather: Tensor) -> tuple[Tensor, Tensor]:
        """The weights and the indices of a batch's members, for the folds that are still training."""
        tasks = torch.arange(len(gather), device=gather.device)
        return trunk[:, gather].transpose(0, 1).flatten(0, 1), (folds * tasks[:, None] + active).flatten()

    def gradient(trunk: Tensor, active: Tensor) -> Tensor:
        total = torch.zeros_like(trunk)
        for batch, gather in pairs:
            by_task = batch.gradient(*members(trunk, active, gather)).unflatten(0, (len(gather), -1))
            total.index_add_(1, gather.flatten(), by_task.transpose(0, 1).flatten(1))
        return total

    def held_out(trunk: Tensor, active: Tensor) -> Tensor:
        losses = [batch.held_out(*members(trunk, active, gather)) for batch, gather in pairs]
        return torch.cat(losses).view(-1, len(active)).mean(0)

    descent = descend(trunk, gradient, held_out, batches[0].schedule, progress)
    networks = []
    for batch, gather in pairs:
        weights, _ = members(descent.best, batch.fold[:folds], gather)
        networks += batch.trained(weights, descent.curves.repeat(len(gather), 1))
    return networks


def _weight_names(task: NetworkTask, shape: LayerSizes) -> list[object]:
    """Weights with one name are one weight. The first bias is the task's own, and so tells the trunk its mask."""
    columns = [*task.columns.tolist(), *[None] * (shape.inputs - len(task.columns))]
    sizes = [prod(part) for part in shape.parts]
    first_layer: list[object] = [(column, unit) for column in columns for unit in range(shape.width)]
    private = [(task, number) for number in range(sizes[1] + sum(sizes[-3:]))]
    return [*first_layer, *private[: sizes[1]], *range(sum(sizes[2:-3])), *private[sizes[1] :]]
