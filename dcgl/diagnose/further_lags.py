"""The lags that a model leaves out, so that the tests of its independences can ask whether it should."""

from dataclasses import replace

from dcgl.data.history import Histories
from dcgl.data.roles import time_nodes
from dcgl.data.study import Study
from dcgl.model.graph import Node, causal_order
from dcgl.model.lags import lag_of


def with_further_lags(study: Study) -> Study:
    """The study with one more lag of each random node that changes, as an input that nothing reads."""
    graph, table = study.graph, study.table
    assert graph.timeline is not None and table is not None
    histories = Histories(table)
    nodes = dict(graph.nodes)
    values = dict(table.values)
    domains = dict(study.domains)
    unchanging = graph.timeline.constant | time_nodes(graph)
    for name, node in graph.nodes.items():
        periods = 1 + max((lag.periods for lag in graph.lags.values() if lag.node == name), default=0)
        is_tested = name in table.values and not (name in unchanging or node.lag or node.formula or node.is_event)
        if is_tested and periods < len(graph.timeline.times):
            lag = lag_of(name, periods, node.span)
            nodes[lag.name] = Node(lag.name, node.span, lag=lag)
            values[lag.name], domains[lag.name] = histories.earlier(table.values[name], periods), domains[name]
    return Study(replace(graph, nodes=causal_order(nodes)), domains, replace(table, values=values, domains=domains))
