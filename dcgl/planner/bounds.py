"""Bounds on a measure that is not identified: a linear program, or else other measures that confine it."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce

from dcgl.diagnostics import listed
from dcgl.identify.events import unfold
from dcgl.identify.judge import Judge
from dcgl.identify.response_types import program_for
from dcgl.identify.verdict import Judgement, weakest
from dcgl.model import terms as t
from dcgl.planner.estimand import Estimand, Extreme, Range, rewritten
from dcgl.planner.phrasing import Phrasing, at_nodes, avoids, conjuncts, equation, signed_parts, worlds_in
from dcgl.planner.ranges import combined, point


@dataclass(frozen=True)
class Bounding:
    judge: Judge
    resolve: Callable[[t.Term, bool], Estimand]
    """Resolves a term that a bound is made of, given whether its own bounds may split worlds."""
    splits_worlds: bool

    def best(self, measure: t.Measure, confounded: bool) -> Estimand | None:
        """With how they were found as the judgement's reason. Unless `confounded`, only the coupling is unknown."""
        study, span, ranges = self.judge.observed, measure.span, {}
        for name in _unclosed_outcomes(measure, Phrasing(study, span)) if confounded else ():
            domain = study.domains[name]
            if self.judge.study.graph.nodes[name].family:
                # A family such as Poisson says outright that there are more values than the data shows.
                study = replace(study, domains=study.domains | {name: replace(domain, levels=())})
            else:
                seen = f"from {min(domain.levels):g} to {max(domain.levels):g}"
                ranges[name] = f"range: {name} takes only the values that the data shows, {seen}"
        if study.regimes == [frozenset()] and (program := program_for(unfold(measure, {}, study), study)):
            ends = Range(Extreme(measure, 0, program, span=span), Extreme(measure, 1, program, span=span))
            reason = "the bounds are those of a linear program over response types"
            made = (*self.judge.at_random(program.nodes).assumptions, *ranges.values())
            return Estimand(Judgement("bounded", (reason,), made), range=ends)
        averaged = study.graph.sources(t.names_in(measure.args[0])) if measure.kind == "E" else ()
        return self._by_measures(
            measure, Phrasing(study, span), confounded, [ranges[n] for n in ranges if n in averaged]
        )

    def _by_measures(self, measure: t.Measure, say: Phrasing, confounded: bool, made: list[str]) -> Estimand | None:
        attempts = [("Tian-Pearl", _frechet(measure, say, each)) for each in (True, False) if self.splits_worlds]
        if confounded:
            total = by_summands(measure, say)
            attempts.append(("natural", point(total) if total else _natural(measure, say)))
        found = []
        for name, tried in ((name, tried) for name, tried in attempts if tried):
            splits = self.splits_worlds and name == "natural"
            low = self.resolve(tried.low, splits)
            high = low if tried.is_point else self.resolve(tried.high, splits)
            if low.range and high.range:
                found.append((name, low.range.low, high.range.high, weakest([low.judgement, high.judgement])))
        if not found:
            return None
        names, lows, highs, judgements = zip(*found, strict=True)
        ends = Range(say.op("max", *lows), say.op("min", *highs)) if len(found) > 1 else Range(*lows, *highs)
        made = [*(each for each in weakest(judgements).assumptions if not each.startswith("kept noise")), *made]
        reason = f"the bounds are the {listed(dict.fromkeys(names))} ones"
        return Estimand(Judgement("bounded", (reason,), tuple(dict.fromkeys(made))), range=ends)


def by_summands(measure: t.Measure, say: Phrasing) -> t.Term | None:
    """An expectation of a sum as a sum of expectations, some of which may be identified."""
    parts = list(signed_parts(measure.args[0])) if measure.kind == "E" else []
    if len(parts) < 2:
        return None
    total = say.term(0.0)
    for sign, part in parts:
        total = say.op("add" if sign > 0 else "sub", total, say.mean(part, measure.evidence))
    return total


def by_complement(measure: t.Measure, say: Phrasing) -> t.Term | None:
    """With two levels, the mean among those who had one level is the overall mean less the others' part of it."""
    target, evidence = say.target(measure), list(conjuncts(measure.evidence))
    match worlds_in(target):
        case [(t.Assignment(node, t.Const(level)),)] if level in say.two_levels(node) and _is_all_in_world(target):
            pass
        case _:
            return None
    (other,) = (each for each in say.two_levels(node) if each != level)
    rest = [event for event in evidence if equation(event) != (say.var(node), say.term(other))]
    if len(rest) == len(evidence) or not avoids(rest, say.downstream([node])):
        return None
    had_it = say.op("eq", say.var(node), level)
    theirs = say.mean(say.op("mul", had_it, _in_actual_world(target)), rest)
    return say.op("div", say.op("sub", say.mean(target, rest), theirs), say.chance([say.op("not", had_it)], rest))


