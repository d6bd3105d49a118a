"""A model's graph as a picture, with the part that is to blame for a refusal in red."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from textwrap import fill

from dcgl.diagnostics import Source, Span, error, in_natural_order, listed
from dcgl.formats.diagram import Diagram, fresh
from dcgl.formats.export import DotStyle, to_dot
from dcgl.model.build import Program
from dcgl.model.graph import Graph, closure
from dcgl.planner.answer import AnswerData
from dcgl.report.tables import printable

PICTURES = (".svg", ".png", ".pdf")
MAX_PARTS = 5_000
"""Nodes and edges together."""
MIN_BUNDLE = 6
_CURVED_UP_TO = 300
_LAYERED_UP_TO = 5_000

_RED, _FONT = "#c4271c", "Helvetica"
_NODE = {
    "shape": "box", "style": "rounded,filled", "fillcolor": "#eaf2f8", "color": "#3d5a73", "fontcolor": "#22262c",
    "fontname": _FONT, "fontsize": 12, "height": 0.36, "width": 0.5, "margin": "0.14,0.06",
}  # fmt: skip
_EDGE = {"color": "#5b6470", "arrowsize": 0.7}
_LATENT = {"shape": "ellipse", "style": "dashed,filled", "fillcolor": "white", "margin": "0.04,0.04"}
_BLAMED = {"color": _RED, "penwidth": 2}


def diagram_of(program: Program) -> Diagram:
    return Diagram.of(program.graph, program.scope.declared, program.queries)


def blamed(answers: Iterable[AnswerData]) -> list[AnswerData]:
    """The answers whose culprits a picture shows: the refused, or if there are none, the bounded."""
    named = [answer for answer in answers if answer.culprit]
    return [answer for answer in named if answer.verdict == "refused"] or named


def styled_dot(program: Program, answers: Sequence[AnswerData] = ()) -> str:
    """The picture's DOT, with every node on its own so that other tools can read it."""
    diagram = diagram_of(program)
    return to_dot(diagram, _style(program, diagram, answers, {}, captioned=True))


def picture(program: Program, kind: str, answers: Sequence[AnswerData] = (), captioned: bool = True) -> bytes:
    """`kind` is svg, png or pdf. The culprits of `answers` are highlighted. It needs the optional pygraphviz."""
    culprits = {name for answer in answers for name in answer.culprit}
    diagram, bundles = _bundled(diagram_of(program).with_lagged_arrows(), culprits)
    if len(diagram.nodes) + len(diagram.edges) > MAX_PARTS:
        message = f"a picture can hold {MAX_PARTS:,} nodes and edges, and this graph has more"
        raise error("limit", Span(program.graph.source), message, "export it instead, as .dot or .gml")
    try:
        from pygraphviz import AGraph
    except ImportError:
        message = "the graph is not drawn, since that needs pygraphviz: pip install pygraphviz"
        hint = "without it, export the graph as .dot or .mmd, for Graphviz or Mermaid to draw"
        raise error("not-installed", Span(Source(program.graph.source.name, "")), message, hint) from None

    style = _style(program, diagram, answers, bundles, captioned)
    layered = _layers_crossed(program.graph, diagram) <= _LAYERED_UP_TO
    pixels = {"dpi": 200, "size": "30,30"} if kind == "png" else {}
    springs = {} if layered else {"overlap": "scale", "splines": "line", "outputorder": "edgesfirst"}
    style = replace(style, graph={**style.graph, **pixels, **springs})
    with _quiet_fonts():
        return AGraph(string=printable(to_dot(diagram, style))).draw(format=kind, prog="dot" if layered else "sfdp")


def _layers_crossed(graph: Graph, diagram: Diagram) -> int:
    """The time that a layered drawing takes grows fast with this."""
    depth: dict[str, int] = defaultdict(int)
    for name, node in graph.nodes.items():
        depth[name] = max((depth[parent] + 1 for parent in node.parents), default=0)
    return sum(abs(depth[a] - depth[b]) for a, _, b in diagram.edges)


