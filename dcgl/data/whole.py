"""A table with no model: every column that could be a node, typed by its cells."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from dcgl.data.cells import Cells
from dcgl.data.nodes import read_table
from dcgl.data.notation import MISSING, OTHER_MARKS, is_value
from dcgl.data.reading import read_sheet
from dcgl.data.sheet import Sheet, match, plain
from dcgl.data.table import FEW_WHOLE_LEVELS, Table
from dcgl.diagnostics import Cell, DcglError, Log, Source, Span, error, listed, nearest
from dcgl.formats.model_text import written
from dcgl.model import terms as t
from dcgl.model.domains import UNKNOWN
from dcgl.model.graph import Data, Graph, Node
from dcgl.model.options import Options
from dcgl.model.printer import show_level

_FIRST_ROWS = 6
_IDENTIFIER = re.compile(r"(?i:(.*[\W_])?id|id[\W_].*|seqn|unnamed: \d+|__index_level_\d+__)|.*[a-z](Id|ID)")
_COUNTER = re.compile(r"(?i)index|idx|rows?|row.?(names?|number|no)|obs|nr|no\.?|#|instant|\.\.\.1|level_0")


@dataclass(frozen=True)
class WholeTable:
    table: Table
    data: Data
    """The clauses under which a model reads the same table."""
    skipped: dict[str, str]
    """Why each column that is no node is left out."""
    sheet: Sheet


def data_statement(data: Data, model: Path | None) -> str:
    """The `data` statement of a model that is saved at this path, or in the working directory."""
    path = data.path or Path("data.csv")
    with suppress(ValueError):  # on another drive
        folder = model.resolve().parent if model else Path.cwd()
        relative = Path(os.path.relpath(path.parent.resolve() / path.name, folder))
        path = path if path.is_absolute() and ".." in relative.parts else relative
    texts = {"sheet": data.sheet, "encoding": data.encoding}
    columns = {"weight": data.weight, "regime": data.regime}
    clauses = [f"{clause} {show_level(text)}" for clause, text in texts.items() if text]
    clauses += [f"{clause} {written(column.name)}" for clause, column in columns.items() if column]
    clauses += [f"missing [{', '.join(map(show_level, data.missing))}]"] if data.missing else []
    return " ".join(["data", show_level(path.as_posix()), *clauses])


def read_whole(
    source: Any,
    log: Log,
    regime: str | None = None,
    weight: str | None = None,
    sheet: str | None = None,
    encoding: str | None = None,
) -> WholeTable:
    """A path or a frame. Each column that is left out gets a warning."""
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    span = Span(Source(str(path or "<frame>"), ""))
    data = Data(span, path, sheet=sheet, encoding=encoding)
    raw = read_sheet(source, None, data, log)
    _check_first_row(raw, span)
    data = replace(
        data,
        sheet=raw.tab,
        regime=_column(raw, regime, span),
        weight=_column(raw, weight, span),
        missing=_missing_marks(raw, span, log),
    )
    cells = Cells(raw, np.arange(len(raw.rows)), data.missing, Log())
    in_clauses = [column.name for column in (data.regime, data.weight) if column]
    names = [name for name in raw.columns if name not in in_clauses]
    titles = set(map(plain, raw.header))
    unnamed = {name for name in names if plain(name) not in titles}
    names = [name for name in names if name not in unnamed or any(map(plain, raw.columns[name].texts(cells.rows)[0]))]
    skipped = {name: reason for name in names if len(raw.rows) and (reason := _reason_to_skip(cells, name, span))}
    skipped |= {name: "it has no name" for name in names if name in unnamed}
    for name, reason in skipped.items():
        log.warn("column-left-out", span, f"{name} is left out: {reason}", cell=Cell(raw.name, column=name))
    nodes = {name: Node(name, span) for name in names if name not in skipped}
    if not nodes:
        reasons = listed((f"{name}: {reason}" for name, reason in skipped.items()), 3)
        raise error("no-nodes", span, f"no column of {raw.name} can be a node", reasons or None, Cell(raw.name))
    table = read_table(raw, Graph(span.source, nodes, (), {}, data, Options()), data, set(nodes), log, {})
    log.stop_if_failed()
    return WholeTable(table, data, skipped, raw)


def _column(sheet: Sheet, name: str | None, span: Span) -> t.Var | None:
    if name is None:
        return None
    columns = list(sheet.columns)
    if not (places := match(columns, [name], Cell(sheet.name), span)):
        hint = nearest(name, columns) or f"its columns are {listed(columns)}"
        raise error("unknown-column", span, f"{sheet.name} has no column called {name}", hint, Cell(sheet.name))
    return t.Var(columns[places[name]], span=span)


def _check_first_row(sheet: Sheet, span: Span) -> None:
    """Under a row or two of units or questions, every column of numbers would be left out for its words."""
    kinds = []
    for stored in sheet.columns.values():
        texts, index = stored.texts(np.arange(min(len(sheet.rows), _FIRST_ROWS)))
        cells = [(texts[place] or "").strip() for place in index]
        numeric = list(map(is_value, cells))
        if len(cells) > 2 and all(numeric[2:]):
            kinds.append("number" if numeric[0] else "gap" if cells[0] in MISSING else "word")
    if kinds.count("word") > 1 and "number" not in kinds:
        message = "the row under the header holds words where the others hold numbers"
        raise error("table", span, message, "if they are units or more names, remove the row", sheet.cell(0, None))


def _missing_marks(sheet: Sheet, span: Span, log: Log) -> tuple[str, ...] | None:
    """A `missing` list, if columns of numbers use other marks than the usual, and no column has those as levels."""
    among_numbers: set[str] = set()
    as_levels: set[str] = set()
    usual: set[str] = {""}
    for name, stored in sheet.columns.items():
        if stored.days() is not None:
            continue
        unread = np.flatnonzero(np.isnan(stored.numbers(sheet.decimal_mark(name))))
        texts = {text.strip() for text in stored.texts(unread)[0] if text is not None}
        words = {text for text in texts.difference(MISSING) if not is_value(text)}
        has_numbers = len(unread) < len(sheet.rows) or texts.difference(MISSING, words)
        numeric = has_numbers and all(word.casefold() in OTHER_MARKS for word in words)
        (among_numbers if numeric else as_levels).update(words)
        usual |= texts.intersection(MISSING if numeric or not sheet.has_nulls else ())
    if not (marks := sorted(among_numbers - as_levels)):
        return None
    message = f"among numbers, {listed(map(show_level, marks))} is taken for a missing cell"
    log.warn("missing-marks", span, message, cell=Cell(sheet.name))
    return (*sorted(usual), *marks)


def _reason_to_skip(cells: Cells, name: str, span: Span) -> str | None:
    """Why the column makes no node."""
    if "`" in name:
        return "its name holds a backtick"
    try:
        column = cells.read(name, span, UNKNOWN)
    except DcglError as failure:
        (fault,) = failure.diagnostics
        if fault.code.startswith("ambiguous"):
            raise
        row = f" (row {fault.cell.row})" if fault.cell and fault.code.startswith("not-a-") else ""
        return f"it{fault.message.removeprefix(name)}{row}"
    present = column.values[~np.isnan(column.values)]
    if not len(present) or (present == present[0]).all():
        return "it has one value only" if len(present) else "it is empty"
    if column.domain.levels:
        return None
    whole = bool((present == np.round(present)).all())
    if whole and _IDENTIFIER.fullmatch(name) and len(np.unique(present)) > min(FEW_WHOLE_LEVELS, len(present) - 1):
        return "it is an identifier"
    if whole and _COUNTER.fullmatch(name) and (np.diff(present) > 0).all():
        return "it numbers the rows"
    return None
