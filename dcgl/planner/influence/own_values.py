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
"""By an operation's step and then an argument's: the node whose cell is read in place of that argument."""


def own_values(matching: Matching, root: int, fixed: Mapping[str, int]) -> OwnValues:
    """The replacements to make in the expression at the step `root`.

    `fixed` has the step of each node that is assigned, or known exactly. Such a value is replaced only where it is an
    argument of an operation that also reads an outcome of the stage: in `y >= t`, but not in `t >= 10`, in the `log(t)`
    of `log(y) >= log(t)`, or in a policy's rule. Nothing is replaced if the expression reads a node that is still to be
    drawn, since that is drawn at the fixed values.
    """
    instances, builder = matching.instances, matching.instances.builder
    smoothed = {name: step for name, step in fixed.items() if not builder.study.domains[name].levels}

    def arguments(number: int) -> tuple[int, ...]:
        """Those of an operation that reads an outcome of the stage, and otherwise none."""
        step = builder.step(number)
        if not isinstance(step, Apply) or number in fixed.values() or step.name.startswith(RULE):
            return ()
        return () if builder.upstream([number]).isdisjoint(matching.members) else step.args

    def stands_for(name: str, number: int) -> bool:
        """Whether the operation reads the node's fixed value. If that is a constant or another node, which the query
        could mean for its own sake, it must have been written as this node's name."""
        step = smoothed[name]
        is_rule = step not in builder.fixed and step not in instances.nodes
        return step in arguments(number) and (is_rule or (number, step, name) in builder.unfolded.worlds.mentions)

    expression = closure([root], arguments) if smoothed else set()
    if not expression & instances.nodes.keys() <= {*matching.matched.values(), *fixed.values()}:
        return {}
    return {number: {smoothed[name]: name for name in smoothed if stands_for(name, number)} for number in expression}
