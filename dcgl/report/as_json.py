"""A report as JSON. Outside scripts rely on these keys."""

import json
from dataclasses import asdict
from math import isfinite
from typing import Any

from dcgl.diagnostics import Diagnostic
from dcgl.planner.answer import Answer, Result
from dcgl.report.summary import Report

FORMAT = 1


def dumps(report: Report, plans: list[list[str]] | None = None) -> str:
    queries = [_answer(answer) for answer in report.answers]
    for query, plan in zip(queries, plans or (), strict=False):
        query["plan"] = plan
    document = {
        "format": FORMAT,
        "seed": report.seed,
        "rows": report.rows,
        "nodes": [asdict(node) | {"heldout_loglik": _finite(node.heldout_loglik)} for node in report.nodes],
        "queries": queries,
        "diagnostics": [_diagnostic(each) for each in report.diagnostics],
    }
    return json.dumps(document, allow_nan=False)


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
    if result.samples is None:
        found: dict[str, Any] = {"value": result.value}
    else:
        found = {"samples": {label: [*map(_finite, draws)] for label, draws in result.samples.items()}}
    rest = {
        "interval": result.interval,
        "bounds": result.bounds,
        "mc_error": _finite(result.mc_error),
        "flags": result.flags,
    }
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
    return None if isinstance(value, float) and not isfinite(value) else value
