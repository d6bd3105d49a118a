"""Where a measure's expression is to read a row's own value of a node that the query fixes.

A kernel lets a row stand for a value that it does not quite have. Its outcome belongs with the value that it has. To
ask whether the stock sold out, a row's sales must be compared with its own stock, and not with the assigned one.
"""

from collections.abc import Mapping

from dcgl.identify.worlds import Apply
from dcgl.model.arithmetic import RULE
from dcgl.model.graph import closure
from dcgl.planner.influence.stages import Matching

OwnValues = dict[int, dict[int, str]]
"""For some operations: the steps among their arguments that give way to a cell, and its node."""


def own_values(matching: Matching, root: int, fixed: Mapping[str, int]) -> OwnValues:
    """The replacements to make in the expression at the step `root`.

    `fixed` has the step of each node that is assigned, or known exactly. There are none while a node is
    still to be drawn, since it is drawn at those values. A policy's rule keeps them, as does `t >= 10`, which
    reads no outcome.
    """
    instances, builder = matching.instances, matching.instances.builder
    smoothed = {name: step for name, step in fixed.items() if not builder.study.domains[name].levels}

    def arguments(number: int) -> tuple[int, ...]:
        step = builder.step(number)
        if not isinstance(step, Apply) or number in fixed.values() or step.name.startswith(RULE):
            return ()
        return () if builder.upstream([number]).isdisjoint(matching.members) else step.args

    def stands_for(name: str, number: int) -> bool:
        """A constant or another node may only happen to be the value, so that it has to be written as the name."""
        step = smoothed[name]
        is_rule = step not in builder.fixed and step not in instances.nodes
        return step in arguments(number) and (is_rule or (number, step, name) in builder.unfolded.worlds.mentions)

    expression = closure([root], arguments) if smoothed else set()
    if not expression & instances.nodes.keys() <= {*matching.matched.values(), *fixed.values()}:
        return {}
    return {number: {smoothed[name]: name for name in smoothed if stands_for(name, number)} for number in expression}
