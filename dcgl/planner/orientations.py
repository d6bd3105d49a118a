"""A query on a graph with open edges: which of their orientations it can tell apart, and its verdict over those."""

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
    study, graph = planner.study, planner.study.graph
    reach, whole = _Reach(query, study), Pattern.of(graph.arrows, graph.undirected)
    provisional = resolve(planner)
    if exact := [pair for pair in graph.undirected if any(graph.nodes[name].formula for name in pair)]:
        return _refused(f"an end of {_edges(exact)} is an exact function of other nodes", exact)

    choice: Choice = reach.first_step
    while True:
        decisive = _split(whole, choice)
        leaves = _at_most(leaf for each in decisive for leaf in _split(each, reach.unequal))
        if len(leaves) > MAX_ORIENTATIONS:
            return _unenumerated(reach, leaves, provisional)
        found = [provisional] if len(leaves) == 1 else [_within(leaf, planner, resolve) for leaf in leaves]
        # Beyond plain identification, the answer rests on each mechanism downstream of what is set.
        if choice == reach.downstream or not any(each.judgement.gap for each in found):
            break
        choice = reach.downstream
    if len(leaves) == 1:
        return provisional

    common = frozenset.intersection(*(leaf.decided for leaf in leaves))
    found = [
        replace(each, directions=tuple(sorted(leaf.decided - common))) for each, leaf in zip(found, leaves, strict=True)
    ]
    if refused := next((each for each in found if each.judgement.verdict == "refused"), None):
        reason = f"if {arrows_in_words(refused.directions)}, as the model allows, then {refused.judgement.reason}"
        return Estimand(replace(refused.judgement, reasons=(reason,)))
    judgement = weakest(each.judgement for each in found)
    is_number = not query.is_sample and Checker(graph, study.domains, Log()).query(query).kind != "text"
    if len(deciding := _at_most(_split(whole, choice))) > 1:
        edges = _differing(deciding)
        reason = f"it depends on the direction of {_edges(edges)}, which the model leaves open"
        if not is_number:
            return _refused(reason, edges)
        reasons: tuple[str, ...] = reason, f"the bounds are the range over {len(leaves)} orientations"
        judgement = Judgement("bounded", reasons, judgement.assumptions, _HINT, culprit=_ends(edges))
    elif not is_number:
        return _unenumerated(reach, leaves, provisional)
    elif judgement.verdict != "bounded":
        reasons = *found[0].judgement.reasons, f"every orientation of {_edges(_differing(leaves))} agrees"
        judgement = replace(judgement, reasons=reasons)
    return Estimand(judgement, orientations=tuple(found))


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
    """Classes of orientations, within each of which no edge is left that matters (after Guo and Perković)."""
    pending = [pattern]
    while pending:
        each = pending.pop()
        if edge := choice(each):
            ways = each.deciding(*edge[::-1]), each.deciding(*edge)
            pending += [way for way in ways if way.orientation is not None]
        else:
            yield each


def _within(leaf: Pattern, planner: Planner, resolve: Callable[[Planner], Estimand]) -> Estimand:
    assert leaf.orientation is not None
    own = Planner(replace(planner.study, graph=planner.study.graph.oriented(leaf.orientation)))
    return replace(resolve(own), planner=own)


def _unenumerated(reach: "_Reach", leaves: list[Pattern], provisional: Estimand) -> Estimand:
    """Where no range can be given. A question about the actual world can still be answered, under a named choice."""
    graph, edges = reach.study.graph, _differing(leaves)
    if reach.worlds and len(leaves) > MAX_ORIENTATIONS:
        reason = f"it may depend on over {MAX_ORIENTATIONS} orientations of open edges, among them {_edges(edges)}"
        return _refused(reason, edges)
    if reach.worlds:
        return _refused(f"it may depend on the direction of {_edges(edges)}", edges)
    chosen = listed((f"{a} -> {b}" if a in graph.nodes[b].parents else f"{b} -> {a}" for a, b in edges), 6)
    assumption = f"{CHOSEN}: the data has the independences that follow from {chosen}"
    return replace(provisional, judgement=weakest([provisional.judgement, Judgement("assumed", (), (assumption,))]))


@dataclass(frozen=True)
class _Reach:
    """The ways in which an open edge can bear on one query."""

    query: Query
    study: Study

    @cached_property
    def worlds(self) -> list[tuple[set[str], set[str]]]:
        """For each world other than the actual one, the nodes that it sets and those that are read in it."""
        found = []
        for each in t.walk(self.query.term):
            if isinstance(each, t.In) and each.world:
                assigned = {one.node for one in each.world}
                natural = {name for one in each.world for name in t.names_in(one.value, (t.In, t.Measure))}
                found.append((assigned, set(t.names_in(each.body, (t.In, t.Measure))) - assigned | natural))
        return found

    @cached_property
    def named(self) -> set[str]:
        graph = self.study.graph
        parts = [each for root in (self.query.term, *self.query.sweeps) for each in t.walk(root)]
        rows = [name for each in parts if isinstance(each, t.RowsOf) for name in each.nodes or graph.nodes]
        assigned = [each.node for each in parts if isinstance(each, t.Assignment)]
        return {*t.names_in(self.query.term, ()), *rows, *assigned, *self.study.selected}

    def first_step(self, pattern: Pattern) -> Arrow | None:
        """An open edge that starts a path along which a node that is set may act on one that is read.

        If there is none, all members of an equivalence class give one distribution under the intervention (Perković).
        """
        for assigned, read in self.worlds:
            for source in sorted(assigned & pattern.parents.keys()):
                earlier = closure([source], pattern.parents.__getitem__)
                layer = sorted(read & pattern.parents.keys() - earlier)
                seen = set(layer)
                while layer:
                    if near := [name for name in layer if name in pattern.neighbours[source]]:
                        return source, near[0]
                    behind = {each for name in layer for each in pattern.parents[name] | pattern.neighbours[name]}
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
