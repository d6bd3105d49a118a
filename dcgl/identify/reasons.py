"""Why a measure is identified or is not, in the user's own nodes."""

from dcgl.diagnostics import in_natural_order, listed
from dcgl.identify.adjustment import BackDoors
from dcgl.identify.events import RowNodes
from dcgl.identify.factorisation import CFactor, Factorisation, RecantingDistrict
from dcgl.identify.formulas import Conditional, Formula, show_formula
from dcgl.identify.tian import Hedge
from dcgl.identify.verdict import Judgement, refusal
from dcgl.identify.worlds import Apply, Known
from dcgl.model import terms as t
from dcgl.model.name_lists import abridged
from dcgl.model.printer import show, show_name

MAX_NODES_IN_FORMULA = 16


def why_identified(factorisation: Factorisation, c_factors: list[CFactor], rows: RowNodes) -> str:
    """An adjustment set if one does the job, and otherwise the formula."""
    experiments = sorted({name for factor in c_factors for name in factor.identified.regime.held})
    if experiments:
        formula = _formula(factorisation, c_factors)
        return f"from the rows in which {listed(experiments)} is set by experiment: {formula}"
    chosen = _adjustment_set(factorisation, rows)
    if chosen is None:
        return _formula(factorisation, c_factors)
    return f"adjust for {abridged(chosen, factorisation.study.graph)}" if chosen else "no adjustment needed"


def why_not(factorisation: Factorisation, obstacle: Hedge | RecantingDistrict) -> Judgement:
    """The refusal for an obstacle to identification, with what would remove it."""
    graph, admg = factorisation.study.graph, factorisation.admg
    nodes = obstacle.outer if isinstance(obstacle, Hedge) else obstacle.members
    if isinstance(obstacle, Hedge) and obstacle.inner == obstacle.outer:
        reason = f"every row sets {listed(admg.ordered(nodes))} or a node confounded with it, so none shows it as it is"
        return refusal(reason, "add rows that are only observed, or assign it in the query", culprit=nodes)
    if nodes & graph.ancestors(factorisation.study.selected & graph.nodes.keys()) - set(graph.inputs):
        read = listed(sorted(factorisation.study.selected))
        reason = f"`where` selects rows by {read}, which biases what they show of {listed(admg.ordered(nodes))}"
        hint = "keep all the rows, and give the condition as evidence after the | of the query"
        return refusal(reason, hint, culprit=nodes | factorisation.study.selected)

    shared = [graph.ordered(clique & nodes) for clique in admg.cliques if len(clique & nodes) > 1]
    arcs = listed(dict.fromkeys(" <-> ".join(names) for names in shared), 6)
    if isinstance(obstacle, RecantingDistrict):
        reason = (
            f"a hidden cause ties {listed(admg.ordered(nodes))} ({arcs}), and the query needs {obstacle.node} at two "
            "values among them, which no observation or experiment shows (a recanting district)"
        )
        return refusal(reason, _remedies(factorisation, shared, []), gap="identity", culprit=nodes | {obstacle.node})
    causes = [name for name in factorisation.unfolded.assigned if name in nodes - obstacle.inner]
    causes = list(dict.fromkeys(causes)) or list(graph.ordered(nodes - obstacle.inner))
    reason = (
        f"the effect of {listed(causes)} on {listed(admg.ordered(obstacle.inner))} cannot be told from confounding: "
        f"{{{listed(graph.ordered(nodes))}}} is a hedge ({arcs})"
    )
    return refusal(reason, _remedies(factorisation, shared, causes), gap="identity", culprit=nodes)


def why_not_coupled(factorisation: Factorisation, repeated: list[str], confounded: str) -> Judgement:
    """The refusal of a counterfactual that changes a confounded node, whose noise the data does not determine."""
    reason = (
        f"{across_worlds(factorisation, repeated)}; keeping each node's noise does not settle that, "
        f"because {confounded} has a hidden cause"
    )
    shared = [tuple(names) for names in factorisation.study.graph.confounders if confounded in names]
    return refusal(reason, _remedies(factorisation, shared, []), gap="identity", culprit={confounded}.union(*shared))


def across_worlds(factorisation: Factorisation, repeated: list[str]) -> str:
    values = (assignment.value for assignment, _, _ in factorisation.unfolded.assignments)
    nested = any(isinstance(part, t.In) for value in values for part in t.walk(value))
    witness = f" ({repeated[0]} is a recanting witness)" if nested else ""
    return f"it reads {listed(repeated)} in more than one world{witness}"


