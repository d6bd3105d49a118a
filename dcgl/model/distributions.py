"""Syntax to terms, for what follows a `~`."""

from dataclasses import replace

from dcgl.diagnostics import DcglError, Span, error, listed, nearest, unsupported
from dcgl.families import FAMILIES, PLANNED, REQUIREMENTS, SIMPLEX_TOLERANCE, Constraint
from dcgl.model import terms as t
from dcgl.model.expressions import Expressions, Place, as_list
from dcgl.model.printer import show_level
from dcgl.model.scope import Scope
from dcgl.syntax.tree import Syntax


def distribution(syntax: Syntax, scope: Scope, expressions: Expressions, place: Place) -> t.Distribution:
    name, given, scope, span = _head(syntax, scope)
    if name == "Mixture" and (spiked := _spiked(given, scope, expressions, place)):
        return replace(spiked, span=span)
    if name in PLANNED:
        raise unsupported(span, f"the family {name}", "leave the family out, and one is chosen to suit the data")
    if name not in FAMILIES:
        if name in scope.declared and scope.declared[name].kind == "broken":
            raise DcglError
        hint = nearest(name, [*FAMILIES, *PLANNED]) or f"the families are {listed(FAMILIES)}"
        raise error("unknown-family", span, f"there is no family called {name or span.text}", hint)

    family = FAMILIES[name]
    passed = scope.match(name, list(family.parameters), given, span)
    levels = _levels(passed["levels"], scope, expressions) if "levels" in passed else ()
    written = {}
    for parameter in family.numbers:
        if parameter in passed:
            constraint = family.parameters[parameter]
            read = expressions.term if constraint == "simplex" else expressions.scalar
            written[parameter] = read(passed[parameter], scope, place)
            _check_constants(f"{parameter} of {name}", written[parameter], constraint)
    if "probs" in written and len(as_list(written["probs"])) != len(levels):
        message = f"there are {len(as_list(written['probs']))} probs for {len(levels)} levels"
        raise error("arguments", span, message, 'write Categorical(["a", "b"], [0.3, 0.7])')
    return t.Distribution(name, tuple(written.items()), levels, span=span)


def _head(syntax: Syntax, scope: Scope) -> tuple[str, list[Syntax], Scope, Span]:
    """A family's name, arguments and their scope. A node may have the name of a family or of a definition."""
    if syntax.kind == "name" and syntax.text not in scope.bound:
        syntax = Syntax("call", (syntax,), syntax.span)
    syntax, scope = scope.follow(syntax)
    name, *given = syntax.children if syntax.kind == "call" else [syntax]
    if name.text in scope.bound:
        name = scope.follow(name)[0]
    return name.text, given, scope, scope.at(syntax)


def _spiked(parts: list[Syntax], scope: Scope, expressions: Expressions, place: Place) -> t.Distribution | None:
    """A learned family mixed with one point, if that is what the parts of a mixture are."""
    heads = [_head(part, scope) for part in parts]
    points = [index for index, head in enumerate(heads) if head[0] == "Point"]
    if len(parts) != 2 or len(points) != 1 or any(part.kind == "named" for part in parts):
        return None
    rest = distribution(parts[1 - points[0]], scope, expressions, place)
    _, given, inner, span = heads[points[0]]
    value = inner.match("Point", ["value"], given, span).get("value")
    numeric = FAMILIES[rest.family].support in ("real", "positive", "nonnegative")
    if value is None or not numeric or rest.written or rest.spike is not None:
        return None
    return replace(rest, spike=expressions.number(value, inner))


def _levels(syntax: Syntax, scope: Scope, expressions: Expressions) -> tuple[t.Level, ...]:
    levels: dict[t.Level, None] = {}
    constants = expressions.constants(syntax, scope)
    for constant in constants:
        if constant.value in levels:
            raise error("duplicate", constant.span, f"the level {show_level(constant.value)} is listed twice")
        if type(constant.value) is not type(constants[0].value):
            raise error("type", constant.span, "levels must be all text or all numbers")
        levels[constant.value] = None
    return tuple(levels)


def _check_constants(what: str, term: t.Term, constraint: Constraint) -> None:
    """Check the values that are in plain sight. The engine checks those that depend on other nodes."""
    for case in _cases(as_list(term) if constraint == "simplex" else (term,)):
        numbers = [each.value for each in case if isinstance(each, t.Const) and isinstance(each.value, float)]
        if len(numbers) < len(case):
            continue
        valid = {
            "real": True,
            "positive": numbers[0] > 0,
            "nonnegative": numbers[0] >= 0,
            "probability": 0 <= numbers[0] <= 1,
            "simplex": min(numbers) >= 0 and abs(sum(numbers) - 1) <= SIMPLEX_TOLERANCE,
        }
        if not valid[constraint]:
            message = f"{what} must be {REQUIREMENTS[constraint]}; here it is {listed(map(show_level, numbers))}"
            raise error("parameter", case[0].span, message)


def _cases(items: tuple[t.Term, ...]) -> list[tuple[t.Term, ...]]:
    """The items in each row of the lookup that they all come from, or else the items themselves."""
    lookups = [item for item in items if isinstance(item, t.Lookup)]
    if len(lookups) == len(items) and all(lookup.keys is lookups[0].keys for lookup in lookups):
        return list(zip(*(lookup.values for lookup in lookups), strict=True))
    return [items]
