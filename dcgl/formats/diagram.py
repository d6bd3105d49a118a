"""A causal diagram: what is left of a model without its mechanisms, and all that other tools' graph formats hold."""

from collections import defaultdict
from collections.abc import Container, Iterable
from dataclasses import dataclass, replace
from itertools import count

from dcgl.model import terms as t
from dcgl.model.graph import Graph, Query

Pair = tuple[str, str]


@dataclass(frozen=True)
class Diagram:
    nodes: tuple[str, ...]
    arrows: tuple[Pair, ...] = ()
    bidirected: tuple[Pair, ...] = ()
    undirected: tuple[Pair, ...] = ()
    latent: frozenset[str] = frozenset()
    exposures: frozenset[str] = frozenset()
    outcomes: frozenset[str] = frozenset()
    lags: tuple[t.Lag, ...] = ()
    """The nodes that are another's earlier value. They keep the diagram acyclic, as other tools need."""
    lagged: tuple[tuple[str, str, str], ...] = ()
    """The arrows that stand for `lags` in a picture: each is a cause, its effect, and a label such as `lag 1, 2`."""

    @classmethod
    def of(cls, graph: Graph, order: Iterable[str] = (), queries: Iterable[Query] = ()) -> "Diagram":
        """The nodes come in `order`. The first query about the effect of one node gives the exposure and outcomes."""
        nodes = tuple(name for name in dict.fromkeys([*order, *graph.nodes]) if name in graph.nodes)
        places = {name: place for place, name in enumerate(nodes)}
        groups = tuple(dict.fromkeys(graph.confounders))
        diagram = cls(
            nodes,
            tuple(sorted(graph.arrows, key=lambda arrow: places[arrow[1]])),
            tuple((group[0], group[1]) for group in groups if len(group) == 2),
            graph.undirected,
            frozenset(name for name in nodes if graph.nodes[name].latent),
            *_roles(queries),
            lags=tuple(graph.lags.values()),
        )
        return diagram.with_causes_of(group for group in groups if len(group) > 2)

    @property
    def edges(self) -> list[tuple[str, str, str]]:
        """Every edge, as its two ends with `->`, `<->` or `--` between them."""
        kinds = {"->": self.arrows, "<->": self.bidirected, "--": self.undirected}
        return [(a, kind, b) for kind, pairs in kinds.items() for a, b in pairs]

    def with_lagged_arrows(self) -> "Diagram":
        """The diagram for a picture, with an arrow from a node wherever there is one from its lag."""
        lags = {lag.name: lag for lag in self.lags}
        periods = defaultdict(list)
        for cause, effect in self.arrows:
            if cause in lags:
                periods[lags[cause].node, effect].append(lags[cause].periods)
        lagged = tuple((*ends, "lag " + ", ".join(map(str, sorted(back)))) for ends, back in periods.items())
        nodes = tuple(name for name in self.nodes if name not in lags)
        arrows = tuple(arrow for arrow in self.arrows if arrow[0] not in lags)
        return replace(self, nodes=nodes, arrows=arrows, lags=(), lagged=self.lagged + lagged)

    def roles(self, name: str) -> list[str]:
        kinds = {"latent": self.latent, "exposure": self.exposures, "outcome": self.outcomes}
        return [role for role, names in kinds.items() if name in names]

    def with_causes_of(self, groups: Iterable[tuple[str, ...]]) -> "Diagram":
        """The diagram with a new latent parent for each group, in place of any `<->` that the group is."""
        causes: dict[tuple[str, ...], str] = {}
        nodes = dict.fromkeys(self.nodes)
        for group in groups:
            causes[group] = fresh("_".join(("U", *group[:3])), nodes)
            nodes[causes[group]] = None
        return replace(
            self,
            nodes=tuple(nodes),
            arrows=(*self.arrows, *((cause, name) for group, cause in causes.items() for name in group)),
            bidirected=tuple(pair for pair in self.bidirected if pair not in causes),
            latent=self.latent.union(causes.values()),
        )


def fresh(name: str, taken: Container[str]) -> str:
    """The name, with a number after it if it is taken."""
    return name if name not in taken else next(new for n in count(2) if (new := f"{name}_{n}") not in taken)


def _roles(queries: Iterable[Query]) -> tuple[frozenset[str], frozenset[str]]:
    for query in queries:
        worlds = [part for part in t.walk(query.term) if isinstance(part, t.In) and part.world]
        exposures = frozenset(assignment.node for term in worlds for assignment in term.world)
        outcomes = frozenset(name for term in worlds for name in t.names_in(term.body)) - exposures
        if len(exposures) == 1 and outcomes:
            return exposures, outcomes
    return frozenset(), frozenset()
