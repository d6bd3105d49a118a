"""Whether a measure has an influence function, and its stages if so."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from dcgl.families import FINITE_FAMILIES
from dcgl.identify.events import Events
from dcgl.identify.factorisation import Factorisation
from dcgl.identify.worlds import Apply, Known
from dcgl.model import terms as t
from dcgl.model.censoring import censored_above
from dcgl.model.graph import closure
from dcgl.model.options import Options
from dcgl.planner.builder import Builder
from dcgl.planner.closed_form import RaoBlackwelliser
from dcgl.planner.influence.instances import Instances
from dcgl.planner.influence.plans import Equality, Integrand, Stage, stage_of
from dcgl.planner.influence.stages import Matching, stages_of
from dcgl.planner.plan import Closed, Divisor, Draw, FactorKey, Mechanism

SAMPLE, ONE_STEP, LOCAL, PLUG_IN = "sample", "one-step", "local one-step", "plug-in"
MAX_KERNELS = 3
"""Exact values of more continuous nodes than this describe one unit. No window around it holds rows that are alike."""


@dataclass(frozen=True)
class Influence:
    """The influence function of one summand of a measure."""

    stages: tuple[Stage, ...]
    probability: t.Term | None
    """The level of a quantile."""
    is_constant: bool
    """Whether its expression is the same for every unit."""
    reads_rows: bool
    """Whether the rows say more of it than the model does."""
    is_one_unit: bool
    """Whether its evidence is too exact for any rows to be like it."""
    irrelevant: str = ""
    """A node of the evidence that the graph calls irrelevant to the measured node, given its parents."""
    residuals: Stage | None = None
    """If a node is `irrelevant`, a stage whose residuals must have mean 0 for the graph to be right."""

    @property
    def outcome(self) -> int:
        """The index of the last stage in which the rows show the expression, or else of the last of all."""
        return max((index for index, stage in enumerate(self.stages) if stage.is_observed), default=-1)

    @property
    def propensities(self) -> dict[str, FactorKey]:
        """The factor by which the rows are weighed for each treatment."""
        return {treatment.node: treatment.propensity for stage in self.stages for treatment in stage.treatments}


def estimator_of(summands: Collection[Influence]) -> str:
    """The name of the estimator. The engine may still find that it needs a kernel, or that too few rows count."""
    if not summands:
        return PLUG_IN
    return ONE_STEP if any(len(summand.stages) > 1 for summand in summands) else SAMPLE


def influence_of(builder: Builder, part: Factorisation, evidence: Events, options: Options | None) -> Influence | None:
    """The influence function of a part. `builder` has its formula, and `evidence` is what is to be imposed.

    There is none, and the model answers, if the measure reads one node in two worlds or rests on a form the user fixed.
    With no `options`, only written parameters count as such a form.
    """
    unfolded, kind = part.unfolded, part.unfolded.measure.kind
    one = unfolded.worlds.constant(1.0)
    # The slope of solved evidence cancels if it is the same for every unit.
    if not builder.fixed.issuperset(evidence.jacobians) or unfolded.point.jacobians:
        return None
    value = one if kind.endswith("density") else min(part.roots) if kind == "E" else unfolded.targets[0]
    roots = [value, *evidence.steps, *unfolded.point.steps, *builder.weights.observed, *builder.weights.divisors]
    inner = {divisor: _observed_in(builder, divisor) for divisor in builder.weights.divisors}
    builder.take_inputs_from_rows([*roots, *(number for numbers in inner.values() for number in numbers)])
    integrand = _integrand(builder, value, evidence, unfolded.point)
    if integrand is None or (inner and integrand.equalities and not _has_levels(builder, integrand.equalities)):
        return None
    instances = Instances(builder, (*integrand.steps, one))
    close = kind in ("E", "P")
    if _fixes_censored(instances, integrand):
        return None
    if not _is_eligible(instances) or (options and _reads_declared_shape(instances, integrand, close)):
        return None

    continuous = [equality for equality in integrand.equalities if not _has_levels(builder, [equality])]
    matchings = stages_of(instances, _learned(instances), _set_apart(instances, continuous))
    if matchings is None:
        return None
    first, *later = matchings
    if options and any(_is_linear(instances, number, options) for matching in later for number in matching.members):
        return None

    settled = _settled_by(instances, first)
    baseline = Integrand(
        one,
        tuple(step for step in integrand.weights if step in settled and step not in inner),
        tuple(equality for equality in integrand.equalities if equality.value in settled and equality.is_evidence),
    )
    stages = [stage_of(first, integrand, baseline, True, close)]
    stages += [
        stage_of(matching.beside(first.members, integrand.steps), integrand, baseline, False, close)
        for matching in later
    ]
    for divisor, observed in inner.items():
        derivative = _derivative(builder, integrand, divisor, observed)
        wider = Instances(builder, (*derivative.steps, one)) if derivative else None
        added = [number for number in _learned(wider) if number not in instances.nodes] if wider else []
        is_eligible = wider and _is_eligible(wider) and not (options and _reads_declared_shape(wider, integrand, close))
        matchings = stages_of(wider, added, added) if wider and is_eligible else None
        if not (derivative and matchings):
            return None
        stages += [
            stage_of(matching.widened(first.members), derivative, baseline, False, close) for matching in matchings[1:]
        ]
    if not all(any(map(stage.regime.admits, builder.study.regimes)) for stage in stages):
        return None
    if any(instances.graph.nodes[key.target].censored for stage in stages for key in stage.ratios):
        return None
    level = builder.step(unfolded.targets[1]) if kind == "quantile" else Known(unfolded.measure)
    if not isinstance(level, Known):
        return None
    is_drawn = any(isinstance(builder.step(number), Draw) for number in instances.steps)
    reads_rows = any(map(instances.factor, instances.nodes)) or (bool(first.members) and not is_drawn)
    is_one_unit = sum(equality.is_evidence for equality in continuous) > MAX_KERNELS
    probability = level.term if kind == "quantile" else None
    influence = Influence(tuple(stages), probability, value in builder.fixed, reads_rows, is_one_unit)
    irrelevant = _irrelevant_evidence(instances, integrand, baseline) if close and not inner else None
    last = Matching.of(instances, matchings[-1].members[-1:]) if irrelevant else None
    if irrelevant and last and instances.factor(last.members[0]) and last.members[0] in builder.upstream([value]):
        return replace(
            influence,
            irrelevant=irrelevant,
            residuals=stage_of(last.widened(first.members), integrand, baseline, False, close),
        )
    return influence


def _irrelevant_evidence(instances: Instances, integrand: Integrand, baseline: Integrand) -> str | None:
    """A node of the evidence that the expression's factors neither read nor cause, if only their means matter."""
    graph, domains = instances.graph, instances.builder.study.domains
    if not all(domains[name].closed for name in _shapes_read(instances.builder, integrand, True)):
        return None
    measured = [number for number in instances.builder.upstream([integrand.value]) if number in instances.nodes]
    related = {name for number in measured for name, _ in instances.readings(number)}
    related |= graph.descendants(instances.nodes[number] for number in measured if not instances.is_cell(number))
    named = closure(
        baseline.steps, lambda number: () if number in instances.nodes else instances.builder.step(number).args
    )
    names = {instances.nodes[number] for number in named if number in instances.nodes and number not in measured}
    is_settled = len(baseline.steps) == len(integrand.steps)
    return min(names - related, default=None) if is_settled else None


