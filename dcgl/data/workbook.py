"""A sheet of an xlsx workbook, as a spreadsheet shows it."""

import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from openpyxl import load_workbook
from openpyxl.utils import coordinate_to_tuple, range_boundaries

from dcgl.data.sheet import HEADER_WITHIN, Row, Sheet, Wanted, check_bytes, filled, from_rows, header_fit, plain
from dcgl.diagnostics import Cell, DcglError, Log, Span, error, listed, nearest
from dcgl.model.printer import show_level

MAX_UNPACKED = 500 * 10**6
MAX_ROWS = 1_048_576
"""A sheet holds no more."""
UNCOMPUTED = "=formula with no saved value"

_MERGED = re.compile(rb'<(?:\w+:)?mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"')
_HIDDEN = re.compile(rb'<(?:\w+:)?row (?=[^>]*hidden="(?:1|true)")[^>]*?r="(\d+)"')
_FORMULA = re.compile(rb'<c r="([A-Z]+\d+)"(?![^>]*t="str")[^>]*><f(?:[^>]*/>|[^<]*</f>)(?:<v ?/>|<v></v>)?</c>')


def read_workbook(path: Path, wanted: Wanted, tab: str | None, span: Span, log: Log) -> Sheet:
    try:
        with ZipFile(path) as archive, warnings.catch_warnings(action="ignore"):
            unpacked = sum(entry.file_size for entry in archive.infolist())
            check_bytes(unpacked, MAX_UNPACKED, str(path), span, "unpacks to")
            with closing(load_workbook(path, read_only=True, data_only=True, keep_links=False)) as book:
                found = _choose(book.worksheets, wanted, tab, path, span, log)
                layout = _Layout.of(archive, found.worksheet)
                rows = found.worksheet.iter_rows(max_row=MAX_ROWS, max_col=found.width or 1, values_only=True)
                shown = ((line, cells) for line, cells in layout.shown(rows) if line > found.above)
                sheet = from_rows(str(path), shown, wanted, span)
    except (DcglError, OSError):
        raise
    except Exception as failure:  # openpyxl lets the errors of the zip and XML layers, and any other, through
        hint = "it may be damaged, have a password, or be another kind of file; save it again as xlsx"
        raise error("file", span, f"{path} cannot be read as a workbook: {failure}", hint, Cell(str(path))) from None
    layout.warn(sheet, span, log)
    return replace(sheet, tab=found.worksheet.title if len(book.worksheets) > 1 else None)


@dataclass(frozen=True)
class _Header:
    worksheet: Any
    fit: int
    above: int
    width: int

    @classmethod
    def of(cls, worksheet: Any, wanted: Wanted) -> "_Header":
        worksheet.reset_dimensions()  # what a file says of its own extent is often wrong
        rows = list(worksheet.iter_rows(max_row=HEADER_WITHIN, values_only=True)) or [()]
        counts = Counter(sum(filled(row)) for row in rows if any(filled(row)))
        usual = max(counts, key=lambda each: (counts[each], each), default=0)
        fits = [(header_fit(row, wanted, usual), 2 * sum(filled(row)) > usual) for row in rows]
        above = fits.index(max(fits))
        width = max((index + 1 for index, present in enumerate(filled(rows[above])) if present), default=0)
        return cls(worksheet, fits[above][0] if wanted is not None else usual, above, width)


