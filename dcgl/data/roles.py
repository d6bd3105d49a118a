"""Which nodes say when a row is, and whom it is about."""

from dcgl.data.table import columns_of
from dcgl.model import terms as t
from dcgl.model.graph import Graph


def is_series(graph: Graph) -> bool:
    """Whether the model's rows are one series: it has `time`, and neither `panel` nor `cluster`."""
    return bool(graph.data and graph.data.time and not (graph.data.panel or graph.data.cluster))


def time_nodes(graph: Graph) -> set[str]:
    """The nodes that the time column alone determines."""
    return _determined_by(graph.data.time if graph.data else None, graph)


def panel_nodes(graph: Graph) -> set[str]:
    """The nodes that the panel column alone determines."""
    return _determined_by(graph.data.panel if graph.data else None, graph)


def unit_nodes(graph: Graph) -> set[str]:
    """The nodes that are the panel column itself. Their values are names, so as parents they are fixed effects."""
    return _reading(graph.data.panel if graph.data else None, graph)


def period_nodes(graph: Graph) -> set[str]:
    """The nodes that are the time column itself, and stand beside a fixed effect. Each period then has an effect."""
    children = {child for name in unit_nodes(graph) for child in graph.children[name]}
    times = _reading(graph.data.time if graph.data else None, graph)
    return {name for name in times if children & {*graph.children[name]}}


def _reading(column: t.Var | None, graph: Graph) -> set[str]:
    """The nodes whose values are this column as it stands."""
    nodes = (node for node in graph.nodes.values() if not (node.formula or node.latent))
    return {node.name for node in nodes if (node.source or t.Var(node.name, span=node.span)) == column}


def _determined_by(column: t.Var | None, graph: Graph) -> set[str]:
    """The nodes that are computed from this column and from nothing else."""
    random = (node for node in graph.nodes.values() if not node.formula)
    read = {node.name for node in random if column and columns_of(node) == (column.name,)}
    return {name for name in graph.descendants(read) if graph.sources([name]) <= read}


def group_nodes(graph: Graph, treatment: str) -> list[str]:
    """In repeated cross-sections, the nodes that say which group a row is in: the treatment's parents but the time."""
    parents = graph.sources(graph.nodes[treatment].parents)
    return sorted(parents - time_nodes(graph)) if parents & time_nodes(graph) else []
