"""A query on a graph with undirected edges: which orientations it can tell apart, and its verdict over those.

As in IDA (Maathuis, Kalisch and Bühlmann 2009), the answer is the set of the values under each.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

from dcgl.data.study import Study
from dcgl.diagnostics import Log, listed
from dcgl.identify.verdict import Judgement, refusal, weakest
from dcgl.model import terms as t
from dcgl.model.graph import Query, closure
from dcgl.model.pattern import Arrow, Pattern
from dcgl.model.typecheck import Checker
from dcgl.planner.estimand import Estimand
from dcgl.planner.planner import Planner

MAX_ORIENTATIONS = 64
CHOSEN = "orientation"
"""The name of the assumption under which one orientation stands for all."""

_HINT = "replace an edge by the arrow that you believe, or add rows from an experiment and discover again"

Choice = Callable[[Pattern], Arrow | None]
"""Gives an edge whose direction still matters."""


def over_orientations(query: Query, planner: Planner, resolve: Callable[[Planner], Estimand]) -> Estimand:
    """The estimand under each orientation that can change the answer. `resolve` gives it for one DAG's planner."""
    study, graph = planner.study, planner.study.graph
    relevance = _Relevance(query, study)
    whole = Pattern.of(graph.arrows, graph.undirected)
    provisional = resolve(planner)
    if exact := [pair for pair in graph.undirected if any(graph.nodes[name].formula for name in pair)]:
        return _refused(f"an end of {_edges(exact)} is an exact function of other nodes", exact)

    choice: Choice = relevance.first_step
    while True:
        decisive = _split(whole, choice)
        leaves = _at_most(leaf for branch in decisive for leaf in _split(branch, relevance.unequal))
        if len(leaves) > MAX_ORIENTATIONS:
            return _unenumerated(relevance, leaves, provisional)
        estimands = [provisional] if len(leaves) == 1 else [_within(leaf, planner, resolve) for leaf in leaves]
        # Beyond plain identification, the answer rests on each mechanism downstream of what is set.
        if choice == relevance.downstream or not any(estimand.judgement.gap for estimand in estimands):
            break
        choice = relevance.downstream
    if len(leaves) == 1:
        return provisional

    common = frozenset.intersection(*(leaf.decided for leaf in leaves))
    directions = [tuple(sorted(leaf.decided - common)) for leaf in leaves]
    estimands = [replace(estimand, directions=arrows) for estimand, arrows in zip(estimands, directions, strict=True)]
    if refused := next((estimand for estimand in estimands if estimand.judgement.verdict == "refused"), None):
        reason = f"if {arrows_in_words(refused.directions)}, as the model allows, then {refused.judgement.reason}"
        return Estimand(replace(refused.judgement, reasons=(reason,)))
    judgement = weakest(estimand.judgement for estimand in estimands)
    is_number = not query.is_sample and Checker(graph, study.domains, Log()).query(query).kind != "text"
    if len(deciding := _at_most(_split(whole, choice))) > 1:
        edges = _differing(deciding)
        reason = f"it depends on the direction of {_edges(edges)}, which the model leaves open"
        if not is_number:
            return _refused(reason, edges)
        reasons: tuple[str, ...] = reason, f"the bounds are the range over {len(leaves)} orientations"
        judgement = Judgement("bounded", reasons, judgement.assumptions, _HINT, culprit=_ends(edges))
    elif not is_number:
        return _unenumerated(relevance, leaves, provisional)
    elif judgement.verdict != "bounded":
        reasons = *estimands[0].judgement.reasons, f"every orientation of {_edges(_differing(leaves))} agrees"
        judgement = replace(judgement, reasons=reasons)
    return Estimand(judgement, orientations=tuple(estimands))


def arrows_in_words(directions: tuple[Arrow, ...]) -> str:
    return " and ".join(f"{a} -> {b}" for a, b in directions)


def _edges(pairs: list[Arrow]) -> str:
    return listed((f"{a} -- {b}" for a, b in pairs), 6)


def _ends(edges: list[Arrow]) -> tuple[str, ...]:
    return tuple(sorted({name for edge in edges for name in edge}))


def _refused(reason: str, edges: list[Arrow]) -> Estimand:
    return Estimand(refusal(reason, _HINT, culprit=_ends(edges)))


def _differing(leaves: list[Pattern]) -> list[Arrow]:
    decided = frozenset[Arrow]().union(*(leaf.decided for leaf in leaves))
    return sorted((a, b) for a, b in decided if a < b and (b, a) in decided)


def _at_most(leaves: Iterator[Pattern]) -> list[Pattern]:
    return list(islice(leaves, MAX_ORIENTATIONS + 1))


def _split(pattern: Pattern, choice: Choice) -> Iterator[Pattern]:
    """Classes of orientations, within each of which no edge is left that matters (after Guo and Perković 2021)."""
    pending = [pattern]
    while pending:
        branch = pending.pop()
        if edge := choice(branch):
            ways = branch.deciding(*edge[::-1]), branch.deciding(*edge)
            pending += [way for way in ways if way.orientation is not None]
        else:
            yield branch


