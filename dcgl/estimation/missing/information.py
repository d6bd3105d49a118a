"""The information that the missing cells take from the imputation models, by Louis's (1982) identity.

The observed information is that of the completed rows, less the variance of the score among each record's imputations.
It gives Aitken's acceleration of EM, and bootstrap weights that pass on the models' uncertainty. Vectors and matrices
run over the free coefficients of all the models, one model after another.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from dcgl.estimation.missing.conditional import RIDGE, regularised
from dcgl.estimation.missing.imputations import Fits, Imputations
from dcgl.estimation.weighted import group_sums, symmetric_product
from dcgl.nn.chunks import chunks
from dcgl.nn.seeds import normal

MAX_EXTRAPOLATION = 2.0
"""How far an accelerated step may go, as a multiple of the move that it extrapolates."""
MAX_FRACTION = 0.98
"""A cap on the fraction of missing information in any direction, since noise can put its estimate over 1."""
FAST = 0.3
"""With a smaller fraction than this, EM needs no acceleration."""
NEGLIGIBLE = 0.05
"""Within so many of its standard errors of the estimate, EM has converged."""


@dataclass(frozen=True)
class MissingInformation:
    """The fractions of missing information: the generalised eigenvalues of the missing against the complete.

    In a direction with a fraction f, each round of EM leaves f of the distance to the estimate.
    """

    fractions: Tensor
    axes: Tensor
    """The eigenvectors as columns, scaled so that `axes @ axes.T` is the inverse of the complete information."""
    coordinates: Tensor
    """The inverse of `axes`."""
    lower_bounds: Tensor
    """A lower confidence bound of each fraction. Far from the estimate, or for a rare level, few rows measure it."""
    slowest_node: str
    """The node whose model has the most part in the direction with the greatest bound."""

    @classmethod
    def of(
        cls, informations: Mapping[str, Tensor], missing: Tensor, deviations: Tensor, count: Tensor
    ) -> "MissingInformation":
        """From each model's complete-data information, and the missing information of them all.

        The latter is a sum of outer products. Its sampling error is judged from one sweep's `deviations` [coefficients,
        imputations], and the `count` [imputations] of independent terms that each of those stands for.
        """
        blocks = [regularised(block) for block in informations.values()]
        roots = [torch.linalg.cholesky(block) for block in blocks]
        whiten = torch.block_diag(*(root.inverse() for root in roots))
        fractions, vectors = torch.linalg.eigh(whiten @ missing @ whiten.T)
        axes = whiten.T @ vectors
        is_slow, lower_bounds = fractions > FAST, torch.zeros_like(fractions)
        errors = ((axes.T[is_slow].float() @ deviations).double().square().square() @ (1 / count)).sqrt()
        lower_bounds[is_slow] = (fractions[is_slow].clamp(max=1) - 2 * errors).nan_to_num().clamp(min=0)
        parts = vectors[:, lower_bounds.argmax()].split([*map(len, blocks)])
        _, node = max(zip((float(part.norm()) for part in parts), informations, strict=True))
        coordinates = vectors.T @ torch.block_diag(*roots).T
        return cls(fractions.clamp(0, MAX_FRACTION), axes, coordinates, lower_bounds, node)

    def limit(self, path: Tensor) -> Tensor:
        """Where EM is heading, from its `path` [1 + rounds, coefficients]: the mean of each round's Aitken estimate."""
        factors = (self.lower_bounds / (1 - self.lower_bounds) / (len(path) - 1)).clamp(max=MAX_EXTRAPOLATION)
        return path[1:].mean(0) + self.axes @ (factors * (self.coordinates @ (path[-1] - path[0])))

    def is_noise(self, move: Tensor, rounds: int, noise: float) -> bool:
        """Whether a `move` of so many rounds is negligible, or within twice the variance of the Monte Carlo noise.

        `noise` is 1 / chains. At the estimate, EM is an autoregression whose innovations have the variance f * noise.
        """
        fractions, covered = self.fractions, 1 - self.fractions**rounds
        variances = 2 * noise * fractions * covered / (1 - fractions**2) + (NEGLIGIBLE * covered) ** 2 / (1 - fractions)
        return bool(((self.coordinates @ move) ** 2 / variances).sum() < 2 * (len(move) + 4))

    def drift(self, move: Tensor) -> Tensor:
        """In standard errors of each coefficient, the part of a `move` that comes back through the imputations.

        The rest, such as the wandering of a mixture's components in rows that are complete, hardly changes them.
        """
        fed_back = self.axes @ (self.fractions * (self.coordinates @ move))
        return fed_back.abs() / (self.axes**2 @ (1 / (1 - self.fractions))).sqrt()


def complete_informations(imputations: Imputations, fits: Fits, rows: slice = slice(None)) -> dict[str, Tensor]:
    """Each model's complete-data information in these imputations."""
    return {name: fit.information(imputations.observations(name, rows)) for name, fit in fits.items()}


def missing_information(imputations: Imputations, fits: Fits, informations: Mapping[str, Tensor]) -> MissingInformation:
    """As the present imputations show it. `informations` are the models' complete-data ones."""
    _, deviations = _deviations(imputations, _scores(imputations, fits, imputations.layout.multiple))
    weighted = deviations.mul_(_root_weights(imputations))
    missing = symmetric_product(weighted, weighted.T).double()
    return MissingInformation.of({name: informations[name] for name in fits}, missing, weighted, _counts(imputations))


