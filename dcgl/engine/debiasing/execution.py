"""Runs one stage of an influence function on every row, with the factors that have not seen the row."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, reduce
from math import log2, prod

import torch
from torch import Tensor

from dcgl.engine.debiasing.censoring import AtRows
from dcgl.engine.debiasing.kernels import local_slopes
from dcgl.engine.debiasing.nuisances import Nuisances, truncation
from dcgl.engine.execution import INNER_DRAWS, Execution
from dcgl.engine.particles import Particles, sobol
from dcgl.identify.worlds import Known
from dcgl.model import terms as t
from dcgl.nn.factor import Factor
from dcgl.nn.members import Members
from dcgl.nn.seeds import generator, uniform
from dcgl.planner.influence.plans import Integrand, Stage, Treatment
from dcgl.planner.plan import Divisor, FactorKey

DRAWS = (4, 16)
"""The fewest and the most draws for a row. Their noise is part of the influence values, and so of the interval; being
stratified, 8 add under a tenth to its variance."""
NODE_DRAWS = 2**21
"""Within the limits of `DRAWS`, a stage draws about so many nodes in all."""


@dataclass(frozen=True)
class Block:
    """A stage on some records. Tensors broadcast to [bandwidths, points, records, draws]."""

    rows: Tensor
    chance: Tensor
    """Each draw's probability, times any likelihood ratio; and 0 in a record that does not show the stage."""
    representer: Tensor
    """The rest of the Riesz representer."""
    baseline: Tensor
    """The weight of the evidence that is settled before any treatment."""
    copies: list[tuple[Tensor, Tensor]]
    """The values of the measure's expression, with the weight of all the evidence. The first copy has the stage at the
    record's values. A second has it drawn, and negative weights."""
    scales: tuple[Tensor, ...] = ()
    """If the stage reads censored nodes, what makes up for the censoring in each copy's weight."""
    horizons: Callable[[Tensor], Tensor] | None = None
    """If its own node is censored: from the second copy's terms to the last period that they read in each record."""

    @property
    def scaled_copies(self) -> list[tuple[Tensor, Tensor]]:
        if not self.scales:
            return self.copies
        return [(values, weights * scale) for (values, weights), scale in zip(self.copies, self.scales, strict=True)]


