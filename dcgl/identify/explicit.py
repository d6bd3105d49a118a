"""A study with its confounders as named latents, so that it is a plain directed graph."""

from dataclasses import dataclass, replace

from dcgl.data.study import Study
from dcgl.diagnostics import Span
from dcgl.model import terms as t
from dcgl.model.domains import CONTINUOUS
from dcgl.model.graph import Graph, Node


@dataclass(frozen=True)
class InputConfounder(Node):
    """A latent that is tied to inputs. They are drawn from the rows, so it is drawn given them."""

    reads_actual: tuple[str, ...] = ()
    """The inputs, read in the actual world: they are no causes of the latent, and setting them does not move it."""


def explicit(study: Study) -> Study:
    """Each confounder becomes a Normal latent of scale 1, as does a latent that has parents and no family."""
    graph = study.graph
    nodes = {
        name: replace(node, distribution=_normal(node.span, scale=1.0))
        for name, node in graph.nodes.items()
        if node.latent and node.distribution is None
    }
    domains = study.domains | dict.fromkeys(nodes, CONTINUOUS)
    nodes = graph.nodes | nodes
    latents: dict[str, Node] = {}
    for names in sorted({graph.ordered(names) for names in graph.confounders if names not in graph.joints}):
        children = [name for name in names if not (nodes[name].is_input or nodes[name].formula)]
        inputs = tuple(name for name in names if nodes[name].is_input)
        if not children or len(children) + len(inputs) < 2:
            continue
        name, span = " <-> ".join(names), nodes[children[0]].span
        while name in nodes:
            name += "'"
        latents[name] = (
            InputConfounder(name, span, distribution=_normal(span, scale=1.0), latent=True, reads_actual=inputs)
            if inputs
            else Node(name, span, distribution=_normal(span, loc=0.0, scale=1.0), latent=True)
        )
        nodes |= {child: replace(nodes[child], parents=(*nodes[child].parents, name)) for child in children}
    nodes = {name: nodes[name] for name in graph.inputs} | latents | nodes
    return replace(
        study,
        graph=replace(graph, nodes=nodes, confounders=tuple(sorted(graph.joints))),
        domains=domains | dict.fromkeys(latents, CONTINUOUS),
    )


def predictors_of(node: Node, graph: Graph) -> tuple[str, ...]:
    """What the node's conditioner reads: its parents in order, then what it is drawn given and is not caused by."""
    return graph.ordered(node.parents) + (node.reads_actual if isinstance(node, InputConfounder) else node.earlier)


def _normal(span: Span, **written: float) -> t.Distribution:
    return t.Distribution(
        "Normal", tuple((name, t.Const(value, span=span)) for name, value in written.items()), span=span
    )
