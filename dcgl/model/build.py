"""Statements to a model: declare every name, then read each statement in the light of all the others."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from graphlib import CycleError

from dcgl.diagnostics import Log, Source, Span, error
from dcgl.model import terms as t
from dcgl.model.distributions import distribution
from dcgl.model.edges import with_edges
from dcgl.model.files import define, standard_library, statements_of
from dcgl.model.graph import Assertion, Data, Graph, Node, Query, causal_order
from dcgl.model.options import Options, read_settings
from dcgl.model.questions import Questions
from dcgl.model.scope import Declaration, Kind, Scope, names_in_range, path_beside
from dcgl.syntax.parser import parse
from dcgl.syntax.tree import Syntax

_KINDS: dict[str, Kind] = {
    "node": "node", "deterministic": "node", "latent": "node",
    "group": "group", "param": "parameter", "query": "query",
}  # fmt: skip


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
        return (*self.queries, *(query for each in self.assertions for query in each.queries))

    def ask(self, name: str, text: str, log: Log) -> Query:
        """A further query, given as text."""
        span = Span(Source(f"<{name}>", text), 0, len(text))
        with log.catching():
            return replace(self.questions, log=log).query(name, parse(span, "question"), self.scope)
        return Query(name, span, t.Invalid(span=span))

    def draws(self, do: str | None, among: Collection[str], log: Log) -> Query:
        """The query that draws these nodes, but for any latents, in the world that `do` names."""
        span = Span(Source("<do>", do), 0, len(do)) if do else Span(self.graph.source)
        world = replace(self.questions, log=log).world(parse(span, "assignments"), self.scope) if do else ()
        names = tuple(name for name in self.scope.declared if name in among and not self.graph.nodes[name].latent)
        if not names:
            log.error("no-nodes", Span(self.graph.source), "the model has no node to draw")
        columns = tuple(t.In(world, t.Var(name, span=span), span=span) for name in names)
        return Query("simulate", span, t.Measure("sample", columns, (), names, span=span))


def build(source: Source, log: Log, overrides: Sequence[str] = ()) -> Program:
    """The program, as far as it can be read. `overrides` are options, as `name = value`, that replace the file's."""
    statements = statements_of(source, log)
    scope = Scope(declare(statements, log), define(statements, standard_library(), log))
    questions = Questions(log, _orders(statements, scope))

    def each(*kinds: str) -> list[Syntax]:
        return [statement for statement in statements if statement.kind in kinds]

    nodes: dict[str, Node] = {}
    for statement in each("node", "latent", "deterministic"):
        nodes |= {node.name: node for node in _nodes(statement, scope, questions)}
    for statement in each("group"):
        _node_names(statement.children[1].children, scope, log)

    settings = read_settings((statement.children[0] for statement in each("set")), log)
    for text in overrides:
        with log.catching():
            settings |= read_settings([parse(Span(Source("<set>", text), 0, len(text)), "option")], log)
    graph = Graph(
        source,
        _sorted(nodes, log),
        (*(_confounded(statement, nodes, scope, log) for statement in each("confounder")), *_joints(nodes)),
        _params(nodes, scope, log),
        _data(each("data"), scope, questions),
        Options().updated(settings),
        questions.assumptions([statement.children[0] for statement in each("assume")], scope),
    )
    graph = with_edges(graph, statements, lambda items: _node_names(items, scope, log), log)
    queries = [questions.declared_query(it.name, scope) for it in scope.declared.values() if it.kind == "query"]
    assertions = []
    for statement in each("assert"):
        with log.catching():
            assertions.append(questions.assertion(statement, scope))
    return Program(graph, tuple(queries), tuple(assertions), scope, questions)


def declare(statements: list[Syntax], log: Log) -> dict[str, Declaration]:
    declared: dict[str, Declaration] = {}
    for statement in statements:
        for name in _declared_names(statement, log) if statement.kind in _KINDS else ():
            if earlier := declared.get(name.text):
                message = f"{name.text} is already a {earlier.kind}, on line {earlier.name.span.line}"
                hint = "nodes, groups, parameters and queries each need a name of their own"
                log.error("duplicate", name.span, message, hint)
            else:
                declared[name.text] = Declaration(_KINDS[statement.kind], name, statement)
    for statement in statements:
        for name in _written_out(statement.children, Log()) if statement.kind == "broken" else ():
            declared.setdefault(name.text, Declaration("broken", name, statement))
    return declared


def _declared_names(statement: Syntax, log: Log) -> list[Syntax]:
    head = statement.children[0]
    head = head.children[0] if head.kind == "joint" else head
    return _written_out(head.children if head.kind == "names" else [head], log)


def _written_out(items: Iterable[Syntax], log: Log) -> list[Syntax]:
    names: list[Syntax] = []
    for item in items:
        with log.catching():
            names += names_in_range(item) if item.kind == "range" else [item]
    return names


def _orders(statements: list[Syntax], scope: Scope) -> dict[str, tuple[t.Level, ...]]:
    """The levels of the Ordinal nodes, which comparisons anywhere in the model need."""
    orders: dict[str, tuple[t.Level, ...]] = {}
    quiet = Questions(Log())
    for statement in statements:
        if (family := statement.part("family")) and len(family.children[0].children) <= 2:
            with quiet.log.catching():
                read = distribution(family.children[0], scope, quiet, "mechanism")
                if read.family == "Ordinal":
                    orders |= {name.text: read.levels for name in _declared_names(statement, quiet.log)}
    return orders


