"""The joint distribution of a few discrete nodes, as a table of weights, and the probabilities read from it."""

from collections.abc import Iterable, Mapping, Sequence

from dcgl.arrays import Floats, Indices, np
from dcgl.data.study import Study
from dcgl.model.arithmetic import encode, evaluate_on
from dcgl.model.domains import Domain
from dcgl.model.graph import Graph, closure
from dcgl.stats.cells import cells_of

Columns = Mapping[str, Floats]
"""Values of nodes, in arrays that broadcast together."""


class Contingency:
    """`joint` is [members, *levels of each node]. In what is read from it, the members are the last axis."""

    def __init__(self, study: Study, nodes: Sequence[str], joint: Floats) -> None:
        weights = joint.reshape(len(joint), -1).T
        occupied = weights.any(axis=1)
        self._graph = study.graph
        self._cells = {name: column[occupied] for name, column in combinations(study, nodes).items()}
        self._weights = weights[occupied] / weights.sum(axis=0)
        self.members = len(joint)

    def probability(self, at: Columns) -> Floats:
        """The probability that the nodes, random or deterministic, have these values."""
        shape = np.broadcast_shapes(*(column.shape for column in at.values()))
        size = len(self._weights)
        cells = computed(self._graph, self._cells, at)
        both = [np.append(np.broadcast_to(cells[name], size), np.broadcast_to(at[name], shape)) for name in at]
        labels = label(both, size + int(np.prod(shape)))
        totals = np.zeros((labels.max() + 1, self.members))
        np.add.at(totals, labels[:size], self._weights)
        return totals[labels[size:]].reshape(*shape, self.members)

    def conditional(self, name: str, value: Floats, given: Columns) -> Floats:
        """NaN where what is given never occurs."""
        with np.errstate(invalid="ignore"):
            return self.probability({**given, name: value}) / self.probability(given)


def codes(domain: Domain) -> Floats:
    return np.array([encode(level) for level in domain.levels], dtype=float)


def combinations(study: Study, names: Sequence[str]) -> dict[str, Floats]:
    """Every combination of the nodes' levels, with the last node changing fastest."""
    axes = np.meshgrid(*(codes(study.domains[name]) for name in names), indexing="ij")
    return {name: axis.ravel() for name, axis in zip(names, axes, strict=True)}


def computed(graph: Graph, columns: Columns, names: Iterable[str]) -> dict[str, Floats]:
    """The values of the named nodes. One that has no column is deterministic, and is computed from those that do."""
    values, names = dict(columns), graph.ordered(names)
    for name in graph.ordered(closure(names, lambda node: () if node in columns else graph.nodes[node].parents)):
        if name not in columns and (formula := graph.nodes[name].formula):
            values[name] = evaluate_on(values, formula)
    return {name: values[name] for name in names}


def label(columns: Iterable[Floats], size: int) -> Indices:
    """A number for each row, from 0 up and without gaps, that equal rows share."""
    return cells_of((np.unique(column, return_inverse=True)[1] for column in columns), size)
