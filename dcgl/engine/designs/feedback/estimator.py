"""A measure over time at each point of a sweep, with its replicates, its checks and its curves."""

from hashlib import blake2b

import torch
from torch import Tensor

from dcgl.diagnostics import Log
from dcgl.engine.checks import Checks, merge
from dcgl.engine.debiasing.debiased import Debiased
from dcgl.engine.designs.feedback.correction import Correction
from dcgl.engine.designs.feedback.curves import Curves
from dcgl.engine.designs.feedback.dynamics import Dynamics
from dcgl.engine.designs.feedback.missingness import informatively_missing
from dcgl.engine.designs.feedback.sieve import Sieve
from dcgl.engine.designs.feedback.stationarity import changes_over_time
from dcgl.engine.designs.feedback.targets import targets_by_worlds
from dcgl.engine.designs.task import DesignTask
from dcgl.model import terms as t
from dcgl.model.coercion import Coercion
from dcgl.model.printer import show, show_world
from dcgl.model.typecheck import Checker
from dcgl.planner.designs.feedback import GFormula
from dcgl.planner.designs.summary import DesignSummary
from dcgl.planner.designs.unrolling import unrolled_for
from dcgl.planner.plan import FactorKey


def estimate(term: GFormula, task: DesignTask) -> tuple[Tensor, Checks]:
    """The measure at each point, as [members, points], with its checks."""
    measures = measures_at_points(term, task)
    digest = blake2b("\n".join(map(show, measures)).encode(), digest_size=16).hexdigest()
    debiased, summary = task.store.once(("g-formula", digest), lambda: _estimated(term, measures, task))
    task.summaries.append(summary)
    return task.by_member(debiased.value, debiased.moves), dict(debiased.checks)


def measures_at_points(term: GFormula, task: DesignTask) -> list[t.Measure]:
    study = task.store.study
    coercion = Coercion(Checker(study.graph, study.domains, Log()))
    return [t.mapped(case.measure, coercion.term) for case in task.at_each_point(term)]


def _estimated(term: GFormula, measures: list[t.Measure], task: DesignTask) -> tuple[Debiased, DesignSummary]:
    """The measures, and beside them the curves over time that they lie on, which share their histories."""
    store = task.store
    store.require_rows(term.span, "the units that histories start from")
    assert store.study.graph.timeline is not None
    dynamics = Dynamics(store, unrolled_for(store.study, store.study.graph.timeline, measures), term.needed)
    curves = Curves(measures, dynamics.unrolled)
    distinct = list(dict.fromkeys([*measures, *curves.measures]))
    value, moves, checks = _one_step(distinct, dynamics)
    places = {measure: place for place, measure in enumerate(distinct)}
    asked, on_curves = ([places[measure] for measure in some] for some in (measures, curves.measures))
    checks = {key: share[asked] for key, share in checks.items()}
    checks |= {
        ("missingness", name): torch.ones_like(value[asked]) for name in informatively_missing(term.needed, store)
    }
    debiased = Debiased(value[asked], moves[:, asked].float(), checks, torch.full_like(value[asked], torch.nan))
    return debiased, curves.summary(value[on_curves], moves.std(0)[on_curves], len(dynamics.cohort.histories.row))


def _one_step(measures: list[t.Measure], dynamics: Dynamics) -> tuple[Tensor, Tensor, Checks]:
    """The values [measures], how far each replicate is from them [replicates, measures], and the checks."""
    value = moves = dynamics.store.dataset.weight.new_zeros(())
    checks, sieves = Checks(), dict[FactorKey, Sieve]()
    for worlds, targets in targets_by_worlds(measures, dynamics).items():
        correction = Correction(dynamics, targets, len(measures), str(sorted(map(show_world, worlds))), sieves)
        part_value, part_moves = correction.estimate()
        value, moves = value + part_value, moves + part_moves
        merge(checks, correction.checks)
    for key, sieve in sieves.items():
        if changes_over_time(sieve.components, dynamics.cohort):
            checks["stationarity", key.target] = torch.ones_like(value)
    return value, moves, checks
