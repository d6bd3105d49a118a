"""Stochastic EM (Celeux and Diebolt 1985): fits the imputation models and draws the missing cells in turn.

Aitken's acceleration (Louis 1982) speeds it up, and the bootstrap weights pass on what is left uncertain. The numbers
of rounds and the limits are local heuristics.
"""

from dataclasses import replace
from itertools import count

import torch
from torch import Tensor

from dcgl.data.study import Study
from dcgl.estimation.dataset import Dataset
from dcgl.estimation.missing.conditional import NO_KNOT, RIDGE, Hinge, ImputationModel, Observations
from dcgl.estimation.missing.distributions import Distribution, NormalMixture, distributions_for
from dcgl.estimation.missing.forward_selection import bends_in, with_more_terms
from dcgl.estimation.missing.graph import ImputationGraph, with_indicators
from dcgl.estimation.missing.identities import solved
from dcgl.estimation.missing.imputations import Imputations
from dcgl.estimation.missing.level_features import leave_one_out_means
from dcgl.estimation.missing.weighting import reweighted
from dcgl.estimation.weighted import group_sums
from dcgl.model.options import Options
from dcgl.nn.chunks import chunks
from dcgl.nn.seeds import generator, normal, uniform
from dcgl.parallel import Progress

ROUNDS = 4
"""The rounds of drawing and fitting between two accelerated steps."""
MAX_ACCELERATIONS = (3, 8)
"""Before terms are chosen again, and at the end."""
MAX_SELECTIONS = 3
"""How often terms are selected for the means, and again for the shapes."""
ROWS_PER_TERM = 10
FEW_TERMS = 12
"""An input with more predictors than this reads only those that it needs, as does a node with too few rows for all."""
MAX_SELECTION_ROWS = 2**17
PILOT_RECORDS = 2**13
"""On a table with over twice as many records, the models are first chosen and fitted on so many."""
MAX_MISSING_FRACTION = (0.85, 0.98)
"""Of the information in any direction: for acceleration, and for the replicates. Noise can put its estimate over 1."""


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
        self.graph, self.nodes = graph, study.graph.nodes
        self.whole = self.dataset = dataset
        self.rng = generator(dataset.seed, "gaps")
        read, moving = set().union(*graph.predictors.values()), {*graph.predictors, *graph.formulas}
        for name in moving:
            hint = "give its empty cells a level of their own, or drop the incomplete rows with `where`"
            study.require_few_levels(name, "a node that is imputed, or follows one that is,", hint)
        encodings = {
            name: dataset.encoding(name, study.domains[name])
            for name in sorted(read | moving)
            if not dataset.values[name].isnan().all()
        }
        indexed = [name for name, encoding in encodings.items() if encoding.is_indexed and name not in moving]
        dense = {name: encoding for name, encoding in encodings.items() if not encoding.is_indexed}
        self.level_features = {name: leave_one_out_means(name, dense, dataset) for name in indexed}
        """The features of the names of many levels, as [records, columns]."""
        self.encodings = {name: encodings[name].one_hot for name in read & encodings.keys() - {*indexed}}
        self.distributions = {}
        for name in graph.predictors:
            values = dataset.values[name][dataset.showing([], [name])]
            candidates = distributions_for(self.nodes[name], study.domains[name], values)
            self.distributions[name] = self._likeliest(name, candidates)
        self.fits: dict[str, ImputationModel] = {}

    def run(self, progress: Progress) -> Dataset:
        """The table with its imputations."""
        is_long = len(self.whole) > 2 * PILOT_RECORDS
        self._take(self.whole.sample(self.whole.showing([]), PILOT_RECORDS) if is_long else None)
        self.fits = {name: self._initial_fit(name) for name in self.graph.predictors}
        self.imputations.start(self.fits)
        converged = self._select_terms(MAX_ACCELERATIONS[0], progress)
        if is_long:
            self._take(None)
            self.imputations.start(self.fits)
            converged = self._select_terms(1, progress)
        if not converged:
            self._converge(MAX_ACCELERATIONS[1])
        imputations, multipliers = self.imputations, self._multipliers()
        values = {name: imputations.values[name] for name in (*self.graph.filled, *self.graph.formulas)}
        return self.dataset.copied(imputations.layout.source, imputations.share, values, multipliers)

    def _take(self, records: Tensor | None) -> None:
        """Lays out the imputations of these records, or of all."""
        whole = self.whole
        self.dataset = whole if records is None else whole.subset(records, whole.multipliers[:, records])
        self.imputations = Imputations(self.graph, self.dataset, self.distributions, self.encodings, self.rng)
        source = self.imputations.layout.source
        source = source if records is None else records[source]
        self.imputations.features |= {name: columns.T[:, source].T for name, columns in self.level_features.items()}
        self.bends = {
            name: bends_in(name, encoding(self.dataset.values[name][self._present(name, MAX_SELECTION_ROWS)]))
            for name, encoding in self.encodings.items()
            if not encoding.nominal and len(encoding.levels) != 2
        }

    def _present(self, name: str, most: int) -> Tensor:
        """So many of the records that have this node's cell."""
        return self.dataset.sample(self.dataset.showing([], [name]), most).sort().values

    def _select_terms(self, accelerations: int, progress: Progress) -> bool:
        """Adds terms, with so many accelerated steps of EM at most between two selections. Returns if it converged.

        Terms are chosen on completed rows, since rows that were kept by their outcome show bends that are not there.
        Means come first, or a mixture would take the rows that a poor mean has completed for outliers.
        """
        steps = count()
        converged = self._converge(accelerations)
        for shapes in (False, True):
            for _ in range(MAX_SELECTIONS):
                progress("filling missing cells", next(steps) / (2 * MAX_SELECTIONS))
                grown = {name: self._with_more_terms(name, fit, shapes) for name, fit in self.fits.items()}
                if all(grown[name] is fit for name, fit in self.fits.items()):
                    break
                self.fits = grown
                converged = self._converge(accelerations)
        return converged

    def _linear_terms(self, name: str) -> list[Hinge]:
        """The linear terms of a node's model: its predictors' features, and indicators of the experiments."""
        widths = {node: len(encoding.centre) for node, encoding in self.encodings.items()}
        widths |= {node: features.shape[1] for node, features in self.level_features.items()}
        predictors = self.graph.predictors[name]
        columns = [(node, column, NO_KNOT) for node in predictors for column in range(widths.get(node, 0))]
        return columns + [(f"{node} set", 0, NO_KNOT) for node in self.graph.beside[name]]

    def _likeliest(self, name: str, distributions: list[Distribution]) -> Distribution:
        """The transform under which a line fits best."""
        if len(distributions) == 1:
            return distributions[0]
        dataset = self.dataset
        hinges = [hinge for hinge in self._linear_terms(name) if hinge[0] in self.encodings]
        rows = self._present(name, 2 * PILOT_RECORDS)
        features = {node: self.encodings[node](dataset.values[node][rows]).nan_to_num() for node, _, _ in hinges}

        def loglik(distribution: Distribution) -> float:
            assert isinstance(distribution, NormalMixture)
            sample = Observations(
                features, distribution.state(dataset.values[name][rows], self.rng), dataset.weight[rows]
            )
            smooth = sample.state.isfinite()
            jacobian = distribution.transform.log_jacobian(sample.state[smooth])
            fit = ImputationModel.linear(
                distribution, hinges[: len(sample.state) // ROWS_PER_TERM], dataset.device
            ).maximised(sample, 10)
            return fit.loglik(sample) - float(sample.weight[smooth] @ jacobian)

        return max(distributions, key=loglik)

    def _initial_fit(self, name: str) -> ImputationModel:
        """A first linear fit, from the complete cases if there are enough."""
        imputations, hinges = self.imputations, self._linear_terms(name)
        weight = imputations.observations(name).weight * ~imputations.missing[name]
        read = [imputations.missing[node] for node in self.graph.predictors[name] if node in imputations.missing]
        whole = weight * ~torch.stack([imputations.missing[name], *read]).any(0)
        enough = whole.sum() >= (weight.sum() / 2).clamp(max=ROWS_PER_TERM * (1 + len(hinges)))
        sample = self._subsample(name, whole if enough else weight)
        distribution = imputations.distributions[name]
        room = float(sample.weight.sum()) / ROWS_PER_TERM
        if len(hinges) * distribution.main <= (min(room, FEW_TERMS) if self.nodes[name].is_input else room):
            return ImputationModel.linear(distribution, hinges, weight.device).maximised(sample, 25)
        constant = ImputationModel.linear(distribution, [], weight.device).maximised(sample, 25)
        return with_more_terms(constant, sample, hinges, None, range(distribution.main))

    def _subsample(self, name: str, weight: Tensor) -> Observations:
        """Imputations enough to choose terms by. Those of one record stay together."""
        rows, source = (weight > 0).nonzero()[:, 0], self.imputations.layout.source
        if len(rows) > MAX_SELECTION_ROWS:
            kept = uniform([len(self.dataset)], self.rng, weight) < MAX_SELECTION_ROWS / len(rows)
            rows = rows[kept[source[rows]]]
        return replace(self.imputations.observations(name, rows), weight=weight[rows])

    def _with_more_terms(self, name: str, fit: ImputationModel, shapes: bool) -> ImputationModel:
        """The fit with more terms for its mean, or for its shape; the same object if the rows call for none."""
        hinges, sample = self._linear_terms(name), self._subsample(name, self.imputations.observations(name).weight)
        bends = [bend for node in self.graph.predictors[name] for bend in self.bends.get(node, ())]
        outputs = range(fit.distribution.main, fit.distribution.varying) if shapes else range(fit.distribution.main)
        fit = with_more_terms(fit, sample, hinges, bends, outputs)
        return fit.with_more_components(sample) if shapes else fit

    def _converge(self, most: int) -> bool:
        """Runs EM until the coefficients move no more than Monte Carlo noise moves them. Returns whether they did.

        Where much is lost, each round goes only a small part of the way, so an accelerated step takes the rest of it.
        The rounds between two such steps share one information, which costs more than all else in a round.
        """
        imputations, chains = self.imputations, self.imputations.layout.chains
        noise = float((imputations.weight * imputations.share / chains)[chains > 0].sum() / self.dataset.weight.sum())
        informations = self._informations()
        for _ in range(most):
            path = [self._coefficients]
            for turn in range(ROUNDS):
                (imputations.sweep if turn else imputations.burn_in)(self.fits)
                self.fits = {
                    name: fit.maximised(imputations.observations(name), 1, informations[name])
                    for name, fit in self.fits.items()
                }
                path.append(self._coefficients)
            informations = self._informations()
            complete, move = _joint(informations), path[-1] - path[0]
            if move @ complete @ move < 1e-4 + 2 * noise * (len(move) + 4):
                self._set_coefficients(torch.stack(path[1:]).mean(0) if noise else path[-1])
                return True
            lost, _ = self._missing_information(self._scores(imputations.layout.multiple))
            fractions, axes = _missing_fractions(complete, lost)
            left = fractions.clamp(0, MAX_MISSING_FRACTION[0]) ** ROUNDS
            self._set_coefficients(path[-1] + (axes * left / (1 - left)) @ axes.T @ complete @ move)
        return False

    @property
    def _coefficients(self) -> Tensor:
        return torch.cat([fit.coefficients[fit.free] for fit in self.fits.values()])

    def _set_coefficients(self, coefficients: Tensor) -> None:
        parts = coefficients.split([int(fit.free.sum()) for fit in self.fits.values()])
        for (name, fit), part in zip(self.fits.items(), parts, strict=True):
            self.fits[name] = fit.at(part)

    def _informations(self) -> dict[str, Tensor]:
        """Each model's complete-data information."""
        return {name: fit.information(self.imputations.observations(name)) for name, fit in self.fits.items()}

    def _scores(self, rows: Tensor) -> Tensor:
        """[rows, free coefficients], float32: the scores of these imputations."""
        imputations = self.imputations
        parts = (
            fit.scores(imputations.observations(name, rows)) * imputations.informative[name][rows, None]
            for name, fit in self.fits.items()
        )
        return torch.cat(list(parts), 1)

    def _missing_information(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """The variance of the score within the records (Louis 1982), and each score's deviation from its record's.

        `scores` are those of the imputations that are not their record's only one.
        """
        imputations, layout, multiple = self.imputations, self.imputations.layout, self.imputations.layout.multiple
        records, record = layout.source[multiple].unique_consecutive(return_inverse=True)
        share, chains = imputations.share[multiple, None].float(), layout.chains[multiple, None]
        deviations = scores - group_sums(share * scores, record, len(records))[record]
        # Chains are centred on their own mean, which hides a part of their spread.
        stretched = deviations * torch.where(chains > 0, chains / (chains - 1), 1).float()
        return (deviations.T @ (imputations.weight[multiple, None].float() * share * stretched)).double(), stretched

    def _multipliers(self) -> Tensor:
        """The bootstrap weights less 1. A replicate moves the coefficients, and so the imputations' shares."""
        imputations, layout, dataset = self.imputations, self.imputations.layout, self.dataset
        multipliers = dataset.multipliers[:, layout.source]

        def bootstrapped(rows: Tensor, scores: Tensor) -> Tensor:
            return multipliers[:, rows] * (imputations.weight[rows] * imputations.share[rows]).float() @ scores

        size = len(self._coefficients)
        gradients = RIDGE**0.5 * normal((len(multipliers), size), self.rng, multipliers)
        for chunk in chunks(len(layout.single), size, least=2**13):
            gradients += bootstrapped(layout.single[chunk], self._scores(layout.single[chunk]))
        sweeps, lost = ROUNDS if layout.chains.any() else 1, dataset.weight.new_zeros(size, size)
        for _ in range(sweeps):
            imputations.sweep(self.fits)
            scores = self._scores(layout.multiple)
            variance, deviations = self._missing_information(scores)
            gradients += bootstrapped(layout.multiple, scores) / sweeps
            lost += variance / sweeps
        fractions, axes = _missing_fractions(_joint(self._informations()), lost)
        inverse = axes / (1 - fractions.clamp(0, MAX_MISSING_FRACTION[1])) @ axes.T
        moves = (gradients.double() @ inverse).float()

        multipliers.index_add_(1, layout.multiple, moves @ deviations.T)
        # Where one chain stands for many rows, resampling those rows does not show its Monte Carlo error.
        unshown = (1 - layout.chains / dataset.count[layout.source]).clamp(min=0).sqrt().float() * (layout.chains > 0)
        if unshown.any():
            noise = unshown[:, None] * normal((len(unshown), len(multipliers)), self.rng, unshown)
            multipliers += (noise - layout.totals(imputations.share.float()[:, None] * noise)[layout.source]).T
        return multipliers


def _joint(informations: dict[str, Tensor]) -> Tensor:
    """The information in all the models' coefficients, with the ridge."""
    joint = torch.block_diag(*informations.values())
    joint.diagonal().mul_(1 + 1e-10).add_(RIDGE)
    return joint


def _missing_fractions(complete: Tensor, lost: Tensor) -> tuple[Tensor, Tensor]:
    """The fractions of missing information: the generalised eigenvalues of `lost` against the `complete` information.

    Also returns their eigenvectors as columns, scaled so that `axes @ axes.T` is the inverse of `complete`.
    """
    whiten = torch.linalg.cholesky(complete).inverse()
    fractions, axes = torch.linalg.eigh(whiten @ lost @ whiten.T)
    return fractions, whiten.T @ axes
