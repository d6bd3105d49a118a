"""Measures over time: their plug-in values from simulated histories, the corrections, and the bootstrap replicates."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import blake2b
from math import log2

import torch
from torch import Tensor

from dcgl.diagnostics import Log, error
from dcgl.engine.checks import Checks, merge
from dcgl.engine.debiasing.functionals import Debiased
from dcgl.engine.designs.feedback.curves import Curves
from dcgl.engine.designs.feedback.dynamics import Dynamics
from dcgl.engine.designs.feedback.sieve import Sieve
from dcgl.engine.designs.feedback.simulation import Evidence, Simulation, drawn_instances, simulations, with_param
from dcgl.engine.designs.task import DesignTask
from dcgl.identify.events import impossible_evidence, unfold
from dcgl.identify.summands import summands
from dcgl.identify.worlds import Known
from dcgl.model import terms as t
from dcgl.model.coercion import Coercion
from dcgl.model.printer import show
from dcgl.model.typecheck import Checker
from dcgl.nn.seeds import generator, normal
from dcgl.planner.designs.feedback import GFormula
from dcgl.planner.designs.summary import DesignSummary
from dcgl.planner.designs.unrolling import unrolled_for
from dcgl.planner.plan import FactorKey
from dcgl.units.scores import below

# These are local heuristics, set by judgement.
HISTORIES = 2**14
"""About how many are drawn, unless that leaves a unit fewer than `MIN_REPEATS`. Their noise is part of the interval."""
MIN_REPEATS = 8
QUANTILE_WINDOW = 0.05
"""How far to each side of its probability a quantile is followed, to find its slope."""
UNLIKELY, FAR_TAIL = 0.01, 0.001
"""An assigned level with a smaller propensity is unlikely, and so is a number with a smaller tail."""
FEW_UNITS, FEW_HISTORIES = 10, 100


def estimate(term: GFormula, task: DesignTask) -> tuple[Tensor, Checks]:
    """The measure at each point, as [members, points], with its checks."""
    store, members = task.store, task.members
    measures = measures_at_points(term, task)
    digest = blake2b("\n".join(map(show, measures)).encode(), digest_size=16).hexdigest()
    debiased, summary = store.once(("g-formula", digest), lambda: _estimated(term, measures, task))
    task.summaries.append(summary)
    moves = debiased.moves[: members.size - members.folds].double()
    return torch.cat([debiased.value.expand(members.folds, -1), debiased.value + moves]), dict(debiased.checks)


def measures_at_points(term: GFormula, task: DesignTask) -> list[t.Measure]:
    study = task.store.study
    coercion = Coercion(Checker(study.graph, study.domains, Log()))
    return [t.mapped(case.measure, coercion.term) for case in task.at_each_point(term)]


def dynamics_for(term: GFormula, measures: Sequence[t.Measure], task: DesignTask, takes_cells: bool) -> Dynamics:
    store = task.store
    if not store.has_rows:
        hint = "pass --data; or put the query in the model before `dcgl fit`, which then saves its answer"
        raise error("no-data", term.span, "histories start from the table's units, which a saved fit lacks", hint)
    assert store.study.graph.timeline is not None
    return Dynamics(store, unrolled_for(store.study, store.study.graph.timeline, measures), term.needed, takes_cells)


def _estimated(term: GFormula, measures: list[t.Measure], task: DesignTask) -> tuple[Debiased, DesignSummary]:
    """The measures, and beside them the curves over time that they lie on, which share their histories."""
    dynamics = dynamics_for(term, measures, task, takes_cells=True)
    curves = Curves(measures, dynamics.unrolled)
    distinct = list(dict.fromkeys([*measures, *curves.measures]))
    value, moves, checks = _Estimation(dynamics, distinct).estimate()
    places = {measure: place for place, measure in enumerate(distinct)}
    own, drawn = ([places[measure] for measure in some] for some in (measures, curves.measures))
    checks = {key: share[own] for key, share in checks.items()}
    debiased = Debiased(value[own], moves[:, own].float(), checks, torch.full_like(value[own], torch.nan))
    return debiased, curves.summary(value[drawn], moves.std(0)[drawn], len(dynamics.cohort.histories.row))


@dataclass(frozen=True)
class _Target:
    """A summand of an expectation, or else a whole measure. No node is in it twice, so its histories have a density."""

    measure: int
    """The place of the measure that it belongs to."""
    kind: str
    step: int
    evidence: Evidence
    probability: float
    """For a quantile, which."""
    assignments: frozenset[tuple[int, int]]
    """The natural instance and the value of each assigned node."""
    worlds: frozenset[t.World]


@dataclass
class _Estimation:
    dynamics: Dynamics
    measures: list[t.Measure]
    _sieves: dict[FactorKey, Sieve] = field(default_factory=dict)

    def estimate(self) -> tuple[Tensor, Tensor, Checks]:
        """The values [measures], how far each replicate is from them [replicates, measures], and the checks."""
        dataset, targets = self.dynamics.store.dataset, self._targets
        groups: dict[frozenset[t.World], list[int]] = defaultdict(list)
        for place, target in enumerate(targets):
            groups[target.worlds].append(place)
        value, moves = dataset.weight.new_zeros(len(self.measures)), dataset.weight.new_zeros(())
        checks: Checks = {}
        for places in groups.values():
            group = _Group(self, [targets[place] for place in places])
            own_value, own_moves = group.estimate()
            value, moves = value + own_value, moves + own_moves
            merge(checks, group.checks)
        return value, moves, checks

    def sieve(self, number: int) -> Sieve:
        """That of a learned instance's mechanism."""
        source, store = self.dynamics.source_of(number), self.dynamics.store
        assert source is not None
        if source.key not in self._sieves:
            mechanism, params = self.dynamics.mechanism(source), {name: at[0] for name, at in store.params.items()}
            self._sieves[source.key] = Sieve(mechanism, store.options.updated(mechanism.node.settings), params)
        return self._sieves[source.key]

    @cached_property
    def _targets(self) -> list[_Target]:
        dynamics, targets = self.dynamics, list[_Target]()
        naturals: dict[tuple[int, str, tuple[t.Term, ...]], tuple[int, int]] = {}
        for place, measure in enumerate(self.measures):
            unfolded = unfold(dynamics.unrolled.measure(measure), {}, dynamics.study)
            worlds, kind = unfolded.worlds, measure.kind
            roots = summands(worlds, unfolded.targets[0]) if kind == "E" else unfolded.targets[:1]
            # Hashing a long world is slow, so each assignment's natural value is looked up for one measure alone.
            read = {
                (id(world), each.node, measure.evidence): (world, value) for each, world, value in unfolded.assignments
            }
            new = {
                key: (worlds.natural(key[1], world), value)
                for key, (world, value) in read.items()
                if key not in naturals
            }
            numbers = dynamics.adopt(unfolded)
            naturals |= {key: (numbers[natural], numbers[value]) for key, (natural, value) in new.items()}
            evidence = Evidence.of(unfolded, numbers, dynamics)
            level = worlds.steps[unfolded.targets[-1]] if kind == "quantile" else None
            probability = float(level.term.value) if isinstance(level, Known) and isinstance(level.term, t.Const) else 0
            assignments = frozenset(naturals[key] for key in read)
            # The curves of a contrast's sides share its histories, unless a sweep makes them too many to hold.
            named = frozenset(part.world for part in t.walk(measure) if isinstance(part, t.In))
            named = next((target.worlds for target in targets[::-1] if named <= target.worlds), named)
            targets += [
                _Target(place, kind, numbers[root], evidence, probability, assignments, named) for root in roots
            ]
        return targets


