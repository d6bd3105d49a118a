"""Stochastic EM (Celeux and Diebolt 1985): fits the imputation models and draws the missing cells in turn.

Between runs of EM, `specification` adds terms to the models. `information` accelerates EM, and gives the bootstrap
weights that pass on what is left uncertain.
"""

from dataclasses import replace
from itertools import count
from math import ceil, log

import torch
from torch import Tensor

from dcgl.data.study import Study
from dcgl.estimation.dataset import Dataset
from dcgl.estimation.missing.conditional import ImputationModel
from dcgl.estimation.missing.distributions import NormalMixture
from dcgl.estimation.missing.graph import ImputationGraph, with_indicators
from dcgl.estimation.missing.identities import solved
from dcgl.estimation.missing.imputations import Imputations
from dcgl.estimation.missing.information import (
    bootstrap_multipliers,
    complete_informations,
    missing_information,
)
from dcgl.estimation.missing.specification import Specification
from dcgl.estimation.missing.weighting import reweighted
from dcgl.model.options import Options
from dcgl.nn.seeds import generator
from dcgl.parallel import Progress

# These are local heuristics, set by judgement.
MIN_ROUNDS, MAX_ROUNDS = 2, 128
"""A cycle is some rounds of drawing and fitting, and then an accelerated step. It has at least and at most so many."""
SHARE_LEFT = 0.05
"""The share of the distance to the estimate that a cycle may leave."""
MAX_MISSING_FRACTION = 0.985
"""With a greater fraction of missing information than this, no cycle is long enough to tell whether EM has settled."""
MAX_CYCLES = 3
"""The most cycles before each selection of terms, and again at the end."""
SHORT_ROUNDS = 32
"""The most rounds in a cycle before a selection; and in any with a mixture, whose components may wander for ever."""
MAX_DRIFT = 3.0
"""EM has failed if its last cycle moves a coefficient by more standard errors than this, and by more than noise."""
SELECTIONS = 3
"""How often terms are selected for the means, and again for the shapes."""
WORK, FEW_ROUNDS = 2**26, 8
"""Rounds times imputations times coefficients, for about a second's work. Where that affords few rounds, EM runs to
convergence only at the end, and the cycles before each selection are cut short, though not below `FEW_ROUNDS`."""
WIDE = 100
"""Costly models with more coefficients than this get a selection fewer. After a pilot they get one, for children's
means. A real table of many columns always shows some further term, and none is then worth the search."""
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
        self.informations: dict[str, Tensor] = {}
        """The complete-data informations, for those models that have not changed their terms since."""
        self.rounds = MIN_ROUNDS
        """How many rounds a cycle needs, by the missing information that was last measured."""
        self.limit: dict[str, Tensor] = {}
        """The coefficients for which the last cycle was heading."""
        self.drifting: set[str] = set()
        """The models that the last cycle has moved far."""

    def run(self, progress: Progress) -> Dataset:
        """The table with its imputations."""
        has_pilot = len(self.whole) > 2 * PILOT_RECORDS
        self._lay_out(self.whole.sample(self.whole.showing([]), PILOT_RECORDS) if has_pilot else None)
        self.fits = {name: self.specification.initial_fit(name, self.imputations) for name in self.graph.predictors}
        self.imputations.start(self.fits)
        converged = self._select_terms(progress, follows_pilot=False)
        if has_pilot:
            self._lay_out(None)
            self.imputations.start(self.fits)
            converged = self._select_terms(progress, follows_pilot=True)
        most = SHORT_ROUNDS if self._has_mixture else MAX_ROUNDS
        if not converged:
            self._converge(most, least=min(2 * self.rounds, self._affordable))
        self._move_to_limit()
        imputations, rounds = self.imputations, min(self.rounds, most)
        sweeps = min(rounds, max(rounds // 2, self._short_rounds, self._affordable))
        measured = max(self._affordable, FEW_ROUNDS // 2)
        multipliers, lost = bootstrap_multipliers(imputations, self.fits, self.dataset, sweeps, measured)
        slow = {lost.slowest_node} if lost.lower_bounds.max() > MAX_MISSING_FRACTION else set()
        source, order = imputations.layout.source.sort(stable=True)
        values = {name: imputations.values[name][order] for name in (*self.graph.filled, *self.graph.formulas)}
        dataset = self.dataset.copied(source, imputations.share[order], values, multipliers[:, order])
        return replace(dataset, unconverged=frozenset(map(self._most_missing, slow | self.drifting)))

    def _most_missing(self, name: str) -> str:
        """Of the imputed nodes that a node's model reads or describes, the one that lacks the most cells."""
        read = {name, *self.graph.predictors[name]}
        imputed_nodes = [node for node, formulas in self.graph.filled.items() if read & {node, *formulas}]
        return max(imputed_nodes, key=lambda node: float(self.imputations.missing[node].sum()))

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
            self.imputations.features[name] = columns.T.float()[:, source]
        self.informations = {}

    def _select_terms(self, progress: Progress, follows_pilot: bool) -> bool:
        """Adds terms, with some cycles of EM after each selection. Returns whether EM converged.

        Terms are chosen on completed rows, since rows that were kept by their outcome show bends that are not there.
        Means come first, or a mixture would take the rows that a poor mean has completed for outliers.
        """
        steps, specification = count(), self.specification
        hinges = specification.hinges(self.dataset)
        converged = self._converge(self._short_rounds, cycles=max(2, self._short_cycles))
        children = [name for name in self._major if not specification.nodes[name].is_input]
        is_brief = follows_pilot and self._is_wide
        for shape in (False,) if is_brief else (False, True):
            growing = children if is_brief else list(self._major)
            selections = SELECTIONS - 1 if self._is_wide else SELECTIONS
            for _ in range(1 if is_brief else selections):
                progress("filling missing cells", next(steps) / (2 * SELECTIONS))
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
                cycles = 1 if self._has_mixture or follows_pilot else self._short_cycles
                converged = self._converge(self._short_rounds, cycles=cycles)
        return converged

    def _converge(self, most: int, least: int = 0, cycles: int = MAX_CYCLES) -> bool:
        """Runs cycles of at `most` so many rounds, until one that is long enough moves no more than noise does.

        Returns whether one did. It ends without an accelerated step, so that the fits are those of the imputations.
        """
        for cycle in range(cycles):
            if cycle:
                self._move_to_limit()
            rounds = min(max(self.rounds, least), most)
            is_noise = self._cycle(rounds)
            is_enough = is_noise or (self._is_wide and not self.drifting)
            if is_enough and 2 * rounds > min(self.rounds, most):
                return is_noise and 2 * rounds > self.rounds
        return False

    def _move_to_limit(self) -> None:
        """The accelerated step: the fits take the coefficients for which the last cycle was heading."""
        self.fits = {name: self.fits[name].at(part) for name, part in self.limit.items()}

    def _cycle(self, rounds: int) -> bool:
        """Runs so many rounds of EM. Returns whether they moved the coefficients no more than Monte Carlo noise does.

        The M-step is one step of Fisher scoring. The rounds share one information, which costs more than all else.
        """
        imputations, path = self.imputations, [self._coefficients]
        new = {name: fit for name, fit in self.fits.items() if name not in self.informations}
        informations = self.informations | complete_informations(imputations, new)
        for turn in range(rounds):
            if turn == 0:
                imputations.burn_in(self.fits)
            else:
                imputations.sweep(self.fits)
            self.fits |= {
                name: fit.maximised(imputations.observations(name), 1, informations[name])
                for name, fit in self._major.items()
            }
            path.append(self._coefficients)
        informations |= complete_informations(imputations, self._major)
        self.informations = {name: informations[name] for name in self.fits}
        lost = missing_information(imputations, self.fits, self.informations)
        self.rounds = _rounds_needed(float(lost.lower_bounds.max()))
        move = path[-1] - path[0]
        is_noise = lost.is_noise(move, rounds, self._noise)
        distances = {} if is_noise else self._by_node(lost.drift(move))
        self.drifting = {name for name, distance in distances.items() if distance.max() > MAX_DRIFT}
        self.limit = self._by_node(lost.limit(torch.stack(path[rounds // 3 :])))
        return is_noise

    @property
    def _major(self) -> dict[str, ImputationModel]:
        """The fits that EM updates."""
        return {name: fit for name, fit in self.fits.items() if name not in self.graph.minor}

    @property
    def _affordable(self) -> int:
        """How many rounds `WORK` pays for."""
        return WORK // (len(self.imputations.share) * len(self._coefficients))

    @property
    def _is_wide(self) -> bool:
        return len(self._coefficients) > WIDE and self._affordable < SHORT_ROUNDS

    @property
    def _short_rounds(self) -> int:
        return min(max(self._affordable, FEW_ROUNDS), SHORT_ROUNDS)

    @property
    def _short_cycles(self) -> int:
        return min(1 + self._affordable // SHORT_ROUNDS, MAX_CYCLES)

    @property
    def _has_mixture(self) -> bool:
        distributions = (fit.distribution for fit in self.fits.values())
        return any(isinstance(one, NormalMixture) and one.components > 1 for one in distributions)

    @property
    def _noise(self) -> float:
        """The mean of 1 / chains in the incomplete rows, times their sampling weight. Enumeration has no noise."""
        imputations, layout = self.imputations, self.imputations.layout
        weight = (imputations.weight * imputations.share)[layout.multiple]
        noises = torch.where(layout.chains > 0, imputations.weight / layout.chains, 0)[layout.multiple]
        return float((weight @ noises / weight.sum()).nan_to_num())

    @property
    def _coefficients(self) -> Tensor:
        return torch.cat([fit.coefficients[fit.free] for fit in self.fits.values()])

    def _by_node(self, coefficients: Tensor) -> dict[str, Tensor]:
        parts = coefficients.split([int(fit.free.sum()) for fit in self.fits.values()])
        return dict(zip(self.fits, parts, strict=True))


def _rounds_needed(fraction: float) -> int:
    """How many rounds a cycle needs, where this fraction of the information is missing."""
    rate = min(max(fraction, SHARE_LEFT), MAX_MISSING_FRACTION)
    return min(max(ceil(log(SHARE_LEFT) / log(rate)), MIN_ROUNDS), MAX_ROUNDS)
