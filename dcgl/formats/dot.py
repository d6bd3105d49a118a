"""A graph in Graphviz's DOT, or in dagitty's dialect of it."""

import re
from dataclasses import dataclass, field
from html import unescape
from itertools import product

from lark import Token

from dcgl.diagnostics import Log, Source, Span, error
from dcgl.formats.drawing import MAX_EDGES, Drawing, edge_kind
from dcgl.formats.parsing import Tree, parse, span_of

MAX_NESTING = 100

Attributes = dict[str, str]

_GRAPHVIZ = re.compile(r"(?>\s|(?://|#)[^\n]*|/\*[\s\S]*?\*/)*+(?:strict\s+)?(?:di)?graph\b(?!\s*\[)", re.I)
_DAGITTY_ROLES = {
    "l": "latent", "u": "latent", "e": "exposure", "source": "exposure", "o": "outcome", "target": "outcome",
    "a": "adjusted", "s": "selected",
}  # fmt: skip
_ESCAPES = {"\\": "\\", '"': '"', "\n": "", "n": "\n", "l": "\n", "r": "\n"}


def from_dot(source: Source, log: Log) -> Drawing:
    """The first word tells the dialect. In dagitty a comma only separates; in Graphviz it makes a list of nodes."""
    graphviz = bool(_GRAPHVIZ.match(source.text))
    tree = parse(source, "DOT") if graphviz else parse(source, "DOT", "dagitty", "%ignore _COMMA\n")
    if tree.children and isinstance(head := tree.children[0], Token):
        if kind := re.match(r"(strict\s+)?(mag|pag)", head, re.I):
            message = f"an arrow of a {kind[2].upper()} may also hide a common cause, so it is no causal diagram yet"
            raise error("format", span_of(source, head), message, "add <-> wherever one may be, and write `dag` here")
        tree = tree.children[1]
    reader = _DotReader(source, graphviz)
    reader.group(tree, {"node": {}, "edge": {}, "graph": {}} if graphviz else {"graph": {}}, 0)
    return reader.drawing(log)


def _text(token: Token) -> str:
    if token.type in ("HTML", "HTML_ID"):
        return re.sub(r"<[^<>]*>", "", re.sub(r"(?i)<br[^<>]*>", " ", token[1:-1]))
    if token.type != "STRING":
        return str(token)
    joined = "".join(re.findall(r'"((?:[^"\\]|\\[\s\S])*)"', token))
    return re.sub(r"\\([\s\S])", lambda match: _ESCAPES.get(match[1], match[0]), joined)


def _kind(symbol: str, attributes: Attributes) -> str:
    """The edge as Graphviz draws it."""
    if symbol not in ("->", "--"):
        return symbol
    direction = attributes.get("dir", "forward" if symbol == "->" else "none")
    tail = attributes.get("arrowtail", "normal") if direction in ("back", "both") else "none"
    head = attributes.get("arrowhead", "normal") if direction in ("forward", "both") else "none"
    return edge_kind(tail, head)


@dataclass
class _DotReader:
    source: Source
    graphviz: bool
    nodes: dict[str, tuple[Span, Attributes]] = field(default_factory=dict)
    edges: list[tuple[str, str, str, Span]] = field(default_factory=list)

    def group(self, tree: Tree, inherited: dict[str, Attributes], depth: int) -> list[str]:
        """Reads the statements in a pair of braces, and gives the nodes that they name."""
        if depth > MAX_NESTING:
            raise error("limit", span_of(self.source, tree), f"braces nest more than {MAX_NESTING} deep")
        defaults, members = dict(inherited), []
        for statement in (child for child in tree.children if child.data == "chain"):
            lists = [part for part in statement.children if getattr(part, "data", None) == "attributes"]
            pairs = [entry.children for part in lists for entry in part.children]
            attributes = {_text(key).lower(): _text(value[0]) if value else "true" for key, *value in pairs}
            parts = statement.children[: len(statement.children) - len(lists)]
            first = parts[0].children[0]
            if len(parts) == 1 and isinstance(first, Token) and first.lower() in defaults:
                defaults[first.lower()] = defaults[first.lower()] | attributes
                continue
            ends = [
                [name for item in end.children for name in self._member(item, defaults, depth)] for end in parts[::2]
            ]
            members += [name for end in ends for name in end]
            for name in ends[0] if len(ends) == 1 else ():
                self.nodes[name][1].update(attributes)
            self._join(ends, parts, defaults.get("edge", {}) | attributes)
        return list(dict.fromkeys(members))

    def _member(self, part: Token | Tree, defaults: dict[str, Attributes], depth: int) -> list[str]:
        if not isinstance(part, Token):
            return self.group(part, defaults, depth + 1)
        self.nodes.setdefault(_text(part), (span_of(self.source, part), dict(defaults.get("node", {}))))
        return [_text(part)]

    def _join(self, ends: list[list[str]], parts: list[Tree], attributes: Attributes) -> None:
        for index in range(1, len(ends)) if "invis" not in attributes.get("style", "") else ():
            left, symbol, right = parts[2 * index - 2 : 2 * index + 1]
            span = Span(self.source, span_of(self.source, left).start, span_of(self.source, right).end)
            if len(self.edges) + len(ends[index - 1]) * len(ends[index]) > MAX_EDGES:
                raise error("limit", span, f"the graph has over {MAX_EDGES:,} edges")
            kind = _kind(str(symbol), attributes)
            self.edges += [(a, kind, b, span) for a, b in product(ends[index - 1], ends[index])]

    def drawing(self, log: Log) -> Drawing:
        """If the identifiers are only numbers, a node is called by its `name`, as igraph writes it, or its `label`."""
        drawing, names = Drawing(self.source, log), {}
        joined = {end for a, _, b, _ in self.edges for end in (a, b)}
        numbered = all(re.fullmatch(r"(?i)(n|node)?[_-]?\d+", key) for key in self.nodes)
        aliases = {} if self.graphviz else _DAGITTY_ROLES
        for key, (span, written) in self.nodes.items():
            if "invis" in written.get("style", "") and key not in joined:
                continue
            attributes = {aliases.get(attribute, attribute): value for attribute, value in written.items()}
            attributes["label"] = unescape(attributes.get("label", "")).replace("\\N", key)
            name = attributes.get("name") or attributes["label"] or key
            names[key] = drawing.node(name if numbered else key, span, attributes)
        for a, kind, b, span in self.edges:
            with log.catching():
                drawing.edge(names[a], kind, names[b], span)
        return drawing
