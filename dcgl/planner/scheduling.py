"""Puts a plan's steps in order, and picks how each draw is made: enumerated, eliminated, abducted or sampled."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from itertools import combinations
from math import prod

from dcgl.data.study import Study
from dcgl.diagnostics import Span, error
from dcgl.model.domains import Domain
from dcgl.model.graph import closure
from dcgl.planner.elimination import eliminated
from dcgl.planner.plan import Draw, Plan, Step

FEW_BRANCHES = 1024
"""Up to so many, plain enumeration is as quick as elimination."""
MAX_EXACT_BRANCHES = 2**18
"""The most rows times branches in an enumeration that leaves nothing to sample."""
MAX_BRANCHES_WITH_SAMPLING = 32
MAX_ROWS_WITH_BRANCHES = 4096
"""The most branches, and rows times branches, in a plan that must sample anyway."""

_COUNTABLE = ("text", "discrete")
_USE_A_RANGE = "give a range in place of one exact value, as in 2.9 < y < 3.1"


@dataclass(frozen=True)
class Scheduler:
    """`domain` and `levels` give those of a draw's node. Errors point at `span`."""

    study: Study
    span: Span
    domain: Callable[[Draw], Domain]
    levels: Callable[[Draw], tuple[float, ...]]

    def schedule(self, plan: Plan, roots: list[int], branch: bool, eliminate: bool = True) -> Plan:
        """The plan in running order. If it may `branch`, finite draws are enumerated or eliminated within a budget."""
        plan = replace(plan, steps=self._described(self._ordered(plan.steps, roots)))
        if not branch:
            return plan
        costs: dict[Hashable, int] = {}
        for draw in plan.draws:
            if draw.how == "sample":
                costs[draw.noise] = costs.get(draw.noise, 1) * (0 if draw.gumbel else len(draw.levels))
        rows = self._rows(plan.cells)
        budget = max(4, MAX_EXACT_BRANCHES // rows)
        many = prod(filter(None, costs.values())) > min(FEW_BRANCHES, budget)
        if eliminate and many and (better := eliminated(plan, rows)):
            return better

        # Enumerate all that is finite if that ends the sampling, and otherwise only a little.
        enumerated = set()
        if not 0 < prod(costs.values()) <= budget:
            budget = min(MAX_BRANCHES_WITH_SAMPLING, max(2, MAX_ROWS_WITH_BRANCHES // rows))
        for noise, cost in costs.items():
            if 0 < cost <= budget:
                enumerated.add(noise)
                budget //= cost
        chosen = {
            number: replace(step, how="enumerate")
            for number, step in plan.steps.items()
            if isinstance(step, Draw) and step.how == "sample" and step.noise in enumerated
        }
        return replace(plan, steps=plan.steps | chosen)

    def _ordered(self, steps: dict[int, Step], roots: list[int]) -> dict[int, Step]:
        """The steps in an order in which they can run, with evidence on a node's noise before its other uses."""
        siblings: dict[Hashable, dict[int, Draw]] = defaultdict(dict)
        for number, step in sorted(steps.items()):
            if isinstance(step, Draw):
                siblings[step.noise][number] = step
        pairs = []
        for draws in siblings.values():
            exact = [draw for draw in draws.values() if draw.how == "observe"]
            if len(exact) > 1 and self.domain(exact[0]).kind == "continuous":
                message = "a continuous node has one noise, so its exact value in one world settles that in another"
                raise error("limit", self.span, message, _USE_A_RANGE)
            group = sorted(draws, key=lambda number: (draws[number].how != "observe", not draws[number].bounds))
            pairs += [(earlier, later, draws[earlier]) for earlier, later in combinations(group, 2)]

        # Nearly always every draw can wait for its earlier siblings. If not, those that one of them reads go first.
        for careful in (False, True):
            needs = {number: list(step.args) for number, step in steps.items()}
            for earlier, later, draw in pairs:
                if not (careful and later in closure([earlier], needs.__getitem__)):
                    needs[later].append(earlier)
                elif draw.how == "observe" and self.domain(draw).kind not in _COUNTABLE:
                    message = "a continuous node cannot be given an exact value in a world that is set from that node"
                    raise error("limit", self.span, message, _USE_A_RANGE)
            if (order := _topological_order(roots, needs)) is not None:
                return {number: steps[number] for number in order}
        message = "the formula for this query sums over a node that one of its own assignments reads"
        raise error("limit", self.span, message, "assign fixed values in its place")

    def _described(self, steps: dict[int, Step]) -> dict[int, Step]:
        """With each draw's levels, and how it shares its noise."""
        draws = {number: step for number, step in steps.items() if isinstance(step, Draw)}
        uses = Counter(draw.noise for draw in draws.values())
        observed = [draw for draw in draws.values() if draw.how == "observe"]
        settled = {draw.noise for draw in observed if self.domain(draw).kind == "continuous"}

        def described(draw: Draw) -> Draw:
            how = "abduct" if draw.how == "sample" and draw.noise in settled else draw.how
            levels = draw.levels or self.levels(draw)
            shared = uses[draw.noise] > 1
            gumbel = shared and len(levels) > 2 and self.domain(draw).nominal
            return replace(draw, how=how, levels=levels, shared=shared, gumbel=gumbel)

        return steps | {number: described(draw) for number, draw in draws.items()}

    def _rows(self, cells: tuple[str, ...]) -> int:
        """At most how many different rows these inputs have."""
        size = len(self.study.table.counts) if self.study.table else 1
        return min(size, prod(len(self.study.domains[name].levels) or size for name in cells))


def _topological_order(roots: list[int], needs: dict[int, list[int]]) -> list[int] | None:
    """A depth-first topological order of all that the roots need, root by root. None if there is a cycle."""
    ordered: dict[int, None] = {}
    pending, entered = list(reversed(roots)), set()
    while pending:
        number = pending[-1]
        if not (lacking := [need for need in needs[number] if need not in ordered]):
            ordered[pending.pop()] = None
        elif number in entered:
            return None
        else:
            entered.add(number)
            pending += reversed(lacking)
    return list(ordered)
