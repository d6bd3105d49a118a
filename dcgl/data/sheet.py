"""A file or a frame as columns of text. Nothing is given a type here."""

import csv
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, product
from pathlib import Path
from typing import Any

from dcgl.diagnostics import Cell, Span, error, unsupported

DELIMITERS = ",;\t|"
HEADER_WITHIN = 30
"""How many lines may stand above the header."""

OTHER_FORMATS = (".xlsx", ".xls", ".xlsm", ".ods", ".parquet", ".feather", ".arrow", ".dta", ".sav", ".gz", ".zip")

_TOTALS = ("total", "totals", "grand total")


@dataclass(frozen=True)
class Sheet:
    name: str
    header: list[str]
    columns: dict[str, list[str | None]]
    """The cells of those wanted columns that were found. None is a frame's null."""
    rows: Sequence[int]
    """Each row's number, for messages: its line in a file, its position in a frame."""
    delimiter: str = ","

    def cell(self, index: int, column: str | None) -> Cell:
        return Cell(self.name, self.rows[index], column)


def read_file(path: Path, wanted: Collection[str], encoding: str | None, span: Span) -> Sheet:
    """A delimited text file. Its header is the first line that holds the most wanted names, under any delimiter."""
    if path.suffix.lower() in OTHER_FORMATS:
        raise unsupported(span, f"reading a {path.suffix} file", "save the table as CSV")
    try:
        with path.open(encoding=encoding or "utf-8-sig", newline="") as file:
            head = list(islice(file, HEADER_WITHIN))
            above, delimiter = _find_header(head, wanted)
            rows = _numbered(chain(head[above:], file), delimiter, above, path, span)
            return _read_rows(str(path), rows, wanted, delimiter, span)
    except UnicodeError:
        hint = 'save it as UTF-8, or name its encoding, as in: data "table.csv" encoding "cp1252" (or "utf-16")'
        raise error("encoding", span, f"{path} is not {encoding or 'UTF-8'} text", hint, Cell(str(path))) from None
    except LookupError:
        raise error("encoding", span, f'there is no text encoding called "{encoding}"') from None
    except (OSError, ValueError) as failure:
        hint = "a path in a model is relative to the model's file; --data names another table"
        reason = getattr(failure, "strerror", failure)
        raise error("file", span, f"cannot read {path}: {reason}", hint, Cell(str(path))) from None


def read_frame(frame: Any, wanted: Collection[str], span: Span) -> Sheet:
    """A pandas, Polars or Arrow table."""
    import narwhals

    try:
        table = narwhals.from_native(frame, eager_only=True)
    except TypeError:
        kind = type(frame).__name__
        raise TypeError(f"data must be a path, or a pandas, Polars or Arrow table, and this is a {kind}") from None
    except narwhals.exceptions.DuplicateError as failure:
        raise error("header", span, f"the frame has two columns of one name: {failure}") from None
    header = [str(name) for name in table.columns]
    columns = {}
    for name, index in _match(header, wanted, Cell("<frame>"), span).items():
        series = table[:, index]
        cells = zip(series.to_list(), series.is_null().to_list(), strict=True)
        columns[name] = [None if null or value != value else str(value) for value, null in cells]
    return Sheet("<frame>", header, columns, range(len(table)))


def _plain(name: str) -> str:
    return " ".join(unicodedata.normalize("NFC", name).casefold().split()).lstrip("\ufeff")


def _find_header(lines: list[str], wanted: Collection[str]) -> tuple[int, str]:
    names = set(map(_plain, wanted))

    def fit(place: tuple[int, str]) -> tuple[int, bool]:
        line, delimiter = lines[place[0]][: csv.field_size_limit()], place[1]
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        return len(names.intersection(map(_plain, cells))), len(cells) > 1

    return max(product(range(len(lines)), DELIMITERS), key=fit, default=(0, ","))


def _numbered(
    lines: Iterator[str], delimiter: str, above: int, path: Path, span: Span
) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not empty, each with the line on which it starts."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    line = above + 1
    try:
        for cells in reader:
            if reader.line_num + above > line and cells[-1].count("\n") > 1 and delimiter in cells[-1]:
                raise csv.Error("a quote is opened and never closed")
            if any(map(str.strip, cells)):
                yield line, cells
            line = above + reader.line_num + 1
    except csv.Error as failure:
        raise error("table", span, f"this row cannot be read: {failure}", cell=Cell(str(path), line)) from None


def _read_rows(
    name: str, rows: Iterator[tuple[int, list[str]]], wanted: Collection[str], delimiter: str, span: Span
) -> Sheet:
    line, header = next(rows, (0, []))
    if not header:
        raise error("table", span, f"{name} is empty", cell=Cell(name))
    places = _match(header, wanted, Cell(name, line), span)
    width = max(index for index, cell in enumerate(header) if cell.strip()) + 1
    columns: dict[str, list[str | None]] = {column: [] for column in places}
    numbers: list[int] = []
    cells: list[str] = []
    for line, cells in rows:
        if places and (len(cells) < width or any(map(str.strip, cells[len(header) :]))):
            hint = f"a cell that holds a {delimiter!r} goes in quotes, and a note under the table must be removed"
            message = f"this row has {len(cells)} cells, and the header has {width}"
            raise error("table", span, message, hint, Cell(name, line))
        numbers.append(line)
        for column, index in places.items():
            columns[column].append(cells[index])
    if any(_is_total(cell, columns) for cell in cells):
        raise error("table", span, "the last row is a total, not an observation", "remove it", Cell(name, line))
    return Sheet(name, [cell.strip() for cell in header], columns, numbers, delimiter)


def _is_total(cell: str, columns: dict[str, list[str | None]]) -> bool:
    """Whether the cell labels a row of totals, and is not a level that other rows have too."""
    return _plain(cell).rstrip(":") in _TOTALS and sum(column.count(cell) for column in columns.values()) <= 1


def _match(header: list[str], wanted: Collection[str], cell: Cell, span: Span) -> dict[str, int]:
    """Where each wanted column is. Letter case and stray spaces matter only where they tell two columns apart."""
    alike: dict[str, list[int]] = {}
    for index, title in enumerate(header):
        alike.setdefault(_plain(title), []).append(index)
    places = {}
    for name in wanted:
        found = alike.get(_plain(name), [])
        exact = [index for index in found if header[index].strip() == name]
        found = exact or [index for index in found if header[index].strip() not in wanted]
        if len(found) > 1:
            raise error("header", span, f"{len(found)} columns are called {name}", "rename all but one", cell)
        if found:
            places[name] = found[0]
    return places
