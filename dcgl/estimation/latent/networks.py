"""Adds networks to a district's linear means, and trains every fold's together on the marginal likelihood."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Set
from dataclasses import replace

import torch
from torch import Tensor

from dcgl.estimation.adam import Schedule, descend
from dcgl.estimation.latent.likelihood import PARAMS, MarginalLikelihood, Placement, Slot
from dcgl.estimation.latent.start import FIXED
from dcgl.model.options import Options
from dcgl.nn.bases.network import LayerSizes
from dcgl.nn.seeds import generator, permutation

BATCH, LONE_BATCH = 128, 256
"""How many records a step reads: for a network on each fold, and for a single one, whose steps are mostly overhead."""
HIDDEN_RIDGE = 10.0
"""The ridge that holds the last layer near its trained weights, when it is fitted again on all the rows."""
MAX_VALIDATION = 4096
PLACE_EVERY = 5
"""For how many steps the quadrature rule is placed at once. In so few, a posterior hardly moves."""
PROGRESS, PROGRESS_IN_FOLD = 3e-4, 0.5
"""The least gain that renews a member's patience, in nats a row and in nats over its whole fold."""
SCHEDULE = Schedule(0.01, steps=25, checks=120, patience=5, slow_every=2, slowing=0.5, least_share=0.0, averaging=0.03)
"""What is kept is a running mean of the weights: where the noise is small, their jitter costs more than any misfit."""


@torch.enable_grad()
def trained(
    simple: MarginalLikelihood, options: Mapping[Slot, Options], reads: Set[str], progress: Callable[[float], None]
) -> tuple[MarginalLikelihood, bool]:
    """From each fold's fit so far to its networks, and whether all of them stopped improving on their own fold.

    The networks read the parents in `reads`. The means stay linear in the others.
    """
    dataset, folds = simple.dataset, simple.dataset.members.folds
    start, rng = _deepened(simple, options, reads), generator(dataset.seed, simple.district.nodes, "batches")
    tensors = [start.coefficients, *(layer for slot in options for layer in start.regressions[slot].layers)]
    stack = torch.cat([tensor.flatten(1).double() for tensor in tensors], 1)
    scale = torch.ones_like(stack[0])
    scale[: len(start.ridge)] = start.ridge < FIXED
    for slot, place in start.places.items():
        scale[place[:, start.regressions[slot].spline_columns]] = 0
    if PARAMS in start.places:
        scale[start.places[PARAMS]] = stack[0, start.places[PARAMS]].abs().clamp(max=1)

    # The descent is in units of each weight's scale, and one that has none stays as it is in every fold.
    pinned, stack = stack[0] * (scale == 0), torch.where(scale > 0, stack / scale, 0)

    def unpacked(stack: Tensor) -> MarginalLikelihood:
        coefficients, *pieces = (pinned + stack * scale).split([like[0].numel() for like in tensors], 1)
        layers = (flat.unflatten(1, like.shape[1:]).float() for flat, like in zip(pieces, tensors[1:], strict=True))
        moved = start.at(coefficients).regressions
        deep = {slot: replace(moved[slot], layers=tuple(next(layers) for _ in moved[slot].layers)) for slot in options}
        return replace(start, regressions={**moved, **deep})

    training = dataset.training(dataset.weight)
    validation = permutation(len(dataset), rng, dataset.device)[: folds * MAX_VALIDATION]

    @torch.no_grad()
    def held_out(stack: Tensor, members: Tensor) -> Tensor:
        scores = []
        for member, fold in zip(stack, members, strict=True):
            rows = validation[dataset.fold[validation] == fold]
            scores.append(unpacked(member[None]).loglk(rows)[0] @ dataset.weight[rows] / dataset.weight[rows].sum())
        return torch.stack(scores)

    batches: deque[Placement] = deque()
    batch_size = BATCH if len(stack) > 1 else LONE_BATCH

    def gradient(stack: Tensor, members: Tensor) -> Tensor:
        if not batches or len(batches[0].noise) != len(members):
            batches.clear()
            batches.extend(_batches(unpacked(stack), batch_size, rng))
        return -_gradient(unpacked, stack, batches.popleft(), training[members] > 0)

    worthwhile = max(PROGRESS, PROGRESS_IN_FOLD * folds / float(dataset.count.sum()))
    descent = descend(
        stack, gradient, lambda x, members: -held_out(x, members), replace(SCHEDULE, least_gain=worthwhile), progress
    )
    return unpacked(descent.best), descent.converged


def _batches(likelihood: MarginalLikelihood, size: int, rng: torch.Generator) -> Iterator[Placement]:
    """Minibatches of records, drawn by weight, with their quadrature points."""
    weight = likelihood.dataset.weight
    drawn = torch.multinomial(weight.cpu(), PLACE_EVERY * size, replacement=True, generator=rng).to(weight.device)
    rows, index = drawn.unique(return_inverse=True)
    placement = Placement.joined([*map(likelihood.placed, rows.split(likelihood.capacity))])
    return (placement[batch] for batch in index.split(size))


def _gradient(
    unpacked: Callable[[Tensor], MarginalLikelihood], stack: Tensor, batch: Placement, used: Tensor
) -> Tensor:
    stack, gradient = stack.detach().requires_grad_(), torch.zeros_like(stack)
    likelihood = unpacked(stack)
    for some in torch.arange(len(batch.rows), device=stack.device).split(likelihood.capacity):
        loglk = likelihood.loglk_at(batch[some]) * used[:, batch.rows[some]]
        gradient += torch.autograd.grad(loglk.sum() / len(batch.rows), stack, retain_graph=True)[0]
    return gradient


def _deepened(simple: MarginalLikelihood, options: Mapping[Slot, Options], reads: Set[str]) -> MarginalLikelihood:
    regressions, device = dict(simple.regressions), simple.dataset.device
    for slot, settings in options.items():
        members, outputs, _ = regressions[slot].coefficients.shape
        shape = LayerSizes(regressions[slot].spline_columns.start - 1, settings.width, settings.depth, outputs)
        layers = shape.unpack(shape.initial(members, shape.inputs, generator(settings.seed, slot), device))[:-3]
        regressions[slot] = regressions[slot].deepened(layers, HIDDEN_RIDGE, reads)
    return replace(simple, regressions=regressions)
