"""Trains the networks of all nodes, candidates and folds together, in one batched pass for each block of like shape."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import chain
from math import ceil, log2, prod

import torch
from torch import Tensor

from dcgl.compiler.blocks import Block, Lesson, Trained
from dcgl.compiler.descent import descend
from dcgl.compiler.network import Shape
from dcgl.compiler.records import Records
from dcgl.parallel import Local, spread

Progress = Callable[[str, float], None]
"""Told what is being done, and what share of it is done."""

MAX_BLOCK = 40


def train(lessons: list[Lesson], records: Records, progress: Progress) -> list[Trained]:
    groups: dict[object, list[Lesson]] = defaultdict(list)
    for each in lessons:
        size = max(3, ceil(log2(len(each.columns))))
        groups[each.loss, each.gates.shape[1], each.target.shape[1], size, each.width, each.depth, each.shared].append(
            each
        )
    parties: dict[object, list[list[Lesson]]] = defaultdict(list)
    for group in groups.values():
        for first in range(0, len(group), MAX_BLOCK):
            some = group[first : first + MAX_BLOCK]
            parties[(some[0].width, some[0].depth) if some[0].shared else some[0]].append(some)

    order: list[Lesson] = []
    work = []
    for party in parties.values():
        done, part = len(order) / len(lessons), sum(map(len, party)) / len(lessons)
        work.append((party, Local(partial(_report, progress, done, part))))
        order += chain(*party)
    trained = dict(zip(order, chain.from_iterable(spread(partial(_taught, records), work)), strict=True))
    return [trained[each] for each in lessons]


def _taught(records: Records, work: tuple[list[list[Lesson]], Local]) -> list[Trained]:
    """Blocks that must train together. This may run on a worker."""
    party, progress = work
    blocks = [Block(some, records) for some in party]
    trained = _with_one_trunk(blocks, progress) if party[0][0].shared else _apart(blocks[0], progress)
    return [trained[each] for each in chain(*party)]


def _report(progress: Progress, done: float, part: float, share: float) -> None:
    progress("training", done + part * share)


def _apart(block: Block, progress: Callable[[float], None]) -> dict[Lesson, Trained]:
    found = descend(block.initial(), block.gradient, block.held_out, block.schedule, progress)
    return block.trained(found.best, found.curves)


def _with_one_trunk(blocks: list[Block], progress: Callable[[float], None]) -> dict[Lesson, Trained]:
    """The paper's conditioner. Each fold has one row of weights, from which every lesson's member picks its own."""
    places: dict[object, int] = {}
    picks = [
        torch.tensor(
            [
                [places.setdefault(name, len(places)) for name in _weight_names(each, block.shape)]
                for each in block.lessons
            ]
        )
        for block in blocks
    ]
    folds = blocks[0].folds
    trunk = torch.zeros(folds, len(places))
    for block, pick in zip(blocks, picks, strict=True):
        for start, own in zip(block.initial().split(folds), pick, strict=True):
            trunk[:, own] = start

    def members(trunk: Tensor, going: Tensor, pick: Tensor) -> tuple[Tensor, Tensor]:
        return trunk[:, pick].transpose(0, 1).flatten(0, 1), (
            folds * torch.arange(len(pick))[:, None] + going
        ).flatten()

    def gradient(trunk: Tensor, going: Tensor) -> Tensor:
        total = torch.zeros_like(trunk)
        for block, pick in zip(blocks, picks, strict=True):
            slopes = block.gradient(*members(trunk, going, pick)).unflatten(0, (len(pick), -1))
            total.index_add_(1, pick.flatten(), slopes.transpose(0, 1).flatten(1))
        return total

    def held_out(trunk: Tensor, going: Tensor) -> Tensor:
        losses = [block.held_out(*members(trunk, going, pick)) for block, pick in zip(blocks, picks, strict=True)]
        return torch.cat(losses).view(-1, len(going)).mean(0)

    found = descend(trunk, gradient, held_out, blocks[0].schedule, progress)
    trained: dict[Lesson, Trained] = {}
    for block, pick in zip(blocks, picks, strict=True):
        trained |= block.trained(members(found.best, torch.arange(folds), pick)[0], found.curves.repeat(len(pick), 1))
    return trained


def _weight_names(lesson: Lesson, shape: Shape) -> list[object]:
    """Weights with one name are one weight. The first bias is the lesson's own, and so tells the trunk its mask."""
    columns = [*lesson.columns.tolist(), *[None] * (shape.inputs - len(lesson.columns))]
    sizes = [prod(part) for part in shape.parts]
    names: list[object] = [(column, unit) for column in columns for unit in range(shape.width)]
    own = [(lesson, number) for number in range(sizes[1] + sum(sizes[-3:]))]
    return [*names, *own[: sizes[1]], *range(sum(sizes[2:-3])), *own[sizes[1] :]]
