"""`x@m` in a model without lags or events. Rows stand alone, so a time is evidence: `E(y@3)` is `E(y | time = 3)`."""

from collections.abc import Container, Iterable
from dataclasses import replace

from dcgl.diagnostics import Span, error
from dcgl.model import terms as t
from dcgl.model.graph import Graph, Node, Query, causal_order
from dcgl.model.printer import show, show_name


def with_time_node(graph: Graph, queries: Iterable[Query], declared: Container[str]) -> Graph:
    """The graph with an input for its time column, if a query needs that and no statement declares it."""
    column = graph.data.time if graph.data else None
    if column is None or graph.is_dynamic or graph.time_node or column.name in declared:
        return graph
    if not any(t.times_in(query.term) for query in queries):
        return graph
    return replace(graph, nodes=causal_order(graph.nodes | {column.name: Node(column.name, column.span)}))


def with_times_as_evidence(term: t.Term, graph: Graph) -> t.Term:
    """The term with no `@`. A mean of a sum is split if its parts are at different times."""
    if not t.times_in(term):
        return term
    term = t.mapped(term, lambda part: with_times_as_evidence(part, graph))
    if not (isinstance(term, t.Measure) and (times := t.times_in(term))):
        return term
    if len(times) == 1:
        when = t.Op("eq", (_time_node(graph, term.span), times[0]), span=times[0].span)
        untimed = t.mapped(term, _without_times)
        return replace(untimed, evidence=(*untimed.evidence, when))
    match term:
        case t.Measure("E", (t.Op("add" | "sub" as name, sides),)):
            means = (replace(term, args=(side,)) for side in sides)
            return t.Op(name, tuple(with_times_as_evidence(mean, graph) for mean in means), span=term.span)
    message = f"this measure reads times {show(times[0])} and {show(times[1])}, and the model does not relate them"
    raise error("no-lags", term.span, message, "say how a period depends on earlier ones, as in: node y <- lag(y), x")


def _time_node(graph: Graph, span: Span) -> t.Var:
    if graph.data is None or graph.data.time is None:
        raise error("no-time", span, "`@` names a time, and the model has none", 'write: data "table.csv" time COLUMN')
    if graph.time_node is None:
        column = show_name(graph.data.time.name)
        raise error("no-time", span, f"without lags, `@` needs {column} as a node", f"declare it: node {column}")
    return t.Var(graph.time_node, span=span)


def _without_times(term: t.Term) -> t.Term:
    match term:
        case t.At(body):
            return _without_times(body)
        case t.Assignment(node, value):
            return t.Assignment(node, _without_times(value), span=term.span)
    return t.mapped(term, _without_times)
