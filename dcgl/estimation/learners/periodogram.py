"""Finds a period that hides in a whole-number predictor, such as the week in a count of days."""

from math import ceil, log, tau

import numpy as np
import torch
from torch import Tensor

from dcgl.estimation.learners.regression import DiscreteNumber
from dcgl.estimation.weighted import group_sums
from dcgl.nn.bases.periodic import Harmonics

# These are local heuristics, set by judgement.
FALSE_ALARMS = 1e-3
"""About how often a predictor with no period is given one to try."""
MIN_CYCLES = 3
"""A slower wave is left to the smooth learners."""
MAX_BINS = 2**16
"""A wider range of values is binned, which hides only its shortest periods."""
OVERSAMPLING = 4
MAX_WHOLE_PERIOD = 31
"""A period of up to so many steps gets all its harmonics, and so any shape."""
HARMONICS = 3
"""How many harmonics a period gets if it is not whole, or is longer."""
POWER_SLACK = 3.0
"""A whole period is taken if its power is within this of the peak's, which is a log-likelihood ratio."""


def find_period(number: DiscreteNumber, scores: Tensor) -> Harmonics | None:
    """The strongest period in the residual `scores` [rows, outputs], if it is more than chance.

    The scores are summed by value, and their periodogram is divided by those sums' squares. Without a period, its
    height at each frequency is then about standard exponential, whatever noise the rows of one value share. The peak
    must pass Bonferroni's bound for the number of frequencies, as in Fisher's test (1929).
    """
    values = number.values.cpu().numpy()
    offsets = (values - values.min()).astype(np.int64)
    step = max(1, int(np.gcd.reduce(offsets)))
    step *= ceil((offsets.max() // step + 1) / MAX_BINS)
    bins = int(offsets.max()) // step + 1
    sums = group_sums(scores, torch.as_tensor(offsets // step, device=scores.device), bins)
    sums /= sums.norm(dim=0).clamp(min=1e-300)
    threshold = log(bins * scores.shape[1] / FALSE_ALARMS)
    if sums.abs().sum(0).max() ** 2 < threshold:
        return None  # No frequency could reach it.
    length = 2 ** (OVERSAMPLING * bins - 1).bit_length()
    periodogram = torch.fft.rfft(sums, length, dim=0).abs().square().amax(1)
    periodogram[: MIN_CYCLES * length // bins] = 0
    if periodogram.max() < threshold:
        return None

    def power(frequencies: Tensor) -> Tensor:
        angles = tau * frequencies[:, None] * torch.arange(bins, device=sums.device)
        return ((angles.cos() @ sums).square() + (angles.sin() @ sums).square()).amax(1)

    nearby = (periodogram.argmax() + torch.linspace(-1, 1, 65, dtype=sums.dtype, device=sums.device)) / length
    peak, place = power(nearby).max(0)
    frequency = float(nearby[place])
    for period in range(2, min(MAX_WHOLE_PERIOD, bins // MIN_CYCLES) + 1):
        harmonic = round(frequency * period) / period
        if abs(harmonic - frequency) * bins < 0.5 and power(sums.new_tensor([harmonic])) > peak - POWER_SLACK:
            return Harmonics(number.feature, number.scale / (period * step), period // 2)
    return Harmonics(number.feature, number.scale * frequency / step, HARMONICS)
