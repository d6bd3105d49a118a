"""What verdicts and flags need to know of a table, without its rows; and a stand-in table that agrees with it."""

from dataclasses import dataclass, field, replace
from math import ceil, floor, log2, log10, prod

import numpy as np

from dcgl.arrays import Floats
from dcgl.data.study import Study
from dcgl.data.table import MIN_ROWS, Table
from dcgl.model import terms as t
from dcgl.model.arithmetic import encode
from dcgl.model.censoring import censored_in, hiding
from dcgl.model.coercion import coerced_graph
from dcgl.model.domains import Domain
from dcgl.model.graph import Graph, Node
from dcgl.model.sweeps import GRID_TAIL
from dcgl.model.timeline import Timeline

MIN_STAND_IN = 2**12
MAX_STAND_IN = 2**20
"""The limits on the rows of a stand-in table. Set by judgement."""


@dataclass(frozen=True)
class StandIn(Table):
    """Its `values` miss as many cells as the data does, so that verdicts come out the same."""

    complete: dict[str, Floats] = field(default_factory=dict)
    units: int = 0
    """How many independent rows it is worth."""


@dataclass(frozen=True)
class SupportSummary:
    """Where some values lie."""

    levels: tuple[float, ...]
    """The values that occur, if the node has few."""
    ends: tuple[float, float]
    """Rounded outwards, so that they do not give away the outermost cells."""

    @classmethod
    def of(cls, values: Floats, domain: Domain) -> "SupportSummary":
        low, high = float(values.min()), float(values.max())
        if domain.levels or low == high:
            return cls(tuple(np.unique(values).tolist()), (low, high))
        # An end that is near 0 is rounded on its own scale, so that it keeps its sign.
        sizes = (min(high - low, abs(end) or 1) for end in (low, high))
        least = float(domain.kind == "discrete")
        low_step, high_step = (max(least, 10.0 ** (floor(log10(size)) - 2)) for size in sizes)
        return cls((), (min(low, floor(low / low_step) * low_step), max(high, ceil(high / high_step) * high_step)))

    def filler(self, size: int) -> Floats:
        return np.resize(self.levels, size) if self.levels else np.linspace(*self.ends, size)


@dataclass(frozen=True)
class ColumnSummary:
    """What a saved fit keeps of one column."""

    support: SupportSummary
    grid: tuple[float, float]
    """The ends of `grid(node, n)`."""
    missing: int

    def conformed(self, drawn: Floats, present: np.ndarray) -> Floats:
        """Draws with the column's range, and where `present`, its grid. Only a few, in the tails, move."""
        order = np.flatnonzero(present)[drawn[present].argsort(kind="stable")]
        values = drawn.clip(*self.support.ends)
        for tail, end in zip((GRID_TAIL, 1 - GRID_TAIL), self.grid, strict=True):
            place = ceil(tail * len(order)) - 1
            values[order[: place + 2]] = values[order[: place + 2]].clip(max=end)
            values[order[max(0, place - 1) :]] = values[order[max(0, place - 1) :]].clip(min=end)
        return values


