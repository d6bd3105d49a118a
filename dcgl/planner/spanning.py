"""One answer from those under each orientation of the open edges."""

from dataclasses import replace
from math import inf
from typing import TypeVar

from dcgl.identify.verdict import STRONGEST_FIRST
from dcgl.planner.answer import AnswerData
from dcgl.planner.estimand import Estimand
from dcgl.planner.orientations import arrows_in_words
from dcgl.planner.results import Interval, Result, Results

MOST_NAMED = 4
"""With more orientations, the reason does not list the value under each."""

AnyAnswer = TypeVar("AnyAnswer", bound=AnswerData)


def spanning(estimand: Estimand, answers: list[AnyAnswer]) -> AnyAnswer:
    """Orientations that should agree, but whose values the data sets apart, give bounds as well."""
    cases = [f"if {arrows_in_words(oriented.directions)}" for oriented in estimand.orientations]
    for case, answer in zip(cases, answers, strict=True):
        if answer.verdict == "refused":
            return replace(answer, reason=f"{case}, as the model allows, then {answer.reason}")
    judgement = estimand.judgement
    points = list(zip(*(answer.results for answer in answers), strict=True))
    verdict = max((judgement.verdict, *(answer.verdict for answer in answers)), key=STRONGEST_FIRST.index)
    reason = judgement.reason
    if verdict != "bounded" and any(map(_clash, points)):
        verdict, reason = "bounded", "the orientations make different claims about the data, and give different values"
    if verdict == "bounded" and len(points) == 1 and len(answers) <= MOST_NAMED:
        reason += ": " + ", ".join(f"{_shown(result)} {case}" for case, result in zip(cases, points[0], strict=True))
    assumptions = [*judgement.assumptions, *(claim for answer in answers for claim in answer.assumptions)]
    estimators = {name for answer in answers if answer.estimator for name in answer.estimator.split(", ")}
    return replace(
        answers[0],
        estimator=", ".join(sorted(estimators)) or None,
        verdict=verdict,
        reason=reason,
        assumptions=tuple(dict.fromkeys(assumptions)),
        hint=judgement.hint,
        culprit=judgement.culprit,
        results=Results.of(_merged(results, verdict == "bounded") for results in points),
        diagnostics=tuple({note.code: note for answer in answers for note in answer.diagnostics}.values()),
    )


def _ends(result: Result) -> Interval:
    return (result.value, result.value) if isinstance(result.value, float) else result.bounds or (-inf, inf)


def _hull(intervals: list[Interval]) -> Interval:
    return min(low for low, _ in intervals), max(high for _, high in intervals)


def _clash(results: tuple[Result, ...]) -> bool:
    """Whether some value lies outside the interval of another."""
    least, greatest = _hull([_ends(result) for result in results])
    return any(least < result.interval[0] or result.interval[1] < greatest for result in results if result.interval)


def _merged(results: tuple[Result, ...], bounded: bool) -> Result:
    """One point's result over all the orientations. Its interval, band and bounds cover each of theirs."""
    around = _hull([result.interval or _ends(result) for result in results])
    p_values = [result.p_value for result in results]
    has_band = any(result.band for result in results)
    merged = replace(
        results[0],
        interval=around if any(result.interval for result in results) else None,
        band=_hull([result.band or _ends(result) for result in results]) if has_band else None,
        candidates=tuple(sorted({level for result in results for level in result.candidates or ()})) or None,
        p_value=None if bounded or None in p_values else max(p_value or 0.0 for p_value in p_values),
        mc_error=max(result.mc_error or 0.0 for result in results),
        flags=tuple(dict.fromkeys(flag for result in results for flag in result.flags)),
    )
    if bounded:
        return replace(merged, value=None, bounds=_hull([_ends(result) for result in results]))
    known = [result.bounds for result in results if result.bounds]
    return replace(merged, bounds=_hull(known) if len(known) == len(results) else None)


def _shown(result: Result) -> str:
    low, high = _ends(result)
    return f"{low:.3g}" if low == high else f"{low:.3g} to {high:.3g}"
