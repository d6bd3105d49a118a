"""What an attribution draws from: the mechanisms and the inputs, of the whole table or of one period."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from torch import Tensor

from dcgl.data.table import MIN_ROWS
from dcgl.diagnostics import error
from dcgl.engine.particles import Population
from dcgl.engine.row_subsets import Populations
from dcgl.estimation.dataset import Dataset
from dcgl.estimation.factors import FactorFitter
from dcgl.estimation.store import FactorStore
from dcgl.estimation.weighted import quantiles
from dcgl.model import terms as t
from dcgl.model.graph import Node
from dcgl.model.printer import show
from dcgl.nn.factor import Factor
from dcgl.nn.members import Members
from dcgl.nn.seeds import generator, permutation
from dcgl.nn.written import evaluator, require_valid, written_of, written_unit
from dcgl.planner.attribution import Game
from dcgl.planner.plan import FactorKey
from dcgl.units import Unit

PERIOD_DRAWS = 2**14

Values = Mapping[str, Tensor]


@dataclass(frozen=True)
class Period:
    """The rows in which `event` holds, or with no event, all of them."""

    game: Game
    populations: Populations
    members: Members
    event: t.Term | None = None

    @property
    def store(self) -> FactorStore:
        return self.populations.store

    def value(self, term: t.Term, values: Values) -> Tensor:
        """Deterministic nodes are computed from the random ones."""
        return evaluator(self.game.graph, values, self._params, self.store.device)(term)

    def unit(self, name: str, values: Values) -> Unit:
        node = self.game.graph.nodes[name]
        refitted = self.event is not None and name in self.factors
        written = {} if refitted else written_of(node, self.game.graph, values, self._params, self.store.device)
        if node.distribution:
            require_valid(name, node.distribution, written, slice(self.members.folds))
        if name not in self.factors:
            assert node.distribution is not None
            return written_unit(node.distribution, written, self.store.device)
        return self.conditional(*self.factors[name], values, written)

    def conditional(self, key: FactorKey, factor: Factor, values: Values, written: Values) -> Unit:
        given = [self.value(t.Var(name, span=self.game.term.span), values) for name in key.predictors]
        return factor([value.view((1,) * (3 - value.ndim) + value.shape) for value in given], written, self.members)

    @cached_property
    def factors(self) -> dict[str, tuple[FactorKey, Factor]]:
        keys = tuple(self.game.keys.values())
        if self.event is None or not keys:
            fitted = self.store.factors_for(keys)
        else:
            fitted = self.store.once(repr((self.event, keys)), partial(self._refit, keys), saved=False)
        return {key.target: (key, factor) for key, factor in fitted.items()}

    @cached_property
    def dataset(self) -> Dataset:
        """Other rows weigh nothing, so that both periods share each replicate's weights."""
        dataset = self.store.dataset
        if self.event is None:
            return dataset
        inside = self.value(self.event, dataset.values) == 1
        if (count := round(float(dataset.count[inside].sum()))) < max(MIN_ROWS, dataset.members.folds):
            message = f"{show(self.event)} holds in {count} rows, which are too few to learn a period from"
            raise error("too-few-rows", self.event.span, message)
        return replace(dataset, weight=dataset.weight * inside)

    def roots(self, uniforms: Tensor, rng: torch.Generator) -> dict[str, Tensor]:
        """Draws of the inputs, [members or 1, 1, draws], from [roots, draws] evenly spread uniforms.

        Drawn rows say which values go together, and each member's own quantiles say what the values are. So a replicate
        moves its draws a little, and does not draw other rows.
        """
        if not self.game.roots:
            return {}
        population = self._population
        draws = dict[str, Tensor]()
        shares = population.log_shares.exp()
        rows = population.row_at(uniforms[0])
        for name, levels in zip(self.game.roots, uniforms, strict=True):
            shuffled = permutation(len(rows), rng, rows.device)
            ranks = shuffled[population.values[name][rows][shuffled].argsort(stable=True)].argsort()
            probabilities = levels.sort().values[ranks] if draws else levels
            draws[name] = quantiles(population.values[name], shares, probabilities)[:, None]
        return draws

    @property
    def _population(self) -> Population:
        made, roots = self.populations.made, self.game.roots
        if (key := (roots, self.members, self.event)) not in made:
            made[key] = Population.of(roots, self.dataset, self.members) if self.game.is_learned else self._drawn()
        return made[key]

    def _drawn(self) -> Population:
        """Period nodes that are written out have no rows, so rows are made for them."""
        assert self.event is not None
        ranks = torch.arange(PERIOD_DRAWS, dtype=torch.float64, device=self.store.device)
        scores = torch.special.ndtri((ranks + 0.5) / PERIOD_DRAWS)
        values = {}
        for name in self.game.roots:
            values[name] = self.unit(name, {}).ranked.sample(scores)
            scores = scores[permutation(PERIOD_DRAWS, generator(name), scores.device)]
        inside = self.value(self.event, values) == 1
        if not inside.any():
            raise error("impossible-evidence", self.event.span, f"{show(self.event)} never or hardly ever holds")
        counts = scores.new_ones(int(inside.sum()))
        return Population(
            {name: column[inside] for name, column in values.items()}, (counts / len(counts)).log()[None], counts
        )

    @cached_property
    def _params(self) -> dict[str, Tensor]:
        return {name: self.store.param(name, self.members)[:, None, None] for name in self.store.study.graph.params}

    def _refit(self, keys: tuple[FactorKey, ...]) -> dict[FactorKey, Factor]:
        """What is written of a learned node holds for the whole table, and a period may depart from it."""
        study, dataset, graph = self.store.study, self.dataset, self.game.graph
        inside = dataset.weight > 0
        fixed = {name for name, values in dataset.values.items() if values[inside].min() == values[inside].max()}
        nodes = {key.target: _freed(graph.nodes[key.target]) for key in keys}
        options = {}
        for key in keys:
            varying = tuple(name for name in key.predictors if name not in fixed)
            options[replace(key, predictors=varying)] = self.store.options.updated(nodes[key.target].settings)
        study = replace(study, graph=replace(graph, nodes=graph.nodes | nodes))
        return FactorFitter(study, dataset, options, self.store.progress).fit_means().finish()


def _freed(node: Node) -> Node:
    return replace(node, distribution=node.bare_family) if node.written else node
