"""Plans variable elimination (Zhang and Poole 1994) for the part of a plan that is finite."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable
from dataclasses import replace
from functools import partial
from heapq import heappop, heappush
from math import prod

from dcgl.identify.worlds import Apply
from dcgl.model.graph import closure
from dcgl.planner.plan import ROWS, Choice, Divisor, Draw, Elimination, InputCell, Plan, Step

MAX_ENTRIES = 2**22
MAX_LEARNED_ENTRIES = 2**17
"""Less, since every table is computed for each member of the fit."""
MAX_BRANCHES_BEFORE_SAMPLING = 2**12


def eliminated(plan: Plan, rows: int) -> Plan | None:
    """The plan with its finite draws summed out as far as the rest allows, or None if a table would be too large."""
    outside = _not_enumerable(plan)
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for number, step in plan.steps.items():
        if isinstance(step, Draw) and number not in outside:
            groups[step.noise].append(number)
    inside = {number for group in groups.values() for number in group}
    part = partial(_part, plan, inside, {number: place for place, number in enumerate(plan.steps)})
    tables = [part(group, ()) for group in groups.values()]
    tables += [replace(part((), [step]), filters=(step,)) for step in plan.filters if step not in outside]
    tables += [replace(part((), [step]), weight_factors=(step,)) for step in plan.weight_factors if step not in outside]

    filters, weight_factors = (
        tuple(step for step in steps if step in outside) for steps in (plan.filters, plan.weight_factors)
    )
    rest = part((), [*plan.outputs, *outside])
    rest = replace(rest, outputs=plan.outputs, filters=filters, weight_factors=weight_factors)
    sizes = {ROWS: rows} | {number: size for table in tables for number, size in table.variables.items()}
    scopes = [_scope(table) for table in tables] + ([{ROWS}] if plan.cells else [])
    order, largest = _min_fill_order(scopes, _scope(rest), sizes)
    if largest > (MAX_LEARNED_ENTRIES if plan.factors else MAX_ENTRIES):
        return None
    if rest.is_random and rest.branches * (rows if rest.reads_rows else 1) > max(rows, MAX_BRANCHES_BEFORE_SAMPLING):
        return None
    return replace(rest, elimination=Elimination(tuple(tables), order, largest))


def _not_enumerable(plan: Plan) -> set[int]:
    """The draws that cannot be enumerated, and every step that depends on one or shares its noise."""
    users: dict[int, list[int]] = defaultdict(list)
    siblings: dict[Hashable, list[int]] = defaultdict(list)
    seeds = []
    for number, step in plan.steps.items():
        for arg in step.args:
            users[arg].append(number)
        if isinstance(step, Draw):
            siblings[step.noise].append(number)
            if step.gumbel or (step.how != "observe" and not step.levels):
                seeds.append(number)
        elif isinstance(step, Divisor) and step.plan.is_random:
            seeds.append(number)
    return closure(seeds, lambda number: users[number] + siblings[getattr(plan.steps[number], "noise", None)])


def _part(
    plan: Plan, inside: set[int], places: dict[int, int], weighted: Collection[int], roots: Iterable[int]
) -> Plan:
    """The steps that some roots need. Of the draws `inside` the elimination, only the `weighted` add to the weight."""

    def step(number: int) -> Step:
        draw = plan.steps[number]
        if number not in inside or not isinstance(draw, Draw):
            return draw
        if number in weighted:
            return replace(draw, how="enumerate") if draw.value is None else draw
        return Choice(draw.levels) if draw.value is None else Apply("same", (draw.value,))

    needed = closure([*weighted, *roots], lambda number: step(number).args)
    return Plan({number: step(number) for number in sorted(needed, key=places.__getitem__)}, names=plan.names)


def _scope(plan: Plan) -> set[int]:
    return {*plan.variables, *(ROWS for step in plan.steps.values() if isinstance(step, InputCell))}


def _min_fill_order(scopes: list[set[int]], kept: set[int], sizes: dict[int, int]) -> tuple[tuple[int, ...], int]:
    """An elimination order by the min-fill heuristic, with ties broken by size; and the size of its largest table."""
    neighbours: dict[int, set[int]] = defaultdict(set)
    for scope in [*scopes, kept]:
        for variable in scope:
            neighbours[variable] |= scope

    def entries(scope: set[int]) -> int:
        return prod(sizes[variable] for variable in scope)

    def cost(variable: int) -> tuple[int, int, int]:
        around = neighbours[variable]
        return sum(len(around - neighbours[other]) for other in around), entries(around), variable

    order, largest = [], max(map(entries, [*scopes, kept]))
    costs = {variable: cost(variable) for variable in neighbours.keys() - kept}
    queue = sorted(costs.values())
    while costs and largest <= MAX_ENTRIES:
        _, size, variable = least = heappop(queue)
        if costs.get(variable) != least:
            continue
        around = neighbours.pop(variable) - {variable}
        del costs[variable]
        for other in around:
            neighbours[other] = (neighbours[other] | around) - {variable}
        for other in around - kept:
            costs[other] = cost(other)
            heappush(queue, costs[other])
        order.append(variable)
        largest = max(largest, size)
    return tuple(order), largest
