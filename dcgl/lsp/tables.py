"""A model's table, read again only when its file or the columns wanted from it change."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dcgl.data.reading import read_sheet
from dcgl.data.sheet import Sheet, plain
from dcgl.data.table import wanted_columns
from dcgl.diagnostics import DcglError, Diagnostic, Log
from dcgl.model.graph import Data, Graph

MOST_TEXTS = 200
"""How many of a column's levels are offered as completions."""

_LETTER = re.compile(r"[^\W\d]")


class Stamp(NamedTuple):
    """What shows that a file has changed."""

    path: Path
    size: int = 0
    changed: int = 0
    is_stream: bool = False


def stamp(path: Path) -> Stamp:
    with suppress(OSError, ValueError):
        status = path.stat()
        return Stamp(path, status.st_size, status.st_mtime_ns, not (path.is_file() or path.is_dir()))
    return Stamp(path)


@dataclass(frozen=True)
class TableFile:
    data: Data
    key: tuple[object, ...]
    sheet: Sheet
    warnings: list[Diagnostic]

    @classmethod
    def of(cls, graph: Graph, last: "TableFile | None") -> "TableFile | None":
        """None if there is no table to be read. To join it with the graph then says why."""
        if not (graph.data and graph.data.path):
            return None
        data, wanted, log = graph.data, wanted_columns(graph, graph.data), Log()
        key = stamp(graph.data.path), data.sheet, data.encoding
        if last and last.key == key and last.sheet.columns:
            unread = set(map(plain, wanted - last.sheet.columns.keys()))
            if unread.isdisjoint(map(plain, last.columns)):
                return cls(data, key, last.sheet, [replace(warning, span=data.span) for warning in last.warnings])
        with suppress(DcglError):
            return cls(data, key, read_sheet(data.path, wanted, data, log), list(log))
        return None

    @property
    def columns(self) -> list[str]:
        return [name for name in self.sheet.header if name]

    def texts(self, column: str) -> list[str]:
        """The different words in a column, which need not be any node's."""
        with suppress(DcglError):
            sheet = (
                self.sheet if column in self.sheet.columns else read_sheet(self.data.path, [column], self.data, Log())
            )
            texts = sheet.columns[column].texts(np.arange(len(sheet.rows)))[0] if column in sheet.columns else []
            return sorted({text.strip() for text in texts if text and _LETTER.search(text)})[:MOST_TEXTS]
        return []
