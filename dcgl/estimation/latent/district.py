"""The sets of nodes that must be fitted together, because they share latents or parameters."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from dcgl.data.study import Study
from dcgl.diagnostics import error, listed
from dcgl.identify.explicit import InputConfounder, predictors_of
from dcgl.model.censoring import censored_above
from dcgl.model.domains import Domain
from dcgl.model.graph import Graph, Node, closure
from dcgl.model.printer import show
from dcgl.model.supports import support_of
from dcgl.model.terms import Distribution, names_in
from dcgl.nn.family import FamilySpec


@dataclass(frozen=True)
class District:
    """A connected set of latents and of the nodes that read them (a c-component), or that share their `param`s."""

    study: Study
    nodes: tuple[str, ...]
    """Its random nodes, in causal order."""
    recorded: frozenset[str]
    """The nodes of the whole graph whose values the data gives."""

    @property
    def graph(self) -> Graph:
        return self.study.graph

    @cached_property
    def observed(self) -> tuple[str, ...]:
        return tuple(name for name in self.nodes if name in self.recorded)

    @cached_property
    def hidden(self) -> tuple[str, ...]:
        """Its latents, and any node that is written out and has no column."""
        return tuple(name for name in self.nodes if name not in self.recorded)

    @cached_property
    def steps(self) -> tuple[Node, ...]:
        """Its nodes and the deterministic ones between them, in causal order."""
        between = [name for name in self.upstream(self.nodes) if name not in self.recorded]
        return tuple(self.graph.nodes[name] for name in self.graph.ordered([*self.nodes, *between]))

    @cached_property
    def params(self) -> tuple[str, ...]:
        return tuple(sorted({param for node in self.steps for param in node.params}))

    @cached_property
    def actual(self) -> dict[str, str]:
        """For each input that a latent is tied to and that experiments set, a name for the value it would have had."""
        assert self.study.table is not None
        nodes = [node for node in self.steps if isinstance(node, InputConfounder)]
        return {name: f"{name}′" for node in nodes for name in node.reads_actual if name in self.study.table.set_in}

    @cached_property
    def settable(self) -> tuple[str, ...]:
        """Its nodes that experiments set, and the inputs of `actual`."""
        assert self.study.table is not None
        return self.graph.ordered([*self.actual, *(name for name in self.nodes if name in self.study.table.set_in)])

    def upstream(self, names: Iterable[str]) -> set[str]:
        """What the nodes read, itself or through nodes that the data does not give."""
        graph = self.graph
        return closure(
            [parent for name in names for parent in predictors_of(graph.nodes[name], graph)],
            lambda name: () if name in self.recorded else predictors_of(graph.nodes[name], graph),
        )

    def is_arbitrary(self, latent: str) -> bool:
        """Whether conditioners alone read the latent, so that its origin, unit and direction mean nothing."""
        readers = [self.graph.nodes[name] for name in self.graph.children[latent] if name in self.nodes]
        formulas = [node for node in self.steps if node.formula and latent in node.parents]
        return not formulas and not any(node.distribution and latent in names_in(node.distribution) for node in readers)


def latent_districts(study: Study) -> list[District]:
    """The districts that have a latent and something to learn."""
    assert study.table is not None
    graph = study.graph
    computed = [name for name, node in graph.nodes.items() if node.formula]
    unseen = [name for name in computed if any(graph.nodes[source].latent for source in graph.sources([name]))]
    recorded = frozenset(study.table.values.keys() & graph.nodes.keys()).difference(unseen)
    whole = District(study, (), recorded)
    links = {}
    for name in graph.ordered(recorded.difference(computed)):
        unrecorded = whole.upstream([name]) - recorded
        params = [param for user in (name, *unrecorded) for param in graph.nodes[user].params]
        links[name] = {name, *params, *unrecorded.difference(computed)}

    def neighbours(name: str) -> list[str]:
        return [other for linked in links.values() if name in linked for other in linked]

    groups = {graph.ordered(closure([name], neighbours) - {*graph.params}) for name in links if len(links[name]) > 1}
    if censored := censored_above(graph, (name for names in groups for name in names)):
        message = f"{censored[0]} is censored, which the joint fit of latents and `param`s does not allow for"
        raise error("censored", graph.nodes[censored[0]].span, message, "leave out `assuming model`")
    districts = [District(study, names, recorded) for names in sorted(groups)]
    for name, node in graph.nodes.items():
        if node.latent and node.is_learned and not any(name in names for names in groups):
            message = f"no node in the data depends on {name}, so it cannot be learned"
            raise error("latent", node.span, message, "give it a child, or write its parameters out")
    districts = [group for group in districts if group.hidden and any(node.is_learned for node in group.steps)]
    for district in districts:
        _check(district)
        _check_experiments(district)
    return districts


def _check(district: District) -> None:
    study, graph = district.study, district.graph
    assert study.table is not None
    selected = graph.ancestors(study.selected)
    for name in district.nodes:
        node = graph.nodes[name]
        if name in selected:
            message = f"`where` selects rows by {name} or its effects, so they misstate the latent behind it"
            raise error("latent", node.span, message, "fit all the rows, and write the condition as a query's evidence")
        if node.distribution:
            _check_family(node, node.distribution, name in district.hidden, study.domains[name])
        if name in district.hidden and node.family in ("Categorical", "Ordinal") and not study.domains[name].levels:
            hint = f"list them, as in {node.family}([1, 2, 3])"
            raise error("latent", node.span, f"{name} has no column to take its levels from", hint)
        if node.is_written:
            continue
        if graph.options.updated(node.settings).is_table:
            message = f"{name} is fitted with a latent, whose cells a table cannot count"
            raise error("latent", node.span, message, "leave the conditioner out")
        for parent in node.parents:
            if graph.nodes[parent].formula and parent in graph.parametric:
                message = f"{parent} depends on a parameter, so it cannot be the parent of {name}, which is learned"
                raise error("latent", node.span, message, f"write every parameter of {name} as a formula")


def _check_family(node: Node, family: Distribution, is_hidden: bool, domain: Domain) -> None:
    """A latent is summed over its levels or integrated over its density, and what is learned with it must be simple."""
    if is_hidden and not domain.levels and any(piece.has_mass for piece in support_of(family)):
        message = f"{node.name} has no column, so it needs a density or a few levels, and {show(family)} has neither"
        raise error("latent", node.span, message, "use a continuous family, or Categorical with its levels listed")
    inner = family.parts[0] if family.family == "Truncated" else family
    is_simple = inner.family == "Input" or not (FamilySpec.of(inner).is_flexible or inner.family == "Uniform")
    if not (node.is_written or is_simple):
        message = f"{node.name} is fitted with a latent, and {inner.family} cannot be learned beside one"
        hint = "write its parameters out, with `param` for those to learn; or leave the family out"
        raise error("latent", node.span, message, hint)


def _check_experiments(district: District) -> None:
    """A set input's actual value is summed over its frequencies, so nothing else that is given may bear on it."""
    graph = district.graph
    for name in district.settable:
        if name not in district.recorded:
            message = f"an experiment sets {name}, and no column says to what"
            raise error("latent", graph.nodes[name].span, message, f"add a column for {name}, or leave those rows out")
    given = graph.ancestors(district.upstream(district.nodes)).difference(district.nodes)
    informative = {
        name for name in given if graph.nodes[name].is_input or isinstance(graph.nodes[name], InputConfounder)
    }
    for name in district.actual:
        others = graph.ordered(informative - {name})
        if others or not district.study.domains[name].levels:
            reason = f"may go with {listed(others)}" if others else "has many values"
            message = f"experiments hide the value that the confounded input {name} would have had, and it {reason}"
            hint = f"write the confounder as a latent, and make it a parent of {name}"
            raise error("latent", graph.nodes[name].span, message, hint)
