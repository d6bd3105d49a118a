"""A district's marginal likelihood, for a stack of members at once.

Values are [members or 1, records, points or 1]. The points run over every combination of the discrete latents' levels,
and within each over a quadrature rule for the noise of the continuous ones.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from math import prod

import torch
from torch import Tensor

from dcgl.estimation.dataset import Dataset
from dcgl.estimation.latent.district import District
from dcgl.estimation.latent.quadrature import QuadratureRule
from dcgl.estimation.latent.regression import LatentRegression
from dcgl.identify.contingency import codes
from dcgl.model.arithmetic import evaluate_on
from dcgl.model.graph import Node
from dcgl.nn.assembly import simple_unit, wrapped
from dcgl.nn.family import FamilySpec
from dcgl.nn.written import is_list, out_of_range, written_of
from dcgl.units import Unit
from dcgl.units.tensors import torch_on

Slot = tuple[str, str]
"""A node, and its `mean`, `spread` or `spike`, or a parameter of its shape."""

PARAMS: Slot = ("", "params")
"""The numbers declared with `param`, as the outputs of a constant."""

_CHUNK = 2**21


@dataclass(frozen=True)
class Placement:
    """The adapted quadrature points of some records. All but `rows` are [members, rows, ...]."""

    rows: Tensor
    noise: Tensor
    weights: Tensor
    """The logarithm of each point's weight."""
    terms: Tensor
    """The logarithm of each point's part in the likelihood for which the rule was placed."""

    @classmethod
    def joined(cls, parts: list["Placement"]) -> "Placement":
        columns = zip(*((part.noise, part.weights, part.terms) for part in parts), strict=True)
        return cls(torch.cat([part.rows for part in parts]), *(torch.cat(column, 1) for column in columns))

    def __getitem__(self, some: Tensor) -> "Placement":
        return Placement(self.rows[some], self.noise[:, some], self.weights[:, some], self.terms[:, some])


