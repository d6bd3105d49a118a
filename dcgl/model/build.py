"""Statements to a model: declare every name, then read each statement in the light of all the others."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from dcgl.diagnostics import Log, Source, Span, error
from dcgl.model import terms as t
from dcgl.model.edges import with_edges
from dcgl.model.files import define, standard_library, statements_of
from dcgl.model.graph import BEFORE_AND_AFTER, Assertion, Data, Graph, Node, Query, causal_order, cycle_in
from dcgl.model.lags import check_over_time, lag_nodes
from dcgl.model.limits import Tally
from dcgl.model.measures import read_world
from dcgl.model.names import declare, node_names
from dcgl.model.nodes import nodes_of, ordinal_levels, over_columns
from dcgl.model.one_time import with_time_node
from dcgl.model.options import Options, read_settings
from dcgl.model.policies import check_policies, policy_node
from dcgl.model.questions import Questions
from dcgl.model.scope import Scope, path_beside
from dcgl.syntax.parser import parse
from dcgl.syntax.tree import Syntax


@dataclass(frozen=True)
class Program:
    """All that a model file says."""

    graph: Graph
    queries: tuple[Query, ...]
    assertions: tuple[Assertion, ...]
    scope: Scope
    questions: Questions

    @property
    def every_query(self) -> tuple[Query, ...]:
        """Its own queries, and those that its assertions hold."""
        return (*self.queries, *(query for assertion in self.assertions for query in assertion.queries))

    def ask(self, name: str, text: str, log: Log) -> Query:
        """A further query, given as text."""
        span = Source(f"<{name}>", text).span
        with log.catching():
            return self._reader(log).query(name, parse(span, "question"), self.scope)
        return Query(name, span, t.Invalid(span=span))

    def draws(self, do: str | None, among: Collection[str], log: Log) -> Query:
        """The query that draws these nodes, but for any latents, in the world that `do` names."""
        span = Source("<do>", do).span if do else Span(self.graph.source)
        world = read_world(parse(span, "assignments"), self.scope, self._reader(log)) if do else ()
        names = tuple(name for name in self.scope.declared if name in among and not self.graph.nodes[name].latent)
        if not names:
            log.error("no-nodes", Span(self.graph.source), "the model has no node to draw")
        columns = tuple(t.In(world, t.Var(name, span=span), span=span) for name in names)
        return Query("simulate", span, t.Measure("sample", columns, (), names, span=span))

    def _reader(self, log: Log) -> Questions:
        """What is asked later does not count towards the model's limits."""
        return replace(self.questions, log=log, tally=Tally())


def build(source: Source, log: Log, overrides: Sequence[str] = ()) -> Program:
    """The program, as far as it can be read. `overrides` are options, as `name = value`, that replace the file's."""
    statements = statements_of(source, log)
    scope = Scope(declare(statements, log), define(statements, standard_library(), log))
    questions = Questions(log, ordinal_levels(statements, scope))

    def of_kind(*kinds: str) -> list[Syntax]:
        return [statement for statement in statements if statement.kind in kinds]

    nodes: dict[str, Node] = {}
    for statement in of_kind("node", "latent", "deterministic"):
        nodes |= {node.name: node for node in nodes_of(statement, scope, questions)}
    for statement in of_kind("policy"):
        if scope.declared[statement.children[0].text].statement is statement:
            nodes[statement.children[0].text] = policy_node(statement, scope, questions)
    nodes |= lag_nodes(questions.lags.values(), nodes, log)
    groups = {
        statement.children[0].text: frozenset(node_names(statement.children[1].children, scope, log))
        for statement in of_kind("group")
    }

    settings = read_settings((statement.children[0] for statement in of_kind("set")), log)
    for text in overrides:
        with log.catching():
            settings |= read_settings([parse(Source("<set>", text).span, "option")], log)
    graph = Graph(
        source,
        _sorted(nodes, log),
        (*(_confounded(statement, nodes, scope, log) for statement in of_kind("confounder")), *_joints(nodes)),
        _params(nodes, scope, log),
        _data(of_kind("data"), scope, questions),
        Options().updated(settings),
        questions.assumptions([statement.children[0] for statement in of_kind("assume")], scope),
        groups=groups,
    )
    graph = with_edges(_with_hidden_causes(_with_threshold_rules(graph), log), statements, scope, log)
    check_over_time(graph, log)
    check_policies(graph, log)
    queries = [questions.declared_query(item.name, scope) for item in scope.declared.values() if item.kind == "query"]
    assertions = []
    for statement in of_kind("assert"):
        with log.catching():
            assertions.append(questions.assertion(statement, scope))
    asked = [*queries, *(query for assertion in assertions for query in assertion.queries)]
    graph = with_time_node(graph, asked, scope.declared)
    return Program(graph, tuple(queries), tuple(assertions), scope, questions)


