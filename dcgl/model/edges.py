"""Reads `edge`, `forbid` and `tiers`: what a model leaves open about its arrows, and what it rules out."""

from dataclasses import replace
from itertools import combinations, pairwise, product

from dcgl.diagnostics import Log, Span, error
from dcgl.model import terms as t
from dcgl.model.graph import Graph, Node
from dcgl.model.names import node_names
from dcgl.model.pattern import Arrow, Pattern
from dcgl.model.printer import show_name
from dcgl.model.scope import Scope
from dcgl.syntax.tree import Syntax


def with_edges(graph: Graph, statements: list[Syntax], scope: Scope, log: Log) -> Graph:
    forbidden = _forbidden(statements, scope, log)
    for cause, effect in graph.arrows:
        if span := forbidden.get((cause, effect)):
            message = f"the arrow {cause} -> {effect} is ruled out on line {span.line}"
            log.error("forbidden", graph.nodes[effect].span, message)
    arrows, edges = set(graph.arrows), set[Arrow]()
    for statement in (line for line in statements if line.kind == "edge"):
        for left, right in pairwise(statement.children):
            for a, b in product(node_names([left], scope, log), node_names([right], scope, log)):
                with log.catching():
                    _check_ends(graph, graph.nodes[a], graph.nodes[b], statement.span)
                    ways = [way for way in ((a, b), (b, a)) if way not in forbidden]
                    if not ways:
                        raise error("forbidden", statement.span, f"an arrow between {a} and {b} is ruled out both ways")
                    if len(ways) == 1:
                        _check_acyclic(arrows | {*ways}, statement.span)
                        arrows.update(ways)
                    else:
                        edges.add((min(a, b), max(a, b)))
    graph = replace(graph, forbidden=frozenset(forbidden))
    if not edges and arrows == set(graph.arrows):
        return graph
    orientation = Pattern.of(arrows, edges).orientation
    assert orientation is not None
    return replace(graph.oriented(arrows - set(graph.arrows) | orientation), undirected=tuple(sorted(edges)))


def _forbidden(statements: list[Syntax], scope: Scope, log: Log) -> dict[Arrow, Span]:
    forbidden: dict[Arrow, Span] = {}
    for statement in (line for line in statements if line.kind in ("forbid", "tiers")):
        sets = [node_names(group.children, scope, log) for group in statement.children]
        if statement.kind == "forbid":
            forbidden |= dict.fromkeys(product(sets[0], sets[1]), statement.span)
            continue
        for earlier, later in combinations(sets, 2):
            if twice := sorted(set(earlier) & set(later)):
                log.error("tiers", statement.span, f"{twice[0]} is in two tiers")
            forbidden |= dict.fromkeys(product(later, earlier), statement.span)
    return forbidden


def _check_ends(graph: Graph, a: Node, b: Node, span: Span) -> None:
    if a.name == b.name:
        raise error("edge", span, "an edge joins different nodes")
    for node, other in ((a, b), (b, a)):
        if other.name in node.parents:
            message = f"{other.name} is already a parent of {node.name}, so this edge has a direction"
            raise error("edge", span, message, "remove the edge or the arrow")
        if isinstance(node.formula, t.Invalid):
            raise error("edge", span, f"the declaration of {node.name} has a mistake")
        if any(node.name in joint for joint in graph.joints):
            raise error("edge", span, f"{node.name} is part of a joint unit, whose parts share their parents")
        if node.latent or node.formula or node.written or node.family == "Input":
            what = "a latent" if node.latent else "declared an input" if node.family == "Input" else "written out"
            message = f"an edge needs nodes that can be learned with any parents, and {node.name} is {what}"
            hint = f"choose a direction, as in: node {show_name(other.name)} <- {show_name(node.name)}"
            raise error("edge", span, message, hint)


def _check_acyclic(arrows: set[Arrow], span: Span) -> None:
    if Pattern(frozenset(arrows), frozenset()).orientation is None:
        raise error("cycle", span, "the only direction that is left for this edge closes a cycle")
