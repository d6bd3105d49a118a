"""Verdicts, assumptions and results in plain words, for a reader who has not read the manual."""

from collections.abc import Sequence

from dcgl.diagnostics import listed, natural_key
from dcgl.planner.answer import AnswerData
from dcgl.report.tables import has_only_bounds, in_figures, numbers_of, show_cell

MAX_NAMED = 4
"""How many nodes with missing cells are named beside an answer. The JSON has them all."""

VERDICTS = {
    "specified": "The model gives this answer by itself. Nothing was learned from data, so it is as true as the model.",
    "identified": "If the graph is right, the data determines this answer.",
    "assumed": "The data alone does not determine this answer. It holds if the graph and these assumptions are right.",
    "bounded": "The data does not determine this answer, but confines it. More rows would not close the bounds.",
    "refused": "No number is given, because none could be trusted.",
}

_ASSUMPTIONS = {
    "kept noise": "A case that is high for its circumstances would have been as high in others. No data can test this.",
    "missing at random": "Whether a cell is missing depends on what was recorded, and not on the missing value itself.",
    "independent censoring": "Among like cases, those whose follow-up ended early would have fared as the others did.",
    "censoring: whether": "Among units with like histories, those that dropped out would have fared as the others did.",
    "linear(": "One more unit of the cause adds the same amount to the effect, for everyone and at every level.",
    "monotone(": "Raising the first never lowers the second, for anyone.",
    "continuous(": "Nothing but the treatment jumps at the threshold. Units cannot choose their side of it.",
    "parallel(": "Untreated, the treated units would have changed as the others did. Only earlier periods can test it.",
    "synthetic(": "Untreated, a treated unit would have gone on following the mix of others that it followed before.",
    "no overfitting": "A rule looks better on the rows that chose it, and here no other rows have checked it.",
    "like noise": "So few treated units cannot show their own noise, so the interval takes that of the untreated.",
    "common trend": "These groups may differ in level. Had they differed in trend too, nothing could show the effect.",
    "model:": "Other hidden causes could fit the data as well as the fitted ones, and give another answer.",
    "extrapolation": "The data has few cases like those asked about, so the fitted shape is carried beyond it.",
    "range:": "No case would have had a value that no row has. If one could, the bounds are too narrow.",
    "independent inputs": "These have no common cause, and neither causes the other.",
}

_JARGON = {
    "is a hedge": "Something unobserved moves both cause and effect, and nothing observed separates the two.",
    "recanting": "It asks for one node to act as if it had two values at once.",
    "positivity fails": "No row can show the combination that it asks about.",
    "adjust for": "Cases that are alike in these are compared, and the comparisons averaged.",
}


def jargon(reason: str) -> str:
    """What a technical term in a verdict's reason means, if it has one."""
    return next((words for term, words in _JARGON.items() if term in reason), "")


def gloss(assumption: str) -> str:
    """What an assumption means, or nothing."""
    return next((words for start, words in _ASSUMPTIONS.items() if assumption.startswith(start)), "")


def stated(assumptions: Sequence[str]) -> list[str]:
    """The assumptions for a reader. If many nodes have missing cells, they share a line."""
    start = "missing at random: "
    nodes = [assumption.removeprefix(start) for assumption in assumptions if assumption.startswith(start)]
    if len(nodes) <= MAX_NAMED:
        return list(assumptions)
    others = [assumption for assumption in assumptions if not assumption.startswith(start)]
    return [*others, start + listed(sorted(nodes, key=natural_key), MAX_NAMED, as_given=True)]


def gist(answer: AnswerData) -> str:
    """The result in a few characters."""
    if not answer.results:
        return "no number"
    result, count = answer.results[0], len(answer.results)
    if result.samples:
        return f"{count * len(next(iter(result.samples.values()))):,} draws"
    if count > (1 if answer.verdict == "bounded" else 3):
        return f"{count:,} points"
    number = numbers_of(answer.results)
    if count > 1:
        return "; ".join(
            f"{number(point.value)} at {', '.join(map(show_cell, point.at.values()))}" for point in answer.results
        )
    if has_only_bounds(result):
        return "between " + " and ".join(map(number, result.bounds or ()))
    return in_figures(result, number)
