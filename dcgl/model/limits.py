"""How large a model may grow as its ranges, groups and definitions are written out."""

from contextlib import suppress
from dataclasses import dataclass

from dcgl.diagnostics import DcglError, Diagnostic, Halt, Log, Span, error
from dcgl.model.scope import MAX_NAMES, numbers_in_range
from dcgl.syntax.parser import MAX_DEPTH
from dcgl.syntax.tree import Syntax

MAX_WORDS = 5_000_000
MAX_TERMS = 1_000_000
MAX_EXPANDED = 30_000
"""Limits on one expression: its terms, and those of them that come out of definitions."""
MAX_ALL_TERMS = 3_000_000
MAX_ALL_EXPANDED = 300_000
"""Limits on all the expressions of a model together."""

_DECLARING = ("node", "latent", "param", "broken")


@dataclass
class Tally:
    """The terms made so far: in the expression that is being read, and in the whole model."""

    depth: int = 0
    size: int = 0
    expanded: int = 0
    all_terms: int = 0
    all_expanded: int = 0

    def spend(self, terms: int, span: Span, log: Log, expanded: bool = False) -> None:
        self.size += terms
        self.expanded += terms * expanded
        check_depth(self.depth, span)
        if self.size > MAX_TERMS:
            raise error("limit", span, f"this expression has more than {MAX_TERMS:,} terms")
        if self.expanded > MAX_EXPANDED:
            raise error("limit", span, f"this expands to more than {MAX_EXPANDED:,} terms")
        self.count(terms, span, log, expanded)

    def count(self, terms: int, span: Span, log: Log, expanded: bool = False) -> None:
        """Add to the model's totals alone."""
        self.all_terms += terms
        self.all_expanded += terms * expanded
        if self.all_terms > MAX_ALL_TERMS or self.all_expanded > MAX_ALL_EXPANDED:
            limits = f"{MAX_ALL_TERMS:,} terms, of which {MAX_ALL_EXPANDED:,} from definitions and named queries"
            raise Halt(*log, Diagnostic("limit", span, f"here the model passes its limit of {limits}"))


def check_depth(depth: int, span: Span) -> None:
    if depth > MAX_DEPTH:
        raise error("limit", span, f"this expands to an expression more than {MAX_DEPTH} deep")


def check_size(statements: list[Syntax]) -> None:
    """The names and words are counted without writing them out."""
    names = 0
    for statement in statements:
        names += _declares(statement)
        if names > MAX_NAMES:
            raise error("limit", statement.span, f"a model may declare at most {MAX_NAMES:,} names")

    groups = {line.children[0].text: line.children[1] for line in statements if line.kind == "group"}
    sizes: dict[str, int] = {}

    def size(syntax: Syntax, depth: int = 0) -> int:
        if syntax.kind == "name" and syntax.text in groups and depth <= MAX_DEPTH:
            if syntax.text not in sizes:
                sizes[syntax.text] = 1  # a group that holds itself is reported elsewhere
                sizes[syntax.text] = min(names, sum(size(member, depth + 1) for member in groups[syntax.text].children))
            return sizes[syntax.text]
        if syntax.kind == "range" or not syntax.children:
            return _length(syntax)
        return sum([size(child, depth) for child in syntax.children])

    words = 0
    for statement in (line for line in statements if line.children):
        before = 0  # what follows a list of names holds for each of them
        for part in statement.children:
            words += (length := size(part)) * max(1, before)
            before += length * (part.kind in ("names", "joint"))
        if words > MAX_WORDS:
            message = f"with its ranges and groups written out, the model has over {MAX_WORDS:,} words by this line"
            raise error("limit", statement.span, message)


def _declares(statement: Syntax) -> int:
    if statement.kind not in _DECLARING:
        return statement.kind in ("deterministic", "policy", "group", "query")
    names = statement if statement.kind == "broken" else statement.children[0]
    return sum(map(_length, (names.children[0] if names.kind == "joint" else names).children))


def _length(item: Syntax) -> int:
    """A faulty range counts as 1, and is reported where it is read."""
    if item.kind == "range":
        with suppress(DcglError):
            return len(numbers_in_range(item)[1])
    return 1
