"""The graph that histories are drawn from, with the fitted mechanism of each of its nodes."""

from dataclasses import dataclass, field, replace
from functools import cached_property, reduce

import torch
from torch import Tensor

from dcgl.data.study import Study
from dcgl.diagnostics import error
from dcgl.engine.designs.feedback.cohort import BaselineCohort
from dcgl.estimation.crossfit import CrossFit
from dcgl.estimation.dataset import Dataset
from dcgl.estimation.factors import FactorFitter
from dcgl.estimation.store import FactorStore
from dcgl.identify.events import Unfolded
from dcgl.identify.worlds import Apply, Instance, Known, Worlds
from dcgl.model import terms as t
from dcgl.model.domains import BINARY, Domain
from dcgl.model.graph import Node
from dcgl.model.printer import Verbatim
from dcgl.nn.factor import Factor
from dcgl.planner.designs.feedback import instances_of
from dcgl.planner.designs.unrolling import Generated, Unrolled
from dcgl.planner.plan import FactorKey

ROWS_PER_PREDICTOR = 10
"""The usual rule of thumb for least squares."""


@dataclass(frozen=True)
class NodeSource:
    """How a learned node of the unrolled graph is drawn."""

    name: str
    key: FactorKey
    """Over the model's nodes if periods share the mechanism, and otherwise over the unrolled ones."""
    arguments: tuple[str, ...]
    """The unrolled node for each of the key's predictors."""
    at_risk: str | None
    """The node that says whether no event has come before."""
    is_shared: bool


@dataclass(frozen=True)
class FittedMechanism:
    """A mechanism with the rows that it is learned from."""

    node: Node
    key: FactorKey
    fit: CrossFit[Factor]
    study: Study
    dataset: Dataset
    records: Tensor
    """For each record of `dataset`, that of the whole table."""

    @cached_property
    def rows(self) -> Tensor:
        """The records of `dataset` that show the mechanism."""
        return self.dataset.showing([self.key.target], self.key.predictors).nonzero()[:, 0]

    def cells(self, name: str) -> Tensor:
        """[rows]"""
        return self.dataset.values[name][self.rows]


