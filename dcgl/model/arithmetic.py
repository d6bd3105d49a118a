"""What the operators compute, for NumPy arrays and torch tensors alike.

Every value is a float64. Truth is 1 or 0, NaN is "unknown" and spreads, and a text level is a code made from its text.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache, reduce
from hashlib import blake2b
from math import prod
from typing import Any

from dcgl.arrays import np
from dcgl.model import terms as t
from dcgl.model.dates import PARTS, Date, date_part, spell

Array = Any
"""An array of the library in use, `xp`: NumPy or torch."""

COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
MIRRORED = {"eq": "eq", "ne": "ne", "lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}
STEP_FUNCTIONS = (*COMPARISONS, "in", "floor", "round")
LOGICAL = ("and", "or", "not")
ON_DATES = ("lt", "le", "gt", "ge", "add", "sub", "min", "max", *PARTS)
"""The operators that take dates, and no text."""
RULE = "policy "
"""Followed by a policy's name, the operator that applies its rule. It has no value until the rule is learned."""

LEAST_CODE = 2**52
"""The code of a text is at least this, and under twice this."""
_TEXTS: dict[float, str] = {}
"""The inverse of the hash, for the texts that have been encoded."""


def encode(level: t.Level) -> float:
    """A level as a number. Text becomes a 52-bit hash, so every table and every model agree on its code."""
    return _code_of(level) if isinstance(level, str) else level


@cache
def _code_of(text: str) -> float:
    code = float(LEAST_CODE + int.from_bytes(blake2b(text.encode(), digest_size=8).digest()) % LEAST_CODE)
    _TEXTS[code] = text
    return code


def decode(values: Array, dates: bool = False) -> list[t.Level]:
    """A vector as levels again: text for codes and for `dates`, and integers if all are whole."""
    numbers: list[float] = values.tolist()
    if dates:
        return [*spell(numbers)]
    if not _TEXTS.keys().isdisjoint(numbers):
        return [_TEXTS.get(number, number) for number in numbers]
    whole = all(number.is_integer() and abs(number) < LEAST_CODE for number in numbers)
    return [int(number) for number in numbers] if whole else list(numbers)


def array(xp: Any, values: Any) -> Array:
    return xp.asarray(values, dtype=xp.float64)


def apply(xp: Any, name: str, args: Sequence[Array]) -> Array:
    a, b = args[0], args[-1]
    match name:
        case "same":
            return a
        case "add":
            return a + b
        case "sub":
            return a - b
        case "mul":
            return a * b
        case "div":
            return a / b
        case "pow":
            return a**b
        case "neg":
            return -a
        case "eq" | "ne" | "lt" | "le" | "gt" | "ge":
            return _truth(xp, getattr(a, f"__{name}__")(b), xp.isnan(a) | xp.isnan(b))
        case "near":
            return _truth(xp, abs(a - b) <= 1e-12 * (abs(a) + abs(b) + 1e-3), xp.isnan(a) | xp.isnan(b))
        case "in":
            return _truth(xp, reduce(xp.logical_or, [a == item for item in args[1:]]), xp.isnan(a))
        case "not":
            return _truth(xp, a == 0, xp.isnan(a))
        case "and":
            false = (a == 0) | (b == 0)
            return _truth(xp, ~false, ~false & (xp.isnan(a) | xp.isnan(b)))
        case "or":
            true = (abs(a) > 0) | (abs(b) > 0)
            return _truth(xp, true, ~true & (xp.isnan(a) | xp.isnan(b)))
        case "if":
            return xp.where(xp.isnan(a), a, xp.where(a != 0, args[1], b))
        case "min" | "max":
            return reduce(getattr(xp, f"{name}imum"), args)
        case "round":
            return xp.sign(a) * xp.floor(abs(a) + 0.5)
        case "sigmoid":
            return xp.exp(-xp.logaddexp(xp.zeros_like(a), -a))
        case "logit":
            return xp.log(a) - xp.log1p(-a)
    return date_part(xp, name, a) if name in PARTS else getattr(xp, name)(a)


