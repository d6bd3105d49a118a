"""Renaming, which keeps what a model means or else is refused."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from unicodedata import normalize

from dcgl.diagnostics import Source, Span
from dcgl.formats.model_text import written
from dcgl.lsp.analysis import JoinedGraph
from dcgl.lsp.symbols import Symbol, Symbols
from dcgl.model.expressions import BUILT_IN
from dcgl.model.files import standard_library
from dcgl.syntax.tree import Syntax

Edits = dict[Span, str]


class Refusal(Exception):
    """Why a name cannot be changed."""


def check_renamable(symbol: Symbol, symbols: Symbols) -> None:
    if symbol.home is None:
        raise Refusal(f"{symbol.name} is a {symbol.kind}, which the model does not declare")
    if any(symbol.home.source == definition.span.source for definition in standard_library().values()):
        raise Refusal(f"{symbol.name} belongs to the standard library")
    if broken := next((statement.span for statement in symbols.statements if statement.kind == "broken"), None):
        raise Refusal(f"first mend the statement at {_place(broken)}, which may use {symbol.name}")
    if symbol.kind not in ("definition", "variable") and (span := symbols.range_with(symbol.name)):
        raise Refusal(f"{symbol.name} is part of {span.text} at {_place(span)}; write that range out first")


def rename(symbol: Symbol, new: str, symbols: Symbols, joined: JoinedGraph | None) -> Edits:
    """The edits to one model's files."""
    check_renamable(symbol, symbols)
    new = normalize("NFC", new.strip().removeprefix("`").removesuffix("`"))
    if not re.fullmatch(r"[^`\n\r]+", new):
        raise Refusal("a name is some text on one line, with no backtick in it")
    if new == symbol.name:
        return {}
    taken = (*BUILT_IN, *symbols.definitions) if symbol.kind == "definition" else symbols.declared
    if new in taken:
        raise Refusal(f"the name {new} is taken")
    spelt = written(new)
    edits = {span: spelt for span, named in symbols.mentions if named == symbol}
    if _links(Symbols([_edited(source, edits) for source in symbols.sources])) != _links(symbols):
        raise Refusal(f"{new} already means something else where {symbol.name} is used")
    return _keeping_column(symbol, spelt, edits, symbols, joined) if joined and symbol.kind == "node" else edits


def _keeping_column(symbol: Symbol, spelt: str, edits: Edits, symbols: Symbols, joined: JoinedGraph) -> Edits:
    """A node reads the column of its name, so under another it needs a `from`, and a statement of its own."""
    declaration, table = symbols.declared[symbol.name], joined.planner.study.table
    statement, name = declaration.statement, declaration.name
    if table and symbol.name in table.set_in:
        raise Refusal(f"the table's regime column names {symbol.name}")
    has_column = symbol.name.casefold() in map(str.casefold, joined.columns) or (table and symbol.name in table.values)
    if statement.kind != "node" or statement.part("source") or not has_column:
        return edits
    head, declared = statement.children[0], f"{spelt} from {written(symbol.name)}"
    if head.kind == "joint":
        raise Refusal(f"{symbol.name} is part of a joint unit, which reads its columns by name")
    if len(head.children) == 1:
        return edits | {name.span: declared}
    source = name.span.source
    rest = Span(source, head.span.end, statement.span.end)
    end = (source.text + "\n").index("\n", rest.end)
    margin = " " * (statement.span.column - 1)
    moved = {_with_comma(name, head): "", Span(source, end, end): f"\n{margin}node {declared}{rest.text}"}
    return {span: text for span, text in edits.items() if span != name.span} | moved


def _with_comma(name: Syntax, names: Syntax) -> Span:
    index = names.children.index(name)
    if index:
        return Span(name.span.source, names.children[index - 1].span.end, name.span.end)
    return Span(name.span.source, name.span.start, names.children[1].span.start)


def _edited(source: Source, edits: Edits) -> Source:
    pieces, end = [], 0
    for span in sorted((span for span in edits if span.source == source), key=lambda span: span.start):
        pieces += [source.text[end : span.start], edits[span]]
        end = span.end
    return Source(source.name, "".join(pieces) + source.text[end:])


def _links(symbols: Symbols) -> Iterable[object]:
    """Which mentions are of one thing, and of what kind, whatever it is called."""
    places = defaultdict(list)
    for index, (_, symbol) in enumerate(symbols.mentions):
        places[symbol].append(index)
    return [(symbol.kind, indices) for symbol, indices in places.items()]


def _place(span: Span) -> str:
    return f"{Path(span.source.name).name}:{span.line}"
