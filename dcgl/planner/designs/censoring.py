"""What is known of a measure that reads a censored node past its last follow-up: bounds, or nothing.

There the node may have any greater value, and its descendants any value at all. Interval arithmetic carries that
through the measure's expression. If the two ends then agree, the measure does not depend on it.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from math import inf

from dcgl.arrays import Flags, Floats, np
from dcgl.identify.judge import Judge
from dcgl.identify.verdict import Judgement, refusal, weakest
from dcgl.model import terms as t
from dcgl.model.arithmetic import encode, evaluate
from dcgl.model.censoring import censored_above, last_follow_up, past
from dcgl.planner.estimand import Estimand, Range, Slope, rewritten
from dcgl.planner.ranges import combined, point
from dcgl.planner.sweeps import Rows, axis_of
from dcgl.planner.term_builder import TermBuilder, at_nodes, conjuncts

EXTRAPOLATION = "extrapolation: the fit holds past "
PROBES = 4096
"""At how many combinations of the sweep variables and the other nodes the two ends are compared. A judgement."""
LEAST_PROBES = 32
"""Evidence that holds at fewer probes is disregarded, which can only lower a verdict."""
POINTS_AT_ONCE = 256
"""At how many points of a sweep the two ends are compared at a time."""


def within_follow_up(
    measure: t.Measure, judge: Judge, sweeps: Iterable[t.Sweep], resolve: Callable[[t.Term], Estimand]
) -> Estimand:
    """The estimand of a measure that depends on a censored node, given any term's as if follow-up had no end."""
    study, estimand = judge.observed, resolve(measure)
    tail = Tail(TermBuilder(study, measure.span), {sweep.name: sweep for sweep in sweeps})
    censored = censored_above(study.graph, t.names_in(measure, ()))
    if not estimand.terms:
        return estimand
    parts = (part for term in estimand.terms for part in t.walk(term))
    if any(isinstance(part, Slope | t.DesignTerm) for part in parts):
        reason = f"{censored[0]} is censored, and the estimator that this takes would read its recorded values as true"
        hint = f"ask about a node that every row shows, such as one `from` the columns of {censored[0]} at a fixed time"
        return Estimand(refusal(reason, hint, culprit=censored))

    evidence, *outcomes = tail.conditions_and_outcomes(measure)
    in_evidence = tail.read_by(evidence)
    read = in_evidence or [name for term in outcomes for name in tail.read_by(term)]
    if not read:
        return estimand
    end = last_follow_up(read[0], study.domains[read[0]])
    if judge.trusting or (measure.kind == "sample" and not in_evidence):
        extrapolated = Judgement("assumed", (), (EXTRAPOLATION + end,))
        return replace(estimand, judgement=weakest([estimand.judgement, extrapolated]))
    target = tail.target(measure)
    if measure.kind == "quantile" and not in_evidence and tail.fixed_range(target):
        return estimand  # Only the estimate can tell on which side of the last follow-up it lies.
    if tail.spares_some_points(measure):
        return estimand  # The other points will get no value.

    hint = (
        f"ask about min({read[0]}, h) or an event up to some h, as rmst(t, {read[0]}, h) does; "
        "or to follow the fitted family past it, add `assuming model`"
    )
    unknown = refusal(f"it depends on what happens past {end}", hint, "identity", read)
    if in_evidence or measure.kind not in ("E", "P"):
        return Estimand(unknown)
    return _bounded(measure, target, tail, resolve, unknown)


def deciding_variables(measure: t.Measure) -> set[t.Swept]:
    """The sweep variables whose values may settle whether a measure reads past the follow-up. A row's are left open."""
    parts = set(t.walk(measure))
    if measure.kind == "sample" or any(isinstance(part, t.Field) for part in parts):
        return set()
    return {part for part in parts if isinstance(part, t.Swept) and not part.is_row}


