"""The Deep Causal Graph (Parafita and Vitrià 2022): a whole fitted model as one torch module."""

from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from dcgl.model import terms as t
from dcgl.model.domains import Domain
from dcgl.nn.factor import Factor
from dcgl.nn.members import Members
from dcgl.nn.rows import ObservedRows, Reader, encoded, from_columns, returned
from dcgl.nn.seeds import normal, uniform
from dcgl.nn.structure import Structure
from dcgl.nn.written import evaluator, require_valid, written_of, written_unit
from dcgl.units import Unit
from dcgl.units.hazard import as_recorded
from dcgl.units.scores import MAX_SCORE, below
from dcgl.units.tensors import with_gradient_of

Values = Mapping[str, Tensor]
"""Within the module: for each node a float64 tensor, [1, 1, rows or 1], with text as codes."""


class DeepCausalGraph(nn.Module):
    """A structural causal model whose mechanisms are fitted factors and written formulas.

    `rows` is a frame, or a vector for each node as `sample` returns them. `do` maps nodes to a level, a number, or a
    tensor or sequence with one of those for each row. Text comes back as indices into `levels[node]`.
    """

    def __init__(
        self,
        structure: Structure,
        domains: dict[str, Domain],
        factors: dict[str, tuple[tuple[str, ...], Factor]],
        params: dict[str, Tensor],
        read: Reader,
        device: torch.device,
    ) -> None:
        """`factors` has each learned node's predictors and its factor, with one member. `params` are scalars."""
        super().__init__()
        self.structure, self.domains, self.read = structure, domains, read
        # Lists, since a node may be named as an attribute of a module is.
        self.factors = nn.ModuleList(factor for _, factor in factors.values())
        self.params = nn.ParameterList(params.values())
        self._factor_of = {name: (predictors, index) for index, (name, (predictors, _)) in enumerate(factors.items())}
        self._param_names = list(params)
        self._like = nn.Buffer(torch.zeros((), dtype=torch.float64, device=device), persistent=False)

    @property
    def levels(self) -> dict[str, tuple[t.Level, ...]]:
        """The levels of each node that holds text."""
        return {name: domain.levels for name, domain in self.domains.items() if domain.kind == "text"}

    def factor(self, node: str) -> Factor:
        """The submodule that holds what is learned of a node."""
        factor = self.factors[self._factor_of[node][1]]
        assert isinstance(factor, Factor)
        return factor

    def param(self, name: str) -> nn.Parameter:
        """A `param` of the model, as a scalar."""
        return self.params[self._param_names.index(name)]

    def forward(self, values: Mapping[str, Tensor]) -> dict[str, Unit]:
        """The unit of each random node but the inputs, given its predictors. Its parameters are [1, 1, rows].

        `values` has a vector for each predictor. Text is an index, or a code from `dcgl.model.arithmetic.encode`.
        """
        columns = {
            name: self._placed(column if column.is_floating_point() else encoded(name, column, self.domains))
            for name, column in values.items()
        }
        absent = {*self.structure.graph.inputs, *self.structure.undetermined}
        return {name: self._unit(name, columns) for name in self.structure.predictors if name not in absent}

    def sample(
        self, n: int, do: Mapping[str, Any] | None = None, generator: torch.Generator | None = None
    ) -> dict[str, Tensor]:
        """`n` rows by ancestral sampling, as a vector for each node. The draws are reparameterised: see `_draw`.

        A node's noise does not depend on `do`, so one seed gives the same individuals under every intervention.
        """
        if n < 1:
            raise ValueError("n must be at least 1")
        assigned = self._assigned(do, n)
        self.structure.require_identified(assigned)
        noise = {name: self._random(normal, n, generator) for name in self.structure.predictors}
        drawn = self.structure.to_draw(noise.keys() - assigned.keys(), assigned)

        def draw(name: str, values: Values) -> Tensor:
            unit = self._unit(name, values).ranked
            value = self._draw(name, unit, noise[name])
            return value if unit.recorded is unit else with_gradient_of(value, unit.recorded.sample(noise[name]))

        return self._returned(self._propagate(drawn, {}, assigned, draw), n)

    def loglk(self, rows: Any) -> Tensor:
        """The joint log-likelihood of each row, [rows]. A missing cell on which no other depends is summed out.

        A node that an experiment sets adds nothing in those rows, and a censored one the chance of a greater value.
        """
        observed = self._rows(rows)
        scored = [name for name in self.structure.predictors if observed.natural(name).any()]
        observed.require_complete(self.structure, scored)
        values = self._columns(observed)
        total = self._like.new_zeros(len(observed), dtype=torch.float64)
        for name in scored:
            index = observed.natural(name).nonzero()[:, 0].to(total.device)
            some = {node: values[node][..., index] for node in (name, *self.structure.sources(name))}
            censored = observed.censored[name].to(total.device)[index] if name in observed.censored else None
            total = total.index_add(0, index, as_recorded(self._unit(name, some), censored).loglk(some[name]).flatten())
        return total.to(self._like.dtype)

    def counterfactual(
        self, rows: Any, do: Mapping[str, Any] | None = None, generator: torch.Generator | None = None
    ) -> dict[str, Tensor]:
        """What each row would have been under `do`, by abduction, action and prediction: a vector for each node.

        A continuous node's noise is determined by its row. That of a discrete node is drawn from its posterior, and a
        censored value or a missing cell on which no other depends is drawn too, so then the result is one draw.
        """
        structure, observed = self.structure, self._rows(rows)
        size = len(observed)
        assigned = self._assigned(do, size)
        structure.require_identified(assigned)
        affected = structure.affected(assigned)
        structure.require_mechanisms(affected)
        changed = structure.to_draw(affected, assigned)
        censored = {name: self._placed(rows) for name, rows in observed.censored.items() if rows.any()}
        incomplete = [name for name in structure.predictors if name in censored or not observed.present(name).all()]
        observed.require_complete(structure, [*changed, *incomplete])
        columns = self._columns(observed)

        def impute(name: str, values: Values) -> Tensor:
            unit, noise = self._unit(name, values).ranked, self._random(normal, size, generator)
            if name not in columns:
                return self._draw(name, unit, noise)
            is_unknown = columns[name].isnan()
            if name in censored:
                above = as_recorded(unit, censored[name]).abduct(columns[name].nan_to_num(), below(noise)).detach()
                noise = torch.where(is_unknown, noise, above.clamp(-MAX_SCORE, MAX_SCORE))
                is_unknown = is_unknown | (censored[name] == 1)
            return torch.where(is_unknown, self._draw(name, unit, noise), columns[name])

        factual = self._propagate(incomplete, columns, {}, impute)

        def predict(name: str, values: Values) -> Tensor:
            noise = self._abduct(name, factual, size, generator)
            value = self._draw(name, self._coupled(name, values), noise)
            # Equal predictors and equal noise give an equal value, whatever the rounding.
            same = torch.ones_like(value, dtype=torch.bool)
            for before, after in zip(*(self._predictors(name, world) for world in (factual, values)), strict=True):
                same = same & (before == after)
            value = with_gradient_of(value, torch.where(same, factual[name], value))
            is_set = observed.set_in.get(name)
            return value if is_set is None else torch.where(is_set.to(value.device), factual[name], value)

        return self._returned(self._propagate(changed, factual, assigned, predict), size)

    def _propagate(
        self, names: Iterable[str], known: Values, assigned: Values, draw: Callable[[str, Values], Tensor]
    ) -> Values:
        """The values after each of these nodes has been drawn in turn, given those so far.

        A factor reads an assigned value unless it is of the node's own district, where it reads the natural one.
        """
        natural = dict(known)
        for name in names:
            district = self.structure.districts.get(name, ())
            outside = {node: value for node, value in assigned.items() if node not in district}
            natural[name] = draw(name, ChainMap(outside, natural))
        return {**natural, **assigned}

    def _draw(self, name: str, unit: Unit, noise: Tensor) -> Tensor:
        """The value for this noise, with its pathwise gradient.

        A value with mass has none, and takes that of its unit's mean: the straight-through estimator (Bengio, Léonard
        and Courville 2013), which is unbiased for an objective that is linear in the value. A name has no gradient.
        """
        if not unit.ranked.has_mass:
            return unit.sample(noise)
        with torch.no_grad():
            value = unit.sample(noise)
        return (
            with_gradient_of(unit.mean, value) if torch.is_grad_enabled() and not self.domains[name].nominal else value
        )

    def _abduct(self, name: str, factual: Values, size: int, generator: torch.Generator | None) -> Tensor:
        """A draw of the node's noise from its posterior, given its value and its predictors'."""
        unit = self._coupled(name, factual)
        if not unit.ranked.has_mass:
            return unit.ranked.scores(factual[name])[0].clamp(-MAX_SCORE, MAX_SCORE)
        axes = [unit.gumbels] if unit.gumbels else []
        chance = self._random(uniform, size, generator, *axes)
        with torch.no_grad():
            return unit.abduct(factual[name], chance).nan_to_num(0, MAX_SCORE, -MAX_SCORE)

    def _coupled(self, name: str, values: Values) -> Unit:
        """The unit with the noise that a counterfactual keeps: Gumbel draws for three or more names, else a rank."""
        unit = self._unit(name, values)
        return unit if unit.gumbels > 2 and self.domains[name].nominal else unit.ranked

    def _unit(self, name: str, values: Values) -> Unit:
        if reason := self.structure.undetermined.get(name):
            raise ValueError(f"{name} has no distribution, since {reason}")
        graph, device = self.structure.graph, self._like.device
        node = graph.nodes[name]
        written = written_of(node, graph, values, self._doubled_params, device)
        if node.distribution:
            require_valid(name, node.distribution, written, slice(None))
        if name in self._factor_of:
            return self.factor(name)(self._values(self._factor_of[name][0], values), written, Members())
        assert node.distribution is not None
        return written_unit(node.distribution, written, device)

    def _predictors(self, name: str, values: Values) -> list[Tensor]:
        return self._values(self.structure.predictors[name], values)

    def _values(self, names: Iterable[str], values: Values) -> list[Tensor]:
        """The values of these nodes, with the deterministic ones computed."""
        graph = self.structure.graph
        value_of = evaluator(graph, values, self._doubled_params, self._like.device)
        return [value_of(t.Var(name, span=graph.nodes[name].span)).reshape(1, 1, -1) for name in names]

    @property
    def _doubled_params(self) -> dict[str, Tensor]:
        return {name: value.double() for name, value in zip(self._param_names, self.params, strict=True)}

    def _rows(self, rows: Any) -> ObservedRows:
        return from_columns(rows, self.domains) if isinstance(rows, Mapping) else self.read(rows)

    def _columns(self, rows: ObservedRows) -> Values:
        """The observed values of the random nodes. A deterministic node is computed, whatever its column says."""
        return {name: self._placed(rows.values[name]) for name in self.structure.predictors if name in rows.values}

    def _assigned(self, do: Mapping[str, Any] | None, size: int) -> Values:
        if not isinstance(do, Mapping | None):
            raise TypeError('do must map nodes to values, as in do={"t": 1}')
        assigned = {}
        for name, given in (do or {}).items():
            value = encoded(name, given, self.domains)
            if value.shape not in ((), (1,), (size,)):
                raise ValueError(f"do needs one value of {name} or {size:,}, and has the shape {tuple(value.shape)}")
            if not value.isfinite().all():
                raise ValueError(f"do gives {name} a value that is not finite")
            assigned[name] = self._placed(value)
        return assigned

    def _placed(self, column: Tensor) -> Tensor:
        return column.to(self._like.device, torch.float64).reshape(1, 1, -1)

    def _random(self, draw: Callable[..., Tensor], size: int, generator: torch.Generator | None, *axes: int) -> Tensor:
        return draw((1, 1, size, *axes), generator or torch.default_generator, self._like.double())

    def _returned(self, values: Values, size: int) -> dict[str, Tensor]:
        names = list(self.structure.graph.nodes)
        return {
            name: returned(column.flatten().expand(size).clone(), self.domains[name], self._like.dtype)
            for name, column in zip(names, self._values(names, values), strict=True)
        }
