"""Text to syntax trees, one statement at a time, so that a mistake in one does not hide the next."""

import re
import unicodedata
from collections.abc import Iterator
from functools import lru_cache

from lark import Token, Tree, UnexpectedInput

from dcgl.diagnostics import DcglError, Halt, Log, Source, Span, error
from dcgl.syntax.grammar import grammar
from dcgl.syntax.mistakes import describe, stray_symbol
from dcgl.syntax.statements import blank_comments, bracket_past, statement_end, swallowed_statement
from dcgl.syntax.tree import Syntax

MAX_DEPTH = 120
"""How deep an expression may be nested, so that the passes over its tree stay within Python's limit on recursion."""
MAX_SYNTAX_ERRORS = 50

_VISIBLE = re.compile(r"\S")
_DECLARED = re.compile(r"(?:node|latent|group|param|policy|query|def)\b([^~=<]*)")
_WORD = re.compile(r"`([^`]+)`|(\w+)(?:\.\.(\w+))?")


def parse_file(source: Source, log: Log) -> Iterator[Syntax]:
    """A file's statements. One that does not parse is logged, and stands as `broken` with the names it declares."""
    text = blank_comments(source.text)
    end, margin, mistakes = 0, None, 0
    while first := _VISIBLE.search(text, end):
        if mistakes == MAX_SYNTAX_ERRORS:
            raise Halt(*log)
        start = first.start()
        margin = Span(source, start).column - 1 if margin is None else margin
        end = statement_end(text, start, margin)
        try:
            yield parse(Span(source, start, end), "statement")
        except DcglError as failure:
            cut = swallowed_statement(text, start, end)
            end, mistakes = cut or end, mistakes + 1
            span = Span(source, start, end)
            yield _recover(span, log) if cut else _broken(span, failure, log)


def parse(span: Span, start: str) -> Syntax:
    """The text of a span as one rule of the grammar."""
    text = blank_comments(span.text)
    if deep := bracket_past(text, MAX_DEPTH):
        raise _too_deep(Span(span.source, span.start + deep, span.start + deep + 1))
    try:
        return _convert(_tree(text, start), span, 0)
    except UnexpectedInput as mistake:
        raise describe(mistake, span, text, grammar()) from None


@lru_cache(maxsize=4096)
def _tree(text: str, start: str) -> Tree[Token]:
    """Kept, since an editor sends the whole file again when one statement changes."""
    return grammar().parse(text, start=start)


def tokens_of(statement: Span) -> list[Token]:
    """Every word and symbol of a statement that parses, with offsets from its start."""
    return _tokens(blank_comments(statement.text))


@lru_cache(maxsize=4096)
def _tokens(text: str) -> list[Token]:
    return grammar().parse_interactive(text, "statement").exhaust_lexer()


def _recover(span: Span, log: Log) -> Syntax:
    """The first part of a statement that ran on into the next, by an open bracket or by indentation."""
    try:
        statement = parse(span, "statement")
    except DcglError as failure:
        return _broken(span, failure, log)
    first = _VISIBLE.search(span.source.text, span.end)
    assert first is not None
    where = Span(span.source, first.start(), first.end())
    log.error("syntax", where, "this line is indented, so it continues the one above", "remove the indentation")
    return statement


def _broken(span: Span, failure: DcglError, log: Log) -> Syntax:
    log.add(*failure.diagnostics)
    head = _DECLARED.match(span.text)
    names = []
    for quoted, bare, last in _WORD.findall(head[1] if head else span.text.split("<")[0]):
        name = Syntax("name", (), span, quoted or bare)
        names.append(Syntax("range", (name, Syntax("name", (), span, last)), span) if last else name)
    return Syntax("broken", tuple(names), span)


def _convert(tree: Tree[Token] | Token, whole: Span, depth: int) -> Syntax:
    def within(start: int | None, end: int | None) -> Span:
        return Span(whole.source, whole.start + (start or 0), whole.start + (end or 0))

    if isinstance(tree, Token):
        if tree.type in ("NAME", "LABEL") and tree[0] != "`" and not tree.isidentifier():
            raise stray_symbol(within(tree.start_pos, tree.end_pos))
        word = tree.value[1:-1] if tree.value[0] in "`\"'" else tree.value
        kind = "name" if tree.type in ("QUOTED", "LABEL") else tree.type.lower()
        return Syntax(kind, (), within(tree.start_pos, tree.end_pos), unicodedata.normalize("NFC", word))
    span = whole if tree.meta.empty else within(tree.meta.start_pos, tree.meta.end_pos)
    if depth > MAX_DEPTH:
        raise _too_deep(span)
    return Syntax(str(tree.data), tuple([_convert(child, whole, depth + 1) for child in tree.children]), span)


def _too_deep(span: Span) -> DcglError:
    message = f"this expression is nested more than {MAX_DEPTH} deep"
    return error("limit", span, message, "split it over several nodes, or use a lookup")