def _choose(worksheets: list[Any], wanted: Wanted, tab: str | None, path: Path, span: Span, log: Log) -> _Header:
    """The sheet that is named; else the only one with the most wanted columns; else, if none are, the widest."""
    titles = [each.title for each in worksheets]
    if tab is not None:
        if named := [each for each in worksheets if plain(each.title) == plain(tab)]:
            return _Header.of(named[0], wanted)
        hint = nearest(tab, titles) or f"its sheets are {listed(titles)}"
        raise error("sheet", span, f"{path} has no sheet called {tab}", hint, Cell(str(path)))
    headers = [_Header.of(each, wanted) for each in worksheets]
    ranks = [(each.fit, each.worksheet.sheet_state == "visible", each.width > 0) for each in headers]
    best = [each for each, rank in zip(headers, ranks, strict=True) if rank == max(ranks)]
    if wanted and len(best) > 1 and best[0].fit:
        message = f"the model's columns are on {len(best)} sheets: {listed(each.worksheet.title for each in best)}"
        hint = f"name one, as in: data {show_level(path.name)} sheet {show_level(best[0].worksheet.title)}"
        raise error("sheet", span, message, hint, Cell(str(path)))
    if wanted is None and (others := [each.worksheet.title for each in headers if each.width and each is not best[0]]):
        log.warn("sheet", span, f"the sheet {best[0].worksheet.title} is read, and not {listed(others)}")
    return best[0]


@dataclass
class _Layout:
    """What openpyxl does not tell of a sheet that it streams."""

    merged: dict[int, dict[int, int]] = field(default_factory=lambda: defaultdict(dict))
    """For each row and column at which cells merge downwards, their last row."""
    uncomputed: dict[int, set[int]] = field(default_factory=lambda: defaultdict(set))
    """For each row, the columns with a formula that no spreadsheet has worked out."""
    hidden: set[int] = field(default_factory=set)
    filled_in: set[int] = field(default_factory=set)

    @classmethod
    def of(cls, archive: ZipFile, worksheet: Any) -> "_Layout":
        layout, tail = cls(), b""
        with archive.open(worksheet._worksheet_path) as file:
            for block in iter(partial(file.read, 1 << 22), b""):
                text, tail = tail + block, block[-10_000:]
                for cells in _MERGED.findall(text) if b"mergeCell" in text else ():
                    column, first, _, last = (each or 0 for each in range_boundaries(cells.decode()))
                    layout.merged[first][column - 1] = last
                for cell in _FORMULA.findall(text) if b"<f" in text else ():
                    row, column = coordinate_to_tuple(cell.decode())
                    layout.uncomputed[row].add(column - 1)
                layout.hidden.update(map(int, _HIDDEN.findall(text) if b'hidden="' in text else ()))
        return layout

    def shown(self, rows: Iterable[Row]) -> Iterator[tuple[int, Row]]:
        """The numbered rows, with a merged cell in each of its rows, and an empty cell as in a text file."""
        spanning: dict[int, tuple[int, object]] = {}
        for line, row in enumerate(rows, 1):
            if line not in self.uncomputed and row.count(None) == len(row):
                continue
            cells = ["" if cell is None else cell for cell in row]
            for column in (each for each in self.uncomputed.get(line, ()) if each < len(cells)):
                cells[column] = UNCOMPUTED
            for column, (last, value) in spanning.items():
                if line <= last:
                    cells[column] = value
                    self.filled_in.add(line)
            starts = self.merged.get(line, {})
            spanning |= {column: (last, cells[column]) for column, last in starts.items() if column < len(cells)}
            yield line, cells

    def warn(self, sheet: Sheet, span: Span, log: Log) -> None:
        for name, stored in sheet.columns.items() if self.uncomputed else ():
            if UNCOMPUTED in (cells := getattr(stored, "cells", [])):
                hint = "open the workbook in a spreadsheet and save it, which works out its formulas"
                cell = sheet.cell(cells.index(UNCOMPUTED), name)
                raise error("table", span, "this cell is a formula with no saved value", hint, cell)
        notes = {
            "hidden-rows": (self.hidden, "hidden rows are read like the others", "`where` leaves rows out"),
            "merged-cells": (self.filled_in, "rows take their value from a merged cell above them", None),
        }
        for code, (lines, message, advice) in notes.items():
            if found := sorted(lines.intersection(sheet.rows.tolist())) if lines else []:
                log.warn(code, span, f"{len(found):,} {message}", advice, Cell(sheet.name, found[0]))
