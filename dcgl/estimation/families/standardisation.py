"""Fits the location, scale and quantile transform that standardise the data for a flexible family."""

from dataclasses import replace
from statistics import NormalDist

import torch
from torch import Tensor

from dcgl.estimation.families.residuals import strictly_increasing
from dcgl.estimation.families.subsample import Subsample
from dcgl.estimation.weighted import quantiles
from dcgl.nn.shape import Standardisation
from dcgl.units.flow import Squash
from dcgl.units.scores import below

ROWS_PER_KNOT = 60
MAX_KNOTS = 32
NORMAL_WIDTH = 1.683
"""The width of the central 60% of a standard Normal."""


def fit_standardisation(sample: Subsample, centre: Tensor | None, anchored: bool, warped: bool) -> Standardisation:
    """Standardises the target, or if `anchored` its residuals from the held-out `centre` [rows].

    If `warped`, each fold also gets the knots of a spline that takes the other folds' quantiles to normal scores.
    """
    residual = sample.value - centre if anchored and centre is not None else sample.value
    of_centre = () if centre is None else _location_and_scale(centre, sample.weight)
    standardisation = Standardisation(anchored, *_location_and_scale(residual, sample.weight), *of_centre)
    if not warped:
        return standardisation
    reach = -NormalDist().inv_cdf(min(0.1, 5 / sample.effective_size))
    count = min(MAX_KNOTS, 3 + int(sample.effective_size) // ROWS_PER_KNOT)
    scores = torch.linspace(-reach, reach, count, device=residual.device).double()
    squashed = Squash().forward((residual - standardisation.loc) / standardisation.scale)[0]
    knots = quantiles(squashed, sample.training(), below(scores))
    return replace(standardisation, knots=(strictly_increasing(knots, 0.02 * float(scores[1] - scores[0])), scores))


def _location_and_scale(values: Tensor, weight: Tensor) -> tuple[float, float]:
    """The median and an interquantile range; or if most values are tied, their mean absolute deviation."""
    low, median, high = quantiles(values, weight, values.new_tensor([0.2, 0.5, 0.8])).tolist()
    deviation = float(weight @ (values - median).abs() / weight.sum())
    return median, (high - low) / NORMAL_WIDTH if high - low > 0.01 * deviation else deviation or 1.0
