"""How large a model is once its ranges and groups are written out. This is counted without writing them out."""

from contextlib import suppress

from dcgl.diagnostics import DcglError, error
from dcgl.model.scope import MAX_NAMES, numbers_in_range
from dcgl.syntax.parser import MAX_DEPTH
from dcgl.syntax.tree import Syntax

MAX_WORDS = 5_000_000

_DECLARING = ("node", "latent", "param", "broken")


def check_bulk(statements: list[Syntax]) -> None:
    names = 0
    for statement in statements:
        names += _declares(statement)
        if names > MAX_NAMES:
            raise error("limit", statement.span, f"a model may declare at most {MAX_NAMES:,} names")

    groups = {each.children[0].text: each.children[1] for each in statements if each.kind == "group"}
    sizes: dict[str, int] = {}

    def size(syntax: Syntax, depth: int = 0) -> int:
        if syntax.kind == "name" and syntax.text in groups and depth <= MAX_DEPTH:
            if syntax.text not in sizes:
                sizes[syntax.text] = 1  # a group that holds itself is reported elsewhere
                sizes[syntax.text] = min(names, sum(size(each, depth + 1) for each in groups[syntax.text].children))
            return sizes[syntax.text]
        if syntax.kind == "range" or not syntax.children:
            return _length(syntax)
        return sum([size(child, depth) for child in syntax.children])

    words = 0
    for statement in (each for each in statements if each.children):
        before = 0  # what follows a list of names holds for each of them
        for part in statement.children:
            words += (own := size(part)) * max(1, before)
            before += own * (part.kind in ("names", "joint"))
        if words > MAX_WORDS:
            message = f"with its ranges and groups written out, the model has over {MAX_WORDS:,} words by this line"
            raise error("limit", statement.span, message)


def _declares(statement: Syntax) -> int:
    if statement.kind not in _DECLARING:
        return statement.kind in ("deterministic", "group", "query")
    names = statement if statement.kind == "broken" else statement.children[0]
    return sum(map(_length, (names.children[0] if names.kind == "joint" else names).children))


def _length(item: Syntax) -> int:
    """A faulty range counts as 1, and is reported where it is read."""
    if item.kind == "range":
        with suppress(DcglError):
            return len(numbers_in_range(item)[1])
    return 1
