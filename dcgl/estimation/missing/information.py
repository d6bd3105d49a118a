"""The information that the missing cells take from the imputation models, by Louis's (1982) identity.

The observed information is that of the completed rows, less the variance of the score among each record's imputations.
It gives Aitken's acceleration of EM, and bootstrap weights that pass on the models' uncertainty. Vectors and matrices
run over the free coefficients of all the models, one model after another.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from dcgl.estimation.dataset import Dataset
from dcgl.estimation.missing.conditional import RIDGE, ImputationModel
from dcgl.estimation.missing.imputations import Imputations
from dcgl.estimation.weighted import group_sums
from dcgl.nn.chunks import chunks
from dcgl.nn.seeds import normal

MAX_FRACTION_TO_ACCELERATE = 0.85
MAX_FRACTION_IN_REPLICATES = 0.98
"""Caps on the fraction of missing information in any direction, since noise can put its estimate over 1."""
SWEEPS = 4
"""Over so many sweeps of the Gibbs sampler, the replicates' scores and missing information are averaged."""

Fits = Mapping[str, ImputationModel]


def complete_informations(imputations: Imputations, fits: Fits) -> dict[str, Tensor]:
    """Each model's complete-data information."""
    return {name: fit.information(imputations.observations(name)) for name, fit in fits.items()}


def joint_information(informations: dict[str, Tensor]) -> Tensor:
    """The block-diagonal matrix of the models' informations, with the ridge."""
    joint = torch.block_diag(*informations.values())
    joint.diagonal().mul_(1 + 1e-10).add_(RIDGE)
    return joint


def aitken_step(imputations: Imputations, fits: Fits, complete: Tensor, move: Tensor, rounds: int) -> Tensor:
    """How much further EM would go, when its last `rounds` made this `move`. `complete` is the joint information.

    In a direction with a fraction f of missing information, each round leaves f of the distance.
    """
    missing, _ = _missing_information(imputations, _scores(imputations, fits, imputations.layout.multiple))
    fractions, axes = _missing_fractions(complete, missing)
    left = fractions.clamp(0, MAX_FRACTION_TO_ACCELERATE) ** rounds
    return (axes * left / (1 - left)) @ axes.T @ complete @ move


def bootstrap_multipliers(imputations: Imputations, fits: Fits, dataset: Dataset) -> Tensor:
    """[replicates, imputations]: the bootstrap weights less 1, for the imputations of the records in `dataset`.

    A replicate moves the coefficients by one Newton step under the observed information, and so each imputation's
    share of its record (Kim 2011). The chains are left some sweeps further on.
    """
    layout, rng = imputations.layout, imputations.rng
    multipliers = dataset.multipliers[:, layout.source]

    def bootstrapped(rows: Tensor, scores: Tensor) -> Tensor:
        return multipliers[:, rows] * (imputations.weight[rows] * imputations.share[rows]).float() @ scores

    size = sum(int(fit.free.sum()) for fit in fits.values())
    gradients = RIDGE**0.5 * normal((len(multipliers), size), rng, multipliers)
    for chunk in chunks(len(layout.single), size, least=2**13):
        gradients += bootstrapped(layout.single[chunk], _scores(imputations, fits, layout.single[chunk]))
    sweeps = SWEEPS if layout.chains.any() else 1
    missing = dataset.weight.new_zeros(size, size)
    for _ in range(sweeps):
        imputations.sweep(fits)
        scores = _scores(imputations, fits, layout.multiple)
        variance, deviations = _missing_information(imputations, scores)
        gradients += bootstrapped(layout.multiple, scores) / sweeps
        missing += variance / sweeps
    fractions, axes = _missing_fractions(joint_information(complete_informations(imputations, fits)), missing)
    inverse_observed = axes / (1 - fractions.clamp(0, MAX_FRACTION_IN_REPLICATES)) @ axes.T
    moves = (gradients.double() @ inverse_observed).float()
    multipliers.index_add_(1, layout.multiple, moves @ deviations.T)

    # Where one chain stands for many rows, resampling those rows does not show its Monte Carlo error.
    unshown = (1 - layout.chains / dataset.count[layout.source]).clamp(min=0).sqrt().float() * (layout.chains > 0)
    if unshown.any():
        noise = unshown[:, None] * normal((len(unshown), len(multipliers)), rng, unshown)
        multipliers += (noise - layout.totals(imputations.share.float()[:, None] * noise)[layout.source]).T
    return multipliers


def _scores(imputations: Imputations, fits: Fits, rows: Tensor) -> Tensor:
    """[rows, coefficients], float32: the scores of these imputations."""
    parts = (
        fit.scores(imputations.observations(name, rows)) * imputations.informative[name][rows, None]
        for name, fit in fits.items()
    )
    return torch.cat(list(parts), 1)


def _missing_information(imputations: Imputations, scores: Tensor) -> tuple[Tensor, Tensor]:
    """The variance of the score within the records, and each score's deviation from its record's mean.

    `scores` are those of the imputations that are not their record's only one.
    """
    layout, multiple = imputations.layout, imputations.layout.multiple
    records, record = layout.source[multiple].unique_consecutive(return_inverse=True)
    share, chains = imputations.share[multiple, None].float(), layout.chains[multiple, None]
    deviations = scores - group_sums(share * scores, record, len(records))[record]
    # Bessel's correction, since chains are centred on their own mean.
    corrected = deviations * torch.where(chains > 0, chains / (chains - 1), 1).float()
    return (deviations.T @ (imputations.weight[multiple, None].float() * share * corrected)).double(), corrected


def _missing_fractions(complete: Tensor, missing: Tensor) -> tuple[Tensor, Tensor]:
    """The fractions of missing information: the generalised eigenvalues of `missing` against `complete`.

    Also returns their eigenvectors as columns, scaled so that `axes @ axes.T` is the inverse of `complete`.
    """
    whiten = torch.linalg.cholesky(complete).inverse()
    fractions, axes = torch.linalg.eigh(whiten @ missing @ whiten.T)
    return fractions, whiten.T @ axes
