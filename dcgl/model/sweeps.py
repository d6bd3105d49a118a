"""Syntax to terms, for the values that a sweep runs over."""

from dcgl.arrays import np
from dcgl.diagnostics import error
from dcgl.model import terms as t
from dcgl.model.expressions import Expressions
from dcgl.model.limits import MAX_TERMS
from dcgl.model.scope import Scope, path_beside
from dcgl.syntax.tree import Syntax

GRID_TAIL = 0.01
"""The share of the data that lies beyond each end of a `grid`."""


def sweep_values(syntax: Syntax, scope: Scope, reader: Expressions) -> t.Values:
    span = scope.at(syntax)
    name, *args = syntax.children if syntax.kind == "call" else (syntax,)
    match name.text if syntax.kind == "call" else None, args:
        case "levels", [node]:
            return t.LevelsOf(scope.node(node), span=span)
        case "grid", [node, size]:
            return t.GridOf(scope.node(node), reader.whole(size, scope, 2, MAX_TERMS // 2), span=span)
        case "linspace", [first, last, size]:
            ends = reader.number(first, scope), reader.number(last, scope)
            reader.tally.count(length := reader.whole(size, scope, 2, MAX_TERMS // 2), span, reader.log)
            values = np.linspace(*ends, length)
            return t.Vector(tuple(t.Const(float(f"{value:.15g}"), span=span) for value in values), span=span)
        case "rows", _:
            file = scope.follow(args[0])[0] if args else None
            path = path_beside(file) if file and file.kind == "string" else None
            nodes = [inner.node(item) for item, inner in scope.spread(args[bool(path) :])]
            return t.RowsOf(path, tuple(dict.fromkeys(nodes)), span=span)
        case "ancestors", _:
            if not args:
                raise error("arguments", span, "write ancestors(node)")
            return t.AncestorsOf(tuple(inner.node(item) for item, inner in scope.spread(args)), span=span)
        case ("levels" | "grid" | "linspace") as kind, _:
            usage = {"levels": "levels(node)", "grid": "grid(node, n)", "linspace": "linspace(from, to, n)"}
            raise error("arguments", span, f"write {usage[kind]}")
    return t.Vector(reader.constants(syntax, scope), span=span)
