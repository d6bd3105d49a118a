"""A fitted regression, which gives one parameter of a node's distribution, such as its mean, from its parents."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod

import numpy as np
import torch
from torch import Tensor, nn

from dcgl.nn.bases.basis import Basis
from dcgl.nn.bases.levels import LevelEffects
from dcgl.nn.bases.periodic import Harmonics
from dcgl.nn.chunks import chunks
from dcgl.nn.encoding import Encoding, side_by_side, with_derived
from dcgl.nn.interpolation import LEAST_SAVED, RawFunction, interpolated
from dcgl.nn.losses import BinomialLoss, GammaLoss, Loss, MultinomialLoss, scaled_exp
from dcgl.nn.members import Members
from dcgl.nn.products import add_products


@dataclass(frozen=True)
class Output:
    """The inverse link and the scaling that take a linear predictor, `raw`, to a mean in the target's own units."""

    loss: Loss
    centre: float
    """0 unless the loss is squared."""
    scale: float
    low: float = -torch.inf
    high: float = torch.inf
    """With `low`, the limits of the linear predictor."""

    def __call__(self, raw: Tensor) -> Tensor:
        """From [..., outputs] to the mean, [...]; or for classes to their probabilities, [..., classes]."""
        if isinstance(self.loss, MultinomialLoss):
            return self.loss.mean(self.confined(raw))
        if self.loss.is_quadratic:
            return torch.add(raw.new_tensor(self.centre), self.confined(raw)[..., 0], alpha=self.scale)
        return scaled_exp(raw[..., 0], self.scale, self.low, self.high)

    def link(self, mean: Tensor) -> Tensor:
        """The linear predictor that gives this mean."""
        if isinstance(self.loss, MultinomialLoss):
            return self.loss.link(mean)
        return self.loss.link((mean[..., None] - self.centre) / self.scale)

    def confined(self, raw: Tensor) -> Tensor:
        return raw if self.high == -self.low == torch.inf else raw.clamp(self.low, self.high)

    def standardised(self, target: Tensor, weight: Tensor) -> Tensor:
        """The target as the loss reads it, [rows, outputs]. Rows with no weight get a harmless value."""
        target = target.view(len(weight), -1)[:, isinstance(self.loss, BinomialLoss) :]
        target = (torch.where(weight[:, None] > 0, target, target[weight.argmax()]) - self.centre) / self.scale
        return target.clamp(min=1e-12) if isinstance(self.loss, GammaLoss) else target


@dataclass(frozen=True)
class ResidualSummary:
    """What debiasing needs to know of the rows that a predictor was fitted to."""

    variance: float
    """The sampling variance of the linear predictor, had it been fitted as a constant."""
    deviance: float
    """The mean deviance on held-out rows."""
    is_grown: bool = False
    """Whether its learners have had to add capacity, which shows that the surface is hard to follow."""


class BasisTerm(nn.Module):
    """A basis with its coefficients. It adds to every member's linear predictor, or to those of one `fold`."""

    def __init__(self, basis: Basis, coefficients: Tensor, fold: int | None = None) -> None:
        """`coefficients` is [members, outputs, the basis's columns]. It is kept with its last two axes swapped."""
        super().__init__()
        self.basis, self.fold = basis, fold
        self.coefficients = nn.Parameter(coefficients.mT.float().contiguous())

    def add_to(self, total: Tensor, inputs: Tensor, folds: int) -> None:
        """`total` is [members, outputs, points, draws], and `inputs` [members or 1, points, draws, features]."""
        members = slice(None) if self.fold is None else slice(self.fold, None, folds)
        total = total[members]
        self.basis.add_to(total, inputs if len(inputs) == 1 else inputs[members], self.coefficients[: len(total)])

    def get_extra_state(self) -> Tensor:
        """The basis's plain numbers, such as a frequency, which are fitted too, and so belong in the `state_dict`."""
        numbers = [getattr(module, name) for module, name in self._numbers()]
        return self.coefficients.new_tensor(numbers, dtype=torch.float64)

    def set_extra_state(self, state: Tensor) -> None:
        for (module, name), number in zip(self._numbers(), state.tolist(), strict=True):
            setattr(module, name, type(getattr(module, name))(number))

    def _numbers(self) -> list[tuple[nn.Module, str]]:
        attributes = ((module, name, value) for module in self.basis.modules() for name, value in vars(module).items())
        return [(module, name) for module, name, value in attributes if type(value) in (int, float)]


class Adjustment(nn.Module):
    """A last step of a `Predictor`, which moves its linear predictor toward other fits of the same target."""

    def forward(self, raw_of: RawFunction, output: Output, predictors: Sequence[Tensor], members: Members) -> Tensor:
        """`raw_of` at these predictors, adjusted. `output` gives the mean of either."""
        raise NotImplementedError

    def differs_among(self, folds: int) -> bool:
        """Whether it moves the folds' own fits differently."""
        return False

    def pooled(self, folds: int) -> "Adjustment | None":
        """With one member; or None if it moves only the replicates."""
        return None


