"""A checked model: its nodes in causal order, its data clause and its questions."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any, TypeVar

from dcgl.diagnostics import Source, Span
from dcgl.families import FINITE_FAMILIES
from dcgl.model import terms as t
from dcgl.model.options import Options, Settings
from dcgl.model.parts import is_written
from dcgl.model.pattern import Arrow
from dcgl.model.timeline import Timeline

T = TypeVar("T")

BEFORE_AND_AFTER = ("parallel", "synthetic")
"""The assumptions that compare units before and after a treatment. It may share hidden causes with its outcome."""


@dataclass(frozen=True)
class Policy:
    """What a rule is learned for: to give `treatment` the level at which `value` is greatest on average."""

    treatment: str
    value: t.Term
    control: t.Const | None = None
    share: float | None = None
    """The most that may get another level than the control."""
    depth: int | None = None
    """The greatest depth of its rule, if that is a tree."""


@dataclass(frozen=True)
class Node:
    """A variable of the graph, with all that the model declares of it."""

    name: str
    span: Span
    parents: tuple[str, ...] = ()
    distribution: t.Distribution | None = None
    formula: t.Term | None = None
    """What a deterministic node equals."""
    source: t.Term | None = None
    """The `from` expression, over columns."""
    latent: bool = False
    settings: Settings = field(default_factory=dict)
    earlier: tuple[str, ...] = ()
    """The parts of its joint unit that are written before it. It is drawn given them, but they are not its causes."""
    lag: t.Lag | None = None
    """For an input that holds another node's earlier value."""
    is_event: bool = False
    """Whether it is an `Event`. Its distribution is then that of a period in which the unit is still at risk."""
    policy: Policy | None = None
    """For a policy, whose formula applies its rule to its parents."""
    censored: t.Term | None = None
    """The condition, over columns, under which its true value is greater than the recorded one."""

    @property
    def family(self) -> str | None:
        return self.distribution.family if self.distribution else None

    @property
    def written(self) -> dict[str, t.Term]:
        """The parameters of its family that the model writes out."""
        return dict(self.distribution.written) if self.distribution else {}

    @property
    def bare_family(self) -> t.Distribution | None:
        """What still holds if its mechanism is learned afresh: a finite family with its levels, and no other."""
        return replace(self.distribution, written=()) if self.distribution and self.family in FINITE_FAMILIES else None

    @cached_property
    def params(self) -> tuple[str, ...]:
        term = self.formula or self.distribution
        return t.params_in(term) if term else ()

    @property
    def is_input(self) -> bool:
        return not (self.parents or self.written or self.formula or self.latent or self.is_event or self.censored)

    @property
    def is_written(self) -> bool:
        """Whether a formula gives the node or every parameter of its family, so that it needs no conditioner."""
        return self.formula is not None if self.distribution is None else is_written(self.distribution)

    @property
    def is_learned(self) -> bool:
        return not self.is_written or bool(self.params)


@dataclass(frozen=True)
class Data:
    """The data clause. A model that is given a table and has no clause gets an empty one."""

    span: Span
    path: Path | None = None
    where: t.Term | None = None
    weight: t.Var | None = None
    survey: t.Var | None = None
    cluster: t.Var | None = None
    regime: t.Var | None = None
    missing: tuple[t.Level, ...] | None = None
    encoding: str | None = None
    sheet: str | None = None
    as_in_0_1: bool = False
    """For a fit of dcgl 0.1: dates and money are text, `NA` is always missing, and levels go by the alphabet."""
    panel: t.Var | None = None
    time: t.Var | None = None


@dataclass(frozen=True)
class Assumption:
    kind: str
    """A key of `questions.ASSUMPTIONS`. `model` names no nodes, and `continuous` only a `cause`."""
    cause: str = ""
    effect: str = ""

    def __str__(self) -> str:
        nodes = " -> ".join(filter(None, (self.cause, self.effect)))
        return f"{self.kind}({nodes})" if nodes else self.kind


@dataclass(frozen=True)
class Query:
    name: str
    span: Span
    term: t.Term
    sweeps: tuple[t.Sweep, ...] = ()
    settings: Settings = field(default_factory=dict)
    assumptions: tuple[Assumption, ...] = ()

    @property
    def is_sample(self) -> bool:
        return isinstance(self.term, t.Measure) and self.term.kind == "sample"

    @property
    def parts(self) -> list[t.Term]:
        """Its sweeps, its term, and every term inside them."""
        return [part for root in (*self.sweeps, self.term) for part in t.walk(root)]


@dataclass(frozen=True)
class Assertion:
    """A condition over answers. Measures that it holds itself are queries of its own."""

    span: Span
    condition: t.Term
    queries: tuple[Query, ...]


