"""Whether an `assert` holds."""

from collections.abc import Mapping

import numpy as np

from dcgl.diagnostics import Diagnostic, listed
from dcgl.model import terms as t
from dcgl.model.arithmetic import encode, evaluate
from dcgl.model.graph import Assertion
from dcgl.model.printer import show_level
from dcgl.planner.answer import Answer, Result


def failure(assertion: Assertion, answers: Mapping[str, Answer]) -> Diagnostic | None:
    """Why it fails, if it does. Swept answers are matched where they share a variable, and else taken in every pair."""
    names = list(dict.fromkeys(each.name for each in t.walk(assertion.condition) if isinstance(each, t.Answered)))
    titles = {query.name: query.span.text for query in assertion.queries}

    def failed(why: str) -> Diagnostic:
        return Diagnostic("assertion-failed", assertion.span, f"this does not hold: {why}")

    cases: list[tuple[dict[str, t.Level], list[Result]]] = [({}, [])]
    for name in names:
        if name not in answers or not answers[name].results:
            return failed(f"{titles.get(name, name)} {'is refused' if name in answers else 'has no answer'}")
        shared = [variable for variable in answers[name].results[0].at if variable in cases[0][0]]
        matching: dict[tuple[t.Level, ...], list[Result]] = {}
        for result in answers[name].results:
            matching.setdefault(tuple(result.at[each] for each in shared), []).append(result)
        if {tuple(at[each] for each in shared) for at, _ in cases} != matching.keys():
            return failed(f"its queries sweep {listed(shared)} over different values")
        cases = [
            (at | each.at, [*results, each])
            for at, results in cases
            for each in matching[tuple(at[each] for each in shared)]
        ]

    def column(term: t.Term) -> np.ndarray:
        assert isinstance(term, t.Answered)
        values = [results[names.index(term.name)].value for _, results in cases]
        return np.array([np.nan if value is None else encode(value) for value in values])

    holds = np.broadcast_to(evaluate(np, assertion.condition, column) == 1, len(cases))
    if holds.all():
        return None
    at, results = cases[int(holds.argmin())]
    values = [
        f"{titles.get(name, name)} is {_shown(result.value)}" for name, result in zip(names, results, strict=True)
    ]
    place = f" at {listed(f'{name} = {show_level(value)}' for name, value in at.items())}" if at else ""
    return failed((listed(values) or "it is false") + place)


def _shown(value: t.Level | None) -> str:
    return "not a number" if value is None else show_level(value) if isinstance(value, str) else f"{value:.6g}"
