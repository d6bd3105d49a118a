"""Quasi-likelihood deviances (Wedderburn 1974). Each is least at the target's mean, whatever its distribution.

`raw` is the linear predictor, on the scale of the link. It and `target` are [..., rows, outputs].
"""

from abc import ABC, abstractmethod
from math import log, log2

import torch
from torch import Tensor
from torch.nn.functional import softplus

_MAX_LOG = 40.0
_FLOOR = 1e-15


def scaled_exp(raw: Tensor, scale: float = 1.0, low: float = -_MAX_LOG, high: float = _MAX_LOG) -> Tensor:
    """`scale` times the exponential of `raw`, clamped. It makes one new tensor, and `exp2` is quicker than `exp`."""
    power = raw.clamp(max(low, -_MAX_LOG), min(high, _MAX_LOG)).mul_(1 / log(2))
    return (power if scale == 1 else power.add_(log2(scale))).exp2_()


class Loss(ABC):
    """A deviance with its link, which is the logarithm unless a subclass says otherwise."""

    ridge = 1e-3
    """The weak prior precision of a slope, which keeps a fit finite where the data does not settle it."""
    is_quadratic = False
    link_name = "log"

    @abstractmethod
    def deviance(self, raw: Tensor, target: Tensor) -> Tensor:
        """Half the deviance of each row: 0 for a perfect fit."""

    @abstractmethod
    def derivatives(self, raw: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """The gradient in `raw`, and the diagonal of the Hessian (for classes, without its rank-one part)."""

    def information(self, raw: Tensor) -> Tensor:
        """Each row's Fisher information: the expected diagonal of the Hessian."""
        return torch.ones_like(raw)

    def dispersion(self, raw: Tensor, target: Tensor, weight: Tensor) -> float:
        """Pearson's dispersion: what the loss must be divided by to act as a negative log-likelihood."""
        gradient, hessian = self.derivatives(raw, target)
        return float(weight @ gradient[:, 0] ** 2 / (weight @ hessian[:, 0])) + 1e-300

    def mean(self, raw: Tensor) -> Tensor:
        """The inverse link."""
        return scaled_exp(raw)

    def link(self, mean: Tensor) -> Tensor:
        return mean.clamp(min=_FLOOR).log()


class SquaredLoss(Loss):
    """Least squares, with the identity link."""

    is_quadratic = True
    link_name = "identity"

    def deviance(self, raw: Tensor, target: Tensor) -> Tensor:
        return 0.5 * (raw - target)[..., 0] ** 2

    def derivatives(self, raw: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        return raw - target, torch.ones_like(raw)

    def mean(self, raw: Tensor) -> Tensor:
        return raw

    def link(self, mean: Tensor) -> Tensor:
        return mean


class PoissonLoss(Loss):
    """The Poisson deviance."""

    ridge = 0.01

    def deviance(self, raw: Tensor, target: Tensor) -> Tensor:
        return (self.mean(raw) - target * (raw + 1) + torch.xlogy(target, target))[..., 0]

    def derivatives(self, raw: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        mean = self.mean(raw)
        return mean - target, mean

    def information(self, raw: Tensor) -> Tensor:
        return self.mean(raw)


class GammaLoss(Loss):
    """The Gamma deviance, for a positive target whose errors are in proportion to its mean."""

    def deviance(self, raw: Tensor, target: Tensor) -> Tensor:
        log_ratio = target.log() - raw
        return (self.mean(log_ratio) - 1 - log_ratio)[..., 0]

    def derivatives(self, raw: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        ratio = target / self.mean(raw)
        return 1 - ratio, ratio


class MultinomialLoss(Loss):
    """Cross-entropy, with a logit for every class."""

    ridge = 0.1
    link_name = "logit"

    def deviance(self, raw: Tensor, target: Tensor) -> Tensor:
        return -(target * raw.log_softmax(-1)).sum(-1)

    def derivatives(self, raw: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        mean = self.mean(raw)
        return mean - target, mean

    def dispersion(self, raw: Tensor, target: Tensor, weight: Tensor) -> float:
        return 1.0

    def mean(self, raw: Tensor) -> Tensor:
        return raw.softmax(-1)


class BinomialLoss(MultinomialLoss):
    """Two classes, with one logit between them: a quarter of the work. Target and raw output have one component."""

    ridge = MultinomialLoss.ridge / 2

    def deviance(self, raw: Tensor, target: Tensor) -> Tensor:
        return (softplus(raw) - target * raw)[..., 0]

    def derivatives(self, raw: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        chance = raw.sigmoid()
        return chance - target, chance * (-raw).sigmoid()

    def information(self, raw: Tensor) -> Tensor:
        return raw.sigmoid() * (-raw).sigmoid()

    def mean(self, raw: Tensor) -> Tensor:
        return torch.cat([-raw, raw], -1).sigmoid()

    def link(self, mean: Tensor) -> Tensor:
        return super().link(mean).diff()


BINOMIAL_LOSS = BinomialLoss()
LOSSES: dict[str, Loss] = {
    "squared": SquaredLoss(),
    "count": PoissonLoss(),
    "relative": GammaLoss(),
    "class": MultinomialLoss(),
}
