"""From a query and its verdict to its answer."""

from math import isfinite
from typing import Any

import torch
from torch import Tensor

from dcgl.compiler.module import DeepCausalGraph
from dcgl.compiler.records import Members, generator
from dcgl.diagnostics import Diagnostic, Log
from dcgl.engine.estimation import Estimate, estimate, interval
from dcgl.engine.evaluation import Evaluation, over_sweeps
from dcgl.engine.mishaps import flags_of, lowered, warnings_of
from dcgl.engine.runner import Runner
from dcgl.engine.sampling import DEFAULT_DRAWS, sample
from dcgl.identify.verdict import Judgement
from dcgl.model import terms as t
from dcgl.model.arithmetic import decode
from dcgl.model.graph import Query
from dcgl.model.printer import show_level
from dcgl.model.typecheck import Checker
from dcgl.planner.answer import Answer, Result
from dcgl.planner.planner import method_of
from dcgl.planner.sweeps import Points


@torch.no_grad()
def answer(query: Query, judgement: Judgement, module: DeepCausalGraph, synthetic: bool = False) -> Answer:
    """`synthetic` draws the inputs of a sample from their fitted density, and not from the rows."""
    study = module.study
    options = study.graph.options.updated(query.settings)
    runner = Runner(module, module.planner)
    learned = _is_learned(query, runner, synthetic)
    members = Members(module.options.folds if learned else 1)
    evaluation = Evaluation(
        runner, members, generator(options.seed).initial_seed(), 3, guards=learned and not synthetic
    )
    axes, points = [evaluation.axis(sweep) for sweep in query.sweeps], Points()
    for sweep, axis in zip(query.sweeps, axes, strict=True):
        points = points.crossed(sweep, axis)

    notes: list[Diagnostic] = []
    if isinstance(query.term, t.Measure) and query.is_sample:
        table, shares = sample(query.term, points, evaluation, options.draws or DEFAULT_DRAWS, synthetic)
        columns = [decode(column.flatten()) for column in table]
        size, labels = table.shape[2], query.term.labels
        fields: list[dict[str, Any]] = [
            {
                "samples": {
                    label: column[point * size : (point + 1) * size]
                    for label, column in zip(labels, columns, strict=True)
                }
            }
            for point in range(points.size)
        ]
        finite = bool(table.isfinite().all())
    else:
        found = estimate(
            query.term,
            points,
            runner,
            options,
            learned,
            lambda share: module.progress(f"answering {query.name}", share),
        )
        shares, finite = found.shares, bool(found.value.isfinite().all())
        fields = _numbers(query, found, module, options.level, notes)
    if not finite:
        hint = "look for a division by zero, the log of a value that is not positive, or a density of 0"
        notes.append(
            Diagnostic(
                "not-finite", query.span, f"{query.name} is not a finite number everywhere", hint, severity="warning"
            )
        )

    overall = {key: float(over_sweeps(share[None], axes)) for key, share in shares.items()}
    judgement = lowered(judgement, overall)
    if judgement.verdict == "refused":
        return Answer.of(query, judgement, options.level)
    rows = zip(points.labels(), flags_of(shares, points.size), fields, strict=True)
    results = tuple(Result(at, flags=flags, **each) for at, flags, each in rows)
    method = method_of(list(runner.strategies.values())) or ("maximum likelihood" if learned else "arithmetic")
    return Answer.of(query, judgement, options.level, method, results, (*warnings_of(query, shares, overall), *notes))


def _is_learned(query: Query, runner: Runner, synthetic: bool) -> bool:
    """Whether the data has any part in the answer."""
    plans = [runner.strategy(measure, rows, synthetic).plan for measure, rows in runner.planner.measures(query, Log())]
    terms = [
        query.term,
        *(term for plan in plans for step in plan.steps.values() if (term := getattr(step, "term", None))),
    ]
    study = runner.module.study
    reducers = [each for each in t.walk(query.term) if isinstance(each, t.Reduce) and each.kind == "mean"]
    own_rows = any(
        isinstance(sweep.values, t.RowsOf) and not sweep.values.path for each in reducers for sweep in each.sweeps
    )
    gridded = any(
        isinstance(each, t.GridOf) and study.table and each.node not in study.table.values
        for sweep in (*query.sweeps, query.term)
        for each in t.walk(sweep)
    )
    return (
        any(plan.factors or plan.cells for plan in plans)
        or any(map(t.params_in, terms))
        or (study.table is not None and (own_rows or gridded))
    )


def _numbers(
    query: Query, found: Estimate, module: DeepCausalGraph, level: float, notes: list[Diagnostic]
) -> list[dict[str, Any]]:
    study = module.study
    checker = Checker(study.graph, study.domains, Log())
    if checker.query(query).kind == "text":
        notes += _rivals(query, found, level)
        return [{"value": value if isinstance(value, str) else None} for value in decode(found.value)]
    low, high = _range(query.term, checker)
    values, errors = found.value.clamp(low, high).tolist(), found.mc_error.tolist()
    intervals: list[tuple[float, float] | None] = [None] * len(values)
    if found.replicates is not None:
        ends = torch.stack(interval(found, level, module.records.units), 1).clamp(low, high)
        intervals = [(a, b) if isfinite(a + b) else None for a, b in ends.tolist()]
    return [
        {"value": value + 0.0, "interval": ends, "mc_error": error} if isfinite(value) else {}
        for value, ends, error in zip(values, intervals, errors, strict=True)
    ]


def _range(term: t.Term, checker: Checker) -> tuple[float, float]:
    """The values that the term can have at all."""
    match term:
        case t.Measure("P"):
            return 0.0, 1.0
        case t.Measure("density" | "var" | "sd"):
            return 0.0, torch.inf
        case t.Measure("E" | "quantile", (arg, *_)) if _is_plain(arg) and (domain := checker.domain(arg)).closed:
            return float(min(domain.levels)), float(max(domain.levels))
    return -torch.inf, torch.inf


def _is_plain(term: t.Term) -> bool:
    return isinstance(term.body if isinstance(term, t.In) else term, t.Var)


def _rivals(query: Query, found: Estimate, level: float) -> list[Diagnostic]:
    """A level has no interval, so say when the replicates often choose another."""
    if found.replicates is None:
        return []
    agreement: Tensor = (found.replicates == found.value).double().mean(0)
    if agreement.min() >= level:
        return []
    chosen = show_level(decode(found.value)[int(agreement.argmin())])
    message = f"{query.name}: only {float(agreement.min()):.0%} of bootstrap replicates choose {chosen}"
    return [
        Diagnostic("close-call", query.span, message, "compare the levels' values and intervals", severity="warning")
    ]
