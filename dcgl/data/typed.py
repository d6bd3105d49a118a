"""Tables whose columns have names and types of their own: Parquet, Stata and frames."""

import warnings
from dataclasses import replace
from pathlib import Path
from struct import error as StructError
from typing import Any

import numpy as np
import pyarrow as pa

from dcgl.data.arrow import Bulk
from dcgl.data.sheet import MAX_BYTES, Sheet, Wanted, check_bytes, check_cells, match
from dcgl.data.stored import Listed, Stored
from dcgl.diagnostics import Cell, Span, error

_STATA_ROWS = 100_000


def read_parquet(path: Path, wanted: Wanted, span: Span) -> Sheet:
    """Only the wanted columns are read. Text stays in its dictionary, so a long text that repeats is held once."""
    from pyarrow.parquet import ParquetFile

    name = str(path)
    try:
        with ParquetFile(path) as file:
            header, about = file.schema_arrow.names, file.metadata
        places = match(header, wanted, Cell(name), span)
        chosen = [header[index] for index in places.values()]
        check_cells(about.num_rows * max(1, len(places)), name, span)
        groups = map(about.row_group, range(about.num_row_groups))
        parts = [group.column(index) for group in groups for index in range(about.num_columns)]
        parts = [part for part in parts if part.path_in_schema in chosen]
        check_bytes(sum(part.total_uncompressed_size for part in parts), MAX_BYTES, name, span, "unpacks to")
        with ParquetFile(path, read_dictionary=sorted({part.path_in_schema for part in parts})) as file:
            table = file.read(chosen)
        pa.default_memory_pool().release_unused()
    except (pa.ArrowException, OSError) as failure:
        raise error("file", span, f"{path} cannot be read as Parquet: {failure}", cell=Cell(name)) from None
    columns = {column: _stored(table[header[index]]) for column, index in places.items()}
    return Sheet(name, header, columns, np.arange(about.num_rows) + 1)


def read_stata(path: Path, wanted: Wanted, span: Span) -> Sheet:
    """Each of Stata's missing codes, `.` and `.a` to `.z`, is a null. Dates become text."""
    import pandas
    from pandas.io.stata import StataReader

    name = str(path)
    try:
        with warnings.catch_warnings(action="ignore"), StataReader(path, convert_categoricals=False) as reader:
            header = list(reader.variable_labels())
            places = match(header, wanted, Cell(name), span)
            # pandas has no public way to the number of rows, or to the set of labels that a column uses.
            size, label_sets = vars(reader)["_nobs"], vars(reader)["_lbllist"]
            check_cells(size * max(1, len(places)), name, span)
            chosen = [header[index] for index in places.values()]
            starts = range(0, size if chosen else 0, _STATA_ROWS)
            parts = [reader.read(_STATA_ROWS, columns=chosen) for _ in starts]  # type: ignore[attr-defined]
            sets = reader.value_labels()
    except (ValueError, StructError, LookupError, StopIteration, OverflowError, TypeError) as failure:
        raise error("file", span, f"{path} cannot be read as a Stata file: {failure}", cell=Cell(name)) from None
    frame = pandas.concat(parts) if parts else pandas.DataFrame(columns=chosen)
    labels: dict[str, dict[str | None, str]] = {
        column: {str(code): label for code, label in dict(sets[label_sets[index]]).items()}
        for column, index in places.items()
        if label_sets[index] in sets
    }
    sheet = read_frame(frame.set_axis(list(places), axis=1), places, span)
    return replace(sheet, name=name, header=header, rows=np.arange(size) + 1, labels=labels)


def read_frame(frame: Any, wanted: Wanted, span: Span) -> Sheet:
    """A pandas, Polars or Arrow table. A pandas index that has a name counts as a column."""
    import narwhals

    if narwhals.dependencies.is_pandas_dataframe(frame):
        named = [level for level in frame.index.names if level is not None and level not in frame.columns]
        frame = frame.reset_index(named) if named else frame
    try:
        table = narwhals.from_native(frame, eager_only=True)
    except TypeError:
        kind = type(frame).__name__
        raise TypeError(f"data must be a path, or a pandas, Polars or Arrow table, and this is a {kind}") from None
    except narwhals.exceptions.DuplicateError as failure:
        raise error("header", span, f"the frame has two columns of one name: {failure}") from None
    header = [str(name) for name in table.columns]
    columns = {
        name: _of_series(table[:, index]) for name, index in match(header, wanted, Cell("<frame>"), span).items()
    }
    return Sheet("<frame>", header, columns, np.arange(len(table)))


def _of_series(series: Any) -> Stored:
    try:
        array = series.to_arrow()
    except (pa.ArrowException, OverflowError, TypeError):
        array = None
    if array is None or isinstance(getattr(array.type, "value_type", array.type), pa.BaseExtensionType):
        # Such as numbers among text, periods, or the intervals of `pandas.cut`.
        cells = zip(series.to_list(), series.is_null().to_list(), strict=True)
        return Listed([None if null else value for value, null in cells])
    return _stored(array if isinstance(array, pa.ChunkedArray) else pa.chunked_array([array]))


def _stored(array: Any) -> Stored:
    coded = pa.types.is_dictionary(array.type)
    kind = array.type.value_type if coded else array.type
    if pa.types.is_string_view(kind):
        return Bulk(array.cast(pa.dictionary(pa.int32(), pa.large_string()) if coded else pa.large_string()))
    is_text = pa.types.is_string(kind) or pa.types.is_large_string(kind)
    return Bulk(array.cast(kind) if coded and not is_text else array)
