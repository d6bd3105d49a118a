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
class Ground:
    """The graph joined with its table, and the verdicts reached on it. It is kept while only the questions change."""

    key: tuple[object, ...]
    statements: list[Span]
    planner: Planner
    found: list[Diagnostic]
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
    ground: Ground | None = None
    is_complete: bool = True
    is_large: bool = False


def analyse(source: Source, ground: Ground | None) -> Iterator[Analysis]:
    """Ever fuller analyses, so that the work can be dropped after any. `ground` is that of the last."""
    log, verdicts = Log(), dict[str, Judgement]()
    try:
        program = build(source, log)
        statements = [each.span for file in with_imports(source, read_import) for each in statements_in(file)]
        questions = [span for span in statements if _QUESTION.match(span.text)]
        basis = [span for span in statements if not _QUESTION.match(span.text)]
        mistakes = [each for each in _errors(log) if not any(_holds(span, each.span) for span in questions)]
        stamps = [stamp(path) for path in _tables(program)]
        if endless := next((each.path for each in stamps if each.is_stream), None):
            raise error("file", Span(source), f"{endless} is a pipe or a device, which the editor does not read")
        key = (*(span.text for span in basis), len(mistakes), *stamps)
        large = len(program.graph.nodes) > MANY_NODES or any(each.size > MANY_BYTES for each in stamps)
        if not (ground and ground.key == key):
            yield Analysis(source, list(log), {}, ground, False, large)
            ground = _joined(program.graph, key, basis, mistakes, ground)

        found = Log()
        found.add(*ground.found)
        program = check_types(program, Checker(ground.planner.study.graph, ground.planner.study.domains, found))
        errors = [*_errors(log), *_errors(found)]
        faulty = [span for span in questions if any(_holds(span, each.span) for each in errors)]
        for query in program.every_query if not _errors(ground.found) else ():
            asked = query.term, query.sweeps, repr(query.settings), query.assumptions
            if _is_sound(query, faulty):
                if asked not in ground.verdicts:
                    yield Analysis(source, _placed(log, found, ground, basis), {}, ground, False, large)
                    with found.catching():
                        ground.verdicts[asked] = resolve(query, ground.planner, found).judgement
                verdicts |= {query.name: ground.verdicts[asked]} if asked in ground.verdicts else {}
        yield Analysis(source, _placed(log, found, ground, basis), verdicts, ground, True, large)
    except DcglError as failure:
        yield Analysis(source, failure.diagnostics, {}, ground)


def _joined(
    graph: Graph, key: tuple[object, ...], basis: list[Span], mistakes: list[Diagnostic], last: Ground | None
) -> Ground:
    log, file = Log(), TableFile.of(graph, last.file if last else None)
    log.add(*mistakes, *(file.warnings if file else ()))
    study = join(graph, file.sheet if file else None, log)
    return Ground(key, basis, Planner(study), list(log), file)


def _errors(diagnostics: Log | Sequence[Diagnostic]) -> list[Diagnostic]:
    return [each for each in diagnostics if each.severity == "error"]


def _holds(outer: Span, inner: Span) -> bool:
    """A mistake at the end of a statement may be shown just past it."""
    return outer.start <= inner.start <= outer.end and outer.source.text == inner.source.text


def _is_sound(query: Query, faulty: list[Span]) -> bool:
    """Whether there is no error in the query, or in one that it names."""
    terms = query.parts
    spans = {query.span, *(each.span for each in terms)} if faulty else ()
    return not any(isinstance(each, t.Invalid) for each in terms) and not any(
        _holds(statement, span) for statement in faulty for span in spans
    )


def _placed(log: Log, found: Log, ground: Ground, basis: list[Span]) -> list[Diagnostic]:
    """Those of the present text, with those that were found on the ground of an earlier one."""
    both = Log()
    both.add(*log, *(replace(each, span=_moved(each.span, ground.statements, basis)) for each in found))
    return list(both)


def _moved(span: Span, before: list[Span], after: list[Span]) -> Span:
    """Where a place in the statements of an earlier text is now."""
    for old, new in zip(before, after, strict=True):
        if _holds(old, span):
            return Span(new.source, span.start + new.start - old.start, span.end + new.start - old.start)
    return span


def _tables(program: Program) -> list[Path]:
    terms = (each for query in program.every_query for each in query.parts)
    paths = [program.graph.data and program.graph.data.path, *(it.path for it in terms if isinstance(it, t.RowsOf))]
    return sorted({path for path in paths if path})
