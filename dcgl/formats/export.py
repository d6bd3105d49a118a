"""A diagram as DOT, dagitty, GML or Mermaid. Whatever a name holds, it stays text."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from dcgl.formats.diagram import Diagram
from dcgl.formats.drawing import UNOBSERVED

Attributes = Mapping[str, object]

_EDGES: dict[str, Attributes] = {"->": {}, "<->": {"dir": "both", "style": "dashed"}, "--": {"dir": "none"}}
_LAGGED = {"color": "#b5651d", "fontcolor": "#b5651d", "fontname": "Helvetica", "fontsize": 9, "constraint": "false"}
_LINKS = {"->": "-->", "<->": "<-.->", "--": "---"}


@dataclass(frozen=True)
class DotStyle:
    """Graphviz attributes: of the graph, of every node and edge, and of single ones. Values are plain text."""

    graph: Attributes = field(default_factory=dict)
    node: Attributes = field(default_factory=dict)
    edge: Attributes = field(default_factory=dict)
    nodes: Mapping[str, Attributes] = field(default_factory=dict)
    edges: Mapping[tuple[str, str, str], Attributes] = field(default_factory=dict)
    """Keyed as in `Diagram.edges`."""


def to_dot(diagram: Diagram, style: DotStyle | None = None) -> str:
    diagram, style = diagram.with_lagged_arrows(), style or DotStyle()
    defaults = {"graph": style.graph, "node": style.node, "edge": style.edge}
    lines = ['node [label="\\N"]']  # the default of `dot`, though not of the Graphviz library
    lines += [kind + _bracket(attributes) for kind, attributes in defaults.items() if attributes]
    for name in diagram.nodes:
        attrs = dict.fromkeys(_marks(diagram, name), "true")
        attrs |= {"style": "dashed"} if name in diagram.latent else {}
        attrs |= {"label": name} if "&" in name or name.startswith("%") else {}
        lines.append(_quoted(name) + _bracket({**attrs, **style.nodes.get(name, {})}))
    for a, kind, b in diagram.edges:
        lines.append(f"{_quoted(a)} -> {_quoted(b)}" + _bracket({**_EDGES[kind], **style.edges.get((a, kind, b), {})}))
    for a, b, label in diagram.lagged:
        lines.append(f"{_quoted(a)} -> {_quoted(b)}" + _bracket({**_LAGGED, "label": label}))
    return _block("digraph {", (f"{line};" for line in lines), "}")


def to_dagitty(diagram: Diagram) -> str:
    def word(name: str) -> str:
        if name in ("graph", "node"):
            return f'"{name} "'  # dagitty refuses these two names, even in quotes
        return (
            name if re.fullmatch(r"(?!(?i:edge|graph|node|subgraph)$)[A-Za-z_]\w*", name, re.ASCII) else _quoted(name)
        )

    marks = {name: ",".join(_marks(diagram, name)) for name in diagram.nodes}
    nodes = [f"{word(name)} [{marks[name]}]" if marks[name] else word(name) for name in diagram.nodes]
    edges = [f"{word(a)} {kind} {word(b)}" for a, kind, b in diagram.edges]
    return _block("pdag {" if diagram.undirected else "dag {", nodes + edges, "}")


def to_gml(diagram: Diagram) -> str:
    """GML has one kind of edge. So `<->` becomes a latent node, and `--` an arrow each way; both are marked."""
    whole = diagram.with_causes_of(diagram.bidirected)
    ids = {name: number for number, name in enumerate(whole.nodes)}
    lines = ["directed 1"]
    for name, number in ids.items():
        label = re.sub(r'[^ -~]|["&]', lambda match: f"&#{ord(match[0])};", name)
        marks = ['observed "no"' if role == "latent" else f"{role} 1" for role in _marks(whole, name)]
        marks += ["confounder 1"] if number >= len(diagram.nodes) else []
        lines.append(" ".join([f'node [ id {number} label "{label}"', *marks, "]"]))
    lines += [f"edge [ source {ids[a]} target {ids[b]} ]" for a, b in whole.arrows]
    both_ways = [ends for pair in whole.undirected for ends in (pair, pair[::-1])]
    lines += [f"edge [ source {ids[a]} target {ids[b]} undirected 1 ]" for a, b in both_ways]
    return _block("graph [", lines, "]")


def to_mermaid(diagram: Diagram) -> str:
    diagram = diagram.with_lagged_arrows()
    ids = {name: f"n{number}" for number, name in enumerate(diagram.nodes)}
    lines = []
    for name in diagram.nodes:
        label = re.sub(r"[^\w ]|(?<![^\W_])_|_(?![^\W_])", lambda match: f"#{ord(match[0])};", name)
        lines.append(f'{ids[name]}(["{label}"]):::latent' if name in diagram.latent else f'{ids[name]}["{label}"]')
    lines += [f"{ids[a]} {_LINKS[kind]} {ids[b]}" for a, kind, b in diagram.edges]
    lines += [f'{ids[a]} -->|"{label}"| {ids[b]}' for a, b, label in diagram.lagged]
    lines += ["classDef latent stroke-dasharray: 5 5"] if diagram.latent else []
    return _block("flowchart LR", lines)


WRITERS: dict[str, Callable[[Diagram], str]] = {
    ".dot": to_dot, ".gv": to_dot, ".dagitty": to_dagitty, ".gml": to_gml, ".mmd": to_mermaid,
}  # fmt: skip


def _marks(diagram: Diagram, name: str) -> list[str]:
    """The node's roles, and `observed` if an import would otherwise take it for a latent by its name."""
    misleading = name not in diagram.latent and UNOBSERVED.search(name)
    return [*diagram.roles(name), "observed"] if misleading else diagram.roles(name)


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'


def _bracket(attributes: Attributes) -> str:
    """Graphviz reads `&lt;` in a label as an entity, so there `&` is escaped too."""
    texts = {key: str(value).replace("&", "&amp;" if "label" in key else "&") for key, value in attributes.items()}
    return f" [{', '.join(f'{key}={_quoted(text)}' for key, text in texts.items())}]" if texts else ""


def _block(head: str, lines: Iterable[str], *foot: str) -> str:
    return "\n".join([head, *(f"  {line}" for line in lines), *foot, ""])
