"""The names that statements declare and list."""

from collections.abc import Iterable

from dcgl.diagnostics import Log
from dcgl.model.scope import Declaration, Kind, Scope, names_in_range
from dcgl.syntax.tree import Syntax

_KINDS: dict[str, Kind] = {
    "node": "node", "deterministic": "node", "latent": "node", "policy": "node",
    "group": "group", "param": "parameter", "query": "query",
}  # fmt: skip


def declare(statements: list[Syntax], log: Log) -> dict[str, Declaration]:
    declared: dict[str, Declaration] = {}
    for statement in statements:
        for name in declared_names(statement, log) if statement.kind in _KINDS else ():
            if earlier := declared.get(name.text):
                message = f"{name.text} is already a {earlier.kind}, on line {earlier.name.span.line}"
                hint = "nodes, groups, parameters and queries each need a name of their own"
                log.error("duplicate", name.span, message, hint)
            else:
                declared[name.text] = Declaration(_KINDS[statement.kind], name, statement)
    for statement in statements:
        for name in _written_out(statement.children, Log()) if statement.kind == "broken" else ():
            declared.setdefault(name.text, Declaration("broken", name, statement))
    return declared


def declared_names(statement: Syntax, log: Log) -> list[Syntax]:
    head = statement.children[0]
    head = head.children[0] if head.kind == "joint" else head
    return _written_out(head.children if head.kind == "names" else [head], log)


def _written_out(items: Iterable[Syntax], log: Log) -> list[Syntax]:
    names: list[Syntax] = []
    for item in items:
        with log.catching():
            names += names_in_range(item) if item.kind == "range" else [item]
    return names


def node_names(items: Iterable[Syntax], scope: Scope, log: Log) -> tuple[str, ...]:
    names = []
    for item in items:
        with log.catching():
            names += [inner.node(name) for name, inner in scope.spread([item])]
    return tuple(names)
