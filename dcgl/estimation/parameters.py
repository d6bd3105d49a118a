"""The numbers declared with `param`, by maximum likelihood over all the nodes that use them.

Those that are read beside a latent are fitted with it, in `latent/`, which shares the starts and the errors here.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from dcgl.diagnostics import DcglError, Span, error, listed
from dcgl.estimation.dataset import Dataset
from dcgl.estimation.leverage_correction import small_sample_replicates
from dcgl.estimation.mestimator import MEstimator, Quadratic, maximise, scaled_eigh
from dcgl.estimation.weighted import group_sums
from dcgl.model.censoring import censored_in
from dcgl.model.graph import Graph, Node
from dcgl.model.parts import families_in
from dcgl.model.terms import params_in
from dcgl.nn.assembly import Frame, shape_of, shapes_of, starts_of
from dcgl.nn.family import FamilySpec
from dcgl.nn.seeds import generator, normal
from dcgl.nn.written import out_of_range, written_of, written_unit
from dcgl.units import UNITS, Unit
from dcgl.units.base import Written
from dcgl.units.hazard import as_recorded

STARTS = (1.0, 0.5, 0.1, 0.0, -1.0, 10.0, 0.001)
"""Each is tried for all the parameters at once. A heuristic: between them they suit scales, chances and slopes."""
RANDOM_STARTS = 40
STARTS_FOLLOWED = 4
"""From so many of the likeliest starts, Newton's method is run. The counts are set by judgement."""
MAX_STEPS = 300
NUISANCE_RIDGE = 0.05
"""A weak prior on the constants that stand in for what a node leaves to a conditioner."""
FEW_RECORDS = 2000
"""Up to this many, leverage comes from the expected information. Beyond, the cheaper squared scores stand in."""
SMOOTH = ("Normal", "LogNormal", "Exponential", "Poisson", "Bernoulli", "Categorical")
"""The families whose fit finds its way from small numbers, whatever the size of the data."""
KINKED = ("Laplace", "AsymmetricLaplace")
"""The families whose log-likelihood has no Hessian to go by."""
FIXED_DISPERSION = ("Exponential", "Poisson", "Bernoulli", "Categorical")
"""The families whose variance follows from their mean."""


@dataclass(frozen=True)
class ParamEstimates:
    """The maximum-likelihood estimates of the `param`s."""

    members: Tensor
    """[members, parameters]: the estimate for each fold, and then its bootstrap replicates."""
    held_out: Tensor
    """[folds, parameters]: one Newton step toward the estimate without each fold."""


