"""A report as JSON. Outside scripts rely on these keys."""

import json
from dataclasses import asdict
from math import isfinite
from typing import Any

from dcgl.diagnostics import Diagnostic
from dcgl.planner.answer import Answer, Result
from dcgl.report.summary import Report

FORMAT = 1


def dumps(report: Report, plans: list[list[str]] | None = None, more: dict[str, Any] | None = None) -> str:
    """`more` has the keys that a command adds."""
    queries = [_answer(answer) for answer in report.answers]
    for query, plan in zip(queries, plans or (), strict=False):
        query["plan"] = plan
    document = {
        "format": FORMAT,
        "seed": report.seed,
        "rows": report.rows,
        "nodes": [asdict(node) for node in report.nodes],
        "queries": queries,
        "diagnostics": [_diagnostic(each) for each in report.diagnostics],
    }
    return json.dumps(_finite(document | (more or {})), allow_nan=False)


def _answer(answer: Answer) -> dict[str, Any]:
    return {
        "name": answer.name,
        "verdict": answer.verdict,
        "reason": answer.reason,
        "assumptions": answer.assumptions,
        "hint": answer.hint,
        "method": answer.method,
        "level": answer.level,
        "results": [_result(result) for result in answer.results],
    }


def _result(result: Result) -> dict[str, Any]:
    found: dict[str, Any] = {"value": result.value} if result.samples is None else {"samples": result.samples}
    rest = {"interval": result.interval, "bounds": result.bounds, "mc_error": result.mc_error, "flags": result.flags}
    return {"at": result.at} | found | rest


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
        return {key: _finite(each) for key, each in value.items()}
    return [*map(_finite, value)] if isinstance(value, list | tuple) else value
