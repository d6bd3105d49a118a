"""The parallel-worlds graph: every node in every world that a query reads, with equal ones merged.

It is a list of steps, each a function of earlier ones. Two steps of the same form are one step, so a node that an
assignment does not reach is shared by the worlds, and one that it does reach appears twice with the same noise.
"""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from functools import partial

from dcgl.diagnostics import Span
from dcgl.identify.explicit import InputConfounder
from dcgl.model import terms as t
from dcgl.model.arithmetic import encode, fold
from dcgl.model.graph import Graph, closure

ACTUAL: t.World = ()


@dataclass(frozen=True)
class Known:
    """A value that reads no node: a constant, a parameter, a sweep variable, a row's cell or another measure."""

    term: t.Term
    args: tuple[int, ...] = ()


@dataclass(frozen=True)
class Apply:
    """An operator or a function, of earlier steps."""

    name: str
    args: tuple[int, ...]
    keys: t.Keys | None = None
    """For a lookup, whose arguments are its nodes and then the value of each row."""
    constants: tuple[float, ...] = ()
    """The rows' values in place of those arguments, if all are constant. A large table is then one step."""


@dataclass(frozen=True)
class Instance:
    """A random node, given what its mechanism reads."""

    node: str
    parents: tuple[int, ...]
    """What the conditioner reads. Empty if the node is written out."""
    written: tuple[tuple[str, tuple[int, ...]], ...]
    distribution: t.Distribution | None = field(compare=False)
    fresh: t.World | None = None
    """For a random intervention, the world that draws it."""
    copy: int = 0
    """Above 0 for a variable of a formula's sum, which is the node in no world."""

    @property
    def args(self) -> tuple[int, ...]:
        return self.parents + tuple(step for _, steps in self.written for step in steps)

    @property
    def noise(self) -> Hashable:
        return self.node, self.fresh, self.copy


Step = Known | Apply | Instance

Origin = tuple[str, t.World]


@dataclass(frozen=True)
class _Reading:
    """What has been read of one world. Hashing a world is slow, so it is looked up once and not for each node."""

    world: t.World
    assigned: dict[str, t.Term]
    reached: set[str]
    """The nodes that the assignments can change."""
    steps: dict[str, int] = field(default_factory=dict)


