"""Errors and warnings as data: what is wrong, where in the model, and what to try."""

import re
import unicodedata
from bisect import bisect
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Literal

MAX_ERRORS = 250
MAX_CHOICES = 1000
"""Among more names than this, only those next to a misspelt one in the alphabet are compared with it."""

_NAME = re.compile(r"[^\W\d].*|`.*`")


@dataclass(frozen=True)
class Source:
    """The text of a model, and the name that messages give it."""

    name: str
    text: str = field(repr=False)

    @property
    def span(self) -> "Span":
        return Span(self, 0, len(self.text))


@dataclass(frozen=True)
class Span:
    """A stretch of a source, by character offsets."""

    source: Source
    start: int = 0
    end: int = 0

    @property
    def text(self) -> str:
        return self.source.text[self.start : self.end]

    @property
    def line(self) -> int:
        return self.source.text.count("\n", 0, self.start) + 1

    @property
    def column(self) -> int:
        return self.start - self.source.text.rfind("\n", 0, self.start)


@dataclass(frozen=True)
class Cell:
    """A place in a table. Rows are numbered as a spreadsheet shows them, the header included."""

    file: str
    row: int | None = None
    column: str | None = None

    def __str__(self) -> str:
        row = f", row {self.row}" if self.row is not None else ""
        return self.file + row + (f", column {self.column}" if self.column is not None else "")


@dataclass(frozen=True)
class Diagnostic:
    code: str
    span: Span
    message: str
    hint: str | None = None
    cell: Cell | None = None
    severity: Literal["error", "warning"] = "error"

    @property
    def notes(self) -> list[str]:
        return [f"{label}: {note}" for label, note in [("data", self.cell), ("hint", self.hint)] if note]

    def __str__(self) -> str:
        span = self.span
        line = span.source.text.split("\n")[span.line - 1].replace("\t", " ")
        start = span.column - 1
        cut = max(0, start - 80)
        line, start = line[cut : start + 120], start - cut
        gutter = " " * len(str(span.line))
        carets = "^" * max(1, width(line[start : start + span.end - span.start]))
        lines = [
            f"{self.severity}[{self.code}]: {self.message}",
            f"{gutter}--> {span.source.name}:{span.line}:{span.column}",
            f"{span.line} | {line}",
            f"{gutter} | {' ' * width(line[:start])}{carets}",
        ]
        if not span.source.text:  # a table, or a file that could not be read: there is no line to show
            del lines[1:]
        return "\n".join(lines + [f"{gutter} = {note}" for note in self.notes])


def width(text: str) -> int:
    """How many places the text takes in a terminal."""
    if text.isascii():
        return len(text)
    return sum(1 + (unicodedata.east_asian_width(char) in "WF") for char in text if not unicodedata.combining(char))


class DcglError(Exception):
    """Mistakes in a model, its data or a query. `diagnostics` lists them all."""

    def __init__(self, *diagnostics: Diagnostic) -> None:
        super().__init__(*diagnostics)
        self.diagnostics = list(diagnostics)

    def __str__(self) -> str:
        return "\n\n".join(map(str, self.diagnostics))


class Halt(DcglError):
    """There is no use in looking for more mistakes, so no log catches this. It holds those found so far."""


def error(code: str, span: Span, message: str, hint: str | None = None, cell: Cell | None = None) -> DcglError:
    return DcglError(Diagnostic(code, span, message, hint, cell))


class Log:
    """Gathers diagnostics, so that one run reports every mistake. One place gets one error of each kind."""

    def __init__(self) -> None:
        self._seen: dict[Hashable, Diagnostic] = {}
        self._errors = 0

    def __iter__(self) -> Iterator[Diagnostic]:
        return iter(sorted(self._seen.values(), key=lambda each: (each.span.source.name, each.span.start)))

    @property
    def failed(self) -> bool:
        return self._errors > 0

    def add(self, *diagnostics: Diagnostic) -> None:
        for diagnostic in diagnostics:
            key = (diagnostic.code, diagnostic.span, diagnostic.cell) if diagnostic.severity == "error" else diagnostic
            self._errors += diagnostic.severity == "error" and key not in self._seen
            if self._errors > MAX_ERRORS:
                message = f"there are over {MAX_ERRORS} errors, and no more are looked for"
                raise Halt(*self, Diagnostic("limit", diagnostic.span, message))
            self._seen.setdefault(key, diagnostic)

    def error(self, code: str, span: Span, message: str, hint: str | None = None, cell: Cell | None = None) -> None:
        self.add(Diagnostic(code, span, message, hint, cell))

    def warn(self, code: str, span: Span, message: str, hint: str | None = None, cell: Cell | None = None) -> None:
        self.add(Diagnostic(code, span, message, hint, cell, "warning"))

    @contextmanager
    def catching(self) -> Iterator[None]:
        """Record an error raised in the block, and go on after it."""
        try:
            yield
        except Halt:
            raise
        except DcglError as failure:
            self.add(*failure.diagnostics)

    def stop_if_failed(self) -> None:
        if self.failed:
            raise DcglError(*self)


def nearest(word: str, choices: Iterable[str], show: Callable[[str], str] = str) -> str | None:
    """A hint that offers the choice most like a misspelt word, if any is like it."""
    by_case = {choice.casefold(): choice for choice in choices}
    names, word = sorted(by_case), word.casefold()
    start = max(0, bisect(names, word) - 50)
    matches = get_close_matches(word[:200], names if len(names) <= MAX_CHOICES else names[start : start + 100], 1, 0.6)
    return f"did you mean {show(by_case[matches[0]])}?" if matches else None


def in_natural_order(words: Iterable[str]) -> list[str]:
    """The words, with x2 before x10 in each stretch of names that goes by the alphabet. Any other order stays."""
    stretches: list[list[str]] = []
    for word in words:
        if stretches and stretches[-1][-1] < word and all(map(_NAME.fullmatch, (stretches[-1][-1], word))):
            stretches[-1].append(word)
        else:
            stretches.append([word])
    return [word for stretch in stretches for word in sorted(stretch, key=natural_key)]


def natural_key(word: str) -> str:
    """Sorts x2 before x10."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), word)


def listed(words: Iterable[str], most: int = 12, as_given: bool = False) -> str:
    """The words as a comma-separated list, cut short if there are many; in natural order, unless `as_given`."""
    every = list(words) if as_given else in_natural_order(words)
    return ", ".join(every[:most]) + (f" and {len(every) - most} more" if len(every) > most else "")
