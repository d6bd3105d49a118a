"""Parse failures in the user's terms."""

import re

from lark import Lark, UnexpectedInput, UnexpectedToken

from dcgl.diagnostics import DcglError, Span, error, listed, nearest
from dcgl.syntax.statements import KEYWORDS, QUOTES

# Habits from other notations: a pattern in the faulty statement, and what to write instead.
_HABITS = {
    r"[“”‘’]": "use straight quotes: \" or '",
    r"[≤≥≠←×−]": "write operators in ASCII: <= >= != <- * -",
    r"\*\*": "a power is written with ^",
    r"&&?": "write `and`",
    r"\|\|": "write `or`",
    r"<>": "write !=",
    r"!(?!=)": "write `not`",
    r"<-(?=[\d.])": "`<-` is the arrow to a node's parents; to compare with a negative number, write `< -`",
    r"^edge\b": "write `edge a -- b`; an arrow whose direction is known goes at its child: node b <- a",
    r"^forbid\b": "write: forbid CAUSES -> EFFECTS",
    r"^tiers\b": "write the earliest first: tiers age, sex then school then wage",
    r"(?<!<)->": "arrows are written at the child: node child <- parent",
    r"//|--": "a comment starts with #",
    r";": "a statement ends with its line",
    r"\bnot\s+in\b": "write `not x in [...]`",
    r"\[[^\]]*\bdo\(": "a bracket needs no do: write y[t = 1]",
    r"^do\(": "give the assignments alone, as in t = 1",
    r"\bwith\b.*\b(assuming|for)\s|\bassuming\b.*\bfor\s": "the order is: for ..., assuming ..., with ...",
    r"(\[|\bdo\()\s*\w+\s*==": "an assignment takes one =",
    r"^node\b.*(~|<-).*\bcensored\s|\bcensored\s.*\bfrom\s": "the order is: from ..., censored ..., ~ ..., <- ...",
    r"<-[^~]*~": "the family comes before the arrow: node y ~ Normal <- x",
    r"^(?!.*\bfor\b).*\bin\s+-?\w+\.\.": "a range after `in` goes in brackets: x in [1..3]",
    r"^node[^=~<]*,[^=~<]*=": "a formula gives one node its value; declare each on its own",
}
_NEAR = 500
"""How far from a mistake a habit is looked for."""
_NOUNS = {"NAME": "a name", "NUMBER": "a number", "STRING": "text in quotes", "COMPARISON": "", "QUOTED": ""}
_OPERATORS = {"`+`", "`-`", "`*`", "`/`", "`^`", "`[`", "`and`", "`or`", "`in`", "`.`", "`..`", "`(`", "`@`"}
_BRACKETS = re.compile(rf"{QUOTES}|([(\[])|([)\]])")
_TOKEN = re.compile(rf"{QUOTES}|\w+|<->?|->|\S")


def describe(mistake: UnexpectedInput, span: Span, text: str, grammar: Lark) -> DcglError:
    def at(start: int, end: int) -> Span:
        return Span(span.source, span.start + start, span.start + end)

    ended = isinstance(mistake, UnexpectedToken) and mistake.token.type == "$END"
    position = len(text.rstrip()) if ended else mistake.pos_in_stream or 0
    token = _TOKEN.match(text, position)
    word = token[0] if token else ""
    unquoted = _BRACKETS.sub(lambda match: match[0] if match.lastindex else " " * len(match[0]), text)
    near = unquoted[max(0, position - _NEAR) : position + _NEAR]

    if habit := re.search(r"\b([EP])\s*\[", unquoted[: position + 1]):
        hint = f"a measure takes round brackets: write {habit[1]}(...)"
        return error("syntax", at(habit.start(), habit.end()), f"`{habit[1]}[` does not start a measure", hint)
    if ended and (opening := _unclosed(text)) is not None:
        return error("syntax", at(opening, opening + 1), f"this `{text[opening]}` is never closed")
    if word in ('"', "'", "`"):
        return error("syntax", at(position, position + 1), f"this {word} is never closed", "close it on the same line")

    expected = _expected(mistake, grammar)
    where = at(position, position + len(word))
    if "`confounder`" in expected:
        hint = _habit(near) or nearest(word, KEYWORDS) or f"statements start with {listed(KEYWORDS)}"
        return error("syntax", where, f"a statement cannot start with `{word}`", hint)
    message = f"expected {' or '.join(expected) or 'nothing more'}, found {f'`{word}`' if word else 'the end'}"
    keywords = [term.strip("`") for term in expected if term.strip("`").isalpha()]
    return error("syntax", where, message, _habit(near) or nearest(word, keywords) or _spelling(text, position))


def stray_symbol(word: Span) -> DcglError:
    """For a word that is no identifier."""
    index, symbol = next((i, char) for i, char in enumerate(word.text) if not word.text[: i + 1].isidentifier())
    shown = f"`{symbol}`" if symbol.isprintable() else f"the invisible character U+{ord(symbol):04X}"
    hint = _habit(word.text) or "a name with spaces or symbols goes in `backticks`"
    where = Span(word.source, word.start + index, word.start + index + 1)
    return error("syntax", where, f"{shown} has no meaning here", hint)


def _habit(text: str) -> str | None:
    return next((hint for pattern, hint in _HABITS.items() if re.search(pattern, text)), None)


def _spelling(text: str, position: int) -> str | None:
    in_names = re.fullmatch(r"(node|latent|group)\b([^=~]*|(?>.*<-)[^=]*)", text[:position])
    if in_names and re.match(r"[\w.(%$/-]", text[position:]):
        return "separate names with commas; a name with spaces or symbols goes in `backticks`"
    if re.match(r"data\s*$", text[:position]):
        return 'a path goes in quotes: data "table.csv"'
    return "write: query NAME = ..." if re.match(r"query\s+\w*\s*$", text[:position]) else None


def _unclosed(text: str) -> int | None:
    opened: list[int] = []
    for match in _BRACKETS.finditer(text):
        if match[1]:
            opened.append(match.start())
        elif match[2] and opened:
            opened.pop()
    return opened[-1] if opened else None


def _expected(mistake: UnexpectedInput, grammar: Lark) -> list[str]:
    names: set[str] = mistake.interactive_parser.accepts() if mistake.interactive_parser else set()
    if "NUMBER" in names:
        return ["an expression"]
    words = {_spell(name, grammar) for name in names - {"$END"}} - {""}
    return ["an operator", *sorted(words - _OPERATORS)] if "`+`" in words else sorted(words)


def _spell(terminal: str, grammar: Lark) -> str:
    if terminal in _NOUNS:
        return _NOUNS[terminal]
    pattern = grammar.get_terminal(terminal).pattern.value
    return "`" + pattern.removesuffix(r"\b") + "`"