def _joints(nodes: dict[str, Node]) -> list[tuple[str, ...]]:
    """The parts of a joint unit are joined as by <->."""
    followed = {name for node in nodes.values() for name in node.earlier}
    return [(*node.earlier, name) for name, node in nodes.items() if node.earlier and name not in followed]


def _sorted(nodes: dict[str, Node], log: Log) -> dict[str, Node]:
    while cycle := cycle_in({name: node.parents + node.earlier for name, node in nodes.items()}):
        node = nodes[cycle[1]]
        hint = "a node cannot be its own ancestor; for feedback over time, make one parent an earlier value: lag(x)"
        log.error("cycle", node.span, f"the arrows form a cycle: {' -> '.join(cycle)}", hint)
        nodes = nodes | {node.name: Node(node.name, node.span, formula=t.Invalid(span=node.span))}
    return causal_order(nodes)


def _confounded(statement: Syntax, nodes: dict[str, Node], scope: Scope, log: Log) -> tuple[str, ...]:
    names = node_names(statement.children, scope, log)
    with log.catching():
        if len(set(names)) < len(names):
            raise error("confounder", statement.span, "a confounder joins different nodes")
        for name in names:
            if nodes[name].is_written and not isinstance(nodes[name].formula, t.Invalid):
                message = f"{name} is written out, so an unnamed confounder has no way to act on it"
                raise error("confounder", statement.span, message, "declare a latent, and use it in the formula")
    return names


def _with_threshold_rules(graph: Graph) -> Graph:
    """Under `continuous(x)`, a node that is computed `from` the column of x alone is a formula of x."""
    nodes = dict(graph.nodes)
    confounded = {name for names in graph.confounders for name in names}
    for score in (graph.nodes[claim.cause] for claim in graph.assumptions if claim.kind == "continuous"):
        if score.source or score.formula or score.latent:
            continue
        for node in graph.nodes.values():
            is_computed = isinstance(node.source, t.Op) and t.names_in(node.source) == (score.name,)
            is_plain = not (
                node.distribution or node.censored or node.name in confounded | graph.ancestors([score.name])
            )
            if is_computed and is_plain:
                nodes[node.name] = Node(node.name, node.span, (score.name,), formula=node.source, source=node.source)
    return replace(graph, nodes=causal_order(nodes))


def _with_hidden_causes(graph: Graph, log: Log) -> Graph:
    """`parallel` and `synthetic` let the outcome share hidden causes with the treatment, or with what it is made of."""
    pairs = list(graph.confounders)
    for assumption in (assumption for assumption in graph.assumptions if assumption.kind in BEFORE_AND_AFTER):
        causes = graph.sources([assumption.cause])
        effects = graph.sources([assumption.effect]) - causes - set(graph.inputs)
        if written := [graph.nodes[name] for name in sorted(effects) if graph.nodes[name].written]:
            message = f"{assumption} leaves the mechanism of {written[0].name} open, and here it is written out"
            log.error("assumptions", written[0].span, message, "list its parents after an arrow instead")
        for pair in product(sorted(causes), sorted(effects)):
            if not (any(graph.nodes[name].is_written for name in pair) or any({*pair} <= {*old} for old in pairs)):
                pairs.append(pair)
    return replace(graph, confounders=tuple(pairs))


def _params(nodes: dict[str, Node], scope: Scope, log: Log) -> dict[str, Span]:
    params = {name: entry.name.span for name, entry in scope.declared.items() if entry.kind == "parameter"}
    used = {param for node in nodes.values() for param in node.params}
    for name in sorted(params.keys() - used) if not log.failed else ():
        hint = "use it in a node's family, as in Normal(loc = slope * x)"
        log.error("idle-parameter", params[name], f"no node uses {name}, so it cannot be learned", hint)
    return params


def _data(statements: list[Syntax], scope: Scope, questions: Questions) -> Data | None:
    if not statements:
        return None
    log, (path, *clauses) = questions.log, statements[0].children
    for other in statements[1:]:
        log.error("duplicate", other.span, "a model has one data statement")
    fields: dict[str, Any] = {}
    for index, clause in enumerate(clauses):
        value = clause.children[0]
        with log.catching():
            if any(earlier.kind == clause.kind for earlier in clauses[:index]):
                raise error("duplicate", clause.span, f"`{clause.kind}` is given twice")
            match clause.kind:
                case "where":
                    fields["where"] = over_columns(value, scope, questions)
                case "missing":
                    marks = questions.constants(value, scope) if value.children else ()
                    fields["missing"] = tuple(mark.value for mark in marks)
                case "encoding" | "sheet":
                    fields[clause.kind] = value.text
                case _:
                    fields[clause.kind] = t.Var(value.text, span=value.span)
    return Data(path.span, path_beside(path), **fields)
