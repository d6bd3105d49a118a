"""Tables that Arrow holds as they are, with names and types of their own: Parquet files and frames."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from dcgl.data.sheet import MAX_BYTES, Sheet, Wanted, check_bytes, check_cells, match
from dcgl.data.stored import Stored, is_text, spelt
from dcgl.diagnostics import Cell, Span, error
from dcgl.model.graph import Data


def read_parquet(path: Path, wanted: Wanted, data: Data) -> Sheet:
    """Only the wanted columns are read. Text stays in its dictionary, so a long text that repeats is held once."""
    from pyarrow.parquet import ParquetFile

    name, span = str(path), data.span
    try:
        with ParquetFile(path) as file:
            schema, metadata = file.schema_arrow, file.metadata
        header = schema.names
        places = match(header, wanted, Cell(name), span)
        chosen = [header[index] for index in places.values()]
        check_cells(metadata.num_rows * max(1, len(places)), name, span)
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        parts = [group.column(index) for group in groups for index in range(metadata.num_columns)]
        parts = [part for part in parts if part.path_in_schema in chosen]
        check_bytes(sum(part.total_uncompressed_size for part in parts), MAX_BYTES, name, span, "unpacks to")
        coded = sorted({part.path_in_schema for part in parts})
        with ParquetFile(path, read_dictionary=coded, pre_buffer=False) as file:  # or the whole file is held too
            table = file.read(chosen)
        pa.default_memory_pool().release_unused()
    except (pa.ArrowException, OSError) as failure:
        raise error("file", span, f"{path} cannot be read as Parquet: {failure}", cell=Cell(name)) from None
    columns = {column: _stored(table[header[index]]) for column, index in places.items()}
    kinds = {entry["field_name"]: entry["numpy_type"] for entry in (schema.pandas_metadata or {}).get("columns", [])}
    for column, index in places.items():
        if str(kinds.get(header[index])).startswith("period") and not data.as_in_0_1:  # counts that only pandas knows
            import pandas

            periods = pandas.read_parquet(path, columns=[header[index]]).reset_index()
            columns[column] = read_frame(periods, [column], span).columns[column]
        elif _is_ordered(schema.field(index)) and is_text(columns[column].array.type):
            levels = (level for chunk in columns[column].array.chunks for level in chunk.dictionary.to_pylist())
            columns[column] = replace(columns[column], order=tuple(dict.fromkeys(levels)))
    return Sheet(name, header, columns, np.arange(metadata.num_rows) + 1)


def _is_ordered(field: Any) -> bool:
    """Whether a column's categories have an order. Polars 1 says so of an Enum only in the field's metadata."""
    is_enum = any(b"ENUM" in key + value for key, value in (field.metadata or {}).items())
    return is_enum or getattr(field.type, "ordered", False)


def read_frame(frame: Any, wanted: Wanted, span: Span) -> Sheet:
    """A pandas, Polars or Arrow table. A pandas index that has a name counts as a column."""
    import narwhals.stable.v2 as narwhals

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
    columns = {}
    for name, index in match(header, wanted, Cell("<frame>"), span).items():
        series = table[:, index]
        levels = series.cat.get_categories().to_list() if narwhals.is_ordered_categorical(series) else []
        columns[name] = replace(_of_series(series), order=tuple(str(spelt(level)) for level in levels))
    return Sheet("<frame>", header, columns, np.arange(len(table)))


def _of_series(series: Any) -> Stored:
    try:
        array = series.to_arrow()
    except (pa.ArrowException, OverflowError, TypeError):
        array = None
    if array is None or isinstance(getattr(array.type, "value_type", array.type), pa.BaseExtensionType):
        # Such as numbers among text, periods, or the intervals of `pandas.cut`.
        cells = zip(series.to_list(), series.is_null().to_list(), strict=True)
        return Stored.of([None if null else value for value, null in cells])
    return _stored(array if isinstance(array, pa.ChunkedArray) else pa.chunked_array([array]))


def _stored(array: Any) -> Stored:
    coded = pa.types.is_dictionary(array.type)
    kind = array.type.value_type if coded else array.type
    if pa.types.is_string_view(kind):
        return Stored(array.cast(pa.dictionary(pa.int32(), pa.large_string()) if coded else pa.large_string()))
    return Stored(array.cast(kind) if coded and not is_text(kind) else array)