@dataclass(frozen=True)
class StageRun:
    stage: Stage
    nuisances: Nuisances
    known: Mapping[t.Term, Tensor]
    """The value of each known term, as [points]."""
    points: int
    widths: Tensor
    """The bandwidths, as [bandwidths, 1, 1, 1]."""
    adjusted: Mapping[str, Tensor] = field(default_factory=dict)
    """For some nodes, the values that stand for the records' own at each point, as [points, records]."""

    def blocks(self, most_rows: int | None = None) -> Iterator[Block]:
        plan, nuisances = self.stage.plan, self.nuisances
        inner = INNER_DRAWS * any(isinstance(step, Divisor) and step.plan.is_random for step in plan.steps.values())
        rng = generator(nuisances.dataset.seed, "one-step")
        dimensions = sum(draw.uniforms for draw in plan.draws)
        shifts = uniform((len(nuisances.dataset), 1, dimensions), rng, nuisances.dataset.weight)
        weights = nuisances.weights(self.stage)
        cost_per_row = self.points * self._draws * max(1, inner, (dimensions + len(plan.cells)) // 4)
        for fold, rows in nuisances.blocks(cost_per_row):
            rows = rows[:most_rows]
            yield self._block(self._executed(fold, rows, shifts[rows]), rows, weights[rows, None])

    def regression_adjusted(self) -> "StageRun":
        """The first stage with its continuous cells moved along a local regression to the exact evidence (Beaumont,
        Zhang and Balding 2002). Otherwise what varies with the evidence would be blurred by the kernel's width."""
        nuisances, dataset = self.nuisances, self.nuisances.dataset
        targets = {
            equality.node: self.fixed(equality.target)
            for equality in self.stage.observed.equalities
            if equality.is_evidence and equality.node in self.stage.nodes
        }
        if all(nuisances.marginal(name).is_exact(target).all() for name, target in targets.items()):
            return self
        # If the expression reads a node of the evidence, as `y < x` does given x, moving y alone breaks their ties.
        kept = targets.keys() | (self.stage.measured if targets.keys() & self.stage.measured else set())
        names = [name for name in self.stage.nodes if name not in kept and nuisances.marginal(name).is_continuous]
        if not names:
            return self
        weights = dataset.weight.new_zeros(self.points, len(dataset))
        for block in replace(self, widths=self.widths[:1]).blocks():
            weights[:, block.rows] = (block.chance * block.copies[0][1])[0].sum(-1).abs() * dataset.weight[block.rows]
        records = torch.arange(len(dataset), device=weights.device)
        cells = torch.stack([nuisances.cells(name, records) for name in names], -1)
        offsets = torch.stack([nuisances.cells(name, records) - at[:, None] for name, at in targets.items()], -1)
        adjusted = (cells - offsets @ local_slopes(offsets, cells, weights)).clamp(*cells.aminmax(dim=0))
        return replace(self, adjusted=dict(zip(names, adjusted.unbind(-1), strict=True)))

    def fixed(self, number: int) -> Tensor:
        """[points]: a step that reads known values alone."""
        step = self.stage.plan.steps[number]
        if isinstance(step, Known):
            return self.known[step.term]
        fold, rows = next(self.nuisances.blocks(1))
        shifts = self.nuisances.dataset.weight.new_zeros(1, 1, sum(draw.uniforms for draw in self.stage.plan.draws))
        return self._executed(fold, rows[:1], shifts).values[number].flatten().expand(self.points)

    @cached_property
    def _repeats(self) -> int:
        """How many draws each branch of a row gets: a power of two, as a Sobol sequence needs."""
        plan = self.stage.plan
        if not (sampled := sum(draw.uniforms > 0 for draw in plan.draws)):
            return 1
        affordable = NODE_DRAWS / (len(self.nuisances.dataset) * sampled)
        wanted = min(DRAWS[1], max(DRAWS[0], affordable)) * float(self.nuisances.dataset.count.mean().clamp(1, 256))
        return 2 ** int(log2(max(1, wanted / max(1, plan.branches / 4))))

    @property
    def _draws(self) -> int:
        return self.stage.plan.branches * self._repeats

    def _executed(self, fold: int, rows: Tensor, shifts: Tensor) -> Execution:
        """Each pair of a point and a row is a point of the plan. The rows shift one Sobol set, each in its own way."""
        stage, nuisances = self.stage, self.nuisances
        plan, like = stage.plan, nuisances.dataset.weight
        scores = like.new_zeros(1, 1, self._draws, 0)
        if dimensions := shifts.shape[-1]:
            with torch.device("cpu"):
                sequence = next(sobol(self._draws, dimensions, 0, self._draws, like.device))
            uniforms = (sequence + shifts).frac().clamp(2.0**-32, 1 - 2.0**-32)
            scores = torch.special.ndtri(uniforms).repeat(self.points, 1, 1)[None]
        cells = {name: nuisances.cells(name, rows).repeat(self.points)[None, :, None] for name in plan.cells}
        for key in stage.followed:
            followed = nuisances.follow_up(key).cells[rows].nan_to_num(0)
            cells[key.target] = followed.repeat(self.points)[None, :, None]
        cells |= {name: values[:, rows].reshape(1, -1, 1) for name, values in self.adjusted.items()}
        branch = torch.arange(self._draws, device=like.device).view(1, 1, -1) // self._repeats
        particles = Particles(cells, like.new_zeros(1, 1, 1), scores, fold, branch, like.new_ones(1))
        known = {
            number: self.known[step.term].repeat_interleave(len(rows) if self.points > 1 else 1)[None, :, None]
            for number, step in plan.every_step
            if isinstance(step, Known)
        }
        factors = {key: self._factor(key, fold, rows) for key in plan.factors}
        execution = Execution(plan, factors, nuisances.store, Members(), known, particles, nuisances.rule_fold(fold))
        execution.run()
        return execution

    def _factor(self, key: FactorKey, fold: int, rows: Tensor) -> Factor:
        stage, nuisances = self.stage, self.nuisances
        if not nuisances.store.study.graph.nodes[key.target].censored:
            return (nuisances.binned if key == stage.binned else nuisances.factor)(key, fold)
        periods = nuisances.in_periods(key, fold, self.points)
        return AtRows(periods, nuisances.follow_up(key).chances[rows]) if key in stage.factors else periods

    def _censored(self, block: Block, execution: Execution) -> Block:
        """The block of a stage that reads censored nodes."""
        stage, rows = self.stage, block.rows
        *earlier, last = map(self.nuisances.follow_up, stage.followed)
        followed = prod((follow_up.event_scales[rows, None] for follow_up in earlier), start=1.0)
        at_row = followed * last.event_scales[rows, None]
        if stage.period is None:
            return replace(block, scales=(at_row, at_row))
        period = torch.searchsorted(last.values, execution.values[stage.period].flatten())
        # Draws of other nodes would make the periods differ by chance.
        horizons = None if stage.plan.is_random else partial(last.horizons, period)
        return replace(block, scales=(at_row, followed * last.period_scales[rows][:, period]), horizons=horizons)

    def _kernel(self, treatment: Treatment, rows: Tensor, step: Callable[[int], Tensor]) -> Tensor:
        """How far each record counts as having the value that it is assigned. `step` gives the values of a step.

        Where a rule assigns a constant, as a floor does, the weights are those of that fixed dose. At its other point
        masses the kernel is narrowed for each of Lepski's bandwidths, as a fixed dose's is.
        """
        marginal, assigned = self.nuisances.marginal(treatment.node, self.stage), step(treatment.value)
        cells = self.nuisances.cells(treatment.node, rows)[None, :, None]
        if treatment.is_fixed:
            return marginal.fixed_kernel(cells, assigned[:, :1, :1], self.widths)
        kernel = marginal.moving_kernel(cells, assigned)
        if marginal.domain.levels:
            return kernel
        if treatment.atoms:
            narrowings = (self.widths[0] / self.widths).flatten().tolist()
            narrowed = torch.stack([marginal.moving_kernel(cells, assigned, by) for by in narrowings])
            is_atom = reduce(torch.logical_or, (assigned == step(number) for number in treatment.atoms))
            kernel = torch.where(is_atom, narrowed, kernel)
        for dose in (step(number)[:, :1, :1] for number in treatment.constants):
            kernel = torch.where(assigned == dose, marginal.fixed_kernel(cells, dose, self.widths), kernel)
        return kernel

    def _block(self, execution: Execution, rows: Tensor, weights: Tensor) -> Block:
        stage, nuisances = self.stage, self.nuisances

        def by_point(values: Tensor) -> Tensor:
            return values[0].unflatten(0, (self.points, -1)) if values.shape[1] > 1 else values

        def step(number: int) -> Tensor:
            return by_point(execution.values[number])

        def evaluated(integrand: Integrand) -> tuple[Tensor, Tensor]:
            value, weight = (
                step(integrand.value),
                prod(map(step, integrand.weights), start=weights.new_ones(1, 1, 1, 1)),
            )
            for equality in integrand.equalities:
                marginal, targets = nuisances.marginal(equality.node), step(equality.target)[:, :1, :1]
                kernel = marginal.fixed_kernel(step(equality.value), targets, self.widths, linear=equality.is_evidence)
                if equality.is_evidence:
                    weight = weight * kernel
                else:
                    value = value * torch.where(marginal.is_exact(targets), (kernel != 0).double(), kernel)
            return value, weight.nan_to_num(0, 0, 0)

        representer = weights
        for treatment in stage.treatments:
            representer = representer * self._kernel(treatment, rows, step)

        log_chance = by_point(execution.log_weight) - sum(nuisances.loglk(key)[rows, None] for key in stage.ratios)
        most = 1 / truncation(nuisances.dataset.count.sum())
        chance = log_chance.exp().nan_to_num(0).minimum(most) * (weights > 0) / self._repeats
        copies = [evaluated(stage.observed)]
        if stage.expected:
            value, weight = evaluated(stage.expected)
            copies.append((value, -weight))
        block = Block(rows, chance.expand(-1, -1, self._draws), representer, evaluated(stage.baseline)[1], copies)
        return self._censored(block, execution) if stage.followed else block
