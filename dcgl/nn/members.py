"""The ensemble axis that every fitted number has."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Members:
    """The leading axis of every fitted number: a member for each fold, then `rounds` replicates of each of those."""

    folds: int = 1
    rounds: int = 0

    @property
    def size(self) -> int:
        return self.folds * (1 + self.rounds)

    @property
    def replicates(self) -> int:
        return self.folds * self.rounds
