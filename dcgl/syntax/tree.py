"""The syntax tree."""

from dataclasses import dataclass

from dcgl.diagnostics import Span


@dataclass(frozen=True, eq=False)
class Syntax:
    """A rule of the grammar with its children, or a word with its text.

    `kind` is the rule's or terminal's name in lower case. The text of a name or a string is without its quotes.
    """

    kind: str
    children: tuple["Syntax", ...]
    span: Span
    text: str = ""

    @property
    def shape(self) -> tuple[object, ...]:
        """The tree without its spans, to compare with another."""
        return self.kind, self.text, *(child.shape for child in self.children)

    def part(self, kind: str) -> "Syntax | None":
        return next(iter(self.parts(kind)), None)

    def parts(self, kind: str) -> list["Syntax"]:
        return [child for child in self.children if child.kind == kind]
