"""Greedy score-based searches: hill climbing over DAGs, and GES over their equivalence classes."""

from collections.abc import Callable, Iterator
from itertools import combinations

from dcgl.discovery.boss import TIE
from dcgl.discovery.graphs import Adjacency, Knowledge, Parents, cpdag, dag_extension, descendants, meek, members, pairs
from dcgl.discovery.scores import Score

PATIENCE = 10
MAX_DIRECTED = 3
"""How many undirected edges one step of GES may direct. A local limit, as the subsets are exponentially many."""

Move = tuple[float, list[tuple[int, int]], list[tuple[int, int]]]
"""The gain in score, the marks that are cleared and the marks that are set."""


def hill_climb(
    score: Score, knowledge: Knowledge, start: Adjacency | None = None, patience: int = PATIENCE
) -> Adjacency:
    """Hill climbing with a tabu list: adds, deletes or reverses the best arrow, and returns the best DAG visited.

    It goes on for `patience` steps that do not gain, and never visits a DAG twice.
    """
    dag = best = knowledge.minimal_dag() if start is None else start
    tabu, gain, idle = {dag.tobytes()}, 0.0, 0
    while True:
        for step in _best_first(_neighbours(score, knowledge, dag)):
            neighbour = _applied(dag, step)
            if neighbour.tobytes() not in tabu and not any(a in descendants(neighbour, b) for a, b in step[2]):
                break
        else:
            return best
        dag, gain, idle = neighbour, gain + step[0], idle + 1
        tabu.add(dag.tobytes())
        if gain > TIE:
            best, gain, idle = dag, 0.0, 0
        if idle > patience:
            return best


def _neighbours(score: Score, knowledge: Knowledge, dag: Adjacency) -> Iterator[Move]:
    parents = [members(column) for column in dag.T]

    def may_add(a: int, b: int) -> bool:
        return bool(knowledge.allowed[a, b]) and len(parents[b]) < knowledge.max_parents

    def toggled(a: int, b: int) -> float:
        return score.local(b, parents[b] ^ {a}) - score.local(b, parents[b])

    for b, current in enumerate(parents):
        for a in score.additions(b, current):
            if may_add(a, b) and b not in parents[a]:
                yield toggled(a, b), [], [(a, b)]
        for a in sorted(current):
            if not knowledge.joined[a, b]:
                yield toggled(a, b), [(a, b)], []
            if may_add(b, a):
                yield toggled(a, b) + toggled(b, a), [(a, b)], [(b, a)]


def ges(score: Score, knowledge: Knowledge) -> Adjacency:
    """Greedy equivalence search (Chickering 2002): its forward and backward phases, until neither gains. Returns a
    DAG.

    Hill climbing follows each round, because under a nonlinear score equivalent graphs do not score alike.
    """
    dag = knowledge.minimal_dag()
    while True:
        before = score.total(dag)
        for phase in (_insertions, _deletions):
            while (better := _next_class(score, knowledge, dag, phase)) is not None:
                dag = better
        dag = hill_climb(score, knowledge, dag, patience=0)
        if score.total(dag) < before + TIE:
            return dag


def _next_class(
    score: Score, knowledge: Knowledge, dag: Adjacency, phase: Callable[..., Iterator[Move]]
) -> Adjacency | None:
    """A DAG of the equivalence class that the best valid step leads to, or None if no step gains."""
    marks, total = cpdag(dag, knowledge), score.total(dag)
    for step in _best_first(step for step in phase(score, knowledge, marks) if step[0] > TIE):
        pdag = _applied(marks, step)
        if any(a in descendants(pdag, b) for a, b in step[2]):
            continue
        member = dag_extension(meek(pdag))
        if member is not None and not (member & ~knowledge.allowed).any() and score.total(member) > total + TIE:
            return member
    return None


def _insertions(score: Score, knowledge: Knowledge, marks: Adjacency) -> Iterator[Move]:
    """GES's Insert operators: each adds x -> y, and directs some of y's undirected edges into y."""
    joined = marks | marks.T
    for y in range(len(marks)):
        parents, neighbours = members(marks[:, y] & ~marks[y]), members(marks[:, y] & marks[y])
        for inward in _cliques(neighbours, joined):
            given = parents | inward
            for x in score.additions(y, given) if len(given) < knowledge.max_parents else ():
                if knowledge.allowed[x, y] and not joined[x, y] and not any(joined[x, z] for z in neighbours - inward):
                    gain = score.local(y, given | {x}) - score.local(y, given)
                    yield gain, [(y, z) for z in sorted(inward)], [(x, y)]


def _deletions(score: Score, knowledge: Knowledge, marks: Adjacency) -> Iterator[Move]:
    """GES's Delete operators: each drops an edge, and makes colliders of some nodes adjacent to both its ends."""
    joined = marks | marks.T
    for x, y in pairs(marks & ~knowledge.joined):
        parents, shared = members(marks[:, y] & ~marks[y]), members(marks[:, y] & marks[y] & joined[x])
        for inward in _cliques(shared, joined):
            gain = score.local(y, (parents | inward) - {x}) - score.local(y, parents | inward | {x})
            turned = [(z, end) for z in sorted(shared - inward) for end in (x, y) if marks[end, z]]
            yield gain, [(x, y), (y, x), *turned], []


def _cliques(nodes: Parents, joined: Adjacency) -> list[Parents]:
    sizes = {*range(min(len(nodes), MAX_DIRECTED) + 1), len(nodes)}
    subsets = (subset for size in sorted(sizes) for subset in combinations(sorted(nodes), size))
    return [frozenset(subset) for subset in subsets if all(joined[a, b] for a, b in combinations(subset, 2))]


def _best_first(steps: Iterator[Move]) -> list[Move]:
    return sorted(steps, key=lambda step: -round(float(step[0]), 5))


def _applied(marks: Adjacency, step: Move) -> Adjacency:
    marks = marks.copy()
    _, cleared, added = step
    for pair in cleared + added:
        marks[pair] = pair in added
    return marks
