"""A node's score as the cross-validated log-likelihood of the unit that dcgl would fit to it."""

from dataclasses import replace

import numpy as np
import torch

from dcgl.data.study import Study
from dcgl.diagnostics import Source, Span
from dcgl.discovery.data import SearchData
from dcgl.discovery.graphs import Adjacency, Parents
from dcgl.discovery.scores import Score
from dcgl.estimation.dataset import dataset_of
from dcgl.estimation.factors import FactorFitter
from dcgl.identify.formulas import Regime
from dcgl.model.domains import CONTINUOUS, of_levels
from dcgl.model.graph import Graph, Node
from dcgl.model.options import Options
from dcgl.planner.plan import FactorKey


class HeldOutScore(Score):
    """Rows in which a node is set are left out of its own fit."""

    def __init__(self, sample: SearchData, candidates: Adjacency) -> None:
        super().__init__(sample, candidates)
        self.options = Options(seed=sample.seed)
        columns = dict(zip(sample.names, sample.columns, strict=True))
        span = Span(Source(sample.table.name, ""))
        domains = {
            name: of_levels(tuple(np.unique(column.values).tolist()), nominal=True) if column.discrete else CONTINUOUS
            for name, column in columns.items()
        }
        values = {name: column.jittered for name, column in columns.items()}
        table = replace(sample.table, values=values, domains=domains)
        # Any node may get parents, so none is an input.
        nodes = {name: Node(name, span, tuple(other for other in columns if other != name)) for name in columns}
        self.study = Study(Graph(span.source, nodes, (), {}, None, self.options), domains, table)
        self.dataset = dataset_of(table, self.options.folds, sample.seed)

    @torch.no_grad()
    def _local(self, node: int, parents: Parents) -> float:
        sample, names = self.sample, self.sample.names
        observed = ~sample.regimes[0][sample.regimes[1], node]
        if observed.sum() < 2 * self.options.folds:
            return -float(len(parents))
        key = FactorKey(names[node], tuple(names[parent] for parent in sorted(parents)), Regime())
        learner = FactorFitter(self.study, self.dataset, {key: self.options}, lambda what, share: None)
        loglik = learner.fit_means().finish()[key].quality.heldout_loglik
        return float(sample.weight @ observed * loglik - sample.edge_costs[node, sorted(parents)].sum())
