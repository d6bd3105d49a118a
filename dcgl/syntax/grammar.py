"""The Lark parser. To work out its tables takes longer than all the rest of a check, so they are shipped as JSON."""

import json
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any
from zlib import crc32

import lark
from lark.grammar import Rule
from lark.lexer import TerminalDef

FOLDER = Path(import_module("dcgl.grammar").__path__[0])
TABLES = FOLDER / "dcg.tables.json"
STARTS = ["statement", "question", "expr", "assignments", "option"]


@cache
def grammar() -> lark.Lark:
    """From the shipped tables, unless they were made from another grammar or by another release of Lark."""
    tables = shipped_tables()
    return lark.Lark.load(tables) if tables["made_from"] == origin() else built()


def built() -> lark.Lark:
    return lark.Lark(_text(), parser="lalr", start=STARTS, propagate_positions=True)


def origin() -> dict[str, Any]:
    return {"grammar": crc32(f"{STARTS}{_text()}".encode()), "lark": lark.__version__.rpartition(".")[0]}


def shipped_tables() -> dict[str, Any]:
    tables = json.loads(TABLES.read_bytes())
    table = tables["data"]["parser"]["parser"]
    table["tokens"] = _numbered(table["tokens"])
    table["states"] = {int(state): _numbered(actions) for state, actions in table["states"].items()}
    return tables | {"memo": _numbered(tables["memo"])}


def tables_as_json() -> str:
    data, memo = built().memo_serialize([TerminalDef, Rule])
    return json.dumps({"made_from": origin(), "data": data, "memo": memo}, separators=(",", ":")) + "\n"


def _text() -> str:
    return (FOLDER / "dcg.lark").read_text(encoding="utf-8")


def _numbered(entries: dict[str, Any]) -> dict[int, Any]:
    """JSON has made text of these keys."""
    return dict(zip(map(int, entries), entries.values(), strict=True))
