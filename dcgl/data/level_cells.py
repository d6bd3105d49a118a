"""A column's cells as named levels."""

import unicodedata
from dataclasses import replace

import numpy as np

from dcgl.data.column_text import Column, ColumnText, tidy
from dcgl.data.notation import number
from dcgl.data.sheet import plain
from dcgl.model.arithmetic import encode
from dcgl.model.domains import of_levels
from dcgl.model.printer import show_level

MIN_ROWS_PER_TEXT = 1.5
"""With fewer rows to each on average, many different texts are not taken for levels unasked. Set by judgement."""
MAX_COMPARED = 5000
"""So many levels are searched for variants of one spelling. More are serial names, and would take seconds."""


def read_levels(column: ColumnText) -> Column:
    """The cells as names: in the order of their codes or categories if the file has one, else by the alphabet."""
    if column.marks != column.marks_of_levels:
        column = replace(column, marks=column.marks_of_levels)
    values = column.per_row(encode(column.texts[place]) for place in column.present)
    levels = sorted({column.texts[place] for place in column.present})
    _warn_of_levels(column, levels[:MAX_COMPARED])
    if not levels:
        return Column(values)
    ranks: dict[str, float | None] = {tidy(level): rank for rank, level in enumerate(column.stored.order)}
    if column.labelled:
        ranks = {column.texts[place]: number(column.distinct[0][place] or "", ".") for place in column.present}
    if column.as_in_0_1 or any(ranks.get(level) is None for level in levels):
        return Column(values, of_levels(tuple(levels)))
    places, in_order = zip(*sorted((ranks[level], level) for level in levels), strict=True)
    has_codes = column.labelled and len(levels) == len(column.present)
    return Column(values, replace(of_levels(in_order), ordered=True, codes=places if has_codes else ()))


def check_few_levels(column: ColumnText, named: bool) -> None:
    """Text that is mostly different is more likely remarks, or numbers in an unknown spelling, than levels."""
    count, rows = len({column.texts[place] for place in column.present}), len(column.rows)
    if count > most_levels(rows, MIN_ROWS_PER_TEXT) and not named:
        example = column.texts[column.present[0]][:40]
        message = f'{column.name} has {count:,} different texts in {rows:,} rows, such as "{example}"'
        raise column.fault("not-levels", column.present[0], message, "if they are levels, add: ~ Categorical")


def _warn_of_levels(column: ColumnText, levels: list[str]) -> None:
    name = column.name
    if "" in levels:
        message = f"`missing` does not list the empty cell, so it is a level of {name}"
        column.warn("odd-level", message, 'add "" to the list')
    if any(plain(level) == plain(name) for level in levels) and _repeats_header(column):
        message = f"{name} has its own name as a level, in a row that repeats the header"
        column.warn("odd-level", message, "remove that row")
    first: dict[str, str] = {}
    for level in levels:
        if (twin := first.setdefault(_normalised(level), level)) != level:
            message = f"{name} has the levels {show_level(twin)} and {show_level(level)}, which are kept apart"
            column.warn("similar-levels", message, "if they mean the same, spell them alike in the table")


def _repeats_header(column: ColumnText) -> bool:
    rows, columns = column.rows, column.sheet.columns
    for name, stored in columns.items():
        texts, index = stored.texts(rows)
        rows = rows[np.array([plain(text) == plain(name) for text in texts], dtype=bool)[index]]
    return len(columns) > 1 and len(rows) > 0


def most_levels(rows: int, rows_per_level: float) -> float:
    """How many different texts or dates so many rows can hold, for each to count as one that repeats.

    This is a heuristic, which allows any 20 levels.
    """
    return max(20, rows / rows_per_level)


def _normalised(level: str) -> str:
    """A key that typing variants of a level share: it ignores case, width, spaces, unseen marks and a final stop."""
    folded = unicodedata.normalize("NFKC", level).casefold()
    return "".join(letter for letter in folded if letter.isprintable() and letter != " ").rstrip(".")
