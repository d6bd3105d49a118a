"""What the nodes' imputation models are made of: each node's distribution, and the terms that it may come to read."""

from dataclasses import replace
from math import log

import torch
from torch import Tensor

from dcgl.data.study import Study
from dcgl.estimation.dataset import Dataset
from dcgl.estimation.missing.conditional import Hinge, ImputationModel, Observations, features_of
from dcgl.estimation.missing.distributions import Distribution, NormalMixture, distributions_for
from dcgl.estimation.missing.forward_selection import hinges_at_quantiles, with_more_terms
from dcgl.estimation.missing.graph import ImputationGraph
from dcgl.estimation.missing.imputations import Imputations
from dcgl.estimation.weighted import group_sums
from dcgl.model.domains import Domain
from dcgl.nn.encoding import Encoding

ROWS_PER_TERM = 10
"""The usual rule of thumb for the size of a regression."""
FEW_TERMS = 12
"""An input with more predictors than this reads only those that it needs, as does a node with too few rows for all."""
MAX_TRANSFORM_RECORDS = 2**13
"""A node's distribution is chosen on a sample of at most this size, to save time."""
PRIOR_ROWS = 1.0
"""By how many rows at the overall mean a level's mean is shrunk."""


class Specification:
    """Chooses each node's distribution once, and its terms whenever it is asked."""

    def __init__(self, graph: ImputationGraph, study: Study, dataset: Dataset, rng: torch.Generator) -> None:
        self.graph = graph
        self.nodes = study.graph.nodes
        self.dataset = dataset
        self.rng = rng
        read = set().union(*graph.predictors.values())
        modelled = {*graph.predictors, *graph.formulas}
        for name in modelled:
            hint = "give its empty cells a level of their own, or drop the incomplete rows with `where`"
            study.require_few_levels(name, "a node that is imputed, or follows one that is,", hint)
        domains = {name: _domain(name, graph, study, dataset) for name in sorted(read | modelled)}
        encodings = {
            name: dataset.encoding(name, domain)
            if domain is study.domains[name]
            else Encoding.of(domain, dataset.values[name], dataset.weight)
            for name, domain in domains.items()
            if not dataset.values[name].isnan().all()
        }
        indexed = [name for name, encoding in encodings.items() if encoding.is_indexed and name not in modelled]
        dense = {name: encoding for name, encoding in encodings.items() if not encoding.is_indexed}
        self.level_features = {name: _leave_one_out_means(name, dense, dataset) for name in indexed}
        """The features of the names of many levels, as [records, columns]."""
        for name in self.level_features.keys() & graph.labels:
            # A few rows to a level show little of a trend or a calendar, so a label keeps those too.
            plain = dataset.encoding(name, study.domains[name])(dataset.values[name])
            self.level_features[name] = torch.cat([self.level_features[name], plain], 1)
        self.encodings = {name: encodings[name].one_hot for name in read & encodings.keys() - {*indexed}}
        """The encodings of all the predictors but those names."""
        self.distributions: dict[str, Distribution] = {}
        for name in graph.predictors:
            values = dataset.values[name][dataset.showing([], [name])]
            candidates = distributions_for(
                self.nodes[name], domains[name] if name in graph.filled else study.domains[name], values
            )
            self.distributions[name] = self._likeliest(name, candidates, dataset)

    def imputations(self, records: Tensor | None) -> Imputations:
        """New imputations of these records, or of all."""
        whole = self.dataset
        dataset = whole if records is None else whole.subset(records, whole.multipliers[:, records])
        sampled = len(dataset) / len(whole)
        imputations = Imputations(self.graph, dataset, self.distributions, self.encodings, self.rng, sampled)
        source = imputations.layout.source if records is None else records[imputations.layout.source]
        imputations.features |= {name: columns.T.float()[:, source] for name, columns in self.level_features.items()}
        return imputations

    def hinges(self, dataset: Dataset) -> dict[str, list[Hinge]]:
        """The hinge functions of each numeric predictor, with knots among the cells that are present."""
        return {
            name: hinges_at_quantiles(name, features_of(encoding, dataset.values[name][dataset.showing([], [name])]))
            for name, encoding in self.encodings.items()
            if not encoding.nominal and len(encoding.levels) != 2
        }

    def initial_fit(self, name: str, imputations: Imputations) -> ImputationModel:
        """A first linear fit, from the complete cases if there are enough."""
        linear = self._linear_terms(name)
        weight = imputations.observations(name).weight * ~imputations.missing[name]
        read = [imputations.missing[node] for node in self.graph.predictors[name] if node in imputations.missing]
        complete = weight * ~torch.stack([imputations.missing[name], *read]).any(0)
        enough = complete.sum() >= (weight.sum() / 2).clamp(max=ROWS_PER_TERM * (1 + len(linear)))
        weight = complete if enough else weight
        sample = replace(imputations.observations(name), weight=weight)[weight.nonzero()[:, 0]]
        distribution = self.distributions[name]
        room = float(sample.weight.sum()) / ROWS_PER_TERM
        if len(linear) * distribution.main <= (min(room, FEW_TERMS) if self.nodes[name].is_input else room):
            return ImputationModel.linear(distribution, linear, weight.device).maximised(sample, 25)
        constant = ImputationModel.linear(distribution, [], weight.device).maximised(sample, 25)
        return with_more_terms(constant, sample, linear, None, range(distribution.main))

    def grown(
        self, name: str, fit: ImputationModel, imputations: Imputations, hinges: dict[str, list[Hinge]], shape: bool
    ) -> ImputationModel:
        """The fit with more terms for its mean, or for its `shape`; the same object if the rows call for none."""
        sample = imputations.observations(name)
        nonlinear = [hinge for node in self.graph.predictors[name] for hinge in hinges.get(node, ())]
        outputs = range(fit.distribution.main, fit.distribution.varying) if shape else range(fit.distribution.main)
        fit = with_more_terms(fit, sample, self._linear_terms(name), nonlinear, outputs)
        return fit.with_more_components(sample) if shape else fit

    def _linear_terms(self, name: str) -> list[Hinge]:
        """The linear terms of a node's model: its predictors' features, and indicators of the experiments."""
        widths = {node: encoding.width for node, encoding in self.encodings.items()}
        widths |= {node: features.shape[1] for node, features in self.level_features.items()}
        predictors = self.graph.predictors[name]
        columns = [Hinge(node, column) for node in predictors for column in range(widths.get(node, 0))]
        return columns + [Hinge(f"{node} set", 0) for node in self.graph.beside[name]]

    def _likeliest(self, name: str, distributions: list[Distribution], dataset: Dataset) -> Distribution:
        """The distribution whose linear model has the best BIC. Among transforms, that is Box-Cox's choice."""
        if len(distributions) == 1:
            return distributions[0]
        linear = [term for term in self._linear_terms(name) if term.node in self.encodings]
        rows = dataset.sample(dataset.showing([], [name]), MAX_TRANSFORM_RECORDS).sort().values
        read = self.encodings.keys() & self.graph.predictors[name]
        features = {node: features_of(self.encodings[node], dataset.values[node][rows]) for node in read}

        def criterion(distribution: Distribution) -> float:
            assert isinstance(distribution, NormalMixture)
            state = distribution.state(dataset.values[name][rows], self.rng)
            sample = Observations(features, state, dataset.weight[rows])
            smooth = distribution.has_density(state)
            log_jacobian = distribution.transform.log_jacobian(state[smooth].double())
            start = ImputationModel.linear(distribution, linear[: len(rows) // ROWS_PER_TERM], dataset.device)
            loglik = start.maximised(sample, 25).loglik(sample) - float(sample.weight[smooth] @ log_jacobian)
            return loglik - start.size * log(len(rows)) / 2

        return max(distributions, key=criterion)


def _domain(name: str, graph: ImputationGraph, study: Study, dataset: Dataset) -> Domain:
    """A node's domain; but for a label, that of a name. One that needs a model of its own must have few levels."""
    domain = study.domains[name]
    if name not in graph.labels or (name in graph.predictors and not domain.levels):
        return domain
    values = dataset.values[name]
    return replace(domain, levels=tuple(values[~values.isnan()].unique().tolist()), nominal=True)


def _leave_one_out_means(name: str, encodings: dict[str, Encoding], dataset: Dataset) -> Tensor:
    """[records, columns]: the mean of each encoded column over the other rows that have the record's level of `name`.

    They stand for a name of too many levels for a column each: a random effect's best linear prediction is linear in
    them. With the row's own cells in them they would predict the cells that are present better than the missing ones.
    """
    levels, level = dataset.values[name].unique(return_inverse=True)
    means = []
    for other, encoding in encodings.items():
        values = dataset.values[other]
        weight = (dataset.weight * ~values.isnan())[:, None]
        parts = torch.cat([weight, weight * encoding(values).nan_to_num()], 1)
        others = group_sums(parts, level, len(levels))[level] - parts / dataset.count[:, None]
        means.append(others[:, 1:] / (others[:, :1] + PRIOR_ROWS))
    return torch.cat(means, 1)
