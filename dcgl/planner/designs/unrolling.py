"""A model with lags or events as an ordinary graph, which has a node for each time: `marker@3`."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from math import isclose
from typing import NamedTuple

from dcgl.data.history import starts_apart
from dcgl.data.study import Study
from dcgl.diagnostics import error, listed
from dcgl.identify.projection import Admg, admg_of
from dcgl.identify.tian import pillow
from dcgl.model import terms as t
from dcgl.model.arithmetic import fold
from dcgl.model.dates import Date, as_date
from dcgl.model.graph import Node
from dcgl.model.printer import Verbatim, show, show_level, show_name
from dcgl.model.timeline import Timeline

MAX_NODES = 10_000
"""It bounds the memory of a simulation, which holds every node's draws."""
BURN_IN = 100
"""How many periods of one series are drawn before the first time that a measure names. Set by judgement."""


@dataclass(frozen=True)
class Generated(Node):
    """A node that has a mechanism, even in a period before any of its parents."""

    @property
    def is_input(self) -> bool:
        return False


class NodeInPeriod(NamedTuple):
    """The model's node and the period that an unrolled node stands for."""

    node: str
    period: int


@dataclass(frozen=True)
class Unrolled:
    """The periods of a model from `first` to `last`. A node that never changes is there once, by its own name."""

    model: Study
    """The study of one period, without its latents."""
    timeline: Timeline
    last: int
    first: int = 0
    """One series may start later than its table. The values that its first lags read are then inputs."""
    learns_inputs: bool = False
    """Whether the inputs but the time get mechanisms too, by the chain rule, for want of the units' own values."""

    @cached_property
    def places(self) -> dict[str, NodeInPeriod]:
        """The model's node and the period of each unrolled node, in the order of time.

        Within a period, events come as late as they can.
        """
        graph, earlier = self.model.graph, self.timeline.earlier_events
        names = [name for name in graph.nodes if name not in graph.lags]
        names.sort(key=lambda name: (len(earlier.get(name, ())), graph.nodes[name].is_event))
        places: dict[str, NodeInPeriod] = {}
        for lag in graph.lags.values():
            for period in range(max(0, self.first - lag.periods), self.first):
                places.setdefault(self.name(lag.node, period), NodeInPeriod(lag.node, period))
        for period in range(self.first, self.last + 1):
            for node in names:
                places.setdefault(self.name(node, period), NodeInPeriod(node, period))
        return places

    @cached_property
    def study(self) -> Study:
        """The unrolled graph, with no table. A confounder joins its nodes at all times."""
        graph = self.model.graph
        nodes = sorted(map(self._node, self.places), key=lambda node: not node.is_input)
        parents = {parent for node in nodes for parent in node.parents}
        # What no row shows and no node reads is summed out, and is no part of anyone's history.
        seen = [name for name in self.places if name in parents or self.is_recorded(name)]
        confounders = tuple(
            tuple(name for name in seen if self.places[name].node in group) for group in graph.confounders
        )
        unrolled = replace(graph, nodes={node.name: node for node in nodes}, confounders=confounders, timeline=None)
        return Study(unrolled, {name: self.model.domains[node] for name, (node, _) in self.places.items()})

    @cached_property
    def admg(self) -> Admg:
        return admg_of(self.study)

    def name(self, node: str, period: int) -> str:
        if node in self.timeline.constant:
            return node
        return Verbatim(f"{show_name(node)}@{show_time(self.timeline, period)}")

    def parent(self, parent: str, period: int) -> str | None:
        """What a node reads in a period, for one of its parents in the model. None for a lag that is too early."""
        if lag := self.model.graph.lags.get(parent):
            return self.name(lag.node, period - lag.periods) if period >= lag.periods else None
        return self.name(parent, period)

    def is_shared(self, name: str) -> bool:
        """Whether a learned node has the mechanism that the later periods share, and not one of its own."""
        (node, period), graph = self.places[name], self.model.graph
        is_first = not self._has_all_parents(name) or (period == 0 and starts_apart(node, graph, self.timeline))
        is_confounded = any(node in group for group in graph.confounders)
        return not (is_first or name in self.timeline.constant or is_confounded or graph.nodes[node].is_input)

    def is_recorded(self, name: str) -> bool:
        node, period = self.places[name]
        return period not in self.timeline.unrecorded.get(node, ())

    def earlier_events(self, name: str) -> list[str]:
        """The events that must all be 0 for a unit to have this node."""
        node, period = self.places[name]
        before = [self.name(event, period - 1) for event in self.model.graph.events] if period else []
        return before + [self.name(event, period) for event in self.timeline.earlier_events.get(node, ())]

    def district(self, name: str, needed: Collection[str]) -> frozenset[str]:
        """The nodes that hidden causes join to this one, leaving out those that the `needed` ones can do without."""
        district = self.admg.district([name])
        ancestral = self.admg.ancestors(district.intersection(needed), district)
        return self.admg.district([name], ancestral) if name in ancestral else district

    def predictors(self, name: str, needed: Collection[str]) -> tuple[str, ...]:
        """What a node is drawn given among units at risk: its parents, and if it is confounded, the history too."""
        given = pillow(self.study.graph, self.admg, name, self.district(name, needed))
        period, nodes = self.places[name].period, self.study.graph.nodes
        return tuple(other for other in given if not (nodes[other].is_event and self.places[other].period < period))

    def measure(self, measure: t.Measure) -> t.Measure:
        """A measure whose times are constants, over the unrolled nodes. A node with no time is read at the first."""
        return t.mapped(measure, partial(self.term, period=0))

    def term(self, term: t.Term, period: int) -> t.Term:
        """A term as it is read in a period. Before the first one, a lag is 0."""
        match term:
            case t.Lag(_, node, periods) if period < periods:
                return t.Const(0.0, span=term.span)
            case t.Lag(_, node, periods):
                return t.Var(self.name(node, period - periods), span=term.span)
            case t.Var(node):
                return t.Var(self.name(node, period), span=term.span)
            case t.At(body, time):
                return self.term(body, period_of(time, self.timeline))
            case t.In(world, body):
                return t.In(self._world(world), self.term(body, period), span=term.span)
        return t.mapped(term, partial(self.term, period=period)) if t.children(term) else term

    @cached_property
    def _worlds(self) -> dict[t.World, t.World]:
        return {}

    def _world(self, world: t.World) -> t.World:
        """An assignment with no time holds at each, but for those that another assignment names."""
        if world not in self._worlds:
            unrolled: dict[str, t.Assignment] = {}
            for assignment in sorted(world, key=lambda assignment: assignment.time is not None):
                for period in self._periods(assignment):
                    name = self.name(assignment.node, period)
                    unrolled[name] = t.Assignment(name, self.term(assignment.value, period), span=assignment.span)
            self._worlds[world] = tuple(unrolled[name] for name in sorted(unrolled))
        return self._worlds[world]

    def _has_all_parents(self, name: str) -> bool:
        node, period = self.places[name]
        return all(self.parent(parent, period) for parent in self.model.graph.nodes[node].parents)

    def _periods(self, assignment: t.Assignment) -> range:
        if assignment.time:
            period = period_of(assignment.time, self.timeline)
            return range(period, period + 1)
        return range(1 if assignment.node in self.timeline.constant else self.last + 1)

    def _earlier_inputs(self, name: str) -> tuple[str, ...]:
        """The inputs that one is drawn given: the constants, and the others of its own period and the one before."""
        graph, period, names = self.model.graph, self.places[name].period, [*self.places]
        return tuple(
            other
            for other in names[: names.index(name)]
            if graph.nodes[node := self.places[other].node].is_input and node != graph.time_node
            if other in self.timeline.constant or self.places[other].period >= period - 1
        )

    def _node(self, name: str) -> Node:
        """Where a lag is too early, what is written of a random node does not hold. One series takes it as given."""
        node = self.model.graph.nodes[self.places[name].node]
        period = self.places[name].period
        is_first = not (node.formula or self._has_all_parents(name))
        if node.is_input and self.learns_inputs and node.name != self.model.graph.time_node:
            return Generated(name, node.span, self._earlier_inputs(name))
        if node.is_input or period < self.first or (is_first and self.timeline.is_series):
            return Node(name, node.span, source=node.source if name == node.name else None)
        if is_first and node.distribution and node.written:
            node = replace(node, distribution=None)
        node = t.mapped(node, partial(self.term, period=period), ("formula", "distribution"))
        parents = [*filter(None, (self.parent(parent, period) for parent in node.parents))]
        parents += self.earlier_events(name) if node.is_event else []
        return Generated(
            name,
            node.span,
            tuple(dict.fromkeys(parents)),
            node.distribution,
            node.formula,
            node.source if name == node.name else None,
            node.latent,
            node.settings,
            is_event=node.is_event,
        )


