"""A text file whose cells are set apart by commas, semicolons, tabs or pipes."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

from dcgl.data.sheet import HEADER_WITHIN, Sheet, Wanted, filled, from_rows, header_fit
from dcgl.diagnostics import Cell, Span, error

DELIMITERS = "\t;,|"
MAX_LINE = 10**7
BULK_FROM = 10**6
"""From this many bytes on, Arrow's speed repays its import."""


def read_text(path: Path, wanted: Wanted, encoding: str | None, span: Span) -> Sheet:
    try:
        with path.open(encoding=encoding or "utf-8-sig", newline="") as file:
            lines = _lines(file, path, span)
            head = list(islice(lines, HEADER_WITHIN))
            above, delimiter = _find_header(head, wanted)
            header = _first_row(head[above:], delimiter)
            if path.stat().st_size >= BULK_FROM and not re.search("[\r\n]", "".join(header)):
                from dcgl.data.arrow import read_regular

                if sheet := read_regular(path, encoding, above, header, delimiter, wanted, span):
                    return sheet
            rows = _numbered(chain(head[above:], lines), delimiter, above, path, span)
            return from_rows(str(path), rows, wanted, span, delimiter)
    except UnicodeError:
        hint = 'save it as UTF-8, or name its encoding, as in: data "table.csv" encoding "cp1252" (or "utf-16")'
        raise error("encoding", span, f"{path} is not {encoding or 'UTF-8'} text", hint, Cell(str(path))) from None
    except LookupError:
        raise error("encoding", span, f'there is no text encoding called "{encoding}"') from None


def _lines(file: TextIO, path: Path, span: Span) -> Iterator[str]:
    for number, line in enumerate(iter(partial(file.readline, MAX_LINE), ""), 1):
        if len(line) == MAX_LINE:
            message = f"this line has {MAX_LINE:,} characters or more, which is the limit"
            raise error("limit", span, message, "is it a table?", Cell(str(path), number))
        yield line.removeprefix("\ufeff") if number == 1 else line


def _first_row(lines: list[str], delimiter: str) -> list[str]:
    try:
        return next(csv.reader(lines, delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []


def _find_header(lines: list[str], wanted: Wanted) -> tuple[int, str]:
    """The first line that is most like a header, under the delimiter that gives the most lines its width."""
    fits = {}
    for delimiter in DELIMITERS:
        rows = [_first_row(lines[start:], delimiter) for start in range(len(lines))]
        widths = Counter(len(row) for row in rows if any(filled(row)))
        width = max(widths, key=lambda each: (widths[each], each), default=0)
        for above, row in enumerate(rows):
            alike = widths[len(row)] if len(row) > 1 else 0
            fit = header_fit(row, wanted, width)
            # Without names to go by, a line of words beats any split of the numbers below it.
            fits[above, delimiter] = (fit, width > 1 and widths[width], -above) if wanted is None else (fit, alike, 0)
    above, delimiter = max(fits, key=fits.__getitem__, default=(0, ","))
    return above, delimiter if len(_first_row(lines[above:], delimiter)) > 1 else ","


def _numbered(
    lines: Iterator[str], delimiter: str, above: int, path: Path, span: Span
) -> Iterator[tuple[int, list[str]]]:
    """The rows, each with the line on which it starts."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    line = above + 1
    try:
        for cells in reader:
            if reader.line_num + above > line and _swallows_rows(cells, delimiter):
                raise csv.Error("a quote is opened and never closed")
            yield line, cells
            line = above + reader.line_num + 1
    except csv.Error as failure:
        raise error("table", span, f"this row cannot be read: {failure}", cell=Cell(str(path), line)) from None


def _swallows_rows(cells: list[str], delimiter: str) -> bool:
    """Whether a cell of several lines holds the delimiters of as many rows. In prose a space would follow each."""
    for cell in cells:
        lines = sum(1 for line in cell.splitlines() if line.strip())
        bare = cell.count(delimiter) - cell.count(f"{delimiter} ")
        if lines > 1 and bare >= max(2, (lines - 1) * (len(cells) - 1)):
            return True
    return cells[-1].endswith(("\n", "\r")) and cells[-1].count(delimiter) >= len(cells[-1].splitlines()) > 2
