"""A column as its file holds it: text, or values that the format has typed."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime, time
from functools import cached_property
from typing import Protocol

import numpy as np

from dcgl.arrays import Floats, Indices
from dcgl.data.notation import decimal_mark

GLANCE = 1000
"""How many cells are looked at first, which mostly settles a question about a column."""


class Stored(Protocol):
    def numbers(self, mark: str | None) -> Floats:
        """The cells that can be read as numbers in bulk, given the decimal mark if it is known. NaN for the others."""

    def texts(self, rows: Indices) -> tuple[list[str | None], Indices]:
        """The distinct cells of these rows as text, and each row's place among them. None is a null."""

    @property
    def decimal_mark(self) -> str | None:
        """The mark that the numbers which it spells out need, if any does."""


@dataclass(frozen=True)
class Listed:
    """Python's own values. This costs no import, and suits a small table."""

    cells: list[object] = field(default_factory=list)

    @cached_property
    def decimal_mark(self) -> str | None:
        texts = [cell for cell in self.cells if isinstance(cell, str)]
        return decimal_mark(texts[:GLANCE]) or decimal_mark(set(texts[GLANCE:]))

    def numbers(self, mark: str | None) -> Floats:
        return np.array([cell if isinstance(cell, int | float) else np.nan for cell in self.cells], dtype=float)

    def texts(self, rows: Indices) -> tuple[list[str | None], Indices]:
        seen: dict[str | None, int] = {}
        index = [seen.setdefault(spelt(self.cells[row]), len(seen)) for row in rows.tolist()]
        return list(seen), np.array(index, dtype=np.intp)


@dataclass(frozen=True)
class Labelled:
    """Codes, read as their labels."""

    codes: Stored
    labels: Mapping[str | None, str]
    decimal_mark: None = None

    def numbers(self, mark: str | None) -> Floats:
        return np.full_like(self.codes.numbers(mark), np.nan)

    def texts(self, rows: Indices) -> tuple[list[str | None], Indices]:
        codes, index = self.codes.texts(rows)
        return [self.labels.get(code, code) for code in codes], index


def spelt(value: object) -> str | None:
    """A value as a clean CSV file would have it."""
    match value:
        case str() | None:
            return value
        case bytes():
            return value.decode(errors="backslashreplace")
        case _ if value != value:
            return None
        case float() if value.is_integer() and abs(value) < 1e16:
            return str(int(value))
        case datetime() if value.time() == time() and value.tzinfo is None:
            return str(value.date())
    return str(value)
