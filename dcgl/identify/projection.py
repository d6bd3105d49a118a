"""Latent projection: the graph over what is observed, with a bidirected clique for each hidden common cause."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from dcgl.data.study import Study
from dcgl.model.domains import UNKNOWN
from dcgl.model.graph import Node, closure

Nodes = frozenset[str]


@dataclass(frozen=True)
class Confounded(Node):
    """A node whose latent parents were projected away. It is no input, even if it has no other parent."""

    @property
    def is_input(self) -> bool:
        return False


@dataclass(frozen=True)
class Admg:
    """A mixed graph over the random nodes. A deterministic node passes its parents on to its children."""

    parents: dict[str, Nodes]
    """In causal order."""
    cliques: tuple[Nodes, ...]
    """Any two nodes of a clique are joined by <->."""

    @cached_property
    def _cliques_of(self) -> dict[str, list[Nodes]]:
        return _holding(self.cliques)

    def setting(self, names: Nodes) -> "Admg":
        """The graph of an experiment: these nodes have no parents, hidden or not."""
        if not names:
            return self
        parents = {name: frozenset() if name in names else causes for name, causes in self.parents.items()}
        return Admg(parents, tuple(clique - names for clique in self.cliques))

    @cached_property
    def order(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.parents)}

    def ordered(self, names: Iterable[str]) -> tuple[str, ...]:
        return tuple(sorted(names, key=self.order.__getitem__))

    def ancestors(self, names: Iterable[str], within: Collection[str] | None = None) -> Nodes:
        """The nodes and their ancestors, along paths that stay `within` a set."""
        return frozenset(closure(names, lambda name: _among(self.parents[name], within)))

    def ancestors_among(self, names: Nodes, some: Nodes) -> Nodes:
        """The nodes in `some` that are ancestors of `names`. The search stops at the earliest of `some`."""
        first = min(map(self.order.__getitem__, some), default=len(self.order))
        order = self.order
        return some & closure(names, lambda name: self.parents[name] if order[name] > first else ())

    def district(self, names: Iterable[str], within: Collection[str] | None = None) -> Nodes:
        """The nodes and all that bidirected paths `within` a set join them to."""
        return _joined(names, self._cliques_of, within)

    def districts(self, within: Collection[str]) -> list[Nodes]:
        groups: list[Nodes] = []
        placed: set[str] = set()
        for name in self.ordered(within):
            if name not in placed:
                groups.append(self.district([name], within))
                placed |= groups[-1]
        return groups


def project(study: Study) -> Study:
    """The study without the latents that are linked to a learned node, through their children and confounders.

    Their observed children become confounded. What the model says of such a node's family and parameters holds given
    the latent, and not given what is observed, so its distribution is learned afresh.
    """
    graph = study.graph
    unseen = _unseen(study)
    chains = _chains(study, unseen)
    shared = [names for names in graph.confounders if names not in chains]
    groups = [{name, *graph.children[name]} for name in unseen] + [set(names) for names in shared]
    learned = [name for group in groups for name in group if name in graph.learned]
    linked = _joined(learned, _holding(map(frozenset, groups)))
    hidden = unseen & linked
    confounded = {name for names in shared for name in names}
    if not hidden and not confounded:
        return study

    def downward(names: Iterable[str]) -> tuple[str, ...]:
        return graph.ordered(closure(names, lambda name: graph.children[name] if name in hidden else ()) - hidden)

    nodes: dict[str, Node] = {}
    for name, node in graph.nodes.items():
        if node.is_input or (name not in hidden | confounded and hidden.isdisjoint(node.parents)):
            nodes[name] = node
        elif name not in hidden:
            upstream = closure(node.parents, lambda other: graph.nodes[other].parents if other in hidden else ())
            nodes[name] = Confounded(
                name,
                node.span,
                graph.ordered(upstream - hidden),
                node.bare_family,
                source=node.source,
                settings=node.settings,
                is_event=node.is_event,
                censored=node.censored,
            )
    causes = [[name] for name in graph.ordered(hidden) if not graph.nodes[name].formula]
    confounders = tuple(dict.fromkeys(filter(None, map(downward, [*graph.confounders, *causes]))))
    params = {name: span for name, span in graph.params.items() if any(name in node.params for node in nodes.values())}
    projected = replace(graph, nodes=nodes, confounders=confounders, params=params)
    return replace(study, graph=projected, domains={name: study.domains.get(name, UNKNOWN) for name in nodes})


def admg_of(study: Study, roots: Collection[str] = (), inputs: Iterable[Nodes] | None = None) -> Admg:
    """The mixed graph of a projected study.

    `roots` are deterministic nodes to keep, as nodes without parents. `inputs` are the sets of inputs that may depend
    on one another; by default they all may.
    """
    graph = study.graph
    parents = {
        name: frozenset(() if node.formula else graph.sources(node.parents, roots))
        for name, node in graph.nodes.items()
        if name in roots or not node.formula
    }
    cliques = [frozenset(graph.sources(names)) for names in graph.confounders]
    cliques += [frozenset(graph.inputs)] if inputs is None else inputs
    if study.selected:
        # Selection makes dependent all the noise upstream of it, and with it the other children of its hidden causes.
        upstream = frozenset(name for name in graph.ancestors(study.selected & graph.nodes.keys()) if name in parents)
        cliques.append(upstream.union(*(clique for clique in cliques if clique & upstream)))
    return Admg(parents, tuple(clique for clique in cliques if len(clique) > 1))


def _among(names: Nodes, within: Collection[str] | None) -> Iterable[str]:
    return names if within is None else filter(within.__contains__, names)


def _holding(groups: Iterable[Nodes]) -> dict[str, list[Nodes]]:
    """For each node, the groups that hold it."""
    holding = defaultdict(list)
    for group in groups:
        for name in group:
            holding[name].append(group)
    return holding


def _joined(names: Iterable[str], holding: dict[str, list[Nodes]], within: Collection[str] | None = None) -> Nodes:
    """All that a chain of groups joins to the nodes. Each group is gone through once, however large it is."""
    passed: set[Nodes] = set()

    def neighbours(name: str) -> list[str]:
        groups = [group for group in holding.get(name, ()) if group not in passed]
        passed.update(groups)
        return [member for group in groups for member in _among(group, within)]

    return frozenset(closure(names, neighbours))


def _chains(study: Study, unseen: set[str]) -> set[tuple[str, ...]]:
    """The joint units that nothing else is tangled with. Each stays a chain of factors, and so can keep its noise."""
    graph, others = study.graph, list(study.graph.confounders)
    for names in graph.joints:
        others.remove(names)
    selected = graph.ancestors(study.selected & graph.nodes.keys())
    tangled = selected.union(*others, *(graph.children[name] for name in unseen))
    return {names for names in graph.joints if tangled.isdisjoint(names)}


def _unseen(study: Study) -> set[str]:
    """The latents, and what is computed or drawn from them and has no column."""
    graph = study.graph

    def is_unseen(name: str) -> bool:
        node = graph.nodes[name]
        return bool(node.formula) or (node.is_written and study.table is not None and name not in study.table.values)

    latents = [name for name, node in graph.nodes.items() if node.latent]
    return closure(latents, lambda name: filter(is_unseen, graph.children[name]))
