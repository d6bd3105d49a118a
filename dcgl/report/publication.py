"""Answers as a table for a paper, in Markdown or LaTeX. Users' text is escaped, so that it is set as it was written."""

import re
import unicodedata
from collections.abc import Iterable, Iterator

from dcgl.planner.answer import AnswerData
from dcgl.report.tables import TextTable, answer_table, estimate_cells, numbers_of, printable, show_p_value, show_point
from dcgl.report.wording import stated

MAX_POINTS = 1000
"""The most lines for one answer. No paper holds more, and the CSV file has them all."""

_MARKDOWN_SYNTAX = re.compile(r"[\\`*_\[\]<>|&$~#!^@]")
# pdfLaTeX stops at these, and the default font of the other engines leaves them out.
_GREEK = {
    letter: unicodedata.name(letter).split()[-1].replace("LAMDA", "LAMBDA") for letter in "αβγδεζηθικλμνξπρστυφχψω"
}
_IN_MATH_MODE = (
    {letter: name.lower() for letter, name in _GREEK.items()}
    | {letter: _GREEK[letter.lower()].title() for letter in "ΓΔΘΛΞΠΣΥΦΨΩ"}
    | {"ς": "varsigma", "~": "sim", "≤": "leq", "≥": "geq", "≠": "neq", "≈": "approx", "∞": "infty"}
)
_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "#$%&_{}"}
    | {"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", '"': r"\texttt{\char34}", "`": r"\textasciigrave{}"}
    # After the end of a line, a bracket or a star would be read as its option.
    | {"[": "{[}", "]": "{]}", "*": "{*}", "-": "-{}"}
    | {character: f"$\\{name}$" for character, name in _IN_MATH_MODE.items()}
    | dict(zip("ΑΒΕΖΗΙΚΜΝΟΡΤΧο", "ABEZHIKMNOPTXo", strict=True))  # TeX has no commands for Greek that looks Latin.
    | {"−": "$-$"}
)
_FIGURES = re.compile(r"[-\[\d<][-\[\]\d.,<e+ ]*")


def results_table(answers: Iterable[AnswerData]) -> TextTable:
    """A line for each point of each answer. A sample alone is summarised, and beside other answers it is left out."""
    answers = list(answers)
    numeric = [answer for answer in answers if not (answer.results and answer.results[0].samples)]
    if len(answers) == 1 and not numeric:
        return answer_table(answers[0])
    levels = {answer.level for answer in numeric}
    interval = f"{min(levels) * 100:g}% interval" if len(levels) == 1 else "interval"
    lines = [line for answer in numeric for line in _lines(answer, len(levels) > 1)]
    notes = [
        f"{answer.name}: the first {MAX_POINTS:,} of {len(answer.results):,} points."
        for answer in numeric
        if len(answer.results) > MAX_POINTS
    ]
    assuming: dict[tuple[str, ...], list[str]] = {}
    for answer in numeric:
        assuming.setdefault(answer.assumptions, []).append(answer.name)
    notes += [
        f"{', '.join(names)} {'assumes' if len(names) == 1 else 'assume'} {'; '.join(stated(assumptions))}."
        for assumptions, names in assuming.items()
        if assumptions
    ]
    headers = ["query", "at", "estimate", "bounds", interval, "level", "p", "verdict", "flags"]
    return TextTable.of(headers, lines, notes)


def _lines(answer: AnswerData, with_level: bool) -> Iterator[list[str]]:
    if not answer.results:
        yield [answer.name, *[""] * 6, answer.verdict, ""]
    results = answer.results[:MAX_POINTS]
    number = numbers_of(results)
    for result in results:
        yield [
            answer.name,
            show_point(result.at),
            *estimate_cells(result, number),
            f"{answer.level * 100:g}%" if with_level and result.interval else "",
            show_p_value(result.p_value),
            answer.verdict,
            ", ".join(result.flags),
        ]


def markdown(table: TextTable) -> str:
    """A pipe table, as GitHub and Pandoc read it."""

    def escaped(text: str) -> str:
        return text if _FIGURES.fullmatch(text) else _MARKDOWN_SYNTAX.sub(r"\\\g<0>", _in_one_line(text))

    cells = [[*map(escaped, line)] for line in (table.headers, *table.lines)]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, [("-" * width)[:-1] + "-:"[right] for width, right in zip(widths, table.numeric, strict=True)])
    rows = [
        " | ".join(
            cell.rjust(width) if right else cell.ljust(width)
            for cell, width, right in zip(line, widths, table.numeric, strict=True)
        )
        for line in cells
    ]
    return "".join(f"| {row} |\n" for row in rows) + "".join(f"\nNote: {escaped(note)}\n" for note in table.notes)


def latex(table: TextTable) -> str:
    """A `tabular` that needs no package, for \\input."""

    def escaped(text: str) -> str:
        if _FIGURES.fullmatch(text):
            return "{" + text.replace("-", "$-$").replace("<", "$<$") + "}"
        return _in_one_line(text).translate(_LATEX)

    head, *body = (" & ".join(map(escaped, line)) + r" \\" for line in (table.headers, *table.lines))
    columns = "".join("r" if right else "l" for right in table.numeric) or "l"
    lines = [rf"\begin{{tabular}}{{{columns}}}", r"\hline", head, r"\hline", *body, r"\hline", r"\end{tabular}"]
    lines += [rf"\par{{\footnotesize {escaped(note)}\par}}" for note in table.notes]
    return "\n".join(lines) + "\n"


def _in_one_line(text: str) -> str:
    """Without invisible characters, and with each accent joined to its letter, as pdfLaTeX needs."""
    text = re.sub(r"[\u200b\u2060\ufeff]", "", unicodedata.normalize("NFC", text))
    return printable(re.sub(r"[\t\r\n\u2000-\u200a\u2028\u2029\u202f]", " ", text))
