"""What the interval of a learned rule's value must add, because the folds are not independent.

Each fold is valued with a rule that the other folds chose. So a pair of rows counts twice, once with each as the
validation row, and the part of the variance that comes from the rule's own variation is up to twice what the influence
values show. That part is added again. It vanishes if the folds agree on the rule.

It is a local method, checked by simulation. Luedtke and van der Laan (2016a, on optimal rules that are not unique)
validate sequentially instead, which values rules that were learned from far fewer rows.
"""

from math import sqrt

from torch import Tensor


def with_fold_dependence(moves: Tensor, with_next_rule: Tensor, folds: int) -> Tensor:
    """Replicates' moves, [replicates, ...], widened by how they change if each fold takes the next fold's rule.

    The factor is the jackknife's, for the variance of a rule from the difference of two that each lack one fold. Each
    replicate takes the change of its neighbour, so that the addition is independent of it. All measures do so alike.
    """
    return moves + sqrt((folds - 1) / 2) * (moves - with_next_rule).nan_to_num(0, 0, 0).roll(1, 0)