class Predictor(nn.Module):
    """A generalised linear model of the encoded predictors, to which basis expansions or a table of cells may add.

    It is called with a float64 tensor for each predictor, [members or 1, points or 1, draws or 1], and gives the mean
    with those axes broadcast.
    """

    def __init__(
        self,
        conditioner: str,
        encodings: Sequence[Encoding],
        output: Output,
        coefficients: Tensor,
        terms: Sequence[BasisTerm] = (),
        table: Tensor | None = None,
        unseen: Tensor | None = None,
        derived: Tensor | None = None,
    ) -> None:
        """`coefficients` is [members, outputs, 1 + features], and is kept with its last two axes swapped. `table` is
        [members, cells, outputs]: an offset for each combination of levels. `unseen` marks the cells with no rows.
        `derived` [1 + features, further] gives the bases further features, as combinations of the others."""
        super().__init__()
        self.conditioner, self.output = conditioner, output
        self.encodings = list(encodings)
        self.inputs = nn.ModuleList(encodings)
        self.coefficients = nn.Parameter(coefficients.mT.contiguous())
        self.terms = nn.ModuleList(terms)
        self.table = None if table is None else nn.Parameter(table)
        self.unseen = None if unseen is None else nn.Buffer(unseen)
        self.derived = None if derived is None else nn.Buffer(derived)
        self.adjustments = nn.ModuleList()
        """Applied last, in turn."""
        self.residuals: ResidualSummary | None = None
        """None if there is no bias to correct: it is a full table, or has the form that the user asked for."""

    @property
    def outputs(self) -> int:
        return self.coefficients.shape[2]

    @property
    def basis_terms(self) -> list[BasisTerm]:
        return [term for term in self.terms if isinstance(term, BasisTerm)]

    @property
    def adjusted_by(self) -> list[Adjustment]:
        return [adjustment for adjustment in self.adjustments if isinstance(adjustment, Adjustment)]

    def is_smooth_in(self, index: int, is_whole: bool) -> bool:
        """Whether near values of that predictor have near effects: not so with level effects, or a period in whole
        numbers."""
        periodic = (term.basis.feature for term in self.basis_terms if isinstance(term.basis, Harmonics))
        return index not in self._owners(periodic if is_whole else ()).union(*self.groupings)

    @property
    def groupings(self) -> set[frozenset[int]]:
        """The indices of each predictor whose levels have effects, and of each pair whose combinations have."""
        bases = (term.basis for term in self.basis_terms)
        return {self._owners(basis.features) for basis in bases if isinstance(basis, LevelEffects)}

    def differs_among(self, folds: int) -> bool:
        """Whether the folds' own fits differ, as they do if each has learned its own basis."""
        by_fold = any(term.fold is not None for term in self.basis_terms)
        by_fold |= any(adjustment.differs_among(folds) for adjustment in self.adjusted_by)
        return by_fold or not torch.equal(self.coefficients[: folds - 1], self.coefficients[1:folds])

    def pooled(self, folds: int) -> "Predictor":
        """A predictor with one member: the average of the folds' own fits, on the scale of the link."""

        def average(members: Tensor, count: int = folds) -> Tensor:
            return members.detach()[:count].sum(0, keepdim=True) / folds

        terms = [
            BasisTerm(term.basis, average(term.coefficients.mT, folds if term.fold is None else 1))
            for term in self.basis_terms
        ]
        table = None if self.table is None else average(self.table)
        linear = average(self.coefficients.mT)
        pooled = Predictor(
            self.conditioner, self.encodings, self.output, linear, terms, table, self.unseen, self.derived
        )
        pooled.adjustments.extend(filter(None, (adjustment.pooled(folds) for adjustment in self.adjusted_by)))
        return pooled

    def forward(self, predictors: Sequence[Tensor], members: Members) -> Tensor:
        return self.output(self.raw(predictors, members))

    def raw(self, predictors: Sequence[Tensor], members: Members) -> Tensor:
        """The linear predictor, [members, points, draws, outputs]."""
        evaluate = self._interpolated_if_cheaper if self.terms else self._in_chunks
        return self._adjusted(partial(evaluate, self._unadjusted), predictors[: len(self.encodings)], members)

    def lacks_rows(self, predictors: Sequence[Tensor]) -> Tensor:
        """Whether a table is asked about a combination that the data does not have."""
        if self.unseen is None:
            return self.coefficients.new_zeros(1, 1, 1, dtype=torch.bool)
        return sum(share * self.unseen[cell] for cell, share in self._corners(predictors)) > 0  # type: ignore[return-value]

    def get_extra_state(self) -> Tensor:
        """The output's numbers, which are fitted too, and so belong in the `state_dict`."""
        output = self.output
        return self.coefficients.new_tensor([output.centre, output.scale, output.low, output.high], dtype=torch.float64)

    def set_extra_state(self, state: Tensor) -> None:
        centre, scale, low, high = state.tolist()
        self.output = replace(self.output, centre=centre, scale=scale, low=low, high=high)

    @property
    def _width(self) -> int:
        """How many columns it holds for each draw, at most. Those of level effects are never formed."""
        dense = [term for term in self.basis_terms if not isinstance(term.basis, LevelEffects)]
        return max([self.coefficients.shape[1], *(term.coefficients.shape[1] for term in dense)])

    def _interpolated_if_cheaper(self, raw_of: RawFunction, predictors: Sequence[Tensor], members: Members) -> Tensor:
        """`raw_of`, interpolated among the replicates' own values of the predictors if that takes fewer passes."""
        exact = partial(self._in_chunks, raw_of)
        varying = sum(len(values) > 1 for values in predictors)
        if members.rounds and varying:
            own = Members(members.folds if self.differs_among(members.folds) else 1)
            passes = (2 + varying) * own.size
            if (members.size - 1.5 * passes) * max(values[0].numel() for values in predictors) >= LEAST_SAVED:
                return interpolated(exact, self.encodings, predictors, members, own)
        return exact(predictors, members)

    def _owners(self, features: Iterable[int]) -> frozenset[int]:
        """The indices of the predictors that these features encode."""
        owners = [index for index, encoding in enumerate(self.encodings) for _ in range(encoding.width)]
        return frozenset(owners[feature] for feature in features)

    def _in_chunks(self, raw_of: RawFunction, predictors: Sequence[Tensor], members: Members) -> Tensor:
        shape = np.broadcast_shapes((1, 1, 1), *(values.shape for values in predictors))
        axis = 1 if shape[1] > shape[2] else 2
        # Most columns are single precision, and a call has a fixed cost.
        slices = chunks(shape[axis], prod(shape) // shape[axis] * self._width // 3, least=1)
        if len(slices) == 1:
            return raw_of(predictors, members)

        def part(values: Tensor, chunk: slice) -> Tensor:
            return values.narrow(axis, chunk.start, chunk.stop - chunk.start) if values.shape[axis] > 1 else values

        parts = ([part(values, chunk) for values in predictors] for chunk in slices)
        return torch.cat([raw_of(chunk, members) for chunk in parts], axis)

    def _adjusted(self, raw_of: RawFunction, predictors: Sequence[Tensor], members: Members) -> Tensor:
        for adjustment in self.adjusted_by:
            raw_of = partial(adjustment, raw_of, self.output)
        return raw_of(predictors, members)

    def _unadjusted(self, predictors: Sequence[Tensor], members: Members) -> Tensor:
        _, *axes = np.broadcast_shapes((1, 1, 1), *(values.shape for values in predictors))
        shape = members.size, self.outputs, *axes
        linear = self.coefficients[: members.size].double()
        columns = [encoding(values) for encoding, values in zip(self.encodings, predictors, strict=True)]
        if self.terms:
            nonlinear = linear.new_zeros(shape, dtype=self.basis_terms[0].coefficients.dtype)
            self._add_nonlinear(nonlinear, columns, members)
            total = nonlinear.double()
        else:
            total = linear.new_zeros(shape)
        add_products(total, columns, linear)
        raw = total.movedim(1, -1)
        if self.table is not None:
            member = torch.arange(members.size, device=raw.device)[:, None, None]
            raw = raw + sum(share[..., None] * self.table[member, cell] for cell, share in self._corners(predictors))
        return raw

    def _add_nonlinear(self, total: Tensor, columns: Sequence[Tensor], members: Members) -> None:
        """Adds the terms that are not linear to `total`, in its precision. `columns` are the encoded predictors."""
        inputs = with_derived(side_by_side(columns, (1, 1, 1), total.device), self.derived).to(total.dtype)
        for term in self.basis_terms:
            if (term.fold or 0) < members.folds:
                term.add_to(total, inputs, members.folds)

    def _corners(self, predictors: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
        """Multilinear interpolation in the table: the index of each cell around a point, with its share."""
        whole = self.coefficients.new_ones(1, 1, 1, dtype=torch.float64)
        corners = [(torch.zeros_like(whole, dtype=torch.long), whole)]
        for encoding, values in zip(self.encodings, predictors, strict=True):
            size = len(encoding.levels)
            index, onward = encoding.between(values)
            sides = [(index, 1 - onward)]
            if onward.requires_grad or onward.any():
                sides.append(((index + 1).clamp(max=size - 1), onward))
            corners = [(cell * size + side, share * part) for cell, share in corners for side, part in sides]
        return corners
