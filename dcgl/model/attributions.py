"""Syntax to terms, for the calls that share something out among the nodes upstream of it."""

from collections.abc import Iterable

from dcgl.diagnostics import DcglError, error
from dcgl.model import terms as t
from dcgl.model.expressions import Expressions
from dcgl.model.graph import Graph
from dcgl.model.scope import Scope
from dcgl.syntax.tree import Syntax

_PARAMETERS = {
    "anomaly_due_to": ["node", "target", "row"],
    "change_due_to": ["node", "target", "before", "after"],
    "variance_due_to": ["node", "target"],
}
_EXAMPLES = {
    "anomaly_due_to": 'anomaly_due_to(n, y, r) for r in rows("odd.csv") for n in ancestors(y)',
    "change_due_to": "change_due_to(n, y, week = 1, week = 2) for n in ancestors(y)",
    "variance_due_to": "variance_due_to(n, y) for n in ancestors(y)",
}


def contributors(graph: Graph, names: Iterable[str]) -> tuple[str, ...]:
    """The nodes that have noise of their own, among these and their ancestors."""
    return graph.ordered(name for name in graph.ancestors(names) if not graph.nodes[name].formula)


def attribution(call: Syntax, scope: Scope, reader: Expressions) -> t.Attribution:
    (name, *given), span = call.children, scope.at(call)
    parameters = _PARAMETERS[name.text]
    hint = f"write, for example, {_EXAMPLES[name.text]}"
    passed = scope.match(name.text, parameters, given, span)
    if absent := [parameter for parameter in parameters if parameter not in passed]:
        raise error("arguments", span, f"{name.text} needs a value for {absent[0]}", hint)
    node, target, *events = (reader.scalar(passed[parameter], scope, "measure") for parameter in parameters)
    parts = [part for root in (node, target, *events) for part in t.walk(root)]
    if any(isinstance(part, t.Invalid) for part in parts):
        raise DcglError
    if isinstance(node, t.Var):
        node = t.Const(node.name, span=node.span)
    elif not isinstance(node, t.Swept) or node.is_row:
        raise error("not-a-node", node.span, f"a node is needed here, and `{node.span.text}` is not one", hint)
    if inner := next((part for part in parts if isinstance(part, t.In | t.Measure | t.Reduce | t.Field)), None):
        raise error("misplaced", inner.span, f"{name.text} takes expressions over the nodes of the actual world", hint)
    if since := next((part for part in parts if isinstance(part, t.Op) and part.name == "since"), None):
        raise error("misplaced", since.span, f"{name.text} takes expressions over one row's nodes", hint)
    if name.text == "anomaly_due_to" and not (isinstance(events[0], t.Swept) and events[0].is_row):
        raise error("type", events[0].span, f"`{events[0].span.text}` is not a row", hint)
    for term in [target] if name.text == "anomaly_due_to" else [target, *events]:
        if not t.names_in(term):
            raise error("type", term.span, f"`{term.span.text}` reads no node", hint)
    return t.Attribution(name.text.removesuffix("_due_to"), node, target, tuple(events), span=span)
