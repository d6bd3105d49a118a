"""Terms as a user would write them."""

from collections.abc import Iterable
from decimal import ROUND_FLOOR, Decimal

from dcgl.diagnostics import nearest
from dcgl.families import FAMILIES
from dcgl.model import terms as t
from dcgl.model.arithmetic import COMPARISONS
from dcgl.model.dates import Date
from dcgl.model.parts import parts_of

# Symbol and tightness of binding.
OPERATORS = {
    "or": ("or", 1), "and": ("and", 2),
    "eq": ("=", 4), "ne": ("!=", 4), "lt": ("<", 4), "le": ("<=", 4), "gt": (">", 4), "ge": (">=", 4),
    "add": ("+", 5), "sub": ("-", 5), "mul": ("*", 6), "div": ("/", 6), "pow": ("^", 8),
}  # fmt: skip
_ATOM = 9


def show_level(level: t.Level) -> str:
    if isinstance(level, str):
        return f"'{level}'" if '"' in level else f'"{level}"'
    return f'"{level}"' if isinstance(level, Date) else f"{level:.12g}"


def roundest(low: float, high: float) -> float:
    """The number with the fewest digits that is over `low` and at most `high`, to serve as a cut between them."""
    exact = Decimal(str(high))
    first = Decimal(max(-low, high)).adjusted() + 1
    powers = range(first, first - 18, -1)  # A float has at most 17 digits.
    floors = (float(exact.scaleb(-power).to_integral_value(ROUND_FLOOR).scaleb(power)) for power in powers)
    return next((number for number in floors if number > low), high) + 0.0


def nearest_level(level: t.Level, levels: Iterable[t.Level]) -> str | None:
    """A hint for a misspelt text. One number is no likelier to be meant than another."""
    return nearest(str(level), (text for text in levels if isinstance(text, str)), show_level)


class Verbatim(str):
    """The name of a node that no statement declares, such as `lag(x)` or `x@3`. It is shown as it is."""


def show_name(name: str) -> str:
    if isinstance(name, Verbatim):
        return name
    return name if name.rstrip("′").isidentifier() and name not in ("if", "not", "true", "false") else f"`{name}`"


def show_world(world: t.World) -> str:
    return ", ".join(map(show, world))


def show(term: t.Term, tightness: int = 0) -> str:
    """The term's text, in brackets if it binds less tightly than its place asks."""
    if isinstance(term, t.Lookup) and isinstance(term.keys, t.Recoding):
        return show(term.args[0], tightness)
    text, precedence = _operation(term) if isinstance(term, t.Op) else (_atom(term), _ATOM)
    return f"({text})" if precedence < tightness else text


def _operation(term: t.Op) -> tuple[str, int]:
    match term.name, term.args:
        case "if", (condition, then, otherwise):
            return f"if {show(condition)} then {show(then)} else {show(otherwise)}", 0
        case "not", (operand,):
            return f"not {show(operand, 3)}", 3
        case "neg", (operand,):
            return f"-{show(operand, 7)}", 7
        case "in", (operand, *items):
            return f"{show(operand, 5)} in [{', '.join(map(show, items))}]", 4
        case name, (left, right) if name in OPERATORS:
            symbol, precedence = OPERATORS[name]
            on_left = precedence + (name == "pow" or name in COMPARISONS)  # These do not associate to the left.
            return f"{show(left, on_left)} {symbol} {show(right, precedence + 1)}", precedence
    return f"{term.name}({', '.join(map(show, term.args))})", _ATOM


def _atom(term: t.Term) -> str:
    match term:
        case t.Const(value):
            return show_level(value)
        case t.Var(name) | t.Param(name):
            return show_name(name)
        case t.Answered():
            return term.span.text
        case t.Swept(name):
            return show_name(name.partition("#")[0])
        case t.Field(row, node):
            return f"{show_name(row.partition('#')[0])}.{show_name(node)}"
        case t.Vector(items):
            return f"[{', '.join(map(show, items))}]"
        case t.Lookup(args):
            return f"lookup([{', '.join(map(show, args))}], ...)"
        case t.Distribution():
            return _distribution(term)
        case t.At(body, time):
            return f"{show(body, _ATOM)}@{show(time, _ATOM)}"
        case t.Assignment(node, value, time):
            when = f"@{show(time, _ATOM)}" if time else ""
            return f"{show_name(node)}{when} {'~' if isinstance(value, t.Distribution) else '='} {show(value)}"
        case t.In(world, body):
            return f"{show(body, _ATOM)}[{show_world(world)}]"
        case t.Measure(kind, args, evidence):
            given = f" | {', '.join(map(show, evidence))}" if evidence else ""
            return f"{kind}({', '.join(map(show, args))}{given})"
        case t.Reduce(kind, body, sweeps):
            return f"{kind}({show(body)} {' '.join(map(show, sweeps))})"
        case t.Sweep(name, values):
            return f"for {show_name(name.partition('#')[0])} in {show(values)}"
        case t.Attribution(kind, node, target, events):
            name = show_name(str(node.value)) if isinstance(node, t.Const) else show(node)
            return f"{kind}_due_to({', '.join([name, *map(show, (target, *events))])})"
        case t.AncestorsOf(nodes):
            return f"ancestors({', '.join(map(show_name, nodes))})"
        case t.LevelsOf(node):
            return f"levels({show_name(node)})"
        case t.GridOf(node, size):
            return f"grid({show_name(node)}, {size})"
        case t.RowsOf(path, nodes):
            return f"rows({', '.join([*([show_level(path.name)] if path else []), *map(show_name, nodes)])})"
    return "?" if isinstance(term, t.Invalid) else str(term)


def _distribution(term: t.Distribution) -> str:
    parts = [f"[{', '.join(map(show_level, term.levels))}]"] if term.levels else []
    parts += map(_distribution, parts_of(term))
    named = {name: show(value) for name, value in term.written} | {name: show_level(x) for name, x in term.settings}
    order = (name for name in FAMILIES[term.family].parameters if name in named)
    parts += [named[name] if term.family == "Point" else f"{name} = {named[name]}" for name in order]
    text = f"{term.family}({', '.join(parts)})" if parts else term.family
    return text if term.spike is None else f"Mixture(Point({show_level(term.spike)}), {text})"
