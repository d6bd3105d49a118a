"""Restates a measure that is not identified as bounds made of other measures."""

from collections import defaultdict
from functools import reduce

from dcgl.model import terms as t
from dcgl.planner.estimand import Range, rewritten
from dcgl.planner.phrasing import Phrasing, at_nodes, avoids, conjuncts, equation, signed_parts, worlds_in
from dcgl.planner.ranges import combined, point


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
        case [(t.Assignment(node, t.Const(level)),)] if say.two_levels(node) and _is_all_in_world(target):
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


def frechet(measure: t.Measure, say: Phrasing, stratified: bool) -> Range | None:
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


def natural(measure: t.Measure, say: Phrasing) -> Range | None:
    """Those who had the assigned values show their outcome, and for the others it may be anything (Manski 1990)."""
    ends = None if any(map(worlds_in, measure.evidence)) else _extremes(say.target(measure), say)
    if ends is None or ends.is_point:
        return None
    return Range(say.mean(ends.low, measure.evidence), say.mean(ends.high, measure.evidence))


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
