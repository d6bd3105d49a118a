"""Stochastic EM (Celeux and Diebolt 1985): fits the imputation models and draws the missing cells in turn.

Between runs of EM, `specification` adds terms to the models. `information` accelerates EM, and gives the bootstrap
weights that pass on what is left uncertain.
"""

from itertools import count

import torch
from torch import Tensor

from dcgl.data.study import Study
from dcgl.estimation.dataset import Dataset
from dcgl.estimation.missing.conditional import ImputationModel
from dcgl.estimation.missing.graph import ImputationGraph, with_indicators
from dcgl.estimation.missing.identities import solved
from dcgl.estimation.missing.imputations import Imputations
from dcgl.estimation.missing.information import (
    aitken_step,
    bootstrap_multipliers,
    complete_informations,
    joint_information,
)
from dcgl.estimation.missing.specification import Specification
from dcgl.estimation.missing.weighting import reweighted
from dcgl.model.options import Options
from dcgl.nn.seeds import generator
from dcgl.parallel import Progress

ROUNDS = 4
"""A cycle is so many rounds of drawing and fitting, and then an accelerated step."""
MAX_CYCLES_BETWEEN_SELECTIONS = 3
MAX_FINAL_CYCLES = 8
MAX_SELECTIONS = 3
"""How often terms are selected for the means, and again for the shapes."""
PILOT_RECORDS = 2**13
"""On a table with over twice as many records, the models are first chosen and fitted on so many."""


def imputed(graph: ImputationGraph, study: Study, dataset: Dataset, options: Options, progress: Progress) -> Dataset:
    """The dataset with weighted imputations in the place of the records that lack a cell of `graph.filled`."""
    dataset = reweighted(graph.weighted, study, solved(graph.collinear, study, dataset), options, progress)
    if not any(dataset.values[name].isnan().any() for name in graph.filled):
        return dataset
    with torch.no_grad():
        return _StochasticEM(graph, with_indicators(study), dataset).run(progress)


class _StochasticEM:
    """One run. It holds the `imputations` of the records in `dataset`, and in `fits` each node's imputation model."""

    def __init__(self, graph: ImputationGraph, study: Study, dataset: Dataset) -> None:
        self.graph = graph
        self.whole = self.dataset = dataset
        self.rng = generator(dataset.seed, "gaps")
        self.specification = Specification(graph, study, dataset, self.rng)
        self.fits: dict[str, ImputationModel] = {}

    def run(self, progress: Progress) -> Dataset:
        """The table with its imputations."""
        has_pilot = len(self.whole) > 2 * PILOT_RECORDS
        self._lay_out(self.whole.sample(self.whole.showing([]), PILOT_RECORDS) if has_pilot else None)
        self.fits = {name: self.specification.initial_fit(name, self.imputations) for name in self.graph.predictors}
        self.imputations.start(self.fits)
        converged = self._select_terms(MAX_CYCLES_BETWEEN_SELECTIONS, progress)
        if has_pilot:
            self._lay_out(None)
            self.imputations.start(self.fits)
            converged = self._select_terms(1, progress)
        if not converged:
            self._converge(MAX_FINAL_CYCLES)
        imputations = self.imputations
        multipliers = bootstrap_multipliers(imputations, self.fits, self.dataset)
        values = {name: imputations.values[name] for name in (*self.graph.filled, *self.graph.formulas)}
        return self.dataset.copied(imputations.layout.source, imputations.share, values, multipliers)

    def _lay_out(self, records: Tensor | None) -> None:
        """Goes on with new imputations of these records, or of all."""
        whole, specification = self.whole, self.specification
        self.dataset = whole if records is None else whole.subset(records, whole.multipliers[:, records])
        self.imputations = Imputations(
            self.graph, self.dataset, specification.distributions, specification.encodings, self.rng
        )
        source = self.imputations.layout.source
        source = source if records is None else records[source]
        for name, columns in specification.level_features.items():
            self.imputations.features[name] = columns.T[:, source].T  # Each column stays contiguous.

    def _select_terms(self, max_cycles: int, progress: Progress) -> bool:
        """Adds terms, with at most so many cycles of EM between two selections. Returns whether EM converged.

        Terms are chosen on completed rows, since rows that were kept by their outcome show bends that are not there.
        Means come first, or a mixture would take the rows that a poor mean has completed for outliers.
        """
        steps = count()
        hinges = self.specification.hinges(self.dataset)
        converged = self._converge(max_cycles)
        for shape in (False, True):
            for _ in range(MAX_SELECTIONS):
                progress("filling missing cells", next(steps) / (2 * MAX_SELECTIONS))
                grown = {
                    name: self.specification.grown(name, fit, self.imputations, hinges, shape)
                    for name, fit in self.fits.items()
                }
                if all(grown[name] is fit for name, fit in self.fits.items()):
                    break
                self.fits = grown
                converged = self._converge(max_cycles)
        return converged

    def _converge(self, max_cycles: int) -> bool:
        """Runs EM until the coefficients move no more than Monte Carlo noise moves them. Returns whether they did.

        The M-step is one step of Fisher scoring. The rounds of a cycle share one information, which costs more than
        all else in a round.
        """
        imputations, chains = self.imputations, self.imputations.layout.chains
        noise = float((imputations.weight * imputations.share / chains)[chains > 0].sum() / self.dataset.weight.sum())
        informations = complete_informations(imputations, self.fits)
        for _ in range(max_cycles):
            path = [self._coefficients]
            for turn in range(ROUNDS):
                (imputations.sweep if turn else imputations.burn_in)(self.fits)
                self.fits = {
                    name: fit.maximised(imputations.observations(name), 1, informations[name])
                    for name, fit in self.fits.items()
                }
                path.append(self._coefficients)
            informations = complete_informations(imputations, self.fits)
            complete = joint_information(informations)
            move = path[-1] - path[0]
            # From noise alone, each end of the move would add about `noise` for each coefficient.
            if move @ complete @ move < 1e-4 + 2 * noise * (len(move) + 4):
                self._set_coefficients(torch.stack(path[1:]).mean(0) if noise else path[-1])
                return True
            self._set_coefficients(path[-1] + aitken_step(imputations, self.fits, complete, move, ROUNDS))
        return False

    @property
    def _coefficients(self) -> Tensor:
        return torch.cat([fit.coefficients[fit.free] for fit in self.fits.values()])

    def _set_coefficients(self, coefficients: Tensor) -> None:
        parts = coefficients.split([int(fit.free.sum()) for fit in self.fits.values()])
        for (name, fit), part in zip(self.fits.items(), parts, strict=True):
            self.fits[name] = fit.at(part)
