"""A sheet of an xlsx workbook, as a spreadsheet shows it."""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from openpyxl.reader.excel import ExcelReader
from openpyxl.utils import coordinate_to_tuple, range_boundaries

from dcgl.data.layout import FIRST_ROWS, CellGrid, find_header
from dcgl.data.sheet import Sheet, Wanted, check_bytes, plain
from dcgl.data.stored import Stored, spelt
from dcgl.diagnostics import Cell, DcglError, Log, Span, error, listed, nearest
from dcgl.model.printer import show_level

MAX_UNPACKED = 500 * 10**6
MAX_ROWS = 1_048_576
"""The most rows that the xlsx format allows in a sheet."""
UNCOMPUTED = "=formula with no saved value"

_MERGED = re.compile(rb'<(?:\w+:)?mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"')
_HIDDEN = re.compile(rb'<(?:\w+:)?row (?=[^>]*hidden="(?:1|true)")[^>]*?r="(\d+)"')
_FORMULA = re.compile(rb'<c r="([A-Z]+\d+)"(?![^>]*t="str")[^>]*><f(?:[^>]*/>|[^<]*</f>)(?:<v ?/>|<v></v>)?</c>')


def read_workbook(path: Path, wanted: Wanted, tab: str | None, span: Span, log: Log) -> Sheet:
    """The wanted columns of the sheet called `tab`, or if that is None, of the one that suits them best."""
    try:
        reader = ExcelReader(path, read_only=True, data_only=True, keep_links=False)
        with reader.archive as archive, warnings.catch_warnings(action="ignore"):
            unpacked = sum(entry.file_size for entry in archive.infolist())
            check_bytes(unpacked, MAX_UNPACKED, str(path), span, "unpacks to")
            reader.read()
            worksheet = _choose(reader.wb.worksheets, wanted, tab, path, span, log)
            parts = {entry.name: link.target for entry, link in reader.parser.find_sheets()}
            with archive.open(parts[worksheet.title]) as file:
                markup = _Markup.of(file)
            # What stands to the right of the header is a note in the margin.
            titles = _header(worksheet, wanted)[0]
            width = max((place + 1 for place, title in enumerate(titles) if title), default=1)
            rows = dict(markup.shown(worksheet.iter_rows(max_row=MAX_ROWS, max_col=width, values_only=True)))
    except (DcglError, OSError):
        raise
    except Exception as failure:  # openpyxl lets the errors of the zip and XML layers, and any other, through
        hint = "it may be damaged, have a password, or be another kind of file; save it again as xlsx"
        raise error("file", span, f"{path} cannot be read as a workbook: {failure}", hint, Cell(str(path))) from None
    columns = [Stored.of(cells) for cells in zip(*rows.values(), strict=True)]
    sheet = CellGrid(str(path), columns, np.array(list(rows), dtype=np.intp)).sheet(wanted, span, log)
    markup.warn(sheet, span, log)
    return replace(sheet, tab=worksheet.title if len(reader.wb.worksheets) > 1 else None)


def _header(worksheet: Any, wanted: Wanted) -> tuple[list[str], int]:
    """A worksheet's header, and how many of the wanted names it has. If `wanted` is None, every name counts."""
    worksheet.reset_dimensions()  # what a file says of its own extent is often wrong
    cells = worksheet.iter_rows(max_row=FIRST_ROWS, values_only=True)
    rows = [[(spelt(cell) or "").strip() for cell in row] for row in cells] or [[]]
    header = find_header(rows, wanted)
    return rows[header.row], sum(map(bool, rows[header.row])) if wanted is None else header.matches


def _choose(worksheets: list[Any], wanted: Wanted, tab: str | None, path: Path, span: Span, log: Log) -> Any:
    """The sheet that is named; else the only one with the most wanted columns; or, if `wanted` is None, the widest."""
    by_title = {worksheet.title: worksheet for worksheet in worksheets}
    if tab is not None:
        if named := [title for title in by_title if plain(title) == plain(tab)]:
            return by_title[named[0]]
        hint = nearest(tab, by_title) or f"its sheets are {listed(by_title)}"
        raise error("sheet", span, f"{path} has no sheet called {tab}", hint, Cell(str(path)))
    ranks = {}
    for title, worksheet in by_title.items():
        names, fit = _header(worksheet, wanted)
        ranks[title] = fit, worksheet.sheet_state == "visible", any(names)
    best = [title for title, rank in ranks.items() if rank == max(ranks.values())]
    if wanted and len(best) > 1 and ranks[best[0]][0]:
        hint = f"name one, as in: data {show_level(path.name)} sheet {show_level(best[0])}"
        raise error(
            "sheet", span, f"the model's columns are on {len(best)} sheets: {listed(best)}", hint, Cell(str(path))
        )
    if wanted is None and (others := [title for title, rank in ranks.items() if rank[2] and title != best[0]]):
        log.warn("sheet", span, f"the sheet {best[0]} is read, and not {listed(others)}")
    return by_title[best[0]]


@dataclass
class _Markup:
    """What openpyxl does not tell of a sheet that it streams."""

    merged: dict[int, dict[int, int]] = field(default_factory=lambda: defaultdict(dict))
    """For each row and column at which cells merge downwards, their last row."""
    uncomputed: dict[int, set[int]] = field(default_factory=lambda: defaultdict(set))
    """For each row, the columns with a formula that no spreadsheet has worked out."""
    hidden: set[int] = field(default_factory=set)
    filled_in: set[int] = field(default_factory=set)

    @classmethod
    def of(cls, file: IO[bytes]) -> "_Markup":
        markup, tail = cls(), b""
        for block in iter(partial(file.read, 1 << 22), b""):
            text, tail = tail + block, block[-10_000:]
            for cells in _MERGED.findall(text) if b"mergeCell" in text else ():
                column, first, _, last = (bound or 0 for bound in range_boundaries(cells.decode()))
                markup.merged[first][column - 1] = last
            for cell in _FORMULA.findall(text) if b"<f" in text else ():
                row, column = coordinate_to_tuple(cell.decode())
                markup.uncomputed[row].add(column - 1)
            markup.hidden.update(map(int, _HIDDEN.findall(text) if b'hidden="' in text else ()))
        return markup

    def shown(self, rows: Iterable[Sequence[object]]) -> Iterator[tuple[int, Sequence[object]]]:
        """The numbered rows, with a merged cell in each of its rows, and an empty cell as in a text file."""
        spanning: dict[int, tuple[int, object]] = {}
        for line, row in enumerate(rows, 1):
            if line not in self.uncomputed and row.count(None) == len(row):
                if line <= FIRST_ROWS:
                    yield line, [""] * len(row)
                continue
            cells = ["" if cell is None else cell for cell in row]
            for column in (column for column in self.uncomputed.get(line, ()) if column < len(cells)):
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
            if UNCOMPUTED in (cells := stored.array.to_pylist()):
                hint = "open the workbook in a spreadsheet and save it, which works out its formulas"
                cell = sheet.cell(cells.index(UNCOMPUTED), name)
                raise error("table", span, "this cell is a formula with no saved value", hint, cell)
        notes = {
            "hidden-rows": (self.hidden, "hidden rows are read like the others", "`where` leaves rows out"),
            "merged-cells": (self.filled_in, "rows take their value from a merged cell above them", None),
        }
        for code, (lines, message, advice) in notes.items():
            if affected := sorted(lines.intersection(sheet.rows.tolist())) if lines else []:
                log.warn(code, span, f"{len(affected):,} {message}", advice, Cell(sheet.name, affected[0]))
