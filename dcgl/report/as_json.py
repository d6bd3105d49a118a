"""A report as JSON. Outside scripts rely on these keys."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from math import isfinite
from typing import Any

from dcgl.diagnostics import Diagnostic
from dcgl.planner.answer import AnswerData
from dcgl.planner.results import Result
from dcgl.report.summary import PolicySummary, Report

FORMAT = 1
BATCH = 1000


def dumps(report: Report, more: dict[str, Any]) -> str:
    """`more` has the keys that a command adds."""
    return "".join(pieces(report, more=more))


def pieces(report: Report, plans: list[list[str]] | None = None, more: dict[str, Any] | None = None) -> Iterator[str]:
    """The text a few results at a time, so that a long sweep can be written without being held twice."""
    head = {
        "format": FORMAT,
        "seed": report.seed,
        "rows": report.rows,
        "nodes": [asdict(node) for node in report.nodes],
        "policies": [*map(_policy, report.policies)],
        "diagnostics": [_diagnostic(diagnostic) for diagnostic in report.diagnostics],
    }
    yield _json(head | (more or {}))[:-1] + ', "queries": ['
    for index, answer in enumerate(report.answers):
        plan = {"plan": plans[index]} if plans else {}
        yield (", " if index else "") + _json(_answer(answer) | plan)[:-1] + ', "results": ['
        for start in range(0, len(answer.results), BATCH):
            yield (", " if start else "") + _json([*map(_result, answer.results[start : start + BATCH])])[1:-1]
        yield "]}"
    yield "]}"


def _json(value: Any) -> str:
    try:
        return json.dumps(value, allow_nan=False)
    except ValueError:
        return json.dumps(_finite(value))


def _answer(answer: AnswerData) -> dict[str, Any]:
    return {
        "name": answer.name,
        "verdict": answer.verdict,
        "reason": answer.reason,
        "assumptions": answer.assumptions,
        "hint": answer.hint,
        "method": answer.method,
        "estimator": answer.estimator,
        "level": answer.level,
        "design": asdict(answer.design) if answer.design else None,
    }


def _policy(policy: PolicySummary) -> dict[str, Any]:
    return asdict(policy) | {"shares": [{"level": level, "share": share} for level, share in policy.shares.items()]}


def _result(result: Result) -> dict[str, Any]:
    name, value = ("value", result.value) if result.samples is None else ("samples", result.samples)
    return {
        "at": result.at,
        name: value,
        "interval": result.interval,
        "p_value": result.p_value,
        "band": result.band,
        "candidates": result.candidates,
        "bounds": result.bounds,
        "mc_error": result.mc_error,
        "flags": result.flags,
    }


def _diagnostic(diagnostic: Diagnostic) -> dict[str, Any]:
    span = diagnostic.span
    return {
        "severity": diagnostic.severity,
        "code": diagnostic.code,
        "message": diagnostic.message,
        "file": span.source.name,
        "line": span.line,
        "column": span.column,
        **({"hint": diagnostic.hint} if diagnostic.hint else {}),
        **({"data": asdict(diagnostic.cell)} if diagnostic.cell else {}),
    }


def _finite(value: Any) -> Any:
    """The value with null in place of each number that JSON cannot hold."""
    if isinstance(value, float):
        return value if isfinite(value) else None
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    return [*map(_finite, value)] if isinstance(value, list | tuple) else value