def _bounded(
    measure: t.Measure, target: t.Term, tail: "Tail", resolve: Callable[[t.Term], Estimand], unknown: Judgement
) -> Estimand:
    """The means of the least and the greatest that the target can be. Refused if neither is finite."""
    build, ends = tail.build, tail.range_of(target)
    limits, judgements = [], []
    for end, endless, side in ((ends.low, -inf, "low"), (ends.high, inf, "high")):
        mean = resolve(build.mean(end, measure.evidence)) if tail.is_finite(end) else None
        limits.append(getattr(mean.range, side) if mean and mean.range else build.term(endless))
        judgements += [mean.judgement] if mean and mean.range else []
    if not judgements:
        return Estimand(unknown)
    known = weakest(judgements)
    reasons = (*unknown.reasons, *(known.reasons if known.verdict == "bounded" else ()))
    judgement = replace(unknown, verdict="bounded", reasons=reasons, assumptions=known.assumptions)
    return Estimand(judgement, range=Range(*limits))


@dataclass(frozen=True)
class Tail:
    """What expressions can be where a censored node is past its last follow-up."""

    build: TermBuilder
    sweeps: Mapping[str, t.Sweep] = field(default_factory=dict)
    points: Mapping[str, Floats] = field(default_factory=dict)
    """The values of some sweep variables at some points. Any other variable may have any of its values."""

    def target(self, measure: t.Measure) -> t.Term:
        return self.build.all_of(measure.args) if measure.kind in ("P", "density", "logdensity") else measure.args[0]

    def conditions_and_outcomes(self, measure: t.Measure) -> list[t.Term]:
        """The measure's evidence, and then each of its targets where that holds."""
        build, events = self.build, [event for event in measure.evidence if not isinstance(event, t.Swept)]
        hidden = [event for event in conjuncts(events) if self._instances(self._written_out(event))]
        seen = build.all_of(event for event in conjuncts(events) if event not in hidden)
        # Evidence that the probes seldom meet, such as an exact value, would keep them from the targets.
        is_met = (replace(self, points={})._probed(self._written_out(seen)) == 1).sum() >= LEAST_PROBES
        evidence = build.all_of([seen, *hidden] if is_met else hidden)
        targets = measure.args if measure.kind == "sample" else [self.target(measure)]
        return [evidence, *(build.op("if", evidence, target, 0.0) for target in targets)]

    def spares_some_points(self, measure: t.Measure) -> bool:
        """Whether some points of a sweep do not read past the last follow-up, as the early times of a curve do not."""
        if not (variables := deciding_variables(measure)):
            return False
        points = {variable.name: self._probed(variable)[0, :POINTS_AT_ONCE] for variable in variables}
        return not np.any([*replace(self, points=points).read_at_points(measure).values()], axis=0).all()

    def read_at_points(self, measure: t.Measure) -> dict[str, Flags]:
        """For each censored node, the `points` at which its values past the last follow-up bear on the measure."""
        evidence, outcome = self.conditions_and_outcomes(measure)
        is_left_to_estimate = measure.kind == "quantile" and self.fixed_range(self.target(measure))
        return self._read(evidence) if is_left_to_estimate else self._read(evidence, outcome)

    def read_by(self, term: t.Term) -> list[str]:
        """The censored nodes whose values past the last follow-up make a difference to the term."""
        return [name for name, is_read in self._read(term).items() if is_read.any()]

    def range_of(self, term: t.Term) -> Range:
        """Two terms that hold the term between them, and that do not depend on what happens past the follow-up."""
        term = self._written_out(term)
        return self._range(term, self._instances(term), given=False)

    def fixed_range(self, term: t.Term) -> Range | None:
        """The term's range given that its censored nodes are past their follow-up, if that reads no node."""
        term = self._written_out(term)
        instances = self._instances(term)
        ends = self._range(term, instances, given=True)
        return ends if len(instances) == 1 and not (t.names_in(ends.low) or t.names_in(ends.high)) else None

    def is_finite(self, term: t.Term) -> bool:
        """Whether an end from `range_of` is finite."""
        return not any(
            np.isinf(self._probed(term, instance)).any() for instance in self._instances(self._written_out(term))
        )

    def _read(self, *terms: t.Term) -> dict[str, Flags]:
        """For each censored node, the `points` at which its values past the last follow-up change any of the terms."""
        read: dict[str, Flags] = {}
        nowhere = np.zeros(max(map(len, self.points.values()), default=1), dtype=bool)
        for term in map(self._written_out, terms):
            for instance in self._instances(term):
                ends, name = self._range(term, [instance], given=True), _place(instance)[0]
                differs = ~np.isclose(self._probed(ends.low), self._probed(ends.high), 0, 0, equal_nan=True)
                read[name] = differs.any(1) | read.get(name, nowhere)
        return read

    def _written_out(self, term: t.Term) -> t.Term:
        """With each node in a bracket of its own, and the formulas of deterministic nodes that may be unknown."""
        graph = self.build.study.graph

        def change(part: t.Term) -> t.Term | None:
            if not isinstance(part, t.Var | t.In):
                return part if isinstance(part, t.Measure | t.Reduce) else None
            name, world = _place(part)
            formula = graph.nodes[name].formula if name in graph.nodes else None
            value = next((assignment.value for assignment in world if assignment.node == name), None)
            if value and censored_above(graph, [name]) and not t.names_in(value):
                return part if isinstance(value, t.Distribution) else value
            if formula and not value and censored_above(graph, [name]):
                return self._written_out(at_nodes(formula, world))
            return part

        return rewritten(at_nodes(term), change)

    def _instances(self, term: t.Term) -> list[t.Term]:
        """Each censored node that has a last follow-up, in each world in which the term depends on it."""
        leaves = (part for part in t.walk(term, (t.In, t.Measure, t.Reduce)) if isinstance(part, t.Var | t.In))
        return list(dict.fromkeys(instance for leaf in leaves for instance in self._upstream(leaf)))

    def _upstream(self, leaf: t.Term) -> Iterator[t.Term]:
        """The censored instances that one node in one world depends on. An assigned node is cut from its parents."""
        study, (name, world) = self.build.study, _place(leaf)
        assigned = {assignment.node: assignment.value for assignment in world}
        pending, reached = [name], set()
        while pending:
            if (name := pending.pop()) in reached or name not in study.graph.nodes:
                continue
            reached.add(name)
            reads = t.names_in(assigned[name]) if name in assigned else (name,)
            pending += [*reads, *(study.graph.nodes[name].parents if name in reads else ())]
            if name in reads and study.domains[name].follow_up is not None and not study.graph.nodes[name].is_written:
                yield at_nodes(self.build.var(name), tuple(part for part in world if part.node != name))

    def _range(self, term: t.Term, instances: list[t.Term], given: bool) -> Range:
        """The term's range where these instances are past their follow-up: `given` that they are, or else if so."""
        build = self.build
        if not (hidden := [instance for instance in self._instances(term) if instance in instances]):
            return point(term)
        if isinstance(term, t.Op):
            args = [self._range(arg, instances, given) for arg in term.args]
            is_known = all(self._is_ordered(arg) for arg in term.args)
            if is_known and (ends := _combined(term.name, args, build)):
                return ends
        domain = build.domain(term)
        low, high = (min(domain.levels), max(domain.levels)) if domain.levels and not domain.nominal else (-inf, inf)
        is_event = isinstance(term, t.Op) and term.name in ("eq", "ne", "in")
        low, high = (0.0, 1.0) if is_event else (low, high)
        if isinstance(term, t.Var | t.In) and len(hidden) == 1 and _place(hidden[0])[0] == _place(term)[0]:
            low = past(domain, self._follow_up(hidden[0])) if self._is_natural(term) else low
        if given:
            return Range(build.term(low), build.term(high))
        is_past = reduce(
            lambda first, second: build.op("or", first, second),
            (build.op("gt", instance, self._follow_up(instance)) for instance in hidden),
        )
        return Range(build.op("if", is_past, low, term), build.op("if", is_past, high, term))

    def _is_ordered(self, term: t.Term) -> bool:
        return self.build.domain(term).kind != "text"

    def _is_natural(self, leaf: t.Term) -> bool:
        name, world = _place(leaf)
        return all(assignment.node != name for assignment in world)

    def _follow_up(self, instance: t.Term) -> float:
        end = self.build.study.domains[_place(instance)[0]].follow_up
        assert end is not None
        return end

    def _probed(self, term: t.Term, outlasting: t.Term | None = None) -> Floats:
        """[points or 1, probes]: the term at values that its sweep variables and nodes take, each drawn on its own.
        The instance that is `outlasting` is past its follow-up, and a measure inside the term may have any value."""

        def leaf(part: t.Term) -> Floats:
            if outlasting and part == outlasting:
                return np.array(past(self.build.domain(part), self._follow_up(part)))
            if isinstance(part, t.Swept) and part.name in self.points:
                return self.points[part.name][:, None]
            values = self._values_of(part)
            values = np.unique(values[~np.isnan(values)]) if values is not None else np.array([])
            values = values if len(values) else np.array([-1e30, 0.0, 1.0, 1e30])
            rng = np.random.default_rng([*str(part).encode()])
            # The ends matter most, so half of the probes are at one of them.
            return np.where(rng.random(PROBES) < 0.5, rng.choice(values[[0, -1]], PROBES), rng.choice(values, PROBES))

        return evaluate(np, term, leaf) + np.zeros((1, PROBES))

    def _values_of(self, leaf: t.Term) -> Floats | None:
        study = self.build.study
        if study.table is None:
            return None
        match leaf:
            case t.Var() | t.In():
                return study.table.values.get(_place(leaf)[0])
            case t.Swept(name) | t.Field(name, _) if name in self.sweeps:
                axis = axis_of(self.sweeps[name], study, lambda _, probability: 1e30 * (probability - 0.5))
                if isinstance(axis, Rows):
                    return axis.table.values.get(leaf.node) if axis.table and isinstance(leaf, t.Field) else None
                return np.array([*map(encode, axis)], dtype=float)
            case t.Measure("quantile", (t.Var(name) | t.In(_, t.Var(name)), _)):
                return study.table.values.get(name)
        return None


