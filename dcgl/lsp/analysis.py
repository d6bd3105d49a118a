"""What `dcgl check` finds, for a model that is being edited: a faulty query costs no other query its verdict."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from dcgl.checked import check_types
from dcgl.data.study import join
from dcgl.diagnostics import DcglError, Diagnostic, Log, Source, Span, error
from dcgl.identify.verdict import Judgement
from dcgl.lsp.symbols import statements_in, with_imports
from dcgl.lsp.tables import TableFile, stamp
from dcgl.model import terms as t
from dcgl.model.build import Program, build
from dcgl.model.files import read_import
from dcgl.model.graph import Graph, Query
from dcgl.model.typecheck import Checker
from dcgl.planner.planner import Planner
from dcgl.planner.resolver import resolve

MANY_NODES = 50
MANY_BYTES = 10**6
"""Past either, the errors that are quick to find are shown without waiting for the others."""

_QUESTION = re.compile(r"(query|assert)\b")


@dataclass(frozen=True)
class JoinedGraph:
    """The graph joined with its table, and the verdicts reached on it. It is kept while only the questions change."""

    key: tuple[object, ...]
    declarations: list[Span]
    planner: Planner
    diagnostics: list[Diagnostic]
    file: TableFile | None
    verdicts: dict[object, Judgement] = field(default_factory=dict)

    @property
    def columns(self) -> list[str]:
        return self.file.columns if self.file else []


@dataclass(frozen=True)
class Analysis:
    source: Source
    diagnostics: list[Diagnostic]
    verdicts: dict[str, Judgement] = field(default_factory=dict)
    joined: JoinedGraph | None = None
    is_complete: bool = True
    is_large: bool = False


def analyse(source: Source, joined: JoinedGraph | None) -> Iterator[Analysis]:
    """Ever fuller analyses, so that the work can be dropped after any. `joined` is that of the last analysis."""
    log, verdicts = Log(), dict[str, Judgement]()
    try:
        program = build(source, log)
        statements = [statement.span for file in with_imports(source, read_import) for statement in statements_in(file)]
        questions = [span for span in statements if _QUESTION.match(span.text)]
        declarations = [span for span in statements if not _QUESTION.match(span.text)]
        mistakes = [fault for fault in _errors(log) if not any(_holds(span, fault.span) for span in questions)]
        stamps = [stamp(path) for path in _tables(program)]
        if endless := next((table.path for table in stamps if table.is_stream), None):
            raise error("file", Span(source), f"{endless} is a pipe or a device, which the editor does not read")
        key = (*(span.text for span in declarations), len(mistakes), *stamps)
        large = len(program.graph.nodes) > MANY_NODES or any(table.size > MANY_BYTES for table in stamps)
        if not (joined and joined.key == key):
            yield Analysis(source, list(log), {}, joined, False, large)
            joined = _join(program.graph, key, declarations, mistakes, joined)

        joined_log = Log()
        joined_log.add(*joined.diagnostics)
        program = check_types(program, Checker(joined.planner.study.graph, joined.planner.study.domains, joined_log))
        errors = [*_errors(log), *_errors(joined_log)]
        faulty = [span for span in questions if any(_holds(span, fault.span) for fault in errors)]
        for query in program.every_query if not _errors(joined.diagnostics) else ():
            asked = query.term, query.sweeps, repr(query.settings), query.assumptions
            if _is_sound(query, faulty):
                if asked not in joined.verdicts:
                    yield Analysis(source, _placed(log, joined_log, joined, declarations), {}, joined, False, large)
                    with joined_log.catching():
                        joined.verdicts[asked] = resolve(query, joined.planner, joined_log).judgement
                verdicts |= {query.name: joined.verdicts[asked]} if asked in joined.verdicts else {}
        yield Analysis(source, _placed(log, joined_log, joined, declarations), verdicts, joined, True, large)
    except DcglError as failure:
        yield Analysis(source, failure.diagnostics, {}, joined)


def _join(
    graph: Graph,
    key: tuple[object, ...],
    declarations: list[Span],
    mistakes: list[Diagnostic],
    last: JoinedGraph | None,
) -> JoinedGraph:
    log, file = Log(), TableFile.of(graph, last.file if last else None)
    log.add(*mistakes, *(file.warnings if file else ()))
    study = join(graph, file.sheet if file else None, log)
    return JoinedGraph(key, declarations, Planner(study), list(log), file)


def _errors(diagnostics: Log | Sequence[Diagnostic]) -> list[Diagnostic]:
    return [diagnostic for diagnostic in diagnostics if diagnostic.severity == "error"]


def _holds(outer: Span, inner: Span) -> bool:
    """A mistake at the end of a statement may be shown just past it."""
    return outer.start <= inner.start <= outer.end and outer.source.text == inner.source.text


def _is_sound(query: Query, faulty: list[Span]) -> bool:
    """Whether there is no error in the query, or in one that it names."""
    terms = query.parts
    spans = {query.span, *(term.span for term in terms)} if faulty else ()
    return not any(isinstance(term, t.Invalid) for term in terms) and not any(
        _holds(statement, span) for statement in faulty for span in spans
    )


def _placed(log: Log, joined_log: Log, joined: JoinedGraph, declarations: list[Span]) -> list[Diagnostic]:
    """The present text's diagnostics, and those of a graph joined from an earlier text, moved to their new places."""
    both = Log()
    both.add(*log)
    for diagnostic in joined_log:
        both.add(replace(diagnostic, span=_moved(diagnostic.span, joined.declarations, declarations)))
    return list(both)


def _moved(span: Span, before: list[Span], after: list[Span]) -> Span:
    """Where a place in the statements of an earlier text is now."""
    for old, new in zip(before, after, strict=True):
        if _holds(old, span):
            return Span(new.source, span.start + new.start - old.start, span.end + new.start - old.start)
    return span


def _tables(program: Program) -> list[Path]:
    terms = (term for query in program.every_query for term in query.parts)
    paths = [term.path for term in terms if isinstance(term, t.RowsOf)]
    if program.graph.data:
        paths.append(program.graph.data.path)
    return sorted({path for path in paths if path})
