"""Whether a measure reads a node that an event may have cut off."""

from collections.abc import Iterator
from functools import partial, reduce

from dcgl.arrays import Floats, np
from dcgl.identify.verdict import Judgement, refusal
from dcgl.identify.worlds import ACTUAL, Apply, Instance, Known, Worlds
from dcgl.model import terms as t
from dcgl.model.arithmetic import apply, encode
from dcgl.model.graph import closure
from dcgl.planner.designs.unrolling import Unrolled


def refusal_after_event(measure: t.Measure, unrolled: Unrolled) -> Judgement | None:
    """A refusal, unless the evidence rules out every event before each node of an unrolled measure, in its world.

    The events that a `P` asks about count as evidence. However survival is spelt, it must be false of each history in
    which an event comes too early.
    """
    graph, events = unrolled.study.graph, unrolled.model.graph.events
    worlds = Worlds(graph)
    conditions = [*measure.evidence, *(measure.args if measure.kind == "P" else ())]
    for read, world in dict.fromkeys(_reads(measure, ACTUAL)) if events else ():
        sources = [name for name in graph.sources([read]) if not graph.nodes[name].is_event]
        sources = [name for name in sources if unrolled.places[name].node != unrolled.model.graph.time_node]
        earlier = dict(sorted(unrolled.places[event] for name in sources for event in unrolled.earlier_events(name)))
        for event, last in earlier.items():
            if not isinstance(worlds.steps[worlds.value(unrolled.name(event, last), world)], Instance):
                continue
            # Along the arrays, the event happens in each period up to `last`, and no other does.
            event_period = np.arange(last + 1)
            histories: dict[int, Floats] = {
                worlds.value(unrolled.name(other, period), world): np.where(event_period <= period, other == event, 0.0)
                for other in events
                for period in range(unrolled.last + 1)
            }
            condition = reduce(partial(worlds.apply, "and"), map(worlds.step, conditions), worlds.constant(1.0))
            if not (_value(condition, histories, worlds) == 0).all():
                survival = ", ".join(f"{unrolled.name(*place)} = 0" for place in earlier.items())
                reason = (
                    f"{read} has no value after {unrolled.name(event, last)}, and the evidence does not rule that out"
                )
                hint = f"ask about those who survive in the same world: add {survival} to the evidence"
                return refusal(reason, hint, culprit=[unrolled.places[read].node, event])
    return None


def _reads(term: t.Term, world: t.World) -> Iterator[tuple[str, t.World]]:
    """The nodes that a term reads outside its assignments, each with its world."""
    if isinstance(term, t.Var):
        yield term.name, world
    elif isinstance(term, t.In):
        yield from _reads(term.body, term.world)
    else:
        for part in t.children(term):
            yield from _reads(part, world)


def _value(root: int, instances: dict[int, Floats], worlds: Worlds) -> Floats:
    """The value of a step, given those of some instances. NaN stands for what they leave open."""
    values: dict[int, Floats] = {}
    for number in sorted(closure([root], lambda at: step.args if isinstance(step := worlds.steps[at], Apply) else ())):
        match worlds.steps[number]:
            case Known(t.Const(level)):
                values[number] = np.array(encode(level))
            case Apply(name, args, None):
                with np.errstate(all="ignore"):
                    values[number] = apply(np, name, [values[arg] for arg in args])
            case _:
                values[number] = instances.get(number, np.array(np.nan))
    return values[root]
