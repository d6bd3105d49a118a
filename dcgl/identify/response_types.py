"""Bounds by linear programming over response types (Balke and Pearl 1997), for any measure on a small discrete graph.

A node enters in one of three ways. Covariates define strata, each with a distribution of types of its own. Nodes that
are confounded, or that differ between worlds, respond as their type says. The rest are drawn from their conditional
distributions. Each simplification only admits more models, so the bounds may be wider than sharp but never narrower.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from math import inf, prod
from operator import mul

from dcgl.arrays import Flags, Floats, np
from dcgl.data.study import Study
from dcgl.identify.constraints import Experiment, cells, with_parents
from dcgl.identify.contingency import Contingency, codes, combinations, computed
from dcgl.identify.events import Unfolded
from dcgl.identify.polytope import TOLERANCE, Polytope
from dcgl.identify.projection import Admg, Nodes, admg_of
from dcgl.identify.responses import TooManyTypes, Types
from dcgl.identify.worlds import Apply, Instance, Known
from dcgl.model import terms as t
from dcgl.model.arithmetic import apply, encode, look_up
from dcgl.model.domains import Domain, of_distribution

MAX_TYPES = 640
"""The variables of the linear program. At this size, a hundred members take about two seconds."""
MAX_CELLS = 16_384
"""The cells of the joint; also the types times the arms of the experiments, or times the values of the drawn nodes."""


def program_for(unfolded: Unfolded, study: Study) -> "LinearProgram | None":
    """The tightest program that is small enough, for an E or a P in a projected study. It reads only the schema."""
    graph = study.graph
    instances = unfolded.worlds.instances(_steps(unfolded)).values()
    involved = graph.ancestors(instance.node for instance in instances if instance.fresh is None)
    nodes = graph.ordered(name for name in involved if not graph.nodes[name].formula)
    draws = [instance for instance in instances if instance.fresh is not None]
    if (
        any(graph.nodes[name].is_written or graph.nodes[name].latent for name in nodes)
        or not involved.isdisjoint(graph.parametric)
        or not all(draw.written and _domain(draw, study).levels for draw in draws)
        or not 0 < cells(study, nodes) <= MAX_CELLS
    ):
        return None
    admg = admg_of(study)
    whole = LinearProgram(unfolded, study, nodes, tuple(admg.districts(nodes)))
    programs = (
        LinearProgram(unfolded, study, nodes, whole.districts, strata) for strata in _stratifications(whole, admg)
    )
    return next((program for program in programs if program.is_small()), None)


@dataclass(frozen=True)
class LinearProgram:
    """The least and the greatest value of a measure, over the distributions of response types that fit the data."""

    unfolded: Unfolded
    study: Study
    nodes: tuple[str, ...]
    """The observed nodes whose joint distribution it needs."""
    districts: tuple[Nodes, ...]
    strata: tuple[str, ...] = ()

    def solve(self, joint: Floats, known: Mapping[int, float]) -> Floats:
        """[members, 2] of lower and upper bounds; NaN if the evidence cannot happen.

        `joint` is [members, *levels of each node] of weights, and `known` has the value of each `Known` step.
        """
        data = Contingency(self.study, self.nodes, joint)
        types = self._types(known)
        target, holds = np.broadcast_arrays(types.values[self.unfolded.targets[0]], self._evidence(types))
        if not (holds.any() and np.isfinite(target[holds]).all()):
            return np.tile([-inf, inf] if holds.any() else [np.nan, np.nan], (data.members, 1))
        polytope = reduce(mul, [self._polytope(experiment, types, data)[0] for experiment in self.experiments])
        size = data.probability({name: types.values[name] for name in self.strata})
        sizes = np.broadcast_to(size, (len(types), data.members))
        chances = list(self._chances(types, data))
        low, span = target[holds].min(), np.ptp(target[holds]) or 1.0
        share = np.where(holds, (target - low) / span, 0.0)
        rising, falling = (
            polytope.least_ratio(partial(_fraction, side, holds, chances, sizes), is_linear=bool(holds.all()))
            for side in (share, holds - share)
        )
        return low + span * np.sort(np.stack([rising, 1 - falling], axis=1))

    def violation(self, joint: Floats) -> Floats:
        """For each member, the share of its probability that must move for the confounded districts to allow it."""
        data = Contingency(self.study, self.nodes, joint)
        types = self._types(self._stand_ins)
        distance = np.sum([self._polytope(experiment, types, data)[1] for experiment in self.experiments], axis=0)
        return np.where(distance > TOLERANCE, distance, 0.0)

    def is_small(self) -> bool:
        draws = prod(len(_domain(draw, self.study).levels) for draw in self._drawn.values())
        limit = min(MAX_TYPES, MAX_CELLS // max(draws, prod(trial.arms + 1 for trial in self.experiments)))
        with suppress(TooManyTypes):
            return cells(self.study, self.strata) <= limit and len(self._types(self._stand_ins, limit)) <= limit
        return False

    @cached_property
    def experiments(self) -> list[Experiment]:
        """One for each district that needs response types, after one without members that stands for the strata."""
        graph = self.study.graph
        trials = [Experiment(self.study, self.strata, (), ())]
        copies = Counter(instance.node for instance in self._instances.values() if instance.fresh is None)
        for district in self.districts:
            members = graph.ordered(district.difference(self.strata))
            count = sum(copies[name] for name in members)
            if count and max(count, len(members)) > 1 and any(graph.nodes[name].parents for name in members):
                trials.append(Experiment(self.study, self.strata, graph.ordered(district - set(members)), members))
        return trials

    @cached_property
    def typed(self) -> set[str]:
        return {name for experiment in self.experiments for name in experiment.members}

    @cached_property
    def _instances(self) -> dict[int, Instance]:
        return self.unfolded.worlds.instances(_steps(self.unfolded))

    @cached_property
    def _drawn(self) -> dict[int, Instance]:
        placed = {*self.typed, *self.strata}
        return {number: step for number, step in self._instances.items() if step.fresh or step.node not in placed}

    @cached_property
    def _stand_ins(self) -> dict[int, float]:
        """Values for the `Known` steps that are good enough to count types by."""
        worlds = self.unfolded.worlds
        levels = {step: self.study.domains[given.node].levels for given, _, step in worlds.assignments()}
        terms = {number: step.term for number, step in enumerate(worlds.steps) if isinstance(step, Known)}
        return {
            number: encode(term.value if isinstance(term, t.Const) else next(iter(levels.get(number, ())), np.nan))
            for number, term in terms.items()
        }

    def _types(self, known: Mapping[int, float], limit: float = inf) -> Types:
        """The types, with the value of every step. Each drawn instance puts an axis of its levels before the others."""
        types, axes = Types(cells(self.study, self.strata), limit), 1
        for name, column in combinations(self.study, self.strata).items():
            types.values[name] = column
        for experiment in self.experiments:
            experiment.run(types)
        for number in _steps(self.unfolded):
            step = self.unfolded.worlds.steps[number]
            args = [types.values[arg] for arg in step.args]
            if isinstance(step, Known):
                value = np.asarray(known[number], dtype=float)
            elif isinstance(step, Apply):
                value = _applied(step, args)
            elif number in self._drawn:
                value = codes(_domain(step, self.study)).reshape(-1, *[1] * axes)
                axes = axes + 1
            elif step.node in self.strata:
                value = types.values[step.node]
            else:
                value = types.respond(step.node, codes(self.study.domains[step.node]), args[: len(step.parents)])
            types.values[number] = value
        return types

    def _evidence(self, types: Types) -> Flags:
        events, values = self.unfolded.evidence, types.values
        comparisons = [("near", step, value) for step, value in events.exact.items()]
        comparisons += [(name, step, bound) for step, bounds in events.ranges.items() for name, bound in bounds]
        truths = [apply(np, name, [values[left], values[right]]) for name, left, right in comparisons]
        truths += [values[step] for step in events.filters]
        return reduce(np.logical_and, [np.abs(truth) > 0 for truth in truths], np.array(True))

    def _chances(self, types: Types, data: Contingency) -> Iterator[Floats]:
        """For each drawn instance, the probability of its value given all before it; NaN where the data lacks that."""
        graph, values = self.study.graph, types.values
        earlier = {name: values[name] for name in self.strata}
        for number, step in self._drawn.items():
            if step.fresh is None:
                district = next(nodes for nodes in self.districts if step.node in nodes)
                given = computed(graph, earlier, with_parents(graph, district.intersection(earlier)))
                parents = zip(graph.ordered(graph.nodes[step.node].parents), step.parents, strict=True)
                yield data.conditional(step.node, values[number], given | {name: values[arg] for name, arg in parents})
                earlier[step.node] = values[number]
            else:
                levels = codes(_domain(step, self.study))
                probs = [values[arg] for arg in step.args]
                probs = probs if len(probs) == len(levels) else [1 - probs[0], probs[0]]
                chance = sum(p * (values[number] == level) for p, level in zip(probs, levels, strict=True))
                yield np.asarray(chance)[..., None]

    @staticmethod
    def _polytope(experiment: Experiment, types: Types, data: Contingency) -> tuple[Polytope, Floats]:
        """A district's constraints, moved as little as will let them be met, and how far they were moved."""
        observed, weights = experiment.constraints(types, data)
        possible = observed.nearest(weights) if experiment.is_testable else observed
        return possible, (weights * np.abs(possible.totals - observed.totals)).sum(axis=0) / 2


