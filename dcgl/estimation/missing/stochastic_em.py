"""Stochastic EM (Celeux and Diebolt 1985): fits the imputation models and draws the missing cells in turn.

A **round** draws the cells and takes one step of Fisher scoring. A **cycle** is as many rounds as the fraction of
missing information calls for, and then a step of Aitken's acceleration. Cycles alternate with the selection of terms,
as far as the `budget` allows, and then go on until EM has converged.
"""

from contextlib import suppress
from dataclasses import replace
from math import ceil, log

import torch
from torch import Tensor

from dcgl.data.study import Study
from dcgl.diagnostics import DcglError
from dcgl.estimation.dataset import Dataset
from dcgl.estimation.missing.budget import PILOT_RECORDS, Budget, budget_for
from dcgl.estimation.missing.conditional import ImputationModel
from dcgl.estimation.missing.graph import ImputationGraph, with_indicators
from dcgl.estimation.missing.identities import solved
from dcgl.estimation.missing.information import bootstrap_multipliers, complete_informations, missing_information
from dcgl.estimation.missing.lack_of_fit import poorly_imputed
from dcgl.estimation.missing.specification import Specification
from dcgl.estimation.missing.weighting import reweighted
from dcgl.model.options import Options
from dcgl.nn.seeds import generator
from dcgl.parallel import Progress

SHARE_LEFT = 0.05
"""The share of the distance to the estimate that a cycle may leave."""
MIN_ROUNDS, MAX_ROUNDS = 2, 128
"""The limits on the length of a cycle."""
MAX_MIXTURE_ROUNDS = 32
"""What takes the place of `MAX_ROUNDS` with a mixture, whose components may wander for ever."""
FINAL_CYCLES = 3
"""The most cycles in the run to convergence."""
SETTLED_DRIFT, FAILED_DRIFT = 1.0, 3.0
"""In standard errors. EM has settled if a cycle's drift is under the first, and failed if it ends over the second."""
MAX_MISSING_FRACTION = 0.985
"""With a greater fraction of missing information than this, no cycle is long enough to tell whether EM has settled."""
MIN_COMPLETE = 200
"""A judgement: fewer rows than this cannot be weighted to stand for those whose imputations lack fit."""

_Measurement = tuple[dict[str, ImputationModel], dict[str, float]]
"""By node: the fit after Aitken's acceleration of a cycle, and the greatest drift of its coefficients in standard
errors. There are no drifts if the cycle moved no more than Monte Carlo noise does."""


def imputed(graph: ImputationGraph, study: Study, dataset: Dataset, options: Options, progress: Progress) -> Dataset:
    """The dataset with weighted imputations in the place of the records that lack a cell of `graph.filled`."""
    dataset = reweighted(graph.weighted, study, solved(graph.collinear, study, dataset), options, progress)
    if not any(dataset.values[name].isnan().any() for name in graph.filled):
        return dataset
    with torch.no_grad():
        specification = Specification(graph, with_indicators(study), dataset, generator(dataset.seed, "gaps"))
        pilot = None
        if len(dataset) > 2 * PILOT_RECORDS:
            pilot = _StochasticEM(specification, dataset.sample(dataset.showing([]), PILOT_RECORDS))
            pilot.select_terms(progress)
        em = _StochasticEM(specification, pilot=pilot)
        em.select_terms(progress)
        names = poorly_imputed(em.imputations, em.fits)
        if names and dataset.count @ dataset.showing([], names).double() >= MIN_COMPLETE:
            with suppress(DcglError):
                return imputed(replace(graph, weighted=names), study, dataset, options, progress)
        # If no weights can make the complete rows stand for the others, the imputations must serve, and are flagged.
        finished = em.finish()
        return replace(finished, unconverged=finished.unconverged.union(names))


