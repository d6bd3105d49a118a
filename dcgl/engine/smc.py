"""Finds the noise that unlikely evidence needs, by sequential Monte Carlo with tempering (Del Moral et al. 2006).

The evidence is imposed a little at a time, with systematic resampling and Metropolis-Hastings moves at each step. What
it finds only shapes a proposal, so a poor search costs precision alone. The constants are heuristics.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from dcgl.engine.elimination import summed_out
from dcgl.engine.execution import Execution, Outcome
from dcgl.engine.particles import Particles, Population, inverse_cdf, systematic
from dcgl.engine.proposals import ImportanceProposal
from dcgl.estimation.store import FactorStore
from dcgl.identify.worlds import Apply
from dcgl.model.arithmetic import LEAST_CODE
from dcgl.model.graph import closure
from dcgl.nn.members import Members
from dcgl.nn.seeds import normal, permutation, uniform
from dcgl.planner.plan import Draw, Plan
from dcgl.units.scores import MAX_NOISE

ESS_SHARE = 0.4
"""The effective sample size that each step leaves, as a share of the draws."""
MOVES = 4
MAX_STEPS = 60
FULL_STRENGTH = 1e12
"""The strength at which the conditions count as imposed. Likelihoods are in full from a strength of 1."""


def relevant_dimensions(plan: Plan, event: bool) -> list[int]:
    """The dimensions of the noise that the weight depends on, and if the output is an `event`, those of that too."""
    steps = plan.steps
    draws = {number: step for number, step in steps.items() if isinstance(step, Draw)}
    weighed = [number for number, draw in draws.items() if draw.how == "observe" or draw.bounds]
    roots = [*weighed, *plan.filters, *plan.weight_factors, *plan.outputs[:event]]
    noises = {draws[number].noise for number in closure(roots, lambda number: steps[number].args) if number in draws}
    matters = [draw.noise in noises for draw in plan.draws for _ in range(draw.uniforms)]
    return [dimension for dimension, is_relevant in enumerate(matters) if is_relevant]


@dataclass(frozen=True)
class _Draws:
    """Tensors are [points, draws, …]."""

    scores: Tensor
    row: Tensor
    branch: Tensor
    loglk: Tensor
    shortfall: Tensor
    """How far each is from meeting the conditions."""

    def log_target(self, strength: Tensor) -> Tensor:
        return strength.clamp(max=1) * self.loglk - strength * self.shortfall


@dataclass(frozen=True)
class TemperedSMC:
    """The search at some points of a sweep. Its `strength` is the inverse temperature."""

    plan: Plan
    store: FactorStore
    population: Population
    members: Members
    known: Mapping[int, Tensor]
    dimensions: Tensor
    shape: tuple[int, int]
    """Points, and draws for each."""
    rng: torch.Generator
    event: bool = False
    """Whether the output, a probability, is sought along with the evidence."""

    def proposal(self) -> ImportanceProposal:
        """Tempers, resamples and moves the draws until they meet the evidence, and fits a proposal to them."""
        draws = self._evaluated(self._normal(), *self._strata())
        strength, idle = draws.loglk.new_zeros(self.shape[0], 1), 0
        for _ in range(MAX_STEPS):
            stronger = _next_strength(draws, strength)
            draws = self._resampled(draws, _increments(draws, strength, stronger))
            strength = stronger
            for _ in range(MOVES):
                draws = self._metropolis_step(draws, strength)
            idle += bool((strength >= FULL_STRENGTH).all())
            if idle > (3 if draws.shortfall.any() else 1):
                break
        return ImportanceProposal.around(self.dimensions, draws.scores)

    def _normal(self) -> Tensor:
        return normal((*self.shape, len(self.dimensions)), self.rng, self.dimensions.float()).double()

    def _uniform(self) -> Tensor:
        return uniform(self.shape, self.rng, self.population.log_shares)

    @property
    def _points(self) -> Tensor:
        return torch.arange(self.shape[0], device=self.store.device)[:, None]

    def _strata(self) -> tuple[Tensor, Tensor]:
        row = self.population.row_at(self._uniform()) * self.plan.reads_rows
        return row, (self._uniform() * self.plan.branches).long()

    @cached_property
    def _eliminated(self) -> Tensor:
        """The log-weight of each row and branch, of which the row's share is in how often it is drawn already."""
        factors = self.store.factors_of(self.plan)
        chunk = 4 * self.shape[1]

        def run(part: Plan, *, log_weights: Tensor | None) -> Iterator[Outcome]:
            for particles in systematic(part, self.population, 1, 0, chunk, log_weights):
                yield Execution(part, factors, self.store, self.members, self.known, particles).run()

        logs = summed_out(self.plan, self.population, run).unflatten(2, (-1, self.plan.branches))
        shares = self.population.log_shares[0, :, None] if self.plan.reads_rows else 0
        return (logs - shares).expand(-1, self.shape[0], -1, -1)

    def _resampled(self, draws: _Draws, log_weights: Tensor) -> _Draws:
        places = (torch.arange(self.shape[1], device=self.store.device) + self._uniform()[:, :1]) / self.shape[1]
        chosen = inverse_cdf(log_weights.softmax(1), places)
        return _Draws(*(tensor[self._points, chosen] for tensor in vars(draws).values()))

    def _metropolis_step(self, draws: _Draws, strength: Tensor) -> _Draws:
        """One Metropolis-Hastings move of each draw. Some try another row and branch as well.

        The proposal is Crank-Nicolson's about the draws' Normal fit (Cotter et al. 2013), or that of differential
        evolution (ter Braak 2006), which follows a bend or jumps between modes.
        """
        fit = ImportanceProposal.around(self.dimensions, draws.scores, 1)
        length = 30 ** -self._uniform()[..., None].square()
        here = fit.standardised(draws.scores, 0)
        there = (1 - length**2).sqrt() * here + length * self._normal()
        first, second = (draws.scores[:, permutation(self.shape[1], self.rng, self.store.device)] for _ in range(2))
        along = self._uniform() < (0.5 if len(self.dimensions) < 8 else 0.2)
        scores = torch.where(along[..., None], draws.scores + length * (first - second), fit.placed(there, 0))
        fresh = self._uniform() < 0.25
        strata = (torch.where(fresh, *pair) for pair in zip(self._strata(), (draws.row, draws.branch), strict=True))
        tried = self._evaluated(scores, *strata)
        gain = tried.log_target(strength) - draws.log_target(strength) + (draws.scores**2 - scores**2).sum(-1) / 2
        taken = self._uniform().log() < gain + ~along * (there**2 - here**2).sum(-1) / 2
        pairs = zip(vars(tried).values(), vars(draws).values(), strict=True)
        return _Draws(*(torch.where(taken[..., None] if new.ndim > 2 else taken, new, old) for new, old in pairs))

    @cached_property
    def _unfiltered(self) -> Plan:
        return replace(self.plan, filters=())

    def _evaluated(self, scores: Tensor, row: Tensor, branch: Tensor) -> _Draws:
        plan = self._unfiltered
        every = scores.new_zeros(1, *self.shape, sum(draw.uniforms for draw in self.plan.draws))
        every[..., self.dimensions] = scores.clamp(-MAX_NOISE, MAX_NOISE)
        cells = {name: values[row][None] for name, values in self.population.values.items()}
        particles = Particles(
            cells, scores.new_zeros(1, 1, 1), every, 0, branch[None], scores.new_ones(1), from_proposal=True
        )
        run = Execution(plan, self.store.factors_of(plan), self.store, self.members, self.known, particles)
        loglk, conditions = run.run().log_weight, [*self.plan.filters]
        if plan.elimination:
            loglk = loglk + self._eliminated[:, self._points, row, branch]
        for number in _factors(plan, plan.outputs[0]) if self.event else ():
            loglk = loglk + torch.where(run.values[number] > 0, run.values[number].log(), 0)
            conditions.append(number)
        shortfall = sum((_shortfall(plan, run.values, step, True) for step in conditions), scores.new_zeros(1, 1, 1))
        return _Draws(
            scores,
            row,
            branch,
            loglk.logsumexp(0).nan_to_num(-1e100, -1e100, -1e100).expand(self.shape),
            shortfall.mean(0).nan_to_num(1e100, 1e100).expand(self.shape),
        )


