"""Model selection among one factor's families, by cross-validated likelihood, from the cheapest to the costliest.

1. A pilot mean is fitted by least squares. Around it, every simple family that suits the support is screened.
2. The best of those is fitted properly, beside the Normal. Whoever reads only the mean stops here, or even before.
3. Heaps are judged, and if they are kept every candidate has them.
4. If the held-out ranks of the winner are not uniform, or depend on the parents, whole numbers are tried with a point
   mass, and then Empirical shapes are.
5. If that leaves much to gain, a Flow is trained; or a Mixture, if there are two modes.

A node with a floor or a cap gets censored families in place of Empirical shapes, and one with a further point mass a
Mixture.
"""

from collections.abc import Generator
from dataclasses import dataclass, field, replace
from math import inf, isfinite
from typing import TypeVar

from torch import Tensor

from dcgl.estimation.crossfit import CrossFit
from dcgl.estimation.families.candidates import (
    MarginalSample,
    censored_marginals,
    finite_family,
    is_only_finite,
    marginals,
)
from dcgl.estimation.families.coarsening import Coarsening
from dcgl.estimation.families.diagnostics import MAX_ROWS, STRONG_MISFIT, Misfit, ResidualDiagnostics
from dcgl.estimation.families.fits import FactorProblem, FamilyFit, best_of
from dcgl.estimation.families.shortlist import shortlist
from dcgl.estimation.families.sparse import needs_sparse_table, sparse_factor
from dcgl.estimation.families.tasks import FamilyTasks
from dcgl.estimation.learners.fits import RegressionFit
from dcgl.estimation.learners.task import Task
from dcgl.families import FAMILIES
from dcgl.model import terms as t
from dcgl.model.domains import Domain
from dcgl.nn.assembly import own_mean
from dcgl.nn.factor import Factor
from dcgl.nn.family import UNBOUNDED, FamilySpec
from dcgl.nn.seeds import generator
from dcgl.units import UNITS

MIN_ROWS_FOR_SHAPE = 50
LEAST_NATS_A_ROW = 0.005
NATS_FOR_EMPIRICAL, NATS_FOR_TRAINING = 10.0, 50.0
"""The gain in all that the ranks must promise, for Empirical shapes to be tried and for a network to be trained."""
WARM_UP = 2
"""For how many checks each start of a flexible family is trained, before the best goes on alone."""

T = TypeVar("T")
Requesting = Generator[list[Task], None, T]
"""A coroutine that yields the regressions it needs and goes on once they are fitted. So those of many factors can be
fitted in one batch, and most are never fitted at all."""


