"""The one-step estimate of some targets that are read off the same histories."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from math import log2

import torch
from torch import Tensor

from dcgl.engine.checks import Checks, merge
from dcgl.engine.debiasing.small_samples import PSEUDO_EVENTS
from dcgl.engine.designs.feedback.components import Components
from dcgl.engine.designs.feedback.dynamics import Dynamics
from dcgl.engine.designs.feedback.overlap import OverlapOverTime
from dcgl.engine.designs.feedback.sieve import Sieve
from dcgl.engine.designs.feedback.simulation import EvidenceSteps, Simulation, drawn_instances, simulations, with_param
from dcgl.engine.designs.feedback.targets import Target
from dcgl.estimation.weighted import multiplier_bootstrap
from dcgl.identify.events import impossible_evidence
from dcgl.identify.worlds import Known
from dcgl.model import terms as t
from dcgl.nn.seeds import generator, normal
from dcgl.planner.plan import FactorKey

# These are local heuristics, set by judgement.
HISTORIES = 2**14
"""About how many histories are drawn, but at least `MIN_REPEATS` for each unit. Their noise is part of the interval."""
MIN_REPEATS = 8
FEW_UNITS, FEW_HISTORIES = 10, 100
"""An answer is flagged if its evidence leaves a smaller effective number of either."""
FEW_EVENTS = 10
"""With fewer expected events, an indicator gets a share of the variance of pseudo-events."""

_Block = tuple[Tensor, dict[EvidenceSteps, Tensor]]
"""Each target's expression, as [targets, histories], and the weights of the histories under each evidence."""


