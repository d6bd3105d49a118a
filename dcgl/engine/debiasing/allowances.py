"""The two ways in which an interval allows for an error that influence values do not show.

An error of unknown size, such as a fit's, has replicates of its own, which are added `as_independent`. A bias that is
suspected, such as the gap between two estimates of which either may be right, is `spanned`. Both add to the moves of
the replicates, [replicates, points], so they carry through arithmetic as sampling error does.
"""

from math import sqrt

from torch import Tensor

from dcgl.estimation.dataset import Dataset
from dcgl.nn.seeds import generator, normal
from dcgl.stats.student import Z_95


def spanned(bias: Tensor, dataset: Dataset, cause: str = "bias") -> Tensor:
    """[replicates, ...]: moves whose 95% interval just holds ± `bias`, [...].

    All measures share the draws for one cause, so that in a contrast the allowances cancel as the biases do.
    """
    draws = normal((len(dataset.multipliers), *[1] * bias.dim()), generator(dataset.seed, cause), dataset.weight) / Z_95
    return bias.nan_to_num(0, 0, 0) * draws


def as_independent(moves: Tensor) -> Tensor:
    """Each replicate with the move of the one before, which cannot cancel its own. All measures do so alike."""
    return moves.nan_to_num(0, 0, 0).roll(1, 0)


def unexplained(moves: Tensor, others: Tensor) -> Tensor:
    """The part of `moves` that a regression on `others` leaves, as independent noise. All are [replicates, points].

    Left in place, it would cancel the rows' noise in a contrast, wherever the model pools what the rows show apart, as
    it may two arms' variances. `others` can explain at most their own variance, so a slope over 1 leaves the excess.
    """
    excess = (_slope(moves, others).square() - 1).clamp(min=0).sqrt() * others.nan_to_num(0, 0, 0)
    return _residualised(as_independent(_residualised(moves, others) + excess), others)


def fold_dependence(moves: Tensor, with_next_rule: Tensor, folds: int) -> Tensor:
    """The moves to add for a learned rule's value, from how `moves` change if each fold takes the next fold's rule.

    Each fold is valued with a rule that the other folds chose, so a pair of rows counts twice, and the variance that
    comes from the rule is up to twice what the influence values show. The factor is the jackknife's. This is a local
    method, checked by simulation: Luedtke and van der Laan (2016a) validate sequentially, on rules from far fewer rows.
    """
    return sqrt((folds - 1) / 2) * as_independent(moves - with_next_rule)


def _residualised(moves: Tensor, others: Tensor) -> Tensor:
    """What is left of each column of `moves` after a regression on that of `others`."""
    return (moves - _slope(moves, others) * others).nan_to_num(0, 0, 0)


def _slope(moves: Tensor, others: Tensor) -> Tensor:
    """[points]: the slope of that regression, which has no intercept."""
    return ((moves * others).sum(0) / others.square().sum(0)).nan_to_num(0, 0, 0)
