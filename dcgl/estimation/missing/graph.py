"""The imputation graph: the part of the table's joint distribution that bears on its missing cells."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from dcgl.data.study import Study
from dcgl.data.table import MAX_DENSE_LEVELS, MIN_ROWS
from dcgl.estimation.learners.derived_features import COMPARED_ROWS, often_equal
from dcgl.estimation.learners.regression import has_many_levels
from dcgl.estimation.missing.budget import is_often_missing
from dcgl.estimation.missing.identities import collinear_inputs
from dcgl.estimation.missing.labels import label_numbers
from dcgl.identify.explicit import InputConfounder
from dcgl.identify.projection import admg_of, project
from dcgl.identify.tian import pillow
from dcgl.model import terms as t
from dcgl.model.censoring import indicator_of
from dcgl.model.domains import BINARY
from dcgl.model.graph import Node, closure


@dataclass(frozen=True)
class ImputationGraph:
    """Which nodes are imputed, and the conditionals that their cells appear in."""

    filled: dict[str, tuple[str, ...]]
    """The random nodes whose cells are filled in, in causal order, each with the formulas that it moves."""
    formulas: dict[str, t.Term]
    predictors: dict[str, tuple[str, ...]]
    """What each node is conditioned on, for those that are filled in or read one that is."""
    beside: dict[str, tuple[str, ...]]
    """For each of those, the nodes of its district that experiments set, which changes its conditional."""
    left: dict[str, tuple[str, ...]]
    """The nodes that keep their missing cells, each with the predictors given which its present cells are typical."""
    collinear: dict[str, t.Term]
    """The inputs that count as formulas of other inputs."""
    weighted: tuple[str, ...] = ()
    """The nodes that are not imputed, since the rows that have them are weighted to stand for the others."""
    labels: tuple[str, ...] = ()
    """The numbers that count as names."""
    minor: tuple[str, ...] = ()
    """The nodes whose conditionals bear on so few missing cells that a first linear fit will do."""

    @classmethod
    def of(cls, study: Study, everything: bool = False) -> "ImputationGraph":
        """Unless `everything` is asked for, a node that nothing reads is not imputed: its cells integrate to 1."""
        if not study.missing_cells:
            return cls({}, {}, {}, {}, {}, {})
        study = with_indicators(_projected(study))
        graph, table, admg = study.graph, study.table, admg_of(study)
        assert table is not None
        shown = {name for name, values in table.values.items() if table.counts @ ~np.isnan(values) >= MIN_ROWS}
        labels = label_numbers(study)
        weighted = _weighted(study, labels)
        missing = {name: count for name, count in study.missing_cells.items() if name not in weighted}
        inputs = sorted(graph.inputs, key=lambda name: (missing.get(name, 0), name))
        collinear = collinear_inputs(study, inputs)
        inputs, formulas = [name for name in inputs if name not in collinear], dict(collinear)
        for name, node in graph.nodes.items():
            if node.formula and name in table.values and shown.issuperset(node.parents):
                formulas[name] = node.formula
                shown.add(name)
        random = [name for name in graph.nodes if name in shown and name not in formulas]
        reads = {name: t.names_in(formula) for name, formula in formulas.items()}

        def predictors_of(name: str) -> tuple[str, ...]:
            if name in inputs:
                return tuple(inputs[: inputs.index(name)])
            given = pillow(graph, admg, name, admg.parents) if name in admg.parents else graph.nodes[name].parents
            return graph.ordered(
                closure(given, lambda other: () if other in shown else graph.nodes[other].parents) & shown
            )

        def moved(name: str) -> tuple[str, ...]:
            reached = closure([name], lambda parent: (child for child in formulas if parent in reads[child]))
            return tuple(child for child in formulas if child in reached)

        predictors = {name: predictors_of(name) for name in dict.fromkeys([*inputs, *random])}
        read = set(inputs).union(*predictors.values())
        imputable = (name for name in predictors if name not in weighted)
        incomplete = {name: moved(name) for name in imputable if np.isnan(table.values[name]).any()}
        filled = {name: after for name, after in incomplete.items() if everything or read.intersection([name, *after])}
        changing = set(filled).union(*filled.values())
        modelled = {name: given for name, given in predictors.items() if changing.intersection([name, *given])}
        beside = {name: admg.district({name} & admg.parents.keys()) & table.set_in.keys() - {name} for name in modelled}
        often = {node for name in filled if is_often_missing(name, study) for node in (name, *filled[name])}
        return cls(
            filled,
            {name: formula for name, formula in formulas.items() if name in changing},
            modelled,
            {name: graph.ordered(nodes) for name, nodes in beside.items()},
            {name: predictors[name] for name in incomplete if name not in filled},
            collinear,
            weighted,
            labels,
            tuple(name for name, given in modelled.items() if often.isdisjoint([name, *given])),
        )


def _weighted(study: Study, labels: tuple[str, ...]) -> tuple[str, ...]:
    """The incomplete parents that have many levels or often equal another column, and those of a node with too many
    levels for a multinomial."""
    graph, names = study.graph, set()
    assert study.table is not None
    for name, node in graph.nodes.items():
        domain = study.domains[name]
        if domain.nominal and graph.children[name] and has_many_levels(len(domain.levels), study.table.size):
            names.add(name)
        if name in labels and not (domain.levels or domain.date):
            names.add(name)
        if is_often_missing(name, study) and graph.children[name] and _has_ties(name, study):
            names.add(name)
        if len(domain.levels) > MAX_DENSE_LEVELS:
            names |= {name} if node.is_input else graph.sources(node.parents)
    return graph.ordered(names & study.missing_cells.keys())


def _has_ties(name: str, study: Study) -> bool:
    """Whether an amount often equals another, as no imputation from a density would. A point mass does not count."""
    table, domain = study.table, study.domains[name]
    assert table is not None
    amounts = [other for other in study.graph.nodes if other in table.values and not study.domains[other].levels]
    if name not in amounts or len(amounts) < 2 or study.graph.nodes[name].formula:
        return False
    present = np.flatnonzero(~np.isnan(table.values[name]) & (table.values[name] != domain.spike))
    rows = np.random.default_rng(0).permutation(present)[:COMPARED_ROWS]
    others = np.stack([table.values[other][rows] for other in amounts if not study.graph.nodes[other].formula])
    return bool(often_equal(torch.from_numpy(table.values[name][rows]), torch.from_numpy(others)).any())


def with_indicators(study: Study) -> Study:
    """With a node for whether each censored node is censored. Beside the recorded value, that is what a row shows."""
    nodes, domains = dict(study.graph.nodes), dict(study.domains)
    for name, node in study.graph.nodes.items():
        if study.table and (indicator := indicator_of(name)) in study.table.values:
            nodes[indicator], domains[indicator] = Node(indicator, node.span, (*node.parents, name)), BINARY
    if len(nodes) == len(study.graph.nodes):
        return study
    return replace(study, graph=replace(study.graph, nodes=nodes), domains=domains)


def _projected(study: Study) -> Study:
    """Without latents. One that is drawn given some inputs confounds them with its children."""
    nodes = study.graph.nodes.values()
    tied = [(node.name, *node.reads_actual) for node in nodes if isinstance(node, InputConfounder)]
    return project(replace(study, graph=replace(study.graph, confounders=(*study.graph.confounders, *tied))))