def unrolled_for(model: Study, timeline: Timeline, measures: Collection[t.Measure]) -> Unrolled:
    """The periods up to the last that the measures name. Their times must be constants."""
    times = {time for measure in measures for time in t.times_in(measure)}
    periods = [period_of(time, timeline) for time in times] or [0]
    assignments = (part for measure in measures for part in t.assignments_in(measure))
    may_start_late = timeline.is_series and all(assignment.time for assignment in assignments)
    first, last = max(0, min(periods) - BURN_IN) if may_start_late else 0, max(periods)
    size = (last + 1 - first) * (len(model.graph.nodes) - len(model.graph.lags) - len(timeline.constant))
    if size > MAX_NODES:
        message = f"up to time {show_time(timeline, last)} the model has {size:,} nodes, and the limit is {MAX_NODES:,}"
        hint = "ask about an earlier time: the mechanisms are the same, and are learned from all the rows"
        raise error("limit", next(iter(measures)).span, message, hint)
    return Unrolled(model, timeline, last, first)


def show_time(timeline: Timeline, period: int) -> str:
    return show_level(time_of(timeline, period))


def time_of(timeline: Timeline, period: int) -> float:
    return Date(timeline.times[period]) if timeline.are_dates else timeline.times[period]


def constant_time(time: t.Term) -> t.Level | None:
    """The value of a time that reads no sweep variable. A text that spells a date is that date."""

    def folded(term: t.Term) -> t.Term:
        if isinstance(term, t.Const) and isinstance(term.value, str) and (date := as_date(term.value)) is not None:
            return replace(term, value=date)
        if isinstance(term, t.Const) and isinstance(term.value, int):
            return replace(term, value=float(term.value))
        return fold(t.mapped(term, folded))

    return value.value if isinstance(value := folded(time), t.Const) else None


