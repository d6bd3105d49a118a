"""Combinations of parents that the model, or the design of an experiment, rules out."""

from dcgl.diagnostics import listed
from dcgl.identify.factorisation import CFactor, Factorisation
from dcgl.identify.verdict import Judgement, refusal
from dcgl.identify.worlds import Known
from dcgl.model import terms as t
from dcgl.model.arithmetic import encode
from dcgl.model.graph import Graph, closure
from dcgl.model.printer import show_level


def ruled_out(factorisation: Factorisation) -> Judgement | None:
    """Positivity fails where a conditioner reads both an assigned deterministic node and all that determines it."""
    graph, worlds = factorisation.study.graph, factorisation.unfolded.worlds
    learners = graph.ordered(
        instance.node for instance in factorisation.changed.values() if not graph.nodes[instance.node].is_written
    )
    for assignment, world, value in factorisation.unfolded.assignments:
        name = assignment.node
        if not graph.nodes[name].formula or worlds.pins.get(natural := worlds.natural(name, world), natural) == value:
            continue
        if learner := next((node for node in learners if _sees_through(graph, node, name)), None):
            sources = listed(graph.ordered(graph.sources([name])))
            fact = f"is determined by {sources}, which {learner} also depends on" if sources else "never varies"
            reason = f"{name} {fact}, so no row can show {learner} under another value of it (positivity fails)"
            hint = f"write out the mechanism of {learner}, or use data in which {name} varies freely"
            return refusal(reason, hint, gap="identity", culprit={name, learner} | graph.sources([name]))
    return None


def untried(factorisation: Factorisation, c_factors: list[CFactor]) -> Judgement | None:
    """Positivity fails where the answer must come from an experiment that never gave the node this level."""
    study, steps = factorisation.study, factorisation.unfolded.worlds.steps
    for factor in c_factors:
        for name in sorted(factor.context.keys() & factor.identified.regime.held):
            match steps[factor.context[name]]:
                case Known(t.Const(level)) if study.table and study.domains[name].closed:
                    if encode(level) not in study.table.values[name][study.table.set_in[name]]:
                        reason = f"{name} is confounded, and no experiment sets it to {show_level(level)}"
                        return refusal(reason, "add rows in which one does", gap="identity", culprit=[name])
    return None


def _sees_through(graph: Graph, learner: str, assigned: str) -> bool:
    def through(name: str) -> tuple[str, ...]:
        return graph.nodes[name].parents if graph.nodes[name].formula and name != assigned else ()

    def revealed(name: str) -> tuple[str, ...]:
        return through(name) if len(graph.sources([name])) == 1 else ()

    parents = graph.nodes[learner].parents
    seen = closure(parents, revealed) - {assigned}
    basis = closure(graph.nodes[assigned].parents, lambda name: () if name in seen else through(name))
    return assigned in closure(parents, through) and all(name in seen or graph.nodes[name].formula for name in basis)