def _stratifications(whole: LinearProgram, admg: Admg) -> Iterator[tuple[str, ...]]:
    """Ever larger ancestral sets of covariates.

    Nothing is lost by stratifying on a parent of all the nodes that respond. A parent of only some is an instrument for
    the rest, and a stratum gives that up; so the parents of assigned nodes alone, the best instruments, go last.
    """
    graph = whole.study.graph
    assigned = {given.node for given, _, _ in whole.unfolded.worlds.assignments()}
    covariates = set(whole.nodes) - graph.descendants(assigned)
    worth = {name: 1 if name in assigned else 2 for name in whole.typed - covariates}
    reach = {cause: sum(worth[name] for name in worth if cause in admg.parents[name]) for cause in covariates}
    for least in range(max(1, sum(worth.values())), -1, -1):
        lines = [admg.ancestors([name]) for name in covariates if reach[name] >= least]
        yield graph.ordered(set().union(*(line for line in lines if not any(0 < reach[node] < least for node in line))))


def _fraction(
    target: Floats, holds: Flags, chances: list[Floats], sizes: Floats, ratio: Floats
) -> tuple[Floats, Floats]:
    """What each type adds to E(target, evidence) and to P(evidence).

    A drawn node whose distribution is unknown takes the level that does most to beat the ratio.
    """
    top, bottom = target[..., None], holds[..., None] * 1.0
    for chance in reversed(chances):
        if np.isnan(chance).any():
            gain = top - ratio * bottom + np.zeros(chance.shape)
            chosen = np.equal.outer(np.arange(len(chance)), gain.argmin(axis=0))
            chance = np.where(np.isnan(chance), chosen, chance)
        top = (chance * top).sum(axis=0)
        bottom = (chance * bottom).sum(axis=0)
    return sizes * top, sizes * bottom


def _steps(unfolded: Unfolded) -> list[int]:
    return sorted(unfolded.worlds.ancestors([*unfolded.targets, *unfolded.evidence.steps]))


def _domain(instance: Instance, study: Study) -> Domain:
    return study.domains[instance.node] if instance.fresh is None else of_distribution(instance.distribution)


def _applied(step: Apply, args: list[Floats]) -> Floats:
    with np.errstate(all="ignore"):
        if step.keys is None:
            return np.asarray(apply(np, step.name, args))
        return look_up(np, step.keys, args, step.constants)
