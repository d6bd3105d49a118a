"""The players of a Shapley attribution, and whether the graph and the data identify their shares."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from dcgl.data.study import Study
from dcgl.diagnostics import listed
from dcgl.identify.explicit import InputConfounder
from dcgl.identify.judge import Judge
from dcgl.identify.verdict import MODEL_HINT, Judgement, refusal, weakest
from dcgl.model import terms as t
from dcgl.model.attributions import contributors
from dcgl.model.graph import Graph
from dcgl.model.printer import show
from dcgl.planner.plan import FactorKey
from dcgl.planner.sweeps import Rows

MAX_EXACT = 5
"""With more players, the orders in which they join are sampled."""


@dataclass(frozen=True)
class Game:
    """The cooperative game of an attribution, whose players are the noises or mechanisms upstream of the target.

    For an anomaly it follows Budhathoki et al. (2022), and for a change, Budhathoki et al. (2021).
    """

    term: t.Attribution
    declared: Study
    observed: Study

    @cached_property
    def upstream(self) -> set[str]:
        """All that the target and the periods depend on, as declared."""
        return self.declared.graph.ancestors(t.names_in(self.term, ()))

    @cached_property
    def is_learned(self) -> bool:
        return not self.declared.graph.learned.isdisjoint(self.upstream)

    @property
    def study(self) -> Study:
        return self.observed if self.is_learned else self.declared

    @property
    def graph(self) -> Graph:
        return self.study.graph

    @cached_property
    def players(self) -> tuple[str, ...]:
        return contributors(self.graph, t.names_in(self.term.target))

    @cached_property
    def period_nodes(self) -> tuple[str, ...]:
        """The random nodes that tell the periods apart."""
        return self.graph.ordered(self.graph.sources(name for event in self.term.events for name in t.names_in(event)))

    @cached_property
    def roots(self) -> tuple[str, ...]:
        """The nodes that are drawn together from the rows."""
        return self.graph.ordered(
            [*(name for name in self.players if self.graph.nodes[name].is_input), *self.period_nodes]
        )

    @cached_property
    def keys(self) -> dict[str, FactorKey]:
        """The factor of each player that needs one. For a change, parameters too are learned afresh in each period."""
        nodes = [self.graph.nodes[name] for name in self.players if name not in self.roots]
        afresh = self.graph.parametric if self.term.kind == "change" else ()
        learned = [node for node in nodes if not node.is_written or node.name in afresh]
        return {node.name: FactorKey(node.name, self.graph.ordered(node.parents)) for node in learned}

    def in_words(self) -> str:
        target = show(self.term.target)
        how = "exact" if len(self.players) <= MAX_EXACT else "sampled"
        whole = {
            "anomaly": f"the row's {target} less its mean",
            "change": f"the change in the mean of {target}",
            "variance": f"the variance of {target}",
        }[self.term.kind]
        parts = "mechanisms" if self.term.kind == "change" else "noise"
        return f"{how} Shapley values over the {parts} of {listed(self.players, 6)}, which add up to {whole}"


def rests_on_data(term: t.Term, declared: Study) -> bool:
    return isinstance(term, t.Attribution) and Game(term, declared, declared).is_learned


def judge_attribution(term: t.Attribution, judge: Judge, rows: Mapping[str, Rows]) -> Judgement:
    """The verdict on an attribution: refused unless each player's noise is independent and its mechanism is seen."""
    game = Game(term, judge.study, judge.observed)
    if refused := _unknown_ancestors(game) or _dependent_noise(game) or _unobserved(game, rows):
        return refused
    nodes = [game.graph.nodes[name] for name in game.graph.ordered(game.upstream)]
    if term.kind == "change":
        refitted = {node.name for node in nodes if node.written and node.name in game.keys}
        nodes = [replace(node, distribution=None) if node.name in refitted else node for node in nodes]
    params = [judge.param(name) for name in t.params_in(term)]
    learned = [node for node in nodes if node.is_learned]
    judgement = Judgement("identified" if game.is_learned else "specified", (game.in_words(),))
    coupled = [name for name in game.players if game.graph.nodes[name].parents]
    if coupled and term.kind != "change":
        kept = f"kept noise: the noise of {listed(coupled, 6)} is kept when that of the nodes upstream changes"
        judgement = replace(judgement, verdict="assumed", assumptions=(kept,))
    if term.kind == "change" and (gaps := game.graph.ordered(game.upstream.intersection(game.study.missing_cells))):
        pooled = f"the missing cells of {listed(gaps)} follow the model that is fitted to both periods together"
        judgement = replace(judgement, verdict="assumed", assumptions=(pooled,))
    return weakest([judgement, *params, *([judge.learned(learned)] if learned else [])])


