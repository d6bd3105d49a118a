"""A measure laid out on the parallel-worlds graph: its targets, and what its events say of each step."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial, reduce

from dcgl.data.study import Study
from dcgl.diagnostics import DcglError, Log, error
from dcgl.identify.worlds import ACTUAL, Apply, Instance, Worlds
from dcgl.model import terms as t
from dcgl.model.arithmetic import MIRRORED
from dcgl.model.censoring import indicator_of
from dcgl.model.graph import Graph, closure
from dcgl.model.printer import show
from dcgl.model.typecheck import Checker

RowNodes = Mapping[str, tuple[str, ...]]
"""For each row variable, the nodes that its row gives, and the indicators of those that it has censored."""

_INVERSES = {"exp": "log", "log": "exp", "sigmoid": "logit", "logit": "sigmoid", "neg": "neg"}
_INVERTIBLE = (*_INVERSES, "add", "sub", "mul", "div")


@dataclass
class Events:
    """A conjunction of events, sorted by how each can be imposed."""

    exact: dict[int, int] = field(default_factory=dict)
    """Instances, each with the step that gives its value."""
    ranges: dict[int, list[tuple[str, int]]] = field(default_factory=dict)
    """Instances, each with its comparisons to fixed steps."""
    filters: list[int] = field(default_factory=list)
    """Any other steps that must be true."""
    jacobians: list[int] = field(default_factory=list)
    """Derivatives whose size multiplies the density, where an exact value was found by solving an equation."""

    @property
    def steps(self) -> list[int]:
        bounds = [bound for comparisons in self.ranges.values() for _, bound in comparisons]
        return [*self.exact, *self.exact.values(), *self.ranges, *bounds, *self.filters, *self.jacobians]


@dataclass
class Unfolded:
    """A measure as steps of its parallel-worlds graph."""

    measure: t.Measure
    worlds: Worlds
    evidence: Events
    targets: list[int]
    """The measure's expressions. None for a density, which has `point` in their place."""
    point: Events
    """The values whose density is asked for."""
    assignments: list[tuple[t.Assignment, t.World, int]]
    """Those that the measure reads, each with its world and its value."""

    @property
    def assigned(self) -> list[str]:
        """The node of each assignment."""
        return [assignment.node for assignment, _, _ in self.assignments]


def unfold(measure: t.Measure, rows: RowNodes, study: Study, jointly: bool = False) -> Unfolded:
    """The measure's parallel-worlds graph, with its targets and its evidence as steps of that graph.

    `jointly` lets the events of a P or a density merge worlds as evidence does, and makes them its `point`.
    """
    graph = study.graph
    reader = _EventReader(study, Worlds(graph))
    evidence, point = Events(), Events()
    is_density = measure.kind.endswith("density")
    asks_events = is_density or (measure.kind == "P" and jointly)
    asked = list(_atoms(measure.args, ACTUAL, rows, graph)) if asks_events or measure.kind == "P" else []
    queue = [(atom, evidence) for atom in _atoms(measure.evidence, ACTUAL, rows, graph)]
    queue += [(atom, point) for atom in asked if asks_events]
    # Ancestors come first, so that a value pinned by one event is read by the next.
    for atom, events in sorted(queue, key=lambda pair: _depth(pair[0], graph)):
        if is_density and events is point and not _is_equation(atom):
            raise error(
                "type",
                atom.span,
                "a density needs a value for each node, as in density(y = 3)",
                "for an event, use P(...)",
            )
        reader.read(atom, events, pin=events is evidence or jointly)

    worlds = reader.worlds
    if worlds.constant(0.0) in evidence.filters:
        raise impossible_evidence(measure)
    targets = [] if asks_events else [worlds.step(arg) for arg in (asked if measure.kind == "P" else measure.args)]
    if measure.kind == "P" and not asks_events:
        targets = [reduce(partial(worlds.apply, "and"), targets or [worlds.constant(1.0)])]
    return Unfolded(measure, worlds, evidence, targets, point, worlds.assignments())


def impossible_evidence(measure: t.Measure, detail: str = "") -> DcglError:
    """The message shows each event as it was written, without the world of the measure's `do`."""
    written = (
        event.body if isinstance(event, t.In) and event.span is event.body.span else event for event in measure.evidence
    )
    span = measure.evidence[0].span if measure.evidence else measure.span
    message = f"the evidence `{', '.join(map(show, written))}` cannot happen{detail}"
    return error("impossible-evidence", span, message, "nothing can be conditioned on an event of probability 0")


def _depth(event: t.Term, graph: Graph) -> int:
    return max((graph.order[name] for name in t.names_in(event)), default=-1)


def _atoms(events: Iterable[t.Term], world: t.World, rows: RowNodes, graph: Graph) -> Iterator[t.In]:
    """The events one by one, each with its world, and each row as equations."""
    for event in events:
        span = event.span
        match event:
            case t.In(inner, body):
                yield from _atoms([body], inner, rows, graph)
            case t.Op("and", args):
                yield from _atoms(args, world, rows, graph)
            case t.Swept(name, True):
                given = set(rows[name])
                for node in (node for node in rows[name] if node in graph.nodes):
                    if not (graph.nodes[node].formula and _follows_from(node, given, graph)):
                        relation = "gt" if indicator_of(node) in given else "eq"
                        sides = t.Var(node, span=span), t.Field(name, node, span=span)
                        yield t.In(ACTUAL, t.Op(relation, sides, span=span), span=span)
            case _:
                yield t.In(world, event, span=span)


def _follows_from(name: str, given: set[str], graph: Graph) -> bool:
    def through(node: str) -> tuple[str, ...]:
        return graph.nodes[node].parents if graph.nodes[node].formula and node not in given else ()

    return all(node in given or graph.nodes[node].formula for node in closure(graph.nodes[name].parents, through))


