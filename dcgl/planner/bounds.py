"""Partial identification: bounds from a linear program (Balke and Pearl 1997), or else from other measures."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce

from dcgl.diagnostics import listed
from dcgl.identify.events import unfold
from dcgl.identify.judge import Judge
from dcgl.identify.response_types import program_for
from dcgl.identify.verdict import Judgement, weakest
from dcgl.model import terms as t
from dcgl.model.censoring import censored_above
from dcgl.planner.estimand import Estimand, Extreme, Range
from dcgl.planner.ranges import combined, point
from dcgl.planner.term_builder import (
    TermBuilder,
    at_nodes,
    avoids,
    conjuncts,
    equation,
    in_actual_world,
    signed_parts,
    worlds_in,
)


@dataclass(frozen=True)
class Bounding:
    """Finds bounds on a mean or a probability that is not identified."""

    judge: Judge
    resolve: Callable[[t.Term, bool], Estimand]
    """Resolves a term that a bound is made of, given whether its own bounds may split worlds."""
    splits_worlds: bool

    def best(self, measure: t.Measure, confounded: bool) -> Estimand | None:
        """The tightest bounds that can be had, or None. The judgement's reason says how they were found.

        Unless `confounded`, each world's own distribution is identified, and only their joint distribution is not.
        """
        study, span, ranges = self.judge.observed, measure.span, {}
        for name in _unclosed_outcomes(measure, TermBuilder(study, span)) if confounded else ():
            domain = study.domains[name]
            if self.judge.study.graph.nodes[name].family:
                # A family such as Poisson says outright that there are more values than the data shows.
                study = replace(study, domains=study.domains | {name: replace(domain, levels=())})
            else:
                seen = f"from {min(domain.levels):g} to {max(domain.levels):g}"
                ranges[name] = f"range: {name} takes only the values that the data shows, {seen}"
        has_cells = study.regimes == [frozenset()] and not censored_above(study.graph, t.names_in(measure, ()))
        if has_cells and (program := program_for(unfold(measure, {}, study), study)):
            ends = Range(Extreme(measure, 0, program, span=span), Extreme(measure, 1, program, span=span))
            reason = "the bounds are those of a linear program over response types"
            assumptions = (*self.judge.at_random(program.nodes).assumptions, *ranges.values())
            return Estimand(Judgement("bounded", (reason,), assumptions), range=ends)
        averaged = study.graph.sources(t.names_in(measure.args[0])) if measure.kind == "E" else ()
        assumed = [ranges[name] for name in ranges if name in averaged]
        return self._by_measures(measure, TermBuilder(study, span), confounded, assumed)

    def _by_measures(
        self, measure: t.Measure, build: TermBuilder, confounded: bool, assumptions: list[str]
    ) -> Estimand | None:
        """The intersection of the Tian-Pearl and the natural bounds, whose ends are measures that are identified."""
        stratifications = (True, False) if self.splits_worlds else ()
        attempts = [("Tian-Pearl", _frechet(measure, build, stratified)) for stratified in stratifications]
        if confounded:
            total = by_summands(measure, build)
            attempts.append(("natural", point(total) if total else _natural(measure, build)))
        bounds = []
        for name, tried in ((name, tried) for name, tried in attempts if tried):
            splits = self.splits_worlds and name == "natural"
            low = self.resolve(tried.low, splits)
            high = low if tried.is_point else self.resolve(tried.high, splits)
            if low.range and high.range:
                bounds.append((name, low.range.low, high.range.high, weakest([low.judgement, high.judgement])))
        if not bounds:
            return None
        names, lows, highs, judgements = zip(*bounds, strict=True)
        ends = Range(build.op("max", *lows), build.op("min", *highs)) if len(bounds) > 1 else Range(*lows, *highs)
        inherited = [text for text in weakest(judgements).assumptions if not text.startswith("kept noise")]
        assumptions = [*inherited, *assumptions]
        reason = f"the bounds are the {listed(dict.fromkeys(names))} ones"
        return Estimand(Judgement("bounded", (reason,), tuple(dict.fromkeys(assumptions))), range=ends)


def by_summands(measure: t.Measure, build: TermBuilder) -> t.Term | None:
    """An expectation of a sum as a sum of expectations, some of which may be identified."""
    parts = list(signed_parts(measure.args[0])) if measure.kind == "E" else []
    if len(parts) < 2:
        return None
    total = build.term(0.0)
    for sign, part in parts:
        total = build.op("add" if sign > 0 else "sub", total, build.mean(part, measure.evidence))
    return total


def by_complement(measure: t.Measure, build: TermBuilder) -> t.Term | None:
    """With two levels, the mean among those who had one level is the overall mean less the others' part of it."""
    target = build.target(measure)
    evidence = list(conjuncts(measure.evidence))
    match worlds_in(target):
        case [(t.Assignment(node, t.Const(level)),)] if level in build.two_levels(node) and _is_all_in_world(target):
            pass
        case _:
            return None
    (other,) = (other_level for other_level in build.two_levels(node) if other_level != level)
    rest = [event for event in evidence if equation(event) != (build.var(node), build.term(other))]
    if len(rest) == len(evidence) or not avoids(rest, build.downstream([node])):
        return None
    had_it = build.op("eq", build.var(node), level)
    theirs = build.mean(build.op("mul", had_it, in_actual_world(target)), rest)
    others = build.op("sub", build.mean(target, rest), theirs)
    return build.op("div", others, build.chance([build.op("not", had_it)], rest))


