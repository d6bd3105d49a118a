"""Writes the files that follow from dcg.lark and the table of families: python -m dcgl.grammar.generate"""

import json
from collections.abc import Iterable
from pathlib import Path

from dcgl.families import EVENT, FAMILIES
from dcgl.syntax.grammar import FOLDER, TABLES, origin, shipped_tables, tables_as_json
from dcgl.syntax.highlight import RULES
from dcgl.syntax.statements import KEYWORDS
from dcgl.syntax.words import BUILT_INS, CONNECTIVES, CONSTANTS, PREFIXES

NOTICE = "Written by `python -m dcgl.grammar.generate`. Do not edit."


def textmate() -> str:
    patterns = [
        {"match": f"{rule.before}({rule.pattern}){rule.after}", "captures": {"1": {"name": f"{rule.scope}.dcg"}}}
        for rule in RULES
    ]
    grammar = {"comment": NOTICE, "name": "dcg", "scopeName": "source.dcg", "fileTypes": ["dcg"], "patterns": patterns}
    return json.dumps(grammar, indent=2) + "\n"


def vim() -> str:
    """The same rules in Vim's patterns. Where two match at one place, Vim takes the later."""

    def one_of(words: Iterable[str]) -> str:
        return f"%({'|'.join(words)})>"

    name = r"\K\k*"
    after_value = r"""%(\k|[)\]"'`])@4<=\s*"""
    before_value = r"\s+%([^ \t#=,<>!~|)\]*/+^])@=%(-[ \t>-])@!"
    groups = [
        ("Delimiter", "Delimiter", r"[()\[\],.]"),
        ("Operator", "Operator", r"\<-\>?|-[>-]|\.\.|[=!<>]\=|[-+*/^=<>|~@]"),
        ("Name", "", rf"{name}|`[^`]+`"),
        ("Call", "Function", rf"{name}\(@="),
        ("Family", "Type", one_of([*FAMILIES, EVENT])),
        ("BuiltIn", "Special", one_of(BUILT_INS) + r"%(\s*\()@="),
        ("Number", "Number", r"%(\d+%(\.\d+)?|\.\d+)%([eE][+-]?\d+)?"),
        ("String", "String", r""""[^"]*"|'[^']*'"""),
        ("Comment", "Comment", "#.*"),
        ("Constant", "Boolean", one_of(CONSTANTS)),
        ("Keyword", "Keyword", rf"{one_of(PREFIXES)}\s*"),
        ("Keyword", "Keyword", rf"{after_value}{one_of(CONNECTIVES)}\s*"),
        ("Keyword", "Keyword", rf"^\s+{one_of(CONNECTIVES)}{before_value}"),
        ("Statement", "Statement", rf"^\s*{one_of(KEYWORDS)}{before_value}"),
    ]
    lines = [
        f'" {NOTICE}',
        'if exists("b:current_syntax")\n  finish\nendif\n',
        "syntax iskeyword @,48-57,_,192-255",
        *(rf"syntax match dcg{group} ;\v{pattern};" for group, _, pattern in groups),
        "",
        *dict.fromkeys(f"highlight default link dcg{group} {link}" for group, link, _ in groups if link),
        '\nlet b:current_syntax = "dcg"\n',
    ]
    return "\n".join(lines)


def editor_grammars() -> dict[Path, str]:
    return {FOLDER / "vscode" / "dcg.tmLanguage.json": textmate(), FOLDER / "vim" / "syntax" / "dcg.vim": vim()}


if __name__ == "__main__":
    for path, text in editor_grammars().items():
        path.write_text(text, encoding="utf-8", newline="\n")
    # Lark numbers its states anew in each process, so tables that are up to date are left alone.
    if shipped_tables()["made_from"] != origin():
        TABLES.write_text(tables_as_json(), encoding="utf-8", newline="\n")
