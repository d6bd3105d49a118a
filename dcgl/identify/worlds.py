"""The parallel-worlds graph: every node in every world that a query reads, with equal ones merged.

It is a list of steps, each a function of earlier ones. Two steps of the same form are one step, so a node that an
assignment does not reach is shared by the worlds, and one that it does reach appears twice with the same noise.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field

from dcgl.diagnostics import Span
from dcgl.identify.explicit import InputConfounder
from dcgl.model import terms as t
from dcgl.model.arithmetic import fold
from dcgl.model.graph import Graph, closure

ACTUAL: t.World = ()


@dataclass(frozen=True)
class Known:
    """A value that reads no node: a constant, a parameter, a sweep variable, a row's cell or another measure."""

    term: t.Term
    args: tuple[int, ...] = ()


@dataclass(frozen=True)
class Apply:
    name: str
    args: tuple[int, ...]
    keys: t.Keys | None = None
    """For a lookup, whose arguments are its nodes and then the value of each row."""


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


@dataclass
class Worlds:
    graph: Graph
    steps: list[Step] = field(default_factory=list)
    fixed: set[int] = field(default_factory=set)
    """The steps that depend on no noise."""
    pins: dict[int, int] = field(default_factory=dict)
    """Steps that evidence has shown to equal a fixed step, which is read in their place from then on."""
    origins: dict[int, t.In] = field(default_factory=dict)
    """The node and world for which a step was first made, to name it by."""
    _numbers: dict[Step, int] = field(default_factory=dict)
    _reached: dict[t.World, set[str]] = field(default_factory=dict)
    _values: dict[t.World, dict[str, int]] = field(default_factory=dict)

    def add(self, step: Step) -> int:
        if step not in self._numbers:
            self._numbers[step] = len(self.steps)
            if not isinstance(step, Instance) and self.fixed.issuperset(step.args):
                self.fixed.add(len(self.steps))
            self.steps.append(step)
        return self._numbers[step]

    def apply(self, name: str, *args: int) -> int:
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
        return self.compute(term, lambda name: self.value(name, world))

    def value(self, node: str, world: t.World = ACTUAL) -> int:
        """The node in the world."""
        step = self.unpinned(node, world)
        return self.pins.get(step, step)

    def unpinned(self, node: str, world: t.World = ACTUAL) -> int:
        values = self._values.setdefault(world, {})
        if node in values:
            return values[node]
        assigned = {each.node: each.value for each in world}
        pending = [node]
        while pending:
            name = pending[-1]
            reads = t.names_in(assigned[name], (t.Measure, t.In)) if name in assigned else (name,)
            needs = [*reads, *self.graph.nodes[name].parents] if name in reads else reads
            if name in values:
                pending.pop()
            elif lacking := [need for need in needs if need != name and need not in values]:
                pending += reversed(lacking)
            else:
                values[name] = (
                    self._assigned(name, assigned[name], world) if name in assigned else self.natural(name, world)
                )
        return values[node]

    def natural(self, name: str, world: t.World) -> int:
        """What the node's own mechanism gives in the world, whether or not it is assigned there."""
        node = self.graph.nodes[name]
        if node.formula:
            return self._named(self.step(node.formula, world), name, world)
        parents = () if node.is_written else tuple(self.value(each, world) for each in self.graph.ordered(node.parents))
        if isinstance(node, InputConfounder):
            parents += tuple(map(self.value, node.reads_actual))
        if node.earlier:
            # The earlier parts of a joint unit are read as they arise, since setting one does not move the others.
            before = self.natural(node.earlier[-1], world)
            parents = (*self.steps[before].args, before)
        written = self._written(node.distribution, lambda parent: self.value(parent, world))
        return self._named(self.add(Instance(name, parents, written, node.distribution)), name, world)

    def copy_of(self, name: str) -> int:
        """A new variable for a sum over the node."""
        number, span = self.add(Instance(name, (), (), None, copy=1 + len(self.steps))), self.graph.nodes[name].span
        self.origins[number] = t.In(ACTUAL, t.Var(f"{name}′", span=span), span=span)
        return number

    def assignments(self) -> list[tuple[t.Assignment, t.World, int]]:
        """Every assignment that has been read so far, with its world and its value."""
        read = [(each, world) for world, values in self._values.items() for each in world if each.node in values]
        return [(each, world, self.value(each.node, world)) for each, world in read]

    def ancestors(self, steps: Iterable[int]) -> set[int]:
        return closure(steps, lambda step: self.steps[step].args)

    def instances(self, steps: Iterable[int]) -> dict[int, Instance]:
        return {number: step for number in sorted(steps) if isinstance(step := self.steps[number], Instance)}

    def _assigned(self, name: str, value: t.Term, world: t.World) -> int:
        def read(other: str) -> int:
            step = self.natural(name, world) if other == name else self.unpinned(other, world)
            return self.pins.get(step, step)

        if isinstance(value, t.Distribution):
            return self._named(self.add(Instance(name, (), self._written(value, read), value, world)), name, world)
        return self.compute(value, read)

    def _written(
        self, family: t.Distribution | None, read: Callable[[str], int]
    ) -> tuple[tuple[str, tuple[int, ...]], ...]:
        written = family.written if family else ()
        items = [(name, term.items if isinstance(term, t.Vector) else (term,)) for name, term in written]
        return tuple((name, tuple(self.compute(term, read) for term in terms)) for name, terms in items)

    def compute(self, term: t.Term, read: Callable[[str], int]) -> int:
        """The step for a term, given the step for each node that it reads outside brackets."""
        match term:
            case t.Var(name):
                return read(name)
            case t.In(world, body):
                return self.step(body, world)
            case t.Op(name, args):
                return self.apply(name, *[self.compute(arg, read) for arg in args])
            case t.Lookup(args, keys, values):
                return self.add(Apply("lookup", tuple([self.compute(arg, read) for arg in args + values]), keys))
        return self.add(Known(term))

    def _named(self, step: int, name: str, world: t.World) -> int:
        span = self.graph.nodes[name].span
        if world not in self._reached:
            self._reached[world] = self.graph.descendants(each.node for each in world)
        self.origins.setdefault(
            step, t.In(world if name in self._reached[world] else ACTUAL, t.Var(name, span=span), span=span)
        )
        return step


def connected(roots: Iterable[int], links: dict[int, Iterable[Hashable]]) -> set[int]:
    """The steps that a chain of links joins to the roots. A step links to other steps, and to any shared label."""
    neighbours: dict[Hashable, list[Hashable]] = defaultdict(list)
    for step, others in links.items():
        for other in others:
            neighbours[step].append(other)
            neighbours[other].append(step)
    return {each for each in closure(roots, neighbours.__getitem__) if isinstance(each, int)}
