"""What a report says of each node's fit."""

from collections.abc import Iterable

from dcgl.estimation.store import FactorStore
from dcgl.families import EVENT
from dcgl.model.censoring import indicator_of
from dcgl.model.graph import Node
from dcgl.nn.written import written_of, written_unit
from dcgl.planner.plan import FactorKey
from dcgl.report.summary import NodeSummary
from dcgl.units.hazard import as_recorded


def node_summaries(store: FactorStore, keys: Iterable[FactorKey]) -> list[NodeSummary]:
    """Each node's family, conditioner and held-out log-likelihood. Those without a key here are as declared."""
    fitted = {key.target: (store.resolved(key), factor) for key, factor in store.factors_for(keys).items()}
    summaries = []
    for name, node in store.declared.graph.nodes.items():
        if name in fitted:
            key, factor = fitted[name]
            family, loglik = (None, None) if key.mean_only else (factor.family.name, factor.quality.heldout_loglik)
            summaries.append(
                NodeSummary(name, EVENT if node.is_event else family, factor.conditioner, loglik, factor.link)
            )
        else:
            summaries.append(NodeSummary.declared(node, _written_loglik(store, node)))
    return summaries


def _written_loglik(store: FactorStore, node: Node) -> float | None:
    """The held-out log-likelihood of a node that is written out, if the data has it and all that it reads."""
    table, graph, distribution = store.study.table, store.study.graph, node.distribution
    if table is None or distribution is None or not node.is_written or graph.nodes.get(node.name) != node:
        return None
    lacking = [name for name in (node.name, *node.parents) if name not in table.values]
    if not graph.sources(lacking) <= table.values.keys():
        return None

    def score() -> float:
        dataset = store.dataset
        params = {name: by_fold[dataset.fold] for name, by_fold in store.held_out_params.items()}
        written = written_of(node, graph, dataset.values, params)
        rows = dataset.showing([node.name]) & dataset.measured([node.name, *dataset.values.keys() & node.parents])
        unit = as_recorded(written_unit(distribution, written), dataset.values.get(indicator_of(node.name)))
        loglk = unit.loglk(dataset.values[node.name].nan_to_num())
        return float(dataset.weight[rows] @ loglk[rows] / dataset.weight[rows].sum())

    return store.once(("heldout_loglik", node.name), score)
