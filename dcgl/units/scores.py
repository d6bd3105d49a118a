"""Normal scores. A rank is kept as the standard Normal value of that rank, which stays precise far into both tails."""

from math import log, pi, sqrt

import scipy.special
import torch
from torch import Tensor

from dcgl.units.special import special

LOG_ROOT_TWO_PI = 0.5 * log(2 * pi)
MAX_SCORE = 38.0
"""The normal score past which probabilities underflow. A value outside its node's support is given this rank."""
MAX_NOISE = MAX_SCORE - 1
"""The most that a draw of noise may be, so that its tail probability is still precise."""
_TINY = 1e-300


def below(score: Tensor) -> Tensor:
    """The probability under a score."""
    return 0.5 * torch.special.erfc(-score / sqrt(2))


def log_density(score: Tensor) -> Tensor:
    return -0.5 * score**2 - LOG_ROOT_TWO_PI


def score_of(under: Tensor, over: Tensor) -> Tensor:
    """The score with these probabilities under and over it, from whichever is smaller and so more precise."""
    lower = under < over
    least = torch.where(lower, under, over)
    score = torch.where(least == 0, -torch.inf, torch.special.ndtri(torch.where(least == 0, 0.5, least)))
    return torch.where(lower, score, -score)


def score_of_logs(under: Tensor, over: Tensor) -> Tensor:
    """The score with these log-probabilities under and over it. It reaches past where probabilities underflow."""
    lower = under < over
    least = torch.where(lower, under, over).clamp(max=-0.5)
    if ((least < log(_TINY)) & least.isfinite()).any():
        score = special(scipy.special.ndtri_exp, least)
    else:
        score = score_of(least.exp(), least.new_ones(()))
    return torch.where(lower, score, -score)


def gamma_score(shape: Tensor, size: Tensor) -> Tensor:
    """The score of a value under a Gamma with rate 1. The upper tail is worked out apart only where it is small."""
    shape, size = torch.broadcast_tensors(shape, size)
    under = special(scipy.special.gammainc, shape, size)
    far = under > 0.999
    return score_of(under, (1 - under).masked_scatter(far, special(scipy.special.gammaincc, shape[far], size[far])))


def beta_score(a: Tensor, b: Tensor, value: Tensor, rest: Tensor) -> Tensor:
    """The score of a value under a Beta. `rest` is `1 - value`, which the caller may know more precisely."""
    lower = value * b < rest * a
    tail = special(scipy.special.betainc, a.where(lower, b), b.where(lower, a), value.where(lower, rest))
    return torch.where(lower, 1, -1) * score_of(tail, 1 - tail)


def log_below(score: Tensor) -> Tensor:
    """The logarithm of the probability under a score. An infinite score has no gradient, in place of NaN."""
    finite = score.isfinite()
    return torch.where(finite, torch.special.log_ndtr(torch.where(finite, score, 0)), score.detach().clamp(max=0))


def log_mass(low: Tensor, high: Tensor) -> Tensor:
    """The log-probability between two scores; minus infinity if they are not in order."""
    near, far = _mirrored(low, high)
    outer, inner = log_below(near), log_below(far)
    gap = torch.where(low < high, outer - inner, -1).clamp(max=-1e-17)
    return torch.where(low < high, inner + torch.log(-torch.expm1(gap)), -torch.inf)


def between(low: Tensor, high: Tensor, uniform: Tensor) -> Tensor:
    """A standard Normal draw confined to an interval, rising with `uniform`."""
    flipped = low + high > 0
    near, far = _mirrored(low, high)
    start, end = below(near), below(far)
    score = torch.special.ndtri(start + (end - start) * torch.where(flipped, 1 - uniform, uniform))
    # Past 37 standard deviations the probabilities underflow, and all the mass is at the near end.
    score = torch.where(end > _TINY, score, far)
    return torch.where(flipped, -score, score).maximum(low).minimum(high)


def _mirrored(low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """The interval, reflected if need be so that most of it is negative."""
    flipped = low + high > 0
    return torch.where(flipped, -high, low), torch.where(flipped, -low, high)
