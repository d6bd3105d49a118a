"""Screens the simple families by penalised likelihood around a rough mean and spread, to save fitting them all."""

from dataclasses import replace
from math import inf

import torch
from torch import Tensor

from dcgl.estimation.families.candidates import MarginalSample
from dcgl.estimation.families.diagnostics import STRONG_MISFIT, ResidualDiagnostics
from dcgl.estimation.families.likelihood import Architecture, ShapeFit
from dcgl.estimation.families.subsample import DECISIVE_NATS, Subsample
from dcgl.families import FAMILIES
from dcgl.nn.assembly import shape_of, shapes_of, wrapped
from dcgl.nn.family import FamilySpec
from dcgl.nn.seeds import generator
from dcgl.units import UNITS

PENALTY = 3.0
"""The nats that each parameter costs a family. The Normal, which is fitted already, is let off one."""
NEWTON_STEPS = 6


def shortlist(marginal: MarginalSample, diagnostics: ResidualDiagnostics) -> list[FamilySpec]:
    """The families that deserve regressions of their own: the best; and the Normal, unless it is far behind."""
    sample = diagnostics.sample
    normal, *others = marginal.simple()
    if diagnostics.looks_normal():
        others = [family for family in others if FAMILIES[family.base].support != "real"]
    if not others:
        return [normal]
    scores = dict[FamilySpec, float]()
    for family in (normal, *others):
        for mean, columns, mean_limits in diagnostics.means(FAMILIES[family.base].support):
            given = {"mean": mean}
            penalty = PENALTY * (family.size - (family is normal))
            if columns:  # This mean has the optimism of a fit to these rows, which the held-out one has not.
                penalty += columns + PENALTY
            if spread := UNITS[family.base].spread_of(sample.value, mean, {}):
                given["spread"] = diagnostics.smoothed(spread.target)
                penalty += diagnostics.columns / 2
            candidate = replace(family, mean_limits=mean_limits)
            scores[candidate] = max(scores.get(candidate, -inf), _profile_loglk(family, given, sample) - penalty)
    best = max(scores, key=scores.__getitem__)
    if scores[best] - scores[normal] > max(DECISIVE_NATS, STRONG_MISFIT * float(sample.weight.sum())):
        return [best]
    # A rough mean costs a family with no spread of its own the most, so a near miss gets a proper fit too.
    near = [family for family in scores if family.size < normal.size and scores[family] > scores[best] - DECISIVE_NATS]
    kept = dict.fromkeys([normal, best, *sorted(near, key=scores.__getitem__)[-1:]])
    # The pilot is fitted to the large values, so its errors at the small ones can hide a family with a log link.
    relative = [family for family in scores if family.base in ("LogNormal", "Gamma") and not family.mean_limits]
    if relative and FAMILIES[best.base].support == "real" and diagnostics.looks_multiplicative():
        kept[max(relative, key=scores.__getitem__)] = None
    return sorted(kept, key=lambda family: (family.size, family != normal))


def _profile_loglk(family: FamilySpec, given: dict[str, Tensor], sample: Subsample) -> float:
    """The total log-likelihood, maximised over a constant for each parameter that is not given."""

    def loglk(raw: Tensor, rows: Tensor, _: Tensor) -> Tensor:
        at_rows = {role: fitted[rows] for role, fitted in given.items()}
        return shape_of(family, {}, at_rows, raw).loglk(sample.value[rows])

    raw = torch.zeros(1, len(shapes_of(family.base, {})), device=sample.rows.device)
    if raw.numel():
        constants = ShapeFit(sample, raw.new_zeros(len(sample), 0), loglk, raw, Architecture(), generator())
        raw = constants.fit_last_layer(sample.weight, NEWTON_STEPS).weights
    unheaped = replace(family, grids=family.grids[:1])
    return sample.total(wrapped(unheaped, shape_of(family, {}, given, raw), None).loglk(sample.value))
