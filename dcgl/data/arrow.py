"""Long columns, held and converted by Arrow."""

import re
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from dcgl.arrays import Floats, Indices
from dcgl.data.notation import decimal_mark
from dcgl.data.sheet import LAST_ROWS, Sheet, Wanted, check_cells, check_last_row, places_under
from dcgl.data.stored import GLANCE, spelt
from dcgl.diagnostics import Cell, Span

_BLOCK = 1 << 22
_PLAIN = r"^-?[0-9]+(\.[0-9]+)?([eE][-+]?[0-9]+)?$"


@dataclass(frozen=True)
class Bulk:
    array: Any
    """A ChunkedArray."""

    @property
    def is_text(self) -> bool:
        kind = self.array.type.value_type if pa.types.is_dictionary(self.array.type) else self.array.type
        return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))

    @cached_property
    def decimal_mark(self) -> str | None:
        if not self.is_text:
            return None
        if mark := decimal_mark(self.array[:GLANCE].to_pylist()):
            return mark
        coded = pa.types.is_dictionary(self.array.type)
        cells = self.array.unique().dictionary_decode() if coded else self.array
        marked = pc.or_(pc.match_substring(cells, "."), pc.match_substring(cells, ","))
        return decimal_mark(cells.filter(marked).unique().to_pylist())

    def numbers(self, mark: str | None) -> Floats:
        array, kind = self.array, self.array.type
        if pa.types.is_float32(kind) or pa.types.is_decimal(kind):
            array = array.cast(pa.string())  # so that 0.1 is the 0.1 of a text file
        elif self.is_text and not pa.types.is_dictionary(kind) and not self._is_repetitive():
            return np.concatenate([_spelt_numbers(chunk, mark) for chunk in array.chunks])
        elif not (pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)):
            return np.full(len(array), np.nan)
        return _floats(array.cast(pa.float64(), safe=False).combine_chunks())

    def texts(self, rows: Indices) -> tuple[list[str | None], Indices]:
        if not len(rows):
            return [], rows
        chosen = self.array if len(rows) == len(self.array) else self.array.take(_indices(rows))
        chosen = chosen.cast(chosen.type.value_type) if pa.types.is_dictionary(chosen.type) else chosen
        if pa.types.is_nested(chosen.type) or isinstance(chosen.type, pa.BaseExtensionType):
            return list(map(spelt, chosen.to_pylist())), np.arange(len(rows))
        coded = chosen.dictionary_encode("encode").combine_chunks()
        return list(map(spelt, coded.dictionary.to_pylist())), np.from_dlpack(coded.indices).astype(np.intp)

    def _is_repetitive(self) -> bool:
        """Whether it is cheaper to read each distinct cell once."""
        first = self.array.slice(0, GLANCE)
        return len(first.unique()) <= len(first) // 10


def _spelt_numbers(chunk: Any, mark: str | None) -> Floats:
    """The cells in the plainest notation. If the decimal mark is open, those are the whole numbers."""
    if mark == ",":
        chunk = pc.replace_substring(pc.replace_substring(chunk, ".", "?"), ",", ".")
    try:
        values = _floats(chunk.cast(pa.float64()))
    except pa.ArrowInvalid:
        chunk = pc.ascii_trim_whitespace(chunk)
        plain = pc.match_substring_regex(chunk, _PLAIN)
        values = np.full(len(chunk), np.nan)
        values[_floats(plain.cast(pa.float64())) == 1] = _floats(chunk.filter(plain).cast(pa.float64()))
    if mark is None:
        values[_floats(pc.match_substring(chunk, ".").cast(pa.float64())) == 1] = np.nan
    return values


# Arrow's own conversions to and from NumPy import pandas, which takes longer than reading a million rows.
def _floats(array: Any) -> Floats:
    if array.null_count == len(array):
        return np.full(len(array), np.nan)
    values = np.frombuffer(array.buffers()[1], np.float64, len(array), 8 * array.offset).copy()
    if array.null_count:
        values[np.from_dlpack(pc.indices_nonzero(array.is_null())).astype(np.intp)] = np.nan
    return values


def _indices(rows: Indices) -> Any:
    return pa.Array.from_buffers(pa.int64(), len(rows), [None, pa.py_buffer(np.ascontiguousarray(rows, np.int64))])


def read_regular(
    path: Path, encoding: str | None, above: int, header: list[str], delimiter: str, wanted: Wanted, span: Span
) -> Sheet | None:
    """A text file in which each line is one row of the header's width. None for any other, to be read row by row."""
    places = places_under(header, wanted, Cell(str(path), above + 1), span)
    lines = _count_lines(path, encoding, delimiter)
    if lines is None or not places:
        return None
    check_cells((lines - above - 1) * len(places), str(path), span)
    names = [str(index) for index in range(len(header))]
    gathered = _Gathered({name: [] for name in places}, line=above + 2)
    try:
        with csv.open_csv(
            path,
            csv.ReadOptions(column_names=names, skip_rows=above + 1, encoding=encoding or "utf8", block_size=_BLOCK),
            csv.ParseOptions(delimiter=delimiter, ignore_empty_lines=False),
            csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        ) as batches:
            for batch in batches:
                gathered.add(batch, places)
    except pa.ArrowInvalid:
        return None
    if gathered.line != lines + 1 or not gathered.last:
        return None
    columns = {name: Bulk(pa.chunked_array(chunks)) for name, chunks in gathered.chunks.items()}
    sheet = Sheet(str(path), [title.strip() for title in header], columns, np.concatenate(gathered.rows), delimiter)
    check_last_row(sheet, gathered.last, span)
    return sheet


def _count_lines(path: Path, encoding: str | None, delimiter: str) -> int | None:
    """None if a quote follows a space, which Arrow would not take for the start of a quoted cell."""
    padded_quote = re.compile(f'[{re.escape(delimiter)}\n] +"')
    count, tail = 0, "\n"
    with path.open(encoding=encoding or "utf-8-sig") as file:
        for block in iter(partial(file.read, _BLOCK), ""):
            if '"' in block and ' "' in tail + block and padded_quote.search(tail + block):
                return None
            count, tail = count + block.count("\n"), block[-100:]
    return count + (not tail.endswith("\n"))


@dataclass
class _Gathered:
    chunks: dict[str, list[Any]]
    line: int
    """That of the next row."""
    rows: list[Indices] = field(default_factory=list)
    last: list[list[str]] = field(default_factory=list)

    def add(self, batch: Any, places: dict[str, int]) -> None:
        kept = np.setdiff1d(np.arange(len(batch)), _empty_rows(batch), assume_unique=True)
        self.rows.append(self.line + kept)
        self.line += len(batch)
        batch = batch if len(kept) == len(batch) else batch.take(_indices(kept))
        for name, index in places.items():
            self.chunks[name].append(batch.column(index))
        tail = (column[-LAST_ROWS:].to_pylist() for column in batch.columns)
        self.last = [*self.last, *map(list, zip(*tail, strict=True))][-LAST_ROWS:]


def _empty_rows(batch: Any) -> Indices:
    rows = np.arange(len(batch))
    for column in batch.columns:
        if len(rows):
            lengths = pc.binary_length(pc.utf8_trim_whitespace(column.take(_indices(rows))))
            rows = rows[np.from_dlpack(lengths) == 0]
    return rows
