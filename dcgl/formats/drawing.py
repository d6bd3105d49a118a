"""What a graph file draws, and whether that is a causal diagram."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from dcgl.diagnostics import Log, Source, Span, error
from dcgl.formats.diagram import Diagram, Pair
from dcgl.formats.model_text import written
from dcgl.model.graph import closure, cycle_in

MAX_EDGES = 100_000
UNOBSERVED = re.compile("unobserved|unmeasured", re.I)
"""In a name or a label, these words say that a node is a latent. DoWhy calls its own "Unobserved Confounders"."""

_ROLES = {
    "latent": "latent", "unobserved": "latent", "exposure": "exposure", "treatment": "exposure", "outcome": "outcome",
    "adjusted": "adjusted", "selected": "selected",
}  # fmt: skip
"""The role that each attribute of a node gives it."""
_NO = ("no", "false", "0")
_KINDS = {(False, True): "->", (True, False): "<-", (True, True): "<->", (False, False): "--"}


def edge_kind(tail: str, head: str) -> str:
    """The symbol of an edge that is drawn with these shapes at its ends. An end with no shape is "none"."""
    return "@-@" if "odot" in (tail, head) else _KINDS[tail != "none", head != "none"]


@dataclass
class Drawing:
    """The nodes and edges of a graph file, each with its place in the text. `diagram` checks them."""

    source: Source
    log: Log
    nodes: dict[str, Span] = field(default_factory=dict)
    roles: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    edges: dict[tuple[str, str, str], Span] = field(default_factory=dict)
    """Keyed as in `Diagram.edges`."""
    labels: dict[str, str] = field(default_factory=dict)

    @staticmethod
    def name(text: str) -> str:
        """The text as a node's name: in composed form, with single spaces."""
        return " ".join(unicodedata.normalize("NFC", text).split())

    def node(self, text: str, span: Span, attributes: Mapping[str, str]) -> str:
        """Adds a node with the roles that its attributes give it, and returns its name."""
        name, label = self.name(text), self.name(attributes.get("label", ""))
        if not name or "`" in name:
            raise error("name", span, "a name cannot be empty or hold a backtick")
        if name in self.nodes:
            raise error("duplicate", span, f"two nodes are called {name}")
        if label not in ("", name):
            self.labels[name] = label
        roles = {_ROLES[key] for key, value in attributes.items() if key in _ROLES and value.lower() not in _NO}
        if attributes.get("observed", "yes").lower() in _NO:
            roles.add("latent")
        looks = re.search("dashed|dotted", attributes.get("style", "")) or UNOBSERVED.search(f"{name} {label}")
        if looks and attributes.keys().isdisjoint(("latent", "unobserved", "observed")):
            roles.add("latent")
            message = f"{name} is drawn as {looks[0].lower()}, so it is taken for a latent"
            self.log.warn("assumed-latent", span, message, "if it has a column, declare it with `node`")
        self.nodes[name], self.roles[name] = span, roles
        return name

    def edge(self, a: str, kind: str, b: str, span: Span) -> None:
        if "@" in kind:
            message = "a circle on an edge leaves open whether there is a hidden cause, which a model must say"
            raise error("edge", span, message, f"choose ->, <-> or -- between {a} and {b}; -> with <-> is the safest")
        if a == b:
            raise error("cycle", span, f"{a} has an edge to itself", "feedback needs a node for each time")
        a, kind, b = (b, "->", a) if kind == "<-" else (a, kind, b)
        if kind == "->" or (b, kind, a) not in self.edges:
            self.edges.setdefault((a, kind, b), span)

    def having(self, role: str) -> list[str]:
        return [name for name in self.nodes if role in self.roles[name]]

    def pairs(self, kind: str) -> tuple[Pair, ...]:
        return tuple((a, b) for a, mark, b in self.edges if mark == kind)

    def diagram(self) -> Diagram:
        if not self.nodes:
            raise error("syntax", Span(self.source), "this file draws no node")
        if len(self.edges) > MAX_EDGES:
            raise error("limit", Span(self.source), f"the graph has over {MAX_EDGES:,} edges")
        self._check_acyclic()
        for a, b in self.pairs("--"):
            if (a, "->", b) in self.edges or (b, "->", a) in self.edges:
                self.log.error("edge", self.edges[a, "--", b], f"{a} and {b} have an arrow, and also an edge with none")
            elif hidden := [name for name in (a, b) if "latent" in self.roles[name]]:
                self.log.error("edge", self.edges[a, "--", b], f"{hidden[0]} is latent, so its edges need a direction")
        for name, span in self.nodes.items():
            if {"exposure", "outcome"} <= self.roles[name]:
                self.log.error("roles", span, f"{name} is marked as both the exposure and the outcome")
        self.log.stop_if_failed()
        if len(self.nodes) > 1 and not self.edges:
            self.log.warn("no-edges", Span(self.source), "this file draws no edge, so no node affects another")
        self._warn_of_adjustments()
        latent, exposures, outcomes = (frozenset(self.having(role)) for role in ("latent", "exposure", "outcome"))
        edges = self.pairs("->"), self.pairs("<->"), self.pairs("--")
        return Diagram(tuple(self.nodes), *edges, latent, exposures, outcomes)

    def _neighbours(self, upstream: bool) -> dict[str, list[str]]:
        neighbours: dict[str, list[str]] = {name: [] for name in self.nodes}
        for cause, effect in self.pairs("->"):
            neighbours[effect if upstream else cause].append(cause if upstream else effect)
        return neighbours

    def _check_acyclic(self) -> None:
        if cycle := cycle_in(self._neighbours(upstream=True)):
            hint = "feedback needs a node for each time, as in x1 -> y1 -> x2"
            hint += "; a hidden common cause is <->, and an unknown direction is --" if len(cycle) == 3 else ""
            span = self.edges[cycle[-2], "->", cycle[-1]]
            raise error("cycle", span, f"the arrows form a cycle: {' -> '.join(cycle)}", hint)

    def _warn_of_adjustments(self) -> None:
        """Warns of a node marked `adjusted` that the exposure affects. dcgl ignores the mark, but an analysis that
        followed it was biased."""
        exposures, outcomes = self.having("exposure"), self.having("outcome")
        affected = closure(exposures, self._neighbours(upstream=False).__getitem__).difference(exposures, outcomes)
        causes = closure(outcomes, self._neighbours(upstream=True).__getitem__)
        for name in (name for name in self.having("adjusted") if name in affected):
            hint = "the query asks for the total effect, and dcgl chooses what to adjust for"
            if name in causes:
                message = (
                    f"{name} is marked as adjusted, but it is a mediator: adjusting for it hides part of the effect"
                )
                hint += f"; the direct effect is nde({', '.join(map(written, (exposures[0], name, outcomes[0])))})"
                self.log.warn("adjusted-mediator", self.nodes[name], message, hint)
            else:
                message = f"{name} is marked as adjusted, but the exposure affects it: adjusting for it can add bias"
                self.log.warn("adjusted-descendant", self.nodes[name], message, hint)
