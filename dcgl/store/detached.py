"""A saved fit without its data. Evenly spread draws from the fitted joint density stand in for the rows."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from dcgl.arrays import Floats
from dcgl.data.study import Study
from dcgl.diagnostics import DcglError, Log, Span, error
from dcgl.engine.evaluation import Evaluation
from dcgl.engine.plug_in import Effort
from dcgl.engine.runner import Runner, knowns
from dcgl.estimation.store import FactorStore
from dcgl.estimation.variants import Variants
from dcgl.model import terms as t
from dcgl.model.build import Program
from dcgl.model.graph import Query
from dcgl.nn.members import Members
from dcgl.nn.seeds import generator
from dcgl.planner.estimand import Estimand
from dcgl.planner.planner import Planner
from dcgl.planner.sweeps import Points
from dcgl.report.answer import Answer
from dcgl.store.schema import TableSummary

ASSUMPTION = "the population follows the fitted joint density, since the fit's data is not at hand"


def stand_in(program: Program, table: TableSummary, variants: Variants, path: Path, log: Log) -> Study:
    """The program's graph, with a table that is drawn from the fit in `path`."""
    outline, graph = table.outline, program.graph
    span = graph.data.span if graph.data else Span(graph.source)
    if graph.is_dynamic:
        message = f"the data of {path} is not at hand, so it answers only its own queries, and draws the inputs afresh"
        log.warn("fit-without-data", span, message, "for others, pass --data")
        return outline.study(graph, str(path), {})
    drawn = {}
    if table.drawn:
        store = variants.store(Planner(outline.study(graph, str(path), {})), synthetic=True)
        drawn = _spread_evenly(program.draws(None, table.drawn, log), store, outline.size)
    always_set = set.intersection(*(set(spreads) for _, spreads in outline.experiments))
    if not drawn and not (always_set and set(graph.inputs) <= always_set):
        message = f"{path} cannot be used without its data: the joint distribution of its columns is not determined"
        raise error("no-data", span, message, "pass --data")
    message = f"the data of {path} is not at hand, so the inputs are drawn from their fitted joint density"
    log.warn("fit-without-data", span, message, "with the data, the answers are those of a fresh run; pass --data")
    return outline.study(graph, str(path), drawn)


def answer_without_rows(query: Query, estimand: Estimand, answer: Callable[[], Answer], synthetic: bool) -> Answer:
    """What `answer` gives, with the assumption that it takes if it reads the stand-in; or an error at the query."""
    for part in query.parts:
        if isinstance(part, t.RowsOf) and not part.path:
            hint = 'pass --data, or name a file: rows("table.csv")'
            raise error("no-data", part.span, "rows() needs the model's data, and a saved fit has no rows", hint)
        if isinstance(part, t.Attribution) and part.kind == "change":
            raise error("no-data", part.span, "a change is learned from the rows of each period", "pass --data")
    try:
        result = answer()
    except DcglError as failure:
        faults = (
            replace(fault, span=query.span) if fault.code == "no-data" else fault for fault in failure.diagnostics
        )
        raise DcglError(*faults) from None
    parts = (part for term in estimand.terms for part in t.walk(term))
    reads_stand_in = any(isinstance(part, t.Measure | t.Attribution) for part in parts)
    if synthetic or result.verdict in ("specified", "refused") or not reads_stand_in:
        return result
    return replace(result, assumptions=(*result.assumptions, ASSUMPTION))


@torch.no_grad()
def _spread_evenly(query: Query, store: FactorStore, size: int) -> dict[str, Floats]:
    """The members of the fit take turns over one Sobol sequence. Nothing, if the draws would need weights."""
    measure = query.term
    runner = Runner.of(store)
    members = Members(store.options.folds)
    assert isinstance(measure, t.Measure)
    (plan,) = runner.strategy(measure, {}, synthetic=True).plans
    if plan.is_weighted:
        return {}
    seed = generator(store.options.seed, "stand-in").initial_seed()
    evaluation = Evaluation(runner, Effort(members, seed))
    known = knowns(plan, lambda term: evaluation.value(term, Points(), {}))
    parts, start = [], 0
    for _, outcomes in runner.outcomes(plan, members, known, 1, size, seed):
        for outcome in outcomes:
            draws = torch.stack(outcome.outputs)[:, :, 0].expand(-1, members.size, -1)
            places = torch.arange(draws.shape[2], device=draws.device)
            parts.append(draws[:, (start + places) * members.size // size, places])
            start += len(places)
    return dict(zip(measure.labels, torch.cat(parts, 1).cpu().numpy(), strict=True))
