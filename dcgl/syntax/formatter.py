"""One layout for every model. The author's line breaks and comments stay, and a line that is too long is folded."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby

from lark import Token

from dcgl.diagnostics import Log, Source, error, width
from dcgl.syntax.parser import parse_file, tokens_of
from dcgl.syntax.tree import Syntax

WIDTH = 120
INDENT = 4

_CALLEES = {"NAME", "QUOTED", "MEASURE", "FUNCTION", "_DO"}
_VALUE_ENDS = {"NAME", "QUOTED", "NUMBER", "STRING", "TRUE", "FALSE", "RPAR", "RSQB"}
_TIGHT = ("^", ".", "..", "@")
_OPENING, _CLOSING = ("(", "["), (")", "]")

# Where a line may be folded, from the best place to the worst: before these words, or after a comma.
_FOLDS = {
    "_FOR": 0, "_ASSUMING": 0, "_WITH": 0, "_WHERE": 0, "VBAR": 0,
    "_ELSE": 2, "_THEN": 3, "_OR": 4, "_AND": 5, "PLUS": 6, "MINUS": 6, "STAR": 7, "SLASH": 7,
}  # fmt: skip
_AFTER_COMMA = 1
_QUERY_HEAD = re.compile(r"(query (?:`[^`]*`|\S+)) (=.*)")


@dataclass(frozen=True)
class _Word:
    text: str
    spaced: bool
    """Whether a space comes before it."""
    fold: int | None
    gap: list[str]
    """The comment, or else "", on each line from that of the word before to its own."""


@dataclass(frozen=True)
class _Line:
    code: str = ""
    comment: str = ""


def format_text(text: str) -> str:
    """The model's text in the standard layout. Raises `DcglError` if it does not parse."""
    return format_source(Source("<model>", text))


def format_source(source: Source) -> str:
    statements, lines, end = _statements(source), [_Line()], 0
    for statement in statements:
        _add_gap(lines, _comments(source.text[end : statement.span.start]), 0, keep_blank=True)
        _add_statement(lines, list(_words(statement)))
        end = statement.span.end
    _add_gap(lines, _comments(source.text[end:]), 0, keep_blank=True)
    text = "\n".join(_with_comments(_with_queries_aligned(lines))).strip("\n")
    text += "\n" if text else ""
    for before, after in zip(statements, _statements(Source(source.name, text)), strict=True):
        if before.span.text != after.span.text and before.shape != after.shape:
            raise error("format", before.span, "the standard layout would change what this means")
    return text


def _statements(source: Source) -> list[Syntax]:
    log = Log()
    statements = list(parse_file(source, log))
    log.stop_if_failed()
    return statements


def _comments(gap: str) -> list[str]:
    return [line.strip() for line in gap.split("\n")]


def _words(statement: Syntax) -> Iterator[_Word]:
    text, before, signed = statement.span.text, Token("", "", end_pos=0), False
    for token in tokens_of(statement.span):
        after_value = before.type in _VALUE_ENDS
        hugs = (token == "(" and before.type in _CALLEES) or (token == "[" and after_value)
        tight = signed or hugs or token in (*_TIGHT, *_CLOSING, ",") or before in (*_TIGHT, *_OPENING, "")
        fold = _AFTER_COMMA if before == "," else _FOLDS.get(token.type) if after_value else None
        word = f'"{token[1:-1]}"' if token.type == "STRING" and '"' not in token else str(token)
        yield _Word(word, not tight, None if tight else fold, _comments(text[before.end_pos : token.start_pos]))
        before, signed = token, token in ("-", "+") and not after_value


def _add_gap(lines: list[_Line], gap: list[str], indent: int, keep_blank: bool = False) -> None:
    """The comment that ends the last line, and the lines of comment below it."""
    if lines[-1].code:
        lines[-1], gap = replace(lines[-1], comment=gap[0]), gap[1:]
    for index, comment in enumerate(gap, 1):
        if comment:
            lines.append(_Line(comment=" " * indent + comment))
        elif keep_blank and index < len(gap) and lines[-1] != _Line():
            lines.append(_Line())


def _add_statement(lines: list[_Line], words: list[_Word]) -> None:
    """A line is indented one step more than that on which its bracket opens, or than the statement's first."""
    opened: list[int] = []
    start = 0
    while start < len(words):
        first = words[start]
        inner = (opened[-1] if opened else 0) + INDENT
        indent = 0 if not start else opened[-1] if first.text in _CLOSING else inner
        if start:
            _add_gap(lines, first.gap, inner)
        end = _line_end(words, start, indent)
        for word in words[start:end]:
            if word.text in _OPENING:
                opened.append(indent)
            elif word.text in _CLOSING:
                opened.pop()
        rest = "".join(f" {word.text}" if word.spaced else word.text for word in words[start + 1 : end])
        lines.append(_Line(" " * indent + first.text + rest))
        start = end


def _line_end(words: list[_Word], start: int, indent: int) -> int:
    """Where the author ends the line, if it fits. Else the last of the best places that are least deep in brackets."""
    column, depth = indent, 0
    folds: list[tuple[bool, int, int, int]] = []
    for index in range(start, len(words)):
        word = words[index]
        if index > start and len(word.gap) > 1:
            return index
        if index > start and word.fold is not None:
            folds.append((column < WIDTH // 3, depth, word.fold, -index))
        column += (word.spaced and index > start) + width(word.text)
        depth += (word.text in _OPENING) - (word.text in _CLOSING)
        if column > WIDTH and folds:
            return -min(folds)[-1]
    return len(words)


def _with_queries_aligned(lines: list[_Line]) -> Iterator[_Line]:
    """Queries on adjacent lines have their = in one column, where that fits."""
    for _, group in groupby(lines, lambda line: bool(_QUERY_HEAD.match(line.code))):
        run = [(line, _QUERY_HEAD.match(line.code)) for line in group]
        column = max((width(head[1]) for _, head in run if head), default=0)
        for line, head in run:
            code = f"{_padded(head[1], column)} {head[2]}" if head else line.code
            yield replace(line, code=code) if width(code) <= WIDTH else line


def _with_comments(lines: Iterator[_Line]) -> Iterator[str]:
    """Comments that end adjacent lines start in one column."""
    for both, group in groupby(lines, lambda line: bool(line.code and line.comment)):
        run = list(group)
        column = max(width(line.code) for line in run) + 2 if both else 0
        yield from (_padded(line.code, column) + line.comment for line in run)


def _padded(text: str, column: int) -> str:
    return text + " " * (column - width(text))
