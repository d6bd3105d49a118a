"""The editor's files: their text, saved or not, their analyses, and places in them as the protocol counts."""

import asyncio
import os
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from lsprotocol import types
from pygls.lsp.server import LanguageServer
from pygls.uris import to_fs_path

from dcgl.diagnostics import DcglError, Diagnostic, Source, Span
from dcgl.lsp.analysis import Analysis, analyse
from dcgl.lsp.symbols import Symbols, statements_in, with_imports
from dcgl.model.files import read_import

PATIENCE = 0.03
"""Seconds for which a reply that can do with the last analysis waits for the next."""

_SEVERITIES = {"error": types.DiagnosticSeverity.Error, "warning": types.DiagnosticSeverity.Warning}


class Documents(LanguageServer):
    def __init__(self, version: str) -> None:
        super().__init__("dcgl", version, text_document_sync_kind=types.TextDocumentSyncKind.Full)
        self._analyses: dict[str, Analysis] = {}
        self._turn = asyncio.Lock()

    def source(self, uri: str) -> Source:
        text = self.workspace.get_text_document(uri).source
        return Source(_name(uri), re.sub(r"\r\n?", "\n", text).replace("\ufeff", " ", text.startswith("\ufeff")))

    def read(self, path: Path) -> Source:
        uri = self._open().get(str(path))
        return self.source(uri) if uri else read_import(path)

    def symbols(self, uri: str) -> Symbols:
        return Symbols(with_imports(self.source(uri), self.read))

    def models_with(self, source: Source) -> Iterator[Symbols]:
        """The models that import a file: those that are open, beside it or in the workspace."""
        folders = {to_fs_path(folder.uri) for folder in self.workspace.folders.values()} | {self.workspace.root_path}
        paths = [path for folder in folders if folder for path in _models_under(folder)]
        paths += map(str, Path(source.name).parent.glob("*.dcg"))
        for name in sorted({*self._open(), *map(os.path.realpath, paths)} - {source.name}):
            with suppress(DcglError):
                if "import" in (other := self.read(Path(name))).text and source in with_imports(other, self.read):
                    yield Symbols(with_imports(other, self.read))

    async def analysis(self, uri: str, again: bool = False) -> Analysis:
        """The analysis of the present text. One runs at a time, and starts over if the text changes."""
        async with self._turn:
            while self._is_open(uri):
                last = self._analyses.get(uri)
                if last and last.is_complete and last.source == self.source(uri) and not again:
                    return last
                await self._analyse(uri, last)
                again = False
            return Analysis(Source(uri, ""), [])

    async def show_quick_errors(self, uri: str) -> None:
        """Show a large model's quick errors now, if the analysis of an earlier text would keep them waiting."""
        last = self._analyses.get(uri)
        if last and last.is_large and self._turn.locked():
            analysis = await asyncio.to_thread(next, analyse(self.source(uri), last.joined))
            if self._analyses.get(uri, analysis).source != analysis.source:
                self._show(uri, analysis)

    async def _analyse(self, uri: str, last: Analysis | None) -> None:
        steps, shown = analyse(self.source(uri), last.joined if last else None), None
        while (analysis := await asyncio.to_thread(next, steps, None)) and self._is_open(uri):
            self._analyses[uri] = analysis
            if (analysis.is_complete or analysis.is_large) and analysis.diagnostics != shown:
                self._show(uri, analysis)
                shown = analysis.diagnostics
            if analysis.source != self.source(uri):
                return

    def _show(self, uri: str, analysis: Analysis) -> None:
        if self._is_open(uri) and analysis.source == self.source(uri):
            diagnostics = [self._diagnostic(diagnostic, analysis.source) for diagnostic in analysis.diagnostics]
            version = self.workspace.get_text_document(uri).version
            self.text_document_publish_diagnostics(types.PublishDiagnosticsParams(uri, diagnostics, version))

    async def recent_analysis(self, uri: str) -> Analysis:
        pending = asyncio.ensure_future(self.analysis(uri))
        await asyncio.wait([pending], timeout=PATIENCE)
        last = self._analyses.get(uri)
        return last if last and last.joined else await pending

    def forget(self, uri: str) -> None:
        self._analyses.pop(uri, None)
        self.text_document_publish_diagnostics(types.PublishDiagnosticsParams(uri, []))

    def offset(self, source: Source, position: types.Position) -> int:
        starts = _line_starts(source)
        if position.line >= len(starts):
            return len(source.text)
        start, units = starts[position.line], self.workspace.position_codec.client_num_units
        line = source.text[start:].partition("\n")[0]
        return start + bisect_left(range(len(line)), position.character, key=lambda end: units(line[:end]))

    def range(self, span: Span) -> types.Range:
        starts, units = _line_starts(span.source), self.workspace.position_codec.client_num_units
        lines = [(bisect_right(starts, offset) - 1, offset) for offset in (span.start, span.end)]
        return types.Range(*(types.Position(line, units(span.source.text[starts[line] : at])) for line, at in lines))

    def uri(self, source: Source) -> str:
        return self._open().get(source.name) or Path(source.name).resolve().as_uri()

    def location(self, span: Span) -> types.Location:
        return types.Location(self.uri(span.source), self.range(span))

    def _is_open(self, uri: str) -> bool:
        """Only an open document has a version. pygls' own keys are no test: it decodes `%20` and the like in them."""
        return self.workspace.get_text_document(uri).version is not None

    def _open(self) -> dict[str, str]:
        return {_name(document.uri): document.uri for document in self.workspace.text_documents.values()}

    def _diagnostic(self, diagnostic: Diagnostic, source: Source) -> types.Diagnostic:
        """One in an imported file is shown at the import."""
        span, message, related = diagnostic.span, "\n".join([diagnostic.message, *diagnostic.notes]), None
        if span.source.name != source.name:
            message = f"{Path(span.source.name).name}:{span.line}: {message}"
            related = [types.DiagnosticRelatedInformation(self.location(span), diagnostic.message)]
            imports = [statement.span for statement in statements_in(source) if statement.kind == "import"]
            named = [line for line in imports if Path(span.source.name).name in line.text]
            span = next(iter(named + imports), Span(source))
        severity = _SEVERITIES[diagnostic.severity]
        return types.Diagnostic(
            self.range(span), message, severity, diagnostic.code, source="dcgl", related_information=related
        )


@lru_cache(maxsize=256)
def _name(uri: str) -> str:
    path = to_fs_path(uri)
    return os.path.realpath(path) if path else uri


@lru_cache(maxsize=64)
def _line_starts(source: Source) -> list[int]:
    return [0, *(match.end() for match in re.finditer("\n", source.text))]


def _models_under(root: str) -> Iterator[str]:
    for folder, folders, files in os.walk(root):
        folders[:] = [name for name in folders if not name.startswith(".") and name != "node_modules"]
        yield from (os.path.join(folder, name) for name in files if name.endswith(".dcg"))
