"""Finds a period that hides in a numeric predictor, such as the week in a count of days, or the day in a timestamp."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import ceil, log, tau

import numpy as np
import torch
from torch import Tensor

from dcgl.estimation.learners.regression import TIE_ROWS, DiscreteNumber, Regression, is_coarse
from dcgl.estimation.weighted import group_sums
from dcgl.nn.bases.periodic import Harmonics
from dcgl.nn.sorting import ascending

# These are local heuristics, set by judgement.
FALSE_ALARMS = 1e-3
"""About how often a predictor with no period is given one to try."""
MIN_CYCLES, MIN_CYCLES_ON_GRID = 3, 6
"""How often a wave must repeat in a whole number, and in any other. A slower one is left to the smooth learners."""
MAX_GRID_STEPS, GRID_TAIL = 16_000, 0.005
"""A number that is not whole is rounded to a grid, with as many steps as rows but no more than this. The grid leaves
out that share of the rows at each end."""
MAX_BINS = 2**16
"""A wider range of values is binned, which hides only its shortest periods."""
OVERSAMPLING = 4
MAX_WHOLE_PERIOD = 31
"""A period of up to so many steps gets all its harmonics, and so any shape."""
MIN_HARMONICS, MAX_HARMONICS = 3, 12
"""How many harmonics a period gets if it is not whole, or is longer."""
HARMONIC_COST = 2.0
"""The power that each further harmonic must add on average: Akaike's penalty for its two coefficients."""
POWER_SLACK = 3.0
"""A whole period is taken if its power is within this of the peak's, which is a log-likelihood ratio."""


@dataclass(frozen=True)
class PeriodAxis:
    """A numeric predictor in whole steps, along which to look for periods."""

    places: Tensor
    """[rows]: the predictor's values, counted in steps."""
    feature: int
    scale: float
    """How many steps one unit of that feature is."""
    min_cycles: int = MIN_CYCLES
    max_whole_period: int = MAX_WHOLE_PERIOD
    """0 if the steps mean nothing, so that a whole number of them is no likelier a period than any other."""


def axes(regression: Regression, rows: Tensor, numbers: list[DiscreteNumber]) -> Iterator[PeriodAxis]:
    """The numeric predictors in these shuffled records: the whole ones of the `numbers`, then the others on grids."""
    whole = [number for number in numbers if number.is_whole]
    yield from (PeriodAxis(number.values, number.feature, number.scale) for number in whole)
    steps = min(len(rows), MAX_GRID_STEPS)
    for encoding, span in zip(regression.encodings, regression.spans, strict=True):
        if is_coarse(encoding) or any(number.features == span for number in whole):
            continue
        feature = span[encoding.value_column]
        values = regression.features[:, feature].index_select(0, rows)
        first = ascending(values[:TIE_ROWS])
        tail = int(GRID_TAIL * len(first))
        low, high = float(first[tail]), float(first[-1 - tail])
        if high > low:
            # On a grid finer than the values' own spacing, a period could not be told from its aliases.
            scale = min(steps / (high - low), 1 / float(first.unique_consecutive().diff().median()))
            places = values.clamp_(low, high).sub_(low).mul_(scale).round_()
            yield PeriodAxis(places, feature, scale, MIN_CYCLES_ON_GRID, 0)


def find_period(axis: PeriodAxis, scores: Tensor) -> Harmonics | None:
    """The strongest period in the residual `scores` [rows, outputs], if it is more than chance.

    The scores are summed by value, and their periodogram is divided by those sums' squares. Without a period, its
    height at each frequency is then about standard exponential, whatever noise the rows of one value share. The peak
    must pass Bonferroni's bound for the number of frequencies, as in Fisher's test (1929).
    """
    values = axis.places.cpu().numpy()
    offsets = (values - values.min()).astype(np.int64)
    # The first few offsets nearly always show that there is no common divisor.
    step = 1 if np.gcd.reduce(offsets[:64]) == 1 else max(1, int(np.gcd.reduce(offsets)))
    step *= ceil((offsets.max() // step + 1) / MAX_BINS)
    bins = int(offsets.max()) // step + 1
    sums = group_sums(scores, torch.as_tensor(offsets // step, device=scores.device), bins)
    sums /= sums.norm(dim=0).clamp(min=1e-300)
    threshold = log(bins * scores.shape[1] / FALSE_ALARMS)
    if sums.abs().sum(0).max() ** 2 < threshold:
        return None  # No frequency could reach it.
    length = 2 ** (OVERSAMPLING * bins - 1).bit_length()
    transform = torch.fft.rfft(sums.T.float(), length)
    periodogram = (transform.real.square() + transform.imag.square()).amax(0)
    periodogram[: axis.min_cycles * length // bins] = 0
    if periodogram.max() < threshold:
        return None

    def power(frequencies: Tensor) -> Tensor:
        angles = tau * frequencies[:, None] * torch.arange(bins, device=sums.device)
        return ((angles.cos() @ sums).square() + (angles.sin() @ sums).square()).amax(1)

    nearby = (periodogram.argmax() + torch.linspace(-1, 1, 65, dtype=sums.dtype, device=sums.device)) / length
    peak, place = power(nearby).max(0)
    frequency = float(nearby[place])
    for period in range(2, min(axis.max_whole_period, bins // MIN_CYCLES) + 1):
        harmonic = round(frequency * period) / period
        if abs(harmonic - frequency) * bins < 0.5 and power(sums.new_tensor([harmonic])) > peak - POWER_SLACK:
            return Harmonics(axis.feature, axis.scale / (period * step), period // 2)
    multiples = frequency * torch.arange(1, MAX_HARMONICS + 1, dtype=sums.dtype, device=sums.device)
    gains = torch.where(multiples < 0.5, power(multiples), 0) - HARMONIC_COST
    count = max(MIN_HARMONICS, 1 + int(gains.cumsum(0).argmax()))
    return Harmonics(axis.feature, axis.scale * frequency / step, count)
