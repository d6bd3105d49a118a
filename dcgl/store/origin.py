"""What a fit was made from, so that it is never used with anything else."""

import hashlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

import numpy as np

from dcgl.data.table import Table
from dcgl.diagnostics import listed
from dcgl.model.graph import Data, Graph
from dcgl.store.digests import of_value

_HOW_IT_IS_READ = ("path", "missing", "encoding", "sheet")
_LOOSE_BITS = np.uint64(28)


@dataclass(frozen=True)
class Origin:
    """Queries, assumptions, comments and the order of statements are no part of it."""

    nodes: dict[str, str]
    """A digest of each node's declaration."""
    structure: dict[str, str]
    options: dict[str, Any]

    @classmethod
    def of(cls, graph: Graph) -> "Origin":
        nodes = {
            name: of_value(
                replace(node, parents=tuple(sorted(node.parents)), settings=dict(sorted(node.settings.items())))
            )
            for name, node in graph.nodes.items()
        }
        clauses = {each.name: getattr(graph.data, each.name, None) for each in fields(Data) if each.name != "span"}
        structure = {f"`{name}`": each for name, each in clauses.items() if each and name not in _HOW_IT_IS_READ}
        structure |= {"the confounders": sorted(map(sorted, graph.confounders))}
        structure |= {"the open edges": sorted(map(sorted, graph.undirected))}
        options = {name: value for name, value in asdict(graph.options).items() if name not in ("level", "draws")}
        return cls(nodes, {name: of_value(each) for name, each in structure.items()}, options)

    def differences(self, now: "Origin") -> Iterator[str]:
        """What a saved fit has that the model has not now, and the reverse."""
        if added := [name for name in now.nodes if name not in self.nodes]:
            yield f"it lacks {listed(added)}"
        if removed := [name for name in self.nodes if name not in now.nodes]:
            yield f"it has {listed(removed)}"
        if changed := [name for name, each in now.nodes.items() if self.nodes.get(name, each) != each]:
            yield f"it declares {listed(changed)} otherwise"
        for name in sorted(self.structure.keys() | now.structure.keys()):
            if self.structure.get(name) != now.structure.get(name):
                yield f"it differs in {name}"
        for name, value in self.options.items():
            if now.options.get(name, value) != value:
                yield f"it has {name} = {value}, not {now.options[name]}"


def exact_digest(table: Table) -> str:
    digest = hashlib.sha256()
    for name, column in _columns(table):
        digest.update(repr(name).encode() + column.tobytes())
    return digest.hexdigest()


def loose_digest(table: Table) -> str:
    """The same for rows in any order, and for fractions that two readers of one file round differently."""
    rows = np.zeros(len(table.counts), dtype=np.uint64)
    for _, column in _columns(table):
        values = np.where(np.isnan(column), np.inf, column).astype(np.float64) + 0.0
        bits = values.view(np.uint64)
        rounded = (bits + (np.uint64(1) << _LOOSE_BITS - np.uint64(1))) >> _LOOSE_BITS << _LOOSE_BITS
        rows = _mixed(_mixed(rows ^ np.where(values == np.round(values), bits, rounded)))
    return of_value([[name for name, _ in _columns(table)], int(rows.sum()), int(_mixed(rows).sum())])


def _mixed(bits: np.ndarray) -> np.ndarray:
    return (bits ^ bits >> np.uint64(31)) * np.uint64(0xBF58476D1CE4E5B9) + np.uint64(1)


def _columns(table: Table) -> Iterator[tuple[tuple[str, str], np.ndarray]]:
    """Every array of the table, but for those that only say where a row stood."""
    for name in (each.name for each in fields(table) if each.name not in ("positions", "numbers")):
        content = getattr(table, name)
        for key, column in sorted(content.items()) if isinstance(content, dict) else [("", content)]:
            if isinstance(column, np.ndarray):
                yield (name, key), column
