"""Adjustment sets, by the back-door criterion."""

from collections.abc import Hashable

from dcgl.model.graph import Graph, closure


def adjustment_set(graph: Graph, causes: set[str], effects: set[str], given: set[str]) -> tuple[str, ...] | None:
    """A minimal set that, with `given`, blocks every back-door path from the causes to the effects, if any does."""
    downstream = graph.descendants(causes)
    if given & downstream:
        return None
    parents = _back_door_graph(graph, causes)
    usable = {name for name in graph.ancestors(causes | effects | given) - downstream if not graph.nodes[name].latent}
    nearest = {parent for cause in causes for parent in graph.nodes[cause].parents} & usable

    def blocks(chosen: set[str]) -> bool:
        return _separated(parents, causes, effects - chosen - given, chosen | given)

    for chosen in (nearest - given, usable - given):
        if blocks(chosen):
            for name in graph.ordered(chosen):
                chosen = chosen - {name} if blocks(chosen - {name}) else chosen
            return graph.ordered(chosen)
    return None


def _back_door_graph(graph: Graph, causes: set[str]) -> dict[Hashable, list[Hashable]]:
    """Each node's parents, without the arrows out of the causes, and with a hidden parent for each confounded set."""
    parents: dict[Hashable, list[Hashable]] = {
        name: [parent for parent in node.parents if parent not in causes] for name, node in graph.nodes.items()
    }
    for hidden, names in enumerate((graph.inputs, *graph.confounders)):
        parents[hidden] = []
        for name in names:
            parents[name].append(hidden)
    return parents


def _separated(parents: dict[Hashable, list[Hashable]], a: set[str], b: set[str], given: set[str]) -> bool:
    """d-separation, as separation in the moral graph of the ancestors. A family stands in for its marriages."""
    neighbours: dict[Hashable, list[Hashable]] = {name: [] for name in a}
    for child in closure(a | b | given, parents.__getitem__):
        members = [each for each in (child, *parents[child]) if each not in given]
        neighbours[(child,)] = members
        for member in members:
            neighbours.setdefault(member, []).append((child,))
    return not closure(a, neighbours.__getitem__) & b