def bootstrap_multipliers(
    imputations: Imputations, fits: Fits, sweeps: int, measured: int
) -> tuple[Tensor, MissingInformation]:
    """[replicates, imputations]: the bootstrap weights less 1.

    A replicate moves the coefficients by one Newton step under the observed information, and so each imputation's
    share of its record (Kim 2011). The scores are averaged over so many `sweeps` of the chains. The information,
    which costs more and is returned too, is averaged over the last `measured` of them.
    """
    dataset, layout, rng = imputations.dataset, imputations.layout, imputations.rng
    sweeps = sweeps if layout.chains.any() else 1
    measured = min(measured, sweeps)
    size = sum(fit.size for fit in fits.values())
    records = layout.source[layout.multiple].unique_consecutive()
    scores, missing = dataset.multipliers.new_zeros(size, len(records)), dataset.weight.new_zeros(size, size)
    informations = {name: missing.new_zeros(fit.size, fit.size) for name, fit in fits.items()}
    for sweep in range(sweeps):
        imputations.sweep(fits)
        means, deviations = _deviations(imputations, _scores(imputations, fits, layout.multiple))
        scores.add_(means, alpha=1 / sweeps)
        if sweep < sweeps - measured:
            continue
        weighted = deviations * _root_weights(imputations)
        missing += symmetric_product(weighted, weighted.T) / measured
        for name, information in complete_informations(imputations, fits, layout.multiple).items():
            informations[name] += information / measured

    def bootstrapped(records: Tensor, scores: Tensor) -> Tensor:
        return dataset.multipliers[:, records] * dataset.weight[records].float() @ scores.T

    gradients = bootstrapped(records, scores)
    gradients += RIDGE**0.5 * normal(gradients.shape, rng, gradients)  # The prior's share of the variance.
    # The records with one imputation are the same in every sweep.
    for chunk in chunks(len(layout.source) - layout.multiple.stop, size, least=2**13):
        rows = slice(layout.multiple.stop + chunk.start, layout.multiple.stop + chunk.stop)
        gradients += bootstrapped(layout.source[rows], _scores(imputations, fits, rows))
        for name, information in complete_informations(imputations, fits, rows).items():
            informations[name] += information
    lost = MissingInformation.of(informations, missing, weighted, measured * _counts(imputations))
    moves = (gradients.double() @ (lost.axes / (1 - lost.fractions)) @ lost.axes.T).float()
    multipliers = dataset.multipliers[:, layout.source]
    multipliers[:, layout.multiple] += moves @ deviations * _bessel(imputations).float()
    _add_monte_carlo_error(multipliers, imputations)
    return multipliers, lost


def _add_monte_carlo_error(multipliers: Tensor, imputations: Imputations) -> None:
    """In place. Where one chain stands for many rows, resampling those rows does not show its Monte Carlo error."""
    layout, rng = imputations.layout, imputations.rng
    unshown = (1 - layout.chains / imputations.count).clamp(min=0).sqrt().float() * (layout.chains > 0)
    if unshown.any():
        noise = unshown[:, None] * normal((len(unshown), len(multipliers)), rng, unshown)
        multipliers += (noise - layout.totals(imputations.share.float()[:, None] * noise)).T


def _scores(imputations: Imputations, fits: Fits, rows: slice) -> Tensor:
    """[coefficients, rows]: the scores of these imputations."""
    sizes, count = [fit.size for fit in fits.values()], rows.stop - rows.start
    scores = imputations.weight.new_empty(sum(sizes), count, dtype=torch.float32)
    for name, block in zip(fits, scores.split(sizes), strict=True):
        for chunk in chunks(count, len(block), least=2**13):
            part = slice(rows.start + chunk.start, rows.start + chunk.stop)
            informative = imputations.informative[name][part].float()
            torch.mul(fits[name].scores(imputations.observations(name, part)), informative, out=block[:, chunk])
    return scores


def _deviations(imputations: Imputations, scores: Tensor) -> tuple[Tensor, Tensor]:
    """For the records with several imputations: each one's mean score, and each imputation's deviation from that."""
    multiple = imputations.layout.multiple
    records, record = imputations.layout.source[multiple].unique_consecutive(return_inverse=True)
    share, means = imputations.share[multiple].float(), scores.new_empty(len(scores), len(records))
    for block in chunks(len(scores), len(record), least=1):
        means[block] = group_sums(share * scores[block], record, len(records), dim=1)
        scores[block] -= means[block].gather(1, record.expand(len(means[block]), -1))
    return means, scores


def _root_weights(imputations: Imputations) -> Tensor:
    """What makes the squares of the deviations add up to the missing information."""
    weight = (imputations.weight * imputations.share)[imputations.layout.multiple]
    return (weight * _bessel(imputations)).sqrt().float()


def _counts(imputations: Imputations) -> Tensor:
    """How many rows each imputation has exactly the deviation of: all its record's if it is enumerated, or else one."""
    layout = imputations.layout
    return torch.where(layout.chains > 0, 1, imputations.count)[layout.multiple]


def _bessel(imputations: Imputations) -> Tensor:
    """Bessel's correction, since chains are centred on their own mean."""
    chains = imputations.layout.chains[imputations.layout.multiple]
    return torch.where(chains > 0, chains / (chains - 1), 1)
