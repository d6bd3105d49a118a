"""What `dcgl check` finds, for a model that is being edited: a faulty query costs no other query its verdict."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from dcgl.data.reading import read_sheet
from dcgl.data.sheet import Sheet
from dcgl.data.study import join
from dcgl.data.table import wanted_columns
from dcgl.diagnostics import DcglError, Diagnostic, Log, Source, Span
from dcgl.identify.verdict import Judgement
from dcgl.lsp.symbols import statements_in, with_imports
from dcgl.model import terms as t
from dcgl.model.build import Program, build
from dcgl.model.files import read_source
from dcgl.model.graph import Query
from dcgl.model.typecheck import Checker
from dcgl.planner.planner import Planner
from dcgl.planner.resolver import resolve

MOST_LEVELS = 200

_QUESTION = re.compile(r"(query|assert)\b")


@dataclass(frozen=True)
class Ground:
    """The graph joined with its table. It is kept while only the questions change, as a table is slow to read."""

    key: tuple[object, ...]
    statements: list[Span]
    planner: Planner
    found: list[Diagnostic]

    @cached_property
    def sheet(self) -> Sheet | None:
        graph = self.planner.study.graph
        if graph.data and graph.data.path:
            with suppress(DcglError):
                return read_sheet(graph.data.path, wanted_columns(graph, graph.data), graph.data, Log())
        return None

    @cached_property
    def columns(self) -> list[str]:
        return [name for name in self.sheet.header if name] if self.sheet else []

    def cells(self, column: str) -> list[t.Level]:
        """The different texts in a column that no node need read."""
        data = self.planner.study.graph.data
        if data and data.path and column in self.columns:
            with suppress(DcglError):
                sheet = read_sheet(data.path, [column], data, Log())
                texts = {each.strip() for each in sheet.columns[column].texts(np.arange(len(sheet.rows)))[0] if each}
                return [*sorted(filter(re.compile(r"[^\W\d]").search, texts))][:MOST_LEVELS]
        return []


@dataclass(frozen=True)
class Analysis:
    source: Source
    diagnostics: list[Diagnostic]
    verdicts: dict[str, Judgement] = field(default_factory=dict)
    ground: Ground | None = None


def analyse(source: Source, ground: Ground | None) -> Analysis:
    """`ground` is that of the file's last analysis."""
    log, verdicts = Log(), {}
    with suppress(DcglError), log.catching():
        program = build(source, log)
        statements = [each.span for file in with_imports(source, read_source) for each in statements_in(file)]
        questions = [span for span in statements if _QUESTION.match(span.text)]
        basis = [span for span in statements if not _QUESTION.match(span.text)]
        mistakes = [each for each in _errors(log) if not any(_holds(span, each.span) for span in questions)]
        key = (*(span.text for span in basis), len(mistakes), *map(_stamp, _tables(program)))
        ground = ground if ground and ground.key == key else _joined(program, key, basis, mistakes)

        found = Log()
        checker = Checker(ground.planner.study.graph, ground.planner.study.domains, found)
        found.add(*ground.found)
        for query in program.queries:
            checker.query(query)
        for assertion in program.assertions:
            checker.assertion(assertion)
        errors = [*_errors(log), *_errors(found)]
        faulty = [span for span in questions if any(_holds(span, each.span) for each in errors)]
        for query in program.every_query if not _errors(ground.found) else ():
            if _is_sound(query, faulty):
                with found.catching():
                    verdicts[query.name] = resolve(query, ground.planner, found).judgement
        log.add(*(replace(each, span=_moved(each.span, ground.statements, basis)) for each in found))
    return Analysis(source, list(log), verdicts, ground)


def _joined(program: Program, key: tuple[object, ...], basis: list[Span], mistakes: list[Diagnostic]) -> Ground:
    log = Log()
    log.add(*mistakes)
    study = join(program.graph, None, log)
    return Ground(key, basis, Planner(study), list(log))


def _errors(diagnostics: Log | Sequence[Diagnostic]) -> list[Diagnostic]:
    return [each for each in diagnostics if each.severity == "error"]


def _holds(outer: Span, inner: Span) -> bool:
    """A mistake at the end of a statement may be shown just past it."""
    return outer.start <= inner.start <= outer.end and outer.source.text == inner.source.text


def _is_sound(query: Query, faulty: list[Span]) -> bool:
    """Whether there is no error in the query, or in one that it names."""
    terms = [each for root in (query.term, *query.sweeps) for each in t.walk(root)]
    spans = {query.span, *(each.span for each in terms)} if faulty else ()
    return not any(isinstance(each, t.Invalid) for each in terms) and not any(
        _holds(statement, span) for statement in faulty for span in spans
    )


def _moved(span: Span, before: list[Span], after: list[Span]) -> Span:
    """Where a place in the statements of an earlier text is now."""
    for old, new in zip(before, after, strict=True):
        if _holds(old, span):
            return Span(new.source, span.start + new.start - old.start, span.end + new.start - old.start)
    return span


def _tables(program: Program) -> list[Path]:
    terms = (each for query in program.every_query for root in (query.term, *query.sweeps) for each in t.walk(root))
    paths = [program.graph.data and program.graph.data.path, *(it.path for it in terms if isinstance(it, t.RowsOf))]
    return sorted({path for path in paths if path})


def _stamp(path: Path) -> tuple[object, ...]:
    with suppress(OSError, ValueError):
        status = path.stat()
        return path, status.st_mtime_ns, status.st_size
    return (path,)