class _StochasticEM:
    """A run on some records, or on all. It holds their `imputations`, and in `fits` each node's imputation model."""

    def __init__(
        self, specification: Specification, records: Tensor | None = None, pilot: "_StochasticEM | None" = None
    ) -> None:
        self.specification = specification
        self.graph = specification.graph
        self.follows_pilot = pilot is not None
        self.imputations = specification.imputations(records)
        initial = ((name, specification.initial_fit(name, self.imputations)) for name in self.graph.predictors)
        self.fits: dict[str, ImputationModel] = pilot.fits if pilot else dict(initial)
        self.imputations.start(self.fits)
        self.informations: dict[str, Tensor] = {}
        """The complete-data informations, for those models that have not changed their terms since."""
        self.rounds_needed: int = pilot.rounds_needed if pilot else MIN_ROUNDS
        """How many rounds a cycle needs, by the missing information that was last measured."""
        self.path: list[Tensor] = []
        """The coefficients before the last cycle, and after each of its rounds."""
        self.measurement: _Measurement | None = None

    def select_terms(self, progress: Progress) -> None:
        """Adds terms to the models, with some cycles of EM before the first selection and after each.

        Terms are chosen on completed rows, since rows that were kept by their outcome show bends that are not there.
        Means come first, or a mixture would take the rows that a poor mean has completed for outliers.
        """
        specification, budget = self.specification, self._budget
        hinges = specification.hinges(self.imputations.dataset)
        children = [name for name in self._major if not specification.nodes[name].is_input]
        # The first cycle of all only measures the missing information.
        self._converge(budget.cycles + (not self.follows_pilot), budget.rounds)
        for shape, selections in zip((False, True), budget.selections, strict=True):
            growing = list(self._major) if budget.searches_inputs else children
            for selection in range(selections):
                progress("filling missing cells", (shape + selection / selections) / 2)
                fits = {
                    name: specification.grown(name, self.fits[name], self.imputations, hinges, shape)
                    for name in growing
                }
                if not (grown := {name: fit for name, fit in fits.items() if fit is not self.fits[name]}):
                    break
                # New imputations may show more of a child. They seldom change what an input needs.
                growing = [name for name in growing if name in grown or name in children]
                self.informations = {name: kept for name, kept in self.informations.items() if name not in grown}
                self.fits |= grown
                self._converge(self._budget.cycles, self._budget.rounds)

    def finish(self) -> Dataset:
        """Runs EM to convergence. Returns the imputed dataset, whose bootstrap allows for the models' error."""
        has_mixture = any(fit.distribution.components > 1 for fit in self.fits.values())
        max_rounds = MAX_MIXTURE_ROUNDS if has_mixture else MAX_ROUNDS
        budget = self._budget
        # The cycles of the search had no margin.
        if not self._has_settled(max_rounds, budget.margin) or budget.margin > 1:
            self._converge(FINAL_CYCLES, max_rounds, budget.margin)
        fits, drifts = self._measured()
        sweeps = min(self.rounds_needed, max(budget.rounds, self._length(max_rounds, budget.margin) // 2))
        multipliers, lost = bootstrap_multipliers(self.imputations, fits, sweeps, budget.measured_sweeps)
        failed = {name for name, drift in drifts.items() if drift > FAILED_DRIFT}
        if lost.lower_bounds.max() > MAX_MISSING_FRACTION:
            failed.add(lost.slowest_node)
        dataset = self.imputations.as_dataset(multipliers)
        return replace(dataset, unconverged=frozenset(map(self._most_missing, failed)))

    def _converge(self, cycles: int, max_rounds: int, margin: int = 1) -> None:
        """Runs at most so many cycles. The last is not accelerated, so that the fits are those of the imputations."""
        self._cycle(self._length(max_rounds, margin))
        for _ in range(cycles - 1):
            if self._has_settled(max_rounds, margin):
                break
            self.fits, _ = self._measured()
            self._cycle(self._length(max_rounds, margin))

    def _length(self, max_rounds: int, margin: int) -> int:
        return min(margin * self.rounds_needed, max_rounds)

    def _has_settled(self, max_rounds: int, margin: int) -> bool:
        """Whether the last cycle drifted little, and was over half as long as the next would be."""
        _, drifts = self._measured()
        is_long = 2 * (len(self.path) - 1) > self._length(max_rounds, margin)
        return is_long and all(drift < SETTLED_DRIFT for drift in drifts.values())

    def _cycle(self, rounds: int) -> None:
        """Runs so many rounds. They share one information, which is costly."""
        new = {name: fit for name, fit in self.fits.items() if name not in self.informations}
        self.informations |= complete_informations(self.imputations, new)
        self.path = [self._coefficients]
        for turn in range(rounds):
            self.imputations.sweep(self.fits, burn_in=turn == 0)
            for name, fit in self._major.items():
                self.fits[name] = fit.maximised(self.imputations.observations(name), 1, self.informations[name])
            self.path.append(self._coefficients)
        self.measurement = None

    def _measured(self) -> _Measurement:
        """Measures the last cycle, and brings `rounds_needed` up to date. That costs as much as a short cycle."""
        if self.measurement:
            return self.measurement
        self.informations |= complete_informations(self.imputations, self._major)
        lost = missing_information(self.imputations, self.fits, self.informations)
        fraction = float(lost.lower_bounds.max().clamp(SHARE_LEFT, MAX_MISSING_FRACTION))
        self.rounds_needed = min(max(ceil(log(SHARE_LEFT) / log(fraction)), MIN_ROUNDS), MAX_ROUNDS)
        move, rounds = self.path[-1] - self.path[0], len(self.path) - 1
        drifts = {} if lost.is_noise(move, rounds, self.imputations.noise) else self._by_node(lost.drift(move))
        limits = self._by_node(lost.limit(torch.stack(self.path[rounds // 3 :])))
        accelerated = {name: self.fits[name].at(limit) for name, limit in limits.items()}
        self.measurement = accelerated, {name: float(drift.max()) for name, drift in drifts.items()}
        return self.measurement

    def _most_missing(self, name: str) -> str:
        """Of the imputed nodes that a node's model reads or describes, the one that lacks the most cells."""
        read = {name, *self.graph.predictors[name]}
        imputed_nodes = [node for node, formulas in self.graph.filled.items() if read & {node, *formulas}]
        return max(imputed_nodes, key=lambda node: float(self.imputations.missing[node].sum()))

    @property
    def _budget(self) -> Budget:
        return budget_for(len(self.imputations.share), len(self._coefficients), self.follows_pilot)

    @property
    def _major(self) -> dict[str, ImputationModel]:
        """The fits that EM updates."""
        return {name: fit for name, fit in self.fits.items() if name not in self.graph.minor}

    @property
    def _coefficients(self) -> Tensor:
        return torch.cat([fit.coefficients[fit.free] for fit in self.fits.values()])

    def _by_node(self, coefficients: Tensor) -> dict[str, Tensor]:
        return dict(zip(self.fits, coefficients.split([fit.size for fit in self.fits.values()]), strict=True))
