"""Syntax to terms, for what follows a `~`."""

from dataclasses import dataclass, replace
from math import inf

from dcgl.diagnostics import DcglError, Span, error, listed, nearest
from dcgl.families import EVENT, FAMILIES, MAX_PARTS, REQUIREMENTS, SIMPLEX_TOLERANCE, SIZES, Constraint, Family
from dcgl.model import terms as t
from dcgl.model.expressions import Expressions, Place, as_list
from dcgl.model.parts import families_in, fixed, is_written, parts_of, with_parts
from dcgl.model.printer import show_level
from dcgl.model.scope import Scope
from dcgl.model.supports import support_of
from dcgl.syntax.tree import Syntax


def distribution(syntax: Syntax, scope: Scope, expressions: Expressions, place: Place) -> t.Distribution:
    read = _DistributionReader(expressions, place).family(syntax, scope)
    for part in families_in(read) if not (spiked := _spiked(read)) else ():
        if part.family == "Empirical" and part is not read:
            raise error("arguments", part.span, f"Empirical cannot stand inside {read.family}", "write Flow")
    return spiked or read


def names_event(syntax: Syntax, scope: Scope) -> bool:
    """Whether the family is `Event`, which is read as the Bernoulli distribution of a unit at risk."""
    return _head(syntax, scope)[0] == EVENT


@dataclass
class _DistributionReader:
    expressions: Expressions
    place: Place
    count: int = 0

    def family(self, syntax: Syntax, scope: Scope) -> t.Distribution:
        name, given, scope, span = _head(syntax, scope)
        if name == EVENT and self.place == "mechanism" and not self.count:
            name = "Bernoulli"
        if name not in FAMILIES:
            if name in scope.declared and scope.declared[name].kind == "broken":
                raise DcglError
            hint = nearest(name, FAMILIES) or f"the families are {listed(FAMILIES, len(FAMILIES))}"
            raise error("unknown-family", span, f"there is no family called {name or span.text}", hint)
        if self.count > MAX_PARTS:
            raise error("limit", span, f"a family can hold at most {MAX_PARTS} others")
        self.count += 1

        family = FAMILIES[name]
        inner = [arg for arg in given if name == "Mixture" and arg.kind != "named"]
        passed = scope.match(name, list(family.parameters), [arg for arg in given if arg not in inner], span)
        inner += [passed["family"]] if "family" in passed else []
        if family.support == "parts" and len(inner) < (2 if name == "Mixture" else 1):
            needs = "two or more families" if name == "Mixture" else "a family"
            raise error("arguments", span, f"{name} needs {needs}", f"write, for example, {_EXAMPLES[name]}")
        outer = self._without_parts(family, passed, scope, span)
        read = with_parts(outer, [self._part(arg, scope, name) for arg in inner])
        _check_whole(read)
        return read

    def _without_parts(self, family: Family, passed: dict[str, Syntax], scope: Scope, span: Span) -> t.Distribution:
        expressions = self.expressions
        levels = _levels(passed["levels"], scope, expressions) if "levels" in passed else ()
        written, settings = {}, {}
        for name, constraint in family.parameters.items():
            if name not in passed or constraint in ("levels", "family"):
                continue
            if constraint == "size":
                settings[name] = float(expressions.whole(passed[name], scope, *SIZES[name]))
                continue
            read = expressions.term if constraint == "simplex" else expressions.scalar
            term = read(passed[name], scope, self.place)
            if constraint == "bound" and (isinstance(term, t.Const) or family.name == "Flow"):
                settings[name] = expressions.number(passed[name], scope)
            else:
                _check_constants(f"{name} of {family.name}", term, constraint)
                written[name] = term
        return t.Distribution(family.name, tuple(written.items()), levels, settings=tuple(settings.items()), span=span)

    def _part(self, syntax: Syntax, scope: Scope, whole: str) -> t.Distribution:
        part = self.family(syntax, scope)
        if FAMILIES[part.family].support in ("levels", "any"):
            raise error("arguments", part.span, f"{whole} needs a family of numbers, and {part.family} is not one")
        if whole == "Compound" and (part.parts or part.family == "Flow" or is_written(part)):
            message = "Compound needs one simple family, with a parameter left for its latents to move"
            raise error("arguments", part.span, message, f"write, for example, {_EXAMPLES[whole]}")
        if part.family == "Point" and "value" in fixed(part):
            return replace(part, written=(), settings=(("value", fixed(part)["value"]),))
        return part


