"""Terms: expressions whose names are resolved and whose definitions are expanded. Equality ignores where they stand."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from dcgl.diagnostics import Span

Level = float | str
T = TypeVar("T")


@dataclass(frozen=True)
class Term:
    span: Span = field(compare=False, repr=False, kw_only=True)


@dataclass(frozen=True)
class Invalid(Term):
    """Stands where an error was reported, so that checking goes on around it."""


@dataclass(frozen=True)
class Const(Term):
    """A number, a date or a text level."""

    value: Level
    default_of: str = field(default="", compare=False)
    """The parameter of a definition that took this value because the call left it out."""


@dataclass(frozen=True)
class Var(Term):
    """A node, read in the world around it. In `from` and `where` it is a column."""

    name: str


@dataclass(frozen=True)
class Lag(Var):
    """A node's value so many periods earlier. Its name is its text, as in `lag(x, 2)`."""

    node: str
    periods: int


@dataclass(frozen=True)
class At(Term):
    """`body@time`: an expression whose nodes are read at that time."""

    body: Term
    time: Term


@dataclass(frozen=True)
class Param(Term):
    """A `param`: a number that is learned by maximum likelihood."""

    name: str


@dataclass(frozen=True)
class Swept(Term):
    """A sweep variable. One that runs over rows is an event: the row's nodes had its values."""

    name: str
    is_row: bool = False


@dataclass(frozen=True)
class Field(Term):
    """`row.node`: a cell of the row that a sweep variable stands for."""

    row: str
    node: str


@dataclass(frozen=True)
class Answered(Term):
    """In an assertion, the answer to a query."""

    name: str


@dataclass(frozen=True)
class Op(Term):
    """An operator or a function, by its name in `arithmetic.apply`."""

    name: str
    args: tuple[Term, ...]


@dataclass(frozen=True)
class Vector(Term):
    items: tuple[Term, ...]


@dataclass(frozen=True, eq=False)
class Keys:
    """The key columns of a lookup table. Compared by identity, since a table can be long."""

    rows: tuple[tuple[Const, ...], ...]


class Recoding(Keys):
    """The keys of a lookup that nobody wrote, between a column's labels and its codes. It is not shown."""


@dataclass(frozen=True)
class Lookup(Term):
    """The one of the `values` whose row of `keys` equals the `args`."""

    args: tuple[Term, ...]
    keys: Keys
    values: tuple[Term, ...]


@dataclass(frozen=True)
class Distribution(Term):
    """A family, with the parameters that are written out. `spike` is the value of a point mass mixed into it.

    What is written of the families in `parts` is kept here too, under names such as `2.loc`: see `dcgl.model.parts`.
    """

    family: str
    written: tuple[tuple[str, Term], ...] = ()
    levels: tuple[Level, ...] = ()
    spike: float | None = None
    parts: tuple["Distribution", ...] = ()
    settings: tuple[tuple[str, float], ...] = ()
    """Fixed bounds, sizes, and the value of a point among other families. They do not count as written out."""


@dataclass(frozen=True)
class Assignment(Term):
    """An intervention on one node: `node = value`, or `node ~ value` if that is a distribution."""

    node: str
    value: Term
    time: Term | None = None
    """With none, it holds at every time."""


World = tuple[Assignment, ...]
"""Assignments in order of node. The actual world has none."""


@dataclass(frozen=True)
class In(Term):
    """`body[world]`: a potential outcome. A measure's `do(...)` becomes one of these around each of its terms."""

    world: World
    body: Term


@dataclass(frozen=True)
class Measure(Term):
    """`kind(args | evidence)`, such as an `E`, a `P` or a `quantile`. `labels` head the columns of a `sample`."""

    kind: str
    args: tuple[Term, ...]
    evidence: tuple[Term, ...] = ()
    labels: tuple[str, ...] = field(default=(), compare=False)


@dataclass(frozen=True)
class Attribution(Term):
    """One node's Shapley value in a row's `anomaly`, a `change` or a `variance`. `node` gives its name as text."""

    kind: str
    node: Term
    target: Term
    events: tuple[Term, ...] = ()
    """The row, or the two periods."""