@dataclass(frozen=True)
class Dynamics:
    """An event is a formula here: it has happened before, or the unit is at risk and a draw of its hazard is 1.

    Other nodes are drawn after an event too. Those draws reach nothing that a measure may read.
    """

    store: FactorStore
    unrolled: Unrolled
    needed: tuple[str, ...]
    """The model's random nodes that the measure depends on."""
    takes_cells: bool = True
    """Whether a node that no assignment reaches takes the units' own cells, if all have them. Inputs always do."""
    _mechanisms: dict[FactorKey, FittedMechanism] = field(default_factory=dict)

    @cached_property
    def cohort(self) -> BaselineCohort:
        return BaselineCohort(self.store, self.unrolled)

    @cached_property
    def sources(self) -> dict[str, NodeSource]:
        """By the name in `study` of each node that has a fitted mechanism."""
        nodes = self.unrolled.study.graph.nodes.values()
        return {_drawn(node): self._source(node) for node in nodes if not (node.is_written or node.is_input)}

    @cached_property
    def study(self) -> Study:
        unrolled = self.unrolled.study
        nodes: dict[str, Node] = {}
        domains: dict[str, Domain] = dict(unrolled.domains)
        for name, node in unrolled.graph.nodes.items():
            earlier = [] if node.is_input else self.unrolled.earlier_events(name)
            at_risk = _formula(_at_risk(name), "not", [_any_of(earlier, node)], node) if earlier else None
            parents = node.parents
            if source := self.sources.get(_drawn(node)):
                parents = (*source.arguments, *filter(None, [source.at_risk]))
            added = [*filter(None, [at_risk]), replace(node, name=_drawn(node), parents=parents)]
            added += [self._event(node, at_risk)] if node.is_event else []
            nodes |= {new_node.name: new_node for new_node in added}
            domains |= {new_node.name: BINARY for new_node in added if new_node.name != name}
        return Study(replace(unrolled.graph, nodes=nodes, confounders=()), domains)

    @cached_property
    def worlds(self) -> Worlds:
        """The steps of all the measures so far, so that those which are alike are drawn once."""
        return Worlds(self.study.graph)

    @cached_property
    def cells(self) -> dict[int, Tensor]:
        """[units]: the steps that take the units' own values, which are those of the actual world."""
        takes_cells, table = self.takes_cells and not self.unrolled.timeline.is_series, self.cohort.histories.table
        taken: set[str] = set()
        cells = {}
        for name, node in self.study.graph.nodes.items():
            if not taken.issuperset(node.parents) or name not in self.unrolled.places:
                continue
            is_seen = name in self.sources and not node.written and self.unrolled.places[name].node in table.values
            if node.formula and not node.params:
                taken.add(name)
            elif (node.is_input or (takes_cells and is_seen)) and not (
                unit_cells := self.cohort.cells(name)
            ).isnan().any():
                taken.add(name)
                cells[self.worlds.value(name)] = unit_cells
        return cells

    def adopt(self, unfolded: Unfolded) -> list[int]:
        """Adds the steps of a measure to `worlds`, and returns their numbers there."""
        numbers: list[int] = []

        def renumbered(steps: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(numbers[step] for step in steps)

        for step in unfolded.worlds.steps:
            match step:
                case Apply():
                    step = replace(step, args=renumbered(step.args))
                case Instance():
                    written = tuple((name, renumbered(steps)) for name, steps in step.written)
                    step = Instance(step.node, renumbered(step.parents), written, step.distribution, step.fresh)
                case Known():
                    pass
            numbers.append(self.worlds.add(step))
        return numbers

    def source_of(self, number: int) -> NodeSource | None:
        """How a step is drawn, if it is an instance of a learned node."""
        step = self.worlds.steps[number]
        return self.sources.get(step.node) if isinstance(step, Instance) and step.fresh is None else None

    def mechanism(self, source: NodeSource) -> FittedMechanism:
        """The source's mechanism, which is fitted on first use."""
        if source.key not in self._mechanisms:
            self._mechanisms[source.key] = self._shared(source) if source.is_shared else self._of_one_period(source)
        return self._mechanisms[source.key]

    @cached_property
    def _needed(self) -> set[str]:
        return instances_of(self.needed, self.unrolled)

    def _source(self, node: Node) -> NodeSource:
        unrolled, model = self.unrolled, self.unrolled.model.graph
        name, period = unrolled.places[node.name]
        at_risk = _at_risk(node.name) if unrolled.earlier_events(node.name) else None
        if not unrolled.is_shared(node.name):
            predictors = unrolled.predictors(node.name, self._needed)
            return NodeSource(node.name, FactorKey(node.name, predictors), predictors, at_risk, is_shared=False)
        key = FactorKey(name, model.ordered(model.nodes[name].parents))
        arguments = filter(None, (unrolled.parent(parent, period) for parent in key.predictors))
        return NodeSource(node.name, key, tuple(arguments), at_risk, is_shared=True)

    def _event(self, node: Node, at_risk: Node | None) -> Node:
        name, period = self.unrolled.places[node.name]
        happens: t.Term = t.Var(_drawn(node), span=node.span)
        if at_risk:
            happens = t.Op("and", (t.Var(at_risk.name, span=node.span), happens), span=node.span)
        before = t.Var(self.unrolled.name(name, period - 1), span=node.span) if period else t.Const(0.0, span=node.span)
        return _formula(node.name, "or", [before, happens], node)

    def _shared(self, source: NodeSource) -> FittedMechanism:
        store, key = self.store, source.key
        records = torch.arange(len(store.dataset), device=store.device)
        node = store.study.graph.nodes[key.target]
        return FittedMechanism(node, key, store.cross_fit(key), store.study, store.dataset, records)

    def _of_one_period(self, source: NodeSource) -> FittedMechanism:
        store, study, key = self.store, self.unrolled.study, source.key
        node, period = study.graph.nodes[key.target], self.unrolled.places[key.target].period
        dataset, records = store.dataset, torch.arange(0)
        if store.has_rows:
            dataset, records = self.cohort.in_period((key.target, *key.predictors), period)

        def fit() -> tuple[Factor, ...]:
            store.require_rows(node.span, f"the mechanism of {key.target}")
            if len(dataset.fold.unique()) < 2:
                message = f"{key.target} has a mechanism of its own, and too few units show it with all that it reads"
                raise error("too-few-rows", node.span, message, "ask about an earlier time")
            options = store.options.updated(node.settings)
            if options.is_automatic and not set(key.predictors) <= set(node.parents):
                options = options.updated({"conditioner": _learner_for_history(key, study, dataset)})
            fitted = FactorFitter(study, dataset, {key: options}, store.progress).fit_means().cross_fits()[key]
            return fitted.folds or (fitted.whole.pooled(dataset.members.folds),) * dataset.members.folds

        folds = store.once(("one_period", key), fit)
        return FittedMechanism(node, key, CrossFit(folds[0], folds), study, dataset, records)


def _learner_for_history(key: FactorKey, study: Study, dataset: Dataset) -> str:
    """A local heuristic. A history has many small effects, and shrinking them compounds over the periods by more than
    one step can correct. So a number with enough rows gets least squares, and its curves come from the correction."""
    has_rows = dataset.count.sum() >= ROWS_PER_PREDICTOR * len(key.predictors)
    return "linear" if has_rows and not study.domains[key.target].closed else "splines"


def _drawn(node: Node) -> str:
    """The name of what is drawn for a node: for an event, whether it would happen to a unit at risk."""
    return Verbatim(f"the hazard of {node.name}") if node.is_event else node.name


def _at_risk(name: str) -> str:
    return Verbatim(f"at risk for {name}")


def _any_of(events: list[str], node: Node) -> t.Term:
    terms: list[t.Term] = [t.Var(event, span=node.span) for event in events]
    return reduce(lambda first, second: t.Op("or", (first, second), span=node.span), terms)


def _formula(name: str, operator: str, args: list[t.Term], node: Node) -> Node:
    formula = t.Op(operator, tuple(args), span=node.span)
    return Generated(name, node.span, t.names_in(formula), formula=formula)
