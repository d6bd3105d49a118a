"""A `node` or `latent` statement as the nodes that it declares."""

from dataclasses import replace

from dcgl.diagnostics import Log, error
from dcgl.model import terms as t
from dcgl.model.distributions import distribution, names_event
from dcgl.model.expressions import Expressions
from dcgl.model.graph import Node
from dcgl.model.names import declared_names, node_names
from dcgl.model.options import read_settings
from dcgl.model.scope import Scope
from dcgl.syntax.tree import Syntax


def ordinal_levels(statements: list[Syntax], scope: Scope) -> dict[str, tuple[t.Level, ...]]:
    """The levels of the Ordinal nodes, which comparisons anywhere in the model need."""
    orders: dict[str, tuple[t.Level, ...]] = {}
    quiet = Expressions(Log())
    for statement in statements:
        if (family := statement.part("family")) and len(family.children[0].children) <= 2:
            with quiet.log.catching():
                read = distribution(family.children[0], scope, quiet, "mechanism")
                if read.family == "Ordinal":
                    orders |= {name.text: read.levels for name in declared_names(statement, quiet.log)}
    return orders


def nodes_of(statement: Syntax, scope: Scope, reader: Expressions) -> list[Node]:
    log = reader.log
    names = [name for name in declared_names(statement, log) if scope.declared[name.text].name.span == name.span]
    node = _mechanism(statement, scope, reader)
    if source := statement.part("source"):
        node = replace(node, source=t.Invalid(span=source.span))
        with log.catching():
            if len(names) > 1:
                raise error("source", source.span, "`from` gives one node its values", "declare each node on its own")
            node = replace(node, source=over_columns(source.children[0], scope, reader))
    if censored := statement.part("censored"):
        with log.catching():
            _check_censorable(statement, node, censored)
            node = replace(node, censored=over_columns(censored.children[0], scope, reader))
    if options := statement.part("options"):
        node = replace(node, settings=read_settings(options.children, log, for_node=True))
    if arrow := statement.part("parents"):
        node = _with_parents(node, arrow, scope, reader)
    joint = statement.part("joint")
    if joint and (node.written or len(names) < 2):
        message = "a joint unit is two or more nodes whose parameters are all learned"
        log.error("joint", joint.span, message, "write node (a, b) ~ Flow <- x, or declare each node on its own")
    chain = tuple(name.text for name in names) if joint and node.parents else ()
    return [replace(node, name=name.text, span=name.span, earlier=chain[:index]) for index, name in enumerate(names)]


def _check_censorable(statement: Syntax, node: Node, clause: Syntax) -> None:
    if statement.part("joint"):
        raise error("censored", clause.span, "a joint unit cannot be censored", "declare each node on its own")
    if node.family in ("Input", "Bernoulli", "Categorical", "Ordinal", "Uniform") and not node.is_written:
        raise error(
            "censored", clause.span, f"a censored node cannot be learned as {node.family}", "leave the family out"
        )
    if node.params and not node.is_written:
        message = "with a `param`, every parameter of a censored node's family must be written out"
        raise error("censored", clause.span, message, "give the others a `param` too, as in Normal(a + b * x, s)")


def _mechanism(statement: Syntax, scope: Scope, reader: Expressions) -> Node:
    """A nameless node with the statement's formula or family, and the parents that these name."""
    span = statement.span
    node = Node("", span, latent=statement.kind == "latent")
    with reader.log.catching():
        if statement.kind == "deterministic":
            formula = reader.scalar(statement.children[1], scope, "mechanism")
            return replace(node, formula=formula, parents=t.names_in(formula))
        if family := statement.part("family"):
            read = distribution(family.children[0], scope, reader, "mechanism")
            is_event = names_event(family.children[0], scope)
            return replace(node, distribution=read, parents=t.names_in(read), is_event=is_event)
        if node.latent and not statement.part("parents"):
            standard = (("loc", t.Const(0.0, span=span)), ("scale", t.Const(1.0, span=span)))
            return replace(node, distribution=t.Distribution("Normal", standard, span=span))
        return node
    return replace(node, formula=t.Invalid(span=span))


def over_columns(syntax: Syntax, scope: Scope, reader: Expressions) -> t.Term:
    term = reader.scalar(syntax, scope, "columns")
    if not any(isinstance(part, t.Var | t.Invalid) for part in t.walk(term)):
        raise error("no-column", syntax.span, "this reads no column", "a column's name goes bare or in `backticks`")
    return term


def _with_parents(node: Node, arrow: Syntax, scope: Scope, reader: Expressions) -> Node:
    log = reader.log
    listed = tuple(name for item in arrow.children[0].children for name in _parent_names(item, scope, reader))
    if node.family == "Input":
        log.error("input", arrow.span, "an input has no parents", "remove `~ Input` or the arrow")
    elif node.distribution and node.is_written and (idle := [name for name in listed if name not in node.parents]):
        message = f"{idle[0]} has no effect here: every parameter is written out, and none reads it"
        log.warn("idle-parent", arrow.span, message, "use it in a parameter, or leave a parameter to be learned")
    return replace(node, parents=tuple(dict.fromkeys(listed + node.parents)))


def _parent_names(item: Syntax, scope: Scope, reader: Expressions) -> tuple[str, ...]:
    """The nodes, or the lags of nodes, that one item after an arrow lists."""
    if scope.follow(item)[0].kind != "call":
        return node_names([item], scope, reader.log)
    parts = t.entries(reader.term(item, scope, "mechanism"))
    if not all(isinstance(part, t.Lag | t.Invalid) for part in parts):
        message = f"a parent is a node or its lag, and `{item.span.text}` is neither"
        reader.log.error("not-a-node", item.span, message, f"make it a node: node z = {item.span.text}")
    return tuple(part.name for part in parts if isinstance(part, t.Lag))
