"""What can be known of a policy before it is learned: its actions, the measure that scores them, and its verdict."""

from collections.abc import Callable, Iterable, Set

from dcgl.diagnostics import Log, Span, listed
from dcgl.identify.verdict import Judgement, refusal, weakest
from dcgl.model import terms as t
from dcgl.model.graph import Graph, Query
from dcgl.model.printer import show, show_name
from dcgl.planner.estimand import Estimand
from dcgl.planner.planner import Planner

ACTION = "action"
"""The sweep variable of `scored_measure`."""


def scored_measure(treatment: str, value: t.Term, given: Iterable[str]) -> t.Measure:
    """The mean of `value` if everyone gets one `ACTION`. The assignment also reads the `given` nodes, so that the rows'
    scores are right on average given those, whether or not they are confounders."""
    span = value.span
    read = (t.Var(name, span=span) for name in given)
    return _mean_under(treatment, t.Op("same", (t.Swept(ACTION, span=span), *read), span=span), value)


def gain_query(name: str, graph: Graph) -> Query:
    """The query for a policy's value, less that of its control if one is named."""
    policy, span = graph.policies[name], graph.nodes[name].span
    term: t.Term = _mean_under(policy.treatment, t.Var(name, span=span), policy.value)
    if policy.control:
        term = t.Op("sub", (term, _mean_under(policy.treatment, policy.control, policy.value)), span=span)
    return Query(name, span, term)


def _mean_under(treatment: str, action: t.Term, value: t.Term) -> t.Measure:
    world = (t.Assignment(treatment, action, span=value.span),)
    return t.Measure("E", (t.In(world, value, span=value.span),), span=value.span)


def policy_judgement(name: str, planner: Planner, resolve: Callable[[t.Term], Estimand]) -> Judgement:
    """A rule can be learned if the graph identifies the value of every rule over its nodes."""
    study, graph = planner.study, planner.study.graph
    policy = graph.policies[name]
    cannot = f"the policy {name} cannot be learned"
    if graph.undirected:
        return refusal(f"{cannot} while an edge is open", "give each edge its direction")
    if name not in planner.observed.graph.nodes:
        return refusal(f"{cannot}: it reads a node that is never observed", "list only nodes that the data has")
    judgement = resolve(_mean_under(policy.treatment, t.Var(name, span=graph.nodes[name].span), policy.value)).judgement
    if judgement.verdict == "bounded":
        return refusal(f"{cannot}: {judgement.reason}", "give it a value that the data determines, as in min(y, 60)")
    if judgement.verdict == "refused":
        hint = f"a policy needs the graph alone to identify the effect of {policy.treatment}, given what the rule reads"
        return refusal(f"{cannot}: {judgement.reason}", hint, culprit=judgement.culprit)
    scored = scored_measure(policy.treatment, policy.value, graph.nodes[name].parents)
    if study.table and not planner.row_influences(scored):
        reason = f"{cannot}: the rows give no doubly robust score for `{show(policy.value)}`"
        return refusal(reason, "leave out the parameters that are written for learned nodes on the way to it")
    return weakest([Judgement("identified"), judgement])


def beside_policy(term: t.Term, graph: Graph, what: str) -> Judgement | None:
    """The refusal of a term that reads a policy, where `what` would have to answer it."""
    if not (names := graph.policies_in(term)):
        return None
    reason = f"this needs {what}, which cannot apply the learned rule of {names[0]}"
    return refusal(reason, "write the rule out as a node; `with depth` makes `run` print it")


def validated_policies(term: t.Term, graph: Graph) -> list[str]:
    """The policies that a term reads beside their treatment or its effects, which their rules were learned from. Each
    row must then be given the rule that was learned without it."""
    names = graph.nodes.keys() & t.names_in(term, ())
    return [name for name in graph.policies_in(term) if graph.policies[name].treatment in graph.ancestors(names)]


def warn_of_absent_columns(name: str, columns: Set[str], graph: Graph, span: Span, log: Log) -> None:
    """Rows that lack a whole column of the rule's would be given their levels by chance, as after a misspelt header."""
    if absent := [node for node in graph.nodes[name].parents if not columns >= graph.sources({node} - columns)]:
        message = f"these rows have no column for {listed(map(show_name, absent))}, which the policy {name} may read"
        log.warn("policy", span, message, "add or rename it; until then, the answer averages over its values")


def policy_steps(name: str, graph: Graph, is_validated: bool) -> list[str]:
    """How a policy is learned and used, in words."""
    policy = graph.policies[name]
    read = listed(map(show_name, graph.nodes[name].parents))
    learner = f"search for a tree of depth {policy.depth} over" if policy.depth else "regress the scores on"
    budget = "" if policy.share is None else f", keeping all but a share of {policy.share:g} at the control"
    use = "the rule that was learned without its fold" if is_validated else "the rule that was learned from all rows"
    return [
        f"score `{show(policy.value)}` in each row at each level of {show_name(policy.treatment)}, doubly robustly",
        f"{learner} {read}{budget}",
        f"give each row {use}",
    ]
