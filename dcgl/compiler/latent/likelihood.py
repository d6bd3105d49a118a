"""A district's marginal likelihood, for a stack of members at once.

Values are [members or 1, records, points or 1]. The points run over every combination of the discrete latents' levels,
and within each over a quadrature rule for the noise of the continuous ones.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product
from math import prod

import torch
from torch import Tensor

from dcgl.compiler.candidates import Candidate
from dcgl.compiler.latent.district import District
from dcgl.compiler.latent.quadrature import Rule
from dcgl.compiler.latent.regression import Regression
from dcgl.compiler.records import Records
from dcgl.compiler.written import violations, written_of
from dcgl.model.arithmetic import encode, evaluate
from dcgl.model.graph import Node
from dcgl.model.terms import Term, Var
from dcgl.units import Unit

Slot = tuple[str, str]
"""A node, and its `mean`, `spread` or `spike`."""

PARAMS: Slot = ("", "params")
"""The numbers declared with `param`, as the outputs of a constant."""

_CHUNK = 2**21


@dataclass(frozen=True, eq=False)
class Likelihood:
    district: District
    records: Records
    candidates: Mapping[str, Candidate]
    regressions: Mapping[Slot, Regression]
    rule: Rule

    @property
    def coefficients(self) -> Tensor:
        """Those of all the regressions, as [members, coefficients]."""
        return torch.cat([each.coefficients.flatten(1) for each in self.regressions.values()], 1)

    @property
    def ridge(self) -> Tensor:
        return torch.cat([each.ridge.repeat(each.coefficients.shape[1]) for each in self.regressions.values()])

    @property
    def prior(self) -> Tensor:
        return torch.cat([each.prior.flatten(1) for each in self.regressions.values()], 1)

    @property
    def is_deep(self) -> bool:
        return any(each.layers for each in self.regressions.values())

    @property
    def places(self) -> dict[Slot, Tensor]:
        """Where each regression's coefficients are among all of them, as [outputs, columns]."""
        shapes = {slot: each.coefficients.shape[1:] for slot, each in self.regressions.items()}
        pieces = torch.arange(len(self.ridge)).split([*map(prod, shapes.values())])
        return {slot: piece.view(shape) for (slot, shape), piece in zip(shapes.items(), pieces, strict=True)}

    @property
    def discrete(self) -> dict[str, Tensor]:
        """The levels of each discrete latent."""
        return {name: levels for name in self.district.hidden if len(levels := self.levels(name))}

    @property
    def combinations(self) -> int:
        return prod(map(len, self.discrete.values()))

    def levels(self, name: str) -> Tensor:
        return torch.tensor([*map(encode, self.district.study.domains[name].levels)], dtype=torch.float64)

    def at(self, coefficients: Tensor) -> "Likelihood":
        moved = {
            slot: replace(self.regressions[slot], coefficients=coefficients[:, place])
            for slot, place in self.places.items()
        }
        return replace(self, regressions=moved)

    def chunks(self, rows: Tensor) -> Iterator[Tensor]:
        """The rows, as many at a time as keeps memory flat."""
        yield from rows.split(max(1, _CHUNK // (self.coefficients.numel() * self.combinations * self.rule.size)))

    def loglk(self, rows: Tensor) -> Tensor:
        """[members, rows]"""
        return torch.cat([self.terms(each)[0].logsumexp(-1) for each in self.chunks(rows)], 1)

    def terms(self, rows: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """The logarithm of each point's part in the likelihood, and the nodes' values there.

        The points count as fixed, so the gradient of the whole is the posterior mean of the complete-data score.
        """
        known = self.known(rows)
        shape = (len(self.coefficients), len(rows), self.combinations)

        def integrand(noise: Tensor, some: Tensor) -> Tensor:
            return self._joint({name: value[:, some] for name, value in known.items()}, noise)[0]

        with torch.no_grad():
            noise, weights = self.rule.place(integrand, shape)
        joint, values = self._joint(known, noise)
        return (joint + weights).flatten(2), values

    def known(self, rows: Tensor) -> dict[str, Tensor]:
        """What the data says of the district's nodes and of those that they read."""
        district = self.district
        names = district.recorded & district.upstream(district.nodes).union(district.nodes)
        return {name: self.records.values[name][rows].view(1, -1, 1) for name in names}

    def slots(self, node: Node) -> list[Slot]:
        """The regressions that a node's unit depends on."""
        own = [slot for slot in self.regressions if slot[0] == node.name]
        return [*own, PARAMS] if node.name in self.district.graph.parametric else own

    def raws(self, node: Node, values: Mapping[str, Tensor]) -> dict[Slot, Tensor]:
        """Where a point has no likelihood its gradient can be NaN, which must not reach the weights."""
        raws = {slot: self.regressions[slot].raw(values) for slot in self.slots(node)}
        for raw in raws.values():
            if raw.requires_grad:
                raw.register_hook(lambda gradient: gradient.nan_to_num(0, 0, 0))
        return raws

    def unit(self, node: Node, values: Mapping[str, Tensor], raws: Mapping[Slot, Tensor]) -> Unit:
        """The node's unit. A written parameter that is out of its range makes it NaN."""
        candidate = self.candidates[node.name]
        params = dict(zip(self.district.params, raws[PARAMS].unbind(-1), strict=True)) if PARAMS in raws else {}
        written = written_of(node, self.district.graph, values, params)
        for name, value in written.items():
            faulty = violations(candidate.base, name, value)
            written[name] = torch.where(faulty[..., None] if name == "probs" else faulty, torch.nan, value)
        if candidate.base in ("Categorical", "Ordinal"):
            written["levels"] = self.levels(node.name)
        given = {slot[1]: self.regressions[slot].output(raw) for slot, raw in raws.items() if slot != PARAMS}
        return candidate.wrapped(candidate.smooth(given.get("mean"), given.get("spread"), written), given.get("spike"))

    def computed(self, node: Node, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """A deterministic node's value. One that reads a parameter is left to the written parameters that use it."""
        if node.formula is None or node.name in self.district.graph.parametric:
            return {}
        leaves: dict[Term, Tensor] = {Var(name, span=node.span): values[name] for name in node.parents}
        return {node.name: evaluate(torch, node.formula, leaves.__getitem__)}

    def _joint(self, known: Mapping[str, Tensor], noise: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        values, discrete = dict(known), self.discrete
        for name, column in zip(discrete, zip(*product(*discrete.values()), strict=True), strict=True):
            values[name] = torch.stack(column).repeat_interleave(self.rule.size).expand(1, noise.shape[1], -1)
        noises = iter(noise.flatten(2, 3).unbind(-1))
        joint = noise.new_zeros(noise.shape[:-1]).flatten(2)
        for node in self.district.steps:
            if node.formula:
                values |= self.computed(node, values)
                continue
            unit = self.unit(node, values, self.raws(node, values))
            if node.name in values:
                joint = joint + present_loglk(unit, values[node.name])
                continue
            values[node.name] = unit.sample(next(noises)).detach()
            if torch.is_grad_enabled():
                # The rule's weights hold the density of the noise; this adds its gradient alone.
                prior = unit.loglk(values[node.name]).nan_to_num(0, 0, 0)
                joint = joint + (prior - prior.detach())
        return joint.view(noise.shape[:-1]), values


def present_loglk(unit: Unit, value: Tensor) -> Tensor:
    """The log-likelihood, to which a missing cell adds nothing."""
    missing = value.isnan()
    return torch.where(missing, 0, unit.loglk(value.nan_to_num(1.0))) if missing.any() else unit.loglk(value)