@dataclass(frozen=True)
class Graph:
    """The causal graph, with the model's data clause, options and assumptions."""

    source: Source
    nodes: dict[str, Node]
    """Inputs first, and every other node after its parents."""
    confounders: tuple[tuple[str, ...], ...]
    params: dict[str, Span]
    data: Data | None
    options: Options
    assumptions: tuple[Assumption, ...] = ()
    undirected: tuple[Arrow, ...] = ()
    """The edges whose direction is open. The nodes' parents hold one admissible orientation of them, so that the graph
    can be fitted and tested. What depends on directions must read `arrows`, or try each orientation."""
    forbidden: frozenset[Arrow] = frozenset()
    timeline: Timeline | None = None
    """For a model with lags or events, once it has a table."""
    groups: dict[str, frozenset[str]] = field(default_factory=dict, compare=False)
    """Each `group`'s nodes. They only shorten what is said of them."""

    @cached_property
    def arrows(self) -> tuple[Arrow, ...]:
        """The edges whose direction is known, as cause and effect."""
        undirected = set(map(frozenset, self.undirected))
        pairs = ((parent, name) for name, node in self.nodes.items() for parent in node.parents)
        return tuple(pair for pair in pairs if frozenset(pair) not in undirected)

    def oriented(self, directions: Iterable[Arrow]) -> "Graph":
        """The graph with an arrow for each open edge."""
        parents: dict[str, list[str]] = {name: [] for name in self.nodes}
        for cause, effect in (*self.arrows, *sorted(directions)):
            parents[effect].append(cause)
        nodes = {name: replace(node, parents=tuple(parents[name])) for name, node in self.nodes.items()}
        return replace(self, nodes=causal_order(nodes), undirected=())

    @cached_property
    def order(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.nodes)}

    @cached_property
    def inputs(self) -> tuple[str, ...]:
        return tuple(name for name, node in self.nodes.items() if node.is_input)

    @cached_property
    def lags(self) -> dict[str, t.Lag]:
        return {name: node.lag for name, node in self.nodes.items() if node.lag}

    @cached_property
    def events(self) -> tuple[str, ...]:
        return tuple(name for name, node in self.nodes.items() if node.is_event)

    @property
    def is_dynamic(self) -> bool:
        """Whether it has lags or events, so that a unit's rows make up a history."""
        return bool(self.lags or self.events)

    @cached_property
    def time_node(self) -> str | None:
        """The node whose values are those of the `time` column, if there is one."""
        time = self.data.time if self.data else None
        readers = (name for name, node in self.nodes.items() if (node.source or t.Var(name, span=node.span)) == time)
        return next(readers, None)

    @cached_property
    def joints(self) -> set[tuple[str, ...]]:
        """The groups in `confounders` that are joint units."""
        return {(*node.earlier, name) for name, node in self.nodes.items() if node.earlier} & set(self.confounders)

    @cached_property
    def children(self) -> dict[str, list[str]]:
        children: dict[str, list[str]] = {name: [] for name in self.nodes}
        for node in self.nodes.values():
            for parent in node.parents:
                children[parent].append(node.name)
        return children

    @cached_property
    def parametric(self) -> set[str]:
        """The nodes whose mechanism reads a parameter, itself or through deterministic nodes."""
        direct = [name for name, node in self.nodes.items() if node.params]
        return closure(direct, lambda name: self.children[name] if self.nodes[name].formula else ())

    @cached_property
    def learned(self) -> set[str]:
        """The nodes whose mechanism has anything to learn from data, if only a parameter that it reads."""
        return self.parametric | {name for name, node in self.nodes.items() if node.is_learned}

    @cached_property
    def policies(self) -> dict[str, Policy]:
        return {name: node.policy for name, node in self.nodes.items() if node.policy}

    def policies_in(self, term: t.Term) -> tuple[str, ...]:
        """The policies that a term reads, itself or through other nodes."""
        read = self.ancestors(self.nodes.keys() & t.names_in(term, ())) if self.policies else ()
        return tuple(name for name in self.policies if name in read)

    def ordered(self, names: Iterable[str]) -> tuple[str, ...]:
        return tuple(sorted(set(names), key=self.order.__getitem__))

    def ancestors(self, names: Iterable[str]) -> set[str]:
        """The nodes themselves and all that is upstream of them."""
        return closure(names, lambda name: self.nodes[name].parents)

    def descendants(self, names: Iterable[str]) -> set[str]:
        return closure(names, self.children.__getitem__)

    def sources(self, names: Iterable[str], assigned: Collection[str] = ()) -> set[str]:
        """The nodes themselves, with each deterministic one replaced by the random nodes that it is computed from.

        One that is `assigned` no longer follows its formula, and stays.
        """

        def is_computed(name: str) -> bool:
            return self.nodes[name].formula is not None and name not in assigned

        reached = closure(names, lambda name: self.nodes[name].parents if is_computed(name) else ())
        return {name for name in reached if not is_computed(name)}


def causal_order(nodes: dict[str, Node]) -> dict[str, Node]:
    """Inputs first, then by depth, then by name, so that the order of the file changes nothing."""
    parents = {name: node.parents + node.earlier for name, node in nodes.items()}
    return {name: nodes[name] for name in by_depth(parents, lambda name: (not nodes[name].is_input, name))}


def by_depth(parents: Mapping[str, Iterable[str]], key: Callable[[str], Any]) -> list[str]:
    """A topological order: the roots, then the nodes that read only those, and so on. `key` sorts each layer."""
    sorter = TopologicalSorter(parents)
    sorter.prepare()
    order: list[str] = []
    while ready := sorter.get_ready():
        order += sorted(ready, key=key)
        sorter.done(*ready)
    return order


def cycle_in(parents: Mapping[str, Iterable[str]]) -> list[str]:
    """The nodes along a cycle, from one back to itself. Empty if there is none."""
    try:
        TopologicalSorter(parents).prepare()
    except CycleError as failure:
        return failure.args[1]
    return []


def closure(start: Iterable[T], neighbours: Callable[[T], Iterable[Any]]) -> set[T]:
    """All that can be reached from `start`, itself included."""
    reached = set(start)
    pending = list(reached)
    while pending:
        for neighbour in neighbours(pending.pop()):
            if neighbour not in reached:
                reached.add(neighbour)
                pending.append(neighbour)
    return reached
