"""A run's report, kept with a digest of each file that it read. Finding one needs neither the parser nor NumPy."""

import json
import os
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dcgl.diagnostics import DcglError, Log, Source, Span
from dcgl.model.terms import Distribution
from dcgl.report.summary import Report
from dcgl.store import digests
from dcgl.store.cache import Cache
from dcgl.store.codec import Codec, UnknownLayoutError

if TYPE_CHECKING:
    from dcgl.model.build import Program


class Rerun:
    """Each file is noted before the run reads it, and a report is kept only if none has changed by the end."""

    def __init__(self, cache: Cache | None, model: Path, call: object) -> None:
        """`call` is all else on the command line that bears on the answers."""
        self._cache = cache
        self._files: dict[str, str | None] = {}
        if cache:
            self.note([model])
            place = os.getcwd(), os.path.expanduser("~")
            self._name = digests.of_value([digests.of_code(), place, self._files, call]) + ".answers"

    def found(self) -> Report | None:
        if self._cache and (content := self._cache.read(self._name)):
            with suppress(zlib.error, ValueError, UnknownLayoutError):
                entry = json.loads(zlib.decompress(content))
                if _unchanged(entry["files"]):
                    return Codec(entry["objects"]).decode(entry["report"])
        return None

    def note(self, paths: Iterable[Path]) -> None:
        if self._cache:
            self._files |= {str(path): digests.of_file(path) for path in paths if str(path) not in self._files}

    def keep(self, report: Report, program: "Program") -> None:
        if self._cache and report.status != 1 and not names_own_code(program) and _unchanged(self._files):
            codec = Codec()
            with suppress(UnknownLayoutError):
                entry = {"files": self._files, "report": codec.encode(report), "objects": codec.objects}
                self._cache.write(self._name, zlib.compress(json.dumps(entry).encode(), 1))


def imports_of(model: Path) -> Iterator[Path]:
    """The model and all that it imports, each given before it is read."""
    from dcgl.model.files import read_source
    from dcgl.model.scope import path_beside
    from dcgl.syntax.parser import parse_file

    pending, seen = [model], set()
    for path in pending:
        yield path
        with suppress(DcglError):
            if digests.can_be_reread(path) and path.resolve() not in seen:
                seen.add(path.resolve())
                statements = parse_file(source, Log()) if "import" in (source := read_source(path)).text else []
                pending += [
                    path_beside(statement.children[0]) for statement in statements if statement.kind == "import"
                ]


def paths_in(value: Any) -> Iterator[Path]:
    """Every file that some part of a program names."""
    return (part for part in _parts(value) if isinstance(part, Path))


def names_own_code(program: "Program") -> bool:
    """Whether it names a user's unit or learner: code that may change unseen, and that other processes lack."""
    from dcgl.model.options import LEARNER_CLASSES

    nodes, queries = program.graph.nodes.values(), program.every_query
    settings = [node.settings for node in nodes] + [query.settings for query in queries]
    conditioners = {program.graph.options.conditioner, *(written.get("conditioner") for written in settings)}
    if conditioners - {None, "auto", *LEARNER_CLASSES}:
        return True
    units = getattr(sys.modules.get("dcgl.units"), "UNITS", {})
    registered = {name for name, unit in units.items() if not unit.__module__.startswith("dcgl.")}
    parts = _parts([*nodes, queries]) if registered else ()
    return any(isinstance(part, Distribution) and part.family in registered for part in parts)


def _parts(value: Any) -> Iterator[Any]:
    pending = [value]
    for part in pending:
        yield part
        if isinstance(part, tuple | list):
            pending += part
        elif is_dataclass(part) and not isinstance(part, Span | Source):
            pending += [getattr(part, field.name) for field in fields(part)]


def _unchanged(files: dict[str, str | None]) -> bool:
    return all(digest is not None and digests.of_file(Path(path)) == digest for path, digest in files.items())
