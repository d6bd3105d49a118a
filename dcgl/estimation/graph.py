"""Builds the Deep Causal Graph of a fit: a copy of its factors that can be trained on, moved and saved by itself."""

from collections import defaultdict
from collections.abc import Iterable
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import torch

from dcgl.data.nodes import read_table
from dcgl.data.reading import read_sheet
from dcgl.data.study import Study
from dcgl.data.table import wanted_columns
from dcgl.diagnostics import DcglError, Log, Span, listed
from dcgl.estimation.store import FactorStore
from dcgl.identify.explicit import predictors_of
from dcgl.identify.projection import admg_of
from dcgl.model.censoring import indicator_of
from dcgl.model.domains import Domain
from dcgl.model.graph import Data, Graph
from dcgl.nn.bases.network import Network, tied
from dcgl.nn.factor import Factor
from dcgl.nn.graph import DeepCausalGraph
from dcgl.nn.predictor import BasisTerm, Predictor
from dcgl.nn.rows import ObservedRows
from dcgl.nn.structure import Structure
from dcgl.planner.inputs import input_sources
from dcgl.planner.plan import FactorKey


@torch.inference_mode(False)
@torch.no_grad()
def deep_causal_graph(store: FactorStore) -> DeepCausalGraph:
    """The store's model as a module in double precision. This fits the inputs' joint density, if nothing else has."""
    study, graph = store.study, store.study.graph
    undetermined = _undetermined(store)
    factors = store.own_factors()
    chain = _input_chain(study, [name for name in graph.inputs if name not in undetermined])
    for key in chain:
        try:
            factors[key] = store.get(key)
        except DcglError as failure:
            undetermined[key.target] = failure.diagnostics[0].message

    keys = {key.target: key for key in factors}
    predictors = {key.target: key.predictors for key in chain}
    for name, node in graph.nodes.items():
        if not node.formula and name not in predictors:
            learned = keys[name].predictors if name in keys else ()
            predictors[name] = graph.ordered([*predictors_of(node, graph), *learned])
    admg = admg_of(study)
    districts = {name: district for district in admg.districts(admg.parents) if len(district) > 1 for name in district}

    pooled = deepcopy({key.target: (key.predictors, factors[key].pooled(store.options.folds)) for key in factors})
    _tie_trunks(factor for _, factor in pooled.values())
    params = {name: store.params[name][0].detach().clone() for name in graph.params}
    # A policy is no mechanism of the data, and has no gradient.
    left_out = graph.descendants(graph.policies)
    graph = replace(graph, nodes={name: node for name, node in graph.nodes.items() if name not in left_out})
    predictors = {name: given for name, given in predictors.items() if name not in left_out}
    domains = {name: domain for name, domain in study.domains.items() if name not in left_out}
    structure = Structure(graph, predictors, districts, undetermined)
    reader = RowReader(graph, domains)
    return DeepCausalGraph(structure, domains, pooled, params, reader, store.device).double()


@dataclass(frozen=True)
class RowReader:
    """Reads a frame or a file as the model's own table was read. Every row is kept, with a weight of 1."""

    graph: Graph
    domains: dict[str, Domain]

    def __call__(self, source: Any) -> ObservedRows:
        log = Log()
        clause = self.graph.data or Data(Span(self.graph.source))
        data = replace(clause, where=None, weight=None, survey=None, cluster=None, panel=None, time=None, sheet=None)
        sheet = read_sheet(source, wanted_columns(self.graph, data), data, log)
        if data.regime and data.regime.name not in sheet.columns:
            data = replace(data, regime=None)
        known = {name: domain for name, domain in self.domains.items() if domain.kind != "unknown"}
        table = read_table(sheet, self.graph, data, set(), log, known)
        log.stop_if_failed()
        if not table.values:
            raise ValueError(f"the rows have no column for any node; their columns are {listed(sheet.header)}")
        values = {name: torch.from_numpy(column.copy()) for name, column in table.values.items()}
        censored = {name: values.pop(indicator_of(name)) == 1 for name in [*values] if indicator_of(name) in values}
        return ObservedRows(values, {name: torch.from_numpy(rows) for name, rows in table.set_in.items()}, censored)


def _undetermined(store: FactorStore) -> dict[str, str]:
    """The random nodes whose distribution the data does not show, each with the reason."""
    study = store.study
    fitted = store.own_keys
    selected = study.graph.ancestors(study.selected & study.graph.nodes.keys())
    reasons = {}
    for name, node in study.graph.nodes.items():
        if node.written and name in selected:
            reasons[name] = "`where` selects rows that do not follow the mechanism written for it"
        elif all(name in regime for regime in study.regimes) and not node.is_written:
            reasons[name] = "every row of the data sets it; give it a value with `do`"
        elif not (node.is_written or node.is_input or name in fitted):
            reasons[name] = "every row of the data sets it or a node that is confounded with it"
    return reasons


def _input_chain(study: Study, inputs: list[str]) -> list[FactorKey]:
    """The inputs' joint density by the chain rule, as `Fit.sample` has it. Those that experiments set come last."""
    settable = frozenset().union(*study.regimes).intersection(inputs)
    layout = input_sources(
        study, [], [], sorted(settable), sorted(set(inputs) - settable), synthetic=True, by_row=False
    )
    return [FactorKey(name, earlier) for name, earlier in layout.fitted.items()]


def _tie_trunks(factors: Iterable[Factor]) -> None:
    """Makes the networks that were trained as one trunk share its weights. Equal deeper layers show which those are."""
    trunks: dict[object, list[BasisTerm]] = defaultdict(list)
    for predictor in (module for factor in factors for module in factor.modules()):
        if isinstance(predictor, Predictor) and predictor.conditioner == "shared":
            for term in predictor.basis_terms:
                if isinstance(term.basis, Network):
                    first, _, *deeper = term.basis.weights()
                    trunks[first.shape[2], *(layer.detach().cpu().numpy().tobytes() for layer in deeper)].append(term)
    for terms in trunks.values():
        for term, network in zip(terms, tied([term.basis for term in terms]), strict=True):  # type: ignore[misc]
            term.basis = network
