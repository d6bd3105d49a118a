"""The language's words, as the grammar has them."""

import re

from dcgl.syntax.grammar import grammar
from dcgl.syntax.statements import KEYWORDS

_PATTERNS = {terminal.name: terminal.pattern.value for terminal in grammar().terminals}


def _called(*terminals: str) -> tuple[str, ...]:
    """The words of terminals that stand before a bracket."""
    return tuple(word for name in terminals for word in re.findall(r"\w+", _PATTERNS[name].partition("(?=")[0]))


SPELLINGS = {name: match[1] for name, pattern in _PATTERNS.items() if (match := re.fullmatch(r"(\w+)\\b", pattern))}
"""Each keyword, by its terminal."""

CONSTANTS = ("true", "false")
PREFIXES = ("if", "not")
CONNECTIVES = tuple(sorted(set(SPELLINGS.values()) - {*KEYWORDS, *CONSTANTS, *PREFIXES}))
"""The keywords that follow a value. Anywhere else they are names."""
BUILT_INS = _called("MEASURE", "FUNCTION", "_DO")
