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
from dcgl.estimation.missing.graph import ImputationGraph, with_indicators
from dcgl.estimation.missing.identities import solved
from dcgl.estimation.missing.imputations import Imputations
from dcgl.estimation.missing.level_features import leave_one_out_means
from dcgl.estimation.missing.weighting import reweighted
from dcgl.model.options import Options
from dcgl.nn.encoding import Encoding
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
MAX_SELECTION_ROWS = 6000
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
    """One run. It holds the `imputations`, and in `fits` each node's imputation model."""

    def __init__(self, graph: ImputationGraph, study: Study, dataset: Dataset) -> None:
        self.graph, self.nodes, self.dataset = graph, study.graph.nodes, dataset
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
        distributions = {}
        for name in graph.predictors:
            values = dataset.values[name][dataset.showing([], [name])]
            distributions[name] = self._likeliest(
                name, distributions_for(self.nodes[name], study.domains[name], values)
            )
        self.imputations = Imputations(graph, dataset, distributions, self.encodings, self.rng)
        source = self.imputations.layout.source
        self.imputations.features |= {name: features[source] for name, features in self.level_features.items()}
        self.fits: dict[str, ImputationModel] = {}

    def run(self, progress: Progress) -> Dataset:
        """Terms are chosen on completed rows, since rows that were kept by their outcome show bends that are not there.
        Means come first, or a mixture would take the rows that a poor mean has completed for outliers."""
        imputations, steps = self.imputations, count()
        self.fits = {name: self._initial_fit(name) for name in self.graph.predictors}
        imputations.start(self.fits)
        converged = self._converge(MAX_ACCELERATIONS[0])
        for shapes in (False, True):
            for _ in range(MAX_SELECTIONS):
                progress("filling missing cells", next(steps) / (2 * MAX_SELECTIONS))
                grown = {name: self._with_more_terms(name, fit, shapes) for name, fit in self.fits.items()}
                if all(grown[name] is fit for name, fit in self.fits.items()):
                    break
                self.fits = grown
                converged = self._converge(MAX_ACCELERATIONS[0])
        if not converged:
            self._converge(MAX_ACCELERATIONS[1])
        multipliers = self._multipliers()
        values = {name: imputations.values[name] for name in (*self.graph.filled, *self.graph.formulas)}
        return self.dataset.copied(imputations.layout.source, imputations.share, values, multipliers)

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
        dataset, hinges = self.dataset, [hinge for hinge in self._linear_terms(name) if hinge[0] in self.encodings]
        rows = dataset.showing([], [name])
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
        return (
            ImputationModel.linear(distribution, [], weight.device)
            .maximised(sample, 25)
            .with_more_terms(sample, hinges, None, range(distribution.main))
        )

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
        curved = {hinge for hinge in hinges if _is_curved(self.encodings.get(hinge[0]))}
        outputs = range(fit.distribution.main, fit.distribution.varying) if shapes else range(fit.distribution.main)
        fit = fit.with_more_terms(sample, hinges, curved, outputs)
        return fit.with_more_components(sample) if shapes else fit

    def _converge(self, most: int) -> bool:
        """Runs EM until the coefficients move no more than Monte Carlo noise moves them. Returns whether they did.

        Where much is lost, each round goes only a small part of the way, so an accelerated step takes the rest of it.
        """
        imputations, chains = self.imputations, self.imputations.layout.chains
        noise = float((imputations.weight * imputations.share / chains)[chains > 0].sum() / self.dataset.weight.sum())
        for _ in range(most):
            path = [self._coefficients]
            for turn in range(ROUNDS):
                (imputations.sweep if turn else imputations.burn_in)(self.fits)
                self.fits = {name: fit.maximised(imputations.observations(name), 1) for name, fit in self.fits.items()}
                path.append(self._coefficients)
            complete, move = self._information(), path[-1] - path[0]
            if move @ complete @ move < 1e-4 + 2 * noise * (len(move) + 4):
                self._set_coefficients(torch.stack(path[1:]).mean(0) if noise else path[-1])
                return True
            fractions, axes = _missing_fractions(complete, self._scores()[2])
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

    def _information(self) -> Tensor:
        """The complete-data information."""
        return torch.block_diag(
            *(fit.information(self.imputations.observations(name)) for name, fit in self.fits.items())
        )

    def _scores(self) -> tuple[Tensor, Tensor, Tensor]:
        """Each record's score; the deviations from it of its imputations' scores, if it has several; and the missing
        information, which is the variance of the score within the records (Louis 1982)."""
        imputations, layout, multiple = self.imputations, self.imputations.layout, self.imputations.layout.multiple
        parts = (
            fit.scores(imputations.observations(name)) * imputations.informative[name][:, None]
            for name, fit in self.fits.items()
        )
        scores = torch.cat([part.float() for part in parts], 1)
        means = layout.totals(imputations.share.float()[:, None] * scores)
        deviations = scores[multiple] - means[layout.source[multiple]]
        # Chains are centred on their own mean, which hides a part of their spread.
        stretched = (
            deviations * torch.where(layout.chains > 0, layout.chains / (layout.chains - 1), 1)[multiple, None].float()
        )
        lost = deviations.T @ ((imputations.weight * imputations.share).float()[multiple, None] * stretched)
        return self.dataset.weight.float()[:, None] * means, stretched, lost.double()

    def _multipliers(self) -> Tensor:
        """The bootstrap weights less 1. A replicate moves the coefficients, and so the imputations' shares."""
        imputations, layout, dataset = self.imputations, self.imputations.layout, self.dataset
        sweeps = ROUNDS if layout.chains.any() else 1
        mean_scores = lost = dataset.multipliers.new_zeros(())
        for _ in range(sweeps):
            imputations.sweep(self.fits)
            scores, deviations, variance = self._scores()
            mean_scores = mean_scores + scores / sweeps
            lost = lost + variance / sweeps
        fractions, axes = _missing_fractions(self._information(), lost)
        inverse = axes / (1 - fractions.clamp(0, MAX_MISSING_FRACTION[1])) @ axes.T
        prior = RIDGE**0.5 * normal((len(dataset.multipliers), len(inverse)), self.rng, mean_scores)
        moves = ((dataset.multipliers @ mean_scores + prior).double() @ inverse).float()

        multipliers = dataset.multipliers[:, layout.source]
        multipliers.index_add_(1, layout.multiple, moves @ deviations.T)
        # Where one chain stands for many rows, resampling those rows does not show its Monte Carlo error.
        unshown = (1 - layout.chains / dataset.count[layout.source]).clamp(min=0).sqrt().float() * (layout.chains > 0)
        if unshown.any():
            noise = unshown[:, None] * normal((len(unshown), len(multipliers)), self.rng, unshown)
            multipliers += (noise - layout.totals(imputations.share.float()[:, None] * noise)[layout.source]).T
        return multipliers


def _missing_fractions(complete: Tensor, lost: Tensor) -> tuple[Tensor, Tensor]:
    """The fractions of missing information: the generalised eigenvalues of `lost` against the `complete` information.

    Also returns their eigenvectors as columns, scaled so that `axes @ axes.T` is the inverse of `complete`.
    """
    whiten = torch.linalg.cholesky(complete).inverse()
    fractions, axes = torch.linalg.eigh(whiten @ lost @ whiten.T)
    return fractions, whiten.T @ axes


def _is_curved(encoding: Encoding | None) -> bool:
    return encoding is not None and not encoding.nominal and len(encoding.levels) != 2
