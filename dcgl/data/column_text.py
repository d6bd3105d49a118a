"""What cannot be read in bulk is read as text, each distinct cell once. Errors point at the first row with it."""

import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from dcgl.arrays import Floats, Indices
from dcgl.data.notation import MISSING, is_value, number, split_unit
from dcgl.data.sheet import Sheet
from dcgl.data.stored import Stored, is_text
from dcgl.diagnostics import DcglError, Log, Span, error, listed
from dcgl.model import terms as t
from dcgl.model.dates import readings
from dcgl.model.domains import BINARY, NUMBER, Domain
from dcgl.model.printer import show_level

TRUTH = {"true": 1.0, "false": 0.0}
ANSWERS = TRUTH | {"yes": 1.0, "no": 0.0, "y": 1.0, "n": 0.0, "t": 1.0, "f": 0.0}


@dataclass(frozen=True)
class Column:
    values: Floats
    """Numbers, days, or the hashes of levels. NaN is a missing cell."""
    domain: Domain = NUMBER
    """For text, the domain of its levels. Otherwise only `NUMBER` or `DATE`."""


@dataclass(frozen=True)
class ColumnText:
    """One column of a sheet, on its way to being typed. A *place* is the index of one of its distinct texts."""

    sheet: Sheet
    name: str
    span: Span
    rows: Indices
    """Indices into the sheet: the chosen rows, or some of them."""
    marks: set[t.Level]
    """What stands for a missing cell."""
    missing: tuple[t.Level, ...] | None
    """The model's own list of such marks, if it has one."""
    log: Log
    as_in_0_1: bool
    labelled: bool = False
    """Whether its cells are codes that are read as their labels."""

    def with_labels(self, expected: Domain, codes: bool) -> "ColumnText":
        """A column with value labels is read as those, unless numbers are asked for or some values have no label."""
        if not (labels := self.stored.labels):
            return self
        pairs: list[set[t.Level]] = [
            {code, label, code if is_text(self.stored.array.type) else float(code)} for code, label in labels.items()
        ]
        column = replace(self, marks=self.marks.union(*(pair for pair in pairs if pair & self.marks_of_levels)))
        used = [column.texts[place] for place in column.present]
        named = {code: labels[code] for code in used if code in labels}
        answers = expected == BINARY and all(label.casefold() in ANSWERS for label in named.values())
        if expected.kind == "text" or (
            len(named) == len(used) and (answers or (expected.kind == "unknown" and not codes))
        ):
            return replace(column, labelled=True)
        if any(number(label, ".") not in (None, number(code, ".")) for code, label in named.items()):
            message = f"the labels of {self.name} are other numbers than its codes, and here the codes are used"
            self.warn("value-labels", message, "if the labels are its values, save them as a column of numbers")
        if named and len(named) < len(used):
            shown = listed((f"{code} = {show_level(label)}" for code, label in named.items()), 6)
            message = f"only some values of {self.name} have labels ({shown}), so all are read as numbers"
            self.warn("value-labels", message, "list any that stand for a missing cell after `missing`")
        return column

    @property
    def stored(self) -> Stored:
        return self.sheet.columns[self.name]

    @property
    def marks_of_levels(self) -> set[t.Level]:
        """In a format with nulls, `NA` among names is a name."""
        believed = self.sheet.has_nulls and self.missing is None and not self.as_in_0_1
        return self.marks - set(MISSING[1:]) if believed else self.marks

    @cached_property
    def distinct(self) -> tuple[list[str | None], Indices]:
        """The distinct cells, with None for a null, and each row's place among them."""
        return self.stored.texts(self.rows)

    @cached_property
    def texts(self) -> list[str]:
        """The text at each place of `distinct`, trimmed, or its label if the column is read by its labels."""
        labels = self.stored.labels if self.labelled else {}
        return [tidy(labels.get(text or "", text or "")) for text in self.distinct[0]]

    @cached_property
    def present(self) -> list[int]:
        """The places of the texts that do not mark a missing cell."""
        cells = enumerate(self.distinct[0])
        places = [place for place, cell in cells if cell is not None and self.texts[place] not in self.marks]
        if all(isinstance(value, str) for value in self.marks):
            return places
        mark = self.sheet.decimal_mark(self.name) or "."
        return [place for place in places if number(split_unit(self.texts[place])[0], mark) not in self.marks]

    @cached_property
    def sample(self) -> list[str]:
        """The texts of some 50 evenly spaced rows, to rule out dates and durations without reading every row."""
        sample = replace(self, rows=self.rows[:: 1 + len(self.rows) // 50])
        return [sample.texts[place] for place in sample.present]

    def count(self, places: list[int]) -> int:
        """How many rows have the texts at these places."""
        return int(np.bincount(self.distinct[1], minlength=len(self.texts))[places].sum())

    def per_row(self, values: Iterable[float | None]) -> Floats:
        """A value for each row, from one for each place that is present."""
        distinct = np.full(len(self.texts), np.nan)
        distinct[self.present] = list(values)
        return distinct[self.distinct[1]]

    def first_row(self, place: int) -> int:
        """The first of the sheet's rows that has the text at this place."""
        return int(self.rows[np.argmax(self.distinct[1] == place)])

    def fault(self, code: str, place: int, message: str, hint: str) -> DcglError:
        """An error at the first row that has this text."""
        return error(code, self.span, message, hint, self.sheet.cell(self.first_row(place), self.name))

    def warn(self, code: str, message: str, hint: str | None = None) -> None:
        self.log.warn(code, self.span, message, hint)

    def misfit(self, place: int, needed: str, may_be_level: bool = False) -> DcglError:
        """The error for a cell that is not what its column needs: "a date", "a number" or "0 or 1"."""
        word = self.texts[place][:40]
        if readings(word) and not may_be_level:
            hint = "a node of dates takes no family"
        elif readings(word) and needed == "a date":
            hint = "other cells of this column have day and month the other way round; use one order throughout"
        elif needed != "a date" and is_value(word) and not readings(word):
            hint = "other cells of this column use the other decimal mark; use one throughout"
        else:
            marks = dict.fromkeys([*(("",) if self.missing is None else self.missing), word])
            hint = f"if it marks a missing cell, write: missing [{', '.join(map(show_level, marks))}]"
            if may_be_level:
                hint += "; if these are levels, add: ~ Categorical"
            if self.first_row(place) == 0:
                hint += "; if this row holds units, remove it"
        code = "not-a-date" if needed == "a date" else "not-a-number"
        return self.fault(code, place, f'{self.name} must be {needed}, and this cell is "{word}"', hint)


def tidy(text: str) -> str:
    return unicodedata.normalize("NFC", text).rstrip("\0").strip()
