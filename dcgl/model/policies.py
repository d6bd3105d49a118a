"""A `policy` statement as a deterministic node whose formula is a rule that is yet to be learned."""

from dcgl.diagnostics import Log, error, listed
from dcgl.model import terms as t
from dcgl.model.arithmetic import RULE
from dcgl.model.expressions import Expressions
from dcgl.model.graph import Graph, Node, Policy
from dcgl.model.names import node_names
from dcgl.model.options import read_settings
from dcgl.model.printer import show, show_name
from dcgl.model.scope import Scope
from dcgl.syntax.tree import Syntax

USAGE = "write: policy NAME = best(TREATMENT, VALUE) <- NODES"


def policy_node(statement: Syntax, scope: Scope, reader: Expressions) -> Node:
    """The statement's node. After a mistake, which is logged, its formula is `Invalid`."""
    name = statement.children[0]
    with reader.log.catching():
        treatment, value, control = _arguments(statement.children[1], scope, reader)
        if not (arrow := statement.part("parents")):
            hint = f"{USAGE}; for one level for everyone, ask for argmax(E(y | do(t = v)) for v in levels(t))"
            raise error("policy", statement.span, "a policy needs the nodes that its rule may read", hint)
        read = tuple(sorted(set(node_names(arrow.children[0].children, scope, reader.log))))
        options = [option for clause in statement.parts("options") for option in clause.children]
        shares = [option for option in options if option.children[0].text == "share"]
        settings = read_settings((option for option in options if option not in shares), reader.log, for_node=True)
        policy = Policy(treatment, value, control, _share(shares, scope, reader), settings.pop("depth", None))
        if policy.depth and settings:
            message = f"`depth` makes this policy a tree, which takes no {listed(settings)}"
            raise error("option", options[0].span, message, "leave out one or the other")
        if read:
            rule = t.Op(RULE + name.text, tuple(t.Var(node, span=arrow.span) for node in read), span=statement.span)
            return Node(name.text, name.span, read, formula=rule, settings=settings, policy=policy)
    return Node(name.text, name.span, formula=t.Invalid(span=statement.span))


def _arguments(syntax: Syntax, scope: Scope, reader: Expressions) -> tuple[str, t.Term, t.Const | None]:
    """The arguments of `best`. Only here is that word special, so a model may have a node or definition of the name."""

    def is_best(call: Syntax) -> bool:
        return call.kind == "call" and call.children[0].text == "best"

    call, scope = (syntax, scope) if is_best(syntax) else scope.follow(syntax)
    span = scope.at(call)
    given = scope.match("best", ["t", "value", "control"], call.children[1:], span) if is_best(call) else {}
    if not {"t", "value"} <= given.keys():
        raise error("arguments", span, "a policy needs a treatment, and a value to make as great as it can", USAGE)
    control = reader.constant(given["control"], scope) if "control" in given else None
    return scope.node(given["t"]), reader.scalar(given["value"], scope, "mechanism"), control


def _share(options: list[Syntax], scope: Scope, reader: Expressions) -> float | None:
    if not options:
        return None
    if len(options) > 1:
        raise error("duplicate", options[1].span, "share is set twice")
    value = options[0].children[1]
    if not 0 <= (share := reader.number(value, scope)) <= 1:
        raise error("option", value.span, "share must be a number from 0 to 1, such as 0.3")
    return share


def check_policies(graph: Graph, log: Log) -> None:
    """Logs what the arrows alone show to be wrong with each policy."""
    for name, policy in graph.policies.items():
        with log.catching():
            _check_reads(graph.nodes[name], policy, graph)
        for child in (graph.nodes[other] for other in graph.ordered(graph.descendants([name]))):
            if child.name != name and child.name in graph.learned and not child.formula:
                message = f"{child.name} cannot be learned from the policy {name}, which the data has never followed"
                hint = f"assign it in a query, as in do({show_name(policy.treatment)} = {show_name(name)})"
                log.error("policy", child.span, message, hint)
                break


def _check_reads(node: Node, policy: Policy, graph: Graph) -> None:
    treatment = policy.treatment
    affected = graph.descendants([policy.treatment])
    valued = t.names_in(policy.value)
    if others := graph.ordered(graph.ancestors([treatment, *valued, *node.parents]) & graph.policies.keys()):
        message = f"{node.name} rests on the policy {others[0]}, which the data has never followed"
        raise error("policy", node.span, message, "a policy is learned from nodes that the data shows")
    if late := [name for name in node.parents if name in affected]:
        fact = "the treatment itself" if late[0] == treatment else f"which {treatment} affects"
        message = f"the rule for {treatment} reads {late[0]}, {fact}"
        raise error("policy", node.span, message, f"list only what is known before {treatment} is chosen")
    if hidden := [name for name in (treatment, *node.parents) if graph.nodes[name].latent]:
        raise error("policy", node.span, f"{hidden[0]} is never observed, so no rule can be learned with it")
    is_readable = not any(isinstance(part, t.Invalid) for part in t.walk(policy.value))
    if is_readable and affected.isdisjoint(valued) and not graph.undirected:
        message = f"{treatment} does not affect `{show(policy.value)}`, so no level of it is better than another"
        raise error("policy", policy.value.span, message, f"draw an arrow from {treatment} to the outcome")
