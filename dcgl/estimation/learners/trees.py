"""A sum of rules, each like a leaf of a regression tree: a rule ensemble (Friedman and Popescu 2008).

It is fitted as totally corrective boosting is: after each round of new rules, all the coefficients are refitted. The
search is that of MARS with steps alone, and ends by averaging over many good sets of rules.
"""

from dcgl.estimation.learners.base import LearningTask
from dcgl.estimation.learners.mars import Mars, piece_counts

MIN_STEPS, MIN_STEP_SHARE = 3, 0.25
"""How many of the pieces that MARS has chosen must be sharp steps, and what share. Set beside simulated surfaces."""


class Trees(Mars):
    """The learner of `conditioner = trees`."""

    only_steps = True

    def is_promising(self, task: LearningTask) -> bool:
        if not task.is_flexible_mean:
            return False
        steps, smooth = (int(counts.sum()) for counts in piece_counts(task))
        return steps >= max(MIN_STEPS, MIN_STEP_SHARE * (steps + smooth))
