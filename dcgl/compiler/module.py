"""The Deep Causal Graph: one torch module for the whole model."""

from collections.abc import Iterable, Mapping
from functools import cached_property

import torch
from torch import Tensor, nn

from dcgl.compiler.factors import Factor
from dcgl.compiler.learning import Learner
from dcgl.compiler.parameters import Likelihood
from dcgl.compiler.records import Members, Records, records_of
from dcgl.compiler.training import Progress
from dcgl.compiler.written import written_of, written_unit
from dcgl.data.study import Study
from dcgl.diagnostics import error, listed
from dcgl.identify.districts import Districts
from dcgl.model.graph import Node
from dcgl.model.options import Options
from dcgl.model.terms import names_in
from dcgl.planner.plan import FactorKey
from dcgl.planner.planner import Planner
from dcgl.report.summary import NodeSummary
from dcgl.units import Unit


class DeepCausalGraph(nn.Module):
    """A store of factors: each learned node's own, and those that queries turn out to need.

    A later factor never changes an earlier one, so no answer depends on which other queries are asked.
    """

    def __init__(self, study: Study, districts: Districts, options: Options, progress: Progress) -> None:
        super().__init__()
        self.study, self.options, self.progress = study, options, progress
        self.factors = nn.ModuleList()
        self.params: nn.Parameter | None = None
        self._districts = districts
        self._own: dict[FactorKey, Factor] = {}
        self._extra: dict[tuple[FactorKey, ...], dict[FactorKey, Factor]] = {}
        self._held_out_params: dict[str, Tensor] = {}
        learned = [node for node in study.graph.nodes.values() if node.is_learned and not node.latent]
        if learned and study.table is None:
            message = f"{listed(node.name for node in learned)} must be learned, and the model has no data"
            raise error(
                "no-data",
                learned[0].span,
                message,
                'add: data "table.csv"; or pass --data; or write every parameter out',
            )
        if learned:
            with torch.no_grad():
                self._learn()

    @cached_property
    def records(self) -> Records:
        assert self.study.table is not None
        return records_of(self.study.table, self.options.folds, self.options.seed)

    @cached_property
    def planner(self) -> Planner:
        """A planner that knows which of the fitted units have finitely many levels."""
        finite = {key.target: len(factor.levels) for key, factor in self._own.items() if factor.levels is not None}
        return Planner(self.study, finite)

    def forward(self, values: Mapping[str, Tensor]) -> dict[str, Unit]:
        """Each node's unit, given its parents among the values. Inputs and deterministic nodes have none.

        Values are float64 vectors, with text as `dcgl.model.arithmetic.encode` gives it. A unit's parameters are
        [folds, 1, rows]: one member for each fold.
        """
        members = Members(self.options.folds)
        columns = {name: each.view(1, 1, -1) for name, each in values.items()}
        params = {name: self.param(name, members)[:, None, None] for name in self.study.graph.params}
        own = {key.target: key for key in self._own}
        units = {}
        for node in self.study.graph.nodes.values():
            if key := own.get(node.name):
                written = written_of(node, self.study.graph, columns, params)
                units[node.name] = self._own[key]([columns[name] for name in key.predictors], written, members)
            elif node.distribution and node.is_written:
                units[node.name] = written_unit(node.distribution, written_of(node, self.study.graph, columns, params))
        return units

    def param(self, name: str, members: Members) -> Tensor:
        assert self.params is not None
        return self.params[: members.size, list(self.study.graph.params).index(name)]

    def factors_for(self, keys: Iterable[FactorKey]) -> dict[FactorKey, Factor]:
        """The factors of one plan. Those that are no node's own are fitted together, on first use."""
        keys = sorted(keys)
        extra = tuple(key for key in keys if key not in self._own)
        if extra not in self._extra:
            automatic = self.options.updated({"conditioner": "auto"})
            learner = (
                Learner(self.study, self.records, dict.fromkeys(extra, automatic), self.progress) if extra else None
            )
            self._extra[extra] = {} if learner is None else learner.fit_means().finish()
            self.factors.extend(self._extra[extra].values())
        return {key: self._own[key] for key in keys if key in self._own} | self._extra[extra]

    def summary(self) -> list[NodeSummary]:
        fitted = {key.target: factor for key, factor in self._own.items()}
        summaries = []
        for name, node in self.study.graph.nodes.items():
            if factor := fitted.get(name):
                summaries.append(
                    NodeSummary(name, factor.candidate.name, factor.conditioner, factor.quality.heldout_loglik)
                )
            else:
                summaries.append(NodeSummary.declared(node, self._written_loglik(node)))
        return summaries

    def _learn(self) -> None:
        graph, records, districts = self.study.graph, self.records, self._districts
        # A written parameter that reads a latent has no value in the data; queries that touch such a node are refused.
        nodes = [node for node in graph.nodes.values() if self._is_recorded(node)]
        keys = {
            node.name: FactorKey(node.name, districts.predictors[node.name])
            for node in nodes
            if node.name in districts.predictors
        }
        options = {key: self.options.updated(graph.nodes[name].settings) for name, key in keys.items()}
        learner = Learner(self.study, records, options, self.progress)
        learner.written = {key: dict.fromkeys(graph.nodes[name].written, records.weight) for name, key in keys.items()}
        learner.fit_means()
        params: dict[str, Tensor] = {}
        if graph.params:
            if hidden := [
                node
                for node in graph.nodes.values()
                if node.name in graph.parametric and not node.formula and node not in nodes
            ]:
                raise error(
                    "not-supported",
                    hidden[0].span,
                    "a parameter in a mechanism that reads a latent is not supported yet",
                )
            users = [node for node in nodes if node.name in graph.parametric]
            means = {node.name: learner.mean(keys[node.name]) for node in users if node.name in keys}
            estimates = Likelihood(graph, records, users, means).estimate()
            self.params = nn.Parameter(estimates.members)
            self._held_out_params = dict(zip(graph.params, estimates.held_out.unbind(1), strict=True))
            params = dict(zip(graph.params, estimates.members[0], strict=True))
        learner.written = {
            key: written_of(graph.nodes[name], graph, records.values, params) for name, key in keys.items()
        }
        self._own = learner.finish()
        self.factors.extend(self._own.values())

    def _is_recorded(self, node: Node) -> bool:
        """Whether the node is random, and the data has it and all that its written parameters read."""
        table, graph = self.study.table, self.study.graph
        if table is None or node.formula or node.name not in table.values:
            return False
        reads = [
            name for name in (names_in(node.distribution) if node.distribution else ()) if name not in table.values
        ]
        return graph.sources(reads) <= table.values.keys()

    def _written_loglik(self, node: Node) -> float | None:
        if not (node.distribution and node.is_written and self._is_recorded(node)):
            return None
        records = self.records
        written = written_of(node, self.study.graph, records.values, self._held_out_params)
        present = torch.stack(
            [~records.values[name].isnan() for name in (node.name, *node.parents) if name in records.values]
        ).all(0)
        loglk = written_unit(node.distribution, written).loglk(records.values[node.name].nan_to_num())
        return float(records.weight[present] @ loglk[present] / records.weight[present].sum())
