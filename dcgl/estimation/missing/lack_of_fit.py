"""Finds the nodes whose imputations cannot be trusted, because a child's model misses how it depends on them.

Debiasing guards against a wrong outcome or propensity model, but not against a wrong imputation. One on the wrong side
of a cutoff leaves its row confounded. Weighting the complete rows needs no such model, but is less precise.
"""

from collections import Counter
from collections.abc import Mapping
from math import sqrt

import torch

from dcgl.estimation.missing.conditional import NO_KNOT, ImputationModel
from dcgl.estimation.missing.imputations import Imputations
from dcgl.estimation.neighbours import morans_i
from dcgl.nn.seeds import generator, normal, permutation, uniform

# These were set by judgement.
MAX_ROWS, MAX_NODES = 8192, 4
"""How many rows are tested, and how many of a model's predictors decide which rows are neighbours."""
EVIDENCE = 4.0
"""The z statistic of Moran's I from which a model lacks fit."""
MANY_TERMS = 16
"""A model with this many terms in those nodes only approximates them. It is taken to lack as much fit as the test could
miss, since imputed rows fit it by construction and hide the rest."""
UNDETECTABLE = 2.0
"""The Moran's I that the test could miss, times √rows. That is three standard errors."""
MATERIAL = 1.0
"""The least bias that matters, in standard errors. It is about Moran's I, times the share imputed, times √rows."""


def poorly_imputed(imputations: Imputations, fits: Mapping[str, ImputationModel]) -> tuple[str, ...]:
    """The imputed nodes that are read by a model which lacks fit."""
    shares = imputations.weight * imputations.share / (imputations.weight @ imputations.share)
    rows, names = float(imputations.dataset.count.sum()), set[str]()

    def share_lacking(nodes: set[str]) -> float:
        return float(shares @ torch.stack([imputations.missing[node] for node in nodes]).any(0).double())

    for name, fit in fits.items():
        read = _nonlinear_in(fit)
        if imputed := {node for node, formulas in imputations.graph.filled.items() if {node, *formulas} & {*read}}:
            index, statistic = _autocorrelation(imputations, name, fit, read)
            has_many_terms = sum(any(hinge.node in read for hinge in term) for term in fit.terms) >= MANY_TERMS
            possible = index + UNDETECTABLE / sqrt(min(rows, MAX_ROWS))
            misfit = max(index * (statistic > EVIDENCE), possible * has_many_terms)
            if misfit * share_lacking(imputed) * sqrt(rows) > MATERIAL:
                names |= imputed
    return tuple(sorted(names))


def _nonlinear_in(fit: ImputationModel) -> list[str]:
    """The nodes that the model's bends and products read most."""
    terms = (term for term in fit.terms if len(term) > 1 or any(hinge.knot != NO_KNOT for hinge in term))
    return [node for node, _ in Counter(hinge.node for term in terms for hinge in term).most_common(MAX_NODES)]


def _autocorrelation(imputations: Imputations, name: str, fit: ImputationModel, read: list[str]) -> tuple[float, float]:
    """Moran's I of a model's residuals in the nodes `read`, and its z statistic.

    It takes one imputation for a record, at random, since the complete rows alone may be selected by their outcome.
    """
    layout, rng = imputations.layout, generator(imputations.dataset.seed, "lack of fit")
    reached = imputations.share.cumsum(0)
    # A record's imputations lie together and their shares add up to 1, so each unit interval is one record's.
    offsets = permutation(layout.records, rng, reached.device)[:MAX_ROWS]
    rows = torch.searchsorted(reached, offsets + uniform(offsets.shape, rng, reached)).clamp(max=len(reached) - 1)
    sample = imputations.observations(name, rows[imputations.informative[name][rows]])
    residuals = fit.distribution.score(fit.raw(sample), sample.state)[0].double()
    places = torch.cat([sample.features[node] for node in read]).T.double()
    return morans_i(places + 1e-4 * normal(places.shape, rng, places), residuals - residuals.mean())