@dataclass
class Worlds:
    """The steps that have been made so far. A step is referred to by its place in the list."""

    graph: Graph
    steps: list[Step] = field(default_factory=list)
    fixed: set[int] = field(default_factory=set)
    """The steps that depend on no noise."""
    pins: dict[int, int] = field(default_factory=dict)
    """Steps that evidence has shown to equal a fixed step, which is read in their place from then on."""
    origins: dict[int, Origin] = field(default_factory=dict)
    """The node and world for which a step was first made, to name it by."""
    spellings: dict[tuple[int, int], list[tuple[t.Term, Callable[[str], int]]]] = field(default_factory=dict)
    """By an operation's step and an argument's: each way that it was written, and what gives a name's step there."""
    _numbers: dict[Step, int] = field(default_factory=dict)
    _readings: dict[t.World, _Reading] = field(default_factory=dict)

    def add(self, step: Step) -> int:
        number = self._numbers.setdefault(step, len(self.steps))
        if number == len(self.steps):
            if not isinstance(step, Instance) and self.fixed.issuperset(step.args):
                self.fixed.add(number)
            self.steps.append(step)
        return number

    def apply(self, name: str, *args: int) -> int:
        """The step for an operation, with constants folded."""
        terms = [step.term for arg in args if isinstance(step := self.steps[arg], Known)]
        if name == "and" and any(isinstance(term, t.Const) and not term.value for term in terms):
            return self.constant(0.0)
        if name == "if" and isinstance(condition := getattr(self.steps[args[0]], "term", None), t.Const):
            return args[1] if condition.value else args[2]
        if len(terms) == len(args) and isinstance(
            folded := fold(t.Op(name, tuple(terms), span=terms[0].span)), t.Const
        ):
            return self.add(Known(folded))
        return self.add(Apply(name, args))

    def constant(self, value: t.Level) -> int:
        return self.add(Known(t.Const(value, span=Span(self.graph.source))))

    def step(self, term: t.Term, world: t.World = ACTUAL) -> int:
        return self.compute(term, partial(self._value, self._reading(world)))

    def value(self, node: str, world: t.World = ACTUAL) -> int:
        """The node in the world."""
        return self._value(self._reading(world), node)

    def values(self, nodes: Iterable[str], world: t.World) -> dict[str, int]:
        reading = self._reading(world)
        return {node: self._value(reading, node) for node in nodes}

    def unpinned(self, node: str) -> int:
        """The node in the actual world, whatever evidence has shown it to equal."""
        return self._unpinned(self._reading(ACTUAL), node)

    def natural(self, name: str, world: t.World) -> int:
        """What the node's own mechanism gives in the world, whether or not it is assigned there."""
        return self._natural(self._reading(world), name)

    def copy_of(self, name: str) -> int:
        """A new variable for a sum over the node."""
        number = self.add(Instance(name, (), (), None, copy=1 + len(self.steps)))
        self.origins[number] = f"{name}′", ACTUAL
        return number

    def assignments(self) -> list[tuple[t.Assignment, t.World, int]]:
        """Every assignment that has been read so far, with its world and its value."""
        every = [(given, reading) for reading in self._readings.values() for given in reading.world]
        read = [(given, reading) for given, reading in every if given.node in reading.steps]
        return [(given, reading.world, self._value(reading, given.node)) for given, reading in read]

    def ancestors(self, steps: Iterable[int]) -> set[int]:
        return closure(steps, lambda step: self.steps[step].args)

    def instances(self, steps: Iterable[int]) -> dict[int, Instance]:
        return {number: step for number in sorted(steps) if isinstance(step := self.steps[number], Instance)}

    def compute(self, term: t.Term, read: Callable[[str], int]) -> int:
        """The step for a term, given the step for each node that it reads outside brackets."""
        match term:
            case t.Var(name):
                return read(name)
            case t.In(world, body):
                return self.step(body, world)
            case t.Op(name, args):
                steps = [self.compute(arg, read) for arg in args]
                number = self.apply(name, *steps)
                for step, arg in zip(steps, args, strict=True):
                    self.spellings.setdefault((number, step), []).append((arg, read))
                return number
            case t.Lookup(args, keys, values):
                constants = tuple(encode(value.value) for value in values if isinstance(value, t.Const))
                if len(constants) < len(values):
                    args, constants = args + values, ()
                return self.add(Apply("lookup", tuple([self.compute(arg, read) for arg in args]), keys, constants))
        return self.add(Known(term))

    def _reading(self, world: t.World) -> _Reading:
        if (reading := self._readings.get(world)) is None:
            assigned = {assignment.node: assignment.value for assignment in world}
            reading = self._readings[world] = _Reading(world, assigned, self.graph.descendants(assigned))
        return reading

    def _value(self, reading: _Reading, node: str) -> int:
        step = reading.steps[node] if node in reading.steps else self._unpinned(reading, node)
        return self.pins.get(step, step)

    def _unpinned(self, reading: _Reading, node: str) -> int:
        steps, assigned, pending = reading.steps, reading.assigned, [node]
        while node not in steps:
            name = pending[-1]
            needs = self.graph.nodes[name].parents
            if name in assigned:
                reads = t.names_in(assigned[name], (t.Measure, t.In))
                needs = (*(other for other in reads if other != name), *(needs if name in reads else ()))
            if name in steps:
                pending.pop()
            elif lacking := [need for need in needs if need not in steps]:
                pending += reversed(lacking)
            else:
                steps[pending.pop()] = (self._assigned if name in assigned else self._natural)(reading, name)
        return steps[node]

    def _natural(self, reading: _Reading, name: str) -> int:
        node = self.graph.nodes[name]
        read = partial(self._value, reading)
        if node.formula:
            return self._named(self.compute(node.formula, read), name, reading)
        parents = () if node.is_written else tuple(map(read, self.graph.ordered(node.parents)))
        if isinstance(node, InputConfounder):
            parents += tuple(map(self.value, node.reads_actual))
        if node.earlier:
            # The earlier parts of a joint unit are read as they arise, since setting one does not move the others.
            before = self._natural(reading, node.earlier[-1])
            parents = (*self.steps[before].args, before)
        written = self._written(node.distribution, read) if node.distribution else ()
        return self._named(self.add(Instance(name, parents, written, node.distribution)), name, reading)

    def _assigned(self, reading: _Reading, name: str) -> int:
        def read(other: str) -> int:
            step = self._natural(reading, name) if other == name else self._unpinned(reading, other)
            return self.pins.get(step, step)

        if isinstance(value := reading.assigned[name], t.Distribution):
            drawn = Instance(name, (), self._written(value, read), value, reading.world)
            return self._named(self.add(drawn), name, reading)
        return self.compute(value, read)

    def _written(self, family: t.Distribution, read: Callable[[str], int]) -> tuple[tuple[str, tuple[int, ...]], ...]:
        compute = partial(self.compute, read=read)
        return tuple((name, tuple(map(compute, t.entries(term)))) for name, term in family.written)

    def _named(self, step: int, name: str, reading: _Reading) -> int:
        self.origins.setdefault(step, (name, reading.world if name in reading.reached else ACTUAL))
        return step
