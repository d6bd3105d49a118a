"""Fits a shape model (`dcgl.nn.shape`) by maximum likelihood, with a member for each fold."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import inf, prod, sqrt

import torch
from torch import Tensor
from torch.nn.functional import pad

from dcgl.estimation.adam import Schedule, descend
from dcgl.estimation.families.subsample import WORST_ROW, Subsample, winsorised
from dcgl.estimation.mestimator import Quadratic, maximise, solve, with_ridge
from dcgl.nn.seeds import normal
from dcgl.nn.shape import bottleneck_columns

Loglk = Callable[[Tensor, Tensor, Tensor], Tensor]
"""From raw parameters [..., rows, parameters], those rows of the sample and each member's fold, to log-likelihoods."""

RANK = 8
"""How many columns the bottleneck has, beside its constant."""
BATCH = 256
"""The rows in a minibatch. Half as many serve on a short table."""
SHORT_TABLE = 2000
SCHEDULE = Schedule(
    steps=20, checks=60, patience=3, slow_every=1, slowing=0.7, least_share=0.0, least_gain=1.5e-3, averaging=0.1
)
RESUMED = 0.7
"""The share of the learning rate at which training goes on after a pause, since Adam's first steps are its largest."""
LEAST_NATS = 2.0
"""On a short table, a gain of less than this over all the rows is chance."""
GROUP_LASSO = 0.2
"""The penalty on the weights of each input, times the root of the number of rows."""
MAX_GRADIENT = 100.0
"""Where a row's gradient in a raw parameter is clipped."""
MAX_VALIDATION_ROWS = 4096
MAX_INFORMATION_ROWS = 8192
MAX_SLOPES = 512
"""The most direct slopes in all, from inputs to raw parameters."""
TRAINED_RIDGE = 100.0
"""In rows' worth: what holds a slope near the value that Adam gave it, when the last layer is fitted on all rows."""
FIRM_RIDGE, LOOSE_RIDGE = 3.0, 0.3
"""The ridges of the replicates, over the root of the number of rows: for the bottleneck, and for the rest. Many
directions of a flexible family hardly change it, and only to first order; a replicate must not go far along those."""
CONSTANT_RIDGE = 0.5
"""The ridge on a shape parameter that is the same in all rows."""

_CHUNK = 8192


@dataclass(frozen=True)
class Architecture:
    """The architecture of a shape model's network."""

    width: int = 0
    depth: int = 0
    """0 for a linear conditioner."""
    direct: int = 0
    """How many of the first raw parameters read each input directly."""