@dataclass(frozen=True, eq=False)
class MarginalLikelihood:
    """The likelihood of a district's observed nodes, with its latents summed and integrated out."""

    district: District
    dataset: Dataset
    families: Mapping[str, FamilySpec]
    regressions: Mapping[Slot, LatentRegression]
    rule: QuadratureRule

    @property
    def coefficients(self) -> Tensor:
        """[members, coefficients]: the coefficients of all the regressions, side by side."""
        return torch.cat([fit.coefficients.flatten(1) for fit in self.regressions.values()], 1)

    @property
    def ridge(self) -> Tensor:
        return torch.cat([fit.ridge.repeat(fit.coefficients.shape[1]) for fit in self.regressions.values()])

    @property
    def prior(self) -> Tensor:
        return torch.cat([fit.prior.flatten(1) for fit in self.regressions.values()], 1)

    @property
    def all_rows(self) -> Tensor:
        return torch.arange(len(self.dataset), device=self.dataset.device)

    @property
    def is_deep(self) -> bool:
        """Whether any regression has a network."""
        return any(fit.layers for fit in self.regressions.values())

    @property
    def places(self) -> dict[Slot, Tensor]:
        """Where each regression's coefficients are among all of them, as [outputs, columns]."""
        shapes = {slot: fit.coefficients.shape[1:] for slot, fit in self.regressions.items()}
        pieces = torch.arange(len(self.ridge), device=self.dataset.device).split([*map(prod, shapes.values())])
        return {slot: piece.view(shape) for (slot, shape), piece in zip(shapes.items(), pieces, strict=True)}

    @cached_property
    def discrete(self) -> dict[str, Tensor]:
        """The levels of each discrete latent, and of the actual value of each input that experiments set."""
        latents = {name: levels for name in self.district.hidden if len(levels := self.levels(name))}
        return latents | {actual: self.levels(name) for name, actual in self.district.actual.items()}

    @property
    def combinations(self) -> int:
        return prod(map(len, self.discrete.values()))

    def levels(self, name: str) -> Tensor:
        return torch.as_tensor(codes(self.district.study.domains[name]), device=self.dataset.device)

    def at(self, coefficients: Tensor) -> "MarginalLikelihood":
        """With other coefficients, given as [members, coefficients]."""
        moved = {
            slot: replace(self.regressions[slot], coefficients=coefficients[:, place])
            for slot, place in self.places.items()
        }
        return replace(self, regressions=moved)

    def only(self, members: Tensor) -> "MarginalLikelihood":
        return replace(self, regressions={slot: fit.only(members) for slot, fit in self.regressions.items()})

    @property
    def capacity(self) -> int:
        """How many rows at a time keep memory flat."""
        return max(1, _CHUNK // (self.coefficients.numel() * self.combinations * self.rule.size))

    def loglk(self, rows: Tensor) -> Tensor:
        """[members, rows]: the marginal log-likelihood of these records."""
        return torch.cat([self.placed(chunk).terms.logsumexp(-1) for chunk in rows.split(self.capacity)], 1)

    @torch.no_grad()
    def placed(self, rows: Tensor) -> Placement:
        """The quadrature rule, adapted to the posterior of each of these records."""
        shape = (len(self.coefficients), len(rows), self.combinations)
        noise, weights, joint = self.rule.place(lambda noise, some: self._joint(rows[some], noise), shape)
        weights = weights.flatten(2) + self._actual_weights(rows)
        return Placement(rows, noise, weights, joint.flatten(2) + weights)

    def loglk_at(self, placement: Placement) -> Tensor:
        """`loglk` with the points held fixed, so that its gradient is the posterior mean of the complete-data score."""
        return (self._joint(placement.rows, placement.noise).flatten(2) + placement.weights).logsumexp(-1)

    def values(self, rows: Tensor, noise: Tensor) -> dict[str, Tensor]:
        """The values of the district's nodes and of those that they read, at each point."""
        values = self.known(rows) | {name: level.expand(1, len(rows), -1) for name, level in self._summed.items()}
        noises = iter(noise.flatten(2, 3).unbind(-1))
        for node in self.district.steps:
            if node.formula:
                values |= self.computed(node, values)
            elif node.name not in values:
                values[node.name] = self.unit(node, values, self.raws(node, values)).sample(next(noises))
        return values

    def known(self, rows: Tensor) -> dict[str, Tensor]:
        """What the data says of the district's nodes and of those that they read."""
        district = self.district
        names = district.recorded & district.upstream(district.nodes).union(district.nodes)
        return {name: self.dataset.values[name][rows].view(1, -1, 1) for name in names}

    def outcome(self, name: str, rows: Tensor, values: Mapping[str, Tensor]) -> Tensor:
        """What the node's own mechanism gave. Where an experiment set it, that is missing."""
        if name not in self.dataset.set_in:
            return values[name]
        return torch.where(self.dataset.set_in[name][rows, None], torch.nan, values[name])

    def slots(self, node: Node) -> list[Slot]:
        """The regressions that a node's unit depends on."""
        slots = [slot for slot in self.regressions if slot[0] == node.name]
        return [*slots, PARAMS] if node.name in self.district.graph.parametric else slots

    def raws(self, node: Node, values: Mapping[str, Tensor]) -> dict[Slot, Tensor]:
        """The raw outputs of the node's regressions. A NaN gradient, from a point with no likelihood, stops here."""
        raws = {slot: self.regressions[slot].raw(values) for slot in self.slots(node)}
        for raw in raws.values():
            if raw.requires_grad:
                raw.register_hook(lambda gradient: gradient.nan_to_num(0, 0, 0))
        return raws

    def unit(self, node: Node, values: Mapping[str, Tensor], raws: Mapping[Slot, Tensor]) -> Unit:
        """The node's unit. A written parameter that is out of its range makes it NaN."""
        spec = self.families[node.name]
        params = dict(zip(self.district.params, raws[PARAMS].unbind(-1), strict=True)) if PARAMS in raws else {}
        written = written_of(node, self.district.graph, values, params, self.dataset.device)
        faults = {name: out_of_range(node.distribution, name, written) for name in written if node.distribution}
        for name, faulty in faults.items():
            written[name] = torch.where(faulty[..., None] if is_list(name) else faulty, torch.nan, written[name])
        if spec.base in ("Categorical", "Ordinal"):
            written["levels"] = self.levels(node.name)
        given = {slot[1]: self.regressions[slot].output(raw) for slot, raw in raws.items() if slot != PARAMS}
        return wrapped(spec, simple_unit(spec, written, given, self.dataset.device), given.get("spike"))

    def computed(self, node: Node, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """A deterministic node's value. One that reads a parameter is left to the written parameters that use it."""
        if node.formula is None or node.name in self.district.graph.parametric:
            return {}
        return {node.name: evaluate_on(values, node.formula, torch_on(self.dataset.device))}

    @cached_property
    def _summed(self) -> dict[str, Tensor]:
        """The value of each of `discrete` at each point."""
        columns = zip(self.discrete, zip(*product(*self.discrete.values()), strict=True), strict=True)
        return {name: torch.stack(column).repeat_interleave(self.rule.size) for name, column in columns}

    def _actual_weights(self, rows: Tensor) -> Tensor:
        """In logarithms. An input's actual value is the one seen, or if it was set, follows the observed rows."""
        dataset, total = self.dataset, self.dataset.weight.new_zeros(())
        for name, actual in self.district.actual.items():
            levels, natural = self.discrete[actual], dataset.weight * dataset.showing([name])
            matches = (dataset.values[name][:, None] == levels).double()
            chances = torch.where(dataset.set_in[name][rows, None], natural @ matches / natural.sum(), matches[rows])
            total = total + (chances @ (levels[:, None] == self._summed[actual]).double()).log()
        return total

    def _joint(self, rows: Tensor, noise: Tensor) -> Tensor:
        """The complete-data log-likelihood at each point, but for the density of the noise."""
        with torch.no_grad():
            values = self.values(rows, noise)
        joint = noise.new_zeros(noise.shape[:-1]).flatten(2)
        for name in self.district.nodes:
            node = self.district.graph.nodes[name]
            if name in self.district.recorded or name in self.discrete:
                unit = self.unit(node, values, self.raws(node, values))
                joint = joint + present_loglk(unit, self.outcome(name, rows, values))
            elif torch.is_grad_enabled() and self.slots(node):
                # The rule's weights hold the density of the noise; this adds its gradient alone.
                prior = self.unit(node, values, self.raws(node, values)).loglk(values[name]).nan_to_num(0, 0, 0)
                joint = joint + (prior - prior.detach())
        return joint.view(noise.shape[:-1])


def present_loglk(unit: Unit, value: Tensor) -> Tensor:
    """The log-likelihood, to which a missing cell adds nothing."""
    missing = value.isnan()
    return torch.where(missing, 0, unit.loglk(value.nan_to_num(1.0))) if missing.any() else unit.loglk(value)