def _increments(draws: _Draws, strength: Tensor, stronger: Tensor) -> Tensor:
    return (stronger.clamp(max=1) - strength.clamp(max=1)) * draws.loglk - (stronger - strength) * draws.shortfall


def _next_strength(draws: _Draws, strength: Tensor) -> Tensor:
    """The strength that leaves `ESS_SHARE` of the effective size of the possible draws, by bisection in logarithms."""
    wanted = ESS_SHARE * ((draws.loglk > -1e100) & (draws.shortfall < 1e100)).sum(1, keepdim=True)
    power = torch.full_like(strength, -15.0)
    for halvings in range(10):
        weights = _increments(draws, strength, strength + 10 ** (further := power + 16 / 2**halvings)).softmax(1)
        power = torch.where(1 / weights.square().sum(1, keepdim=True) >= wanted, further, power)
    return (strength + 10**power).clamp(max=FULL_STRENGTH)


def _factors(plan: Plan, number: int) -> Iterator[int]:
    match plan.steps[number]:
        case Apply("mul" | "and", args):
            for arg in args:
                yield from _factors(plan, arg)
        case _:
            yield number


def _shortfall(plan: Plan, values: Mapping[int, Tensor], number: int, wanted: bool) -> Tensor:
    """0 where a condition is as wanted; elsewhere the gap between the sides of its comparisons, or failing that 1."""
    fails = ((values[number] != 0) != wanted).double()
    match plan.steps[number]:
        case Apply("not", (operand,)):
            return _shortfall(plan, values, operand, not wanted)
        case Apply("and" | "or" as name, (first, second)):
            parts = _shortfall(plan, values, first, wanted), _shortfall(plan, values, second, wanted)
            return torch.add(*parts) if (name == "and") == wanted else torch.minimum(*parts)
        case Apply("lt" | "le" | "gt" | "ge" | "eq", (left, right)):
            gap = (values[left] - values[right]).abs()
            return fails * torch.where((gap == 0) | (values[left] >= LEAST_CODE), 1, gap)
    return fails
