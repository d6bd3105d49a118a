"""Runs plans at the points of a sweep, in chunks small enough that memory stays flat."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from dcgl.compiler.module import DeepCausalGraph
from dcgl.compiler.records import Members
from dcgl.engine.execution import Execution, Outcome
from dcgl.engine.particles import EVERYONE, Population, branches_of, systematic
from dcgl.identify.events import RowNodes
from dcgl.identify.worlds import Known
from dcgl.model import terms as t
from dcgl.planner.plan import Plan, Strategy
from dcgl.planner.planner import Planner

CHUNK_NUMBERS = 2**22

Knowns = dict[int, Tensor]
"""The value of each known step, as [members or 1, points or 1, 1]."""


@dataclass
class Runner:
    module: DeepCausalGraph
    planner: Planner
    strategies: dict[tuple[t.Measure, tuple[object, ...]], Strategy] = field(default_factory=dict)
    _populations: dict[tuple[tuple[str, ...], Members], Population] = field(default_factory=dict)

    def strategy(self, measure: t.Measure, rows: RowNodes, synthetic: bool = False) -> Strategy:
        key = measure, (*rows.items(), synthetic)
        if key not in self.strategies:
            self.strategies[key] = self.planner.strategy(measure, rows, synthetic)
        return self.strategies[key]

    def population(self, plan: Plan, members: Members) -> Population:
        key = plan.cells, members
        if plan.cells and key not in self._populations:
            self._populations[key] = Population.of(plan.cells, self.module.records, members)
        return self._populations.get(key, EVERYONE)

    def strata(self, plan: Plan, members: Members) -> int:
        """How many combinations of a row and a branch there are."""
        return len(self.population(plan, members)) * branches_of(plan)

    def chunk(self, plan: Plan) -> int:
        """How many particles, counted over members and points, to hold at once."""
        widths = [factor.width for factor in self.module.factors_for(plan.factors).values()]
        return CHUNK_NUMBERS // max([32, len(plan.steps) // 4, *widths, *(draw.levels for draw in plan.draws)])

    def outcomes(
        self, plan: Plan, members: Members, known: Knowns, size: int, repeats: int, seed: int
    ) -> Iterator[tuple[slice, Iterator[Outcome]]]:
        """For each stretch of the `size` points, the outcome of each chunk of particles."""
        population = self.population(plan, members)
        room = max(1, self.chunk(plan) // members.size)
        width = min(
            size,
            max(1, room // min(64, self.strata(plan, members) * repeats)),
            max(1, 2**24 // (members.size * self.strata(plan, members) * repeats)),
        )
        for start in range(0, size, width):
            points = slice(start, min(size, start + width))
            particles = systematic(plan, population, repeats, seed, max(1, room // width))
            here = at(known, points)
            yield points, (Execution(plan, self.module, members, here, each).run() for each in particles)


def knowns(plan: Plan, value: Callable[[t.Term], Tensor]) -> Knowns:
    return {
        number: torch.atleast_2d(value(step.term))[..., None]
        for number, step in plan.steps.items()
        if isinstance(step, Known)
    }


def at(known: Knowns, points: slice) -> Knowns:
    return {number: value if value.shape[1] == 1 else value[:, points] for number, value in known.items()}
