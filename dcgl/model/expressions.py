"""Syntax to terms, for the expressions of mechanisms and of data clauses. Queries add to this."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Literal

from dcgl.diagnostics import DcglError, Halt, Log, Span, error, nearest
from dcgl.families import FAMILIES
from dcgl.model import terms as t
from dcgl.model.arithmetic import ON_DATES, fold
from dcgl.model.dates import PARTS, as_date
from dcgl.model.lags import MAX_LAG, lagged
from dcgl.model.limits import Tally, check_depth
from dcgl.model.scope import Argument, Scope
from dcgl.syntax.tree import Syntax

SHORT_CHAIN = 8
"""A longer run of one operator is made a balanced tree."""

FUNCTIONS = ("exp", "log", "sqrt", "abs", "round", "floor", "sigmoid", "logit", "tanh", "sin", "cos")
SWEEPS = ("linspace", "levels", "grid", "rows", "ancestors")
MEASURES = ("E", "P", "density", "logdensity", "quantile", "median", "var", "sd", "sample")
REDUCERS = ("sum", "mean", "min", "max", "argmin", "argmax")
ATTRIBUTIONS = ("anomaly_due_to", "change_due_to", "variance_due_to")
BUILT_IN = (*FUNCTIONS, *SWEEPS, *MEASURES, *REDUCERS, *ATTRIBUTIONS, "lookup", "do")

_COMPARISONS = {"=": "eq", "==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}
_OPERATORS = {"+": "add", "-": "sub", "*": "mul", "/": "div", "and": "and", "or": "or"}
_INVERSES = {"add": "sub", "sub": "add", "mul": "div", "div": "mul"}

Place = Literal["columns", "mechanism", "query", "assertion", "measure", "measure with do"]


@dataclass
class Expressions:
    """Resolves names and expands definitions. A mistake is logged and stands as `Invalid`."""

    log: Log
    orders: dict[str, tuple[t.Level, ...]] = field(default_factory=dict)
    """The levels of each Ordinal node, which `<` compares by their place."""
    tally: Tally = field(default_factory=Tally)
    lags: dict[str, t.Lag] = field(default_factory=dict)
    """The lags that have been read so far, by name."""

    def term(self, syntax: Syntax, scope: Scope, place: Place) -> t.Term:
        """The term for an expression, within the limits of size. `place` says what may stand there."""
        span, tally, outermost = scope.at(syntax), self.tally, self.tally.depth == 0
        if outermost:
            tally.size = tally.expanded = 0
        tally.depth += 1
        try:
            tally.spend(1, span, self.log, expanded=scope.call is not None)
            term = self.resolve(*scope.follow(syntax, lambda: tally.spend(1, span, self.log, expanded=True)), place)
            if outermost:
                check_depth(t.depth_of(term), span)
        except DcglError as failure:
            over = any(fault.code == "limit" for fault in failure.diagnostics)
            if isinstance(failure, Halt) or (over and not outermost):
                raise
            self.log.add(*failure.diagnostics)
            return t.Invalid(span=span)
        finally:
            tally.depth -= 1
        argument = scope.bound.get(syntax.text) if syntax.kind == "name" else None
        if isinstance(term, t.Const) and isinstance(argument, Argument) and argument.default_of:
            return replace(term, default_of=argument.default_of)
        return term

    def scalar(self, syntax: Syntax, scope: Scope, place: Place) -> t.Term:
        term = self.term(syntax, scope, place)
        if isinstance(term, t.Vector):
            raise error("type", term.span, "one value is needed here, and this is a list")
        return term

    def constant(self, syntax: Syntax, scope: Scope) -> t.Const:
        return as_constant(self.term(syntax, scope, "mechanism"))

    def number(self, syntax: Syntax, scope: Scope) -> float:
        constant = self.constant(syntax, scope)
        if isinstance(constant.value, str):
            raise error("type", constant.span, "a number is needed here, and this is text")
        return constant.value

    def whole(self, syntax: Syntax, scope: Scope, low: int, high: int) -> int:
        number = self.number(syntax, scope)
        if not (number.is_integer() and low <= number <= high):
            raise error("type", scope.at(syntax), f"a whole number from {low:,} to {high:,} is needed here")
        return int(number)

    def constants(self, syntax: Syntax, scope: Scope) -> tuple[t.Const, ...]:
        return tuple(map(as_constant, as_list(self.term(syntax, scope, "mechanism"))))

    def resolve(self, syntax: Syntax, scope: Scope, place: Place) -> t.Term:
        """The term for one kind of syntax, once brackets and definitions have been seen through."""
        span = scope.at(syntax)
        match syntax.kind, syntax.children:
            case "number", _:
                if float(syntax.text) == float("inf"):
                    raise error("limit", span, "this number is too large")
                return t.Const(float(syntax.text), span=span)
            case "string", _:
                return t.Const(syntax.text, span=span)
            case "true" | "false", _:
                return t.Const(float(syntax.kind == "true"), span=span)
            case "name", _:
                return self.name(syntax, scope, place)
            case "list" | "range", _:
                items = syntax.children if syntax.kind == "list" else (syntax,)
                return t.Vector(self.items(items, scope, place), span=span)
            case "sum" | "product" | "both" | "either", parts:
                operands = [self.scalar(operand, scope, place) for operand in parts[::2]]
                return _chain(operands, [_OPERATORS[symbol.text] for symbol in parts[1::2]], span)
            case "compare", parts:
                sides = [self.scalar(side, scope, place) for side in parts[::2]]
                names = [_COMPARISONS[symbol.text] for symbol in parts[1::2]]
                links = [self._compare(*link, span) for link in zip(names, sides, sides[1:], strict=False)]
                return reduce(lambda a, b: operation("and", span, a, b), links)
            case "in", (member, choices):
                subject = self.scalar(member, scope, place)
                return operation("in", span, subject, *as_list(self.term(choices, scope, place)))
            case "if", (condition, *branches):
                test = self.scalar(condition, scope, place)
                return _choice(test, [self.term(branch, scope, place) for branch in branches], span)
            case "function", (name, *args):
                return self._function(name.text, args, scope, place, span)
            case "call", (name, *args) if name.text == "lookup":
                return self._lookup(args, scope, place, span)
            case "call", (name, *args) if name.text in PARTS:  # not built in, so that a model may define its own
                if len(args) != 1 or args[0].kind == "named":
                    raise error("arguments", span, f"{name.text} takes one date")
                return operation(name.text, span, self.scalar(args[0], scope, place))
            case "call", (name, *args) if name.text == "lag":  # not built in either
                return self._lag(args, scope, place, span)
            case "at", (body, time) if place in ("measure", "measure with do"):
                return t.At(self.scalar(body, scope, place), self.time(time, scope), span=span)
            case "at", _:
                hint = "in a mechanism, an earlier value is lag(x)"
                hint = f"ask for a measure: E({span.text})" if place in ("query", "assertion") else hint
                raise error("misplaced", span, "a node at a time can stand only in a measure", hint)
            case "call", (name, *_):
                raise _not_callable(name, scope)
            case "world" | "measure" | "field", _:
                what = {"world": "a world in brackets", "measure": "a measure", "field": "a row's value"}[syntax.kind]
                raise error("misplaced", span, f"{what} can stand only in a query's own expression")
        return operation(syntax.kind, span, *(self.scalar(child, scope, place) for child in syntax.children))

    def name(self, syntax: Syntax, scope: Scope, place: Place) -> t.Term:
        span, declaration = scope.at(syntax), scope.declared.get(syntax.text)
        if isinstance(swept := scope.bound.get(syntax.text), t.Swept):
            return replace(swept, span=span)
        if place == "columns":
            return t.Var(syntax.text, span=span)
        if declaration is None:
            raise scope.unknown(syntax, may_be_level=True)
        if declaration.kind == "parameter":
            return t.Param(syntax.text, span=span)
        return t.Var(scope.node(syntax), span=span)

    def items(self, items: Iterable[Syntax], scope: Scope, place: Place) -> tuple[t.Term, ...]:
        """The terms of a list, with its groups and ranges written out."""
        terms: list[t.Term] = []
        for item, item_scope in scope.spread(items):
            syntax, inner = item_scope.follow(item)
            if syntax.kind != "range":
                terms.append(self.term(item, item_scope, place))
                continue
            first, last = (self.whole(end, inner, -(10**15), 10**15) for end in syntax.children)
            if first > last:
                raise error("range", inner.at(syntax), "a range runs upwards", f"write {last}..{first}")
            self.tally.spend(last - first, inner.at(syntax), self.log)
            terms += [t.Const(float(number), span=inner.at(syntax)) for number in range(first, last + 1)]
        return tuple(terms)

    def time(self, syntax: Syntax, scope: Scope) -> t.Term:
        """What follows an `@`. A text that spells a date is that date."""
        time = self.scalar(syntax, scope, "measure")
        varies = any(isinstance(part, t.Var | t.Measure | t.Param | t.Field | t.Reduce) for part in t.walk(time))
        if varies or any(isinstance(part, t.Swept) and part.is_row for part in t.walk(time)):
            raise error("type", time.span, "a time is a fixed number or date, or a sweep variable")
        return _dated(time)

    def _lag(self, args: list[Syntax], scope: Scope, place: Place, span: Span) -> t.Term:
        """`lag(x)` or `lag(x, k)`. That of a group is a list."""
        if place == "columns":
            raise error("misplaced", span, "lag reads a node, not a column", "use it in a formula: node z = lag(x)")
        if len(args) not in (1, 2) or any(arg.kind == "named" for arg in args):
            raise error("arguments", span, "write lag(x), or lag(x, k) for the value k periods earlier")
        periods = self.whole(args[1], scope, 1, MAX_LAG) if len(args) == 2 else 1
        terms = tuple(lagged(term, periods, span) for term in self.items(args[:1], scope, place))
        self.lags |= {part.name: part for term in terms for part in t.walk(term) if isinstance(part, t.Lag)}
        return terms[0] if len(terms) == 1 else t.Vector(terms, span=span)

    def _compare(self, name: str, left: t.Term, right: t.Term, span: Span) -> t.Term:
        order = self._order(left) or self._order(right)
        if name not in ("eq", "ne") and order and isinstance(order[0], str):
            keys = t.Keys(tuple((t.Const(level, span=span),) for level in order))
            places = tuple(t.Const(float(place), span=span) for place in range(len(order)))
            left, right = (t.Lookup((side,), keys, places, span=side.span) for side in (left, right))
        return operation(name, span, left, right)

    def _order(self, term: t.Term) -> tuple[t.Level, ...]:
        match term:
            case t.Lag(_, name) | t.Var(name) | t.Field(_, name):
                return self.orders.get(name, ())
            case t.In(_, body) | t.At(body):
                return self._order(body)
        return ()

    def _function(self, name: str, args: list[Syntax], scope: Scope, place: Place, span: Span) -> t.Term:
        if args[-1].kind == "sweep":
            reason = "can stand only in a query" if name in REDUCERS else "has no meaning"
            raise error("misplaced", span, f"{name} of a sweep {reason}")
        if name not in (*FUNCTIONS, "min", "max"):
            hint = "the mean of a node is E(node)" if name == "mean" else f"write {name}(EXPR for v in VALUES)"
            raise error("arguments", span, f"{name} reduces a sweep, and this has no `for`", hint)
        terms = self.items(args, scope, place)
        if any(isinstance(term, t.Vector) for term in terms) or (len(terms) == 1) != (name in FUNCTIONS):
            takes = "one number" if name in FUNCTIONS else "two or more numbers"
            raise error("arguments", span, f"{name} takes {takes}")
        return operation(name, span, *terms)

    def _lookup(self, args: list[Syntax], scope: Scope, place: Place, span: Span) -> t.Term:
        if len(args) != 2 or any(arg.kind == "named" for arg in args):
            raise error("arguments", span, "lookup takes a list of nodes and a list of rows")
        nodes, table = (as_list(self.term(arg, scope, place)) for arg in args)
        rows = [as_list(row) for row in table]
        for row, whole in zip(rows, table, strict=True):
            if len(row) != len(nodes) + 1:
                message = f"this row has {len(row)} entries, and needs {len(nodes) + 1}: one for each node, and a value"
                raise error("lookup", whole.span, message)
        keys = t.Keys(tuple(tuple(map(as_constant, row[:-1])) for row in rows))
        columns = _columns([row[-1] for row in rows])
        if columns is None:
            return t.Lookup(nodes, keys, tuple(row[-1] for row in rows), span=span)
        return t.Vector(tuple(t.Lookup(nodes, keys, column, span=span) for column in columns), span=span)


def operation(name: str, span: Span, *operands: t.Term | t.Level) -> t.Term:
    """An operator applied. Where it has no use for text, a text that spells a date is that date."""
    args = tuple(arg if isinstance(arg, t.Term) else t.Const(arg, span=span) for arg in operands)
    return fold(t.Op(name, tuple(map(_dated, args)) if name in ON_DATES else args, span=span))


def _dated(term: t.Term) -> t.Term:
    if isinstance(term, t.Const) and isinstance(term.value, str) and (date := as_date(term.value)) is not None:
        return replace(term, value=date)
    return term


def as_list(term: t.Term) -> tuple[t.Term, ...]:
    if isinstance(term, t.Vector) and term.items:
        return term.items
    if isinstance(term, t.Invalid):
        raise DcglError
    raise error("type", term.span, "a list of values is needed here", "a list goes in brackets, as in [1, 5] or [1..3]")


def as_constant(term: t.Term) -> t.Const:
    if isinstance(term, t.Const):
        return term
    if any(isinstance(part, t.Invalid) for part in t.walk(term)):
        raise DcglError
    raise error("type", term.span, "a fixed number or level is needed here")


def _chain(operands: list[t.Term], names: list[str], span: Span) -> t.Term:
    """Operators of one rank, from left to right. A long run is halved to stay shallow: a - b + c is a - (b - c)."""
    if len(operands) > SHORT_CHAIN:
        half = len(operands) // 2
        joint, rest = names[half - 1], names[half:]
        if joint in ("sub", "div"):
            rest = [_INVERSES[name] for name in rest]
        left, right = _chain(operands[:half], names[: half - 1], span), _chain(operands[half:], rest, span)
        return operation(joint, span, left, right)
    term = operands[0]
    for name, operand in zip(names, operands[1:], strict=True):
        term = operation(name, span, term, operand)
    return term


def _choice(condition: t.Term, branches: list[t.Term], span: Span) -> t.Term:
    columns = _columns(branches)
    if columns is None:
        return operation("if", span, condition, *branches)
    return t.Vector(tuple(operation("if", span, condition, *column) for column in columns), span=span)


def _columns(alternatives: list[t.Term]) -> list[tuple[t.Term, ...]] | None:
    """Alternatives that are lists, entry by entry: a choice among lists is a list of choices."""
    if not any(isinstance(term, t.Vector) for term in alternatives):
        return None
    lists = [as_list(term) for term in alternatives]
    for alternative, items in zip(alternatives, lists, strict=True):
        if len(items) != len(lists[0]):
            message = f"this list has {len(items)} entries, and the first has {len(lists[0])}"
            raise error("type", alternative.span, message)
    return list(zip(*lists, strict=True))


def _not_callable(name: Syntax, scope: Scope) -> DcglError:
    span = scope.at(name)
    if name.text in scope.declared and scope.declared[name.text].kind == "broken":
        return DcglError()
    if name.text in SWEEPS:
        return error("misplaced", span, f"{name.text} gives the values of a sweep", f"write: for v in {name.text}(...)")
    if name.text in FAMILIES:
        return error("misplaced", span, f"{name.text} is a family, not a value", f"write ~ {name.text}(...)")
    if name.text == "since":
        return error("misplaced", span, "since can stand only in a query", "write, for example, E(y | since(t) = 2)")
    if name.text == "do":
        return error("misplaced", span, "do(...) stands after the | of a measure", "write E(y | do(t = 1))")
    if name.text == "range":
        hint: str | None = "write 1..5, or linspace(a, b, n)"
    else:
        hint = nearest(name.text, [*scope.definitions, *BUILT_IN, *PARTS])
    return error("unknown-definition", span, f"there is no definition called {name.text}", hint)
