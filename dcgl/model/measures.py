"""Syntax to terms, for measures and worlds. What would quietly answer another question is an error."""

from collections.abc import Iterator
from dataclasses import replace

from dcgl.diagnostics import Span, error
from dcgl.model import terms as t
from dcgl.model.distributions import distribution
from dcgl.model.expressions import Expressions, Place, operation
from dcgl.model.parts import is_written
from dcgl.model.printer import show, show_name, show_world
from dcgl.model.scope import Argument, Scope
from dcgl.syntax.tree import Syntax


def bracket(syntax: Syntax, scope: Scope, reader: Expressions, place: Place) -> t.Term:
    """Reads `y[t = 1]`."""
    (body, assignments), span = syntax.children, scope.at(syntax)
    if place in ("query", "assertion"):
        raise error("type", span, "a node in a world has no one value", f"ask for a measure: E({span.text})")
    inner = reader.scalar(body, scope, "measure")
    world = read_world(assignments, scope, reader)
    if isinstance(inner, t.In):
        merged = tuple({(given.node, given.time): given for given in inner.world + world}.values())
        hint = f"a bracket names a world in full: write {show(t.In(merged, inner.body, span=span))}"
        raise error("two-brackets", span, "of two brackets in a row, the second would change nothing", hint)
    if place == "measure with do" and any(part.world for part in _brackets(t.In(world, inner, span=span))):
        hint = "a bracket names a world in full: drop the do(...), and put every assignment in each bracket"
        raise error("bracket-with-do", span, "this bracket would ignore the measure's do(...)", hint)
    if not t.names_in(inner) and not any(isinstance(part, t.Invalid) for part in t.walk(inner)):
        raise error("type", span, f"`{show(inner)}` reads no node, so it is the same in every world")
    return t.In(world, inner, span=span)


def measure(syntax: Syntax, scope: Scope, reader: Expressions) -> t.Term:
    """Reads `E(y | do(t = 1), x > 0)` and its like. The `do` moves onto each term that reads a node."""
    (head, *parts), span = syntax.children, scope.at(syntax)
    kind = head.text
    given = parts.pop().children if parts[-1].kind == "given" else ()
    dos = [item for item in given if item.kind == "do"]
    if len(dos) > 1:
        raise error("two-dos", scope.at(dos[1]), "a measure takes one do(...)", "join them: do(a = 1, b = 2)")
    place: Place = "measure with do" if dos else "measure"
    world = read_world(dos[0].children[0], scope, reader) if dos else ()
    args = reader.items(parts, scope, place)
    evidence = tuple(reader.scalar(item, scope, place) for item in given if item.kind != "do")
    _check_arity(kind, args, span)
    _check_evidence(kind, args, evidence, world, span)
    labels = tuple(_label(part, inner, arg) for (part, inner), arg in zip(scope.spread(parts), args, strict=False))

    def placed(term: t.Term) -> t.Term:
        return t.In(world, term, span=term.span) if world and t.names_in(term) else term

    if kind == "median":
        kind, args = "quantile", (*args, t.Const(0.5, span=span))
    return t.Measure(kind, tuple(map(placed, args)), tuple(map(placed, evidence)), labels, span=span)


def read_world(assignments: Syntax, outer: Scope, reader: Expressions) -> t.World:
    world: dict[tuple[str, str], t.Assignment] = {}
    for syntax, scope in _for_each_member(assignments, outer):
        target, right = syntax.children
        (node, time), span = _assigned(target, scope, reader), scope.at(syntax)
        key = node, show(time) if time else ""
        if key in world:
            raise error("duplicate", span, f"{node} is assigned twice in one world")
        if syntax.kind == "draw":
            value: t.Term = _written_out(distribution(right.children[0], scope, reader, "measure"))
        else:
            value = reader.scalar(right, scope, "measure")
        if value in (natural := t.Var(node, span=span), time and t.At(natural, time, span=span)):
            name = show_name(node)
            hint = f"for its actual value write {name} = {name}[]; or name a world: {name} = {name}[t = 0]"
            raise error("idle-assignment", span, f"`{name} = {name}` changes nothing", hint)
        world[key] = t.Assignment(node, value, time, span=span)
    return tuple(world[key] for key in sorted(world))


def _assigned(target: Syntax, scope: Scope, reader: Expressions) -> tuple[str, t.Term | None]:
    """The node on the left of an assignment, and its time if it has one."""
    syntax, inner = scope.follow(target)
    if syntax.kind != "at":
        return scope.node(target), None
    return inner.node(syntax.children[0]), reader.time(syntax.children[1], inner)


def _for_each_member(assignments: Syntax, scope: Scope) -> Iterator[tuple[Syntax, Scope]]:
    """Each assignment with its scope. One to a group comes once for each member, for which the name then stands."""
    for syntax in assignments.children:
        target = syntax.children[0]
        target = target.children[0] if target.kind == "at" else target
        for member, home in scope.spread([target]):
            bound = {} if member is target else {target.text: Argument(member, home)}
            yield syntax, replace(scope, bound=scope.bound | bound, outer=scope.top)


def _brackets(term: t.Term) -> list[t.In]:
    return [part for part in t.walk(term, (t.Measure, t.Assignment)) if isinstance(part, t.In)]


def _label(syntax: Syntax, scope: Scope, term: t.Term) -> str:
    """How a column of draws is headed: as written, and a plain node by its name."""
    if isinstance(term, t.Var):
        return term.name
    return show(term) if scope.call else " ".join(syntax.span.text.split())


def _written_out(drawn: t.Distribution) -> t.Distribution:
    if not is_written(drawn):
        message = "a random intervention has no data to learn from, so every parameter must be written out"
        raise error("arguments", drawn.span, message, "write, for example, t ~ Bernoulli(0.3)")
    return drawn


def _check_arity(kind: str, args: tuple[t.Term, ...], span: Span) -> None:
    if lists := [arg for arg in args if isinstance(arg, t.Vector)]:
        raise error("type", lists[0].span, "one value is needed here, and this is a list")
    if kind == "quantile" and (len(args) != 2 or t.names_in(args[1])):
        raise error("arguments", span, "quantile takes an expression and a probability", "write quantile(y, 0.9)")
    if kind in ("E", "median", "var", "sd") and len(args) != 1:
        raise error("arguments", span, f"{kind} takes one expression", "evidence and do(...) go after a |")


def _check_evidence(kind: str, args: tuple[t.Term, ...], evidence: tuple[t.Term, ...], do: t.World, span: Span) -> None:
    always = {given.node for given in do if given.time is None}
    for event in evidence:
        timed = [part for part in t.walk(event, (t.Measure, t.In)) if isinstance(part, t.At)]
        then = {item.node for item in do for part in timed if part.time == item.time and item.node in t.names_in(part)}
        if clash := then | always.intersection(t.names_in(event, (t.Measure, t.In))):
            meant = t.Measure(kind, tuple(_moved(arg, do) for arg in args), evidence, span=span)
            message = f"{min(clash)} is set by do({show_world(do)}), so evidence on it says nothing of what it was"
            raise error("evidence-on-assigned", event.span, message, f"for its actual value, write {show(meant)}")


def _moved(term: t.Term, world: t.World) -> t.Term:
    """The term with the world written at each of its nodes."""
    if isinstance(term, t.Op):
        return operation(term.name, term.span, *(_moved(arg, world) for arg in term.args))
    return t.In(world, term, span=term.span) if isinstance(term, t.Var | t.At) else term
