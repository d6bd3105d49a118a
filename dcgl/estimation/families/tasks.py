"""The regressions that a factor's candidate families are built from, each named for its role."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from dcgl.estimation.dataset import Dataset
from dcgl.estimation.families.candidates import MarginalSample
from dcgl.estimation.families.coarsening import coarsest_grid
from dcgl.estimation.families.fits import FactorProblem
from dcgl.estimation.learners.base import MAX_ROWS_BY_FOLD
from dcgl.estimation.learners.level_screening import has_effects
from dcgl.estimation.learners.task import Task
from dcgl.estimation.weighted import centred_scores
from dcgl.families import FAMILIES
from dcgl.model.arithmetic import encode
from dcgl.model.domains import Domain
from dcgl.nn.family import FamilySpec
from dcgl.units import UNITS, Moments


@dataclass(frozen=True)
class FamilyTasks:
    """Makes the requests for one factor's regressions. It fits nothing."""

    problem: FactorProblem
    domain: Domain
    finite: FamilySpec | None
    """The candidate that gives each of the node's values a class of its own, if there is one."""
    bounds: tuple[float, float]
    """Any floor and cap of the values."""

    @property
    def value(self) -> Tensor:
        """[records]: the node's cells."""
        return self._dataset.values[self.problem.key.target]

    def pilot(self, marginal: MarginalSample) -> dict[str, Task]:
        """The tasks of a Normal: the least-squares mean around which the families are screened."""
        return self.of_means(marginal.adapted(FamilySpec("Normal")))

    def rough_pilot(self, marginal: MarginalSample) -> dict[str, Task]:
        """A quick pilot mean, on a long table whose values may well call for a log link. Otherwise none."""
        options = self.problem.options
        if not (options.is_automatic and len(marginal.values) > MAX_ROWS_BY_FOLD and marginal.is_dispersed):
            return {}
        task = self.task(f"rough {marginal.point_mass}", Moments("squared", self.value), marginal.point_mass)
        return {"mean": _quick(task)}

    def of_means(self, candidate: FamilySpec) -> dict[str, Task]:
        """By their roles: the regressions of the mean, a winsorised centre, a point mass and heaps."""
        value, problem, point, limits = self.value, self.problem, candidate.point_mass, candidate.winsor_limits
        mean = None
        if candidate.mean_limits:
            mean = Moments("squared", value)
        elif not candidate.is_flexible:
            mean = UNITS[candidate.base].mean_of(value, {**problem.written, **self.levels(candidate)})
        elif not problem.written and (not problem.options.is_linear or candidate.is_free_form or candidate.censoring):
            mean = Moments("squared", value)
        tasks = {}
        if mean:
            tasks["mean"] = self.task("levels" if candidate is self.finite else f"{mean.loss} {point}", mean, point)
        if limits and (problem.is_deep or not candidate.is_flexible):
            tasks["centre"] = self.task(f"centre {point}", Moments("squared", value.clamp(*limits)), point)
        elif candidate.is_flexible and problem.is_deep and not mean:
            tasks["centre"] = self.task(f"squared {point}", Moments("squared", value), point)
        if problem.is_censored is not None:
            tasks = {}  # Those regressions would take the recorded values for true ones.
        if point is not None:
            classes = torch.stack([value != point, value == point], 1).double()
            tasks["spike"] = self.task(f"spike {point}", Moments("class", classes), None)
        if candidate.grids[1:]:
            tasks["heaps"] = self._of_heaps(candidate.grids, point)
        return tasks

    def _of_heaps(self, grids: tuple[float, ...], point_mass: float | None) -> Task:
        """The regression of the coarsest grid that a measured value lies on, off any bounds and point mass."""
        classes = one_hot(coarsest_grid(self.value, grids), len(grids)).double()
        task = self.task(f"heaps {point_mass}", Moments("class", classes), point_mass)
        floor, cap = self.bounds
        measured = self._dataset.measured([self.problem.key.target])
        return _quick(replace(task, weight=task.weight * (measured & (self.value > floor) & (self.value < cap))))

    def differs_by_level(self, task: Task) -> bool:
        """Whether the task's target differs among the levels of an indexed name, which no feature would show."""
        encodings = zip(task.predictors, self.problem.encodings, strict=True)
        if not (names := [name for name, encoding in encodings if encoding.is_indexed]):
            return False
        dataset, rows = self._dataset, (task.weight > 0).nonzero()[:, 0]
        scores = centred_scores(task.moments.target[rows, None], task.weight[rows])
        return any(has_effects(dataset.values[name][rows], scores, rows, dataset) for name in names)

    def task(self, name: str, moments: Moments, point_mass: float | None) -> Task:
        """A regression on the factor's predictors, in the records off the point mass. Equal names share one fit."""
        key, weight = self.problem.key, self.problem.weight
        weight = weight if point_mass is None else weight * (self.value != point_mass)
        return Task(
            f"{key} {name}",
            key.predictors,
            moments,
            weight,
            self.problem.options,
            high_capacity=key.high_capacity,
            fixed_capacity=key.fixed_capacity,
            quick=self.problem.quick,
            endogenous=self.problem.endogenous,
        )

    def levels(self, candidate: FamilySpec) -> dict[str, Tensor]:
        """The node's levels as a written parameter, if the family takes any."""
        if FAMILIES[candidate.base].support != "levels":
            return {}
        return {"levels": self.value.new_tensor([*map(encode, self.domain.levels)])}

    @property
    def _dataset(self) -> Dataset:
        return self.problem.sample.dataset


def _quick(task: Task) -> Task:
    """The task with one quick search for splines in place of `auto`, for a regression that no mean rests on."""
    if not task.options.is_automatic:
        return task
    splines = task.options.updated({"conditioner": "splines"})
    return replace(task, options=splines, high_capacity=False, fixed_capacity=True, quick=True)