def _nodes(statement: Syntax, scope: Scope, questions: Questions) -> list[Node]:
    log = questions.log
    names = [name for name in _declared_names(statement, log) if scope.declared[name.text].name.span == name.span]
    node = _mechanism(statement, scope, questions)
    if source := statement.part("source"):
        node = replace(node, source=t.Invalid(span=source.span))
        with log.catching():
            if len(names) > 1:
                raise error("source", source.span, "`from` gives one node its values", "declare each node on its own")
            node = replace(node, source=_over_columns(source.children[0], scope, questions))
    if options := statement.part("options"):
        node = replace(node, settings=read_settings(options.children, log, for_node=True))
    if arrow := statement.part("parents"):
        node = _with_parents(node, arrow, scope, log)
    joint = statement.part("joint")
    if joint and (node.written or len(names) < 2):
        message = "a joint unit is two or more nodes whose parameters are all learned"
        log.error("joint", joint.span, message, "write node (a, b) ~ Flow <- x, or declare each node on its own")
    chain = tuple(name.text for name in names) if joint and node.parents else ()
    return [replace(node, name=name.text, span=name.span, earlier=chain[:index]) for index, name in enumerate(names)]


def _joints(nodes: dict[str, Node]) -> list[tuple[str, ...]]:
    """The parts of a joint unit are joined as by <->."""
    followed = {name for node in nodes.values() for name in node.earlier}
    return [(*node.earlier, name) for name, node in nodes.items() if node.earlier and name not in followed]


def _mechanism(statement: Syntax, scope: Scope, questions: Questions) -> Node:
    """A nameless node with the statement's formula or family, and the parents that these name."""
    span = statement.span
    node = Node("", span, latent=statement.kind == "latent")
    with questions.log.catching():
        if statement.kind == "deterministic":
            formula = questions.scalar(statement.children[1], scope, "mechanism")
            return replace(node, formula=formula, parents=t.names_in(formula))
        if family := statement.part("family"):
            read = distribution(family.children[0], scope, questions, "mechanism")
            return replace(node, distribution=read, parents=t.names_in(read))
        if node.latent and not statement.part("parents"):
            standard = (("loc", t.Const(0.0, span=span)), ("scale", t.Const(1.0, span=span)))
            return replace(node, distribution=t.Distribution("Normal", standard, span=span))
        return node
    return replace(node, formula=t.Invalid(span=span))


def _over_columns(syntax: Syntax, scope: Scope, questions: Questions) -> t.Term:
    term = questions.scalar(syntax, scope, "columns")
    if not any(isinstance(each, t.Var | t.Invalid) for each in t.walk(term)):
        raise error("no-column", syntax.span, "this reads no column", "a column's name goes bare or in `backticks`")
    return term


def _with_parents(node: Node, arrow: Syntax, scope: Scope, log: Log) -> Node:
    listed = _node_names(arrow.children[0].children, scope, log)
    if node.family == "Input":
        log.error("input", arrow.span, "an input has no parents", "remove `~ Input` or the arrow")
    elif node.distribution and node.is_written and (idle := [each for each in listed if each not in node.parents]):
        message = f"{idle[0]} has no effect here: every parameter is written out, and none reads it"
        log.warn("idle-parent", arrow.span, message, "use it in a parameter, or leave a parameter to be learned")
    return replace(node, parents=tuple(dict.fromkeys(listed + node.parents)))


def _node_names(items: Iterable[Syntax], scope: Scope, log: Log) -> tuple[str, ...]:
    names = []
    for item in items:
        with log.catching():
            names += [own.node(each) for each, own in scope.spread([item])]
    return tuple(names)


def _sorted(nodes: dict[str, Node], log: Log) -> dict[str, Node]:
    while True:
        try:
            return causal_order(nodes)
        except CycleError as cycle:
            path = cycle.args[1]
            node = nodes[path[1]]
            hint = "a node cannot be its own ancestor; feedback needs a node for each time, as in x1 -> y1 -> x2"
            log.error("cycle", node.span, f"the arrows form a cycle: {' -> '.join(path)}", hint)
            nodes = nodes | {node.name: Node(node.name, node.span, formula=t.Invalid(span=node.span))}


def _confounded(statement: Syntax, nodes: dict[str, Node], scope: Scope, log: Log) -> tuple[str, ...]:
    names = _node_names(statement.children, scope, log)
    with log.catching():
        if len(set(names)) < len(names):
            raise error("confounder", statement.span, "a confounder joins different nodes")
        for name in names:
            if nodes[name].is_written and not isinstance(nodes[name].formula, t.Invalid):
                message = f"{name} is written out, so an unnamed confounder has no way to act on it"
                raise error("confounder", statement.span, message, "declare a latent, and use it in the formula")
    return names


def _params(nodes: dict[str, Node], scope: Scope, log: Log) -> dict[str, Span]:
    params = {name: it.name.span for name, it in scope.declared.items() if it.kind == "parameter"}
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
    data = Data(path.span, path_beside(path))
    for index, clause in enumerate(clauses):
        value = clause.children[0]
        column = t.Var(value.text, span=value.span)
        with log.catching():
            if any(earlier.kind == clause.kind for earlier in clauses[:index]):
                raise error("duplicate", clause.span, f"`{clause.kind}` is given twice")
            match clause.kind:
                case "where":
                    data = replace(data, where=_over_columns(value, scope, questions))
                case "missing":
                    marks = questions.constants(value, scope) if value.children else ()
                    data = replace(data, missing=tuple(mark.value for mark in marks))
                case "encoding":
                    data = replace(data, encoding=value.text)
                case "weight":
                    data = replace(data, weight=column)
                case "survey":
                    data = replace(data, survey=column)
                case "cluster":
                    data = replace(data, cluster=column)
                case "regime":
                    data = replace(data, regime=column)
                case "sheet":
                    data = replace(data, sheet=value.text)
    return data
