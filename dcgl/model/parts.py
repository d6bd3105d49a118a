"""Families within families.

A distribution keeps all that is written out in one flat list, so that the rest of the compiler need not know how it is
put together. `2.loc` is the `loc` of its second part.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from math import inf
from typing import TypeVar

from dcgl.families import FAMILIES, Constraint
from dcgl.model import terms as t

T = TypeVar("T")


def within(named: Mapping[str, T], place: int) -> dict[str, T]:
    """The entries of one part, counted from 1, under their own names."""
    return {name.partition(".")[2]: value for name, value in named.items() if name.startswith(f"{place}.")}


def parts_of(distribution: t.Distribution) -> list[t.Distribution]:
    """The families directly inside it, each with its own written parameters."""
    written = dict(distribution.written)
    return [
        replace(part, written=tuple(within(written, place).items())) for place, part in enumerate(distribution.parts, 1)
    ]


def with_parts(distribution: t.Distribution, parts: list[t.Distribution]) -> t.Distribution:
    inner = [(f"{place}.{name}", term) for place, part in enumerate(parts, 1) for name, term in part.written]
    bare = tuple(replace(part, written=()) for part in parts)
    return replace(distribution, written=(*inner, *distribution.written), parts=bare)


def families_in(distribution: t.Distribution) -> Iterator[t.Distribution]:
    """Itself and its parts, at any depth."""
    yield distribution
    for part in parts_of(distribution):
        yield from families_in(part)


def is_written(distribution: t.Distribution) -> bool:
    """Whether nothing is left to learn."""
    return distribution.spike is None and all(
        not FAMILIES[part.family].learned_shape
        and set(FAMILIES[part.family].numbers) <= {name for name, _ in (*part.written, *part.settings)}
        for part in families_in(distribution)
    )


def constraint_of(distribution: t.Distribution, name: str) -> Constraint:
    """What a written parameter must be."""
    owner, local = _owner(distribution, name)
    constraint = FAMILIES[owner.family].parameters[local]
    return constraint if constraint != "bound" else "lower" if local == "low" else "upper"


def bound_beside(distribution: t.Distribution, name: str, written: Mapping[str, T]) -> T | float:
    """The bound at the other end from a written one."""
    owner, local = _owner(distribution, name)
    other, absent = ("high", inf) if local == "low" else ("low", -inf)
    return written.get(name.removesuffix(local) + other, dict(owner.settings).get(other, absent))


def fixed(distribution: t.Distribution) -> dict[str, float]:
    """Its own settings, and its own parameters that are written as plain numbers."""
    numbers = {name: term.value for name, term in distribution.written if isinstance(term, t.Const)}
    return {name: value for name, value in numbers.items() if isinstance(value, float)} | dict(distribution.settings)


def spoken(name: str) -> str:
    """A written parameter's name, as a message gives it."""
    *places, local = name.split(".")
    return f"{local} of part {'.'.join(places)}" if places else local


def _owner(distribution: t.Distribution, name: str) -> tuple[t.Distribution, str]:
    *places, local = name.split(".")
    for place in places:
        distribution = distribution.parts[int(place) - 1]
    return distribution, local
