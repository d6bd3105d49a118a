"""A table's columns as they are stored, and how they are found under a header. Nothing is given a type here."""

import unicodedata
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from dcgl.arrays import Indices
from dcgl.data.stored import Stored
from dcgl.diagnostics import Cell, Span, error

MAX_BYTES = 4 * 10**9
MAX_CELLS = 200 * 10**6
"""The limits on a table's size. Only the cells of the columns that are read count."""

Wanted = Collection[str] | None
"""The names of the columns to read. None stands for all."""


@dataclass(frozen=True)
class Sheet:
    name: str
    header: list[str]
    columns: Mapping[str, Stored]
    """The wanted columns that were found."""
    rows: Indices
    """Each row's number, for messages: its line in a file, its position in a frame."""
    delimiter: str = ","
    has_nulls: bool = True
    """Whether its format has a null of its own, so that a level such as `NA` needs no other meaning."""
    tab: str | None = None
    """Its name, if it is one of several in a workbook."""
    typed: dict[object, Any] = field(default_factory=dict, init=False, repr=False, compare=False)
    """Where `Cells` keeps the whole columns that it has typed, so that an editor does not type them after each edit."""

    def cell(self, index: int, column: str | None) -> Cell:
        return Cell(self.name, int(self.rows[index]), column)

    def decimal_mark(self, column: str) -> str | None:
        """The mark that the column's own cells need, else the one that all other columns with such cells need."""
        return self.columns[column].decimal_mark or self._common_mark

    @cached_property
    def _common_mark(self) -> str | None:
        marks = {stored.decimal_mark for stored in self.columns.values()} - {None}
        return marks.pop() if len(marks) == 1 else None


def plain(name: str | None) -> str:
    """A column's name without case, stray spaces and unseen characters."""
    text = " ".join(unicodedata.normalize("NFC", name or "").casefold().split())
    return text if text.isprintable() else "".join(filter(str.isprintable, text))


def match(header: list[str], wanted: Wanted, cell: Cell, span: Span) -> dict[str, int]:
    """Where each wanted column is. Letter case and stray spaces matter only where they tell two columns apart."""
    titles = [" ".join(unicodedata.normalize("NFC", title).split()) for title in header]
    alike: dict[str, list[int]] = {}
    for index, title in enumerate(titles):
        alike.setdefault(plain(title), []).append(index)
    names = dict.fromkeys(filter(plain, titles) if wanted is None else sorted(wanted))
    places = {}
    for name in names:
        similar = alike.get(plain(name), [])
        exact = [at for at in similar if header[at] == name] or [at for at in similar if titles[at] == name]
        candidates = exact or [at for at in similar if titles[at] not in names]
        if len(candidates) > 1:
            raise error("header", span, f"{len(candidates)} columns are called {name}", "rename all but one", cell)
        if candidates:
            places[name] = candidates[0]
    return places


def check_cells(cells: int, name: str, span: Span) -> None:
    if cells > MAX_CELLS:
        message = f"the columns to be read from {name} have over {MAX_CELLS:,} cells, which is the limit"
        raise error("limit", span, message, "use a sample of the rows", Cell(name))


def check_bytes(size: int, limit: int, name: str, span: Span, verb: str = "takes") -> None:
    if size > limit:
        message = f"{name} {verb} {size / 1e6:,.0f} MB; the limit is {limit // 10**6:,} MB"
        raise error("limit", span, message, "save just the columns that the model reads, as Parquet", Cell(name))