def _unknown_ancestors(game: Game) -> Judgement | None:
    """The graph must say which nodes are upstream, and the data must show them."""
    graph = game.declared.graph
    if edges := [pair for pair in graph.undirected if game.upstream.intersection(pair)]:
        reason = f"it depends on the direction of {listed(f'{a} -- {b}' for a, b in edges)}"
        return refusal(reason, "replace each of these edges by the arrow that you believe", culprit=edges[0])
    if hidden := graph.ordered(game.upstream - game.graph.nodes.keys()):
        return _hidden(game, f"{hidden[0]} is never observed, so the data does not determine its part", hidden)
    if caused := [name for name in game.period_nodes if graph.nodes[name].parents]:
        reason = f"the periods are told apart by {caused[0]}, which has causes of its own, so they select rows"
        return refusal(reason, "tell them apart by a node with no parents, such as a date", culprit=caused)
    return None


def _dependent_noise(game: Game) -> Judgement | None:
    """Refuses unless the players' noises are independent. Inputs are exempt: they are drawn together."""
    graph, inputs = game.graph, set(game.graph.inputs)
    for name in game.upstream:
        node = graph.nodes[name]
        if isinstance(node, InputConfounder) or (node.latent and game.term.kind == "change" and game.is_learned):
            reason = f"the part of the hidden cause {name} cannot be told from those of the nodes that it joins"
            return refusal(
                reason, None if game.period_nodes else "declare it as a latent whose children are not inputs"
            )
    for names in graph.confounders:
        if len(shared := game.upstream.intersection(graph.sources(names))) > 1 and not shared <= inputs:
            reason = f"{listed(graph.ordered(shared))} share a hidden cause, so their parts cannot be told apart"
            return _hidden(game, reason, graph.ordered(shared))
    selected = game.declared.graph.ancestors(game.declared.selected)
    if distorted := [name for name in game.players if name in selected and (name not in inputs and game.is_learned)]:
        reason = f"`where` selects rows by {listed(sorted(game.declared.selected))}, which distorts {listed(distorted)}"
        return refusal(reason, "keep all the rows, or select them by inputs alone", culprit=distorted)
    return None


def _unobserved(game: Game, rows: Mapping[str, Rows]) -> Judgement | None:
    graph, table = game.graph, game.study.table
    for name in [*game.keys, *game.roots] if game.is_learned else ():
        if all(name in regime for regime in game.study.regimes):
            return refusal(f"{name} is set in every row, so its own mechanism is never seen", culprit=[name])
        if table and name not in table.values and not graph.nodes[name].latent:
            return refusal(f"the data has no column for {name}", culprit=[name])
    row = game.term.events[0] if game.term.kind == "anomaly" else None
    for pattern in rows[row.name].patterns if isinstance(row, t.Swept) else ():
        for name in game.upstream.intersection(pattern):
            if absent := graph.ordered(graph.sources([name]) - set(pattern)):
                reason = f"a row gives {name} without {listed(absent)}, from which it is computed"
                return refusal(reason, f"fill the cells in, or list the nodes in rows(...) without {name}")
    return None


def _hidden(game: Game, reason: str, culprit: tuple[str, ...]) -> Judgement:
    if game.term.kind == "change":
        return refusal(reason, "measure the hidden cause and add it as a node", culprit=culprit)
    return refusal(reason, MODEL_HINT, "latent", culprit)
