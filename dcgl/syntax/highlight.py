"""How a model is coloured: the rules, and a Pygments lexer. The editors' grammars are generated from the same words."""

from collections.abc import Iterable
from typing import Any, ClassVar, NamedTuple

from pygments.lexer import RegexLexer, bygroups
from pygments.token import Comment, Keyword, Name, Number, Operator, Punctuation, String, Whitespace

from dcgl.families import EVENT, FAMILIES
from dcgl.syntax.statements import KEYWORDS
from dcgl.syntax.words import BUILT_INS, CONNECTIVES, CONSTANTS, PREFIXES


class Rule(NamedTuple):
    """A pattern that Python and Oniguruma read alike. `before` and `after` match the space around it."""

    token: Any
    scope: str
    pattern: str
    before: str = ""
    after: str = ""


def _one_of(words: Iterable[str]) -> str:
    return rf"(?:{'|'.join(words)})\b"


_NAME = r"[^\s\x00-@\[-^`{-\x7f][^\s\x00-/:-@\[-^`{-\x7f]*"
_AFTER_VALUE = r"""(?<=[\w)\]"'`])[ \t]*"""
_BEFORE_VALUE = r"[ \t]+(?=[^\s#=,<>!~|)\]*/+^])(?!-[\s>-])"

# A keyword takes the space after it, so that the next word is not seen as following a value.
RULES = [
    Rule(Keyword.Declaration, "storage.type", _one_of(KEYWORDS), r"^[ \t]*", _BEFORE_VALUE),
    Rule(Keyword, "keyword.control", _one_of(CONNECTIVES), r"^[ \t]+", _BEFORE_VALUE),
    Rule(Keyword, "keyword.control", _one_of(CONNECTIVES), _AFTER_VALUE, r"[ \t]*"),
    Rule(Keyword, "keyword.control", _one_of(PREFIXES), after=r"[ \t]*"),
    Rule(Keyword.Constant, "constant.language", _one_of(CONSTANTS)),
    Rule(Comment.Single, "comment.line.number-sign", r"#.*"),
    Rule(String, "string.quoted", r""""[^"\n]*"|'[^'\n]*'"""),
    Rule(Name, "variable.other", r"`[^`\n]+`"),
    Rule(Number, "constant.numeric", r"(?:[0-9]+(?:\.[0-9]+)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"),
    Rule(Name.Builtin, "support.function", _one_of(BUILT_INS) + r"(?=[ \t]*\()"),
    Rule(Name.Class, "support.class", _one_of([*FAMILIES, EVENT])),
    Rule(Name.Function, "entity.name.function", rf"{_NAME}(?=\()"),
    Rule(Name, "variable.other", _NAME),
    Rule(Operator, "keyword.operator", r"<->|<-|->|--|\.\.|[=!<>]=|[-+*/^=<>|~@]"),
    Rule(Punctuation, "punctuation", r"[()\[\],.]"),
]


class DcgLexer(RegexLexer):
    name = "dcg"
    aliases: ClassVar[list[str]] = ["dcg", "dcgl"]
    filenames: ClassVar[list[str]] = ["*.dcg"]

    tokens: ClassVar[dict[str, list[Any]]] = {
        "root": [
            *(
                (f"({rule.before})({rule.pattern})({rule.after})", bygroups(Whitespace, rule.token, Whitespace))
                for rule in RULES
            ),
            (r"\n|[^\S\n]+", Whitespace),
        ]
    }
