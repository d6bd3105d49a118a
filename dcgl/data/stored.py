"""A column as its file holds it, in Arrow: text, or values that the format has typed.

Arrays pass to and from NumPy and lists as buffers. Arrow's own conversions import pandas, which takes longer than
reading a million rows.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, time
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dcgl.arrays import Floats, Indices
from dcgl.data.notation import decimal_mark
from dcgl.data.table import GLANCE
from dcgl.model.dates import MICROSECONDS_A_DAY

_PLAIN = r"^-?[0-9]+(\.[0-9]+)?([eE][-+]?[0-9]+)?$"


@dataclass(frozen=True)
class Stored:
    array: Any
    """A ChunkedArray."""
    typed: Floats | None = None
    """Where numbers stand among text, as in a workbook: their values, and NaN for the other cells."""
    labels: Mapping[str, str] = field(default_factory=dict)
    """The label of each code that has one."""
    order: tuple[str, ...] = ()
    """The levels from first to last, if the file orders them."""

    @classmethod
    def of(cls, cells: Sequence[object]) -> "Stored":
        """A column of Python values of any types. None is a null."""
        texts = list(map(spelt, cells))
        encoded = [(text or "").encode(errors="backslashreplace") for text in texts]
        valid = np.packbits(np.array([text is not None for text in texts], dtype=bool), bitorder="little")
        buffers = valid, np.cumsum([0, *map(len, encoded)], dtype=np.int64), b"".join(encoded)
        array = pa.Array.from_buffers(pa.large_string(), len(cells), list(map(pa.py_buffer, buffers)))
        typed = np.array([cell if isinstance(cell, int | float) else np.nan for cell in cells], dtype=float)
        return cls(pa.chunked_array([array]), typed)

    def take(self, rows: Indices) -> "Stored":
        """These rows, which ascend."""
        is_range = len(rows) and rows[-1] - rows[0] == len(rows) - 1
        array = self.array.slice(rows[0], len(rows)) if is_range else self.array.take(as_arrow(rows))
        return Stored(array, None if self.typed is None else self.typed[rows], self.labels, self.order)

    @cached_property
    def decimal_mark(self) -> str | None:
        """The decimal mark that most of its text cells need in order to be numbers. None if no cell needs one."""
        if not is_text(self.array.type):
            return None
        if self.typed is not None:
            return decimal_mark(self.texts(np.flatnonzero(np.isnan(self.typed)))[0])
        if mark := decimal_mark(self.array[:GLANCE].to_pylist()):
            return mark
        cells = self.array.unique().dictionary_decode() if pa.types.is_dictionary(self.array.type) else self.array
        marked = pc.or_(pc.match_substring(cells, "."), pc.match_substring(cells, ","))
        return decimal_mark(cells.filter(marked).unique().to_pylist())

    def numbers(self, mark: str | None) -> Floats:
        """The cells that can be read as numbers in bulk, given the decimal mark if it is known. NaN for the others."""
        array, kind = self.array, self.array.type
        if self.typed is not None:
            return self.typed.copy()
        if pa.types.is_float32(kind) or pa.types.is_decimal(kind):
            array = array.cast(pa.string())  # so that 0.1 is the 0.1 of a text file
        elif is_text(kind) and not pa.types.is_dictionary(kind) and not self._is_repetitive():
            return np.concatenate([_spelt_numbers(chunk, mark) for chunk in array.chunks])
        elif not (pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)):
            return np.full(len(array), np.nan)
        return as_floats(array)

    def days(self) -> Floats | None:
        """A column that is typed as dates, in days since 1970 by the clocks of its own zone. None for any other."""
        if not (pa.types.is_timestamp(self.array.type) or pa.types.is_date(self.array.type)):
            return None
        return _as_days(pc.local_timestamp(self.array) if getattr(self.array.type, "tz", None) else self.array)

    @property
    def is_duration(self) -> bool:
        return bool(pa.types.is_duration(self.array.type))

    def zones(self) -> set[float]:
        """The distinct offsets from UTC of its times, in hours. Empty if the column has no time zone."""
        if not getattr(self.array.type, "tz", None):
            return set()
        hours = np.unique(np.round(24 * (_as_days(pc.local_timestamp(self.array)) - _as_days(self.array)), 2))
        return set(hours[~np.isnan(hours)].tolist())

    def texts(self, rows: Indices) -> tuple[list[str | None], Indices]:
        """The distinct cells of these ascending rows as text, and each row's place among them. None is a null."""
        if not len(rows):
            return [], rows
        chosen = self.take(rows).array
        chosen = chosen.cast(chosen.type.value_type) if pa.types.is_dictionary(chosen.type) else chosen
        if pa.types.is_nested(chosen.type) or isinstance(chosen.type, pa.BaseExtensionType):
            return list(map(spelt, chosen.to_pylist())), np.arange(len(rows))
        coded = chosen.dictionary_encode("encode").combine_chunks()
        return list(map(spelt, coded.dictionary.to_pylist())), np.from_dlpack(coded.indices).astype(np.intp)

    def _is_repetitive(self) -> bool:
        """Whether it is cheaper to read each distinct cell once."""
        first = self.array.slice(0, GLANCE)
        return len(first.unique()) <= len(first) // 10


def is_text(kind: Any) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))


def spelt(value: object) -> str | None:
    """A value as a clean CSV file would have it."""
    match value:
        case str() | None:
            return value
        case bytes():
            return value.decode(errors="backslashreplace")
        case _ if value != value:
            return None
        case float() if value.is_integer() and abs(value) < 1e16:
            return str(int(value))
        case datetime() if value.time() == time() and value.tzinfo is None:
            return str(value.date())
    return str(value)


def as_floats(array: Any) -> Floats:
    """An Arrow column of numbers or truths, with NaN for a null."""
    if array.null_count == len(array):
        return np.full(len(array), np.nan)
    array = array.cast(pa.float64(), safe=False)
    chunks = filter(len, array.chunks if isinstance(array, pa.ChunkedArray) else [array])
    values = np.concatenate([np.frombuffer(it.buffers()[1], np.float64, len(it), 8 * it.offset) for it in chunks])
    if array.null_count:
        values[np.from_dlpack(pc.indices_nonzero(array.is_null())).astype(np.intp)] = np.nan
    return values


def _as_days(array: Any) -> Floats:
    return as_floats(array.cast(pa.timestamp("us"), safe=False).cast(pa.int64())) / MICROSECONDS_A_DAY


def as_arrow(values: Any) -> Any:
    """A NumPy vector of numbers or times, in which NaN and NaT become nulls."""
    valid = np.packbits(values == values, bitorder="little")
    buffers = [pa.py_buffer(valid), pa.py_buffer(np.ascontiguousarray(values).view(np.uint8))]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)


def _spelt_numbers(chunk: Any, mark: str | None) -> Floats:
    """The cells in plain notation as numbers, and NaN for the rest. With no `mark`, any with a point is NaN too."""
    if mark == ",":
        chunk = pc.replace_substring(pc.replace_substring(chunk, ".", "?"), ",", ".")
    try:
        values = as_floats(chunk)
    except pa.ArrowInvalid:
        chunk = pc.ascii_trim_whitespace(chunk)
        plain = pc.match_substring_regex(chunk, _PLAIN)
        values = np.full(len(chunk), np.nan)
        values[as_floats(plain) == 1] = as_floats(chunk.filter(plain))
    if mark is None:
        values[as_floats(pc.match_substring(chunk, ".")) == 1] = np.nan
    return values
