"""Draws of histories: a row for each unit, or a long table with a row for each of its periods."""

from dataclasses import replace
from math import nan

import torch
from torch import Tensor

from dcgl.data.roles import panel_nodes
from dcgl.diagnostics import Log, error
from dcgl.engine.designs.feedback.dynamics import Dynamics
from dcgl.engine.designs.feedback.estimator import measures_at_points
from dcgl.engine.designs.feedback.simulation import BLOCK, EvidenceSteps, Simulation
from dcgl.engine.designs.panel_draws import Columns, with_gaps
from dcgl.engine.designs.task import DesignTask
from dcgl.estimation.store import FactorStore
from dcgl.identify.events import impossible_evidence, unfold
from dcgl.model import terms as t
from dcgl.model.arithmetic import decode
from dcgl.model.typecheck import Checker
from dcgl.nn.seeds import generator
from dcgl.planner.designs.feedback import GFormula, at_all_times, is_long_table
from dcgl.planner.designs.unrolling import timed_reads, unrolled_for

# These are set by judgement.
POOL = 16
"""Under evidence, the draws are resampled from so many times as many histories, and from at least `MIN_POOL`."""
MIN_POOL = 2**16


def sample_histories(term: GFormula, task: DesignTask, draws: int, seed: int) -> list[Columns]:
    """The table at each point. A long one has `draws` units, or is one series of at most so many rows."""
    timeline = task.store.study.graph.timeline
    assert timeline is not None
    tables = []
    for measure in measures_at_points(term, task):
        if is_long_table(measure, timeline):
            tables.append(_long_table(term, measure, task, draws, seed))
        else:
            values = _drawn(measure, _dynamics(term, measure, task.store, not task.store.has_rows), draws, seed)
            tables.append(_decoded(measure, values, task))
    return tables


def fit_for_drawing(term: GFormula, store: FactorStore) -> None:
    """Fits all that a long table needs once the rows are gone, which includes the inputs' joint density."""
    assert store.study.graph.timeline is not None
    wide = replace(term.measure, args=at_all_times(term.measure, store.study.graph.timeline))
    dynamics = _dynamics(term, wide, store, learns_inputs=True)
    for source in dynamics.sources.values():
        dynamics.mechanism(source)


def _dynamics(term: GFormula, measure: t.Measure, store: FactorStore, learns_inputs: bool) -> Dynamics:
    graph = store.study.graph
    assert graph.timeline is not None
    if learns_inputs and (graph.timeline.is_series or panel_nodes(graph)):
        what = "one series starts from its own first values" if graph.timeline.is_series else "units have fixed effects"
        raise error("no-data", term.span, f"{what}, and a saved fit has no rows", "pass --data")
    unrolled = replace(unrolled_for(store.study, graph.timeline, [measure]), learns_inputs=learns_inputs)
    return Dynamics(store, unrolled, term.needed, takes_cells=False)


def _long_table(term: GFormula, measure: t.Measure, task: DesignTask, draws: int, seed: int) -> Columns:
    """A unit's rows end with its first event, and in that row the cells that would follow the event are empty."""
    graph, span = task.store.study.graph, measure.span
    timeline, data = graph.timeline, graph.data
    assert timeline and data and data.time
    world = next((arg.world for arg in measure.args if isinstance(arg, t.In)), ())
    events = tuple(t.In(world, t.Var(event, span=span), span=span) for event in graph.events)
    if timeline.is_series:
        timeline, draws = replace(timeline, times=timeline.times[:draws]), 1
    wide = replace(measure, args=at_all_times(replace(measure, args=measure.args + events), timeline))
    values = _drawn(wide, _dynamics(term, wide, task.store, not task.store.has_rows), draws, seed)
    values = values.view(len(timeline.times), -1, draws).permute(1, 2, 0)
    cells, happened = values[: len(measure.args)], values[len(measure.args) :] == 1
    for column, arg in zip(cells, measure.args, strict=True):
        named = {node.name for node, _ in timed_reads(arg) if node.name in graph.nodes}
        read = graph.sources(named) - set(graph.events) | named.intersection(graph.events)
        for event in {event for name in read for event in timeline.earlier_events.get(name, ())}:
            column[happened[graph.events.index(event)]] = nan
    has_ended = happened.any(0)
    units, periods = (has_ended.cumsum(1) <= has_ended.long()).nonzero().unbind(1)
    columns = _decoded(measure, cells[:, units, periods], task)
    times = decode(values.new_tensor(timeline.times), timeline.are_dates)
    keys: Columns = {data.panel.name: (units + 1).tolist()} if data.panel else {}
    keys[data.time.name] = [times[period] for period in periods.tolist()]
    # The units are independent and of equal weight, unless a node says otherwise.
    others = [(data.cluster, units + 1), (data.weight, 0 * units + 1), (data.survey, 0 * units + 1)]
    clauses: Columns = {column.name: values.tolist() for column, values in others if column}
    return keys | {name: column for name, column in (clauses | columns).items() if name not in keys}


def _drawn(measure: t.Measure, dynamics: Dynamics, draws: int, seed: int) -> Tensor:
    """[expressions, draws]. The folds' fits take turns, and each history starts from a unit that is drawn at random."""
    store, rng = dynamics.store, generator(seed, "histories")
    unfolded = unfold(dynamics.unrolled.measure(measure), {}, dynamics.study)
    numbers = dynamics.adopt(unfolded)
    evidence = EvidenceSteps.of(unfolded, numbers, dynamics)
    size = max(MIN_POOL, POOL * draws) if measure.evidence else draws
    cohort, params = dynamics.cohort, {name: values[0] for name, values in store.params.items()}
    units = torch.multinomial(cohort.weight.cpu(), size, replacement=True, generator=rng).to(store.device)
    values, weights = [], []
    for index, block in enumerate(units.split(min(BLOCK, -(-size // store.options.folds)))):
        simulation = Simulation(dynamics, index % store.options.folds, block, 1, (seed, index), params)
        values.append(torch.stack([simulation.value(numbers[target]) for target in unfolded.targets]))
        weights.append(simulation.weight(evidence) / cohort.weight[block])
    if not measure.evidence:
        return torch.cat(values, 1)
    if not torch.cat(weights).sum() > 0:
        raise impossible_evidence(measure, f", or is too rare to occur in {size:,} histories")
    return torch.cat(values, 1)[:, torch.multinomial(torch.cat(weights).cpu(), draws, replacement=True, generator=rng)]


def _decoded(measure: t.Measure, values: Tensor, task: DesignTask) -> Columns:
    """The columns as levels, with None in an empty cell."""
    checker = Checker(task.store.study.graph, task.store.study.domains, Log())
    columns = zip(measure.labels, measure.args, values.cpu().numpy(), strict=True)
    return {label: with_gaps(column, checker.domain(arg).date) for label, arg, column in columns}
