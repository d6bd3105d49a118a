"""Runs a plan's steps on a chunk of particles.

Nodes are drawn in order, and evidence weighs the particles (likelihood weighting; Fung and Chang 1990). Worlds that
share a node's noise give counterfactuals by abduction, action and prediction (Pearl 2009, section 7.1).
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from math import log, prod

import numpy as np
import torch
from torch import Tensor

from dcgl.engine.noise import Noise
from dcgl.engine.particles import Particles, Population, systematic
from dcgl.estimation.store import FactorStore
from dcgl.identify.worlds import Apply, Known
from dcgl.model.arithmetic import RULE, apply, look_up
from dcgl.nn.factor import Factor
from dcgl.nn.members import Members
from dcgl.nn.written import gathered, is_list, out_of_range, require_valid, written_unit
from dcgl.planner.plan import Beyond, Choice, Closed, Divisor, Draw, FactorKey, Given, InputCell, Mechanism, Plan
from dcgl.units import Unit
from dcgl.units.base import Ranked
from dcgl.units.bernoulli import Bernoulli
from dcgl.units.ordinal import Ordinal
from dcgl.units.scores import below
from dcgl.units.tensors import torch_on

INNER_DRAWS = 64
INNER_CHUNK = 2**17
RARITIES = {"unusual": 0.01, "strained": 0.001, "doubtful": 0.9}
"""For each check of positivity: a level fails if it has less probability than this, and a number if it lies in the
tails that hold this much. `unusual` is for assigned values, `strained` for those that a formula or the evidence needs,
and `doubtful` for levels that are not nearly certain, which matter if the treatment is determined by its parents."""


@dataclass(frozen=True)
class Outcome:
    """All of one shape: [members or 1, points or 1, particles]. An output is 0 wherever the weight is."""

    outputs: list[Tensor]
    log_weight: Tensor
    rows: Tensor
    is_weighted: bool
    """Whether the weight can differ from one particle to the next."""
    is_alive: bool
    """Whether no particle has a weight of 0."""
    row: Tensor | None = None


class Execution:
    """One run of a plan on one chunk of particles. `values` has the result of each step so far."""

    def __init__(
        self,
        plan: Plan,
        factors: Mapping[FactorKey, Factor],
        store: FactorStore,
        members: Members,
        known: Mapping[int, Tensor],
        particles: Particles,
        rule_fold: int | None = None,
    ) -> None:
        """Given a `rule_fold`, each policy applies the rule that was learned without that fold."""
        self.plan, self.store, self.members, self.particles = plan, store, members, particles
        self.factors, self.rule_fold = factors, rule_fold
        self.values = dict(known)
        self.units: dict[int, Unit] = {}
        self.log_weight = particles.log_weight
        self.noises: dict[Hashable, Noise] = defaultdict(lambda: Noise(particles))
        self.earlier: dict[Hashable, list[tuple[int, Tensor]]] = defaultdict(list)

    def run(self) -> Outcome:
        """Runs the steps in order, and returns each particle's outputs and log-weight."""
        values = self.values
        filters = set(self.plan.filters)
        xp = torch_on(self.store.device)
        # A weight that cancels in every mean matters only if it is 0, and the fit itself has been asked that.
        unweighed = self.plan.constant_weight_draws if self.members.rounds and self.plan.outputs else ()
        readers = ((number, step) for number, step in self.plan.steps.items() if isinstance(step, Draw | Closed))
        last_reader = {step.args[0]: number for number, step in readers}
        for number, step in self.plan.steps.items():
            match step:
                case Known() | Given() | Mechanism():
                    pass
                case Choice(levels):
                    values[number] = self._branch(levels)
                case Divisor(inner):
                    values[number] = (-self._log_total(inner, {arg: values[arg] for arg in step.args})).exp()
                case Apply(_, args, keys, constants) if keys:
                    values[number] = look_up(xp, keys, [values[arg] for arg in args], constants)
                case Apply(name, args) if name.startswith(RULE):
                    policy = self.store.policies[name.removeprefix(RULE)]
                    rule = policy.rule if self.rule_fold is None else policy.folds[self.rule_fold]
                    values[number] = rule([values[arg] for arg in args])
                case Apply(name, args):
                    values[number] = apply(xp, name, [values[arg] for arg in args])
                case InputCell(node):
                    values[number] = self.particles.cells[node]
                case Draw(mechanism, noise, value=int(value)) if number in unweighed:
                    values[number] = values[value]
                    if step.shared:
                        self.noises[noise].abduct(self._unit(mechanism), values[value])
                        self.earlier[noise].append((mechanism, values[value]))
                case Draw():
                    values[number] = self._draw(step)
                case Closed(kind, (mechanism, *others)):
                    values[number] = self._closed(kind, mechanism, *(values[arg] for arg in others)).double()
                case Beyond(node, (value,), when_set, margin):
                    values[number] = self._beyond(node, values[value], when_set, margin).double()
            if isinstance(step, Draw | Closed) and last_reader[step.args[0]] == number:
                self.units.pop(step.args[0], None)
            if number in filters:
                self._weigh((values[number].abs() > 0).double().log())
                self._thin(values[number])
        for number in self.plan.weight_factors:
            self._weigh(values[number].abs().log())

        outputs = [values[output] for output in self.plan.outputs]
        shape = np.broadcast_shapes(
            (1, 1, len(self.particles)), self.log_weight.shape, *(output.shape for output in outputs)
        )
        alive = self.log_weight > -torch.inf
        is_alive = bool(alive.all())
        outputs = [(output if is_alive else torch.where(alive, output, 0)).expand(shape) for output in outputs]
        return Outcome(
            outputs,
            self.log_weight.expand(shape),
            self.particles.rows,
            self.log_weight.shape[2] > 1,
            is_alive,
            self.particles.row,
        )

    def _thin(self, condition: Tensor) -> None:
        """A condition on the rows comes before any draw, so the rows that fail it need go no further."""
        if self.particles.may_thin and not self.noises and not self.units and condition.shape[-1] > 1:
            kept = (condition.abs() > 0).flatten(0, -2).any(0).nonzero()[:, 0]
            kept = kept if len(kept) else kept.new_zeros(1)
            self.values |= {key: value[..., kept] for key, value in self.values.items() if value.shape[-1] > 1}
            self.log_weight = self.log_weight[..., kept]
            self.particles.keep(kept)

    def _branch(self, levels: tuple[float, ...]) -> Tensor:
        return self.log_weight.new_tensor(levels)[self.particles.digit(len(levels))]

    def _log_total(self, plan: Plan, given: dict[int, Tensor]) -> Tensor:
        """The total weight of an inner plan, for which each particle of this one is a point."""
        _, *shape = np.broadcast_shapes((1, 1, 1), *(value.shape for value in given.values()))
        known = {key: value.expand(-1, *shape).flatten(1)[..., None] for key, value in given.items()}
        chunk = max(1, INNER_CHUNK // (self.members.size * prod(shape)))
        repeats = INNER_DRAWS if plan.is_random else 1
        total = self.log_weight.new_tensor(-torch.inf)
        for particles in systematic(plan, Population.blank(total.device), repeats, self.particles.seed + 1, chunk):
            inner = Execution(plan, self.factors, self.store, self.members, known, particles, self.rule_fold).run()
            total = total.logaddexp(inner.log_weight.logsumexp(-1))
        return total.expand(-1, prod(shape)).unflatten(1, shape)

    def _weigh(self, log_weight: Tensor) -> None:
        self.log_weight = (self.log_weight + log_weight).nan_to_num(-torch.inf, -torch.inf, -torch.inf)

    def _unit(self, number: int) -> Unit:
        if number not in self.units:
            step = self.plan.steps[number]
            assert isinstance(step, Mechanism)
            self.units[number] = self._assemble(step)
        return self.units[number]

    def _assemble(self, step: Mechanism) -> Unit:
        """The node's distribution at each particle, from its fitted factor and the parameters that are written out."""
        written = gathered({name: [self.values[arg] for arg in entries] for name, entries in step.written})
        if step.distribution and written:
            # A proposal's particles come after plain ones, so where they alone find a fault, it is too remote to count.
            for name in written if self.particles.from_proposal else ():
                self._weigh((~out_of_range(step.distribution, name, written)).double().log())
            fit = slice(self.members.folds)
            require_valid(step.node, step.distribution, written, fit, self.log_weight[fit] > -torch.inf)
        for name in written:
            if is_list(name) or name.rpartition(".")[2] == "p":
                written[name] = written[name].clamp(0, 1)
        if step.factor:
            predictors = [self.values[arg] for arg in step.predictors]
            return self.factors[step.factor](predictors, written, self._members_for(step))
        assert step.distribution is not None
        return written_unit(step.distribution, written, self.store.device)

    def _members_for(self, step: Mechanism) -> Members:
        """One stands for all, if they would all give the same."""
        assert step.factor is not None
        if self.members.rounds or any(len(self.values[arg]) > 1 for arg in step.args):
            return self.members
        return self.members if self.factors[step.factor].differs_among(self.members.folds) else Members()

    def _draw(self, draw: Draw) -> Tensor:
        """The node's value at each particle. One that is observed, enumerated or truncated also weights them."""
        unit = self._unit(draw.mechanism)
        noise = self.noises[draw.noise]
        if draw.how in ("observe", "enumerate"):
            value = self._branch(draw.levels) if draw.value is None else self.values[draw.value]
            self._weigh(noise.observe(draw, unit, value))
        else:
            for comparison, bound in draw.bounds:
                self._weigh(noise.confine(unit.ranked.where(comparison, self.values[bound])))
            if noise.may_oversample(draw, unit):
                value, log_weight = noise.oversampled(unit.ranked)
                self._weigh(log_weight)
            else:
                value = noise.sample(draw, unit)
            # Equal parents and equal noise give an equal value; rounding must not make `y[t = 1] > y` true.
            for mechanism, earlier in self.earlier[draw.noise]:
                pairs = zip(self.plan.steps[mechanism].args, self.plan.steps[draw.mechanism].args, strict=True)
                if (same := _where_equal([(self.values[a], self.values[b]) for a, b in pairs])) is not None:
                    value = torch.where(same, earlier, value)
        self.earlier[draw.noise].append((draw.mechanism, value))
        return value

    def _closed(self, kind: str, mechanism: int, value: Tensor | None = None) -> Tensor:
        """The result of a `Closed` step: a mean, a probability, or whether a check fails."""
        step = self.plan.steps[mechanism]
        assert isinstance(step, Mechanism)
        if step.factor and value is None:
            factor = self.factors[step.factor]
            predictors = [self.values[arg] for arg in step.predictors]
            if kind == "unseen":
                return factor.lacks_rows(predictors)
            if kind == "unrecorded":
                return self.store.missingness(step.factor)(predictors, self.members)[..., 1] < RARITIES["unusual"]
            if not step.written and (mean := factor.mean(predictors, self._members_for(step))) is not None:
                return mean
        unit = self._unit(mechanism).ranked
        if value is None:
            return unit.mean
        if kind == "impossible":
            return unit.loglk(value) == -torch.inf
        if kind not in RARITIES:
            return unit.chance(kind, value)
        if not isinstance(unit, Bernoulli | Ordinal):
            return _is_in_tails(unit, value, RARITIES[kind])
        is_level = torch.isin(value, unit.levels if isinstance(unit, Ordinal) else value.new_tensor([0, 1]))
        is_rare = unit.loglk(value) < log(RARITIES[kind])
        return is_rare if is_level.all() else torch.where(is_level, is_rare, _is_in_tails(unit, value, RARITIES[kind]))

    def _beyond(self, node: str, value: Tensor, when_set: bool, margin: float) -> Tensor:
        seen = self.store.extent(node, when_set)
        if self.store.study.domains[node].closed:
            return ~torch.isin(value, seen)
        starts, ends = seen
        slack = margin * (ends[-1] - starts[0])
        begun = torch.bucketize(value.contiguous(), starts - slack, right=True)
        return begun == torch.bucketize(value.contiguous(), ends + slack)


def _is_in_tails(unit: Ranked, value: Tensor, mass: float) -> Tensor:
    """Whether the value lies in the two tails that hold this much between them.

    A point mass further out does not count. Spending of 3 is rare if people spend either nothing or far more.
    """
    low, high = unit.scores(value)
    under, over = below(high), below(-low)
    is_in_tails = under.minimum(over) < mass / 2
    for atom in unit.atoms:
        tail = torch.where(atom < value, under, over) - unit.logmass(atom).exp()
        is_in_tails = is_in_tails | ((tail < mass / 2) & (atom != value))
    return is_in_tails


def _where_equal(pairs: list[tuple[Tensor, Tensor]]) -> Tensor | None:
    """The mask of where every pair is equal, or None if that is nowhere. The smallest pairs often settle that."""
    same = None
    for first, second in sorted(pairs, key=lambda pair: max(map(Tensor.numel, pair))):
        same = first == second if same is None else same & (first == second)
        if not same.any():
            return None
    return same