@dataclass(frozen=True)
class ParamLikelihood:
    """The likelihood of the nodes that read `graph.params`.

    Its argument, `point`, holds the parameters and then each node's nuisance constants, along the last axis.
    """

    graph: Graph
    dataset: Dataset
    users: list[Node]
    means: dict[str, Tensor | None]
    """[records]: the fitted mean of each user that leaves its mean to a conditioner."""

    @torch.enable_grad()
    def estimate(self) -> ParamEstimates:
        """By Newton's method from the likeliest of many starts."""
        names, dataset, folds = list(self.graph.params), self.dataset, self.dataset.members.folds
        span, starts = self.graph.params[names[0]], self._starts()
        logliks, order = self._logliks(starts).sort(descending=True, stable=True)
        if not logliks[0].isfinite():
            raise impossible(span, f"no values of {listed(names)} were found that fit every row")
        optimum = maximise(
            lambda points, _: self._expand(points),
            starts[order[logliks.isfinite()][:STARTS_FOLLOWED]],
            max_steps=MAX_STEPS,
            tolerance=1e-10,
            relative_tolerance=1e-14,
            objective=lambda points, _: self._logliks(points),
        )
        best = optimum.value.argmax()
        point = optimum.point[best]
        estimator = MEstimator(point, self._scores(point), self._information(point))
        hint = "fix one to a number, or write the formula with fewer"
        require_determined(self.graph, names, _flat_shares(estimator.information)[: len(names)], hint)
        if not optimum.converged[best]:
            message = f"the fit of {listed(names)} did not converge in {MAX_STEPS} steps"
            raise error("parameter", span, message, "centre and rescale the formula's terms, or use fewer parameters")

        roots = self._information_roots(point) if len(dataset) <= FEW_RECORDS else None
        replicates = param_replicates(
            estimator, self.users, dataset, generator(dataset.seed, "replicates", names), roots
        )
        by_fold = group_sums(estimator.influence, dataset.fold, folds)
        held_out = point - by_fold * folds / (folds - 1)
        members = torch.cat([point.expand(folds, -1), replicates])
        return ParamEstimates(members[:, : len(names)], held_out[:, : len(names)])

    @cached_property
    def _nuisance_starts(self) -> list[Tensor]:
        """For each user, a start for the raw numbers of its shape. They are constants here."""
        starts = []
        for node in self.users:
            assert node.distribution is not None
            family = FamilySpec.of(node.distribution, self.dataset.values[node.name].nan_to_num())
            written = dict.fromkeys(node.written, self.dataset.weight.new_ones(()))
            if family.is_flexible:
                starts.append(starts_of(family, written, device=self.dataset.device))
            else:
                starts.append(self.dataset.weight.new_zeros(len(shapes_of(family.base, written))))
        return starts

    def _starts(self) -> Tensor:
        """[starts, size]: small numbers, and numbers of the size of the data."""
        dataset, size = self.dataset, len(self.graph.params)
        random = normal((RANDOM_STARTS, size), generator(dataset.seed, "params"), dataset.weight)
        starts = [random.new_tensor(STARTS)[:, None].expand(-1, size), random[::2], random[1::2].abs() / 3]
        for node in (node for node in self.users if node.family not in SMOOTH):
            seen = dataset.values[node.name][dataset.showing([node.name])]
            starts += [seen.mean() + seen.std() * random, 2 * seen.abs().max() * random]
        params = torch.cat(starts)
        return torch.cat([params, torch.cat(self._nuisance_starts).expand(len(params), -1)], 1)

    def _rows(self, node: Node) -> Tensor:
        """The records that show a user. In a history, nothing is imputed, and the first periods lack their lags."""
        parents = self.graph.sources(node.parents) if self.graph.is_dynamic else set()
        return self.dataset.showing([node.name], parents & self.dataset.values.keys())

    def _logliks(self, points: Tensor) -> Tensor:
        return torch.stack([*map(self._loglik, points)])

    def _loglik(self, point: Tensor) -> Tensor:
        """At one point, or at a point for each record."""
        total = torch.stack([self._node_loglik(index, point) for index in range(len(self.users))]).sum()
        return total.nan_to_num(-torch.inf, -torch.inf, -torch.inf)

    def _node_loglik(self, index: int, point: Tensor, noise: Tensor | None = None) -> Tensor:
        """One user's part. Given `noise` [draws, 1], of its own draws, with `point` as [draws, records, size]."""
        node, dataset = self.users[index], self.dataset
        assert node.distribution is not None
        rows = self._rows(node)
        names = self.graph.ancestors([node.name]) & dataset.values.keys()
        values = {name: dataset.values[name][rows] for name in names}
        sizes = [len(self.graph.params), *map(len, self._nuisance_starts)]
        params, *nuisances = (point[..., rows, :] if point.ndim > 1 else point).split(sizes, -1)
        named = dict(zip(self.graph.params, params.unbind(-1), strict=True))
        written = written_of(node, self.graph, values, named, dataset.device)
        if any(out_of_range(node.distribution, name, written).any() for name in written):
            return point.new_tensor(-torch.inf)
        unit, weight = self._unit(node, rows, written, nuisances[index]), dataset.weight[rows]
        value = values[node.name] if noise is None else unit.ranked.sample(noise).detach()
        if node.censored and noise is None:
            unit = as_recorded(unit, censored_in(dataset.values, [node.name])[rows])
        loglk = unit.loglk(value) - NUISANCE_RIDGE * nuisances[index].square().sum(-1) / weight.sum()
        # A bound has no gradient toward the rows that it must hold. A weak log barrier gives it one.
        for name in (name for name in ("low", "high") if name in written and params_in(node.written[name])):
            loglk = loglk + (value - written[name]).abs().log() / (weight.sum() + 2).log()
        return (loglk @ weight).sum()

    def _unit(self, node: Node, rows: Tensor, written: Written, nuisance: Tensor) -> Unit:
        """The node's distribution in these records. A spread that is left to a conditioner is profiled out."""
        assert node.distribution is not None
        if node.is_written:
            return written_unit(node.distribution, written, self.dataset.device)
        value, share = self.dataset.values[node.name][rows], self.dataset.weight[rows] / self.dataset.weight[rows].sum()
        family, mean = FamilySpec.of(node.distribution, value), self.means.get(node.name)
        given = {} if mean is None else {"mean": mean[rows]}
        if family.is_flexible:
            centre = given.get("mean", share @ value)
            return shape_of(family, written, {}, nuisance, Frame(centre, float(share @ (value - centre).abs()) or 1.0))
        if moments := UNITS[family.base].spread_of(value, given.get("mean"), written):
            given["spread"] = (moments.target @ share).mean().detach() + 1e-300
        return shape_of(family, written, given, nuisance)

    def _expand(self, points: Tensor) -> Quadratic:
        values, gradients = zip(*(torch.autograd.functional.vjp(self._loglik, point) for point in points), strict=True)
        information = torch.stack([*map(self._information, points)])
        scale = information.diagonal(dim1=1, dim2=2).abs()
        return Quadratic(torch.stack(values), torch.stack(gradients).nan_to_num(), information, scale)

    def _scores(self, point: Tensor) -> Tensor:
        """[records, size], weighted."""
        points = point.repeat(len(self.dataset), 1).requires_grad_()
        return torch.autograd.grad(self._loglik(points), points)[0].nan_to_num()

    def _information(self, point: Tensor) -> Tensor:
        """Minus the Hessian; or where there are kinks, the outer product of the scores (BHHH)."""
        families = {part.family for node in self.users if node.distribution for part in families_in(node.distribution)}
        if families.isdisjoint(KINKED):
            return -torch.autograd.functional.hessian(self._loglik, point).nan_to_num(0, 0, 0)
        scores = self._scores(point)
        return scores.T @ (scores / self.dataset.weight[:, None])

    def _information_roots(self, point: Tensor) -> Tensor:
        """[records, draws, size]: roots of each record's Fisher information, from its scores on a grid of noise."""
        weight = self.dataset.weight
        noise = torch.linspace(-4.5, 4.5, 48, dtype=weight.dtype, device=weight.device)[:, None]
        points = point.repeat(len(noise), len(weight), 1).requires_grad_()
        logliks = [self._node_loglik(index, points, noise) for index in range(len(self.users))]
        scores = torch.stack([torch.autograd.grad(loglik, points)[0] for loglik in logliks]).nan_to_num(0, 0, 0)
        roots = scores * ((-(noise**2) / 2).softmax(0) / weight).sqrt()[..., None]
        return torch.linalg.qr(roots.flatten(0, 1).transpose(0, 1), mode="r").R