@dataclass
class _Group:
    """Targets in the same worlds, which are read off the same histories."""

    estimation: _Estimation
    targets: list[_Target]
    checks: Checks = field(default_factory=dict)
    _gradients: dict[FactorKey, tuple[Sieve, Tensor]] = field(default_factory=dict)
    _slopes: dict[str, Tensor] = field(default_factory=dict)
    _shares: dict[tuple[str, str, int], list[float]] = field(default_factory=lambda: defaultdict(list))
    """By the kind of check, the node and the instance: the share that fails in each block."""

    @property
    def dynamics(self) -> Dynamics:
        return self.estimation.dynamics

    def estimate(self) -> tuple[Tensor, Tensor]:
        """What the targets add to each measure's value [measures] and replicates [replicates, measures]."""
        store, cohort = self.dynamics.store, self.dynamics.cohort
        repeats = max(MIN_REPEATS, 2 ** round(log2(HISTORIES / len(cohort.units))))
        units, values, weights, mass = [], [], [], store.dataset.weight.new_zeros(len(self.targets))
        for simulation, is_first in simulations(self.dynamics, repeats):
            units.append(simulation.units)
            own_values, own_weights = self._read(simulation)
            values.append(own_values)
            weights.append(own_weights)
            if is_first:
                mass += self._differentiate(simulation, own_values, own_weights)
        value, of_units = self._plug_in(torch.cat(units), values, weights, repeats)
        value, of_units, moves = self._summed(value), self._summed(of_units), value.new_zeros(())

        influence = value.new_zeros(len(value), len(store.dataset))
        if self.dynamics.unrolled.timeline.is_series:
            moves = moves + self._noise(len(cohort.units), "histories") @ of_units.T
        else:
            influence.index_add_(1, cohort.records, of_units)
        for sieve, gradient in self._gradients.values():
            of_rows, of_prior = self._correction(sieve, self._summed(gradient / mass.clamp(min=1e-300)[:, None]))
            value, moves = value + of_rows.sum(1), moves + of_prior
            influence.index_add_(1, sieve.mechanism.records[sieve.rows], of_rows)
        for name, slope in self._slopes.items():
            replicates = store.params[name][store.options.folds :] - store.params[name][0]
            moves = moves + replicates[:, None] * self._summed(slope / mass.clamp(min=1e-300))
        for (kind, node, _), shares in self._shares.items():
            self._note(kind, node, mass.new_full(mass.shape, sum(shares) / len(shares)))
        return value, moves + (store.dataset.multipliers @ influence.T.float()).double()

    def _read(self, simulation: Simulation) -> tuple[Tensor, dict[Evidence, Tensor]]:
        """Each target's expression, as [targets, histories], and the weights of the histories under each evidence."""
        evidences = dict.fromkeys(target.evidence for target in self.targets)
        weights = {evidence: simulation.weight(evidence) for evidence in evidences}
        return torch.stack([simulation.value(target.step) for target in self.targets]), weights

    def _plug_in(
        self, units: Tensor, values: list[Tensor], weights: list[dict[Evidence, Tensor]], repeats: int
    ) -> tuple[Tensor, Tensor]:
        """The targets' values over all the histories, and each unit's influence on them, as [targets, units]."""
        value, influence = [], []
        few_units, few_histories = [], []
        for place, target in enumerate(self.targets):
            weight = torch.cat([block[target.evidence] for block in weights])
            if not weight.sum() > 0:
                measure = self.estimation.measures[target.measure]
                raise impossible_evidence(measure, f", or is too rare to occur in {len(weight):,} histories")
            own, of_histories = _linearised(target, torch.cat([block[place] for block in values]), weight)
            value.append(own)
            influence.append(of_histories.view(-1, repeats).sum(1))
            is_weighed = target.evidence != Evidence()
            few_units.append(is_weighed and _effective_size(weight.view(-1, repeats).sum(1)) < FEW_UNITS)
            few_histories.append(is_weighed and _effective_size(weight) < FEW_HISTORIES)
        self._note("rows", "", units.new_tensor(few_units))
        self._note("draws", "", units.new_tensor(few_histories))
        return torch.stack(value), torch.stack(influence)[:, units.argsort()]

    def _differentiate(self, simulation: Simulation, values: Tensor, weights: dict[Evidence, Tensor]) -> Tensor:
        """Adds one block's part to the gradients in each mechanism and `param`. Returns its weight, as [targets]."""
        mass = torch.stack([weights[target.evidence].sum() for target in self.targets])
        value, influence = self._linearised(values, weights)
        influence = (influence * mass[:, None]).nan_to_num(0).float()
        for (number, exact), places in self._readers.items():
            sieve, source = self.estimation.sieve(number), self.dynamics.source_of(number)
            assert source is not None
            kept, parents = simulation.at_risk(number).nonzero()[:, 0], simulation.parents(number)
            arguments = zip(source.key.predictors, source.arguments, strict=True)
            predictors = {name: simulation.value(parents[argument]) for name, argument in arguments}
            drawn = simulation.value(number if exact is None else exact)
            part = sieve.gradient(simulation.unit(number), drawn, predictors, kept, influence[places][:, kept])
            self._gradients.setdefault(source.key, (sieve, part.new_zeros(len(self.targets), part.shape[1])))
            self._gradients[source.key][1][places] += part
            self._check_support(number, sieve, predictors, kept)
        for name in self._params:
            members = self.dynamics.store.params[name]
            step = members.std().clamp(min=1e-9)
            moved, _ = self._linearised(*self._read(with_param(simulation, name, members[0] + step)))
            self._slopes[name] = self._slopes.get(name, 0) + ((moved - value) / step * mass).nan_to_num(0)
        self._check_overlap(simulation)
        return mass

    def _linearised(self, values: Tensor, weights: dict[Evidence, Tensor]) -> tuple[Tensor, Tensor]:
        pairs = [
            _linearised(target, own, weights[target.evidence]) for target, own in zip(self.targets, values, strict=True)
        ]
        return torch.stack([value for value, _ in pairs]), torch.stack([influence for _, influence in pairs])

    def _correction(self, sieve: Sieve, gradient: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's influence through a mechanism, [measures, rows]; and noise for the replicates beyond the rows'.

        That redraws the prior, so that what the rows leave open comes out wide. And where the rows' influence varies
        less than the fit says it should, as when a rare event happens not to occur, it makes up the difference.
        """
        variances, directions = torch.linalg.eigh(sieve.information)
        variances = variances.clamp(min=0)
        penalised = (directions * variances) @ directions.T + sieve.precision.diag()
        coefficients = torch.linalg.solve(penalised, gradient.T).T
        influence, spread = sieve.influence(coefficients), coefficients @ directions * variances.sqrt()
        observed = (influence.square() / sieve.mechanism.dataset.count[sieve.rows]).sum(1)
        shortfall = (1 - observed / spread.square().sum(1)).nan_to_num(0).clamp(min=0).sqrt()
        loadings = torch.cat([coefficients * sieve.precision.sqrt(), spread * shortfall[:, None]], 1)
        return influence, self._noise(loadings.shape[1], str(sieve.mechanism.key)) @ loadings.T

    def _noise(self, size: int, name: str) -> Tensor:
        """[replicates, size]: Normal numbers, which are the same for every measure."""
        dataset = self.dynamics.store.dataset
        return normal((len(dataset.multipliers), size), generator(dataset.seed, name), dataset.weight)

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
    def _assignments(self) -> frozenset[tuple[int, int]]:
        return frozenset().union(*(target.assignments for target in self.targets))

    @cached_property
    def _assigned(self) -> set[str]:
        """The unrolled nodes that are set."""
        instances = self.dynamics.worlds.instances(natural for natural, _ in self._assignments)
        return {instance.node for instance in instances.values()}

    def _check_support(self, number: int, sieve: Sieve, predictors: dict[str, Tensor], kept: Tensor) -> None:
        """Notes where a mechanism is read at an assigned value that none of its rows has."""
        source, places = self.dynamics.source_of(number), self.dynamics.unrolled.places
        assert source is not None
        arguments = dict(zip(source.key.predictors, source.arguments, strict=True))
        for name, is_outside in sieve.outside(predictors).items():
            if arguments[name] in self._assigned and len(kept):
                is_level = self.dynamics.study.domains[arguments[name]].closed
                kind, node = ("unseen", source.name) if is_level else ("beyond", arguments[name])
                self._shares[kind, places[node][0], number].append(float(is_outside[kept].double().mean()))

    def _check_overlap(self, simulation: Simulation) -> None:
        """Notes the share of the histories at risk in which an assigned value is unlikely given the past."""
        for natural, value in sorted(self._assignments):
            source = self.dynamics.source_of(natural)
            if not (source and source.is_shared and (at_risk := simulation.at_risk(natural)).any()):
                continue
            unit, assigned = simulation.unit(natural), simulation.value(value).view(1, 1, -1)
            if self.dynamics.study.domains[source.name].closed:
                is_unlikely = unit.loglk(assigned).exp() < UNLIKELY
            else:
                low, high = map(below, unit.ranked.scores(assigned))
                is_unlikely = (high < FAR_TAIL) | (low > 1 - FAR_TAIL)
            share = float(is_unlikely.flatten()[at_risk].double().mean())
            self._shares["unusual", source.key.target, natural].append(share)

    def _note(self, kind: str, node: str, shares: Tensor) -> None:
        """Records a check, given the share that fails it for each target."""
        worst = shares.new_zeros(len(self.estimation.measures), dtype=torch.float32)
        merge(self.checks, {(kind, node): worst.scatter_reduce(0, self._measures, shares.float(), "amax")})

    def _summed(self, values: Tensor) -> Tensor:
        """From [targets, ...] to [measures, ...]."""
        return values.new_zeros(len(self.estimation.measures), *values.shape[1:]).index_add_(0, self._measures, values)

    @cached_property
    def _measures(self) -> Tensor:
        return torch.tensor([target.measure for target in self.targets], device=self.dynamics.store.device)


def _linearised(target: _Target, values: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """A target's value over weighted histories, and each history's influence on it times its share of the weight."""
    shares = weights / weights.sum()
    values = torch.where(weights > 0, values, 0)
    if target.kind == "quantile":
        ordered, order = values.sort()
        window = min(QUANTILE_WINDOW, target.probability / 2, (1 - target.probability) / 2)
        levels = target.probability + values.new_tensor([-window, 0, window])
        low, value, high = ordered[torch.searchsorted(shares[order].cumsum(0), levels).clamp(max=len(values) - 1)]
        is_below = (values <= value).double()
        return value, shares * (shares @ is_below - is_below) * (high - low) / (2 * window)
    mean = shares @ values
    if target.kind not in ("var", "sd"):
        return mean, shares * (values - mean)
    squares = (values - mean) ** 2
    variance = shares @ squares
    if target.kind == "var":
        return variance, shares * (squares - variance)
    return variance.sqrt(), shares * (squares - variance) / (2 * variance.sqrt()).clamp(min=1e-300)


def _effective_size(weights: Tensor) -> float:
    """Kish's."""
    return float(weights.sum() ** 2 / weights.square().sum())
