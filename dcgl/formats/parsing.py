"""Another tool's file as a tree, with its mistakes shown in place."""

import re
from functools import cache
from importlib.resources import files
from typing import Any

from lark import Lark, Token, UnexpectedCharacters, UnexpectedToken

from dcgl.diagnostics import Source, Span, error

Tree = Any
"""Lark's tree, whose children are trees or tokens as the grammar says."""

_TERMINALS = {
    "WORD": "a name", "STRING": "a name", "_TITLE": "a name", "KEY": "a key", "BARE": "a number", "NUMBER": "a number",
    "COUNT": "a whole number", "EDGE": "an edge such as `->`", "$END": "the end of the file",
    "_PROPERTY": "`property ...;`",
}  # fmt: skip
_TOKEN = re.compile(r"\w+|\S")


@cache
def _grammar(name: str, addition: str) -> Lark:
    text = files("dcgl.formats").joinpath(f"{name.lower()}.lark").read_text(encoding="utf-8")
    return Lark(text + addition, parser="lalr", propagate_positions=True)


def parse(source: Source, language: str, title: str | None = None, addition: str = "") -> Tree:
    """Parses by the grammar file of `language`. A dialect has its own `title` in errors, and an `addition` of rules."""
    grammar = _grammar(language, addition)
    try:
        return grammar.parse(source.text)
    except (UnexpectedCharacters, UnexpectedToken) as mistake:
        ended = isinstance(mistake, UnexpectedToken) and mistake.token.type == "$END"
        token = None if ended else _TOKEN.search(source.text, mistake.pos_in_stream or 0)
        end = len(source.text.rstrip())
        span = Span(source, *token.span()) if token else Span(source, end, end)
        literals = {rule.name: f"`{rule.pattern.value}`" for rule in grammar.terminals if rule.pattern.type == "str"}
        expected = sorted(
            {(literals | _TERMINALS).get(name, "") for name in mistake.interactive_parser.accepts()} - {""}
        )
        message = (
            f"`{span.text}` cannot stand here in a {title or language} file" if token else "the file ends too soon"
        )
        raise error("syntax", span, message, f"expected {' or '.join(expected)}") from None


def span_of(source: Source, part: Token | Tree) -> Span:
    place = part if isinstance(part, Token) else part.meta
    return Span(source, getattr(place, "start_pos", 0) or 0, getattr(place, "end_pos", 0) or 0)