class ShapeFit:
    """A shape model in training. Adam fits all its weights, and Newton's method its last layer and direct slopes.

    The information is estimated by the outer product of the rows' scores (Berndt, Hall, Hall and Hausman 1974).
    """

    def __init__(
        self, sample: Subsample, inputs: Tensor, loglk: Loglk, start: Tensor, shape: Architecture, rng: torch.Generator
    ) -> None:
        """`inputs` is [rows, inputs]. `start` is [members, raw parameters]: a member for each fold, or a single one."""
        self.sample, self.inputs, self.loglk, self.rng = sample, inputs, loglk, rng
        self.folds = torch.arange(len(start), device=inputs.device)
        size, parameters = inputs.shape[1], start.shape[1]
        sizes = [size, *[shape.width] * shape.depth]
        hidden = [part for before in sizes[:-1] for part in [(before, shape.width), (1, shape.width)]]
        network = [*hidden, (shape.width, RANK)] if hidden else []
        direct = min(shape.direct, parameters, max(1, MAX_SLOPES // max(size, 1)))
        layers = [(size, RANK), *network] if size else []
        self.shapes = [*layers, (1 + RANK if size else 1, parameters), (size, direct)]
        self.weights = inputs.new_zeros(len(start), sum(map(prod, self.shapes)))
        """[members, all the weights], in the order of `shapes`."""
        *bottleneck, last, _ = self._unpack(self.weights)
        for layer in bottleneck:
            layer[:] = normal(layer.shape, rng, layer) / sqrt(layer.shape[1] + 1)
        last[:, 0] = start
        self.validation_loglk = -inf
        """Once trained, the mean held-out log-likelihood."""

    @property
    def varies(self) -> bool:
        """Whether the raw parameters depend on the parents."""
        return self.inputs.shape[1] > 0

    def train(self, checks: int = SCHEDULE.checks) -> "ShapeFit":
        """Adam with early stopping. The folds stop together, lest any be tuned to its own held-out rows."""
        sample, shape, training = self.sample, self.weights.shape, self.sample.training()
        size = BATCH if len(sample) > SHORT_TABLE else BATCH // 2

        def gradient(weights: Tensor, _: Tensor) -> Tensor:
            batch = torch.randint(len(sample), (size,), generator=self.rng, device=self.rng.device)
            rows = batch.to(weights.device) if len(sample) > BATCH else self._first(len(sample))
            return self._gradient(weights.view(shape), rows, training[:, rows]).view(1, -1)

        def loss(weights: Tensor, _: Tensor) -> Tensor:
            return weights.new_tensor([-self._validate(weights.view(shape))])

        schedule = replace(
            SCHEDULE,
            rate=SCHEDULE.rate * (1 if self.validation_loglk == -inf else RESUMED),
            checks=checks if shape[1] else 0,
            steps=SCHEDULE.steps * min(3, 1 + len(sample) // 10_000),
            least_gain=max(SCHEDULE.least_gain, LEAST_NATS / sample.effective_size),
        )
        descent = descend(self.weights.view(1, -1), gradient, loss, schedule, lambda _: None)
        self.weights = descent.best.view(shape)
        self.validation_loglk = -float(descent.curves.min())
        return self

    def fit_last_layer(self, row_weights: Tensor, steps: int, ridge: float = TRAINED_RIDGE) -> "ShapeFit":
        """Newton's method, with a ridge towards the present values.

        `row_weights` are those of the sample's first rows: [rows], or [members, rows].
        """
        row_weights = row_weights.expand(len(self.folds), -1)
        first = sum(map(prod, self.shapes[:-2]))
        frozen, start = self.weights[:, :first], self.weights[:, first:].double()
        if not start.numel():
            return self

        def objective(points: Tensor, members: Tensor) -> Tensor:
            layers = self._unpack(torch.cat([frozen[members], points.float()], 1))
            chunks = self._first(row_weights.shape[1]).split(_CHUNK)
            loglk = torch.cat([self.loglk(_raw(layers, self.inputs[x]), x, members[:, None]) for x in chunks], 1)
            return (row_weights[members] * winsorised(loglk, 10 * WORST_ROW)).sum(1)

        def expand(points: Tensor, members: Tensor) -> Quadratic:
            weights, used = torch.cat([frozen[members], points.float()], 1), row_weights[members]
            loglk, gradient, information = self._derivatives(weights, members, used[:, None].float(), used)
            return Quadratic((used * winsorised(loglk, 10 * WORST_ROW)).sum(1), gradient[:, 0], information)

        constant = CONSTANT_RIDGE if ridge < TRAINED_RIDGE else LOOSE_RIDGE * sqrt(self.sample.effective_size)
        ridges = self._ridges(ridge, ridge, constant)
        optimum = maximise(
            expand, start, max_steps=steps, tolerance=0.025, ridge=ridges, prior=start, objective=objective
        )
        self.weights = torch.cat([frozen, optimum.point.float()], 1)
        return self

    def held_out(self, inputs: Tensor, fold: Tensor, weights: Tensor | None = None) -> Tensor:
        """[rows, raw parameters] at any inputs, each from the member that did not train on the row's fold."""
        weights = self.weights if weights is None else weights
        raw = inputs.new_empty(len(inputs), self.shapes[-2][1])
        for member in range(len(self.folds)):
            raw[fold == member] = _raw(self._unpack(weights[member, None]), inputs[fold == member])[0]
        return raw

    def members(self, multipliers: Tensor | None, is_free_form: bool) -> tuple[list[Tensor], Tensor, Tensor]:
        """A ShapeModel's layers, last layer and slopes. The last two get a one-step bootstrap replicate for each row
        of `multipliers` [replicates, rows], or copies if there are none."""
        *layers, last, slopes = self._unpack(self.weights)
        fitted = torch.cat([last.flatten(1), slopes.flatten(1)], 1)
        sample, rounds = self.sample, self.sample.dataset.members.rounds
        moves = fitted.new_zeros(len(fitted), rounds, fitted.shape[1])
        if multipliers is not None and fitted.numel():
            by_fold = (multipliers * sample.weight.float()).unflatten(0, (rounds, -1)).transpose(0, 1)
            row_weights = sample.weight.expand(len(fitted), -1)
            _, gradients, information = self._derivatives(self.weights, self.folds, by_fold, row_weights)
            firm, loose = (ridge * sqrt(sample.effective_size) for ridge in (FIRM_RIDGE, LOOSE_RIDGE))
            ridges = self._ridges(firm, loose, loose if is_free_form else CONSTANT_RIDGE)
            moves = solve(with_ridge(information, ridges), gradients).float()
        every = (fitted + pad(moves.transpose(0, 1), (0, 0, 0, 0, 1, 0))).flatten(0, 1)
        pieces = every.split([last[0].numel(), slopes[0].numel()], 1)
        last, slopes = (piece.reshape(len(every), *size) for piece, size in zip(pieces, self.shapes[-2:], strict=True))
        return [layer.clone() for layer in layers], last, slopes

    def _first(self, count: int) -> Tensor:
        return torch.arange(count, device=self.inputs.device)

    def _unpack(self, weights: Tensor) -> list[Tensor]:
        pieces = weights.split([*map(prod, self.shapes)], 1)
        return [piece.view(len(weights), *shape) for piece, shape in zip(pieces, self.shapes, strict=True)]

    def _validate(self, weights: Tensor) -> float:
        sample = self.sample[:MAX_VALIDATION_ROWS]
        raw = self.held_out(self.inputs[: len(sample)], sample.fold, weights)
        return sample.total(self.loglk(raw, self._first(len(sample)), sample.fold)) / float(sample.weight.sum())

    @torch.enable_grad()
    def _loglk_and_scores(self, raw: Tensor, rows: Tensor, members: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's log-likelihood, and its gradient in the raw parameters, clipped so that no outlier dominates."""
        raw = raw.detach().requires_grad_()
        loglk = self.loglk(raw, rows, members[:, None])
        (scores,) = torch.autograd.grad(loglk.sum(), raw)
        return loglk.detach(), scores.nan_to_num(0, 0, 0).clamp(-MAX_GRADIENT, MAX_GRADIENT)

    @torch.enable_grad()
    def _gradient(self, weights: Tensor, rows: Tensor, row_weights: Tensor) -> Tensor:
        """The gradient of a batch's loss, with a concave group lasso: the sum over inputs of log(1 + weights' norm)."""
        layers = [layer.requires_grad_() for layer in self._unpack(weights.detach())]
        raw = _raw(layers, self.inputs[rows])
        shares = row_weights / row_weights.sum(1, keepdim=True).clamp(min=1e-30)
        _, scores = self._loglk_and_scores(raw, rows, self.folds)
        gradients = torch.autograd.grad((raw * (scores * -shares.float()[..., None])).sum(), layers)
        reading_inputs = [*range(min(2, len(layers) - 2)), -1]
        with torch.no_grad():
            squares = torch.cat([layers[index] for index in reading_inputs], 2).square()
            norms = (squares.sum(2, keepdim=True) + 1e-8).sqrt()
            shrinkage = GROUP_LASSO / sqrt(self.sample.effective_size) / (norms * (1 + norms))
            for index in reading_inputs:
                gradients[index].addcmul_(layers[index], shrinkage)
        return torch.cat([gradient.flatten(1) for gradient in gradients], 1)

    def _derivatives(
        self, weights: Tensor, members: Tensor, multipliers: Tensor, row_weights: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The rows' log-likelihoods; their scores in the last layer and the slopes, summed under `multipliers`
        [members, sums, rows]; and the information under `row_weights` [members, rows]."""
        layers, direct = self._unpack(weights), self.shapes[-1][1]
        loglks, sums, outer = [], weights.new_zeros(()), weights.new_zeros(())
        for rows in self._first(row_weights.shape[1]).split(_CHUNK // 4):
            inputs = self.inputs[rows]
            loglk, in_raw = self._loglk_and_scores(_raw(layers, inputs), rows, members)
            in_last = bottleneck_columns(layers[:-2], inputs[None])[..., None] * in_raw[:, :, None]
            in_slopes = inputs[..., None] * in_raw[:, :, None, :direct]
            scores = torch.cat([in_last.flatten(2), in_slopes.flatten(2)], 2)
            loglks.append(loglk)
            sums = sums + multipliers[..., rows] @ scores
            if rows[0] < MAX_INFORMATION_ROWS:
                outer = outer + (scores.mT @ (scores * row_weights[:, rows, None].float())).double()
        information = outer * row_weights.sum() / row_weights[:, :MAX_INFORMATION_ROWS].sum()
        information = information + 1e-5 * information.diagonal(dim1=1, dim2=2).diag_embed()
        return torch.cat(loglks, 1), sums.double(), information

    def _ridges(self, bottleneck: float, direct: float, constant: float) -> Tensor:
        """[members, coefficients]. A slope's ridge is in proportion to the mean square of what it multiplies."""
        inputs = self.inputs[None, :MAX_VALIDATION_ROWS]
        designs = bottleneck_columns(self._unpack(self.weights)[:-2], inputs), inputs
        last, slopes = (
            (ridge * (design.square().mean(1) + 0.01))[..., None].expand(len(self.folds), *shape).clone()
            for design, ridge, shape in zip(designs, (bottleneck, direct), self.shapes[-2:], strict=True)
        )
        last[:, 0] = constant
        return torch.cat([last.flatten(1), slopes.flatten(1)], 1).double()


def _raw(layers: list[Tensor], inputs: Tensor) -> Tensor:
    """[members, rows, raw parameters]"""
    *bottleneck, last, slopes = layers
    return bottleneck_columns(bottleneck, inputs[None]) @ last + pad(
        inputs @ slopes, (0, last.shape[2] - slopes.shape[2])
    )