def _is_equation(atom: t.In) -> bool:
    body = atom.body
    return isinstance(body, t.Op) and body.name == "eq" and sum(bool(t.names_in(side)) for side in body.args) == 1


@dataclass
class _EventReader:
    study: Study
    worlds: Worlds
    valued: dict[int, int] = field(default_factory=dict)
    """Instances that some event has given a value, and that value."""

    def read(self, atom: t.In, events: Events, pin: bool) -> None:
        """Adds one event to `events`. With `pin`, later events read a node that it fixes as that fixed value."""
        worlds = self.worlds
        number = worlds.step(atom)
        name, subject, bound = self._relation(number)
        instance = isinstance(worlds.steps[subject], Instance)
        if name == "eq" and instance and subject not in self.valued:
            events.exact[subject] = self.valued[subject] = bound
        elif name == "eq" and self._is_continuous(atom):
            self._solve(subject, bound, events, atom)
        elif name == "eq" and self._is_scaled(subject, bound):
            events.filters.append(worlds.apply("ne", bound, worlds.constant(0.0)))
            self._solve(subject, bound, events, atom)
        elif name in ("lt", "le", "gt", "ge") and instance:
            events.ranges.setdefault(subject, []).append((name, bound))
        elif isinstance(step := worlds.steps[number], Apply) and step.name == "eq":
            events.filters.append(worlds.apply("near", *step.args))
        else:
            events.filters.append(number)
        if name == "eq" and pin:
            worlds.pins.setdefault(subject, bound)

    def _relation(self, number: int) -> tuple[str, int, int]:
        """The event as a comparison of a varying step with a fixed one. Its name is empty if it has no such form."""
        worlds = self.worlds
        match worlds.steps[number]:
            case Instance():
                return "eq", number, worlds.constant(1.0)
            case Apply("not", (operand,)) if isinstance(worlds.steps[operand], Instance):
                return "eq", operand, worlds.constant(0.0)
            case Apply(name, (left, right)) if name in MIRRORED and (left in worlds.fixed) != (right in worlds.fixed):
                return (name, left, right) if right in worlds.fixed else (MIRRORED[name], right, left)
        return "", number, number

    def _is_continuous(self, atom: t.In) -> bool:
        checker = Checker(self.study.graph, self.study.domains, Log())
        sides = atom.body.args if isinstance(atom.body, t.Op) else ()
        return any(checker.domain(t.In(atom.world, side, span=side.span)).kind == "continuous" for side in sides)

    def _is_scaled(self, subject: int, value: int) -> bool:
        """Whether the subject is a continuous node times something else, and so has no mass at any value but 0."""
        step, worlds = self.worlds.steps[subject], self.worlds
        factors = (
            worlds.instances(step.args).values() if isinstance(step, Apply) and step.name in ("mul", "div") else ()
        )
        continuous = any(self.study.domains[factor.node].kind == "continuous" for factor in factors)
        return continuous and value != worlds.constant(0.0)

    def _solve(self, subject: int, value: int, events: Events, atom: t.In) -> None:
        """Impose `subject = value` by giving one continuous instance in it the value that makes it so."""
        worlds = self.worlds
        for pivot, instance in reversed(worlds.instances(self._within(subject)).items()):
            continuous = instance.fresh is None and self.study.domains[instance.node].kind == "continuous"
            if continuous and pivot not in self.valued and (path := self._path(subject, pivot)):
                for step, side in path:
                    value, derivative = self._undo(step, side, value)
                    events.jacobians.append(derivative)
                events.exact[pivot] = self.valued[pivot] = value
                return
        hint = "give a narrow range in its place, as in 2.9 < y < 3.1"
        raise error("exact-evidence", atom.span, f"`{show(atom.body)}` cannot be solved for any one noise term", hint)

    def _within(self, number: int) -> set[int]:
        steps = self.worlds.steps
        return closure([number], lambda step: steps[step].args if isinstance(steps[step], Apply) else ())

    def _path(self, number: int, pivot: int) -> list[tuple[Apply, int]]:
        """The invertible steps down to the pivot, each with the argument that leads there. Empty if there are none."""

        def reads(step: int) -> tuple[int, ...]:
            return (*self.worlds.steps[step].args, self.valued.get(step, step))

        path = []
        while number != pivot:
            step = self.worlds.steps[number]
            sides = [side for side, arg in enumerate(step.args) if pivot in closure([arg], reads)]
            if not isinstance(step, Apply) or step.name not in _INVERTIBLE or len(sides) != 1:
                return []
            path.append((step, sides[0]))
            number = step.args[sides[0]]
        return path

    def _undo(self, step: Apply, side: int, value: int) -> tuple[int, int]:
        """The argument that gives the step this value, and its derivative with respect to that value."""
        apply = self.worlds.apply
        one = self.worlds.constant(1.0)
        other = step.args[-1 - side]
        match step.name, side:
            case "add", _:
                return apply("sub", value, other), one
            case "sub", _:
                return (apply("sub", other, value) if side else apply("add", value, other)), one
            case "mul", _:
                return apply("div", value, other), apply("div", one, other)
            case "div", 0:
                return apply("mul", value, other), other
            case "div", 1:
                return apply("div", other, value), apply("div", other, apply("mul", value, value))
        solved = apply(_INVERSES[step.name], value)
        match step.name:
            case "exp":
                return solved, apply("div", one, value)
            case "log":
                return solved, solved
            case "sigmoid":
                return solved, apply("div", one, apply("mul", value, apply("sub", one, value)))
            case "logit":
                return solved, apply("mul", solved, apply("sub", one, solved))
        return solved, one
