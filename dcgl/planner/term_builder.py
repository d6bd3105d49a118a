"""Takes measures apart and builds new ones, for the rules that restate a measure in terms of others."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import reduce

from dcgl.data.study import Study
from dcgl.diagnostics import Log, Span
from dcgl.model import terms as t
from dcgl.model.domains import Domain
from dcgl.model.expressions import operation
from dcgl.model.typecheck import Checker
from dcgl.planner.estimand import rewritten


@dataclass(frozen=True)
class TermBuilder:
    """Builds terms about one study, each at the span of the measure that is being restated."""

    study: Study
    span: Span

    def op(self, name: str, *args: t.Term | t.Level) -> t.Term:
        return operation(name, self.span, *args)

    def term(self, value: t.Term | t.Level) -> t.Term:
        return value if isinstance(value, t.Term) else t.Const(value, span=self.span)

    def var(self, name: str) -> t.Term:
        return t.Var(name, span=self.span)

    def setting(self, body: t.Term, node: str, value: t.Term | t.Level) -> t.Term:
        """The counterfactual body[node = value]."""
        return t.In((t.Assignment(node, self.term(value), span=self.span),), body, span=self.span)

    def all_of(self, events: Iterable[t.Term]) -> t.Term:
        every = list(events)
        return reduce(lambda a, b: self.op("and", a, b), every) if every else self.term(1.0)

    def mean(self, term: t.Term, evidence: Iterable[t.Term]) -> t.Term:
        """E(term | evidence), or the term itself if it reads no node."""
        return t.Measure("E", (term,), tuple(evidence), span=self.span) if t.names_in(term) else term

    def chance(self, events: Iterable[t.Term], evidence: Iterable[t.Term]) -> t.Term:
        """P(events | evidence), which is 1 if there are no events."""
        every = tuple(events)
        return t.Measure("P", every, tuple(evidence), span=self.span) if every else self.term(1.0)

    def target(self, measure: t.Measure) -> t.Term:
        """What an E or a P averages."""
        return self.all_of(measure.args)

    def domain(self, term: t.Term) -> Domain:
        return Checker(self.study.graph, self.study.domains, Log()).domain(term)

    def two_levels(self, node: str) -> tuple[t.Level, ...]:
        """The node's levels if it has exactly two, and else none."""
        levels = self.study.domains[node].levels
        return levels if len(levels) == 2 else ()

    def downstream(self, nodes: Iterable[str]) -> set[str]:
        return self.study.graph.descendants(nodes)


def conjuncts(events: Iterable[t.Term]) -> Iterator[t.Term]:
    """The events, with each `and` split into its parts."""
    for event in events:
        match event:
            case t.Op("and", args):
                yield from conjuncts(args)
            case t.In(world, t.Op("and", args)):
                yield from conjuncts(t.In(world, arg, span=arg.span) for arg in args)
            case _:
                yield event


def signed_parts(term: t.Term, sign: int = 1) -> Iterator[tuple[int, t.Term]]:
    """The terms of a sum, each with its sign."""
    match term:
        case t.Op("add" | "sub" as name, (left, right)):
            yield from signed_parts(left, sign)
            yield from signed_parts(right, sign if name == "add" else -sign)
        case t.Op("neg", (operand,)):
            yield from signed_parts(operand, -sign)
        case _:
            yield sign, term


def worlds_in(term: t.Term) -> list[t.World]:
    """The worlds, other than the actual one, in which the term reads a node."""
    worlds = (part.world for part in t.walk(term, (t.Measure,)) if isinstance(part, t.In))
    return list(dict.fromkeys(filter(None, worlds)))


def avoids(events: list[t.Term], nodes: set[str]) -> bool:
    """Whether the events are of the actual world, and read none of these nodes. A row may read any."""
    rows = any(isinstance(event, t.Swept) and event.is_row for event in events)
    return not rows and not any(worlds_in(event) or nodes.intersection(t.names_in(event)) for event in events)


def at_nodes(term: t.Term, world: t.World = ()) -> t.Term:
    """The term with each bracket moved inward to the nodes that it applies to, and none for the actual world."""

    def change(part: t.Term) -> t.Term | None:
        match part:
            case t.In(inner, body):
                return at_nodes(body, inner)
            case t.Var():
                return t.In(world, part, span=part.span) if world else part
            case t.Measure() | t.Reduce():
                return part
        return None

    return rewritten(term, change)


def in_actual_world(term: t.Term) -> t.Term:
    """The term without its brackets. A measure inside it keeps its own."""

    def change(part: t.Term) -> t.Term | None:
        if isinstance(part, t.In):
            return in_actual_world(part.body)
        return part if isinstance(part, t.Measure) else None

    return rewritten(term, change)


def equation(event: t.Term) -> tuple[t.Term, t.Term] | None:
    """An event that gives one node a fixed value, as that node, in its world, and the value."""
    match at_nodes(event):
        case t.Op("eq", sides):
            for subject, value in (sides, sides[::-1]):
                if isinstance(subject, t.Var | t.In) and not t.names_in(value):
                    return subject, value
        case t.Var() | t.In() as subject:
            return subject, t.Const(1.0, span=event.span)
        case t.Op("not", (t.Var() | t.In() as subject,)):
            return subject, t.Const(0.0, span=event.span)
    return None
