"""Identification of a c-factor Q[C]: the distribution of the nodes C when every other node is set.

This is Identify(C, T, Q) of Tian and Pearl (2002), which Huang and Valtorta (2006) showed to be complete, tried on the
observed distribution and then on each experiment (Lee, Correa and Bareinboim 2019). Whether it succeeds depends on the
graph alone, so the search is kept apart from the algebra, which costs more and is done only when it is needed.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property, reduce

from dcgl.data.study import Study
from dcgl.identify.formulas import Conditional, Formula, Regime
from dcgl.identify.projection import Admg, Nodes, admg_of
from dcgl.model.graph import Graph


@dataclass(frozen=True)
class Hedge:
    """Every node of `outer` is an ancestor of `inner`, and bidirected paths join them all."""

    inner: Nodes
    outer: Nodes


@dataclass(frozen=True)
class Reduction:
    """From Q[kernel] to Q[wanted]: sum out all but `ancestors`, then take the part that each next step needs."""

    wanted: Nodes
    kernel: Nodes
    ancestors: Nodes
    steps: tuple["Reduction", ...]


@dataclass(frozen=True)
class Identified:
    """A c-factor that is identified from the rows of one `regime`. Its formula is worked out on first use."""

    graph: Graph
    admg: Admg
    """The mixed graph of the rows that are used."""
    roots: Collection[str]
    regime: Regime
    reduction: Reduction

    @cached_property
    def formula(self) -> Formula:
        """Its free variables are the wanted nodes and their parents."""
        kernel = self.reduction.kernel
        inputs = tuple(name for name in self.admg.ordered(kernel) if self.graph.nodes[name].is_input)
        parts = [Conditional(inputs, regime=self.regime)] if inputs else []
        for name in self.admg.ordered(kernel.difference(inputs)):
            given = pillow(self.graph, self.admg, name, kernel)
            parts.append(Conditional((name,), given, frozenset(self.graph.sources(given, self.roots)), self.regime))
        return self._reduced(Formula(tuple(parts)), self.reduction)

    def _reduced(self, formula: Formula, reduction: Reduction) -> Formula:
        formula = self._forgetting(formula.summed(reduction.kernel - reduction.ancestors), reduction)
        if not reduction.steps:
            return formula
        parts = [self._reduced(self._part(formula, reduction.ancestors, step.kernel), step) for step in reduction.steps]
        return reduce(Formula.__mul__, parts)

    def _part(self, formula: Formula, whole: Nodes, part: Nodes) -> Formula:
        """Lemma 4: Q[part] is the product of its nodes' conditionals, within Q[whole], on all the earlier nodes."""
        if part == whole:
            return formula
        result, later = Formula(), formula
        for name in reversed(self.admg.ordered(whole)):
            earlier = later.summed([name])
            result = later / earlier * result if name in part else result
            later = earlier
        return result

    def _forgetting(self, formula: Formula, reduction: Reduction) -> Formula:
        """The formula averaged over the outside variables on which the result cannot depend.

        Any distribution of them gives the same result. Averaging before a ratio is taken lets every row have its say.
        """
        kept = reduction.wanted.union(*(step.kernel for step in reduction.steps))
        needed = reduction.ancestors.union(*(self.admg.parents[name] for name in kept))
        outside = self.admg.ordered(formula.free - reduction.ancestors)
        spare = [name for name in outside if name not in needed]
        for name in reversed(spare):
            given = outside[: outside.index(name)]
            formula = Formula((Conditional((name,), given, frozenset(given), Regime(self.regime.held)),)) * formula
        return formula.summed(spare) if spare else formula


@dataclass(frozen=True)
class Identifier:
    """Identifies c-factors in one mixed graph. It keeps them, since worlds and queries ask for the same ones."""

    study: Study
    roots: Nodes
    """The deterministic nodes that are assigned, and so count as nodes without parents."""
    input_sets: tuple[Nodes, ...] | None = None
    """The sets of inputs that may depend on one another, if not all may."""
    _cache: dict[Nodes, Identified | Hedge] = field(default_factory=dict, init=False)

    @cached_property
    def admg(self) -> Admg:
        return admg_of(self.study, self.roots, self.input_sets)

    @cached_property
    def confounded(self) -> Nodes:
        """The nodes that share hidden causes, as more than inputs among inputs or parts of a joint unit."""
        graph = self.study.graph
        plain = frozenset(graph.inputs).union(*graph.joints)
        return self.admg.district(name for clique in self.admg.cliques for name in clique - plain)

    def identify(self, wanted: Nodes) -> Identified | Hedge:
        if wanted not in self._cache:
            self._cache[wanted] = self._search(wanted)
        return self._cache[wanted]

    def _search(self, wanted: Nodes) -> Identified | Hedge:
        admg, regimes = self.admg, self.study.regimes
        settable = frozenset[str]().union(*regimes)
        whole = admg.district(wanted)
        relevant = admg.ancestors_among(wanted, whole.union(filter(admg.parents.__contains__, settable)))
        district = admg.district(wanted, relevant)
        hedge = Hedge(wanted, wanted)
        # The fewer nodes that must be set, the more rows can be pooled.
        options = {frozenset(), *(row & scope for row in regimes for scope in (district, relevant))}
        for held in sorted(filter(wanted.isdisjoint, options), key=lambda nodes: (len(nodes), sorted(nodes))):
            cut = admg.setting(held)
            kernel = cut.district(wanted, cut.ancestors_among(wanted, district)) if held else district
            regime = Regime(admg.ordered(held), admg.ordered(kernel & settable))
            outcome = _reduce(wanted, kernel, cut)
            if isinstance(outcome, Reduction) and any(map(regime.admits, regimes)):
                return Identified(self.study.graph, cut, self.roots, regime, outcome)
            hedge = outcome if isinstance(outcome, Hedge) and not held else hedge
        return hedge


def pillow(graph: Graph, admg: Admg, name: str, within: Collection[str]) -> tuple[str, ...]:
    """The Markov pillow, which a node is conditioned on: the earlier nodes of its district, and all their parents."""
    members = admg.district([name], {node for node in within if admg.order[node] <= admg.order[name]})
    return graph.ordered((members - {name}).union(*(graph.nodes[member].parents for member in members)))


def _reduce(wanted: Nodes, kernel: Nodes, admg: Admg) -> Reduction | Hedge:
    ancestors = admg.ancestors(wanted, kernel)
    if ancestors == wanted:
        return Reduction(wanted, kernel, ancestors, ())
    # The wanted nodes stay together as long as they can, which keeps the formula short.
    parts = [wanted] if admg.district(wanted, ancestors) != ancestors else admg.districts(wanted)
    steps = []
    for part in parts:
        smaller = admg.district(part, ancestors)
        outcome = Hedge(wanted, ancestors) if (part, smaller) == (wanted, ancestors) else _reduce(part, smaller, admg)
        if isinstance(outcome, Hedge):
            return outcome
        steps.append(outcome)
    return Reduction(wanted, kernel, ancestors, tuple(steps))
