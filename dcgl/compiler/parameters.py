"""The numbers declared with `param`, by maximum likelihood over all the nodes that use them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dcgl.compiler.records import Records, generator
from dcgl.compiler.written import violations, written_of, written_unit
from dcgl.diagnostics import error, listed
from dcgl.model.graph import Graph, Node
from dcgl.units import UNITS

STARTS = (1.0, 0.5, 0.1, 0.0, -1.0, 10.0, 0.001)
RANDOM_STARTS = 40
STARTS_FOLLOWED = 4
MAX_ITERATIONS = 300


@dataclass(frozen=True)
class Estimates:
    members: Tensor
    """[members, parameters]"""
    held_out: Tensor
    """[records, parameters]: the estimates without each record's fold."""


@dataclass(frozen=True)
class Likelihood:
    graph: Graph
    records: Records
    users: list[Node]
    means: dict[str, Tensor | None]
    """The fitted mean of each user that has one."""

    @torch.enable_grad()
    def estimate(self) -> Estimates:
        names, records = list(self.graph.params), self.records
        random = torch.randn(
            RANDOM_STARTS, len(names), generator=generator(records.seed, "params"), dtype=torch.float64
        )
        starts = [*(torch.full_like(random[0], start) for start in STARTS), *random[::2], *random[1::2].abs() / 3]
        valid = sorted(
            (each for each in starts if self._cost(each).isfinite()), key=lambda each: float(self._cost(each))
        )
        if not valid:
            hint = "write them so that every value is allowed, as in p = sigmoid(a + b * x) or scale = exp(s)"
            raise error(
                "parameter",
                self.graph.params[names[0]],
                f"no values of {listed(names)} were found that fit every row",
                hint,
            )
        best = min(map(self._descend, valid[:STARTS_FOLLOWED]), key=lambda each: float(self._cost(each)))

        inverse, flat = _inverse(torch.autograd.functional.hessian(self._cost, best))
        if tangled := [name for name, loading in zip(names, flat.tolist(), strict=True) if loading > 0.01]:
            message = f"the data cannot determine {listed(tangled)}: other values fit it just as well"
            raise error(
                "parameter",
                self.graph.params[tangled[0]],
                message,
                "fix one to a number, or write the formula with fewer",
            )
        per_record = best.repeat(len(records), 1).requires_grad_()
        moves = -torch.autograd.grad(self._cost(per_record), per_record)[0] @ inverse
        folds = moves.new_zeros(records.members.folds, len(names)).index_add_(0, records.fold, moves)
        replicates = best + records.excess.double() @ moves
        held_out = best - folds[records.fold] * records.members.folds / (records.members.folds - 1)
        return Estimates(torch.cat([best.expand(records.members.folds, -1), replicates]), held_out)

    def _cost(self, params: Tensor) -> Tensor:
        """The negative log-likelihood. A spread that is left to a conditioner is a constant here, at its best value."""
        cost = params.new_zeros(())
        for node in self.users:
            assert node.distribution is not None
            rows = self.records.showing([node.name])
            values = {
                name: self.records.values[name][rows]
                for name in self.graph.ancestors([node.name]) & self.records.values.keys()
            }
            named = dict(zip(self.graph.params, (params[rows] if params.ndim > 1 else params).unbind(-1), strict=True))
            written = written_of(node, self.graph, values, named)
            if any(violations(node.distribution.family, name, value).any() for name, value in written.items()):
                return cost + torch.inf
            value, weight, mean = values[node.name], self.records.weight[rows], self.means.get(node.name)
            mean = None if mean is None else mean[rows]
            moments = UNITS[node.distribution.family].spread_of(value, mean, written)
            spread = None if moments is None else (weight @ moments.target / weight.sum()).detach() + 1e-300
            cost = cost - weight @ written_unit(node.distribution, written, mean, spread).loglk(value)
        return cost

    def _descend(self, params: Tensor) -> Tensor:
        """Newton's method, with the curvature made positive and the step cut until it helps."""
        for _ in range(MAX_ITERATIONS):
            cost, gradient = torch.autograd.functional.vjp(self._cost, params)
            step = _inverse(torch.autograd.functional.hessian(self._cost, params))[0] @ gradient.nan_to_num()
            trials = (params - step / 2**halvings for halvings in range(50))
            better = next((trial for trial in trials if self._cost(trial) < cost), None)
            if better is None or step @ gradient < 1e-10:
                break
            params = better
        return params


def _inverse(hessian: Tensor) -> tuple[Tensor, Tensor]:
    """The inverse of the curvature's absolute value, and each parameter's share in its flat directions."""
    hessian = hessian.nan_to_num(0, 0, 0)
    scale = torch.where(hessian.diagonal() == 0, 1, hessian.diagonal().abs().rsqrt())
    values, vectors = torch.linalg.eigh(hessian * scale * scale[:, None])
    inverse = vectors / values.abs().clamp(min=1e-12) @ vectors.T * scale * scale[:, None]
    return inverse, (vectors[:, values.abs() < 1e-8] ** 2).sum(1)
