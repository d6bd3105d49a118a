"""A query's results. A sweep may have millions, so they are kept by column."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields
from itertools import repeat
from math import isnan
from typing import Any, overload

from dcgl.model.terms import Level

Interval = tuple[float, float]


@dataclass(frozen=True)
class Result:
    """The answer at one point of a sweep."""

    at: dict[str, Level]
    value: Level | None = None
    interval: Interval | None = None
    bounds: Interval | None = None
    mc_error: float | None = None
    flags: tuple[str, ...] = ()
    samples: dict[str, list[Level]] | None = field(default=None, repr=False)
    band: Interval | None = None
    """In a sweep, an interval that holds at all of its points at once."""
    candidates: tuple[Level, ...] | None = None
    """For `argmin`, `argmax` or any other choice of a level, those that the data cannot rule out."""
    p_value: float | None = None
    """Two-sided, against no effect: 0 for a difference and 1 for a ratio. It is small if the interval excludes that."""


_DEFAULTS = {slot.name: slot.default for slot in fields(Result)[1:]}


@dataclass(frozen=True)
class Packed:
    """Numbers, or pairs of them, at eight bytes each. NaN stands for nothing."""

    first: "array[float]"
    second: "array[float] | None" = None

    def __getitem__(self, index: int) -> float | Interval | None:
        if isnan(first := self.first[index]):
            return None
        return first if self.second is None else (first, self.second[index])

    def __iter__(self) -> Iterator[float | Interval | None]:
        if self.second is None:
            return (None if isnan(value) else value for value in self.first)
        return (None if isnan(pair[0]) else pair for pair in zip(self.first, self.second, strict=True))


Column = list[Any] | Packed


@dataclass(frozen=True, repr=False, eq=False)
class Results(Sequence[Result]):
    """A `Result` for each point of a sweep, made on demand from columns."""

    size: int = 0
    at: dict[str, list[Level]] = field(default_factory=dict)
    columns: dict[str, Column] = field(default_factory=dict)
    """By the fields of a result. One that is absent has its default throughout."""

    @classmethod
    def of(cls, results: Iterable[Result]) -> "Results":
        held = list(results)
        at = {name: [result.at[name] for result in held] for name in (held[0].at if held else ())}
        return cls(len(held), at, {name: [getattr(result, name) for result in held] for name in _DEFAULTS})

    def column(self, name: str) -> list[Any]:
        return list(self.columns.get(name, repeat(_DEFAULTS[name], self.size)))

    def __len__(self) -> int:
        return self.size

    def __iter__(self) -> Iterator[Result]:
        places = zip(*self.at.values(), strict=True) if self.at else repeat((), self.size)
        columns = (self.columns.get(name, repeat(default)) for name, default in _DEFAULTS.items())
        return map(Result, (dict(zip(self.at, place, strict=True)) for place in places), *columns)

    @overload
    def __getitem__(self, index: int) -> Result: ...

    @overload
    def __getitem__(self, index: slice) -> list[Result]: ...

    def __getitem__(self, index: int | slice) -> Result | list[Result]:
        if isinstance(places := range(self.size)[index], range):
            return [self[place] for place in places]
        at = {name: column[places] for name, column in self.at.items()}
        cells: dict[str, Any] = {name: column[places] for name, column in self.columns.items()}
        return Result(at, **cells)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __repr__(self) -> str:
        return repr(list(self)) if self.size <= 20 else f"[{self[0]!r}, and {self.size - 1:,} more]"