_EXAMPLES = {
    "Mixture": "Mixture(Normal, Normal)",
    "Truncated": "Truncated(Normal, 0, 100)",
    "Compound": "Compound(Beta)",
}


def _check_whole(read: t.Distribution) -> None:
    """What no single argument shows."""
    written, numbers = dict(read.written), fixed(read)
    if "probs" in written and not read.levels:
        hint = 'list the levels in the same order, as in Categorical(["a", "b"], [0.3, 0.7])'
        raise error("arguments", read.span, "nothing says which level each of these probs is for", hint)
    for name, count, what, example in [
        ("probs", len(read.levels), "levels", 'Categorical(["a", "b"], [0.3, 0.7])'),
        ("weights", len(read.parts), "families", "Mixture(Normal, Gamma, weights = [0.3, 0.7])"),
    ]:
        if name in written and len(as_list(written[name])) != count:
            message = f"there are {len(as_list(written[name]))} {name} for {count} {what}"
            raise error("arguments", read.span, message, f"write {example}")
    if read.family == "Point" and not written:
        raise error("arguments", read.span, "Point needs its value", "write, for example, Point(0)")
    if numbers.get("low", -inf) >= numbers.get("high", inf):
        raise error("parameter", read.span, f"high of {read.family} must be above low")
    if not support_of(read):
        raise error("parameter", read.span, f"{read.parts[0].family} has no values between these bounds")


def _spiked(read: t.Distribution) -> t.Distribution | None:
    """`Mixture(Point(v), family)` as that family with a point mass, if it is a learned density; otherwise None.

    The mass and the density can then each be fitted to their own rows, as in a hurdle model.
    """
    points = [part for part in parts_of(read) if part.family == "Point"]
    if read.family != "Mixture" or read.written or len(read.parts) != 2 or len(points) != 1:
        return None
    (rest,) = (part for part in read.parts if part.family != "Point")
    holds_empirical = any(part.family == "Empirical" for part in [*families_in(rest)][1:])
    if holds_empirical or any(piece.has_mass for piece in support_of(rest)):
        return None
    return replace(rest, spike=fixed(points[0])["value"], span=read.span)


def _head(syntax: Syntax, scope: Scope) -> tuple[str, list[Syntax], Scope, Span]:
    """A family's name, arguments and their scope. A node may have the name of a family or of a definition."""
    if syntax.kind == "name" and syntax.text not in scope.bound:
        syntax = Syntax("call", (syntax,), syntax.span)
    syntax, scope = scope.follow(syntax)
    name, *given = syntax.children if syntax.kind == "call" else [syntax]
    if name.text in scope.bound:
        name = scope.follow(name)[0]
    return name.text, given, scope, scope.at(syntax)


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
        numbers = [item.value for item in case if isinstance(item, t.Const) and isinstance(item.value, float)]
        if len(numbers) < len(case):
            continue
        valid = {
            "positive": numbers[0] > 0,
            "nonnegative": numbers[0] >= 0,
            "probability": 0 <= numbers[0] <= 1,
            "simplex": min(numbers) >= 0 and abs(sum(numbers) - 1) <= SIMPLEX_TOLERANCE,
        }
        if not valid.get(constraint, True):
            message = f"{what} must be {REQUIREMENTS[constraint]}; here it is {listed(map(show_level, numbers))}"
            raise error("parameter", case[0].span, message)


def _cases(items: tuple[t.Term, ...]) -> list[tuple[t.Term, ...]]:
    """The items in each row of the lookup that they all come from, or else the items themselves."""
    lookups = [item for item in items if isinstance(item, t.Lookup)]
    if len(lookups) == len(items) and all(lookup.keys is lookups[0].keys for lookup in lookups):
        return list(zip(*(lookup.values for lookup in lookups), strict=True))
    return [items]