@contextmanager
def _quiet_fonts() -> Iterator[None]:
    """Graphviz's own copy of fontconfig complains, past Python, of a system's newer settings."""
    original = os.dup(2)
    try:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
            yield
    finally:
        os.dup2(original, 2)
        os.close(original)


def _bundled(diagram: Diagram, apart: Collection[str]) -> tuple[Diagram, dict[str, list[str]]]:
    """Many inputs with the same children share one box, since their arrows would hide all the others."""
    children, alike = defaultdict(list), defaultdict(list)
    for parent, child in diagram.arrows:
        children[parent].append(child)
    tied = {child for _, child in diagram.arrows}.union(*diagram.bidirected, *diagram.undirected, apart)
    tied.update(name for arrow in diagram.lagged for name in arrow[:2])
    for name in diagram.nodes:
        if name not in tied and not diagram.roles(name):
            alike[frozenset(children[name])].append(name)
    bundles = {fresh(f"{names[0]} …", diagram.nodes): names for names in alike.values() if len(names) >= MIN_BUNDLE}
    box = {name: bundle for bundle, names in bundles.items() for name in names}
    nodes = dict.fromkeys(box.get(name, name) for name in diagram.nodes)
    arrows = dict.fromkeys((box.get(parent, parent), child) for parent, child in diagram.arrows)
    return replace(diagram, nodes=tuple(nodes), arrows=tuple(arrows)), bundles


def _style(
    program: Program, diagram: Diagram, answers: Sequence[AnswerData], bundles: dict[str, list[str]], captioned: bool
) -> DotStyle:
    nodes: dict[str, dict[str, object]] = defaultdict(dict)
    edges: dict[tuple[str, str, str], dict[str, object]] = defaultdict(dict)
    for name in diagram.latent:
        nodes[name] |= _LATENT
    for name, node in program.graph.nodes.items():
        nodes[name] |= {"peripheries": 2} if node.formula else {}
    for name, names in bundles.items():
        label = ", ".join(in_natural_order(names))
        nodes[name] |= {"label": fill(label, max(26, int(6 * len(names) ** 0.5)), break_long_words=False)}
    joined = set(map(frozenset, diagram.arrows))
    for a, b in diagram.bidirected:
        bow = {"tailport": "n", "headport": "n"} if {a, b} in joined else {}
        edges[a, "<->", b] |= {"constraint": "false", "minlen": 2, **bow}
    for answer in answers:
        culprit = _with_hidden_causes(diagram, set(answer.culprit))
        for name in culprit:
            nodes[name] |= _BLAMED | {"fillcolor": "#fdecea"}
        for a, kind, b in diagram.edges:
            edges[a, kind, b] |= _BLAMED if {a, b} <= culprit else {}

    crowding = len(diagram.edges) / max(1, len(diagram.nodes))
    graph: dict[str, object] = {"rankdir": "LR", "nodesep": 0.3, "pad": 0.12}
    graph["ranksep"] = round(min(1.5, max(0.45, 0.5 * crowding)), 2)
    if len(diagram.edges) > _CURVED_UP_TO:
        graph |= {"splines": "line", "nslimit": 1, "mclimit": 0.2}
    if answers and captioned:
        queries = listed((answer.name for answer in answers), 4)
        label = f"\nin red: why {queries} {'is' if len(answers) == 1 else 'are'} {answers[0].verdict}"
        graph |= {"label": label, "fontname": _FONT, "fontsize": 10, "fontcolor": _RED}
    return DotStyle(graph, _NODE, _EDGE, nodes, edges)


def _with_hidden_causes(diagram: Diagram, culprit: set[str]) -> set[str]:
    """The nodes, and the latents that join two of them."""
    hidden = defaultdict(list)
    for parent, child in diagram.arrows:
        if parent in diagram.latent:
            hidden[child].append(parent)
    behind = {name: closure(hidden[name], hidden.__getitem__) for name in culprit}
    causes = set().union(*behind.values())
    shared = {cause for cause in causes if sum(cause in latents for latents in behind.values()) >= min(2, len(culprit))}
    return culprit | {cause for cause in causes if shared & closure([cause], hidden.__getitem__)}
