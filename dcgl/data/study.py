"""A graph joined with its table: all that verdicts and plans may depend on. Only a table loads the readers."""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any

from dcgl.arrays import np
from dcgl.data.table import Table, columns_of, require_few_levels
from dcgl.diagnostics import Log, Span, error
from dcgl.model import terms as t
from dcgl.model.censoring import censored_in, hiding
from dcgl.model.domains import Domain
from dcgl.model.graph import Data, Graph
from dcgl.model.typecheck import node_domains


@dataclass(frozen=True, eq=False)
class Study:
    graph: Graph
    domains: dict[str, Domain]
    table: Table | None = None
    _other_tables: dict[tuple[Path, tuple[str, ...]], tuple[object, Table]] = field(default_factory=dict)
    """Each with the state of its file, which may be written again while a fit is in use."""

    @cached_property
    def missing_cells(self) -> dict[str, int]:
        """How many cells are missing, for each random node that misses any. In a history none is imputed.

        A cell that censoring hides is not missing.
        """
        if self.table is None or self.graph.is_dynamic:
            return {}
        random = [name for name, node in self.graph.nodes.items() if not node.formula and name in self.table.values]
        values, counts = self.table.values, {}
        for name in random:
            is_missing = np.isnan(values[name]) & ~censored_in(values, hiding(self.graph, [name]))
            counts[name] = int(self.table.counts[is_missing].sum())
        return {name: count for name, count in counts.items() if count}

    @cached_property
    def regimes(self) -> list[frozenset[str]]:
        """For each kind of row, the nodes that an experiment sets in it."""
        if self.table is None or not self.table.set_in:
            return [frozenset()]
        kinds = np.unique(np.column_stack(list(self.table.set_in.values())), axis=0)
        return [frozenset(compress(self.table.set_in, kind)) for kind in kinds]

    @cached_property
    def selected(self) -> set[str]:
        """The nodes that `where` reads."""
        if not (self.graph.data and self.graph.data.where):
            return set()
        selected = set()
        for column in t.names_in(self.graph.data.where):
            readers = [node for node in self.graph.nodes.values() if column in columns_of(node)]
            direct = [node for node in readers if node.source is None or isinstance(node.source, t.Var)]
            selected |= {node.name for node in direct or readers}
        return selected

    def require_few_levels(self, name: str, use: str, hint: str) -> None:
        require_few_levels(self.graph.nodes[name], self.domains[name], use, hint)

    def rows(self, sweep: t.RowsOf, log: Log) -> Table | None:
        """The table that a sweep runs over. None if that is the model's own, and the model has none."""
        table = self.table
        if sweep.path:
            from dcgl.data.joining import other_table

            key, status = (sweep.path, sweep.nodes), sweep.path.stat() if sweep.path.is_file() else None
            state = status and (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
            if key not in self._other_tables or self._other_tables[key][0] != state:
                self._other_tables[key] = state, other_table(self.graph, self.domains, sweep.path, sweep, log)
            table = self._other_tables[key][1]
        for name in sweep.nodes:
            if self.graph.nodes[name].latent or (table and name not in table.values):
                raise error("unknown-column", sweep.span, f"these rows have no column for {name}")
        return table


def join(graph: Graph, given: Any, log: Log) -> Study:
    """The graph with its data: the frame or path `given`, else the file that it names, else none."""
    data = graph.data or Data(Span(graph.source))
    if (source := data.path if given is None else given) is None:
        return Study(graph, node_domains(graph, {}, log))
    from dcgl.data.joining import with_table

    return Study(*with_table(graph, source, data, log))
