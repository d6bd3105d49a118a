"""The ensemble axis that every fitted number has."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Members:
    """The leading axis of every fitted number: a member for each fold, then `rounds` bootstrap replicates of each.

    The folds' members are an ensemble, whose mean is the plug-in fit. They are not held out: a regression's basis may
    be learned without the fold, but its coefficients are fitted to all the rows. For the models that have not seen a
    fold, see `dcgl.estimation.crossfit`. `Members()` is a single fit with no replicates.
    """

    folds: int = 1
    rounds: int = 0

    @property
    def size(self) -> int:
        return self.folds * (1 + self.rounds)

    @property
    def replicates(self) -> int:
        return self.folds * self.rounds