def _frechet(measure: t.Measure, say: Phrasing, stratified: bool) -> Range | None:
    """Bounds on a joint probability over several worlds, from each world's own (Tian and Pearl 2000).

    `stratified` applies them within each actual level of the assigned node, which is what makes them sharp.
    """
    events, evidence = list(conjuncts(measure.args)), list(conjuncts(measure.evidence))
    assigned = {each.node for event in events + evidence for world in worlds_in(event) for each in world}
    affected = say.downstream(assigned) - assigned
    given = [event for event in evidence if avoids([event], affected)]
    joined = [event for event in evidence if event not in given]
    groups: dict[tuple[t.World, ...], list[t.Term]] = defaultdict(list)
    for event in events + joined:
        groups[tuple(worlds_in(event))].append(event)
    if measure.kind != "P" or len(groups) < 2:
        return None

    strata: list[list[t.Term]] = [[]]
    if stratified:
        levels = say.study.domains[min(assigned)].levels
        if (
            len(assigned) > 1
            or not 1 < len(levels) <= 4
            or any(assigned.intersection(t.names_in(each)) for each in given)
        ):
            return None
        strata = [[say.op("eq", say.var(min(assigned)), level)] for level in levels]
    low = high = say.term(0.0)
    for stratum in strata:
        # Each is a joint probability with the stratum, which may well be empty.
        chances, size = [say.chance(stratum + group, given) for group in groups.values()], say.chance(stratum, given)
        excess = say.op(
            "sub", reduce(lambda a, b: say.op("add", a, b), chances), say.op("mul", len(groups) - 1.0, size)
        )
        low, high = say.op("add", low, say.op("max", excess, 0.0)), say.op("add", high, say.op("min", *chances))
    divisor = say.chance(joined, given)
    return Range(say.op("div", low, divisor), say.op("min", say.op("div", high, divisor), 1.0))


def _natural(measure: t.Measure, say: Phrasing) -> Range | None:
    """Those who had the assigned values show their outcome, and for the others it may be anything (Manski 1990)."""
    ends = None if any(map(worlds_in, measure.evidence)) else _extremes(say.target(measure), say)
    if ends is None or ends.is_point:
        return None
    return Range(say.mean(ends.low, measure.evidence), say.mean(ends.high, measure.evidence))


def _unclosed_outcomes(measure: t.Measure, say: Phrasing) -> tuple[str, ...]:
    """The nodes that the assignments move, and whose few levels are only those that the data happens to show."""
    graph, domains = say.study.graph, say.study.domains
    assigned = {each.node for world in worlds_in(say.all_of(measure.args + measure.evidence)) for each in world}
    moved = say.downstream(assigned) & graph.ancestors(t.names_in(measure, ())) - assigned
    return graph.ordered(
        name for name in graph.sources(moved) & moved if domains[name].levels and not domains[name].closed
    )


def _extremes(term: t.Term, say: Phrasing) -> Range | None:
    if not worlds_in(term):
        return point(term)
    if isinstance(term, t.In) or (len(worlds_in(term)) == 1 and _is_all_in_world(term) and say.domain(term).closed):
        world, *others = worlds_in(term)
        domain = say.domain(term)
        simple = all(
            say.study.domains[each.node].levels and not isinstance(each.value, t.Distribution) for each in world
        )
        if others or not simple or not domain.levels or domain.kind == "text":
            return None
        had = say.all_of(say.op("eq", say.var(each.node), each.value) for each in world)
        low, high = (say.op("if", had, _in_actual_world(term), end) for end in (min(domain.levels), max(domain.levels)))
        return Range(low, high)
    args = [_extremes(arg, say) for arg in term.args] if isinstance(term, t.Op) else [None]
    found = [each for each in args if each]
    return combined(term.name, found, say.span) if isinstance(term, t.Op) and len(found) == len(args) else None


def _is_all_in_world(term: t.Term) -> bool:
    return not t.names_in(at_nodes(term), (t.Measure, t.In))


def _in_actual_world(term: t.Term) -> t.Term:
    def change(each: t.Term) -> t.Term | None:
        if isinstance(each, t.In):
            return _in_actual_world(each.body)
        return each if isinstance(each, t.Measure) else None

    return rewritten(term, change)