def _place(leaf: t.Term) -> tuple[str, t.World]:
    """The node and the world of a name, or of a name with a bracket."""
    body, world = (leaf.body, leaf.world) if isinstance(leaf, t.In) else (leaf, ())
    assert isinstance(body, t.Var)
    return body.name, world


def _combined(name: str, args: list[Range], build: TermBuilder) -> Range | None:
    """Interval arithmetic with endless ends: 0 times any of them is 0, and a condition may itself be in doubt."""
    if name == "in":
        equalities = [combined("eq", [args[0], item], build.span) for item in args[1:]]
        return combined("max", [*filter(None, equalities)], build.span)
    if name == "if" and not args[0].is_point:
        condition, then, otherwise = args

        def end(worst: str, holds: t.Term, fails: t.Term) -> t.Term:
            in_doubt = build.op("if", condition.high, build.op(worst, holds, fails), fails)
            return build.op("if", condition.low, holds, in_doubt)

        return Range(end("min", then.low, otherwise.low), end("max", then.high, otherwise.high))
    if name == "mul":
        factors = [dict.fromkeys((arg.low, arg.high)) for arg in args]
        corners = [
            build.op("if", build.op("or", build.op("eq", x, 0.0), build.op("eq", y, 0.0)), 0.0, build.op("mul", x, y))
            for x in factors[0]
            for y in factors[1]
        ]
        return Range(build.op("min", *corners), build.op("max", *corners))
    return combined(name, args, build.span)
