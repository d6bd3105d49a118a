"""Districts: sets of nodes that something unseen ties together, so that none can be fitted on its parents alone.

A latent ties its children, and `where` ties the ancestors of what it reads. The data's distribution still factorises if
each node is conditioned on the earlier nodes of its district and on their parents (Tian and Pearl, 2002).
"""

from collections.abc import Iterable
from dataclasses import dataclass

from dcgl.data.study import Study
from dcgl.model.graph import Graph, closure


@dataclass(frozen=True)
class Districts:
    confounded: frozenset[str]
    """Latents, and the nodes next to a latent or a confounder, wherever any of them is learned."""
    selected: frozenset[str]
    """The random nodes, other than inputs, that `where` reads or that are upstream of what it reads."""
    unseen: frozenset[str]
    ties: dict[str, frozenset[str]]
    """The district of each node that is in one. The inputs always share one."""
    predictors: dict[str, tuple[str, ...]]
    """What the conditioner of each learned node reads."""


def districts_of(study: Study) -> Districts:
    graph = study.graph
    unseen = _unseen(graph)
    groups = [set(names) for names in graph.confounders] + [{name, *graph.children[name]} for name in unseen]
    confounded = [group for group in _merged(groups) if any(graph.nodes[name].is_learned for name in group)]
    upstream = {name for name in graph.ancestors(study.selected) if not graph.nodes[name].formula}
    selected = upstream - set(graph.inputs)
    groups = [*confounded, set(graph.inputs), selected]
    ties = {name: frozenset(group) for group in _merged(groups) for name in group}

    predictors = {}
    for name, node in graph.nodes.items():
        if node.is_written or node.is_input or name in unseen:
            continue
        district = ties.get(name, frozenset())
        earlier = {other for other in district if graph.order[other] < graph.order[name] and other not in unseen}
        reached = closure([name, *earlier], lambda each: [p for p in graph.nodes[each].parents if p in unseen])
        pillow = earlier.union(*(graph.nodes[each].parents for each in reached))
        if district & selected:
            pillow |= upstream.intersection(graph.inputs)
        recorded = [each for each in pillow - unseen - {name} if study.table is None or each in study.table.values]
        predictors[name] = graph.ordered(recorded if district else node.parents)
    return Districts(frozenset().union(*confounded), frozenset(selected), frozenset(unseen), ties, predictors)


def _unseen(graph: Graph) -> set[str]:
    """The latents, and the deterministic nodes that are computed from any."""
    latents = [name for name, node in graph.nodes.items() if node.latent]
    return closure(latents, lambda name: [child for child in graph.children[name] if graph.nodes[child].formula])


def _merged(groups: Iterable[set[str]]) -> list[set[str]]:
    merged: list[set[str]] = []
    for group in groups:
        merged = [each for each in merged if not each & group] + [
            group.union(*(each for each in merged if each & group))
        ]
    return merged