@dataclass(frozen=True)
class Outline:
    """What a saved fit keeps of its table, from which `study` makes a stand-in."""

    rows: int
    units: int
    """How many independent rows of equal weight, with all their inputs, the table is worth."""
    domains: dict[str, Domain]
    columns: dict[str, ColumnSummary | None]
    """None for one that is empty."""
    experiments: list[tuple[float, dict[str, SupportSummary]]]
    """For each kind of row, its share and the values that are set in it."""
    formulas: dict[str, t.Term]
    """The formulas of the nodes that the data showed to be exact functions of their parents."""
    timeline: Timeline | None = None

    @classmethod
    def of(cls, study: Study, declared: Graph) -> "Outline":
        table = study.table
        assert table is not None
        weights = table.weights
        totals = weights / np.sqrt(table.counts)
        if table.clusters is not None:
            totals = np.bincount(np.unique(table.clusters, return_inverse=True)[1], weights).astype(float)
        experiments = []
        for regime in study.regimes:
            rows = np.all([where == (name in regime) for name, where in table.set_in.items()] or [weights > 0], axis=0)
            seen = {name: table.values[name][rows & ~np.isnan(table.values[name])] for name in sorted(regime)}
            supports = {
                name: SupportSummary.of(values, study.domains[name]) for name, values in seen.items() if len(values)
            }
            experiments.append((float(weights[rows].sum() / weights.sum()), supports))
        seen_share = 1 - max((study.missing_cells.get(name, 0) for name in study.graph.inputs), default=0) / table.size
        return cls(
            table.size,
            max(MIN_ROWS, round(seen_share * weights.sum() ** 2 / (totals @ totals))),
            study.domains,
            {name: _column(study, name) for name in table.values if name in study.domains},
            experiments,
            {
                name: node.formula
                for name, node in study.graph.nodes.items()
                if node.formula and not declared.nodes[name].formula
            },
            study.graph.timeline,
        )

    @property
    def size(self) -> int:
        """How many rows a stand-in has: a power of two, as evenly spread draws need.

        Where they fall into few cells they are cheap, and bounds turn on the rare cells, so there are more.
        """
        cells = prod(len(self.domains[name].levels) or MAX_STAND_IN for name in self.columns)
        rows = max(MIN_STAND_IN, self.units) * (16 if cells <= MIN_STAND_IN else 1)
        return min(MAX_STAND_IN, 2 ** ceil(log2(rows)))

    def study(self, graph: Graph, name: str, drawn: dict[str, Floats]) -> Study:
        """The graph with a stand-in whose rows together count for as many as the data's.

        A column that is not `drawn` only shows which values occur.
        """
        size = self.size
        rng = np.random.default_rng(0)
        know_levels(self.domains)
        complete, present = {}, {}
        for node, column in self.columns.items():
            complete[node], present[node] = np.full(size, np.nan), np.zeros(size, dtype=bool)
            if column:
                present[node] = rng.permutation(size) >= min(size - 1, ceil(column.missing * size / self.rows))
                complete[node] = column.conformed(drawn.get(node, column.support.filler(size)), present[node])
        set_in: dict[str, np.ndarray] = {}
        for rows, (_, supports) in zip(self._rows_of_experiments(), self.experiments, strict=True):
            for node, support in supports.items():
                set_in.setdefault(node, np.zeros(size, dtype=bool))[rows] = True
                complete[node][rows] = rng.permutation(support.filler(len(rows)))
        values = {node: np.where(present[node], column, np.nan) for node, column in complete.items()}
        places = np.arange(size)
        counts = np.full(size, self.rows / size)
        table = StandIn(name, values, self.domains, places, places, counts, np.ones(size), set_in=set_in)
        table = replace(table, complete=complete, units=self.units)
        return Study(self._with_formulas(graph), self.domains, table)

    def _with_formulas(self, graph: Graph) -> Graph:
        nodes = dict(coerced_graph(graph, self.domains).nodes)
        for name, formula in self.formulas.items():
            nodes[name] = Node(name, nodes[name].span, t.names_in(formula), formula=formula, source=nodes[name].source)
        return replace(graph, nodes=nodes, timeline=self.timeline)

    def _rows_of_experiments(self) -> list[np.ndarray]:
        """Each gets its share, and however rare it is, room for all the levels that it tries."""
        least = np.array(
            [max([2, *(len(support.levels) for support in tried.values())]) for _, tried in self.experiments]
        )
        lengths = least + np.array([share for share, _ in self.experiments]) * max(0, self.size - least.sum())
        return np.split(np.arange(self.size), lengths.cumsum()[:-1].round().astype(int))


def know_levels(domains: dict[str, Domain]) -> None:
    """A process that has not read the table must have encoded its texts before it can decode them."""
    for domain in domains.values():
        for level in domain.levels:
            encode(level)


def _column(study: Study, name: str) -> ColumnSummary | None:
    """A stand-in is not censored, so the cells that censoring hides do not count as missing."""
    table = study.table
    domain = study.domains[name]
    assert table is not None
    present = ~np.isnan(table.values[name])
    if not present.any():
        return None
    values = table.values[name][present]
    low, high = table.quantiles(table.values[name], [GRID_TAIL, 1 - GRID_TAIL]).tolist()
    is_missing = ~present & ~censored_in(table.values, hiding(study.graph, [name]))
    return ColumnSummary(SupportSummary.of(values, domain), (low, high), int(table.counts[is_missing].sum()))
