"""What the data says of a district's response types: how its members respond when their other parents are set.

That is the district's factor Q, the product of each member's probability given the earlier members and the parents of
all these (Tian and Pearl 2002).
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest
from math import prod

from dcgl.arrays import Floats, np
from dcgl.data.study import Study
from dcgl.identify.contingency import Contingency, codes, combinations, computed
from dcgl.identify.polytope import Polytope
from dcgl.identify.responses import Types
from dcgl.model.graph import Graph


@dataclass(frozen=True)
class Experiment:
    """A thought experiment on one district, with an arm for each setting of the district's other parents."""

    study: Study
    strata: tuple[str, ...]
    """The covariates that are held fixed, of any district. They come before all other nodes."""
    held: tuple[str, ...]
    """The fixed covariates that are in this district."""
    members: tuple[str, ...]
    """The rest of the district, in causal order."""

    @cached_property
    def instruments(self) -> tuple[str, ...]:
        """The district's other random parents, which the experiment sets."""
        graph = self.study.graph
        parents = graph.sources(parent for name in self.members for parent in graph.nodes[name].parents)
        return graph.ordered(parents - {*self.members, *self.strata})

    @property
    def arms(self) -> int:
        return cells(self.study, self.instruments)

    @property
    def is_testable(self) -> bool:
        """Whether some data would be at odds with the district."""
        return len(self.members) > 1 and bool(self.instruments)

    def run(self, types: Types) -> None:
        """Store each member's value, as [arms, types]."""
        graph = self.study.graph
        arms = {name: column[:, None] for name, column in combinations(self.study, self.instruments).items()}
        for index, name in enumerate(self.members):
            earlier = {node: types.values[node] for node in self.strata}
            earlier |= {node: types.values[self.members, node] for node in self.members[:index]}
            parents = computed(graph, arms | earlier, graph.nodes[name].parents)
            value = types.respond(name, codes(self.study.domains[name]), list(parents.values()))
            types.values[self.members, name] = value

    def constraints(self, types: Types, data: Contingency) -> tuple[Polytope, Floats]:
        """The types' polytope, and how much of the data stands behind each of its rows.

        A row is an outcome of all members in one arm. Where the data lacks that, the first few members stand in.
        """
        from scipy import sparse

        study, strata = self.study, cells(self.study, self.strata)
        size = data.probability(combinations(study, self.strata)).reshape(strata, 1, -1)
        weights = (size * data.probability(combinations(study, self.instruments))).reshape(strata * self.arms, -1)
        factors = self._factors(data)
        matrices = [sparse.eye_array(strata, format="csr")[:, types.stratum]]
        totals, groups = [np.ones((strata, data.members))], [np.arange(strata) * self.arms]
        outcome = types.stratum * self.arms + np.arange(self.arms)[:, None]
        for name, factor, longer in zip_longest(self.members, factors, factors[1:]):
            levels = codes(study.domains[name])
            outcome = outcome * len(levels) + (types.values[self.members, name][..., None] == levels).argmax(axis=-1)
            group = np.arange(len(factor)) // (len(factor) // len(weights))
            needed = longer is None or np.isnan(longer.reshape(len(factor), -1)).any(axis=1)
            kept = np.flatnonzero(needed & ~np.isnan(factor).any(axis=1) & (size[group // self.arms, 0, 0] > 0))
            marks = np.ones(outcome.size), (outcome.ravel(), np.tile(np.arange(len(types)), self.arms))
            matrices.append(sparse.csr_array(marks, shape=(len(factor), len(types)))[kept])
            totals.append(factor[kept])
            groups.append(group[kept])
        group = np.concatenate(groups)
        return Polytope(sparse.vstack(matrices, format="csr"), np.vstack(totals), group // self.arms), weights[group]

    def _factors(self, data: Contingency) -> list[Floats]:
        """Q of the first member, of the first two, and so on; each by stratum, arm and outcome. NaN is unknown."""
        graph = self.study.graph
        factors = [np.ones((cells(self.study, self.strata) * self.arms, 1))]
        for index, name in enumerate(self.members):
            grid = combinations(self.study, self.strata + self.instruments + self.members[: index + 1])
            given = with_parents(graph, self.held + self.members[: index + 1]) - {name}
            chance = data.conditional(name, grid[name], computed(graph, grid, given))
            before = factors[-1].repeat(len(self.study.domains[name].levels), axis=0)
            factors.append(np.where(before == 0, 0.0, before * chance))
        return factors[1:]


def cells(study: Study, names: Iterable[str]) -> int:
    return prod(len(study.domains[name].levels) for name in names)


def with_parents(graph: Graph, names: Iterable[str]) -> set[str]:
    return {node for name in names for node in (name, *graph.nodes[name].parents)}
