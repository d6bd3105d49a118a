"""A candidate family, fitted as far as it takes to score it on held-out rows. Only the chosen one is finished."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from math import inf, log, sqrt

import torch
from torch import Tensor

from dcgl.estimation.crossfit import CrossFit
from dcgl.estimation.families.coarsening import coarsest_grid
from dcgl.estimation.families.likelihood import CONSTANT_RIDGE, SCHEDULE, TRAINED_RIDGE, Architecture, ShapeFit
from dcgl.estimation.families.residuals import ResidualQuantiles, dequantised
from dcgl.estimation.families.standardisation import fit_standardisation
from dcgl.estimation.families.subsample import Subsample
from dcgl.estimation.learners.fits import RegressionFit
from dcgl.model.options import Options
from dcgl.nn.assembly import frame_of, shape_of, shaped, shapes_of, starts_of, with_mean, wrapped
from dcgl.nn.encoding import Encoding, features
from dcgl.nn.factor import Factor, Quality
from dcgl.nn.family import FamilySpec
from dcgl.nn.predictor import Predictor
from dcgl.nn.seeds import generator, uniform
from dcgl.nn.shape import ShapeModel, Standardisation, inputs_of
from dcgl.planner.plan import FactorKey
from dcgl.units import UNITS, Unit
from dcgl.units.base import Written
from dcgl.units.hazard import as_recorded

MAX_FOR_CONSTANTS = 16_384
"""On how many rows a candidate's constants are fitted. If it is chosen, all the sample serves."""
NEWTON_STEPS = 25
DIRECT = 12
DIRECT_OF_FLOW = 4
"""How many raw parameters read the inputs directly. A flow's are those that move and stretch it."""
FINE = 50
"""With a standard deviation of so many steps, rounding moves a Normal's mass at a bound by at most 0.004."""
ANCHORED = (0.55, 0.9)
"""The residuals' scale over the target's. Between these, both the residuals and the target itself are modelled."""


@dataclass(frozen=True, eq=False)
class FactorProblem:
    """What all the candidates for one factor are fitted to."""

    key: FactorKey
    options: Options
    encodings: list[Encoding]
    weight: Tensor
    """[records], and 0 in those that do not show the factor."""
    sample: Subsample
    written: Written
    is_coarse: bool
    """Whether the values are whole numbers so close together that a density could not be trained on them."""
    endogenous: frozenset[str]
    """The predictors that are not inputs."""
    quick: bool
    """Whether its regressions get the shorter search: see `Task.quick`."""
    is_censored: Tensor | None = None
    """[records], for a censored node. Its family is then fitted by maximum likelihood alone, however simple."""

    def as_recorded(self, unit: Unit, sample: Subsample) -> Unit:
        return as_recorded(unit, None if self.is_censored is None else self.is_censored[sample.rows])

    @property
    def is_deep(self) -> bool:
        """Whether a shape model has hidden layers, and reads the fitted centre."""
        return not self.options.is_linear and bool(self.encodings)

    def features(self, sample: Subsample) -> Tensor:
        """[rows, features]: the encoded predictors."""
        values = [sample.dataset.values[name][sample.rows] for name in self.key.predictors]
        return features(self.encodings, values, (len(sample),), sample.dataset.device)