def param_replicates(
    estimator: MEstimator, nodes: Iterable[Node], dataset: Dataset, rng: torch.Generator, roots: Tensor | None = None
) -> Tensor:
    """[replicates, size]: the one-step bootstrap of these nodes' likelihood, corrected for any rows with leverage.

    `roots` are as in `small_sample_replicates`. Without them the records' own scores stand in.
    """
    if roots is None:
        roots = (estimator.scores / dataset.weight.sqrt()[:, None])[:, None]
    known_scale = all(
        node.family in FIXED_DISPERSION or ("scale" in node.written and not params_in(node.written["scale"]))
        for node in nodes
    )
    replicates = small_sample_replicates(estimator, roots, dataset, known_scale, rng)
    return estimator.replicates(dataset.multipliers) if replicates is None else replicates


def impossible(span: Span, message: str) -> DcglError:
    """The error for a likelihood that is 0 at every start."""
    hint = "write them so that every value is allowed, as in p = sigmoid(a + b * x) or scale = exp(s)"
    return error("parameter", span, message, hint)


def require_determined(graph: Graph, names: Sequence[str], flat_shares: Tensor, hint: str) -> None:
    """Raises an error if any of these parameters has a share in the directions in which the likelihood is flat."""
    if undetermined := [name for name, share in zip(names, flat_shares.tolist(), strict=True) if share > 0.01]:
        message = f"the data cannot determine {listed(undetermined)}: other values fit it just as well"
        raise error("parameter", graph.params[undetermined[0]], message, hint)


def _flat_shares(information: Tensor) -> Tensor:
    """[size]: each coordinate's squared loadings on the null space of the information, scaled to a unit diagonal."""
    values, vectors, _ = scaled_eigh(information, information.diagonal().abs())
    return vectors[:, values.abs() < 1e-8].square().sum(1)