@dataclass
class FamilySelection:
    """The choice and fit of one factor's family. If the model declares one, only what it leaves open is chosen."""

    problem: FactorProblem
    declared: t.Distribution | None
    domain: Domain
    regressions: dict[str, RegressionFit]
    """Every regression that has been fitted, by its task's name."""
    simple_only: bool = False
    simple_factor: CrossFit[Factor] | None = None
    """What serves for the mean alone, if the selection has had to go on from there."""
    _diagnostics: dict[float | None, ResidualDiagnostics] = field(default_factory=dict)
    _misfits: dict[FamilyFit, Misfit] = field(default_factory=dict)

    def __post_init__(self) -> None:
        dataset, present = self.problem.sample.dataset, self.problem.weight > 0
        self.value = dataset.values[self.problem.key.target]
        values, counts = (column if present.all() else column[present] for column in (self.value, dataset.count))
        self.plain = MarginalSample(values, counts)
        self.finite, self.is_finite_first = finite_family(self.domain, values, counts)
        self.coarsening, self.marginals = Coarsening(), list[MarginalSample]()
        if self.declared:
            self.marginals = [self.plain.without(self.declared.spike)]
            self.finite = None
            self.family = FamilySpec.of(self.declared, values)
            if self.family.is_flexible:
                self.family = replace(self.family, winsor_limits=self.marginals[0].winsor_limits)
        elif not is_only_finite(self.domain, values):
            measured = present & dataset.measured([self.problem.key.target])
            if self.simple_only or not measured.any():
                self._adopt(Coarsening())
            else:
                may_pile = self.domain.kind != "continuous"
                self._adopt(Coarsening.of(self.value[measured], dataset.count[measured], may_pile))

    def _adopt(self, coarsening: Coarsening) -> None:
        """Sets the ways to read the values. A single step of 1 or less needs no fitting, and is left out of them."""
        values, sample = self.plain.values, self.problem.sample
        rounded = self.domain.kind == "discrete" and bool((values == values.round()).all())
        has_grids = coarsening.grids[1:] or (rounded and coarsening.grids > (1.0,))
        self.coarsening = coarsening
        self.plain = replace(self.plain, rounded=rounded, grids=coarsening.grids if has_grids else ())
        self.marginals = marginals(self.plain, self.domain.spike, coarsening)
        # An imputed value may lie beyond a bound, where it would have been recorded as the bound.
        self.problem = replace(self.problem, sample=replace(sample, value=sample.value.clamp(*coarsening.bounds)))

    def first_tasks(self) -> dict[str, Task]:
        """By their roles, the regressions that need nothing but the names of what is written out."""
        if self._is_sparse:
            return {}
        if self.declared and self.declared.family != "Empirical":
            return self._tasks.of_means(self.family)
        pilot = {}
        if self.marginals:
            pilot = self._tasks.rough_pilot(self.marginals[0]) or self._tasks.pilot(self.marginals[0].unheaped)
        return pilot | ({"levels": self._tasks.of_means(self.finite)["mean"]} if self.finite else {})

    def run(self) -> Requesting[CrossFit[Factor]]:
        """The chosen family, finished. `first_tasks` must have been fitted."""
        if self._is_sparse:
            return CrossFit(sparse_factor(self.problem, self.domain))
        if self.declared:
            return self._finished((yield from self._as_declared()))
        finite = (yield from self._fit_simple([self.finite])) if self.finite else []
        if not self.marginals:
            return self._finished(finite[0])
        marginal = self.marginals[0].unheaped
        families = yield from self._shortlist(marginal)
        if not finite and (pilot := (yield from self._pilot_alone(marginal, families))):
            self.simple_factor = self._finished(pilot)
            if self.problem.key.mean_only:
                return self.simple_factor
        fits = yield from self._fit_simple(families)
        best = best_of((finite if self.is_finite_first else []) + fits + finite)
        if best.candidate.is_finite or not (self.coarsening.grids[1:] or self._is_lacking(marginal, best)):
            return self._finished(best)
        self.simple_factor = self.simple_factor or self._finished(best)
        if self.problem.key.mean_only:
            return self.simple_factor
        return self._finished((yield from self._further_steps(fits)))

    def _finished(self, best: FamilyFit) -> CrossFit[Factor]:
        misfit = Misfit() if best.candidate.is_finite else self._misfit(best)
        severity = max(misfit.distance, misfit.conditional if misfit.conditional > STRONG_MISFIT else 0.0)
        return best.factor(self._with_decimals(best.candidate), severity)

    @property
    def _tasks(self) -> FamilyTasks:
        return FamilyTasks(self.problem, self.domain, self.finite, self.coarsening.bounds)

    @property
    def _is_sparse(self) -> bool:
        is_ordinal = self.declared is not None and self.declared.family == "Ordinal"
        return not is_ordinal and needs_sparse_table(self.problem, self.domain)

    def _with_decimals(self, family: FamilySpec) -> FamilySpec:
        """The family, rounded to the decimals that all the values have."""
        step = self.coarsening.grids[:1]
        if family.grids or family.is_finite or not step or step[0].is_integer():
            return family
        marginal = replace(self.marginals[-1], grids=step)
        return replace(family, grids=step, least=marginal.adapted(family).least)

    def _as_declared(self) -> Requesting[FamilyFit]:
        if self.problem.is_censored is not None:
            return (yield from self._with_censored_rows())
        if self.family.base == "Empirical":
            (marginal,) = self.marginals
            return best_of((yield from self._fit_simple(marginal.empirical(bool(marginal.values.min() > 0)))))
        if self.family.is_flexible:
            return (yield from self._fit_flexible([self.family], None))
        (fit,) = yield from self._fit_simple([self.family])
        has_shape = fit.shape and self.family.base != "Uniform"
        if has_shape and self._is_worth(self._misfit(fit).conditional, NATS_FOR_EMPIRICAL):
            return best_of([fit, fit.with_varying_shape()])
        return fit

    def _with_censored_rows(self) -> Requesting[FamilyFit]:
        """By the likelihood of censored values: linear in the parents, unless a network clearly does better."""
        linear = replace(self.problem, options=self.problem.options.updated({"conditioner": "linear"}))
        fits = [(yield from replace(self, problem=linear)._fit_flexible([self.family], None))]
        if self.problem.is_deep:
            fits.append((yield from self._fit_flexible([self.family], None)))
        return best_of(fits)

    def _shortlist(self, marginal: MarginalSample) -> Requesting[list[FamilySpec]]:
        """The first step, for one way to read the values. A rough pilot will do if no family on its list needs one."""
        if rough := self._tasks.rough_pilot(marginal):
            yield [rough["mean"]]
            centre = self.regressions[rough["mean"].name].held_out
            families = shortlist(marginal, self._diagnostics_around(centre, marginal.point_mass))
            if not any(_is_real(family) or family.mean_limits for family in families):
                return families
        yield [*self._tasks.pilot(marginal).values()]
        return shortlist(marginal, self._diagnose(marginal.point_mass))

    def _pilot_alone(self, marginal: MarginalSample, families: list[FamilySpec]) -> Requesting[FamilyFit | None]:
        """A Normal with a constant spread, to serve for the mean alone.

        None if some of the `families` would fit a mean other than the pilot, or if no spread needs a regression anyway.
        """
        if not all(map(_is_real, families)):
            return None
        normal, tasks = marginal.adapted(FamilySpec("Normal")), self._tasks.pilot(marginal)
        (spread,) = self._spread_task(normal, tasks).values()
        if not spread.predictors:
            return None
        yield [constant := replace(spread, name=f"{spread.name} constant", predictors=())]
        return self._with_regressions(normal, tasks | {"spread": constant})

    def _further_steps(self, fits: list[FamilyFit]) -> Requesting[FamilyFit]:
        """The best family by steps 3 to 5, given the `fits` of the first two."""
        if self.coarsening.grids[1:]:
            if not (yield from self._has_heaps(self.marginals[0])):
                self._adopt(replace(self.coarsening, grids=self.coarsening.grids[:1]))
            fits = yield from self._fit_simple((yield from self._shortlist(self.marginals[0])))
        marginal = self.marginals[0]
        if self.marginals[1:] and self._is_lacking(marginal, best_of(fits)):
            marginal = self.marginals[1]
            fits = fits + (yield from self._fit_simple((yield from self._shortlist(marginal))))
        simple = best_of(fits)
        if self._may_be_censored(marginal, simple) and (censored := (yield from self._censored(simple))):
            return censored
        if marginal.points and self._may_train(marginal):
            # A mass and a density cannot be compared, and the mass is what the data shows.
            return (yield from self._fit_flexible([marginal.flow()], simple))
        if not self._lacks_shape(marginal, simple):
            return simple
        multiplicative = any(fit.candidate.base == "LogNormal" and not fit.candidate.mean_limits for fit in fits)
        return (yield from self._free_form(marginal, simple, multiplicative))

    def _is_lacking(self, marginal: MarginalSample, simple: FamilyFit) -> bool:
        """Whether the values may have bounds, further point masses or a shape that the simple family has not."""
        has_points = bool(marginal.points) and self._may_train(marginal)
        return self._may_be_censored(marginal, simple) or has_points or self._lacks_shape(marginal, simple)

    def _lacks_shape(self, marginal: MarginalSample, simple: FamilyFit) -> bool:
        return self._is_poor(simple, NATS_FOR_EMPIRICAL) or bool(marginal.winsor_limits)

    def _has_heaps(self, marginal: MarginalSample) -> Requesting[bool]:
        """Whether the heaps that the screen found raise a Normal's held-out likelihood by more than chance."""
        heaped = marginal.adapted(FamilySpec("Normal"))
        fits = yield from self._fit_simple([replace(heaped, grids=heaped.grids[:1]), heaped])
        return best_of(fits) is fits[1]

    def _may_be_censored(self, marginal: MarginalSample, simple: FamilyFit) -> bool:
        """Whether rows pile up at a bound. Zeros alone are common, and are left to a point mass if that fits well."""
        if self.coarsening.bounds == (0, inf):
            return marginal.point_mass == 0 and marginal.reaches_zero and self._is_poor(simple, NATS_FOR_EMPIRICAL)
        return self.coarsening.bounds != UNBOUNDED

    def _censored(self, simple: FamilyFit) -> Requesting[FamilyFit | None]:
        """The best censored family; or None if the `simple` one has a mass at each bound too, and is the better."""
        readings, fits = censored_marginals(self.plain, simple.candidate.point_mass, self.coarsening), []
        for reading in readings:
            fits.append((yield from self._fit_flexible(reading.censored(simple.candidate.base), simple)))
        best = best_of(fits)
        reading = readings[fits.index(best)]
        if reading.bounds == (0, inf) and self._is_poor(best, NATS_FOR_TRAINING):
            return None
        if self._may_train(reading) and (reading.points or self._is_poor(best, NATS_FOR_TRAINING)):
            flow = yield from self._fit_flexible([reading.flow()], simple)
            best = flow if reading.points else best_of([best, flow])
        has_masses = reading.rounded or [simple.candidate.point_mass] == [*filter(isfinite, reading.bounds)]
        return None if has_masses and simple.total > best.total else best

    def _free_form(self, marginal: MarginalSample, simple: FamilyFit, multiplicative: bool) -> Requesting[FamilyFit]:
        """The best of a simple family that fits poorly, Empirical shapes, a Mixture and a Flow."""
        if not self._has_rows_for_shape(marginal):
            return simple
        best = best_of([simple, *(yield from self._fit_simple(marginal.empirical(multiplicative)))])
        if not self._may_train(marginal):
            return best
        # Knots follow two modes only roughly. Normal tails, though, would make an outlier absurd.
        gain = (best.total - simple.total) / float(self.problem.sample.weight.sum())
        is_far_from_simple = self._is_worth(gain, NATS_FOR_TRAINING) or self._is_poor(best, NATS_FOR_TRAINING)
        if is_far_from_simple and not marginal.winsor_limits and self._diagnose(marginal.point_mass).is_bimodal():
            best = best_of([best, (yield from self._fit_flexible([marginal.mixture()], simple))])
        # A shape of residuals moves with the mean, and so fills a gap in the values, which the ranks hardly show.
        if self._is_poor(best, NATS_FOR_TRAINING) or (is_far_from_simple and marginal.has_gap):
            best = best_of([best, (yield from self._fit_flexible([marginal.flow()], simple))])
        return best

    def _has_rows_for_shape(self, marginal: MarginalSample) -> bool:
        return self.problem.sample.without(marginal.point_mass).effective_size >= MIN_ROWS_FOR_SHAPE

    def _may_train(self, marginal: MarginalSample) -> bool:
        return self._has_rows_for_shape(marginal) and not self.simple_only and not self.problem.options.is_linear

    def _fit_simple(self, candidates: list[FamilySpec]) -> Requesting[list[FamilyFit]]:
        """Families that are fitted by regression: of the mean, and then of the spread."""
        tasks = [self._tasks.of_means(candidate) for candidate in candidates]
        yield [task for by_role in tasks for task in by_role.values()]
        for candidate, by_role in zip(candidates, tasks, strict=True):
            by_role |= self._spread_task(candidate, by_role)
        yield [task for by_role in tasks for task in by_role.values()]
        fits = map(self._with_regressions, candidates, tasks)
        return [fit.with_residuals() if fit.candidate.empirical else fit.with_constants() for fit in fits]

    def _fit_flexible(self, candidates: list[FamilySpec], incumbent: FamilyFit | None) -> Requesting[FamilyFit]:
        """Maximum likelihood, from whichever start of any candidate is ahead after a short training.

        The fit keeps the mean of the `incumbent`, which it is to be compared with.
        """
        tasks = [self._tasks.of_means(candidate) for candidate in candidates]
        yield [task for by_role in tasks for task in by_role.values()]
        starts = []
        for fit in map(self._with_regressions, candidates, tasks):
            is_comparable = incumbent and incumbent.candidate.point_mass == fit.candidate.point_mass
            mean = incumbent.regressions["mean"] if incumbent and is_comparable else None
            shared = {"mean": mean} if mean and mean.held_out.ndim == 1 else {}
            starts += replace(fit, regressions={**fit.regressions, **shared}).starts(thorough=incumbent is None)
        best = max(starts, key=lambda start: start.train(WARM_UP)) if len(starts) > 1 else starts[0]
        best.train()
        # A flow can follow any mean, and a family that has masses or two bounds cannot be moved.
        candidate = best.candidate
        is_movable = not (candidate.holds("Flow") or candidate.has_mass) and inf in map(abs, candidate.limits)
        if is_movable and "mean" in best.regressions:
            diagnostics = self._diagnose(candidate.point_mass, best.regressions["mean"].held_out)
            unit = replace(best, candidate=replace(candidate, point_mass=None)).unit(diagnostics.sample)
            return replace(best, candidate=replace(candidate, matched=diagnostics.is_biased(unit.mean)))
        return best

    def _spread_task(self, candidate: FamilySpec, mean_tasks: dict[str, Task]) -> dict[str, Task]:
        """The regression of the spread, if the family has one: on a constant, unless a test shows that it varies."""
        centre, point = mean_tasks.get("centre", mean_tasks.get("mean")), candidate.point_mass
        value = self.value.clamp(*candidate.winsor_limits) if candidate.winsor_limits else self.value
        mean = own_mean(candidate, self.regressions[centre.name].held_out) if centre else None
        if not (moments := UNITS[candidate.base].spread_of(value, mean, self.problem.written)):
            return {}
        task = self._tasks.task(f"spread {candidate.base} {point} {candidate.winsor_limits}", moments, point)
        diagnostics = self._diagnose(point, mean)
        varies = diagnostics.varies(moments.target[diagnostics.sample.rows]) or self._tasks.differs_by_level(task)
        return {"spread": replace(task, is_spread=True, predictors=task.predictors if varies else ())}

    def _with_regressions(self, candidate: FamilySpec, tasks: dict[str, Task]) -> FamilyFit:
        problem = replace(self.problem, written={**self.problem.written, **self._tasks.levels(candidate)})
        return FamilyFit(problem, candidate, {role: self.regressions[task.name] for role, task in tasks.items()})

    def _diagnose(self, point_mass: float | None, mean: Tensor | None = None) -> ResidualDiagnostics:
        """The diagnostics of the rows off a point mass: around the pilot mean, or if there is none around `mean`."""
        if point_mass not in self._diagnostics:
            pilot = self.regressions.get(f"{self.problem.key} squared {point_mass}")
            mean = pilot.held_out if pilot else self.problem.written.get("loc") if mean is None else mean
            self._diagnostics[point_mass] = self._diagnostics_around(mean, point_mass)
        return self._diagnostics[point_mass]

    def _diagnostics_around(self, mean: Tensor | None, point_mass: float | None) -> ResidualDiagnostics:
        sample = self.problem.sample.without(point_mass)[:MAX_ROWS]
        centre = mean.view(len(mean), -1)[sample.rows, -1] if mean is not None and mean.ndim else 0 * sample.value
        rng = generator(sample.dataset.seed, self.problem.key)
        return ResidualDiagnostics(sample, self.problem.features(sample), centre, rng)

    def _misfit(self, fit: FamilyFit) -> Misfit:
        if fit not in self._misfits:
            diagnostics = self._diagnose(None, fit.centre.held_out if fit.centre else None)
            self._misfits[fit] = diagnostics.misfit(fit.unit(diagnostics.sample).ranked)
        return self._misfits[fit]

    def _is_poor(self, fit: FamilyFit, nats_in_all: float) -> bool:
        """Whether its held-out ranks promise a better shape that gain."""
        misfit = self._misfit(fit)
        return self._is_worth(misfit.marginal + misfit.conditional, nats_in_all)

    def _is_worth(self, nats_a_row: float, nats_in_all: float) -> bool:
        return nats_a_row > max(LEAST_NATS_A_ROW, nats_in_all / self.problem.sample.effective_size)


def _is_real(family: FamilySpec) -> bool:
    """Whether its support is the whole line, so that its mean is fitted by least squares."""
    return FAMILIES[family.base].support == "real"
