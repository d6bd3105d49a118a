"""An answer as users get it: one that prints, plots and shows itself in a notebook. Each loads its code on use."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from dcgl.planner.answer import AnswerData

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


class Answer(AnswerData):
    """A query's verdict and its results. For a swept query, `value` and its like are lists, one entry to a point."""

    def plot(self, ax: "Axes | None" = None) -> "Figure":
        """A matplotlib figure that suits the shape of the results. Given `ax`, it is drawn there."""
        from dcgl.report.plots import plot

        return plot(self, ax)

    def to_markdown(self) -> str:
        """Its results as a table for a paper."""
        return Answers({self.name: self}).to_markdown()

    def to_latex(self) -> str:
        """Its results as a LaTeX `tabular`."""
        return Answers({self.name: self}).to_latex()

    def __str__(self) -> str:
        from dcgl.report.printing import as_text

        return as_text(self)

    def _repr_html_(self) -> str:
        return Answers({self.name: self})._repr_html_()


class Answers(dict[str, Answer]):
    """Answers by name, which a notebook shows."""

    @classmethod
    def of(cls, answers: Iterable[AnswerData]) -> "Answers":
        return cls({answer.name: Answer(**vars(answer)) for answer in answers})

    def to_markdown(self) -> str:
        """All their results as one table for a paper."""
        from dcgl.report.publication import markdown, results_table

        return markdown(results_table(self.values()))

    def to_latex(self) -> str:
        """All their results as one LaTeX `tabular`."""
        from dcgl.report.publication import latex, results_table

        return latex(results_table(self.values()))

    def _repr_html_(self) -> str:
        from dcgl.report.page import answers_html

        return answers_html(self.values())