def _integrand(builder: Builder, value: int, evidence: Events, point: Events) -> Integrand | None:
    """The evidence, and a formula's further conditionals, as conditions on values that are drawn."""
    weights, equalities = [*builder.weights.divisors], list[Equality]()
    for events in (evidence, point):
        comparisons = [Apply(name, (number, bound)) for number, pairs in events.ranges.items() for name, bound in pairs]
        weights += [*map(builder.add, comparisons), *(_truth(builder, number) for number in events.filters)]
    if point.ranges or point.filters:
        return None
    exact = [(number, target, True) for number, target in evidence.exact.items()]
    exact += [(*_drawn(builder, number), True) for number in builder.weights.observed]
    exact += [(number, target, False) for number, target in point.exact.items()]
    for number, target, is_evidence in exact:
        name = Instances(builder, (number,)).nodes.get(number)
        if name and builder.study.table and name in builder.study.table.values and target in builder.fixed:
            equalities.append(Equality(name, number, target, is_evidence))
        elif is_evidence and name and builder.study.domains[name].closed:
            weights.append(builder.add(Apply("eq", (number, target))))
        else:
            return None
    return Integrand(value, tuple(weights), tuple(equalities))


def _derivative(builder: Builder, integrand: Integrand, divisor: int, observed: list[int]) -> Integrand | None:
    """What a change in a formula's denominator D adds: the integrand times minus the inner weight over D."""
    step = builder.step(divisor)
    assert isinstance(step, Divisor)
    pairs = [_drawn(builder, number) for number in observed]
    names = [Instances(builder, (number,)).nodes[number] for number, _ in pairs]
    if step.plan.weight_factors or not all(builder.study.domains[name].closed for name in names):
        return None
    inner = [builder.add(Apply("neg", (divisor,))), *(builder.add(Apply("eq", pair)) for pair in pairs)]
    return replace(integrand, weights=(*integrand.weights, *inner))


def _observed_in(builder: Builder, divisor: int) -> list[int]:
    step = builder.step(divisor)
    assert isinstance(step, Divisor)
    return [number for number, inner in step.plan.steps.items() if isinstance(inner, Draw) and inner.how == "observe"]


def _drawn(builder: Builder, observed: int) -> tuple[int, int]:
    """For a draw that is observed, one that is drawn, and the value that it must then have."""
    draw = builder.step(observed)
    assert isinstance(draw, Draw) and draw.value is not None
    return builder.add(Draw(draw.mechanism, draw.noise)), draw.value


