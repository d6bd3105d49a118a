"""Greedy searches: hill climbing over graphs, and GES over their equivalence classes."""

from collections.abc import Iterator
from itertools import combinations

import numpy as np

from dcgl.discovery.graphs import Knowledge, Marks, Parents, downstream, essential, extension, meek, members, pairs
from dcgl.discovery.orders import TIE
from dcgl.discovery.scores import Score

PATIENCE = 10
MOST_TURNED = 3
"""How many open edges one step of GES may direct."""

Step = tuple[float, list[tuple[int, int]], list[tuple[int, int]]]
"""A gain, the marks that are cleared and the marks that are set."""


def hill_climb(score: Score, knowledge: Knowledge, start: Marks | None = None, patience: int = PATIENCE) -> Marks:
    """Adds, drops or turns the best arrow. It goes on for a few steps that do not gain, and never returns (tabu)."""
    dag = best = knowledge.least() if start is None else start
    seen, ahead, idle = {dag.tobytes()}, 0.0, 0
    while True:
        for step in _best_first(_changes(score, knowledge, dag)):
            other = _taken(dag, step)
            if other.tobytes() not in seen and not any(a in downstream(other, b) for a, b in step[2]):
                break
        else:
            return best
        dag, ahead, idle = other, ahead + step[0], idle + 1
        seen.add(dag.tobytes())
        if ahead > TIE:
            best, ahead, idle = dag, 0.0, 0
        if idle > patience:
            return best


def _changes(score: Score, knowledge: Knowledge, dag: Marks) -> Iterator[Step]:
    parents = [members(each) for each in dag.T]

    def may_add(a: int, b: int) -> bool:
        return bool(knowledge.allowed[a, b]) and len(parents[b]) < knowledge.most_parents

    def toggled(a: int, b: int) -> float:
        return score.local(b, parents[b] ^ {a}) - score.local(b, parents[b])

    for b, own in enumerate(parents):
        for a in score.additions(b, own):
            if may_add(a, b) and b not in parents[a]:
                yield toggled(a, b), [], [(a, b)]
        for a in sorted(own):
            if not knowledge.joined[a, b]:
                yield toggled(a, b), [(a, b)], []
            if may_add(b, a):
                yield toggled(a, b) + toggled(b, a), [(a, b)], [(b, a)]


def ges(score: Score, knowledge: Knowledge) -> Marks:
    """Chickering's two phases, until neither gains. Arrows are turned too, as equivalent graphs may score apart."""
    dag = knowledge.least()
    while True:
        before = score.total(dag)
        for phase in (_insertions, _deletions):
            while (
                better := _next_class(score, knowledge, dag, phase(score, knowledge, essential(dag, knowledge)))
            ) is not None:
                dag = better
        dag = hill_climb(score, knowledge, dag, patience=0)
        if score.total(dag) < before + TIE:
            return dag


def _next_class(score: Score, knowledge: Knowledge, dag: Marks, steps: Iterator[Step]) -> Marks | None:
    marks, total = essential(dag, knowledge), score.total(dag)
    for step in _best_first(each for each in steps if each[0] > TIE):
        other = _taken(marks, step)
        if any(a in downstream(other, b) for a, b in step[2]):
            continue
        found = extension(meek(other))
        if found is not None and not (found & ~knowledge.allowed).any() and score.total(found) > total + TIE:
            return found
    return None


def _insertions(score: Score, knowledge: Knowledge, marks: Marks) -> Iterator[Step]:
    """Each adds x -> y, and directs some of y's open edges into it. Those left open must lead nowhere near x."""
    joined = marks | marks.T
    for y in range(len(marks)):
        parents, beside = members(marks[:, y] & ~marks[y]), members(marks[:, y] & marks[y])
        for inward in _cliques(beside, joined):
            given = parents | inward
            for x in score.additions(y, given) if len(given) < knowledge.most_parents else ():
                if knowledge.allowed[x, y] and not joined[x, y] and not any(joined[x, z] for z in beside - inward):
                    gain = score.local(y, given | {x}) - score.local(y, given)
                    yield gain, [(y, z) for z in sorted(inward)], [(x, y)]


def _deletions(score: Score, knowledge: Knowledge, marks: Marks) -> Iterator[Step]:
    """Each drops an edge, and makes colliders of some of the nodes that are joined to both its ends."""
    joined = marks | marks.T
    for x, y in pairs(marks & ~knowledge.joined):
        parents, shared = members(marks[:, y] & ~marks[y]), members(marks[:, y] & marks[y] & joined[x])
        for inward in _cliques(shared, joined):
            gain = score.local(y, (parents | inward) - {x}) - score.local(y, parents | inward | {x})
            turned = [(z, end) for z in sorted(shared - inward) for end in (x, y) if marks[end, z]]
            yield gain, [(x, y), (y, x), *turned], []


def _cliques(nodes: Parents, joined: Marks) -> list[Parents]:
    sizes = {*range(min(len(nodes), MOST_TURNED) + 1), len(nodes)}
    subsets = (each for size in sorted(sizes) for each in combinations(sorted(nodes), size))
    return [frozenset(each) for each in subsets if all(joined[a, b] for a, b in combinations(each, 2))]


def _best_first(steps: Iterator[Step]) -> list[Step]:
    return sorted(steps, key=lambda step: -np.round(step[0], 5))


def _taken(marks: Marks, step: Step) -> Marks:
    marks = marks.copy()
    for value, changed in ((False, step[1]), (True, step[2])):
        for pair in changed:
            marks[pair] = value
    return marks
