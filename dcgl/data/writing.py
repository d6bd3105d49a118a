"""Columns as a file in any format that dcgl reads. What a format cannot hold is a ValueError."""

import csv
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import BinaryIO, TextIO

from dcgl.data.reading import PARQUET
from dcgl.model.terms import Level

MAX_WORKBOOK_ROWS = 1_048_575
MAX_WORKBOOK_COLUMNS = 16_384

Columns = Mapping[str, Sequence[Level]]


def write_csv(columns: Columns, file: TextIO, delimiter: str = ",") -> None:
    writer = csv.writer(file, delimiter=delimiter, lineterminator="\n")
    writer.writerow(map(_as_text, columns))
    cells = [map(_as_text, column) if str in map(type, column) else column for column in columns.values()]
    writer.writerows(zip(*cells, strict=True))


def _as_text(cell: Level) -> Level:
    """A space in front keeps a spreadsheet from running text as a formula, and is dropped when dcgl reads it."""
    return f" {cell}" if isinstance(cell, str) and cell.startswith(("-", "+", "=", "@")) else cell


def _write_workbook(columns: Columns, file: BinaryIO) -> None:
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE

    if len(columns) > MAX_WORKBOOK_COLUMNS or any(len(column) > MAX_WORKBOOK_ROWS for column in columns.values()):
        raise ValueError(f"a sheet holds at most {MAX_WORKBOOK_ROWS:,} rows and {MAX_WORKBOOK_COLUMNS:,} columns")
    texts = {*columns, *(cell for column in columns.values() for cell in column if isinstance(cell, str))}
    if unfit := next(filter(ILLEGAL_CHARACTERS_RE.search, texts), None):
        raise ValueError(f"a workbook cannot hold the control character in {unfit!r}")
    book = Workbook(write_only=True)
    sheet = book.create_sheet("data")

    def kept(value: Level) -> object:
        """Text is marked as such, or `=1+1` would be a formula and `#N/A` an error."""
        if not isinstance(value, str):
            return value if value == value else None
        cell = WriteOnlyCell(sheet, value)
        cell.data_type = "s"
        return cell

    sheet.append(list(map(kept, columns)))
    for row in zip(*columns.values(), strict=True):
        sheet.append(list(map(kept, row)))
    book.save(file)


def _write_parquet(columns: Columns, file: BinaryIO) -> None:
    import pyarrow
    from pyarrow import parquet

    parquet.write_table(pyarrow.table(dict(columns)), file)


def _write_stata(columns: Columns, file: BinaryIO) -> None:
    import pandas
    from pandas.errors import InvalidColumnName

    with warnings.catch_warnings(action="error", category=InvalidColumnName):
        try:
            pandas.DataFrame(dict(columns)).to_stata(file, write_index=False, version=118)
        except InvalidColumnName as change:
            names = [line.split("->")[0].strip() for line in str(change).splitlines() if "->" in line]
            raise ValueError(f"Stata does not allow a variable to be called {' or '.join(names)}") from None


BINARY_WRITERS: dict[str, Callable[[Columns, BinaryIO], None]] = {
    ".xlsx": _write_workbook,
    ".dta": _write_stata,
    **dict.fromkeys(PARQUET, _write_parquet),
}