@dataclass(frozen=True)
class DesignTerm(Term):
    """A number that a design estimates in its own way. Its only children are the sweep variables in its fields."""

    method: ClassVar[str]
    estimator: ClassVar[str]

    def steps(self) -> list[str]:
        """How it is estimated, in words."""
        raise NotImplementedError


@dataclass(frozen=True)
class AncestorsOf(Term):
    nodes: tuple[str, ...]


@dataclass(frozen=True)
class LevelsOf(Term):
    node: str


@dataclass(frozen=True)
class GridOf(Term):
    node: str
    size: int


@dataclass(frozen=True)
class RowsOf(Term):
    path: Path | None
    nodes: tuple[str, ...]


Values = Vector | LevelsOf | GridOf | RowsOf | AncestorsOf


@dataclass(frozen=True)
class Sweep(Term):
    """`for name in values`. The name is unique within its query; what follows a # in it is not shown."""

    name: str
    values: Values


@dataclass(frozen=True)
class Reduce(Term):
    """`kind(body for …)`: the `sum`, `mean`, `min`, `max`, `argmin` or `argmax` over some sweeps."""

    kind: str
    body: Term
    sweeps: tuple[Sweep, ...]


def children(term: Term) -> tuple[Term, ...]:
    match term:
        case Op(_, args) | Vector(args):
            return args
        case Lookup(args, _, values):
            return args + values
        case Distribution(_, written):
            return tuple(value for _, value in written)
        case At(value, time) | Assignment(_, value, Term() as time):
            return value, time
        case Assignment(_, value) | Sweep(_, value):
            return (value,)
        case In(world, body):
            return (*world, body)
        case Measure(_, args, evidence):
            return args + evidence
        case Attribution(_, node, target, events):
            return (node, target, *events)
        case Reduce(_, body, sweeps):
            return (*sweeps, body)
        case DesignTerm():
            parts = (part for slot in fields(term) for root in _held(getattr(term, slot.name)) for part in walk(root))
            return tuple(dict.fromkeys(part for part in parts if isinstance(part, Swept | Field)))
    return ()


def _held(value: Any) -> list[Term]:
    """The terms in the value of a field, which may be nested tuples."""
    if isinstance(value, tuple):
        return [term for item in value for term in _held(item)]
    return [value] if isinstance(value, Term) else []


def mapped(holder: T, change: Callable[[Term], Term], names: Collection[str] = ()) -> T:
    """A copy of a dataclass, with `change` applied to each term in the named fields, or in all. It goes no deeper."""

    def changed(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(changed, value))
        return change(value) if isinstance(value, Term) else value

    names = names or [slot.name for slot in fields(holder)]  # type: ignore[arg-type]
    return replace(holder, **{name: changed(getattr(holder, name)) for name in names})  # type: ignore[type-var]


def walk(term: Term, stop: tuple[type[Term], ...] = ()) -> Iterator[Term]:
    """The term and all that is in it, without entering terms of the `stop` types."""
    pending = [term]
    while pending:
        part = pending.pop()
        yield part
        if not isinstance(part, stop):
            pending.extend(reversed(children(part)))


def entries(term: Term) -> tuple[Term, ...]:
    """The items of a list, or any other term alone."""
    return term.items if isinstance(term, Vector) else (term,)


def depth_of(term: Term) -> int:
    depth, layer = 0, [term]
    while layer:
        depth = depth + 1
        layer = [child for part in layer for child in children(part)]
    return depth


def names_in(term: Term, stop: tuple[type[Term], ...] = (Measure, Attribution)) -> tuple[str, ...]:
    """The nodes that a term reads, in order of first mention."""
    return tuple(dict.fromkeys(part.name for part in walk(term, stop) if isinstance(part, Var)))


def assignments_in(term: Term) -> list[Assignment]:
    """The assignments of all the worlds in a term, in the order in which they are written."""
    return [part for part in walk(term) if isinstance(part, Assignment)]


def times_in(term: Term) -> tuple[Term, ...]:
    """The distinct terms that follow an `@`."""
    return tuple(dict.fromkeys(part.time for part in walk(term) if isinstance(part, At | Assignment) and part.time))


def params_in(term: Term) -> tuple[str, ...]:
    return tuple(dict.fromkeys(part.name for part in walk(term) if isinstance(part, Param)))