@dataclass
class Correction:
    """The targets' plug-in values, from every block of histories, and their gradients, from each fold's first."""

    dynamics: Dynamics
    targets: list[Target]
    size: int
    """How many measures there are in all."""
    name: str
    """It seeds the noise that is the targets' own."""
    sieves: dict[FactorKey, Sieve]
    """The sieves made so far, to which this adds its own."""
    checks: Checks = field(default_factory=dict)
    _gradients: dict[FactorKey, Tensor] = field(default_factory=dict)
    _slopes: dict[str, Tensor] = field(default_factory=dict)

    def estimate(self) -> tuple[Tensor, Tensor]:
        """What the targets add to each measure's value [measures] and replicates [replicates, measures]."""
        store, cohort = self.dynamics.store, self.dynamics.cohort
        repeats = max(MIN_REPEATS, 2 ** round(log2(HISTORIES / len(cohort.units))))
        units, blocks = [], list[_Block]()
        mass = cohort.weight.new_full((len(self.targets),), 1e-300)
        for simulation, is_first in simulations(self.dynamics, repeats):
            units.append(simulation.units)
            blocks.append(self._read(simulation))
            if is_first:
                mass += self._differentiate(simulation, blocks[-1])
        plug_in, unit_influence = self._plug_in(blocks, repeats)
        value = self._by_measure(plug_in)
        unit_influence = self._by_measure(unit_influence)[:, torch.cat(units).argsort()]

        influence = value.new_zeros(self.size, len(store.dataset))
        if self.dynamics.unrolled.timeline.is_series:
            moves = self._noise(len(cohort.units), "histories") @ unit_influence.T
        else:
            influence.index_add_(1, cohort.records, unit_influence)
            moves = self._noise(1, self.name) * self._by_measure(self._rare_event_variance(plug_in, blocks)).sqrt()
        for key, gradient in self._gradients.items():
            sieve = self.sieves[key]
            row_influence, loadings = sieve.correction(self._by_measure(gradient / mass[:, None]))
            value += row_influence.sum(1)
            moves += self._noise(loadings.shape[1], str(key)) @ loadings.T
            influence.index_add_(1, sieve.mechanism.records[sieve.mechanism.rows], row_influence)
        for name, slope in self._slopes.items():
            replicates = store.params[name][store.options.folds :] - store.params[name][0]
            moves += replicates[:, None] * self._by_measure(slope / mass)
        for kind, node, share in self._overlap.shares():
            self._record_check(kind, node, mass.new_full(mass.shape, share))
        return value, moves + multiplier_bootstrap(store.dataset.multipliers, influence)

    def _read(self, simulation: Simulation) -> _Block:
        evidences = dict.fromkeys(target.evidence for target in self.targets)
        weights = {evidence: simulation.weight(evidence) for evidence in evidences}
        return torch.stack([simulation.value(target.step) for target in self.targets]), weights

    def _plug_in(self, blocks: list[_Block], repeats: int) -> tuple[Tensor, Tensor]:
        """The targets' values over all the histories, and each unit's influence on them, as [targets, units]."""
        values, influence, few_units, few_histories = [], [], [], []
        for place, target in enumerate(self.targets):
            weight = torch.cat([weights[target.evidence] for _, weights in blocks])
            if not weight.sum() > 0:
                raise impossible_evidence(target.measure, f", or is too rare to occur in {len(weight):,} histories")
            value, history_influence = target.linearised(torch.cat([drawn[place] for drawn, _ in blocks]), weight)
            values.append(value)
            influence.append(history_influence.view(-1, repeats).sum(1))
            is_weighed = target.evidence != EvidenceSteps()
            few_units.append(is_weighed and _effective_size(weight.view(-1, repeats).sum(1)) < FEW_UNITS)
            few_histories.append(is_weighed and _effective_size(weight) < FEW_HISTORIES)
        self._record_check("rows", "", self._places.new_tensor(few_units))
        self._record_check("draws", "", self._places.new_tensor(few_histories))
        return torch.stack(values), torch.stack(influence)

    def _differentiate(self, simulation: Simulation, block: _Block) -> Tensor:
        """Adds one block's part to the gradients in each mechanism and `param`. Returns its weight, as [targets]."""
        mass = torch.stack([block[1][target.evidence].sum() for target in self.targets])
        value, influence = self._linearised(block)
        influence = (influence * mass[:, None]).nan_to_num(0).float()
        for (number, exact), places in self._readers.items():
            sieve, kept = self._sieve(number), simulation.at_risk(number).nonzero()[:, 0]
            drawn, predictors = simulation.value(number if exact is None else exact), simulation.predictors(number)
            part = sieve.gradient(simulation.unit(number), drawn, predictors, kept, influence[places][:, kept])
            total = self._gradients.setdefault(sieve.mechanism.key, part.new_zeros(len(self.targets), part.shape[1]))
            total[places] += part
            self._overlap.check_support(number, sieve.outside(predictors), kept)
            self._overlap.check_drift(number, sieve.in_tails(predictors), kept)
        for name in self._params:
            members = self.dynamics.store.params[name]
            step = members.std().clamp(min=1e-9)
            moved, _ = self._linearised(self._read(with_param(simulation, name, members[0] + step)))
            self._slopes[name] = self._slopes.get(name, 0) + ((moved - value) / step * mass).nan_to_num(0)
        self._overlap.check_propensities(simulation)
        return mass

    def _linearised(self, block: _Block) -> tuple[Tensor, Tensor]:
        drawn, weights = block
        pairs = [target.linearised(drawn[place], weights[target.evidence]) for place, target in enumerate(self.targets)]
        return torch.stack([value for value, _ in pairs]), torch.stack([influence for _, influence in pairs])

    def _rare_event_variance(self, values: Tensor, blocks: list[_Block]) -> Tensor:
        """[targets]: where a learned indicator hardly ever varies, its influence values are all near 0. It then gets
        the variance of two events, as in Agresti and Coull's interval (1998), among half the units, as in one arm."""
        is_indicator = torch.stack([((drawn == 0) | (drawn.abs() == 1)).all(1) for drawn, _ in blocks]).all(0)
        learned = self.dynamics.cells.keys() | {number for number, _ in self._readers}
        is_learned = [not learned.isdisjoint(self.dynamics.worlds.ancestors([target.step])) for target in self.targets]
        units = self.dynamics.cohort.histories.shape[0] / 2
        rarity = (1 - units * values.abs().minimum(1 - values.abs()) / FEW_EVENTS).clamp(0, 1)
        variance = rarity * PSEUDO_EVENTS / (units + PSEUDO_EVENTS) ** 2
        return torch.where(is_indicator & is_indicator.new_tensor(is_learned), variance, 0)

    def _noise(self, size: int, name: str) -> Tensor:
        """[replicates, size]: Normal numbers, which are the same for every measure."""
        dataset = self.dynamics.store.dataset
        return normal((len(dataset.multipliers), size), generator(dataset.seed, name), dataset.weight)

    def _sieve(self, number: int) -> Sieve:
        """The sieve of a learned instance's mechanism, which is built on first use."""
        source, store = self.dynamics.source_of(number), self.dynamics.store
        assert source is not None
        if source.key not in self.sieves:
            mechanism, params = self.dynamics.mechanism(source), {name: at[0] for name, at in store.params.items()}
            options = store.options.updated(mechanism.node.settings)
            self.sieves[source.key] = Sieve(mechanism, options, Components(mechanism, params))
        return self.sieves[source.key]

    @cached_property
    def _readers(self) -> dict[tuple[int, int | None], list[int]]:
        """For each learned instance, with its exact value if evidence gives one: the targets that depend on it."""
        readers: dict[tuple[int, int | None], list[int]] = defaultdict(list)
        for place, target in enumerate(self.targets):
            drawn = drawn_instances([target.step, *target.evidence.steps(self.dynamics)], self.dynamics)
            exact = [(number, value) for number, value in target.evidence.exact if self.dynamics.source_of(number)]
            for instance in [*((number, None) for number in sorted(drawn)), *exact]:
                readers[instance].append(place)
        return readers

    @cached_property
    def _params(self) -> list[str]:
        worlds = self.dynamics.worlds
        roots = [step for target in self.targets for step in (target.step, *target.evidence.steps(self.dynamics))]
        known = [step.term for number in worlds.ancestors(roots) if isinstance(step := worlds.steps[number], Known)]
        return sorted(term.name for term in known if isinstance(term, t.Param))

    @cached_property
    def _overlap(self) -> OverlapOverTime:
        return OverlapOverTime(self.dynamics, frozenset().union(*(target.assignments for target in self.targets)))

    def _record_check(self, kind: str, node: str, shares: Tensor) -> None:
        """Records a check, given the share that fails it for each target."""
        worst = shares.new_zeros(self.size, dtype=torch.float32)
        merge(self.checks, {(kind, node): worst.scatter_reduce(0, self._places, shares.float(), "amax")})

    def _by_measure(self, values: Tensor) -> Tensor:
        """From [targets, ...] to [measures, ...]."""
        return values.new_zeros(self.size, *values.shape[1:]).index_add_(0, self._places, values)

    @cached_property
    def _places(self) -> Tensor:
        return torch.tensor([target.place for target in self.targets], device=self.dynamics.store.device)


def _effective_size(weights: Tensor) -> float:
    """Kish's effective sample size."""
    return float(weights.sum() ** 2 / weights.square().sum())
