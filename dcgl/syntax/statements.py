"""Where statements begin and end."""

import re

KEYWORDS = (
    "data", "node", "latent", "group", "confounder", "edge", "forbid", "tiers", "param", "set", "query", "def",
    "import", "assert", "assume", "policy",
)  # fmt: skip
QUOTES = r"""`[^`\n]*`|"[^"\n]*"|'[^'\n]*'"""
_COMMENT = re.compile(rf"{QUOTES}|(#[^\n]*)")
_LANDMARK = re.compile(rf"{QUOTES}|(?P<opening>[(\[])|(?P<closing>[)\]])|\n(?P<indent>[^\S\n]*)(?=\S)")
_OPENING_LINE = re.compile(rf"\n[^\S\n]*(?:{'|'.join(KEYWORDS)})[ \t]+[\w`\"']")


def blank_comments(text: str) -> str:
    """The text with spaces in place of its comments, so that offsets stay as they are."""
    return _COMMENT.sub(lambda match: " " * len(match[1]) if match[1] else match[0], text)


def statement_end(text: str, start: int, margin: int) -> int:
    """The end of the statement at `start`: the first line break outside brackets that no deeper line follows."""
    depth = 0
    for match in _LANDMARK.finditer(text, start):
        depth += bool(match["opening"]) - bool(match["closing"])
        if match["indent"] is not None and depth <= 0 and len(match["indent"]) <= margin:
            return match.start()
    return len(text)


def bracket_past(text: str, most: int) -> int | None:
    """The first bracket that makes more than so many open at once."""
    depth = 0
    for match in _LANDMARK.finditer(text) if len(text) > most else ():
        depth += bool(match["opening"]) - bool(match["closing"])
        if depth > most:
            return match.start()
    return None


def swallowed_statement(text: str, start: int, end: int) -> int | None:
    """The first later line in a faulty statement that looks like a statement of its own."""
    match = _OPENING_LINE.search(text, start, end)
    return match.start() if match else None