def period_of(time: t.Term, timeline: Timeline) -> int:
    """The period at this time; or the only one in the day, month or quarter that it spells."""
    value = constant_time(time)
    if isinstance(value, float) and isinstance(value, Date) == timeline.are_dates:
        end = value.end if isinstance(value, Date) and value.end else value
        exact = [period for period, at in enumerate(timeline.times) if isclose(at, value, rel_tol=1e-11, abs_tol=1e-9)]
        if len(periods := exact or [period for period, at in enumerate(timeline.times) if value <= at < end]) == 1:
            return periods[0]
    times = [show_time(timeline, period) for period in range(len(timeline.times))]
    known = listed(times) if len(times) <= 4 else f"{times[0]}, {times[1]} … {times[-1]}"
    asked = show(time) if value is None else show_level(value)
    raise error("unknown-time", time.span, f"no period is at time {asked}; the times in the table are {known}")


def timed_reads(term: t.Term, time: t.Term | None = None) -> Iterator[tuple[t.Var, t.Term | None]]:
    """Each node that the term reads outside its assignments, with its time if it has one."""
    match term:
        case t.Var():
            yield term, time
        case t.At(body, inner_time):
            yield from timed_reads(body, inner_time)
        case t.In(_, body):
            yield from timed_reads(body, time)
        case _:
            for part in t.children(term):
                yield from timed_reads(part, time)
