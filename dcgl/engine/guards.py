"""Checks that the data supports a measure: positivity, the range of the data, and the quality of the fits."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from dcgl.engine.check_table import CHECKS
from dcgl.engine.checks import Checks, merge
from dcgl.engine.cost import cost_of
from dcgl.engine.dependence import is_determined
from dcgl.engine.moments import weighted_moments
from dcgl.engine.plug_in import Effort
from dcgl.engine.runner import Runner, knowns
from dcgl.estimation.store import FactorStore
from dcgl.model import terms as t
from dcgl.planner.plan import Closed, Mechanism, Plan, Strategy

EXTRAPOLATION_ERROR = 4
"""By how many standard deviations of the noise a fit may be off where it has no rows. Set by judgement."""
FEW_POINTS, MAX_PAIRS, LEAST_ROWS = 32, 2**20, 64
"""A sweep of over `FEW_POINTS` is checked on a sample of the rows: enough for `MAX_PAIRS` of a point and a row, and at
least `LEAST_ROWS`. Otherwise one over a table's own rows would take the square of its length. Set by judgement."""


def guard_checks(
    strategy: Strategy, points: int, runner: Runner, effort: Effort, value: Callable[[t.Term], Tensor]
) -> Checks:
    """Runs the strategy's guards at so many points. `value` evaluates a known term there."""
    store, members = runner.store, effort.members
    if (every_point := points * effort.chunks) > FEW_POINTS:
        runner = replace(runner, most_rows=max(LEAST_ROWS, MAX_PAIRS // every_point))
    checks = Checks()
    for guard in strategy.guards:
        plan, known, shares = guard.plan, knowns(guard.plan, value), []
        cost = members.size * cost_of(plan, store.factors_of(plan))
        repeats, _ = effort.repeats(plan, runner.strata(plan, members), points, cost)
        for chunk, outcomes in runner.outcomes(plan, members, known, points, repeats, effort.seed):
            shares.append(torch.stack(weighted_moments(outcomes).means).mean(1).expand(-1, chunk.stop - chunk.start))
        merge(checks, dict(zip(guard.checks, torch.cat(shares, 1).nan_to_num(), strict=True)))
        for step in plan.steps.values():
            mechanism = plan.steps[step.args[0]] if isinstance(step, Closed) and step.kind == "doubtful" else None
            if isinstance(mechanism, Mechanism) and not (mechanism.factor and is_determined(mechanism.factor, store)):
                checks.pop(("determined", mechanism.node), None)
    return _without_slight_extrapolation(checks, store) | _scarce(checks, store)


def _without_slight_extrapolation(checks: Checks, store: FactorStore) -> Checks:
    """A new row lies beyond n others with a chance of 2 / n. So values that vary, as those of a shift or a mediator
    do, fail only if they go far beyond the data, or do so for a share that could move a mean by its standard error."""
    kept = {key: share for key, share in checks.items() if key[0] != "far"}
    for _, node in checks.keys() - kept.keys():
        share = checks["beyond", node]
        is_far = checks["far", node] > CHECKS["beyond"].threshold
        kept["beyond", node] = share * (is_far | (share > 0.5 / store.dataset.count.sum().sqrt()))
    return kept


def _scarce(checks: Checks, store: FactorStore) -> Checks:
    """A share that hardly ever has the assigned level biases a mean by that share of the fit's error there. In a long
    table even a small share outweighs the standard error, which is about the number of levels over √n."""
    domains = store.study.domains
    least = 1 / (EXTRAPOLATION_ERROR * store.dataset.count.sum().sqrt())
    scarce = Checks()
    for (kind, node), share in checks.items():
        if kind == "unusual" and domains[node].closed:
            scarce["scarce", node] = share * (share > len(domains[node].levels) * least)
    return scarce


def poor_fits(plan: Plan, store: FactorStore) -> Iterator[tuple[str, str]]:
    """The checks that fail everywhere: a shape that the plan reads fits poorly, or the latents behind it do."""
    factors = store.factors_of(plan)
    yield from (("misfit", key.target) for key in sorted(plan.shaped) if factors[key].quality.misfit)
    for district in store.latent_districts:
        if used := [key.target for key in factors if key.target in district.nodes]:
            if district.falls_short or not district.converged:
                yield "latent", used[-1]
            if not district.determined:
                yield "open", used[-1]
