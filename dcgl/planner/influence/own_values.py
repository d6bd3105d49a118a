"""Where a measure's expression is to read a row's own value of a node that the query fixes.

A kernel lets a row stand for a value that it does not quite have. Its outcome belongs with the value that it has. To
ask whether the stock sold out, a row's sales must be compared with its own stock, and not with the assigned one.
"""

from collections.abc import Callable, Mapping
from functools import partial

from dcgl.identify.worlds import Apply, Worlds
from dcgl.model import terms as t
from dcgl.model.arithmetic import RULE, STEP_FUNCTIONS
from dcgl.model.graph import closure
from dcgl.planner.influence.stages import Matching

TIED = 0.02
"""A judgement: two numbers that are equal in this share of the rows are so by more than chance."""

OwnValues = dict[int, dict[int, t.Term]]
"""By an operation's step and then an argument's: the term to evaluate on the row's cells in place of that argument."""


def own_values(matching: Matching, root: int, fixed: Mapping[str, int]) -> OwnValues:
    """The replacements to make in the expression at the step `root`.

    `fixed` has the step of each node that is assigned, or known exactly. Such a value, or a smooth function of it, is
    replaced where it is an argument of an operation that also reads an outcome of the stage: in `y >= 0.9 * t`, but not
    in `t >= 10` or in a policy's rule. Nothing is replaced if the expression reads a node that is still to be drawn,
    since that is drawn at the fixed values.
    """
    instances, builder = matching.instances, matching.instances.builder
    worlds = builder.unfolded.worlds
    smoothed = {name: step for name, step in fixed.items() if not builder.study.domains[name].levels}

    def often_equals_outcome(name: str) -> bool:
        """Whether an outcome often equals the node, as sales do their stock."""
        columns = builder.study.table.values if builder.study.table else {}
        outcomes = {instances.nodes[number] for number in matching.members} - {name}
        return name in columns and any((columns[other] == columns[name]).mean() > TIED for other in outcomes)

    # Another node may equal the value only by chance, as may a constant unless the outcome often ties with the node.
    # Those count by how they were written.
    rules = {
        step: t.Var(name, span=instances.graph.nodes[name].span)
        for name, step in smoothed.items()
        if step not in instances.nodes and (step not in builder.fixed or often_equals_outcome(name))
    }

    def arguments(number: int) -> tuple[int, ...]:
        """Those of an operation that reads an outcome of the stage, and otherwise none."""
        step = builder.step(number)
        if not isinstance(step, Apply) or number in fixed.values() or step.name.startswith(RULE):
            return ()
        return () if builder.upstream([number]).isdisjoint(matching.members) else step.args

    def replacement(number: int, argument: int) -> t.Term | None:
        spellings = worlds.spellings.get((number, argument), ())
        terms = (_function_of(smoothed, term, read, worlds) for term, read in spellings)
        return rules.get(argument) or next(filter(None, terms), None)

    expression = closure([root], arguments) if smoothed else set()
    if not expression & instances.nodes.keys() <= {*matching.matched.values(), *fixed.values()}:
        return {}
    return {
        number: {argument: term for argument in arguments(number) if (term := replacement(number, argument))}
        for number in expression
    }


def _function_of(fixed: Mapping[str, int], term: t.Term, read: Callable[[str], int], worlds: Worlds) -> t.Term | None:
    """The term without its world, if it is a smooth function of the `fixed` nodes alone, read at those steps."""
    if isinstance(term, t.In):
        return _function_of(fixed, term.body, partial(worlds.value, world=term.world), worlds)
    is_smooth = all(
        isinstance(part, t.Var | t.Const | t.Swept) or (isinstance(part, t.Op) and part.name not in STEP_FUNCTIONS)
        for part in t.walk(term)
    )
    names = t.names_in(term) if is_smooth else ()
    return term if names and all(name in fixed and fixed[name] == read(name) for name in names) else None
