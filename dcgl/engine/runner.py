"""Runs plans at the points of a sweep, in chunks small enough that memory stays flat."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import permutations

import numpy as np
import torch
from torch import Tensor

from dcgl.data.table import MAX_ONE_HOT_LEVELS
from dcgl.engine.elimination import summed_out
from dcgl.engine.execution import Execution, Outcome
from dcgl.engine.particles import Population, systematic
from dcgl.engine.proposals import ImportanceProposal
from dcgl.engine.row_subsets import Populations, RowSubset
from dcgl.estimation.store import FactorStore
from dcgl.estimation.targeting import targeted_factors
from dcgl.identify.events import RowNodes
from dcgl.identify.worlds import Apply, Known
from dcgl.model import terms as t
from dcgl.nn.chunks import CHUNK
from dcgl.nn.factor import Factor
from dcgl.nn.members import Members
from dcgl.planner.designs.summary import DesignSummary
from dcgl.planner.plan import FactorKey, InputCell, Mechanism, Plan, Strategy

MAX_KEPT = 2**24
"""How many numbers may be kept for one chunk of points, for a quantile, an elimination or a plan of many draws."""

Knowns = dict[int, Tensor]
"""The value of each known step, as [members or 1, points or 1, 1]."""


@dataclass
class Runner:
    """One query's plans, and what their runs share."""

    store: FactorStore
    populations: Populations
    strategies: dict[tuple[t.Measure, tuple[object, ...]], Strategy] = field(default_factory=dict)
    solutions: dict[Hashable, np.ndarray] = field(default_factory=dict)
    """The solved linear programs, each of which gives both bounds."""
    proposals: dict[tuple[int, int], list[tuple[Knowns, Tensor, ImportanceProposal]]] = field(default_factory=dict)
    """By a plan's identity and number of points: for what was known there, which points have a proposal, and that."""
    turn: tuple[int, int] | None = None
    """The scramble and the level of effort, if the scrambles may share the rows out."""
    is_targeted: bool = True
    """Whether the factors are targeted at the assigned nodes."""
    summaries: list[DesignSummary] = field(default_factory=list)
    """What the designs have had to show so far."""
    is_diagnosis: bool = False
    """Whether the designs are to run all their tests."""
    uses_fold_rules: bool = False
    """Whether the query values a policy, so that each row is to get the rule that was learned without it."""
    most_rows: int | None = None
    """How many rows may stand for all, in a plan that has no replicates and does not pick among them."""

    @classmethod
    def of(cls, store: FactorStore) -> "Runner":
        return cls(store, Populations(store))

    def strategy(self, measure: t.Measure, rows: RowNodes, synthetic: bool = False) -> Strategy:
        """The plans whose sum is the measure's plug-in value. Making them may fit factors."""
        key = measure, (*rows.items(), synthetic)
        if key not in self.strategies:
            # Which draws can be enumerated is known only once the factors that a first plan asks for are fitted.
            planner = self.store.planner_for(())
            first = planner.strategy(measure, rows, synthetic)
            informed = self.store.planner_for(first.plans)
            self.strategies[key] = (
                first if informed.finite == planner.finite else informed.strategy(measure, rows, synthetic)
            )
        return self.strategies[key]

    def factors_of(self, plan: Plan) -> dict[FactorKey, Factor]:
        return targeted_factors(plan, self.store) if self.is_targeted else self.store.factors_of(plan)

    def population(self, plan: Plan, members: Members) -> Population:
        """The rows from which the plan's inputs are resampled, with each member's weights."""
        if not plan.cells:
            return Population.blank(self.store.device)
        population = self.populations.of(plan.cells, members, self.subset(plan, members))
        return population.thinned(self.most_rows) if self.most_rows and not plan.is_weighted else population

    def subset(self, plan: Plan, members: Members) -> RowSubset | None:
        """The part of a long table that this scramble reads. None for all of it."""
        if not (self.turn and plan.cells and plan.is_random):
            return None
        return self.populations.subset(plan, members, *self.turn)

    def copies(self, plan: Plan, members: Members) -> int:
        """How many sets of random numbers the members get. Those that cost a pass each may as well add draws."""
        if members.rounds or not self.turn:
            return 1
        differ = any(factor.differs_among(members.folds) for factor in self.factors_of(plan).values())
        return members.folds if differ else 1

    def strata(self, plan: Plan, members: Members) -> int:
        """How many combinations of a row and a branch there are."""
        return plan.branches * (len(self.population(plan, members)) if plan.reads_rows else 1)

    def chunk(self, plan: Plan) -> int:
        """How many particles, counted over members and points, to hold at once."""
        widths = [factor.width for factor in self.factors_of(plan).values()]
        # A learned node's factor says how wide it is: a sparse one holds no number for each level.
        written = {number for number, step in plan.steps.items() if isinstance(step, Mechanism) and not step.factor}
        levels = [len(draw.levels) for draw in plan.draws if draw.gumbel or draw.mechanism in written]
        widest = max([1, len(plan.cells), *widths, *levels])
        return min(CHUNK, 8 * CHUNK // widest, 2 * MAX_KEPT // (1 + len(plan.draws)))

    def outcomes(
        self,
        plan: Plan,
        members: Members,
        known: Knowns,
        size: int,
        repeats: int,
        seed: int,
        proposal: ImportanceProposal | None = None,
    ) -> Iterator[tuple[slice, Iterator[Outcome]]]:
        """For each chunk of the `size` points, the outcome of each chunk of particles."""
        population = self.population(plan, members)
        factors = self.factors_of(plan)
        room = max(1, self.chunk(plan) // members.size)
        total = self.strata(plan, members) * repeats
        held = members.size * max(total, plan.elimination.size if plan.elimination else 1)
        width = max(1, min(size, room // min(64, total), MAX_KEPT // held))

        copies = self.copies(plan, members)
        named_levels = {} if plan.elimination or not plan.reads_rows else self._named_levels(plan)

        def run(
            part: Plan, here: Knowns, times: int, log_weights: Tensor | None, toward: ImportanceProposal | None = None
        ) -> Iterator[Outcome]:
            chunk = max(1, room // width)
            rows = population
            for name, number in named_levels.items():
                rows = rows.having(name, here[number])
            for particles in systematic(part, rows, times, seed, chunk, log_weights, toward, copies):
                yield Execution(part, factors, self.store, members, here, particles).run()

        for start in range(0, size, width):
            points = slice(start, min(size, start + width))
            here = at(known, points)
            weights = summed_out(plan, population, partial(run, here=here, times=1)) if plan.elimination else None
            yield points, run(plan, here, repeats, weights, proposal and proposal.at(points))

    def _named_levels(self, plan: Plan) -> dict[str, int]:
        """The inputs of many levels that the evidence fixes, each with the known step that says at which. Only the rows
        at those levels need be read, or a sweep over all the levels would take the square of the table's length."""
        named = {}
        for step in (plan.steps[number] for number in plan.filters):
            for cell, value in permutations(step.args) if isinstance(step, Apply) and step.name == "eq" else ():
                read = plan.steps[cell]
                is_known = isinstance(plan.steps[value], Known)
                if isinstance(read, InputCell) and is_known:
                    named[read.node] = value
        domains = self.store.study.domains
        return {name: value for name, value in named.items() if len(domains[name].levels) > MAX_ONE_HOT_LEVELS}


def knowns(plan: Plan, value: Callable[[t.Term], Tensor]) -> Knowns:
    """The value of each of the plan's known steps. `value` evaluates a term."""
    terms = {number: step.term for number, step in plan.every_step if isinstance(step, Known)}
    return {number: torch.atleast_2d(value(term))[..., None] for number, term in terms.items()}


def at(known: Knowns, points: slice | Tensor) -> Knowns:
    """The known values at some of the points."""
    return {number: value if value.shape[1] == 1 else value[:, points] for number, value in known.items()}
