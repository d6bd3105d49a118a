"""Interval arithmetic on terms: from the bounds of the arguments to bounds on the result."""

from math import inf

from dcgl.diagnostics import Span
from dcgl.model import terms as t
from dcgl.model.expressions import operation
from dcgl.planner.estimand import Range

RISING = ("add", "min", "max", "and", "or", "exp", "log", "sqrt", "sigmoid", "logit", "tanh", "round", "floor")
FALLING = ("neg", "not")


def point(term: t.Term) -> Range:
    return Range(term, term)


def combined(name: str, args: list[Range], span: Span) -> Range | None:
    """Bounds on the operation `name`, from those on its arguments. None if bounds cannot be carried through it."""

    def op(operator: str, *terms: t.Term | float) -> t.Term:
        return operation(operator, span, *terms)

    lows, highs = [arg.low for arg in args], [arg.high for arg in args]
    a, b = args[0], args[-1]
    if all(arg.is_point for arg in args):
        return point(op(name, *lows))
    if name in RISING:
        return Range(op(name, *lows), op(name, *highs))
    if name in FALLING:
        return Range(op(name, *highs), op(name, *lows))
    match name:
        case "sub" | "gt" | "ge":
            return Range(op(name, a.low, b.high), op(name, a.high, b.low))
        case "lt" | "le":
            return Range(op(name, a.high, b.low), op(name, a.low, b.high))
        case "eq" | "ne":
            surely = op("and", op("ge", a.low, b.high), op("le", a.high, b.low))
            equal = Range(surely, op("and", op("le", a.low, b.high), op("ge", a.high, b.low)))
            return equal if name == "eq" else combined("not", [equal], span)
        case "abs":
            return Range(op("max", a.low, op("neg", a.high), 0.0), op("max", op("neg", a.low), a.high))
        case "pow" if isinstance(b.low, t.Const) and b.is_point and float(b.low.value) > 0:
            base = combined("abs", [a], span) if float(b.low.value) % 2 == 0 else a
            return base and Range(op(name, base.low, b.low), op(name, base.high, b.low))
        case "if" if a.is_point:
            return Range(op("if", *lows), op("if", *highs))
        case "mul" | "div":
            corners = [op(name, x, y) for x in dict.fromkeys((a.low, a.high)) for y in dict.fromkeys((b.low, b.high))]
            low, high = op("min", *corners), op("max", *corners)
            if name == "mul" or b.is_point:
                return Range(low, high)
            one_signed = op("or", op("ge", b.low, 0.0), op("lt", b.high, 0.0))
            return Range(op("if", one_signed, low, -inf), op("if", one_signed, high, inf))
    return None
