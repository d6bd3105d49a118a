"""Covariate balance: standardised mean differences, before and after weighting (Austin and Stuart 2015)."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from dcgl.diagnose.evidence.arms import WeightedRows, covariates_of, treatments_of
from dcgl.estimation.weighted import commonest
from dcgl.model.dates import Date
from dcgl.report.evidence import Balance

MAX_LEVELS = 12
"""So many of a covariate's commonest named levels get a line each. Set by judgement."""


def balance(arms: Sequence[WeightedRows]) -> tuple[Balance, ...]:
    """Arms are compared if they stand for the same population. An arm that has no peer is set against its population.

    Among more than two, the difference is the largest between any two.
    """
    columns = dict(_columns(arms)) if treatments_of(arms) else {}
    if not columns:
        return ()
    values = torch.stack([*columns.values()], 1)
    groups: dict[object, list[WeightedRows]] = {}
    for arm in arms:
        groups.setdefault(arm.measure.evidence, []).append(arm)
    differences = torch.stack([_differences(peers, values) for peers in groups.values()])
    before, after = differences.gather(0, differences.abs().argmax(0, keepdim=True))[0].tolist()
    means_before = (torch.stack([arm.unadjusted_shares for arm in arms]) @ values).T.tolist()
    means_after = (torch.stack([arm.shares for arm in arms]) @ values).T.tolist()
    dates = {name for name in covariates_of(arms) if arms[0].domain(name).date}
    means = (
        [tuple(map(Date if name in dates else float, of_arms)) for name, of_arms in zip(columns, table, strict=True)]
        for table in (means_before, means_after)
    )
    return tuple(map(Balance, columns, before, after, *means))


def _columns(arms: Sequence[WeightedRows]) -> Iterator[tuple[str, Tensor]]:
    """Each number, and an indicator of each named level. What the evidence fixes is left out."""
    first = arms[0]
    is_compared = torch.stack([arm.is_member for arm in arms]).any(0)
    for name in covariates_of(arms):
        values = first.dataset.values[name].nan_to_num(0)
        domain = first.domain(name)
        if values[is_compared].min() == values[is_compared].max():
            continue
        if domain.is_categorical:
            codes = commonest(values[is_compared], first.dataset.weight[is_compared])
            kept = codes[: 1 if len(codes) == 2 else MAX_LEVELS].tolist()
            for code in sorted(kept, key=lambda code: first.decoded(name, code)):
                yield first.equation(name, code), (values == code).double()
        else:
            yield name, values


def _differences(peers: Sequence[WeightedRows], values: Tensor) -> Tensor:
    """[2, columns]: before and after. Both are in the pooled standard deviation of the unweighted arms; or if an arm
    is itself the population, as the treated are in `att`, in that arm's."""
    population = [peers[0].population_shares] if len(peers) == 1 else []
    before = torch.stack([*(arm.unadjusted_shares for arm in peers), *population])
    after = torch.stack([*(arm.shares for arm in peers), *population])
    centred = values - before[0] @ values
    variances = (before @ centred**2 - (before @ centred) ** 2).clamp(min=0)
    variance = variances.mean(0)
    if observed := [index for index, arm in enumerate(peers) if not arm.treatments]:
        variance = torch.where(variances[observed[0]] > 1e-12 * variance, variances[observed[0]], variance)
    means = torch.stack([before, after]) @ centred
    gaps = means[:, 0] - means[:, 1] if len(before) == 2 else means.amax(1) - means.amin(1)
    return (gaps / variance.sqrt()).where(variance > 1e-20 * (1 + (before[0] @ values) ** 2), 0)