def look_up(xp: Any, keys: t.Keys, args: Sequence[Array], constants: Sequence[float] = ()) -> Array:
    """The value in the row whose keys match, or NaN. The checker has seen to it that every combination has a row.

    `args` has the value to match in each column of the keys. The rows' values come next, or else are the `constants`.
    """
    columns, order = _grid_of(keys)
    position = xp.asarray(0)
    has_row = array(xp, 1) > 0
    for column, arg in zip(columns, args, strict=False):
        levels = array(xp, column)
        digit = xp.searchsorted(levels[:-1], xp.ravel(arg)).reshape(arg.shape)
        position = position * len(levels) + digit
        has_row = has_row & (levels[digit] == arg)
    values = args[len(columns) :]
    if constants:
        chosen = array(xp, np.array(constants)[order])[position]
    elif all(prod(value.shape) == 1 for value in values):
        chosen = xp.stack([values[row].reshape(()) for row in order])[position]
    else:
        chosen = sum(xp.where(position == place, values[row], 0.0) for place, row in enumerate(order))
    return xp.where(has_row, chosen, np.nan)


@lru_cache(maxsize=256)
def _grid_of(keys: t.Keys) -> tuple[list[Array], Array]:
    """Each column's codes in ascending order, and the rows in the lexicographic order of those."""
    columns = np.array([[encode(key.value) for key in row] for row in keys.rows], dtype=np.float64).T
    return [*map(np.unique, columns)], np.lexsort(columns[::-1])


def evaluate(xp: Any, term: t.Term, leaf: Callable[[t.Term], Array]) -> Array:
    """The value of a term, given the values of whatever in it is not arithmetic."""

    def every(terms: Sequence[t.Term]) -> list[Array]:
        return [evaluate(xp, arg, leaf) for arg in terms]

    with np.errstate(all="ignore"):
        match term:
            case t.Const(value):
                return array(xp, encode(value))
            case t.Op(name, args):
                return apply(xp, name, every(args))
            case t.Lookup(args, keys, values):
                return look_up(xp, keys, every(args + values))
    return leaf(term)


def evaluate_on(columns: Mapping[str, Array], term: t.Term, xp: Any = np) -> Array:
    """The value of a term, given a column for each node that it reads."""

    def column(leaf: t.Term) -> Array:
        assert isinstance(leaf, t.Var)
        return columns[leaf.name]

    return evaluate(xp, term, column)


def fold(term: t.Term) -> t.Term:
    """An operation on constants as a constant, and an `if` on a constant as its branch. Any other term as it is."""
    match term:
        case t.Op("if", (t.Const(float(condition)), then, otherwise)):
            return then if condition else otherwise
        case t.Op("neg", (t.Const(float(value)),)):
            return t.Const(0.0 - value, span=term.span)
        case t.Op(name, args) if all(isinstance(arg, t.Const) for arg in args) and not name.startswith(RULE):
            numeric = not any(isinstance(arg, t.Const) and isinstance(arg.value, str) for arg in args)
            if numeric or name in ("eq", "ne", "in"):
                value = float(evaluate(np, term, lambda _: np.nan))
                dates = sum(isinstance(arg, t.Const) and isinstance(arg.value, Date) for arg in args)
                constant = Date(value) if gives_date(name, dates) else value + 0.0
                return t.Const(constant, span=term.span) if np.isfinite(value) else term
    return term


def gives_date(name: str, dates: int) -> bool:
    """Whether an operator gives a date, if so many of its arguments are dates."""
    return dates == 1 if name in ("add", "sub") else dates > 0 and name in ("min", "max")


def _truth(xp: Any, holds: Array, unknown: Array) -> Array:
    return xp.where(unknown, np.nan, array(xp, holds))
