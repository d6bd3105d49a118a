"""The values of a model's nodes, row by row, and the columns that they come from."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from dcgl.arrays import Flags, Floats, Indices, np
from dcgl.diagnostics import Cell, error
from dcgl.model import terms as t
from dcgl.model.domains import Domain
from dcgl.model.graph import Data, Graph, Node

FEW_LEVELS = 12
"""A numeric column with at most so many values has levels. Set by judgement."""
FEW_WHOLE_LEVELS = 32
"""A column of whole numbers has levels if it has at most so many values."""
MAX_ONE_HOT_LEVELS = 64
"""A name with more levels gets sparse effects in place of a column for each. A judgement, with room for the weeks of a
year and the American states."""
MAX_DENSE_LEVELS = 1000
"""The most levels of a name in the few uses that still take a column or an output for each."""
GLANCE = 1000
"""How many cells are looked at first, which mostly settles a question about a column."""

MIN_ROWS = 5
"""The fewest rows, or clusters, that a node may be learned from."""
MAX_TABLE_ENTRIES = 16_384
"""The most probabilities that a node's conditional probability table may have."""


@dataclass(frozen=True)
class Table:
    name: str
    values: dict[str, Floats]
    """A column for each node that the sheet has, in the rows that are kept. NaN is a missing cell.

    A censored node has its recorded values, and one more column: see `dcgl.model.censoring`.
    """
    domains: dict[str, Domain]
    positions: Indices
    """Each row's place among the sheet's rows, from 0."""
    numbers: Indices
    """Each row's number in messages."""
    counts: Floats
    survey: Floats
    clusters: Floats | None = None
    set_in: dict[str, Flags] = field(default_factory=dict)
    """For each node that an experiment sets, the rows in which it does."""
    panel: Floats | None = None
    """The encoded name of the unit that each row is about."""
    times: Floats | None = None
    """Each row's time: a number, or if `times_are_dates`, days since 1970."""
    periods: Indices | None = None
    """Each row's period, as whole numbers from 0 which differ by 1 between consecutive periods."""
    times_are_dates: bool = False
    excluded: int = 0
    """How many of the sheet's rows `where` has dropped."""

    @cached_property
    def size(self) -> int:
        return int(self.counts.sum())

    @property
    def weights(self) -> Floats:
        """Each row's count times its sampling weight."""
        return self.counts * self.survey

    def quantiles(self, column: Floats, levels: Sequence[float]) -> Floats:
        """The weighted quantiles of a value for each row, leaving out NaNs. Each is a value that occurs."""
        present = ~np.isnan(column)
        return np.quantile(column[present], levels, weights=self.weights[present], method="inverted_cdf")

    def observational(self, names: Iterable[str]) -> Flags:
        """The rows in which no experiment sets any of these nodes."""
        rows = np.ones(len(self.counts), dtype=bool)
        for name in self.set_in.keys() & names:
            rows &= ~self.set_in[name]
        return rows

    def cell(self, row: int, column: str | None = None) -> Cell:
        return Cell(self.name, int(self.numbers[row]), column)

    def take(self, rows: Indices, counts: Floats | None = None) -> "Table":
        """Some of the rows, with other counts if those are given."""
        return replace(
            self,
            values={name: column[rows] for name, column in self.values.items()},
            positions=self.positions[rows],
            numbers=self.numbers[rows],
            counts=self.counts[rows] if counts is None else counts,
            survey=self.survey[rows],
            clusters=None if self.clusters is None else self.clusters[rows],
            set_in={name: where[rows] for name, where in self.set_in.items()},
            panel=None if self.panel is None else self.panel[rows],
            times=None if self.times is None else self.times[rows],
            periods=None if self.periods is None else self.periods[rows],
        )


def ranks(values: Floats) -> Indices:
    """Each value's place among the distinct ones. A run of equal values, such as a unit's rows, is sorted as one."""
    starts = np.flatnonzero(np.r_[True, values[1:] != values[:-1]])
    return np.unique(values[starts], return_inverse=True)[1].repeat(np.diff(starts, append=len(values)))


def commonest(values: Floats, weights: Floats | None = None) -> Floats:
    """The distinct values, from the most frequent to the least. Of two that are as frequent, the smaller is first."""
    distinct, index = np.unique(values, return_inverse=True)
    return distinct[np.argsort(-np.bincount(index, weights), kind="stable")]


def columns_of(node: Node) -> tuple[str, ...]:
    """The columns that a node's values come from."""
    return () if node.latent or node.policy else t.names_in(node.source) if node.source else (node.name,)


def wanted_columns(graph: Graph, data: Data) -> set[str]:
    given = (data.where, data.weight, data.survey, data.cluster, data.panel, data.time, data.regime)
    clauses = [term for term in (*given, *(node.censored for node in graph.nodes.values())) if term]
    return {name for node in graph.nodes.values() for name in columns_of(node)}.union(*map(t.names_in, clauses))


def require_few_levels(node: Node, domain: Domain, use: str, hint: str) -> None:
    """Raises an error if a node has too many levels for a `use` that takes a column for each."""
    if len(domain.levels) > MAX_DENSE_LEVELS:
        message = f"{node.name} has {len(domain.levels):,} levels, and {use} may have at most {MAX_DENSE_LEVELS:,}"
        raise error("limit", node.span, message, hint)
