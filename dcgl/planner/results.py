"""A query's results. A sweep may have millions, so they are kept by column."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields
from itertools import repeat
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


_DEFAULTS = {each.name: each.default for each in fields(Result)[1:]}


@dataclass(frozen=True, repr=False, eq=False)
class Results(Sequence[Result]):
    size: int = 0
    at: dict[str, list[Level]] = field(default_factory=dict)
    columns: dict[str, list[Any]] = field(default_factory=dict)
    """By the fields of a result. One that is absent has its default throughout."""

    @classmethod
    def of(cls, results: Iterable[Result]) -> "Results":
        held = list(results)
        at = {name: [each.at[name] for each in held] for name in (held[0].at if held else ())}
        return cls(len(held), at, {name: [getattr(each, name) for each in held] for name in _DEFAULTS})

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
            return [self[each] for each in places]
        at = {name: each[places] for name, each in self.at.items()}
        return Result(at, **{name: each[places] for name, each in self.columns.items()})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __repr__(self) -> str:
        return repr(list(self)) if self.size <= 20 else f"[{self[0]!r}, and {self.size - 1:,} more]"