def _remedies(factorisation: Factorisation, shared: list[tuple[str, ...]], causes: list[str]) -> str:
    graph, measure = factorisation.study.graph, factorisation.unfolded.measure
    hidden = [names for names in shared if not set(names) <= set(graph.inputs)] or shared
    remedies = [f"measure the common cause of {' and '.join(names)}" for names in hidden[:1]]
    effects = [name for name in _read(measure.args) if name in factorisation.admg.parents]
    if len(causes) == len(effects) == 1 and causes[0] in factorisation.admg.parents:
        (cause,), (effect,) = causes, effects
        if design := BackDoors(factorisation.admg, frozenset(causes)).instruments(effect):
            z = design[0][0]
            use = f"{z} is an instrument: add `assuming linear({cause} -> {effect})`"
            if (
                len(factorisation.study.domains[cause].levels) in (0, 2)
                and len(factorisation.study.domains[z].levels) == 2
            ):
                use += f", or ask for `late({z}, {cause}, {effect}) assuming monotone({z} -> {cause})`"
            remedies.insert(0, use)
        else:
            remedies.append(f"find an instrument for {cause}, or a mediator that carries all its effect")
    if causes:
        remedies.append(f"add rows in which {listed(causes)} is randomised (`regime`)")
    else:
        remedies.append("take the fitted latents as true with `assuming model`")
    return "; or ".join(remedies)


def _adjustment_set(factorisation: Factorisation, rows: RowNodes) -> tuple[str, ...] | None:
    """A minimal back-door set for the measure's assignments, or None if no one adjustment describes it."""
    graph, unfolded = factorisation.study.graph, factorisation.unfolded
    read = [(given.node, part) for given, _, _ in unfolded.assignments for part in t.walk(given.value, (t.Measure,))]
    policies = {part.name for _, part in read if isinstance(part, t.Var) and part.name in graph.policies}
    others = [part for node, part in read if isinstance(part, t.Var) and part.name not in {node, *policies}]
    if others or any(isinstance(part, t.In) for _, part in read):
        return None
    causes = frozenset(unfolded.assigned)
    if causes & factorisation.assigned_formulas:
        return None
    given = set(_read(unfolded.measure.evidence)).union(*rows.values())
    effects, known = (graph.sources(names) - causes for names in (_read(unfolded.measure.args), given))
    paths = BackDoors(factorisation.admg, causes)
    adjusted = paths.adjustment_set(effects, known)
    if adjusted is None or not policies:
        return adjusted
    # The set must serve given what the rules read, too.
    ruled = known.union(adjusted, graph.sources(policies))
    return adjusted if paths.adjustment_set(effects, ruled) == () else None


def _formula(factorisation: Factorisation, c_factors: list[CFactor]) -> str:
    """The identifying formula as text, or only its name if it is long."""
    graph, worlds, unfolded = factorisation.study.graph, factorisation.unfolded.worlds, factorisation.unfolded
    nodes = graph.ordered(factorisation.nodes)
    if len(set(nodes).union(*(factor.identified.reduction.kernel for factor in c_factors))) > MAX_NODES_IN_FORMULA:
        return f"{'the product of the c-factors' if c_factors else 'the g-formula'} over {listed(nodes)}"

    # A value is shown where the name alone would stand for two: the node as it arises, and as it is set.
    assignments = {(given.node, step): given.value for given, _, step in unfolded.assignments}
    several = any(t.names_in(value) or name in nodes for (name, _), value in assignments.items())

    def text(name: str, number: int) -> str:
        step = worlds.steps[number]
        value = step.term if isinstance(step, Known) else isinstance(step, Apply) and assignments.get((name, number))
        return f"{show_name(name)} = {show(value)}" if value and several else show_name(name)

    formulas: dict[int, str] = {}
    for factor in c_factors:
        names = {name: text(name, step) for name, step in factor.context.items()}
        names = {name: show_name(name) for name in unfolded.assigned} | names
        formulas[min(factor.members.values())] = show_formula(factor.identified.formula, names)
    plain = {key: draw for key, draw in factorisation.instances.items() if not factorisation.is_confounded(draw.node)}
    if inputs := graph.ordered(instance.node for instance in plain.values() if graph.nodes[instance.node].is_input):
        formulas[-1] = show_formula(Formula((Conditional(inputs),)), {})
    for number, draw in plain.items():
        parents = graph.ordered(graph.nodes[draw.node].parents)
        if draw.node not in inputs:
            names = {name: text(name, step) for name, step in zip(parents, draw.parents, strict=False)}
            formulas[number] = show_formula(Formula((Conditional((draw.node,), parents),)), names)

    pinned = {factorisation.instances[number].node for number in worlds.pins if number in factorisation.instances}
    summed = [
        name
        for name in nodes
        if name not in pinned and name not in _read(unfolded.measure.args + unfolded.measure.evidence)
    ]
    product = " ".join(dict.fromkeys(formulas[key] for key in sorted(formulas)))
    total = f"Σ_{{{', '.join(in_natural_order(map(show_name, summed)))}}} {product}" if summed else product
    return f"{'in proportion to' if unfolded.measure.evidence else 'by the formula'} {total}"


def _read(terms: tuple[t.Term, ...]) -> list[str]:
    """The nodes that the terms read, without those that only their assignments do."""
    return list(dict.fromkeys(name for term in terms for name in t.names_in(term, (t.Measure, t.Assignment))))
