"""Columns of text as numbers or levels."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from math import isfinite

import numpy as np
from numpy.typing import NDArray

from dcgl.data.sheet import Sheet
from dcgl.diagnostics import Cell, DcglError, Log, Span, error, listed, nearest
from dcgl.model import terms as t
from dcgl.model.arithmetic import encode
from dcgl.model.domains import BINARY, Domain
from dcgl.model.printer import show_level

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]

MISSING = ("", "NA", "NaN", "nan", "null", "NULL")
MAX_LEVELS = 1000

_TRUTH = {"true": 1.0, "false": 0.0}
_ANSWERS = _TRUTH | {"yes": 1.0, "no": 0.0, "y": 1.0, "n": 0.0, "t": 1.0, "f": 0.0}
_SPACING = str.maketrans({"−": "-", "\u00a0": " ", "\u202f": " ", "’": " ", "'": " "})
_WITH_UNIT = re.compile(r"[-+(]?\s*([$€£¥]\s*-?[\d., ]+|[\d., ]+\s*[$€£¥%])\)?")


def _notation(decimal: str, group: str) -> re.Pattern[str]:
    whole = rf"[0-9]+|[1-9][0-9]{{0,2}}([{group} ][0-9]{{3}})+"
    return re.compile(rf"[-+]?(({whole})([{decimal}][0-9]*)?|[{decimal}][0-9]+)([eE][-+]?[0-9]+)?")


_NOTATIONS = {".": _notation(".", ","), ",": _notation(",", ".")}


@dataclass(frozen=True)
class Column:
    values: Floats
    """Numbers, or the codes of levels. NaN is a missing cell."""
    levels: tuple[str, ...] = ()
    """The levels, if it is text."""


@dataclass(frozen=True)
class Cells:
    """Reads the chosen rows of a sheet."""

    sheet: Sheet
    rows: Indices
    missing: tuple[t.Level, ...] | None
    log: Log

    def fault(
        self, code: str, span: Span, row: int, column: str | None, message: str, hint: str | None = None
    ) -> DcglError:
        return error(code, span, message, hint, self.sheet.cell(int(self.rows[row]), column))

    def read(self, name: str, span: Span, expected: Domain, categorical: bool = False) -> Column:
        """A column, typed as `expected`, and by its cells where that is unknown."""
        if name not in self.sheet.columns:
            hint = nearest(name, self.sheet.header) or f"its columns are {listed(self.sheet.header)}"
            cell = Cell(self.sheet.name, column=name)
            raise error("unknown-column", span, f"{self.sheet.name} has no column called {name}", hint, cell)
        seen: dict[str | None, int] = {}
        cells = self.sheet.columns[name]
        index = np.array([seen.setdefault(cells[row], len(seen)) for row in self.rows.tolist()], dtype=np.intp)
        texts = [cell and unicodedata.normalize("NFC", cell.strip()) for cell in seen]

        def fault(code: str, place: int, message: str, hint: str | None = None) -> DcglError:
            return self.fault(code, span, int(np.argmax(index == place)), name, message, hint)

        numbers = [None if text is None else self._number(text, name, span) for text in texts]
        marks = set(MISSING if self.missing is None else self.missing) - set(expected.levels if expected.closed else ())
        present = [i for i, text in enumerate(texts) if text is not None and not {text, numbers[i]} & marks]
        words = {i: str(texts[i]) for i in present if numbers[i] is None}
        truths = _ANSWERS if expected == BINARY else _TRUTH
        if expected.kind != "text" and all(word.casefold() in truths for word in words.values()):
            numbers = [truths[words[i].casefold()] if i in words else number for i, number in enumerate(numbers)]
            words = {}

        counts = np.bincount(index, minlength=len(texts))
        mostly_words = bool(words) and (categorical or 2 * counts[list(words)].sum() > counts[present].sum())
        values = np.full(len(texts), np.nan)
        if expected.kind == "text" or (expected.kind == "unknown" and mostly_words):
            values[present] = [encode(str(texts[i])) for i in present]
            levels = tuple(sorted({str(texts[i]) for i in present}))
            if expected.kind == "unknown" and (doubt := _doubt(name, levels, len(index), categorical)):
                raise fault("not-levels", present[0], *doubt)
            self._warn_of_twins(name, levels, span)
            return Column(values[index], levels)
        for place, word in words.items():
            hint = f'if it marks a missing cell, add: missing ["", "{word}"]'
            if expected.kind == "unknown":
                hint += "; if these are levels, add: ~ Categorical"
            wanted = "0 or 1" if expected == BINARY else "a number"
            raise fault("not-a-number", place, f'{name} must be {wanted}, and this cell is "{word[:40]}"', hint)
        values[present] = [numbers[i] for i in present]
        return Column(values[index])

    def _number(self, text: str, column: str, span: Span) -> float | None:
        if self.decimal_mark == "." and "_" not in text:
            try:
                return number if isfinite(number := float(text)) else None
            except ValueError:
                pass
        text = text.translate(_SPACING)
        mark = self.decimal_mark or "."
        if not _NOTATIONS[mark].fullmatch(text):
            return None
        if self.decimal_mark is None and ("," in text or "." in text):
            row = [(cell or "").strip().translate(_SPACING) for cell in self.sheet.columns[column]].index(text)
            readings = f"{text.replace(',', '.')} or {re.sub('[.,]', '', text)}"
            message = f'"{text}" could be {readings}, and no other cell says which'
            hint = "save the table without separators between thousands, or with another number of decimals"
            raise error("ambiguous-number", span, message, hint, self.sheet.cell(row, column))
        number = float(re.sub(f"[ {'.,'.replace(mark, '')}]", "", text).replace(",", "."))
        return number if isfinite(number) else None

    @cached_property
    def decimal_mark(self) -> str | None:
        """The mark that the sheet's numbers use, or None if cells such as 1,234 leave that open."""
        present = [[cell for cell in column if cell] for column in self.sheet.columns.values()]
        commas = any("," in "".join(column) for column in present)
        if not commas and self.sheet.delimiter != ";":
            return "."
        votes = {".": 0, ",": 0}
        open_to_doubt = False
        for cell in {cell.strip().translate(_SPACING) for column in present for cell in column}:
            marks = [mark for mark, notation in _NOTATIONS.items() if notation.fullmatch(cell)]
            if len(marks) == 1:
                votes[marks[0]] += 1
            open_to_doubt |= len(marks) == 2 and ("," in cell or ("." in cell and self.sheet.delimiter == ";"))
        return None if open_to_doubt and not any(votes.values()) else max(votes, key=votes.__getitem__)

    def _warn_of_twins(self, name: str, levels: Iterable[str], span: Span) -> None:
        first: dict[str, str] = {}
        for level in levels:
            if (twin := first.setdefault(_skeleton(level), level)) != level:
                message = f"{name} has the levels {show_level(twin)} and {show_level(level)}, which are kept apart"
                self.log.warn("similar-levels", span, message, "if they mean the same, spell them alike in the table")


def _skeleton(level: str) -> str:
    """A level without what tells slips of typing apart: case, width, spacing, unseen characters, a final stop."""
    folded = unicodedata.normalize("NFKC", level).casefold()
    return "".join(each for each in folded if each.isprintable() and each != " ").rstrip(".")


def _doubt(name: str, levels: tuple[str, ...], rows: int, categorical: bool) -> tuple[str, str] | None:
    """Why a column of text should not be taken for levels, and what to do."""
    if len(levels) > MAX_LEVELS:
        message = f"{name} has {len(levels):,} different texts; the limit is {MAX_LEVELS:,} levels"
        return message, "group them, or leave it out"
    hint = "store plain numbers in the table, or if these are levels, add: ~ Categorical"
    if not categorical and sum(bool(_WITH_UNIT.fullmatch(level)) for level in levels) > len(levels) / 2:
        return f'{name} holds numbers with a unit, such as "{levels[0]}"', hint
    if not categorical and len(levels) > max(20, rows / 4):
        return f'{name} has {len(levels):,} different texts in {rows:,} rows, such as "{levels[0][:40]}"', hint
    return None
