"""Stored columns as numbers, dates or levels. This decides which, and the `*_cells` modules read each kind."""

from dataclasses import dataclass, field, replace

from dcgl.arrays import Indices
from dcgl.data.column_text import Column, ColumnText
from dcgl.data.date_cells import read_dates, read_durations, warn_of_counted_days, without_placeholders
from dcgl.data.level_cells import read_levels
from dcgl.data.notation import MISSING
from dcgl.data.number_cells import read_numbers_or_levels, warn_of_total
from dcgl.data.sheet import Sheet
from dcgl.diagnostics import Cell, DcglError, Log, Span, error, listed, nearest
from dcgl.model import terms as t
from dcgl.model.domains import DATE, NUMBER, Domain


@dataclass(frozen=True)
class Cells:
    """The chosen rows of a sheet, and the model's `missing` list."""

    sheet: Sheet
    rows: Indices
    missing: tuple[t.Level, ...] | None
    log: Log
    as_in_0_1: bool = False
    """Whether to read the cells as dcgl 0.1 did. See `Data.as_in_0_1`."""
    zones: set[float | str] = field(default_factory=set)
    """The time zones of the columns that have been read."""

    def fault(
        self, code: str, span: Span, row: int, column: str | None, message: str, hint: str | None = None
    ) -> DcglError:
        return error(code, span, message, hint, self.sheet.cell(int(self.rows[row]), column))

    def read(self, name: str, span: Span, expected: Domain, categorical: bool = False, codes: bool = False) -> Column:
        """A column, typed as `expected`, and by its cells where that is unknown. `codes` sets value labels aside."""
        key = name, expected, categorical, codes, self.missing, self.as_in_0_1
        is_whole, told = len(self.rows) == len(self.sheet.rows), Log()
        if is_whole and key in self.sheet.typed:
            return self.sheet.typed[key]
        try:
            column = replace(self, log=told)._typed(name, span, expected, categorical, codes)
        finally:
            self.log.add(*told)
        # A warning points into the model, and one about time zones depends on the other columns.
        if is_whole and not ([*told] or column.domain.date):
            self.sheet.typed[key] = column
        return column

    def _typed(self, name: str, span: Span, expected: Domain, categorical: bool, codes: bool) -> Column:
        if name not in self.sheet.columns:
            hint = nearest(name, self.sheet.header) or f"its columns are {listed(filter(None, self.sheet.header))}"
            cell = Cell(self.sheet.name, column=name)
            raise error("unknown-column", span, f"{self.sheet.name} has no column called {name}", hint, cell)
        marks = set(MISSING if self.missing is None else self.missing) - set(expected.levels if expected.closed else ())
        column = ColumnText(self.sheet, name, span, self.rows, marks, self.missing, self.log, self.as_in_0_1)
        column = column.with_labels(expected, codes)
        may_be_date = expected.date or (expected.kind == "unknown" and not categorical)
        may_be_duration = not (expected.date or expected.kind == "text" or categorical)
        if may_be_duration and not self.as_in_0_1 and (days := read_durations(column)) is not None:
            return Column(days)
        if may_be_date and not self.as_in_0_1 and (days := read_dates(column, self.zones)) is not None:
            return Column(without_placeholders(column, days), DATE)
        if expected.kind == "text":
            return read_levels(column)
        if expected.date and column.present:
            raise column.misfit(column.present[0], "a date")
        typed = read_numbers_or_levels(column, expected, categorical)
        if may_be_date and not codes:
            warn_of_counted_days(column, typed.values)
        if typed.domain == NUMBER:
            warn_of_total(column, typed.values)
        return typed
