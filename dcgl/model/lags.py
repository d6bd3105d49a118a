"""`lag(x, k)` as a term and as a node. Each lag that a mechanism reads is an input, whose column the table supplies.

So a model with lags is the graph of one period, and a cycle through a lag is no cycle.
"""

from collections.abc import Iterable
from dataclasses import replace

from dcgl.diagnostics import Log, Span, error
from dcgl.model import terms as t
from dcgl.model.graph import Graph, Node
from dcgl.model.printer import Verbatim, show, show_name

MAX_LAG = 1000


def lag_of(node: str, periods: int, span: Span) -> t.Lag:
    name = f"lag({show_name(node)})" if periods == 1 else f"lag({show_name(node)}, {periods})"
    return t.Lag(Verbatim(name), node, periods, span=span)


def lagged(term: t.Term, periods: int, span: Span) -> t.Term:
    """The term with each of its nodes read so many periods earlier."""
    match term:
        case t.Lag(_, node, earlier):
            return lag_of(node, earlier + periods, span)
        case t.Var(node):
            return lag_of(node, periods, span)
        case t.At() | t.Measure():
            raise error("lag", span, f"`{show(term)}` has no earlier value", "name the earlier time, as in x@(m - 1)")
        case t.In(_, body):
            return replace(term, body=lagged(body, periods, span))
    return t.mapped(term, lambda part: lagged(part, periods, span)) if t.children(term) else term


def lag_nodes(lags: Iterable[t.Lag], nodes: dict[str, Node], log: Log) -> dict[str, Node]:
    """An input for each of these lags that is a parent of some node."""
    parents = {parent for node in nodes.values() for parent in node.parents}
    inputs = {}
    for lag in (lag for lag in lags if lag.name in parents):
        if lag.name in nodes:
            log.error("duplicate", lag.span, f"a node is already called `{lag.name}`", "give that node another name")
        elif lag.node in nodes and nodes[lag.node].latent:
            hint = "a latent, or a `confounder`, already acts at all times"
            log.error("lag", lag.span, f"{lag.node} is a latent, so no row shows its earlier values", hint)
        inputs[lag.name] = Node(lag.name, lag.span, lag=lag)
    return inputs


def check_over_time(graph: Graph, log: Log) -> None:
    """What a model with lags or events needs, and what it cannot have."""
    node = next((node for node in graph.nodes.values() if node.lag or node.is_event), None)
    if node is None:
        return
    data = graph.data
    what = node.name if node.lag else f"the event {node.name}"
    if data is None or data.time is None:
        hint = 'name the columns of the unit and the time: data "table.csv" panel id time month'
        log.error("no-time", node.span, f"{what} needs to know which rows follow one another", hint)
    elif data.panel is None and graph.events:
        message = f"the event {graph.events[0]} ends a unit's rows, and one series cannot show how often it happens"
        log.error("no-panel", graph.nodes[graph.events[0]].span, message, "name the units: panel COLUMN")
    elif data.regime:
        hint = "make the assigned treatment a node, with the causes of its assignment as parents"
        log.error("lag", data.regime.span, "a model with lags or events cannot have a `regime`", hint)
    for name in graph.policies:
        hint = "write the rule out, as in do(drug = marker > 2), and compare a few"
        log.error("policy", graph.nodes[name].span, "a policy is one decision, and is not learned over time", hint)
    for censored in (other for other in graph.nodes.values() if other.censored):
        message = f"{censored.name} is censored, which a model with lags or events says by rows that stop"
        log.error("censored", censored.span, message, "make it an Event, with a row for each period up to it")
    if graph.undirected:
        first, second = graph.undirected[0]
        message = f"a model with lags or events needs a direction for the edge between {first} and {second}"
        log.error("edge", graph.nodes[first].span, message)