def _frechet(measure: t.Measure, build: TermBuilder, stratified: bool) -> Range | None:
    """Fréchet bounds on a joint probability over several worlds, from each world's own (Tian and Pearl 2000).

    `stratified` applies them within each actual level of the assigned node, which is what makes them sharp.
    """
    events, evidence = list(conjuncts(measure.args)), list(conjuncts(measure.evidence))
    assigned = {assignment.node for event in events + evidence for world in worlds_in(event) for assignment in world}
    affected = build.downstream(assigned) - assigned
    given = [event for event in evidence if avoids([event], affected)]
    joined = [event for event in evidence if event not in given]
    groups: dict[tuple[t.World, ...], list[t.Term]] = defaultdict(list)
    for event in events + joined:
        groups[tuple(worlds_in(event))].append(event)
    if measure.kind != "P" or len(groups) < 2:
        return None

    strata: list[list[t.Term]] = [[]]
    if stratified:
        levels = build.study.domains[min(assigned)].levels
        is_given = any(assigned.intersection(t.names_in(event)) for event in given)
        if len(assigned) > 1 or not 1 < len(levels) <= 4 or is_given:
            return None
        strata = [[build.op("eq", build.var(min(assigned)), level)] for level in levels]
    low = high = build.term(0.0)
    for stratum in strata:
        # Each is a joint probability with the stratum, which may well be empty.
        chances = [build.chance(stratum + group, given) for group in groups.values()]
        size = build.chance(stratum, given)
        total = reduce(partial(build.op, "add"), chances)
        excess = build.op("sub", total, build.op("mul", len(groups) - 1.0, size))
        low, high = build.op("add", low, build.op("max", excess, 0.0)), build.op("add", high, build.op("min", *chances))
    divisor = build.chance(joined, given)
    return Range(build.op("div", low, divisor), build.op("min", build.op("div", high, divisor), 1.0))


def _natural(measure: t.Measure, build: TermBuilder) -> Range | None:
    """Those who had the assigned values show their outcome, and for the others it may be anything (Manski 1990)."""
    ends = None if any(map(worlds_in, measure.evidence)) else _extremes(build.target(measure), build)
    if ends is None or ends.is_point:
        return None
    return Range(build.mean(ends.low, measure.evidence), build.mean(ends.high, measure.evidence))


def _unclosed_outcomes(measure: t.Measure, build: TermBuilder) -> tuple[str, ...]:
    """The nodes that the assignments move, and whose few levels are only those that the data happens to show."""
    graph, domains = build.study.graph, build.study.domains
    worlds = worlds_in(build.all_of(measure.args + measure.evidence))
    assigned = {assignment.node for world in worlds for assignment in world}
    moved = build.downstream(assigned) & graph.ancestors(t.names_in(measure, ())) - assigned
    random = graph.sources(moved) & moved
    return graph.ordered(name for name in random if domains[name].levels and not domains[name].closed)


def _extremes(term: t.Term, build: TermBuilder) -> Range | None:
    """For each unit, the least and the greatest that the term can be, given only what the unit actually shows."""
    if not worlds_in(term):
        return point(term)
    if isinstance(term, t.In) or (len(worlds_in(term)) == 1 and _is_all_in_world(term) and build.domain(term).closed):
        world, *others = worlds_in(term)
        domain = build.domain(term)
        domains = build.study.domains
        simple = all(domains[fixed.node].levels and not isinstance(fixed.value, t.Distribution) for fixed in world)
        if others or not simple or not domain.levels or domain.kind == "text":
            return None
        had = build.all_of(build.op("eq", build.var(fixed.node), fixed.value) for fixed in world)
        ends = min(domain.levels), max(domain.levels)
        low, high = (build.op("if", had, in_actual_world(term), end) for end in ends)
        return Range(low, high)
    args = [_extremes(arg, build) for arg in term.args] if isinstance(term, t.Op) else [None]
    known = [ends for ends in args if ends]
    return combined(term.name, known, build.span) if isinstance(term, t.Op) and len(known) == len(args) else None


def _is_all_in_world(term: t.Term) -> bool:
    return not t.names_in(at_nodes(term), (t.Measure, t.In))
