"""Syntax to terms, for queries and assertions, which may name one another."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import count

from dcgl.diagnostics import DcglError, error, listed, nearest
from dcgl.model import terms as t
from dcgl.model.attributions import attribution
from dcgl.model.expressions import ATTRIBUTIONS, REDUCERS, Expressions, Place
from dcgl.model.graph import BEFORE_AND_AFTER, Assertion, Assumption, Query
from dcgl.model.measures import bracket, measure
from dcgl.model.options import Settings, fit_settings, read_settings
from dcgl.model.printer import show_name
from dcgl.model.scope import Scope
from dcgl.model.sweeps import sweep_values
from dcgl.syntax.tree import Syntax

ASSUMPTIONS = {
    "linear": "linear(cause -> effect)",
    "monotone": "monotone(cause -> effect)",
    "continuous": "continuous(score)",
    "parallel": "parallel(treatment -> outcome)",
    "synthetic": "synthetic(treatment -> outcome)",
    "model": "model",
}


@dataclass
class Questions(Expressions):
    """Reads what only queries and assertions may hold as well: measures, worlds, reductions and other queries."""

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
        fits = {tuple(sorted(fit_settings(other.settings).items())): other for other in named}
        if len(fits) > 1:
            message = f"{listed(other.name for other in fits.values())} come from fits with different options"
            self.log.error("option", query.span, message, "set the options for the whole model, with `set`")
        designs = {frozenset(a for a in other.assumptions if a.kind in BEFORE_AND_AFTER): other for other in named}
        if len(designs) > 1:
            message = f"{listed(other.name for other in designs.values())} rest on different designs"
            self.log.error("assumptions", query.span, message, "compare their answers, or assume the same of both")
        inherited = (assumption for other in named for assumption in other.assumptions)
        return replace(
            query,
            settings=dict(next(iter(fits), ())) | settings,
            assumptions=tuple(dict.fromkeys([*assumptions, *inherited])),
        )

    def assumptions(self, syntaxes: Iterable[Syntax], scope: Scope) -> tuple[Assumption, ...]:
        claims = []
        for syntax in syntaxes:
            kind, *ends = syntax.children
            with self.log.catching():
                if kind.text not in ASSUMPTIONS:
                    hint = nearest(kind.text, ASSUMPTIONS) or f"the assumptions are {listed(ASSUMPTIONS.values())}"
                    raise error("unknown-assumption", kind.span, f"there is no assumption called {kind.text}", hint)
                nodes = [scope.node(end) for end in ends]
                if not len(nodes) == len(set(nodes)) == {"model": 0, "continuous": 1}.get(kind.text, 2):
                    raise error("arguments", syntax.span, f"write {ASSUMPTIONS[kind.text]}")
                claims.append(Assumption(kind.text, *nodes))
        return tuple(claims)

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
            case "measure", _:
                return measure(syntax, scope, self)
            case "world", _:
                return bracket(syntax, scope, self, place)
            case "call", (name, *args) if name.text == "since":  # not built in, so that a model may define its own
                treatment = self.items(args, scope, "measure")
                if place in ("query", "assertion") or [type(term) for term in treatment] != [t.Var]:
                    hint = "write, for example, E(y | since(t) = 2)"
                    raise error("arguments", span, "since takes one treatment, and stands in a measure", hint)
                return t.Op("since", treatment, span=span)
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
            self.tally.spend(sum(1 for _ in t.walk(query.term)), span, self.log, expanded=True)
            self._named.append(query)
            return query.term
        term = super().name(syntax, scope, place)
        if isinstance(term, t.Var) and place in ("query", "assertion"):
            hint = f"ask for a measure of it, such as E({show_name(term.name)})"
            raise error("type", span, f"{term.name} is a node, which has no one value", hint)
        return self._lift(term) if place == "assertion" and isinstance(term, t.Param) else term

    def _lift(self, term: t.Term) -> t.Term:
        query = self._inheriting(Query(f"assert#{next(self._unique)}", term.span, term), {}, (), self._named_since(0))
        if query.is_sample:
            raise error("type", term.span, "a table of draws cannot be asserted")
        self._lifted.append(query)
        return t.Answered(query.name, span=term.span)

    def _reduce(self, syntax: Syntax, scope: Scope) -> t.Term:
        kind, *bodies = [child for child in syntax.children if child.kind != "sweep"]
        sweeps, inner = self._sweeps(syntax.parts("sweep"), scope, shown=False)
        if len(bodies) > 1 or (kind.text.startswith("arg") and len(sweeps) > 1):
            raise error("arguments", scope.at(syntax), f"write {kind.text}(EXPR for v in VALUES)")
        return t.Reduce(kind.text, self.scalar(bodies[0], inner, "query"), sweeps, span=scope.at(syntax))

    def _sweeps(self, syntaxes: list[Syntax], scope: Scope, shown: bool) -> tuple[tuple[t.Sweep, ...], Scope]:
        sweeps = []
        for syntax in syntaxes:
            name = syntax.children[0].text
            span = scope.at(syntax.children[0])
            kind = scope.declared[name].kind if name in scope.declared else "sweep variable"
            if not scope.call and (name in scope.declared or name in scope.bound) and kind != "broken":
                raise error("duplicate", span, f"the sweep variable {name} would hide a {kind}", "choose another name")
            values = sweep_values(*scope.follow(syntax.children[1]), self)
            sweep = t.Sweep(name if shown else f"{name}#{next(self._unique)}", values, span=scope.at(syntax))
            scope = scope.binding(name, t.Swept(sweep.name, isinstance(values, t.RowsOf), span=span))
            sweeps.append(sweep)
        return tuple(sweeps), scope


def _check_samples(term: t.Term) -> None:
    for part in t.walk(term):
        if isinstance(part, t.Measure) and part.kind == "sample" and part is not term:
            raise error("type", part.span, "a table of draws must be the whole of its query")
