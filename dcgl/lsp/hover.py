"""What the editor says of a name or a query, in Markdown."""

import re
from itertools import takewhile
from textwrap import shorten

from dcgl.diagnostics import Span, listed
from dcgl.families import FAMILIES, REQUIREMENTS
from dcgl.identify.verdict import Judgement
from dcgl.lsp.analysis import Analysis
from dcgl.lsp.symbols import Symbol, Symbols
from dcgl.model.printer import show_level

_LONGEST = 400
"""How many characters of a declaration are shown."""


def hover(symbols: Symbols, analysis: Analysis, offset: int) -> str:
    """The name under the cursor, and the verdict of the query that it is or stands in."""
    mention, statement = symbols.at(offset), symbols.statement_at(offset)
    symbol = mention[1] if mention else None
    parts = _described(symbol, symbols, analysis) if symbol else []
    query = symbol.name if symbol and symbol.kind == "query" else None
    if not query and statement and statement.kind == "query" and offset <= statement.span.end:
        query = statement.children[0].text
    if query in analysis.verdicts:
        parts += ["---"] * bool(parts) + [verdict(analysis.verdicts[query])]
    return "\n\n".join(filter(None, parts))


def verdict(judgement: Judgement) -> str:
    lines = [f"**{judgement.verdict}**: {_plain(judgement.reason)}"]
    lines += [f"- assumes {_plain(assumption)}" for assumption in judgement.assumptions]
    return "\n\n".join([*lines, f"Hint: {_plain(judgement.hint)}"] if judgement.hint else lines)


def comment_on(statement: Span) -> str:
    """The comment that ends a statement's line, or else the lines of comment just above it."""
    text = statement.source.text
    beside = re.compile(r"[ \t]*(#.*)").match(text, statement.end)
    above = text[max(0, statement.start - 4 * _LONGEST) : statement.start].split("\n")[:-1]
    lines = [beside[1]] if beside else [*takewhile(lambda line: line.lstrip().startswith("#"), reversed(above))]
    return " ".join(line.strip().lstrip("# ") for line in reversed(lines))


def _described(symbol: Symbol, symbols: Symbols, analysis: Analysis) -> list[str]:
    if symbol.kind == "family":
        parameters = FAMILIES[symbol.name].parameters
        needs = [f"- {name} must be {REQUIREMENTS[kind]}" for name, kind in parameters.items() if kind in REQUIREMENTS]
        takes = ", ".join(["family, family, …"] * (symbol.name == "Mixture") + [*parameters])
        return [_code(f"{symbol.name}({takes})" if takes else symbol.name), "\n".join(needs)]
    if symbol.kind in ("variable", "column", "query"):
        return []
    span = symbols.definitions[symbol.name].span if symbol.kind == "definition" else None
    span = span or symbols.declared[symbol.name].statement.span
    parts = [_code(shorten(span.text[: 2 * _LONGEST], _LONGEST, placeholder=" …")), _plain(comment_on(span))]
    domain = analysis.joined.planner.study.domains.get(symbol.name) if analysis.joined else None
    if symbol.kind == "node" and domain and domain.kind != "unknown":
        parts.append(_plain(f"Levels: {listed(map(show_level, domain.levels))}" if domain.levels else domain.kind))
    return parts


def _code(text: str) -> str:
    """The text is one line that starts with a word, so nothing in it can end the block."""
    return f"```dcg\n{text}\n```"


def _plain(text: str) -> str:
    """Names and levels stay text, and cannot make a link or load a picture."""
    return re.sub(r"[\\`*\[\]<&~]|\b_|_\b|^[#>+-]", r"\\\g<0>", text)
