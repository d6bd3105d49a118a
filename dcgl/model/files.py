"""A model's statements, from its own file, the files that it imports and the standard library."""

import re
from collections.abc import Iterable
from functools import cache
from importlib import import_module
from io import BytesIO, TextIOWrapper
from os.path import exists, isfile, realpath
from pathlib import Path
from typing import BinaryIO

from dcgl.diagnostics import DcglError, Diagnostic, Halt, Log, Source, Span, error
from dcgl.model.expressions import BUILT_IN
from dcgl.model.limits import check_size
from dcgl.model.scope import Definition, parameters_of, path_beside
from dcgl.syntax.parser import parse_file
from dcgl.syntax.statements import blank_comments, statement_end
from dcgl.syntax.tree import Syntax

MAX_MODEL_BYTES = 20_000_000
"""The limit on a file, and on a model with all that it imports."""
MAX_IMPORT_DEPTH = 50


def read_source(path: Path, blame: Span | None = None, stream: BinaryIO | None = None) -> Source:
    """The text of a file, or of a stream in its place. No more is read than the limit, as a pipe may have no end."""
    span = blame or Span(Source(str(path), ""))
    try:
        with stream or path.open("rb") as file:
            content = file.read(MAX_MODEL_BYTES + 1)
        if len(content) > MAX_MODEL_BYTES:
            raise error("limit", span, f"{path} is larger than {MAX_MODEL_BYTES // 10**6} MB", "is it a model?")
        return Source(str(path), TextIOWrapper(BytesIO(content), "utf-8-sig").read())
    except UnicodeDecodeError:
        raise error("file", span, f"{path} is not UTF-8 text", "save it as UTF-8") from None
    except (OSError, ValueError) as failure:
        raise error("file", span, f"cannot read {path}: {getattr(failure, 'strerror', failure)}") from None


def read_import(path: Path, blame: Span | None = None) -> Source:
    """The text of an import. It must be a plain file, since a pipe or a device could keep the reader waiting."""
    if exists(path) and not isfile(path):
        raise error("file", blame or Span(Source(str(path), "")), f"cannot import {path}: it is not a file")
    return read_source(path, blame)


def statements_of(source: Source, log: Log) -> list[Syntax]:
    """The file's statements, each import replaced by those of its file. A file is read once.

    An import that fails ends the reading, since every name from it would be a further error.
    """
    lengths = {realpath(source.name): len(source.text)}
    failures = Log()

    def read(source: Source, importers: tuple[str, ...]) -> list[Syntax]:
        if sum(lengths.values()) > MAX_MODEL_BYTES:
            raise Halt(Diagnostic("limit", Span(source), f"the model is larger than {MAX_MODEL_BYTES // 10**6} MB"))
        statements = []
        for statement in parse_file(source, log):
            if statement.kind != "import":
                statements.append(statement)
                continue
            with failures.catching():
                path = path_beside(statement.children[0])
                real = realpath(path) if isfile(path) else ""
                if real in importers:
                    cycle = " -> ".join(Path(file).name for file in (*importers[importers.index(real) :], real))
                    raise error("cycle", statement.span, f"{path.name} imports itself, through this line: {cycle}")
                if len(importers) > MAX_IMPORT_DEPTH:
                    raise error("limit", statement.span, f"imports are nested more than {MAX_IMPORT_DEPTH} deep")
                if real not in lengths:
                    imported = read_import(path, statement.span)
                    lengths[real] = len(imported.text)
                    statements += read(imported, (*importers, real))
        return statements

    statements = read(source, tuple(lengths))
    log.add(*failures)
    if failures.failed:
        raise DcglError(*log)
    check_size(statements)
    return statements


@cache
def standard_library() -> dict[str, Definition]:
    definitions: dict[str, Definition] = {}
    for path in sorted(Path(import_module("dcgl.stdlib").__path__[0]).glob("*.dcg")):
        source = Source(str(path), path.read_text(encoding="utf-8"))
        text = blank_comments(source.text)
        for head in re.finditer(r"^def (\w+)", text, re.MULTILINE):
            span = Span(source, head.start(), statement_end(text, head.start(), 0))
            definitions[head[1]] = Definition(head[1], span, definitions)
    return definitions


def define(statements: Iterable[Syntax], inherited: dict[str, Definition], log: Log) -> dict[str, Definition]:
    """The definitions in scope. A model's own take the place of the library's, though not inside the library."""
    definitions = dict(inherited)
    for statement in statements:
        if statement.kind != "def":
            continue
        name = statement.children[0]
        with log.catching():
            if name.text in BUILT_IN:
                raise error("duplicate", name.span, f"{name.text} is built in, and cannot be defined again")
            if definitions.get(name.text) is not inherited.get(name.text):
                raise error("duplicate", name.span, f"{name.text} is defined twice")
            labels: set[str] = set()
            for label, *_ in parameters_of(statement):
                if label.text in labels:
                    raise error("duplicate", label.span, f"there are two parameters called {label.text}")
                labels.add(label.text)
            definitions[name.text] = Definition(name.text, statement.span, definitions)
    return definitions
