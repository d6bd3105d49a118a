"""Syntax to terms, for queries and assertions: measures, worlds and sweeps."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import count

import numpy as np

from dcgl.diagnostics import DcglError, Span, error, listed, nearest
from dcgl.model import terms as t
from dcgl.model.attributions import ATTRIBUTIONS, attribution
from dcgl.model.distributions import distribution
from dcgl.model.expressions import MAX_TERMS, REDUCERS, Expressions, Place, operation
from dcgl.model.graph import Assertion, Assumption, Query
from dcgl.model.options import Settings, fit_settings, read_settings
from dcgl.model.parts import is_written
from dcgl.model.printer import show, show_name, show_world
from dcgl.model.scope import Scope, path_beside
from dcgl.syntax.tree import Syntax

ASSUMPTIONS = {"linear": "linear(cause -> effect)", "monotone": "monotone(cause -> effect)", "model": "model"}


@dataclass
class Questions(Expressions):
    queries: dict[str, Query | None] = field(default_factory=dict)
    """The model's queries by name, read on first use. None marks one that is being read."""
    _unique: Iterator[int] = field(default_factory=count)
    _lifted: list[Query] = field(default_factory=list)
    _named: list[Query] = field(default_factory=list)
    """The queries whose names stand in the one that is being read."""

    def declared_query(self, name: Syntax, scope: Scope) -> Query:
        if name.text not in self.queries:
            self.queries[name.text] = None
            question = scope.declared[name.text].statement.children[1]
            self.queries[name.text] = self.query(name.text, question, scope.top)
        query = self.queries[name.text]
        if query is None:
            raise error("cycle", scope.at(name), f"the query {name.text} depends on itself")
        return query

    def query(self, name: str, question: Syntax, scope: Scope) -> Query:
        assuming, options = question.part("assuming"), question.part("options")
        assumptions = self.assumptions(assuming.children if assuming else (), scope)
        settings = read_settings(options.children if options else (), self.log)
        start = len(self._named)
        return self._inheriting(self._bare(name, question, scope), settings, assumptions, self._named_since(start))

    def _named_since(self, start: int) -> list[Query]:
        named, self._named[start:] = self._named[start:], []
        return named

    def _bare(self, name: str, question: Syntax, scope: Scope) -> Query:
        body = question.children[0]
        with self.log.catching():
            sweeps, inner = self._sweeps(question.parts("sweep"), scope, shown=True)
            term = self.scalar(body, inner, "query")
            _check_samples(term)
            return Query(name, body.span, term, sweeps)
        return Query(name, body.span, t.Invalid(span=body.span))

    def _inheriting(
        self, query: Query, settings: Settings, assumptions: tuple[Assumption, ...], named: list[Query]
    ) -> Query:
        """A query that names others takes on their assumptions and their fit, so that each keeps its own value."""
        fits = {tuple(sorted(fit_settings(each.settings).items())): each for each in named}
        if len(fits) > 1:
            message = f"{listed(each.name for each in fits.values())} come from fits with different options"
            self.log.error("option", query.span, message, "set the options for the whole model, with `set`")
        inherited = (assumption for each in named for assumption in each.assumptions)
        return replace(
            query,
            settings=dict(next(iter(fits), ())) | settings,
            assumptions=tuple(dict.fromkeys([*assumptions, *inherited])),
        )

    def assumptions(self, syntaxes: Iterable[Syntax], scope: Scope) -> tuple[Assumption, ...]:
        found = []
        for syntax in syntaxes:
            kind, *ends = syntax.children
            with self.log.catching():
                if kind.text not in ASSUMPTIONS:
                    hint = nearest(kind.text, ASSUMPTIONS) or f"the assumptions are {listed(ASSUMPTIONS.values())}"
                    raise error("unknown-assumption", kind.span, f"there is no assumption called {kind.text}", hint)
                nodes = [scope.node(end) for end in ends]
                if len(set(nodes)) != (0 if kind.text == "model" else 2):
                    raise error("arguments", syntax.span, f"write {ASSUMPTIONS[kind.text]}")
                found.append(Assumption(kind.text, *nodes))
        return tuple(found)

    def assertion(self, statement: Syntax, scope: Scope) -> Assertion:
        self._lifted = []
        condition = self.scalar(statement.children[0], scope, "assertion")
        return Assertion(statement.span, condition, tuple(self._lifted))

    def resolve(self, syntax: Syntax, scope: Scope, place: Place) -> t.Term:
        span = scope.at(syntax)
        reduces = syntax.kind == "function" and syntax.children[0].text in REDUCERS and bool(syntax.part("sweep"))
        attributes = syntax.kind == "call" and syntax.children[0].text in ATTRIBUTIONS
        if attributes and place not in ("query", "assertion"):
            raise error("misplaced", span, f"{syntax.children[0].text} can stand only in a query, outside any measure")
        if place in ("columns", "mechanism"):
            return super().resolve(syntax, scope, place)
        if place == "assertion" and (reduces or attributes or syntax.kind == "measure"):
            return self._lift(self.resolve(syntax, scope, "query"))
        if reduces:
            return self._reduce(syntax, scope)
        if attributes:
            return attribution(syntax, scope, self)
        match syntax.kind, syntax.children:
            case "measure", (kind, *parts):
                return self._measure(kind.text, parts, scope, span)
            case "world", (body, assignments):
                return self._bracket(body, assignments, scope, place, span)
            case "field", (row, node):
                swept = self.term(row, scope, "measure")
                if isinstance(swept, t.Invalid):
                    return swept
                if not (isinstance(swept, t.Swept) and swept.is_row):
                    raise error("type", scope.at(row), f"{row.text} is not a row", f"add: for {row.text} in rows()")
                return t.Field(swept.name, scope.node(node), span=span)
        return super().resolve(syntax, scope, place)

    def name(self, syntax: Syntax, scope: Scope, place: Place) -> t.Term:
        span, declaration = scope.at(syntax), scope.declared.get(syntax.text)
        in_query = place not in ("columns", "mechanism")
        if in_query and declaration and declaration.kind == "query" and syntax.text not in scope.bound:
            query = self.declared_query(syntax, scope)
            if query.is_sample:
                raise error("type", span, f"{query.name} is a table of draws, not a number")
            if place == "assertion":
                return t.Answered(query.name, span=span)
            if query.sweeps:
                hint = "reduce it, as in mean(... for v in ...), or repeat its expression"
                raise error("type", span, f"{query.name} is swept, so it is not one number", hint)
            if isinstance(query.term, t.Invalid):
                raise DcglError
            self.spend(sum(1 for _ in t.walk(query.term)), span, expanded=True)
            self._named.append(query)
            return query.term
        term = super().name(syntax, scope, place)
        if isinstance(term, t.Var) and place in ("query", "assertion"):
            hint = f"ask for a measure of it, such as E({show_name(term.name)})"
            raise error("type", span, f"{term.name} is a node, which has no one value", hint)
        return self._lift(term) if place == "assertion" and isinstance(term, t.Param) else term

    def world(self, assignments: Syntax, scope: Scope) -> t.World:
        world: dict[str, t.Assignment] = {}
        for syntax in assignments.children:
            target, right = syntax.children
            node, span = scope.node(target), scope.at(syntax)
            if node in world:
                raise error("duplicate", span, f"{node} is assigned twice in one world")
            if syntax.kind == "draw":
                value: t.Term = _written_out(distribution(right.children[0], scope, self, "measure"))
            else:
                value = self.scalar(right, scope, "measure")
            if value == t.Var(node, span=span):
                name = show_name(node)
                hint = f"for its actual value write {name} = {name}[]; or name a world: {name} = {name}[t = 0]"
                raise error("idle-assignment", span, f"`{name} = {name}` changes nothing", hint)
            world[node] = t.Assignment(node, value, span=span)
        return tuple(world[node] for node in sorted(world))

    def _lift(self, term: t.Term) -> t.Term:
        query = self._inheriting(Query(f"assert#{next(self._unique)}", term.span, term), {}, (), self._named_since(0))
        if query.is_sample:
            raise error("type", term.span, "a table of draws cannot be asserted")
        self._lifted.append(query)
        return t.Answered(query.name, span=term.span)

    def _bracket(self, body: Syntax, assignments: Syntax, scope: Scope, place: Place, span: Span) -> t.Term:
        if place in ("query", "assertion"):
            raise error("type", span, "a node in a world has no one value", f"ask for a measure: E({span.text})")
        inner, world = self.scalar(body, scope, "measure"), self.world(assignments, scope)
        if isinstance(inner, t.In):
            merged = tuple({each.node: each for each in inner.world + world}.values())
            hint = f"a bracket names a world in full: write {show(t.In(merged, inner.body, span=span))}"
            raise error("two-brackets", span, "of two brackets in a row, the second would change nothing", hint)
        if place == "measure with do" and any(each.world for each in _brackets(t.In(world, inner, span=span))):
            hint = "a bracket names a world in full: drop the do(...), and put every assignment in each bracket"
            raise error("bracket-with-do", span, "this bracket would ignore the measure's do(...)", hint)
        if not t.names_in(inner) and not any(isinstance(each, t.Invalid) for each in t.walk(inner)):
            raise error("type", span, f"`{show(inner)}` reads no node, so it is the same in every world")
        return t.In(world, inner, span=span)

    def _measure(self, kind: str, parts: list[Syntax], scope: Scope, span: Span) -> t.Term:
        given = parts.pop().children if parts[-1].kind == "given" else ()
        dos = [each for each in given if each.kind == "do"]
        if len(dos) > 1:
            raise error("two-dos", scope.at(dos[1]), "a measure takes one do(...)", "join them: do(a = 1, b = 2)")
        place: Place = "measure with do" if dos else "measure"
        world = self.world(dos[0].children[0], scope) if dos else ()
        args = self.items(parts, scope, place)
        evidence = tuple(self.scalar(each, scope, place) for each in given if each.kind != "do")
        _check_arity(kind, args, span)
        _check_evidence(kind, args, evidence, world, span)
        labels = tuple(_label(part, own, arg) for (part, own), arg in zip(scope.spread(parts), args, strict=False))

        def placed(term: t.Term) -> t.Term:
            return t.In(world, term, span=term.span) if world and t.names_in(term) else term

        if kind == "median":
            kind, args = "quantile", (*args, t.Const(0.5, span=span))
        return t.Measure(kind, tuple(map(placed, args)), tuple(map(placed, evidence)), labels, span=span)

    def _reduce(self, syntax: Syntax, scope: Scope) -> t.Term:
        kind, *bodies = [child for child in syntax.children if child.kind != "sweep"]
        sweeps, inner = self._sweeps(syntax.parts("sweep"), scope, shown=False)
        if len(bodies) > 1 or (kind.text.startswith("arg") and len(sweeps) > 1):
            raise error("arguments", scope.at(syntax), f"write {kind.text}(EXPR for v in VALUES)")
        return t.Reduce(kind.text, self.scalar(bodies[0], inner, "query"), sweeps, span=scope.at(syntax))

    def _sweeps(self, syntaxes: list[Syntax], scope: Scope, shown: bool) -> tuple[tuple[t.Sweep, ...], Scope]:
        sweeps = []
        for syntax in syntaxes:
            name, span = syntax.children[0].text, scope.at(syntax.children[0])
            kind = scope.declared[name].kind if name in scope.declared else "sweep variable"
            if not scope.call and (name in scope.declared or name in scope.bound) and kind != "broken":
                raise error("duplicate", span, f"the sweep variable {name} would hide a {kind}", "choose another name")
            values = self._values(*scope.follow(syntax.children[1]))
            sweep = t.Sweep(name if shown else f"{name}#{next(self._unique)}", values, span=scope.at(syntax))
            scope = scope.binding(name, t.Swept(sweep.name, isinstance(values, t.RowsOf), span=span))
            sweeps.append(sweep)
        return tuple(sweeps), scope

    def _values(self, syntax: Syntax, scope: Scope) -> t.Vector | t.LevelsOf | t.GridOf | t.RowsOf | t.AncestorsOf:
        span = scope.at(syntax)
        name, *args = syntax.children if syntax.kind == "call" else (syntax,)
        match name.text if syntax.kind == "call" else None, args:
            case "levels", [node]:
                return t.LevelsOf(scope.node(node), span=span)
            case "grid", [node, size]:
                return t.GridOf(scope.node(node), self.whole(size, scope, 2, MAX_TERMS // 2), span=span)
            case "linspace", [first, last, size]:
                ends = self.number(first, scope), self.number(last, scope)
                self.count(length := self.whole(size, scope, 2, MAX_TERMS // 2), span)
                values = np.linspace(*ends, length)
                return t.Vector(tuple(t.Const(float(f"{each:.15g}"), span=span) for each in values), span=span)
            case "rows", _:
                file = scope.follow(args[0])[0] if args else None
                path = path_beside(file) if file and file.kind == "string" else None
                nodes = [own.node(item) for item, own in scope.spread(args[bool(path) :])]
                return t.RowsOf(path, tuple(dict.fromkeys(nodes)), span=span)
            case "ancestors", _:
                if not args:
                    raise error("arguments", span, "write ancestors(node)")
                return t.AncestorsOf(tuple(own.node(item) for item, own in scope.spread(args)), span=span)
            case ("levels" | "grid" | "linspace") as kind, _:
                usage = {"levels": "levels(node)", "grid": "grid(node, n)", "linspace": "linspace(from, to, n)"}
                raise error("arguments", span, f"write {usage[kind]}")
        return t.Vector(self.constants(syntax, scope), span=span)


def _brackets(term: t.Term) -> list[t.In]:
    return [each for each in t.walk(term, (t.Measure, t.Assignment)) if isinstance(each, t.In)]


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
    assigned = {each.node for each in do}
    for event in evidence:
        if clash := assigned.intersection(t.names_in(event, (t.Measure, t.In))):
            meant = t.Measure(kind, tuple(_moved(arg, do) for arg in args), evidence, span=span)
            message = f"{min(clash)} is set by do({show_world(do)}), so evidence on it says nothing of what it was"
            raise error("evidence-on-assigned", event.span, message, f"for its actual value, write {show(meant)}")


def _moved(term: t.Term, world: t.World) -> t.Term:
    """The term with the world written at each of its nodes."""
    if isinstance(term, t.Op):
        return operation(term.name, term.span, *(_moved(arg, world) for arg in term.args))
    return t.In(world, term, span=term.span) if isinstance(term, t.Var) else term


def _check_samples(term: t.Term) -> None:
    for each in t.walk(term):
        if isinstance(each, t.Measure) and each.kind == "sample" and each is not term:
            raise error("type", each.span, "a table of draws must be the whole of its query")
