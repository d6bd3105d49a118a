"""Censored nodes. A table holds one's recorded values, and beside them an indicator of where they are censored."""

from collections.abc import Iterable, Mapping
from functools import reduce
from operator import or_
from typing import Any

from dcgl.model.domains import Domain
from dcgl.model.graph import Graph
from dcgl.model.printer import show_level


def indicator_of(name: str) -> str:
    """The name of the column that is 1 where the node is censored. No node's name holds a backtick."""
    return f"`{name}` censored"


def censored_in(columns: Mapping[str, Any], names: Iterable[str]) -> Any:
    """The mask of rows in which any of these nodes is censored, for NumPy or torch columns.

    Where there is no indicator, as in rows that were drawn from the model, the values are true ones.
    """
    some = next(iter(columns.values()))
    indicators = (columns[column] for column in map(indicator_of, names) if column in columns)
    return reduce(or_, (indicator == 1 for indicator in indicators), some < some)


def censored_above(graph: Graph, names: Iterable[str]) -> tuple[str, ...]:
    """The censored nodes among these and their ancestors."""
    censored = {name for name, node in graph.nodes.items() if node.censored}
    return graph.ordered(censored & graph.ancestors(graph.nodes.keys() & set(names))) if censored else ()


def hiding(graph: Graph, names: Iterable[str]) -> tuple[str, ...]:
    """The censored nodes that leave any of these unknown: those upstream of them."""
    return censored_above(graph, (parent for name in names for parent in graph.nodes[name].parents))


def past(domain: Domain, value: float) -> float:
    """The least value that is greater than this one, as nearly as arithmetic allows."""
    return value + (1 if domain.kind == "discrete" else 1e-9 * (abs(value) or 1))


def last_follow_up(name: str, domain: Domain) -> str:
    """A node's last follow-up, as messages name it."""
    assert domain.follow_up is not None
    return f"the last follow-up of {name}, at {show_level(float(f'{domain.follow_up:.6g}'))}"
