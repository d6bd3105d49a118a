"""A fitted conditional distribution: a family, and the conditioners that give its parameters."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from dcgl.families import FAMILIES
from dcgl.nn.assembly import Frame, shape_of, shaped, simple_unit, with_mean, wrapped
from dcgl.nn.encoding import level_buffer
from dcgl.nn.family import FamilySpec
from dcgl.nn.losses import LOSSES
from dcgl.nn.members import Members
from dcgl.nn.predictor import Predictor
from dcgl.nn.shape import ShapeModel, by_fold, by_member
from dcgl.units import UNITS, Moments, Unit
from dcgl.units.base import Written
from dcgl.units.fitted_mean import WithFittedMean

QuantileKnots = tuple[Tensor, Tensor]

NEGLIGIBLE = 0.01
"""Where a value is off its point mass with no more than this chance, its mean there needs no rows. Set by judgement."""


@dataclass(frozen=True)
class Quality:
    """How well a factor fits held-out rows."""

    heldout_loglik: float
    misfit: float
    """How far the held-out ranks are from uniform, overall or given the parents; 0 if chance explains it."""


class Factor(nn.Module):
    """The distribution of a node given some others, its inputs. Called with their values, it returns a unit."""

    def __init__(
        self,
        family: FamilySpec,
        predictors: dict[str, Predictor],
        levels: Tensor | None,
        residual_quantiles: QuantileKnots | None,
        quality: Quality,
        shape_model: ShapeModel | None = None,
    ) -> None:
        """`predictors` are regressions, by their roles: of the `mean`, a winsorised `centre`, the `spread`, the chance
        of a point mass (`spike`) and the shares of values on each grid (`heaps`). Any may be absent.

        `levels` are those of a finite family. `residual_quantiles` are those of an Empirical one: normal scores,
        [knots], and the quantiles there, [members, knots].
        """
        super().__init__()
        self.family, self.quality, self.shape_model = family, quality, shape_model
        self.level_bits = None if levels is None else level_buffer(levels)
        self.predictors = nn.ModuleDict(predictors)
        self.knots = None if residual_quantiles is None else nn.Buffer(residual_quantiles[0])
        self.heights = None if residual_quantiles is None else nn.Buffer(residual_quantiles[1])

    def predictor(self, role: str) -> Predictor:
        predictor = self.predictors[role]
        assert isinstance(predictor, Predictor)
        return predictor

    @property
    def levels(self) -> Tensor | None:
        return None if self.level_bits is None else self.level_bits.view(torch.float64)

    @property
    def conditioner(self) -> str:
        """The name of the learner of its mean; or if the model writes the mean out, of its spread or shape."""
        for role in ("mean", "spread"):
            if role in self.predictors:
                return self.predictor(role).conditioner.replace("constant", "linear")
        return "network" if self.shape_model and self.shape_model.is_deep else "linear"

    @property
    def link(self) -> str | None:
        """The name of its mean's link, unless the mean has no regression."""
        return self.predictor("mean").output.loss.link_name if "mean" in self.predictors else None

    @property
    def width(self) -> int:
        """How many numbers it holds for each draw, at most."""
        widths = [self.predictor(name).outputs for name in self.predictors]
        shape_width = 4 * self.shape_model.width if self.shape_model else 1
        return max(*widths, shape_width, 200 if self.family.holds("Compound") else 0)

    @property
    def is_grown(self) -> bool:
        """Whether one of its regressions has had to add capacity."""
        return any(summary.is_grown for role in self.predictors if (summary := self.predictor(role).residuals))

    def cost(self, inverted: bool) -> int:
        """How many draws of a simple family take as long as one of its own; or if `inverted`, as one by its rank."""
        return self.family.cost(inverted)

    def differs_among(self, folds: int) -> bool:
        """Whether the folds' own fits differ, so that one member cannot stand for all."""
        return bool(self.shape_model) or any(self.predictor(role).differs_among(folds) for role in self.predictors)

    def forward(self, inputs: Sequence[Tensor], written: Written, members: Members) -> Unit:
        """The unit, from a tensor for each input, [members or 1, points or 1, draws or 1], and the parameters that
        the model writes out. Its parameters have those axes, broadcast."""
        family, shape_model = self.family, self.shape_model
        roles = [role for role in self.predictors if role in ("spike", "heaps") or not self._is_standardised]
        given = {role: self.predictors[role](inputs, members) for role in roles}
        written = written if self.levels is None else {**written, "levels": self.levels}
        raw, frame = self._raw(shape_model, inputs, members) if shape_model else (None, None)
        unit = shape_of(family, written, given, raw, frame)
        if self.knots is not None and self.heights is not None:
            unit = shaped(unit, self.knots.double(), self.heights[: members.size, None, None].double(), given["mean"])
        elif self._is_standardised and "mean" in self.predictors:
            unit = with_mean(family, unit.ranked, lambda: self.predictors["mean"](inputs, members))
        elif family.base == "Uniform":
            unit = WithFittedMean(unit.ranked, lambda: simple_unit(family, written, given).mean)
        return wrapped(family, unit, given.get("spike"), given.get("heaps"))

    def mean(self, inputs: Sequence[Tensor], members: Members) -> Tensor | None:
        """The unit's mean, [members, points, draws], without assembling it. None if the predictors do not give it."""
        family = self.family
        if "mean" not in self.predictors:
            return None
        if family.mean_limits or self._is_standardised:
            mean = self.predictor("mean")(inputs, members).clamp(*family.limits)
        elif family.is_flexible or family.is_finite or FAMILIES[family.base].support == "probability":
            return None
        else:
            mean = self.predictor("mean")(inputs, members)
        if family.point_mass is None:
            return mean
        off, on = self.predictor("spike")(inputs, members).unbind(-1)
        return off * mean + on * family.point_mass

    def regressions(self, value: Tensor, written_names: Collection[str]) -> dict[str, tuple[Moments, Tensor]]:
        """For each predictor that gives the unit's mean: its target, and which of the values it was fitted to."""
        family = self.family
        regressions = {}
        off = value != (torch.nan if family.point_mass is None else family.point_mass)
        if written_names or "mean" not in self.predictors or (family.is_flexible and self.shape_model is None):
            return {}
        if family.is_flexible or family.mean_limits:
            loss = next(name for name, loss in LOSSES.items() if type(loss) is type(self.predictor("mean").output.loss))
            regressions["mean"] = Moments(loss, value), off
        elif moments := UNITS[family.base].mean_of(value, {} if self.levels is None else {"levels": self.levels}):
            regressions["mean"] = moments, off
        if family.point_mass is not None:
            regressions["spike"] = Moments("class", torch.stack([off, ~off], 1).double()), torch.ones_like(off)
        return regressions

    @property
    def arguments(
        self,
    ) -> tuple[FamilySpec, dict[str, Predictor], Tensor | None, QuantileKnots | None, Quality, ShapeModel | None]:
        """The arguments of its constructor."""
        residual_quantiles = None if self.knots is None or self.heights is None else (self.knots, self.heights)
        predictors = {role: self.predictor(role) for role in self.predictors}
        return self.family, predictors, self.levels, residual_quantiles, self.quality, self.shape_model

    def with_predictors(self, predictors: Mapping[str, Predictor]) -> "Factor":
        """The same factor, with some predictors replaced."""
        family, present, levels, residual_quantiles, quality, shape_model = self.arguments
        return Factor(family, {**present, **predictors}, levels, residual_quantiles, quality, shape_model)

    def pooled(self, folds: int) -> "Factor":
        """A factor with one member: the folds' average for each predictor, and the first fold's shape model."""
        family, predictors, levels, quantiles, quality, shape_model = self.arguments
        predictors = {role: predictor.pooled(folds) for role, predictor in predictors.items()}
        quantiles = quantiles and (quantiles[0], quantiles[1][:folds].mean(0, keepdim=True))
        return Factor(family, predictors, levels, quantiles, quality, shape_model and shape_model.first_member())

    def lacks_rows(self, inputs: Sequence[Tensor]) -> Tensor:
        """Whether the mean is a table, and is asked about a combination that the data does not have.

        The mean beside a point mass needs no rows where the data shows nothing but that point.
        """
        if "mean" not in self.predictors:
            return next(self.parameters()).new_zeros(1, 1, 1, dtype=torch.bool)
        lacks = self.predictor("mean").lacks_rows(inputs)
        if "spike" in self.predictors and lacks.any():
            spike = self.predictor("spike")
            lacks = lacks & (spike.lacks_rows(inputs) | (spike(inputs, Members())[..., 0] > NEGLIGIBLE))
        return lacks

    @property
    def _is_standardised(self) -> bool:
        """Whether the shape model gives the location and scale too, as for a flow or a mixture."""
        return self.shape_model is not None and self.shape_model.is_standardised

    def _raw(self, shape_model: ShapeModel, inputs: Sequence[Tensor], members: Members) -> tuple[Tensor, Frame | None]:
        """The shape model's unconstrained parameters, and the location and scale that they are relative to.

        The centre gets no replicates, since the shape model's stand for them.
        """
        folded = by_fold(inputs, members)
        standardisation, centre = shape_model.standardisation, None
        role = "centre" if "centre" in self.predictors else "mean"
        if standardisation and role in self.predictors and shape_model.is_deep:
            centre = self.predictors[role](folded, Members(members.folds))
        raw = shape_model(folded, centre, members)
        if standardisation is None:
            return raw, None
        fold = torch.arange(members.size, device=raw.device)[:, None, None] % members.folds
        return raw, standardisation.frame(None if centre is None else by_member(centre, inputs, members), fold)
