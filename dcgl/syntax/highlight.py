"""A Pygments lexer for .dcg files."""

from typing import Any, ClassVar

from pygments.lexer import RegexLexer, bygroups, words
from pygments.token import Comment, Keyword, Name, Number, Operator, Punctuation, String, Whitespace

from dcgl.syntax.statements import KEYWORDS

CLAUSES = ("where", "weight", "survey", "cluster", "regime", "missing", "sheet", "encoding")
CONNECTIVES = ("from", "with", "for", "assuming", "if", "then", "else")
MEASURES = ("E", "P", "density", "logdensity", "quantile", "median", "var", "sd", "sample", "do")

_NAME = r"[^\s\x00-\x40\[\\\]^`{|}~][^\s\x00-\x2f:-@\[\\\]^`{|}~]*"


class DcgLexer(RegexLexer):
    name = "dcg"
    aliases: ClassVar[list[str]] = ["dcg", "dcgl"]
    filenames: ClassVar[list[str]] = ["*.dcg"]

    tokens: ClassVar[dict[str, list[Any]]] = {
        "root": [
            (rf"^([ \t]*)({'|'.join(KEYWORDS)})(?=[ \t]+[^\s=,<~)\]*/+^])", bygroups(Whitespace, Keyword.Declaration)),
            (r"\n|[^\S\n]+", Whitespace),
            (r"#.*", Comment.Single),
            (r"\"[^\"\n]*\"|'[^'\n]*'", String),
            (r"`[^`\n]+`", Name),
            (r"([0-9]+(\.[0-9]+)?|\.[0-9]+)([eE][+-]?[0-9]+)?", Number),
            (words(("true", "false"), suffix=r"\b"), Keyword.Constant),
            (words(("and", "or", "not", "in"), suffix=r"\b"), Operator.Word),
            (words(CONNECTIVES, suffix=r"\b"), Keyword),
            (words(CLAUSES, suffix=r"(?=[ \t]+[\w`\"'\[(])(?![ \t]+(from|with|for|and|or|in|then|else)\b)"), Keyword),
            (words(MEASURES, suffix=r"(?=\s*\()"), Name.Builtin),
            (rf"(~)(\s*)({_NAME})", bygroups(Operator, Whitespace, Name.Class)),
            (rf"{_NAME}(?=\()", Name.Function),
            (_NAME, Name),
            (r"<->|<-|->|\.\.|[=!<>]=|[-+*/^=<>|~]", Operator),
            (r"[()\[\],.]", Punctuation),
        ]
    }