def _truth(builder: Builder, number: int) -> int:
    return builder.add(Apply("ne", (number, builder.unfolded.worlds.constant(0.0))))


def _has_levels(builder: Builder, equalities: Collection[Equality]) -> bool:
    return all(builder.study.domains[equality.node].levels for equality in equalities)


def _is_eligible(instances: Instances) -> bool:
    """Whether the data has every learned instance, no two share their noise, and none has a written parameter."""
    builder, graph = instances.builder, instances.graph
    assert builder.study.table is not None
    draws = [step for number in instances.steps if isinstance(step := builder.step(number), Draw)]
    if max(Counter(draw.noise for draw in draws).values(), default=1) > 1:
        return False
    learned = [instances.nodes[number] for number in _learned(instances)]
    read = {name for number in instances.nodes for name, _ in instances.readings(number)}
    if not read.union(learned) <= builder.study.table.values.keys():
        return False
    return not any(graph.nodes[name].written for name in learned)


def _reads_declared_shape(instances: Instances, integrand: Integrand, close: bool) -> bool:
    """Whether the measure reads more than the mean of a learned node whose family the user has named.

    A censored node has no mean that was fitted as a mean, so it is corrected whatever its family.
    """
    learned = {instances.nodes[number] for number in _learned(instances)}
    learned = {name for name in learned if not instances.graph.nodes[name].censored}
    shaped = learned.intersection(_shapes_read(instances.builder, integrand, close))
    return any(instances.graph.nodes[name].family not in (None, "Input", *FINITE_FAMILIES) for name in shaped)


def _fixes_censored(instances: Instances, integrand: Integrand) -> bool:
    """Whether a censored node has an exact value or a written mechanism, or is assigned, or what it hides is."""
    graph, assignments = instances.graph, instances.builder.unfolded.assignments
    fixed = [equality.node for equality in integrand.equalities]
    fixed += [name for name in instances.nodes.values() if graph.nodes[name].written]
    assigned = [assignment.node for assignment, _, _ in assignments]
    return any(graph.nodes[name].censored for name in fixed) or bool(censored_above(graph, assigned))


def _shapes_read(builder: Builder, integrand: Integrand, close: bool) -> Iterator[str]:
    """The nodes of which the measure's own expression reads more than the mean."""
    closed_forms = RaoBlackwelliser(builder.step, builder.add, builder.unfolded.worlds.constant(1.0))
    roots = [closed_forms.close(integrand.value, frozenset()) if close else integrand.value]
    roots += [equality.value for equality in integrand.equalities if not equality.is_evidence]
    for number in closure(roots, lambda number: step.args if isinstance(step := builder.step(number), Apply) else ()):
        step = builder.step(number)
        if isinstance(step, Draw) or (isinstance(step, Closed) and step.kind != "mean"):
            mechanism = builder.step(step.args[0])
            assert isinstance(mechanism, Mechanism)
            yield mechanism.node


def _learned(instances: Instances) -> list[int]:
    """The inputs first, and each after all that it reads: exact evidence too, although a constant has its place."""

    def reads(number: int) -> list[int]:
        readings = instances.readings(number) if number in instances.nodes else []
        return [*instances.builder.step(number).args, *(step for _, step in readings)]

    numbers = [number for number in instances.nodes if instances.is_cell(number) or instances.factor(number)]
    return sorted(numbers, key=lambda number: len(closure([number], reads)))


def _set_apart(instances: Instances, continuous: Collection[Equality]) -> set[int]:
    """Instances that the first stage leaves to their factors, although no assignment reaches them.

    What reads continuous evidence is drawn at that very value, so that a kernel smooths residuals alone. The same goes
    for the node of a density. A node with missing cells is corrected by the rows that record it, and a
    censored node and each that reads it by the rows that are followed.
    """
    study, graph = instances.builder.study, instances.graph
    given = {equality.value for equality in continuous if equality.is_evidence}
    apart = {equality.value for equality in continuous if not equality.is_evidence}
    if censored := {number for number, name in instances.nodes.items() if graph.nodes[name].censored}:
        apart |= {number for number in instances.nodes if censored & instances.builder.upstream([number])}
    for number, name in instances.nodes.items():
        is_leaf = all(graph.nodes[other].is_written for other in graph.descendants(graph.children[name]))
        if any(step in given for _, step in instances.readings(number)) or (name in study.missing_cells and is_leaf):
            apart.add(number)
    return {number for number in apart if not instances.is_cell(number)}


def _is_linear(instances: Instances, number: int, options: Options) -> bool:
    return options.updated(instances.graph.nodes[instances.nodes[number]].settings).is_linear


def _settled_by(instances: Instances, first: Matching) -> set[int]:
    """The steps that depend on no instance but those of the first stage."""
    settled = set(first.members)
    for number in instances.steps:
        step = instances.builder.step(number)
        if number not in instances.nodes and not isinstance(step, Draw) and settled.issuperset(step.args):
            settled.add(number)
    return settled