@dataclass(frozen=True, eq=False)
class FamilyFit:
    """A candidate's cross-fitted parts: regressions by their roles, and maybe a shape model or residual quantiles."""

    problem: FactorProblem
    candidate: FamilySpec
    regressions: Mapping[str, RegressionFit] = field(default_factory=dict)
    standardisation: Standardisation | None = None
    shape: ShapeFit | None = None
    empirical: tuple[ResidualQuantiles, Tensor] | None = None
    """Residuals, and the knots of their quantile function."""

    @cached_property
    def loglk(self) -> Tensor:
        """[rows]: the held-out log-likelihood of the problem's sample. That of a decimal is a histogram's density."""
        candidate, value = self.candidate, self.problem.sample.value
        loglk = self.unit(self.problem.sample).loglk(value).nan_to_num(-1e6, -1e6, -1e6)
        if not candidate.grids or candidate.grids[0].is_integer():
            return loglk
        masses = [
            *candidate.bounds,
            *candidate.points,
            torch.nan if candidate.point_mass is None else candidate.point_mass,
        ]
        return torch.where(torch.isin(value, value.new_tensor(masses)), loglk, loglk - log(candidate.grids[0]))

    @cached_property
    def total(self) -> float:
        return self.problem.sample.total(self.loglk)

    @property
    def centre(self) -> RegressionFit | None:
        """The regression that the shape is fitted around: of the winsorised values if there is one, else the mean."""
        return self.regressions.get("centre", self.regressions.get("mean"))

    def unit(self, sample: Subsample) -> Unit:
        """Each row's unit, from fits that did not see it."""
        given = self._given(sample)
        raw = self.shape.held_out(self._inputs(sample, self.shape.varies), sample.fold) if self.shape else None
        unit = self._smooth_unit(sample, raw, sample.fold)
        if self.empirical:
            residuals, knots = self.empirical
            unit = shaped(unit, knots, residuals.held_out(knots)[sample.fold], given["mean"])
        if self.candidate.matched:
            unit = with_mean(self.candidate, unit.ranked, lambda: given["mean"])
        unit = wrapped(self.candidate, unit, given.get("spike"), given.get("heaps"))
        return self.problem.as_recorded(unit.ranked.recorded if self.candidate.grids else unit, sample)

    def with_constants(self) -> "FamilyFit":
        """A simple family, with the likeliest constant for each parameter that no regression gives."""
        base, sample = self.candidate.base, self._sample
        if not (names := shapes_of(base, self.problem.written)):
            return self
        if base != "Uniform":
            return replace(self, shape=self._fit_constants(sample.value.new_zeros(len(names))))
        given = self._given(sample)
        distances = UNITS[base].spread_of(sample.value, given.get("mean"), sample.written(self.problem.written))
        assert distances is not None
        # Its likelihood has no gradient to follow: it is made wide enough for every row, and for the next.
        stretch = float((distances.target / (2 * given["spread"])).max()) * (1 + 1 / sqrt(sample.effective_size))
        return replace(self, shape=self._shape_fit(sample.value.new_tensor([log(stretch + 1e-9)]), varies=False))

    def with_varying_shape(self) -> "FamilyFit":
        """A simple family whose constants are trained on, as functions of the parents."""
        assert self.shape is not None
        return replace(self, shape=self._shape_fit(self.shape.weights.mean(0), varies=True).train())

    def with_residuals(self) -> "FamilyFit":
        """An Empirical shape, through the number of knots that has the best held-out likelihood."""
        sample = self._sample
        value = sample.value
        if self.candidate.grids or self.candidate.least is not None:
            value = dequantised(value, self._steps(value), generator(sample.dataset.seed, self.problem.key))
        loc, scale = frame_of(shape_of(self.candidate, {}, self._given(sample), None))
        residuals = ResidualQuantiles.of((value - loc) / scale, sample, bool(self.candidate.winsor_limits))
        fits = [replace(self, empirical=(residuals, knots)) for knots in residuals.knot_choices()]
        return max(fits, key=lambda fit: fit.total)

    def starts(self, thorough: bool) -> list["FamilyFit"]:
        """A flexible family from each of its initialisations, not yet trained.

        If `thorough`, a mixture's components start in several orders, as `Assembly.order` describes.
        """
        candidate, problem = self.candidate, self.problem
        orders = [1.0]
        if thorough and candidate.body.holds("Mixture"):
            are_alike = len({part.base for part in candidate.parts} - {"Point"}) < 2
            orders = [1.0, 0.0] if are_alike else [1.0, -1.0, 0.0]
        written = problem.sample[:1].written(problem.written)
        fits = []
        for standardisation in self._standardisations():
            standardised = replace(self, standardisation=standardisation)
            for order in orders:
                start = starts_of(candidate, written, order, problem.weight.device)
                if not candidate.is_free_form and len(start):
                    start = standardised._fit_constants(start).weights.mean(0)
                fits.append(replace(standardised, shape=standardised._shape_fit(start, varies=True)))
        return fits

    def train(self, checks: int = SCHEDULE.checks) -> float:
        """Trains one of the `starts` further, in place. Returns its mean held-out log-likelihood."""
        assert self.shape is not None
        return self.shape.train(checks).validation_loglk

    def factor(self, family: FamilySpec, misfit: float) -> CrossFit[Factor]:
        """The factor with its bootstrap replicates. The fits without each fold differ in their regressions.

        `family` is the candidate, perhaps with a rounding to decimals, which takes no fitting.
        """
        sample = self.problem.sample
        cross_fits = {role: regression.cross_fit for role, regression in self.regressions.items()}
        predictors = {role: fit.whole for role, fit in cross_fits.items()}
        quality = Quality(float(sample.weight @ self.loglk / sample.weight.sum()), misfit)
        quantiles = self.empirical and (self.empirical[1], self.empirical[0].members(self.empirical[1]))
        shape_model = self._shape_model(self.shape, predictors) if self.shape else None
        whole = Factor(family, predictors, self.problem.written.get("levels"), quantiles, quality, shape_model)
        folds = [
            whole.with_predictors({role: fit.without(fold) for role, fit in cross_fits.items()})
            for fold in range(sample.dataset.members.folds)
        ]
        return CrossFit(whole, tuple(folds))

    def _shape_model(self, shape: ShapeFit, predictors: dict[str, Predictor]) -> ShapeModel:
        """With its last layer refitted on all the rows, and its replicates."""
        sample, multipliers = shape.sample, None
        if self.candidate.base != "Uniform":
            if (self.problem.is_deep and shape.varies) or self.candidate.holds("Flow"):
                shape.fit_last_layer(sample.weight, 2, TRAINED_RIDGE)
            else:
                shape.fit_last_layer(sample.weight, NEWTON_STEPS, CONSTANT_RIDGE)
            multipliers = sample.dataset.multipliers[:, sample.rows]
            if not self.standardisation:
                multipliers = multipliers - self._explained(predictors, shape)
        encodings = self.problem.encodings if shape.varies else []
        return ShapeModel(encodings, *shape.members(multipliers, self.candidate.is_free_form), self.standardisation)

    def _explained(self, predictors: dict[str, Predictor], shape: ShapeFit) -> Tensor:
        """[replicates, rows]: what each replicate of the regressions adds to each row's log-likelihood.

        That much of a bootstrap multiplier is explained already, and must not move the shape as well.
        """
        sample, members = shape.sample, shape.sample.dataset.members
        raw, changes = shape.held_out(shape.inputs, sample.fold), []
        for rows in torch.arange(len(sample), device=raw.device).split(2**19 // members.size):
            chunk = sample[rows]
            parents = [chunk.dataset.values[name][chunk.rows].view(1, 1, -1) for name in self.problem.key.predictors]
            given = {role: predictors[role](parents, members) for role in predictors if role not in ("spike", "heaps")}
            unit = shape_of(self.candidate, chunk.written(self.problem.written), given, raw[rows])
            loglk = unit.loglk(chunk.value).expand(members.size, 1, -1).unflatten(0, (-1, members.folds))
            changes.append((loglk[1:] - loglk[0]).flatten(0, 2).nan_to_num(0, 0, 0).clamp(-3, 3).float())
        return torch.cat(changes, 1)

    @cached_property
    def _sample(self) -> Subsample:
        """The rows that its shape must explain."""
        return self.problem.sample.without(self.candidate.point_mass)

    def _steps(self, value: Tensor) -> Tensor | float:
        """The coarsest step to which each value may have been rounded."""
        grids = self.candidate.grids
        return value.new_tensor(grids)[coarsest_grid(value, grids)] if grids else 1.0

    def _given(self, sample: Subsample) -> dict[str, Tensor]:
        return {role: regression.held_out[sample.rows] for role, regression in self.regressions.items()}

    def _centre(self, sample: Subsample) -> Tensor | None:
        return self.centre.held_out[sample.rows] if self.centre and self.problem.is_deep else None

    def _inputs(self, sample: Subsample, varies: bool) -> Tensor:
        if not (varies and self.problem.encodings):
            return torch.zeros(len(sample), 0, device=sample.rows.device)
        return inputs_of(
            self.problem.features(sample), self._centre(sample), self.standardisation, self.problem.is_deep
        )

    def _smooth_unit(self, sample: Subsample, raw: Tensor | None, fold: Tensor) -> Unit:
        frame = self.standardisation.frame(self._centre(sample), fold) if self.standardisation else None
        given = {} if frame else self._given(sample)
        return shape_of(self.candidate, sample.written(self.problem.written), given, raw, frame)

    def _fit_constants(self, start: Tensor) -> ShapeFit:
        training = self._sample[:MAX_FOR_CONSTANTS].training()
        return self._shape_fit(start, varies=False).fit_last_layer(training, NEWTON_STEPS)

    def _shape_fit(self, start: Tensor, varies: bool) -> ShapeFit:
        """An untrained shape model, whose raw parameters are `start` in every row."""
        problem, candidate, options, sample = self.problem, self.candidate, self.problem.options, self._sample
        family, target = self._family_in_training(), self._unheaped(sample.value)

        def loglk(raw: Tensor, rows: Tensor, fold: Tensor) -> Tensor:
            batch = sample[rows]
            unit = self._smooth_unit(batch, raw, fold)
            if family.grids or family.censoring or family.least is not None:
                unit = wrapped(family, unit, None).ranked.recorded
            logs = problem.as_recorded(unit, batch).loglk(target[rows])
            if family.grids and family.point_mass is not None:  # These rows are known to be off the point mass.
                logs = logs - (-unit.loglk(batch.value.new_tensor(family.point_mass)).exp()).log1p()
            return logs.expand(raw.shape[:-1])

        direct = DIRECT_OF_FLOW + len(candidate.points) if candidate.body.base == "Flow" else DIRECT
        architecture = Architecture(options.width, options.depth if problem.is_deep else 0, direct)
        rng = generator(options.seed, problem.key, candidate.name)
        start = start.expand(sample.dataset.members.folds, -1)
        return ShapeFit(sample, self._inputs(sample, varies), loglk, start, architecture, rng)

    def _unheaped(self, value: Tensor) -> Tensor:
        """Values on heaps, each moved at random to one that could have been rounded to it. Bounds stay as they are.

        Training on these costs a fraction of the exact likelihood, which needs two ranks for each grid.
        """
        if not (grids := self.candidate.grids)[1:]:
            return value
        jitter = uniform(value.shape, generator(self.problem.key, "heaps"), value) - 0.5
        moved = value + (self._steps(value) * jitter / grids[0]).round() * grids[0]
        low, high = value.aminmax()
        return torch.where((value.minimum(moved) > low) & (value.maximum(moved) < high), moved, value)

    def _family_in_training(self) -> FamilySpec:
        """The candidate, rounded only if its values are so coarse that a density could not stand for their mass."""
        candidate, unrounded = self.candidate, replace(self.candidate, least=None, grids=())
        if candidate.grids:
            is_fine = self._sample.value.std() > FINE * candidate.grids[0]
            return unrounded if is_fine else replace(candidate, grids=candidate.grids[:1])
        if self.problem.is_coarse and not candidate.has_mass and (self.standardisation or candidate.least is not None):
            return replace(candidate, least=-inf if candidate.least is None else candidate.least)
        return unrounded

    def _standardisations(self) -> list[Standardisation]:
        """The standardisations to try: of the residuals, of the target itself, or both."""
        sample = reduce(Subsample.without, self.candidate.points, self._sample) or self._sample
        if self.problem.is_coarse or self.candidate.grids:
            jitter = uniform(sample.value.shape, generator(self.problem.key), sample.value) - 0.5
            sample = replace(sample, value=sample.value + self._steps(sample.value) * jitter)
        centre, warped = self._centre(sample), self.candidate.body.base == "Flow"
        fixed = fit_standardisation(sample, centre, False, warped)
        if centre is None:
            return [fixed]
        anchored = fit_standardisation(sample, centre, True, warped)
        ratio = anchored.scale / fixed.scale
        return [anchored] if ratio <= ANCHORED[0] else [anchored, fixed] if ratio < ANCHORED[1] else [fixed]


def best_of(fits: list[FamilyFit]) -> FamilyFit:
    """By held-out likelihood. A later family that is larger must win by more than chance."""
    best = fits[0]
    for fit in fits[1:]:
        new, old = fit.candidate, best.candidate
        is_larger = new.size > old.size or old.base == "Ordinal" or new == old
        if fit.problem.sample.prefers(fit.loglk, best.loglk) if is_larger else fit.total > best.total:
            best = fit
    return best
