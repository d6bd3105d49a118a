"""The points of a sweep."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress, product

from dcgl.arrays import Flags, Floats, Indices, np
from dcgl.data.study import Study
from dcgl.data.table import Table
from dcgl.diagnostics import Log, error, in_natural_order
from dcgl.identify.events import RowNodes
from dcgl.model import terms as t
from dcgl.model.arithmetic import decode, encode
from dcgl.model.attributions import contributors
from dcgl.model.censoring import censored_in, indicator_of
from dcgl.model.dates import Date
from dcgl.model.sweeps import GRID_TAIL

MAX_POINTS = 5_000_000


@dataclass(frozen=True)
class Rows:
    """The rows that a variable runs over, grouped by which of their nodes are present."""

    table: Table | None
    patterns: list[tuple[str, ...]]
    which: Indices | None = None
    """Each row's place among the patterns, if there are several."""

    @cached_property
    def pattern_of(self) -> Indices:
        assert self.table is not None
        return np.zeros(len(self.table.counts), dtype=np.intp) if self.which is None else self.which


@dataclass(frozen=True)
class Points:
    """Values of the sweep variables, point by point. That of a row variable is the row's index in its table."""

    size: int = 1
    values: dict[str, Floats] = field(default_factory=dict)
    rows: dict[str, Rows] = field(default_factory=dict)
    dates: frozenset[str] = frozenset()
    """The variables that run over dates."""

    def crossed(self, sweep: t.Sweep, axis: list[t.Level] | Rows) -> "Points":
        """Each point with each value of one more variable, which runs fastest."""
        new = np.arange(len(axis.pattern_of), dtype=float) if isinstance(axis, Rows) else np.array([*map(encode, axis)])
        if self.size * len(new) > MAX_POINTS:
            raise error("limit", sweep.span, f"this sweep has more than {MAX_POINTS:,} points")
        values = {name: np.repeat(old, len(new)) for name, old in self.values.items()}
        rows = self.rows | {sweep.name: axis} if isinstance(axis, Rows) else self.rows
        dates = self.dates | {sweep.name} if isinstance(axis, list) and isinstance(axis[0], Date) else self.dates
        return Points(self.size * len(new), values | {sweep.name: np.tile(new, self.size)}, rows, dates)

    def take(self, indices: Indices) -> "Points":
        return replace(self, size=len(indices), values={name: column[indices] for name, column in self.values.items()})

    def distinct(self, names: set[str]) -> tuple["Points", Indices]:
        """The different points over some variables alone, and which of them each point is."""
        values = {name: column for name, column in self.values.items() if name in names}
        if len(values) == len(self.values) or not values:
            return (self, np.arange(self.size)) if values else (Points(), np.zeros(self.size, dtype=np.intp))
        stacked = np.column_stack(list(values.values()))
        _, first, which = np.unique(stacked, axis=0, return_index=True, return_inverse=True)
        rows = {name: table for name, table in self.rows.items() if name in names}
        return replace(self, values=values, rows=rows).take(first), which.ravel()

    def cells(self, row: str, node: str) -> Floats:
        table = self.rows[row].table
        assert table is not None
        return table.values[node][self.values[row].astype(np.intp)]

    def labels(self) -> dict[str, list[t.Level]]:
        """Each variable's values as a user names them. A row goes by its place in its file."""
        tables = {name: rows.table for name, rows in self.rows.items() if rows.table}
        return {
            name: tables[name].positions[values.astype(np.intp)].tolist()
            if name in tables
            else decode(values, name in self.dates)
            for name, values in self.values.items()
        }

    def have(self, term: t.Term) -> Flags:
        """Which of them have all the cells that the term reads."""
        present = np.ones(self.size, dtype=bool)
        for part in t.walk(term):
            if isinstance(part, t.Field) and part.row in self.rows:
                present &= ~np.isnan(self.cells(part.row, part.node))
        return present

    def by_pattern(self, names: list[str]) -> Iterator[tuple[RowNodes, Indices]]:
        """The points, grouped so that within a group each of these row variables gives the same nodes."""
        kinds = np.zeros(self.size, dtype=np.intp)
        for name in names:
            rows = self.rows[name]
            kinds = kinds * len(rows.patterns) + rows.pattern_of[self.values[name].astype(np.intp)]
        for kind, patterns in enumerate(product(*(self.rows[name].patterns for name in names))):
            if len(indices := np.flatnonzero(kinds == kind)):
                yield dict(zip(names, patterns, strict=True)), indices


def rows_of(sweep: t.RowsOf, study: Study, log: Log) -> Rows:
    """The table of `rows(...)`, grouped by its patterns of missing cells."""
    table = study.rows(sweep, log)
    if table is None:
        nodes = sweep.nodes or tuple(name for name, node in study.graph.nodes.items() if not node.latent)
        return Rows(None, [nodes])
    nodes = sweep.nodes or tuple(name for name in table.values if name in study.graph.nodes)
    censored = [name for name in nodes if indicator_of(name) in table.values]
    present = np.column_stack(
        [*(~np.isnan(table.values[name]) for name in nodes), *(censored_in(table.values, [name]) for name in censored)]
    )
    nodes = (*nodes, *map(indicator_of, censored))
    if present.all():
        return Rows(table, [nodes])
    packed = np.packbits(present, axis=1)  # Rows of bytes sort many times faster than rows of columns.
    _, first, which = np.unique(packed.view(f"V{packed.shape[1]}").ravel(), return_index=True, return_inverse=True)
    return Rows(table, [tuple(compress(nodes, kind)) for kind in present[first]], which)


def axis_of(sweep: t.Sweep, study: Study, model_quantile: Callable[[str, float], float]) -> list[t.Level] | Rows:
    """The values of one sweep variable. A node that has no data gets its grid from the model's own quantiles."""
    match sweep.values:
        case t.RowsOf():
            rows = rows_of(sweep.values, study, Log())
            if rows.table is None:
                hint = 'name a file: rows("table.csv")'
                raise error("no-data", sweep.values.span, "rows() needs the model's data", hint)
            return rows
        case t.LevelsOf(node):
            return list(study.domains[node].levels)
        case t.AncestorsOf(nodes):
            return [*in_natural_order(contributors(study.graph, nodes))]
        case t.GridOf(node, size):
            tails = [GRID_TAIL, 1 - GRID_TAIL]
            if study.table and node in study.table.values:
                ends = study.table.quantiles(study.table.values[node], tails).tolist()
            else:
                ends = [model_quantile(node, tail) for tail in tails]
            kind = Date if study.domains[node].date else float
            return [kind(f"{value:.12g}") for value in np.linspace(ends[0], ends[1], size)]
    return [item.value for item in sweep.values.items if isinstance(item, t.Const)]


def variables_in(term: t.Term) -> set[str]:
    """The sweep variables that a term reads."""
    reads = (part for part in t.walk(term) if isinstance(part, t.Swept | t.Field))
    return {part.row if isinstance(part, t.Field) else part.name for part in reads}


def row_events(measure: t.Measure) -> list[str]:
    """The row variables that stand in the measure as events."""
    parts = (node for part in t.children(measure) for node in t.walk(part, (t.Measure, t.Reduce)))
    return sorted({part.name for part in parts if isinstance(part, t.Swept) and part.is_row})
