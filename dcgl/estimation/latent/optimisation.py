"""Maximises a district's marginal likelihood, checks its quadrature, and makes its bootstrap replicates."""

from dataclasses import replace

import torch
from torch import Tensor

from dcgl.estimation.latent.information import ObservedInformation
from dcgl.estimation.latent.likelihood import MarginalLikelihood
from dcgl.estimation.latent.quadrature import MAX_POINTS
from dcgl.estimation.mestimator import MEstimator, Optimum, Quadratic, maximise, with_ridge
from dcgl.estimation.parameters import param_replicates
from dcgl.nn.seeds import generator

MAX_STEPS = 100
QUADRATURE_TOLERANCE = 0.003
"""How far, in nats a row, a quadrature rule may be from the next finer one."""


def maximum_of(likelihood: MarginalLikelihood, rows: Tensor, weights: Tensor, tolerance: float) -> Optimum:
    """Each member's penalised maximum over the records `rows`, under its own row of `weights` [members, records]."""

    def total(loglk: Tensor, members: Tensor) -> Tensor:
        weight = weights[members][:, rows]
        return torch.where(weight > 0, weight * loglk, 0).sum(1)

    def expand(points: Tensor, members: Tensor) -> Quadratic:
        information = ObservedInformation.of(likelihood.only(members).at(points), rows, weights[members])
        scale = information.outer.diagonal(dim1=1, dim2=2)
        return Quadratic(total(information.loglk, members), information.scores.sum(1), information.observed, scale)

    return maximise(
        expand,
        likelihood.coefficients,
        max_steps=MAX_STEPS,
        tolerance=tolerance,
        ridge=likelihood.ridge,
        prior=likelihood.prior,
        objective=lambda points, members: total(likelihood.only(members).at(points).loglk(rows), members),
    )


def with_accurate_quadrature(likelihood: MarginalLikelihood, rows: Tensor) -> tuple[MarginalLikelihood, bool]:
    """With the first quadrature rule that agrees with a finer one on these records; and whether there is one."""
    share = likelihood.dataset.weight[rows] / likelihood.dataset.weight[rows].sum()
    loglk = likelihood.loglk(rows)
    while likelihood.rule.dimensions:
        finer = replace(likelihood, rule=likelihood.rule.finer)
        rows = rows[: max(8, len(rows) * 256 // finer.rule.size)]
        coarse, share = loglk[:, : len(rows)], share[: len(rows)]
        loglk = finer.loglk(rows)
        if ((loglk - coarse).abs() @ share).mean() <= QUADRATURE_TOLERANCE * share.sum():
            break
        if finer.rule.size * finer.combinations > MAX_POINTS or finer.rule.order > 200:
            return likelihood, False
        likelihood = finer
    return likelihood, True


def with_replicates(likelihood: MarginalLikelihood) -> MarginalLikelihood:
    """From one member, or one for each fold, to all of the dataset's members, by the one-step bootstrap.

    With `param`s and no network it is corrected for small samples, with leverage taken from the squared scores.
    """
    dataset, district, coefficients = likelihood.dataset, likelihood.district, likelihood.coefficients
    fits = len(coefficients)
    information = ObservedInformation.of(likelihood, likelihood.all_rows, dataset.weight.expand(fits, -1))
    penalised = with_ridge(information.observed, likelihood.ridge[None])
    if district.params and fits == 1:
        estimator = MEstimator(coefficients[0], information.scores[0], penalised[0])
        nodes = [district.graph.nodes[name] for name in district.nodes]
        replicates = param_replicates(estimator, nodes, dataset, generator(dataset.seed, "replicates", district.nodes))
    else:
        multipliers = dataset.multipliers.unflatten(0, (-1, fits)).transpose(0, 1)
        by_fit = MEstimator(coefficients, information.scores, penalised).replicates(multipliers)
        replicates = by_fit.transpose(0, 1).flatten(0, 1)
    return likelihood.at(torch.cat([coefficients.expand(dataset.members.folds, -1), replicates]))