def _within(leaf: Pattern, planner: Planner, resolve: Callable[[Planner], Estimand]) -> Estimand:
    assert leaf.orientation is not None
    oriented = Planner(replace(planner.study, graph=planner.study.graph.oriented(leaf.orientation)))
    return replace(resolve(oriented), planner=oriented)


def _unenumerated(relevance: "_Relevance", leaves: list[Pattern], provisional: Estimand) -> Estimand:
    """Where no range can be given. A question about the actual world can still be answered, under a named choice."""
    graph, edges = relevance.study.graph, _differing(leaves)
    if relevance.worlds and len(leaves) > MAX_ORIENTATIONS:
        reason = f"it may depend on over {MAX_ORIENTATIONS} orientations of open edges, among them {_edges(edges)}"
        return _refused(reason, edges)
    if relevance.worlds:
        return _refused(f"it may depend on the direction of {_edges(edges)}", edges)
    chosen = listed((f"{a} -> {b}" if a in graph.nodes[b].parents else f"{b} -> {a}" for a, b in edges), 6)
    assumption = f"{CHOSEN}: the data has the independences that follow from {chosen}"
    return replace(provisional, judgement=weakest([provisional.judgement, Judgement("assumed", (), (assumption,))]))


@dataclass(frozen=True)
class _Relevance:
    """The ways in which an open edge can bear on one query."""

    query: Query
    study: Study

    @cached_property
    def worlds(self) -> list[tuple[set[str], set[str]]]:
        """For each world other than the actual one, the nodes that it sets and those that are read in it."""
        worlds = []
        for term in t.walk(self.query.term):
            if isinstance(term, t.In) and term.world:
                assigned = {setting.node for setting in term.world}
                natural = {name for setting in term.world for name in t.names_in(setting.value, (t.In, t.Measure))}
                worlds.append((assigned, set(t.names_in(term.body, (t.In, t.Measure))) - assigned | natural))
        return worlds

    @cached_property
    def named(self) -> set[str]:
        graph = self.study.graph
        parts = self.query.parts
        rows = [name for part in parts if isinstance(part, t.RowsOf) for name in part.nodes or graph.nodes]
        assigned = [part.node for part in parts if isinstance(part, t.Assignment)]
        return {*t.names_in(self.query.term, ()), *rows, *assigned, *self.study.selected}

    def first_step(self, pattern: Pattern) -> Arrow | None:
        """An open edge that starts a path along which a node that is set may act on one that is read.

        If there is none, all members of an equivalence class give one interventional distribution (Perković 2020).
        """
        for assigned, read in self.worlds:
            for source in sorted(assigned & pattern.parents.keys()):
                earlier = closure([source], pattern.parents.__getitem__)
                layer = sorted(read & pattern.parents.keys() - earlier)
                seen = set(layer)
                while layer:
                    if near := [name for name in layer if name in pattern.neighbours[source]]:
                        return source, near[0]
                    behind = {node for name in layer for node in pattern.parents[name] | pattern.neighbours[name]}
                    layer = sorted(behind - seen - earlier - assigned)
                    seen |= behind
        return None

    def downstream(self, pattern: Pattern) -> Arrow | None:
        """Also an open edge between two nodes that may lie on such a path."""
        if first := self.first_step(pattern):
            return first
        for assigned, read in self.worlds:
            starts = {name for source in assigned for name in pattern.children.get(source, ())}
            between = _possibly(starts, pattern, pattern.children) & _possibly(read, pattern, pattern.parents)
            if edges := sorted(edge for edge in pattern.edges if set(edge) <= between - assigned):
                return edges[0]
        return None

    def unequal(self, pattern: Pattern) -> Arrow | None:
        """An open edge upstream of the query whose two directions are different claims about the data."""
        upstream = _possibly(self.named, pattern, pattern.parents)
        return next((edge for edge in self._unequal if edge in pattern.edges and edge[0] in upstream), None)

    @cached_property
    def _unequal(self) -> list[Arrow]:
        """Every edge that is linked by open edges to one whose ends differ in their causes."""
        study, graph = self.study, self.study.graph
        whole = Pattern.of(graph.arrows, graph.undirected)
        marked = set[str]().union(*graph.confounders, *study.regimes, study.selected)
        ends = [
            a
            for edge in whole.edges
            for a, b in (edge, edge[::-1])
            if a in marked or not whole.shielded or not all(whole.joins(b, parent) for parent in whole.parents[a])
        ]
        linked = closure(ends, whole.neighbours.__getitem__)
        return [edge for edge in graph.undirected if edge[0] in linked]


def _possibly(names: set[str], pattern: Pattern, along: dict[str, set[str]]) -> set[str]:
    """The nodes themselves, and all that some orientation may make their ancestors, or descendants."""
    return closure(names & along.keys(), lambda name: along[name] | pattern.neighbours[name])
