"""Where a kernel stands in for an exact value of a node, and how wide it is to be."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce

import torch
from torch import Tensor

from dcgl.engine.debiasing.execution import StageRun
from dcgl.engine.debiasing.kernels import bandwidth
from dcgl.engine.debiasing.nuisances import Nuisances
from dcgl.planner.influence.plans import Stage

NARROWINGS = (1, 3, 9)
"""By what the bandwidth is divided, in search of a feature that the fit has smoothed away."""
LEAST_LOCAL_ROWS = 20
"""A judgement: a narrower window with fewer effective rows is not compared with the wider one."""
LEPSKI = 2.5
"""By how many standard errors a narrower window must differ from a wider one, before it has any say."""
GROSS_MISFIT = 4.0
"""A judgement: a model that is off by more standard errors in the widest window has no shape to be trusted there."""


def bandwidths(stages: Sequence[Stage], nuisances: Nuisances) -> Tensor:
    """[bandwidths, 1, 1, 1], widest first. There is only one if the stages give no number an exact value."""
    dataset, domains = nuisances.dataset, nuisances.store.study.domains
    names = {name for stage in stages for name, *_ in stage.fixed_values if not domains[name].levels}
    narrowings = NARROWINGS if names or _sets_atoms(stages) else NARROWINGS[:1]
    widest = bandwidth(float(dataset.count.sum()), len(names))
    return widest / dataset.weight.new_tensor(narrowings).view(-1, 1, 1, 1)


def by_lepski(values: Tensor, moves: Tensor, rows: Tensor, misfit: Tensor) -> tuple[Tensor, Tensor]:
    """The value [points] and its moves [replicates, points], from those at each bandwidth, by Lepski's method (1991).

    From the narrowest window up, each wider one is taken unless the narrower differs by more than chance. The choice is
    made gradually, so that a curve has no jumps, and the variance moves first, so that the interval allows for a bias
    that is only suspected. `values` and the effective `rows` are [bandwidths, points].

    A window keeps the fitted curve's shape within it. So a gross `misfit` [points] of that curve is evidence against
    the widest window too.
    """
    value, chosen_moves = values[-1], moves[:, -1]
    for wider in reversed(range(len(values) - 1)):
        difference, noise = value - values[wider], chosen_moves - moves[:, wider]
        evidence = (difference.abs() / (LEPSKI * noise.std(0))).nan_to_num(0, 0, 0)
        if wider == 0:
            evidence = evidence.maximum((misfit.abs() / (GROSS_MISFIT * moves[:, 0].std(0))).nan_to_num(0, 0, 0))
        evidence = evidence * (rows[wider + 1] >= LEAST_LOCAL_ROWS)
        value = values[wider] + ((1 - evidence**-2).clamp(min=0) * difference).nan_to_num(0)
        chosen_moves = moves[:, wider] + (evidence.clamp(max=1) * noise).nan_to_num(0)
    return value, chosen_moves


@dataclass(frozen=True)
class Smoothing:
    """The uses of kernels in the stages of one estimate. Each is a mask of its points."""

    runs: Sequence[StageRun]

    @property
    def of_anything(self) -> Tensor:
        """Where any kernel is used."""
        return self._any(self._is_smoothed) | _sets_atoms(run.stage for run in self.runs)

    @property
    def of_doses(self) -> Tensor:
        """Where a kernel stands in for the value to which a treatment is set."""
        treatments = (treatment for run in self.runs for treatment in run.stage.treatments)
        return self.of_nodes(treatment.node for treatment in treatments if treatment.is_fixed)

    @property
    def of_evidence(self) -> Tensor:
        """Where a kernel on the evidence blurs another node of the first stage."""
        first = self.runs[0].stage
        given = {equality.node for equality in first.observed.equalities if equality.is_evidence}
        return self.of_nodes(given if set(first.nodes) - given else ())

    def of_nodes(self, names: Iterable[str]) -> Tensor:
        """Where any of these nodes is smoothed, as a treatment or as evidence."""
        return self._any((name, False) for name in names)

    def _any(self, keys: Iterable[tuple[str, bool]]) -> Tensor:
        nowhere = self.runs[0].widths.new_zeros(self.runs[0].points, dtype=torch.bool)
        return reduce(torch.logical_or, (self._is_smoothed[key] for key in keys), nowhere)

    @cached_property
    def _is_smoothed(self) -> dict[tuple[str, bool], Tensor]:
        """Where a kernel stands in for a node's fixed value, by the node and whether that is a density's point."""
        is_smoothed: dict[tuple[str, bool], Tensor] = {}
        for run in self.runs:
            for name, step, is_point in run.stage.fixed_values:
                is_exact = run.nuisances.marginal(name).is_exact(run.fixed(step))
                is_smoothed[name, is_point] = ~is_exact | is_smoothed.get((name, is_point), False)
        return is_smoothed


def _sets_atoms(stages: Iterable[Stage]) -> bool:
    """Whether a rule sets a number to point masses besides constants: see `Treatment.atoms`."""
    return any(treatment.atoms for stage in stages for treatment in stage.treatments)
