"""A request for a regression, which is all that the rest of estimation need know of the learners."""

from dataclasses import dataclass

from torch import Tensor

from dcgl.model.options import Options
from dcgl.units import Moments


@dataclass(frozen=True)
class Task:
    """A request for the conditional mean of `moments.target` given some nodes."""

    name: str
    """It seeds the fit."""
    predictors: tuple[str, ...]
    moments: Moments
    weight: Tensor
    """[records], and 0 in those to leave out."""
    options: Options
    is_spread: bool = False
    high_capacity: bool = False
    """Whether to try candidates of more capacity beside the ordinary ones."""
    fixed_capacity: bool = False
    """Whether no learner may add capacity unasked."""
    quick: bool = False
    """Whether a rough basis will do. Only the cheap learners are then tried unasked, one basis serves all the folds,
    and on a long table it is learned on a quarter of the usual sample."""
    endogenous: frozenset[str] = frozenset()
    """The predictors that are not inputs. If there are any, the inputs are taken for covariates, not treatments."""

    @property
    def is_linear_mean(self) -> bool:
        """Whether it is a mean that the model declares to be linear. Nothing in it is then shrunk."""
        return self.options.is_linear and not self.is_spread
