"""The files that `run` writes: a table and a plot for each answer, and the report."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from dcgl.cli.output import failing_to_write, write_bytes, writing
from dcgl.planner.answer import AnswerData
from dcgl.report.summary import Report
from dcgl.store.reruns import paths_in

if TYPE_CHECKING:
    from dcgl.model.build import Program

_DEVICES = re.compile(r"con|prn|aux|nul|(com|lpt)\d", re.IGNORECASE)
"""Names that Windows keeps for itself, whatever the suffix."""


def write_pictures(report: Report, program: "Program", data: Path | None, out: Path | None, page: Path | None) -> None:
    """`data` is the table that was given in place of the model's."""
    if out:
        read = paths_in([data, program.graph.data, program.every_query])
        _write_answers(report.answers, out, [path for path in read if path.exists()])
    if page:
        from dcgl.report.page import page as html

        write_bytes(html(report, program).encode(), page)


def _write_answers(answers: list[AnswerData], folder: Path, kept: list[Path]) -> None:
    """No `kept` table is replaced. An answer without numbers gets files only to replace those of an earlier run."""
    from dcgl.data.writing import write_csv
    from dcgl.report.plots import image, plot
    from dcgl.report.publication import latex, markdown, results_table

    def is_kept(stem: str) -> bool:
        table = folder / f"{stem}.csv"
        return table.exists() and any(map(table.samefile, kept))

    def write_tables(of: list[AnswerData], stem: str) -> None:
        table = results_table(of)
        write_bytes(markdown(table).encode(), folder / f"{stem}.md")
        write_bytes(latex(table).encode(), folder / f"{stem}.tex")

    with failing_to_write(folder):
        folder.mkdir(parents=True, exist_ok=True)
    *names, name_of_all = file_names([*(answer.name for answer in answers), "answers"])
    for answer, name in zip(answers, names, strict=True):
        stem = f"{name}.answer" if is_kept(name) else name
        if answer.results or all((folder / f"{stem}.{kind}").exists() for kind in ("csv", "svg", "png")):
            figure = plot(answer)
            for kind in ("svg", "png"):
                write_bytes(image(figure, kind), folder / f"{stem}.{kind}")
            with writing(folder / f"{stem}.csv") as file:
                write_csv(answer.columns(), file)
            write_tables([answer], stem)
    if len(answers) > 1:
        write_tables(answers, name_of_all)


def file_names(names: Iterable[str]) -> Iterator[str]:
    """For each name a different one that any file system takes, even one that ignores case."""
    taken: set[str] = set()
    for name in names:
        stem = re.sub(r"[^\w-]+", "_", unicodedata.normalize("NFC", name))[:50].lstrip("-") or "_"
        stem = unique = f"{stem}_" if _DEVICES.fullmatch(stem) else stem
        number = 1
        while unique.casefold() in taken:
            unique = f"{stem}-{(number := number + 1)}"
        taken.add(unique.casefold())
        yield unique
