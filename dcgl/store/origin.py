"""What a fit was made from, so that it is never used with anything else."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

import numpy as np

from dcgl.data.table import Table
from dcgl.diagnostics import listed
from dcgl.model import terms as t
from dcgl.model.graph import Data, Graph, Node, Policy
from dcgl.model.options import Options
from dcgl.store.digests import has_default

_HOW_IT_IS_READ = ("path", "missing", "encoding", "sheet")
_LOOSE_BITS = np.uint64(28)
_COLUMNS = ("values", "counts", "survey", "clusters", "set_in", "panel", "times")
"""The arrays of a table that a saved fit is tied to."""
_DECLARATIONS = {
    Node: "Node name span parents distribution formula source latent settings earlier",
    Policy: "Policy treatment value control share depth",
    t.Const: "Const value",
    t.Var: "Var name",
    t.Lag: "Lag name node periods",
    t.Param: "Param name",
    t.Op: "Op name args",
    t.Vector: "Vector items",
    t.Lookup: "Lookup args keys values",
    t.Keys: "Keys rows",
    t.Distribution: "Distribution family written levels spike parts settings",
}
"""For each part of a declaration, the tag and then the attributes that its digest lists. Saved fits hold these
digests, so a tag and the order of its attributes never change. Rename an attribute here as it is renamed there."""


@dataclass(frozen=True)
class Origin:
    """Digests of the model that was fitted. Queries, assumptions, comments and the order of statements are left out."""

    nodes: dict[str, str]
    """A digest of each node's declaration."""
    structure: dict[str, str]
    options: dict[str, Any]

    @classmethod
    def of(cls, graph: Graph) -> "Origin":
        nodes = {
            name: _digest(
                replace(node, parents=tuple(sorted(node.parents)), settings=dict(sorted(node.settings.items())))
            )
            for name, node in graph.nodes.items()
        }
        clauses = {field.name: getattr(graph.data, field.name, None) for field in fields(Data) if field.name != "span"}
        structure = {f"`{name}`": clause for name, clause in clauses.items() if clause and name not in _HOW_IT_IS_READ}
        structure |= {"the confounders": sorted(map(sorted, graph.confounders))}
        structure |= {"the open edges": sorted(map(sorted, graph.undirected))}
        return cls(nodes, {name: _digest(part) for name, part in structure.items()}, _fit_options(graph.options))

    def differences(self, now: "Origin") -> Iterator[str]:
        """What a saved fit has that the model has not now, and the reverse."""
        if added := [name for name in now.nodes if name not in self.nodes]:
            yield f"it lacks {listed(added)}"
        if removed := [name for name in self.nodes if name not in now.nodes]:
            yield f"it has {listed(removed)}"
        if changed := [name for name, digest in now.nodes.items() if self.nodes.get(name, digest) != digest]:
            yield f"it declares {listed(changed)} otherwise"
        for name in sorted(self.structure.keys() | now.structure.keys()):
            if self.structure.get(name) != now.structure.get(name):
                yield f"it differs in {name}"
        for name, value in (_fit_options(Options()) | self.options).items():
            if now.options.get(name, value) != value:
                yield f"it has {name} = {value}, not {now.options[name]}"


def _fit_options(options: Options) -> dict[str, Any]:
    return {name: value for name, value in asdict(options).items() if name not in ("level", "draws")}


def _digest(value: Any) -> str:
    """A digest that stays the same from one version of dcgl to the next."""
    return hashlib.sha256(json.dumps(value, default=_declared).encode()).hexdigest()


def _declared(part: Any) -> list[Any]:
    """A part of a declaration as a list. A field that is not declared counts only where it is not at its default."""
    tag, *names = _DECLARATIONS[type(part)].split()
    others = [field.name for field in fields(part) if field.compare and field.name not in names]
    added = [[name, getattr(part, name)] for name in others if not has_default(part, name)]
    return [tag, *(None if name == "span" else getattr(part, name) for name in names), *added]


def exact_digest(table: Table) -> str:
    """A digest of every array of the table, but for those that only say where a row stood."""
    digest = hashlib.sha256()
    names = [field.name for field in fields(table) if field.name not in ("positions", "numbers")]
    for name, column in _columns(table, names):
        digest.update(repr(name).encode() + column.tobytes())
    return digest.hexdigest()


def loose_digest(table: Table) -> str:
    """A digest of the table that ignores the order of its rows, and the last bits, which two readers may differ in."""
    rows = np.zeros(len(table.counts), dtype=np.uint64)
    columns = list(_columns(table, _COLUMNS))
    for _, column in columns:
        values = np.where(np.isnan(column), np.inf, column).astype(np.float64) + 0.0
        bits = values.view(np.uint64)
        rounded = (bits + (np.uint64(1) << _LOOSE_BITS - np.uint64(1))) >> _LOOSE_BITS << _LOOSE_BITS
        rows = _mixed(_mixed(rows ^ np.where(values == np.round(values), bits, rounded)))
    return _digest([[name for name, _ in columns], int(rows.sum()), int(_mixed(rows).sum())])


def _mixed(bits: np.ndarray) -> np.ndarray:
    return (bits ^ bits >> np.uint64(31)) * np.uint64(0xBF58476D1CE4E5B9) + np.uint64(1)


def _columns(table: Table, names: Iterable[str]) -> Iterator[tuple[tuple[str, str], np.ndarray]]:
    """The arrays in these fields of the table, each with its field and its node."""
    for name in names:
        content = getattr(table, name)
        for key, column in sorted(content.items()) if isinstance(content, dict) else [("", content)]:
            if isinstance(column, np.ndarray):
                yield (name, key), column
