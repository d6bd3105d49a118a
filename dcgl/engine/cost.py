"""How long a plan takes to run on one particle. The budgets of draws and of rows are divided by it."""

from collections.abc import Mapping

from dcgl.engine.execution import INNER_DRAWS
from dcgl.nn.factor import Factor
from dcgl.planner.plan import Divisor, FactorKey, Mechanism, Plan

LEARNED_COST = 8
"""How many written mechanisms take as long as a learned one."""


def cost_of(plan: Plan, factors: Mapping[FactorKey, Factor]) -> int:
    """What the mechanisms of one particle cost, in draws of written nodes."""
    divisors = [step.plan for step in plan.steps.values() if isinstance(step, Divisor)]
    nested = sum(
        cost_of(inner, factors) * inner.branches * (INNER_DRAWS if inner.is_random else 1) for inner in divisors
    )
    inverted = {draw.mechanism for draw in plan.draws if (draw.shared or draw.bounds) and draw.how != "observe"}
    mechanisms = sum(
        LEARNED_COST * factors[step.factor].cost(number in inverted) if step.factor else 1
        for number, step in plan.steps.items()
        if isinstance(step, Mechanism)
    )
    return max(1, mechanisms + nested)
